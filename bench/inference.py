"""The inference methods beside the same algorithms in numba, JAX, `particles` and BlackJAX, on one thread.

Ours are timed as a user calls them, with tracing, the search for a start and the warm-up. The peers are
compiled beforehand, and their chains start in the posterior with a tuned proposal. Run it with `taskset -c
0`, since JAX has no setting for its threads. Times are CPU time.
"""

import argparse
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


def summary(name: str, draws: np.ndarray, seconds: float) -> str:
    ess = min(float(arviz.ess(draws[..., index])) for index in range(draws.shape[-1]))
    mean = draws.mean((0, 1)).round(2)
    return f"{name}: {ess / seconds:.0f} effective samples a second, of {ess:.0f}; mean {mean}"


def chains(case: Case, method: str) -> None:
    """A draw of one chain is the same work everywhere, so its time is what is compared."""
    rng, count, length = np.random.default_rng(0), 100 if method == "pmmh" else 32, 2000 * 100 // len(case.y)
    ours, peer = (smc.pmmh, case.numba.pmmh) if method == "pmmh" else (smc.particle_gibbs, case.numba.gibbs)
    result, seconds = timed(ours, *case.arguments, count, 2000, 4, num_warmup=500, **QUIET)
    draws = case.points(result.samples)
    times, notes = {"ours": seconds / 10_000}, [summary("ours", draws, seconds)]
    flat, starts = draws.reshape(-1, draws.shape[-1]), draws[:, -1].copy()
    root = np.linalg.cholesky(np.cov(flat.T) * 2.38**2 / flat.shape[-1])
    if method == "gibbs":  # the spread given a path, which is about that of one sweep's change
        root = np.linalg.cholesky(np.cov(np.diff(draws[0], axis=0).T))
    peer(starts[0], root, case.y, count, 2, rng)
    runs = {"numba": lambda: np.stack([peer(u, root, case.y, count, length, rng) for u in starts])}
    if method == "pmmh":
        jitted = peers.jax_pmmh(*case.gaussian, case.y, count, length // 4)
        runs["JAX"] = lambda: jitted(starts, root, 0)
        runs["JAX"]()
    for name, run in runs.items():
        found, seconds = timed(run)
        times[name] = seconds / found[..., 0].size
        notes.append(summary(name, found, seconds))
    given = (starts[0], root) if method == "pmmh" else (starts[0],)
    slow = getattr(case.particles, method)
    slow(*given, count, 2)
    times["particles"] = timed(slow, *given, count, length // 25)[1] / (length // 25)
    case.report(method, "µs a draw", {name: 1e6 * each for name, each in times.items()}, *notes)


def if2(case: Case) -> None:
    rng, length = np.random.default_rng(0), 100 if case.name == "nile" else 20
    fit, seconds = timed(smc.if2, *case.arguments, 1000, length, 4, **QUIET)
    case.numba.if2(case.gaussian[1], case.y, 10, 2, rng)
    ends, peer = timed(
        lambda: [case.numba.if2(case.gaussian[1], case.y, 1000, length, rng) for _ in range(4)]
    )
    note = f"ours ends at {case.points(fit.estimate).round(2)}, numba at {np.mean(ends, 0).round(2)}"
    case.report("if2", "seconds", {"ours": seconds, "numba": peer}, note)


def smc2(case: Case) -> None:
    rng, size, seeds = np.random.default_rng(0), 1000 if case.name == "nile" else 250, 5
    case.numba.smc2(case.y[:5], 100, 100, rng)
    runs = {
        "ours": lambda seed: smc.smc2(
            *case.arguments, 100, size, seed=seed, progress=False
        ).log_evidence.item(),
        "numba": lambda seed: case.numba.smc2(case.y, 100, size, rng),
    }
    found = {name: np.array([timed(run, seed) for seed in range(seeds)]) for name, run in runs.items()}
    times = {name: each[:, 1].mean() for name, each in found.items()}
    if case.name == "nile":  # a twentieth of the draws, since its time is in proportion to them
        times["particles"] = 20 * timed(case.particles.smc2, 100, size // 20)[1]
    notes = [f"{k}: log evidence {x[:, 0].mean():.2f} ± {x[:, 0].std(ddof=1):.2f}" for k, x in found.items()]
    case.report("smc2", "seconds", times, *notes)


def temper(seeds: int, formula: str) -> None:
    """The time to the same error is the time of a run, times its mean squared error."""
    signed, std = torch.from_numpy(datasets.Pima().data).float(), torch.tensor([20.0] + [5.0] * 8)

    def log_likelihood(w: Tensor) -> Tensor:
        z = w @ signed.T
        return (logsigmoid(z) if formula == "logsigmoid" else z.sigmoid().log()).sum(-1)

    def ours(seed: int) -> float:
        return smc.temper(
            log_likelihood, {"w": Normal(0, std)}, seed=seed, progress=False
        ).log_evidence.item()

    runs = {"ours": ours}
    for kind, moves, count in BLACKJAX:
        name = f"BlackJAX, {kind}, {f'{moves} moves' if moves > 0 else f'waste-free of {-moves}'}, {count}"
        runs[name] = peers.blackjax_temper(signed.numpy(), std.numpy(), formula, count, kind, moves)
    for name, run in runs.items():
        run(0)
        found = np.array([timed(run, seed) for seed in range(seeds // (5 if "walk" in name else 1))])
        errors, seconds = found[:, 0] + 392.8684, found[:, 1].mean()
        square = np.mean(errors**2)
        print(
            f"temper, {formula}, {name}: {seconds:.3f} s, bias {errors.mean():.2f}, "
            f"rms error {square**0.5:.3f}, {seconds * square / 0.01:.2f} s to an error of 0.1",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="+", choices=["pmmh", "gibbs", "if2", "smc2", "temper"])
    parser.add_argument("--models", nargs="+", default=["nile", "volatility"], choices=["nile", "volatility"])
    parser.add_argument("--seeds", type=int, default=40, help="for temper")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", smc.InferenceWarning)
    if "temper" in arguments.methods:
        for formula in "logsigmoid", "log(sigmoid)":
            temper(arguments.seeds, formula)
    for case in map(Case, arguments.models) if arguments.methods != ["temper"] else ():
        smc.pmmh(*case.arguments, num_samples=1, num_warmup=0, **QUIET)  # torch's own first-time imports
        for method in arguments.methods:
            if method in ("pmmh", "gibbs"):
                chains(case, method)
            elif method != "temper":
                {"if2": if2, "smc2": smc2}[method](case)
