"""The compiled filter beside the same filter hand-written in numba and in jitted JAX.

All resample systematically when the ESS falls below K / 2, and their likelihoods must agree. Our time is that
of `ParticleFilter.run`, which looks for changes in the model and returns the last state; the peers return the
likelihood alone, as `bind` does. Large cases take the first steps of the series. `--only` picks a part of the
table, and `JAX_COMPILATION_CACHE_DIR` keeps JAX's programs from one part to the next.
"""

import argparse
import functools
import gc
import json
import math
import os
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from types import SimpleNamespace
from typing import Any

import harness
import numpy as np
import torch
from compiled_models import PROBLEMS
from torch.distributions import MultivariateNormal

from particlerl import smc

SIZES = [f"1x{10**n}" for n in range(2, 7)] + [f"64x{10**n}" for n in range(2, 5)]
GRADIENTS = "volatility", "linear", "tracker"
PARTICLE_STEPS, FEWEST_STEPS = {"cpu": 2e6, "cuda": 1e8}, 10
MOST_BINOMIALS_IN_JAX = 10**4  # particles. It takes three times as long over them as numba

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
    """Compiled, and ready to be timed. On a CPU, threads share out a batch."""
    import jax

    problem, threads = PROBLEMS[name], min(torch.get_num_threads(), rows) if series.is_cpu else 1
    parameters = np.concatenate([np.ravel(value) for value in problem.parameters])
    constants = [problem.constant(series)[:, None]] if problem.constant else []
    arrays = torch.cat([series.reshape(len(series), -1), *constants], 1).double().numpy(force=True)
    pool, share = ThreadPoolExecutor(threads), rows // threads

    def shared(part: Callable[[int], Any]) -> Filter:
        return lambda: part(0) if threads == 1 else np.concatenate(list(pool.map(part, range(threads))))

    def jitted(vmap: bool) -> Filter:
        one = functools.partial(jax_filter(name, count, gradient), series=jax.numpy.asarray(arrays))
        each = jax.vmap(one, (None, 0)) if vmap else lambda p, keys: jax.lax.map(lambda k: one(p, k), keys)
        keys, values = (
            list(jax.random.split(jax.random.key(0), (threads, share))),
            jax.numpy.asarray(parameters),
        )
        call = jax.jit(each).lower(values, keys[0]).compile()
        return shared(lambda part: jax.block_until_ready(call(values, keys[part]))[0])

    if not series.is_cpu:
        assert jax.default_backend() == "gpu", "JAX finds no GPU"
        return {"jax/vmap": jitted(True)} | ({"jax": jitted(False)} if rows == 1 else {})
    found = {}
    if name != "epidemic" or rows * count <= MOST_BINOMIALS_IN_JAX:
        found = {"jax": jitted(False)} | ({"jax/vmap": jitted(True)} if rows > 1 and count <= 1000 else {})
    if not gradient:
        generators, run = (
            [np.random.Generator(np.random.SFC64(i)) for i in range(threads)],
            numba_filter(name),
        )
        given = parameters, np.array(problem.start), arrays
        run(generators[0], *given, 1, 1)
        found["numba"] = shared(lambda part: run(generators[part], *given, count, share))
    return found


def ours(
    name: str, rows: int, count: int, series: torch.Tensor, gradient: bool, bound: bool = False
) -> Filter:
    parameters = [torch.tensor(value, requires_grad=gradient) for value in PROBLEMS[name].parameters]
    model, batch = PROBLEMS[name].model(*parameters), () if rows == 1 else (rows,)
    series = series[:, None] if batch else series
    particle_filter = smc.ParticleFilter(model, count, batch_shape=batch, compile=True)

    def run() -> torch.Tensor:
        result = particle_filter.run(series).log_likelihood
        if gradient:
            torch.autograd.grad(result.sum(), parameters)
        return result.detach() if gradient else result

    return smc.compiled.bind(particle_filter, series).log_likelihood if bound else run


