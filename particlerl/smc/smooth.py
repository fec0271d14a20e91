"""Smoothers: whole paths given all the observations, from a filter's history."""

import math

import torch
from torch import Tensor

from particlerl.ops.checks import check_count
from particlerl.ops.gather import gather
from particlerl.ops.paths import trace_paths
from particlerl.ops.resample import resample
from particlerl.smc.distributions import log_prob
from particlerl.smc.filter import History
from particlerl.smc.model import Model, checked

_ELEMENTS_AT_ONCE = 2**20


def genealogy(history: History) -> tuple[Tensor, Tensor]:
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
def backward_sample(model: Model, history: History, num_paths: int) -> Tensor:
    """Draws M equally weighted paths `[T, *batch, M, *event]` (Godsill, Doucet and West, 2004).

    Each path takes particle k at time t with probability proportional to W_k p(x_{t+1} | x_k), so paths do
    not collapse. This costs O(T K M) time and needs the transition's density. A filter that has lost all its
    particles fails as in `resample`.
    """
    _check_history(history)
    num_paths = check_count("num_paths", num_paths, 1)
    times, particles, log_weights, _ = history
    shape = log_weights.shape[1:]
    axis, chunk = len(shape) - 1, max(1, _ELEMENTS_AT_ONCE // max(1, particles[0].numel()))
    path = [gather(particles[-1], resample(log_weights[-1], num_paths, method="multinomial"))]
    for index in reversed(range(len(times) - 1)):
        transition = checked("transition", model.transition(times[index + 1], particles[index]), shape)
        log_w, picks = log_weights[index], []
        dead = log_w == -math.inf
        for following in path[-1].movedim(axis, 0).unsqueeze(axis + 1).split(chunk):
            picks.append(resample((log_w + log_prob(transition, following)).masked_fill_(dead, -math.inf), 1))
        path.append(gather(particles[index], torch.cat(picks)[..., 0].movedim(0, -1)))
    return torch.stack(path[::-1])


def _check_history(history: History) -> None:
    if not isinstance(history, History):
        raise TypeError(
            f"history must be the History of run(..., history=True), not {type(history).__name__}"
        )
