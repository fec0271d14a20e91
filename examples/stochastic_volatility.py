"""Learns a stochastic volatility model by gradient ascent on the filter's log-likelihood."""

import math

import matplotlib.pyplot as plt
import torch
from torch import Tensor, nn
from torch.distributions import Normal

from particlerl import smc


class Volatility(nn.Module):
    """Returns are N(0, exp x_t), and x_t = mean + persistence (x_{t-1} - mean) + N(0, std²)."""

    def __init__(self, mean: float, persistence: float, std: float) -> None:
        super().__init__()
        self.raw = nn.Parameter(torch.tensor([mean, math.atanh(persistence), math.log(std)]))

    def values(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.raw[0], self.raw[1].tanh(), self.raw[2].exp()

    def initial(self) -> Normal:
        mean, persistence, std = self.values()
        return Normal(mean, std / (1 - persistence**2).sqrt())

    def transition(self, t: int, x: Tensor) -> Normal:
        mean, persistence, std = self.values()
        return Normal(mean + persistence * (x - mean), std)

    def observation(self, t: int, x: Tensor) -> Normal:
        return Normal(0.0, (x / 2).exp())


TRUTH = {"mean": -1.0, "persistence": 0.9, "std": 0.4}
STEPS, SERIES = 40, 64

torch.manual_seed(0)
world = Volatility(**TRUTH)
states = [world.initial().sample((SERIES,))]
for t in range(1, STEPS):
    states.append(world.transition(t, states[-1]).sample())
returns = torch.stack([world.observation(t, x).sample() for t, x in enumerate(states)])

model = Volatility(mean=0.0, persistence=0.5, std=1.0)
particle_filter = smc.ParticleFilter(model, 200, batch_shape=(SERIES,))
optimizer = torch.optim.Adam(model.parameters(), lr=0.1, betas=(0.7, 0.9))
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 80)
estimates = []
for _ in range(schedule.T_max):
    optimizer.zero_grad()
    loss = -particle_filter.run(returns).log_likelihood.mean()
    loss.backward()
    optimizer.step()
    schedule.step()
    estimates.append([value.item() for value in model.values()])

figure, axes = plt.subplots(figsize=(7, 3), layout="constrained")
for (name, truth), curve in zip(TRUTH.items(), zip(*estimates, strict=True), strict=True):
    print(f"{name} {curve[-1]:.2f} (true: {truth})")
    (line,) = axes.plot(curve, label=name)
    axes.axhline(truth, color=line.get_color(), linestyle=":")
axes.set(xlabel="gradient step", ylabel="estimate (dotted: true value)")
axes.legend()
figure.savefig("stochastic_volatility.png")