def compare(name: str, rows: int, count: int, gradient: bool, args: argparse.Namespace) -> dict[str, Any]:
    """A slow contender is called only once or twice, so it is the timed calls whose results are checked."""
    series = whole_series(name)[: max(int(PARTICLE_STEPS[args.device] / (rows * count)), FEWEST_STEPS)]
    own = {"ours": ours(name, rows, count, series, gradient)}
    if count == 100 and not gradient:
        own["bind"] = ours(name, rows, count, series, False, True)
    results = {contender: call() for contender, call in own.items()}
    others = {} if args.peers == [] else peers(name, rows, count, series, gradient)
    others = {peer: call for peer, call in others.items() if peer.startswith(tuple(args.peers or [""]))}
    calls = {
        contender: lambda contender=contender, call=call: results.update({contender: call()})
        for contender, call in (own | others).items()
    }
    seconds = harness.measure(calls, args.seconds, others, rounds=1)
    reference = float(ours(name, 1, 30_000, series, False)())
    for contender, result in results.items():
        error = statistics.median(result.reshape(-1).tolist()) - reference
        # A hundred particles now and then lose the state, and fall short by any amount.
        if not (error if count == 100 else abs(error)) < 0.3 + 100 * len(series) ** 0.5 / count**0.75:
            raise SystemExit(f"{contender} is {error} from a filter of 30,000 particles")
    ratio = min([seconds[peer] for peer in others], default=math.nan) / seconds["ours"]
    return {"steps": len(series), "ratio": ratio, "seconds": seconds}


@functools.cache
def whole_series(name: str) -> torch.Tensor:
    with torch.device("cpu"):
        series = PROBLEMS[name].series()
    return series.to(torch.get_default_device())


def first_calls() -> None:
    """Tracing is all that a first call adds. Then the growth of the peak memory with the series."""
    start = time.perf_counter()
    MultivariateNormal(torch.zeros(1), torch.eye(1))
    print(f"torch's first MultivariateNormal, which imports SymPy: {time.perf_counter() - start:.3f} s")
    for name in PROBLEMS:
        for rows, gradient in [(1, False), (64, False), (1, True)][: 2 + (name in GRADIENTS)]:
            gc.collect()  # or one case would pay for what the imports left
            call, start = ours(name, rows, 100, whole_series(name), gradient), time.perf_counter()
            call()
            took = time.perf_counter() - start
            print(f"first call, {name}, {rows} × 100{', gradient' * gradient}: {took:.3f} s")
    for repeats in 1, 100:
        ours("volatility", 1, 10_000, whole_series("volatility").repeat(repeats), False)()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"peak memory after {750 * repeats:,} steps of 10,000 particles: {peak:.0f} MB")


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--threads", type=int, default=1, help="every contender is held to this many cores")
    parser.add_argument("--models", nargs="+", choices=list(PROBLEMS), default=list(PROBLEMS))
    parser.add_argument("--sizes", nargs="+", default=SIZES, help="filters x particles, as in 64x1000")
    parser.add_argument("--first", action="store_true", help="time the first calls instead")
    parser.set_defaults(seconds=0.06)
    args = parser.parse_args()
    if args.device == "cpu":
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])
        torch.set_num_threads(args.threads)
    else:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        torch.set_default_device(args.device)
    if args.first:
        return first_calls()
    records = {}
    for task, name, size in product(("likelihood", "gradient"), args.models, args.sizes):
        rows, count = map(int, size.split("x"))
        label = f"{name}, {task}, {rows} × {count:,} particles"
        if all(word in label for word in args.only) and (task == "likelihood" or name in GRADIENTS):
            record = records[label] = compare(name, rows, count, task == "gradient", args)
            times = ", ".join(
                f"{contender} {1e3 * value:.3f}" for contender, value in record["seconds"].items()
            )
            print(f"{label:50} T = {record['steps']:<4}{record['ratio']:5.1f}x   ms: {times}", flush=True)
    if args.json:
        args.json.write_text(json.dumps(records, indent=1))


if __name__ == "__main__":
    main()
