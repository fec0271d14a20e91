"""Soft resampling, and the unbiased evidence of every mode of `step`."""

import itertools
import math

import pytest
import torch
from oracles import INF, NAN, close, doubles, gradients, leaves, log_weights, take

import particlerl as prl


def soft(particles, log_w, increments=None, **options):
    return prl.step(particles, log_w, increments, **{"gradient": "soft", "ess_threshold": 1, **options})


def test_the_new_weights_undo_the_mixture(on):
    log_w, u = torch.tensor([[0.9, 0.1]] * 2).log(), torch.tensor([0.1, 0.9])
    out = soft(None, on(log_w), alpha=0.5, uniforms=on(u))
    assert out.ancestors.tolist() == [[0, 0], [0, 1]]
    close(out.log_weights.exp(), [[0.5, 0.5], [27 / 34, 7 / 34]])


def test_the_mean_evidence_is_that_of_the_original_weights(on):
    u = (torch.arange(10) + 0.5) / 10  # the ancestors change at u = 0.4, so this grid is exact
    out = soft(None, on(torch.tensor([[0.9, 0.1]] * 10).log()), uniforms=on(u))
    later = prl.step(None, out.log_weights, prl.gather(on(torch.tensor([[-INF, 0]] * 10)), out.ancestors))
    close((out.log_evidence + later.log_evidence).exp().mean(), 0.1)


@pytest.mark.parametrize(("alpha", "num_samples"), [(0, 9), (0.3, 9), (1, 9), (0.6, 4)])
def test_values_and_gradients_match_the_formula(backend, alpha, num_samples):
    tensors = torch.randn(3, 9, 2), log_weights("half_dead", 3, 9), torch.randn(3, 9)
    inputs, (x, log_w, increments) = leaves(*map(backend, tensors)), doubles(*tensors)
    thresholds, u = torch.tensor([1.0, 0, 1]), torch.rand(3)
    options = {"ess_threshold": backend(thresholds), "uniforms": backend(u), "num_samples": num_samples}
    out = soft(*inputs, alpha=alpha, **options)

    rows = (thresholds == 1) | (num_samples != 9)
    w, live = (log_w + increments).softmax(-1), (log_w > -INF).double()
    q = alpha * w + (1 - alpha) * live / live.sum(-1, keepdim=True)
    probes = (torch.arange(num_samples) + u[:, None].double()) / num_samples
    ancestors = torch.searchsorted(q.cumsum(-1), probes).where(rows[:, None], torch.arange(num_samples))
    assert out.ancestors.cpu().equal(ancestors)
    ratios = take(w, ancestors) / take(q, ancestors).where(rows[:, None], 1)
    evidence = (log_w + increments).logsumexp(-1) - log_w.logsumexp(-1) + ratios.mean(-1).log().where(rows, 0)
    expected = take(x, ancestors), ratios / ratios.sum(-1, keepdim=True), evidence
    actual = out.particles, out.log_weights.exp(), out.log_evidence
    pairs = (*actual, *gradients(actual, inputs)), (*expected, *gradients(expected, (x, log_w, increments)))
    for result, value in zip(*pairs, strict=True):
        close(result, value, scale=10)


@pytest.mark.parametrize("method", prl.METHODS)
def test_dead_particles_and_bad_rows_are_never_drawn(backend, method):
    (log_w,) = leaves(backend(torch.tensor([[-INF, 0, -200, -INF], [-INF] * 4, [0, NAN, 0, 0]])))
    out = soft(None, log_w, backend(torch.zeros(3, 4)), alpha=0, method=method)
    assert set(out.ancestors[0].tolist()) <= {1, 2}
    assert out.ancestors[1:].tolist() == [[0, 1, 2, 3]] * 2
    assert out.resampled.tolist() == [True, False, False]
    close(out.log_evidence[1:], [-INF, NAN])
    (grad,) = gradients([out.log_weights[:2], out.log_evidence[:2]], [log_w])
    assert grad[0].isfinite().all()
    assert (grad[:2][log_w[:2] == -INF] == 0).all()


@pytest.mark.parametrize("alpha", [-0.1, 1.5, NAN, "half", torch.tensor(0.5)])
def test_a_bad_alpha_is_named(alpha):
    with pytest.raises((TypeError, ValueError), match="alpha"):
        soft(None, torch.zeros(3), alpha=alpha)


def test_it_compiles_and_maps():
    log_w, u = torch.randn(3, 5), torch.rand(3)

    def call(log_w, u):
        return soft(None, log_w, uniforms=u).log_weights

    close(torch.compile(call, fullgraph=True, backend="aot_eager")(log_w, u), call(log_w, u))
    close(torch.vmap(call)(log_w, u), call(log_w, u))


@pytest.mark.parametrize("gradient", ["stop_gradient", "drop", "soft"])
@pytest.mark.parametrize("method", prl.METHODS)
@pytest.mark.parametrize("num_samples", [2, 3])
@pytest.mark.parametrize("look_ahead", [(1, 1, 1), (3, 0.5, 2)], ids=["plain", "look_ahead"])
def test_the_evidence_is_unbiased_by_enumeration(gradient, method, num_samples, look_ahead):
    # The weights that are resampled are sixths, so every boundary, soft ones included, is a multiple of
    # 1 / 24, and the midpoints of that grid enumerate the draws with their exact probabilities.
    grid = (torch.arange(24, dtype=torch.float64) + 0.5) / 24
    u = grid if method == "systematic" else torch.cartesian_prod(*itertools.repeat(grid, num_samples))
    favour, last = torch.tensor([look_ahead, (0.25, 4, 1)], dtype=torch.float64).log()
    first = torch.tensor([1, 3, 2], dtype=torch.float64).log() - favour
    exact = (first + last).exp().mean()

    first, favour, last = (x.expand(len(u), 3) for x in (first, favour, last))
    options = {"gradient": gradient, "method": method, "num_samples": num_samples, "ess_threshold": 1}
    out = prl.step(last - favour, torch.zeros_like(favour), first + favour, uniforms=u, **options)
    later = prl.step(None, out.log_weights, out.particles, ess_threshold=0)
    mean = (out.log_evidence + later.log_evidence).exp().mean()
    assert math.isclose(mean.item(), exact.item(), rel_tol=1e-9)
