"""The memories of the recurrent Q-networks: DRQN, ADRQN and DDRQN."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from particlerl.beliefs.base import Belief, BeliefOutput, Tensors
from particlerl.beliefs.rnn import RecurrentSettings
from particlerl.config import Config
from particlerl.envs.inputs import Inputs
from particlerl.nn.convolutions import DQN_CONVOLUTIONS
from particlerl.nn.encoder import ImageSettings, InputEncoder, ObservationEncoder
from particlerl.nn.layers import StateSettings, full_precision
from particlerl.spaces import Spaces

MEMORY = 20


class ObservationLSTMSettings(StateSettings, ImageSettings):
    """The recurrent belief"""


class _LSTMs(Belief):
    """An LSTM on each stretch of the `encoder`'s code. The features are their outputs, side by side."""

    def __init__(self, encoder: nn.Module, sizes: list[int], config: Config) -> None:
        super().__init__()
        self.encoder, self.sizes, self.hidden_size = encoder, sizes, config.of(StateSettings).hidden_size
        self.lstms = nn.ModuleList(_lstm(size, self.hidden_size) for size in sizes)
        self.feature_size = len(sizes) * self.hidden_size

    def encode(self, inputs: Inputs) -> Tensor:
        return self.encoder(inputs).context

    def initial_state(self, batch: int) -> Tensors:
        return {f"lstm{i}": torch.zeros(batch, 2, self.hidden_size) for i in range(len(self.lstms))}

    def forward(self, inputs: Inputs, state: Tensors, draws: Tensors) -> BeliefOutput:
        codes = full_precision(self.encode(inputs)).split(self.sizes, dim=-1)
        # One call runs up to the next start of an episode. After its burn-in, a window has none.
        starts = inputs.first[1:].any(1).nonzero().flatten().add(1).tolist() if len(inputs.first) > 1 else []
        outputs, state = [], dict(state)
        with torch.autocast(inputs.first.device.type, enabled=False):  # a cell's sum needs all its bits
            for name, lstm, code in zip(state, self.lstms, codes, strict=True):
                pieces = []
                for start, stop in pairwise([0, *starts, len(code)]):
                    kept = state[name] * ~inputs.first[start, :, None, None]
                    output, state[name] = _run(lstm, code[start:stop], kept)
                    pieces.append(output)
                outputs.append(torch.cat(pieces))
        features = torch.cat(outputs, dim=-1).unsqueeze(2)
        return BeliefOutput(features, features.new_zeros(features.shape[:-1]), state)


class ObservationLSTM(_LSTMs):
    """DRQN (Hausknecht and Stone, 2015): h = LSTM(h, o)."""

    settings_class, lacks = ObservationLSTMSettings, ("evidence",)

    def __init__(self, spaces: Spaces, config: Config) -> None:
        encoder = ObservationEncoder(spaces, config, DQN_CONVOLUTIONS)
        super().__init__(encoder, [encoder.size], config)

    def encode(self, inputs: Inputs) -> Tensor:
        return self.encoder(inputs.observation)


class ActionLSTM(_LSTMs):
    """ADRQN (Zhu et al., 2017): h = LSTM(h, a, o). With `reward_in_filter` the reward joins the action."""

    settings_class, lacks = RecurrentSettings, ("evidence",)

    def __init__(self, spaces: Spaces, config: Config) -> None:
        encoder = InputEncoder(spaces, config, DQN_CONVOLUTIONS)
        super().__init__(encoder, [encoder.size], config)


class DecoupledLSTM(_LSTMs):
    """DDRQN: h = LSTM(h, o) beside g = LSTM(g, a). With `reward_in_filter` the reward joins the action."""

    settings_class, lacks = RecurrentSettings, ("evidence",)

    def __init__(self, spaces: Spaces, config: Config) -> None:
        encoder = InputEncoder(spaces, config, DQN_CONVOLUTIONS)
        seen = encoder.observation.size
        super().__init__(encoder, [seen, encoder.size - seen], config)


def _run(lstm: Any, code: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs [T, B, H] of `code` [T, B, D], and the `state` [B, 2, H] after them."""
    if code.shape[:2] == (1, 1):  # `nn.LSTM` repacks its weights, which takes longer than this whole step
        h, c = torch.lstm_cell(code[0], state.unbind(1), *lstm.all_weights[0])
        return h[None], torch.stack([h, c], dim=1)
    output, (h, c) = lstm(code, state.movedim(1, 0).contiguous().split(1))
    return output, torch.stack([h[0], c[0]], dim=1)


def _lstm(inputs: int, size: int) -> nn.LSTM:
    """Its units start as averages over 2 to `MEMORY` steps (Tallec and Ollivier, 2018)."""
    lstm = nn.LSTM(inputs, size)
    with torch.no_grad():
        admit, retain, *_ = lstm.get_parameter("bias_hh_l0").chunk(4)
        admit.copy_(-retain.uniform_(1, MEMORY - 1).log_())
    return lstm
