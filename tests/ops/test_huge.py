"""Sizes past 32-bit indices and float32's integers. Run with `-m huge`; they need 20 GB."""

import math

import pytest
import torch
from oracles import INF, close

import particlerl as prl

pytestmark = pytest.mark.huge
PAST_INT32 = 2**31 + 5


@pytest.fixture
def native(backend):
    if backend.backend == "reference":
        pytest.skip("its temporaries do not fit")
    backend.needs(PAST_INT32)
    return backend


def test_systematic_counts_are_within_one_at_1e8(native):
    log_w = native(2 * torch.randn(10**8))
    expected = log_w.double().softmax(0).mul_(10**8)
    counts = torch.bincount(prl.resample(log_w), minlength=10**8)
    assert ((counts - expected).abs_() < expected.mul_(2**-18).add_(1)).all()


def test_one_long_row(native):
    log_w = torch.full((PAST_INT32,), -INF, device=native.device)
    log_w[0], log_w[-1] = 0, math.log(3)
    for method in "systematic", "stratified":
        assert prl.resample(log_w, 4, method=method).tolist() == [0] + [PAST_INT32 - 1] * 3
    result = prl.normalize(log_w)
    close(result.log_weights[[0, -2, -1]].exp(), [0.25, 0, 0.75])


def test_many_samples(native):
    ancestors = prl.resample(native(torch.tensor([-INF, 0, -INF])), PAST_INT32)
    assert [int(bound) for bound in ancestors.aminmax()] == [1, 1]


def test_a_large_gather(native):
    particles = torch.zeros(3, 2**30 + 1, dtype=torch.uint8, device=native.device)
    particles[2, -1] = 7
    assert prl.gather(particles, native(torch.tensor([0, 2, 2])))[:, -1].tolist() == [0, 7, 7]


def test_a_large_density(native):
    logits = torch.zeros(3, 2**30 + 1, dtype=torch.bfloat16, device=native.device)
    logits[2, -1] = -(2.0**30)
    base = -(2**30 + 1) * math.log(2)
    close(prl.bernoulli_log_prob(1.0, logits, event_dims=1), [base, base, base - 2**30])
