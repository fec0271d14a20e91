import math

import pytest
import torch
from hypothesis import given
from oracles import DTYPES, INF, KINDS, NAN, close, doubles, gradients, leaves, log_weight_rows, log_weights

import particlerl as prl


def exact(log_w):
    return log_w.log_softmax(-1), log_w.logsumexp(-1), 1 / log_w.softmax(-1).square().sum(-1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_values_and_gradients_match_float64(on, count, kind, dtype):
    (log_w,) = leaves(on(log_weights(kind, 3, count, dtype)))
    (wide,) = doubles(log_w)
    results = prl.normalize(log_w)
    for actual, expected in zip(results, exact(wide), strict=True):
        assert actual.dtype == dtype
        close(actual, expected)
    close(*gradients(results, log_w), *gradients(exact(wide), wide), scale=10)


@pytest.mark.parametrize("position", range(3))
def test_each_result_is_differentiable_alone(on, position):
    (log_w,) = leaves(on(log_weights("half_dead", 2, 19)))
    (wide,) = doubles(log_w)
    close(*gradients([prl.normalize(log_w)[position]], log_w), *gradients([exact(wide)[position]], wide))


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
def test_half_precision_comes_out_in_float32(on, dtype):
    (log_w,) = leaves(on(log_weights("half_dead", 2, 50, dtype)))
    (wide,) = doubles(log_w)
    results = prl.normalize(log_w)
    for actual, expected in zip(results, exact(wide), strict=True):
        assert actual.dtype == torch.float32
        close(actual, expected)
    close(*gradients(results, log_w), *gradients(exact(wide), wide))


@given(row=log_weight_rows)
def test_any_row_matches_float64(on, row):
    log_w = torch.tensor(row)
    for actual, expected in zip(prl.normalize(on(log_w)), exact(log_w.double()), strict=True):
        torch.testing.assert_close(actual.cpu().double(), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("level", [-1e8, 1e8, -3e38])
def test_a_large_common_offset_is_removed(on, count, level):
    result = prl.normalize(on(torch.full((count,), level)))
    close(result.log_weights.exp(), [1 / count] * count)
    close(result.log_sum, level + math.log(count))
    close(result.ess, count)


def test_four_log_weights_of_minus_1e8(on):
    close(prl.normalize(on(torch.full((4,), -1e8))).log_weights.exp(), [0.25] * 4)


def test_nested_log_sum_of_no_mass_has_gradient_zero(on):
    (x,) = leaves(on(torch.tensor([-INF, -INF, 2])))
    outer = prl.normalize(torch.stack([prl.normalize(x[:2]).log_sum, x[2]])).log_sum
    assert outer == 2
    assert torch.autograd.grad(outer, x)[0].tolist() == [0, 0, 1]


def test_a_dead_particle_ignores_its_upstream_gradient(on):
    (log_w,) = leaves(on(torch.tensor([0.0, 1.0, -INF])))
    normalized = prl.normalize(log_w).log_weights
    (grad,) = torch.autograd.grad(normalized, log_w, on(torch.tensor([1.0, 0.0, NAN])))
    share = 1 / (1 + math.exp(-1))
    close(grad, [share, -share, 0])


@pytest.mark.parametrize("others", [0.0, -INF])
@pytest.mark.parametrize("poison", [NAN, INF])
def test_bad_rows_are_reported_and_stay_apart(on, count, poison, others):
    log_w = log_weights("gaussian", 3, count)
    log_w[0], log_w[1] = -INF, others
    log_w[1, -1] = poison
    (log_w,) = leaves(on(log_w))
    result = prl.normalize(log_w)
    close(result.log_sum[:2], [-INF, NAN])
    close(result.ess[:2], [0, NAN])
    assert (result.log_weights[0] == -INF).all()
    (grad,) = torch.autograd.grad(result, log_w, [torch.ones_like(x) for x in result])
    assert (grad[0] == 0).all()
    assert grad[2].isfinite().all()
    for actual, expected in zip(result, exact(log_w.detach().double()), strict=True):
        close(actual[2], expected[2])


@pytest.mark.parametrize(
    "log_w", [[0.0], torch.zeros(3, dtype=torch.int64), torch.zeros(()), torch.zeros(2, 0)]
)
def test_bad_arguments_are_named(log_w):
    with pytest.raises((TypeError, ValueError), match="log_weights"):
        prl.normalize(log_w)
