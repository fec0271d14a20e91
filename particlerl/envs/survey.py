"""What random walks show of a model, so that nobody has to state its scales."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from particlerl.config import UsageError
from particlerl.envs.model import Dynamics, as_action, rows_of, with_rows
from particlerl.smc.trees import map_leaves, named_leaves, tensors
from particlerl.spaces import Spaces

WALKS, STEPS, TYPICAL = 256, 64, 2048


class Survey(NamedTuple):
    typical: Any  # 2,048 of the finite states that were reached, as [N, 1, ...]
    largest_reward: float  # in absolute value; 0 without a method `reward`
    noisy: bool  # some transition gave two results when it was made twice


def survey(dynamics: Dynamics, spaces: Spaces) -> Survey:
    """256 walks of 64 steps. Some change their action at every step, and others hold it, to get far."""
    shape, visited, largest, noisy = (WALKS, 1), [], 0.0, False
    x, action = dynamics.start(shape).particles, _random_actions(spaces)
    for _ in range(STEPS):
        changing = (torch.rand(WALKS) < torch.linspace(0.02, 1, WALKS)).nonzero()[:, 0]
        action = with_rows(action, changing, _random_actions(spaces)[changing])
        if dynamics.has("reward"):
            largest = max(largest, dynamics.reward(shape, x, action).nan_to_num(0, 0, 0).abs().max().item())
        ended = dynamics.terminal(shape, x, action).expand(shape).nonzero()[:, 0]
        kept = [leaf.clone() for leaf in tensors(x)]
        moved = dynamics.move(shape, x, action).particles
        if not _same(kept, x):
            raise UsageError("model.transition must not change x in place: return new tensors")
        if (before := _shapes(x)) != (after := _shapes(moved)):
            raise UsageError(
                f"model.transition must keep the shapes of the state, {before}, but gave {after}"
            )
        noisy = noisy or not _same(moved, dynamics.move(shape, x, action).particles)
        x = with_rows(moved, ended, dynamics.start((len(ended), 1)).particles) if len(ended) else moved
        visited.append(x)
    states = map_leaves(lambda *steps: torch.cat(steps), *visited)
    finite = torch.stack([leaf.reshape(len(leaf), -1).isfinite().all(1) for leaf in tensors(states)]).all(0)
    if not finite.any():
        raise UsageError("the model's states are not finite")
    return Survey(rows_of(states, finite.float().multinomial(TYPICAL, replacement=True)), largest, noisy)


def _random_actions(spaces: Spaces) -> Tensor:
    draws, classes = torch.rand(spaces.zero_action(WALKS).shape), spaces.action.classes
    action = (draws * torch.tensor(classes)).long() if classes else 2 * draws - 1
    return as_action(spaces.action_to_env(action.numpy()))


def _same(first: Any, second: Any) -> bool:
    pairs = zip(tensors(first), tensors(second), strict=True)
    return all(((a == b) | (a.isnan() & b.isnan())).all() for a, b in pairs)


def _shapes(x: Any) -> dict[str, list[int]]:
    return {f"x{path}": list(leaf.shape[2:]) for path, leaf in named_leaves(x)}
