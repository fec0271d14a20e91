"""Training steps a second for every agent, and where the time goes.

    python bench/train.py
    python bench/train.py --task pong --agents joint dvrl --settings '{"preset": "paper"}'

Each agent runs beside its plain baseline: the same settings in float32, eager, on the `reference` back
end. "Forward" is all that is not environment, backward or optimiser. On a GPU the shares are the host's.
"""

import json
import runpy
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

import torch
import tyro
from harness import measure

import particlerl as prl
from particlerl.agents import AGENTS, Agent, configure
from particlerl.agents.settings import Flags
from particlerl.cli import plain_errors
from particlerl.config import Config
from particlerl.envs.make import envs_for, probe, spaces_of
from particlerl.envs.stream import Stream
from particlerl.info import describe
from particlerl.learners.optimizer import Optimizer
from particlerl.run import host
from particlerl.run.graphs import WARM_UP_CALLS
from particlerl.run.loop import runtime_for

Task = Literal["vector", "pong"]
HIKE, MAZE, PONG = "particlerl/MountainHike-v0", "particlerl/TMaze-v0", "ALE/Pong-v5"
Q_AGENTS = ("dqn", "dbqn", "drqn", "adrqn", "ddrqn")
NOT_ON_PONG = ("dbqn", "vrm")  # one needs a tabular model, and the other continuous actions
# A shorter warm-up and a smaller buffer leave the cost of a step as it is.
SHORT = {"warmup": 500, "replay_size": 20_000, "pretraining": 1}
OPTIONAL = (*SHORT, "cuda_graphs")  # for the agents that have them
PARTS = [
    ("environment", Stream, "step"),
    ("backward", torch.Tensor, "backward"),
    ("optimiser", Optimizer, "apply"),
]


@contextmanager
def training(task: Task, **settings: Any) -> Iterator[Callable[[], int]]:
    """A function that acts and learns once and returns its steps, from after the warm-up and the history."""
    pong, name = task == "pong", settings["agent"]
    settings = (
        {"env": PONG, "flicker": 0.5} if pong else {"env": MAZE if name in Q_AGENTS else HIKE}
    ) | settings
    own = Flags(settings).table
    settings = {key: value for key, value in (SHORT | settings).items() if key in own or key not in OPTIONAL}
    config = configure(probe(Config(**settings), None), **settings)
    with closing(envs_for(config, config.num_envs)) as envs, host.using_threads(config.threads):
        torch.manual_seed(config.seed)
        agent = Agent(spaces_of(envs), config, config.device)
        learner = agent.recipe.learner(agent.network.train(), config, runtime_for(agent))
        stream = Stream(envs, agent.preprocess, config.seed, learn=True)

        def iterate() -> int:
            learner.iterate(stream, 0.0)
            return config.num_envs * config.rollout

        lead = config.get("history", 0) + config.get("overlap", 0) * config.rollout
        while stream.steps <= lead or not learner.trained:
            iterate()
        if agent.network.device.type == "cuda":  # until every graph is captured
            for _ in range(WARM_UP_CALLS + 2):
                iterate()
        yield iterate


def speed(task: Task, seconds: float, **settings: Any) -> tuple[float, list[float]]:
    """Steps a second in the median iteration, and each part's share of the time."""
    spent: Counter[str] = Counter()

    def timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            spent[part] -= time.perf_counter()
            result = function(*args, **kwargs)
            spent[part] += time.perf_counter()
            return result

        return call

    with training(task, **settings) as iterate, ExitStack() as patches:
        for part, owner, name in PARTS:
            patches.enter_context(patch.object(owner, name, timed(part, getattr(owner, name))))
        iterate, rates = timed("all", iterate), []
        while spent["all"] < seconds or len(rates) < 3:
            before = spent["all"]
            rates.append(iterate() / (spent["all"] - before))
    total = spent.pop("all")
    spent["forward"] = total - spent.total()
    return statistics.median(rates), [
        spent[part] / total for part in ("environment", "forward", "backward", "optimiser")
    ]


def peer_speed(task: Task, device: str) -> float:
    """sb3-contrib's RecurrentPPO: as in the experiments on vectors, and with our batches on Pong."""
    import gymnasium
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env

    peer = runpy.run_path(str(Path(__file__).parents[1] / "experiments" / "recurrent_ppo.py"))
    if task == "pong":
        envs = make_vec_env(lambda: gymnasium.make("particlerl/FlickeringPong-v0"), 64)
        model = RecurrentPPO("CnnLstmPolicy", envs, n_steps=16, batch_size=256, n_epochs=2, device=device)
    else:
        model = RecurrentPPO(
            "MlpLstmPolicy",
            make_vec_env(lambda: gymnasium.make(HIKE), peer["PEER_ENVS"]),
            device=device,
            **peer["PEER"],
        )
    steps = model.n_envs * model.n_steps
    with host.using_threads(0 if task == "pong" else 1):  # as for our agents: on vectors, more are no faster
        seconds = measure({"peer": lambda: model.learn(steps, reset_num_timesteps=False)}, 1.0)["peer"]
    return steps / seconds


def matmul_rates(device: str) -> dict[str, float]:
    """GFLOP/s on square matrices. A CPU's float32 convolutions go to another library than its products."""
    side = 2048
    a, b = torch.randn(2, side, side, device=device)
    narrow = a.bfloat16(), b.bfloat16()
    calls = {
        "float32 matmul": lambda: a @ b,
        "the same as a convolution": lambda: torch.conv2d(
            a.view(16, 1, -1, side).movedim(-1, 1), b[..., None, None]
        ),
        "bfloat16 matmul": lambda: torch.mm(*narrow),
    }
    return {name: 2 * side**3 / seconds / 1e9 for name, seconds in measure(calls, 0.3).items()}


def main(
    task: Task = "vector",
    agents: tuple[str, ...] = tuple(AGENTS),
    settings: str = "{}",
    seconds: float = 2.0,
    device: str = "cuda" if torch.cuda.is_available() else "cpu",
    peer: bool = True,
) -> None:
    print(*(f"{name}: {value}" for name, value in describe().items()), sep="\n")
    print(*(f"{name}: {rate:.0f} GFLOP/s" for name, rate in matmul_rates(device).items()), sep="; ")
    print(
        "\n| Agent | Steps/s | Over plain | Environment | Forward | Backward | Optimiser |\n"
        + "|---" * 7
        + "|"
    )
    for name in (name for name in agents if task != "pong" or name not in NOT_ON_PONG):
        common = json.loads(settings) | {"agent": name, "device": device}
        with prl.use_backend("reference"):
            plain, _ = speed(task, seconds, **common | {"precision": "float32", "cuda_graphs": False})
        for precision in ("float32", "bfloat16")[: 2 if task == "pong" else 1]:
            rate, shares = speed(task, seconds, **common | {"precision": precision})
            cells = [f"`{name}`, {precision}", f"{rate:,.0f}", f"{rate / plain:.2f}×"]
            print("|", " | ".join(cells + [f"{share:.0%}" for share in shares]), "|", flush=True)
    if peer:
        print(f"| RecurrentPPO | {peer_speed(task, device):,.0f} |" + " |" * 5)


if __name__ == "__main__":
    host.retain_memory()
    with plain_errors():
        tyro.cli(main, description=__doc__)
