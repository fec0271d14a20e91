"""The default gradient against closed forms, and the gradients that are refused."""

import math
from types import SimpleNamespace

import pytest
import torch
from grid import grid_log_likelihood
from linear_gaussian import Bootstrap, Guided, Y, assert_mean, exact
from torch import distributions as td
from torch import nn

import particlerl as prl
from particlerl import smc

NAN = math.nan


def make(initial=None, transition=None, observation=None, **others):
    return SimpleNamespace(
        initial=initial or (lambda: td.Normal(0.0, 1.0)),
        transition=transition or (lambda t, x: td.Normal(x, 1.0)),
        observation=observation or (lambda t, x: td.Normal(x, 1.0)),
        **others,
    )


def estimates(build, y, at=0.9, num_filters=50, num_particles=2000, **options):
    """Independent estimates of the log-likelihood and of its derivative."""
    a = torch.full((num_filters, 1), at, requires_grad=True)
    particle_filter = smc.ParticleFilter(build(a), num_particles, batch_shape=(num_filters,), **options)
    values = particle_filter.run(torch.as_tensor(y)[:, None]).log_likelihood
    return values.detach(), torch.autograd.grad(values.sum(), a)[0][:, 0]


def by_grid(build, y, points, at=0.9):
    def value(a):
        return grid_log_likelihood(build(torch.tensor(a, dtype=torch.float64)), torch.as_tensor(y), points)

    return value(at), (value(at + 0.01) - value(at - 0.01)) / 0.02


@pytest.fixture(params=[True, False], ids=["validated", "unvalidated"])
def validation(request):
    td.Distribution.set_default_validate_args(request.param)
    yield
    td.Distribution.set_default_validate_args(True)


def shifted(base, by, scale=1.0):
    return td.TransformedDistribution(base, td.AffineTransform(by, scale))


def stretching(a):
    return make(
        transition=lambda t, x: td.Normal(a * x + 2 * (1.5 * x).sin(), 0.5),
        observation=lambda t, x: td.Normal(x, 0.5),
    )


def test_the_variance_stays_small_where_the_dynamics_stretch():
    y = smc.simulate(stretching(0.5), 50).observations
    _, gradients = estimates(stretching, y, 0.5, 40)
    expected = by_grid(stretching, y, torch.linspace(-8, 8, 300), 0.5)[1]
    assert gradients.std() < 8
    assert abs(gradients.mean() - expected) < 4 * gradients.std() / 40**0.5
    assert estimates(stretching, y, 0.5, 10, gradient="pathwise")[1].std() > 1e4


def poisson_start(observation):
    return lambda a: make(lambda: td.Poisson(1.0), observation=lambda t, x: observation(a * x))


KNOWN = {
    "one-sided noise": (
        lambda a: make(lambda: td.Normal(a, 1), observation=lambda t, x: shifted(td.Exponential(1.0), x)),
        [0.3],
        -1.024,
    ),
    "bounded noise": (
        lambda a: make(lambda: td.Normal(a, 1), observation=lambda t, x: td.Uniform(x - 1, x + 1)),
        [0.3],
        -0.428,
    ),
    "extinct and impossible": (poisson_start(td.Poisson), [2.0], 0.527),
    "extinct and certain": (poisson_start(td.Poisson), [0.0], -0.407),
    "extinct and unseen": (poisson_start(td.Poisson), [NAN], 0.0),
    "a reparameterised simulator": (
        lambda a: make(
            transition=lambda t, x: a * x + torch.randn_like(x), observation=lambda t, x: td.Normal(x, a)
        ),
        [0.3, 1.4, 2.1],
        -0.541,
    ),
}


@pytest.mark.parametrize("name", KNOWN)
def test_known_scores(name, validation):
    build, y, expected = KNOWN[name]
    assert_mean(estimates(build, y)[1], expected, slack=2e-3)


def _logits(mean):
    return td.NegativeBinomial(10, logits=(mean / 10).log())


SINGULAR = {
    "log of zero": (poisson_start(_logits), [0.0]),
    "log of zero, impossible": (poisson_start(_logits), [3.0]),
    "root of zero": (poisson_start(lambda mean: td.Poisson(mean.sqrt())), [0.0]),
    "no spread": (poisson_start(lambda mean: td.Normal(mean, mean.sqrt())), [1.5]),
    "zero to a power": (
        lambda a: make(lambda: td.Poisson(1.0), observation=lambda t, x: td.Poisson((a * x.log()).exp())),
        [0.0],
    ),
    "certain failure": (poisson_start(lambda mean: td.Bernoulli(logits=mean.log())), [0.0]),
}


