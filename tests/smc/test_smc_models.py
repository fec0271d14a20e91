"""Models as people write them: pytrees, simulators, constants and potentials."""

import math
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from linear_gaussian import MODELS, Adapted, Bootstrap, Y, assert_mean, exact
from torch import distributions as td
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import particlerl as prl
from particlerl import smc

NAN = math.nan
GAPS = Y.masked_fill(torch.tensor([1, 0, 0, 1, 0, 0, 1, 1]).bool(), NAN)
IN_BED = torch.tensor([1, 6, 26, 73, 222, 293, 258, 236, 191, 124, 69, 26, 11, 4])


def changed(model, **methods):
    vars(model).update(methods)
    return model


def many(model, y, num_filters=100, num_particles=300, **options):
    y = {k: v[:, None] for k, v in y.items()} if isinstance(y, dict) else y[:, None]
    return smc.ParticleFilter(model, num_particles, batch_shape=(num_filters,), **options).run(y)[0]


class Influenza:
    initial_time = -1

    def initial(self):
        return {"S": 762, "I": 1}

    def transition(self, t, x):
        s, i = x["S"], x["I"]
        for _ in range(4):
            infected = td.Binomial(s, 1 - torch.exp(-2 * i / (4 * 763))).sample()
            recovered = td.Binomial(i, torch.tensor(1 - math.exp(-0.5 / 4))).sample()
            s, i = s - infected, i + infected - recovered
        return {"I": i, "S": s}

    def observation(self, t, x):
        return smc.NegativeBinomial(0.95 * x["I"], 10)


@pytest.mark.parametrize(("num_particles", "tolerance"), [(1500, 0.4), (100_000, 0.04)])
def test_the_influenza_outbreak_has_its_exact_likelihood(num_particles, tolerance):
    run = smc.ParticleFilter(Influenza(), num_particles).run(IN_BED, summarize=smc.State.mean)
    assert run.log_likelihood.item() == pytest.approx(-60.80763, abs=tolerance)
    assert run.summaries["I"].argmax() == 5
    assert (run.summaries["S"].diff() < 5).all()


def test_large_simulators_draw_counts_with_the_kernels():
    model = changed(Bootstrap(), initial=lambda: torch.tensor(5.0))
    model.transition = lambda t, x: td.Poisson(x).sample()
    torch.manual_seed(0)
    drawn = smc.ParticleFilter(model, 5000).run(torch.full((2,), NAN)).state.particles
    torch.manual_seed(0)
    prl.resample(torch.zeros(1))  # the first step's seed
    assert drawn.equal(prl.poisson(5.0, shape=(5000,)))


@dataclass
class Switching:
    """A level whose noise is switched by a coin, with a Kalman filter in each particle."""

    std: torch.Tensor

    def initial(self):
        return {"loud": td.Bernoulli(0.3), "mean": 0.0, "variance": 1.0}

    def transition(self, t, x):
        variance = x["variance"] + (self.std * (1 + 3 * x["loud"])) ** 2
        return {"loud": td.Bernoulli(0.3), "mean": x["mean"], "variance": variance}

    def weigh(self, t, x, y):
        spread = x["variance"] + 0.25
        gain = x["variance"] / spread
        updated = {"mean": x["mean"] + gain * (y - x["mean"]), "variance": (1 - gain) * x["variance"]}
        return x | updated, td.Normal(x["mean"], spread.sqrt()).log_prob(y)

    def exact(self, y):
        loud, seen = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * (len(y) - 1)), ~y.isnan()
        variances = torch.cat([torch.ones(len(loud), 1), (self.std * (1 + 3 * loud)) ** 2], -1).cumsum(-1)
        covariance = torch.minimum(variances[:, None], variances[..., None]) + 0.25 * torch.eye(len(y))
        terms = td.MultivariateNormal(0 * y[seen], covariance[:, seen][..., seen]).log_prob(y[seen])
        return (terms + td.Bernoulli(0.3).log_prob(loud).sum(-1)).logsumexp(0)


