"""Each method against quadrature over an exact likelihood."""

import functools
import itertools
import math
import pickle
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from linear_gaussian import Bootstrap, Y, exact
from torch import distributions as td
from torch.testing import assert_close

from particlerl import smc

no_warning = pytest.mark.filterwarnings("error::particlerl.smc.InferenceWarning")
may_disagree = pytest.mark.filterwarnings("ignore:the chains disagree")

NILE = torch.from_numpy(
    np.loadtxt(Path(__file__).parents[2] / "examples/nile.csv", delimiter=",")[:, 1]
).float()
NILE_PRIOR = {"q": td.LogNormal(4.0, 1.0), "r": td.LogNormal(5.0, 1.0)}
SHORT = torch.cat([Y[:3], torch.tensor([math.nan]), 2 * Y[3:]])
PRIOR = {"a": td.Uniform(-1.0, 1.0), "r": td.Gamma(4.0, 4.0)}
QUIET = {"seed": 0, "progress": False}


@dataclass
class Level(Bootstrap):
    a: float = 1.0

    def initial(self):
        return td.Normal(1100.0, 200.0)


class Early(Bootstrap):
    initial_time = -1


def kalman(y, a, q, r, mean=0.0, variance=1.0):
    """The log-likelihood after each observation, and the mean of the last state."""
    totals = [0 * (a + q + r)]
    variance = variance + totals[0]
    for t, value in enumerate(y.tolist()):
        mean, variance = (a * mean, a**2 * variance + q**2) if t else (mean, variance)
        spread, error = variance + r**2, 0 if math.isnan(value) else value - mean
        totals.append(
            totals[-1] - (0 if math.isnan(value) else (error**2 / spread + (2 * math.pi * spread).log()) / 2)
        )
        if not math.isnan(value):
            mean, variance = mean + variance / spread * error, variance * r**2 / spread
    return torch.stack(totals[1:]), mean


@functools.cache
def quadrature(name):
    """The points of a grid, the likelihoods there over time, and the log of the prior's mass."""
    if name == "nile":
        axes, prior = {"q": torch.linspace(1, 160, 160), "r": torch.linspace(50, 210, 161)}, NILE_PRIOR
    else:
        axes, prior = {"a": torch.linspace(-0.99, 0.99, 100), "r": torch.linspace(0.02, 6, 300)}, PRIOR
    grid = dict(zip(axes, torch.cartesian_prod(*axes.values()).double().T, strict=True))
    mass = sum(prior[k].log_prob(grid[k]) + (x[1] - x[0]).log() for k, x in axes.items())
    if name == "nile":
        return grid, kalman(NILE, 1, **grid, mean=1100, variance=4e4)[0], mass
    y = torch.cat([SHORT[3:4], SHORT]) if name == "early" else SHORT
    return grid, kalman(y, q=0.7, **grid)[0], mass


def assert_posterior(result, name, tolerance):
    grid, likelihoods, mass = quadrature(name)
    weights = (likelihoods[-1] + mass).softmax(0)
    for key, values in grid.items():
        mean = weights @ values
        std = (weights @ (values - mean) ** 2).sqrt()
        assert abs(result.mean()[key] - mean) < tolerance * std, key
        assert abs(result.std()[key] / std - 1) < tolerance, key


@pytest.mark.parametrize(
    ("method", "num_particles", "num_samples"),
    [(smc.pmmh, 12, 8000), (smc.particle_gibbs, 3, 1500), (smc.smc2, 12, 8000)],
)
@pytest.mark.parametrize(("kind", "name"), [(Bootstrap, "short"), (Early, "early")])
@no_warning
def test_few_particles_give_the_exact_posterior(method, num_particles, num_samples, kind, name):
    options = {"num_chains": 8, "num_warmup": 100} if method is smc.particle_gibbs else {}
    assert_posterior(method(kind, PRIOR, SHORT, num_particles, num_samples, **options, **QUIET), name, 0.07)


