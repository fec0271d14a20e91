"""Each operator that compiles, against torch's own value and gradient, and each draw against its law."""

import math

import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F  # noqa: F401
from scipy import stats

import particlerl as prl  # noqa: F401
from particlerl import _cpu, smc
from particlerl.ops.backends import cpu
from particlerl.smc.compiled.operations import DRAWS, OPERATIONS

TABLE = torch.linspace(-2, 3, 60, dtype=torch.float64).view(20, 3).sin()
ORDER = torch.tensor([2, 0, 1])


def square(x):
    """A positive-definite matrix for each particle."""
    return x[..., :, None] * x[..., None, :] + torch.diag_embed(1 + x.sigmoid())


def general(x):
    return torch.stack([x, x.roll(1, -1).sin(), x.flip(-1).square() - 1], -1)


def digit(x, size):
    return (x[..., 0].abs() * 1000).long() % size


def written(x):
    out = torch.zeros(*x.shape[:-1], 2, 3, dtype=x.dtype, device=x.device)
    out[..., 0, :] = x
    row = out[..., 1, :]
    row += 2
    out[..., 1, 1:] *= x[..., :2]
    out[..., 0, [2, 0]] = row[..., :2].clone()
    out[out < -1] = 5.0
    return out.clamp_(max=4).flatten(-2)


def table(x):
    return TABLE.to(x)


MIXED = "((x.double() + 1e9 - 1e9).where(x.detach() > 0, 0.1) * table(x).double()[0]).exp().to(x) + x"

