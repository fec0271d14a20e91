"""Binomial, Poisson and gamma draws.

Parameters are tensors or numbers. They broadcast with each other, and to `shape` if that is given. Draws are
float32, or float64 if a parameter is float64 or holds integers that float32 might not. An invalid parameter
gives NaN in its own element and no error, so that a dead particle cannot stop a filter.

No draw comes from an approximating law. Counts are computed in float64: by inversion for a mean below 24,
which leaves out a tail of 6e-14, and otherwise by Hörmann's transformed rejection. A float32 result rounds
counts above 2^24. Gamma draws use Marsaglia and Tsang's method. The `reference` back end waits for a GPU.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from particlerl.ops.checks import as_parameters
from particlerl.ops.dispatch import FIRST_ORDER_ONLY, Gradient, Op, Tensors
from particlerl.ops.outputs import LAWS
from particlerl.ops.seeds import draw_seed


def binomial(
    count: Tensor | float,
    probability: Tensor | float,
    *,
    shape: Sequence[int] | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """The successes in `count` trials. NaN unless `count` is a whole number and `probability` in [0, 1]."""
    return _draw("binomial", as_parameters(LAWS["binomial"], (count, probability), shape), generator)


def poisson(
    rate: Tensor | float, *, shape: Sequence[int] | None = None, generator: torch.Generator | None = None
) -> Tensor:
    """Poisson draws of mean `rate`. A rate of 0 or infinity gives itself."""
    return _draw("poisson", as_parameters(LAWS["poisson"], (rate,), shape), generator)


def gamma(
    concentration: Tensor | float,
    rate: Tensor | float | None = None,
    *,
    shape: Sequence[int] | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Gamma draws of mean `concentration` / `rate`, differentiable in both as torch's `rsample` is.

    `rate` defaults to 1. A concentration of 0 or infinity gives itself; no other draw underflows to 0.
    """
    if rate is None:
        return _draw("gamma", as_parameters(LAWS["gamma"], (concentration,), shape), generator)
    concentration, rate = as_parameters(("concentration", "rate"), (concentration, rate), shape)
    standard = _draw("gamma", [concentration], generator)
    draws = standard / rate.where(rate > 0, torch.nan)
    return draws.clamp(min=torch.finfo(draws.dtype).tiny).where(standard != 0, draws)


def _draw(law: str, parameters: Tensors, generator: torch.Generator | None) -> Tensor:
    seed = draw_seed(parameters[0].device, generator)
    if law != "gamma":
        parameters = [x.detach() if x.requires_grad else x for x in parameters]
    return _sample(law, seed, *parameters)[0]


def _setup(ctx: Any, args: tuple[Any, ...], results: Tensors) -> None:
    if args[0] == "gamma":
        ctx.save_for_backward(args[2], results[0])
    else:
        ctx.mark_non_differentiable(*results)


def _backward(ctx: Any, saved: Tensors, grads: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    return None, None, None if grads[0] is None else _gamma_backward(*saved, grads[0])[0]


_sample = Op("sample", "str law, Tensor seeds, Tensor[] parameters", Gradient(_setup, _backward))
_gamma_backward = Op("gamma_backward", "Tensor concentration, Tensor draws, Tensor grad", FIRST_ORDER_ONLY)
