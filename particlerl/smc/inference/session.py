"""What every method does around its own loop: seeds, progress, Ctrl-C and warnings."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from particlerl.ops.checks import check_count
from particlerl.smc.context import drawing_from
from particlerl.smc.model import validation


class InferenceWarning(UserWarning):
    """A result that should not be trusted as it is, or a run that is slower than it could be."""


def warn(message: str) -> None:
    """Warns at the user's own line."""
    import inspect

    ours, frames = (str(Path(__file__).parents[1]), str(Path(torch.__file__).parent)), inspect.stack(0)
    level = next(
        i for i, x in enumerate(frames) if not x.filename.startswith(ours) and "contextlib" not in x.filename
    )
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


def numpy_generator() -> "np.random.Generator":
    """Seeded from torch's. On a few numbers NumPy takes a fraction of torch's time."""
    return np.random.default_rng(int(torch.randint(2**63 - 1, ())))


@contextmanager
def progress_bar(name: str, total: float, show: bool, **options: Any) -> Iterator[Any]:
    """A bar for a loop that Ctrl-C ends early, so that the method goes on to return what it has."""
    from tqdm import tqdm

    with tqdm(desc=name, total=total, disable=not show, **options) as bar:
        try:
            yield bar
        except KeyboardInterrupt:
            warn(f"{name} was interrupted, and returns what it had reached")