EXPRESSIONS = f"""
{MIXED}
x + 2 * x.flip(-1) - 1 / (3 + x * x) - torch.add(x, x.sin(), alpha=3) + torch.rsub(x, 2, alpha=2)
torch.stack([x.exp(), x.expm1(), x.abs().log(), x.abs().log1p(), x.exp2(), x.abs().log2(), x.abs().log10()], -1)
torch.stack([x.abs().sqrt(), x.abs().rsqrt(), x**2, x**3, x**-2, x.abs() ** 1.7, 2.5**x, x.abs() ** x, x**0], -1)
torch.stack([x.sin(), x.cos(), (x / 4).tan(), x.atan(), x.tanh().asin(), x.tanh().acos(), x.deg2rad()], -1)
torch.stack([x.tanh(), x.sinh(), x.cosh(), x.asinh(), (x * x + 1.5).acosh(), (x / 9).atanh(), x.rad2deg()], -1)
torch.atan2(x, x.roll(1, -1)) + torch.hypot(x, x.roll(1, -1)) + torch.logaddexp(x, x.flip(-1))
torch.stack([x.erf(), x.erfc(), (x / 9).erfinv(), (x.abs() * 9 + 0.1).lgamma(), torch.special.ndtr(x)], -1)
(x.abs() + 0.3).digamma() + (x / 20 - 2.5).lgamma()
torch.stack([x.sigmoid(), F.softplus(x, 2), F.logsigmoid(x), x.relu(), F.leaky_relu(x, 0.2), F.elu(x)], -1)
torch.stack([F.silu(x), F.gelu(x), F.gelu(x, approximate="tanh"), F.hardtanh(x), x.sigmoid().logit(0.2)], -1)
torch.stack([x.floor(), x.ceil(), x.round(), x.trunc(), x.frac(), x.sign(), x.round(decimals=1)], -1).detach()
torch.stack([x % 0.7, x % -0.7, x.fmod(0.7), x.detach() // 0.7, x.div(0.7, rounding_mode="trunc")], -1)
torch.stack([x.clamp(-0.5, 1), x.clamp(min=x.flip(-1) / 2), x.maximum(x.roll(1, -1)), x.fmin(-x)], -1)
x.where((x > 0) & ~(x >= 1) | (x.flip(-1) <= -1) ^ (x < 0.3), x * x).masked_fill(x.isnan(), 0)
x.detach().log().nan_to_num(3.0) + x.detach().log().isfinite() + torch.xlogy((x > 0).to(x), x.abs())
torch.lerp(x, x.flip(-1), 0.3).addcmul(x, x, value=2).addcdiv(x, x * x + 1)
((x * 50).long() * 7 - 3) // 4 % 5 + (x * 3).int() + (x * 3).long().abs() ** 2 + (x > 0).sum(-1, keepdim=True)
torch.stack([x.sum(-1), x.prod(-1), x.mean(-1), x.var(-1), x.std(-1, correction=0), x.logsumexp(-1)], -1)
torch.stack([x.amax(-1), x.amin(-1), x.max(-1).values, x.min(-1).indices, x.argmax(-1), (x > 0).any(-1)], -1)
torch.stack([x.norm(dim=-1), x.norm(1, -1), x.norm(math.inf, -1), x.norm(3, -1), (x > 0).all(-1)], -1)
torch.stack([x.softmax(-1), x.log_softmax(-1), x.cumsum(-1), x.cumprod(-1), x.logcumsumexp(-1)], -1)
F.layer_norm(x, (3,), table(x)[0], table(x)[1]) + torch.linalg.cross(x, x.cos()) + F.normalize(x, dim=-1)
F.linear(x, table(x)[:4], table(x)[:4, 0]) + (x @ table(x)[5])[..., None]
torch.einsum("...ij,...jk,kl->...il", general(x), square(x), table(x)[:3]) + general(x).mT.tril() + square(x).triu(1)
torch.linalg.cholesky(square(x)) + torch.linalg.cholesky(square(x), upper=True) + torch.linalg.inv(square(x))
torch.linalg.solve(square(x) + general(x) / 9, x) + torch.linalg.solve(table(x)[::7] + 3 * torch.eye(3).to(x), x[..., None])[..., 0]
torch.linalg.solve_triangular(square(x), general(x), upper=True, left=False) + torch.cholesky_solve(general(x), square(x).tril())
torch.stack([general(x).det(), general(x).slogdet()[0], square(x).logdet(), square(x).diagonal(0, -1, -2).sum(-1)], -1)
torch.cat([x.repeat(1, 1, 2), F.pad(x, (1, 2), value=3.0), x[..., ORDER], x[..., ::2], *x.unsqueeze(-1).unbind(-2)], -1)
x.reshape(-1, 3).T.contiguous().sin().T.reshape(x.shape)
written(x)
torch.gru_cell(x.flatten(0, 1), x.flatten(0, 1).sin(), table(x)[:9], table(x)[9:18]).view(x.shape)
table(x)[digit(x, 20)] * x + table(x)[digit(x, 3) - 3] + table(x)[digit(x, 20), digit(x.flip(-1), 3)][..., None]
x.gather(-1, digit(x, 3)[..., None]) + F.embedding(digit(x, 20), table(x)) + F.one_hot(digit(x, 3), 3)
x.flatten(0, 1)[torch.arange(x.shape[0] * x.shape[1]), digit(x, 3).flatten()].view(x.shape[:2])
x.scatter(-1, digit(x, 3)[..., None], 7.0) + x.scatter_add(-1, digit(x, 3)[..., None], x[..., :1]) + torch.bucketize(x, torch.tensor([-1.0, 0.5]).to(x))
x * torch.arange(x.shape[1], device=x.device)[:, None] + torch.tensor([1.0, 2.0]).to(x)[:, None, None]
x * table(x).repeat(3, 1)[torch.arange(x.shape[1])] + x[torch.arange(2)[:, None], torch.arange(x.shape[1]), digit(x, 3)][..., None]
x @ torch.linalg.matrix_exp(table(x)[:3]) + torch.special.i0(table(x))[digit(x, 20)]
prl.normal_log_prob(x.detach(), x.detach().flip(-1) / 2, x.detach().sigmoid(), event_dims=1)
D.MultivariateNormal(x.sin(), square(x)).log_prob(x) + D.MultivariateNormal(x, precision_matrix=torch.eye(3).to(x) + 0.5).log_prob(x.cos())
D.StudentT(x.abs() + 2, x, 1.5).log_prob(x.cos()) + D.Beta(x.exp(), 2.0).log_prob(x.sigmoid()) + D.Gumbel(x, 2.0).log_prob(x.sin())
D.Categorical(logits=x).log_prob(digit(x, 3)) + D.Dirichlet(x.exp()).log_prob(x.sin().softmax(-1))
D.Bernoulli(logits=x).log_prob((x.flip(-1) > 0).to(x)) + D.Poisson(x.exp()).log_prob(x.detach().abs().floor())
""".strip().splitlines()  # noqa: E501


