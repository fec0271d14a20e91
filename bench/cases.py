"""What the ops' benchmarks share: inputs, floors, and peers made from torch and JAX functions."""

import importlib.util
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from harness import Call, Case
from torch import Tensor

Function = Callable[..., Sequence[Any]]

SHAPES = [(16, 15), (256, 64), (64, 1024), (4096, 128), (1, 10**4), (1, 10**6), (1, 10**7)]
KINDS = ("gaussian", "flat", "one-hot", "half-dead")
PASSES = ("forward", "forward+backward")


def installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def log_weights(kind: str, rows: int, count: int, device: str) -> Tensor:
    """Gaussian ones have variance 4."""
    values = torch.zeros(rows, count) if kind == "flat" else 2 * torch.randn(rows, count)
    if kind in ("one-hot", "half-dead"):
        values[torch.rand(rows, count) < (0.5 if kind == "half-dead" else 1)] = -math.inf
        values[torch.arange(rows), torch.randint(count, (rows,))] = 0
    return values.to(device)


def compiled(function: Function) -> Function:
    """Compiled for the one shape that it will see."""
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1024
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False)


def jitted(function: Function, *inputs: Tensor) -> Call:
    """A JAX function, on copies of the inputs; it is compiled at its first call."""
    import jax

    arrays = [jax.dlpack.from_dlpack(tensor.detach().contiguous()).copy() for tensor in inputs]
    fast = jax.jit(function)

    def call() -> Any:
        results = fast(*arrays)
        results[0].block_until_ready()  # all results of a program are ready together
        return results

    return call


def as_double(result: Any) -> Tensor:
    """A result of torch, JAX or NumPy."""
    return (
        (result.detach() if isinstance(result, Tensor) else torch.tensor(np.asarray(result))).cpu().double()
    )


def assert_close(actual: Sequence[Any], expected: Sequence[Tensor], tolerance: float) -> None:
    """Each tensor is within `tolerance` of the expected one in norm, and infinite in the same places."""
    for position, (result, wanted) in enumerate(zip(actual, expected, strict=True)):
        result, wanted = as_double(result), as_double(wanted)
        finite = wanted.isfinite()
        error = (result - wanted).where(finite, 0).norm() / (wanted.where(finite, 0).norm() + 1)
        assert result.isfinite().equal(finite) and error < tolerance, (
            f"result {position} is off by {error:.2g}"
        )


_LIBRARY = torch.library.Library("particlerl_bench", "DEF")
_LIBRARY.define("empty(Tensor[] like) -> Tensor[]")
_LIBRARY.impl(
    "empty", lambda like: [torch.empty_like(tensor) for tensor in like], "CompositeExplicitAutograd"
)
_empty_op = torch.ops.particlerl_bench.empty.default


class _Empty(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.inputs = inputs
        return tuple(_empty_op(results))

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_empty_op(ctx.inputs)


def floors(empty: Call, bytes_moved: int, device: torch.device, draw: Call | None) -> dict[str, Call]:
    """An op that only allocates its results, and a copy of as many bytes into memory that is in use."""
    source, target = torch.ones(2, bytes_moved // 8 + 1, device=device)
    calls = {"empty op": empty, "copy": lambda: target.copy_(source)}
    return calls if draw is None else {name: lambda c=call: (draw(), c()) for name, call in calls.items()}


def op_case(
    group: str,
    label: str,
    ours: Function,
    torch_peers: Mapping[str, Function],
    inputs: Sequence[Tensor],
    *,
    jax_peers: Mapping[str, Function] = {},
    other_peers: Mapping[str, Call] = {},
    with_compile: bool = True,
    wanted: Sequence[int] = (),
    differentiated: Sequence[int] = (0,),
    draw: Call | None = None,
    check: Callable[[str, Any], None] | None = None,
) -> Case:
    """A case whose contenders map `inputs` to a tuple of results.

    With `wanted`, each call also pulls random gradients of the `differentiated` results back to those
    inputs, and returns the gradients after the results. The default check is against the first torch peer
    in float64. `draw` is the randomness that no contender can avoid.
    """
    inputs = [x.detach().requires_grad_(i in wanted) for i, x in enumerate(inputs)]
    results = [result.detach() for result in ours(*inputs)]
    upstream = [torch.randn_like(results[i]) for i in differentiated] if wanted else []

    def calling(function: Function, tensors: Sequence[Tensor] = inputs) -> Call:
        if not wanted:
            return lambda: function(*tensors)
        sources = [tensors[i] for i in wanted]

        def call() -> Sequence[Tensor]:
            outputs = function(*tensors)
            return *outputs, *torch.autograd.grad([outputs[i] for i in differentiated], sources, upstream)

        return call

    def pulling_back(function: Function) -> Function:
        import jax

        def both(*arrays: Any) -> Sequence[Any]:
            def of_wanted(*values: Any) -> tuple[list[Any], Sequence[Any]]:
                given = dict(zip(wanted, values, strict=True))
                outputs = function(*[given.get(i, array) for i, array in enumerate(arrays[: len(inputs)])])
                return [outputs[i] for i in differentiated], outputs

            _, pull_back, outputs = jax.vjp(of_wanted, *[arrays[i] for i in wanted], has_aux=True)
            return *outputs, *pull_back(list(arrays[len(inputs) :]))

        return both if wanted else function

    peers = {name: calling(function) for name, function in torch_peers.items()}
    if with_compile:
        peers |= {name.replace("torch", "compiled"): calling(compiled(f)) for name, f in torch_peers.items()}
    if installed("jax"):
        peers |= {name: jitted(pulling_back(f), *inputs, *upstream) for name, f in jax_peers.items()}

    if check is None:
        wide = [
            x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x
            for x in inputs
        ]
        expected = calling(next(iter(torch_peers.values())), wide)()
        tolerance = 5e-2 if inputs[0].element_size() == 2 else 5e-3

        def check(name: str, actual: Any) -> None:
            assert_close(actual, expected, tolerance / 50 if name == "ours" and not wanted else tolerance)

    moved = [*inputs, *results, *upstream, *[inputs[i] for i in wanted]]
    bytes_moved = sum(tensor.nbytes for tensor in moved)
    sources = [inputs[i] for i in wanted]
    empty = calling(lambda *_: _Empty.apply(results, *sources)) if wanted else lambda: _empty_op(results)
    limits = floors(empty, bytes_moved, inputs[0].device, draw)
    return Case(group, label, calling(ours), {**peers, **other_peers}, check, bytes_moved, limits)


def seed_draw(device: str) -> Call:
    """The cheapest draw from torch's generator."""
    return lambda: torch.rand((), device=device)
