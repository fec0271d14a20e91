import gc
import math
import weakref
from types import SimpleNamespace

import pytest
import torch
from linear_gaussian import MODELS, Adapted, Bootstrap, Y, assert_mean, exact
from torch import distributions as td
from torch.testing import assert_close

from particlerl import smc

NAN = math.nan
GAPS = Y.masked_fill(torch.tensor([1, 0, 0, 1, 0, 0, 1, 1]).bool(), NAN)


def many(model, y, num_filters, num_particles, **options):
    """The log-likelihoods of independent filters of one series."""
    return smc.ParticleFilter(model, num_particles, batch_shape=(num_filters,), **options).run(y[:, None])[0]


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("gradient", ["score", "soft"])
@pytest.mark.parametrize("y", [Y, GAPS], ids=["whole", "gaps"])
def test_the_likelihood_is_unbiased_with_few_particles(kind, gradient, y):
    estimates = many(kind(), y, 10_000, 8, gradient=gradient, ess_threshold=0.8)
    assert_mean((estimates - exact(kind(), y)[0]).exp(), 1)


def test_a_proposal_and_a_look_ahead_each_cut_the_variance():
    bootstrap, guided, auxiliary, adapted = (
        many(kind(), Y, 4000, 50, ess_threshold=1).var() for kind in MODELS
    )
    assert adapted < 0.9 * guided < 0.5 * bootstrap
    assert auxiliary < bootstrap


@pytest.mark.parametrize("kind", MODELS)
def test_filtered_summaries_match_the_closed_form(kind):
    y = torch.cat([Y[:3], GAPS[3:]])
    run = smc.ParticleFilter(kind(), 30_000).run(
        y, summarize=lambda s: (s.mean(), s.variance(), s.quantile(0.8413))
    )
    posteriors = [exact(kind(), y[: t + 1]) for t in range(len(y))]
    mean, variance = (
        torch.tensor([(mean[-1], covariance[-1, -1]) for _, mean, covariance in posteriors]).float().T
    )
    assert_close(run.summaries, (mean, variance, mean + variance.sqrt()), atol=0.04, rtol=0)


def scores(kind, y, **options):
    """Many estimates of the gradient, each filter with its own copy of the parameters, and the exact one."""
    theta = torch.tensor([0.8, 0.7, 0.6], requires_grad=True)
    copies = theta.expand(100, 3)
    (estimates,) = torch.autograd.grad(
        many(kind(*copies.T[..., None]), y, 100, 2000, **options).sum(), copies
    )
    return estimates, torch.autograd.grad(exact(kind(*theta), y)[0], theta)[0]


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("y", [Y, GAPS], ids=["whole", "gaps"])
@pytest.mark.parametrize("gradient", ["score", "pathwise"])
def test_the_gradient_converges_to_the_true_score(kind, y, gradient):
    assert_mean(*scores(kind, y, ess_threshold=1, gradient=gradient), slack=0.01)


def test_dropping_the_gradient_of_resampling_stays_biased():
    estimates, score = scores(Bootstrap, Y, ess_threshold=1, gradient="drop")
    assert (estimates.mean(0) - score).abs().max() > 0.3


@pytest.mark.parametrize("kind", MODELS)
def test_padded_series_each_get_their_own_likelihood(kind):
    lengths, a = [8, 3, 1], torch.tensor([0.8, -0.5], requires_grad=True)
    y = Y[:, None].masked_fill(torch.arange(8)[:, None] >= torch.tensor(lengths), NAN)
    estimates = smc.ParticleFilter(kind(a[:, None, None]), 20_000, batch_shape=(2, 3)).run(y[:, None])[0]
    expected = torch.stack([exact(kind(value), Y[:length])[0] for value in a for length in lengths]).view(
        2, 3
    )
    assert_close(estimates, expected, atol=0.1, rtol=0)
    assert_close(
        torch.autograd.grad(estimates.sum(), a), torch.autograd.grad(expected.sum(), a), atol=0.3, rtol=0
    )


def padded(y, steps):
    """Two series: `y`, then NaN while the other goes on."""
    return torch.stack([torch.cat([y, torch.full((steps - len(y),), NAN)]), torch.zeros(steps)], -1)


