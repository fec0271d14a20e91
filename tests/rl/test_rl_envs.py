import subprocess
import sys
from functools import cache

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from gymnasium.utils.env_checker import check_env
from rl_tasks import Counter, Sampler, assemble

from particlerl.config import UsageError
from particlerl.envs import make_envs
from particlerl.envs.mountain_hike import terrain

HIKE = "particlerl/MountainHike-v0"


def test_terrain_has_the_published_values():
    points = torch.tensor([[-0.85, -0.85], [0, 0], [0.7, 0.5], [1.01, 0], [0, -1.01]], dtype=torch.float64)
    np.testing.assert_allclose(terrain(points), [-4.913870, -0.669760, -0.240572, -6, -6], atol=1e-6)


def test_hike_moves_observes_and_pays_as_defined():
    envs = make_envs(HIKE, 20_000, {"noise": 1.5, "distractors": 3})
    _, info = envs.reset(seed=0)
    start = info["position"]
    np.testing.assert_allclose([start.mean(0), start.std(0)], [[-0.85] * 2, [0.1] * 2], atol=3e-3)
    observation, reward, _, _, info = envs.step(np.ones((20_000, 2)))
    move, error = info["position"] - start, observation[:, :2] - 10 * info["position"]
    np.testing.assert_allclose([move.mean(0), move.std(0)], [[0.05 / 2**0.5] * 2, [0.025] * 2], atol=6e-4)
    np.testing.assert_allclose([error.mean(), error.std()], [0, 1.5], atol=0.03)
    np.testing.assert_allclose(reward, terrain(torch.tensor(info["position"])).numpy() - 0.1 * 0.05 * 2**0.5)
    assert observation[:, 2:].std() == pytest.approx(20 / 12**0.5, rel=0.02)


def test_hike_truncates_after_75_steps_and_resets_in_the_same_step():
    envs = make_envs(HIKE, 50, {"noise": 0})
    envs.reset(seed=0)
    for step in range(1, 76):
        observation, _, terminated, truncated, info = envs.step(np.full((50, 2), 0.3))
        assert not terminated.any() and (truncated == (step == 75)).all()
    np.testing.assert_allclose(info["final_obs"], 10 * info["position"], rtol=1e-6)
    assert observation.mean() == pytest.approx(-8.5, abs=0.4)


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize("name", ["MountainHike", "LightDark", "VelocityPendulum", "FlickeringPong"])
def test_registered_environments_pass_gymnasiums_checker(name):
    env = gymnasium.make(f"particlerl/{name}-v0")
    check_env(env.unwrapped, skip_render_check=True, skip_close_check=True)


def test_one_hiker_is_truncated_at_75_with_its_last_observation():
    env = gymnasium.make(HIKE, noise=0)
    env.reset(seed=0)
    steps = [env.step(np.float32([0.3, 0.3])) for _ in range(75)]
    assert [step[3] for step in steps] == [False] * 74 + [True]
    np.testing.assert_allclose(steps[-1][0], 10 * steps[-1][4]["position"], rtol=1e-6)


def test_gymnasium_finds_the_environments_by_module():
    code = f"import gymnasium; gymnasium.make('particlerl.envs:{HIKE}').reset()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_flicker_blanks_the_stated_share_and_nothing_else():
    plain, flickering = (
        make_envs(HIKE, 4000, episode_limit=1),
        make_envs(HIKE, 4000, episode_limit=1, flicker=0.3),
    )
    plain.reset(seed=3), flickering.reset(seed=3)
    (expected, reward, *_, plain_info), (seen, same_reward, *_, info) = (
        envs.step(np.zeros((4000, 2))) for envs in (plain, flickering)
    )
    shown = ~info["blank"][:, None]
    assert info["blank"].mean() == pytest.approx(0.3, abs=0.03)
    np.testing.assert_array_equal(seen, expected * shown)
    np.testing.assert_array_equal(info["final_obs"], plain_info["final_obs"] * shown)
    np.testing.assert_array_equal(reward, same_reward)


def test_flicker_hides_rewards_from_the_filter_but_not_from_the_learner():
    agent, _, stream = assemble(flicker=0.5, flicker_rewards=True, normalize_observations=False, num_envs=64)
    transition = stream.step(agent.spaces.zero_action(64))
    blank = (stream.inputs.observation["vector"][0] == 0).all(-1)
    assert blank.any() and (stream.inputs.reward_seen[0] == ~blank).all()
    assert (stream.inputs.reward[0, blank] == 0).all() and (transition.reward < 0).all()


def test_a_lost_life_ends_the_learning_episode_but_scores_are_whole_unclipped_games():
    agent, _, stream = assemble("ALE/MsPacman-v5", clip_rewards=True, num_envs=1, minibatches=1, stagger=0)
    assert stream.inputs.observation["image0"].shape == (1, 1, 1, 84, 84)
    lives, clipped = 0, 0.0
    while not stream.episodes:
        transition = stream.step(agent.spaces.zero_action(1))
        assert stream.inputs.first.item() == transition.terminated.item()
        lives, clipped = lives + transition.terminated.item(), clipped + transition.reward.item()
    assert lives == 3
    assert stream.episodes[0].total == 10 * clipped > 0  # a dot is worth 10


def test_a_flickering_id_is_not_flickered_twice():
    assert make_envs("particlerl/FlickeringPong-v0", 1).probability == 0.5
    envs = make_envs("particlerl/FlickeringPong-v0", 1, flicker=0.0)
    envs.reset(seed=0)
    assert all(envs.step([0])[0].any() for _ in range(20))


def test_staggering_puts_episodes_out_of_phase_and_scores_only_whole_ones():
    agent, _, stream = assemble(lambda: Counter(length=8), stagger=8, normalize_observations=False)
    for _ in range(23):
        stream.step(agent.spaces.zero_action(4))
    assert stream.inputs.observation["vector"].flatten().tolist() == [7, 5, 3, 1]
    assert {episode.total for episode in stream.episodes} == {8}


@pytest.mark.parametrize(
    ("env", "kwargs", "message"),
    [
        ("Nowhere-v0", {}, "Nowhere"),
        ("no_such_module:Task-v0", {}, "no_such_module"),
        (HIKE, {"nois": 1}, "nois"),
        (HIKE, {"noise": -1}, "noise"),
        (lambda: Sampler(Discrete(2), Discrete(2)), {}, "flicker needs Box"),
        (cache(Counter), {}, "same object"),
    ],
)
def test_a_bad_environment_is_refused_with_its_cause(env, kwargs, message):
    with pytest.raises(UsageError, match=message):
        make_envs(env, 2, kwargs, flicker=0.5)