@pytest.mark.parametrize("method", [smc.pmmh, smc.particle_gibbs, smc.smc2])
@may_disagree
def test_the_nile_with_the_defaults(method):
    result = method(Level, NILE_PRIOR, NILE, **QUIET)
    assert_posterior(result, "nile", 0.45 if method is smc.particle_gibbs else 0.2)  # 60 effective draws
    if method is smc.smc2:
        _, likelihoods, mass = quadrature("nile")  # whose grid holds the posterior only later on
        assert_close(result.log_evidences[50:], (likelihoods + mass).logsumexp(-1)[50:], atol=0.4, rtol=0)
    assert result.samples["q"].shape == ((1000,) if method is smc.smc2 else (4, 2000))


@may_disagree
def test_the_warm_up_finds_scales_that_differ_by_orders_of_magnitude():
    inputs = torch.randn(30, 5) * torch.logspace(-2, 2, 5)
    y = inputs.sum(-1) + torch.randn(30)

    def model(w):
        regression = Bootstrap(a=0, q=0.5)
        regression.initial = lambda: td.Normal(0.0, 0.5)
        regression.observation = lambda t, x: td.Normal(x + (w * inputs[t]).sum(-1), 0.75**0.5)
        return regression

    result = smc.pmmh(model, {"w": td.Normal(torch.zeros(5), 10)}, y, **QUIET)
    covariance = (inputs.T @ inputs + torch.eye(5) / 100).inverse()
    assert ((result.mean()["w"] - covariance @ inputs.T @ y).abs() < 0.3 * covariance.diag().sqrt()).all()
    assert_close(result.std()["w"], covariance.diag().sqrt(), rtol=0.2, atol=0)


@no_warning
def test_particle_gibbs_learns_from_the_first_state():
    def model(mean):
        shifted = Bootstrap(r=1.0)
        shifted.initial = lambda: td.Normal(mean, 1.0)
        return shifted

    prior, y = {"mean": td.Normal(0.0, 1.0)}, torch.tensor([3.0, math.nan])
    result = smc.particle_gibbs(model, prior, y, 4, 300, 16, num_warmup=50, **QUIET)
    assert abs(result.mean()["mean"] - 1) < 0.08 and abs(result.std()["mean"] ** 2 - 2 / 3) < 0.08


@no_warning
def test_a_vague_prior_needs_no_start():
    prior = {"a": td.Normal(0.0, 100.0), "precision": td.Gamma(0.001, 0.001)}
    y = torch.cat([Y, -Y, Y])
    result = smc.pmmh(lambda a, precision: Bootstrap(a, precision**-0.5), prior, y, **QUIET)
    a, logs = torch.cartesian_prod(torch.linspace(-1.5, 1.5, 100), torch.linspace(-3, 10, 200)).double().T
    heights = kalman(y, a, (-logs / 2).exp(), 0.6)[0][-1] + prior["precision"].log_prob(logs.exp()) + logs
    assert abs(result.mean()["a"] - heights.softmax(0) @ a) < 0.03
    assert abs(result.samples["precision"].log().mean() - heights.softmax(0) @ logs) < 0.06


@pytest.mark.parametrize(("method", "num_samples"), [(smc.pmmh, 400), (smc.smc2, 300)])
@no_warning
def test_a_sharp_observation_gets_more_particles(method, num_samples):
    y, a = torch.cat([Y, -Y]) / 2, torch.linspace(-0.995, 0.995, 200)
    result = method(lambda a: Bootstrap(a, r=0.015), {"a": PRIOR["a"]}, y, None, num_samples, **QUIET)
    assert 200 <= result.num_particles <= 3000
    assert abs(result.mean()["a"] - kalman(y, a, 0.7, 0.015)[0][-1].softmax(0) @ a) < 0.08


@no_warning
def test_a_likelihood_may_be_nan_outside_the_prior():
    stretched = td.TransformedDistribution(td.Beta(2.0, 2.0), td.AffineTransform(0.5, 0.5))
    result = smc.pmmh(lambda a: Bootstrap(a, (1 - a * a).sqrt()), {"a": stretched}, SHORT, **QUIET)
    assert 0.5 < result.samples["a"].min() < result.samples["a"].max() < 1


