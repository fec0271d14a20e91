"""A belief of your own: leaky averages of the inputs, at several time scales.

python -m particlerl.train --agent rnn --belief examples.own_belief:LeakyMemory
"""

import torch

from particlerl.beliefs import Belief, BeliefOutput, EncoderSettings, InputEncoder, Inputs, Tensors
from particlerl.config import Config
from particlerl.spaces import Spaces


class LeakyMemory(Belief):
    """m_i ← m_i + 2^-i (x - m_i), where x encodes the observation, the last action and the last reward."""

    settings_class = EncoderSettings  # its flags. Subclass it to add some
    lacks = ("evidence",)  # so --elbo-coef is not among them
    rates: torch.Tensor

    def __init__(self, spaces: Spaces, config: Config, scales: int = 4) -> None:
        super().__init__()
        self.encoder = InputEncoder(spaces, config)
        self.register_buffer("rates", 0.5 ** torch.arange(scales).unsqueeze(-1))
        self.feature_size = scales * self.encoder.size

    def initial_state(self, batch: int) -> Tensors:
        return {"memory": torch.zeros(batch, len(self.rates), self.encoder.size)}

    def forward(self, inputs: Inputs, state: Tensors, draws: Tensors) -> BeliefOutput:
        codes = self.encoder(inputs)
        memory, steps = state["memory"], []
        for context, keep in zip(codes.context, codes.keep, strict=True):
            memory = torch.lerp(memory * keep, context.unsqueeze(1), self.rates)
            steps.append(memory.flatten(1))
        features = torch.stack(steps).unsqueeze(2)  # [T, B, 1, F]: one particle, of log-weight 0
        return BeliefOutput(features, features.new_zeros(features.shape[:-1]), {"memory": memory})
