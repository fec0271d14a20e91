"""Functions of tensors, replayed as CUDA graphs: one launch in place of hundreds."""

import gc
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from particlerl.config import UsageError
from particlerl.ops.private import tree_flatten, tree_map, tree_unflatten

Function = TypeVar("Function", bound=Callable[..., Any])
Task = Callable[[], object]

WARM_UP_CALLS = 3

_interrupt: ContextVar[Callable[[Task], None] | None] = ContextVar("interrupt", default=None)


def graphed(function: Function, network: Any) -> Function:
    """`function` as a `Graphed`, if the network is on a GPU and its settings and its belief allow that."""
    allowed = network.config.get("cuda_graphs") and network.belief.promise("capturable")
    if allowed and (recorder := recorder_for(network.device)):
        return cast(Function, Graphed(function, recorder))
    return function


def outside(task: Task) -> None:
    """Run `task`, which works in place. A capture is cut in two here, and runs it between the halves."""
    if (interrupt := _interrupt.get()) is None:
        task()
    else:
        interrupt(task)


class Recorder:
    """All that is particular to CUDA. Its graphs share their memory, so they must not run side by side."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)
        self.pool = torch.cuda.graph_pool_handle()

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """Work runs on the stream of the capture, so that libraries set up their workspaces for it."""
        current = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(current)
        with torch.cuda.stream(self.stream):
            yield
        current.wait_stream(self.stream)

    @contextmanager
    def recording(self) -> Iterator[Task]:
        """Work is recorded and not run. The task runs it."""
        gc.collect()  # destroying an earlier run's graphs during a capture would break it
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread queries events at any time, which the default mode would take for an error.
        capture = torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local")
        with torch.cuda.device(self.device), capture:
            yield graph.replay


def recorder_for(device: torch.device) -> Recorder | None:
    return Recorder(device) if device.type == "cuda" else None


class _Graph(NamedTuple):
    arguments: list[Tensor]
    tasks: list[Task]
    result: Any


class Graphed:
    """Calls a function whose arguments and result are trees of tensors, with a graph for each set of shapes.

    The first calls run the function itself, and count like any other: each call has its effect once.
    Results are copies without gradients, which later calls leave alone. The function must not read
    values on the host or depend on Python state that changes, and may change other tensors only in place.
    """

    def __init__(self, function: Callable[..., Any], recorder: Recorder) -> None:
        self.function, self.recorder = function, recorder
        self.graphs: dict[Hashable, _Graph] = {}
        self._calls: Counter[Hashable] = Counter()

    def __call__(self, *arguments: Any) -> Any:
        tensors, structure = tree_flatten(arguments)
        shapes = tuple((tensor.shape, tensor.dtype) for tensor in tensors)
        self._calls[shapes] += 1
        if self._calls[shapes] <= WARM_UP_CALLS:
            with self.recorder.warming_up():
                return self.function(*arguments)
        if shapes not in self.graphs:
            self.graphs[shapes] = self._capture([tensor.clone() for tensor in tensors], structure)
        graph = self.graphs[shapes]
        for fixed, tensor in zip(graph.arguments, tensors, strict=True):
            fixed.copy_(tensor)
        for task in graph.tasks:
            task()
        return tree_map(Tensor.clone, graph.result)

    def _capture(self, tensors: list[Tensor], structure: Any) -> _Graph:
        tasks: list[Task] = []
        piece = ExitStack()

        def interrupt(task: Task) -> None:
            piece.close()
            tasks.append(task)
            tasks.append(piece.enter_context(self.recorder.recording()))

        token = _interrupt.set(interrupt)
        torch.clear_autocast_cache()  # a weight cast before the capture would never be cast again
        try:
            with piece:
                tasks.append(piece.enter_context(self.recorder.recording()))
                result = self.function(*tree_unflatten(tensors, structure))
        except RuntimeError as error:
            cause = str(error.__context__ or error).partition("\n")[0]
            raise UsageError(f"cannot capture a CUDA graph ({cause}): add --no-cuda-graphs") from error
        finally:
            _interrupt.reset(token)
        return _Graph(tensors, tasks, result)