@no_warning
def test_smc2_follows_the_evidence_online():
    first = smc.smc2(Bootstrap, PRIOR, SHORT[:4], 30, 5000, **QUIET)
    result = first.update(SHORT[4:], **QUIET)
    _, likelihoods, mass = quadrature("short")
    assert_close(result.log_evidences, (likelihoods + mass).logsumexp(-1), atol=0.06, rtol=0)
    assert result.log_evidence == result.log_evidences[-1] and len(first.log_evidences) == 4
    assert_posterior(result, "short", 0.07)


@pytest.mark.parametrize("start", [{"q": 100.0, "r": 60}, NILE_PRIOR])
@no_warning
def test_if2_finds_the_maximum_likelihood(start):
    fit, (_, likelihoods, _) = smc.if2(Level, start, NILE, 500, 60, **QUIET), quadrature("nile")
    reached = kalman(NILE, 1, **fit.estimate, mean=1100, variance=4e4)[0][-1]
    assert reached > likelihoods[-1].max() - 0.25
    assert abs(fit.log_likelihood - reached) < 4 * fit.standard_error + 0.05
    assert fit.samples["q"].shape == (4, 60)


@dataclass
class Deaths:
    """A simulator with a constant start that is a parameter, seen through Gaussian noise."""

    size: torch.Tensor
    survival: torch.Tensor
    initial_time = -1

    def initial(self):
        return {"n": self.size.round()}

    def transition(self, t, x):
        return {"n": td.Binomial(x["n"], self.survival).sample()}

    def observation(self, t, x):
        return td.Normal(x["n"], 3)

    def exact(self, y):
        n = torch.arange(150.0)
        kernel = (
            td.Binomial(n[:, None], self.survival, validate_args=False).log_prob(n).exp().tril().nan_to_num(0)
        )
        mass = (n == self.size.round()).double()
        for value in y:
            mass = mass @ kernel.double() * td.Normal(n, 3).log_prob(value).exp()
        return mass.sum().log()


COUNTS = torch.tensor([82.0, 61, 53, 40, 35, 24, 22, 15])


@no_warning
def test_if2_fits_a_simulator_and_its_initial_value():
    constraints = {"size": td.constraints.positive, "survival": td.constraints.unit_interval}
    fit = smc.if2(
        Deaths, {"size": 70, "survival": 0.6}, COUNTS, constraints=constraints, initial_only=["size"], **QUIET
    )
    grid = itertools.product(torch.arange(96.0, 108, 2), torch.linspace(0.77, 0.82, 6))
    assert Deaths(**fit.estimate).exact(COUNTS) > max(Deaths(*point).exact(COUNTS) for point in grid) - 0.1
    assert fit.forecast(2, 50).states["n"].shape == (2, 50)


@no_warning
def test_smc2_takes_a_simulators_counts_one_at_a_time():
    model, prior = functools.partial(Deaths, torch.tensor(100.0)), {"survival": td.Uniform(0.6, 1.0)}
    result = smc.smc2(model, prior, COUNTS[:1], 50, 2000, **QUIET)
    for t in range(1, len(COUNTS)):
        result = result.update(COUNTS[t : t + 1], seed=t, progress=False)
    heights = torch.stack([model(p).exact(COUNTS) for p in torch.linspace(0.7, 0.9, 21)])
    assert abs(result.log_evidence - heights.logsumexp(0) - math.log(0.01 / 0.4)) < 0.15


@no_warning
def test_paths_and_forecasts_average_over_the_parameters():
    result, (grid, likelihoods, mass) = (
        smc.smc2(Bootstrap, PRIOR, SHORT, 30, 4000, **QUIET),
        quadrature("short"),
    )
    weights, last = (likelihoods[-1] + mass).softmax(0), kalman(SHORT, q=0.7, **grid)[1]
    future, past = (
        result.forecast(2, 3000, num_particles=200, seed=0),
        result.paths(3000, num_particles=200, seed=0),
    )
    assert future.observations.shape == (2, 3000) and past.observations.shape == (9, 3000)
    assert future.states[0].mean().item() == pytest.approx((weights @ (grid["a"] * last)).item(), abs=0.06)
    picks = torch.multinomial(weights, 300, replacement=True)
    smoothed = torch.stack([exact(Bootstrap(a=grid["a"][i], r=grid["r"][i]), SHORT)[1] for i in picks])
    assert_close(past.states.mean(-1).double(), smoothed.mean(0), atol=0.12, rtol=0)


