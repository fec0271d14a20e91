"""Whole bootstrap filters, beside the same model in JAX, `particles` and Pyro.

The model is x_t = 0.9 x_{t-1} + N(0, 1), y_t = x_t + N(0, 1). Every filter resamples systematically when its
ESS falls below K / 2, and is checked against the Kalman filter. Times are for a series of 32 observations.
The floor is the model's own code, which only builds its distributions.
"""

import functools
import importlib.util
import math
from collections.abc import Callable
from typing import Any

import harness
import numpy as np
import torch
from torch import Tensor
from torch.distributions import Normal

from particlerl import smc

DECAY, STEPS = 0.9, 32
SHAPES = [(1, 100), (1, 1000), (1, 10_000), (1, 100_000), (1, 1_000_000), (256, 1000)]
LOG_NORMALIZER = 0.5 * math.log(2 * math.pi)

Filter = Callable[[], tuple[Any, Any]]
"""Returns the log-likelihood and the last filtered mean of each series."""


def simulate(rows: int) -> np.ndarray:
    rng, x, series = np.random.default_rng(0), 0.0, []
    for _ in range(STEPS):
        x = DECAY * x + rng.standard_normal(rows)
        series.append(x + rng.standard_normal(rows))
    return np.array(series, dtype=np.float32)


def kalman(series: np.ndarray, decay: float = DECAY) -> tuple[Any, Any]:
    log_likelihood, mean, variance = 0.0, 0.0, 0.0
    for y in series.astype(np.float64):
        mean, variance = decay * mean, decay**2 * variance + 1
        log_likelihood -= 0.5 * ((y - mean) ** 2 / (variance + 1) + math.log(variance + 1)) + LOG_NORMALIZER
        variance /= variance + 1
        mean = mean + variance * (y - mean)
    return log_likelihood, mean


class Model:
    decay, one = torch.tensor(DECAY), torch.tensor(1.0)

    def initial(self) -> Normal:
        return Normal(0.0, self.one, validate_args=False)

    def transition(self, t: int, x: Tensor) -> Normal:
        return Normal(self.decay * x, self.one, validate_args=False)

    def observation(self, t: int, x: Tensor) -> Normal:
        return Normal(x, self.one, validate_args=False)


def ours(series: np.ndarray, count: int, mode: str) -> Filter:
    observations = torch.from_numpy(series).squeeze(1)
    particle_filter = smc.ParticleFilter(Model(), count, batch_shape=observations.shape[1:])

    def run() -> tuple[Tensor, Tensor]:
        state = particle_filter.run(observations).state
        return state.log_likelihood, state.mean()

    torch.compiler.reset()
    if mode == "compiled update":
        particle_filter.update = torch.compile(particle_filter.update, fullgraph=True)
    return torch.compile(run, fullgraph=True) if mode == "compiled run" else run


def jax_filters(series: np.ndarray, count: int) -> dict[str, Filter]:
    """One `scan` under `jit`, in each of the forms that is fastest at some shape."""
    import jax
    import jax.numpy as jnp

    def systematic(u: Any, weights: Any) -> Any:
        # Marking where each run ends is several times faster than BlackJAX's binary search.
        ends = jnp.ceil(jnp.cumsum(weights) * count - u).astype(jnp.int32)
        return jnp.cumsum(
            jnp.zeros(count, jnp.int32).at[ends[:-1]].add(1, mode="drop", indices_are_sorted=True)
        )

    def run(noise_first: bool, key: Any, observations: Any) -> tuple[Any, Any]:
        def step(carry: Any, inputs: Any) -> Any:
            (x, log_w), (y, u, noise) = carry, inputs
            x = DECAY * x + (noise if noise_first else jax.random.normal(noise, (count,)))
            log_w = log_w - 0.5 * (y - x) ** 2
            top = log_w.max()
            weights = jnp.exp(log_w - top)
            total = weights.sum()
            carry = jax.lax.cond(
                total**2 < 0.5 * count * (weights @ weights),
                lambda: (x.at[systematic(u, weights / total)].get(mode="promise_in_bounds"), uniform),
                lambda: (x, log_w - (top + jnp.log(total))),
            )
            return carry, top + jnp.log(total) - LOG_NORMALIZER

        uniform, (first, second) = jnp.full(count, -math.log(count), jnp.float32), jax.random.split(key)
        noise = jax.random.normal(first, (STEPS, count)) if noise_first else jax.random.split(first, STEPS)
        inputs = observations, jax.random.uniform(second, (STEPS,)), noise
        (x, log_w), evidence = jax.lax.scan(step, (jnp.zeros(count), uniform), inputs)
        return evidence.sum(), jnp.exp(log_w) @ x

    def jitted(noise_first: bool, vmap: bool) -> Filter:
        one = functools.partial(run, noise_first)
        call = jax.jit(jax.vmap(one) if vmap else lambda *args: jax.lax.map(lambda pair: one(*pair), args))
        args = jax.random.split(jax.random.key(0), series.shape[1]), jnp.asarray(series.T)
        return lambda: jax.block_until_ready(call(*args))

    filters = {"jax": jitted(False, False), "jax/noise first": jitted(True, False)}
    return filters if series.shape[1] == 1 else {**filters, "jax/vmap": jitted(False, True)}


