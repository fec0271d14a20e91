"""With linear networks, the agent's filter must estimate what a Kalman filter computes."""

import math

import pytest
import torch
from gymnasium.spaces import Box
from torch import nn
from torch.distributions import Normal

from particlerl.agents import configure
from particlerl.beliefs import Inputs, ParticleFilter
from particlerl.spaces import Spaces

# z' = DECAY z + a + N(0, Q), from z = a = 0;  o = z + N(0, R);  r = GAIN z_before + N(0, S)
DECAY, Q, R, GAIN, S = 0.8, 0.5, 0.7, 1.5, 0.4
STEPS, RESET, FILTERS = 12, 7, 200


class Function(nn.Module):
    """Stands for a split network: `function(shared, *own)`."""

    def __init__(self, function):
        super().__init__()
        self.forward = function

    def share(self, shared):
        return shared.unsqueeze(-2)


def moments(mean, variance, floor):
    """The output that the filter reads as this mean and variance."""
    return torch.cat([mean, torch.full_like(mean, math.log(math.expm1(variance - floor**2)))], dim=-1)


def linear_filter(**settings):
    sizes = dict.fromkeys(("hidden_size", "latent_size", "latent_layer_size", "action_layer_size"), 1)
    config = configure(particles=256, **sizes, **settings)
    model = ParticleFilter(Spaces.from_gymnasium(Box(-9, 9, (1,)), Box(-1, 1, (1,))), config)
    model.encoder.observation["vector"] = model.encoder.action = model.embed = nn.Identity()
    model.cell = Function(lambda context, h, z: z)
    model.transition = Function(lambda a, h: moments(DECAY * h + a, Q, 1e-3))
    # Deliberately not the optimal proposal, so that the weights have to correct it.
    model.proposal = Function(lambda context, h: moments(0.4 * h + 0.5 * context[..., :1], 0.9, 1e-3))
    model.emissions["vector"].net = Function(lambda a, source: moments(source[..., 1:], R, config.min_std))
    if config.reward_in_filter:
        model.reward.net = Function(lambda a, h: moments(GAIN * h, S, config.min_std))
    return model


def simulate():
    z, rows = torch.tensor(0.0), []
    for t in range(STEPS):
        action, reward, first = 2 * torch.rand(()) - 1, GAIN * z + S**0.5 * torch.randn(()), t in (0, RESET)
        z = (0 if first else DECAY * z + action) + Q**0.5 * torch.randn(())
        rows.append((z + R**0.5 * torch.randn(()), action, reward, t not in (0, 3), first))
    return rows


def kalman(rows, with_rewards):
    mean, variance, total = 0.0, 0.0, 0.0

    def observe(value, slope, noise):
        nonlocal mean, variance, total
        spread = slope**2 * variance + noise
        total += Normal(slope * mean, spread**0.5).log_prob(value).item()
        mean, variance = mean + variance * slope / spread * (value - slope * mean), variance * noise / spread

    for observation, action, reward, seen, first in rows:
        if with_rewards and seen:
            observe(reward, GAIN, S)
        mean, variance = (0.0, Q) if first else (DECAY * mean + action, DECAY**2 * variance + Q)
        observe(observation, 1.0, R)
    return total, mean.item()


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("resampling", ["systematic", "multinomial"])
@pytest.mark.parametrize("with_rewards", [True, False])
def test_evidence_and_mean_match_kalman(with_rewards, resampling):
    rows, model = simulate(), linear_filter(reward_in_filter=with_rewards, resampling=resampling)
    state, log_evidence = model.initial_state(FILTERS), 0
    for row in rows:
        observation, action, *rest = (torch.as_tensor(x).expand(1, FILTERS) for x in row)
        inputs = Inputs({"vector": observation[..., None]}, action[..., None], *rest)
        output = model(inputs, state, {name: draw[None] for name, draw in model.draw(state).items()})
        state, log_evidence = output.state, log_evidence + output.log_evidence[0]

    exact, mean = kalman(rows, with_rewards)
    ratio = (log_evidence - exact).exp()  # the estimate of the evidence itself is unbiased
    assert ratio.std() < 0.6
    assert abs(ratio.mean() - 1) < 4 * ratio.std() / FILTERS**0.5
    assert (state["log_weights"].exp() * state["h"][..., 0]).sum(-1).mean().item() == pytest.approx(
        mean, abs=0.015
    )