@may_disagree
def test_vector_parameters_double_precision_and_a_start():
    def model(scales):
        return Bootstrap(q=scales[..., 0], r=scales[..., 1])

    prior, start = {"scales": td.HalfNormal(torch.ones(2))}, {"scales": [0.5, 1.0]}
    for method in smc.pmmh, smc.particle_gibbs:
        samples = method(model, prior, SHORT.double(), 50, 5, 3, num_warmup=0, start=start, **QUIET).samples[
            "scales"
        ]
        assert (samples.shape, samples.dtype) == ((3, 5, 2), torch.float64)


def test_a_model_that_cannot_be_compiled_says_so_and_runs():
    class Branching(Bootstrap):
        def transition(self, t, x):
            return td.Normal(self.a * x, 0.7 if t < 99 else 0.1)

    with pytest.warns(smc.InferenceWarning, match="cannot be compiled") as caught:
        result = smc.smc2(Branching, PRIOR, SHORT, 20, 3000, **QUIET)
    assert caught[0].filename == __file__
    assert_posterior(result, "short", 0.1)


@may_disagree
def test_the_eager_filter_serves_every_method():
    result = smc.pmmh(Bootstrap, PRIOR, SHORT, 20, 50, 100, num_warmup=100, compile=False, **QUIET)
    assert_posterior(result, "short", 0.15)
    assert_posterior(
        smc.particle_gibbs(Bootstrap, PRIOR, SHORT, 8, 25, 150, num_warmup=25, compile=False, **QUIET),
        "short",
        0.15,
    )
    fit = smc.if2(Bootstrap, {"r": td.Gamma(4.0, 4.0)}, SHORT, 500, 30, compile=False, **QUIET)
    radii = torch.linspace(0.5, 3, 100)
    assert abs(fit.estimate["r"] - radii[kalman(SHORT, 0.8, 0.7, radii)[0][-1].argmax()]) < 0.2


def test_warnings_say_what_to_change():
    with pytest.warns(smc.InferenceWarning) as caught:
        smc.pmmh(
            functools.partial(Level, r=20.0), {"q": NILE_PRIOR["q"]}, NILE, 10, 100, num_warmup=100, **QUIET
        )
    assert re.search(r"Raise num_particles to \d00 or more", str(caught[0].message))
    with pytest.warns(smc.InferenceWarning, match="disagree: R-hat is .* for s"):
        mirrored = lambda s: Level(q=40.0, r=s.abs())  # noqa: E731
        smc.pmmh(mirrored, {"s": td.Normal(0.0, 200.0)}, NILE, 100, 100, 2, start={"s": [-120, 120]}, **QUIET)


@may_disagree
@pytest.mark.parametrize(
    ("method", "options", "expected"),
    [
        (smc.pmmh, {"num_warmup": 2}, (4, 3)),
        (smc.pmmh, {"num_warmup": 9}, (4, 0)),
        (smc.particle_gibbs, {"num_warmup": 2}, (4, 3)),
        (smc.if2, {}, (4, 5)),
        (smc.smc2, {}, (1000,)),
    ],
)
@pytest.mark.filterwarnings("ignore:the searches ended")
def test_an_interruption_returns_what_has_been_drawn(method, options, expected, monkeypatch):
    updates = itertools.count(1)

    def update(bar, n=1):
        if next(updates) == 5:
            raise KeyboardInterrupt

    monkeypatch.setattr("tqdm.tqdm.update", update)
    with pytest.warns(smc.InferenceWarning, match="interrupted"):
        result = method(Bootstrap, PRIOR, SHORT, **options, **QUIET)
    assert result.samples["a"].shape == expected and repr(result)
    if method is smc.smc2:
        assert 5 <= len(result.log_evidences) == len(result.paths(3).states) < len(SHORT)


