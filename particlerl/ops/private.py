"""Every private name of torch that the package uses. `tests/ops/test_private.py` tests what each must do.

A name belongs here only if torch has no public way to do the same, or that way would slow a real job by 5%.
"""

from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cpu, _empty_strided_cuda  # type: ignore[attr-defined]
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree

pytree = _pytree
"""The registry of containers that `torch.func` and `torch.compile` use."""

tree_flatten, tree_map, tree_unflatten = _pytree.tree_flatten, _pytree.tree_map, _pytree.tree_unflatten

TorchDispatchMode = _python_dispatch.TorchDispatchMode
"""A context that sees every operator call."""


class LightDispatchMode(TorchDispatchMode):
    """The same, for code that `torch.compile` never sees. It spares the second that importing it takes."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


transforms_active = torch._C._are_functorch_transforms_active
"""Whether a `torch.func` transform is running."""

dispatch_modes = torch._C._len_torch_dispatch_stack
"""How many dispatch modes are active."""

any_requires_grad = torch._C._any_requires_grad
"""Whether any of its arguments is a tensor that requires a gradient."""

tangents_enabled = torch._C._is_fwd_grad_enabled
"""False inside an `autograd.Function`, which handles tangents itself."""

below_autograd = torch._C._AutoDispatchBelowAutograd
"""A context in which a registered op skips its autograd kernel."""

unwrap_if_dead = torch._C._functorch.unwrap_if_dead
"""The tensor inside the wrapper of a `torch.func.grad` or `vjp` that has returned."""

assert_async = torch._assert_async
"""Fails on the device unless a one-element tensor is true. Nothing waits."""

standard_gamma = torch._standard_gamma
"""The draw behind `torch.distributions.Gamma`."""

standard_gamma_grad = torch._standard_gamma_grad
"""d draw / d concentration at a fixed quantile, from (concentration, draw)."""

sequence_number = torch.autograd._get_sequence_nr
"""Grows with each node that autograd records in this thread."""

is_lazy_zero = Tensor._is_zerotensor
"""Whether a tensor is one of the gradients of zeros that have no memory."""

empty_on_cpu = _empty_strided_cpu
"""`torch.empty_strided(shape, strides, dtype=dtype)`, less the dispatcher."""

empty_on_gpu = _empty_strided_cuda
"""The same on the current GPU."""

raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
"""The address of a GPU's current stream, from its index. None if torch was built without CUDA."""


def in_dual_level() -> bool:
    """Whether forward-mode tangents may exist."""
    return forward_ad._current_level >= 0


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors use `storage`, plus one for its Python object."""
    return torch._C._storage_Use_Count(storage._cdata)


current_node = torch._C._current_autograd_node
"""Inside a hook, the node of autograd's graph that is running."""


def node_number(node: torch.autograd.graph.Node) -> int:
    """The `sequence_number` at which a node was recorded."""
    return node._sequence_nr()


def validates() -> bool:
    """Whether distributions check their arguments by default."""
    return torch.distributions.Distribution._validate_args