@pytest.mark.parametrize("kind", MODELS)
def test_an_explosion_during_padding_changes_no_likelihood_or_gradient(kind):
    theta = torch.tensor([3.0, 0.7, 2.0], requires_grad=True)
    copies = theta.expand(50, 3)
    particle_filter = smc.ParticleFilter(kind(*copies.T[..., None, None]), 300, batch_shape=(50, 2))
    run = particle_filter.run(padded(Y[:3], 100)[:, None], summarize=smc.State.mean)
    assert run.state.particles[:, 0].abs().median() > 1e34
    expected = exact(kind(*theta), Y[:3])[0]
    assert_mean((run.log_likelihood[:, 0] - expected).exp(), 1)
    loss = run.log_likelihood[:, 0].sum() + 0 * run.summaries[:3].sum()
    assert_mean(torch.autograd.grad(loss, copies)[0], torch.autograd.grad(expected, theta)[0], slack=0.02)


EXPLOSIONS = {
    "cubic": lambda a, x: x + a * x**3,
    "exponential": lambda a, x: a * x.exp(),
    "difference": lambda a, x: 4 * x - a * 4 * x,
}


@pytest.mark.parametrize("name", EXPLOSIONS)
@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_the_model_never_differentiates_an_overflow(name, mode):
    def gradient(steps):
        a = torch.tensor(0.5, requires_grad=True)
        options = {"validate_args": mode == "eager"}
        model = SimpleNamespace(
            initial=lambda: td.Normal(0.0, 0.1, **options),
            transition=lambda t, x: td.Normal(EXPLOSIONS[name](a, x), 0.3, **options),
            observation=lambda t, x: td.Normal(0.0, (a * x).exp(), **options),
        )
        particle_filter = smc.ParticleFilter(model, 50)
        torch.manual_seed(0)
        state = particle_filter.run(Y[:2]).state
        if mode == "compiled":
            torch.compiler.reset()
            td.Distribution.set_default_validate_args(False)  # as only the first `torch.compile` does
            particle_filter.update = torch.compile(particle_filter.update, fullgraph=True, backend="eager")
        for _ in range(steps):
            state = particle_filter.update(state, torch.tensor(NAN))
        assert not steps or state.particles.abs().max() > 1e34
        return state.log_likelihood, *torch.autograd.grad(state.log_likelihood, a)

    assert_close(gradient(140), gradient(0), atol=1e-4, rtol=0)


def test_a_state_may_grow_across_a_gap():
    model = SimpleNamespace(
        initial=lambda: td.Independent(td.Normal(torch.zeros(1), 1), 1),
        transition=lambda t, x: td.Independent(td.Normal(0.8 * x[..., :1].expand(-1, -1, t + 1), 0.7), 1),
        observation=lambda t, x: td.Normal(x[..., 0], 0.6),
    )
    assert_mean((many(model, GAPS, 100, 100) - exact(Bootstrap(), GAPS)[0]).exp(), 1)


def test_a_large_state_in_half_precision_is_not_an_overflow():
    model = Bootstrap(a=0.5)
    model.initial = lambda: td.Normal(torch.tensor(6e4).half(), 1)
    assert smc.ParticleFilter(model, 10).run(torch.full((3,), NAN)).state.mean() == pytest.approx(
        1.5e4, abs=20
    )


def test_a_forecast_keeps_its_gradient():
    a = torch.tensor(1.5, requires_grad=True)
    model = replaced(Bootstrap, a=a, q=1e-4, initial=lambda: td.Normal(1.0, 1e-4))
    forecast = smc.ParticleFilter(model, 10, gradient="pathwise").run(torch.full((5,), NAN)).state.mean()
    assert_close((forecast, *torch.autograd.grad(forecast, a)), (a**4, 4 * a**3), atol=0.01, rtol=0)


class Pair(Bootstrap):
    """Two independent copies."""

    def initial(self):
        return td.MultivariateNormal(torch.zeros(2), torch.eye(2))

    def transition(self, t, x):
        return td.Independent(super().transition(t, x), 1)

    def observation(self, t, x):
        return td.Independent(super().observation(t, x), 1)


class Joint(Pair):
    def observation(self, t, x):
        return td.MultivariateNormal(x, self.r**2 * torch.eye(2))


@pytest.mark.parametrize(("kind", "second"), [(Pair, -Y), (Joint, -GAPS)])
def test_vector_observations_may_be_missing(kind, second):
    estimates = many(kind(), torch.stack([GAPS, second], -1), 300, 300)
    assert_mean((estimates - exact(kind(), GAPS)[0] - exact(kind(), second)[0]).exp(), 1)


