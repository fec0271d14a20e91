from enum import Enum, StrEnum

import numpy as np
import pytest
import torch
from gymnasium import spaces as gym
from hypothesis import given
from hypothesis import strategies as st
from rl_tasks import TINY, Sampler, assemble

from particlerl.agents import load
from particlerl.config import UsageError
from particlerl.envs.inputs import Normalizer
from particlerl.spaces import Spaces
from particlerl.train import train

Key, Other = StrEnum("Key", "SPEED"), Enum("Other", "ONE")
NESTED = gym.Dict(
    camera=gym.Box(0, 255, (41, 50, 3), np.uint8),
    pair=gym.Tuple([gym.Discrete(3, start=-1), gym.Box(-1, 1, (2, 2))]),
    dice=gym.MultiDiscrete([[2, 3]], start=[[1, 5]]),
)


@pytest.mark.parametrize(
    ("observation", "action"),
    [
        (gym.Discrete(4, start=2), gym.Discrete(3, start=-1)),
        (
            gym.Box(-np.inf, np.inf, (), np.float64),
            gym.Box(np.float32([0, -np.inf]), np.float32([9, np.inf])),
        ),
        (gym.MultiDiscrete([2, 5]), gym.MultiDiscrete([[2, 3], [4, 1]], start=[[0, 1], [2, 3]])),
        (gym.Box(0, 1, (36, 36)), gym.Box(-3, 3, (2, 1), np.int32)),
        (gym.Box(0, 255, (7, 7, 3), np.uint8), gym.Box(0, 1, (1,))),
        (NESTED, gym.Discrete(2)),
        (gym.MultiBinary([2, 3]), gym.MultiBinary(3)),
        (gym.Dict(mission=gym.Text(9), facing=gym.Discrete(4)), gym.Discrete(2)),
        (gym.Text(9), gym.Box(0, np.inf, (2,), np.int64)),
        (gym.Dict({Key.SPEED: gym.Box(0, 1), np.str_("gear"): gym.Discrete(2)}), gym.Discrete(2)),
        (gym.Dict({Other.ONE: gym.Box(0, 1), np.int64(1): gym.Discrete(2)}), gym.Discrete(2)),
    ],
)
def test_a_space_trains_and_the_saved_agent_acts_in_it(observation, action, tmp_path):
    agent = load(train(lambda: Sampler(observation, action), out=tmp_path, **TINY))
    for reward in (None, 0.5):
        assert action.contains(agent.act(observation.sample(), reward))
    assert action.contains(agent.act(observation.sample(), 0.0, greedy=True))


def test_nested_observations_are_flattened_to_the_right_places():
    agent, _, _ = assemble(lambda: Sampler(NESTED, gym.Discrete(2)), normalize_observations=False)
    camera = np.random.default_rng(0).integers(0, 256, (1, 41, 50, 3), np.uint8)
    batch = {"camera": camera, "pair": ([1], [[[0.1, 0.2], [0.3, 0.4]]]), "dice": [[[1, 6]]]}
    yes = np.ones(1, bool)
    seen = agent.preprocess(
        agent.spaces.split(batch), agent.spaces.zero_action(1), np.zeros(1), yes, yes
    ).observation
    categorical = (
        [0, 0, 1, 1, 0, 0, 1, 0]
        if agent.spaces.observation[1].path[0] == "pair"
        else [1, 0, 0, 1, 0, 0, 0, 1]
    )
    torch.testing.assert_close(seen["vector"][0, 0], torch.tensor([0.1, 0.2, 0.3, 0.4, *categorical]))
    np.testing.assert_array_equal(seen["image0"][0], camera.transpose(0, 3, 1, 2))


def test_actions_span_the_bounds_of_a_box():
    box = gym.Box(np.float32([0, -np.inf, 2]), np.float32([10, np.inf, np.inf]))
    actions = Spaces.from_gymnasium(box, box).action_to_env(np.array([[-1, -7, 0], [0.5, 7, 3], [4, 0, 0]]))
    np.testing.assert_array_equal(actions, [[0, -7, 4], [7.5, 7, 10], [10, 0, 4]])


LARGEST = np.finfo(np.float32).max


@pytest.mark.parametrize(
    ("box", "taken"),
    [
        (gym.Box(20, np.inf), [20, 20, 40, 60, 100]),
        (gym.Box(-np.inf, -20), [-100, -60, -40, -20, -20]),
        (gym.Box(-1000, np.inf), [-3, -1, 0, 1, 3]),
        (gym.Box(-LARGEST, LARGEST), [-3, -1, 0, 1, 3]),
        (gym.Box(0, LARGEST), [0, 0, 1, 2, 4]),
        (gym.Box(0, np.inf, dtype=np.int64), [0, 0, 1, 2, 4]),
        (gym.Box(-np.inf, np.inf, dtype=np.int32), [-3, -1, 0, 1, 3]),
        (gym.Box(0, 254, dtype=np.uint8), [0, 0, 127, 254, 254]),
    ],
    ids=repr,
)
def test_a_box_without_a_real_bound_has_usable_actions(box, taken):
    actions = Spaces.from_gymnasium(box, box).action_to_env(np.float32([[-3], [-1], [0], [1], [3]]))
    assert actions[:, 0].tolist() == taken


def test_a_tuple_may_be_given_as_a_list_and_a_missing_part_is_named():
    agent, _, _ = assemble(lambda: Sampler(NESTED, gym.Discrete(2)), agent="dqn")
    observation, features = NESTED.sample(), []
    for pair in observation["pair"], list(observation["pair"]):
        agent.act(observation | {"pair": pair})
        features.append(agent.belief.features)
    assert features[0].equal(features[1])
    with pytest.raises(UsageError, match=r"observation\['pair'\]\[1\] is missing"):
        agent.act(observation | {"pair": [0]})


def test_a_mission_reaches_the_agent_with_the_order_of_its_words():
    spaces = Spaces.from_gymnasium(gym.Text(30), gym.Discrete(2))
    (codes,) = spaces.split(("put red on blue", "put blue on red", "put red on blue", ""))
    assert (codes[0] != codes[1]).any() and (codes[0] == codes[2]).all() and not codes[3].any()


@pytest.mark.parametrize(
    ("observation", "action", "name"),
    [
        (gym.Dict(a=gym.Sequence(gym.Discrete(2))), gym.Discrete(2), "Sequence observations"),
        (gym.Discrete(2), gym.Tuple([gym.Discrete(2)]), "Tuple actions"),
    ],
)
def test_other_spaces_are_refused_by_name_before_a_folder_is_made(observation, action, name, tmp_path):
    with pytest.raises(UsageError, match=name):
        train(lambda: Sampler(observation, action), out=tmp_path / "run", **TINY)
    assert not (tmp_path / "run").exists()


@given(exponent=st.integers(-20, 20), shift=st.floats(-1e4, 1e4), batch=st.integers(1, 20))
def test_the_normalizer_matches_the_whole_sample_in_any_units(exponent, shift, batch):
    sample = np.random.default_rng(0).normal(size=(60, 2))
    data = np.column_stack([sample + shift, np.full(60, shift + 0.1)]) * 10.0**exponent
    normalizer = Normalizer((3,))
    for start in range(0, 60, batch):
        normalizer.update(data[start : start + batch])
    np.testing.assert_allclose(normalizer(data)[:, :2], (sample - sample.mean(0)) / sample.std(0), atol=1e-6)
    np.testing.assert_allclose(normalizer(data)[:, 2], 0, atol=0.01)