class Applied:
    """Keeps f(scale · x) beside each particle, and adds its sine to the log-weight."""

    def __init__(self, function, scale):
        self.function, self.scale = function, scale

    def initial(self):
        return D.Independent(D.Normal(torch.zeros_like(self.scale).detach(), 1.0), 1)

    def transition(self, t, x):
        return x

    def weigh(self, t, x, y):
        result = self.function(x * self.scale)
        return (x, result), (result.to(x.dtype) / 9).sin().reshape(*x.shape[:2], -1).mean(-1)


def check_expression(expression, dtype, device="cpu"):
    scale = torch.tensor([1.0, 1.1, 0.9], dtype=dtype, device=device, requires_grad=True)
    model = Applied(eval(f"lambda x: {expression}"), scale)
    torch.manual_seed(0)
    run = smc.ParticleFilter(model, 45, batch_shape=(2,), compile=True).run(torch.zeros(1, 1, device=device))
    x, result = run.state.filtered_particles
    (_, expected), log_weights = model.weigh(0, x.detach(), None)
    tolerance = 1e-10 if dtype is torch.float64 else 2e-4
    torch.testing.assert_close(result, expected, rtol=tolerance, atol=tolerance)
    exact = log_weights.logsumexp(-1).double() - math.log(45)
    torch.testing.assert_close(run.log_likelihood, exact, rtol=tolerance, atol=tolerance)
    assert run.log_likelihood.requires_grad == exact.requires_grad
    if exact.requires_grad:
        gradients = [
            torch.autograd.grad(each[0] - 2 * each[1], scale) for each in (run.log_likelihood, exact)
        ]
        torch.testing.assert_close(*gradients, rtol=20 * tolerance, atol=20 * tolerance)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("expression", EXPRESSIONS, ids=range(len(EXPRESSIONS)))
def test_an_operator_has_torchs_value_and_gradient(expression, dtype, monkeypatch):
    # Without this, a jump would send the gradient to the eager filter, which refuses it.
    monkeypatch.setattr(smc.rules.Rules, "_watch", lambda *_: None)
    check_expression(expression, dtype)


def test_the_table_and_the_interpreter_have_the_same_operations():
    special = {"time", "position", "particle", "load", "accumulate", "check"}
    assert {row.instruction or name for name, row in OPERATIONS.items()} | set(DRAWS) | special == set(
        _cpu.operations
    )


class Mapped:
    def __init__(self, function):
        self.function = function

    def initial(self):
        raise NotImplementedError

    def transition(self, t, x):
        return x[0], x[1], self.function(x[0], x[1])

    def weigh(self, t, x, y):
        return torch.zeros_like(x[0])


FUNCTIONS = "exp expm1 log log1p sqrt tanh sin cos lgamma erf erfc erfinv floor round abs sigmoid"


def check_functions(dtype, device="cpu"):
    limits, generator = torch.finfo(dtype), torch.Generator().manual_seed(0)
    special = torch.tensor(
        [0, 0.5, 1, 1.5, 2, 2.5, 88, 100, 709, 2**23 + 1, limits.max, math.inf, math.nan], dtype=dtype
    )
    sizes = torch.cat(
        [torch.logspace(-30, 30, 601), torch.linspace(0, 10, 999), torch.linspace(10, 800, 999)]
    ).to(dtype)
    special, sizes = torch.cat([special, -special]), torch.cat([sizes, -sizes])
    first = torch.cat([sizes, special.repeat(len(special))])
    second = torch.cat(
        [sizes[torch.randperm(len(sizes), generator=generator)], special.repeat_interleave(len(special))]
    )
    first, second = first.to(device), second.to(device)
    zeros, indices = torch.zeros_like(first), torch.arange(len(first), device=device)

    def stacked(a, b):
        binary = [torch.atan2(a, b), a**b, a.maximum(b), a.minimum(b)]
        return torch.stack([getattr(a, name)() for name in FUNCTIONS.split()] + binary, -1)

    particles = first, second, stacked(first, second)
    state = smc.State(0, zeros[0], particles, zeros, particles, zeros, zeros[0], indices, indices)
    result = smc.ParticleFilter(Mapped(stacked), len(first), compile=True).run(1, state).state.particles[2]
    exact = stacked(first.double(), second.double()).to(dtype)
    for name, got, wanted in zip(
        [*FUNCTIONS.split(), "atan2", "pow", "max", "min"], result.T, exact.T, strict=True
    ):
        ulps = 800 if name == "pow" else 8
        floor = {"lgamma": 64 * limits.eps, "sin": limits.eps, "cos": limits.eps}.get(name, 4 * limits.tiny)
        torch.testing.assert_close(
            got,
            wanted,
            rtol=ulps * limits.eps,
            atol=floor,
            equal_nan=True,
            msg=lambda m, name=name: f"{name}: {m}",
        )