def test_a_kalman_filter_in_each_particle_with_series_of_their_own():
    std = torch.tensor(0.4, requires_grad=True)
    copies, y = std.expand(50, 2, 1), torch.stack([Y, GAPS], -1)
    values = smc.ParticleFilter(Switching(copies), 300, batch_shape=(50, 2)).run(y[:, None])[0]
    gradients = torch.autograd.grad(values.sum(), copies)[0]
    for row in range(2):
        expected = Switching(std).exact(y[:, row])
        assert_mean(values[:, row], expected.item(), slack=0.005)
        assert_mean(gradients[:, row], torch.autograd.grad(expected, std)[0], slack=0.02)


def test_a_potential_needs_no_observations():
    walk = SimpleNamespace(
        initial=lambda: 0.0,
        transition=lambda t, x: x + torch.randn_like(x),
        weigh=lambda t, x, y: torch.where(x >= 0, 0.0, -math.inf),
    )
    values = smc.ParticleFilter(walk, 500, batch_shape=(50,)).run(21).log_likelihood
    assert_mean(values.exp(), math.comb(40, 20) / 4**20)  # Sparre Andersen's law for staying positive


def doubled(kind):
    """Two independent copies of a model, in a dict."""
    one = kind()

    def each(method):
        return lambda *args: {
            name: method(*[a[name] if isinstance(a, dict) else a for a in args]) for name in "uv"
        }

    names = "initial", "transition", "observation", "proposal", "initial_proposal"
    model = SimpleNamespace(**{name: each(getattr(one, name)) for name in names if hasattr(one, name)})
    if hasattr(one, "look_ahead"):
        model.look_ahead = lambda *args: sum(each(one.look_ahead)(*args).values())
    return model


@pytest.mark.parametrize("kind", MODELS)
def test_pytrees_of_states_and_observations(kind):
    values = many(doubled(kind), {"v": -Y, "u": GAPS})
    assert_mean((values - exact(kind(), GAPS)[0] - exact(kind(), -Y)[0]).exp(), 1)


def test_the_smoothers_return_pytrees():
    model = doubled(Bootstrap)
    history = smc.ParticleFilter(model, 4000).run({"u": Y, "v": -Y}, history=True).history
    mean = exact(Bootstrap(), Y)[1].float()
    assert_close(prl.weighted_mean(*smc.genealogy(history)), {"u": mean, "v": -mean}, atol=0.25, rtol=0)
    paths = smc.backward_sample(model, history, 500)
    assert_close({k: v.mean(-1) for k, v in paths.items()}, {"u": mean, "v": -mean}, atol=0.15, rtol=0)


def test_smoothing_a_simulator_is_an_error():
    history = smc.ParticleFilter(Influenza(), 500).run(IN_BED[:3], history=True).history
    with pytest.raises(TypeError, match=r"model.transition at step 2 .*density"):
        smc.backward_sample(Influenza(), history, 5)


def test_a_distribution_that_hides_a_draw_has_no_density():
    model = changed(Bootstrap(), transition=lambda t, x: td.Normal(x + td.Bernoulli(0.5).sample(x.shape), 1))
    with pytest.raises(TypeError, match="draws of its own"):
        smc.backward_sample(model, smc.ParticleFilter(model, 5).run(Y, history=True).history, 5)


@pytest.mark.parametrize("kind", MODELS)
def test_a_start_before_the_first_observation(kind):
    a = torch.tensor(0.8, requires_grad=True)
    copies = a.expand(100, 1)
    values = many(changed(kind(copies), initial_time=-1, initial_proposal=None), Y[:4], 100, 1000)
    expected = exact(kind(a), torch.cat([GAPS[:1], Y[:4]]))[0]
    assert_mean((values - expected).exp(), 1)
    assert_mean(torch.autograd.grad(values.sum(), copies)[0], torch.autograd.grad(expected, a)[0], 0.01)


def test_constants_have_the_shape_of_the_event_or_of_a_parameter():
    start = torch.tensor([[1.0], [2.0], [3.0]], requires_grad=True)
    model = changed(
        Bootstrap(),
        initial=lambda: (start, torch.eye(2), 7, None),
        observation=lambda t, x: td.Normal(x[0], 1),
    )
    state = smc.ParticleFilter(model, 5, batch_shape=(3,)).update(None, torch.zeros(1))
    assert [leaf.shape for leaf in state.particles[:3]] == [(3, 5), (3, 5, 2, 2), (3, 5)]
    assert_close(torch.autograd.grad(state.log_likelihood.sum(), start)[0], -start)


