from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rl_tasks import ON_POLICY, Counter, assemble, tiny
from torch.utils._pytree import tree_map

from particlerl.agents import Agent, configure
from particlerl.config import Task
from particlerl.envs.make import make_envs, spaces_of
from particlerl.evaluate import evaluate
from particlerl.learners.actor_critic import losses
from particlerl.learners.value import Value, average_advantages, generalized_advantages
from particlerl.run.folder import RunFolder
from particlerl.train import train


@given(ended=st.lists(st.booleans(), min_size=1, max_size=7), gamma=st.floats(0, 1), lam=st.floats(0, 1))
def test_advantages_are_averages_of_n_step_returns(ended, gamma, lam):
    length = len(ended)
    reward, value = torch.randn(
        2, length + 1, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    )
    done = torch.tensor(ended)
    errors = reward[:-1] + gamma * value[1:] * ~done - value[:-1]
    for t in range(length):
        stop = next((i for i in range(t, length) if ended[i]), length - 1)
        n_step = [
            sum(gamma ** (j - t) * reward[j] for j in range(t, i + 1))
            + gamma ** (i + 1 - t) * value[i + 1] * (not ended[i])
            - value[t]
            for i in range(t, stop + 1)
        ]
        gae = sum((1 - lam) * lam**n * a for n, a in enumerate(n_step[:-1])) + lam ** (stop - t) * n_step[-1]
        torch.testing.assert_close(average_advantages(errors, done, gamma)[t], sum(n_step) / len(n_step))
        torch.testing.assert_close(generalized_advantages(errors, done, gamma * lam)[t], gae)


@pytest.mark.parametrize(("truncate", "last"), [(False, 1.0), (True, 1 + 0.5 * 3)])
def test_a_truncation_bootstraps_from_the_final_observation_and_a_termination_does_not(truncate, last):
    agent, learner, stream = assemble(
        lambda: Counter(length=3, truncate=truncate),
        belief="rl_tasks:LastObservation",
        prior="none",
        normalize_observations=False,
        head_size=0,
        stagger=0,
        discount=0.5,
        gae_lambda=0.0,
    )
    torch.nn.init.ones_(agent.network.value.net[0].weight)  # V = the age
    assert learner.collect(stream).target[:, 0].tolist() == [1 + 0.5 * 1, 1 + 0.5 * 2, last, 1 + 0.5 * 1]


