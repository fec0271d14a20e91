import math

import numpy as np
import pytest
import torch
from hypothesis import given, strategies
from oracles import INF, NAN, close, doubles, gradients, leaves, log_weights, weights

import particlerl as prl

LEVELS = [0, 0.1, 0.25, 0.5, 0.7, 1]
SUMMARIES = [prl.weighted_mean, prl.weighted_variance, lambda x, log_w: prl.weighted_quantile(x, log_w, 0.5)]


@pytest.mark.parametrize("width", [1, 3, 16, 83])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_moments_and_their_gradients_match_float64(on, count, width, dtype):
    rows, count = (2, count) if count * width < 10**5 else (1, count // 4)
    tensors = torch.randn(rows, count, width, dtype=dtype), log_weights("half_dead", rows, count).to(dtype)
    inputs, (x, log_w) = leaves(*map(on, tensors)), doubles(*tensors)
    mean = torch.einsum("bk,bkd->bd", log_w.softmax(-1), x)
    expected = mean, torch.einsum("bk,bkd->bd", log_w.softmax(-1), x**2) - mean**2
    actual = prl.weighted_mean(*inputs), prl.weighted_variance(*inputs)
    pairs = (*actual, *gradients(actual, inputs)), (*expected, *gradients(expected, (x, log_w)))
    for result, value in zip(*pairs, strict=True):
        close(result, value, scale=5)


def test_quantiles_match_numpy(backend):
    x, log_w = torch.randn(2, 9, 3), log_weights("half_dead", 2, 9)
    w = weights(log_w)[..., None].expand_as(x).numpy()
    expected = np.quantile(x.numpy(), LEVELS, axis=1, weights=w, method="inverted_cdf")
    close(prl.weighted_quantile(backend(x), backend(log_w), LEVELS), expected)
    close(prl.weighted_quantile(backend(x), backend(log_w), LEVELS[2]), expected[2])


@given(
    count=strategies.integers(1, 3000),
    distinct=strategies.sampled_from([1, 3, 10**6]),
    order=strategies.sampled_from(["shuffled", "rising", "falling"]),
    levels=strategies.lists(strategies.floats(0, 1), max_size=40),
    dtype=strategies.sampled_from([torch.float32, torch.float64]),
)
def test_quantiles_of_tied_and_ordered_values_match_numpy(count, distinct, order, levels, dtype):
    x, log_w = torch.randint(distinct, (3, count, 2)).to(dtype), torch.randn(3, count, dtype=dtype)
    x = x if order == "shuffled" else x.sort(1, descending=order == "falling").values
    w, actual = weights(log_w)[..., None].expand_as(x).numpy(), prl.weighted_quantile(x, log_w, levels)
    assert actual.shape == (len(levels), 3, 2)
    for level, found in zip(levels, actual.numpy(), strict=True):
        around = np.clip([level - 1e-6, level + 1e-6], 0, 1)
        low, high = np.quantile(x.numpy(), around, axis=1, weights=w, method="inverted_cdf")
        assert ((low <= found) & (found <= high)).all()


def test_the_gradient_of_a_quantile_goes_to_its_particle(backend):
    x, log_w = leaves(backend(torch.tensor([[5.0, -INF], [1, 7], [3, INF]])), backend(torch.zeros(3)))
    quantiles = prl.weighted_quantile(x, log_w, [0.5, 0.6, 0])
    assert quantiles.tolist() == [[3, 7], [3, 7], [1, -INF]]
    close(torch.autograd.grad(quantiles.sum(), x)[0], [[0, 1], [1, 2], [2, 0]])


def test_each_call_of_vmap_may_have_its_own_level():
    x, log_w, levels = torch.randn(2, 9, 3), torch.randn(2, 9), torch.tensor([0.1, 0.5, 0.9])
    each = torch.vmap(lambda q: prl.weighted_quantile(x, log_w, q))(levels)
    assert each.equal(prl.weighted_quantile(x, log_w, levels))


def test_quantiles_under_transforms():
    x, log_w = torch.randn(2, 9, 3), log_weights("half_dead", 2, 9)
    expected = SUMMARIES[2](x, log_w)
    assert torch.vmap(SUMMARIES[2])(x, log_w).equal(expected)
    assert torch.compile(SUMMARIES[2], fullgraph=True, backend="aot_eager")(x, log_w).equal(expected)


@given(count=strategies.integers(1, 200))
def test_equal_weights_give_the_order_statistics(count):
    levels = [k / count for k in range(1, count + 1)]
    assert prl.weighted_quantile(torch.randperm(count), torch.zeros(count), levels).tolist() == list(
        range(count)
    )


def test_a_level_in_float32_keeps_its_tie():
    levels = torch.arange(1, 11) / 10
    assert prl.weighted_quantile(torch.arange(10), torch.zeros(10), levels).tolist() == list(range(10))


@pytest.mark.parametrize("event", [(), (3,)])
def test_a_large_offset_costs_no_accuracy(event):
    x, log_w = 1e4 + torch.randn(300_000, *event), torch.randn(300_000)
    mean = weights(log_w) @ x.double()
    assert abs(prl.weighted_mean(x, log_w) - mean).max() < 3e-3
    assert abs(prl.weighted_variance(x, log_w) - weights(log_w) @ (x.double() - mean) ** 2).max() < 1e-4


@pytest.mark.parametrize(("summary", "expected"), list(zip(SUMMARIES, [2, 1, 1], strict=True)))
def test_dead_particles_count_for_nothing_and_bad_rows_give_nan(backend, summary, expected):
    x = torch.tensor([[NAN, 1, 3, -INF], [1, 2, 3, 4], [1, 2, 3, 4], [1, 2, 3, 4], [NAN, 2, 3, 4]])
    log_w = torch.tensor([[-INF, 0, 0, -INF], [-INF] * 4, [NAN, 0, 0, 0], [INF, 0, 0, 0], [0] * 4])
    inputs = leaves(backend(x), backend(log_w))
    result = summary(*inputs)
    close(result, [expected, NAN, NAN, NAN, NAN])
    for grad in torch.autograd.grad(result[:2].sum(), inputs, materialize_grads=True):
        assert grad[0].isfinite().all()
        assert (grad[:2][log_w[:2] == -INF] == 0).all()


@pytest.mark.parametrize("summary", SUMMARIES[:2])
@pytest.mark.parametrize("event", [(), (2,)])
def test_a_moment_that_is_not_used_passes_on_no_nan(on, summary, event):
    x, log_w = torch.randn(3, 4, *event), torch.randn(3, 4)
    x[1, 0], log_w[2, 0] = INF, NAN
    inputs = leaves(on(x), on(log_w))
    assert all((grad[1:] == 0).all() for grad in torch.autograd.grad(summary(*inputs)[0].sum(), inputs))


def test_a_rare_event_keeps_its_probability(on):
    mean = prl.weighted_mean(on(torch.tensor([0, 1])), on(torch.tensor([0.0, -70])))
    assert mean.log().item() == pytest.approx(-70)


@pytest.mark.parametrize("summary", SUMMARIES)
def test_pytrees_dtypes_and_empty_batches(summary):
    x, log_w = torch.rand(2, 5) < 0.5, torch.randn(2, 5).bfloat16()
    with torch.autocast("cpu"):
        out = summary({"flag": x, "half": x.half(), "wide": x.double(), "nothing": None}, log_w)
    assert [out[key].dtype for key in ("flag", "half", "wide")] == [torch.float32] * 2 + [torch.float64]
    assert out["nothing"] is None
    close(out["flag"], out["wide"])
    assert summary(torch.zeros(0, 5, 2), torch.zeros(0, 5)).shape == (0, 2)
    assert summary(torch.zeros(2, 5, 0), log_w).shape == (2, 0)
    with pytest.raises(ValueError, match="particles"):
        summary(torch.zeros(5), log_w)


@pytest.mark.parametrize("q", [50, -0.1, NAN, [[0.5]]])
def test_a_bad_level_is_named(q):
    with pytest.raises(ValueError, match="q must"):
        prl.weighted_quantile(torch.zeros(3), torch.zeros(3), q)


@pytest.mark.parametrize("event", [(), (3,)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_moments_overflow_only_if_their_value_does(on, event, dtype):
    most = torch.finfo(dtype).max
    root = math.sqrt(most)

    def moment(function, values, log_w):
        values = torch.tensor(values, dtype=dtype).view(-1, *[1] * len(event)).expand(-1, *event)
        inputs = leaves(on(values), on(torch.tensor(log_w, dtype=dtype)))
        result = function(*inputs).flatten()[-1]
        grads = torch.autograd.grad(result, inputs)
        assert grads[0].isfinite().all()
        return result.item(), grads[1][-1].item()

    assert moment(prl.weighted_mean, [most / 2] * 64, [0] * 64)[0] == pytest.approx(most / 2, rel=1e-6)
    assert moment(prl.weighted_variance, [-root / 2, root / 2] * 50, [0] * 100)[0] == pytest.approx(most / 4)
    rare = math.exp(-23) * 100 * most
    assert moment(prl.weighted_variance, [0, 10 * root], [0, -23]) == pytest.approx((rare, rare), rel=1e-5)
    rare = math.exp(-23) * 1.5 * most
    expected = -0.75 * most, rare
    assert moment(prl.weighted_mean, [-0.75 * most, 0.75 * most], [0, -23]) == pytest.approx(
        expected, rel=1e-5
    )


@pytest.mark.parametrize("event", [(), (3,), (2, 2)])
def test_covariance_matches_numpy(backend, event):
    log_w, x = log_weights("half_dead", 2, 40), 1000 + torch.randn(2, 40, *event)
    inputs = leaves(backend(x.masked_fill(log_w.isinf()[(..., *[None] * len(event))], NAN)), backend(log_w))
    with torch.autocast(backend.device, torch.bfloat16):
        actual = prl.weighted_covariance({"x": inputs[0]}, inputs[1])["x"]
    rows = zip(x.double().reshape(2, 40, -1), weights(log_w), strict=True)
    close(actual, np.reshape([np.cov(row.T, aweights=w, bias=True) for row, w in rows], (2, *event, *event)))
    assert all(grad.isfinite().all() for grad in gradients([actual], inputs))


@pytest.mark.parametrize("period", [math.tau, 360])
def test_the_circular_mean_wraps(backend, period):
    x = torch.tensor([[0.95, 0.15, NAN], [0.4, -0.5, 1], [7.25, 0, 0]]) * period
    inputs = leaves(backend(x), backend(torch.tensor([[0, 0, -INF], [2, 2, -INF], [0, -INF, -INF]])))
    mean = prl.weighted_circular_mean(*inputs, period=period)
    close(mean, [0.05 * period, 0.45 * period, 0.25 * period])
    close(torch.autograd.grad(mean.sum(), inputs[0])[0], [[0.5, 0.5, 0], [0.5, 0.5, 0], [1, 0, 0]])
    with pytest.raises(ValueError, match="period"):
        prl.weighted_circular_mean(*inputs, period=0)


@pytest.mark.parametrize("summary", [prl.weighted_covariance, prl.weighted_circular_mean])
def test_gradients_and_bad_rows_of_the_composite_summaries(summary):
    x, log_w = doubles(torch.randn(4, 5, 2), torch.randn(4, 5))
    assert torch.autograd.gradcheck(summary, (x, log_w))
    close(torch.vmap(summary)(x, log_w), summary(x, log_w))
    result = summary(x, log_w + torch.tensor([[0], [-INF], [INF], [NAN]]))
    assert result[1:].isnan().all()
    close(result[0], summary(x[0], log_w[0]))


def test_a_quantile_sends_nothing_from_the_host(monkeypatch):
    """Meta tensors stand in for a device's: reading one back raises, and a copy to one is refused here."""
    to = torch.Tensor.to

    def on_one_device(tensor, *args, **kwargs):
        result = to(tensor, *args, **kwargs)
        assert result.device == tensor.device
        return result

    monkeypatch.setattr(torch.Tensor, "to", on_one_device)
    x = torch.empty(3, 7, device="meta")
    assert prl.weighted_quantile(x, x, 0.5).shape == (3,)
    assert prl.weighted_quantile(x, x, torch.tensor([0.1, 0.9])).shape == (2, 3)