@pytest.mark.parametrize("instruction_set", cpu.INSTRUCTION_SETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_functions_are_accurate_on_the_whole_line(dtype, instruction_set, monkeypatch):
    monkeypatch.setattr(cpu, "kernels", getattr(_cpu, instruction_set))
    check_functions(dtype)


class Drawn:
    def __init__(self, draw):
        self.draw = draw

    def initial(self):
        return 0.0

    def transition(self, t, x):
        return self.draw(x * 0 + 1)

    def weigh(self, t, x, y):
        return torch.zeros(x.shape[:1], device=y.device)


LAWS = {
    "torch.randn_like(one)": stats.norm(),
    "torch.normal(2 * one, 3.0)": stats.norm(2, 3),
    "D.Normal(one, 2 * one).sample()": stats.norm(1, 2),
    "torch.empty_like(one).uniform_(-1, 3)": stats.uniform(-1, 4),
    "torch.empty_like(one).log_normal_(0.5, 2)": stats.lognorm(2, scale=math.exp(0.5)),
    "D.Exponential(3 * one)": stats.expon(scale=1 / 3),
    "D.Cauchy(one, 2.0)": stats.cauchy(1, 2),
    "D.Laplace(one, 2.0)": stats.laplace(1, 2),
    "D.Gamma(0.4 * one, 2.0)": stats.gamma(0.4, scale=0.5),
    "D.Beta(0.3 * one, 2.0)": stats.beta(0.3, 2),
    "D.StudentT(3 * one)": stats.t(3),
    "D.Weibull(2 * one, 1.5)": stats.weibull_min(1.5, scale=2),
    "D.Poisson(40 * one)": stats.poisson(40),
    "prl.poisson(2.5 * one)": stats.poisson(2.5),
    "D.Binomial(30 * one, 0.3 * one).sample()": stats.binom(30, 0.3),
    "D.NegativeBinomial(4 * one, 0.6 * one)": stats.nbinom(4, 0.4),
    "D.Bernoulli(0.2 * one)": stats.bernoulli(0.2),
    "D.Geometric(0.3 * one)": stats.geom(0.3, loc=-1),
    "torch.empty_like(one).geometric_(0.3)": stats.geom(0.3),
    "torch.randint_like(one, -2, 5)": stats.randint(-2, 5),
    "D.Categorical(torch.stack([one * 0, one, 2 * one, one, one * 0], -1)).sample().float()": stats.binom(
        2, 0.5, loc=1
    ),
    "D.Multinomial(5, torch.stack([one, 3 * one], -1)).sample()[..., 0]": stats.binom(5, 0.25),
}


def check_law(expression, count, device="cpu"):
    torch.manual_seed(1)
    particle_filter = smc.ParticleFilter(Drawn(eval(f"lambda one: {expression}")), count, compile=True)
    draws = (
        particle_filter.run(torch.zeros(3, device=device), history=True).history.particles[1:].double().cpu()
    )
    law, values = LAWS[expression], draws.flatten().numpy()
    levels = law.cdf(values)
    if hasattr(law, "pmf"):
        levels = levels - law.pmf(values) * torch.rand(len(values)).numpy()
    assert stats.kstest(levels, "uniform").pvalue > 1e-3
    for pair in draws, (draws[0, 1:], draws[0, :-1]), (draws[0, 16:], draws[0, :-16]):
        assert stats.spearmanr(*pair).pvalue > 1e-4


@pytest.mark.parametrize("expression", LAWS)
def test_draws_have_their_law_and_are_independent(expression):
    check_law(expression, 20_000)
