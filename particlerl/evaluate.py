"""Score a saved agent: `python -m particlerl.evaluate DIR`, or `evaluate(...)` from Python."""

import json as json_module
import math
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import tyro
from PIL import Image

from particlerl.agents import Agent, load
from particlerl.beliefs import BeliefOutput, Inputs, Tensors
from particlerl.cli import plain_errors
from particlerl.config import UsageError
from particlerl.envs.make import EnvSource, envs_for, flicker_of, spaces_of
from particlerl.stream import Episode, Stream, derive_seed

NUM_ENVS = 64
MAX_VIDEO_STEPS = 2000


class Moment(NamedTuple):
    """One step of B environments, just before the agent acts."""

    inputs: Inputs
    state: Tensors  # before `inputs`
    draws: Tensors
    belief: BeliefOutput


@contextmanager
def trial(
    agent: Agent,
    num_envs: int,
    seed: int,
    env: EnvSource | None = None,
    flicker: float | None = None,
    render: bool = False,
) -> Iterator[Stream]:
    """The agent's task with seeds that training never uses, and frozen normalisers.

    The caller's random state is restored afterwards.
    """
    if not 0 <= seed < 2**63:
        raise UsageError(f"--seed must be at least 0 and below 2^63, not {seed}")
    device = agent.network.device
    with (
        closing(envs_for(agent.config, num_envs, env, flicker, render)) as envs,
        torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
        torch.no_grad(),
    ):
        agent.require_spaces(spaces_of(envs))
        torch.manual_seed(seed)
        yield Stream(envs, agent.preprocess, derive_seed(seed, 1), learn=False)


def play(agent: Agent, stream: Stream, greedy: bool = False) -> Iterator[Moment]:
    """Act for as long as the caller iterates."""
    state = agent.network.initial_state(stream.envs.num_envs)
    while True:
        output, draws = agent.network.step(stream.inputs, state)
        yield Moment(stream.inputs, state, draws, output.belief)
        state = output.belief.state
        stream.step((output.policy.greedy() if greedy else output.policy.sample())[0])


def evaluate(
    agent: Agent | str | Path,
    episodes: int = 100,
    *,
    flicker: float | None = None,
    seed: int = 0,
    greedy: bool = False,
    env: EnvSource | None = None,
    num_envs: int = NUM_ENVS,
) -> dict[str, Any]:
    """Mean returns of an agent, or of the one in a run folder, over exactly `episodes` episodes.

    Each of `num_envs` environments plays a fixed share, since the first to finish would be the short ones.
    `flicker` replaces the run's own. `return_stderr` is None for a single episode.
    """
    for name, count in ("--episodes", episodes), ("--num-envs", num_envs):
        if count < 1:
            raise UsageError(f"{name} must be positive, not {count}")
    agent = agent if isinstance(agent, Agent) else load(agent)
    num_envs = min(episodes, num_envs)
    owed = np.bincount(np.arange(episodes) % num_envs)
    played: list[Episode] = []
    with trial(agent, num_envs, seed, env, flicker) as stream, torch.inference_mode():
        level = flicker_of(stream.envs)
        moments = play(agent, stream, greedy)
        while owed.any():
            next(moments)
            for episode in stream.episodes:
                if owed[episode.env]:
                    owed[episode.env] -= 1
                    played.append(episode)
            stream.episodes.clear()
    returns = np.array([episode.total for episode in played])
    return {
        "flicker": level,
        "episodes": len(played),
        "return_mean": float(returns.mean()),
        "return_stderr": float(returns.std(ddof=1) / math.sqrt(episodes)) if episodes > 1 else None,
        "discounted_return_mean": float(np.mean([episode.discounted for episode in played])),
    }


def record(
    agent: Agent,
    path: str | Path,
    *,
    flicker: float | None = None,
    seed: int = 0,
    greedy: bool = False,
    env: EnvSource | None = None,
) -> None:
    """Write one episode, or its first 2,000 steps, as an animated .gif, .png or .webp."""
    if Path(path).suffix.lower() not in (".gif", ".png", ".webp"):
        raise UsageError(f"a video's name must end in .gif, .png or .webp, not {path}")
    frames: list[Image.Image] = []
    with trial(agent, 1, seed, env, flicker, render=True) as stream:
        for _ in play(agent, stream, greedy):
            if stream.episodes or len(frames) == MAX_VIDEO_STEPS:
                break
            rendered = stream.render()
            if not rendered or rendered[0] is None:
                raise UsageError(f"{agent.config.env} does not render to rgb_array")
            frames.append(Image.fromarray(rendered[0]))
        rate = stream.envs.metadata.get("render_fps", 15)
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=1000 / rate, loop=0)


def main(
    folder: Path,
    /,
    episodes: int = 100,
    flicker: tuple[float, ...] = (),
    seed: int = 0,
    greedy: bool = False,
    json: bool = False,
    video: Path | None = None,
    device: str = "cpu",
    num_envs: int = NUM_ENVS,
) -> None:
    """Score the agent in a run folder on fresh episodes.

    Args:
        folder: The run folder.
        episodes: Episodes at each flicker level.
        flicker: Probabilities of a blank observation. By default the run's own.
        seed: Seeds the environments and the agent.
        greedy: Take the policy's mean or likeliest action instead of sampling.
        json: Print one JSON object a line.
        video: Also write one episode, at the first flicker level, to this .gif, .png or .webp.
        device: A torch device.
        num_envs: Episodes played side by side. More are faster on a small task, and draw other episodes.
    """
    with plain_errors():
        if not all(0 <= level <= 1 for level in flicker):
            raise UsageError(f"--flicker must be between 0 and 1, not {flicker}")
        agent, levels = load(folder, device), flicker or (None,)
        if video is not None:
            record(agent, video, flicker=levels[0], seed=seed, greedy=greedy)
        for level in levels:
            score = evaluate(agent, episodes, flicker=level, seed=seed, greedy=greedy, num_envs=num_envs)
            print(json_module.dumps(score) if json else _describe(score), flush=True)


def _describe(score: dict[str, Any]) -> str:
    error = "" if score["return_stderr"] is None else f" ± {score['return_stderr']:.2g}"
    return (
        f"flicker {score['flicker']:g}: return {score['return_mean']:.5g}{error}, "
        f"discounted {score['discounted_return_mean']:.5g}, over {score['episodes']} episodes"
    )


if __name__ == "__main__":
    tyro.cli(main, args=sys.argv[1:], prog="python -m particlerl.evaluate")
