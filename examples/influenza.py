"""An outbreak of influenza, from daily counts to a posterior and a forecast.

In January 1978 it went through a boarding school of 763 boys (British Medical Journal, 4 March 1978). The
model is fitted to the first eight days, and forecasts the other six.
"""

from dataclasses import dataclass

import matplotlib.pyplot as plt
import torch
from torch import Tensor
from torch.distributions import Binomial, LogNormal

from particlerl import smc

IN_BED = torch.tensor([1, 6, 26, 73, 222, 293, 258, 236, 191, 124, 69, 26, 11, 4])
KNOWN = 8


@dataclass
class SIR:
    infection: Tensor
    recovery: Tensor
    initial_time = -1  # one boy was infected the day before the first count

    def initial(self) -> dict[str, float]:
        return {"S": 762.0, "I": 1.0}

    def transition(self, t: int, x: dict[str, Tensor]) -> dict[str, Tensor]:
        s, i = x["S"], x["I"]
        for _ in range(4):  # quarters of a day
            infected = Binomial(s, 1 - torch.exp(-self.infection * i / 763 / 4)).sample()
            recovered = Binomial(i, 1 - torch.exp(-self.recovery / 4)).sample()
            s, i = s - infected, i + infected - recovered
        return {"S": s, "I": i}

    def observation(self, t: int, x: dict[str, Tensor]) -> smc.NegativeBinomial:
        return smc.NegativeBinomial(0.95 * x["I"], 10)


prior = {"infection": LogNormal(0.5, 0.5), "recovery": LogNormal(-0.7, 0.5)}
posterior = smc.pmmh(SIR, prior, IN_BED[:KNOWN], seed=0)
print(posterior)

past = posterior.paths(500, seed=1).observations
future = posterior.forecast(len(IN_BED) - KNOWN, 500, seed=2).observations
low, middle, high = torch.cat([past, future]).quantile(torch.tensor([0.05, 0.5, 0.95]), -1)

figure, (left, right) = plt.subplots(1, 2, figsize=(7, 3), layout="constrained", width_ratios=[2, 3])
left.plot(*[draws.flatten() for draws in posterior.samples.values()], ".", markersize=3, alpha=0.1)
left.set(xlabel="infection rate, a day", ylabel="recovery rate, a day")
days = torch.arange(len(IN_BED))
right.plot(days, middle, label="median, 90% band")
right.fill_between(days, low, high, alpha=0.2)
right.plot(days[:KNOWN], IN_BED[:KNOWN], "o", color="0.2", markersize=4, label="fitted")
right.plot(days[KNOWN:], IN_BED[KNOWN:], "x", color="C3", label="held out")
right.set(xlabel="day", ylabel="boys in bed")
right.legend(fontsize="small")
figure.savefig("influenza.png")
