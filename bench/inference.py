"""The inference methods beside the same algorithms in numba, JAX, `particles` and BlackJAX, on one thread.

No time includes compiling: everything is called once beforehand, and the time of a call of ours that does
next to nothing is taken off. That call's first time, with its tracing, is shown as the set-up. Effective
samples a second are of our whole call, warm-up included, while the peers' chains start in the posterior with
a tuned random walk. Times are CPU time. Run it with `taskset -c 0`, since JAX has no setting for its threads.
"""

import argparse
import functools
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import arviz
import inference_peers as peers
import numpy as np
import torch
from particles import datasets
from torch import Tensor
from torch.distributions import LogNormal, Normal, SigmoidTransform, TransformedDistribution, biject_to
from torch.nn.functional import logsigmoid

from particlerl import smc

BLACKJAX = ("walk", 10, 2000), ("independent", 2, 2000), ("independent", -8, 2000)
PARTICLES = {
    ("pmmh", "nile"): [100],
    ("pmmh", "volatility"): [100],
    ("gibbs", "nile"): [32, 512],
    ("gibbs", "volatility"): [32],
}
QUIET = {"seed": 0, "progress": False}


@dataclass
class Nile:
    level_std: Tensor
    flow_std: Tensor

    def initial(self) -> Normal:
        return Normal(1100.0, 200.0)

    def transition(self, t: int, x: Tensor) -> Normal:
        return Normal(x, self.level_std)

    def observation(self, t: int, x: Tensor) -> Normal:
        return Normal(x, self.flow_std)


@dataclass
class Volatility:
    mean: Tensor
    persistence: Tensor
    std: Tensor

    def initial(self) -> Normal:
        return Normal(self.mean, self.std / (1 - self.persistence**2).sqrt())

    def transition(self, t: int, x: Tensor) -> Normal:
        return Normal(self.mean + self.persistence * (x - self.mean), self.std)

    def observation(self, t: int, x: Tensor) -> Normal:
        return Normal(0.0, (x / 2).exp())


class Case:
    def __init__(self, name: str) -> None:
        if name == "nile":
            self.model, self.y = (
                Nile,
                np.loadtxt(Path(__file__).parents[1] / "examples/nile.csv", delimiter=",")[:, 1].copy(),
            )
            self.prior = {"level_std": LogNormal(4.0, 1.0), "flow_std": LogNormal(5.0, 1.0)}
            mean = np.array([4.0, 5.0])
        else:
            self.model, self.y, mean = Volatility, datasets.GBP_vs_USD_9798().data, np.array([-1.0, 2, -1.5])
            persistence = TransformedDistribution(Normal(2.0, 1.0), SigmoidTransform())
            self.prior = {"mean": Normal(-1.0, 1.0), "persistence": persistence, "std": LogNormal(-1.5, 1.0)}
        self.name, self.gaussian = name, (name, mean, np.ones_like(mean))
        self.arguments = self.model, self.prior, torch.from_numpy(self.y).float()
        self.numba, self.particles = (
            peers.in_numba(*self.gaussian),
            peers.in_particles(*self.gaussian, self.y),
        )

    def points(self, samples: dict[str, Tensor]) -> np.ndarray:
        return (
            torch.stack([biject_to(self.prior[k].support).inv(x) for k, x in samples.items()], -1)
            .double()
            .numpy()
        )

    def report(self, method: str, unit: str, times: dict[str, float], *notes: str) -> None:
        cells = [f"{name} {time:.3g} ({time / times['ours']:.1f}x)" for name, time in times.items()]
        print(f"{method}, {self.name}, {unit}:", ", ".join(cells), *notes, sep="\n    ", flush=True)


def timed(function: Callable[..., Any], *args: Any, **options: Any) -> tuple[Any, float]:
    begin = time.process_time()
    return function(*args, **options), time.process_time() - begin