@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize("name", ON_POLICY)
def test_replay_reproduces_what_the_agent_did(name, batch_norm):
    agent, learner, stream = assemble(agent=name, episode_limit=3, batch_norm=batch_norm)
    torch.nn.init.normal_(agent.network.policy.net[-1].weight)
    rollout = [learner.collect(stream) for _ in range(2)][-1]
    replayed = agent.network(rollout.inputs, rollout.state, rollout.draws).policy.log_prob(rollout.action)
    torch.testing.assert_close(replayed, rollout.log_prob, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("name", ON_POLICY)
def test_nothing_crosses_the_start_of_an_episode(name):
    agent, learner, stream = assemble(agent=name, episode_limit=2, stagger=0)
    rollout = learner.collect(stream)
    inputs, state = rollout.inputs, rollout.state
    changed = tree_map(torch.clone, inputs)
    for tensor, steps in ((changed.observation["vector"], 2), (changed.action, 3), (changed.reward, 3)):
        tensor[:steps] = torch.randn_like(tensor[:steps])
    before, after = (agent.network.belief(x, state, rollout.draws) for x in (inputs, changed))
    assert not torch.allclose(before.features[1], after.features[1])
    torch.testing.assert_close(
        (before.features[2:], before.log_weights[2:]), (after.features[2:], after.log_weights[2:])
    )


@pytest.mark.parametrize("name", ON_POLICY)
def test_gradients_reach_back_through_the_history(name):
    agent, learner, stream = assemble(agent=name, history=6, stagger=0)
    rollout = [learner.collect(stream) for _ in range(3)][-1]
    observations = rollout.inputs.observation["vector"].requires_grad_()
    losses(agent.network, rollout, learner.settings)["policy_loss"].backward()
    assert len(observations) == 10 and (observations.grad.flatten(1).abs().amax(1) > 0).all()


@pytest.mark.parametrize(
    ("settings", "moved"),
    [
        ({"elbo_coef": 0.0}, True),
        ({"joint_optimization": False}, True),
        ({"elbo_coef": 0.0, "joint_optimization": False}, False),
    ],
)
def test_the_two_ablations_cut_the_two_gradients_into_the_belief(settings, moved):
    agent, learner, stream = assemble(**settings)
    losses(agent.network, learner.collect(stream), learner.settings)["loss"].backward()
    assert any(p.grad.any() for p in agent.network.belief.parameters() if p.grad is not None) == moved


@pytest.mark.parametrize("heard", [True, False])
def test_one_switch_removes_rewards_from_the_filter(heard):
    agent, learner, stream = assemble(reward_in_filter=heard)
    state, inputs, draws, *_ = learner.collect(stream)
    a, b = (
        agent.network.belief(x, state, draws) for x in (inputs, inputs._replace(reward=inputs.reward + 1))
    )
    assert torch.equal(a.features, b.features) == torch.equal(a.log_evidence, b.log_evidence) == (not heard)


def test_soft_resampling_corrects_the_weights():
    agent, _, stream = assemble(agent="dpfrl", particles=2, soft_resampling=0.5)
    belief = agent.network.belief
    torch.nn.init.zeros_(belief.score.rest[-1].weight)
    state = belief.initial_state(4) | {"log_weights": torch.tensor([0.9, 0.1]).log().expand(4, 2)}
    draws = {"ancestors": torch.tensor([[[0, 0], [0, 1]] * 2]), "noise": torch.zeros(1, 4, 2, 20)}
    weights = belief(stream.inputs._replace(first=~stream.inputs.first), state, draws).log_weights.exp()
    torch.testing.assert_close(weights[0, :2], torch.tensor([[0.5, 0.5], [27 / 34, 7 / 34]]))


def test_the_prior_starts_as_the_policy_and_follows_it_softly():
    agent, learner, stream = assemble(prior_rate=0.25)
    policy, prior = agent.network.policy, agent.network.prior
    start = [p.clone() for p in policy.parameters()]
    torch.testing.assert_close(list(prior.parameters()), start)
    learner.update(learner.collect(stream))
    for old, new, tracked in zip(start, policy.parameters(), prior.parameters(), strict=True):
        assert not torch.equal(old, new) and tracked.grad is None
        torch.testing.assert_close(tracked, 0.75 * old + 0.25 * new)


def test_rescaling_the_value_changes_no_prediction():
    value, features, log_weights = Value(3, 4), torch.randn(5, 2, 3), torch.randn(5, 2).log_softmax(-1)
    torch.nn.init.normal_(value.net[-1].weight)
    before, targets = value(features, log_weights), 40 + 7 * torch.randn(2, 50)
    for batch in targets:
        value.rescale(batch)
    torch.testing.assert_close(value(features, log_weights), before, atol=1e-4, rtol=0)
    torch.testing.assert_close((value.mean, value.std), (targets.mean(), targets.std(correction=0)))


def test_dvrl_has_the_published_number_of_parameters():
    config = configure(Task(pixels=True, atari=True), agent="dvrl", preset="paper")
    agent = Agent(spaces_of(make_envs("ALE/Pong-v5", 1)), config)
    assert sum(p.numel() for p in agent.network.parameters()) == 4_336_264


@pytest.mark.parametrize("name", ON_POLICY)
def test_bfloat16_stays_near_float32(name):
    results = []
    for precision in ("float32", "bfloat16"):
        torch.manual_seed(0)
        _, learner, stream = assemble(agent=name, precision=precision, optimizer="adam")
        results.append(learner.iterate(stream, 0.0)["loss"])
    assert results[0] != results[1] and results[1] == pytest.approx(results[0], rel=0.05)


def learn_recall(folder, **settings):
    larger = {
        "num_envs": 32,
        "rollout": 6,
        "epochs": 3,
        "steps": 5000,
        "layer_size": 24,
        "learning_rate": 1e-2,
    }
    return evaluate(train("Recall-v0", out=folder, **tiny(**larger | settings)), 200, greedy=True)[
        "return_mean"
    ]


@pytest.mark.parametrize("name", ON_POLICY)
def test_each_agent_learns_to_remember(name, tmp_path):
    assert learn_recall(tmp_path, agent=name) > 0.95


def test_a2c_learns_to_remember(tmp_path):
    assert learn_recall(tmp_path, algorithm="a2c", advantage="average", epochs=1, steps=10_000) > 0.95


@pytest.mark.parametrize(
    ("scale", "offset", "prize"), [(1e-8, 0.0, 1e8), (1e3, 1e11, 1e-8), (1e40, 0.0, 1e20), (1.0, 0.0, 1e-20)]
)
def test_units_do_not_matter(scale, offset, prize, tmp_path):
    assert (
        learn_recall(tmp_path, env_kwargs={"scale": scale, "offset": offset, "prize": prize}) > 0.95 * prize
    )


def test_the_example_belief_remembers(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    assert learn_recall(tmp_path, agent="rnn", belief="own_belief:LeakyMemory") > 0.95


def test_a_belief_of_ones_own_is_plugged_in_by_name(tmp_path):
    score = learn_recall(
        tmp_path, agent="rnn", belief="rl_tasks:LastObservation", belief_kwargs={"gain": 2.0}
    )
    assert 0.35 < score < 0.65  # it has no memory
    assert "bound" not in RunFolder(tmp_path).read_metrics()[-1]
