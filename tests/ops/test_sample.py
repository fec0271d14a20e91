"""The binomial, Poisson and gamma samplers, against SciPy's distribution functions."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies
from oracles import INF, NAN, close
from scipy import stats
from torch.utils.checkpoint import checkpoint

import particlerl as prl
from particlerl.ops.backends.reference_sample import INVERTED_BELOW, try_count

LAWS = {"binomial": stats.binom, "poisson": stats.poisson, "gamma": stats.gamma}
CASES = [
    *[("binomial", n, p) for n, p in [(1, 0.3), (10, 0.9), (47, 0.5), (48, 0.5), (762, 0.01), (762, 0.2)]],
    *[("binomial", 1e9, p) for p in (2e-9, 2.5e-8, 0.4, 1 - 1e-7)],
    ("binomial", 2.0**52, 0.5),
    *[("poisson", rate) for rate in (1e-3, 1.5, 23.9, 24.0, 300.5, 1e9)],
    *[("gamma", concentration) for concentration in (0.1, 0.9, 1.0, 2.5, 120.0, 1e7)],
]
laws = pytest.mark.parametrize("law", LAWS)


def parameters_of(law, *shape, dtype=torch.float32):
    """Neighbours differ by orders of magnitude, so that a vector mixes the algorithms."""
    sizes = (9 * torch.rand(shape, dtype=dtype) - 2).exp()
    return [sizes.round(), torch.rand(shape, dtype=dtype)] if law == "binomial" else [sizes]


def draw(law, *parameters, seed=0, **options):
    device = parameters[0].device
    return getattr(prl, law)(*parameters, generator=torch.Generator(device).manual_seed(seed), **options)


def assert_follows(draws, exact):
    """A G-test on bins that halve towards both ends, down to about ten draws."""
    tails = 0.5 ** np.arange(5, math.log2(len(draws) / 10))
    levels = np.r_[tails, np.arange(1, 16) / 16, 1 - tails]
    huge = exact.std() > 1e6  # SciPy's quantiles fail there
    edges = np.floor(stats.norm(exact.mean(), exact.std()).ppf(levels)) if huge else exact.ppf(levels)
    edges = np.unique(edges[(edges < exact.support()[1]) & ((edges == 0) | (edges > 1e-36))])
    expected = len(draws) * np.diff(np.r_[0, exact.cdf(edges), 1])
    seen = np.bincount(np.searchsorted(edges, draws.cpu().double().numpy()), minlength=len(expected))
    assert stats.power_divergence(seen + 1e-9, expected + 1e-9, lambda_=0).pvalue > 1e-5


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_law_and_its_tails(backend, case):
    law, *parameters = case
    size = 10_000 if backend.backend == "reference" else 1_000_000
    backend.needs(size)  # without a GPU, its kernels are only compared with the reference
    for dtype in (torch.float32, torch.float64)[law != "gamma" :]:
        tensors = [backend(torch.tensor(x, dtype=dtype)) for x in parameters]
        assert_follows(draw(law, *tensors, shape=[size]), LAWS[law](*[x.item() for x in tensors]))


@pytest.mark.parametrize("p", [0, 1e-7, 0.01, 0.2, 0.4, 0.5])
@pytest.mark.parametrize("mean", [INVERTED_BELOW, 24.3, 24.5, 24.9, 31.6, 100.2, 1e4, 1e8])
def test_rejection_accepts_in_proportion_to_the_exact_mass(mean, p):
    """No sampling: bisection finds the chance to accept at each u, which must be below 1 everywhere."""
    count = math.ceil(mean / p) if p else None
    exact = stats.binom(count, p) if p else stats.poisson(mean)
    u = torch.linspace(1e-3, 1 - 1e-3, 4001, dtype=torch.float64)
    parameters = [None if x is None else u.new_tensor(x) for x in (exact.mean(), p, count)]
    assert (try_count(u, u.new_ones(()), *parameters) == -1).all()
    k, low, step = try_count(u, u.new_zeros(()), *parameters), torch.full_like(u, -64), 32
    while step > 1e-9:
        low, step = low + step * (try_count(u, (low + step).exp(), *parameters) >= 0), step / 2
    b = 1.15 + 2.53 * exact.std()
    slope = (0.0248 * b + 0.01 * p - 0.0873) / (0.5 - (u - 0.5).abs()) ** 2 + b  # of k in u
    mass, expected = (low.exp() / slope * (1.128 + 1.5 / b)).numpy(), exact.pmf(k)
    assert mass == pytest.approx(expected, rel=2e-6 if mean > 1e6 else 1e-8, abs=2e-14)


@laws
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_back_ends_agree_draw_by_draw(on, law, dtype):
    parameters = [on(x) for x in parameters_of(law, 3, 1031, dtype=dtype)]
    actual = draw(law, *parameters)
    with prl.use_backend("reference"):
        expected = draw(law, *parameters)
    assert actual.dtype == dtype
    rtol = 0 if law != "gamma" else 2e-4 if dtype is torch.float32 else 1e-11
    assert (~actual.isclose(expected, rtol, 1e-36)).sum() <= (law == "gamma" and dtype is torch.float32) * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_edges(on, dtype):
    def check(law, *rows):
        *parameters, expected = on(torch.tensor(rows * 5, dtype=dtype)).T
        torch.testing.assert_close(draw(law, *parameters), expected, rtol=1e-6, atol=0, equal_nan=True)

    most, tiny = torch.finfo(dtype).max, torch.finfo(dtype).tiny
    certain = (0, 0.3, 0), (0, 1, 0), (7, 0, 0), (7, 1, 7), (1e9, 0, 0), (1e9, 1, 1e9), (1e9, 1e-30, 0)
    invalid = (-1, 0.5), (2.5, 0.5), (INF, 0.5), (NAN, 0.5), (3, -0.1), (3, 1.1), (3, NAN), (0, NAN)
    check("binomial", *certain, (most, 0.25, most / 4), *[(*row, NAN) for row in invalid])
    for law in "poisson", "gamma":
        check(
            law, (0, 0), (-0.0, 0), (1e30, 1e30), (most, most), (INF, INF), (-1, NAN), (-INF, NAN), (NAN, NAN)
        )
    check("poisson", (tiny, 0))
    check("gamma", (1e-30, tiny))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(strategies.floats(0, allow_infinity=False), strategies.floats(0, 1))
def test_any_parameters_give_draws_in_the_support(size, p):
    size = torch.full((300,), size, dtype=torch.float64)
    for draws, top in (prl.binomial(size.floor(), p), size), (prl.poisson(size), INF):
        assert ((draws >= 0) & (draws <= top) & (draws.frac() == 0)).all()
    assert ((prl.gamma(size) > 0) == (size > 0)).all()


@laws
def test_neighbours_and_tries_are_independent(law):
    parameters = [
        torch.tensor(x) for x in {"binomial": (60.0, 0.5), "poisson": (30.0,), "gamma": (0.7,)}[law]
    ]
    draws = draw(law, *parameters, shape=[400_000])
    for lag in 1, 2, 3, 8, 256:
        assert torch.corrcoef(torch.stack([draws[lag:], draws[:-lag]]))[0, 1].abs() < 0.007


LAYOUTS = {
    "number": lambda x: x[0, 0, 0],
    "rows": lambda x: x[:, :1, :1],
    "columns": lambda x: x[0, 0],
    "transposed": lambda x: x.transpose(0, 1),
    "negated": lambda x: torch._neg_view(-x)[..., :1],
    "half": lambda x: x.bfloat16(),
}


@laws
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_and_thread_count_gives_the_same_bits(backend, law, layout):
    shape = 3, 3, 1500 if backend.backend == "cpu" else 37
    parameters = [layout(backend(x)) for x in parameters_of(law, *shape)]
    expected, before = (
        draw(law, *[(x.expand(shape) * 1).float().contiguous() for x in parameters]),
        torch.get_num_threads(),
    )
    try:
        for threads in 1, 3:
            torch.set_num_threads(threads)
            assert draw(law, *parameters, shape=shape).equal(expected)
    finally:
        torch.set_num_threads(before)


def test_shapes_and_dtypes(backend):
    ones = backend(torch.ones(3, 1))
    assert prl.binomial(5, ones.expand(3, 4)).shape == prl.gamma(ones, backend(torch.ones(4))).shape == (3, 4)
    assert prl.poisson(ones[:0]).shape == (0, 1)
    assert prl.poisson(ones[0, 0]).shape == ()
    assert prl.binomial(5, ones).dtype == prl.poisson(ones.half()).dtype == torch.float32
    assert (prl.binomial(2**24 + 1, ones) == 2**24 + 1).all()
    assert (prl.binomial(ones.long() * (2**40 + 1), ones).long() == 2**40 + 1).all()


def test_errors_name_the_argument():
    with pytest.raises(TypeError, match="probability must be a tensor or a number"):
        prl.binomial(3, [0.5])
    with pytest.raises(TypeError, match="rate must be real"):
        prl.poisson(torch.ones(2) * 1j)
    with pytest.raises(ValueError, match=r"count \[2\], probability \[3\] together"):
        prl.binomial(torch.ones(2), torch.ones(3))
    with pytest.raises(ValueError, match=r"rate \[2\] to shape \[3\]"):
        prl.poisson(torch.ones(2), shape=[3])
    with pytest.raises(ValueError, match="rate is on meta"):
        prl.gamma(torch.ones(2), torch.ones(2, device="meta"))
    assert prl.gamma(1.0, torch.tensor([0.0, -1.0])).isnan().all()


@laws
def test_seeds_and_vmap(backend, law):
    function, parameters = getattr(prl, law), [backend(x).expand(4, 50) for x in parameters_of(law, 50)]
    assert not draw(law, *parameters).equal(draw(law, *parameters, seed=1))
    torch.manual_seed(3)
    alone = function(*[x[0] for x in parameters])
    torch.manual_seed(3)
    assert (torch.vmap(function, randomness="same")(*parameters) == alone).all()
    assert len(torch.vmap(function, randomness="different")(*parameters).unique(dim=0)) == 4
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(function)(*parameters)


def test_the_gradient_of_gamma_holds_the_quantile_fixed(backend):
    concentration = backend(torch.tensor([0.4, 2.0, 90.0, 0, NAN], dtype=torch.float64)).requires_grad_()
    rate = backend(torch.full((5,), 2.0)).requires_grad_()
    draws = draw("gamma", concentration, rate)
    grads = torch.autograd.grad(draws[:4].sum(), [concentration, rate])
    a, x = concentration.detach().cpu()[:3].numpy(), draws.detach().cpu()[:3].numpy()
    slope = (stats.gamma.ppf(stats.gamma.cdf(2 * x, a), a + 1e-6) / 2 - x) / 1e-6
    assert grads[0].tolist() == pytest.approx([*slope, 0, 0], rel=2e-3)
    assert grads[1][:4].tolist() == pytest.approx([*-x / 2, 0], rel=1e-6)
    assert not prl.poisson(rate).requires_grad


def test_the_compiler_transforms_and_checkpoints_repeat_the_eager_draws():
    def everything(x):
        return prl.gamma(x, 2.0) * (prl.poisson(x, shape=(2, *x.shape)) + prl.binomial(100, x / 50))

    def run(function):
        torch.manual_seed(0)
        result = function(x)
        return result, *torch.autograd.grad(result.sum(), x)

    x = (1 + 40 * torch.rand(30)).requires_grad_()
    expected = run(everything)
    compiled = torch.compile(everything, fullgraph=True, backend="aot_eager", dynamic=True)
    for function in compiled, lambda x: checkpoint(everything, x, use_reentrant=False):
        for a, b in zip(run(function), expected, strict=True):
            close(a, b)
    torch.manual_seed(0)
    close(torch.func.grad(lambda x: everything(x).sum())(x), expected[1])
    for law, parameters in ("gamma", [x]), ("binomial", [x.detach().round(), x.detach() / 50]):
        torch.library.opcheck(torch.ops.particlerl.sample.default, (law, torch.tensor(5), parameters))
