import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from oracles import INF, NAN, log_weight_rows

import particlerl as prl

METHODS = ("systematic", "multinomial")
WEIGHTS = np.array([0.1, 0.5, 0, 0.4])


def unconditional_law(method):
    """Exact, since the weights are tenths."""
    cdf, grid, count = WEIGHTS.cumsum(), (np.arange(10) + 0.5) / 10, len(WEIGHTS)
    if method == "multinomial":
        return Counter(tuple(cdf.searchsorted(u)) for u in itertools.product(grid, repeat=count))
    draws = [cdf.searchsorted((np.arange(count) + u) / count) for u in grid]
    return Counter(tuple(np.roll(draw, shift)) for draw in draws for shift in range(count))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("slot", [None, 0, 2])
@pytest.mark.parametrize("reference", [0, 1, 3])
def test_the_law_is_the_unconditional_one_given_the_reference(method, slot, reference):
    size = 10 if method == "multinomial" else 200
    u = (torch.arange(size, dtype=torch.float64) + 0.5) / size
    u = torch.cartesian_prod(u, u, u, u) if method == "multinomial" else u
    log_w = torch.tensor(WEIGHTS).log().expand(len(u), 4)
    ancestors = prl.conditional_resample(log_w, reference, slot=slot, method=method, uniforms=u)
    actual = {draw: n / len(u) for draw, n in Counter(map(tuple, ancestors.tolist())).items()}
    place = reference if slot is None else slot
    given = Counter({draw: n for draw, n in unconditional_law(method).items() if draw[place] == reference})
    assert actual == pytest.approx({draw: n / given.total() for draw, n in given.items()})


@pytest.mark.parametrize("method", METHODS)
def test_conditional_smc_leaves_the_posterior_over_paths_invariant(method):
    chains, count = 100_000, 3
    potentials = torch.tensor([[1.0, 6], [5, 1], [1, 3]])
    move = torch.tensor([[0.8, 0.2], [0.3, 0.7]])
    states, times = torch.cartesian_prod(*[torch.arange(2)] * 3), torch.arange(3)
    posterior = potentials[times, states].prod(-1) * move[states[:, :-1], states[:, 1:]].prod(-1)
    posterior /= posterior.sum()

    kept = states[torch.multinomial(posterior, chains, replacement=True)].T
    chance, particles, ancestors = 0.5, [], []
    for t in range(3):
        x = (torch.rand(chains, count) < chance).long()
        x[:, 0] = kept[t]
        log_w = potentials[t, x].log()
        particles.append(x)
        ancestors.append(prl.conditional_resample(log_w, method=method) if t < 2 else prl.resample(log_w, 1))
        chance = move[x.gather(1, ancestors[-1]), 1]
    paths = prl.trace_paths(particles, ancestors)[..., 0]
    frequencies = (4 * paths[0] + 2 * paths[1] + paths[2]).bincount() / chains
    assert (paths != kept).any(0).float().mean() > 0.3
    assert ((frequencies - posterior).abs() < 4 * (posterior / chains).sqrt()).all()


@pytest.mark.parametrize("method", METHODS)
@given(row=log_weight_rows)
def test_the_least_likely_particle_survives_and_the_dead_do_not(method, row):
    log_w = torch.tensor(row)
    reference = log_w.where(log_w > -INF, INF).argmin()
    ancestors = prl.conditional_resample(log_w, reference, method=method)
    assert ancestors[reference] == reference
    assert (log_w[ancestors] > -INF).all()


@pytest.mark.parametrize("method", METHODS)
def test_each_row_may_have_its_own_reference_and_slot(backend, method):
    log_w = backend(torch.tensor([[[0, -99, -99]], [[-99, -99, 0]]]).bfloat16())
    reference, slot = backend(torch.tensor([[[1], [0]], [[2], [1]]]))
    generator = torch.Generator(backend.device).manual_seed(0)
    ancestors = prl.conditional_resample(log_w, reference, slot=slot, method=method, generator=generator)
    assert ancestors.tolist() == [[[0, 0, 1]], [[2, 0, 2]]]
    assert prl.conditional_resample(log_w[:0], method=method).shape == (0, 1, 3)


def test_it_compiles_and_maps():
    log_w, u = torch.randn(3, 5), torch.rand(3)

    def call(log_w, u):
        return prl.conditional_resample(log_w, 2, uniforms=u)

    assert torch.compile(call, fullgraph=True, backend="aot_eager")(log_w, u).equal(call(log_w, u))
    assert torch.vmap(call)(log_w, u).equal(call(log_w, u))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("match", "options"),
    [
        ("reference has weight zero", {"log_weights": torch.tensor([-INF, 0])}),
        ("row 1 .* NaN", {"log_weights": torch.tensor([[0, 0], [0, NAN]])}),
        ("row 0 .* no mass", {"log_weights": torch.tensor([-INF, -INF])}),
        ("reference", {"reference": 3}),
        ("reference", {"reference": torch.tensor([0, -1])}),
        ("reference", {"reference": torch.tensor([0])}),
        ("slot", {"slot": torch.zeros(2)}),
        ("method", {"method": "stratified"}),
        ("uniforms", {"uniforms": torch.ones(2)}),
    ],
)
def test_bad_arguments_are_named(method, match, options):
    with pytest.raises((TypeError, ValueError), match=match):
        prl.conditional_resample(**{"log_weights": torch.zeros(2, 3), "method": method, **options})
