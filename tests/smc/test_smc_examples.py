"""Runs the SMC examples, and checks what they compute."""

import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
from statsmodels.tsa.statespace.structural import UnobservedComponents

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


def local_level(flows):
    """statsmodels' Kalman smoother."""
    model = UnobservedComponents(flows.double().numpy(), "local level", loglikelihood_burn=0)
    model.initialize_known(np.array([1100.0]), np.array([[200.0**2]]))
    return model.smooth([15099, 1469.1], cov_type="none")


def test_the_smoother_matches_the_kalman_smoother(run):
    example = run("nile_smooth")
    exact, paths = local_level(example["observations"]), example["paths"]
    assert example["run"].log_likelihood.item() == pytest.approx(exact.llf, abs=0.5)
    np.testing.assert_allclose(example["run"].summaries, exact.filtered_state[0], atol=12)
    np.testing.assert_allclose(paths.mean(-1), exact.smoothed_state[0], atol=20)
    np.testing.assert_allclose(paths.std(-1), exact.smoothed_state_cov[0, 0] ** 0.5, rtol=0.25)


def test_the_volatility_model_is_learned(run):
    mean, persistence, std = run("stochastic_volatility")["estimates"][-1]
    assert mean == pytest.approx(-1, abs=0.2)
    assert persistence == pytest.approx(0.9, abs=0.05)
    assert std == pytest.approx(0.4, abs=0.1)


def test_the_outbreak_is_forecast(run):
    example = run("influenza")
    assert 1.5 < example["posterior"].mean()["infection"] < 2.5
    covered = (example["low"] <= example["IN_BED"]) & (example["IN_BED"] <= example["high"])
    assert covered[:8].all() and covered.sum() >= 11


def test_the_volatility_follows_the_returns(run):
    example = run("volatility")
    standardised = example["returns"][:, None] / example["scales"]
    assert standardised.abs().median().item() == pytest.approx(0.7267, abs=0.06)  # Student's t with 5
    assert example["posterior"].mean()["persistence"] > 0.9


@pytest.mark.huge  # it downloads a language model
def test_the_steered_text_has_no_e(run):
    pytest.importorskip("transformers")
    example = run("steering")
    assert "e" not in example["text"].lower() and len(example["text"]) > len(example["PROMPT"])