def particles_filters(series: np.ndarray, count: int) -> dict[str, Filter]:
    """A Feynman-Kac model in plain NumPy, which is faster than the library's SciPy distributions."""
    import particles

    rng = np.random.Generator(np.random.SFC64(0))

    class Bootstrap(particles.FeynmanKac):
        def __init__(self, observations: np.ndarray) -> None:
            self.observations, self.T = observations.tolist(), STEPS

        def M0(self, N: int) -> np.ndarray:
            return rng.standard_normal(N)

        def M(self, t: int, xp: np.ndarray) -> np.ndarray:
            return DECAY * xp + rng.standard_normal(len(xp))

        def logG(self, t: int, xp: np.ndarray, x: np.ndarray) -> np.ndarray:
            return -0.5 * (x - self.observations[t]) ** 2 - LOG_NORMALIZER

    def run(observations: np.ndarray) -> tuple[float, float]:
        algorithm = particles.SMC(Bootstrap(observations), N=count, collect="off")
        algorithm.run()
        return algorithm.logLt, np.einsum("k,k", algorithm.W, algorithm.X)

    np.random.seed(0)
    return {"particles": lambda: tuple(zip(*map(run, series.T), strict=True))}


def pyro_filters(series: np.ndarray, count: int) -> dict[str, Filter]:
    """`SMCFilter` has no batch of filters, and does not estimate the likelihood."""
    import pyro

    normal = functools.partial(pyro.distributions.Normal, scale=Model.one, validate_args=False)

    class Guide:
        def init(self, state: Any, y: Tensor) -> None:
            pass

        step = init

    class Bootstrap:
        """A site that the guide leaves out is drawn from the model, and costs no density ratio."""

        def init(self, state: Any, y: Tensor) -> None:
            state["x"] = torch.zeros(count)
            self.step(state, y)

        def step(self, state: Any, y: Tensor) -> None:
            state["x"] = normal(Model.decay * state["x"]).rsample()
            pyro.sample("y", normal(state["x"]), obs=y)

    def run(observations: Tensor) -> Tensor:
        algorithm = pyro.infer.SMCFilter(Bootstrap(), Guide(), count, max_plate_nesting=0)
        # In float32 its cumulative weights can end below 1, and resampling then raises IndexError.
        algorithm.state._log_weights = torch.zeros(count, dtype=torch.float64)
        algorithm.init(observations[0])
        for y in observations[1:]:
            algorithm.step(y)
        return algorithm.state._log_weights.softmax(0) @ algorithm.state["x"].double()

    return {"pyro": lambda: (None, torch.stack([run(row) for row in torch.from_numpy(series.T)]))}


@functools.lru_cache(maxsize=1)
def peers(rows: int, count: int) -> dict[str, Filter]:
    builders = {"jax": jax_filters, "particles": particles_filters, "pyro": pyro_filters}
    installed = [build for name, build in builders.items() if importlib.util.find_spec(name)]
    return {name: call for build in installed for name, call in build(simulate(rows), count).items()}


def case(mode: str, rows: int, count: int) -> harness.Case:
    series = simulate(rows)

    def check(name: str, results: tuple[Any, Any]) -> None:
        for result, exact, spread in zip(results, kalman(series), (STEPS**0.5, 1), strict=True):
            if result is not None:
                error = np.abs(np.asarray(result) - exact).mean()
                assert error < 5 * spread / count**0.5, f"{error} from the Kalman filter"

    model, x = Model(), torch.zeros(rows, count)
    floors = {
        "model": lambda: [model.observation(t, model.transition(t, x).loc).event_shape for t in range(STEPS)]
    }
    contenders = ours(series, count, mode), peers(rows, count)
    return harness.Case(
        mode, f"{rows} × {count}", *contenders, check, floors=floors if mode == "eager" else {}
    )


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.set_defaults(seconds=0.6)
    arguments = parser.parse_args()
    if arguments.device != "cpu":
        parser.error("the peers here are set up for the CPU only")
    cases = [
        (f"{mode}, {rows} × {count:,} particles", functools.partial(case, mode, rows, count))
        for rows, count in SHAPES
        for mode in ("eager", "compiled update", "compiled run")
    ]
    with torch.inference_mode():
        harness.run(cases, arguments)
