"""Resampling given that one particle survives, for conditional SMC and particle Gibbs."""

import math
from typing import Any

import torch
from torch import Tensor

from particlerl.ops.checks import (
    check_ancestors,
    check_companion,
    check_count,
    check_device,
    check_log_weights,
    generator_option,
)
from particlerl.ops.gather import gather
from particlerl.ops.methods import BAD_UNIFORMS
from particlerl.ops.normalize import normalize
from particlerl.ops.require import require
from particlerl.ops.resample import resample


def conditional_resample(
    log_weights: Tensor,
    reference: int | Tensor = 0,
    *,
    slot: int | Tensor | None = None,
    method: str = "systematic",
    generator: torch.Generator | None = None,
    uniforms: Tensor | None = None,
) -> Tensor:
    """Draws ancestors `[..., K]` from `log_weights` `[..., K]`, given that `ancestors[slot] == reference`.

    `reference` and `slot` are integers or int64 `[...]`. `slot` defaults to `reference`, which then stays in
    place; ancestor sampling fixes `slot` and draws `reference`. The law that is conditioned is

    - `"multinomial"`: independent draws, with `uniforms` `[..., K]`;
    - `"systematic"`: systematic resampling, then a uniform cyclic shift (Chopin and Singh, 2015), with
      `uniforms` `[...]`. Overwriting one ancestor of a systematic draw would give the wrong law.

    A bad row fails as in `resample`, and so does a reference of weight zero.
    """
    count = check_log_weights(log_weights)[-1]
    if method not in ("systematic", "multinomial"):
        raise ValueError(f"method must be systematic or multinomial, not {method!r}")
    kept = _column("reference", reference, log_weights)
    place = kept if slot is None else _column("slot", slot, log_weights)
    if method == "multinomial":
        ancestors = resample(log_weights, method=method, generator=generator, uniforms=uniforms)
    else:
        # On the circle that starts at the reference, the kept slot's probe is uniform over the first
        # interval. Its position, in units of 1 / K, gives both the systematic offset and the shift.
        slots = torch.arange(count, device=log_weights.device)
        turned = gather(log_weights.detach(), (slots + kept) % count)
        width = count * normalize(turned).log_weights[..., 0].double().exp().nan_to_num(0)
        position = width * _uniforms(log_weights, generator, uniforms)
        drawn = resample(turned, uniforms=position.frac())
        ancestors = (gather(drawn, (slots - place + position.long()[..., None]) % count) + kept) % count
    require(gather(log_weights, kept) > -math.inf, "reference has weight zero, so it cannot survive")
    return ancestors.scatter(-1, place, kept)


def _column(name: str, index: Any, log_weights: Tensor) -> Tensor:
    """An index for each row, `[..., 1]`."""
    batch, count = log_weights.shape[:-1], log_weights.shape[-1]
    if not isinstance(index, Tensor):
        if check_count(name, index, 0) >= count:
            raise ValueError(f"{name} must be below the number of particles, {count}, not {index}")
        return torch.full((*batch, 1), index, device=log_weights.device)
    if check_ancestors(name, index[..., None])[:-1] not in (batch, ()):
        raise ValueError(f"{name} must have shape {list(batch)}, not {list(index.shape)}")
    check_device(name, index, "log_weights", log_weights)
    require((index >= 0) & (index < count), f"{name} must lie in [0, K)")
    return index.expand(batch)[..., None]


def _uniforms(log_weights: Tensor, generator: torch.Generator | None, uniforms: Tensor | None) -> Tensor:
    batch = log_weights.shape[:-1]
    if uniforms is None:
        return torch.rand(
            batch, dtype=torch.float64, device=log_weights.device, **generator_option(generator)
        )
    if generator is not None:
        raise ValueError("pass generator or uniforms, not both")
    check_companion("uniforms", uniforms, batch, log_weights)
    require((uniforms >= 0) & (uniforms < 1), BAD_UNIFORMS)
    return uniforms.detach()