@pytest.mark.parametrize("name", SINGULAR)
def test_an_extinct_population_has_a_likelihood_and_a_score(name, validation):
    build, y = SINGULAR[name]
    a, counts = torch.tensor(0.9, requires_grad=True), torch.arange(1.0, 25)
    alive = td.Poisson(1.0).log_prob(counts) + build(a).observation(0, counts).log_prob(torch.tensor(y))
    expected = (alive.exp().sum() + math.exp(-1) * (y[0] == 0)).log()
    values, gradients = estimates(build, y)
    assert_mean(values, expected.item(), slack=1e-3)
    assert_mean(gradients, torch.autograd.grad(expected, a)[0], slack=1e-3)


@pytest.mark.parametrize("gradient", ["score", "pathwise"])
@pytest.mark.parametrize("by", ["observation", "weigh"])
def test_a_proposal_may_leave_the_support(validation, gradient, by):
    def build(a):
        model = make(
            lambda: td.Gamma(2.0, 2.0),
            observation=lambda t, x: td.Normal(x.log() * (a / 0.9), 0.5),
            initial_proposal=lambda y: td.Normal(1.0, 1.0),
        )
        if by == "weigh":
            model.weigh = lambda t, x, y: model.observation(t, x).log_prob(y)
        return model

    values, gradients = estimates(build, [0.2], gradient=gradient)
    assert_mean(values, -0.869, slack=2e-3)
    assert_mean(gradients, by_grid(build, [0.2], torch.linspace(0.005, 12, 1200))[1], slack=2e-3)


OVERFLOWS = {
    "poisson": lambda a, x: td.Poisson(a * x.exp()),
    "gamma": lambda a, x: td.Gamma(2.0, a * x.exp()),
    "normal": lambda a, x: td.Normal(a * x.exp(), a * x.exp()),
    "laplace": lambda a, x: td.Laplace(a * x.exp(), a * x.exp()),
    "matrix product": lambda a, x: td.Poisson(
        (x.exp()[..., None] @ a.expand(*a.shape[:1], 1)[..., None])[..., 0]
    ),
}


@pytest.mark.parametrize("name", OVERFLOWS)
def test_an_overflow_is_a_weight_of_zero(name, validation):
    def build(a):
        return make(lambda: td.Normal(0.0, 60.0), observation=lambda t, x: OVERFLOWS[name](a, x))

    values, gradients = estimates(build, [1.0], num_particles=5000)
    expected = by_grid(lambda a: build(a.view(1)), [1.0], torch.linspace(-25, 25, 500))
    assert_mean(values, expected[0], slack=0.01)
    assert_mean(gradients, expected[1], slack=0.01)


def test_an_overflow_under_a_transform_of_torch_func():
    def log_likelihood(a):
        model = make(lambda: td.Normal(0.0, 30.0), observation=lambda t, x: td.Poisson(a * x.exp()))
        return smc.ParticleFilter(model, 100_000).run(torch.ones(1)).log_likelihood

    gradient, value = torch.func.grad_and_value(log_likelihood)(torch.tensor(1.0))
    assert (value.item(), gradient.item()) == pytest.approx((-4.32, 0), abs=0.07)


def test_a_dead_particle_is_never_moved(validation):
    def build(a):
        return make(
            transition=lambda t, x: (
                td.Poisson(a * x).sample() if a.ndim == 0 else td.LogNormal(a * x.log(), 1)
            ),
            observation=lambda t, x: td.Uniform(0 * x, x.clamp(min=1e-3)),
        )

    assert estimates(build, [0.5, 0.7], ess_threshold=0)[1].isfinite().all()
    assert smc.ParticleFilter(build(torch.tensor(3.0)), 500, ess_threshold=0).run(Y.abs()[:2])[0].isfinite()


def test_a_true_nan_in_the_gradient_is_not_hidden():
    a = torch.tensor(0.9, requires_grad=True)
    value = smc.ParticleFilter(poisson_start(td.Poisson)(a), 100).run(torch.ones(1)).log_likelihood
    assert torch.autograd.grad(value, a, torch.tensor(NAN).double())[0].isnan()


