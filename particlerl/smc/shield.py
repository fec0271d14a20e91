"""Makes 0 · ∞ = 0 in the backward pass of a model's own code.

A dead particle gets a gradient of 0, and so does the log of an extinct population. Autograd multiplies that
by an infinite derivative, and then sums the NaN into a parameter that all particles share. No mask on the
result can prevent it. So each operation is watched, and one that gives NaN is differentiated again, with
the NaN of each element dropped before the sum.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from particlerl.ops.private import TorchDispatchMode, current_node, node_number
from particlerl.smc.context import can_read
from particlerl.smc.trees import map_tensors

_HARMLESS = frozenset(
    f"{name}Backward{variant}"
    for name in (
        *("Add", "Sub", "Rsub", "Neg", "Sum", "Where", "MaskedFill", "NanToNum", "ToCopy", "Clone", "Clamp"),
        *("Expand", "View", "UnsafeView", "Select", "Slice", "Index", "Gather", "Stack", "Cat", "Unbind"),
        *("Squeeze", "Unsqueeze", "T", "Transpose", "Permute", "Split", "Alias"),
    )
    for variant in (0, 1)
)


def shield(results: Iterable[Tensor], since: int) -> None:
    """Watches the operations behind `results` that were recorded from the sequence number `since` on."""
    nodes, seen = [result.grad_fn for result in results], set()
    while nodes:
        node = nodes.pop()
        if node is None or node in seen or not node.next_functions or node_number(node) < since:
            continue
        seen.add(node)
        nodes += [following for following, _ in node.next_functions]
        if node.name() not in _HARMLESS and not isinstance(node, BackwardCFunction):
            node.register_hook(_repair)


def _has_nan(grads: Sequence[Tensor | None]) -> bool:
    return any(grad is not None and math.isnan(grad.sum().real) for grad in grads)


def _repair(results: Sequence[Tensor | None], given: Sequence[Tensor | None]) -> tuple[Any, ...] | None:
    with torch.enable_grad():  # under which a GPU may be read
        readable = all(grad is None or can_read(grad) for grad in results)
    if not readable or not _has_nan(results) or _has_nan(given):
        return None
    with _WithoutNaN():
        again = current_node()(*given)  # type: ignore[operator]
    return tuple(
        None if old is None else new.sum_to_size(old.shape).to(old)
        for old, new in zip(results, again if isinstance(again, tuple) else (again,), strict=True)
    )


class _WithoutNaN(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.pointwise in func.tags:
            result = func(*args, **kwargs or {})
            return map_tensors(lambda x: x.nan_to_num_(0, math.inf, -math.inf), result)
        if not func.is_view and torch.Tag.inplace_view not in func.tags and "_." not in f"{func}":
            # A matrix product or a fused formula mixes the particles before its result can be looked at.
            args = map_tensors(lambda x: x.nan_to_num(0, 0, 0) if x.is_floating_point() else x, args)
        return func(*args, **kwargs or {})
