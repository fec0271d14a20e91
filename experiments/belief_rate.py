"""The error of a particle filter against the exact belief, as the number of particles grows.

Both filter the same histories of random actions. The error is the total variation distance between their
beliefs after each step, averaged over steps and histories. A filter that has lost the state counts as 1.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from particlerl.beliefs import BayesFilter, BootstrapFilter
from particlerl.envs import POMDP, Tabular, heaven_hell, read_pomdp, tiger

COUNTS = [4**power for power in range(2, 8)]
HISTORIES, STEPS = 64, 20


def random_model(states: int = 50, actions: int = 4, observations: int = 8) -> POMDP:
    """Dirichlet rows, peaked enough that the past matters."""
    rng = np.random.default_rng(0)
    return POMDP(
        discount=0.95,
        start=np.full(states, 1 / states),
        transition=rng.dirichlet(np.full(states, 0.05), (actions, states)),
        observation=rng.dirichlet(np.ones(observations), (actions, states)),
        reward=np.zeros((1, 1, 1, 1)),
    )


def error(model: POMDP, count: int) -> float:
    envs, exact, particles = Tabular(model, HISTORIES), BayesFilter(model), BootstrapFilter(model, count)
    torch.manual_seed(0)
    envs.action_space.seed(1)
    first, _ = envs.reset(seed=0)
    belief, cloud, total = exact.initial(first), particles.initial(first), 0.0
    for _ in range(STEPS):
        action = envs.action_space.sample()
        observation = envs.step(action)[0]
        belief, _ = exact.update(belief, action, observation)
        cloud, _ = particles.update(cloud, action, observation)
        total += 1 - torch.minimum(belief, particles.histogram(cloud)).sum(-1).mean().item()
    return total / STEPS


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help=".pomdp files, in place of the built-in models")
    parser.add_argument("--out", default="belief_rate.png", help="the picture")
    args = parser.parse_args()
    models = {path.name: read_pomdp(path) for path in args.files} or {
        "50 random states": random_model(),
        "Tiger": tiger(),
        "Heaven and Hell": heaven_hell(),
    }
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    print(f"{'K':20}{''.join(f'{count:9}' for count in COUNTS)}{'slope':>9}")
    for name, model in models.items():
        errors = [error(model, count) for count in COUNTS]
        slope = np.polyfit(np.log(COUNTS), np.log(errors), 1)[0]
        print(f"{name:20}{''.join(f'{value:9.5f}' for value in errors)}{slope:9.2f}", flush=True)
        axes.loglog(COUNTS, errors, marker="o", label=f"{name}: slope {slope:.2f}")
    axes.loglog(COUNTS, np.power(COUNTS, -0.5), "k--", linewidth=1, label="1/√K")
    axes.set(xlabel="particles, K", ylabel="total variation from the exact belief")
    axes.grid(alpha=0.3)
    for text in figure.legend(loc="outside upper center", ncols=2, frameon=False).get_texts():
        text.set_parse_math(False)
    figure.savefig(args.out, dpi=110)
