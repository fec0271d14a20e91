"""Runs the SMC examples, and checks what they compute."""

import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"

NILE_LOG_LIKELIHOOD = -632.5456251
"""From the Kalman filter, as are the moments below."""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs an example in a temporary folder, and returns its variables."""
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")

    def run(name):
        variables = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        assert plt.imread(f"{name}.png").std() > 0
        return variables

    yield run
    plt.close("all")


def test_the_hand_written_loop_matches_the_kalman_filter(run):
    example = run("nile_loop")
    assert example["log_likelihood"] == pytest.approx(NILE_LOG_LIKELIHOOD, abs=0.1)
    assert example["means"][-1] == pytest.approx(798.37029, abs=1.5)
    assert example["variances"][-1] == pytest.approx(4032.15794, rel=0.03)
