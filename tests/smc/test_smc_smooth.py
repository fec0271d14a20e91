import math

import pytest
import torch
from linear_gaussian import MODELS, Bootstrap, Y, exact
from torch import distributions as td
from torch.testing import assert_close

import particlerl as prl
from particlerl import smc

SERIES = torch.stack([Y, Y.flip(0).masked_fill(torch.arange(8) % 3 == 1, math.nan)], -1)


def assert_smoothed(paths, weights, model, tolerance):
    """The whole joint law of each series' path matches, not only its marginals."""
    for row in range(2):
        _, mean, covariance = exact(model, SERIES[:, row])
        x, w = paths[:, row].double(), weights[row].double()
        assert_close((x @ w, x.cov(aweights=w)), (mean, covariance), atol=tolerance, rtol=0)


@pytest.mark.parametrize("kind", MODELS)
def test_the_genealogy_has_the_smoothing_law(kind):
    history = smc.ParticleFilter(kind(), 100_000, batch_shape=(2,)).run(SERIES, history=True).history
    paths, log_weights = smc.genealogy(history)
    assert_smoothed(paths, log_weights[0].exp(), kind(), 0.03)
    assert prl.weighted_mean(paths, log_weights).shape == (8, 2)


def test_backward_sampling_has_the_smoothing_law():
    history = smc.ParticleFilter(Bootstrap(), 4000, batch_shape=(2,)).run(SERIES, history=True).history
    assert_smoothed(
        smc.backward_sample(Bootstrap(), history, 2000), torch.full((2, 2000), 1 / 2000), Bootstrap(), 0.06
    )


def test_backward_sampling_keeps_the_diversity_that_the_genealogy_loses():
    history = smc.ParticleFilter(Bootstrap(), 100).run(Y.repeat(25), history=True).history
    assert len(smc.genealogy(history)[0][0].unique()) <= 3
    assert len(smc.backward_sample(Bootstrap(), history, 100)[0].unique()) > 25


def test_backward_sampling_follows_a_bounded_transition_that_depends_on_time():
    model = Bootstrap()
    model.initial = lambda: td.Independent(td.Normal(torch.zeros(2), 1), 1)
    model.transition = lambda t, x: td.Independent(td.Uniform(x + t, x + t + 0.1), 1)
    model.observation = lambda t, x: td.Normal(x[..., 0], 10)
    particle_filter = smc.ParticleFilter(model, 200)
    history = particle_filter.run(Y[3:], particle_filter.run(Y[:3]).state, history=True).history
    moves = smc.backward_sample(model, history, 30).diff(dim=0)
    assert_close(moves, torch.arange(4.05, 8)[:, None, None].expand(4, 30, 2), atol=0.0501, rtol=0)


def test_one_step_is_a_history_and_none_is_not():
    particle_filter = smc.ParticleFilter(Bootstrap(), 5)
    history = particle_filter.run(Y[:1], history=True).history
    assert smc.genealogy(history)[0].equal(history.particles)
    assert torch.isin(smc.backward_sample(Bootstrap(), history, 3), history.particles).all()
    with pytest.raises(TypeError, match="history=True"):
        smc.genealogy(particle_filter.run(Y).history)
