"""Binomial, Poisson and gamma draws, as `ops/backends/reference_sample.py` derives them.

`binomial`, `poisson` and `gamma` are device functions. `key` is a uint64 block of the generator's states, one
for each draw, and the parameters broadcast to it. They loop until the whole block is done, and any values in
masked lanes are harmless. Counts are computed in float64 whatever the parameters' dtype.
"""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from particlerl.kernels.launch import INF, ceil_div, exp, launch
from particlerl.kernels.random import GAMMA, random_bits

INVERTED_BELOW = tl.constexpr(24)
PI = tl.constexpr(math.pi)
_BLOCK = 128  # a block waits for its slowest draw, so it is one draw for each thread


@triton.jit
def uniform(key: tl.tensor, word: tl.tensor) -> tl.tensor:
    """One of a draw's float64 uniforms, in (0, 1)."""
    moved = key + tl.cast(word, tl.uint64) * 0xD1B54A32D192ED03
    bits = random_bits(moved, tl.zeros([], tl.int32)) >> 12 | 0x3FF0000000000000
    return bits.to(tl.float64, bitcast=True) - (1 - 2.0**-53)


@triton.jit
def normal(key: tl.tensor, word: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A standard normal draw from `word` and the word after it, by Box and Muller's method."""
    angle = (uniform(key, word + 1).to(DTYPE) - 0.5) * PI
    sine = tl.full(angle.shape, 1, DTYPE)  # `tl.sin` needs a stack, for angles that never occur here
    for n in tl.static_range(10 if angle.dtype == tl.float64 else 6, 0, -1):
        sine = tl.fma(sine, angle * angle * (-1 / (2 * n * (2 * n + 1))), tl.full([], 1, DTYPE))
    return tl.sqrt(-2 * tl.log(uniform(key, word).to(DTYPE))) * (angle * sine)


@triton.jit
def _any(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) > 0


@triton.jit
def _log1p(x: tl.tensor) -> tl.tensor:
    """The last term restores what rounding 1 + x took from a small x."""
    total = 1 + x
    return tl.log(total) + (x - (total - 1)) * tl.maximum(2 - total, 0)


@triton.jit
def _stirling_error(x: tl.tensor) -> tl.tensor:
    inverse = 1 / x
    square = inverse * inverse
    return inverse * (1 / 12 - square * (1 / 360 - square * (1 / 1260 - square * (1 / 1680))))


@triton.jit
def _try_count(
    key: tl.tensor, word: tl.tensor, n: tl.tensor, p: tl.tensor, BINOMIAL: tl.constexpr
) -> tl.tuple:
    q = 1 - p
    mean = n * p if BINOMIAL else n
    b = 1.15 + 2.53 * tl.sqrt(mean * q)
    a = 0.0248 * b + 0.01 * p - 0.0873
    u = uniform(key, word) - 0.5
    reach = 1 / (0.5 - tl.abs(u))
    whole = tl.floor(mean)
    offset = tl.floor((2 * a * reach + b) * u + (mean - whole + 0.5))
    k = whole + offset
    above = k + 1
    excess = offset + (whole - mean + 1 - 2 * p)
    if BINOMIAL:
        below = n - k + 1
        total = n + 2
        exponent = _stirling_error(total) - _stirling_error(above) - _stirling_error(below)
        exponent -= above * _log1p(excess / (total * p)) + below * _log1p(-excess / (total * q))
        inside, spread, scale = (k >= 0) & (k <= n), above * (below / total), (n + 1) * p * q
    else:
        exponent = excess - above * _log1p(excess / mean) - _stirling_error(above)
        inside, spread, scale = k >= 0, above, mean
    mass = exp(tl.minimum(exponent, 0)) * tl.sqrt(spread * (0.5 / PI)) / scale
    return k, inside & (uniform(key, word + 1) * (1.128 + 1.5 / b) <= mass * (a * reach * reach + b))


@triton.jit
def _count(key: tl.tensor, n: tl.tensor, p: tl.tensor, BINOMIAL: tl.constexpr) -> tl.tensor:
    """For valid parameters of the key's shape. For a Poisson draw, n is the rate and p is 0."""
    pending = (n * p if BINOMIAL else n) >= INVERTED_BELOW
    draws = tl.zeros_like(n)
    if _any(~pending):
        odds = p / (1 - p)
        rise = (n + 1) * odds if BINOMIAL else n
        mass = tl.where(pending, 0, exp(n * _log1p(-p) if BINOMIAL else -n))
        left = tl.where(pending, 0, uniform(key, 0) * (1 - 2.0**-44)) - mass
        k = tl.zeros([], tl.float64)
        while _any(left > 0) & (k < 96):  # beyond it lies a mass below 1e-27
            for _ in tl.static_range(4):
                k += 1
                draws = tl.where(left > 0, k, draws)
                mass *= rise / k - odds
                left -= mass
    word = 0
    while _any(pending):
        tried, accepted = _try_count(key, word, n, p, BINOMIAL)
        draws = tl.where(pending, tried, draws)
        pending &= ~accepted
        word += 2
    return draws


@triton.jit
def binomial(key: tl.tensor, count: tl.tensor, probability: tl.tensor) -> tl.tensor:
    """Draws in the dtype of `probability`."""
    zeros = tl.zeros(key.shape, tl.float64)
    n, chance = count.to(tl.float64) + zeros, probability.to(tl.float64) + zeros
    valid = (n >= 0) & (n - tl.floor(n) == 0) & (chance >= 0) & (chance <= 1)
    draws = _count(key, tl.where(valid, n, 0), tl.where(valid, tl.minimum(chance, 1 - chance), 0), True)
    return tl.where(valid, tl.where(chance > 0.5, n - draws, draws), float("nan")).to(probability.dtype)


@triton.jit
def poisson(key: tl.tensor, rate: tl.tensor) -> tl.tensor:
    """Draws in the dtype of `rate`."""
    zeros = tl.zeros(key.shape, tl.float64)
    ordinary = (rate >= 0) & (rate < INF)
    draws = _count(key, tl.where(ordinary, rate.to(tl.float64), zeros), zeros, False).to(rate.dtype)
    return tl.where(ordinary, draws, tl.where(rate > 0, rate, float("nan")))


@triton.jit
def gamma(key: tl.tensor, concentration: tl.tensor) -> tl.tensor:
    """Draws of rate 1, in the dtype of `concentration`."""
    DTYPE: tl.constexpr = concentration.dtype
    ordinary = (concentration > 0) & (concentration < INF)
    d = tl.where(ordinary, tl.where(concentration < 1, concentration + 1, concentration), 1) - 1 / 3
    deviation = (1 / 3) / tl.sqrt(d)
    draws, pending = tl.zeros(key.shape, DTYPE), tl.full(key.shape, 1, tl.int1)
    word = 1
    while _any(pending):
        t = normal(key, word, DTYPE) * deviation
        root, square, near = 1 + t, t * t, tl.abs(t) < 2.0**-5
        series = -1 / 4 + t * (1 / 5 + t * (-1 / 6 + t * (1 / 7 + t * (-1 / 8 + t * (1 / 9)))))
        rest = tl.where(near, square * square * series, tl.log(root) - t + square * (0.5 - t * (1 / 3)))
        draws = tl.where(
            pending, tl.where(near, d + d * t * (3 + t * (3 + t)), d * root * root * root), draws
        )
        pending &= ~((root > 0) & (uniform(key, word + 2).to(DTYPE) <= exp(3 * (d * rest))))
        word += 3
    draws = tl.where(concentration < 1, draws * exp(tl.log(uniform(key, 0).to(DTYPE)) / concentration), draws)
    tiny = tl.full([], 2.0**-1022 if draws.dtype == tl.float64 else 2.0**-126, DTYPE)
    return tl.where(
        ordinary, tl.maximum(draws, tiny), tl.where(concentration >= 0, concentration, float("nan"))
    )


@triton.jit(do_not_specialize=["size", "share", "run", "last_run"])
def _draw(
    seeds: tl.tensor,
    draws: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    size: tl.tensor,
    share: tl.tensor,
    run: tl.tensor,
    last_run: tl.tensor,
    LAW: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each seed has `share` draws, and each value of the first and the last parameter a run of them."""
    index = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    live = index < size
    key = tl.load(seeds + index // share, live, 0).to(tl.uint64) + (index % share + 1).to(tl.uint64) * GAMMA
    parameter = tl.load(last + index // last_run, live, 0)
    if LAW == "binomial":
        result = binomial(key, tl.load(first + index // run, live, 0), parameter)
    elif LAW == "poisson":
        result = poisson(key, parameter)
    else:
        result = gamma(key, parameter)
    tl.store(draws + index, result, live)


def run(law: str, seeds: Tensor, parameters: Sequence[tuple[Tensor, int]], draws: Tensor) -> None:
    """Fills `draws`. A parameter is its dense values in their dtype, and how many draws share each."""
    if size := draws.numel():
        (first, run), (last, last_run) = parameters[0], parameters[-1]
        sizes = size, size // seeds.numel(), run, last_run
        constants = law, tl.int32 if size < 2**30 else tl.int64, _BLOCK
        launch(_draw, (ceil_div(size, _BLOCK),), _BLOCK, draws, seeds, draws, first, last, *sizes, *constants)
