"""How the CPU kernels respond to threads, skewed inputs and size. Memory figures need Linux."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cases
import harness
import torch
from torch import Tensor

import particlerl as prl


def gather_backward(log_w: Tensor, method: str, width: int) -> harness.Call:
    particles = torch.randn(*log_w.shape, width, requires_grad=True)
    gathered = prl.gather(particles, prl.resample(log_w, method=method))
    return partial(torch.autograd.grad, gathered, particles, torch.randn_like(gathered), retain_graph=True)


def resampling(method: str, log_w: Tensor) -> harness.Call:
    return partial(prl.resample, log_w, method=method)


OPS: dict[str, Callable[[Tensor], harness.Call]] = {
    "normalize": lambda log_w: partial(prl.normalize, log_w),
    **{method: partial(resampling, method) for method in prl.METHODS},
    "step": lambda log_w: partial(
        prl.step, torch.randn_like(log_w), torch.zeros_like(log_w), log_w, ess_threshold=1
    ),
}
BACKWARD: dict[str, Callable[[Tensor], harness.Call]] = {
    f"gather backward, {order}, width {width}": partial(gather_backward, method=method, width=width)
    for order, method in (("sorted", "systematic"), ("unsorted", "multinomial"))
    for width in (1, 32)
}


def on_threads(threads: int, call: harness.Call) -> None:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    call()
    torch.set_num_threads(before)


def timed(calls: dict[str, harness.Call]) -> dict[str, float]:
    for call in calls.values():
        call()
    return harness.measure(calls, 0.06)


def threads_and_skew() -> None:
    threads = torch.get_num_threads()
    print(
        f"{'1 x 1e6, ns a particle':40}",
        *[f"{kind:>10}" for kind in cases.KINDS],
        f"  {threads} threads over 1",
    )
    for name, build in (OPS | BACKWARD).items():
        calls = {kind: build(cases.log_weights(kind, 1, 10**6, "cpu")) for kind in cases.KINDS}
        times = timed({**calls, "serial": partial(on_threads, 1, calls["gaussian"])})
        figures = [f"{times[kind] * 1e3:10.2f}" for kind in cases.KINDS]
        print(f"{name:40}", *figures, f"{times['serial'] / times['gaussian']:10.2f}x", flush=True)


def resident_bytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def scratch_bytes(call: harness.Call) -> int:
    """The peak of a call's memory beyond its results."""
    Path("/proc/self/clear_refs").write_text("5")
    _results = call()
    return resident_bytes("VmHWM") - resident_bytes("VmRSS")


def size() -> None:
    counts = 10**6, 10**7, 10**8
    inputs = [cases.log_weights("gaussian", 1, count, "cpu") for count in counts]
    print(
        f"\n{'one row, ns a particle':40}",
        *[f"{count:10.0e}" for count in counts],
        "  scratch bytes a particle",
    )
    for name, build in OPS.items():
        calls = [build(log_w) for log_w in inputs]
        figures = [timed({name: call})[name] / count * 1e9 for call, count in zip(calls, counts, strict=True)]
        scratch = scratch_bytes(calls[-1]) / counts[-1]
        print(f"{name:40}", *[f"{figure:10.2f}" for figure in figures], f"{scratch:10.2f}", flush=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    threads_and_skew()
    size()
