import math

import pytest
import torch
from hypothesis import given, strategies
from oracles import DTYPES, INF, NAN, close, doubles, gradients, leaves
from torch.distributions import Normal
from torch.nn.functional import binary_cross_entropy_with_logits

import particlerl as prl


def summed(terms, event_dims):
    return terms.sum(tuple(range(-event_dims, 0))) if event_dims else terms


def normal(shapes, event_dims):
    """Operands, our function and the same in torch's distributions."""
    return (
        [torch.randn(shapes[0]), torch.randn(shapes[1]), torch.rand(shapes[2]) + 0.5],
        lambda *x: [prl.normal_log_prob(*x, event_dims=event_dims)],
        lambda value, mean, std: [summed(Normal(mean, std, validate_args=False).log_prob(value), event_dims)],
    )


def bernoulli(shapes, event_dims):
    def exact(value, logits):
        terms = binary_cross_entropy_with_logits(*torch.broadcast_tensors(logits, value), reduction="none")
        return [summed(-terms, event_dims)]

    operands = [torch.rand(shapes[0]), 4 * torch.randn(shapes[1])]
    return operands, lambda *x: [prl.bernoulli_log_prob(*x, event_dims=event_dims)], exact


def proposal(shapes, _):
    def exact(q_mean, q_std, p_mean, p_std, noise):
        z = q_mean + q_std * noise
        p, q = Normal(p_mean, p_std, validate_args=False), Normal(q_mean, q_std, validate_args=False)
        return z, (p.log_prob(z) - q.log_prob(z)).sum(-1)

    noise = torch.randn(torch.broadcast_shapes(*shapes))
    operands = [
        torch.randn(shapes[0]),
        torch.rand(shapes[1]) + 0.5,
        torch.randn(shapes[1]),
        torch.rand(shapes[2]) + 0.5,
    ]
    return [*operands, noise], lambda *x: prl.sample_proposal(*x[:4], noise=x[4]), exact


kinds = pytest.mark.parametrize("kind", [normal, bernoulli, proposal])


def check(on, operands, ours, exact):
    inputs, wide = leaves(*map(on, operands)), doubles(*operands)
    results, expected = ours(*inputs), exact(*wide)
    for actual, value in zip(results, expected, strict=True):
        assert actual.dtype == (
            torch.float64 if any(x.dtype == torch.float64 for x in operands) else torch.float32
        )
        close(actual, value)
    for actual, value in zip(gradients(results, inputs), gradients(expected, wide), strict=True):
        close(actual, value, scale=1 if actual.element_size() == 2 else 10)


@kinds
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shapes", "event_dims"),
    [
        ([(3, 1, 7056), (3, 5, 7056), (7056,)], 1),
        ([(4, 1, 256), (4, 15, 256), (4, 15, 256)], 1),
        ([(50, 1, 2), (50, 30, 2), (2,)], 1),
        ([(1, 1, 3), (2, 7000, 3), ()], 1),
        ([(), (70_001,), ()], 0),
        ([(9, 1), (9, 300), (1, 300)], 0),
        ([(2, 1, 3, 5, 6), (2, 4, 3, 5, 6), (1, 1, 3, 1, 1)], 3),
        ([(40_000,), (40_000,), (1,)], 1),
    ],
    ids=str,
)
def test_values_and_gradients_match_float64(on, kind, dtype, shapes, event_dims):
    on.needs(math.prod(torch.broadcast_shapes(*shapes)))
    operands, *functions = kind(shapes, event_dims)
    check(on, [x.to(dtype) for x in operands], *functions)


@kinds
@given(data=strategies.data())
def test_any_broadcast_strides_and_dtypes(on, kind, data):
    shape = data.draw(
        strategies.lists(strategies.sampled_from([0, 1, 2, 2, 3, 3, 7, 13]), min_size=1, max_size=4)
    )
    shapes = [[size if data.draw(strategies.booleans()) else 1 for size in shape] for _ in range(3)]
    operands, *functions = kind(shapes, data.draw(strategies.integers(0, len(shape))))
    for i, operand in enumerate(operands):
        order = data.draw(strategies.permutations(range(len(shape))))
        dtype = data.draw(strategies.sampled_from(DTYPES))
        operands[i] = torch.empty_permuted(operand.shape, order, dtype=dtype).copy_(operand)
    check(on, operands, *functions)


@kinds
@pytest.mark.parametrize("transposed", [1, 5])
@pytest.mark.parametrize(("shape", "event_dims"), [((20, 700, 3), 1), ((20, 700, 3), 3), ((2, 17, 1100), 2)])
def test_large_transposed_operands(on, kind, transposed, shape, event_dims):
    on.needs(math.prod(shape))
    operands, *functions = kind([shape, shape, (1, *shape[1:])], event_dims)
    order = (1, 0, 2) if shape[-1] == 3 else (0, 2, 1)
    operands[:transposed] = [torch.empty_permuted(x.shape, order).copy_(x) for x in operands[:transposed]]
    check(on, operands, *functions)


def test_numbers_are_operands(on):
    mean = torch.randn(5, dtype=torch.float64)
    close(prl.normal_log_prob(0.1, on(mean), 3, event_dims=0), Normal(mean, 3).log_prob(mean.new_tensor(0.1)))


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_pointwise_accuracy_over_the_whole_range(on, dtype):
    tolerance = 8 * torch.finfo(dtype).eps
    logits = torch.linspace(-80, 80, 4001, dtype=dtype)
    actual = prl.bernoulli_log_prob(1.0, on(logits), event_dims=0).cpu().double()
    torch.testing.assert_close(
        actual, torch.nn.functional.logsigmoid(logits.double()), rtol=tolerance, atol=0
    )
    std = torch.logspace(-37, 37, 4001, dtype=dtype)
    actual = prl.normal_log_prob(0.0, 0.0, on(std), event_dims=0).cpu().double()
    expected = -std.double().log() - math.log(2 * math.pi) / 2
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def test_infinite_logits(on):
    value, logits = leaves(on(torch.tensor([1.0, 0, 1, 0])), on(torch.tensor([INF, -INF, -INF, INF])))
    log_prob = prl.bernoulli_log_prob(value.detach(), logits, event_dims=0)
    assert log_prob.tolist() == [0, 0, -INF, -INF]
    assert torch.autograd.grad(log_prob.sum(), logits)[0].tolist() == [0, 0, 1, -1]


