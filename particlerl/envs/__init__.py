"""Environments. Importing this package registers them with Gymnasium, under `particlerl/`."""

import gymnasium
from ale_py import roms
from ale_py.registration import rom_id_to_name

from particlerl.envs.cassandra import read_pomdp
from particlerl.envs.classics import heaven_hell, t_maze, tiger
from particlerl.envs.laws import Integers
from particlerl.envs.make import make_envs
from particlerl.envs.model import Model
from particlerl.envs.pomdp import POMDP
from particlerl.envs.simulation import Simulation
from particlerl.envs.tabular import Tabular

__all__ = [
    "POMDP",
    "Integers",
    "Model",
    "Simulation",
    "Tabular",
    "heaven_hell",
    "make_envs",
    "read_pomdp",
    "t_maze",
    "tiger",
]

gymnasium.register(
    "particlerl/MountainHike-v0",
    entry_point="particlerl.envs.mountain_hike:mountain_hike",
    vector_entry_point="particlerl.envs.mountain_hike:MountainHike",
    max_episode_steps=75,
)
gymnasium.register(
    "particlerl/VelocityPendulum-v0",
    entry_point="particlerl.envs.pendulum:VelocityPendulum",
    max_episode_steps=200,
)
# The step limits are `finite.horizon` of each task's discount.
for _name, _single, _vector, _limit in (
    ("Tiger", "classics:tiger_env", "classics:tiger_envs", 135),
    ("TMaze", "classics:t_maze_env", "classics:t_maze_envs", None),
    ("HeavenHell", "classics:heaven_hell_env", "classics:heaven_hell_envs", 688),
    ("LightDark", "light_dark:light_dark_env", "light_dark:light_dark_envs", 135),
    ("RockSample", "rock_sample:rock_sample_env", "rock_sample:RockSample", 135),
):
    gymnasium.register(
        f"particlerl/{_name}-v0",
        entry_point=f"particlerl.envs.{_single}",
        vector_entry_point=f"particlerl.envs.{_vector}",
        max_episode_steps=_limit,
    )
for _game in roms.get_all_rom_ids():
    if f"ALE/{rom_id_to_name(_game)}-v5" in gymnasium.registry:  # not the games that need two players
        gymnasium.register(
            f"particlerl/Flickering{rom_id_to_name(_game)}-v0",
            entry_point="particlerl.envs.atari:flickering_atari",
            vector_entry_point="particlerl.envs.atari:flickering_atari_vector",
            kwargs={"game": _game, "flicker": 0.5},
        )
