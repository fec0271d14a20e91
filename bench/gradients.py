"""Bias, spread and cost of each gradient through resampling, against the Kalman filter's exact gradient.

The model is that of `filter.py`. The gradient is that of the log-likelihood in the decay, at 0.5, for one
series drawn with 0.9. Every step resamples. The cost is that of one filter, forward and backward.
"""

import argparse
import functools

import harness
import torch
from filter import kalman, simulate
from torch import Tensor

import particlerl as prl

AT = 0.5
MODES = {
    "stop_gradient": {"gradient": "stop_gradient"},
    "drop": {"gradient": "drop"},
    "soft, alpha 0.5": {"gradient": "soft", "alpha": 0.5},
    "soft, alpha 0.9": {"gradient": "soft", "alpha": 0.9},
    "transport": {"ess_threshold": 0},
}


def scores(mode: str, series: Tensor, count: int, filters: int) -> Tensor:
    """Independent estimates of the gradient."""
    decay = torch.full((filters, 1), AT, requires_grad=True)
    x = log_weights = torch.zeros(filters, count)
    log_likelihood = 0
    for y in series:
        x = decay * x + torch.randn_like(x)
        increments = prl.normal_log_prob(y[None], x, 1.0, event_dims=0)
        out = prl.step(x, log_weights, increments, **{"ess_threshold": 1, **MODES[mode]})
        x, log_weights = prl.transport(*out[:2]) if mode == "transport" else out[:2]
        log_likelihood = log_likelihood + out.log_evidence.sum()
    return torch.autograd.grad(log_likelihood, decay)[0][:, 0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--filters", type=int, default=400, help="for the bias and spread; 0 times only")
    filters = parser.parse_args().filters
    series = simulate(1)
    exact = (kalman(series, AT + 1e-6)[0] - kalman(series, AT - 1e-6)[0]).item() / 2e-6
    print(f"exact gradient {exact:.1f}\n{'':18}{'K':>7}{'ms':>8}{'bias':>15}{'sd':>7}")
    for count in 50, 1000, 20_000:
        for mode in MODES:
            if mode == "transport" and count > 50:
                continue
            torch.manual_seed(0)
            estimate = functools.partial(scores, mode, torch.from_numpy(series), count)
            estimate(1)
            seconds = harness.measure({mode: functools.partial(estimate, 1)}, 0.2)[mode]
            line = f"{mode:18}{count:7}{1e3 * seconds:8.1f}"
            if filters:
                torch.manual_seed(0)
                draws = torch.cat([estimate(len(part)) for part in torch.arange(filters).split(20)])
                line += f"{draws.mean() - exact:9.1f} ± {draws.std() / filters**0.5:.1f}{draws.std():7.1f}"
            print(line, flush=True)
