"""The compiled filter beside the same filter hand-written in numba and in jitted JAX.

All resample systematically when the ESS falls below K / 2, and their likelihoods must agree. Our time is that
of the whole call, `ParticleFilter(model, K, compile=True).run(y)`, which looks for changes in the model and
returns the last state; the peers return the likelihood alone. Large cases take the first steps of the series.
"""

import functools
import math
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import harness
import numpy as np
import torch
from compiled_models import PROBLEMS

from particlerl import smc

SIZES = [(1, 10**n) for n in range(2, 7)] + [(64, 10**n) for n in range(2, 5)]
HUGE = [(64, 10**5), (64, 10**6)]
GRADIENTS = "volatility", "linear", "tracker"
PARTICLE_STEPS, FEWEST_STEPS = 3e6, 5

Filter = Callable[[], Any]


@functools.cache
def numba_filter(name: str) -> Any:
    """Each particle is moved and weighed in one pass, straight from its ancestor."""
    import numba

    jit = functools.partial(numba.njit, fastmath=True, error_model="numpy", nogil=True)
    inline = functools.partial(jit, inline="always")
    functions = SimpleNamespace(
        **{each: getattr(np, each) for each in ("exp", "log", "cos", "arctan2")},
        normal=inline(lambda rng: rng.standard_normal()),
        uniform=inline(lambda rng: rng.random()),
        binomial=inline(lambda rng, n, p: float(rng.binomial(int(n), p))),
    )
    step, width = inline(PROBLEMS[name].step(functions)), len(PROBLEMS[name].start)

    @jit
    def run(rng: Any, parameters: Any, start: Any, series: Any, count: int, rows: int) -> Any:
        results, old, new = np.zeros(rows), np.empty((count, width)), np.empty((count, width))
        log_weights, weights, marks = np.empty(count), np.empty(count), np.empty(count + 1, np.int32)
        for row in range(rows):
            old[0], log_weights[:], marks[:], resampled, shift = start, 0, 0, True, 0.0
            for t in range(len(series)):
                top, ancestor, y = -1e300, 0, series[t]
                for k in range(count):
                    ancestor = ancestor + marks[k] if resampled else k
                    x, increment = step(rng, parameters, t, old[ancestor], y)
                    for i in range(width):
                        new[k, i] = x[i]
                    log_weights[k] = increment if resampled else log_weights[k] - shift + increment
                    top = max(top, log_weights[k])
                total = squares = 0.0
                for k in range(count):
                    weights[k] = math.exp(log_weights[k] - top)
                    total += weights[k]
                    squares += weights[k] ** 2
                shift = top + math.log(total / count)
                results[row] += shift
                old, new, resampled = new, old, total * total < 0.5 * count * squares
                if resampled:  # marking where each run ends has no branch to mispredict
                    marks[:], position, scale = 0, rng.random(), count / total
                    for k in range(count - 1):
                        position += weights[k] * scale
                        marks[min(int(position), count)] += 1
        return results

    return run


def jax_filter(name: str, count: int, gradient: bool) -> Any:
    """One `scan`. Its gradient is the pathwise one, with that of Ścibior and Wood at resampling."""
    import jax
    import jax.numpy as jnp

    functions = SimpleNamespace(
        **{each: getattr(jnp, each) for each in ("exp", "log", "cos", "arctan2")},
        normal=lambda keys: jax.random.normal(next(keys), (count,)),
        uniform=lambda keys: jax.random.uniform(next(keys), (count,)),
        binomial=lambda keys, n, p: jax.random.binomial(next(keys), n, p),
    )
    move, equal = PROBLEMS[name].step(functions), -math.log(count)

    def run(parameters: Any, key: Any, series: Any) -> Any:
        def step(carry: Any, inputs: Any) -> Any:
            (x, log_w), (t, y, u, keys) = carry, inputs
            x, increments = move(iter(keys), parameters, t, x, y)
            x, log_w = jnp.stack(x), log_w + increments
            top = jax.lax.stop_gradient(log_w.max())
            weights = jnp.exp(log_w - top)
            total = weights.sum()
            evidence = top + jnp.log(total)

            def resample() -> Any:
                ends = (jnp.cumsum(weights * (count / total)) + u).astype(jnp.int32)
                marks = jnp.zeros(count, jnp.int32).at[ends[:-1]].add(1, mode="drop", indices_are_sorted=True)
                ancestors, options = jnp.cumsum(marks), {"mode": "promise_in_bounds"}
                kept = (log_w - evidence).at[ancestors].get(**options) if gradient else jnp.zeros(count)
                return x.at[:, ancestors].get(**options), equal + (kept - jax.lax.stop_gradient(kept))

            is_low = total**2 < 0.5 * count * (weights @ weights)
            return jax.lax.cond(is_low, resample, lambda: (x, log_w - evidence)), evidence

        steps, (first, second) = len(series), jax.random.split(key)
        start = jnp.repeat(jnp.array(PROBLEMS[name].start)[:, None], count, 1), jnp.zeros(count) + equal
        inputs = (
            jnp.arange(steps),
            series,
            jax.random.uniform(first, (steps,)),
            jax.random.split(second, (steps, 8)),
        )
        return jax.lax.scan(step, start, inputs)[1].sum()

    return jax.value_and_grad(run) if gradient else lambda *args, series: (run(*args, series),)


