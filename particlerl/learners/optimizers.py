"""The optimisers of a network."""

import torch
from torch import nn

from particlerl.config import Config

MIN_MUON_SIDE = 16  # thinner matrices are input and output layers, which Adam trains better


def make_optimizers(network: nn.Module, config: Config) -> list[torch.optim.Optimizer]:
    """Optimisers that together cover each trained parameter once."""
    parameters = [p for p in network.parameters() if p.requires_grad]
    rate = config.learning_rate
    if config.optimizer == "rmsprop":
        return [torch.optim.RMSprop(parameters, rate, alpha=0.99, eps=1e-5, foreach=True)]

    def for_muon(p: nn.Parameter) -> bool:
        return config.optimizer == "muon" and p.ndim == 2 and min(p.shape) > MIN_MUON_SIDE

    optimizers: list[torch.optim.Optimizer] = [
        torch.optim.Adam([p for p in parameters if not for_muon(p)], rate, betas=(0.9, 0.99), fused=True)
    ]
    if matrices := [p for p in parameters if for_muon(p)]:
        optimizers.append(torch.optim.Muon(matrices, rate, weight_decay=0.0, adjust_lr_fn="match_rms_adamw"))
    return optimizers
