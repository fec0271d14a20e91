"""What holds for every op alike."""

import functools

import pytest
import torch
from oracles import close, gradients, leaves
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import particlerl as prl


def some_ancestors(x):
    return (torch.arange(x.shape[-1], device=x.device) ** 2 % x.shape[-1]).expand(x.shape)


def stepping(x, y, gradient="drop", method="systematic"):
    uniforms = x.new_full(x.shape[:-1] if method == "systematic" else x.shape, 0.3125)
    out = prl.step(
        {"y": y[..., None] * 2}, x, y, gradient=gradient, method=method, ess_threshold=1, uniforms=uniforms
    )
    return out.particles["y"], *out[1:5]


# Each takes two tensors of one shape [..., K], and returns differentiable tensors.
OPS = {
    "normalize": lambda x, y: (*prl.normalize(x), *prl.normalize(y)),
    "gather": lambda x, y: prl.gather((x, y), some_ancestors(x)),
    "step": stepping,
    "step_stop_gradient": functools.partial(stepping, gradient="stop_gradient", method="multinomial"),
    "normal": lambda x, y: (prl.normal_log_prob(x, y, y.flatten()[0] ** 2 + 1, event_dims=1),),
    "bernoulli": lambda x, y: (prl.bernoulli_log_prob(x[..., :1] ** 2 / 64, y, event_dims=1),),
    "moments": lambda x, y: (prl.weighted_mean(x, y), prl.weighted_variance(torch.stack([x, y], -1), x)),
    "quantile": lambda x, y: (prl.weighted_quantile(torch.stack([x, y], -1), x.detach() * 0, 0.4),),
    "proposal": lambda x, y: prl.sample_proposal(x, y * y + 1, y, 2.0, noise=x),
}
ops = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


def inputs_on(target, *shape, dtype=torch.float32):
    return leaves(*target(torch.randn(2, *shape, dtype=dtype)))


def run(op, inputs):
    results = op(*inputs)
    return *results, *gradients(results, inputs)


