import math

import pytest
import torch
from hypothesis import given, strategies
from oracles import (
    DTYPES,
    INF,
    KINDS,
    NAN,
    assert_inverts_cdf,
    log_weight_rows,
    log_weights,
    offspring,
    weights,
)
from scipy import stats

import particlerl as prl

methods = pytest.mark.parametrize("method", prl.METHODS)
ORDERED = ("systematic", "stratified", "multinomial_sorted")


def uniforms_for(method, rows, num_samples, dtype=torch.float32):
    return torch.rand((rows,) if method == "systematic" else (rows, num_samples), dtype=dtype)


def check_against_definition(ancestors, log_w, method, uniforms):
    w, u, num_samples = weights(log_w), uniforms.double(), ancestors.shape[-1]
    slots = torch.arange(num_samples)
    if method != "residual":
        probes = {
            "systematic": lambda: (slots + u[:, None]) / num_samples,
            "stratified": lambda: (slots + u) / num_samples,
            "multinomial": lambda: u,
            "multinomial_sorted": lambda: u.sort().values,
        }[method]()
        return assert_inverts_cdf(ancestors, w, probes)
    assert (w.gather(-1, ancestors.cpu()) > 0).all()
    for row, expected, row_u in zip(ancestors.cpu(), w * num_samples, u, strict=True):
        copies = (expected * (1 - 4e-6)).floor().long()
        assert (offspring(row, len(expected)) >= copies).all()
        if (copies == (expected * (1 + 4e-6)).floor()).all():  # otherwise rounding decides the split
            certain = int(copies.sum())
            assert row[:certain].equal(torch.repeat_interleave(copies))
            remainders = expected - copies
            slack = 2e-6 * num_samples / max(num_samples - certain, 1)
            assert_inverts_cdf(row[certain:], remainders / remainders.sum(), row_u[certain:], slack)
    return None


