"""The light networks on pixels, against plain forms in float64, and on a task that needs them."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gymnasium.spaces import Box, Dict, Discrete
from rl_tasks import Sampler, assemble, pixels, tiny

import particlerl as prl
from particlerl import plot
from particlerl.agents import configure, load, presets
from particlerl.config import Task
from particlerl.evaluate import evaluate, play, trial
from particlerl.learners.actor_critic import replay
from particlerl.nn.foreground import Background, ForegroundEncoder, ForegroundModel
from particlerl.train import train

SHAPES = [(1, 84, 84), (3, 37, 50)]


def frames_of(shape, blank, dtype=torch.uint8):
    """[3, 5, *shape]: grey with a few bright pixels, and zeros with probability `blank`."""
    torch.manual_seed(0)
    frames = (torch.randint(80, 90, (3, 5, *shape)) + 150 * (torch.rand(3, 5, *shape) < 0.02)).byte()
    frames *= (torch.rand(3, 5) >= blank)[..., None, None, None]
    return frames if dtype == torch.uint8 else frames / 255


def standardised(frames, seen):
    variance, mean = torch.var_mean(seen.double().flatten(0, 1) / 255, 0, correction=0)
    return (frames.double() / 255 - mean) / (variance + 1 / 256).sqrt()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_the_background_has_the_moments_of_the_frames_shown(dtype):
    frames, background = frames_of(SHAPES[1], 0, dtype), Background("image0", SHAPES[1])
    for step in frames:
        background.update(torch.cat([step, 0 * step[:2]]))
        background.update(0 * step)
    expected = standardised(frames_of(SHAPES[1], 0), frames_of(SHAPES[1], 0))
    torch.testing.assert_close(background(frames[0]), expected[0].float(), atol=1e-4, rtol=1e-4)


def test_the_background_follows_a_change_of_scene():
    background = Background("image0", (1, 1, 1))
    for grey in [0.2] * 2000 + [0.7] * 2000:
        background.update(torch.full((1, 1, 1, 1), grey))
    assert background.running_mean.item() == pytest.approx(0.7 - 0.5 * np.exp(-4), abs=1e-3)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("blank", [0, 0.5, 1])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_encoder_is_its_convolutions_of_pixels_and_gives_blank_frames_zeros(shape, blank, backend):
    seen, frames, encoder = frames_of(shape, 0), frames_of(shape, blank), ForegroundEncoder("image0", shape)
    encoder.background.update(seen.flatten(0, 1))
    first, _, second, _ = encoder.convolutions
    maps = F.conv2d(
        standardised(frames, seen).flatten(0, 1).float(), F.pixel_shuffle(first.weight, 4), first.bias, 4
    )
    code = encoder.norm(encoder.linear(second(maps.relu()).relu().permute(0, 2, 3, 1).flatten(1))).relu()
    expected = code.view(3, 5, -1) * frames.flatten(2).bool().any(2, keepdim=True)
    with prl.use_backend(backend):
        same_with_gradients(encoder(frames), expected, encoder)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("blank", [0, 0.5, 1])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_model_scores_the_cells_that_stand_out_and_no_blank_frame(shape, blank, backend):
    seen, frames = frames_of(shape, 0), frames_of(shape, blank)
    model = ForegroundModel(2, 6, "image0", shape)
    model.background.update(seen.flatten(0, 1))
    action, features = torch.randn(3, 5, 2), torch.randn(3, 5, 4, 6)
    cells = F.max_pool2d(standardised(frames, seen).abs().flatten(0, 1), 3, ceil_mode=True) > 1
    assert blank or 0.05 < cells.float().mean() < 0.5
    means = model.mean(action, features)
    assert means.shape == (3, 5, 4, *shape)
    means = means[..., ::3, ::3].double()
    terms = torch.where(cells.unflatten(0, (3, 5, 1)), means, 1 - means).log().sum((3, 4, 5))
    expected = terms.float() * frames.flatten(2).bool().any(2, keepdim=True)
    with prl.use_backend(backend):
        same_with_gradients(model.log_prob(action, features, frames), expected, model)


def same_with_gradients(actual, expected, module):
    weights = torch.rand_like(expected)
    ours, plain = (
        (x, torch.autograd.grad(x, list(module.parameters()), weights)) for x in (actual, expected)
    )
    torch.testing.assert_close(ours, plain, atol=2e-3, rtol=2e-3)


def test_a_replay_meets_the_background_that_the_agent_acted_on():
    agent, learner, stream = assemble(pixels, foreground=True, flicker=0.5)
    for _ in range(3):
        rollout = learner.collect(stream)
    torch.testing.assert_close(
        replay(agent.network, rollout).policy.log_prob(rollout.action), rollout.log_prob
    )


def test_the_paper_preset_takes_nothing_from_the_pixel_defaults(monkeypatch):
    task = Task(pixels=True, atari=True)
    expected = configure(task, preset="paper")
    assert configure(task).foreground and not (expected.foreground or expected.overlap)
    for name in list(presets.PIXELS):
        monkeypatch.delitem(presets.PIXELS, name)
    assert configure(task, preset="paper") == expected


@pytest.mark.parametrize("agent", ["rnn", "dpfrl", "drqn", "adrqn", "ddrqn", "vrm"])
def test_each_recurrent_agent_keeps_its_background_and_leaves_it_alone_when_scored(agent, tmp_path):
    space = Dict(camera=Box(0, 255, (40, 36, 3), np.uint8), depth=Box(0, 1, (1, 36, 36)), speed=Box(0, 1))
    env = partial(Sampler, space, Box(-1, 1) if agent == "vrm" else Discrete(3))
    settings = tiny(agent, Task(pixels=True), foreground=True)
    loaded = load(train(env, out=tmp_path, **settings))
    backgrounds = [x for x in loaded.network.belief.modules() if isinstance(x, Background)]
    before = [x.running_mean.clone() for x in backgrounds]
    assert {x.key for x in backgrounds} == {"image0", "image1"}
    assert all(abs(mean.mean() - 0.5) < 0.02 for mean in before)
    evaluate(loaded, 2, env=env)
    torch.testing.assert_close([x.running_mean for x in backgrounds], before, atol=0, rtol=0)


class Dot(gymnasium.Env):
    """A dot crosses a textured scene in one of two lanes. Naming the lane pays 1."""

    observation_space, action_space = Box(0, 255, (1, 36, 36), np.uint8), Discrete(2)
    SCENE = np.random.default_rng(0).integers(40, 140, (1, 36, 36), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.lane, self.column = self.np_random.integers(2), self.np_random.integers(3)
        return self._frame(), {}

    def step(self, action):
        self.column += 1
        return self._frame(), float(action == self.lane), self.column == 11, False, {}

    def _frame(self):
        frame = self.SCENE.copy()
        frame[0, 9 + 15 * self.lane, 3 * self.column] = 255
        return frame


gymnasium.register("Dot-v0", entry_point=Dot)


def test_the_default_follows_a_single_pixel_through_blank_frames(tmp_path):
    small = {"num_envs": 16, "rollout": 8, "hidden_size": 32, "learning_rate": 0.01, "steps": 4096}
    agent = load(train("Dot-v0", flicker=0.5, out=tmp_path, progress=False, device="cpu", **small))
    found = []
    with trial(agent, 64, 0) as stream:
        for _, (inputs, state, draws, belief) in zip(range(8), play(agent, stream), strict=False):
            means = agent.network.belief.reconstruct(inputs, state, draws)["image0"][0].flatten(2)
            mixed = (belief.log_weights[0].exp()[..., None] * means).sum(1)
            dot = stream.unhidden()["image0"][0].flatten(1).argmax(1, keepdim=True)
            blank = inputs.observation["image0"][0].flatten(1).amax(1) == 0
            found.append((mixed.gather(1, dot)[:, 0] == mixed.amax(1))[blank])
    assert torch.cat(found[3:]).float().mean() > 0.6  # of 24 places
    assert evaluate(agent, 200)["return_mean"] > 8  # of 10, and 5 by chance

    true, observed, _ = np.array(plot.frames(tmp_path, count=12, skip=0).axes).reshape(3, 12)
    assert all(axes.images[0].get_array().max() == 1 for axes in true)
    assert {axes.images[0].get_array().max() for axes in observed} == {0, 1}
