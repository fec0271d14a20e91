"""Mixtures against sums over every action, or over a fine grid."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions

from particlerl.learners.policy import CategoricalMixture, GaussianMixture

CASES = {"seed": st.integers(0, 10_000), "particles": st.integers(1, 5), "spread": st.floats(0, 3)}


def categorical_pair(seed, particles, spread, classes):
    torch.manual_seed(seed)
    log_weights = torch.randn(particles, dtype=torch.float64).log_softmax(-1)
    logits = spread * torch.randn(2, particles, sum(classes), dtype=torch.float64)
    tables = []
    for rows in logits:
        table = log_weights.exp()[:, None]
        for block in rows.split(classes, -1):
            table = (table[:, :, None] * block.softmax(-1)[:, None]).flatten(1)
        tables.append(table.sum(0))
    return [CategoricalMixture(log_weights, rows, classes) for rows in logits], tables


@given(**CASES, classes=st.sampled_from([(4,), (2, 3)]))
def test_categorical_mixture(seed, particles, spread, classes):
    (policy, prior), (p, q) = categorical_pair(seed, particles, spread, classes)
    actions = torch.cartesian_prod(*map(torch.arange, classes)).view(-1, len(classes))
    torch.testing.assert_close(torch.stack([policy.log_prob(action) for action in actions]), p.log())
    entropy, kl = -(p * p.log()).sum(), (p * (p / q).log()).sum()
    if len(classes) == 1 or particles == 1:
        torch.testing.assert_close((policy.entropy(), policy.kl(prior)), (entropy, kl))
        assert policy.greedy().tolist() == actions[p.argmax()].tolist() or spread < 1e-6
    else:
        weights = policy.log_weights.exp()
        assert entropy + (weights * weights.log()).sum() - 1e-9 <= policy.entropy() <= entropy + 1e-9
        assert policy.kl(prior) >= kl - 1e-9


@given(**CASES)
def test_gaussian_mixture(seed, particles, spread):
    torch.manual_seed(seed)
    log_weights = torch.randn(particles, dtype=torch.float64).log_softmax(-1)
    means = spread * torch.randn(2, particles, 1, dtype=torch.float64)
    stds = 0.5 + torch.rand(2, 1, dtype=torch.float64)
    policy, prior = (GaussianMixture(log_weights, mean, std) for mean, std in zip(means, stds, strict=True))
    own, other = (distributions.Normal(mean[:, 0], std) for mean, std in zip(means, stds, strict=True))
    grid = torch.arange(-25, 25, 0.02, dtype=torch.float64)
    log_p = distributions.MixtureSameFamily(distributions.Categorical(logits=log_weights), own).log_prob(grid)
    torch.testing.assert_close(policy.log_prob(grid[1300, None]), log_p[1300])
    torch.testing.assert_close(
        policy.kl(prior), (log_weights.exp() * distributions.kl_divergence(own, other)).sum()
    )
    entropy = -(log_p.exp() * log_p).sum() * 0.02
    assert own.entropy()[0] - 1e-6 <= policy.entropy() <= entropy + 1e-6


def test_the_entropy_bound_is_tight_for_distant_components():
    policy = GaussianMixture(torch.tensor([0.5, 0.5]).log(), torch.tensor([[0.0, 0], [30, 0]]), torch.ones(2))
    assert policy.entropy().item() == pytest.approx(2.837877 + 0.693147, abs=1e-5)


def test_samples_take_all_entries_from_one_component():
    log_weights = torch.tensor([0.8, 0.2]).log().expand(20_000, 2)
    logits = torch.tensor([[20.0, 0, 20, 0], [0, 20, 0, 20]]).expand(20_000, 2, 4)
    actions = CategoricalMixture(log_weights, logits, (2, 2)).sample()
    assert (actions[:, 0] == actions[:, 1]).all()
    assert actions.float().mean().item() == pytest.approx(0.2, abs=0.01)

    means = torch.tensor([[0.0, 0], [10, 10]]).expand(20_000, 2, 2)
    actions = GaussianMixture(log_weights, means, torch.tensor([0.5, 1.0])).sample()
    second = actions[:, 0] > 5
    assert second.float().mean().item() == pytest.approx(0.2, abs=0.01)
    torch.testing.assert_close(actions[~second].std(0), torch.tensor([0.5, 1.0]), atol=0.02, rtol=0)