def set_up(function: Callable[..., Any], *args: Any, **options: Any) -> tuple[float, float]:
    """The time of the first call, and of later ones."""
    first, *later = [timed(function, *args, **options, **QUIET)[1] for _ in range(3)]
    return first, min(later)


def effective(draws: np.ndarray) -> float:
    return min(float(arviz.ess(draws[..., index])) for index in range(draws.shape[-1]))


def chains(case: Case, method: str, count: int, seeds: int) -> None:
    """A draw of one chain is the same work everywhere, so its time is what is compared."""
    rng, length = np.random.default_rng(0), 2000 if len(case.y) * count <= 10_000 else 500
    ours, peer = (smc.pmmh, case.numba.pmmh) if method == "pmmh" else (smc.particle_gibbs, case.numba.gibbs)
    first, fixed = set_up(ours, *case.arguments, count, 1, num_warmup=0)

    def run_ours(seed: int) -> np.ndarray:
        return case.points(ours(*case.arguments, count, length, seed=seed, progress=False).samples)

    draws = run_ours(seeds)
    flat, starts = draws.reshape(-1, draws.shape[-1]), draws[:, -1].copy()
    root = np.linalg.cholesky(np.cov(flat.T) * 2.38**2 / flat.shape[-1])
    if method == "gibbs":  # the spread given a path, which is about that of one sweep's change
        root = np.linalg.cholesky(np.cov(np.diff(draws[0], axis=0).T))
    peer(starts[0], root, case.y, count, 2, rng)
    runs = {
        "ours": run_ours,
        "numba": lambda seed: np.stack([peer(u, root, case.y, count, length, rng) for u in starts]),
    }
    if method == "pmmh":
        runs["JAX"] = functools.partial(peers.jax_pmmh(*case.gaussian, case.y, count, length), starts, root)
        runs["JAX"](0)
    found = [{name: timed(run, seed) for name, run in runs.items()} for seed in range(seeds)]
    times, notes = {}, [f"set-up {first:.2f} s"]
    for name in runs:
        seconds = np.median([each[name][1] for each in found])
        times[name] = (seconds - fixed) / (4 * (length + 500)) if name == "ours" else seconds / (4 * length)
        rates = [round(effective(each[name][0]) / each[name][1]) for each in found]
        notes.append(f"{name}: {rates} effective samples a second; mean {found[0][name][0].mean((0, 1))}")
    given = (starts[0], root) if method == "pmmh" else (starts[0],)
    slow = getattr(case.particles, method)
    slow(*given, count, 2)
    times["particles"] = timed(slow, *given, count, length // 25)[1] / (length // 25)
    case.report(f"{method}, K = {count}", "µs a draw", {k: 1e6 * each for k, each in times.items()}, *notes)


def if2(case: Case, seeds: int) -> None:
    rng, length = np.random.default_rng(0), 100 if case.name == "nile" else 25
    first, fixed = set_up(smc.if2, *case.arguments, 1000, 1)
    case.numba.if2(case.gaussian[1], case.y, 10, 2, rng)
    times = []
    for seed in range(seeds):  # the set-up has one pass of its own
        fit, seconds = timed(smc.if2, *case.arguments, 1000, length + 1, seed=seed, progress=False)
        ends, peer = timed(
            lambda: [case.numba.if2(case.gaussian[1], case.y, 1000, length, rng) for _ in range(4)]
        )
        times.append((seconds - fixed, peer))
    note = f"set-up {first:.2f} s; ours ends at {case.points(fit.estimate)}, numba at {np.mean(ends, 0)}"
    passes = dict(zip(("ours", "numba"), 1e3 * np.median(times, 0) / (4 * length), strict=True))
    case.report("if2, K = 1000", "ms a pass", passes, note)


def smc2(case: Case, seeds: int) -> None:
    rng, size = np.random.default_rng(0), 1000 if case.name == "nile" else 250
    first, fixed = set_up(smc.smc2, *case.arguments[:2], case.arguments[2][:2], 100, size)
    case.numba.smc2(case.y[:5], 100, 100, rng)
    runs = {
        "ours": lambda seed: float(
            smc.smc2(*case.arguments, 100, size, seed=seed, progress=False).log_evidence
        ),
        "numba": lambda seed: case.numba.smc2(case.y, 100, size, rng),
    }
    table = np.array([[timed(run, seed) for run in runs.values()] for seed in range(seeds)])
    found = dict(zip(runs, table.swapaxes(0, 1), strict=True))
    times = {name: np.median(each[:, 1]) - fixed * (name == "ours") for name, each in found.items()}
    share = 20 if case.name == "nile" else 10  # of the draws, since its time is in proportion to them
    times["particles"] = share * timed(case.particles.smc2, 100, size // share)[1]
    notes = [f"{k}: log evidence {x[:, 0].mean():.2f} ± {x[:, 0].std(ddof=1):.2f}" for k, x in found.items()]
    case.report(f"smc2, K = 100, {size} draws", "seconds", times, f"set-up {first:.2f} s", *notes)


def temper(seeds: int, formula: str) -> None:
    """The time to the same error is the time of a run, times its mean squared error.

    The effective sample size is the posterior's variance over that of its estimated mean between seeds.
    """
    signed, std = torch.from_numpy(datasets.Pima().data).float(), torch.tensor([20.0] + [5.0] * 8)

    def log_likelihood(w: Tensor) -> Tensor:
        z = w @ signed.T
        return (logsigmoid(z) if formula == "logsigmoid" else z.sigmoid().log()).sum(-1)

    def ours(seed: int) -> tuple[float, np.ndarray]:
        result = smc.temper(log_likelihood, {"w": Normal(0, std)}, seed=seed, progress=False)
        return result.log_evidence.item(), result.mean()["w"].numpy()

    variance = smc.temper(log_likelihood, {"w": Normal(0, std)}, **QUIET).std()["w"].numpy() ** 2
    runs = {"ours": ours}
    for kind, moves, count in BLACKJAX:
        name = f"BlackJAX, {kind}, {f'{moves} moves' if moves > 0 else f'waste-free of {-moves}'}, {count}"
        runs[name] = peers.blackjax_temper(signed.numpy(), std.numpy(), formula, count, kind, moves)
    for name, run in runs.items():
        run(0)
        results, times = zip(
            *[timed(run, seed) for seed in range(seeds // (4 if "walk" in name else 1))], strict=True
        )
        evidences, means = map(np.array, zip(*results, strict=True))
        square, seconds = np.mean((evidences + 392.8684) ** 2), np.mean(times)
        ess = 1 / np.mean(means.var(0, ddof=1) / variance)
        print(
            f"temper, {formula}, {name}: {seconds:.3f} s, rms error of the log evidence {square**0.5:.3f}, "
            f"{seconds * square / 0.01:.2g} s to an error of 0.1, {ess / seconds:.0f} effective samples/s",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="+", choices=["pmmh", "gibbs", "if2", "smc2", "temper"])
    parser.add_argument("--models", nargs="+", default=["nile", "volatility"], choices=["nile", "volatility"])
    parser.add_argument("--seeds", type=int, default=3, help="temper takes ten times as many")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    np.set_printoptions(precision=2)
    warnings.simplefilter("ignore", smc.InferenceWarning)
    if "temper" in arguments.methods:
        for formula in "logsigmoid", "log(sigmoid)":
            temper(10 * arguments.seeds, formula)
    for case in map(Case, arguments.models) if arguments.methods != ["temper"] else ():
        for method in arguments.methods:
            for count in PARTICLES.get((method, case.name), ()):
                chains(case, method, count, arguments.seeds)
            if method in ("if2", "smc2"):
                {"if2": if2, "smc2": smc2}[method](case, arguments.seeds)
