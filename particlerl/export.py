"""An agent as a program of plain torch: `python -m particlerl.export DIR`, or `export(...)` from Python."""

import copy
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from particlerl.agents import Agent
from particlerl.cli import plain_errors
from particlerl.config import UsageError
from particlerl.envs.inputs import MASK, Inputs, Normalizer, raw_dtype
from particlerl.envs.observations import nested
from particlerl.evaluate import opened
from particlerl.ops.backends import reference
from particlerl.ops.dispatch import OPS
from particlerl.ops.require import require
from particlerl.run import host
from particlerl.spaces import Part


def export(
    agent: Agent | str | Path,
    num_envs: int = 1,
    *,
    greedy: bool = False,
    best: bool = False,
    trust: bool = False,
) -> torch.export.ExportedProgram:
    """One step of an agent, or of the one in a run folder, which needs only torch to load and run:

        action, state = program.module()(observation, reward, state)

    The program holds the normalisers, the belief, the policy and the bounds of the actions. Every tensor
    leads with B = `num_envs`, and `program.example_inputs` shows their shapes and types.

    - `observation` is in the environment's own units and types, in dicts and tuples as in its space.
    - `reward` [B] is that of the previous action. An episode's first step ignores it.
    - `state` [B, S] is all of the agent's memory. A row of zeros starts an episode.
    - `action` [B, ...] lies in the environment's own space.

    An agent that met illegal actions also takes `action_mask=`, bool [B, Σ classes], and one that trained
    with `flicker_rewards` takes `hidden=`, bool [B]. Text observations are refused, and so is a belief whose
    code branches on values, as those of `dbqn` and `filter` do. The other arguments are as for `evaluate`.
    """
    agent = opened(agent, best, trust)
    if num_envs < 1:
        raise UsageError(f"--num-envs must be positive, not {num_envs}")
    if text := [part.name for part in agent.spaces.observation if part.dtype == "str"]:
        raise UsageError(f"{text[0]} is text, which no tensor holds: train with a --wrapper that drops it")
    spaces, options = agent.spaces, {}
    with agent.network.device:
        observation = nested({part.path: _example(part, num_envs) for part in spaces.observation})
        reward = torch.zeros(num_envs, dtype=torch.float32)
        if agent.preprocess.masked:
            options[MASK] = torch.ones(num_envs, spaces.action.size, dtype=torch.bool)
        if agent.config.get("flicker_rewards"):
            options["hidden"] = torch.zeros(num_envs, dtype=torch.bool)
    try:
        with host.own_random_states(), torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*_flat_weights")  # torch's own recurrent layers set them
            policy = _Policy(agent, greedy, observation, reward)
            arguments = observation, reward, torch.zeros_like(policy.start)
            return torch.export.export(policy, arguments, options, strict=False)
    except Exception as error:  # tracing has no exception of its own
        cause = repr(error).partition("\\n")[0]
        raise UsageError(
            f"torch.export cannot trace {agent.config.belief}, which must use torch alone and never branch "
            f"on values: use load(...).act instead. It raised {cause}"
        ) from error


