"""The interface between a belief and a learner."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal, NamedTuple

from torch import Tensor, nn

from particlerl.config import Count, Settings, When, setting
from particlerl.envs.inputs import Inputs

Tensors = dict[str, Tensor]


SEVERAL_PARTICLES = When("more than one of --particles", lambda config: config.particles > 1)


class ParticleSettings(Settings):
    """Particles"""

    particles: Count = setting(8, "K, the number of particles.")
    resampling: Literal["systematic", "stratified", "multinomial", "residual"] = setting(
        "systematic", "How ancestors are drawn.", when=SEVERAL_PARTICLES
    )


class BeliefOutput(NamedTuple):
    """A belief after each of T steps in B environments, as K weighted particles. An RNN has K = 1."""

    features: Tensor  # [T, B, K, feature_size]
    log_weights: Tensor  # [T, B, K], normalised
    state: Tensors  # after the last step
    log_evidence: Tensor | None = None  # [T, B]: the learner maximises its mean, weighted by `elbo_coef`
    terms: Tensors | None = None  # each [T, B], without gradients: their means are logged with the evidence


class Belief(nn.Module, ABC):
    """History → belief. It is built as `Class(spaces, config, **config.belief_kwargs)`.

    `forward` serves acting (T = 1) and learning (a stored window, under newer weights). So it keeps
    no state of its own, and takes all its randomness from `draws`, which the learner stores.

    The class variables are promises of one class alone, since a subclass may add just what they rule out.
    """

    feature_size: int
    settings_class: ClassVar[type[Settings] | None] = None
    """Its fields become the agent's flags. A class without one is offered those of every built-in belief."""
    lacks: ClassVar[tuple[Literal["parameters", "recurrence", "evidence", "encoder"], ...]] = ()
    """The learner's settings that concern these are then no flags of the agent."""
    capturable: ClassVar[bool] = False
    """Set it if `draw` and `forward` are torch operations alone, and never read a value on the host: a GPU
    then replays them as CUDA graphs."""
    lookback = 0
    """Without recurrence: the earlier steps that its features depend on."""
    reads_rewards = True
    """Unset it if the belief has no use for rewards even under `reward_in_filter`."""

    @classmethod
    def promise(cls, name: str) -> Any:
        """A class variable as this very class sets it, or else its default."""
        return vars(cls).get(name, vars(Belief)[name])

    @abstractmethod
    def initial_state(self, batch: int) -> Tensors:
        """Tensors that lead with B. The caller moves them to the device."""

    def draw(self, state: Tensors) -> Tensors:
        """The random numbers of the step that follows `state`, each leading with B."""
        return {}

    @abstractmethod
    def forward(self, inputs: Inputs, state: Tensors, draws: Tensors) -> BeliefOutput:
        """Run T steps from `state`, forgetting the past wherever `inputs.first` is set.

        `draws` holds the results of `draw`, stacked over time.
        """

    def advance(self, inputs: Inputs, state: Tensors, draws: Tensors) -> Tensors:
        """The state from which `forward` goes on after these steps. Override it to skip unused outputs."""
        return self(inputs, state, draws).state
