"""What the filter asks of a state-space model."""

from typing import Any, Protocol

from torch import Tensor
from torch.distributions import Distribution


class Model(Protocol):
    """Any object with these methods is a model, a `torch.nn.Module` included.

    Particles `x` are `[*batch, K, *event]`, for any K. An observation `y` is `[*batch, 1, *event]`, and a
    parameter that differs between filters is `[*batch, 1]`, so that both broadcast against the particles.
    Wrap a distribution over vectors of independent elements in `Independent`.

    Three more methods are optional. None of them ever sees NaN.

    - `proposal(t, x, y)`, the distribution of x_t given x_{t-1} = x and y_t = y, makes the filter guided.
    - `initial_proposal(y)` does the same for x_0.
    - `look_ahead(t, x, y)`, a tensor `[*batch, K]` that approximates log p(y_t = y | x_{t-1} = x), makes the
      filter auxiliary. It must be finite wherever that density is positive.
    """

    def initial(self) -> Distribution:
        """The distribution of x_0, with batch shape `[]` or `[*batch, 1]`."""

    def transition(self, t: int, x: Tensor, /) -> Distribution:
        """The distribution of x_t given x_{t-1} = x, for t >= 1."""

    def observation(self, t: int, x: Tensor, /) -> Distribution:
        """The distribution of y_t given x_t = x, for t >= 0."""


def checked(method: str, distribution: Any, shape: tuple[int, ...]) -> Distribution:
    """Requires that what a model's `method` returned has batch shape `shape`, but for axes of size 1."""
    if not isinstance(distribution, Distribution):
        raise TypeError(f"model.{method} must return a Distribution, not {type(distribution).__name__}")
    found = distribution.batch_shape
    if found and found != shape and not broadcasts(found, shape):
        raise ValueError(
            f"model.{method} must have batch shape {list(shape)}, not {list(found)}. Check the filter's "
            "batch_shape, give batched parameters a last axis of size 1, and wrap event axes in Independent"
        )
    return distribution


def broadcasts(found: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether `found` is `shape`, but for axes of size 1."""
    return len(found) == len(shape) and all(a == b or a == 1 for a, b in zip(found, shape, strict=True))