@pytest.mark.parametrize("guided", [False, True])
def test_a_shifted_count_survives_rounding(guided, validation):
    def build(a):
        guide = (lambda t, x, y: shifted(td.Poisson(1.2), x)) if guided else None
        return make(transition=lambda t, x: shifted(td.Poisson(a * torch.ones_like(x)), x), proposal=guide)

    a, jumps = torch.tensor(1.0, requires_grad=True), torch.cartesian_prod(*[torch.arange(15.0)] * 2)
    means = torch.cat([0 * jumps[:, :1], jumps.cumsum(-1)], -1)
    joint = td.MultivariateNormal(means, 1 + torch.eye(3)).log_prob(torch.arange(3.0))
    expected = (joint + td.Poisson(a).log_prob(jumps).sum(-1)).logsumexp(0)
    values, gradients = estimates(build, [0.0, 1, 2], 1.0)
    assert_mean(values, -4.03, slack=0.005)
    assert_mean(gradients, torch.autograd.grad(expected, a)[0], slack=0.005)


BOUNDED = {
    "uniform transition": lambda a: make(transition=lambda t, x: td.Uniform(a * x - 1, a * x + 1)),
    "one-sided transition": lambda a: make(transition=lambda t, x: shifted(td.Exponential(1.0), a * x)),
    "fading bound": lambda a: make(observation=lambda t, x: shifted(td.Gamma(4.0, 1.0), a * x - 3)),
    "scale of one-sided noise": lambda a: make(observation=lambda t, x: shifted(td.Exponential(1.0), x, a)),
    "logistic noise": lambda a: make(
        observation=lambda t, x: td.TransformedDistribution(
            td.Uniform(0.0, 1.0), [td.SigmoidTransform().inv, td.AffineTransform(a * x, 1.0)]
        )
    ),
    "jump in the dynamics": lambda a: make(
        transition=lambda t, x: td.Normal(a * torch.where(x > 0, 1, -1), 1)
    ),
}


@pytest.mark.parametrize("name", BOUNDED)
def test_bounded_and_discontinuous_models(name):
    y = [1.3, 1.9, 1.1]
    expected = by_grid(BOUNDED[name], y, torch.linspace(-5.0037, 6, 1000))
    for found, value in zip(estimates(BOUNDED[name], y), expected, strict=True):
        assert_mean(found, value, slack=0.02)


ROUNDED = {
    "tanh": lambda a: td.TransformedDistribution(td.Normal(9 * a, 5.0), td.TanhTransform()),
    "affine, then tanh": lambda a: td.TransformedDistribution(
        td.Normal(0.0, 1.0), [td.AffineTransform(9 * a, 5.0), td.TanhTransform()]
    ),
    "abs": lambda a: td.TransformedDistribution(td.Normal(a, 1.0), td.AbsTransform()),
    "gamma": lambda a: td.Gamma(a / 100, 0.1),
    "beta": lambda a: td.Beta(a / 10, a / 20),
}


@pytest.mark.parametrize("name", ROUNDED)
def test_draws_that_round_to_a_bound_keep_their_score(name):
    def build(a):
        return make(lambda: ROUNDED[name](a))

    pathwise = estimates(build, [2.0], num_particles=5000, gradient="pathwise")[1]
    assert_mean(estimates(build, [2.0], num_particles=5000)[1] - pathwise, 0)


def test_noise_that_rounding_loses_is_followed_along_its_path():
    def build(a):
        return make(
            transition=lambda t, x: td.Normal(a * x, 1e-12), observation=lambda t, x: td.Normal(x, 0.6)
        )

    a = torch.tensor(0.9, requires_grad=True)
    assert_mean(estimates(build, Y[:4])[1], torch.autograd.grad(exact(Bootstrap(a, 0), Y[:4])[0], a)[0], 0.01)


class OnlySample(td.Distribution):
    def __init__(self, mean):
        self.loc = mean
        super().__init__(mean.shape, validate_args=False)

    def sample(self, shape=()):
        return td.Normal(self.loc, 1).sample(shape)


