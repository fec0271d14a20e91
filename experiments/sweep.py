"""Train and score many runs, skipping whatever is already done."""

import json
import multiprocessing
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from particlerl.agents import load
from particlerl.evaluate import evaluate
from particlerl.run import host
from particlerl.train import train


class Job(NamedTuple):
    folder: Path
    settings: dict[str, Any]  # the keywords of `train`
    episodes: int
    threads: int = 1


def evaluation(job: Job) -> dict[str, float]:
    """The result of `evaluate` on the trained agent."""
    torch.set_num_threads(job.threads)
    host.retain_memory()
    train(out=job.folder, resume=True, **job.settings)
    saved = job.folder / f"score-{job.episodes}-episodes.json"
    if not saved.exists():
        agent = load(job.folder, job.settings.get("device", "cpu"))
        partial = saved.with_suffix(".partial")
        partial.write_text(json.dumps(evaluate(agent, job.episodes)))
        partial.replace(saved)
    return json.loads(saved.read_text())


def score(job: Job) -> float:
    """Its mean return on fresh episodes."""
    return evaluation(job)["return_mean"]


def scores(jobs: list[Job], workers: int) -> Iterator[float]:
    """In the order of the jobs, each as soon as it is known."""
    if workers == 1:
        yield from map(score, jobs)
    else:
        with multiprocessing.get_context("spawn").Pool(workers) as pool:
            yield from pool.imap(score, jobs)


def summary(returns: list[float]) -> str:
    """The mean over seeds, and its standard error if there are several."""
    error = f" ± {statistics.stdev(returns) / len(returns) ** 0.5:.1f}" if len(returns) > 1 else ""
    return f"{statistics.fmean(returns):.1f}{error}"
