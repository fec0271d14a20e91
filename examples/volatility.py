"""The volatility of Google's shares from 2004 to 2008. The prices are Matplotlib's sample data."""

from dataclasses import dataclass

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib import cbook, dates
from torch import Tensor
from torch.distributions import Beta, HalfNormal, Normal, StudentT

from particlerl import smc

prices = cbook.get_sample_data("goog.npz")["price_data"]
returns = torch.from_numpy(100 * np.diff(np.log(prices["adj_close"]))).float()  # in percent


@dataclass
class Volatility:
    """The state is the log of the returns' scale. Heavy tails allow for single days of news."""

    mean: Tensor
    persistence: Tensor
    std: Tensor

    def initial(self) -> Normal:
        return Normal(self.mean, self.std / (1 - self.persistence**2).sqrt())

    def transition(self, t: int, x: Tensor) -> Normal:
        return Normal(self.mean + self.persistence * (x - self.mean), self.std)

    def observation(self, t: int, x: Tensor) -> StudentT:
        return StudentT(5.0, 0.0, x.exp())


prior = {"mean": Normal(0.0, 1.0), "persistence": Beta(20.0, 1.5), "std": HalfNormal(0.5)}
posterior = smc.pmmh(Volatility, prior, returns, seed=0)
print(posterior)

scales = posterior.paths(200, seed=1).states.exp()
low, middle, high = scales.quantile(torch.tensor([0.05, 0.5, 0.95]), -1)

figure, axes = plt.subplots(figsize=(7, 3), layout="constrained")
days = prices["date"][1:]
axes.plot(days, returns.abs(), ".", color="0.6", markersize=2, label="size of the return")
axes.plot(days, middle, label="scale: median, 90% band")
axes.fill_between(days, low, high, alpha=0.3)
axes.xaxis.set_major_locator(dates.YearLocator())
axes.set(ylabel="% a day", ylim=(0, 9))
figure.legend(loc="outside upper center", ncols=2, frameon=False)
figure.savefig("volatility.png")