UNREACHABLE = {
    "only sample": {"transition": lambda a, t, x: OnlySample(a * x)},
    "sample": {"transition": lambda a, t, x: td.Laplace(a * x, 1).sample()},
    "torch.normal": {"transition": lambda a, t, x: torch.normal(a * x, 1)},
    "kernel": {"transition": lambda a, t, x: x + prl.poisson(a.expand_as(x))},
    "coin": {"transition": lambda a, t, x: x + (torch.rand_like(x) < a)},
    "rounding": {"transition": lambda a, t, x: (a * x).round()},
    "remainder": {"transition": lambda a, t, x: (a * x + torch.randn_like(x)) % 2},
    "floor division": {"transition": lambda a, t, x: torch.div(a * x, 1, rounding_mode="floor")},
    "copied sign": {"transition": lambda a, t, x: x.copysign(a + x)},
    "index of the largest": {"transition": lambda a, t, x: 1.0 * torch.stack([a + x, -x]).max(0).indices},
    "bound in a potential": {"weigh": lambda a, t, x: smc.log_prob(td.Exponential(1.0), 1 - a * x)},
    "hidden switch": {"transition": lambda a, t, x: td.Normal(x + td.Bernoulli(a.expand_as(x)).sample(), 1)},
    "late": {"transition": lambda a, t, x: td.Normal(a * x, 1) if t < 3 else td.Normal(a * x, 1).sample()},
    "threshold": {"observation": lambda a, t, x: td.Normal(torch.where(x > a, 1.0, 0.0), 1)},
    "moving bound": {"observation": lambda a, t, x: td.Uniform(x - 3 * a, x + 3 * a)},
    "moving one-sided bound": {"observation": lambda a, t, x: shifted(td.Exponential(1.0), a * x - 3)},
}


@pytest.mark.parametrize("name", UNREACHABLE)
def test_a_parameter_that_no_gradient_reaches_is_an_error(name):
    a, other = torch.tensor(0.9, requires_grad=True), torch.tensor(0.0, requires_grad=True)
    ((method, function),) = UNREACHABLE[name].items()
    model = make(**{method: lambda t, x, *y: function(a, t, x)})
    value = smc.ParticleFilter(model, 200).run(Y[:4]).log_likelihood + other
    assert value.isfinite()
    assert torch.autograd.grad(value, other, retain_graph=True) == (1,)
    with pytest.raises(ValueError, match=rf"model\.{method} at step \d"):
        value.backward()


def test_a_maximum_and_a_wrapped_angle_are_no_jumps():
    def build(a, wrap):
        def transition(t, x):
            angle = torch.stack([a * x, -x]).max(0).values + torch.randn_like(x)
            return angle - wrap * 2 * math.pi * (angle.detach() / (2 * math.pi)).round()

        return make(transition=transition, observation=lambda t, x: td.Normal(x.sin(), 0.5))

    plain, wrapped = (estimates(lambda a, w=w: build(a, w), [3.0, 1.0])[1] for w in (0, 1))
    assert_mean(plain - wrapped, 0)


def test_a_compiled_proposal_may_leave_the_support():
    model = make(
        lambda: td.Gamma(2.0, 2.0),
        observation=lambda t, x: td.Normal(x.log(), 0.5),
        initial_proposal=lambda y: td.Normal(1.0, 1.0),
    )
    run = smc.ParticleFilter(model, 100_000, compile=True).run(torch.tensor([0.2]))
    assert run.log_likelihood.item() == pytest.approx(-0.869, abs=0.015)


def test_a_parameter_that_only_acts_late_is_watched_too():
    model = make(dose=torch.tensor(0.9, requires_grad=True))
    model.transition = lambda t, x: x if t < 5 else td.Normal(x + model.dose, 1).sample()
    with pytest.raises(ValueError, match=r"model\.transition at step"):
        smc.ParticleFilter(model, 10).run(Y).log_likelihood.backward()


def test_other_parameters_of_a_simulator_are_reached():
    def build(a):
        return make(
            transition=lambda t, x: td.Normal(0.8 * x, 0.7).sample(), observation=lambda t, x: td.Normal(x, a)
        )

    a = torch.tensor(0.9, requires_grad=True)
    assert_mean(estimates(build, Y)[1], torch.autograd.grad(exact(Bootstrap(r=a), Y)[0], a)[0], 0.01)


def test_a_guide_learns_the_best_proposal():
    model, weights = Bootstrap(r=0.3), nn.Parameter(torch.tensor([0.8, 0.0, 0.0]))
    model.proposal = lambda t, x, y: td.Normal(weights[0] * x + weights[1] * y, weights[2].exp())
    y = smc.simulate(model, 4, 64).observations
    particle_filter = smc.ParticleFilter(model, 30, batch_shape=(64,))
    optimizer = torch.optim.Adam([weights], 0.05, betas=(0.8, 0.9))
    for _ in range(70):
        optimizer.zero_grad()
        (-particle_filter.run(y).log_likelihood.mean()).backward()
        optimizer.step()
    best = Guided(r=0.3).proposal(1, torch.tensor([1.0, 0.0]), torch.tensor([0.0, 1.0]))
    assert weights[:2].tolist() == pytest.approx(best.loc.tolist(), abs=0.12)
    assert weights[2].exp().item() == pytest.approx(best.scale[0].item(), rel=0.3)
