"""The random words, and the binomial, Poisson and gamma samplers, in plain torch.

Every back end turns the same words into draws by the same rules, so they agree except within rounding of a
decision. Each loop here asks whether all draws are done, which on a GPU waits for the device.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from particlerl.ops import outputs
from particlerl.ops.private import standard_gamma_grad

INVERTED_BELOW = 24
"""The mean from which counts are drawn by rejection."""


def _signed(word: int) -> int:
    return (word + 2**63) % 2**64 - 2**63


def keys(seeds: Tensor, shape: Sequence[int]) -> Tensor:
    """Successive states of SplitMix64, as in `csrc/common/random.h`. `seeds` has a prefix of `shape`."""
    steps = torch.arange(1, math.prod(shape[seeds.ndim :]) + 1, device=seeds.device)
    return (seeds[..., None] + steps * _signed(0x9E3779B97F4A7C15)).view(shape)


def to_uniform(key: Tensor) -> Tensor:
    """SplitMix64's output, as a multiple of 2^-52 in [0, 1)."""

    def scramble(bits: Tensor, shift: int) -> Tensor:
        return bits ^ (bits >> shift) & (2 ** (64 - shift) - 1)

    bits = scramble(key, 30) * _signed(0xBF58476D1CE4E5B9)
    bits = scramble(bits, 27) * _signed(0x94D049BB133111EB)
    return ((scramble(bits, 31) >> 12) & (2**52 - 1)).double() * 2.0**-52


def _uniform(key: Tensor, word: int) -> Tensor:
    """One of a draw's uniforms, in (0, 1). Each word comes from another stretch of the generator's cycle."""
    return to_uniform(key + _signed(word * 0xD1B54A32D192ED03)) + 2.0**-53


def _reject(
    attempt: Callable[..., Tensor], first_word: int, words: int, key: Tensor, *parameters: Tensor
) -> Tensor:
    """The first result of `attempt(*uniforms, *parameters)` that is not negative, for flat tensors."""
    draws, pending = torch.empty_like(parameters[0]), torch.arange(len(key), device=key.device)
    for word in itertools.count(first_word, words):
        if not len(pending):
            break
        uniforms = [_uniform(key[pending], word + i) for i in range(words)]
        draws[pending] = tried = attempt(*uniforms, *[parameter[pending] for parameter in parameters])
        pending = pending[tried < 0]
    return draws


def _invert(key: Tensor, mass: Tensor, rise: Tensor, odds: Tensor) -> Tensor:
    """Walks up the distribution function, from P(0) = `mass` by P(k) / P(k - 1) = `rise` / k - `odds`."""
    left = _uniform(key, 0) * (1 - 2.0**-44)  # so that it stays below the rounded sum of the masses
    draws = torch.zeros_like(left)
    for k in itertools.count(1):
        left = left - mass
        if not (left > 0).any():
            break
        draws += left > 0
        mass = mass * (rise / k - odds)
    return draws


def _stirling_error(x: Tensor) -> Tensor:
    """log x! - (x + 1/2) log x + x - log sqrt(2π). It is only rough for an x that has almost no mass."""
    return (1 / 12 - (1 / 360 - (1 / 1260 - 1 / 1680 / x**2) / x**2) / x**2) / x


def try_count(u: Tensor, v: Tensor, mean: Tensor, p: Tensor, count: Tensor | None = None) -> Tensor:
    """Hörmann's transformed rejection (1993), for p <= 1/2. A Poisson draw has p = 0 and no count.

    The hat's height is fitted to the mass itself rather than to its ratio to the mode's, which saves
    computing that. The mass of k follows from that of k + 1 in `count` + 2 trials, whose factorials are never
    of 0, by Stirling's series in terms of the distance from the mean, so that nothing large cancels.
    """
    q = 1 - p
    b = 1.15 + 2.53 * (mean * q).sqrt()
    a = 0.0248 * b + 0.01 * p - 0.0873
    reach, whole = 1 / (0.5 - (u - 0.5).abs()), mean.floor()
    offset = ((2 * a * reach + b) * (u - 0.5) + (mean - whole + 0.5)).floor()
    k, excess = whole + offset, offset + (whole - mean + 1 - 2 * p)
    above = k + 1
    if count is None:
        exponent = excess - above * (excess / mean).log1p() - _stirling_error(above)
        inside, spread, scale = k >= 0, above, mean
    else:
        below, total = count - k + 1, count + 2
        exponent = _stirling_error(total) - _stirling_error(above) - _stirling_error(below)
        exponent -= above * (excess / (total * p)).log1p() + below * (-excess / (total * q)).log1p()
        inside, spread, scale = (k >= 0) & (k <= count), above * (below / total), (count + 1) * p * q
    mass = exponent.clamp(max=0).exp() * (spread / (2 * math.pi)).sqrt() / scale
    return k.where(inside & (v * (1.128 + 1.5 / b) <= mass * (a * reach**2 + b)), -1)


