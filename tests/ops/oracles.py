"""Inputs, and right answers worked out without the package."""

import math

import numpy as np
import torch
from hypothesis import strategies

INF, NAN = math.inf, math.nan
DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
KINDS = ("flat", "gaussian", "one_hot", "half_dead", "dead_stretches")

log_weight_rows = strategies.lists(
    strategies.just(-INF) | strategies.floats(-30, 30, width=32) | strategies.floats(-1e6, 1e6, width=32),
    min_size=1,
    max_size=40,
).filter(lambda row: max(row) > -INF)


def log_weights(kind, rows, count, dtype=torch.float32):
    """Each row has at least one live particle."""
    values = torch.zeros(rows, count) if kind == "flat" else 2 * torch.randn(rows, count)
    dead = {
        "one_hot": torch.ones(rows, count, dtype=torch.bool),
        "half_dead": torch.rand(rows, count) < 0.5,
        "dead_stretches": (torch.arange(count) * 5 // count % 2 == 0).repeat(rows, 1),
    }.get(kind)
    if dead is not None:
        dead[torch.arange(rows), torch.randint(count, (rows,))] = False
        values[dead] = -INF
    return values.to(dtype)


def weights(log_w):
    return log_w.detach().cpu().double().softmax(-1)


def offspring(ancestors, count):
    ancestors = ancestors.cpu()
    counts = torch.zeros(*ancestors.shape[:-1], count, dtype=torch.int64)
    return counts.scatter_add_(-1, ancestors, torch.ones_like(ancestors))


def assert_inverts_cdf(ancestors, w, probes, slack=2e-6):
    """Each ancestor has weight, and its interval of the CDF holds its probe, up to rounding."""
    ancestors = ancestors.cpu()
    upper = torch.from_numpy(np.cumsum(w.numpy(), -1)).gather(-1, ancestors)
    width = w.gather(-1, ancestors)
    assert (width > 0).all()
    assert (probes < upper + slack).all()
    assert (probes >= upper - width - slack).all()


def take(particles, ancestors):
    index = ancestors.reshape(*ancestors.shape, *[1] * (particles.ndim - ancestors.ndim))
    return particles.take_along_dim(index, ancestors.ndim - 1)


def close(actual, expected, dtype=None, scale=1.0):
    """Equal up to the rounding of `dtype`, by default that of `actual`, relative to the largest value."""
    tolerance = scale * {torch.float64: 1e-12, torch.float32: 4e-6}.get(dtype or actual.dtype, 1e-2)
    actual, expected = (
        actual.detach().cpu().double(),
        torch.as_tensor(expected, dtype=torch.float64).detach().cpu(),
    )
    finite = expected[expected.isfinite()].abs()
    largest = float(finite.max()) if finite.numel() else 0.0
    torch.testing.assert_close(
        actual, expected, rtol=tolerance, atol=tolerance * largest + 1e-12, equal_nan=True
    )


def leaves(*tensors):
    return [tensor.detach().clone().requires_grad_() for tensor in tensors]


def doubles(*tensors):
    return leaves(*[tensor.cpu().double() for tensor in tensors])


def gradients(results, inputs):
    """The gradients under fixed pseudo-random upstream gradients; infinite results are left out."""
    generator, loss = torch.Generator().manual_seed(1), 0
    for result in results:
        upstream = torch.randn(result.shape, generator=generator).bfloat16().to(result)
        loss = loss + (result.where(result.isfinite(), 0) * upstream).sum()
    return torch.autograd.grad(loss, inputs)