def test_values_outside_the_domain_give_nan(on):
    bad, zeros = on(torch.tensor([-1, NAN, 0])), on(torch.zeros(3))
    assert prl.normal_log_prob(zeros, zeros, bad, event_dims=0).isnan().all()
    assert prl.bernoulli_log_prob(on(torch.tensor([-0.1, NAN, 255])), zeros, event_dims=0).isnan().all()
    assert prl.bernoulli_log_prob(on(torch.tensor([0, 0.5, 1])), NAN, event_dims=0).isnan().all()
    assert prl.sample_proposal(0.0, bad[:, None], 0.0, bad[:, None])[1].isnan().all()


def test_an_unused_result_passes_back_zero_not_nan(on):
    mean, std = leaves(on(torch.tensor([[1.0], [INF], [NAN]])), on(torch.ones(1)))
    grad_mean, grad_std = torch.autograd.grad(
        prl.normal_log_prob(3.0, mean, std, event_dims=1)[0], [mean, std]
    )
    close(grad_mean, [[2], [0], [0]])
    close(grad_std, [3])


def test_proposals_are_drawn_at_the_full_shape_and_weigh_to_one(on):
    draws = int(min(50_000, on.max_elements // 4))
    q_mean, p_mean = on(torch.full((1, 2), 0.3)), on(torch.zeros(draws, 2))
    z, log_ratio = prl.sample_proposal(q_mean, 1.5, p_mean, 1.0)
    assert abs(z.mean() - 0.3) < 5 / math.sqrt(draws)
    assert abs(z.std() - 1.5) < 5 / math.sqrt(draws)
    assert abs(log_ratio.exp().mean() - 1) < 5 / math.sqrt(draws)


@pytest.mark.parametrize("position", range(2))
def test_each_result_of_a_proposal_is_differentiable_alone(on, position):
    operands, ours, exact = proposal([(2, 1, 3), (2, 4, 3), (3,)], 1)
    inputs, wide = leaves(*map(on, operands)), doubles(*operands)
    expected = exact(*wide)[position] + 0 * sum(x.sum() for x in wide)
    for actual, value in zip(
        gradients([ours(*inputs)[position]], inputs), gradients([expected], wide), strict=True
    ):
        close(actual, value)


X = torch.ones(2, 3, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: prl.normal_log_prob(X[0], X, X, event_dims=1), "value has shape"),
        (lambda: prl.normal_log_prob(X, X, X[..., :2], event_dims=1), "std does not broadcast"),
        (lambda: prl.normal_log_prob(X, X.long(), X, event_dims=1), "mean must be float"),
        (lambda: prl.normal_log_prob(X, X.to("meta"), X, event_dims=1), "mean is on meta"),
        (lambda: prl.normal_log_prob(X, X, X, event_dims=4), "event_dims"),
        (lambda: prl.normal_log_prob(X, X, X, event_dims=-1), "event_dims"),
        (lambda: prl.normal_log_prob(0.0, 0.0, 1.0, event_dims=0), "must be a tensor"),
        (lambda: prl.bernoulli_log_prob(X.byte(), X, event_dims=1), "value must be float"),
        (lambda: prl.sample_proposal(X, X, X, X, noise=X[:1]), "noise must have shape"),
        (lambda: prl.sample_proposal(X, X, X, X, noise=X, generator=torch.Generator()), "not both"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(
    ("q", "p", "noise", "expected"),
    [
        ((0, 1e-30), (0, 1e20), 0, -50 * math.log(10)),
        ((0, 1e20), (0, 1e-30), 0, 50 * math.log(10)),
        ((1e4, 1e-4), (1e4, 1e-4), 1, 0),
        ((1e4, 1e-4), (1e4, 2e-4), 2, 1.5 - math.log(2)),
        ((0, 1), (0, 1), 1e20, 0),
    ],
)
def test_proposals_at_extreme_scales(on, q, p, noise, expected):
    inputs = leaves(*on(torch.tensor([*q, *p], dtype=torch.float32))[:, None, None])
    _, log_ratio = prl.sample_proposal(*inputs, noise=on(torch.full((1, 1), float(noise))))
    assert log_ratio.item() == pytest.approx(expected, rel=1e-6, abs=1e-6)
    (grad,) = torch.autograd.grad(log_ratio, inputs[2])
    assert grad.item() == pytest.approx(q[1] * noise / p[1] ** 2, rel=1e-6)


@pytest.mark.parametrize("width", [4, 5, 31, 32, 40, 255, 256, 2048, 2051])
def test_each_block_shape(backend, width):
    inputs = leaves(
        *map(backend, [torch.randn(2, 1, width), torch.randn(2, 3, width), torch.rand(width) + 1])
    )
    wide = doubles(*inputs)
    actual = prl.normal_log_prob(*inputs, event_dims=1)
    expected = torch.distributions.Normal(*wide[1:]).log_prob(wide[0]).sum(-1)
    for a, b in zip(
        [actual, *gradients([actual], inputs)], [expected, *gradients([expected], wide)], strict=True
    ):
        close(a, b)
