"""A stand-in for CUDA graphs on a CPU, as unforgiving as they are."""

from contextlib import contextmanager, nullcontext

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

HOST_METHODS = {
    "item",
    "tolist",
    "numpy",
    "cpu",
    "__array__",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
}
HOST_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def address(tensor):
    return tensor.untyped_storage().data_ptr()


def needs_host(op, args):
    if op in (torch.ops.aten.index.Tensor, torch.ops.aten.index_put_.default):
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    return op is torch.ops.aten.lift_fresh.default or HOST_TAGS & set(op.tags)


class NoHostReads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in HOST_METHODS:
            raise RuntimeError(f"{function.__name__} reads a value on the host")
        return function(*args, **kwargs or {})


class Tape(TorchDispatchMode):
    """Records ATen calls with their arguments, and replays them on the same memory, without any Python."""

    def __init__(self):
        super().__init__()
        self.calls, self.before, self.made = [], {}, {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self:  # in inference mode, composite operators arrive whole
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if needs_host(op, args):
            raise RuntimeError(f"{op} passes a value between the host and the device")
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        for tensor in tensors_in((args, kwargs)):
            if address(tensor) not in self.made and address(tensor) not in self.before:
                self.before[address(tensor)] = tensor.untyped_storage(), tensor.untyped_storage().clone()
        result = op(*args, **kwargs)
        self.made |= {
            address(x): x.untyped_storage() for x in tensors_in(result) if address(x) not in self.before
        }
        self.calls.append(
            (op, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs, tensors_in(result))))
        )
        return result

    def undo(self):
        """A capture runs nothing: what existed is unchanged, and what is new holds no values yet."""
        for storage, old in self.before.values():
            storage.copy_(old)
        for storage in self.made.values():
            storage.fill_(255)  # NaN in every floating-point type

    @torch.inference_mode()
    def replay(self):
        for op, args, kwargs, results in self.calls:
            for fixed, result in zip(results, tensors_in(op(*args, **kwargs)), strict=True):
                fixed.copy_(result)


class TapeRecorder:
    """In place of `particlerl.run.graphs.Recorder`."""

    warming_up = nullcontext

    def __init__(self, device=None):
        pass

    @contextmanager
    def recording(self):
        tape, random = Tape(), torch.get_rng_state()
        with tape, NoHostReads():
            yield tape.replay
        tape.undo()
        torch.set_rng_state(random)
