"""The peers that only a GPU has. CuPy's take the array library first, so that NumPy can try them on a CPU."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from harness import Call
from torch import Tensor


def captured(call: Call) -> Call:
    """The replay of a CUDA graph of `call`, which must be warm."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()

    def replay() -> Any:
        graph.replay()
        return results

    return replay


def in_cupy(function: Callable[..., Any], *inputs: Tensor) -> Call:
    """`function` on views of the inputs."""
    if inputs[0].is_cpu:
        library = np
    else:
        import cupy as library
    arrays = [library.from_dlpack(tensor.detach()) for tensor in inputs]
    return lambda: function(library, *arrays)


def normalize(library: Any, log_w: Any) -> tuple[Any, ...]:
    top = log_w.max(-1, keepdims=True)
    weights = library.exp(log_w - top)
    total = weights.sum(-1, keepdims=True)
    log_sum = top + library.log(total)
    return log_w - log_sum, log_sum[:, 0], total[:, 0] ** 2 / (weights * weights).sum(-1)


def resample(method: str, library: Any, log_w: Any) -> tuple[Any]:
    """CuPy searches one row only, so the rows' CDFs are laid end to end."""
    rows, count = log_w.shape
    cdf = library.exp(log_w - log_w.max(-1, keepdims=True)).cumsum(-1)
    cdf /= cdf[:, -1:].copy()
    probes = library.random.rand(rows, 1 if method == "systematic" else count)
    if method != "multinomial":
        probes = (library.arange(count) + probes) / count
    if rows == 1:
        ancestors = library.searchsorted(cdf[0], probes.astype(cdf.dtype), "right")
    else:
        row = library.arange(rows)[:, None]
        ancestors = library.searchsorted((cdf + row).ravel(), probes + row, "right") - row * count
    return (library.minimum(ancestors, count - 1),)


def gather(library: Any, particles: Any, ancestors: Any) -> tuple[Any]:
    rows, count, width = particles.shape
    flat = ancestors + library.arange(0, rows * count, count)[:, None]
    return (particles.reshape(-1, width).take(flat, 0),)


def step(library: Any, particles: Any, log_w: Any, increments: Any) -> tuple[Any, ...]:
    count = log_w.shape[1]
    old = log_w - log_w.max(-1, keepdims=True)
    filtered, log_sum, ess = normalize(library, old + increments)
    log_evidence = log_sum - library.log(library.exp(old).sum(-1))
    resampled = ess < count / 2
    drawn = resample("systematic", library, filtered)[0]
    ancestors = library.where(resampled[:, None], drawn, library.arange(count))
    new = library.where(resampled[:, None], np.float32(-math.log(count)), filtered)
    return *gather(library, particles, ancestors), new, filtered, log_evidence, ess, resampled, ancestors


def torch_resample(scheme: Callable[[Tensor, int], Tensor], log_w: Tensor) -> tuple[Tensor]:
    """On a GPU, `softmax` gives a whole row to one block, which is slow for long rows."""
    weights = (log_w - log_w.amax(1, keepdim=True)).exp_()
    return (scheme(weights.div_(weights.sum(1, keepdim=True)), log_w.shape[1]),)
