"""The compiled filter as Triton: on a GPU, or wherever the ops' tests have a target that executes its PTX."""

import math
import sys
from pathlib import Path

import pytest
import test_compiled_filter as filters
import test_compiled_limits as limits
import test_compiled_operators as operators
import torch
from test_compiled_filter import SERIES, Auxiliary, Linear, assert_near, kalman, with_gaps
from test_compiled_random import check_random_program

from particlerl import smc
from particlerl.ops.methods import METHODS

sys.path.append(str(Path(__file__).parents[1] / "ops"))
from targets import BACKENDS, Interpreted

launch = pytest.importorskip("particlerl.kernels.launch")
TRITON = [target for target in BACKENDS if target.backend == "triton" and not isinstance(target, Interpreted)]


@pytest.fixture(params=TRITON, ids=str)
def device(request):
    with request.param.active() as target:
        yield target.device


@pytest.fixture(params=["whole", "phases"])
def regime(request, monkeypatch):
    if request.param == "phases":
        monkeypatch.setattr(launch.SIZES, "row", 0)
    return request.param


@pytest.mark.parametrize("kind", [Linear, Auxiliary])
def test_the_likelihood_is_unbiased(device, regime, kind):
    series = with_gaps(SERIES)
    particle_filter = smc.ParticleFilter(
        kind(), 100, batch_shape=(60 if regime == "whole" else 24,), compile=True
    )
    ratios = (particle_filter.run(series[:, None].to(device)).log_likelihood - kalman(series)[0]).exp()
    assert_near(ratios, 1)
    assert ratios.std() < 0.7


@pytest.mark.parametrize("count", [600, 4100])
def test_a_small_filter_is_one_launch(device, count, monkeypatch):
    names, call = [], launch.Launch.__call__
    monkeypatch.setattr(
        launch.Launch, "__call__", lambda self, *args: (names.append(self.kernel.__name__), call(self, *args))
    )
    run = smc.ParticleFilter(Linear(), count, compile=True).run(SERIES.to(device), summarize=smc.State.mean)
    total, means = kalman(SERIES)
    assert abs(run.log_likelihood.item() - total) < 18 / count**0.5
    assert (run.summaries.cpu() - torch.stack(means)).abs().max() < 7 / count**0.5
    assert names == ["whole_series"] if count == 600 else names.count("one_phase") == len(SERIES) + 1


@pytest.mark.parametrize("kind", [Linear, Auxiliary])
def test_every_field_is_consistent(device, regime, kind):
    filters.check_fields(kind, 33, device)


@pytest.mark.parametrize("method", METHODS)
def test_the_gradient_follows_the_genealogy(device, method):
    filters.check_genealogy(method, 150, device)


@pytest.mark.parametrize("kind", [Linear, Auxiliary])
def test_the_gradient_is_the_score(device, kind):
    filters.check_score(kind, with_gaps(SERIES), 12, 1000, device)


@pytest.mark.parametrize("seed", range(6))
def test_a_random_program_runs_as_it_does_eagerly(device, seed):
    check_random_program(seed, device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_functions_are_accurate(device, dtype):
    operators.check_functions(dtype, device)


def test_float32_and_float64_mix(device):
    operators.check_expression(operators.MIXED, torch.float32, device)


def test_influenza_has_its_exact_likelihood(device):
    run = smc.ParticleFilter(filters.Flu(), 2000, compile=True).run(filters.FLU.to(device))
    assert abs(run.log_likelihood + 60.80763) < 0.3


@pytest.mark.parametrize("law", ["D.Exponential(3 * one)", "D.StudentT(3 * one)", "D.Poisson(40 * one)"])
def test_draws_have_their_law(device, law):
    operators.check_law(law, 4000, device)


def test_a_fault_names_its_step_and_line(device, regime, tmp_path):
    model = limits.model_with("x + TABLE.to(x)[(x.abs() / 1e9).long() + t]", tmp_path)
    model.weigh = lambda t, x, y: 0 * x
    with pytest.raises(IndexError, match=r'(?s)t = 3, an index is out of bounds.*model.py", line 4'):
        smc.ParticleFilter(model, 5, compile=True).run(SERIES.to(device))


def test_dead_particles_and_filters_leave_the_others_alone(device):
    filters.check_deaths(4000, device)


def test_integers_beyond_float32_stay_exact(device):
    run = smc.ParticleFilter(filters.Counter(), 3, compile=True).run(torch.zeros(17, device=device))
    assert run.state.particles.tolist() == [7**16 + sum(t * 7 ** (16 - t) for t in range(17))] * 3
    assert math.isclose(run.log_likelihood, 0, abs_tol=1e-9)