def all_close(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        close(a, b, scale=10)


def loss_of(op):
    return lambda x, y: sum(result.sin().sum() for result in op(x, y))


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def random_filter(method, x, y, generator=None):
    z, log_ratio = prl.sample_proposal(x[..., None], 1.0, y[..., None], 1.5, generator=generator)
    out = prl.step(z, y, log_ratio, method=method, ess_threshold=1, generator=generator)
    return *out[:5], prl.gather(x, prl.resample(y, method=method, generator=generator))


RANDOM_OPS = {method: functools.partial(random_filter, method) for method in prl.METHODS}


@pytest.mark.parametrize("op", (OPS | RANDOM_OPS).values(), ids=OPS | RANDOM_OPS)
@pytest.mark.parametrize("rows", [1, 3, 200])
def test_the_same_bits_whatever_the_thread_count(on, op, rows, set_threads):
    inputs = inputs_on(on, rows, on.count("threads") // (100 if rows == 200 else 1) + 1)
    on.needs(inputs[0].numel())
    set_threads(1)
    with Recorder() as recorder:  # torch's own ops between ours may depend on the threads
        run(op, inputs)
    assert recorder.calls
    for threads in 2, 3:
        set_threads(threads)
        for function, args, expected in recorder.calls:
            assert all(a.equal(b) for a, b in zip(function(*args), expected, strict=True))


class Recorder(TorchDispatchMode):
    """Notes each call of one of our registered ops."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **kwargs or {})
        if function.namespace == "particlerl":
            arguments = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, args)
            self.calls.append((function, arguments, [result.clone() for result in results]))
        return results


@pytest.mark.parametrize("method", prl.METHODS)
def test_seeds_and_generators(backend, method):
    inputs = inputs_on(backend, 2, 50)

    def seeded(seed):
        torch.manual_seed(seed)
        return random_filter(method, *inputs)[0]

    def generated(seed):
        return random_filter(method, *inputs, torch.Generator(backend.device).manual_seed(seed))[0]

    for draw in seeded, generated:
        assert draw(1).equal(draw(1))
        assert not draw(1).equal(draw(2))
    rows = prl.resample(inputs[0][0].expand(9, 50), method=method)
    assert len(rows.unique(dim=0)) > 1


LAYOUTS = {
    "transposed": lambda x: x.permute(2, 1, 0),
    "sliced": lambda x: x[1:, ::2, 1::2],
    "expanded_rows": lambda x: x[:1].expand(3, -1, -1),
    "expanded_particles": lambda x: x[..., :1].expand(-1, -1, 6),
    "negated_view": lambda x: torch._neg_view(x),
    "no_batch": lambda x: x[0, 0],
}


@ops
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_strides_and_inputs_are_left_alone(on, op, layout):
    inputs = inputs_on(on, 5, 4, 7)
    before = [x.detach().clone() for x in inputs]
    actual = run(lambda x, y: op(layout(x), layout(y)), inputs)
    all_close(
        actual, run(lambda x, y: op((layout(x) * 1).contiguous(), (layout(y) * 1).contiguous()), inputs)
    )
    assert all(x.equal(original) for x, original in zip(inputs, before, strict=True))


@ops
def test_upstream_gradients_of_stride_zero(on, op):
    inputs = inputs_on(on, 3, 6)
    actual = torch.autograd.grad(sum(result.sum() for result in op(*inputs)), inputs)
    results = op(*inputs)
    all_close(actual, torch.autograd.grad(results, inputs, [torch.ones_like(result) for result in results]))


@ops
def test_upstream_gradients_of_lazy_zeros(backend, op):
    inputs = inputs_on(backend, 3, 6)
    grads = torch.autograd.grad(sum(result.sgn().sum() for result in op(*inputs)), inputs)
    assert all((grad == 0).all() for grad in grads)


@ops
def test_autocast_changes_nothing(backend, op):
    inputs = inputs_on(backend, 3, 6)
    with torch.autocast(backend.device, torch.bfloat16):
        results = op(*inputs)
    assert all(a.equal(b) and a.dtype == torch.float32 for a, b in zip(results, op(*inputs), strict=True))


@pytest.mark.parametrize("name", [name for name in OPS if name != "step_stop_gradient"])
def test_gradcheck(backend, name):
    assert torch.autograd.gradcheck(OPS[name], inputs_on(backend, 2, 4, dtype=torch.float64), fast_mode=True)


@pytest.mark.parametrize("op", [*OPS.values(), RANDOM_OPS["residual"]], ids=[*OPS, "random"])
def test_opcheck(backend, op):
    with Recorder() as recorder:
        run(op, inputs_on(backend, 2, 5))
    assert recorder.calls
    for function, args, _ in recorder.calls:
        if "backward" not in str(function):
            args = torch.utils._pytree.tree_map_only(
                torch.Tensor, lambda x: x.clone().requires_grad_(x.is_floating_point()), args
            )
        checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
        if backend.backend == "cpu":  # tracing sees only the fakes, which all back ends share
            checks.append("test_aot_dispatch_dynamic")
        torch.library.opcheck(function, args, test_utils=checks)


@ops
def test_func_grad_vjp_and_jacrev(backend, op):
    inputs, loss = inputs_on(backend, 2, 5), loss_of(op)
    expected = torch.autograd.grad(loss(*inputs), inputs)
    plain = [x.detach() for x in inputs]
    all_close(torch.func.grad(loss, (0, 1))(*plain), expected)
    all_close(torch.func.jacrev(loss, (0, 1))(*plain), expected)
    value, pull_back = torch.func.vjp(loss, *plain)
    with torch.no_grad():
        all_close(pull_back(torch.ones_like(value)), expected)


@ops
@pytest.mark.parametrize("in_dims", [(0, 0), (None, 2), (1, None)])
def test_vmap_matches_a_loop(backend, op, in_dims):
    inputs = [x[0] if dim is None else x for x, dim in zip(inputs_on(backend, 3, 3, 3), in_dims, strict=True)]

    def looped(function):
        def each(*tensors):
            slices = [
                [x] * 3 if dim is None else x.unbind(dim) for x, dim in zip(tensors, in_dims, strict=True)
            ]
            return [torch.stack(results) for results in zip(*map(function, *slices), strict=True)]

        return each

    all_close(run(torch.vmap(op, in_dims), inputs), run(looped(op), inputs))
    per_sample = torch.func.grad(loss_of(op), (0, 1))
    all_close(torch.vmap(per_sample, in_dims)(*inputs), looped(per_sample)(*inputs))


@pytest.mark.parametrize("method", prl.METHODS)
@pytest.mark.parametrize("use_step", [False, True])
def test_vmap_honours_randomness(backend, method, use_step):
    def draw(log_w):
        return (
            prl.step(None, log_w, method=method, ess_threshold=1).ancestors
            if use_step
            else prl.resample(log_w, method=method)
        )

    log_w = backend(torch.randn(2, 40)).expand(6, 2, 40)
    assert len(torch.vmap(draw, randomness="same")(log_w).unique(dim=0)) == 1
    assert len(torch.vmap(draw, randomness="different")(log_w).unique(dim=0)) > 1
    assert len(torch.vmap(lambda _: draw(log_w[0]), randomness="different")(log_w).unique(dim=0)) > 1
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(draw)(log_w)


@ops
def test_second_derivatives_and_tangents_raise(backend, op):
    x, y = (tensor.detach() for tensor in inputs_on(backend, 4))
    loss = functools.partial(loss_of(op), x)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.functional.hessian(loss, y)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.func.jacrev(torch.func.grad(loss))(y)
    with pytest.raises(NotImplementedError, match="jvp"):
        torch.func.hessian(loss)(y)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        loss(forward_ad.make_dual(y, torch.ones_like(y)))


def test_the_hessian_of_log_sum_is_not_silently_zero(backend):
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.functional.hessian(lambda x: prl.normalize(x).log_sum, backend(torch.randn(3)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_draws(backend, reentrant):
    def gradients_through(wrap):
        torch.manual_seed(2)
        inputs = inputs_on(backend, 2, 30)
        loss_of(wrap(RANDOM_OPS["stratified"]))(*inputs).backward()
        return [x.grad for x in inputs]

    actual = gradients_through(lambda op: functools.partial(checkpoint, op, use_reentrant=reentrant))
    all_close(actual, gradients_through(lambda op: op))


def test_compile_without_graph_breaks(backend):
    def everything(x, y):
        return [result for op in OPS.values() for result in op(x, y)]

    torch.compiler.reset()
    compiled = torch.compile(everything, fullgraph=True, backend="aot_eager", dynamic=True)
    for shape in (3, 6), (4, 9):
        inputs = inputs_on(backend, *shape)
        all_close(run(compiled, inputs), run(everything, inputs))


def test_compile_of_a_transform():
    x, y = torch.randn(2, 3, 2, 5)
    per_sample = torch.vmap(torch.func.grad(loss_of(stepping), (0, 1)))
    all_close(torch.compile(per_sample, fullgraph=True, backend="aot_eager")(x, y), per_sample(x, y))


def test_inductor_keeps_two_draws_apart():
    def twice(log_w):
        out = prl.step(None, log_w, method="multinomial")
        return (
            out.ancestors,
            prl.resample(log_w, method="multinomial"),
            prl.resample(log_w, method="multinomial"),
        )

    compiled, log_w = torch.compile(twice, fullgraph=True), 3 * torch.randn(100)
    assert len(torch.stack([*compiled(log_w), *compiled(log_w)]).unique(dim=0)) == 6


def test_backward_runs_on_the_back_end_of_its_forward(monkeypatch):
    (x,) = leaves(torch.randn(4))
    with prl.use_backend("reference"):
        log_sum = prl.normalize(x).log_sum
    monkeypatch.delattr("particlerl.ops.backends.cpu.normalize_backward")
    close(*torch.autograd.grad(log_sum, x), x.softmax(0))


def test_unknown_and_unfit_back_ends_are_refused():
    with pytest.raises(ValueError, match="one of"), prl.use_backend("tpu"):
        pass
    with pytest.raises(ValueError, match="cannot run on tensors on meta"), prl.use_backend("cpu"):
        prl.normalize(torch.zeros(3, device="meta"))
