"""Every op in plain torch: the readable specification, and the path for devices with no kernels."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from particlerl.ops import outputs
from particlerl.ops.backends.reference_sample import gamma_backward, keys, sample, to_uniform  # noqa: F401
from particlerl.ops.methods import BAD_THRESHOLD, BAD_UNIFORMS, bad_index_error, bad_row_error
from particlerl.ops.private import base_of
from particlerl.ops.require import require

INF = math.inf


def accepts(tensor: Tensor) -> bool:
    """Any device that has float64."""
    return True


def _sum(values: Tensor, axes: Sequence[int] = (-1,)) -> Tensor:
    """A sum that keeps its axes, and whose bits do not depend on the number of threads."""
    if not axes:
        return values
    if values.numel() != math.prod(values.shape[axis] for axis in axes):
        return values.sum(tuple(axes), keepdim=True)
    # Torch splits a sum among threads only when it has a single result.
    return values.expand(2, *values.shape).sum([axis % values.ndim + 1 for axis in axes], keepdim=True)[0]


def _results(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Fresh contiguous tensors, as `outputs` promises."""
    return tuple(
        x if base_of(x) is x and x.is_contiguous() else x.clone(memory_format=torch.contiguous_format)
        for x in tensors
    )


def _top(log_weights: Tensor) -> Tensor:
    top = log_weights.amax(-1, keepdim=True)
    return top.masked_fill(top == -INF, 0)