def _binomial(key: Tensor, count: Tensor, probability: Tensor) -> Tensor:
    p = torch.minimum(probability, 1 - probability)
    valid = (count >= 0) & (count.frac() == 0) & (p >= 0)
    n, p = count.where(valid, 0), p.where(valid, 0)
    large, odds = n * p >= INVERTED_BELOW, p / (1 - p)
    few = n.masked_fill(large, 0)
    draws = _invert(key, (few * (-p).log1p()).exp(), (few + 1) * odds, odds)
    draws[large] = _reject(try_count, 0, 2, key[large], (n * p)[large], p[large], n[large])
    return (n - draws).where(probability > 0.5, draws).where(valid, math.nan)


def _poisson(key: Tensor, rate: Tensor) -> Tensor:
    ordinary = (rate >= 0) & (rate < math.inf)
    large, zeros = ordinary & (rate >= INVERTED_BELOW), torch.zeros_like(rate)
    small = rate.where(ordinary & ~large, 0)
    draws = _invert(key, (-small).exp(), small, zeros)
    draws[large] = _reject(try_count, 0, 2, key[large], rate[large], zeros[large])
    return draws.where(ordinary, rate.where(rate > 0, math.nan))


def _try_gamma(radius: Tensor, angle: Tensor, u: Tensor, d: Tensor) -> Tensor:
    """Marsaglia and Tsang's method (2000): d (1 + t)³, where t is normal with variance 1 / 9d.

    The log of the chance to accept is 3d times what log(1 + t) has beyond its third power.
    """
    t = (radius.log() * (-2 / 9) / d).sqrt() * ((angle - 0.5) * math.pi).sin()
    series = sum((-1) ** (n + 1) * t**n / n for n in range(4, 10))
    rest = torch.where(t.abs() < 2**-5, series, t.log1p() - t + t**2 / 2 - t**3 / 3)
    return (d * (1 + t) ** 3).where((t > -1) & (u <= (3 * (d * rest)).exp()), -1)


def _gamma(key: Tensor, concentration: Tensor) -> Tensor:
    # Below 1, a draw is one of concentration + 1 times a uniform to the power 1 / concentration.
    ordinary, small = (concentration > 0) & (concentration < math.inf), concentration < 1
    draws = _reject(_try_gamma, 1, 3, key, (concentration + small).where(ordinary, 1) - 1 / 3)
    draws = (draws * (_uniform(key, 0).log() / concentration).exp()).where(small, draws)
    return draws.where(ordinary, concentration.where(concentration >= 0, math.nan))


_SAMPLERS: dict[str, Callable[..., Tensor]] = {"binomial": _binomial, "poisson": _poisson, "gamma": _gamma}


def sample(law: str, seeds: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
    results = (draws,) = outputs.sample(law, seeds, *parameters)
    flat = [parameter.double().flatten() for parameter in parameters]
    draws.copy_(_SAMPLERS[law](keys(seeds, draws.shape).flatten(), *flat).view(draws.shape))
    if law == "gamma":  # never 0 by underflow, so that its logarithm is finite
        draws.masked_fill_((draws < (tiny := torch.finfo(draws.dtype).tiny)) & (parameters[0] > 0), tiny)
    return results


def gamma_backward(concentration: Tensor, draws: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    slope = standard_gamma_grad(concentration.to(draws.dtype), draws)
    return ((grad * slope).masked_fill((grad == 0) | (draws == 0), 0).contiguous(),)
