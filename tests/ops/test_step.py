import math

import pytest
import torch
from hypothesis import given
from oracles import (
    INF,
    NAN,
    assert_inverts_cdf,
    close,
    doubles,
    gradients,
    leaves,
    log_weight_rows,
    log_weights,
    take,
)

import particlerl as prl


def exact(particles, log_w, increments, resampled, ancestors, gradient):
    """The differentiable results of `step`, for given decisions."""
    total = log_w if increments is None else (log_w + increments).masked_fill(log_w == -INF, -INF)
    filtered = total.log_softmax(-1)
    inherited = filtered.gather(-1, ancestors)
    carried = inherited - inherited.detach() if gradient == "stop_gradient" else torch.zeros_like(inherited)
    new = torch.where(resampled[..., None], carried - math.log(ancestors.shape[-1]), inherited)
    evidence = total.logsumexp(-1) - log_w.logsumexp(-1)
    return take(particles, ancestors), new, filtered, evidence, 1 / total.softmax(-1).square().sum(-1)


def check(on, tensors, gradient="stop_gradient", **options):
    inputs, wide = leaves(*map(on, tensors)), doubles(*tensors)
    out = prl.step(*inputs, gradient=gradient, **options)
    expected = exact(*[*wide, None][:3], out.resampled.cpu(), out.ancestors.cpu(), gradient)
    for actual, value in zip(out, expected, strict=False):
        close(actual + 1, value + 1)
    for actual, value in zip(gradients(out[:5], inputs), gradients(expected, wide), strict=True):
        close(actual, value, scale=10)
    return out, expected


