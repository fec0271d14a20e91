import pytest
import torch
from hypothesis import given, strategies
from oracles import DTYPES, close, doubles, gradients, leaves, take

import particlerl as prl


def ancestors_of(order, rows, count, num_samples):
    ancestors = torch.randint(count, (rows, num_samples))
    if order == "all_equal":
        return ancestors[:, :1].repeat(1, num_samples)
    if order == "few":
        ancestors = ancestors.gather(1, ancestors % min(3, num_samples))
    return ancestors if order == "random" else ancestors.sort().values


def check(on, particles, ancestors):
    (source,) = leaves(on(particles))
    (wide,) = doubles(particles)
    gathered = prl.gather(source, on(ancestors))
    assert gathered.cpu().equal(take(particles, ancestors))
    close(*gradients([gathered], source), *gradients([take(wide, ancestors)], wide))


@pytest.mark.parametrize("order", ["random", "sorted", "few", "all_equal"])
@pytest.mark.parametrize("event", [(), (3,), (4, 4), (21,)], ids=str)
def test_values_and_gradients(on, count, order, event):
    check(on, torch.randn(1, count, *event), ancestors_of(order, 1, count, count + 5))


@pytest.mark.parametrize("order", ["random", "sorted"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("count", "width"), [(5, 9001), (100, 8200), (2500, 2), (2500, 17)])
def test_dtypes_and_wide_particles(on, order, dtype, count, width):
    on.needs(count * width)
    check(on, torch.randn(2, count, width).to(dtype), ancestors_of(order, 2, count, count))


@given(
    batch=strategies.lists(strategies.integers(0, 3), max_size=3),
    count=strategies.integers(1, 9),
    num_samples=strategies.integers(0, 9),
    event=strategies.lists(strategies.integers(0, 9), max_size=2),
)
def test_any_shape(on, batch, count, num_samples, event):
    check(on, torch.randn(*batch, count, *event), torch.randint(count, (*batch, num_samples)))


def test_every_particle_size_in_bytes(on):
    ancestors = torch.randint(7, (2, 9))
    for size in [*range(1, 20), 31, 32, 33, 63, 64, 65, 128, 129, 200]:
        particles = torch.randint(256, (2, 7, size), dtype=torch.uint8)
        assert prl.gather(on(particles), on(ancestors)).cpu().equal(take(particles, ancestors))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_1024_copies_of_one_particle(on, dtype):
    (particles,) = leaves(on(torch.randn(1024).to(dtype)))
    prl.gather(particles, on(torch.zeros(1024, dtype=torch.int64))).sum().backward()
    assert particles.grad.tolist() == [1024] + [0] * 1023


@pytest.mark.parametrize("ordered", [True, False])
def test_long_sums_keep_their_precision(on, ordered):
    on.needs(slots := 2**20)
    ancestors = torch.zeros(slots, dtype=torch.int64)
    ancestors[-1 if ordered else 0] = 1
    (particles,) = leaves(on(torch.zeros(2)))
    (grad,) = torch.autograd.grad(
        prl.gather(particles, on(ancestors)), particles, on(torch.full((slots,), 0.1))
    )
    close(grad, [0.1 * (slots - 1), 0.1], scale=10)


def test_pytrees_of_any_dtype(on):
    ancestors = torch.randint(5, (2, 7))
    position, phase = leaves(on(torch.randn(2, 5, 3)), on(torch.randn(2, 5, dtype=torch.complex64)))
    flags, constant = on(torch.rand(2, 5) < 0.5), on(torch.randn(2, 5))
    result = prl.gather({"x": position, "rest": (flags, None, [phase.conj(), constant])}, on(ancestors))
    new_flags, nothing, (new_phase, new_constant) = result["rest"]
    assert nothing is None
    assert not new_constant.requires_grad
    for new, old in (result["x"], position), (new_flags, flags), (new_phase, phase.conj()):
        assert new.equal(take(old, on(ancestors)))
    (actual,) = torch.autograd.grad(new_phase.imag.square().sum(), phase)
    (expected,) = torch.autograd.grad(take(phase.conj(), on(ancestors)).imag.square().sum(), phase)
    torch.testing.assert_close(actual, expected)
    assert prl.gather(None, ancestors) is None


@pytest.mark.parametrize("index", [-1, 4, 2**40, -(2**63)])
@pytest.mark.parametrize("width", [0, 1, 40])
def test_a_wrong_index_fails(on, index, width):
    on.needs_value_errors()
    with pytest.raises(RuntimeError, match=f"index {index} is out of bounds"):
        prl.gather(torch.zeros(2, 4, width), torch.tensor([[0, index], [1, 2]]))


@pytest.mark.parametrize(
    ("particles", "ancestors", "message"),
    [
        (torch.zeros(4), torch.zeros(2), "ancestors must be an int64"),
        (torch.zeros(4), torch.tensor(0), "ancestors must have shape"),
        (
            torch.zeros(1, 4),
            torch.zeros(2, 4, dtype=torch.int64),
            r"particles must have shape \[2, 4, \.\.\.\]",
        ),
        (
            {"a": torch.zeros(4), "b": [torch.zeros(5)]},
            torch.tensor([0]),
            r"particles\['b'\]\[0\] must have shape",
        ),
        ({"a": 1.0}, torch.tensor([0]), r"particles\['a'\] must be a tensor"),
        ([torch.zeros(4, device="meta")], torch.tensor([0]), r"particles\[0\] is on meta"),
    ],
)
def test_bad_arguments_are_named(particles, ancestors, message):
    with pytest.raises((TypeError, ValueError), match=message):
        prl.gather(particles, ancestors)


class Cache:
    """Shaped like a cache of `transformers`, or one of its layers."""

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def reorder_cache(self, _):
        raise AssertionError("it would write to its input")


@pytest.mark.parametrize("batch", [(), (2,)])
def test_caches_are_gathered_and_strings_pass_through(backend, batch):
    (keys,) = leaves(backend(torch.randn(*batch, 4, 2, 3)))
    layers = [Cache(keys=keys.flatten(0, len(batch)), length=backend(torch.tensor([3]))), Cache(keys=None)]
    state = {"cache": Cache(layers=layers, window=7, kind=Cache), "prompt": "Once", "tags": ("a", "b")}
    ancestors = backend(torch.randint(4, (*batch, 6)))
    out = prl.step(state, backend(torch.randn(*batch, 4)), num_samples=3)
    for new, picks in (prl.gather(state, ancestors), ancestors), (out.particles, out.ancestors):
        assert (new["prompt"], new["tags"], new["cache"].window) == ("Once", ("a", "b"), 7)
        layer, expected = new["cache"].layers[0], take(keys, picks).flatten(0, len(batch))
        assert layer.keys.equal(expected)
        close(*gradients([layer.keys], [keys]), *gradients([expected], [keys]))
        layer.length += 1
    assert (layers[0].length, layers[0].keys.numel()) == (3, keys.numel())
    cache = Cache(keys=keys.detach().flatten(0, len(batch)).clone())
    prl.gather_((cache, "Once"), ancestors.new_zeros(*batch, 4))
    assert cache.keys.equal(keys[..., :1, :, :].expand_as(keys).flatten(0, len(batch)))


def test_what_would_not_follow_its_particle_is_refused():
    x, ancestors = torch.zeros(3, 2), torch.tensor([0, 0])
    with pytest.raises(TypeError, match=r"particles\['text'\] holds a string for each particle"):
        prl.gather({"x": x, "text": ["a", "b", "c"]}, ancestors)
    with pytest.raises(ValueError, match=r"particles\[1\] must have shape \[3, ...\], not \[2, 3\]"):
        prl.gather((x, Cache(keys=x.T)), ancestors)
    with pytest.raises(TypeError, match="cache"):
        prl.weighted_mean(Cache(keys=x), x[:, 0])