@no_warning
def test_a_seed_repeats_a_run_and_results_convert(capsys):
    arviz, before = pytest.importorskip("arviz"), torch.get_rng_state()
    first, second = (smc.pmmh(Bootstrap, PRIOR, SHORT, seed=3) for _ in range(2))
    assert first.samples["a"].equal(second.samples["a"]) and torch.get_rng_state().equal(before)
    assert "pmmh: 100%" in capsys.readouterr().err
    assert arviz.ess(first.to_arviz())["a"] > 2000  # a random walk alone gives about 800
    assert ((first.acceptance_rate > 0.5) & (first.acceptance_rate < 0.9)).all()
    weighted = smc.smc2(Bootstrap, PRIOR, SHORT, **QUIET)
    assert float(weighted.to_arviz().posterior["r"].mean()) == pytest.approx(
        weighted.mean()["r"].item(), abs=0.02
    )
    assert pickle.loads(pickle.dumps(first)).samples["r"].equal(first.samples["r"])


class Impossible(Bootstrap):
    def observation(self, t, x):
        return td.Uniform(x - self.r, x + self.r)


@pytest.mark.filterwarnings("ignore:the model cannot be compiled")
@pytest.mark.parametrize(
    ("match", "call"),
    [
        ("builds a model", lambda: smc.pmmh(Bootstrap(), PRIOR, SHORT)),
        ("unexpected keyword argument 'b'", lambda: smc.pmmh(Bootstrap, {"b": PRIOR["a"]}, SHORT)),
        ("keys a, r", lambda: smc.pmmh(Bootstrap, PRIOR, SHORT, start={"a": 0.1})),
        (r"start\['a'\] must lie inside", lambda: smc.pmmh(Bootstrap, PRIOR, SHORT, start={"a": 2, "r": 1})),
        ("died at step 1", lambda: smc.pmmh(Impossible, PRIOR, torch.tensor([0, 1e3]))),
        ("died at step 1", lambda: smc.smc2(Impossible, PRIOR, torch.tensor([0, 1e3]), progress=False)),
        ("parameter scale", lambda: smc.pmmh(Bootstrap, {"r": td.Uniform(-2.0, -1.0)}, SHORT)),
        (
            "pmmh does not",
            lambda: smc.particle_gibbs(
                lambda survival: Deaths(torch.tensor(99.0), survival), {"survival": td.Beta(2.0, 2.0)}, COUNTS
            ),
        ),
        (
            "constant in model.initial",
            lambda: smc.particle_gibbs(
                functools.partial(Deaths, survival=0.8), {"size": td.Gamma(9.0, 0.1)}, COUNTS
            ),
        ),
        ("without dropping", lambda: smc.particle_gibbs(lambda a, r: Bootstrap(a[:, :1], r=r), PRIOR, SHORT)),
        ("how it uses a", lambda: smc.if2(lambda a, r: Bootstrap(a[:, :1], r=r), PRIOR, SHORT)),
        ("mixes the parameters", lambda: smc.pmmh(lambda a, r: Bootstrap(a.mean(), r=r), PRIOR, SHORT)),
        ("mixes the parameters", lambda: smc.smc2(lambda a, r: Bootstrap(a, r=r[0, 0]), PRIOR, SHORT)),
        ("cannot follow", lambda: smc.smc2(Bootstrap, PRIOR, SHORT[:1], **QUIET).update(SHORT[:, None])),
        ("must come from", lambda: smc.if2(Bootstrap, {"r": 1}, SHORT, constraints={"r": "positive"})),
        ("constraints names 'b'", lambda: smc.if2(Bootstrap, {"a": 0.5}, SHORT, constraints={"b": None})),
    ],
)
def test_mistakes_are_named(match, call):
    with pytest.raises((TypeError, ValueError), match=match):
        call()
