"""Tables and plots for a paper."""

import csv
import io
from functools import partial

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rl_tasks import Counter, tiny
from scipy import stats

from particlerl import plot
from particlerl import table as tables
from particlerl.agents import configure
from particlerl.config import UsageError
from particlerl.evaluate import evaluate
from particlerl.run.folder import RunFolder
from particlerl.table import estimate, table
from particlerl.train import train


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Three seeds of rnn, of which one has gone further, and one of joint."""
    root = tmp_path_factory.mktemp("logs")
    for agent, seed, returns in (
        ("rnn", 0, [0, 1]),
        ("rnn", 1, [0, 2, 99]),
        ("rnn", 2, [0, 6]),
        ("joint", 0, [7]),
    ):
        run = RunFolder(root / agent).of_seed(seed)
        with run.locked(), run.metrics_writer(0) as log:
            run.write_config(configure(agent=agent, seed=seed, log_steps=1 + seed))
            for step, total in enumerate(returns, 1):
                own = {"info/is_success": 0.5} if seed == 0 else {}
                log({"step": 1000 * step, "return": total, "discounted_return": total / 2} | own)
    return root


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(2, 300), st.integers(0, 999))
def test_the_interval_is_student_s(count, seed):
    values = np.random.default_rng(seed).normal(size=count)
    mean, margin = estimate(values)
    expected = stats.t.interval(0.95, count - 1, values.mean(), stats.sem(values))
    assert (mean - margin, mean + margin) == pytest.approx(expected, abs=1e-5 * margin)


def test_a_table_compares_seeds_at_one_step_and_counts_each_once(root):
    text = table([root / "rnn", root / "joint", root / "rnn" / "seed-0"]).markdown()
    assert text.splitlines()[:4] == [
        "| Run | Seeds | Steps | return | discounted_return | info/is_success |",
        "| --- | ---: | ---: | ---: | ---: | ---: |",
        "| rnn | 3 | 2,000 | 3.0 ± 6.6 | 1.5 ± 3.3 |  |",
        "| joint | 1 | 1,000 | 7 | 3.5 | 0.5 |",
    ]


def test_labels_stay_text_in_markdown_and_csv(root, tmp_path, capsys):
    folders, labels = (root / "rnn", root / "joint"), ('=1+1, "a"', "a|b *c* _d_\n<e>")
    tables.main(folders, ("return",), labels=labels)
    assert r"| a\|b \*c\* \_d\_ \<e\> | 1 |" in capsys.readouterr().out
    tables.main(folders, ("return",), labels=labels, out=tmp_path / "table.CSV")
    first, second = csv.DictReader(io.StringIO((tmp_path / "table.CSV").read_text()))
    assert (first["run"], second["run"], second["return_low"]) == ("'" + labels[0], labels[1], "")
    assert float(first["return_high"]) == pytest.approx(3 + 4.302653 * (7 / 3) ** 0.5, rel=1e-5)


def test_a_table_of_fresh_episodes_holds_what_evaluate_gives(hike_runs):
    joint, rnn = table(hike_runs, episodes=3, env_kwargs={"noise": 9}).rows
    scores = [evaluate(run, 3, env_kwargs={"noise": 9})["return_mean"] for run in hike_runs]
    assert (joint.metrics["return"].mean, rnn.metrics["return"].mean) == (np.mean(scores[:2]), scores[2])


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        (tables.main, {"best": True}, "--best would change nothing here: it needs --episodes"),
        (tables.main, {"metrics": ("retrun",)}, "no 'retrun', but discounted_return, return"),
        (tables.main, {"labels": ("a", "b")}, "each of these 1 its own name: rnn"),
        (plot.main, {"metrics": ("return", "retrun")}, "logged 'retrun', but discounted_return"),
        (plot.main, {"kind": "paths", "ylim": (0, 1)}, "--ylim would change nothing in --kind paths"),
        (plot.main, {"kind": "flicker", "x": "seconds"}, "--x would change nothing"),
        (plot.main, {"size": (0, 1)}, "--size must be two positive numbers"),
        (plot.main, {"ylim": (np.nan, 1)}, "--ylim must be two finite numbers"),
    ],
)
def test_a_wrong_request_is_explained(command, options, message, root, tmp_path):
    with pytest.raises(SystemExit, match=message):
        command((root / "rnn",), out=tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_a_plot_takes_labels_limits_and_a_size_and_is_saved_for_print(root, tmp_path):
    labels, look = ("_$x^$", "b"), {"title": "$_$", "ylabel": "$^$", "ylim": (-1, 2), "size": (3.25, 2.5)}
    figure = plot.curves(sorted(root.iterdir()), "discounted_return", labels=labels, **look)
    assert [text.get_text() for text in figure.legends[0].get_texts()] == list(labels)
    assert (figure.axes[0].get_ylim(), figure.axes[0].lines[1].get_ydata()[-1]) == ((-1, 2), 1.5)
    plot.main(tuple(root.iterdir()), out=tmp_path / "curves.pdf", labels=labels, **look)
    pdf = (tmp_path / "curves.pdf").read_bytes()
    assert b"/MediaBox [ 0 0 234 180 ]" in pdf and b"/Type3" not in pdf and b"/FontFile2" in pdf


def test_runs_on_functions_are_named_and_played(tmp_path):
    def hike():
        return gymnasium.make("particlerl/MountainHike-v0")

    counter = partial(Counter, reward=2)
    folders = [
        train(x, out=tmp_path / str(i), episode_limit=3, **tiny("rnn")) for i, x in enumerate([counter, hike])
    ]
    assert [row.label for row in table(folders).rows] == ["rnn, env=Counter()", "rnn, env=hike()"]
    (axes,) = plot.flicker(folders[:1], (0, 1), 1, metrics=["discounted_return"], env=counter).axes
    assert axes.lines[0].get_ydata() == pytest.approx([2 * (1 + 0.97 + 0.97**2)] * 2)
    axes = plot.paths(folders[1:], 2, labels=["mine"], env=hike).axes[0]
    assert axes.get_title() == "mine" and [len(line.get_xdata()) for line in axes.lines] == [3, 3]
    with pytest.raises(UsageError, match="pass it again as env="):
        table(folders, episodes=1)
