"""From a loss to a step of the parameters."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_

from particlerl import distributed
from particlerl.config import Config

MIN_MUON_SIDE = 16  # thinner matrices are input and output layers, which Adam trains better


class Descent:
    """Gradient steps with the run's optimiser, averaged over its processes. `rate` replaces the run's."""

    def __init__(self, parameters: Iterable[nn.Parameter], config: Config, rate: float | None = None) -> None:
        self.parameters = [p for p in parameters if p.requires_grad]
        self.config, self.rate = config, rate or config.learning_rate
        self.optimizers = _optimizers(self.parameters, config.optimizer, self.rate)

    def schedule(self, progress: float) -> None:
        """Set the learning rate for `progress` in [0, 1) through the run."""
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = self.rate * (1 - progress if self.config.anneal else 1)

    def step(self, loss: Tensor) -> Tensor:
        """Descend once, and return the norm of the gradient before clipping."""
        for parameter in self.parameters:
            parameter.grad = None
        loss.backward()
        distributed.average([p.grad for p in self.parameters if p.grad is not None])
        norm = clip_grad_norm_(self.parameters, self.config.max_grad_norm, foreach=True)
        for optimizer in self.optimizers:
            optimizer.step()
        return norm

    def state_dict(self) -> dict[str, Any]:
        return {"optimizers": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)


def _optimizers(parameters: list[nn.Parameter], kind: str, rate: float) -> list[torch.optim.Optimizer]:
    """Optimisers that together cover each parameter once."""
    if kind == "rmsprop":
        return [torch.optim.RMSprop(parameters, rate, alpha=0.99, eps=1e-5, foreach=True)]

    def for_muon(p: nn.Parameter) -> bool:
        return kind == "muon" and p.ndim == 2 and min(p.shape) > MIN_MUON_SIDE

    optimizers: list[torch.optim.Optimizer] = [
        torch.optim.Adam([p for p in parameters if not for_muon(p)], rate, betas=(0.9, 0.99), fused=True)
    ]
    if matrices := [p for p in parameters if for_muon(p)]:
        optimizers.append(torch.optim.Muon(matrices, rate, weight_decay=0.0, adjust_lr_fn="match_rms_adamw"))
    return optimizers
