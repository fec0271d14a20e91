"""The recurrent baseline."""

import torch

from particlerl.beliefs.base import Belief, BeliefOutput, Tensors
from particlerl.config import Config
from particlerl.envs.inputs import Inputs
from particlerl.nn.encoder import EncoderSettings, InputEncoder
from particlerl.nn.layers import GRUCell, StateSettings
from particlerl.spaces import Spaces


class RecurrentSettings(StateSettings, EncoderSettings):
    """The recurrent belief"""


class Recurrent(Belief):
    """h = GRU(h, a, r, o), as a single particle of weight 1."""

    settings_class, lacks, capturable = RecurrentSettings, ("evidence",), True

    def __init__(self, spaces: Spaces, config: Config) -> None:
        super().__init__()
        self.feature_size = config.of(RecurrentSettings).hidden_size
        self.encoder = InputEncoder(spaces, config)
        self.cell = GRUCell(self.encoder.size, 0, self.feature_size)

    def initial_state(self, batch: int) -> Tensors:
        return {"h": torch.zeros(batch, 1, self.feature_size)}

    def forward(self, inputs: Inputs, state: Tensors, draws: Tensors) -> BeliefOutput:
        context, _, keeps = self.encoder(inputs)
        h, states = state["h"], []
        for shared, keep in zip(self.cell.share(context), keeps, strict=True):
            h = self.cell(shared, h * keep)
            states.append(h)
        features = torch.stack(states)
        return BeliefOutput(features, features.new_zeros(features.shape[:-1]), {"h": h})
