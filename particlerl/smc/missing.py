"""What a batch of filters does where its observation is NaN.

The densities of a filter that sees nothing are discarded, but masking them is not enough. Its particles are
free to run away, and an infinity inside the model's code turns a gradient of 0 into NaN for the parameters
that all filters share. So the model is shown an ordinary particle in their place.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from particlerl.ops.checks import check_companion
from particlerl.ops.gather import gather
from particlerl.ops.outputs import compute_dtype
from particlerl.smc.context import can_read, surely_none
from particlerl.smc.trees import map_tensors, select, tensors


class Move(NamedTuple):
    """New particles. None stands for 0."""

    particles: Any
    log_ratio: Tensor | None = None
    """log p - log q, with the score of the draws."""
    log_guide: Tensor | None = None
    """log q, if it has a gradient that `log_ratio` does not carry."""


class Gap(NamedTuple):
    """The NaN in one observation `[*batch, 1, *event]`."""

    whole: Tensor
    """The filters that see all of it, `[*batch, 1]`."""
    blind: Tensor
    """Those that see none of it."""
    anchor: Any
    """For each filter a particle `[*batch, 1, *event]` that the model has scored, if one may be needed."""

    def hide(self, x: Any, unused: Tensor) -> Any:
        """`x`, with the anchor for the filters or particles whose results are `unused`."""
        return x if self.anchor is None else select(unused, self.anchor, x)

    def pause(self, threshold: float | Tensor, batch: tuple[int, ...]) -> Tensor:
        """The ESS threshold, with 0 for the filters that see nothing: resampling would only add noise."""
        if not isinstance(threshold, Tensor):
            threshold = self.blind.new_full((), threshold, dtype=torch.float64)
        elif threshold.ndim:
            check_companion("ess_threshold", threshold, batch, self.blind)
        return threshold.expand(batch).masked_fill(self.blind[..., 0], 0)

    def move(self, move: Callable[[Any], Move], x: Any) -> Move:
        """`move(x)`, in which a blind filter's particle that overflows leaves the graph, then stays put."""
        if self.anchor is None:
            return move(x)
        lost = self._runaways(x)
        moved = move(x if lost is None else self.hide(x, lost))
        outcome = moved.particles if lost is None else select(lost, x, moved.particles)
        if (overflows := self._runaways(moved.particles)) is not None:
            lost = overflows if lost is None else lost | overflows
            moved = move(self.hide(x, lost))
        if lost is None:
            return moved
        return Move(select(lost, map_tensors(Tensor.detach, outcome), moved.particles), *moved[1:])

    def _runaways(self, particles: Any) -> Tensor | None:
        """The blind filters' particles that have overflowed, or None if there are known to be none."""
        found = []
        for x in tensors(particles):
            if x.is_floating_point() and x.numel():
                # Short of infinity, since a sum of infinities may be NaN, which a distribution would refuse.
                sizes, limit = x.detach().abs(), torch.finfo(compute_dtype(x)).max ** 0.9
                if not (can_read(x) and sizes.max().item() < limit):
                    found.append(~(sizes < limit).unsqueeze(-1).flatten(self.blind.ndim).all(-1))
        runaways = self.blind & reduce(operator.or_, found) if found else None
        return None if runaways is None or surely_none(runaways) else runaways


def may_be_missing(y: Any) -> bool:
    """False if the observation is known to hold no NaN."""
    return any([x.is_floating_point() and not (can_read(x) and x.equal(x)) for x in tensors(y)])


def find_gap(y: Any, axis: int, anchor: Any) -> Gap:
    """`axis` is that of the particles."""
    nans = [leaf.isnan().flatten(axis) for leaf in tensors(y)]
    whole = reduce(operator.and_, [~nan.any(-1, keepdim=True) for nan in nans])
    return Gap(whole, reduce(operator.and_, [nan.all(-1, keepdim=True) for nan in nans]), anchor)


def heaviest(particles: Any, log_weights: Tensor) -> Any:
    """One constant particle for each filter, `[*batch, 1, *event]`."""
    return gather(map_tensors(Tensor.detach, particles), log_weights.argmax(-1, keepdim=True))