def test_double_precision_is_kept():
    model = Bootstrap(a=1, q=0.1, r=0.1)
    model.initial = lambda: td.Normal(6.4e6 + 0.0, 1.0)
    y = 6.4e6 + torch.tensor([0.2, 0.25, 0.2], dtype=torch.float64)
    assert smc.ParticleFilter(model, 100_000).run(y).log_likelihood.item() == pytest.approx(0.71, abs=0.03)
    model.initial = lambda: 6.4e6 + 0.2
    assert smc.ParticleFilter(model, 1).update(None, y[0]).mean() == y[0]
    assert torch.get_default_dtype() is torch.float32


def test_a_single_precision_network_takes_double_precision_data():
    layer = nn.Linear(1, 1, bias=False).requires_grad_(False)
    layer.weight.fill_(0.8)
    model = changed(
        Bootstrap(),
        initial=lambda: td.Normal(layer(torch.zeros(1))[0], 1),
        transition=lambda t, x: td.Normal(layer(x[..., None])[..., 0], 0.7),
    )
    assert_mean((many(model, Y.double()) - exact(model, Y)[0]).exp(), 1)


def test_single_precision_covariances_take_double_precision_data():
    a, eye = torch.tensor(0.8, requires_grad=True), torch.eye(1)
    model = SimpleNamespace(
        initial=lambda: td.MultivariateNormal(torch.zeros(1), eye),
        transition=lambda t, x: td.MultivariateNormal(a * x, 0.49 * eye),
        observation=lambda t, x: td.LowRankMultivariateNormal(x @ eye, 0.3 * eye, 0.27 * eye[0]),
    )
    values, expected = many(model, Y.double()[:, None]), exact(Bootstrap(a), Y)[0]
    assert_mean((values - expected).exp(), 1)
    assert_close(torch.autograd.grad(values.mean(), a), torch.autograd.grad(expected, a), atol=0.15, rtol=0)


class Tempered(td.Independent):
    def log_prob(self, value):
        return super().log_prob(value) / 10


class TemperedShift(td.TransformedDistribution):
    def log_prob(self, value):
        return super().log_prob(value) / 10


@pytest.mark.parametrize(
    ("family", "y"),
    [
        (lambda x: Tempered(td.Normal(x[..., None], 1), 1), [[3.0]]),
        (lambda x: td.Independent(Tempered(td.Normal(x[..., None, None], 1), 1), 1), [[[3.0]]]),
        (lambda x: TemperedShift(td.Normal(x, 1), []), [3.0]),
    ],
)
def test_a_subclass_keeps_its_own_density(family, y):
    assert_mean(many(changed(Bootstrap(), observation=lambda t, x: family(x)), torch.tensor(y)), -0.548, 1e-3)


def test_a_subclass_keeps_its_own_draws_and_need_not_expand():
    class Lifted(td.Normal):
        def __init__(self, loc):
            super().__init__(loc, 1e-3)

        def rsample(self, shape=()):
            return super().rsample(shape) + 10

    model = changed(Bootstrap(), initial=lambda: Lifted(torch.tensor([[0.0], [5.0]])))
    state = smc.ParticleFilter(model, 7, batch_shape=(2,)).update(None, torch.tensor([NAN]))
    assert_close(state.particles, torch.tensor([[10.0], [15.0]]).expand(2, 7), atol=0.01, rtol=0)
    assert len(state.particles.unique()) == 14


def potential(distribution, y):
    model = changed(Bootstrap(), observation=lambda t, x: distribution)
    return smc.ParticleFilter(model, 3).update(None, torch.tensor(y)).log_likelihood.item()


