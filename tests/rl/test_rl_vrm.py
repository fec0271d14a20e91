"""VRM's two losses, against transcriptions in `torch.distributions`."""

import copy

import gymnasium
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gymnasium.spaces import Box, Dict, Discrete
from rl_tasks import Recall, Sampler, assemble, tiny
from torch.distributions import Normal, TanhTransform, TransformedDistribution, kl_divergence

from particlerl.agents import load
from particlerl.evaluate import evaluate
from particlerl.learners.off_policy import cut
from particlerl.learners.sac import SquashedGaussian
from particlerl.train import train

ACTIONS = Box(-2, 3, (2,))


def trained(iterations=4, **settings):
    torch.manual_seed(0)
    agent, learner, stream = assemble(lambda: Sampler(Box(-4, 9, (3,)), ACTIONS), agent="vrm", **settings)
    for _ in range(iterations):
        learner.iterate(stream, 0.0)
    return agent.network, learner, stream


def normal(parameters, floor=1e-3):
    mean, variance = parameters.chunk(2, -1)
    return Normal(mean, (F.softplus(variance) + floor**2).sqrt())


@pytest.mark.parametrize("burn_in", [0, 2])
def test_the_model_maximises_the_elbo_of_each_step_and_of_the_last_reward(burn_in):
    network, learner, _ = trained(burn_in=burn_in, model_learning_rate=0.05)
    windows, model = learner.sample(6), network.belief
    torch.manual_seed(1)
    noise = torch.cat([torch.randn(steps, 6, 3) for steps in (burn_in, 4)])
    inputs, terms, kls = network.scales(windows.inputs), [], []

    def likelihood(decoder, action, source, value):
        parameters = decoder.net(decoder.net.share(action), source[None])[0]
        return normal(parameters, learner.config.min_std).log_prob(value).sum()

    for n in range(6):
        h = c = torch.zeros(20)
        for t in range(burn_in + 1 + int(windows.valid[:, n].sum())):
            closing = t > burn_in and bool(windows.terminated[t - burn_in - 1, n])
            first = inputs.first[t, n] | closing
            step = cut(inputs, (slice(t, t + 1), slice(n, n + 1)))._replace(first=first.view(1, 1))
            codes = model.encoder(step)
            context, action, term = codes.context[0, 0], codes.action[0, 0], 0
            if closing or not first:
                term = likelihood(model.reward, action, h, inputs.reward[t, n])
            if first:
                h, c, action = 0 * h, 0 * c, 0 * action
            posterior = normal(model.posterior(torch.cat([context, h])))
            z = posterior.loc + posterior.scale * noise[t, n]
            term += likelihood(
                model.emissions["vector"], action, torch.cat([h, z]), step.observation["vector"]
            )
            term -= (kl := kl_divergence(posterior, normal(model.prior(torch.cat([action, h])))).sum())
            h, c = model.cell(torch.cat([context, z]), (h, c))
            if t < burn_in:
                h, c = h.detach(), c.detach()
            else:
                terms.append(term), kls.append(kl)
    torch.manual_seed(1)
    logged = network.bound(windows, burn_in)
    bounds = logged["bound"], torch.stack(terms).mean()
    torch.testing.assert_close(logged["bound_kl"], torch.stack(kls).mean())
    torch.testing.assert_close(*bounds)
    own, expected = (torch.autograd.grad(bound, list(model.parameters())) for bound in bounds)
    torch.testing.assert_close(own, expected, rtol=1e-3, atol=1e-5)
    assert windows.terminated.any() and not windows.valid.all()


