"""The adapters, beside and inside the libraries that they stand in for."""

import inspect
from unittest import mock

import filterpy.monte_carlo
import numpy as np
import particles
import pyro
import pytest
import torch
from linear_gaussian import Bootstrap, Y, exact
from particles import kalman, resampling, state_space_models

from particlerl.adapters import filterpy as our_filterpy
from particlerl.adapters import particles as our_particles
from particlerl.adapters.pyro import SMCFilter

SCHEMES = ("systematic", "stratified", "multinomial", "residual")
PAIRS = [
    *[(getattr(our_particles, n), getattr(resampling, n)) for n in (*SCHEMES, "multinomial_iid")],
    *[
        (getattr(our_filterpy, f"{n}_resample"), getattr(filterpy.monte_carlo, f"{n}_resample"))
        for n in SCHEMES
    ],
]
each_pair = pytest.mark.parametrize(("ours", "theirs"), PAIRS, ids=[ours.__name__ for ours, _ in PAIRS])


@each_pair
def test_signatures_match_and_weights_are_linear(ours, theirs):
    assert list(inspect.signature(ours).parameters) == list(inspect.signature(theirs).parameters)
    np.random.seed(0)
    counts = np.mean([np.bincount(ours([0.1, 0, 0.6, 0.3]), minlength=4) for _ in range(1500)], 0)
    np.testing.assert_allclose(counts, [0.4, 0, 2.4, 1.2], atol=0.1)
    assert counts[1] == 0


@each_pair
def test_numpy_s_seed_alone_fixes_the_draw(ours, theirs):
    weights, torch_state = np.random.default_rng(0).dirichlet(np.ones(500)), torch.get_rng_state()

    def twice(scheme):
        np.random.seed(1)
        return scheme(weights).tolist(), scheme(weights).tolist()

    first, second = twice(ours)
    assert first != second
    assert twice(theirs if "systematic" in ours.__name__ else ours) == (first, second)
    assert torch.get_rng_state().equal(torch_state)


@pytest.mark.parametrize("weights", [[-1.0, -2.0], [0, 0], [1, np.nan], [1, np.inf], [], [[1.0]]])
def test_bad_weights_are_named(weights):
    with pytest.raises(ValueError, match="weights must"):
        our_filterpy.systematic_resample(weights)


@pytest.mark.parametrize("weights", [np.array([1, 2j]), np.ma.array([1.0, 2.0], mask=[0, 1])])
def test_weights_that_conversion_would_change_are_refused(weights):
    with pytest.raises(TypeError, match="weights"):
        our_filterpy.systematic_resample(weights)


@pytest.mark.filterwarnings("error")
@each_pair
def test_any_array_will_do(ours, theirs):
    for weights in np.broadcast_to(np.float32([0, 0, 1]), (2, 3))[0], np.array([5, 0, 0], ">i2")[::-1]:
        assert ours(weights).tolist() == [2, 2, 2]


def test_the_number_of_draws_and_their_order():
    weights = np.full(10, 0.1)
    assert (np.diff(our_particles.multinomial(weights, M=200)) >= 0).all()
    assert (np.diff(our_particles.multinomial_iid(weights, M=200)) < 0).any()
    assert np.bincount(our_particles.residual([1, 1, 2], 8)).tolist() == [2, 2, 4]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_inside_particles(scheme):
    model = kalman.LinearGauss(rho=0.8, sigmaX=0.7, sigmaY=0.6, sigma0=1.0)

    def log_likelihood():
        np.random.seed(0)
        run = particles.SMC(state_space_models.Bootstrap(model, Y.numpy()), N=30_000, resampling=scheme)
        run.run()
        return run.logLt

    before = log_likelihood()
    with mock.patch.dict(resampling.rs_funcs):
        our_particles.install()
        assert resampling.rs_funcs[scheme] is getattr(our_particles, scheme)
        after = log_likelihood()
    assert after == pytest.approx(exact(Bootstrap(), Y)[0].item(), abs=0.1)
    assert (after == before) == (scheme == "systematic")


def test_inside_pyro():
    class Guide:
        def init(self, state):
            return pyro.sample("x", pyro.distributions.Normal(0.0, 1.0))

        def step(self, state, y):
            return pyro.sample("x", pyro.distributions.Normal(0.8 * state["x"], 0.7))

    class Model(Guide):
        def init(self, state):
            state["x"] = super().init(state)

        def step(self, state, y):
            state["x"] = super().step(state, y)
            pyro.sample("y", pyro.distributions.Normal(state["x"], 0.6), obs=y)

    particle_filter = SMCFilter(Model(), Guide(), num_particles=20_000, max_plate_nesting=0)
    particle_filter.init()
    for y in Y.repeat(3):
        particle_filter.step(y)
    _, mean, covariance = exact(Bootstrap(), Y.repeat(3))
    filtered = particle_filter.get_empirical()["x"]
    assert abs(filtered.mean - mean[-1]) < 0.02
    assert abs(filtered.variance - covariance[-1, -1]) < 0.02


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_residual_keeps_whole_expected_counts(dtype):
    rng = np.random.default_rng(0)
    for counts in [np.array([3, 3, 1, 1]), np.ones(49, int), *rng.integers(0, 9, (100, 30))]:
        weights = (counts / counts.sum()).astype(dtype)
        assert (
            np.bincount(our_particles.residual(weights, counts.sum()), minlength=len(counts)) == counts
        ).all()
    for _ in range(50):
        assert (np.bincount(our_particles.residual([6, 6, 1, 3], 8), minlength=4)[:2] == 3).all()
    assert our_particles.residual([1e308, 1e308]).tolist() == [0, 1]
    assert [len(our_particles.residual([1, 1, 1], size)) for size in (0, 1)] == [0, 1]


@pytest.mark.parametrize("weights", [[-1.0, -2.0], [-1, 5], [-1e-9, 1, 1], [0, 0], [1, np.nan], [1, np.inf]])
def test_residual_names_bad_weights(weights):
    with pytest.raises(ValueError, match="W must"):
        our_particles.residual(weights)