@pytest.mark.parametrize(
    ("distribution", "y", "expected"),
    [
        (td.NegativeBinomial(10, logits=torch.tensor(-math.inf)), 0.0, 0),
        (td.NegativeBinomial(10, probs=torch.tensor(0.0)), 3.0, -math.inf),
        (td.Poisson(1e5), 100_100.0, -6.726),
        (td.Binomial(5, torch.tensor(1.0)), 4, -math.inf),
        (td.Bernoulli(0.0), 1.0, -math.inf),
        (td.Bernoulli(logits=math.inf), True, 0),
        (td.Geometric(1.0), 1, -math.inf),
        (td.Geometric(0.25), 2, math.log(0.75**2 / 4)),
        (td.Categorical(torch.tensor([1.0, 0])), 1, -math.inf),
        (td.Categorical(torch.tensor([1.0, 3])), 2, -math.inf),
        (td.OneHotCategorical(torch.tensor([1.0, 0])), [0, 1], -math.inf),
        (td.Multinomial(3, torch.tensor([1.0, 1, 0])), [2, 1, 0], math.log(3 / 8)),
        (td.Uniform(0.0, 4.0), 1, -math.log(4)),
        (td.Gamma(1.0, 1.0), 2, -2),
    ],
)
def test_densities_at_the_edge_and_integer_observations(distribution, y, expected):
    assert potential(distribution, y) == pytest.approx(expected, abs=1e-3)


def test_a_gap_under_an_unbounded_interval_changes_nothing():
    def result(y):
        scale = torch.tensor(1.0, requires_grad=True)
        model = changed(Bootstrap(), observation=lambda t, x: td.GeneralizedPareto(0.0, scale * x.exp(), 0.2))
        torch.manual_seed(0)
        value = smc.ParticleFilter(model, 100).run(torch.tensor(y)).log_likelihood
        return value, torch.autograd.grad(value, scale)

    assert_close(result([1.0, 2.0, NAN]), result([1.0, 2.0]))


def test_the_covariance_and_the_circular_mean():
    model = changed(
        Bootstrap(),
        initial=lambda: {
            "v": td.MultivariateNormal(torch.zeros(2), torch.eye(2)),
            "a": td.VonMises(3.1, 9.0),
        },
        observation=lambda t, x: td.Normal(x["v"].sum(-1), 1),
    )
    state = smc.ParticleFilter(model, 50_000).update(None, torch.tensor(0.0))
    assert_close(state.covariance()["v"], torch.tensor([[2.0, -1], [-1, 2]]) / 3, atol=0.02, rtol=0)
    assert state.circular_mean()["a"].item() == pytest.approx(3.1, abs=0.01)


def test_estimates_and_paths_follow_a_move():
    particle_filter = smc.ParticleFilter(Bootstrap(), 5000, ess_threshold=1)
    state = particle_filter.run(Y[:3]).state
    moved = state._replace(particles=state.particles + 100)
    assert_close(moved.mean(), state.mean() + 100, atol=0.01, rtol=0)
    assert moved.parents.equal(state.parents[state.ancestors])
    assert particle_filter.update(moved, torch.tensor(NAN)).mean() == pytest.approx(80, abs=0.5)
    assert state._replace(log_weights=state.particles * 50).mean() > state.quantile(0.9)
    assert state._replace(time=9).filtered_particles is state.filtered_particles


def test_a_generator_serves_the_whole_model_and_leaves_the_default_alone():
    def run(seed):
        generator = torch.Generator().manual_seed(seed)
        particle_filter = smc.ParticleFilter(Influenza(), 100, generator=generator)
        return [particle_filter.run(IN_BED[:4]).log_likelihood for _ in range(2)]

    before = torch.get_rng_state()
    first, second = run(1)
    assert torch.get_rng_state().equal(before)
    torch.manual_seed(5)
    assert [first, second] == run(1) != run(2)
    assert first != second


def test_a_filter_says_when_it_died_and_then_stops():
    model = changed(Bootstrap(a=30), observation=lambda t, x: td.Uniform(-1 - x.abs(), 1 + x.abs()))
    y = torch.zeros(40, 2)
    y[2, 1], y[10:, 0] = 1e9, NAN
    state = smc.ParticleFilter(model, 50, batch_shape=(2,)).run(y).state
    assert state.died_at.tolist() == [-1, 2]
    assert state.log_likelihood[1] == -math.inf
    assert state.particles[1].abs().max() < 1e3


