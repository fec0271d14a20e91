"""DQN's memory: the last few observations."""

import torch
from torch import Tensor

from particlerl.beliefs.base import Belief, BeliefOutput, Tensors
from particlerl.config import Config, Count, setting
from particlerl.envs.inputs import Inputs
from particlerl.nn.convolutions import DQN_CONVOLUTIONS
from particlerl.nn.encoder import ObservationEncoder, ObservationSettings
from particlerl.spaces import Spaces


class FrameSettings(ObservationSettings):
    """The stack of frames"""

    frames: Count = setting(1, "Observations that the agent sees at once.")


class FrameStack(Belief):
    """A code of the last `frames` observations, oldest first. Those before an episode's start are zero."""

    settings_class, lacks = FrameSettings, ("recurrence", "evidence")

    def __init__(self, spaces: Spaces, config: Config) -> None:
        super().__init__()
        self.lookback = config.of(FrameSettings).frames - 1
        self.encoder = ObservationEncoder(spaces, config, DQN_CONVOLUTIONS, self.lookback + 1)
        self.feature_size = self.encoder.size
        shapes = {name: part.image_shape for name, part in spaces.images.items()}
        shapes["vector"] = (spaces.vector_size,)
        past = {name: (self.lookback * depth, *rest) for name, (depth, *rest) in shapes.items()}
        self._past = {name: shape for name, shape in past.items() if shape[0]}

    def initial_state(self, batch: int) -> Tensors:
        # Bytes give way to the type of any observation that joins them.
        return {name: torch.zeros(batch, *shape, dtype=torch.uint8) for name, shape in self._past.items()}

    def forward(self, inputs: Inputs, state: Tensors, draws: Tensors) -> BeliefOutput:
        stacks, state = self._stack(inputs, state)
        stacked = {name: torch.stack(steps) for name, steps in stacks.items()}
        features = self.encoder(inputs.observation | stacked)
        return BeliefOutput(features.unsqueeze(2), inputs.reward.new_zeros(*features.shape[:2], 1), state)

    def advance(self, inputs: Inputs, state: Tensors, draws: Tensors) -> Tensors:
        return self._stack(inputs, state)[1]

    @staticmethod
    def _stack(inputs: Inputs, state: Tensors) -> tuple[dict[str, list[Tensor]], Tensors]:
        stacks: dict[str, list[Tensor]] = {name: [] for name in state}
        state = dict(state)
        for name, steps in stacks.items():
            for frame, first in zip(inputs.observation[name], inputs.first, strict=True):
                keep = ~first.view(-1, *[1] * (frame.ndim - 1))
                steps.append(torch.cat([state[name] * keep, frame], dim=1))
                state[name] = steps[-1][:, frame.shape[1] :]
        return stacks, state
