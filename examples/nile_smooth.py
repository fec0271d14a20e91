"""The Nile series through `particlerl.smc`: filtered and smoothed, with ten years of it held out."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import Tensor
from torch.distributions import Normal

from particlerl import smc

torch.manual_seed(0)
years, flows = torch.from_numpy(np.loadtxt(Path(__file__).with_name("nile.csv"), delimiter=",")).float().T
held_out = (years >= 1930) & (years < 1940)


class LocalLevel:
    def initial(self) -> Normal:
        return Normal(1100.0, 200.0)

    def transition(self, t: int, level: Tensor) -> Normal:
        return Normal(level, 1469.1**0.5)

    def observation(self, t: int, level: Tensor) -> Normal:
        return Normal(level, 15099**0.5)


model = LocalLevel()
observations = flows.masked_fill(held_out, torch.nan)
run = smc.ParticleFilter(model, 5000).run(observations, summarize=smc.State.mean, history=True)
paths = smc.backward_sample(model, run.history, 500)
print(f"log-likelihood {run.log_likelihood:.2f}")

figure, axes = plt.subplots(figsize=(7, 3), layout="constrained")
axes.plot(years, observations, ".", color="0.4", label="flow")
axes.plot(years[held_out], flows[held_out], "x", color="0.6", markersize=4, label="held out")
axes.plot(years, run.summaries, color="C1", linewidth=1, label="filtered")
axes.plot(years, paths.mean(-1), color="C0", label="smoothed, 90% band")
axes.fill_between(years, *paths.quantile(torch.tensor([0.05, 0.95]), -1), color="C0", alpha=0.2)
axes.set(xlabel="year", ylabel="10⁸ m³")
axes.legend(ncols=2)
figure.savefig("nile_smooth.png")