@pytest.mark.parametrize("gradient", ["stop_gradient", "drop"])
@pytest.mark.parametrize("kind", ["gaussian", "half_dead", "dead_stretches"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_values_and_gradients_match_float64(on, count, gradient, kind, dtype):
    tensors = (
        torch.randn(2, count, 2, dtype=dtype),
        log_weights(kind, 2, count, dtype),
        torch.randn(2, count, dtype=dtype),
    )
    u = torch.rand(2)
    out, expected = check(on, tensors, gradient, ess_threshold=on(torch.tensor([1.0, 0.0])), uniforms=on(u))
    assert out.resampled.tolist() == [True, False]
    assert_inverts_cdf(
        out.ancestors[0], expected[2][0].detach().exp(), (torch.arange(count) + u[0].double()) / count
    )
    assert out.ancestors[1].tolist() == list(range(count))


@pytest.mark.parametrize("method", prl.METHODS)
def test_without_increments_it_draws_what_resample_does(on, count, method):
    tensors = torch.randn(2, count), log_weights("half_dead", 2, count)
    seeded = torch.Generator(on.device).manual_seed
    out, _ = check(on, tensors, method=method, ess_threshold=1, generator=seeded(3))
    assert out.ancestors.equal(prl.resample(on(tensors[1]), method=method, generator=seeded(3)))
    assert out.log_evidence.tolist() == [0, 0]


@pytest.mark.parametrize("gradient", ["stop_gradient", "drop"])
@pytest.mark.parametrize("factor", [0.3, 2.5])
def test_another_number_of_particles_resamples_every_row(on, count, gradient, factor):
    num_samples = int(count * factor) + 2
    tensors = torch.randn(2, count, 3), log_weights("half_dead", 2, count), torch.randn(2, count)
    out, _ = check(on, tensors, gradient, num_samples=num_samples, ess_threshold=0)
    assert out.resampled.all()
    assert out.particles.shape == (2, num_samples, 3)


@given(row=log_weight_rows)
def test_increments_that_cancel_the_weights_leave_them_equal(on, row):
    log_w = torch.tensor(row)
    live = log_w > -INF
    out = prl.step(None, on(log_w), on(-log_w))
    close(out.filtered_log_weights.exp(), live / live.sum())
    close(out.ess, live.sum())


def test_the_threshold_is_a_fraction_of_the_particles(on):
    log_w = on(torch.tensor([[1.0, 1, 1, 1], [1, 1, 0, 0], [1, 0, 0, 0]]).log())
    for threshold, expected in (0, 0), (0.5, 1), (0.51, 2), (1, 3), (on(torch.tensor(0.51)), 2):
        out = prl.step(None, log_w, ess_threshold=threshold)
        assert out.resampled.tolist() == [False] * (3 - expected) + [True] * expected
        assert out.particles is None


@pytest.mark.parametrize("size", [17, 20, 32, 100])
def test_a_row_on_the_threshold_is_resampled_whole_or_kept_whole(backend, size):
    log_w = backend(torch.randn(200, size))
    ess = prl.step(None, log_w, ess_threshold=backend(torch.zeros(200))).ess.double()
    for nudge in 1 - 3e-8, 1 + 3e-8:
        out = prl.step(None, log_w, ess_threshold=ess * nudge / size)
        assert (out.resampled == (nudge > 1)).all()
        close(
            out.log_weights,
            torch.full_like(log_w, -math.log(size)) if nudge > 1 else out.filtered_log_weights,
        )
        assert nudge > 1 or (out.ancestors.cpu() == torch.arange(size)).all()


def test_huge_increments_keep_the_old_weights(on):
    out = prl.step(None, on(torch.tensor([0.9, 0.1]).log()), on(torch.full((2,), -1e8)))
    close(out.filtered_log_weights.exp(), [0.9, 0.1])
    close(out.log_evidence, -1e8)


def test_huge_increments_keep_the_old_weights_beside_an_outlier(on, count):
    log_w, increments = torch.randn(count + 1), torch.full((count + 1,), -1e8)
    log_w[0], increments[0] = -1e9, 0
    filtered = prl.step(None, on(log_w), on(increments)).filtered_log_weights
    close(filtered[1:] - 1, log_w[1:].double().log_softmax(0) - 1)


def test_old_weights_count_when_a_step_does_not_resample(on):
    first = prl.step(None, on(torch.zeros(2)), on(torch.tensor([1.0, 3]).log()), ess_threshold=0)
    second = prl.step(None, first.log_weights, on(torch.tensor([3.0, 1]).log()), ess_threshold=0)
    close(second.log_weights.exp(), [0.5, 0.5])
    close((first.log_evidence + second.log_evidence).exp(), 3)


@pytest.mark.parametrize("increment", [INF, NAN, -INF, 5.0])
def test_a_dead_particle_stays_dead(on, increment):
    inputs = leaves(on(torch.tensor([0, 0, -INF])), on(torch.tensor([0, math.log(3), increment])))
    out = prl.step(None, *inputs)
    close(out.filtered_log_weights.exp(), [0.25, 0.75, 0])
    grad_log_w, grad_increments = torch.autograd.grad(out.log_evidence, inputs)
    close(grad_increments, [0.25, 0.75, 0])
    close(grad_log_w, [-0.25, 0.25, 0])


@pytest.mark.parametrize("extra", [0, 2])
def test_bad_rows_are_reported_and_stay_apart(on, count, extra):
    log_w, increments = torch.randn(2, 6, count)
    log_w[0], increments[1], increments[2, -1], increments[3, 0], log_w[4, -1] = -INF, -INF, NAN, INF, NAN
    inputs = leaves(on(log_w), on(increments))
    out = prl.step(None, *inputs, ess_threshold=1, num_samples=count + extra)
    later = prl.step(None, out.log_weights, on(torch.randn(6, count + extra)))
    for result in out, later:
        close(result.log_evidence[:5], [-INF, -INF, NAN, NAN, NAN])
        close(result.ess[:5], [0, 0, NAN, NAN, NAN])
        assert not result.resampled[:5].any()
        assert (result.log_weights[:2] == -INF).all()
    assert (out.ancestors[:5].cpu() == torch.arange(count + extra).clamp(max=count - 1)).all()
    close(out.filtered_log_weights[5] - 1, (log_w[5] + increments[5]).double().log_softmax(0) - 1)
    for grad in torch.autograd.grad((out.log_evidence + later.log_evidence).sum(), inputs):
        assert (grad[:2] == 0).all()
        assert grad[5].isfinite().all()


def test_only_what_depends_on_a_gradient_carries_one(on):
    (x,) = leaves(on(torch.randn(4, 2)))
    out = prl.step((x, on(torch.randn(4))), on(torch.tensor([0, -INF, -INF, -INF])))
    assert [leaf.requires_grad for leaf in out.particles] == [True, False]
    assert not any(result.requires_grad for result in out[1:])
    out.particles[0].sum().backward()
    assert x.grad[:, 0].tolist() == [4, 0, 0, 0]


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [(torch.bfloat16, torch.float16, torch.float32), (torch.float32, torch.float64, torch.float64)],
)
def test_mixed_dtypes(on, first, second, result):
    out, _ = check(on, (torch.randn(2, 9), torch.randn(2, 9).to(first), torch.randn(2, 9).to(second)))
    assert {tensor.dtype for tensor in out[1:5]} == {result}


def test_an_empty_batch(on):
    inputs = leaves(on(torch.zeros(0, 5, 2)), on(torch.zeros(0, 5)), on(torch.zeros(0, 5)))
    out = prl.step(*inputs)
    assert [tuple(x.shape) for x in out] == [(0, 5, 2), (0, 5), (0, 5), (0,), (0,), (0,), (0, 5)]
    assert [grad.shape for grad in gradients(out[:5], inputs)] == [x.shape for x in inputs]


@pytest.mark.parametrize("threshold", [1.5, NAN])
def test_thresholds_outside_their_range_are_refused(on, threshold):
    on.needs_value_errors()
    with pytest.raises(ValueError, match="ess_threshold"):
        prl.step(None, torch.zeros(2, 4), ess_threshold=torch.tensor([0.5, threshold]))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("log_increments", torch.zeros(4)),
        ("log_increments", torch.zeros(2, 4, 1)),
        ("log_increments", torch.zeros(2, 4, device="meta")),
        ("particles", torch.zeros(2, 5)),
        ("ess_threshold", 50),
        ("ess_threshold", torch.zeros(3)),
        ("ess_threshold", "half"),
        ("gradient", "straight_through"),
        ("num_samples", 0),
    ],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        prl.step(**{"particles": None, "log_weights": torch.zeros(2, 4), name: value})