class _Policy(nn.Module):
    """`Agent.act` on tensors. The state is [1 once it has begun, the last action, the belief's leaves]."""

    start: Tensor

    def __init__(self, agent: Agent, greedy: bool, observation: Any, reward: Tensor) -> None:
        super().__init__()
        self.network = copy.deepcopy(agent.network).eval().requires_grad_(False)
        self.preprocess, self.spaces, self.greedy = agent.preprocess, agent.spaces, greedy
        state, first = self.network.initial_state(len(reward)), reward == 0
        self.names = list(state)
        leaves = [self.spaces.zero_action(len(reward)).to(reward.device), *state.values()]
        # A leaf may take its type from the first observation.
        self.layout = [
            (x.shape, x.dtype) for x in self._step(observation, reward, ~first, first, None, leaves)
        ]
        narrow = all(dtype in (torch.float32, torch.uint8, torch.bool) for _, dtype in self.layout[1:])
        self.dtype = torch.float32 if narrow else torch.float64
        self.register_buffer("start", self._packed(leaves))

    def forward(
        self,
        observation: Any,
        reward: Tensor,
        state: Tensor,
        action_mask: Tensor | None = None,
        hidden: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        first, sizes = state[:, 0] == 0, [shape[1:].numel() for shape, _ in self.layout]
        columns = self.start.where(first[:, None], state)[:, 1:].split(sizes, 1)
        leaves = [x.reshape(shape).to(dtype) for x, (shape, dtype) in zip(columns, self.layout, strict=True)]
        seen = ~first if hidden is None else ~(first | hidden)
        with _PlainOps():
            leaves = self._step(observation, reward, seen, first, action_mask, leaves)
        return self._action(leaves[0]), self._packed(leaves)

    def _step(
        self,
        observation: Any,
        reward: Tensor,
        seen: Tensor,
        first: Tensor,
        mask: Tensor | None,
        leaves: list[Tensor],
    ) -> list[Tensor]:
        parts = self._observation(observation) | ({} if mask is None else {MASK: mask})
        others = leaves[0], self._reward(reward.double().where(seen, 0)) * seen, seen, first
        inputs = Inputs({name: x[None] for name, x in parts.items()}, *(x[None] for x in others))
        output, _ = self.network.step(inputs, dict(zip(self.names, leaves[1:], strict=True)))
        action = output.policy.greedy() if self.greedy else output.policy.sample()
        return [action[0], *(output.belief.state[name] for name in self.names)]

    def _packed(self, leaves: list[Tensor]) -> Tensor:
        begun = leaves[0].new_ones(len(leaves[0]), 1)
        return torch.cat([leaf.reshape(len(leaf), -1).to(self.dtype) for leaf in (begun, *leaves)], 1)

    def _observation(self, observation: Any) -> dict[str, Tensor]:
        """As `Preprocessor` gives it."""
        columns: dict[str, list[Tensor]] = {"real": [], "categorical": [], "image": []}
        for part in self.spaces.observation:
            values = observation
            for key in part.path:
                values = values[key]
            columns[part.kind].append(_read(part, values))
        parts = dict(zip(self.spaces.images, columns["image"], strict=True))
        real, preprocess = columns["real"], self.preprocess
        if real and preprocess.standardize and preprocess.settings.normalize_observations:
            real = [_standardized(torch.cat(real, 1), preprocess.normalizers["observation"])]
        if self.spaces.vector_size:
            dtype = torch.float32 if preprocess.standardize else getattr(torch, raw_dtype(self.spaces).name)
            parts["vector"] = torch.cat([x.to(dtype) for x in real + columns["categorical"]], 1)
        return parts

    def _reward(self, reward: Tensor) -> Tensor:
        require(reward.isfinite(), "the reward is not finite")
        if self.preprocess.settings.clip_rewards:
            reward = reward.sign()
        elif self.preprocess.standardize:
            reward = _standardized(reward, self.preprocess.normalizers["reward"])
        return reward.float()

    def _action(self, action: Tensor) -> Tensor:
        """As `Spaces.action_to_env` gives it."""
        part = self.spaces.action
        if part.kind == "categorical":
            action = action + _constant(part.low, action)
        else:
            start, length, high, low = (_constant(x, action) for x in (*part.stretch, part.low))
            action = (start + (action + 1) / 2 * length).clamp(low, high)
            action = action.round() if np.issubdtype(part.dtype, np.integer) else action
        return action.to(getattr(torch, part.dtype)).reshape(-1, *part.shape)


class _PlainOps(TorchFunctionMode):
    """Traces particlerl's ops as their reference versions, so that the program does not need them."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "namespace", None) != "particlerl":
            return func(*args, **kwargs or {})
        if (name := func.__name__.partition(".")[0]) == "noise":
            return torch.randn(args[1], dtype=args[2], device=args[0].device)
        return getattr(reference, name)(
            *(args if OPS[name].list_position is None else (*args[:-1], *args[-1]))
        )


def _constant(values: Any, beside: Tensor) -> Tensor:
    return torch.tensor(np.asarray(values), device=beside.device)


def _standardized(values: Tensor, normalizer: Normalizer) -> Tensor:
    scaled = (values - _constant(normalizer.mean, values)) / _constant(normalizer.std, values)
    return scaled.clamp(-Normalizer.LIMIT, Normalizer.LIMIT)


def _read(part: Part, values: Tensor) -> Tensor:
    if part.kind == "image":
        values = values if part.dtype == "uint8" else values.float()
        return values.movedim(-1, 1) if part.channels_last else values.reshape(-1, *part.image_shape)
    values = values.reshape(len(values), -1).double()
    if part.kind == "real":
        require(values.isfinite(), f"{part.name} is not finite")
        return values
    entries = np.repeat(np.arange(len(part.classes)), part.classes)
    classes = np.arange(part.size) + (part.lowest - part.offsets)[entries]
    one_hot = values[:, _constant(entries, values)] == _constant(classes, values)
    require(one_hot.sum(1) == len(part.classes), f"{part.name} lies outside its space")
    return one_hot


def _example(part: Part, num_envs: int) -> Tensor:
    values = torch.tensor(part.low).reshape(part.shape) if part.low else torch.zeros(part.shape)
    return values.to(getattr(torch, part.dtype)).expand(num_envs, *part.shape).clone()


def main(
    folder: Path,
    /,
    out: Path = Path("agent.pt2"),
    num_envs: int = 1,
    greedy: bool = False,
    best: bool = False,
    trust: bool = False,
) -> None:
    """Write the agent in a run folder as a program that torch.export.load opens without particlerl.

    Args:
        folder: The run folder.
        out: The program's file.
        num_envs: The size of the batch that the program takes.
        greedy: Take the policy's mean or likeliest action instead of sampling.
        best: Export the checkpoint whose periodic evaluation was best, instead of the last.
        trust: Import the modules that the run names, which runs their code.
    """
    with plain_errors():
        if out.suffix != ".pt2":
            raise UsageError(f"a program's name must end in .pt2, not {out}")
        program = export(folder, num_envs, greedy=greedy, best=best, trust=trust)
        with out.open("wb") as file:
            torch.export.save(program, file)
        print(out)


if __name__ == "__main__":
    tyro.cli(main, args=sys.argv[1:], prog="python -m particlerl.export")
