"""Run folders of earlier formats, brought up to the present one as they are read.

A setting that an older run lacks takes its default, and needs nothing here. Any other change to the meaning
of `config.json` or the keys of a checkpoint raises `FORMAT`, and adds its step.
"""

import math
from pathlib import Path
from typing import IO, Any

import gymnasium
import numpy as np
import torch

from particlerl.config import UsageError
from particlerl.envs.cassandra import read_pomdp
from particlerl.envs.finite import horizon
from particlerl.envs.make import is_atari, is_pomdp_file
from particlerl.spaces import plain_key

FORMAT = 3

# Up to format 2, these took any value by its truth.
_SWITCHES = (
    *("flicker_rewards", "clip_rewards", "normalize_observations", "normalize_returns", "reward_in_filter"),
    *("prior_in_weights", "batch_norm", "joint_optimization", "anneal", "overlap", "cuda_graphs"),
)


def version(saved: Any, file: Path) -> int:
    if not isinstance(saved, dict) or not isinstance(saved.get("format"), int):
        raise UsageError(f'{file} was not written by particlerl: it has no integer as its "format"')
    if saved["format"] > FORMAT:
        raise UsageError(
            f"{file} has format {saved['format']}, and this version reads up to {FORMAT}: upgrade"
        )
    return saved["format"]


def upgrade_settings(saved: dict[str, Any], model: Path | None) -> None:
    """From format 1 or 2. `model` is the run's `.pomdp` file.

    Episodes without a time limit took at most 2,000 steps, and a `.pomdp` file did not have to be UTF-8.
    """
    saved.update({name: bool(saved[name]) for name in _SWITCHES if name in saved})
    unlimited = saved.get("episode_limit") is None
    if model:
        try:
            discount = read_pomdp(model).discount
        except UsageError:
            discount = read_pomdp(model, "replace").discount
            saved["env_kwargs"] = saved.get("env_kwargs", {}) | {"errors": "replace"}
        if unlimited and 2000 < horizon(discount) < math.inf:
            saved["episode_limit"] = 2000
    elif unlimited and not is_pomdp_file(saved["env"]):
        # Whether a task has a limit may be known only once it is made, which reading must not do.
        spec = gymnasium.registry.get(saved["env"].rpartition(":")[2])
        if not (spec and (spec.max_episode_steps or spec.namespace == "particlerl" or is_atari(spec))):
            saved["wrapper"] = ["particlerl.envs.wrappers:DefaultLimit(2000)"]


def upgrade_checkpoint(saved: dict[str, Any]) -> None:
    """From format 1 or 2. The agent goes on acting as it learned to: without masks, and in its own units."""
    spaces, learner = saved["agent"]["spaces"], saved["learner"]
    spaces["maskable"] = saved["agent"]["normalizers"]["masked"] = False
    for part in spaces["observation"]:
        part["path"] = tuple(map(plain_key, part["path"]))
    if (action := spaces["action"])["kind"] == "real":
        bounded = np.isfinite([action["low"], action["high"]]).all(0)
        action["start"] = tuple(np.where(bounded, action["low"], -1).tolist())
        action["stop"] = tuple(np.where(bounded, action["high"], 1).tolist())
    for old in {"descent", "model_descent"} & learner.keys():
        learner[old.replace("descent", "optimizer")] = learner.pop(old)
    for owner in learner, learner.get("optimizer", {}), learner.get("model_optimizer", {}):
        for state in (x for optimizer in owner.get("optimizers", ()) for x in optimizer["state"].values()):
            if "square_avg" in state:  # RMSprop kept no count
                state.setdefault("step", torch.zeros((), dtype=torch.float32))


def upgrade_episodes(saved: dict[str, Any]) -> None:
    """Of the recent episodes, a checkpoint used to hold the returns alone."""
    if "returns" in saved:
        saved["episodes"] = [{"return": total} for total in saved.pop("returns")]


def key_types(file: IO[bytes]) -> list[Any]:
    """What `torch.load` needs for the keys of a Dict space, which formats 1 and 2 saved as they were.

    An enum's member is read as its value, so its module is never imported.
    """
    file.seek(0)
    scalar = np.str_().__reduce__()[0]
    foreign = [
        x for x in torch.serialization.get_unsafe_globals_in_checkpoint(file) if not x.startswith("numpy.")
    ]
    numpy = [scalar, np.dtype, *(type(np.dtype(kind)) for kind in ("U", "i4", "i8"))]
    return [*numpy, *((_itself, name) for name in foreign)]


def _itself(value: Any) -> Any:
    return value
