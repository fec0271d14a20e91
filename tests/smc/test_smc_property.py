"""Small models drawn from torch's distributions have the value and the gradient of a grid filter."""

import math
from types import SimpleNamespace

import torch
from grid import grid_log_likelihood
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import distributions as td

from particlerl import smc

FILTERS = 40


def pair(first, second):
    return torch.stack(torch.broadcast_tensors(first, second), -1)


# For each kind of state: its grid, the start, the transitions, and a proposal that covers them.
STATES = {
    "real": (
        torch.linspace(-9.975, 9.975, 400),
        lambda a: td.Normal(a - 1, 1),
        [
            lambda a, x: td.Normal(a * x / 2 + (1.5 * x).sin(), 0.7),
            lambda a, x: td.Laplace(a * x.sign(), a / 2),
            lambda a, x: td.StudentT(12, x.tanh(), a),
            lambda a, x: td.Gumbel(a * x.cos(), 0.6),
            lambda a, x: td.MixtureSameFamily(
                td.Categorical(logits=pair(a * x, 0 * x)), td.Normal(pair(a + 0 * x, -x.tanh()), 0.6)
            ),
        ],
        lambda x: td.StudentT(4, 0 * x, 1.5),
    ),
    "positive": (
        torch.linspace(0.0125, 11.9875, 480),
        lambda a: td.Gamma(3 * a + 1, 3),
        [
            lambda a, x: td.Gamma(2 + a * x.tanh(), 3),
            lambda a, x: td.LogNormal(a * x.log().tanh() / 2, 0.5),
            lambda a, x: td.Weibull(a + x.tanh(), 2),
            lambda a, x: td.HalfNormal(a + x.tanh()),
        ],
        lambda x: td.StudentT(4, 1 + 0 * x, 1),
    ),
    "count": (
        torch.arange(60.0),
        lambda a: td.Poisson(2 * a),
        [
            lambda a, x: td.Poisson(a * x),
            lambda a, x: td.Binomial(x + 1, logits=a - 1),
            lambda a, x: td.Binomial(6, 1 - (-a * x / 4).exp()),
            lambda a, x: td.NegativeBinomial(5 * a, probs=x / (x + 12)),
            lambda a, x: td.Geometric(logits=a - x.tanh()),
        ],
        lambda x: td.Geometric(0.3 + 0 * x),
    ),
}
OBSERVATIONS = [
    lambda a, x: td.Normal(a * x, a),
    lambda a, x: td.Cauchy(x, a),
    lambda a, x: td.Poisson(a * x.abs()),
    lambda a, x: td.Bernoulli(logits=a * x - 1),
    lambda a, x: td.Binomial(4, (a * x).square() / (1 + (a * x).square())),
    lambda a, x: td.Exponential(a + x.square()),
    lambda a, x: td.Beta(a + x.abs(), 2),
    lambda a, x: td.Categorical(logits=pair(a * x, 0 * x)),
    lambda a, x: td.Uniform(x - 1.5, x + 1.5),
]


@settings(max_examples=40)
@given(st.data(), st.sampled_from(sorted(STATES)), st.sampled_from(OBSERVATIONS), st.integers(0, 999))
def test_the_value_and_the_gradient_match_a_grid_filter(data, kind, observation, seed):
    points, initial, transitions, guide = STATES[kind]
    transition = data.draw(st.sampled_from(transitions))
    guided, auxiliary, validate = (data.draw(st.booleans()) for _ in range(3))
    threshold, gap = data.draw(st.sampled_from([0, 0.5, 1])), data.draw(st.sampled_from([None, 0, 1, 2]))

    def build(a):
        return SimpleNamespace(
            initial=lambda: initial(a),
            transition=lambda t, x: transition(a, x),
            observation=lambda t, x: observation(a, x),
            proposal=(lambda t, x, y: guide(x)) if guided else None,
            look_ahead=(lambda t, x, y: -(a * x).tanh().square()) if auxiliary else None,
        )

    torch.manual_seed(seed)
    y = (smc.simulate(build(torch.tensor(0.9)), 3).observations * 20).round() / 20  # bounds between cells
    y = y.clamp(0.05, 0.95) if observation is OBSERVATIONS[6] else y
    if gap is not None:
        y[gap] = math.nan
    below, value, above = (
        grid_log_likelihood(build(torch.tensor(a, dtype=torch.float64)), y, points)
        for a in (0.899, 0.9, 0.901)
    )

    a = torch.full((FILTERS, 1), 0.9, requires_grad=True)
    td.Distribution.set_default_validate_args(validate)
    try:
        run = smc.ParticleFilter(build(a), 1500, batch_shape=(FILTERS,), ess_threshold=threshold).run(
            y[:, None]
        )
    finally:
        td.Distribution.set_default_validate_args(True)
    (gradients,) = torch.autograd.grad(run.log_likelihood.sum(), a)
    for found, expected in (run.log_likelihood.detach(), value), (gradients, (above - below) / 0.002):
        error = found.std() / FILTERS**0.5
        assert error < 0.1
        assert abs(found.mean() - expected) < 4.5 * error + 0.015
