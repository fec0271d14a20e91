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
from particlerl.config import UsageError, describe
from particlerl.envs.make import EnvSource, TaskSettings, envs_for, flicker_of, spaces_of
from particlerl.envs.stream import Episode, Stream, derive_seed
from particlerl.run import host

NUM_ENVS = 64
MAX_VIDEO_STEPS = 2000
ENDLESS = 120_000  # steps of one episode; the longest game of Atari takes 108,000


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
    episode_limit: int | None = None,
    **env_kwargs: Any,
) -> Iterator[Stream]:
    """The agent's task with seeds that training never uses, and frozen normalisers.

    `env`, `flicker` and `episode_limit` replace the run's own. The caller's random states are restored.
    """
    if not 0 <= seed < 2**63:
        raise UsageError(f"--seed must be at least 0 and below 2^63, not {seed}")
    changes = {"flicker": flicker, "episode_limit": episode_limit}
    checked = {name: describe(TaskSettings)[name].checked(x) for name, x in changes.items() if x is not None}
    with host.own_random_states(), host.using_threads(0):
        host.seed_environments(derive_seed(seed, 5))
        torch.manual_seed(derive_seed(seed, 5))  # for environments that draw when they are made
        with closing(envs_for(agent.config.replace(**checked), num_envs, env, **env_kwargs)) as envs:
            agent.require_spaces(spaces_of(envs))
            torch.manual_seed(seed)
            with torch.no_grad():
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
    episode_limit: int | None = None,
    trust: bool = False,
) -> dict[str, Any]:
    """Mean returns of an agent, or of the one in a run folder, over exactly `episodes` episodes.

    Each of `num_envs` environments plays a fixed share, since the first to finish would be the short ones.
    `env`, `flicker` and `episode_limit` replace the run's own, and `trust` is as for `load`.
    `return_stderr` is None for a single episode.
    """
    for name, count in ("--episodes", episodes), ("--num-envs", num_envs):
        if count < 1:
            raise UsageError(f"{name} must be positive, not {count}")
    agent = agent if isinstance(agent, Agent) else load(agent, trust=trust)
    if trust and env is None:
        env = agent.config.env
    num_envs = min(episodes, num_envs)
    owed = np.bincount(np.arange(episodes) % num_envs)
    played: list[Episode] = []
    with trial(agent, num_envs, seed, env, flicker, episode_limit) as stream, torch.inference_mode():
        level = flicker_of(stream.envs)
        moments, last_end = play(agent, stream, greedy), 0
        limited = episode_limit or agent.config.episode_limit
        while owed.any():
            next(moments)
            for episode in stream.episodes:
                if owed[episode.env]:
                    owed[episode.env] -= 1
                    played.append(episode)
                    last_end = stream.steps
            stream.episodes.clear()
            if not limited and stream.steps - last_end > ENDLESS:
                raise UsageError(f"an episode has not ended in {ENDLESS:,} steps: give it an --episode-limit")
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
    episode_limit: int | None = None,
) -> None:
    """Write one episode, or its first 2,000 steps, as an animated .gif, .png or .webp."""
    if Path(path).suffix.lower() not in (".gif", ".png", ".webp"):
        raise UsageError(f"a video's name must end in .gif, .png or .webp, not {path}")
    frames: list[Image.Image] = []
    with trial(agent, 1, seed, env, flicker, episode_limit, render_mode="rgb_array") as stream:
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
    episode_limit: int | None = None,
    env: str | None = None,
    belief: str | None = None,
    trust: bool = False,
) -> None:
    """Score the agent in a run folder on fresh episodes.

    Args:
        folder: The run folder.
        episodes: Episodes at each flicker level.
        flicker: Probabilities of a blank observation. By default the run's own.
        seed: Seeds the environments and the agent.
        greedy: Take the policy's mean or likeliest action instead of sampling.
        json: Print one JSON object a line.
        video: Also write up to 2,000 steps of an episode, at the first flicker, as .gif, .png or .webp.
        device: A torch device.
        num_envs: Episodes played side by side. More are faster on a small task, and draw other episodes.
        episode_limit: Truncate episodes at this length. By default as in training.
        env: Another environment with the same spaces, or the run's own again to allow its module.
        belief: The run's belief again, to allow its module.
        trust: Import the modules that the run names, which runs their code.
    """
    with plain_errors():
        if not all(0 <= level <= 1 for level in flicker):
            raise UsageError(f"--flicker must be between 0 and 1, not {flicker}")
        agent, levels = load(folder, device, belief=belief, trust=trust), flicker or (None,)
        common: dict[str, Any] = {"seed": seed, "greedy": greedy, "env": env, "episode_limit": episode_limit}
        if video is not None:
            record(agent, video, flicker=levels[0], **common)
        for level in levels:
            score = evaluate(agent, episodes, flicker=level, num_envs=num_envs, **common)
            print(json_module.dumps(score) if json else _describe(score), flush=True)


def _describe(score: dict[str, Any]) -> str:
    error = "" if score["return_stderr"] is None else f" ± {score['return_stderr']:.2g}"
    return (
        f"flicker {score['flicker']:g}: return {score['return_mean']:.5g}{error}, "
        f"discounted {score['discounted_return_mean']:.5g}, over {score['episodes']} episodes"
    )


if __name__ == "__main__":
    tyro.cli(main, args=sys.argv[1:], prog="python -m particlerl.evaluate")
