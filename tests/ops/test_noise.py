import numpy as np
import pytest
import torch
from scipy import stats
from torch.utils.checkpoint import checkpoint

import particlerl as prl
from particlerl.ops.noise import randn

CPU = torch.device("cpu")
GAMMA, MULTIPLIERS = 0x9E3779B97F4A7C15, (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def box_muller(seed, blocks, dtype):
    """The stream in NumPy's double precision: `[block, cosine or sine, pair]`."""
    wide = dtype is torch.float64
    z = np.uint64(seed % 2**64) + np.arange(1, 16 * blocks * (1 + wide) + 1, dtype=np.uint64) * np.uint64(
        GAMMA
    )
    for shift, multiplier in zip((30, 27), MULTIPLIERS, strict=True):
        z = (z ^ (z >> shift)) * np.uint64(multiplier)
    z ^= z >> 31
    if wide:
        tail, turn = 1 - (z[::2] >> 12) / 2**52, (z[1::2] >> 12) / 2**51 - 1
    else:
        tail, turn = ((z >> 33) * 512 + z % 512 + 0.5) / 2**40, (z % 2**32 >> 9) / 2**22 - 1
    radius, angle = np.sqrt(-2 * np.log(tail)), np.pi * np.where(turn < 0, 0.5 - turn, turn - 0.5)
    return torch.tensor(radius * [np.cos(angle), np.sin(angle)]).view(2, blocks, 16).transpose(0, 1)


@each_dtype
@pytest.mark.parametrize("size", [1, 32, 1001])
def test_every_instruction_set_follows_the_formula(on, dtype, size):
    actual = torch.ops.particlerl.noise(torch.tensor(12345), [size], dtype)
    tolerance = 2e-5 if dtype is torch.float32 else 1e-13
    assert (actual - box_muller(12345, 32, dtype).flatten()[:size]).abs().max() < tolerance


@pytest.mark.parametrize(
    ("dtype", "word", "radius"), [(torch.float32, 0, 7.539), (torch.float64, 2**64 - 1, 8.490)]
)
def test_the_most_extreme_word_reaches_far_into_the_tail(dtype, word, radius):
    for shift, multiplier in (31, MULTIPLIERS[1]), (27, MULTIPLIERS[0]), (30, 1):  # undoes the scrambling
        word = (word ^ word >> shift ^ word >> 2 * shift) * pow(multiplier, -1, 2**64) % 2**64
    seed = (word - GAMMA + 2**63) % 2**64 - 2**63
    draws = torch.ops.particlerl.noise(torch.tensor(seed), [32], dtype)
    assert draws[::16].norm().item() == pytest.approx(radius, abs=1e-3)


@each_dtype
def test_draws_are_normal_and_independent(dtype):
    x = randn((2**23,), dtype, CPU).numpy()
    assert stats.kstest(x[: 2**20], "norm").pvalue > 1e-3
    edges = np.array([-np.inf, *np.linspace(-4.5, 4.5, 37), np.inf])
    assert stats.chisquare(np.histogram(x, edges)[0], len(x) * np.diff(stats.norm.cdf(edges))).pvalue > 1e-3
    cells = (stats.norm.cdf(x[: 2**19]) * 16).astype(int)
    for lag in 1, 16, 32:
        assert stats.chisquare(np.bincount(16 * cells[lag:] + cells[:-lag])).pvalue > 1e-3


def sample(mean, **options):
    return prl.sample_proposal(mean, 1.0, 0.0, 1.0, **options)[0]


def test_a_seed_fixes_the_bits_on_any_number_of_threads():
    threads, results = torch.get_num_threads(), []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            torch.manual_seed(5)
            results += [
                sample(torch.zeros(50_001, 1), generator=g) for g in (None, torch.Generator().manual_seed(5))
            ]
    finally:
        torch.set_num_threads(threads)
    assert all(result.equal(results[0]) for result in results)


def test_transforms_see_the_randomness():
    mean = torch.zeros(2, 5000, 1, requires_grad=True)
    assert torch.equal(*torch.vmap(sample, randomness="same")(mean))
    assert not torch.equal(*torch.vmap(sample, randomness="different")(mean))
    nested = torch.vmap(torch.vmap(sample, randomness="same"), randomness="different")(
        mean.expand(2, -1, -1, -1)
    )
    assert torch.equal(*nested[0])
    assert not torch.equal(*nested[:, 0])
    assert not torch.equal(
        *torch.compile(lambda x: (sample(x), sample(x)), fullgraph=True, backend="aot_eager")(mean)
    )
    squares = checkpoint(lambda x: sample(x).square(), mean, use_reentrant=False)
    torch.testing.assert_close((torch.autograd.grad(squares.sum(), mean)[0] / 2).square(), squares)
    torch.library.opcheck(torch.ops.particlerl.noise.default, (torch.tensor(1), [3, 5], torch.float32))
