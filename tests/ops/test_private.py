"""What the package needs of each of torch's private names, so that a change in torch fails here first."""

from collections import namedtuple

import pytest
import torch
from scipy import stats
from torch.autograd import forward_ad

from particlerl.ops import private


class Calls(private.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **kwargs or {})


def test_pytrees():
    tree = {"a": [1, namedtuple("Pair", "x y")(2, None)]}
    leaves, spec = private.tree_flatten(tree)
    assert leaves == [1, 2, None]
    assert private.tree_unflatten(leaves, spec) == tree
    assert private.tree_map(str, tree) == {"a": ["1", ("2", "None")]}
    assert private.pytree.keystr(private.pytree.tree_flatten_with_path(tree)[0][1][0]) == "['a'][1].x"


def test_any_requires_grad():
    others = torch.ones(2), None, 1.0, "text"
    assert private.any_requires_grad(*others, torch.ones(2, requires_grad=True))
    assert not private.any_requires_grad(*others)


def test_dispatch_modes():
    x = torch.ones(2)
    with Calls() as calls:
        x.exp()
        assert private.dispatch_modes() == 1
    assert calls.seen == [torch.ops.aten.exp.default]
    assert private.dispatch_modes() == 0


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, torch.func.functionalize])
def test_transforms_active(transform):
    assert transform(lambda x: x.sum() * private.transforms_active())(torch.ones(2)).all()
    assert not private.transforms_active()


def test_tangents():
    class Inside(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * private.tangents_enabled()

    assert not private.in_dual_level()
    with forward_ad.dual_level():
        assert private.in_dual_level() and private.tangents_enabled()
        assert Inside.apply(torch.ones(())) == 0


def test_below_autograd_and_sequence_number():
    x, before = torch.ones(2, requires_grad=True), private.sequence_number()
    with private.below_autograd():
        assert not x.exp().requires_grad
    assert private.sequence_number() == before
    x.exp()
    assert private.sequence_number() > before


def test_unwrap_if_dead():
    kept = []
    torch.func.grad(lambda x: kept.append(x * 2) or x)(torch.ones(()))
    assert private.unwrap_if_dead(kept[0]).untyped_storage().nbytes() == 4


def test_assert_async():
    private.assert_async(torch.tensor(True), "never")
    with pytest.raises(RuntimeError, match="the cause"):
        private.assert_async(torch.tensor(False), "the cause")


def test_the_gamma_draw_and_its_gradient():
    concentration = torch.tensor([0.5, 3.0, 40.0], dtype=torch.float64)
    torch.manual_seed(0)
    draws = private.standard_gamma(concentration)
    torch.manual_seed(0)
    assert draws.equal(torch.distributions.Gamma(concentration, 1.0).sample())
    level = stats.gamma.cdf(draws, concentration)
    slope = (stats.gamma.ppf(level, concentration + 1e-6) - draws.numpy()) / 1e-6
    assert private.standard_gamma_grad(concentration, draws).numpy() == pytest.approx(slope, rel=2e-3)


def test_empty_on_cpu():
    with torch.device("meta"):
        made = private.empty_on_cpu((2, 3), (3, 1), torch.int64)
    assert (made.shape, made.stride(), made.dtype, made.is_cpu) == ((2, 3), (3, 1), torch.int64, True)
    assert made.resize_(100).untyped_storage().nbytes() == 800


def test_base_of():
    x = torch.ones(4)
    assert private.base_of(x) is x
    assert private.base_of(x[1:][1:]) is x


def test_storage_users():
    storage = torch.ones(4).untyped_storage()
    assert private.storage_users(storage) == 1
    view = torch.empty(0).set_(storage).detach()
    assert private.storage_users(storage) == 2
    del view
    assert private.storage_users(storage) == 1


def test_a_hook_can_run_its_node_again():
    x, before, found = torch.zeros((), requires_grad=True), private.sequence_number(), []
    y = x.exp()
    assert before <= private.node_number(y.grad_fn) < private.sequence_number()
    y.grad_fn.register_hook(lambda results, given: found.append(private.current_node()(3 * given[0])))
    y.backward()
    assert found == [3]


@pytest.mark.parametrize("default", [False, True])
def test_validates(default):
    torch.distributions.Distribution.set_default_validate_args(default)
    assert private.validates() is default


def test_is_lazy_zero():
    x, seen = torch.ones(2, requires_grad=True), []
    x.register_hook(lambda grad: seen.append(private.is_lazy_zero(grad)))
    x.sgn().sum().backward()
    assert seen == [True]
    assert not private.is_lazy_zero(torch.zeros(2))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_empty_on_gpu_and_raw_stream():
    made = private.empty_on_gpu((2, 3), (3, 1), torch.int64)
    assert (made.shape, made.stride(), made.dtype, made.is_cuda) == ((2, 3), (3, 1), torch.int64, True)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert private.raw_stream(made.get_device()) == stream.cuda_stream
