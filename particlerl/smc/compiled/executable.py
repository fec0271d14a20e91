"""A traced filter that is ready to run, on any values of the tensors that it reads."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from particlerl.ops.backends import forced, memory
from particlerl.smc.compiled.cpu import Interpreter
from particlerl.smc.compiled.errors import GradientError, located
from particlerl.smc.compiled.plan import ELEMENTS, FIELDS, Call, Plan, Record
from particlerl.smc.compiled.sources import Source
from particlerl.smc.compiled.stages import Problem, Traced
from particlerl.smc.compiled.tape import INEXACT
from particlerl.smc.score import NO_SCORE
from particlerl.smc.state import State
from particlerl.smc.trees import tensors

_ONLY_LIKELIHOOD = (
    "of a compiled filter's results only the last log-likelihood has a gradient: detach the others, or use "
    "compile=False"
)


class Executable:
    """It holds none of the model's tensors, and so serves every model that traces alike."""

    def __init__(self, problem: Problem, traced: Traced) -> None:
        self.batch, self.device, self.layout = problem.batch, problem.device, traced.layout
        self.learns = traced.stages[0].backward is not None
        self.faults, self._patterns = traced.catalogue.faults, traced.patterns
        sources = {site.source.key: site.source for site in traced.catalogue.sites}
        numbers, sites, self.gradients = {key: i for i, key in enumerate(sources)}, [], 0
        for site in traced.catalogue.sites:
            learned = self.learns and site.source.learned
            sites.append((site, numbers[site.source.key], self.gradients if learned else -1))
            self.gradients += site.size * learned
        self.plan = Plan(
            traced.stages,
            list(sources.values()),
            sites,
            problem.start,
            traced.layout,
            math.prod(problem.batch),
            traced.catalogue.wide,
            traced.weights,
            traced.auxiliary,
        )
        self._back_ends: dict[tuple[bool, ...], Callable[[Call], tuple[int, int]]] = {}
        self._makers: dict[tuple[int, ...], list[Callable[[], Tensor]]] = {}
        self._build = self.layout.builder()
        self._converts = self.device.type != "cpu" or any(
            source.dtype not in ELEMENTS for source in self.plan.sources
        )
        self.has_narrow_leaves = any(leaf.dtype not in ELEMENTS for leaf in self.layout.leaves)
        self.new_log_likelihood = self._maker(self.batch, torch.float64)

    def serves(self, inputs: Sequence[Tensor]) -> bool:
        """Whether the matrices among `inputs` have the zeros and ones that the programs leave out."""
        return not self._patterns or all([pattern.holds(inputs) for pattern in self._patterns])

    def tables(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """What the programs read."""
        made: dict[Source, Tensor] = {}
        tables = [source.make(inputs, made) for source in self.plan.sources]
        if self._converts:
            return [x.to(self.device, x.dtype if x.dtype in ELEMENTS else torch.float64) for x in tables]
        return tables

    def _maker(self, shape: Sequence[int], dtype: torch.dtype) -> Callable[[], Tensor]:
        return memory.maker(torch.empty(shape, dtype=dtype, device="meta"), self.device)

    def new_record(self, count: int, *steps: int) -> list[Callable[[], Tensor]]:
        """What makes each array of a record, for one step or with a first axis."""
        if (makers := self._makers.get((count, *steps))) is None:
            rows, weights = (*steps, *self.batch), self.plan.weights
            arrays = [(rows, torch.float64), (rows, torch.int64), (rows, weights)]
            arrays += [((*rows, count), dtype) for dtype in (weights, weights, torch.int64, torch.int64)]
            for leaf in self.layout.leaves * 2:
                arrays.append(
                    ((*rows, count, *leaf.event), leaf.dtype if leaf.dtype in ELEMENTS else torch.int64)
                )
            if len(self._makers) > 64:
                self._makers.clear()
            makers = self._makers[count, *steps] = [self._maker(*array) for array in arrays]
        return makers

    def to_record(self, state: State) -> Record:
        """What a run that starts from `state` reads of it."""
        leaves = [x if x.dtype in ELEMENTS else x.long() for x in tensors(state.particles)]
        if not self.plan.wide and any(
            x.dtype is torch.int64 and x.numel() and x.abs().max() >= 2**24 for x in leaves
        ):
            self.plan = self.plan._replace(wide=True)
        arrays = [
            state.log_likelihood.to(self.device, torch.float64).expand(self.batch),
            state.died_at.to(self.device, torch.int64).expand(self.batch),
            None,
            state.log_weights.to(self.plan.weights),
            None,
            state.ancestors.long().expand(state.log_weights.shape),
            None,
        ]
        return [x if x is None else x.contiguous() for x in (*arrays, *leaves, *[None] * len(leaves))]

    def to_state(self, time: int, record: Sequence[Any]) -> State:
        """The state whose arrays those are."""
        log_likelihood, died_at, ess, log_weights, filtered_log_weights, ancestors, parents, *leaves = record
        build, half = self._build, len(leaves) // 2
        particles, filtered = build(leaves[:half]), build(leaves[half:])
        return State(
            time, log_likelihood, particles, log_weights, filtered, filtered_log_weights,
            ess, ancestors, parents, None, died_at,
        )  # fmt: skip

    def in_own_dtypes(self, record: Record) -> Record:
        """A record, with the leaves that were written as int64 in the model's narrower integers."""
        dtypes = [None] * len(FIELDS) + [leaf.dtype for leaf in self.layout.leaves] * 2
        return [
            x if x is None or dtype in (None, x.dtype) else x.to(dtype)
            for x, dtype in zip(record, dtypes, strict=False)
        ]

    def launch(self, call: Call, resumes: bool = False) -> None:
        """With `resumes`, the call starts from a state that the last stage has made."""
        if (
            not self.plan.wide
            and max(call.particles, call.time + call.steps, call.position + call.steps) > 2**24
        ):
            self.plan = self.plan._replace(wide=True)
        key = resumes, self.plan.wide, forced() == "triton"
        back_end = self._back_ends.get(key) or self._back_ends.setdefault(key, self._back_end(resumes))
        step, number = back_end(call)
        if step < 0:
            return
        kind, message, line = self.faults[number]
        if message == INEXACT and not self.plan.wide:
            self.plan = self.plan._replace(wide=True)
            if call.gradients is not None:
                call.gradients.zero_()
            return self.launch(call, resumes)
        if message == NO_SCORE:
            raise GradientError("the noise of a Normal is lost in the rounding of its mean", line)
        raise kind(located(f"at t = {call.time + step}, {message}", line))

    def _back_end(self, resumes: bool) -> Callable[[Call], tuple[int, int]]:
        plan = self.plan._replace(stages=self.plan.stages[-1:], start=self.layout) if resumes else self.plan
        if self.device.type == "cpu" and forced() != "triton":
            return Interpreter(plan)
        from particlerl.smc.compiled.gpu import Kernels  # it imports Triton

        return Kernels(plan, self.device)

    @functools.cached_property
    def _routes(self) -> tuple[Tensor, list[int], list[int]]:
        """For each element of the rows of gradients, its place in the learned tables laid end to end."""
        plan = self.plan
        learned = list(dict.fromkeys(table for _, table, place in plan.sites if place >= 0))
        sizes = [plan.sources[table].size for table in learned]
        firsts = dict(zip(learned, np.cumsum([0, *sizes]), strict=False))
        places = np.empty((plan.filters, self.gradients), np.int64)
        for site, table, place in plan.sites:
            if place >= 0:
                offsets = np.add.outer(site.starts, np.arange(site.size) * site.stride)
                places[:, place : place + site.size] = firsts[table] + offsets
        return torch.from_numpy(places.ravel()).to(self.device), learned, sizes

    def attach(self, call: Call) -> tuple[Record, Record]:
        """The two records of a finished call, with the gradient of the last log-likelihood."""
        places, learned, sizes = self._routes
        arrays = [*call.last, *call.every]
        real = [i for i, x in enumerate(arrays) if x is not None and x.is_floating_point()]
        given = [arrays[i] for i in real], call.gradients, places, sizes
        for i, result in zip(real, _Attach.apply(given, *[call.tables[i] for i in learned]), strict=True):
            arrays[i] = result
        return arrays[: len(call.last)], arrays[len(call.last) :]


class _Attach(torch.autograd.Function):
    """The forward pass has found the gradient already. The first result is the log-likelihood."""

    @staticmethod
    def forward(ctx: Any, given: Any, *tables: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        results, ctx.gradients, ctx.places, ctx.sizes = given
        ctx.shapes = [table.shape for table in tables]
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *others: Tensor | None) -> tuple[Tensor | None, ...]:
        if any(other is not None for other in others):
            raise RuntimeError(_ONLY_LIKELIHOOD)
        if torch.is_grad_enabled():
            raise RuntimeError("a compiled filter has no second derivatives")
        factors = grad.reshape(-1, 1)
        terms = (ctx.gradients * factors).masked_fill_(factors == 0, 0).view(-1)
        sums = terms.new_zeros(sum(ctx.sizes)).index_put_((ctx.places,), terms, accumulate=True)
        return None, *[
            part.view(shape) for part, shape in zip(sums.split(ctx.sizes), ctx.shapes, strict=True)
        ]