class OnlyDensity(td.Distribution):
    def __init__(self, x):
        self.x = x
        super().__init__(x.shape, validate_args=False)

    def log_prob(self, value):
        return -math.log(2) - (value - self.x).abs()


def both(x):
    return torch.stack([x, -x], -1)


OBSERVATIONS = {
    "student": (lambda x: td.StudentT(3, x), 0.5),
    "poisson": (lambda x: td.Poisson(x.exp()), 2.0),
    "gamma": (lambda x: td.Gamma(x.exp(), 1), 0.5),
    "beta": (lambda x: td.Beta(x.exp(), 2), 0.5),
    "bernoulli": (lambda x: td.Bernoulli(logits=x), 1.0),
    "binomial": (lambda x: td.Binomial(5, logits=x), 3.0),
    "categorical": (lambda x: td.Categorical(logits=both(x)), 1.0),
    "one_hot": (lambda x: td.OneHotCategorical(logits=both(x)), [0.0, 1.0]),
    "multinomial": (lambda x: td.Multinomial(3, logits=both(x)), [2.0, 1.0]),
    "dirichlet": (lambda x: td.Dirichlet(both(x).exp()), [0.25, 0.75]),
    "laplaces": (lambda x: td.Independent(td.Laplace(both(x), 1), 1), [0.25, 0.75]),
    "shifted": (lambda x: td.TransformedDistribution(td.LogNormal(x, 1), td.AffineTransform(3, 1)), 4.0),
    "mixture": (lambda x: td.MixtureSameFamily(td.Categorical(logits=both(x)), td.Normal(both(x), 1)), 0.5),
    "logistic_normal": (lambda x: td.LogisticNormal(x[..., None], 1), [0.25, 0.75]),
    "correlations": (lambda x: td.LKJCholesky(2, x.exp()), [[1, 0], [0.6, 0.8]]),
    "integer_scale": (lambda x: td.Normal(x, torch.tensor(2)), 0.5),
    "own": (OnlyDensity, 0.5),
}


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_any_distribution_may_be_missing(name):
    family, value = OBSERVATIONS[name]
    value, shift = torch.tensor(value), torch.tensor([[0.3], [0.3]], requires_grad=True)
    model = Adapted()
    model.initial = lambda: td.Normal(shift, 1e-4)
    model.observation = lambda t, x: family(x)
    model.initial_proposal = lambda y: td.Normal(shift + 0 * y.flatten(1).sum(-1, keepdim=True), 1e-4)
    particle_filter = smc.ParticleFilter(model, 4, batch_shape=(2,), gradient="pathwise")
    state = particle_filter.update(None, torch.stack([value, value * NAN]))
    expected = torch.stack([family(shift[0, 0]).log_prob(value), torch.tensor(0.0)]).double()
    assert_close(state.log_likelihood, expected, atol=2e-3, rtol=0)
    gradients = (torch.autograd.grad(result.sum(), shift) for result in (state.log_likelihood, expected))
    assert_close(*gradients, atol=1e-2, rtol=0)


def test_an_observation_outside_the_support_kills_particles_or_one_filter():
    width = torch.ones(2, 1, requires_grad=True)
    model = Bootstrap()
    model.initial = lambda: td.Normal(0, width)
    model.observation = lambda t, x: td.Uniform(x - 1, x + 1)
    run = smc.ParticleFilter(model, 20_000, batch_shape=(2,)).run(torch.tensor([[0, 99], [NAN, 0]]))
    assert run.log_likelihood.tolist() == pytest.approx(
        [math.log(math.erf(0.5**0.5) / 2), -math.inf], abs=0.02
    )
    assert torch.autograd.grad(run.log_likelihood.sum(), width)[0].isfinite().all()


def shifted_exponential(x, **options):
    base = td.Exponential(torch.ones_like(x), **options)
    return td.TransformedDistribution(base, td.AffineTransform(x, 1), **options)


