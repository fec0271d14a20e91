"""The models of `compiled.py`, each as a user writes it in torch and as an expert writes it by hand.

A hand-written step is scalar code that numba compiles for one particle and JAX for arrays of them. It leaves
out the matrices' zeros and half of a symmetric one, and takes its functions from `m`. All start from a
constant, a step before the first observation.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Binomial, Independent, MultivariateNormal, Normal, Poisson

from particlerl import smc

HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)


@dataclass
class Volatility:
    mean: Tensor
    decay: Tensor
    noise: Tensor
    initial_time = -1

    def initial(self) -> float:
        return -1.0

    def transition(self, t: int, x: Tensor) -> Normal:
        return Normal(self.mean + self.decay * (x - self.mean), self.noise)

    def observation(self, t: int, x: Tensor) -> Normal:
        return Normal(0.0, (x / 2).exp())


def volatility(m: Any) -> Callable[..., Any]:
    normal, exp = m.normal, m.exp

    def step(rng: Any, p: Any, t: Any, x: Any, y: Any) -> Any:
        new = p[0] + p[1] * (x[0] - p[0]) + p[2] * normal(rng)
        return (new,), -0.5 * (y[0] * y[0] * exp(-new) + new) - HALF_LOG_TAU

    return step


@dataclass
class Linear:
    matrix: Tensor
    noise: Tensor
    initial_time = -1

    def initial(self) -> Tensor:
        return torch.zeros(4)

    def transition(self, t: int, x: Tensor) -> Independent:
        return Independent(Normal(x @ self.matrix.T, self.noise), 1)

    def observation(self, t: int, x: Tensor) -> Independent:
        return Independent(Normal(x, 1.0), 1)


def linear(m: Any) -> Callable[..., Any]:
    normal = m.normal

    def step(rng: Any, p: Any, t: Any, x: Any, y: Any) -> Any:
        a = p[0] * x[0] + p[1] * x[1] + p[2] * x[2] + p[3] * x[3] + p[16] * normal(rng)
        b = p[4] * x[0] + p[5] * x[1] + p[6] * x[2] + p[7] * x[3] + p[16] * normal(rng)
        c = p[8] * x[0] + p[9] * x[1] + p[10] * x[2] + p[11] * x[3] + p[16] * normal(rng)
        d = p[12] * x[0] + p[13] * x[1] + p[14] * x[2] + p[15] * x[3] + p[16] * normal(rng)
        squares = (y[0] - a) ** 2 + (y[1] - b) ** 2 + (y[2] - c) ** 2 + (y[3] - d) ** 2
        return (a, b, c, d), -0.5 * squares - 4 * HALF_LOG_TAU

    return step


@dataclass
class Epidemic:
    infection: Tensor
    recovery: Tensor
    initial_time = -1

    def initial(self) -> dict[str, float]:
        return {"S": 762.0, "I": 1.0}

    def transition(self, t: int, x: dict[str, Tensor]) -> dict[str, Tensor]:
        susceptible, infected = x["S"], x["I"]
        for _ in range(4):
            new = Binomial(susceptible, 1 - torch.exp(-self.infection * infected / (4 * 763))).sample()
            recovered = Binomial(infected, 1 - torch.exp(-self.recovery / 4)).sample()
            susceptible, infected = susceptible - new, infected + new - recovered
        return {"S": susceptible, "I": infected}

    def observation(self, t: int, x: dict[str, Tensor]) -> smc.NegativeBinomial:
        return smc.NegativeBinomial(0.95 * x["I"], 10.0)


def epidemic(m: Any) -> Callable[..., Any]:
    binomial, exp, log = m.binomial, m.exp, m.log

    def step(rng: Any, p: Any, t: Any, x: Any, y: Any) -> Any:
        susceptible, infected, recovery = x[0], x[1], 1 - exp(-p[1] / 4)
        for _ in range(4):
            new = binomial(rng, susceptible, 1 - exp(-p[0] * infected / (4 * 763)))
            susceptible, infected = susceptible - new, infected + new - binomial(rng, infected, recovery)
        mean = 0.95 * infected + 1e-30
        return (susceptible, infected), y[1] + y[0] * log(mean) - (y[0] + 10) * log(mean + 10)

    return step


class Tracker:
    """A target in the plane that cruises or manoeuvres. Each particle has a regime and a Kalman filter."""

    initial_time = -1

    def __init__(self, noises: Tensor, error: Tensor) -> None:
        self.noises, self.error = noises, error
        self.motion = torch.tensor([[1.0, 0, 1, 0], [0, 1, 0, 1], [0, 0, 1, 0], [0, 0, 0, 1]])
        self.sensor = torch.eye(2, 4)

    def initial(self) -> dict[str, Any]:
        return {"regime": 0.0, "mean": torch.zeros(4), "covariance": torch.eye(4)}

    def transition(self, t: int, x: dict[str, Tensor]) -> dict[str, Any]:
        return x | {"regime": Bernoulli(0.1 + 0.7 * x["regime"])}

    def weigh(self, t: int, x: dict[str, Tensor], y: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        motion, sensor = self.motion, self.sensor
        noise = self.noises[x["regime"].long()][..., None, None] * torch.eye(4)
        mean, covariance = x["mean"] @ motion.T, motion @ x["covariance"] @ motion.T + noise
        spread = sensor @ covariance @ sensor.T + self.error * torch.eye(2)
        gain = covariance @ sensor.T @ torch.linalg.inv(spread)
        predicted = mean @ sensor.T
        mean = mean + (gain @ (y - predicted)[..., None])[..., 0]
        updated = x | {"mean": mean, "covariance": covariance - gain @ sensor @ covariance}
        return updated, MultivariateNormal(predicted, spread).log_prob(y)


def tracker(m: Any) -> Callable[..., Any]:
    uniform, log = m.uniform, m.log

    def step(rng: Any, p: Any, t: Any, x: Any, y: Any) -> Any:
        regime = 1.0 * (uniform(rng) < 0.1 + 0.7 * x[0])
        q, m0, m1 = p[0] + regime * (p[1] - p[0]), x[1] + x[3], x[2] + x[4]
        c02, c03, c12, c13 = x[7] + x[12], x[8] + x[13], x[10] + x[13], x[11] + x[14]
        c00, c01, c11 = x[5] + x[7] + c02 + q, x[6] + x[10] + c03, x[9] + x[11] + c13 + q
        s0, s1, e0, e1 = c00 + p[2], c11 + p[2], y[0] - m0, y[1] - m1
        inverse = 1 / (s0 * s1 - c01 * c01)
        i00, i01, i11 = s1 * inverse, -c01 * inverse, s0 * inverse
        a0, a1, a2, a3 = (
            c00 * i00 + c01 * i01,
            c01 * i00 + c11 * i01,
            c02 * i00 + c12 * i01,
            c03 * i00 + c13 * i01,
        )
        b0, b1, b2, b3 = (
            c00 * i01 + c01 * i11,
            c01 * i01 + c11 * i11,
            c02 * i01 + c12 * i11,
            c03 * i01 + c13 * i11,
        )
        new = (
            regime,
            m0 + a0 * e0 + b0 * e1, m1 + a1 * e0 + b1 * e1,
            x[3] + a2 * e0 + b2 * e1, x[4] + a3 * e0 + b3 * e1,
            c00 - a0 * c00 - b0 * c01, c01 - a0 * c01 - b0 * c11,
            c02 - a0 * c02 - b0 * c12, c03 - a0 * c03 - b0 * c13,
            c11 - a1 * c01 - b1 * c11, c12 - a1 * c02 - b1 * c12, c13 - a1 * c03 - b1 * c13,
            x[12] + q - a2 * c02 - b2 * c12, x[13] - a2 * c03 - b2 * c13,
            x[14] + q - a3 * c03 - b3 * c13,
        )  # fmt: skip
        squares = i00 * e0 * e0 + 2 * i01 * e0 * e1 + i11 * e1 * e1
        return new, 0.5 * (log(inverse) - squares) - 2 * HALF_LOG_TAU

    return step


@dataclass
class Growth:
    """That of Gordon, Salmond and Smith (1993)."""

    noise: Tensor
    initial_time = -1

    def initial(self) -> float:
        return 0.1

    def transition(self, t: int, x: Tensor) -> Normal:
        return Normal(x / 2 + 25 * x / (1 + x**2) + 8 * math.cos(1.2 * t), self.noise)

    def observation(self, t: int, x: Tensor) -> Normal:
        return Normal(x**2 / 20, 1.0)


def growth(m: Any) -> Callable[..., Any]:
    normal, cos = m.normal, m.cos

    def step(rng: Any, p: Any, t: Any, x: Any, y: Any) -> Any:
        new = x[0] / 2 + 25 * x[0] / (1 + x[0] * x[0]) + 8 * cos(1.2 * t) + p[0] * normal(rng)
        return (new,), -0.5 * (y[0] - new * new / 20) ** 2 - HALF_LOG_TAU

    return step


@dataclass
class Bearings:
    noise: Tensor
    initial_time = -1

    def initial(self) -> Tensor:
        return torch.tensor([20.0, -5.0, 0.1, 0.2])

    def transition(self, t: int, x: Tensor) -> Tensor:
        velocity = x[..., 2:] + self.noise * torch.randn_like(x[..., 2:])
        return torch.cat([x[..., :2] + velocity, velocity], -1)

    def observation(self, t: int, x: Tensor) -> Normal:
        return Normal(torch.atan2(x[..., 1], x[..., 0]), 0.05)


def bearings(m: Any) -> Callable[..., Any]:
    normal, arctan2 = m.normal, m.arctan2

    def step(rng: Any, p: Any, t: Any, x: Any, y: Any) -> Any:
        u, v = x[2] + p[0] * normal(rng), x[3] + p[0] * normal(rng)
        error = (y[0] - arctan2(x[1] + v, x[0] + u)) * 20
        return (x[0] + u, x[1] + v, u, v), -0.5 * error * error - (HALF_LOG_TAU + math.log(0.05))

    return step


@dataclass
class Ricker:
    rate: Tensor
    noise: Tensor
    initial_time = -1

    def initial(self) -> float:
        return 0.0

    def transition(self, t: int, x: Tensor) -> Normal:
        return Normal(self.rate + x - x.exp(), self.noise)

    def observation(self, t: int, x: Tensor) -> Poisson:
        return Poisson(10 * x.exp())


def ricker(m: Any) -> Callable[..., Any]:
    normal, exp = m.normal, m.exp

    def step(rng: Any, p: Any, t: Any, x: Any, y: Any) -> Any:
        new = p[0] + x[0] - x[1] + p[1] * normal(rng)
        size = exp(new)
        return (new, size), y[0] * new - 10 * size + y[1]

    return step


class Problem(NamedTuple):
    """`step` has the parameters laid end to end, and an observation followed by its `constant` term."""

    model: Callable[..., Any]
    parameters: list[Any]
    step: Callable[[Any], Callable[..., Any]]
    start: list[float]
    steps: int
    constant: Callable[[Tensor], Tensor] | None = None

    def series(self) -> Tensor:
        torch.manual_seed(0)
        if self.model is Epidemic:
            return torch.tensor([1, 6, 26, 73, 222, 293, 258, 236, 191, 124, 69, 26, 11, 4.0])
        if self.model is Tracker:
            manoeuvres = (torch.arange(self.steps) % 15 < 5)[:, None]
            velocity = (torch.randn(self.steps, 2) * (0.1 + 0.9 * manoeuvres)).cumsum(0)
            return velocity.cumsum(0) + torch.randn(self.steps, 2)
        return smc.simulate(self.model(*map(torch.tensor, self.parameters)), self.steps).observations


_MATRIX = [[0.4 ** (1 + abs(i - j)) for j in range(4)] for i in range(4)]
_UPPER = [1.0, 0, 0, 0, 1, 0, 0, 1, 0, 1]

PROBLEMS = {
    "volatility": Problem(Volatility, [-1.0, 0.97, 0.18], volatility, [-1.0], 750),
    "linear": Problem(Linear, [_MATRIX, 0.7], linear, [0.0] * 4, 200),
    "epidemic": Problem(
        Epidemic,
        [2.0, 0.5],
        epidemic,
        [762.0, 1.0],
        14,
        lambda y: (y + 10).lgamma() - (y + 1).lgamma() - math.lgamma(10) + 10 * math.log(10),
    ),
    "tracker": Problem(Tracker, [[0.01, 1.0], 1.0], tracker, [0.0] * 5 + _UPPER, 200),
    "growth": Problem(Growth, [10**0.5], growth, [0.1], 100),
    "bearings": Problem(Bearings, [0.02], bearings, [20.0, -5.0, 0.1, 0.2], 100),
    "ricker": Problem(
        Ricker, [2.5, 0.3], ricker, [0.0, 1.0], 100, lambda y: y * math.log(10) - (y + 1).lgamma()
    ),
}
