"""The count densities and distributions, against SciPy and closed forms."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies
from oracles import INF, NAN, close
from scipy import stats
from torch import distributions
from torch.fx.experimental.proxy_tensor import make_fx

import particlerl as prl
from particlerl.ops.counts import successes_log_prob
from particlerl.smc.counts import LOG_PROBS, SAMPLERS, EulerMultinomial, NegativeBinomial

DENSITIES = {
    "poisson": prl.poisson_log_prob,
    "binomial": lambda k, n, p: prl.binomial_log_prob(k, n, p),
    "binomial_logits": lambda k, n, logits: prl.binomial_log_prob(k, n, logits=logits),
    "by_mean": prl.negative_binomial_log_prob,
    "successes": lambda k, r, p: successes_log_prob(k, r, p, False),
    "successes_logits": lambda k, r, logits: successes_log_prob(k, r, logits, True),
}
HALF = math.log(0.5)
# The arguments, the value, and the gradient of the last argument.
EDGES = {
    "poisson": [(0, 0, 0, -1), (2, 0, -INF, 0), (0, INF, -INF, 0), (-1, 1, -INF, 0), (0.5, 1, -INF, 0),
                (INF, 1, -INF, 0), (NAN, 1, NAN, 0), (1, -1, NAN, 0), (1, NAN, NAN, 0)],
    "binomial": [(0, 0, 0.3, 0, 0), (0, 5, 0, 0, -5), (5, 5, 1, 0, 5), (1, 5, 0, -INF, 0), (4, 5, 1, -INF, 0),
                 (6, 5, 0.5, -INF, 0), (0, -1, 0.5, NAN, 0), (1, 2.5, 0.5, NAN, 0), (1, 2, 1.5, NAN, 0),
                 (1, 2, NAN, NAN, 0)],
    "binomial_logits": [(0, 5, -INF, 0, 0), (5, 5, INF, 0, 0), (1, 5, -INF, -INF, 0), (4, 5, INF, -INF, 0),
                        (3, 3, 0, 3 * HALF, 1.5), (0, 1, 1000, -1000, -1), (1, 2, NAN, NAN, 0)],
    "by_mean": [(0, 0, 10, 0, 0), (3, 0, 10, -INF, 0), (0, INF, 10, -INF, 0), (1, 2, INF, -HALF - 2, 0),
                (1, 2, 1e30, -HALF - 2, 0), (1, 2, 0, NAN, 0), (1, NAN, 2, NAN, 0), (1, 2, NAN, NAN, 0)],
    "successes": [(0, 10, 0, 0, -10), (3, 10, 0, -INF, 0), (0, 0, 0.5, 0, 0), (1, 0, 0.5, -INF, 0),
                  (1, 2, 1, -INF, 0), (1, -2, 0.5, NAN, 0)],
    "successes_logits": [(0, 10, -INF, 0, 0), (3, 10, -INF, -INF, 0), (3, 10, INF, -INF, 0)],
}  # fmt: skip


@pytest.mark.parametrize("name", DENSITIES)
def test_edges_and_their_gradients(name):
    value, *parameters, expected, slope = torch.tensor(EDGES[name]).T
    parameters = [x.clone().requires_grad_() for x in parameters]
    traced = make_fx(DENSITIES[name])(*torch.ones(len(parameters) + 1, len(value)))  # no branch on a value
    for density in DENSITIES[name], traced:
        actual = density(value, *parameters)
        close(actual, expected, scale=0.01)
        grads = torch.autograd.grad(actual.sum(), parameters, materialize_grads=True)
        assert all(grad.isfinite().all() for grad in grads)
        close(grads[-1], slope)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(strategies.floats(-3, 9), strategies.floats(-8, 8), strategies.floats(-2, 9), strategies.floats(-4, 4))
def test_float32_is_right_at_any_size(digits, logit, size_digits, score):
    mean, logit, size = torch.tensor([10**digits, logit, 10**size_digits])
    m, n, p, r = mean.item(), mean.ceil().item(), logit.sigmoid().item(), size.item()
    exact_p = logit.double().sigmoid().item()
    for name, parameters, exact in [
        ("poisson", [mean], stats.poisson(m)),
        ("binomial", [mean.ceil(), p], stats.binom(n, p)),
        ("binomial_logits", [mean.ceil(), logit], stats.binom(n, exact_p)),
        ("by_mean", [mean, size], stats.nbinom(r, r / (r + m)) if m > 1e-6 * r else None),
        ("successes", [mean, p], stats.nbinom(m, 1 - p) if m * p / (1 - p) < 1e9 else None),
    ]:
        if exact is not None:
            k = torch.tensor(np.clip(exact.mean() + score * exact.std(), *exact.support())).float().floor()
            actual = DENSITIES[name](k, *parameters)
            assert actual.dtype == torch.float32
            assert actual.item() == pytest.approx(exact.logpmf(k.item()), rel=1e-6, abs=1e-4)


@pytest.mark.parametrize("name", DENSITIES)
def test_gradcheck(name):
    value, count = torch.tensor([[0.0, 1, 4, 7], [7, 9, 2e4, 7]], dtype=torch.float64)
    last = torch.tensor([0.2, 0.5, 0.01, 0.9], dtype=torch.float64, requires_grad=True)
    parameters = {"poisson": [last], "by_mean": [last, count]}.get(name, [count, last])
    parameters = [x.detach().requires_grad_(x is last or "binomial" not in name) for x in parameters]
    assert torch.autograd.gradcheck(lambda *x: DENSITIES[name](value, *x), parameters)


def test_bad_arguments():
    with pytest.raises(ValueError, match="probability or logits"):
        prl.binomial_log_prob(1, 2)
    with pytest.raises(ValueError, match=r"value \[2\], rate \[3\]"):
        prl.poisson_log_prob(torch.ones(2), torch.ones(3))
    with pytest.raises(ValueError, match="rates must have shape"):
        EulerMultinomial(3, torch.tensor(1.0))


def test_the_tables_read_the_parameter_that_was_given():
    for given_as, zero in ("probs", 0.0), ("logits", -INF):
        law = distributions.NegativeBinomial(10, **{given_as: torch.tensor(zero)})
        law.probs, law.logits  # noqa: B018
        assert LOG_PROBS[type(law)](law, torch.tensor([0.0, 3.0])).tolist() == [0, -INF]
    law = distributions.Binomial(torch.tensor(2.0**24), logits=torch.tensor(18.0))  # its `probs` is 1
    failures = 2**24 - SAMPLERS[type(law)](law, [20_000], None)
    assert failures.mean() == pytest.approx(2**24 / math.exp(18), rel=0.06)


RATES = torch.tensor([0.5, 0.0, 2.0, 1.0])
LAWS = [
    distributions.Binomial(30, torch.tensor(0.8)),
    distributions.Binomial(30, logits=torch.tensor(0.8)),
    distributions.Poisson(torch.tensor(3.0)),
    distributions.NegativeBinomial(2.5, torch.tensor(0.7)),
    distributions.NegativeBinomial(2.5, logits=torch.tensor(0.7)),
    NegativeBinomial(6.0, 1.5),
    NegativeBinomial(6.0, INF),
    EulerMultinomial(4, RATES, 0.3),
]


@pytest.mark.parametrize("law", LAWS, ids=lambda law: type(law).__name__)
def test_draws_have_the_frequencies_and_moments_of_the_density(law):
    size = 50_000
    draws = SAMPLERS[type(law)](law, [size, *law.event_shape], torch.Generator().manual_seed(0))
    values, seen = (torch.from_numpy(x) for x in np.unique(draws, axis=0, return_counts=True))
    log_prob = LOG_PROBS[type(law)](law, values)
    close(log_prob, law.log_prob(values), scale=10)
    assert ((seen - size * log_prob.exp()).abs() < 5 * (size * log_prob.exp()).sqrt() + 2).all()
    torch.testing.assert_close(draws.mean(0), law.mean, rtol=0.02, atol=0)
    torch.testing.assert_close(draws.var(0), law.variance, rtol=0.05, atol=0)


def test_the_euler_multinomial_is_a_multinomial_with_a_class_that_stays():
    rates = RATES.double().requires_grad_()
    law, leave = EulerMultinomial(9, rates, 0.3, validate_args=False), 1 - math.exp(-3.5 * 0.3)
    values = torch.tensor([[1.0, 0, 3, 2], [0, 0, 0, 0], [0, 0, 9, 0], [1, 1, 0, 0], [5, 0, 5, 0]])
    exact = stats.multinomial(9, [*RATES.double().numpy() / 3.5 * leave, 1 - leave])
    close(
        law.log_prob(values),
        [*[float(exact.logpmf([*x, 9 - sum(x)])) for x in values[:3].tolist()], -INF, -INF],
    )
    (grad,) = torch.autograd.grad(law.log_prob(values).sum(), rates)
    moved = [EulerMultinomial(9, rates + 1e-7 * row, 0.3).log_prob(values[:3]) for row in torch.eye(4)]
    close(grad, (torch.stack(moved) - law.log_prob(values[:3])).sum(-1) / 1e-7, torch.float32)


def test_the_euler_multinomial_at_its_edges():
    rates = torch.tensor([[0.0, 0], [1000, 0], [0, 1000], [-1, 2]], requires_grad=True)
    law = EulerMultinomial(7, rates, 2.0, validate_args=False)
    close(law.sample(), [[0, 0], [7, 0], [0, 7], [NAN, NAN]])
    log_prob = law.log_prob(torch.tensor([[0.0, 0], [6, 0], [0, 7], [0, 0]]))
    close(log_prob, [0, math.log(7) - 2000, 0, NAN], scale=0.01)
    close(torch.autograd.grad(log_prob.sum(), rates)[0][[0, 3]], [[-14, -14], [0, 0]])


@pytest.mark.parametrize("law", LAWS[-3:], ids=lambda law: type(law).__name__)
def test_they_are_torch_distributions(law):
    wide = distributions.Independent(law.expand((5, 2)), 1)
    draws = wide.sample((3,))
    assert draws.shape == (3, 5, 2, *law.event_shape)
    close(wide.log_prob(draws), law.log_prob(draws).sum(-1))


def test_validation():
    with pytest.raises(ValueError, match="support"):
        EulerMultinomial(4, RATES, validate_args=True).log_prob(RATES)
    with pytest.raises(ValueError, match="mean"):
        NegativeBinomial(-1.0, 2.0, validate_args=True)
