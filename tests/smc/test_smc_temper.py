import math
import pickle

import pytest
import torch
from torch import distributions as td
from torch.testing import assert_close

from particlerl import smc


def temper(log_likelihood, prior, *args, seed=0):
    return smc.temper(log_likelihood, prior, *args, seed=seed, progress=False)


@pytest.mark.parametrize("size", [1, 20])
def test_a_conjugate_regression(size):
    inputs = torch.randn(50, size) * torch.logspace(-1, 1, size) + torch.randn(50, 1)
    y = inputs @ torch.randn(size) + torch.randn(50)
    result = temper(
        lambda w: td.Normal(w @ inputs.T, 1).log_prob(y).sum(-1), {"w": td.Normal(torch.zeros(size), 3)}, 4000
    )
    covariance = (inputs.T @ inputs + torch.eye(size) / 9).inverse()
    marginal = td.MultivariateNormal(
        torch.zeros(50).double(), 9 * inputs.double() @ inputs.double().T + torch.eye(50)
    )
    assert result.log_evidence.item() == pytest.approx(marginal.log_prob(y.double()).item(), abs=0.06)
    std = covariance.diag().sqrt()
    assert ((result.mean()["w"] - covariance @ inputs.T @ y).abs() < 0.15 * std).all()
    assert_close(result.std()["w"].float(), std, rtol=0.1, atol=0)
    assert result.temperatures[-1] == 1


def test_constrained_parameters_have_their_conjugate_posteriors():
    counts, prior = (
        torch.tensor([30.0, 2, 0]),
        {"p": td.Dirichlet(torch.ones(3)), "rate": td.Gamma(0.5, 0.1), "q": td.Beta(0.5, 0.5)},
    )
    result = temper(
        lambda p, rate, q: p.log() @ counts + 7 * rate.log() - 2 * rate + 40 * q.log(), prior, 8000
    )
    exact = {"p": td.Dirichlet(1 + counts), "rate": td.Gamma(7.5, 2.1), "q": td.Beta(40.5, 0.5)}
    assert_close(result.mean(), {k: d.mean.double() for k, d in exact.items()}, rtol=0.06, atol=0)
    point = {"p": torch.ones(3) / 3, "rate": torch.tensor(1.0), "q": torch.tensor(0.5)}
    evidence = sum(prior[k].log_prob(x) - exact[k].log_prob(x) for k, x in point.items())
    assert result.log_evidence.item() == pytest.approx(
        evidence.item() - 32 * math.log(3) - 2 - 40 * math.log(2), abs=0.15
    )


@pytest.mark.parametrize(
    "prior",
    [
        td.VonMises(2.0, 1.0),
        td.MixtureSameFamily(td.Categorical(torch.ones(2)), td.Gamma(torch.tensor([2.0, 9.0]), 1.0)),
        td.MixtureSameFamily(td.Categorical(torch.ones(2)), td.Uniform(0.0, torch.tensor([1.0, 3.0]))),
    ],
)
def test_a_flat_likelihood_gives_the_prior_back(prior):
    result, draws = temper(lambda x: 0 * x, {"x": prior}), prior.sample((50_000,))
    assert result.log_evidence.item() == pytest.approx(0, abs=0.05)
    assert abs(result.mean()["x"] - draws.mean()) < 0.15 * draws.std()


def test_separate_modes_keep_their_weights():
    modes = td.Normal(torch.tensor([-3.0, 3.0]), 0.1)
    weights = torch.tensor([0.25, 0.75]).log()
    result = temper(lambda x: (modes.log_prob(x[:, None]) + weights).logsumexp(-1), {"x": td.Uniform(-5, 5)})
    assert (result.samples["x"] > 0).float().mean().item() == pytest.approx(0.75, abs=0.05)
    assert result.log_evidence.item() == pytest.approx(-math.log(10), abs=0.12)


@pytest.mark.filterwarnings("ignore:the particles mixed poorly")
def test_the_particles_follow_a_funnel_into_its_neck():
    def log_likelihood(v, x):
        return td.Normal(0, 1.5).log_prob(v) + td.Normal(0, (v[:, None] / 2).exp()).log_prob(x).sum(-1)

    result = temper(log_likelihood, {"v": td.Uniform(-20, 20), "x": td.Uniform(-100 * torch.ones(5), 100)})
    assert result.log_evidence.item() == pytest.approx(-math.log(40 * 200**5), abs=0.4)
    assert abs(result.mean()["v"]) < 0.8


def test_a_likelihood_may_rule_out_most_of_the_prior():
    prior, tail = {"x": td.Normal(0.0, 1.0)}, math.erfc(2**0.5) / 2
    result = temper(lambda x: torch.where(x > 2, 0.0, -math.inf), prior, 20_001)
    assert result.log_evidence.item() == pytest.approx(math.log(tail), abs=0.15)
    assert result.mean()["x"].item() == pytest.approx(2.3732, abs=0.02)
    assert result.samples["x"].shape == result.log_weights.shape == (20_001,)
    with pytest.warns(smc.InferenceWarning, match="NaN"):
        assert temper(lambda x: 0 * (x - 2).log(), prior).samples["x"].min() > 2


def test_a_seed_repeats_the_run_and_leaves_torch_alone():
    before = torch.get_rng_state()
    first, second, other = (
        temper(lambda x: -x * x, {"x": td.Cauchy(0.0, 1.0)}, 100, seed=s) for s in (1, 1, 2)
    )
    assert first.samples["x"].equal(second.samples["x"]) and first.log_evidence != other.log_evidence
    assert torch.get_rng_state().equal(before)
    assert pickle.loads(pickle.dumps(first)).samples["x"].equal(first.samples["x"])


def test_an_interruption_returns_the_last_temperature():
    calls = iter(range(40))

    def log_likelihood(x):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return -1e6 * x * x

    with pytest.warns(smc.InferenceWarning, match="interrupted"):
        result = temper(log_likelihood, {"x": td.Normal(0.0, 1.0)})
    assert 0 < result.temperatures[-1] < 1
    assert result.std()["x"].item() == pytest.approx((1 + 2e6 * result.temperatures[-1]) ** -0.5, rel=0.1)


def test_the_pima_evidence():
    datasets = pytest.importorskip("particles.datasets")
    signed = torch.from_numpy(datasets.Pima().data).float()
    prior = {"w": td.Normal(0, torch.tensor([20.0] + [5.0] * 8))}
    result = temper(lambda w: torch.nn.functional.logsigmoid(w @ signed.T).sum(-1), prior, 4000)
    assert result.log_evidence.item() == pytest.approx(-392.8684, abs=0.05)


@pytest.mark.parametrize(
    ("match", "log_likelihood", "prior"),
    [
        ("dict of distributions", abs, td.Normal(0, 1)),
        (r"prior\['x'\] must be a Distribution", abs, {"x": 1.0}),
        ("part of the state", abs, {"x": td.Poisson(1)}),
        ("one value for each particle", lambda x: x.sum(), {"x": td.Normal(0.0, 1.0)}),
        ("mixes the particles", lambda x: -(x - x.mean()).square(), {"x": td.Normal(0.0, 1.0)}),
        ("must be a tensor", lambda x: x.numpy(), {"x": td.Normal(0.0, 1.0)}),
        (r"\+inf", lambda x: x.abs() / 0, {"x": td.Normal(0.0, 1.0)}),
        ("every draw", lambda x: x - math.inf, {"x": td.Normal(0.0, 1.0)}),
    ],
)
def test_mistakes_are_named(match, log_likelihood, prior):
    with pytest.raises((TypeError, ValueError), match=match):
        temper(log_likelihood, prior)
