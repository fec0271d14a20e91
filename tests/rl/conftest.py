import pytest
import torch
from rl_tasks import TINY, tiny

from particlerl.train import train


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(scope="session")
def hike_runs(tmp_path_factory):
    """Two seeds of the joint agent and one of the RNN, barely trained. Tests must not write to them."""
    root = tmp_path_factory.mktemp("hike")
    return [
        train(out=root / f"{agent}{seed}", **tiny(agent, seed=seed, episode_limit=10, steps=128))
        for agent, seed in (("joint", 0), ("joint", 1), ("rnn", 0))
    ]


@pytest.fixture(scope="session")
def pong_run(tmp_path_factory):
    settings = TINY | {"steps": 32, "preset": "paper", "flicker": 0.5, "episode_limit": 30}
    return train("ALE/Pong-v5", out=tmp_path_factory.mktemp("pong"), **settings)