def peers(name: str, rows: int, count: int, series: torch.Tensor, gradient: bool) -> dict[str, Filter]:
    """Threads share out a batch."""
    import jax

    problem, threads = PROBLEMS[name], min(torch.get_num_threads(), rows)
    parameters = np.concatenate([np.ravel(value) for value in problem.parameters])
    columns = [
        series.reshape(len(series), -1),
        *([problem.constant(series)[:, None]] if problem.constant else []),
    ]
    arrays, pool = torch.cat(columns, 1).double().numpy(), ThreadPoolExecutor(threads)

    def shared(part: Callable[[int], Any]) -> Filter:
        return lambda: part(0) if threads == 1 else np.concatenate(list(pool.map(part, range(threads))))

    def jitted(vmap: bool) -> Filter:
        one = functools.partial(jax_filter(name, count, gradient), series=jax.numpy.asarray(arrays))
        call = jax.jit(
            jax.vmap(one, (None, 0)) if vmap else lambda p, keys: jax.lax.map(lambda k: one(p, k), keys)
        )
        keys, values = (
            list(jax.random.split(jax.random.key(0), (threads, rows // threads))),
            jax.numpy.asarray(parameters),
        )
        return shared(lambda part: jax.block_until_ready(call(values, keys[part]))[0])

    found = {"jax": jitted(False)} | ({"jax/vmap": jitted(True)} if rows > 1 and count <= 1000 else {})
    if not gradient:
        generators, start = (
            [np.random.Generator(np.random.SFC64(i)) for i in range(threads)],
            np.array(problem.start),
        )
        run = numba_filter(name)
        found["numba"] = shared(
            lambda part: run(generators[part], parameters, start, arrays, count, rows // threads)
        )
    return found


def ours(name: str, rows: int, count: int, series: torch.Tensor, gradient: bool) -> Filter:
    parameters = [torch.tensor(value, requires_grad=gradient) for value in PROBLEMS[name].parameters]
    model, batch = PROBLEMS[name].model(*parameters), () if rows == 1 else (rows,)
    series = series[:, None] if batch else series

    particle_filter = smc.ParticleFilter(model, count, batch_shape=batch, compile=True)

    def run() -> torch.Tensor:
        result = particle_filter.run(series).log_likelihood
        if gradient:
            torch.autograd.grad(result.sum(), parameters)
        return result.detach() if gradient else result

    return run


def case(name: str, rows: int, count: int, gradient: bool) -> harness.Case:
    series = PROBLEMS[name].series()[: max(int(PARTICLE_STEPS / (rows * count)), FEWEST_STEPS)]
    reference = float(ours(name, 1, 100_000, series, False)())

    def check(contender: str, results: Any) -> None:
        error = abs(np.median(np.asarray(results)) - reference)
        assert error < 0.1 + 100 * len(series) ** 0.5 / count**0.75, (
            f"{error} from a filter of 100,000 particles"
        )

    contenders = ours(name, rows, count, series, gradient), peers(name, rows, count, series, gradient)
    return harness.Case(f"{name}, gradient" if gradient else name, f"{rows} × {count}", *contenders, check)


def first_calls() -> None:
    """Tracing is all that a first call adds."""
    for name, problem in PROBLEMS.items():
        for gradient in (False, True)[: 1 + (name in GRADIENTS)]:
            call, start = ours(name, 1, 100, problem.series(), gradient), time.perf_counter()
            call()
            print(f"first call, {name}{', gradient' * gradient}: {time.perf_counter() - start:.3f} s")


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--threads", type=int, default=1, help="every contender is held to this many cores")
    parser.add_argument("--huge", action="store_true", help="time batches of the largest filters instead")
    parser.add_argument("--first", action="store_true", help="time the first calls instead")
    parser.set_defaults(seconds=0.1)
    arguments = parser.parse_args()
    if arguments.device != "cpu":
        parser.error("the peers here are set up for the CPU only")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.threads])
    torch.set_num_threads(arguments.threads)
    cases = [
        (
            f"{name}, {task}, {rows} × {count:,} particles",
            functools.partial(case, name, rows, count, task == "gradient"),
        )
        for task, names in (("likelihood", PROBLEMS), ("gradient", GRADIENTS))
        for name in names
        for rows, count in (HUGE if arguments.huge else SIZES)
    ]
    first_calls() if arguments.first else harness.run(cases, arguments)
