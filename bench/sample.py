"""The binomial, Poisson and gamma samplers beside NumPy, numba and torch, with a parameter for each draw."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import harness
import numba
import numpy as np
import torch
from torch import Tensor

import particlerl as prl

SIZES = 1000, 10_000, 100_000


def between(low: float, high: float, size: int) -> Tensor:
    """Uniform in the logarithm."""
    return low * (high / low) ** torch.rand(size)


REGIMES: dict[str, dict[str, Callable[[int], tuple[Tensor, ...]]]] = {
    "binomial": {
        "n 1-10, p .1": lambda k: (between(1, 10, k).round(), torch.tensor(0.1)),
        "n 500, p .001-.02": lambda k: (torch.tensor(500.0), between(0.001, 0.02, k)),
        "n 1-700, p .12": lambda k: (between(1, 700, k).round(), torch.tensor(0.12)),
        "n 1e3-1e4, p .05-.5": lambda k: (between(1e3, 1e4, k).round(), between(0.05, 0.5, k)),
        "n 1e6, p 1e-6-.1": lambda k: (torch.tensor(1e6), between(1e-6, 0.1, k)),
    },
    "poisson": {
        "rate .05-.5": lambda k: (between(0.05, 0.5, k),),
        "rate 1-10": lambda k: (between(1, 10, k),),
        "rate 10-100": lambda k: (between(10, 100, k),),
        "rate 1e3-1e6": lambda k: (between(1e3, 1e6, k),),
    },
    "gamma": {
        "shape .05-1": lambda k: (between(0.05, 1, k),),
        "shape 1-5": lambda k: (between(1, 5, k),),
        "shape 10-1000": lambda k: (between(10, 1000, k),),
    },
}


@numba.njit
def numba_binomial(count: np.ndarray, probability: np.ndarray, draws: np.ndarray) -> np.ndarray:
    for i in range(len(draws)):
        draws[i] = np.random.binomial(count[i], probability[i])
    return draws


@numba.njit
def numba_poisson(rate: np.ndarray, draws: np.ndarray) -> np.ndarray:
    for i in range(len(draws)):
        draws[i] = np.random.poisson(rate[i])
    return draws


@numba.njit
def numba_gamma(generator: np.random.Generator, concentration: np.ndarray, draws: np.ndarray) -> np.ndarray:
    for i in range(len(draws)):
        draws[i] = generator.standard_gamma(concentration[i])
    return draws


def build(law: str, regime: str, size: int, dtype: torch.dtype, device: str) -> harness.Case:
    given = [x.to(device, dtype) for x in REGIMES[law][regime](size)]
    full = [x.expand(size).contiguous() for x in given]
    arrays = [x.cpu().double().numpy() for x in full]
    generator, draws = np.random.Generator(np.random.SFC64(0)), np.empty(size)  # NumPy's fastest generator
    mean = variance = arrays[0]
    if law == "binomial":
        mean, variance = arrays[0] * arrays[1], arrays[0] * arrays[1] * (1 - arrays[1])
        arrays[0] = arrays[0].astype(np.int64)
        peers = generator.binomial, partial(numba_binomial, draws=draws), torch.binomial
    elif law == "poisson":
        peers = generator.poisson, partial(numba_poisson, draws=draws), torch.poisson
    else:
        peers = generator.standard_gamma, partial(numba_gamma, generator, draws=draws), torch._standard_gamma

    def check(name: str, result: Any) -> None:
        scores = (torch.as_tensor(result).cpu().numpy() - mean) / np.sqrt(variance)
        assert abs(scores.mean()) < 5 / size**0.5 and abs(scores.var() - 1) < 30 / size**0.5

    calls = {"torch": partial(peers[2], *full)}
    if device == "cpu":
        calls |= {"numpy": partial(peers[0], *arrays), "numba": partial(peers[1], *arrays)}
    group = f"{law} {str(dtype).removeprefix('torch.')} {size}"
    return harness.Case(group, regime, partial(getattr(prl, law), *given), calls, check)


def all_cases(args: argparse.Namespace) -> Iterator[tuple[str, Callable[[], harness.Case]]]:
    for law, regimes in REGIMES.items():
        for dtype in (torch.float32, torch.float64)[
            : 1 + (law == "gamma")
        ]:  # counts are always computed wide
            for size in SIZES:
                for regime in regimes:
                    name = f"{law} {str(dtype).removeprefix('torch.')} {size} {regime}"
                    yield name, partial(build, law, regime, size, dtype, args.device)


if __name__ == "__main__":
    arguments = harness.parser(__doc__).parse_args()
    harness.run(all_cases(arguments), arguments)
