"""The compiled filter against exact filters and against the eager one."""

import math
import signal
import threading

import pytest
import torch
import torch.distributions as D

from particlerl import _cpu, smc
from particlerl.ops.backends import cpu
from particlerl.ops.methods import METHODS
from particlerl.smc import compiled

pytestmark = pytest.mark.filterwarnings("error")

SERIES = torch.tensor([0.3, 1.4, 2.1, -0.5, -2.2, 0.1, 0.8, 3.0, 2.4, 1.1, -0.2, 0.4])
FLU = torch.tensor([1, 6, 26, 73, 222, 293, 258, 236, 191, 124, 69, 26, 11, 4.0])


class Linear:
    def __init__(self, decay=0.9, noise=0.7):
        self.decay, self.noise = decay, noise

    def initial(self):
        return D.Normal(0 * self.decay, 1.0)

    def transition(self, t, x):
        return D.Normal(self.decay * x, self.noise)

    def observation(self, t, x):
        return D.Normal(x, 1.0)


class Guided(Linear):
    def initial_proposal(self, y):
        return D.Normal(y / 2, 0.8)

    def proposal(self, t, x, y):
        return D.Normal(0.6 * x + 0.3 * y, 0.8)


class Auxiliary(Guided):
    def look_ahead(self, t, x, y):
        return D.Normal(self.decay * x, 1.6).log_prob(y)


class Simulated(Linear):
    def transition(self, t, x):
        return self.decay * x + self.noise * torch.randn_like(x)


def kalman(series, decay=0.9, noise=0.7):
    """The log-likelihood, and each step's filtered mean."""
    total, mean, variance, means = 0.0, torch.zeros((), dtype=torch.float64), 1.0, []
    for t, y in enumerate(series.double()):
        if t:
            mean, variance = decay * mean, decay**2 * variance + noise**2
        if not y.isnan():
            total = total + D.Normal(mean, (variance + 1) ** 0.5).log_prob(y)
            variance = variance / (variance + 1)
            mean = mean + variance * (y - mean)
        means.append(mean)
    return total, means


def with_gaps(series):
    return series.index_fill(0, torch.tensor([0, 4, 5, 11]), math.nan)


def assert_near(samples, exact):
    error = samples.std() / len(samples) ** 0.5
    assert abs(samples.mean() - exact) < 4.5 * error, (samples.mean(), exact, error)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("kind", [Linear, Guided, Auxiliary, Simulated])
@pytest.mark.parametrize("method", METHODS)
def test_the_likelihood_is_unbiased(kind, method, gaps):
    series = with_gaps(SERIES) if gaps else SERIES
    particle_filter = smc.ParticleFilter(kind(), 37, batch_shape=(3000,), method=method, compile=True)
    ratios = (particle_filter.run(series[:, None]).log_likelihood - kalman(series)[0]).exp()
    assert_near(ratios, 1)
    assert ratios.std() < 1.6