@methods
@pytest.mark.parametrize("kind", KINDS)
def test_ancestors_invert_the_cdf(on, count, method, kind):
    for num_samples, dtype in (
        (count, torch.float32),
        (count // 7 + 2, torch.float64),
        (3 * count, torch.float32),
    ):
        log_w, uniforms = log_weights(kind, 2, count, dtype), uniforms_for(method, 2, num_samples, dtype)
        ancestors = prl.resample(on(log_w), num_samples, method=method, uniforms=on(uniforms))
        assert (ancestors.shape, ancestors.dtype) == ((2, num_samples), torch.int64)
        check_against_definition(ancestors, log_w, method, uniforms)


@methods
@given(
    row=log_weight_rows,
    num_samples=strategies.integers(1, 50),
    edge=strategies.sampled_from([None, 0, 1 - 2**-53]),
)
def test_any_row_inverts_the_cdf(on, method, row, num_samples, edge):
    log_w, uniforms = torch.tensor([row]), uniforms_for(method, 1, num_samples, torch.float64)
    if edge is not None:
        uniforms.fill_(edge)
    ancestors = prl.resample(on(log_w), num_samples, method=method, uniforms=on(uniforms))
    check_against_definition(ancestors, log_w, method, uniforms)


@methods
@pytest.mark.parametrize("kind", ["gaussian", "dead_stretches"])
def test_seeded_draws_match_the_reference(on, count, method, kind):
    log_w = on(log_weights(kind, 3, count))
    torch.manual_seed(5)
    ancestors = prl.resample(log_w, method=method)
    torch.manual_seed(5)
    with prl.use_backend("reference"):
        expected = prl.resample(log_w, method=method)
    assert (log_w.gather(-1, ancestors) > -INF).all()
    if method in ORDERED:
        assert (ancestors.diff() >= 0).all()
    if method == "multinomial_sorted":  # back ends draw their spacings differently; Kolmogorov's test instead
        gap = (offspring(ancestors, count) / count - weights(log_w)).cumsum(-1).abs().max()
        assert gap * math.sqrt(count) < 2.5
    else:
        assert (ancestors != expected).float().mean() < 0.01


@methods
def test_mean_offspring_is_proportional_to_weight(on, method):
    rows = int(min(4000, on.max_elements // 100))
    w = torch.tensor([0.1, 0.2, 0.3, 0.4])
    counts = offspring(prl.resample(on(w.log().expand(rows, 4)), method=method), 4).double()
    assert ((counts.mean(0) - 4 * w).abs() < 4 / math.sqrt(rows)).all()
    if method == "residual":
        assert (counts >= torch.tensor([0, 0, 1, 1])).all()


@pytest.mark.parametrize("method", ["multinomial", "multinomial_sorted"])
def test_multinomial_counts_have_the_right_spread(on, method):
    count = on.count("several_tiles")
    log_w = torch.randn(2, count) / 2
    counts = offspring(prl.resample(on(log_w), 20 * count, method=method), count)
    assert not counts[0].equal(counts[1])
    for row, w in zip(counts, weights(log_w), strict=True):
        assert 1e-4 < stats.chisquare(row, 20 * count * w).pvalue < 1 - 1e-4


def test_multinomial_is_in_draw_order(on):
    rows = int(min(4000, on.max_elements // 100))
    first = prl.resample(on(torch.zeros(rows, 2)), method="multinomial")[:, 0]
    assert abs((first == 0).float().mean() - 0.5) < 2 / math.sqrt(rows)


@pytest.mark.parametrize("kind", KINDS)
def test_systematic_counts_are_within_one(on, count, kind):
    log_w = log_weights(kind, 2, count)
    expected = 5 * count * weights(log_w)
    counts = offspring(prl.resample(on(log_w), 5 * count), count)
    assert ((counts - expected).abs() < 1 + 2**-18 * expected).all()


@given(
    count=strategies.integers(19, 200) | strategies.integers(2040, 2120),
    num_samples=strategies.integers(1, 300) | strategies.integers(4090, 4100),
    share=strategies.sampled_from([0.02, 0.5, 1]),
)
def test_live_particles_of_equal_weight_take_their_turns(on, count, num_samples, share):
    live = torch.cat([torch.arange(count)[torch.rand(count) < share], torch.randint(count, (1,))]).unique()
    log_w = torch.full((count,), -INF).index_fill(0, live, 0)
    u = torch.rand((), dtype=torch.float64)
    probes = (torch.arange(num_samples, dtype=u.dtype) + u) * len(live) / num_samples
    ancestors = prl.resample(on(log_w), num_samples, uniforms=on(u)).cpu()
    clear = (probes - probes.round()).abs() > 1e-6
    assert ancestors[clear].equal(live[probes.long()][clear])


def systematic(on, log_w, u, num_samples=None):
    return prl.resample(on(log_w), num_samples, uniforms=on(torch.tensor(u))).tolist()


def test_a_probe_of_zero_skips_a_dead_first_particle(on):
    assert systematic(on, torch.tensor([0, 0.5, 0.5]).log(), 0.0) == [1, 1, 2]


def test_weights_that_fall_short_of_one_stay_in_range(on):
    assert set(systematic(on, torch.tensor([0.5, 0.4999999]).log(), 0.9999999)) <= {0, 1}


def test_equal_weights_and_the_largest_uniform_give_the_identity(on):
    assert systematic(on, torch.zeros(1024), 1 - 2**-24) == list(range(1024))
    largest = on(torch.tensor(1 - 2**-53, dtype=torch.float64))
    assert prl.resample(on(torch.zeros(1024)), uniforms=largest).tolist() == list(range(1024))


@methods
@pytest.mark.parametrize("u", [torch.tensor(1 - 2**-24), torch.tensor(1 - 2**-53, dtype=torch.float64)])
def test_a_probe_just_under_one_skips_a_dead_last_particle(on, method, u):
    uniforms = on(u if method == "systematic" else u.expand(6))
    assert (
        prl.resample(on(torch.tensor([0, -1, -2, -3, -4, -INF])), method=method, uniforms=uniforms)[-1] == 4
    )


@methods
def test_no_dead_pick_among_many(on, method):
    on.needs(2**18)
    log_w = on(log_weights("half_dead", 1, 2**18)[0])
    assert (log_w[prl.resample(log_w, method=method)] > -INF).all()


def test_more_equal_weights_than_float32_can_count(backend):
    backend.needs(count := 2**24 + 1)
    assert prl.resample(backend(torch.zeros(count))).cpu().equal(torch.arange(count))


def test_multinomial_reaches_the_second_half_of_2_to_the_24(backend):
    backend.needs(count := 2**24)
    log_w = torch.zeros(count)
    log_w[: count // 2] = math.log(2)
    ancestors = prl.resample(backend(log_w), 10**6, method="multinomial")
    assert abs((ancestors >= count // 2).float().mean() - 1 / 3) < 2e-3
    assert abs((ancestors % 2).float().mean() - 1 / 2) < 2e-3


def test_a_long_light_tail_keeps_its_share(on):
    on.needs(count := 10**7 + 1)
    log_w = torch.full((count,), -24.0)
    log_w[0] = 0
    counts = torch.bincount(prl.resample(on(log_w)), minlength=count)
    expected = count / (1 + 1e7 * math.exp(-24))
    assert abs(int(counts[0]) - expected) < 1 + 2**-18 * expected
    assert counts[1:].max() == 1


@pytest.mark.parametrize(
    ("count", "dtype"), [(41, torch.float32), (49, torch.float64), (4999, torch.float32)]
)
def test_residual_keeps_equal_weights_in_place(on, count, dtype):
    log_w = torch.full((count,), -math.log(count), dtype=dtype)
    assert prl.resample(on(log_w), method="residual").tolist() == list(range(count))


@methods
@pytest.mark.parametrize(("shape", "num_samples"), [((0, 128), 64), ((2, 0, 5), 5), ((3, 5), 0)])
def test_empty_shapes(on, method, shape, num_samples):
    assert prl.resample(on(torch.zeros(shape)), num_samples, method=method).shape == (
        *shape[:-1],
        num_samples,
    )


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
def test_half_precision(on, dtype):
    log_w, uniforms = log_weights("half_dead", 2, 300, dtype), (torch.rand(2, 300) / 2).to(dtype)
    ancestors = prl.resample(on(log_w), method="stratified", uniforms=on(uniforms))
    check_against_definition(ancestors, log_w, "stratified", uniforms)


@pytest.mark.parametrize(("poison", "cause"), [(NAN, "NaN"), (INF, r"\+inf"), (-INF, "no mass")])
def test_a_bad_row_is_named(on, poison, cause):
    on.needs_value_errors()
    log_w = torch.full((2, 3, 5), -INF)
    log_w[..., 4] = 0
    log_w[1, 1:, 4] = poison
    with pytest.raises(ValueError, match=rf"row \(1, 1\) of log_weights.*{cause}"):
        prl.resample(log_w)


@methods
def test_unchecked_bad_rows_get_the_identity(on, count, method):
    log_w = log_weights("one_hot", 4, count)
    log_w[0], log_w[1, 0], log_w[2, -1] = -INF, NAN, INF
    ancestors = prl.resample(on(log_w), count + 2, method=method, check=False).cpu()
    assert (ancestors[:3] == torch.arange(count + 2).clamp(max=count - 1)).all()
    assert (ancestors[3] == log_w[3].argmax()).all()


@pytest.mark.parametrize("u", [1.0, -0.1, NAN])
def test_uniforms_outside_their_range_are_refused(on, u):
    on.needs_value_errors()
    with pytest.raises(ValueError, match=r"uniforms must lie in \[0, 1\)"):
        prl.resample(torch.zeros(2, 4), uniforms=torch.tensor([0.5, u]))


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"method": "metropolis"}, "method"),
        ({"num_samples": -1}, "num_samples"),
        ({"num_samples": 2.5}, "num_samples"),
        ({"uniforms": torch.zeros(2, 4)}, "uniforms"),
        ({"uniforms": torch.zeros(2), "method": "stratified"}, "uniforms"),
        ({"uniforms": torch.zeros(2, dtype=torch.int64)}, "uniforms"),
        ({"uniforms": torch.zeros(2, device="meta")}, "uniforms"),
        ({"uniforms": torch.zeros(2), "generator": torch.Generator()}, "generator"),
    ],
)
def test_bad_arguments_are_named(arguments, name):
    with pytest.raises((TypeError, ValueError), match=name):
        prl.resample(torch.zeros(2, 4), **arguments)
