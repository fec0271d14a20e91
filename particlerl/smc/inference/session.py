"""What every method does around its own loop: seeds, checks, progress, Ctrl-C and warnings."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from particlerl.ops.checks import check_count
from particlerl.ops.seeds import draw_seed
from particlerl.smc.compiled.errors import is_library
from particlerl.smc.context import drawing_from
from particlerl.smc.model import validation


class InferenceWarning(UserWarning):
    """A result that should not be trusted as it is, or a run that is slower than it could be."""


def warn(message: str) -> None:
    """Warns at the user's own line."""
    level = next((i for i, frame in enumerate(inspect.stack(0)) if not is_library(frame.filename)), 0)
    warnings.warn(message, InferenceWarning, stacklevel=level + 1)


@contextmanager
def session(seed: int | None, device: torch.device) -> Iterator[None]:
    """No gradients, and with a `seed` no effect on torch's own generators.

    Torch's validation is off, since a wild proposal is to be rejected and not to end the run.
    """
    with ExitStack() as stack:
        if seed is not None:
            for each in {torch.device("cpu"), device}:
                stack.enter_context(
                    drawing_from(torch.Generator(each).manual_seed(check_count("seed", seed, 0)))
                )
        stack.enter_context(torch.no_grad())
        stack.enter_context(validation(False))
        yield


def mixes(function: Callable[[Tensor], Tensor], point: Tensor, other: Tensor, device: torch.device) -> bool:
    """Whether a function of points `[N, size]` lets an `other` sway its value at `point`, as `w.sum()` would.

    It may be random. Two runs of one seed count only if they use as many draws, and a repeat agrees.
    """

    def run(seed: int, neighbour: Tensor) -> tuple[Tensor, Tensor]:
        with session(seed, device):
            return function(torch.stack([neighbour, point, neighbour]))[1], torch.get_rng_state()

    for seed in range(2):
        (alone, used), (beside, also_used) = run(seed, point), run(seed, other)
        if not (abs(alone - beside) > 1e-3 + 1e-4 * abs(alone) and used.equal(also_used)):
            return False
    return bool(run(seed, point)[0] == alone)


def numpy_generator() -> "np.random.Generator":
    """Seeded from torch's. On a few numbers NumPy takes a fraction of torch's time."""
    return np.random.default_rng(int(draw_seed(torch.device("cpu"))))


@contextmanager
def progress_bar(name: str, total: float, show: bool, **options: Any) -> Iterator[Any]:
    """A bar for a loop that Ctrl-C ends early, so that the method goes on to return what it has."""
    from tqdm import tqdm

    with tqdm(desc=name, total=total, disable=not show, **options) as bar:
        try:
            yield bar
        except KeyboardInterrupt:
            warn(f"{name} was interrupted, and returns what it had reached")
