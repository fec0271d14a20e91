"""What a back end is given: a `Plan` once, and a `Call` for each run."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from particlerl.smc.compiled.extract import Site
from particlerl.smc.compiled.sources import Source
from particlerl.smc.compiled.stages import Layout, Stage

ELEMENTS = {torch.float32: 0, torch.float64: 1, torch.int64: 2, torch.bool: 3, torch.uint8: 3}
"""The dtypes that back ends read and write, as `Element` in `csrc/cpu/program.h`. Other tables come as
float64, and other leaves as int64."""

FIELDS = "log_likelihood", "died_at", "ess", "log_weights", "filtered_log_weights", "ancestors", "parents"
"""A record lists these arrays of a `State`, then the leaves of its particles and of the filtered ones."""

Record = Sequence[Tensor | None]


class Plan(NamedTuple):
    """A whole filter, but for its number of particles and its way of resampling."""

    stages: list[Stage]
    sources: list[Source]
    sites: list[tuple[Site, int, int]]
    """Each with the index of its source, and its place in a filter's row of gradients or -1."""
    start: Layout | None
    layout: Layout
    filters: int
    wide: bool
    weights: torch.dtype
    auxiliary: bool

    @property
    def largest(self) -> float:
        """Integers below this are exact."""
        return 2.0**53 if self.wide else 2.0**24


class Call(NamedTuple):
    """`steps` steps from `time`, whose observation is at `position`. All tensors are contiguous."""

    particles: int
    method: str
    threshold: float | Tensor
    seed: Tensor
    time: int
    position: int
    steps: int
    tables: Sequence[Tensor]
    start: Record
    last: Record
    """To be filled after the last step, unless it is empty."""
    every: Record
    """The same for every step, with a first axis of time. Any array may be None."""
    log_likelihood: Tensor
    gradients: Tensor | None
    """Zeros `[filters, elements of all learned sites]`, to which the gradient is added."""