def test_each_loss_of_sac_trains_its_own_parameters():
    network, learner, _ = trained(learning_rate=0.01, discount=0.9, entropy_coef=0.3)
    steps = learner.transitions(learner.sample(8))
    torch.manual_seed(1)
    noises = torch.randn(len(steps.reward), 2), torch.randn(len(steps.reward), 2)

    def q(critics, features, action):
        values = []
        for i in range(2):
            x = torch.cat([features, action], -1)
            for depth, (weight, bias) in enumerate(zip(critics.weights, critics.biases, strict=True)):
                x = (x.relu() if depth else x) @ weight[i] + bias[i]
            values.append(x[:, 0])
        return values

    def act(features, noise):
        mean, log_std = network.actor(features).chunk(2, -1)
        squash = TanhTransform(cache_size=1)
        action = squash(mean + log_std.exp() * noise)
        return action, TransformedDistribution(Normal(mean, log_std.exp()), squash).log_prob(action).sum(-1)

    alpha = network.log_temperature.exp().item()
    action, log_prob = act(steps.following, noises[0])
    soft_value = torch.minimum(*q(learner.target, steps.following, action)) - alpha * log_prob
    target = torch.where(steps.terminated, steps.reward, steps.reward + 0.9 * soft_value).detach()
    action, log_prob = act(steps.features, noises[1])
    expected = {
        "critic_loss": sum(F.mse_loss(x, target) for x in q(network.critics, steps.features, steps.action))
        / 2,
        "policy_loss": (alpha * log_prob - torch.minimum(*q(network.critics, steps.features, action))).mean(),
        "temperature_loss": -(network.log_temperature * (log_prob.detach() - 2)).mean(),
    }
    owners = list(network.critics.parameters()), list(network.actor.parameters()), [network.log_temperature]
    torch.manual_seed(1)
    terms = learner.losses(steps)
    total = sum(terms[name] for name in expected)
    for (name, loss), parameters in zip(expected.items(), owners, strict=True):
        torch.testing.assert_close(terms[name], loss)
        own, other = (torch.autograd.grad(x, parameters, retain_graph=True) for x in (total, loss))
        torch.testing.assert_close(own, other, rtol=1e-3, atol=1e-5)
    assert steps.terminated.any() and not steps.features.requires_grad


def test_a_saturated_action_has_a_finite_density():
    action, log_prob = SquashedGaussian(torch.tensor([[200.0], [-200.0]]), torch.zeros(2, 1)).draw()
    assert action.flatten().tolist() == [1, -1] and log_prob.tolist() == pytest.approx([398] * 2, abs=12)


def test_the_targets_follow_the_critics_softly():
    network, learner, _ = trained(target_rate=0.25)
    before = copy.deepcopy(learner.target)
    learner.update(learner.transitions(learner.sample(4)))
    for old, new, target in zip(
        *(x.parameters() for x in (before, network.critics, learner.target)), strict=True
    ):
        torch.testing.assert_close(target, 0.75 * old + 0.25 * new)


def test_the_first_impression_is_trained_once_and_then_reads_the_same():
    network, learner, stream = trained(4, pretraining=50)
    assert (stream.steps, learner.pretrained) == (4, 50)
    torch.testing.assert_close(network.first_belief.state_dict(), network.belief.state_dict())
    inputs, readings = learner.sample(4).inputs, []
    for _ in range(2):
        torch.manual_seed(0)
        readings.append(network.read(inputs, network.initial_state(4)).features)
        learner.iterate(stream, 0.0)
    changed = (readings[0] != readings[1]).flatten(0, 2).any(0)
    assert changed.tolist() == [True] * 20 + [False] * 23


class Steer(Recall):
    """`Recall`, where the sign of the action is the answer."""

    action_space = Box(-1, 1, (1,))

    def step(self, action):
        return super().step(int(action[0] > 0))


def test_vrm_learns_to_remember(tmp_path):
    quick = {"steps": 2400, "num_envs": 8, "warmup": 200, "pretraining": 40, "batch_size": 16, "burn_in": 2}
    folder = train(Steer, out=tmp_path, learning_rate=0.01, **tiny("vrm") | quick | {"model_updates": 1})
    assert evaluate(folder, 100, env=Steer, greedy=True)["return_mean"] > 0.95


@pytest.mark.parametrize("preset", ["default", "paper", "wide"])
@pytest.mark.parametrize(
    "space", [Box(0, 255, (36, 36), np.uint8), Dict(a=Discrete(3), b=Box(0, 1))], ids=["pixels", "mixed"]
)
def test_vrm_trains_on_any_observations_and_acts_alone(space, preset, tmp_path):
    def env() -> gymnasium.Env:
        return Sampler(space, ACTIONS)

    agent = load(train(env, out=tmp_path, preset=preset, replay_size=100, burn_in=1, **tiny("vrm")))
    assert all(agent.act(space.sample(), reward) in ACTIONS for reward in (None, 0.5))
