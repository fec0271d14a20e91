"""The kernels inside a hand-written loop: a bootstrap filter for the level of the Nile.

The local level model is linear and Gaussian, so the Kalman filter gives the exact answer to compare with.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch

import particlerl as prl

FLOW_VARIANCE, LEVEL_VARIANCE = 15099.0, 1469.1
KALMAN_LOG_LIKELIHOOD = -632.5456251

torch.manual_seed(0)
years, flows = torch.from_numpy(np.loadtxt(Path(__file__).with_name("nile.csv"), delimiter=",")).float().T

# Under a flat prior the first year only locates the level, so the likelihood scores the other 99.
level = flows[0] + FLOW_VARIANCE**0.5 * torch.randn(100_000)
log_weights, log_likelihood = torch.zeros_like(level), 0.0
means, variances = [], []
for flow in flows[1:]:
    level = level + LEVEL_VARIANCE**0.5 * torch.randn_like(level)
    log_increments = prl.normal_log_prob(flow[None], level, FLOW_VARIANCE**0.5, event_dims=0)
    out = prl.step(level, log_weights, log_increments)

    weights = out.filtered_log_weights.exp()  # estimates use the weights before resampling
    means.append(weights @ level)
    variances.append(weights @ (level - means[-1]) ** 2)
    level, log_weights, log_likelihood = out.particles, out.log_weights, log_likelihood + out.log_evidence

print(f"log-likelihood {log_likelihood:.2f} (Kalman filter: {KALMAN_LOG_LIKELIHOOD:.2f})")
print(f"level in 1970: mean {means[-1]:.1f}, variance {variances[-1]:.0f}")

mean, std = torch.stack(means), torch.stack(variances).sqrt()
figure, axes = plt.subplots(figsize=(7, 3), layout="constrained")
axes.plot(years, flows, ".", color="0.4", label="flow")
axes.plot(years[1:], mean, label="filtered level ± 2 sd")
axes.fill_between(years[1:], mean - 2 * std, mean + 2 * std, alpha=0.2)
axes.set(xlabel="year", ylabel="10⁸ m³")
axes.legend()
figure.savefig("nile_loop.png")
