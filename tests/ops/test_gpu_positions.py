"""The Triton kernels' integer arithmetic beside Python's, at sizes that no row in a test can reach."""

import random

import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language

from particlerl.kernels import gather, positions  # noqa: E402
from particlerl.kernels.launch import launch  # noqa: E402

SIZE = 256


@triton.jit
def stretch_all(operands, SIZE: tl.constexpr):
    lanes = tl.arange(0, SIZE)
    total = tl.load(operands + SIZE + lanes).to(tl.uint64)
    span = tl.load(operands + 2 * SIZE + lanes).to(tl.uint64)
    tl.store(
        operands + lanes, positions.stretch(tl.load(operands + lanes).to(tl.uint64), total, span).to(tl.int64)
    )


@triton.jit
def divide_all(indices, divisor, SIZE: tl.constexpr):
    lanes = tl.arange(0, SIZE)
    tl.store(indices + lanes, gather._divide(tl.load(indices + lanes), divisor)[0])


@pytest.fixture
def on_triton(gpu):
    if gpu.backend != "triton":
        pytest.skip("these are Triton's functions")
    return gpu


def test_stretch_is_accurate_and_ends_exactly(on_triton):
    draw = random.Random(0)
    for _ in range(20):
        totals = [draw.randrange(2**61 - 2**45, 2**62 + 2**45) for _ in range(SIZE)]
        spans = [
            draw.randrange(min(2 ** draw.choice([1, 33, 50, 59, 61, 64]), 2**64 - 2**32)) for _ in totals
        ]
        sums = [draw.choice([0, total, draw.randrange(total)]) for total in totals]
        operands = on_triton(torch.tensor([sums, totals, spans], dtype=torch.uint64).view(torch.int64))
        launch(stretch_all, (1,), SIZE, operands, operands, SIZE)
        results = operands[0].cpu().view(torch.uint64).tolist()
        for result, cumulative, total, span in zip(results, sums, totals, spans, strict=True):
            slack = 0 if cumulative in (0, total) else 1 + (span >> 49)
            assert abs(result - cumulative * span // total) <= slack


@pytest.mark.parametrize("divisor", [2, 3, 1000, 2**30 - 1, 2**33 + 1])
def test_division_by_multiplying(on_triton, divisor):
    draw = random.Random(0)
    values = [
        draw.randrange(2**48) // divisor * divisor + draw.choice([0, 1, divisor - 1]) for _ in range(SIZE)
    ]
    indices = on_triton(torch.tensor(values))
    launch(divide_all, (1,), SIZE, indices, indices, gather._divisor(divisor), SIZE)
    assert indices.tolist() == [value // divisor for value in values]
