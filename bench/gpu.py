"""Both GPU back ends beside eager torch, torch.compile, JAX and CuPy, and all of torch again in CUDA graphs.

Compiling takes far longer than timing, so several processes each prepare and check a case, then take turns
on the idle GPU. With `--device cpu`, the cpu back end and NumPy stand in and there are no graphs.
"""

import contextvars
import json
import multiprocessing
import os
import statistics
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import cases
import density
import gather
import gpu_peers
import harness
import normalize
import resample
import step
import torch

import particlerl as prl
from particlerl.info import describe

Builder = Callable[[str], harness.Case]
FORWARD, BOTH = cases.PASSES
OURS = ("triton", "cuda", "cpu")


def with_cupy(case: harness.Case, function: Callable[..., Any], *inputs: torch.Tensor) -> harness.Case:
    if not case.group.endswith(BOTH):
        case.peers = {**case.peers, "cupy": gpu_peers.in_cupy(function, *inputs)}
    return case


def resampling(method: str, kind: str, rows: int, count: int, device: str) -> harness.Case:
    log_w = cases.log_weights(kind, rows, count, device)
    others = {"torch exp": partial(gpu_peers.torch_resample, partial(resample.by_search, method), log_w)}
    has_plain_peers = method in ("systematic", "stratified", "multinomial")
    jax_peers = {"jax": partial(resample.jax_peer, method)} if has_plain_peers else {}
    case = resample.case(method, "", log_w, count, jax_peers=jax_peers, other_peers=others)
    return with_cupy(case, partial(gpu_peers.resample, method), log_w) if has_plain_peers else case


def given_uniforms(device: str) -> harness.Case:
    log_w, uniforms = cases.log_weights("gaussian", 16, 15, device), torch.rand(16, device=device)
    check = resample.check_law(log_w, "systematic")
    return harness.Case("", "", lambda: (prl.resample(log_w, uniforms=uniforms),), {}, check)


def stepping(passes: str, rows: int, count: int, width: int, device: str) -> harness.Case:
    inputs = [torch.randn(rows, count, width, device=device), torch.randn(rows, count, device=device) / 2]
    inputs.append(cases.log_weights("gaussian", rows, count, device))
    return with_cupy(step.case(passes, "", inputs, jax_peers={"jax": step.in_jax}), gpu_peers.step, *inputs)


def normalizing(passes: str, rows: int, count: int, device: str) -> harness.Case:
    log_w = cases.log_weights("gaussian", rows, count, device)
    case = normalize.case(passes, "", log_w, jax_peers={"jax": normalize.in_jax})
    return with_cupy(case, gpu_peers.normalize, log_w)


def gathering(passes: str, rows: int, count: int, width: int, device: str) -> harness.Case:
    ancestors = prl.resample(cases.log_weights("gaussian", rows, count, "cpu")).to(device)
    particles = torch.randn(rows, count, width, device=device)
    case = gather.case(passes, "", [particles], ancestors, jax_peers={"jax": lambda *x: (gather.in_jax(*x),)})
    return with_cupy(case, gpu_peers.gather, particles, ancestors)


def evaluating(kind: str, passes: str, rows: int, count: int, width: int, device: str) -> harness.Case:
    inputs = density.operands(kind, rows, count, width, device)
    case = density.case(kind, passes, "", inputs, jax_peers={"jax": partial(density.in_jax, kind)})
    return with_cupy(case, density.FORMULAS[kind], *inputs)


def all_cases() -> Iterator[tuple[str, str, Builder]]:
    """The group, label and builder of each. The targets come first, in case time runs out."""

    def each(group: str, build: Callable[..., harness.Case], *shapes: tuple[int, ...]) -> Iterator[Any]:
        return ((group, " x ".join(map(str, shape)), partial(build, *shape)) for shape in shapes)

    yield "given uniforms", "16 x 15", given_uniforms
    shapes = (16, 15), (64, 1024), (4096, 128), (1, 10**4), (1, 10**6), (1, 10**8)
    yield from each("systematic", partial(resampling, "systematic", "gaussian"), *shapes)
    shapes = (16, 15, 512), (256, 64, 32), (64, 1024, 8), (1, 10**6, 16)
    yield from each(f"step {FORWARD}", partial(stepping, FORWARD), *shapes)
    yield from each(f"step {BOTH}", partial(stepping, BOTH), *shapes)
    yield from each("systematic one-hot", partial(resampling, "systematic", "one-hot"), (1, 10**7))
    for method in prl.METHODS[1:]:
        yield from each(method, partial(resampling, method, "gaussian"), (4096, 128), (1, 10**7))
    for passes in cases.PASSES:
        yield from each(f"normalize {passes}", partial(normalizing, passes), (16, 15), (1, 3 * 10**7))
        yield from each(f"gather {passes}", partial(gathering, passes), (16, 15, 512), (1, 10**6, 32))
        yield from each(f"bernoulli {passes}", partial(evaluating, "bernoulli", passes), (320, 15, 7056))
        yield from each(f"normal {passes}", partial(evaluating, "normal", passes), (1, 10**7, 4))
        yield from each(f"proposal {passes}", partial(evaluating, "proposal", passes), (512, 1024, 32))


_calls: dict[str, harness.Call] = {}
"""The contenders that this process has prepared."""