def test_the_standard_error_matches_the_spread_of_the_estimate():
    value, error = smc.ParticleFilter(Bootstrap(), 200, batch_shape=(300,)).estimate(Y[:, None])
    assert error.square().mean().sqrt().item() == pytest.approx(value.std().item(), rel=0.15)
    assert_mean((value - exact(Bootstrap(), Y)[0]).exp(), 1)


def test_simulations_and_forecasts_have_the_models_law():
    states, observations = smc.simulate(Bootstrap(), 3, 50_000)
    assert_close(states.var(-1), torch.tensor([1, 1.13, 1.2132]), atol=0.03, rtol=0)
    assert (observations - states).std() == pytest.approx(0.6, abs=0.01)
    assert smc.simulate(Influenza(), 4).observations.shape == (4,)

    future = smc.forecast(Bootstrap(), smc.ParticleFilter(Bootstrap(), 50_000).run(Y[:4]).state, 2, 50_000)
    _, mean, covariance = exact(Bootstrap(), torch.cat([Y[:4], GAPS[-2:]]))
    assert_close(future.states.mean(-1).double(), mean[4:], atol=0.03, rtol=0)
    assert_close(future.states.cov().double(), covariance[4:, 4:], atol=0.03, rtol=0)


@pytest.mark.parametrize("model", [Adapted(), Influenza(), Switching(torch.tensor(0.4))], ids=type)
def test_a_step_can_be_traced_with_time_as_a_tensor(model):
    particle_filter = smc.ParticleFilter(model, 20_000)
    state, rules = particle_filter.update(None, torch.tensor(1.0)), particle_filter.rules(Y, traced=True)
    td.Distribution.set_default_validate_args(False)
    try:
        graph = make_fx(lambda t, x, y: rules.advance(t, x, rules.see(y, True))[1])(
            torch.tensor(1), state.particles, torch.tensor(2.0)
        )
    finally:
        td.Distribution.set_default_validate_args(True)
    for y in torch.tensor([3.0, NAN]):
        found = (state.log_weights + graph(torch.tensor(1), state.particles, y)).logsumexp(0).item()
        assert found == pytest.approx((particle_filter.update(state, y)[1] - state[1]).item(), abs=0.15)


def fails(t, x):
    return td.Normal(x, 1.0 if t < 2 else -x.abs())


@pytest.mark.parametrize(
    ("match", "methods"),
    [
        ("model.transition at step 2: Expected parameter scale", {"transition": fails}),
        ("model.observation at step 2: Expected parameter scale", {"observation": fails}),
        ("model.observation at step 0: Expected", {"observation": lambda t, x: td.Normal(x, 0.0)}),
        ("model.observation at step 0: Expected", {"observation": lambda t, x: td.Normal(x.log(), 1)}),
        (r"model.transition at step 1 .*particles of shape \[50, ...\]", {"transition": lambda t, x: x[:3]}),
        ("model.transition at step 1 .*not ndarray", {"transition": lambda t, x: x.numpy()}),
        ("model.transition at step 1 .*not NoneType", {"transition": lambda t, x: None}),
        (r"model.initial at step 0 \(leaf \['a'\]\)", {"initial": lambda: {"a": td.Normal(Y, 1)}}),
        ("model.observation at step 0 differs", {"observation": lambda t, x: {"y": td.Normal(x, 1)}}),
        ("model.observation at step 0 must return a Distribution", {"observation": lambda t, x: x}),
        ("model.weigh at step 0 must return log-weights", {"weigh": lambda t, x, y: x[:, None]}),
        ("model.weigh at step 0 must be float", {"weigh": lambda t, x, y: x > 0}),
        ("model.transition .*proposal", {"transition": lambda t, x: x, "proposal": Adapted().proposal}),
        ("observation or weigh", {"observation": None}),
        ("initial_time", {"initial_time": -2}),
    ],
)
def test_a_bad_model_is_named_with_its_step(match, methods):
    with pytest.raises((TypeError, ValueError), match=match):
        smc.ParticleFilter(changed(Bootstrap(), **methods), 50).run(Y)
    assert td.Distribution._validate_args
