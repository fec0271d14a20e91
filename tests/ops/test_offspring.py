from collections import Counter

import pytest
import torch
from hypothesis import given, strategies
from oracles import close, leaves, take

import particlerl as prl

rows = strategies.integers(1, 20).flatmap(
    lambda count: strategies.lists(strategies.integers(0, count - 1), min_size=count, max_size=count)
)


@given(row=rows)
def test_survivors_stay_in_place_and_counts_are_kept(row):
    counts = Counter(row)
    assert prl.offspring(torch.tensor(row)).tolist() == [counts[k] for k in range(len(row))]
    spare = iter(sorted((counts - Counter(set(row))).elements()))
    expected = [k if counts[k] else next(spare) for k in range(len(row))]
    assert prl.keep_survivors(torch.tensor(row)).tolist() == expected


def test_batches_and_other_numbers_of_particles(backend):
    ancestors = backend(torch.tensor([[[2, 2, 0]], [[1, 1, 1]]]))
    assert prl.offspring(ancestors, 4).tolist() == [[[1, 0, 2, 0]], [[0, 3, 0, 0]]]
    assert prl.keep_survivors(ancestors).tolist() == [[[0, 2, 2]], [[1, 1, 1]]]
    assert prl.keep_survivors(ancestors[:0]).shape == (0, 1, 3)


@pytest.mark.parametrize("index", [-1, 3])
@pytest.mark.parametrize("op", [prl.offspring, prl.keep_survivors, lambda a: prl.gather_(torch.zeros(3), a)])
def test_a_wrong_index_fails(op, index):
    with pytest.raises(RuntimeError, match="out of bounds"):
        op(torch.tensor([0, 1, index]))


@pytest.mark.parametrize("width", [3, 9000], ids=["small", "large"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.float8_e4m3fn], ids=str)
def test_in_place_equals_a_copy(backend, width, dtype):
    ancestors = prl.keep_survivors(torch.randint(6, (2, 6)))
    original = torch.randn(2, 6, width).clamp(min=0).to(dtype)
    state = {"x": backend(original.clone()), "nothing": None}
    assert prl.gather_(state, backend(ancestors)) is state
    close(state["x"].float(), take(original.float(), ancestors))


VIEWS = {
    "whole": lambda cache: cache,
    "filled_so_far": lambda cache: cache[..., :2, :],
    "strided": lambda cache: cache[..., 1::2],
    "transposed": lambda cache: cache.mT,
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize(("dtype", "dim"), [(torch.bfloat16, 2), (torch.complex128, -3)], ids=str)
def test_a_view_of_a_cache_is_written_and_nothing_else(on, view, dtype, dim):
    ancestors, cache = (
        prl.keep_survivors(prl.resample(on(torch.randn(2, 300)))),
        torch.randn(2, 2, 300, 3, 5).to(dtype),
    )
    expected, cache = cache.clone(), on(cache)
    view(expected).copy_(torch.stack([take(layer, ancestors.cpu()) for layer in view(expected)]))
    prl.gather_(view(cache), ancestors, dim=dim)
    assert cache.cpu().equal(expected)


def test_autograd_notices_a_write_to_what_it_saved(backend):
    x, (scale,) = backend(torch.randn(3)), leaves(backend(torch.ones(3)))
    loss = (x * scale).sum()
    prl.gather_(x, backend(torch.tensor([0, 0, 2])))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_gradients_flow_through_an_in_place_gather():
    (x,) = leaves(torch.randn(4, 2))
    prl.gather_(x.clone(), torch.tensor([0, 0, 2, 0])).sum().backward()
    assert x.grad[:, 0].tolist() == [3, 0, 1, 0]


@pytest.mark.parametrize(
    ("match", "other", "ancestors", "dim"),
    [
        ("keep_survivors", None, torch.tensor([0, 0, 1]), None),
        ("keep_survivors", None, torch.tensor([1, 0, 2]), None),
        ("ancestors", None, torch.tensor([0.0, 0, 2]), None),
        (r"particles\[0\]", None, torch.tensor([0, 0]), None),
        (r"particles\[0\].*dim 1", None, torch.tensor([0, 0, 2]), 1),
        (r"particles\[0\].*dim -3", None, torch.tensor([0, 0, 2]), -3),
        (r"particles\[1\]", 3, torch.tensor([0, 0, 2]), None),
        (r"particles\[1\] is a leaf", torch.zeros(3, requires_grad=True), torch.tensor([0, 0, 2]), None),
        (r"particles\[1\] is expanded", torch.zeros(3, 1).expand(3, 2), torch.tensor([0, 0, 2]), None),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(match, other, ancestors, dim):
    x = torch.arange(3)
    with pytest.raises((TypeError, ValueError), match=match):
        prl.gather_((x, other), ancestors, dim=dim)
    assert x.tolist() == [0, 1, 2]


def test_a_leaf_that_records_a_gradient_is_not_read_back_from_a_device():
    x = torch.empty(2, 5, 3, device="meta", requires_grad=True)
    prl.gather_(x * 2, torch.empty(2, 5, dtype=torch.int64, device="meta")).sum().backward()
    assert x.grad.shape == x.shape
