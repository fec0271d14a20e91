"""The exact belief of a finite POMDP, as the features of an agent."""

from contextlib import closing

import torch

from particlerl.beliefs.base import Belief, BeliefOutput, Tensors
from particlerl.beliefs.bayes import BayesFilter, RockSampleFilter
from particlerl.config import Config, Settings, UsageError
from particlerl.envs.inputs import Inputs
from particlerl.envs.make import envs_for, is_from_python
from particlerl.envs.rock_sample import RockSample
from particlerl.envs.tabular import Tabular
from particlerl.spaces import Spaces


class ExactBelief(Belief):
    """The Bayes filter of the run's own environment, as a single particle of weight 1. It learns nothing.

    Rewards are no evidence here, as in the usual definition of a POMDP's optimal value. It filters on the
    CPU, in float64. `state["belief"]` is all of its memory, so a replay buffer need store no history.
    """

    settings_class, lacks = Settings, ("parameters", "recurrence", "evidence")

    def __init__(self, spaces: Spaces, config: Config) -> None:
        super().__init__()
        bayes = _filter_of(config)
        self.feature_size, self.part = bayes.size, spaces.observation[0]
        self._initial, self._update = bayes.initial, bayes.update  # no submodule, so it stays on the CPU

    def initial_state(self, batch: int) -> Tensors:
        return {"belief": torch.zeros(batch, self.feature_size, dtype=torch.float64)}

    def forward(self, inputs: Inputs, state: Tensors, draws: Tensors) -> BeliefOutput:
        one_hot = inputs.observation["vector"]
        indices = torch.stack([part.argmax(-1) for part in one_hot.split(self.part.classes, -1)], -1)
        observations = indices.reshape(*inputs.first.shape, *self.part.shape).cpu()
        belief, beliefs = state["belief"].cpu(), []
        for observation, action, first in zip(
            observations, inputs.action.cpu(), inputs.first.cpu(), strict=True
        ):
            belief, later = belief.clone(), ~first
            if first.any():
                belief[first] = self._initial(observation[first])
            if later.any():
                belief[later] = self._update(belief[later], action[later, 0], observation[later])[0]
            if not belief.any(-1).all():
                raise UsageError("the environment showed an observation that the run's model rules out")
            beliefs.append(belief)
        features = torch.stack(beliefs)[:, :, None].to(one_hot)
        return BeliefOutput(
            features, features.new_zeros(features.shape[:-1]), {"belief": belief.to(one_hot.device)}
        )


def _filter_of(config: Config) -> BayesFilter | RockSampleFilter:
    if not is_from_python(config.env):
        with closing(envs_for(config, 1)) as envs:
            if isinstance(envs, Tabular):
                return BayesFilter(envs.model)
            if isinstance(envs, RockSample):
                return RockSampleFilter(envs)
    wrapped = " under a --wrapper" if config.wrapper else ""
    raise UsageError(
        f"an exact belief needs the task's model, and {config.env}{wrapped} has none: "
        "use a .pomdp file, or particlerl's Tiger, TMaze, HeavenHell or RockSample"
    )
