"""What a batch of filters does where its observation is NaN.

The densities of a filter that sees nothing are discarded, but masking them is not enough. Its particles are
free to run away, and an infinity inside the model's code turns a gradient of 0 into NaN for the parameters
that all filters share. So the model is shown an ordinary particle in their place.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from particlerl.ops.checks import check_companion
from particlerl.ops.gather import gather
from particlerl.ops.outputs import compute_dtype
from particlerl.smc.distributions import can_read

Move = tuple[Tensor, Tensor | None]
"""New particles, and log p - log q (None for 0)."""


class Gap(NamedTuple):
    """The NaN in one observation `[*batch, 1, *event]`."""

    nan: Tensor
    whole: Tensor
    """The filters that see all of it, `[*batch, 1]`."""
    blind: Tensor
    """Those that see none of it."""
    anchor: Tensor | None
    """For each filter a particle `[*batch, 1, *event]` that the model has scored, if one may be needed."""

    def hide(self, x: Tensor, unused: Tensor) -> Tensor:
        """`x`, with the anchor for the filters or particles whose results are `unused`."""
        return x if self.anchor is None or not self._alike(self.anchor, x) else select(unused, self.anchor, x)

    def pause(self, threshold: float | Tensor, batch: tuple[int, ...]) -> Tensor:
        """The ESS threshold, with 0 for the filters that see nothing: resampling would only add noise."""
        if not isinstance(threshold, Tensor):
            threshold = self.nan.new_full((), threshold, dtype=torch.float64)
        elif threshold.ndim:
            check_companion("ess_threshold", threshold, batch, self.nan)
        return threshold.expand(batch).masked_fill(self.blind[..., 0], 0)

    def move(self, move: Callable[[Tensor], Move], x: Tensor) -> Move:
        """`move(x)`, in which a blind filter's particle that overflows leaves the graph, then stays put."""
        if self.anchor is None or not x.is_floating_point():
            return move(x)
        lost = self._runaways(x)
        moved, log_ratio = move(x if lost is None else self.hide(x, lost))
        if not self._alike(moved, x):
            return moved, log_ratio
        outcome = moved if lost is None else select(lost, x, moved)
        if (overflows := self._runaways(moved)) is not None:
            lost = overflows if lost is None else lost | overflows
            moved, log_ratio = move(self.hide(x, lost))
        return moved if lost is None else select(lost, outcome.detach(), moved), log_ratio

    def _alike(self, first: Tensor, second: Tensor) -> bool:
        """Whether one can stand in for the other. A state may change its shape, and integers stay finite."""
        rank, real = self.blind.ndim, first.is_floating_point() and second.is_floating_point()
        return real and first.shape[rank:] == second.shape[rank:]

    def _runaways(self, x: Tensor) -> Tensor | None:
        """The blind filters' particles that have overflowed, or None if there are known to be none."""
        # Short of infinity, since a sum of infinities may be NaN, which a distribution would refuse.
        sizes, limit, readable = x.detach().abs(), torch.finfo(compute_dtype(x)).max ** 0.9, can_read(x)
        if readable and (not x.numel() or sizes.max().item() < limit):
            return None
        runaways = self.blind & ~(sizes < limit).unsqueeze(-1).flatten(self.blind.ndim).all(-1)
        return None if readable and not runaways.any() else runaways


def find_gap(y: Tensor, axis: int, anchor: Tensor | None) -> Gap:
    """`axis` is that of the particles."""
    nan = y.isnan()
    elements = nan.flatten(axis)
    return Gap(nan, ~elements.any(-1, keepdim=True), elements.all(-1, keepdim=True), anchor)


def heaviest(particles: Tensor, log_weights: Tensor) -> Tensor:
    """One constant particle for each filter, `[*batch, 1, *event]`."""
    return gather(particles.detach(), log_weights.argmax(-1, keepdim=True))


def select(condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """`torch.where` for particles `[*batch, K, *event]`, with a condition that has no event axes."""
    return chosen.where(condition[(..., *[None] * (other.ndim - condition.ndim))], other)
