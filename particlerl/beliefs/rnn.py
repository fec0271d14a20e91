"""The recurrent baseline."""

import torch

from particlerl.beliefs.base import Belief, BeliefOutput, Tensors
from particlerl.beliefs.encoder import InputEncoder
from particlerl.beliefs.layers import GRUCell
from particlerl.config import Config
from particlerl.inputs import Inputs
from particlerl.spaces import Spaces


class Recurrent(Belief):
    """h = GRU(h, a, r, o), as a single particle of weight 1."""

    capturable = True

    def __init__(self, spaces: Spaces, config: Config) -> None:
        super().__init__()
        self.feature_size = config.hidden_size
        self.encoder = InputEncoder(spaces, config)
        self.cell = GRUCell(self.encoder.size, 0, config.hidden_size)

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
