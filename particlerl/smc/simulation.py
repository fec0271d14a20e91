"""Draws from a model: whole series, or the future of a filter."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from particlerl.ops.checks import check_count
from particlerl.ops.gather import gather
from particlerl.ops.paths import stack_steps
from particlerl.ops.resample import resample
from particlerl.smc.context import drawing_from
from particlerl.smc.filter import check_batch_shape
from particlerl.smc.model import Model, check_model, has
from particlerl.smc.rules import UNSEEN, Rules
from particlerl.smc.state import State
from particlerl.smc.trees import map_tensors


class Paths(NamedTuple):
    """Equally weighted draws, `[T, *batch, M, *event]`. Either may be a pytree."""

    states: Any
    observations: Any
    """None for a model that has no `observation`."""


@torch.no_grad()
def simulate(
    model: Model,
    num_steps: int,
    num_paths: int | None = None,
    *,
    batch_shape: Sequence[int] = (),
    generator: torch.Generator | None = None,
) -> Paths:
    """Draws `num_paths` series for each of the model's `batch_shape` parameters.

    Without `num_paths` there is one series and no axis for it, which is what `ParticleFilter.run` takes.
    """
    check_model(model)
    batch = check_batch_shape(batch_shape)
    rules = Rules(model, (*batch, 1 if num_paths is None else check_count("num_paths", num_paths, 1)))
    with drawing_from(generator):
        paths = _continue(rules, rules.start().particles if rules.early else None, 0, num_steps)
    return map_tensors(lambda leaf: leaf.squeeze(1 + len(batch)), paths) if num_paths is None else paths


@torch.no_grad()
def forecast(
    model: Model,
    state: State,
    num_steps: int,
    num_paths: int = 1000,
    *,
    generator: torch.Generator | None = None,
) -> Paths:
    """Draws the `num_steps` steps that follow `state`. A filter that has died fails as in `resample`."""
    check_model(model)
    if not isinstance(state, State):
        raise TypeError(f"state must be a State, such as run.state, not {type(state).__name__}")
    log_weights, num_paths = state.filtered_log_weights, check_count("num_paths", num_paths, 1)
    rules = Rules(model, (*log_weights.shape[:-1], num_paths), log_weights.dtype is torch.float64)
    with drawing_from(generator):
        x = gather(state.filtered_particles, resample(log_weights, num_paths, method="multinomial"))
        return _continue(rules, x, state.time + 1, num_steps)


def _continue(rules: Rules, x: Any, start: int, num_steps: int) -> Paths:
    steps = []
    for time in range(start, start + check_count("num_steps", num_steps, 1)):
        x = rules.propose(time, x, UNSEEN).particles
        steps.append(Paths(x, rules.observe(time, x) if has(rules.model, "observation") else None))
    return stack_steps(steps)
