"""x_t = a x_{t-1} + N(0, q²) and y_t = x_t + N(0, r²), as models for the filter and in closed form."""

from dataclasses import dataclass

import torch
from torch.distributions import MultivariateNormal, Normal

Y = torch.tensor([0.3, 1.4, -0.2, 2.1, 1.7, 0.1, -1.2, -0.6])


@dataclass
class Bootstrap:
    a: torch.Tensor | float = 0.8
    q: torch.Tensor | float = 0.7
    r: torch.Tensor | float = 0.6

    def initial(self):
        return Normal(0.0, 1.0)

    def transition(self, t, x):
        return Normal(self.a * x, self.q)

    def observation(self, t, x):
        return Normal(x, self.r)


class Guided(Bootstrap):
    def initial_proposal(self, y):
        return self.posterior(0, 1, y)

    def proposal(self, t, x, y):
        return self.posterior(self.a * x, self.q, y)

    def posterior(self, mean, std, y):
        gain = std**2 / (std**2 + self.r**2)
        return Normal(mean + gain * (y - mean), gain**0.5 * self.r)


class Auxiliary(Bootstrap):
    def look_ahead(self, t, x, y):
        return Normal(self.a * x, (self.q**2 + self.r**2) ** 0.5).log_prob(y)


class Adapted(Guided, Auxiliary):
    pass


MODELS = [Bootstrap, Guided, Auxiliary, Adapted]


def exact(model, y):
    """The log-likelihood, and the mean and covariance of all states given `y`, in which NaN is missing."""
    a, q, r = (torch.as_tensor(value).double() for value in (model.a, model.q, model.r))
    times, seen = torch.arange(len(y)), ~y.isnan()
    effects = (a ** (times[:, None] - times).abs()).tril() * torch.where(times == 0, 1, q)
    prior, y = effects @ effects.T, y[seen].double()
    marginal = prior[seen][:, seen] + r**2 * torch.eye(len(y))
    gain = prior[:, seen] @ marginal.inverse()
    return MultivariateNormal(0 * y, marginal).log_prob(y), gain @ y, prior - gain @ prior[seen]


def assert_mean(samples, expected, slack=0.0):
    """The mean over the first axis is within four standard errors of `expected`."""
    samples = samples.detach().double()
    error = samples.std(0) / len(samples) ** 0.5
    assert ((samples.mean(0) - expected).abs() <= 4 * error + slack).all(), (samples.mean(0), expected, error)
    assert (error < 0.05 * (1 + abs(expected))).all(), f"too noisy to tell: {error}"
