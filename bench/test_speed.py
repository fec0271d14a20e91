"""`pytest bench`: every op, forward and backward, under pytest-benchmark, to compare commits."""

import argparse
from collections.abc import Callable
from typing import Any

import gather
import harness
import ops
import pytest
import torch

ARGS = argparse.Namespace(device="cuda" if torch.cuda.is_available() else "cpu", full=False)
CASES = dict([*ops.all_cases(ARGS), *gather.all_cases(ARGS)])


@pytest.mark.benchmark(max_time=0.1)
@pytest.mark.parametrize("build", CASES.values(), ids=CASES)
def test_op(benchmark: Any, build: Callable[[], harness.Case]) -> None:
    torch.manual_seed(0)
    case = build()
    benchmark.group = case.group
    case.check("ours", benchmark(case.ours))