def two_boxes(x, **options):
    boxes = td.Uniform(x[..., None] + torch.tensor([-1, 3]), x[..., None] + torch.tensor([1, 5]), **options)
    return td.MixtureSameFamily(td.Categorical(torch.ones(2)), boxes, **options)


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize(
    ("family", "likelihood"),
    [
        (shifted_exponential, lambda cdf, m: (0.5 + m).exp() * cdf(-1 - m)),
        (two_boxes, lambda cdf, m: (cdf(1 - m) - cdf(-1 - m) + cdf(-3 - m) - cdf(-5 - m)) / 4),
    ],
)
def test_supports_that_torch_misstates(family, likelihood, validate):
    mean = torch.zeros((), requires_grad=True)
    model = replaced(
        Bootstrap,
        initial=lambda: td.Normal(mean, 1),
        observation=lambda t, x: family(x, validate_args=validate),
    )
    estimates = many(model, torch.tensor([0.0, NAN]), 100, 200)
    assert_mean(estimates.exp(), likelihood(td.Normal(0, 1).cdf, mean.detach()))
    assert torch.autograd.grad(estimates.sum(), mean, materialize_grads=True)[0].isfinite()


def test_a_filter_that_meets_nan_reports_it_and_leaves_the_others_alone():
    model = Bootstrap()
    model.observation = lambda t, x: td.Laplace(x + torch.tensor([[0], [NAN]]), 1, validate_args=False)
    assert many(model, Y, 2, 10).isnan().tolist() == [False, True]


@pytest.mark.parametrize("guided", [False, True])
def test_discrete_states_have_the_true_likelihood_and_score(guided):
    stay = torch.tensor(1.0, requires_grad=True)
    copies = stay.expand(100, 1)
    model = SimpleNamespace(
        initial=lambda: td.Bernoulli(logits=copies),
        transition=lambda t, x: td.Bernoulli(logits=copies * (2 * x - 1)),
        observation=lambda t, x: td.Normal(x, 0.6),
        proposal=(lambda t, x, y: td.Bernoulli(logits=copies * y)) if guided else None,
    )
    estimates = many(model, GAPS, 100, 1000)

    paths = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * len(GAPS))
    before = torch.cat([torch.ones(len(paths), 1), paths[:, :-1]], -1)
    prior = td.Bernoulli(logits=stay * (2 * before - 1)).log_prob(paths).sum(-1)
    expected = (prior + td.Normal(paths, 0.6).log_prob(Y)[:, ~GAPS.isnan()].sum(-1)).logsumexp(0)
    assert_mean((estimates - expected).exp(), 1)
    assert_mean(torch.autograd.grad(estimates.sum(), copies)[0], torch.autograd.grad(expected, stay)[0])


def test_a_simulator_needs_no_density():
    class Simulator(td.Distribution):
        def __init__(self, x):
            self.x = x
            super().__init__(x.shape, validate_args=False)

        def sample(self, shape):
            return 0.8 * self.x + 0.7 * torch.randn_like(self.x)

    model = Bootstrap()
    model.transition = lambda t, x: Simulator(x)
    assert_mean((many(model, Y, 100, 200) - exact(model, Y)[0]).exp(), 1)


@pytest.mark.parametrize("kind", [Bootstrap, Adapted])
def test_online_and_split_runs_equal_a_whole_one(kind):
    particle_filter = smc.ParticleFilter(kind(), 50)
    torch.manual_seed(1)
    whole = particle_filter.run(GAPS).state
    torch.manual_seed(1)
    state = particle_filter.update(particle_filter.update(None, GAPS[0]), GAPS[1])
    rest = particle_filter.run(GAPS[2:], state, history=True)
    assert_close(rest.state, whole, atol=0, rtol=0)
    assert rest.history.times == range(2, 8)


@pytest.mark.parametrize(("history", "most"), [(False, 1), (True, 20)])
def test_old_particles_are_freed_unless_history_is_asked_for(history, most):
    seen, alive = [], []

    def observation(t, x):
        alive.append(sum(reference() is not None for reference in seen))
        seen.append(weakref.ref(x))
        return td.Normal(x, 1.0)

    model = Bootstrap()
    model.observation = observation
    gc.disable()
    try:
        smc.ParticleFilter(model, 10).run(torch.zeros(21), summarize=smc.State.mean, history=history)
    finally:
        gc.enable()
    assert max(alive) == most


