"""The variational recurrent model of VRM (Han, Doya and Tani, 2020)."""

from typing import Any

import torch
from torch import Tensor, nn

from particlerl.beliefs.base import Belief, BeliefOutput, Tensors
from particlerl.config import Config
from particlerl.envs.inputs import Inputs
from particlerl.nn.decoder import ModelSettings, RewardModel, observation_models
from particlerl.nn.encoder import Codes, InputEncoder
from particlerl.nn.layers import dense, exact_state, full_precision, gaussian, linear
from particlerl.spaces import Spaces


class VariationalRNN(Belief):
    """z ~ q(· | h⁻, a, r, o) and h = LSTM(h⁻, z, a, r, o). The features are h.

    While gradients are on, the evidence is a step's ELBO:

        log p(r | h⁻, a) + log p(o | h⁻, a, z) - KL(q ‖ p(z | h⁻, a))

    At an episode's first step, the first term scores the last reward of the episode before. The others
    have no h⁻, a or r.
    """

    settings_class = ModelSettings

    def __init__(self, spaces: Spaces, config: Config) -> None:
        super().__init__()
        settings = config.of(ModelSettings)
        hidden, width, latent = settings.hidden_size, settings.latent_layer_size, settings.latent_size
        self.feature_size, self.latent_size = hidden, latent
        self.encoder = InputEncoder(spaces, config)
        self.posterior, self.prior = (
            nn.Sequential(*dense(given + hidden, width), linear(width, 2 * latent, 0.1))
            for given in (self.encoder.size, settings.action_layer_size)
        )
        self.cell = nn.LSTMCell(self.encoder.size + latent, hidden)
        self.emissions: Any = nn.ModuleDict(observation_models(hidden + latent, spaces, config))
        self.reward = RewardModel(hidden, config) if settings.reward_in_filter else None

    def initial_state(self, batch: int) -> Tensors:
        return {name: torch.zeros(batch, self.feature_size) for name in "hc"}

    def draw(self, state: Tensors) -> Tensors:
        return {"noise": state["h"].new_empty(len(state["h"]), self.latent_size).normal_()}

    def forward(self, inputs: Inputs, state: Tensors, draws: Tensors) -> BeliefOutput:
        codes = self.encoder(inputs)
        keeps = codes.keep.squeeze(-1)
        h, c, steps = state["h"], state["c"], []
        for context, keep, noise in zip(codes.context, keeps, draws["noise"], strict=True):
            previous = h * keep
            mean, std = gaussian(self.posterior(torch.cat([context, previous], dim=-1)))
            z = torch.addcmul(mean, std, noise)
            with exact_state(z.device):
                h, c = map(full_precision, self.cell(torch.cat([context, z], dim=-1), (previous, c * keep)))
            steps.append((h, mean, std, z))
        features, *posterior = (torch.stack(column) for column in zip(*steps, strict=True))
        output = BeliefOutput(features.unsqueeze(2), keeps.new_zeros(keeps.shape), {"h": h, "c": c})
        if not torch.is_grad_enabled():
            return output
        terms = self._terms(inputs, codes, torch.cat([state["h"][None], features[:-1]]), *posterior)
        bound = terms["bound_observation"] - terms["bound_kl"] + terms.get("bound_reward", 0)
        return output._replace(log_evidence=bound, terms={name: x.detach() for name, x in terms.items()})

    def _terms(
        self, inputs: Inputs, codes: Codes, before: Tensor, mean: Tensor, std: Tensor, z: Tensor
    ) -> Tensors:
        action, previous = (x * codes.keep.squeeze(-1) for x in (codes.action, before))
        prior_mean, prior_std = gaussian(self.prior(torch.cat([action, previous], dim=-1)))
        ratio = (std / prior_std).square()
        kl = (((mean - prior_mean) / prior_std).square() + ratio - 1 - ratio.log()).sum(-1) / 2
        source = torch.cat([previous, z], dim=-1).unsqueeze(2)
        seen: Any = sum(
            model.log_prob(action, source, inputs.observation[x]) for x, model in self.emissions.items()
        )
        terms = {"bound_observation": seen.squeeze(-1), "bound_kl": kl}
        if self.reward is not None:
            log_reward = self.reward.log_prob(codes.action, before.unsqueeze(2), inputs.reward)
            terms["bound_reward"] = inputs.reward_seen * log_reward.squeeze(-1)
        return terms
