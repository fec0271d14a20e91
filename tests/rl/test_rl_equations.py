"""The joint agent's loss against its equations, written out one particle at a time."""

import math

import pytest
import torch
import torch.nn.functional as F
from gymnasium.spaces import Box, Discrete
from rl_tasks import Sampler, assemble
from torch.distributions import Categorical, Normal, kl_divergence
from torch.utils._pytree import tree_map_only

from particlerl.learners.actor_critic import losses


def mlp(module, shared, own):
    """A split network as the plain one on the concatenated input."""
    weight = torch.cat([module.first.shared.weight, module.first.own.weight], dim=1)
    return module.rest(F.linear(torch.cat([shared, own]), weight, module.first.shared.bias))


def normal(output, min_std=1e-3):
    mean, variance = output.chunk(2)
    return Normal(mean, (F.softplus(variance) + min_std**2).sqrt())


def action_law(head, features):
    output = head.net(features)
    return Categorical(logits=output) if head.log_std is None else Normal(output, head.log_std.exp())


def filter_step(network, config, particles, o, a, r, seen, first, ancestors, noise):
    """The new (h, code of z) of each particle, its log-weight, the log-evidence, and the terms of that."""
    model, discrete = network.belief, network.policy.log_std is None
    taken = F.one_hot(a[0], 3).double() if discrete else a.clamp(-1, 1)
    phi_o = model.encoder.observation["vector"](o[None])[0]
    phi_a, phi_r = model.encoder.action(taken[None])[0], model.encoder.reward(r[None]) * seen
    new, log_w, log_rewards, factors = [], [], [], []
    for ancestor, epsilon in zip(ancestors, noise, strict=True):
        h, code = particles[ancestor]
        reward_output = mlp(model.reward.net, phi_a, h)
        if config.clip_rewards:
            log_reward = seen * Categorical(logits=reward_output).log_prob(r + 1)
        else:
            log_reward = seen * normal(reward_output, config.min_std).log_prob(r).sum()
        log_mu = action_law(network.prior, torch.cat([h, code])).log_prob(a).sum()
        h, action, reward = (torch.zeros_like(x) if first else x for x in (h, phi_a, phi_r))
        context = torch.cat([phi_o, action, reward])
        q, p = normal(mlp(model.proposal, context, h)), normal(mlp(model.transition, action, h))
        z = q.mean + q.stddev * epsilon
        code = model.embed(z)
        emission = normal(mlp(model.emissions["vector"].net, action, torch.cat([h, code])), config.min_std)
        weight = p.log_prob(z).sum() + emission.log_prob(o).sum() - q.log_prob(z).sum()
        if not first:
            weight = weight + log_reward + config.prior_in_weights * log_mu
        new.append((model.cell(model.cell.share(context), h[None], code[None])[0], code))
        log_w.append(weight)
        log_rewards.append(log_reward)
        ratio = (q.log_prob(z) - p.log_prob(z)).sum()
        factors.append(torch.stack([emission.log_prob(o).sum(), ~first * log_reward, ratio]))
    log_w = torch.stack(log_w)
    closing, weights = first * torch.stack(log_rewards).exp().mean().log(), log_w.softmax(0)
    observed, rewarded, ratio = weights @ torch.stack(factors)
    kl = ratio + weights.xlogy(len(weights) * weights).sum()
    return new, log_w, log_w.exp().mean().log() + closing, torch.stack([observed, rewarded + closing, kl])


