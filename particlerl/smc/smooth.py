"""Smoothers: whole paths given all the observations, from a filter's history."""

import math
from typing import Any

import torch
from torch import Tensor

from particlerl.ops.checks import check_count
from particlerl.ops.gather import gather
from particlerl.ops.paths import stack_steps, trace_paths
from particlerl.ops.resample import resample
from particlerl.smc.context import drawing_from
from particlerl.smc.model import Model
from particlerl.smc.rules import Rules, without_dead
from particlerl.smc.state import History
from particlerl.smc.trees import at, map_tensors, tensors

_ELEMENTS_AT_ONCE = 2**20


def genealogy(history: History) -> tuple[Any, Tensor]:
    """The last particles' lines of descent `[T, *batch, K, *event]`, and their log-weights `[T, *batch, K]`.

    The weights are the same at every time, so `weighted_mean(*genealogy(history))` is the smoothed mean.
    This costs O(T K), but the paths share ever fewer ancestors as they go back in time.
    """
    _check_history(history)
    parents = history.parents
    last = torch.arange(parents.shape[-1], device=parents.device).expand_as(parents[:1])
    return trace_paths(history.particles, torch.cat([parents[1:], last])), history.log_weights[-1].expand_as(
        parents
    )


@torch.no_grad()
def backward_sample(
    model: Model, history: History, num_paths: int, *, generator: torch.Generator | None = None
) -> Any:
    """Draws M equally weighted paths `[T, *batch, M, *event]` (Godsill, Doucet and West, 2004).

    Each path takes particle k at time t with probability proportional to W_k p(x_{t+1} | x_k), so paths do
    not collapse. This costs O(T K M) time and needs the transition's density. A filter that has lost all its
    particles fails as in `resample`.
    """
    _check_history(history)
    num_paths = check_count("num_paths", num_paths, 1)
    times, particles, log_weights, _ = history
    shape = tuple(log_weights.shape[1:])
    rules, axis = Rules(model, shape, log_weights.dtype is torch.float64), len(shape) - 1
    chunk = max(1, _ELEMENTS_AT_ONCE // max(1, sum(leaf[0].numel() for leaf in tensors(particles))))
    with drawing_from(generator):
        picks = resample(log_weights[-1], num_paths, method="multinomial")
        path = [gather(at(particles, -1), picks)]
        for index in reversed(range(len(times) - 1)):
            x, log_w, chosen = at(particles, index), log_weights[index], []
            rules.live = log_w
            density = rules.transition_density(times[index + 1], without_dead(x, log_w))
            following = map_tensors(lambda leaf: leaf.movedim(axis, 0).unsqueeze(axis + 1), path[-1])
            for start in range(0, num_paths, chunk):
                terms = log_w + density(at(following, slice(start, start + chunk)))
                chosen.append(resample(terms.masked_fill_(log_w == -math.inf, -math.inf), 1))
            path.append(gather(x, torch.cat(chosen)[..., 0].movedim(0, -1)))
    return stack_steps(path[::-1])


def _check_history(history: History) -> None:
    if not isinstance(history, History):
        raise TypeError(
            f"history must be the History of run(..., history=True), not {type(history).__name__}"
        )
