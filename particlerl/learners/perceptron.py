"""A plain Q-network's gradient in closed form. At its sizes, modules and autograd cost more than the sums."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Perceptron:
    """The linear layers of `network`, in order and with ReLUs between them, on inputs [N, D]."""

    def __init__(self, network: nn.Module) -> None:
        self.layers = [(x.weight, x.bias) for x in network.modules() if isinstance(x, nn.Linear)]

    def __call__(self, inputs: Tensor) -> list[Tensor]:
        """The input of each layer, and then Q [N, actions]."""
        signals = [inputs]
        for weight, bias in self.layers:
            signals.append(F.linear(signals[-1].relu_() if len(signals) > 1 else inputs, weight, bias))
        return signals

    def differentiate(self, inputs: Tensor, action: Tensor, target: Tensor, delta: float) -> Tensor:
        """Q of `action` [N, 1]. Every `grad` becomes that of its mean Huber loss from `target` [N, 1].

        Call it without autograd.
        """
        *signals, output = self(inputs)
        values = output.gather(1, action)
        slope = output.zero_().scatter_(1, action, (values - target).clamp_(-delta, delta).div_(len(values)))
        for (weight, bias), signal in zip(reversed(self.layers), reversed(signals), strict=True):
            weight.grad, bias.grad = slope.T @ signal, slope.sum(0)
            if signal is not inputs:  # a ReLU passes the slope on where it is positive
                slope = torch.ops.aten.threshold_backward.default(slope @ weight, signal, 0)
        return values