@pytest.mark.parametrize("kind", [Bootstrap, Adapted])
def test_a_whole_update_compiles_and_stops_recompiling(kind):
    theta = torch.tensor([0.8, 0.7, 0.6], requires_grad=True)
    copies = theta.expand(100, 3).clone().detach().requires_grad_()
    model = kind(*[column.detach().requires_grad_() for column in copies.T[..., None]])
    particle_filter = smc.ParticleFilter(model, 1000, batch_shape=(100,))
    td.Distribution.set_default_validate_args(False)  # as only the first `torch.compile` does
    particle_filter.update = torch.compile(particle_filter.update, fullgraph=True, backend="aot_eager")
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=4):
        estimates = particle_filter.run(GAPS[:, None]).log_likelihood
    expected = exact(kind(*theta), GAPS)[0]
    assert_mean((estimates - expected).exp(), 1)
    gradients = torch.cat(torch.autograd.grad(estimates.sum(), (model.a, model.q, model.r)), -1)
    assert_mean(gradients, torch.autograd.grad(expected, theta)[0], slack=0.01)


def test_vmap_and_func_grad_give_one_score_per_parameter():
    def log_likelihood(a):
        model = Bootstrap()
        model.transition = lambda t, x: td.Normal(a * x, 0.7, validate_args=False)
        model.observation = lambda t, x: td.Normal(x, 0.6, validate_args=False)
        return smc.ParticleFilter(model, 1000).run(GAPS).log_likelihood

    estimates = torch.vmap(torch.func.grad(log_likelihood), randomness="different")(torch.full((100,), 0.8))
    assert_mean(
        estimates, torch.func.grad(lambda a: exact(Bootstrap(a), GAPS)[0])(torch.tensor(0.8)), slack=0.01
    )


def test_dtypes_and_empty_batches():
    run = smc.ParticleFilter(Bootstrap(), 10).run(Y.double())
    assert run.state.log_weights.dtype == torch.float64
    assert smc.ParticleFilter(Bootstrap(), 10).run(torch.tensor([1, 2])).log_likelihood.isfinite()
    model = replaced(Bootstrap, initial=lambda: td.Normal(torch.tensor(0), torch.tensor(1)))
    assert_mean((many(model, Y, 100, 100) - exact(model, Y)[0]).exp(), 1)
    assert many(Adapted(), GAPS, 0, 10).shape == (0,)


def replaced(kind, **methods):
    model = kind()
    vars(model).update(methods)
    return model


@pytest.mark.parametrize(
    ("match", "model", "batch_shape", "y"),
    [
        ("method initial", object(), (), Y),
        ("batch_shape", Bootstrap(), 4, Y),
        ("observations must be a tensor", Bootstrap(), (), Y.numpy()),
        ("T >= 1", Bootstrap(), (), Y[:0]),
        ("batch_shape", Bootstrap(), (4,), Y),
        ("batch_shape", Bootstrap(), (), Y[:, None].expand(8, 4)),
        ("batch_shape", Bootstrap(), (4,), Y[:, None].expand(8, 3)),
        ("model.transition", Bootstrap(a=torch.ones(3, 1)), (), Y),
        (
            "model.initial .*Independent",
            replaced(Bootstrap, initial=lambda: td.Normal(torch.zeros(4), 1)),
            (),
            Y,
        ),
        ("model.observation .*Independent", replaced(Pair, observation=lambda t, x: td.Normal(x, 1)), (), Y),
        ("model.look_ahead", replaced(Bootstrap, look_ahead=lambda t, x, y: y), (), Y),
        ("proposal", replaced(Pair, initial_proposal=lambda y: td.Normal(0, 1)), (), both(Y)),
        ("partly NaN", Joint(), (), torch.stack([Y, GAPS], -1)),
    ],
)
def test_mistakes_are_named(match, model, batch_shape, y):
    with pytest.raises((TypeError, ValueError), match=match):
        smc.ParticleFilter(model, 4, batch_shape=batch_shape).run(y)


def test_a_run_is_not_a_state():
    particle_filter = smc.ParticleFilter(Bootstrap(), 4)
    with pytest.raises(TypeError, match=r"run\.state, not Run"):
        particle_filter.run(Y, particle_filter.run(Y))


@pytest.mark.parametrize("threshold", [500, None])
def test_a_bad_threshold_is_named_at_once(threshold):
    with pytest.raises((TypeError, ValueError), match="ess_threshold"):
        smc.ParticleFilter(Bootstrap(), 4, ess_threshold=threshold)
