"""The last rows of a table that only grows. A saved row never changes, so it is written to disk once."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np

from particlerl.config import UsageError

OWN_GROUPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

Rows = dict[str, np.ndarray]  # columns that lead with one length
Span = tuple[int, int]  # the rows from the first number up to the second


class Ring:
    """Rows are numbered from 0. It holds those from `start` up to `stop`, row i at i % `capacity`.

    `layout` gives each column's shape and type. Pages of memory are taken as they are first written.
    """

    def __init__(self, capacity: int, layout: dict[str, tuple[tuple[int, ...], str]]) -> None:
        row_bytes = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in layout.values())
        _require_memory(capacity, row_bytes)
        self.capacity, self.stop = capacity, 0
        self.columns = {name: np.zeros((capacity, *shape), dtype) for name, (shape, dtype) in layout.items()}
        self.saved: list[Span] = []  # what the last checkpoint refers to

    @property
    def start(self) -> int:
        return max(0, self.stop - self.capacity)

    def append(self, rows: Rows) -> None:
        """At most `capacity` rows."""
        count = len(next(iter(rows.values())))
        at = self.stop % self.capacity
        fit = min(count, self.capacity - at)
        for name, column in self.columns.items():
            column[at : at + fit] = rows[name][:fit]
            column[: count - fit] = rows[name][fit:]
        self.stop += count

    def unsaved(self) -> list[Span]:
        """The rows that `saved` lacks, cut into eighths of the ring so that old ones soon leave the disk."""
        first = max(self.start, self.saved[-1][1] if self.saved else 0)
        lap = first - first % self.capacity
        cuts = {lap + eighth * self.capacity // 8 for eighth in range(16)}
        return list(pairwise(sorted({first, self.stop} | {cut for cut in cuts if first < cut < self.stop})))

    def view(self, span: Span) -> Rows:
        """The rows of a span of `unsaved`, which never wraps around."""
        at = span[0] % self.capacity
        return {name: column[at : at + span[1] - span[0]] for name, column in self.columns.items()}

    def restore(self, pieces: Iterable[tuple[Span, Rows]]) -> None:
        for span, rows in pieces:
            self.stop = span[0]
            self.append(rows)
            self.saved.append(span)


def _container_limits() -> Iterator[float]:
    """The memory limits of this process's control groups and of their parents, in either version."""
    yield math.inf
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):
            group, name = Path(path.lstrip("/")), "memory.limit_in_bytes" if controllers else "memory.max"
            for file in (GROUPS / controllers / folder / name for folder in (group, *group.parents)):
                with suppress(OSError, ValueError):  # it is not mounted here, or says "max"
                    yield int(file.read_text())


def _require_memory(capacity: int, row_bytes: int) -> None:
    copies = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # torchrun's processes on this machine have one each
    memory = min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_container_limits()) / copies
    if capacity * row_bytes > memory:
        raise UsageError(
            f"a replay buffer of {capacity:,} steps takes {capacity * row_bytes / 1e9:,.1f} GB, and a "
            f"process here has {memory / 1e9:,.1f} GB of memory: lower --replay-size"
        )
