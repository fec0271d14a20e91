"""Distributions over finitely many values, for models of tasks."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Binomial, Distribution, constraints

from particlerl.ops.resample import resample
from particlerl.smc.distributions import log_prob


class Law(Distribution):
    """A distribution that has no arguments for torch to validate."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, batch_shape: tuple[int, ...] = (), event_shape: tuple[int, ...] = ()) -> None:
        super().__init__(torch.Size(batch_shape), torch.Size(event_shape), validate_args=False)


class Integers(Law):
    """Uniform on the int64 from `low` to `high`, both included."""

    has_enumerate_support = True

    def __init__(self, low: int, high: int) -> None:
        super().__init__()
        self.low, self.high = low, high

    @property
    def support(self) -> Any:
        return constraints.integer_interval(self.low, self.high)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return torch.arange(self.low, self.high + 1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return torch.randint(self.low, self.high + 1, sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.support.check(value).log() - math.log(self.high - self.low + 1)


class Row(Law):
    """`Categorical(logits=table[rows])` for a normalised `table` [R, N], without a copy of a row for each."""

    def __init__(self, table: Tensor, rows: Tensor) -> None:
        super().__init__(rows.shape)
        self.table, self.rows = table, rows

    @property
    def support(self) -> Any:
        return constraints.integer_interval(0, self.table.shape[1] - 1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return resample(self.table[self.rows.expand(self._extended_shape(sample_shape))], 1)[..., 0]

    def log_prob(self, value: Tensor) -> Tensor:
        return look_up(self.table, torch.add(value.long(), self.rows, alpha=self.table.shape[1]))


def look_up(table: Tensor, index: Tensor) -> Tensor:
    """`table.take(index)`, several times as fast on a CPU."""
    return table.view(-1).index_select(0, index.flatten()).view(index.shape)


def count_classes(law: Any) -> int:
    """The values of a distribution of one number that can list them, and otherwise 0."""
    listed = isinstance(law, Distribution) and law.has_enumerate_support and not isinstance(law, Binomial)
    return len(law.enumerate_support()) if listed and not law.batch_shape + law.event_shape else 0


def stratified(law: Any) -> Any:
    """`law`, such that of K draws along the last axis a value of probability p has K p, rounded up or down.

    A state that never moves is otherwise often missing from the start. Only a law with classes changes.
    """
    return _Stratified(law) if count_classes(law) else law


class _Stratified(Law):
    def __init__(self, law: Distribution) -> None:
        super().__init__()
        self.law = law

    def sample(self, sample_shape: Any = ()) -> Tensor:
        *batch, count = sample_shape
        values = self.law.enumerate_support()
        draws = resample(log_prob(self.law, values).detach().expand(*batch, -1), count)
        # In their sorted order, the draws of two leaves would depend on each other.
        return look_up(values, draws.index_select(-1, torch.randperm(count, device=draws.device)))

    def log_prob(self, value: Tensor) -> Tensor:
        return log_prob(self.law, value)
