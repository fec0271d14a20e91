"""The policy of a weighted set of particles: the mixture Σ W_k π(· | particle k)."""

import math
from abc import ABC, abstractmethod
from typing import Self

import torch
from torch import Tensor, nn

import particlerl as prl
from particlerl.nn.layers import full_precision, head
from particlerl.spaces import Part

ILLEGAL = -1e9  # the logit of a masked action: its probability is 0, and 0 times its logarithm is no NaN


class Mixture(ABC):
    """A batch [...] of mixtures with normalised `log_weights` [..., K], over actions [..., A]."""

    log_weights: Tensor

    @abstractmethod
    def component_log_prob(self, action: Tensor) -> Tensor:
        """log π_k(action), [..., K]."""

    @abstractmethod
    def sample(self) -> Tensor: ...

    @abstractmethod
    def greedy(self) -> Tensor:
        """The mixture's mean, or the likeliest class of each categorical entry."""

    @abstractmethod
    def entropy(self) -> Tensor:
        """Exact for one categorical entry, and otherwise a lower bound."""

    @abstractmethod
    def kl(self, other: Self) -> Tensor:
        """KL(self ‖ other), for equal weights. Exact for one categorical entry, else Σ W_k KL_k, above it."""

    def log_prob(self, action: Tensor) -> Tensor:
        return prl.normalize(self.log_weights + self.component_log_prob(action)).log_sum

    def _mean(self, values: Tensor) -> Tensor:
        return (self.log_weights.exp() * values).sum(-1)

    def _pick(self, values: Tensor) -> Tensor:
        """One component's row of [..., K, D], drawn by weight."""
        return prl.gather(values, prl.resample(self.log_weights, 1, check=False)).squeeze(-2)

    def _pairwise_entropy(self, entropies: Tensor, log_overlaps: Tensor) -> Tensor:
        """Σ W_i (H_i - log Σ W_j BC_ij), with Bhattacharyya coefficients BC (Kolchinsky and Tracey, 2017)."""
        return self._mean(entropies - prl.normalize(self.log_weights.unsqueeze(-2) + log_overlaps).log_sum)


class GaussianMixture(Mixture):
    """Means [..., K, A], with one diagonal deviation [A] for all."""

    def __init__(self, log_weights: Tensor, means: Tensor, std: Tensor) -> None:
        self.log_weights, self.means, self.std = log_weights, means, std

    def component_log_prob(self, action: Tensor) -> Tensor:
        return prl.normal_log_prob(action.unsqueeze(-2), self.means, self.std, event_dims=1)

    def sample(self) -> Tensor:
        mean = self._pick(self.means)
        return torch.addcmul(mean, self.std, torch.randn_like(mean))

    def greedy(self) -> Tensor:
        return (self.log_weights.exp().unsqueeze(-1) * self.means).sum(-2)

    def entropy(self) -> Tensor:
        # With the action axis first, the sum over it adds whole tensors rather than pairs of numbers.
        scaled = (self.means / self.std).movedim(-1, 0).contiguous()
        distances = (scaled.unsqueeze(-1) - scaled.unsqueeze(-2)).square().sum(0)
        return self._pairwise_entropy(
            (self.std.log() + math.log(2 * math.pi * math.e) / 2).sum(), -distances / 8
        )

    def overshoot(self, bounded: Tensor) -> Tensor:
        """About the entropy that tanh would take from the `bounded` entries: 2 log cosh u, at mean ± std."""
        ends = torch.stack([self.means - self.std, self.means + self.std])
        return self._mean(((torch.logaddexp(ends, -ends) - math.log(2)).sum(0) * bounded).sum(-1))

    def kl(self, other: Self) -> Tensor:
        ratio = (self.std / other.std).square()
        shift = ((self.means - other.means) / other.std).square().sum(-1)
        return (self._mean(shift) + (ratio - 1 - ratio.log()).sum()) / 2


class CategoricalMixture(Mixture):
    """Logits [..., K, Σ classes]. Within a component, the A entries of an action are independent."""

    def __init__(self, log_weights: Tensor, logits: Tensor, classes: tuple[int, ...]) -> None:
        self.log_weights = log_weights
        self.entries = [block.log_softmax(-1) for block in logits.split(classes, dim=-1)]

    def component_log_prob(self, action: Tensor) -> Tensor:
        index = action.unsqueeze(-2).expand(*self.log_weights.shape, -1)
        return torch.cat(
            [entry.gather(-1, index[..., i, None]) for i, entry in enumerate(self.entries)], -1
        ).sum(-1)

    def sample(self) -> Tensor:
        entries = self._pick(torch.cat(self.entries, dim=-1)).split(
            [e.shape[-1] for e in self.entries], dim=-1
        )
        return torch.cat([prl.resample(entry, 1, check=False) for entry in entries], dim=-1)

    def greedy(self) -> Tensor:
        return torch.stack([self._marginal(entry).argmax(-1) for entry in self.entries], dim=-1)

    def entropy(self) -> Tensor:
        if len(self.entries) == 1:
            marginal = self._marginal(self.entries[0])
            return -(marginal.exp() * marginal).sum(-1)
        joined = torch.cat(self.entries, dim=-1)
        roots = [(entry / 2).exp() for entry in self.entries]
        overlaps = torch.stack([root @ root.mT for root in roots]).clamp_min(1e-30)
        return self._pairwise_entropy(-(joined.exp() * joined).sum(-1), overlaps.log().sum(0))

    def kl(self, other: Self) -> Tensor:
        if len(self.entries) == 1:
            own, prior = self._marginal(self.entries[0]), other._marginal(other.entries[0])
            return (own.exp() * (own - prior)).sum(-1)
        own, prior = torch.cat(self.entries, dim=-1), torch.cat(other.entries, dim=-1)
        return self._mean((own.exp() * (own - prior)).sum(-1))

    def _marginal(self, entry: Tensor) -> Tensor:
        return (self.log_weights.unsqueeze(-1) + entry).logsumexp(-2)


class Policy(nn.Module):
    """A head on each particle's features: logits, or the mean of a Gaussian with a learned deviation."""

    bounded: Tensor

    def __init__(
        self,
        features: int,
        action: Part,
        width: int,
        initial_std: float,
        layers: int = 1,
        std_speed: float = 1.0,
    ) -> None:
        super().__init__()
        self.classes, self.std_speed = action.classes, std_speed
        self.net = head(features, width, action.size, 0.01, layers)
        log_std = torch.full((action.size,), math.log(initial_std) / std_speed)
        self.log_std = nn.Parameter(log_std) if action.kind == "real" else None
        self.register_buffer(
            "bounded", torch.tensor(() if action.classes else action.bounded), persistent=False
        )

    def forward(self, features: Tensor, log_weights: Tensor, mask: Tensor | None = None) -> Mixture:
        output = full_precision(self.net(features))
        if mask is not None:
            output = output.where(mask.unsqueeze(-2), ILLEGAL)
        if self.log_std is None:
            return CategoricalMixture(log_weights, output, self.classes)
        return GaussianMixture(log_weights, output, (self.std_speed * self.log_std).exp())
