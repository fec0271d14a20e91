"""Resampling by entropic optimal transport (Corenflos, Thornton, Deligiannidis and Doucet, 2021).

New particle j is Σ_i P_ji x_i, where row j of the plan is P_j = softmax_i(log W_i + h_i - cost_ji / ε). The
potentials h are those for which the rows average to W.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from particlerl.ops.checks import check_count, check_float, check_log_weights, check_particles
from particlerl.ops.normalize import normalize
from particlerl.ops.outputs import compute_dtype

_COOLING = 0.25
_LONGEST_STEP = 2.0


class Transported(NamedTuple):
    """The result of `transport`."""

    particles: Any
    """The moved particles, `[..., K, *event]`."""
    log_weights: Tensor
    """-log K, `[..., K]`; in a bad row, what `normalize` gives."""


def transport(
    particles: Any,
    log_weights: Tensor,
    *,
    epsilon: float = 0.1,
    tolerance: float = 1e-5,
    max_iterations: int = 200,
) -> Transported:
    """Moves weighted particles to equally weighted ones, smoothly in both arguments and with no randomness.

    `particles` is a floating-point tensor `[..., K, *event]` or a pytree of them. The cost is the squared
    distance over all D elements of a particle, divided by D times the largest variance of an element. The
    weighted mean is kept; the spread shrinks, by less the smaller `epsilon` is.

    Sinkhorn and Newton steps alternate until the plan's marginal is within `tolerance` of W in L1, or raise
    `RuntimeError` after `max_iterations`. Each pair takes O(K³) time, and on a GPU waits for the device. The
    gradient is implicit, so memory is O(K²) however many iterations there were.

    Nothing is taken from a dead particle. A row with NaN, +inf or no mass is left as it is.
    """
    shape = check_log_weights(log_weights)
    leaves, rebuild = check_particles(particles, shape[:-1], shape[-1], "log_weights", log_weights)
    if not any(math.prod(leaf.shape[len(shape) :]) for leaf in leaves):
        raise ValueError("particles must hold at least one tensor, and a particle at least one element")
    for leaf in leaves:
        check_float("particles", leaf)
    for name, value in ("epsilon", epsilon), ("tolerance", tolerance):
        if not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive and finite, not {value}")
    max_iterations = check_count("max_iterations", max_iterations, 1)

    # Potentials reach the thousands beside an outlier, where float32 could not meet the tolerance.
    widths = [math.prod(leaf.shape[len(shape) :]) for leaf in leaves]
    original = torch.cat([x.double().reshape(*shape, n) for x, n in zip(leaves, widths, strict=True)], -1)
    normalized, log_sum, _ = normalize(log_weights.double())
    good = log_sum.isfinite()[..., None]
    log_w = normalized.where(good, -math.log(shape[-1]))
    # Dead particles still mark places to move to, unless they are nowhere: those mark the centre.
    usable = good[..., None] & (original.isfinite() | (log_w > -math.inf)[..., None])
    centre = original.where(usable, 0).sum(-2, keepdim=True) / usable.sum(-2, keepdim=True).clamp(min=1)
    points = original.where(usable, centre)

    cost = _cost(points) / epsilon
    potentials = _solve(cost.detach(), log_w.detach(), tolerance, max_iterations)
    if cost.requires_grad or log_w.requires_grad:
        # A Newton step of length 0, whose gradient is the one that keeps the excess at 0.
        excess, jacobian = _linearize(potentials, cost, log_w, 1e-10)
        potentials = potentials - _divide(excess - excess.detach(), jacobian)
    moved = normalize((log_w + potentials)[..., None, :] - cost).log_weights.exp() @ points
    parts = moved.where(good[..., None], original).split(widths, -1)
    return Transported(
        rebuild([part.reshape(leaf.shape).to(leaf.dtype) for part, leaf in zip(parts, leaves, strict=True)]),
        normalized.masked_fill(good, -math.log(shape[-1])).to(compute_dtype(log_weights)),
    )


def _cost(points: Tensor) -> Tensor:
    """Scaled squared distances, `[..., K, K]`."""
    centred = points - points.mean(-2, keepdim=True)
    scale = centred.square().mean(-2, keepdim=True).amax(-1, keepdim=True) * points.shape[-1]
    centred = centred * scale.masked_fill(scale == 0, 1).rsqrt()
    norms = centred.square().sum(-1)
    return norms[..., None] + norms[..., None, :] - 2 * centred @ centred.mT


def _excess(potentials: Tensor, cost: Tensor, log_w: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """log(the plan's marginal / W), then the log of the plan normalised along each of its axes."""
    rows, log_norms, _ = normalize((log_w + potentials)[..., None, :] - cost)
    columns, log_sums, _ = normalize(-log_norms[..., None, :] - cost)  # the cost is symmetric
    return potentials + log_sums - math.log(cost.shape[-1]), rows, columns


def _linearize(
    potentials: Tensor, cost: Tensor, log_w: Tensor, damping: Tensor | float
) -> tuple[Tensor, Tensor]:
    """The excess, and its Jacobian in the potentials as a constant.

    The Jacobian, I - columns · rows, is singular, since a constant added to h changes nothing. Adding W to
    each of its rows fixes that constant. `damping` does the same for clusters that exchange no mass.
    """
    excess, rows, columns = _excess(potentials, cost, log_w)
    jacobian = log_w.detach().exp()[..., None, :] - columns.detach().exp() @ rows.detach().exp()
    jacobian.diagonal(dim1=-2, dim2=-1).add_(1 + damping)
    return excess, jacobian


def _divide(vector: Tensor, matrix: Tensor) -> Tensor:
    return torch.linalg.solve_ex(matrix, vector[..., None]).result[..., 0]


def _solve(cost: Tensor, log_w: Tensor, tolerance: float, max_iterations: int) -> Tensor:
    """The potentials. Rows do not wait for each other, and one that holds NaN counts as done.

    Sinkhorn's steps alone take thousands of iterations to carry a little mass to an outlier or another
    cluster. Newton's converge only from nearby, so ε starts large and cools whenever a row is solved.
    """
    heat = cost.flatten(-2).amax(-1, keepdim=True).mul(_COOLING).clamp(min=1)
    potentials = torch.zeros_like(log_w)
    for _ in range(max_iterations):
        tempered = cost / heat[..., None]
        excess = _excess(potentials, tempered, log_w)[0]
        error = ((log_w + excess).exp() - log_w.exp()).abs().sum(-1, keepdim=True)
        done = ~((heat > 1) | (error > tolerance))
        if done.all():
            return potentials
        improved = potentials - excess
        newton = _divide(*_linearize(improved, tempered, log_w, 0.1 * error + 1e-10))
        improved = improved - newton.clamp(-_LONGEST_STEP, _LONGEST_STEP)
        cooler = (heat * _COOLING).clamp(min=1).where(error <= tolerance, heat)
        potentials, heat = potentials.where(done, improved * heat / cooler), cooler
    raise RuntimeError(
        f"transport did not converge in {max_iterations} iterations: raise epsilon or max_iterations"
    )
