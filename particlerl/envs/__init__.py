"""Environments. Importing this package registers them with Gymnasium, under `particlerl/`."""

import gymnasium
from ale_py import roms
from ale_py.registration import rom_id_to_name

from particlerl.envs.make import make_envs

__all__ = ["make_envs"]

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
for _game in roms.get_all_rom_ids():
    if f"ALE/{rom_id_to_name(_game)}-v5" in gymnasium.registry:  # not the games that need two players
        gymnasium.register(
            f"particlerl/Flickering{rom_id_to_name(_game)}-v0",
            entry_point="particlerl.envs.atari:flickering_atari",
            vector_entry_point="particlerl.envs.atari:flickering_atari_vector",
            kwargs={"game": _game, "flicker": 0.5},
        )
