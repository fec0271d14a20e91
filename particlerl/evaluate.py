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
from particlerl.cli import JsonObject, plain_errors
from particlerl.config import UsageError, describe
from particlerl.envs.inputs import seed_environments
from particlerl.envs.make import EnvSource, TaskSettings, envs_for, flicker_of, spaces_of
from particlerl.envs.stream import Episode, Stream, derive_seed, mean_figures
from particlerl.envs.wrappers import Wrappers, wrapper_names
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
    env_kwargs: dict[str, Any] | None = None,
    wrapper: Wrappers | None = None,
) -> Iterator[Stream]:
    """The agent's task with seeds that training never uses, and frozen normalisers.

    The task is changed as for `evaluate`. The caller's random states are restored.
    """
    if not 0 <= seed < 2**63:
        raise UsageError(f"--seed must be at least 0 and below 2^63, not {seed}")
    changes: dict[str, Any] = {"flicker": flicker, "episode_limit": episode_limit}
    changes |= {} if wrapper is None else {"wrapper": wrapper_names(wrapper)}
    if not isinstance(env_kwargs, dict | None):
        raise UsageError(f"--env-kwargs must be a JSON object, not {env_kwargs!r}")
    checked = {name: describe(TaskSettings)[name].checked(x) for name, x in changes.items() if x is not None}
    with host.own_random_states(), host.using_threads(0):
        seed_environments(derive_seed(seed, 5))
        torch.manual_seed(derive_seed(seed, 5))  # for environments that draw when they are made
        with closing(envs_for(agent.config.replace(**checked), num_envs, env, env_kwargs)) as envs:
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


def opened(agent: Agent | str | Path, best: bool, trust: bool) -> Agent:
    """The agent itself, or the one in a run folder."""
    if best and isinstance(agent, Agent):
        raise UsageError("best chooses a checkpoint of a folder: pass the folder, or load(folder, best=True)")
    return agent if isinstance(agent, Agent) else load(agent, trust=trust, best=best)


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
    env_kwargs: dict[str, Any] | None = None,
    wrapper: Wrappers | None = None,
    best: bool = False,
    trust: bool = False,
) -> dict[str, Any]:
    """Mean returns of an agent, or of the one in a run folder, over exactly `episodes` episodes.

    Each of `num_envs` environments plays a fixed share, since the first to finish would be the short ones.
    `env`, `flicker`, `episode_limit` and `wrapper` replace the run's own, and `env_kwargs` are laid over its
    own. The run's arguments go only to its own id, or from a run on a function to a function that takes them
    and has not bound them. `best` and `trust` are as for `load`.

    The result has `flicker`, `episodes`, `return_mean`, `return_stderr` (None for a single episode),
    `discounted_return_mean` (by the task's discount, or else the run's), `episode_length_mean`, and
    `info/NAME_mean` for each number in the last `info` of the episodes.
    """
    for name, count in ("--episodes", episodes), ("--num-envs", num_envs):
        if count < 1:
            raise UsageError(f"{name} must be positive, not {count}")
    agent = opened(agent, best, trust)
    if trust:
        env, wrapper = env or agent.config.env, agent.config.wrapper if wrapper is None else wrapper
    num_envs = min(episodes, num_envs)
    owed = np.bincount(np.arange(episodes) % num_envs)
    played: list[Episode] = []
    task = env, flicker, episode_limit, env_kwargs, wrapper
    with trial(agent, num_envs, seed, *task) as stream, torch.inference_mode():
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
    } | {f"{name}_mean": x for name, x in mean_figures(map(Episode.figures, played)).items()}


def means_of(score: dict[str, Any]) -> dict[str, float]:
    """The means in a result of `evaluate`, by their names in `metrics.jsonl`."""
    return {name.removesuffix("_mean"): x for name, x in score.items() if name.endswith("_mean")}


def periodic_figures(agent: Agent, env: EnvSource | None) -> dict[str, float]:
    """An evaluation in training. Its seed is always the same, so that checkpoints meet the same episodes,
    and is not the default of `evaluate`, which would flatter the one that was chosen on them."""
    config = agent.config
    seed, num_envs = derive_seed(config.seed, 6), config.num_envs
    return means_of(evaluate(agent, config.eval_episodes, seed=seed, env=env, num_envs=num_envs))


def record(
    agent: Agent,
    path: str | Path,
    *,
    flicker: float | None = None,
    seed: int = 0,
    greedy: bool = False,
    env: EnvSource | None = None,
    episode_limit: int | None = None,
    env_kwargs: dict[str, Any] | None = None,
    wrapper: Wrappers | None = None,
) -> None:
    """Write one episode, or its first 2,000 steps, as an animated .gif, .png or .webp."""
    if Path(path).suffix.lower() not in (".gif", ".png", ".webp"):
        raise UsageError(f"a video's name must end in .gif, .png or .webp, not {path}")
    frames: list[Image.Image] = []
    env_kwargs = (env_kwargs or {}) | {"render_mode": "rgb_array"}
    with trial(agent, 1, seed, env, flicker, episode_limit, env_kwargs, wrapper) as stream:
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
    env_kwargs: JsonObject = None,
    wrapper: tuple[str, ...] | None = None,
    best: bool = False,
    belief: str | None = None,
    model: str | None = None,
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
        env_kwargs: Arguments of the environment, laid over the run's own.
        wrapper: Other wrappers, or the run's own again to allow their modules.
        best: Score the checkpoint whose periodic evaluation was best, instead of the last.
        belief: The run's belief again, to allow its module.
        model: The run's model again, to allow its module.
        trust: Import the modules that the run names, which runs their code.
    """
    with plain_errors():
        if not all(0 <= level <= 1 for level in flicker):
            raise UsageError(f"--flicker must be between 0 and 1, not {flicker}")
        agent = load(folder, device, belief=belief, model=model, trust=trust, best=best)
        levels = flicker or (None,)
        common: dict[str, Any] = {"seed": seed, "greedy": greedy, "env": env, "episode_limit": episode_limit}
        common |= {"env_kwargs": env_kwargs, "wrapper": wrapper}
        if video is not None:
            record(agent, video, flicker=levels[0], **common)
        for level in levels:
            score = evaluate(agent, episodes, flicker=level, num_envs=num_envs, **common)
            print(json_module.dumps(score) if json else _describe(score), flush=True)


def _describe(score: dict[str, Any]) -> str:
    error = "" if score["return_stderr"] is None else f" ± {score['return_stderr']:.2g}"
    numbers = [f"{name[5:]} {x:.5g}, " for name, x in means_of(score).items() if name.startswith("info/")]
    return (
        f"flicker {score['flicker']:g}: return {score['return_mean']:.5g}{error}, "
        f"discounted {score['discounted_return_mean']:.5g}, {''.join(numbers)}"
        f"over {score['episodes']} episodes"
    )


if __name__ == "__main__":
    tyro.cli(main, args=sys.argv[1:], prog="python -m particlerl.evaluate")
