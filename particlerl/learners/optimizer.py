"""From a loss to a step of the parameters."""

import math
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from particlerl.config import Config, Positive, Settings, setting
from particlerl.learners.base import Runtime

MIN_MUON_SIDE = 16  # thinner matrices are input and output layers, which Adam trains better


class OptimizerSettings(Settings):
    """The optimiser"""

    optimizer: Literal["muon", "adam", "rmsprop"] = setting(
        "muon", "muon takes the hidden matrices, and leaves the other parameters to Adam."
    )
    learning_rate: Positive = setting(3e-3, "The optimiser's step size.")
    anneal: bool = setting(True, "Lower the learning rate linearly to 0 over the run.")
    max_grad_norm: Positive = setting(0.5, "Gradients are scaled down to this norm.")


class Optimizer:
    """Steps on a gradient that is averaged over the run's processes and clipped. `rate` replaces the run's.

    The rate is a tensor, so that a step captured in a CUDA graph follows `schedule`.
    """

    def __init__(
        self, parameters: Iterable[nn.Parameter], config: Config, runtime: Runtime, rate: float | None = None
    ) -> None:
        self.parameters = [p for p in parameters if p.requires_grad]
        self.settings, self.runtime = config.of(OptimizerSettings), runtime
        self.rate = rate or self.settings.learning_rate
        self._rate = self.parameters[0].new_tensor(self.rate, dtype=torch.float32)
        self.optimizers = _optimizers(self.parameters, self.settings.optimizer)
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = self._rate

    def schedule(self, progress: float) -> None:
        """Set the learning rate for `progress` in [0, 1) through the run."""
        if self.settings.anneal:
            self._rate.fill_(self.rate * (1 - progress))

    def step(self, loss: Tensor) -> Tensor:
        """Descend once, and return the norm of the gradient before clipping."""
        for parameter in self.parameters:
            parameter.grad = None
        loss.backward()
        return self.apply()

    def apply(self) -> Tensor:
        """As `step`, from the gradients that the parameters hold."""
        gradients = []
        for parameter in self.parameters:
            if parameter.grad is None:  # another process may have a gradient for it
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        self.runtime.average(gradients)
        norm = nn.utils.clip_grad_norm_(self.parameters, self.settings.max_grad_norm)
        for optimizer in self.optimizers:
            optimizer.step()
        return norm

    def state_dict(self) -> dict[str, Any]:
        return {"optimizers": [{"state": x.state_dict()["state"]} for x in self.optimizers]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The rate and the options stay. A fused step needs moments that are laid out as their weights."""
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            for index, tensors in saved["state"].items():
                parameter = optimizer.param_groups[0]["params"][index]
                optimizer.state[parameter] = {
                    name: x.to(parameter.device) if name == "step" else torch.empty_like(parameter).copy_(x)
                    for name, x in tensors.items()
                }


@torch.no_grad()
def track(slow: nn.Module, fast: nn.Module, rate: float) -> None:
    """Mix a share `rate` of each parameter of `fast` into that of its copy `slow`."""
    for behind, ahead in zip(slow.parameters(), fast.parameters(), strict=True):
        behind.lerp_(ahead, rate)


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalised, and scaled to the size of Adam's steps (Jordan et al., 2024).

    `torch.optim.Muon` takes the same steps in twice the time, and cannot be captured in a CUDA graph. Here
    matrices with equal short sides and similar long ones make one batch, padded with columns of zeros.
    """

    MOMENTUM = 0.95

    def __init__(self, parameters: list[nn.Parameter], lr: float = 1e-3) -> None:
        super().__init__(parameters, {"lr": lr})
        self.batches: list[tuple[Tensor, Tensor]] = []  # [N, short side, longest side], and N scales
        self.slots: dict[Any, Tensor] = {}
        kinds = {p: (min(p.shape), max(p.shape) // 512) for p in parameters}
        for side, length in sorted(set(kinds.values())):
            members = [p for p in parameters if kinds[p] == (side, length)]
            batch = members[0].new_zeros(len(members), side, max(max(p.shape) for p in members))
            scales = batch.new_tensor([0.2 * math.sqrt(max(p.shape)) for p in members])
            self.batches.append((batch, scales[:, None, None]))
            for p, padded in zip(members, batch, strict=True):
                self.slots[p] = padded[:, : p.shape[1]] if len(p) == side else padded[:, : len(p)].T
                self.state[p]["momentum_buffer"] = torch.zeros_like(p)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for p, slot in self.slots.items():
            momentum = self.state[p]["momentum_buffer"].lerp_(p.grad, 1 - self.MOMENTUM)
            torch.lerp(p.grad, momentum, self.MOMENTUM, out=slot)
        for batch, scales in self.batches:
            batch.copy_(_orthogonalized(batch)).mul_(scales * self.param_groups[0]["lr"])
        for p, slot in self.slots.items():
            p.sub_(slot)


def _orthogonalized(wide: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring the singular values of [N, rows, columns] near 1."""
    x = wide / torch.linalg.vector_norm(wide, dim=(1, 2), keepdim=True).clamp_min(1e-7)
    if x.is_cuda or torch.cpu.get_capabilities().get("avx512_bf16"):  # on other CPUs it is 15 times slower
        x = x.bfloat16()
    for _ in range(5):
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def _optimizers(parameters: list[nn.Parameter], kind: str) -> list[torch.optim.Optimizer]:
    """Optimisers that together cover each parameter once."""
    on_gpu = parameters[0].is_cuda
    if kind == "rmsprop":
        return [torch.optim.RMSprop(parameters, alpha=0.99, eps=1e-5, capturable=on_gpu)]

    def for_muon(p: nn.Parameter) -> bool:
        return kind == "muon" and p.ndim == 2 and min(p.shape) > MIN_MUON_SIDE

    others, matrices = ([p for p in parameters if for_muon(p) == wanted] for wanted in (False, True))
    adam = torch.optim.Adam(others, betas=(0.9, 0.99), fused=True, capturable=on_gpu)
    return [adam, Muon(matrices)] if matrices else [adam]
