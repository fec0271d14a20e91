"""The on-policy learner for a filter on a given model: its particles are moved once, and never replayed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from particlerl.beliefs import Belief, ModelFilter, Tensors
from particlerl.beliefs.model_filter import model_has, model_of
from particlerl.config import Config, Positive, Settings, UsageError, When, setting
from particlerl.envs.inputs import Inputs
from particlerl.envs.stream import Stream, Transition
from particlerl.learners.actor_critic import ActorCriticLearner, Rollout
from particlerl.learners.base import Runtime, finite_means
from particlerl.learners.network import ActorCritic, Output
from particlerl.learners.optimizer import Optimizer
from particlerl.ops.private import tree_map
from particlerl.spaces import Spaces

LOGGED_NUMBERS = 16  # of a model's parameters; a network has too many to follow


def _learned(model: Any) -> dict[str, nn.Parameter]:
    found = model.named_parameters() if isinstance(model, nn.Module) else ()
    return {name: parameter for name, parameter in found if parameter.requires_grad}


class ModelLearningSettings(Settings):
    """Learning with the task's model"""

    expected_rewards: bool = setting(
        True,
        "Learn from the reward that the filter expects, which has less noise than the one that was paid.",
        when=model_has("reward"),
    )
    model_learning_rate: Positive = setting(
        0.02,
        "The step size for the model.",
        when=When("a model with parameters", lambda config: _learned(model_of(config))),
    )


class FilterActorCritic(ActorCritic):
    """An actor-critic on a `ModelFilter`, which takes the environment's own units."""

    raw_inputs = True
    belief: ModelFilter

    def __init__(self, belief: Belief, spaces: Spaces, config: Config) -> None:
        if not isinstance(belief, ModelFilter):
            raise UsageError(f"--agent filter needs a ModelFilter: put {config.belief} under --agent rnn")
        super().__init__(belief, spaces, config)

    def step(self, inputs: Inputs, state: Tensors) -> tuple[Output, Tensors]:
        state, draws, evidence = self.belief.track(inputs, state)
        with torch.no_grad():
            output = self(inputs, state, draws)
        return output._replace(belief=output.belief._replace(log_evidence=evidence[None])), draws

    def actor_critic_parameters(self) -> list[nn.Parameter]:
        return [x for name, x in self.named_parameters() if not name.startswith("belief.")]


class FilterLearner(ActorCriticLearner):
    """The actor-critic, beside one step of Adam on the model's parameters for each rollout.

    That step raises the rollout's mean log-evidence, which is the SMC bound, by the score gradient of `smc`
    from the rollout's first belief on. It also lowers the squared error of the expected reward, in units of
    the largest reward. `recoveries` counts the times that all particles of a filter have died, and
    `reward_error` is the mean of the paid reward less the expected one.
    """

    network_class, parts = FilterActorCritic, (*ActorCriticLearner.parts, ModelLearningSettings)

    def __init__(self, network: FilterActorCritic, config: Config, runtime: Runtime) -> None:
        super().__init__(network, config, runtime)
        self.filter, self.own, self.one_pass = network.belief, config.of(ModelLearningSettings), False
        self.learned, self.model_optimizer = _learned(self.filter.model), None
        if self.learned:
            adam, rate = config.replace(optimizer="adam"), self.own.model_learning_rate
            self.model_optimizer = Optimizer(self.learned.values(), adam, runtime, rate)
        self.recoveries = 0
        self._reward_errors: list[Tensor] = []
        self._figures: Tensors = {}

    def iterate(self, stream: Stream, progress: float) -> dict[str, float]:
        if self.model_optimizer:
            self.model_optimizer.schedule(progress)
        figures = super().iterate(stream, progress)
        figures |= finite_means([self._figures]) if self._figures else {}
        return figures | {"recoveries": self.recoveries}

    def collect(
        self, stream: Stream, outputs: list[Output] | None = None, meanwhile: Callable[[], None] | None = None
    ) -> Rollout:
        outputs, self._reward_errors = [] if self.model_optimizer else None, []
        rollout = super().collect(stream, outputs, meanwhile)
        self.recoveries += int(self.runtime.join(rollout.draws["lost"].sum()[None], 0).sum())
        errors = torch.stack(self._reward_errors or [rollout.log_prob.new_zeros(())])
        self._figures = {"reward_error": errors.detach().mean()} if self._reward_errors else {}
        if self.model_optimizer and outputs:
            bound = torch.cat([x.belief.log_evidence for x in outputs if x.belief.log_evidence is not None])
            loss = (errors / self.filter.reward_scale).square().mean() - bound.mean()
            # The parameters may have had no part in this rollout, while other processes wait for a gradient.
            self._figures["model_grad_norm"] = self.model_optimizer.step(loss.requires_grad_())
            self._figures |= self._numbers()
        return rollout._replace(state={})

    def _take(self, stream: Stream, action: Tensor) -> Transition:
        transition = stream.step(action)
        if not self.filter.dynamics.has("reward"):
            return transition
        expected = self.filter.expected_reward(self._state, action)
        self._reward_errors.append(transition.reward - expected)
        return transition._replace(reward=expected.detach()) if self.own.expected_rewards else transition

    def _final_value(self, final: Inputs, truncated: Tensor) -> Tensor:
        """Only the truncated filters take the further step."""
        rows = truncated.nonzero()[:, 0]
        state = {name: tensor[rows] for name, tensor in self._state.items()}
        values = self._value(tree_map(lambda tensor: tensor[:, rows], final), state)[0]
        return values.new_zeros(len(truncated)).index_copy(0, rows, values)

    def _numbers(self) -> Tensors:
        if sum(parameter.numel() for parameter in self.learned.values()) > LOGGED_NUMBERS:
            return {}
        return {
            f"model/{name}{f'/{i}' if parameter.numel() > 1 else ''}": number
            for name, parameter in self.learned.items()
            for i, number in enumerate(parameter.detach().flatten())
        }

    def state_dict(self) -> dict[str, Any]:
        model = self.model_optimizer.state_dict() if self.model_optimizer else None
        return super().state_dict() | {"model_optimizer": model, "recoveries": self.recoveries}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.recoveries = state["recoveries"]
        if self.model_optimizer:
            self.model_optimizer.load_state_dict(state["model_optimizer"])