def on_the_host(results: Any) -> list[Any]:
    return [result.get() if type(result).__module__.startswith("cupy") else result for result in results]


def prepare(build: Builder, device: str) -> tuple[int, dict[str, str]]:
    """Builds, warms and checks the contenders. Returns the bytes moved, and why any was left out."""
    _calls.clear()
    torch.manual_seed(0)
    case, failures = build(device), {}
    contenders = dict(case.peers)
    for name in OURS[2:] if device == "cpu" else OURS[:2]:
        with prl.use_backend(name):  # entering it for each call would add to the time
            contenders[name] = partial(contextvars.copy_context().run, case.ours)
    for name, call in contenders.items():
        try:
            case.check("ours" if name in OURS else name, on_the_host(call()))
            call()
            _calls[name] = call
        except Exception:
            failures[name] = traceback.format_exc(limit=-3)
    # Ours go first, since a peer that cannot be captured may spoil the captures after it.
    for name in reversed([name for name in _calls if device != "cpu" and name not in ("jax", "cupy")]):
        try:
            _calls[f"{name} graph"] = gpu_peers.captured(_calls[name])
        except Exception:
            failures[f"{name} graph"] = traceback.format_exc(limit=-3)
    if case.bytes_moved:
        source, target = torch.ones(2, case.bytes_moved // 32 * 4 + 4, device=device)
        _calls["copy"] = partial(target.copy_, source)
    if device != "cpu":
        torch.cuda.synchronize()
    return case.bytes_moved, failures


def time_prepared(seconds: float) -> dict[str, float]:
    return harness.measure(_calls, seconds)


def compare(times: dict[str, float], graphs: bool) -> tuple[dict[str, float], tuple[str, float] | None]:
    """Our times and the fastest peer, among the graphs or among the others."""
    among = {name.removesuffix(" graph"): x for name, x in times.items() if name.endswith(" graph") == graphs}
    peers = [(name, seconds) for name, seconds in among.items() if name not in (*OURS, "copy")]
    return {name: among[name] for name in OURS if name in among}, min(peers, key=lambda x: x[1], default=None)


def report(record: dict[str, Any], ratios: dict[str, list[float]]) -> None:
    times, line = record["seconds"], f"{record['group']} {record['label']}"
    if "copy" in times:
        line += (
            f": a copy takes {times['copy'] * 1e6:,.1f} ({record['bytes'] / times['copy'] / 1e9:,.0f} GB/s)"
        )
    print(line)
    for mode in "eager", "graph":
        ours, peer = compare(times, mode == "graph")
        cells = [] if peer is None else [f"{peer[0]} {peer[1] * 1e6:,.1f}"]
        for name, seconds in ours.items():
            notes = [f"{times['copy'] / seconds:.0%} of copy"] if "copy" in times else []
            if peer is not None:
                ratios.setdefault(f"{record['group']}, {name}, {mode}", []).append(peer[1] / seconds)
                notes.insert(0, f"{peer[1] / seconds:.1f}x")
            cells.append(f"{name} {seconds * 1e6:,.1f}" + (f" ({', '.join(notes)})" if notes else ""))
        if ours:
            print(f"    {mode}  " + " | ".join(cells), flush=True)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 16))
    parser.set_defaults(device="cuda", seconds=0.02)
    args = parser.parse_args()
    if args.peers is not None or args.plot:
        parser.error("--peers and --plot are for the other benchmarks")
    os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    os.environ.setdefault("OMP_NUM_THREADS", "2")
    new_worker = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    workers = [new_worker() for _ in range(args.workers)]
    chosen = [x for x in all_cases() if all(word in f"{x[0]} {x[1]}" for word in args.only)]
    machine, records, failed = describe(), [], []
    ratios: dict[str, list[float]] = {}
    print(
        f"torch {machine['torch']}, triton {machine['triton']}, GPUs {machine['GPUs']}; median µs", flush=True
    )
    for first in range(0, len(chosen), len(workers)):
        wave = chosen[first : first + len(workers)]
        prepared = [w.submit(prepare, x[2], args.device) for w, x in zip(workers, wave, strict=False)]
        for future in prepared:
            future.exception()
        for index, (group, label, _) in enumerate(wave):
            try:
                bytes_moved, failures = prepared[index].result()
                times = workers[index].submit(time_prepared, args.seconds).result()
                records.append({"group": group, "label": label, "bytes": bytes_moved, "seconds": times})
                report(records[-1], ratios)
            except Exception:
                failures = {"the whole case": traceback.format_exc(limit=-3)}
            for name, reason in failures.items():
                print(f"LEFT OUT of {group} {label}: {name}\n{reason}", flush=True)
                failed += [f"{group} {label}"] * name.startswith((*OURS, "the whole"))
            if failures:  # an error may have spoilt its CUDA context
                workers[index].shutdown()
                workers[index] = new_worker()
            if args.json:
                args.json.write_text(json.dumps({"machine": machine, "cases": records}, indent=1))
    for worker in workers:
        worker.shutdown()
    for name, values in ratios.items():
        print(
            f"{name}: {statistics.geometric_mean(values):.1f}x in geometric mean, at least {min(values):.1f}x"
        )
    if failed:
        raise SystemExit(f"particlerl failed on: {', '.join(dict.fromkeys(failed))}")


if __name__ == "__main__":
    main()
