"""Any program that the interpreter accepts is safe to run. `.ci/sanitize` runs many more of these."""

import math
import os
import random

import pytest
import torch

from particlerl import _cpu
from particlerl.ops.backends import cpu

DTYPES = torch.float32, torch.float64, torch.int64, torch.uint8
ODD = 0, 1, -1, 0.5, 7, 30, 1e-40, 2**24, 2**31, -(2**63), 1e30, -1e300, math.inf, -math.inf, math.nan
CODES = {name: code for code, name in enumerate(_cpu.operations)}
POINTWISE = [*_cpu.operations[: CODES["time"]], "load", "check"]
DRAWN = ["particle", "uniform", "normal", "binomial", "poisson", "gamma"]
CASES, GUARD = int(os.environ.get("PARTICLERL_FUZZ_CASES", 250)), 0 if "ASAN_OPTIONS" in os.environ else 64


class Case:
    """A random plan that is valid but for the rare number that `maybe` spoils, and a call of it."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.spoils, self.guards = rng.choice([0, 0, 0.002]), []
        self.filters, self.count = rng.choice([1, 2, 5]), rng.choice([1, 2, 15, 17, 33, 100, 513, 2049, 4100])
        self.leaves = [(rng.randrange(4), rng.randrange(4)) for _ in range(rng.randrange(1, 4))]
        self.tables = [(rng.randrange(4), rng.randrange(1, 40)) for _ in range(3)]
        self.learns, self.auxiliary, self.resumes = (rng.random() < 0.4 for _ in range(3))
        self.weights, self.gradients = rng.randrange(2), 0

    def maybe(self, value):
        spoiled = self.rng.choice([-1, value + 1, value - 1, 2 * value + 7, 2**31 - 1])
        return spoiled if self.rng.random() < self.spoils else value

    def site(self):
        rng, table = self.rng, self.rng.randrange(3)
        length, stride = self.tables[table][1], rng.randrange(4)
        size = rng.randint(1, 1 + (length - 1) // max(stride, 1))
        starts = [rng.randrange(length - (size - 1) * stride) for _ in range(rng.choice([1, self.filters]))]
        place, self.gradients = self.gradients, self.gradients + size
        return _cpu.Site(
            *map(self.maybe, (table, size, stride)), [*map(self.maybe, starts)], self.maybe(place)
        )

    def program(self, inputs, outputs, backward=False):
        rng, maybe = self.rng, self.maybe
        counts = [inputs, outputs, rng.choice([1, 5, 200]), 3, 8]
        series, uniforms = sum(counts[:3]), range(sum(counts[:4]), sum(counts))
        slots = uniforms, range(series, uniforms[0]), range(series)
        names = (
            POINTWISE,
            POINTWISE + ["time", "position"] * 9,
            POINTWISE + DRAWN * 2 + ["accumulate"] * 9 * backward,
        )

        pause, broadcast = rng.choice([uniforms[0], uniforms[0], uniforms[-1]]), (series, uniforms[-1])
        wide = {x for x in range(inputs + outputs, sum(counts)) if rng.random() < 0.3} - {pause, *broadcast}

        def instruction(level, result):
            name = rng.choice([x for x in names[level] if level or "dot" not in x] + ["copy"] * 5)
            alike = [x for x in slots[level] if (x in wide) == (result in wide)]
            operands = [rng.choice(rng.choice([alike, alike, uniforms])) for _ in range(5)]
            if "dot" in name:
                operands[1::2] = rng.choices(alike, k=2)
            operands[0] = rng.choice(slots[level]) if name == "copy" else operands[0]
            return [*map(maybe, (CODES[name], result, *operands, rng.randrange(4)))]

        results = [
            rng.choices(uniforms, k=2),
            rng.choices(slots[1], k=4),
            [*rng.choices(range(inputs, series), k=rng.randrange(9)), *range(inputs, inputs + outputs)],
        ]
        code = [[instruction(level, result) for result in each] for level, each in enumerate(results)]
        if outputs and rng.random() < 0.7:  # weights that leave the filter something to resample
            code[2].append([CODES["normal"], inputs + outputs - 1, *uniforms[:5], 9])
        constants = [0, *[rng.choice([rng.choice(ODD), rng.gauss(0, 3)]) for _ in range(5)]]
        counts, wide, broadcast = ([*map(maybe, each)] for each in (counts, wide, broadcast))
        return _cpu.Program(counts, wide, constants, code, [broadcast], maybe(pause))

    def plan(self):
        rng, columns, stages = self.rng, sum(width for _, width in self.leaves), []
        adjoints = rng.randint(0, columns)
        for index in range(rng.randint(2 - self.resumes, 3)):
            moves, kept = index > 0 or self.resumes, columns + rng.randrange(3)
            looks = moves and self.auxiliary
            stages.append(
                _cpu.Stage(
                    self.program(columns * moves + looks, kept + 1),
                    self.program(columns, 2) if looks else None,
                    self.program(columns + kept + adjoints + 1, adjoints, True) if self.learns else None,
                )
            )
        sites, start = [self.site() for _ in range(4)], self.leaves if self.resumes else []
        wide = rng.random() < 0.5
        return _cpu.FilterPlan(
            wide, self.filters, stages, self.tables, sites, start, self.leaves, self.weights
        )

    def array(self, dtype, *shape):
        """Odd values. Where no sanitizer watches, guards on both sides show a stray write."""
        values = torch.randn(math.prod(shape) + 2 * GUARD, dtype=torch.float64)
        values[self.rng.randrange(7) :: 7] = float(self.rng.choice(ODD))
        values = values.to(dtype)
        for guard in values[:GUARD], values[len(values) - GUARD :]:
            self.guards.append(guard.fill_(77))
        return values[GUARD : len(values) - GUARD].view(shape)

    def record(self, *steps):
        rows, weights = (*steps, self.filters), DTYPES[self.weights]
        arrays = [self.array(dtype, *rows) for dtype in (torch.float64, torch.int64, weights)]
        arrays += [self.array(dtype, *rows, self.count) for dtype in (weights, weights, *[torch.int64] * 2)]
        return arrays + [
            self.array(DTYPES[kind], *rows, self.count, width) for kind, width in self.leaves * 2
        ]

    def run(self, plan):
        """The record of the last step."""
        rng = self.rng
        steps = rng.choice([1, 2, 5, 70 if self.count <= 100 else 3])
        start, last = self.record() if self.resumes else [], self.record()
        if start:
            start[5].random_(self.count)
        every = [rng.choice([array, None]) for array in self.record(steps)] if rng.random() < 0.5 else []
        tables = [self.array(DTYPES[kind], size) for kind, size in self.tables]
        results = [self.array(torch.float64, self.filters, size) for size in (1, self.gradients)]
        total, gradients = (x.data_ptr() for x in results)
        getattr(_cpu, rng.choice(cpu.INSTRUCTION_SETS)).run_filter(
            plan, self.count, rng.choice([0, 2**40]), rng.randrange(9), steps, rng.getrandbits(63),
            rng.randrange(5), self.auxiliary, rng.choice([0, 0.5, 1]), 0,
            *[[0 if x is None else x.data_ptr() for x in each] for each in (tables, start, last, every)],
            total, gradients * self.learns, rng.randint(1, 3),
        )  # fmt: skip
        return last


def test_a_random_plan_is_refused_or_stays_within_its_memory():
    refused = resampled = 0
    for seed in range(CASES):
        case = Case(seed)
        try:
            plan = case.plan()
        except ValueError:
            assert case.spoils, seed
            refused += 1
            continue
        log_likelihood, _, _, log_weights, _, ancestors, parents, *_ = case.run(plan)
        assert all((guard == 77).all() for guard in case.guards), seed
        assert all(((indices >= 0) & (indices < case.count)).all() for indices in (ancestors, parents)), seed
        totals = log_weights.exp().sum(-1)[log_likelihood.isfinite()]
        assert totals.tolist() == pytest.approx([1] * len(totals), abs=1e-3), seed
        resampled += bool((ancestors != torch.arange(case.count)).any())
    assert min(refused, resampled) > CASES / 20