def _normalize(log_weights: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Normalised log-weights, then the log-sum as a maximum plus a remainder, then the ESS."""
    top = _top(log_weights)
    centred = log_weights - top
    weights = centred.exp()
    total = _sum(weights)
    ess = (total * total / _sum(weights * weights)).clamp(max=weights.shape[-1]).masked_fill(total == 0, 0)
    normalized = (centred - total.log()).masked_fill(log_weights == -INF, -INF)
    return normalized, top[..., 0], total.log()[..., 0], ess[..., 0]


def normalize(log_weights: Tensor) -> tuple[Tensor, ...]:
    normalized, top, rest, ess = _normalize(log_weights.to(outputs.compute_dtype(log_weights)))
    return _results(normalized, top + rest, ess)


def normalize_backward(
    normalized: Tensor,
    ess: Tensor,
    grad_normalized: Tensor | None,
    grad_log_sum: Tensor | None,
    grad_ess: Tensor | None,
) -> tuple[Tensor, ...]:
    # With respect to input k: d log W_j = δ_jk - W_k, d log_sum = W_k, d ESS = 2 ESS W_k (1 - ESS W_k).
    dead, weights, ess = normalized == -INF, normalized.exp(), ess[..., None]
    grad = torch.zeros_like(weights) if grad_normalized is None else grad_normalized.masked_fill(dead, 0)
    factor = -_sum(grad)
    if grad_log_sum is not None:
        factor = factor + grad_log_sum[..., None]
    if grad_ess is not None:
        factor = factor + 2 * grad_ess[..., None] * ess * (1 - ess * weights)
    return _results((grad + weights * factor).masked_fill(dead, 0))


def _stream(seeds: Tensor, batch: torch.Size, num_samples: int) -> Tensor:
    """M + 1 uniforms for each row."""
    return to_uniform(keys(seeds, (*batch, num_samples + 1)))


def _cdf(weights: Tensor, span: float) -> Tensor:
    """Cumulative weights that end at `span`. Integer sums keep them monotone, and flat across zeros."""
    scale = torch.exp2(52 - _sum(weights).clamp(min=1).log2().ceil())
    cumulative = (weights * scale).round().long().cumsum(-1).double()
    total = cumulative[..., -1:]
    return (
        (cumulative * (torch.full_like(total, span) / total))
        .clamp(max=span)
        .masked_fill(cumulative == total, span)
    )


def _invert(cdf: Tensor, probes: Tensor) -> Tensor:
    """The first particle whose cumulative weight is strictly above each probe."""
    return torch.searchsorted(cdf.contiguous(), probes.contiguous(), right=True)


def _ancestors(
    log_weights: Tensor, uniforms: Tensor | None, seeds: Tensor | None, method: str, num_samples: int
) -> tuple[Tensor, Tensor]:
    """Ancestors, and which rows could be resampled. The other rows' ancestors mean nothing."""
    if uniforms is not None:
        require((uniforms >= 0) & (uniforms < 1), BAD_UNIFORMS)
        uniforms = uniforms.double()[..., None] if method == "systematic" else uniforms.double()
    else:
        assert seeds is not None
        stream = _stream(seeds, log_weights.shape[:-1], num_samples)
        if method == "multinomial_sorted":  # normalised sums of exponentials are sorted uniforms
            stream = _cdf(-torch.log1p(-stream), 1).clamp(max=math.nextafter(1, 0))
        uniforms = stream[..., :1] if method == "systematic" else stream[..., :-1]

    log_weights = log_weights.double()
    top = log_weights.amax(-1, keepdim=True)
    good = top.isfinite()
    weights = (log_weights - top).exp().masked_fill(~good, 1)
    slots = torch.arange(num_samples, dtype=torch.float64, device=weights.device)
    if method in ("systematic", "stratified"):
        probes = torch.minimum(
            slots + uniforms, torch.nextafter(slots + 1, slots)
        )  # j + u can round to j + 1
        ancestors = _invert(_cdf(weights, num_samples), probes)
    elif method == "residual":
        expected = _cdf(weights, num_samples).diff(prepend=torch.zeros_like(top))
        copies = expected.floor().cumsum(-1)
        certain = _invert(copies, slots.expand_as(uniforms))
        ancestors = certain.where(slots < copies[..., -1:], _invert(_cdf(expected.frac(), 1), uniforms))
    else:
        ancestors = _invert(_cdf(weights, 1), uniforms)
    return ancestors, good[..., 0]


def _or_identity(ancestors: Tensor, rows: Tensor, count: int) -> Tensor:
    identity = torch.arange(ancestors.shape[-1], device=ancestors.device).clamp(max=count - 1)
    return ancestors.where(rows[..., None], identity)


def resample(
    log_weights: Tensor,
    uniforms: Tensor | None,
    seeds: Tensor | None,
    method: str,
    num_samples: int,
    check: bool,
) -> tuple[Tensor, ...]:
    ancestors, good = _ancestors(log_weights, uniforms, seeds, method, num_samples)
    if check:
        message = "cannot resample a row of log_weights with NaN, +inf or no mass"
        require(good, message, lambda: bad_row_error(log_weights, int(good.flatten().int().argmin())))
    return _results(_or_identity(ancestors, good, log_weights.shape[-1]))


def _flat_index(ancestors: Tensor, count: int) -> Tensor:
    """The ancestors' positions once the batch and particle axes are flattened."""
    valid = (ancestors >= 0) & (ancestors < count)
    require(valid, "ancestors: index out of bounds", lambda: bad_index_error(ancestors, count))
    rows = torch.arange(math.prod(ancestors.shape[:-1]), device=ancestors.device)
    return (ancestors + rows.view(*ancestors.shape[:-1], 1) * count).flatten()


def gather(ancestors: Tensor, *leaves: Tensor) -> tuple[Tensor, ...]:
    axis = ancestors.ndim - 1
    results = outputs.gather(ancestors, *leaves)
    if leaves:
        index = _flat_index(ancestors, leaves[0].shape[axis])
        for leaf, result in zip(leaves, results, strict=True):
            torch.index_select(leaf.flatten(0, axis), 0, index, out=result.flatten(0, axis))
    return results


def gather_(ancestors: Tensor, view: Tensor) -> None:
    slots = torch.arange(ancestors.shape[-1], device=ancestors.device)
    targets = (ancestors != slots).nonzero(as_tuple=True)
    view[targets] = view[*targets[:-1], ancestors[targets]]


def gather_backward(ancestors: Tensor, count: int, ordered: bool, *grads: Tensor) -> tuple[Tensor, ...]:
    axis = ancestors.ndim - 1
    index = _flat_index(ancestors, count)
    results = outputs.gather_backward(ancestors, count, ordered, *grads)
    for grad, result in zip(grads, results, strict=True):
        # In double precision `index_put_` adds in a fixed order on every device.
        sums = torch.zeros_like(result, dtype=torch.promote_types(grad.dtype, torch.float64))
        sums.flatten(0, axis).index_put_((index,), grad.flatten(0, axis).to(sums.dtype), accumulate=True)
        result.copy_(sums)
    return results


def _reweight(log_weights: Tensor, log_increments: Tensor) -> tuple[Tensor, Tensor]:
    """Their sum less its maximum, and that maximum. The sum's rounding error is added back (Knuth's
    two-sum), so that increments of -1e8 do not wipe out the old weights."""
    total = (log_weights + log_increments).masked_fill(log_weights == -INF, -INF)
    share = total - log_weights
    error = (log_weights - (total - share)) + (log_increments - share)
    top = _top(total)
    return (total - top + error).masked_fill(total == -INF, -INF), top[..., 0]


def step(
    log_weights: Tensor,
    log_increments: Tensor | None,
    thresholds: Tensor | None,
    uniforms: Tensor | None,
    seeds: Tensor | None,
    threshold: float,
    method: str,
    num_samples: int,
    stop_gradient: bool,
    *leaves: Tensor,
) -> tuple[Tensor, ...]:
    dtype, count = outputs.compute_dtype(log_weights, log_increments), log_weights.shape[-1]
    log_weights = log_weights.to(dtype)
    filtered, old_top, old_rest, ess = _normalize(log_weights)
    if log_increments is None:
        log_evidence = old_rest.masked_fill(old_rest.isfinite(), 0)
    else:
        log_weights, base = _reweight(log_weights, log_increments.to(dtype))
        filtered, top, rest, ess = _normalize(log_weights)
        log_evidence = ((base - old_top) + top + (rest - old_rest)).masked_fill(rest == -INF, -INF)

    if thresholds is None:
        thresholds = ess.new_full((), threshold, dtype=torch.float64)
    require((thresholds >= 0) & (thresholds <= 1), BAD_THRESHOLD)
    ancestors, good = _ancestors(log_weights, uniforms, seeds, method, num_samples)
    resampled = good & ((thresholds == 1) | (ess.double() < thresholds.double() * count))
    ancestors = _or_identity(ancestors, resampled, count)
    kept = filtered if num_samples == count else log_evidence[..., None].expand(ancestors.shape)
    new_log_weights = kept.masked_fill(resampled[..., None], -math.log(num_samples))
    results = _results(new_log_weights, filtered, log_evidence, ess, resampled, ancestors)
    return *results, *gather(ancestors, *leaves)


def step_backward(
    filtered: Tensor,
    ess: Tensor,
    resampled: Tensor,
    ancestors: Tensor,
    log_weights: Tensor | None,
    grad_log_weights: Tensor | None,
    grad_filtered: Tensor | None,
    grad_log_evidence: Tensor | None,
    grad_ess: Tensor | None,
    stop_gradient: bool,
    ordered: bool,
    *grads: Tensor,
) -> tuple[Tensor, ...]:
    count = filtered.shape[-1]
    if grad_log_weights is not None:
        # A new log-weight has the gradient of its ancestor's: its own, in a row that was not resampled.
        if not stop_gradient:
            grad_log_weights = grad_log_weights.masked_fill(resampled[..., None], 0)
        (routed,) = gather_backward(ancestors, count, ordered, grad_log_weights)
        grad_filtered = routed if grad_filtered is None else grad_filtered + routed
    results = normalize_backward(filtered, ess, grad_filtered, grad_log_evidence, grad_ess)
    if log_weights is not None:
        # log_evidence = logsumexp(log_weights + log_increments) - logsumexp(log_weights)
        assert grad_log_evidence is not None
        old_weights = normalize(log_weights.to(filtered.dtype))[0].exp()
        dead = (log_weights == -INF) | (ess == 0)[..., None]
        results += _results((results[0] - grad_log_evidence[..., None] * old_weights).masked_fill(dead, 0))
    return *results, *gather_backward(ancestors, count, ordered, *grads)


def _times(factor: Tensor, values: Tensor) -> Tensor:
    """A product in which a factor of 0 wins over infinity and NaN."""
    return (factor * values).masked_fill(factor == 0, 0)


def _normal(value: Tensor, mean: Tensor, std: Tensor) -> tuple[Tensor, ...]:
    log_prob = -0.5 * ((value - mean) / std) ** 2 - (std.log() + 0.5 * math.log(2 * math.pi))
    return (log_prob.where(std > 0, math.nan),)


def _normal_backward(value: Tensor, mean: Tensor, std: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    score = (value - mean) / std
    grad_mean = _times(grad, score / std)
    return -grad_mean, grad_mean, _times(grad, (score * score - 1) / std)


def _bernoulli(value: Tensor, logits: Tensor) -> tuple[Tensor, ...]:
    against = torch.where(logits > 0, 1 - value, value)
    log_prob = -_times(against, logits.abs()) - (-logits.abs()).exp().log1p()
    return (log_prob.where((value >= 0) & (value <= 1), math.nan),)


def _bernoulli_backward(value: Tensor, logits: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    odds = (-logits.abs()).exp()
    tail = odds / (1 + odds)
    return _times(grad, logits), _times(grad, torch.where(logits > 0, value - 1 + tail, value - tail))


def _proposal(
    q_mean: Tensor, q_std: Tensor, p_mean: Tensor, p_std: Tensor, noise: Tensor
) -> tuple[Tensor, ...]:
    # The score does not come from the sample, whose rounding may exceed `p_std`.
    score = (q_mean - p_mean + q_std * noise) / p_std
    log_ratio = 0.5 * (noise - score) * (noise + score) + (q_std.log() - p_std.log())
    return log_ratio.where((q_std > 0) & (p_std > 0), math.nan), q_mean + q_std * noise


def _proposal_backward(
    q_mean: Tensor,
    q_std: Tensor,
    p_mean: Tensor,
    p_std: Tensor,
    noise: Tensor,
    grad: Tensor,
    grad_sample: Tensor,
) -> tuple[Tensor, ...]:
    # log q(z) is -noise² / 2 - log q_std plus a constant, and log p(z) is a normal density at the sample.
    through_p, grad_p_mean, grad_p_std = _normal_backward(q_std * noise, p_mean - q_mean, p_std, grad)
    total = grad_sample + through_p
    grad_q_std = _times(total, noise) + _times(grad, 1 / q_std)
    return total, grad_q_std, grad_p_mean, grad_p_std, _times(total, q_std) + _times(grad, noise)


_FORMULAS: dict[str, tuple[Callable[..., tuple[Tensor, ...]], ...]] = {
    "normal": (_normal, _normal_backward),
    "bernoulli": (_bernoulli, _bernoulli_backward),
    "proposal": (_proposal, _proposal_backward),
}


def density(kind: str, event_dims: int, *operands: Tensor) -> tuple[Tensor, ...]:
    shape, dtype = outputs.broadcast_shape(kind, operands), outputs.compute_dtype(*operands)
    terms, *others = _FORMULAS[kind][0](*[operand.to(dtype) for operand in operands])
    summed = _sum(terms, range(-event_dims, 0)).reshape(shape[: len(shape) - event_dims])
    return _results(summed, *others)


def density_backward(kind: str, needs: int, *operands: Tensor) -> tuple[Tensor, ...]:
    shape, dtype = outputs.broadcast_shape(kind, operands), outputs.compute_dtype(*operands)
    results = iter(allocated := outputs.density_backward(kind, needs, *operands))
    for position, grad in enumerate(_FORMULAS[kind][1](*[operand.to(dtype) for operand in operands])):
        if needs >> position & 1:
            result = next(results)
            padded = (1,) * (len(shape) - result.ndim) + result.shape
            axes = [axis for axis, size in enumerate(shape) if size != padded[axis]]
            result.copy_(_sum(grad.expand(shape), axes).reshape(result.shape))
    return allocated


def _weights_like(values: Tensor, log_weights: Tensor) -> Tensor:
    """W, with an axis of size 1 for each of the event's."""
    weights = normalize(log_weights.to(outputs.compute_dtype(log_weights, values)))[0].exp()
    return weights[(..., *[None] * (values.ndim - weights.ndim))]


def moment(log_weights: Tensor, values: Tensor, central: bool) -> tuple[Tensor, ...]:
    weights, axis = _weights_like(values, log_weights), log_weights.ndim - 1
    total = _sum(weights, [axis])  # the rounding of log W, which grows with log K, would scale every result
    moments = [_sum(_times(weights, values), [axis]) / total]
    if central:
        d = values - moments[0]
        moments.append(_sum(_times(_times(weights, d), d), [axis]) / total)  # d² alone may overflow
    return _results(*[result.squeeze(axis) for result in moments])


def moment_backward(
    log_weights: Tensor, values: Tensor, mean: Tensor, variance: Tensor | None, grad: Tensor, of_values: bool
) -> tuple[Tensor, ...]:
    # With d = value - mean: the mean has d/d value = W and d/d log-weight = W d. The variance has 2 W d and
    # W (d² - variance).
    weights, axis = _weights_like(values, log_weights), log_weights.ndim - 1
    grad, half = grad.unsqueeze(axis), 0.5 * values.to(mean.dtype) - 0.5 * mean.unsqueeze(axis)
    terms = weighted = _times(2 * weights, half)  # W d, where d and d² alone may overflow
    if variance is not None:
        terms = _times(2 * weighted, half) - _times(weights, variance.unsqueeze(axis))
    factors = [terms, weights if variance is None else 2 * weighted][: 1 + of_values]
    first, *others = [_times(grad, factor).masked_fill(factor == 0, 0) for factor in factors]
    first = _sum(first, range(axis + 1, values.ndim))
    return _results(first.view(log_weights.shape), *[other.expand(values.shape) for other in others])


def quantile(log_weights: Tensor, values: Tensor, probes: Tensor) -> tuple[Tensor, ...]:
    values = values.to(outputs.compute_dtype(log_weights, values)).movedim(log_weights.ndim - 1, -1)
    log_weights, probes = (
        x[(..., *[None] * (values.ndim - x.ndim), slice(None))] for x in (log_weights, probes)
    )
    order, uniforms = (
        values.argsort(dim=-1, descending=True, stable=True),
        probes.expand(*values.shape[:-1], -1),
    )
    sorted_log_weights = log_weights.expand_as(order).gather(-1, order)
    ranks, good = _ancestors(sorted_log_weights, uniforms, None, "multinomial", probes.shape[-1])
    picks = order.gather(-1, ranks)
    good = good & ~(values.isnan() & (log_weights > -INF)).any(-1)
    return _results(values.gather(-1, picks).where(good[..., None], math.nan), picks)
