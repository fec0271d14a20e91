"""Random programs, compiled and eager. `PARTICLERL_RANDOM_PROGRAMS` sets how many."""

import itertools
import math
import os
import random

import pytest
import torch
import torch.distributions as D

from particlerl import smc
from particlerl.ops.methods import METHODS
from particlerl.ops.private import pytree, tree_flatten

pytestmark = pytest.mark.filterwarnings("error")

SEEDS = range(int(os.environ.get("PARTICLERL_RANDOM_PROGRAMS", 24)))


class Random:
    """A random program. Its state is two vectors and an integer, and it draws nothing."""

    UNARY = (
        torch.sin,
        torch.tanh,
        torch.neg,
        torch.abs,
        torch.sigmoid,
        lambda x: (x * x + 1).log(),
        lambda x: x.flip(-1),
    )
    BINARY = torch.add, torch.sub, torch.mul, torch.maximum, torch.logaddexp, lambda a, b: a / (b * b + 1)

    def __init__(self, seed, batch, device, dtype=torch.float64):
        self.seed = seed
        shapes = (), (3,), (*batch, 1, 3), (3, 3), (11, 3), (2, 3), (9, *batch, 1, 3)
        self.tensors = [torch.randn(shape, dtype=dtype).to(device).requires_grad_() for shape in shapes]

    def pool(self, t, x, salt):
        rng, (scalar, vector, own, matrix, long, short, timed) = random.Random(self.seed + salt), self.tensors
        level = x["level"]
        pool = [
            *x["pair"],
            vector * scalar,
            own,
            long[level],
            short[level % 2],
            timed[t],
            long.cumsum(0)[t - 1],
        ]
        for _ in range(rng.randrange(4, 16)):
            a, b = rng.choice(pool), rng.choice(pool[-4:])
            match rng.randrange(10):
                case 0 | 1:
                    pool.append(rng.choice(self.UNARY)(b))
                case 2 | 3 | 4:
                    pool.append(rng.choice(self.BINARY)(a, b))
                case 5:
                    pool.append(
                        b @ matrix if rng.random() < 0.5 else b.softmax(-1) * rng.choice([-1, 0, 0.5, 3])
                    )
                case 6:
                    pool.append(torch.where(a.detach() > 0.1, a.detach() * (t % 3), b))
                case 8:
                    pool.append(
                        rng.choice(self.BINARY)(a.double(), rng.choice([b, b.double() / 3])).to(b.dtype)
                    )
                case 9:
                    pool.append(
                        rng.choice([a + b + pool[0], a - (b * vector + a * own), a * b + own * b + a])
                    )
                case 7:
                    pool.append(b.clone())
                    pool[-1][..., rng.randrange(3)] *= scalar.exp()
        return [value + 0 * pool[0] for value in pool[-3:]]

    def initial(self):
        raise NotImplementedError

    def transition(self, t, x):
        a, b, c = self.pool(t, x, 0)
        return {
            "pair": (a.tanh(), x["pair"][0] + b.sin()),
            "level": (x["level"] * 3 + (c.detach().sum(-1) > 0.1)) % 11,
        }

    def observation(self, t, x):
        a, b, c = self.pool(t, x, 1000)
        return {
            "real": D.Independent(D.Normal(a, b.sigmoid() + 0.5), 1),
            "count": D.Poisson(c.sum(-1).sin() + 2),
        }


def check_random_program(seed, device="cpu"):
    torch.manual_seed(seed)
    batch, count = [(), (2,), (2, 3)][seed % 3], [1, 5, 40, 300][seed % 4]
    model, shape = Random(seed, batch, device), (*batch, count)
    particles = {
        "pair": tuple(torch.randn(2, *shape, 3).double().to(device)),
        "level": torch.randint(11, shape).to(device),
    }
    log_weights = torch.randn(shape).double().log_softmax(-1).to(device)
    indices, zeros = smc.state.identity(shape, device), log_weights.new_zeros(batch)
    state = smc.State(1, zeros + 3, particles, log_weights, particles, log_weights, zeros, indices, indices)
    series = {
        "real": torch.randn(6, *batch, 3).double(),
        "count": torch.poisson(torch.full((6, *batch), 2.0)).double(),
    }
    if seed % 2:
        series["real"][1, ..., 0] = series["count"][2] = series["real"][4] = series["count"][5] = math.nan
    series, results = {name: leaf.to(device) for name, leaf in series.items()}, []
    for compile in False, True:
        run = smc.ParticleFilter(model, count, batch_shape=batch, ess_threshold=0, compile=compile).run(
            series, state, history=True
        )
        total = (run.log_likelihood * torch.arange(1, math.prod(batch) + 1, device=device).view(batch)).sum()
        gradients = [torch.zeros_like(x) for x in model.tensors]
        if total.requires_grad:
            gradients = torch.autograd.grad(total, model.tensors, materialize_grads=True)
        results.append(tree_flatten([run.state[1:9], run.history[1:], list(gradients)])[0])
    torch.testing.assert_close(*results, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_runs_as_it_does_eagerly(seed):
    check_random_program(seed)


class Noisy(Random):
    """It keeps its draws in its state, and takes them from `replayed` if that is set."""

    replayed = None

    def initial(self):
        return {"pair": (torch.zeros(3), torch.ones(3)), "level": 0, "noise": torch.zeros(3)}

    def transition(self, t, x):
        noise = torch.randn_like(x["noise"]) if self.replayed is None else self.replayed
        a, b, c = self.pool(t, x, 0)
        pairs = (
            (x["pair"][1], a.tanh() + noise),
            (b.sin() * noise, x["pair"][0].flip(-1)),
            (c.cos() + noise,) * 2,
        )
        return {
            "pair": pairs[self.seed % 3],
            "level": (x["level"] + (noise[..., 0] > 0)) % 11,
            "noise": noise,
        }


@pytest.mark.parametrize("seed", SEEDS)
def test_each_step_of_a_random_simulator_is_the_eager_step_from_its_parents(seed):
    """In float32 and with no gradient, so that particles move in place and types are mixed."""
    torch.manual_seed(seed)
    batch, count = [(), (2,)][seed % 2], [7, 130, 2100, 700][seed // 2 % 4]
    model = Noisy(seed, batch, "cpu", torch.float32)
    series = {"real": torch.randn(6, *batch, 3), "count": torch.poisson(torch.full((6, *batch), 2.0))}
    options = {"batch_shape": batch, "method": METHODS[seed % 5], "ess_threshold": 0.4}
    with torch.no_grad():
        run = smc.ParticleFilter(model, count, compile=True, **options).run(
            series, summarize=lambda state: state[1:]
        )
        states = [
            smc.State(t, *pytree.tree_map_only(torch.Tensor, lambda x, t=t: x[t], run.summaries))
            for t in range(6)
        ]
        eager = smc.ParticleFilter(model, count, **options)
        for before, state in itertools.pairwise(states):
            model.replayed = state.filtered_particles["noise"]
            wanted = eager.update(before, {name: leaf[state.time] for name, leaf in series.items()})
            for name in "filtered_particles", "filtered_log_weights", "log_likelihood", "ess", "parents":
                torch.testing.assert_close(getattr(state, name), getattr(wanted, name), rtol=2e-3, atol=2e-3)
