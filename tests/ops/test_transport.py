import math

import pytest
import torch
from hypothesis import given
from oracles import INF, NAN, close, doubles, gradients, leaves, log_weight_rows, weights

import particlerl as prl


def unrolled(x, log_w, epsilon):
    """Sinkhorn's iteration on the scalings, differentiated step by step."""
    count, width = x.shape[-2:]
    scale = width * x.var(-2, correction=0).amax(-1)[..., None, None]
    kernel = (-(x[..., None, :] - x[..., None, :, :]).square().sum(-1) / scale / epsilon).exp()
    w, right = log_w.softmax(-1)[..., None], torch.ones_like(log_w)[..., None]
    for _ in range(300):
        left = w / (kernel @ right)
        right = 1 / (count * kernel @ left)
    return count * right * (kernel @ (left * x))


def test_values_and_gradients_match_unrolled_sinkhorn(backend):
    tensors = torch.randn(2, 6, 2), torch.randn(2, 6)
    tensors[1][0, 2] = -INF
    inputs, wide = leaves(*map(backend, tensors)), doubles(*tensors)
    out, expected = prl.transport(*inputs, epsilon=0.5, tolerance=1e-9), unrolled(*wide, 0.5)
    close(out.particles, expected)
    close(out.log_weights, torch.full((2, 6), -math.log(6)))
    for actual, value in zip(gradients([out.particles], inputs), gradients([expected], wide), strict=True):
        close(actual, value)


def test_a_small_epsilon_gives_the_monotone_map():
    x, w = torch.tensor([0.0, 1, 2, 3]), torch.tensor([0.125, 0.125, 0.125, 0.625])
    close(prl.transport(x, w.log(), epsilon=1e-3, tolerance=1e-8).particles, [0.5, 2.5, 3, 3])


@given(row=log_weight_rows)
def test_the_mean_is_kept(row):
    log_w = torch.tensor(row)
    x = torch.randn(len(row), 2) / torch.rand(len(row), 1)
    mean = prl.transport(x, log_w).particles.mean(0)
    assert (mean - weights(log_w) @ x.double()).abs().max() < 2e-5 * x.abs().max()


def test_a_little_mass_reaches_a_far_outlier():
    x, log_w = torch.randn(3, 100), torch.zeros(3, 100)
    x[:, 0], log_w[:, 0] = 1000, torch.tensor([0.01, -0.1, 2])
    mean = prl.transport(x, log_w, max_iterations=80).particles.mean(-1)
    assert (mean - (weights(log_w) * x).sum(-1)).abs().max() < 0.01


def test_a_pytree_moves_as_one_vector():
    x, log_w = torch.randn(2, 5, 7), torch.randn(2, 5)
    tree = {"a": x[..., 0], "b": x[..., 1:].view(2, 5, 2, 3).double(), "c": None}
    out, expected = prl.transport(tree, log_w).particles, prl.transport(x, log_w).particles
    close(out["a"], expected[..., 0])
    close(expected[..., 1:], out["b"].flatten(2))
    assert (out["a"].dtype, out["b"].dtype, out["c"]) == (torch.float32, torch.float64, None)
    assert prl.transport(x[:0], log_w[:0]).particles.shape == (0, 5, 7)


def test_dead_particles_and_bad_rows(backend):
    x = torch.tensor([[NAN, 1, 3], [5, 5, 5], [1, 2, 3], [1, 2, 3], [NAN, 2, 3]])
    log_w = torch.tensor([[-INF, 0, 0], [0, 1, 2], [-INF] * 3, [NAN, 0, 0], [0] * 3])
    inputs = leaves(backend(x), backend(log_w))
    out = prl.transport(*inputs, epsilon=0.01)
    close(out.particles, [[2, 1, 3], [5, 5, 5], [1, 2, 3], [1, 2, 3], [NAN] * 3], scale=10)
    close(out.log_weights[2:4], [[-INF] * 3, [NAN] * 3])
    grad_x, grad_log_w = gradients([out.particles[:3]], inputs)
    assert grad_x[:3].isfinite().all()
    assert grad_log_w[:3].isfinite().all()
    assert (grad_log_w[log_w == -INF] == 0).all()


def test_second_derivatives_are_refused():
    with pytest.raises(RuntimeError, match="second derivatives"):
        torch.autograd.functional.hessian(
            lambda x: prl.transport(x, torch.arange(3.0)).particles.square().sum(), torch.randn(3)
        )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("particles", None),
        ("particles", torch.arange(4)),
        ("particles", torch.zeros(5)),
        ("epsilon", 0),
        ("tolerance", NAN),
        ("max_iterations", 1),
    ],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=name):
        prl.transport(**{"particles": torch.randn(4), "log_weights": torch.randn(4), name: value})
