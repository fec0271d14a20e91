"""Mean and spread of each of the filter's gradients against an exact one, and what each trains a network to.

The exact gradient is that of a filter on a grid. Every series is drawn from its own model, with seed 0.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Normal, Poisson, Uniform

import particlerl as prl
from particlerl import smc

GRADIENTS = "score", "pathwise", "drop", "soft"
REALS, COUNTS = torch.linspace(-9, 9, 1801).double(), torch.arange(200).double()


@dataclass
class Model:
    first: Distribution
    move: Callable[[Tensor], Distribution]
    emit: Callable[[Tensor], Distribution]

    def initial(self) -> Distribution:
        return self.first

    def transition(self, t: int, x: Tensor) -> Distribution:
        return self.move(x)

    def observation(self, t: int, x: Tensor) -> Distribution:
        return self.emit(x)


def gaussian(mean: Callable[[Tensor], Tensor], std: float | Tensor = 0.5, uniform: bool = False) -> Model:
    emit = (lambda x: Uniform(x - 1, x + 1)) if uniform else (lambda x: Normal(x, 0.5))
    return Model(Normal(0.0, 1.0), lambda x: Normal(mean(x), std), emit)


# For each: the model as a function of a, the a that draws the series, the a of the gradient, and the grid.
MODELS = {
    "linear": (lambda a: gaussian(lambda x: a * x), 0.9, 0.5, REALS),
    "stretching": (lambda a: gaussian(lambda x: a * x + 2 * (1.5 * x).sin()), 0.5, 0.4, REALS),
    "jump": (lambda a: gaussian(lambda x: a * x - x.sign()), 0.9, 0.5, REALS),
    "bounded": (lambda a: gaussian(lambda x: a * x, uniform=True), 0.9, 0.7, REALS),
    "counts": (lambda a: Model(Poisson(3.0), lambda x: Poisson(a * x + 0.5), Poisson), 0.8, 0.6, COUNTS),
    "tiny noise": (lambda a: gaussian(lambda x: a * x, 0.02), 0.95, 0.8, REALS),
}


def exact(model: Model, series: Tensor, grid: Tensor) -> Tensor:
    """The log-likelihood of each of `series` `[T, B]`."""
    cell = grid[1] - grid[0]
    mass, total = model.first.log_prob(grid).exp() * cell, 0
    kernel = model.move(grid[:, None]).log_prob(grid).exp() * cell
    for y in series:
        mass = mass * model.emit(grid).log_prob(y[:, None]).exp()
        total, mass = total + mass.sum(-1).log(), mass / mass.sum(-1, keepdim=True) @ kernel
    return total


def transported(model: Model, series: Tensor, shape: tuple[int, int]) -> Tensor:
    """The log-likelihood from a loop that resamples by optimal transport."""
    x, log_weights, total = model.first.sample(shape), torch.zeros(shape), 0
    for t, y in enumerate(series):
        x = model.move(x).rsample() if t else x
        out = prl.step(x, log_weights, model.emit(x).log_prob(y), ess_threshold=0)
        (x, log_weights), total = prl.transport(*out[:2]), total + out.log_evidence
    return total


def compare(num_filters: int, num_particles: int) -> None:
    for name, (build, truth, at, grid) in MODELS.items():
        torch.manual_seed(0)
        series, a = smc.simulate(build(truth), 50, 1).observations, torch.tensor(at, requires_grad=True)
        line = f"| {name} | {torch.autograd.grad(exact(build(a), series, grid), a)[0]:.1f} |"
        for gradient in (*GRADIENTS, "transport")[: 5 if name == "linear" else 4]:
            a = torch.full((20 if gradient == "transport" else num_filters, 1), at, requires_grad=True)
            if gradient == "transport":
                values = transported(build(a), series, (len(a), 50))
            else:
                options = {"batch_shape": (num_filters,), "gradient": gradient}
                values = smc.ParticleFilter(build(a), num_particles, **options).run(series).log_likelihood
            (found,) = torch.autograd.grad(values.sum(), a) if values.requires_grad else (0 * a,)
            line += f" {found.mean():.3g} ± {found.std():.2g} |"
        print(line, flush=True)


def train(gradient: str, seed: int, steps: int = 400) -> float:
    """The exact log-likelihood a series, after fitting a network to the stretching model's transition."""
    torch.manual_seed(0)
    series, grid = smc.simulate(MODELS["stretching"][0](0.5), 50, 8).observations, REALS[::10].float()
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
    log_std = nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.Adam([*network.parameters(), log_std], 0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        model = gaussian(lambda x: network(x[..., None])[..., 0], log_std.exp())
        if gradient == "exact":
            values = exact(model, series, grid)
        else:
            values = smc.ParticleFilter(model, 1000, batch_shape=(8,), gradient=gradient).run(series)[0]
        optimizer.zero_grad()
        (-values.mean()).backward()
        optimizer.step()
        schedule.step()
    return exact(model, series, grid).mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--filters", type=int, default=100)
    parser.add_argument("--particles", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=2, help="of the network; 0 skips the training")
    arguments = parser.parse_args()
    Distribution.set_default_validate_args(False)
    print("| model | exact |", *(f"{name} |" for name in (*GRADIENTS, "transport, K = 50")))
    compare(arguments.filters, arguments.particles)
    for choice in "exact", "score", "pathwise":
        print(choice, *(f"{train(choice, seed):.1f}" for seed in range(arguments.seeds)), flush=True)
