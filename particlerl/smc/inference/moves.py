"""Metropolis-Hastings moves for a population of points, tuned to that population."""

import math

import torch
from torch import Tensor

from particlerl.ops.normalize import normalize
from particlerl.ops.sample import gamma


def largest_power(log_weights: Tensor, ess: float, most: float) -> float:
    """The largest p in (0, `most`] at which the weights to the power p keep an effective size of `ess`."""
    if normalize(most * log_weights).ess >= ess:
        return most
    low, high = math.log(most) - 256, math.log(most)
    for _ in range(4):  # each round narrows log p by a factor of 16
        logs = torch.linspace(low, high, 17, dtype=torch.float64, device=log_weights.device)
        kept = int((normalize(logs[1:-1, None].exp() * log_weights).ess >= ess).sum())
        low, high = float(logs[kept]), float(logs[kept + 1])
    return math.exp(low)


class Mover:
    """Crank-Nicolson proposals that leave a fitted Student's t invariant (Kamatani, 2017).

    With `step` 1 they are all but independent draws from it, which suits a posterior that is nearly Gaussian.
    A small `step` is a random walk, which suits any. The step follows the acceptance rate, down to
    `smallest`.
    """

    def __init__(self, size: int, smallest: float) -> None:
        self.size, self.smallest, self.step, self.freedom = size, smallest, 1.0, 5.0 + 2 * size
        self.acceptance_rate = 1.0

    def fit(self, points: Tensor, log_weights: Tensor) -> None:
        """Takes the weighted mean and covariance, from flattened weights if too few points count."""
        enough = min(5.0 * self.size + 5, 0.5 * float((log_weights > -math.inf).sum()))
        weights = (largest_power(log_weights, enough, 1.0) * log_weights).softmax(0)
        self.mean = weights @ points
        centred = points - self.mean
        covariance = centred.T @ (centred * weights[:, None])
        ridge = 1e-9 * covariance.diagonal() + 1e-24 * (1 + self.mean.square())
        self.root = torch.linalg.cholesky(covariance * (1 - 2 / self.freedom) + ridge.diag())
        self.whitener = torch.linalg.inv(self.root).T

    def draw(self, count: int) -> Tensor:
        """Independent points from the fitted distribution."""
        squares = 2 * gamma(self.mean.new_tensor(self.freedom / 2), shape=(count, 1))
        z = torch.randn(count, self.size, dtype=squares.dtype, device=squares.device)
        return torch.addmm(self.mean, z * (self.freedom / squares).sqrt(), self.root.T)

    def log_density(self, points: Tensor) -> Tensor:
        """That of the fitted distribution."""
        squares, shape = (
            ((points - self.mean) @ self.whitener).square().sum(-1),
            (self.freedom + self.size) / 2,
        )
        constant = (
            math.lgamma(shape)
            - math.lgamma(self.freedom / 2)
            - self.size / 2 * math.log(self.freedom * math.pi)
        )
        return constant - self.root.diagonal().log().sum() - shape * (squares / self.freedom).log1p()

    def propose(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """New points, and the log of the proposal's share of each acceptance ratio."""
        z, shape = (points - self.mean) @ self.whitener, (self.freedom + self.size) / 2
        before = self.freedom + z.square().sum(-1)
        scale = (before / (2 * gamma(before.new_tensor(shape), shape=before.shape))).sqrt()
        steps = torch.full_like(scale, self.step)[:, None]
        if self.step < 1:  # the posterior is unlike the fit, so its scale may differ from place to place
            steps = (steps * (1 - 3 * torch.rand_like(steps)).exp()).clamp(self.smallest, 1)
        moved = (1 - steps.square()).sqrt() * z + steps * scale[:, None] * torch.randn_like(z)
        after = self.freedom + moved.square().sum(-1)
        return torch.addmm(self.mean, moved, self.root.T), shape * (after / before).log()

    def decide(self, log_ratio: Tensor) -> Tensor:
        """Which proposals are accepted."""
        accepted = torch.rand_like(log_ratio).log() < log_ratio
        self.acceptance_rate = float(accepted.sum()) / len(accepted)
        self.step = min(1.0, max(self.smallest, self.step * math.exp(self.acceptance_rate - 0.35)))
        return accepted


def mixing(before: Tensor, after: Tensor) -> float:
    """One less the correlation of two populations `[N, F]`, in the feature where that is least."""
    variances = before.var(0) + after.var(0)
    return float(((after - before).square().mean(0) / variances).nan_to_num(math.inf).min())
