"""What a user does with a finished run: evaluate it, act with it, draw it."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from PIL import Image
from rl_tasks import TINY, Counter, assemble, tiny

from particlerl import evaluate as evaluation
from particlerl import plot
from particlerl.agents import configure, load
from particlerl.config import Task, UsageError
from particlerl.evaluate import evaluate, play, trial
from particlerl.run.folder import RunFolder
from particlerl.train import train


def test_every_environment_plays_its_quota_however_long_its_episodes(tmp_path):
    folder = train(Counter, out=tmp_path, discount=0.5, **TINY)
    lengths = iter([1] * 32 + [9] * 32)
    score = evaluate(folder, 128, env=lambda: Counter(length=next(lengths)))
    assert (score["episodes"], score["return_mean"]) == (128, 5)
    assert score["return_stderr"] == pytest.approx(4 / 127**0.5)
    assert score["discounted_return_mean"] == pytest.approx((1 + 2 - 0.5**8) / 2)
    lengths = iter([1, 9])
    assert evaluate(folder, 4, env=lambda: Counter(length=next(lengths)), num_envs=2)["return_mean"] == 5


def test_an_environment_from_python_must_be_passed_again_and_fit(tmp_path):
    folder = train(Counter, out=tmp_path, **TINY)
    with pytest.raises(UsageError, match="pass it again"):
        evaluate(folder)
    with pytest.raises(UsageError, match="differ"):
        evaluate(folder, env="CartPole-v1")


def test_evaluation_is_repeatable_and_changes_neither_the_agent_nor_the_random_state(hike_runs):
    agent = load(hike_runs[0])
    normalizers, random = agent.preprocess.state_dict(), torch.get_rng_state()
    assert evaluate(agent, 7) == evaluate(hike_runs[0], 7) != evaluate(agent, 7, seed=1)
    assert agent.preprocess.state_dict() == normalizers and torch.equal(torch.get_rng_state(), random)


def test_a_flicker_sweep_prints_a_json_line_for_each_level(hike_runs, capsys):
    evaluation.main(hike_runs[0], episodes=3, flicker=(0.0, 0.5, 1.0), json=True)
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["flicker"] for line in lines] == [0, 0.5, 1]
    assert len({line["return_mean"] for line in lines}) == 3
    assert all(-60 <= line["return_mean"] < line["discounted_return_mean"] < 0 for line in lines)


def test_videos_show_one_episode(hike_runs, pong_run, tmp_path):
    evaluation.main(hike_runs[0], episodes=1, video=tmp_path / "hike.gif")
    evaluation.main(pong_run, episodes=1, video=tmp_path / "pong.gif")
    with Image.open(tmp_path / "hike.gif") as hike, Image.open(tmp_path / "pong.gif") as pong:
        assert (hike.n_frames, hike.size, pong.size) == (10, (256, 256), (84, 84)) and pong.n_frames > 1


def test_an_environment_that_cannot_draw_itself_is_blamed(tmp_path):
    agent = load(train(Counter, out=tmp_path, **TINY))
    with pytest.raises(UsageError, match="render raised NotImplementedError"):
        evaluation.record(agent, tmp_path / "episode.gif", env=lambda render_mode: Counter())


@pytest.mark.parametrize("run", [0, 2])
def test_an_agent_alone_believes_and_does_what_it_does_in_a_stream(hike_runs, run):
    agent, seen = load(hike_runs[run]), []
    with trial(agent, 1, seed=4) as stream:
        hike = stream.envs.unwrapped
        step = hike.step
        seen.append((hike._observation[0].copy(), None))

        def spy(action):
            result = step(action)
            seen.append((result[0][0], result[1][0]))
            return result

        hike.step = spy
        moments = [moment for moment, _ in zip(play(agent, stream), range(6), strict=False)]
    torch.manual_seed(4)
    for arguments, moment, following in zip(seen, moments, moments[1:], strict=False):
        action = agent.act(*arguments)
        np.testing.assert_allclose(action, following.inputs.action[0, 0].clamp(-1, 1), atol=1e-6)
        torch.testing.assert_close(agent.belief.features, moment.belief.features[0, 0])
        torch.testing.assert_close(agent.belief.weights, moment.belief.log_weights[0, 0].exp())


@pytest.mark.parametrize("name", ["drqn", "ddrqn"])
def test_a_recurrent_q_agent_alone_remembers_what_it_does_in_a_batch(name):
    agent, _, _ = assemble(Counter, agent=name)
    with trial(agent, 2, 0, env=Counter) as stream:
        for age, moment in zip(range(3), play(agent, stream), strict=False):
            agent.act([age])
            torch.testing.assert_close(agent.belief.features, moment.belief.features[0, 0])


def test_a_probe_can_be_trained_on_an_agents_belief():
    agent, _, _ = assemble(Counter, agent="dqn", precision="bfloat16")
    agent.act([1])
    features, weights = agent.belief
    probe = torch.zeros(features.shape[1], requires_grad=True)
    (weights @ (features @ probe)).backward()
    torch.testing.assert_close(probe.grad, features[0])


def test_acting_refuses_a_missing_reward_and_a_wrong_shape(hike_runs):
    agent = load(hike_runs[0])
    agent.act([-8.0, -8.0])
    with pytest.raises(UsageError, match="filters on rewards"):
        agent.act([-8.0, -8.0])
    with pytest.raises(UsageError, match=r"shape \(3,\)"):
        agent.act([1.0, 2.0, 3.0], 0.0)


def test_an_agent_trained_with_batch_norm_acts_alone(pong_run):
    agent, env = load(pong_run), gymnasium.make("particlerl/FlickeringPong-v0")
    observation, reward, *_, info = env.step(agent.act(env.reset(seed=0)[0]))
    assert (
        agent.config.batch_norm and agent.act(observation, reward, hidden=info["blank"]) in env.action_space
    )
    assert agent.belief.weights.sum().item() == pytest.approx(1, abs=1e-5)


def test_curves_average_seeds_and_separate_agents(hike_runs):
    axes = plot.curves(hike_runs).axes[0]
    assert [line.get_label() for line in axes.lines] == ["joint (2 seeds)", "rnn"]
    finals = [RunFolder(folder).read_metrics()[-1]["return"] for folder in hike_runs]
    assert [line.get_ydata()[-1] for line in axes.lines] == pytest.approx([np.mean(finals[:2]), finals[2]])


def test_the_generalisation_plot_has_a_panel_for_each_flicker_of_training(hike_runs, tmp_path):
    blinking = train(out=tmp_path, flicker=0.5, episode_limit=10, **tiny("rnn"))
    plain, flickered = plot.flicker([blinking, *hike_runs], (0.0, 1.0), 3).axes
    assert (plain.get_title()[-2:], flickered.get_title()[-4:]) == (" 0", " 0.5")
    assert plain.lines[1].get_color() == flickered.lines[0].get_color() != plain.lines[0].get_color()
    scores = [[evaluate(run, 3, flicker=level)["return_mean"] for level in (0, 1)] for run in hike_runs[:2]]
    assert plain.lines[0].get_ydata() == pytest.approx(np.mean(scores, 0))


def logged(root, runs, **figures):
    """Folders of Atari runs with these settings, and one line of metrics each."""
    for number, settings in enumerate(runs):
        run = RunFolder(root / str(number))
        with run.locked(), run.metrics_writer(0) as log:
            run.write_config(configure(Task(pixels=True, atari=True), **settings))
            log({"step": 1, "return": 0} | figures)
    return sorted(root.iterdir())


@pytest.mark.parametrize(
    ("runs", "labels"),
    [
        ([{"agent": "dqn"}, {"agent": "drqn"}, {}], ["dqn", "drqn", "joint"]),
        ([{}, {"seed": 1, "cuda_graphs": False}], ["joint (2 seeds)"]),
        (
            [{"preset": "paper"}, {"preset": "paper", "clip_rewards": False}],
            ["joint, clip_rewards=true", "joint, clip_rewards=false"],
        ),
    ],
)
def test_labels_name_what_tells_runs_apart_and_not_what_pixels_imply(tmp_path, runs, labels):
    assert [line.get_label() for line in plot.curves(logged(tmp_path, runs)).axes[0].lines] == labels


def test_a_filter_with_one_of_its_metrics_and_one_line_of_them_is_drawn(tmp_path, capsys):
    folders = logged(tmp_path, [{"agent": "dpfrl"}], ess=2)
    (axes,) = plot.curves(folders, ("ess", "bound")).axes
    assert (axes.get_ylabel(), axes.lines[0].get_marker()) == ("effective sample size", "o")
    plot.main(tuple(folders), kind="filter", out=tmp_path / "bare")
    assert Path(capsys.readouterr().out.strip()).is_file()


def test_paths_start_in_the_corner(hike_runs):
    tracks = np.array([line.get_xydata() for line in plot.paths(hike_runs[:1]).axes[0].lines])
    assert tracks.shape == (8, 10, 2) and np.abs(tracks[:, 0] + 0.85).max() < 0.4


@pytest.mark.parametrize("kind", ["curves", "filter", "paths", "frames", "flicker"])
def test_the_command_draws_each_kind(kind, hike_runs, pong_run, tmp_path):
    plot.main((pong_run,) if kind == "frames" else tuple(hike_runs), kind=kind, out=tmp_path / "picture.png")
    with Image.open(tmp_path / "picture.png") as picture:
        assert np.asarray(picture).std() > 10


def test_skip_moves_the_frames_along_one_episode(pong_run):
    early, late = (plot.frames(pong_run, count=3, skip=skip).axes for skip in (20, 22))
    assert (early[2].images[0].get_array() == late[0].images[0].get_array()).all()
    assert (early[0].images[0].get_array() != late[0].images[0].get_array()).any()
    with pytest.raises(SystemExit, match="--skip must be at least 0"):
        plot.main((pong_run,), kind="frames", skip=-1)


@pytest.mark.parametrize(
    ("kind", "message"), [("frames", "no model of frames"), ("filter", "logged 'ess' or 'bound'")]
)
def test_a_picture_that_a_run_cannot_give_is_refused(kind, message, tmp_path):
    folder = train(Counter, out=tmp_path, **tiny("dqn"))
    with pytest.raises(SystemExit, match=message):
        plot.main((folder,), kind=kind, out=tmp_path / "picture.png")


def test_a_legend_covers_no_curve_and_stays_in_the_picture(tmp_path):
    runs = [{"env_kwargs": {"words": "long " * 40, "number": number}} for number in range(12)]
    figure = plot.curves(logged(tmp_path, runs))
    figure.draw_without_rendering()
    legend, panel = figure.legends[0].get_window_extent(), figure.axes[0].get_window_extent()
    assert legend.x0 >= 0 and legend.y0 >= 0 and legend.x1 <= figure.bbox.x1 and legend.y1 < panel.y0
    assert panel.height > 3 * figure.dpi
    assert len({(line.get_color(), line.get_linestyle()) for line in figure.axes[0].lines}) == 12
