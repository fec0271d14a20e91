"""The paper's Table 1: the joint agent and DVRL on ten flickering Atari games, beside its scores.

    python experiments/table1.py --games Pong --seeds 0 1 2

Run it again after an interruption and it goes on. It trains each seed on all games before the
next, Pong first, and rewrites the table in --out after every run.
"""

from collections import defaultdict
from pathlib import Path
from typing import Literal

import torch
import tyro
from sweep import Job, scores, summary

from particlerl.cli import plain_errors
from particlerl.config import UsageError

AGENTS = ("joint", "dvrl")
PAPER_STEPS = 10_000_000
# Shvechikov et al., Table 1, in the order of AGENTS
PAPER = {
    "Pong": (-4, -10),
    "Asteroids": (1603, 1456),
    "BeamRider": (928, 773),
    "Bowling": (28, 29),
    "Centipede": (3865, 3825),
    "ChopperCommand": (3329, 2703),
    "DoubleDunk": (-16.4, -16.3),
    "Frostbite": (262, 254),
    "IceHockey": (-6.8, -6.7),
    "MsPacman": (1592, 1752),
}


def table(returns: dict[tuple[str, str], list[float]], seeds: int) -> list[str]:
    lines = ["| Game |" + "".join(f" {agent} | {agent}, paper |" for agent in AGENTS), "|---" * 5 + "|"]
    for game, published in PAPER.items():
        cells = [game]
        for agent, theirs in zip(AGENTS, published, strict=True):
            ours = returns.get((game, agent), [])
            unfinished = f" ({len(ours)} of {seeds} seeds)" if len(ours) < seeds else ""
            cells += [summary(ours) + unfinished if ours else "not run", str(theirs)]
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def main(
    out: Path = Path("runs/table1"),
    games: tuple[str, ...] = tuple(PAPER),
    agents: tuple[Literal["joint", "dvrl"], ...] = ("joint", "dvrl"),
    seeds: tuple[int, ...] = (0,),
    steps: int = PAPER_STEPS,
    clip_rewards: bool = True,
    preset: Literal["paper", "wide", "default"] = "paper",
    episode_limit: int | None = None,
    episodes: int = 64,
    device: str = "auto",
    workers: int = 1,
) -> None:
    """Train and score each agent on each game.

    Args:
        out: Holds a folder of runs and a table for each combination of the settings below.
        games: Any of the ten.
        agents: Either or both.
        seeds: One run for each.
        steps: Agent steps of each run.
        clip_rewards: Learn from the sign of the reward. Scores are never clipped.
        preset: The agents' settings.
        episode_limit: Cut games short after this many steps, for a quick trial.
        episodes: Games on which each trained agent is scored.
        device: A torch device.
        workers: Runs at a time. They share the device.
    """
    if unknown := [game for game in games if game not in PAPER]:
        raise UsageError(f"--games must be among {', '.join(PAPER)}, not {', '.join(unknown)}")
    if not (games and agents and seeds and episodes > 0 and workers > 0):
        raise UsageError("--games, --agents, --seeds, --episodes and --workers each need at least one")
    settings = {
        "preset": preset,
        "steps": steps,
        "clip_rewards": clip_rewards,
        "episode_limit": episode_limit,
    }
    published = {"preset": "paper", "steps": PAPER_STEPS, "clip_rewards": True, "episode_limit": None}
    root = out / "-".join(f"{name}={value}" for name, value in settings.items() if value is not None)
    seeds = tuple(dict.fromkeys(seeds))
    shared = settings | {"flicker": 0.5, "device": device, "progress": workers == 1}
    jobs = {
        (game, agent, seed): Job(
            root / f"{game}-{agent}-seed={seed}",
            shared | {"env": f"ALE/{game}-v5", "agent": agent, "seed": seed},
            episodes,
            threads=max(1, torch.get_num_threads() // workers),
        )
        for seed in seeds
        for game in PAPER
        for agent in agents
        if game in games
    }

    head = [
        f"Mean score of {episodes} games after {steps:,} steps, seeds {', '.join(map(str, seeds))}"
        + (", ± the standard error over seeds." if len(seeds) > 1 else ".")
    ]
    if departures := [f"{name}={value}" for name, value in settings.items() if value != published[name]]:
        head.append(f"**Not reproduced**: these runs depart from the paper, with {', '.join(departures)}.")
    returns = defaultdict(list)
    for (game, agent, _), score in zip(jobs, scores(list(jobs.values()), workers), strict=True):
        returns[game, agent].append(score)
        text = "\n".join([*head, "", *table(returns, len(seeds)), ""])
        (root / "table.md").write_text(text, encoding="utf-8")
    print(text, end="")


if __name__ == "__main__":
    with plain_errors():
        tyro.cli(main, description=__doc__)
