"""Runs the SMC examples, and checks what they compute."""

import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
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


def local_level(flows, level_variance=1469.1, flow_variance=15099):
    """statsmodels' Kalman smoother."""
    model = UnobservedComponents(flows.double().numpy(), "local level", loglikelihood_burn=0)
    model.initialize_known(np.array([1100.0]), np.array([[200.0**2]]))
    return model.smooth([flow_variance, level_variance], cov_type="none")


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


def test_the_chains_match_the_posterior_on_a_grid(run):
    example = run("nile_pmmh")
    grid = torch.cartesian_prod(torch.linspace(2, 5.2, 14), torch.linspace(4.2, 5.3, 14)).double()
    log_likelihood = torch.tensor(
        [local_level(example["flows"], *stds**2).llf for stds in grid.exp().numpy()]
    )
    posterior = (log_likelihood + example["PRIOR"].log_prob(grid).sum(-1)).softmax(0)
    mean, std = posterior @ grid, grid.T.cov(aweights=posterior, correction=0).diag().sqrt()
    samples = example["samples"].log()
    assert ((samples.mean(0) - mean).abs() < 0.2 * std).all()
    np.testing.assert_allclose(samples.std(0), std, rtol=0.15)