def step_loss(network, config, particles, weights, action, old_log_prob, advantage, target):
    features = [torch.cat(particle) for particle in particles]
    pi = [action_law(network.policy, x) for x in features]
    mu = [action_law(network.prior, x.detach()) for x in features]
    probability = sum(w * law.log_prob(action).sum().exp() for w, law in zip(weights, pi, strict=True))
    value = sum(w * network.value.net(x)[0] for w, x in zip(weights, features, strict=True))
    if isinstance(pi[0], Categorical):
        mixed = Categorical(sum(w * law.probs for w, law in zip(weights, pi, strict=True)))
        prior = Categorical(sum(w.detach() * law.probs for w, law in zip(weights, mu, strict=True)))
        entropy, kl = mixed.entropy(), kl_divergence(mixed, prior)
    else:
        kl = sum(w * kl_divergence(p, q).sum() for w, p, q in zip(weights, pi, mu, strict=True))
        entropy = 0
        for w, law in zip(weights, pi, strict=True):
            distances = torch.stack(
                [((law.mean - other.mean) / law.stddev).square().sum() / 8 for other in pi]
            )
            entropy = entropy + w * (law.entropy().sum() - (weights * (-distances).exp()).sum().log())
    if config.prior == "uniform":
        kl = -entropy
    if config.algorithm == "a2c":
        gain = advantage * probability.log()
    else:
        ratio = probability / old_log_prob.exp()
        gain = min(ratio * advantage, ratio.clamp(1 - config.clip_range, 1 + config.clip_range) * advantage)
    return (
        -gain
        + config.value_coef * (target - value) ** 2
        + config.kl_coef * kl
        - config.entropy_coef * entropy
    )


def transcribed_loss(network, rollout, config):
    total, terms, (length, envs) = 0, [], rollout.inputs.first.shape
    history = length - config.rollout
    for b in range(envs):
        particles = list(zip(rollout.state["h"][b], rollout.state["code"][b], strict=True))
        for t in range(length):
            columns = (rollout.inputs.observation["vector"], *rollout.inputs[1:], *rollout.draws.values())
            step = (x[t, b] for x in columns)
            particles, log_w, evidence, parts = filter_step(network, config, particles, *step)
            if t >= history:
                outcome = (x[t - history, b] for x in rollout[3:])
                total = total + step_loss(network, config, particles, log_w.softmax(0), *outcome)
                total = total - config.elbo_coef * evidence
                terms.append(parts)
    return total / (config.rollout * envs), torch.stack(terms).mean(0)


@pytest.mark.parametrize(
    ("action", "settings"),
    [
        (Discrete(3), {"preset": "paper", "history": 0, "clip_rewards": True}),
        (Box(-1, 1, (2,)), {"preset": "paper", "history": 2}),
        (Discrete(3), {"algorithm": "ppo", "history": 2, "prior_in_weights": False}),
        (Box(-1, 1, (2,)), {"algorithm": "ppo", "prior_in_weights": False, "prior": "uniform"}),
    ],
)
def test_loss_and_gradients_follow_the_equations(action, settings):
    shared = {"num_envs": 2, "flicker": 0.4, "flicker_rewards": True, "entropy_coef": 0.2, "kl_coef": 0.3}
    agent, learner, stream = assemble(
        lambda: Sampler(Box(-2, 2, (2,)), action), **shared | settings | {"prior": "tracking"}
    )
    rollout = [learner.collect(stream) for _ in range(2)][-1]
    assert rollout.inputs.first.any() and not rollout.inputs.reward_seen.all()
    rollout = tree_map_only(
        torch.Tensor, lambda x: x.double() if x.is_floating_point() else x.clone(), rollout
    )
    network, config = agent.network.double(), agent.config.replace(**settings)
    network.settings = config.of(type(network.settings))
    with torch.no_grad():  # away from the symmetries of the initialisation, and from the acting policy
        for parameter in network.parameters():
            parameter.add_(0.15 * torch.randn_like(parameter))

    logged, (expected, terms) = (
        losses(network, rollout, learner.settings),
        transcribed_loss(network, rollout, config),
    )
    torch.testing.assert_close(actual := logged["loss"], expected)
    torch.testing.assert_close([logged[f"bound_{x}"] for x in ("observation", "reward", "kl")], list(terms))
    trained = [p for p in network.parameters() if p.requires_grad]
    gradients = torch.autograd.grad(actual, trained)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, trained))
    assert all(gradient.abs().max() > 0 for gradient in gradients) and math.isfinite(actual.item())
