"""Particle marginal Metropolis-Hastings for the Nile's two noise levels, with all chains in one batch."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import Tensor
from torch.distributions import Normal

from particlerl import smc

CHAINS, ITERATIONS, BURN_IN = 64, 240, 80
PRIOR = Normal(torch.tensor([4.0, 5.0]), 1.0)  # on the log standard deviations of the level and the flow

torch.manual_seed(0)
flows = torch.from_numpy(np.loadtxt(Path(__file__).with_name("nile.csv"), delimiter=",")[:, 1]).float()


class LocalLevel:
    def __init__(self, log_stds: Tensor) -> None:
        self.level_std, self.flow_std = log_stds.exp().split(1, dim=-1)  # [chains, 1], against [chains, K]

    def initial(self) -> Normal:
        return Normal(1100.0, 200.0)

    def transition(self, t: int, level: Tensor) -> Normal:
        return Normal(level, self.level_std, validate_args=False)

    def observation(self, t: int, level: Tensor) -> Normal:
        return Normal(level, self.flow_std, validate_args=False)


def log_posterior(log_stds: Tensor) -> Tensor:
    particle_filter = smc.ParticleFilter(LocalLevel(log_stds), 200, batch_shape=(CHAINS,))
    return particle_filter.run(flows[:, None]).log_likelihood + PRIOR.log_prob(log_stds).sum(-1)


current = PRIOR.mean + 0.2 * torch.randn(CHAINS, 2)
score, draws = log_posterior(current), []
for _ in range(ITERATIONS):
    proposed = current + torch.tensor([0.45, 0.12]) * torch.randn(CHAINS, 2)
    proposed_score = log_posterior(proposed)
    accept = torch.rand(CHAINS).log() < proposed_score - score
    # A chain keeps its old estimate until it moves: that is what makes the sampler exact.
    current, score = proposed.where(accept[:, None], current), proposed_score.where(accept, score)
    draws.append(current)

chains = torch.stack(draws).exp()
samples = chains[BURN_IN:].flatten(0, 1)
print("posterior mean of the standard deviations: level {:.0f}, flow {:.0f}".format(*samples.mean(0)))

figure, (left, right) = plt.subplots(1, 2, figsize=(7, 3), layout="constrained")
left.plot(chains[:, :8, 0], linewidth=0.8)
left.set(xlabel="iteration", ylabel="level sd, 8 of the chains")
right.plot(*samples.T, ".", markersize=3, alpha=0.15)
right.set(xlabel="level sd", ylabel="flow sd")
figure.savefig("nile_pmmh.png")