@pytest.mark.parametrize("instruction_set", cpu.INSTRUCTION_SETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", [Linear, Auxiliary])
def test_a_large_filter_follows_kalman(kind, dtype, instruction_set, monkeypatch):
    monkeypatch.setattr(cpu, "kernels", getattr(_cpu, instruction_set))
    run = smc.ParticleFilter(kind(), 100_003, compile=True).run(SERIES.to(dtype), summarize=smc.State.mean)
    total, means = kalman(SERIES)
    assert run.summaries.dtype is run.state.particles.dtype is dtype
    assert abs(run.log_likelihood - total) < 0.06
    assert (run.summaries - torch.stack(means)).abs().max() < 0.03


def check_score(kind, series, rows, count, device="cpu", **options):
    parameters = torch.tensor([0.9, 0.7], dtype=torch.float64, requires_grad=True)
    (exact,) = torch.autograd.grad(kalman(series, *parameters)[0], parameters)
    each = parameters.detach().float()[:, None, None].repeat(1, rows, 1).to(device).requires_grad_()
    particle_filter = smc.ParticleFilter(kind(*each), count, batch_shape=(rows,), compile=True, **options)
    particle_filter.run(series[:, None].to(device)).log_likelihood.sum().backward()
    for samples, score in zip(each.grad[..., 0].cpu(), exact, strict=True):
        assert_near(samples, score)
        assert samples.std() < (5000 / count) ** 0.5


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize(
    ("kind", "gradient", "method"),
    [(kind, "score", "systematic") for kind in (Linear, Guided, Auxiliary, Simulated)]
    + [(Linear, "pathwise", "multinomial"), (Auxiliary, "pathwise", "residual")],
)
def test_the_gradient_is_the_score(kind, gradient, method, gaps):
    check_score(kind, with_gaps(SERIES) if gaps else SERIES, 40, 5000, gradient=gradient, method=method)


class Flu:
    initial_time = -1

    def initial(self):
        return {"S": 762, "I": 1}

    def transition(self, t, x):
        susceptible, infected = x["S"].float(), x["I"].float()
        for _ in range(4):
            new = D.Binomial(susceptible, 1 - torch.exp(-2 * infected / (4 * 763))).sample()
            recovered = D.Binomial(infected, 1 - math.exp(-0.5 / 4)).sample()
            susceptible, infected = susceptible - new, infected + new - recovered
        return {"S": susceptible, "I": infected}

    def observation(self, t, x):
        return smc.NegativeBinomial(0.95 * x["I"], 10.0)


def test_influenza_has_its_exact_likelihood():
    run = smc.ParticleFilter(Flu(), 100_000, compile=True).run(FLU)
    assert abs(run.log_likelihood + 60.80763) < 0.05


class Switching:
    """A hidden Markov model, whose first state is an integer constant and whose rates change with t."""

    def __init__(self, states):
        generator = torch.Generator().manual_seed(0)
        self.logits = torch.randn(states, states, generator=generator).requires_grad_()
        self.rates = (1 + 5 * torch.rand(len(FLU), states, generator=generator)).requires_grad_()

    def initial(self):
        return 1

    def transition(self, t, x):
        return D.Categorical(logits=self.logits[x])

    def observation(self, t, x):
        return D.Poisson(self.rates[t, x])

    def exact(self, series):
        belief = torch.eye(len(self.logits))[1]
        for t, y in enumerate(series):
            belief = (belief @ self.logits.softmax(-1) if t else belief) * D.Poisson(self.rates[t]).log_prob(
                y
            ).exp()
        return belief.sum().log()


@pytest.mark.parametrize("states", [3, 12])
def test_tables_have_the_forward_algorithms_gradient(states):
    model, series = Switching(states), FLU % 7
    run = smc.ParticleFilter(model, 200_000, compile=True).run(series)
    assert run.state.particles.dtype is torch.int64
    assert abs(run.log_likelihood - model.exact(series)) < 0.03
    got, exact = (
        torch.autograd.grad(x, [model.logits, model.rates]) for x in (run.log_likelihood, model.exact(series))
    )
    torch.testing.assert_close(got, exact, atol=0.03, rtol=0)


def check_fields(kind, count, device="cpu"):
    """Given the draws, the eager definitions fix all the rest."""
    model, series = kind(noise=1e-3) if kind is Linear else kind(), SERIES.to(device)[:, None].expand(-1, 2)
    thresholds = torch.tensor([0.6, 1.0], device=device)
    particle_filter = smc.ParticleFilter(
        model, count, batch_shape=(2,), ess_threshold=thresholds, compile=True
    )
    run = particle_filter.run(series, summarize=lambda state: dict(state._asdict(), time=None), history=True)
    steps, history = smc.State(**run.summaries), run.history
    for name in "particles", "log_weights", "ancestors", "ess", "log_likelihood", "died_at":
        assert torch.equal(getattr(steps, name)[-1], getattr(run.state, name))
    assert history.times == range(12)
    assert torch.equal(history.particles, steps.filtered_particles)
    assert torch.equal(steps.particles, history.particles.gather(-1, steps.ancestors))
    torch.testing.assert_close(steps.ess, 1 / (2 * history.log_weights).exp().sum(-1))
    x, parents = history.particles[1:], history.particles[:-1].gather(-1, history.parents[1:])
    increments = model.observation(0, x).log_prob(series[1:, :, None])
    if kind is Linear:
        assert (x - 0.9 * parents).abs().max() < 6e-3
        assert torch.equal(history.parents[1:], steps.ancestors[:-1])
        resampled = (steps.ess < thresholds * count) | (thresholds == 1)
        equal = torch.full_like(history.log_weights, -math.log(count))
        torch.testing.assert_close(steps.log_weights, equal.where(resampled[..., None], history.log_weights))
        offspring = torch.zeros_like(equal).scatter_add(-1, steps.ancestors, torch.ones_like(equal))
        assert ((offspring - count * history.log_weights.exp())[resampled].abs() < 1.01).all()
        sums = steps.log_weights[:-1] + increments
        torch.testing.assert_close(
            steps.log_likelihood.diff(dim=0).float(), sums.logsumexp(-1), atol=1e-4, rtol=0
        )
    else:
        y = series[1:, :, None]
        increments += model.transition(0, parents).log_prob(x) - model.proposal(0, parents, y).log_prob(x)
        sums = (increments - model.look_ahead(0, parents, y))[:, 1]
        history = history._replace(log_weights=history.log_weights[:, 1])
    torch.testing.assert_close(history.log_weights[1:], sums.log_softmax(-1), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("count", [1, 2, 33, 2048, 5000])
@pytest.mark.parametrize("kind", [Linear, Auxiliary])
def test_every_field_of_every_state_is_consistent(kind, count):
    check_fields(kind, count)


class Recorded(Linear):
    """Keeps its noise, so that a path can be differentiated again."""

    def initial(self):
        return torch.zeros(2), 0.0

    def transition(self, t, x):
        noise = torch.randn_like(x[1])
        return self.move(x[0], noise), noise

    def move(self, x, noise):
        return (self.decay * x.flip(-1) + (self.noise * noise).sin()[..., None]).tanh() + torch.tensor(
            [0, 1.0]
        ).to(x.device)

    def observation(self, t, x):
        return D.Normal(3 * x[0][..., 0], self.noise)


def check_genealogy(method, count, device="cpu"):
    parameters = torch.tensor([0.9, 0.7], device=device, requires_grad=True)
    model, series = Recorded(*parameters), SERIES.to(device)
    run = smc.ParticleFilter(model, count, method=method, ess_threshold=0.7, compile=True).run(
        series, history=True
    )
    (got,) = torch.autograd.grad(run.log_likelihood, parameters, retain_graph=True)
    (_, noises), log_weights = smc.genealogy(run.history)
    x, total = torch.zeros(count, 2, device=device), 0
    for t, y in enumerate(series):
        x = model.move(x, noises[t].detach()) if t else x
        total = total + model.observation(t, (x,)).log_prob(y)
    torch.testing.assert_close(
        got, torch.autograd.grad(total @ log_weights[-1].detach().exp(), parameters)[0], rtol=2e-4, atol=1e-4
    )


@pytest.mark.parametrize("count", [1, 50, 4100])
@pytest.mark.parametrize("method", METHODS)
def test_the_gradient_follows_the_genealogy(method, count):
    check_genealogy(method, count)


@pytest.mark.parametrize(("batch", "count"), [((), 20_000), ((5,), 300)])
def test_a_seed_gives_the_same_bits_on_any_threads_and_whether_or_not_it_traces(batch, count):
    class Fresh(Auxiliary):
        pass

    threads, results, decay = torch.get_num_threads(), [], torch.tensor(0.9, requires_grad=True)
    try:
        for each in 1, 2, 3:
            torch.set_num_threads(each)
            torch.manual_seed(5)
            run = smc.ParticleFilter(Fresh(decay), count, batch_shape=batch, compile=True).run(
                SERIES.view(-1, *[1] * len(batch))
            )
            results.append(
                [*run.state[1:9], *torch.autograd.grad(run.log_likelihood.sum(), decay), torch.rand(1)]
            )
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(results[1:], results[:-1], rtol=0, atol=0)
    before = torch.get_rng_state()
    runs = [
        smc.ParticleFilter(Linear(), 9, generator=torch.Generator().manual_seed(seed), compile=True).run(
            SERIES
        )
        for seed in (1, 1, 2)
    ]
    assert runs[0].log_likelihood == runs[1].log_likelihood != runs[2].log_likelihood
    assert torch.equal(before, torch.get_rng_state())


def test_summaries_of_a_long_series_come_in_chunks():
    series, results = SERIES.repeat(10), []
    for summarize in smc.State.mean, lambda state: {"mean": state.mean(), "time": torch.tensor(state.time)}:
        torch.manual_seed(0)
        results.append(smc.ParticleFilter(Linear(), 20_000, compile=True).run(series, summarize=summarize))
    total, means = kalman(series)
    assert abs(results[0].log_likelihood - total) < 0.4
    assert (results[0].summaries - torch.stack(means)).abs().max() < 0.08
    assert torch.equal(results[1].summaries["mean"], results[0].summaries)
    assert results[1].summaries["time"].tolist() == list(range(120))


@pytest.mark.parametrize("kind", [Linear, Auxiliary])
def test_a_run_continues_from_an_eager_state_and_back(kind):
    particle_filter = smc.ParticleFilter(kind(), 50_000, compile=True)
    first = particle_filter.update(particle_filter.run(SERIES[:3]).state, SERIES[3])
    run = particle_filter.run(SERIES[4:], first, history=True)
    assert (run.state.time, run.history.times) == (11, range(4, 12))
    assert kind is Auxiliary or torch.equal(run.history.parents[0], first.ancestors)
    assert abs(run.log_likelihood - kalman(SERIES)[0]) < 0.08


class Bounded(Linear):
    """Particles far from the observation die, and a negative one then computes NaN and a wild index."""

    def weigh(self, t, x, y):
        live = (x > 0) & (x < y)
        return torch.where(
            live, self.decay * x.log() + x.new_zeros(50)[(x.log() - 1e3 * (x < 0)).long()], -math.inf
        )


def check_deaths(count, device="cpu"):
    decay, slack = torch.tensor(0.9, requires_grad=True), (100_000 / count) ** 0.5
    series = torch.tensor([[3.0, 3.0, 3.0], [3.0, -1.0, 3.0], [3.0, 3.0, 3.0]], device=device)
    options = {"batch_shape": (3,), "ess_threshold": 0.1, "compile": True}
    state = smc.ParticleFilter(Bounded(decay.to(device)), count, **options).run(series).state
    assert state.died_at.tolist() == [-1, 1, -1]
    assert state.log_likelihood[1] == -math.inf
    assert state.ess[1] == 0
    assert (state.log_weights[1] == -math.inf).all()
    grid, weights = torch.linspace(0, 3, 3001)[1:] - 5e-4, None
    for _ in range(3):
        prior = (
            D.Normal(0, 1).log_prob(grid).exp()
            if weights is None
            else weights @ D.Normal(decay * grid[:, None], 0.7).log_prob(grid).exp()
        )
        weights = prior * grid**decay / 1000
    exact = weights.sum().log()
    assert (state.log_likelihood[::2] - exact).abs().max() < 0.03 * slack
    got, wanted = (torch.autograd.grad(x, decay)[0] for x in (state.log_likelihood.sum() / 2, exact))
    assert abs(got - wanted) < 0.06 * slack


def test_dead_particles_and_filters_leave_the_others_alone():
    check_deaths(100_000)


def test_huge_increments_and_offsets_lose_no_precision():
    class Shifted(Linear):
        def weigh(self, t, x, y):
            return torch.where(y > 0, x, -1e8)

    state = smc.ParticleFilter(Shifted(), 3000, ess_threshold=0, compile=True).run(
        torch.tensor([1.0, 0.0]), history=True
    )
    torch.testing.assert_close(state.history.log_weights[1], state.history.log_weights[0])


class Counter:
    def initial(self):
        return 1

    def transition(self, t, x):
        return 7 * x + t

    def weigh(self, t, x, y):
        return torch.zeros(x.shape, device=x.device)


def test_integers_beyond_float32_stay_exact():
    particle_filter, exact = smc.ParticleFilter(Counter(), 3, compile=True), 1
    for t in range(1, 17):
        exact = 7 * exact + t
    assert particle_filter.run(17).state.particles.tolist() == [exact] * 3
    with pytest.raises(OverflowError, match=r"(?s)t = 19.*7 \* x \+ t"):
        particle_filter.run(22)


@pytest.mark.parametrize("rates", ["own", "table"])
def test_float32_particles_keep_what_is_float64_in_float64(rates):
    """The terms of this density are near 1e8, and cancel."""

    class Large(Linear):
        def observation(self, t, x):
            return D.Poisson(
                1e7 + 3e3 * x.sign() if rates == "own" else torch.tensor([1e7, 1.001e7])[(x > 0).long()]
            )

    model, y = Large(), torch.tensor([10_002_000.0])
    state = smc.ParticleFilter(model, 50, compile=True).run(y).state
    exact = D.Poisson(model.observation(0, state.filtered_particles).rate.double()).log_prob(y.double())
    assert state.particles.dtype is torch.float32
    assert abs(state.log_likelihood - exact.exp().mean().log()) < 1e-5


def test_a_bound_filter_sees_a_zero_of_a_matrix_change():
    class Mixed(Counter):
        matrix = torch.eye(2)

        def weigh(self, t, x, y):
            return (x[:, None] * torch.ones(2) @ self.matrix)[:, 0]

    bound = compiled.bind(smc.ParticleFilter(Mixed(), 3), 1)
    assert bound.log_likelihood() == pytest.approx(1)
    Mixed.matrix[1, 0] = 4
    assert bound.log_likelihood() == pytest.approx(5)


def test_a_bound_filter_sees_what_is_written_into_its_parameters():
    decay = torch.tensor([[0.9], [0.2]])
    bound = compiled.bind(smc.ParticleFilter(Linear(decay), 50_000, batch_shape=(2,)), SERIES[:, None])
    for values in (0.9, 0.2), (-0.3, 0.5):
        decay[:, 0] = torch.tensor(values)
        exact = torch.stack([kalman(SERIES, value)[0] for value in values])
        assert (bound.log_likelihood() - exact).abs().max() < 0.2
        assert (bound.run(5, None, bound.run(0, 5).state).log_likelihood - exact).abs().max() < 0.2


def test_a_bound_filter_gives_the_likelihood_after_each_step():
    bound, results = compiled.bind(smc.ParticleFilter(Linear(), 20_000), SERIES), []
    first = bound.run(0, 2).state
    for stop in 9, 5:
        torch.manual_seed(1)
        results.append(bound.log_likelihoods(2, stop, first))
    (long, _), (short, state) = results
    assert (long - torch.stack([kalman(SERIES[:stop])[0] for stop in range(3, 10)])).abs().max() < 0.15
    assert torch.equal(long[:3], short)
    assert (state.time, state.log_likelihood) == (4, short[-1])


def test_a_signal_ends_a_long_run():
    def stop(*_):
        raise TimeoutError

    particle_filter = smc.ParticleFilter(Linear(), 1_000_000, compile=True)
    bound, previous = (
        compiled.bind(particle_filter, torch.zeros(1_000_000)),
        signal.signal(signal.SIGUSR1, stop),
    )
    try:
        with pytest.raises(TimeoutError):
            threading.Timer(0.05, signal.raise_signal, [signal.SIGUSR1]).start()
            bound.log_likelihood()
    finally:
        signal.signal(signal.SIGUSR1, previous)
