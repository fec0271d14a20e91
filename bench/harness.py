"""Times particlerl beside its peers, interleaved in one process, and reports the ratios."""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from particlerl.info import describe

Call = Callable[[], Any]


@dataclass
class Case:
    """One input, and the calls that compete on it."""

    group: str
    """Cases of a group share a geometric mean."""
    label: str
    ours: Call
    peers: Mapping[str, Call]
    check: Callable[[str, Any], None]
    """`check(name, result)` raises unless the result is right. Our name is "ours"."""
    bytes_moved: int = 0
    """Each input read once and each output written once."""
    floors: Mapping[str, Call] = field(default_factory=dict)
    """Calls that do strictly less than the task. The slowest is the floor."""


def parser(description: str | None) -> argparse.ArgumentParser:
    """The flags that all benchmarks share."""
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--device", default="cpu")
    result.add_argument("--peers", nargs="*", help="only the peers whose names start with one of these")
    result.add_argument("--only", nargs="*", default=[], help="only the cases whose names hold all of these")
    result.add_argument("--seconds", type=float, default=0.04, help="of timing for each contender and case")
    result.add_argument("--json", type=Path, help="save the figures here")
    result.add_argument("--plot", type=Path, help="save a picture of the ratios here")
    return result


def _seconds(call: Call, repeats: int) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats


def measure(
    calls: Mapping[str, Call], seconds: float, peers: Iterable[str] = (), rounds: int = 3
) -> dict[str, float]:
    """The median seconds a call of each, over interleaved rounds. The calls must be warm.

    A round starts with untimed calls, while the previous contender's threads go to sleep. A slow peer that
    takes three times as long as another keeps its first figure.
    """
    first = {name: _seconds(call, 1) for name, call in calls.items()}
    first = {
        name: took if took > 0.1 else min(took, _seconds(calls[name], 1)) for name, took in first.items()
    }
    best = min((first[name] for name in peers), default=0)
    hopeless = {name for name in peers if first[name] > max(3 * best, seconds / rounds)}
    samples: dict[str, list[float]] = {name: [first[name]] if name in hopeless else [] for name in calls}
    for _ in range(rounds):
        for name in (name for name in calls if name not in hopeless):
            call, budget, estimate = calls[name], seconds / rounds, first[name]
            if estimate < budget:
                settled = time.perf_counter() + budget / 3
                while time.perf_counter() < settled:
                    estimate = _seconds(call, 1)
            batches = max(1, min(5, int(budget / estimate)))
            samples[name] += [
                _seconds(call, max(1, int(budget / batches / estimate))) for _ in range(batches)
            ]
    return {name: statistics.median(values) for name, values in samples.items()}


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f}" if seconds < 1e-4 else f"{seconds * 1e6:,.0f}"


def _time_case(case: Case, args: argparse.Namespace) -> dict[str, Any]:
    peers = {
        n: call for n, call in case.peers.items() if args.peers is None or n.startswith(tuple(args.peers))
    }
    for name, call in {"ours": case.ours, **peers}.items():
        try:
            case.check(name, call())
        except AssertionError as error:
            message = f"{name} is wrong on {case.group}, {case.label}: {error}"
            if name == "ours":
                raise SystemExit(message) from error
            print(f"{message}; it is left out")
            del peers[name]
    for call in case.floors.values():
        call()
    times = measure({"ours": case.ours, **peers, **case.floors}, args.seconds, peers)
    return {
        "group": case.group,
        "label": case.label,
        "seconds": times["ours"],
        "gb_per_second": case.bytes_moved / times["ours"] / 1e9,
        "floor_seconds": max((times[name] for name in case.floors), default=None),
        "peer_seconds": {name: times[name] for name in sorted(peers, key=times.__getitem__)},
        "ratio": min((times[name] / times["ours"] for name in peers), default=None),
    }


def run(cases: Iterable[tuple[str, Callable[[], Case]]], args: argparse.Namespace) -> list[dict[str, Any]]:
    """Builds, checks and times each (name, builder) that the flags select, and prints a line for it."""
    machine = describe()
    print(", ".join(f"{key} {machine[key]}" for key in ("torch", "threads", "instruction set", "GPUs")))
    print(f"{'median µs':52}{'ours':>10}{'floor':>10}{'GB/s':>7}{'ratio':>8}  peers, fastest first")
    records = []
    for name, build in cases:
        if not all(word in name for word in args.only):
            continue
        torch.manual_seed(0)
        records.append(record := _time_case(build(), args))
        floor = _duration(record["floor_seconds"]) if record["floor_seconds"] else ""
        ratio = f"{record['ratio']:.1f}x" if record["ratio"] else ""
        peers = ", ".join(f"{peer} {_duration(value)}" for peer, value in record["peer_seconds"].items())
        figures = f"{_duration(record['seconds']):>10}{floor:>10}{record['gb_per_second']:7.1f}{ratio:>8}"
        print(f"{name:52}{figures}  {peers}", flush=True)

    groups: dict[str, list[dict[str, Any]]] = {}
    for record in records:
        if record["ratio"]:
            groups.setdefault(record["group"], []).append(record)
    for group, members in groups.items():
        worst = min(members, key=lambda record: record["ratio"])
        mean = statistics.geometric_mean(record["ratio"] for record in members)
        least = f"at least {worst['ratio']:.1f}x ({worst['label']})"
        print(f"{group}: {mean:.1f}x the fastest peer in geometric mean, {least}")
    if args.json:
        args.json.write_text(json.dumps({"machine": machine, "cases": records}, indent=1))
    if args.plot:
        _plot(groups, args.plot)
    return records


def _plot(groups: dict[str, list[dict[str, Any]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 0.8 + 0.21 * len(groups)), dpi=130, layout="constrained")
    axes = figure.subplots()
    for position, members in enumerate(groups.values()):
        ratios = [record["ratio"] for record in members]
        mean = statistics.geometric_mean(ratios)
        axes.barh(position, mean - 1, left=1, height=0.7, color="#a8c8e8")
        axes.plot(ratios, [position] * len(ratios), "o", color="#17456e", markersize=3.5, alpha=0.6)
        axes.annotate(f"{mean:.1f}×", (1.01, position), xycoords=("axes fraction", "data"), va="center")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(groups)), groups)
    axes.invert_yaxis()
    axes.set_xlabel("speed over the fastest peer (dots: cases; bars: geometric mean)")
    figure.savefig(path)
