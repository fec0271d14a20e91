"""From a loss to a step of the parameters.

The rules are those of `torch.optim`, whose classes would import the compiler, and whose Muon cannot be
captured in a CUDA graph. Here the rate is a tensor, and all state exists from the start and only changes
in place, so a captured step stays valid after `schedule` and `load_state_dict`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from particlerl import distributed
from particlerl.config import Config

MIN_MUON_SIDE = 16  # thinner matrices are input and output layers, which Adam trains better


class Descent:
    """Gradient steps with the run's optimiser, averaged over its processes. `rate` replaces the run's."""

    def __init__(self, parameters: Iterable[nn.Parameter], config: Config, rate: float | None = None) -> None:
        self.parameters = [p for p in parameters if p.requires_grad]
        self.config, self.rate = config, rate or config.learning_rate
        self._rate = torch.tensor(self.rate, dtype=torch.float32, device=self.parameters[0].device)
        self._rules = _rules(self.parameters, config.optimizer)

    def schedule(self, progress: float) -> None:
        """Set the learning rate for `progress` in [0, 1) through the run."""
        if self.config.anneal:
            self._rate.fill_(self.rate * (1 - progress))

    def step(self, loss: Tensor) -> Tensor:
        """Descend once, and return the norm of the gradient before clipping."""
        for parameter in self.parameters:
            parameter.grad = None
        loss.backward()
        return self.apply()

    @torch.no_grad()
    def apply(self) -> Tensor:
        """As `step`, from the gradients that the parameters hold."""
        for parameter in self.parameters:
            if parameter.grad is None:  # another process may have a gradient for it
                parameter.grad = torch.zeros_like(parameter)
        gradients = _gradients(self.parameters)
        distributed.average(gradients)
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        torch._foreach_div_(gradients, norm.div(self.config.max_grad_norm).clamp_min_(1))
        for rule in self._rules:
            rule.step(self._rate)
        return norm

    def state_dict(self) -> dict[str, Any]:
        return {"optimizers": [{"state": rule.by_parameter()} for rule in self._rules]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for rule, saved in zip(self._rules, state["optimizers"], strict=True):
            for index, tensors in saved["state"].items():
                for name, own in rule.state.items():
                    own[index].copy_(tensors[name])


@torch.no_grad()
def track(slow: nn.Module, fast: nn.Module, rate: float) -> None:
    """Mix a share `rate` of each parameter of `fast` into that of its copy `slow`."""
    for behind, ahead in zip(slow.parameters(), fast.parameters(), strict=True):
        behind.lerp_(ahead, rate)


class _Rule(ABC):
    def __init__(self, parameters: list[Any], *moments: str) -> None:
        self.parameters = parameters
        self.state = {name: [torch.zeros_like(p) for p in parameters] for name in moments}

    def by_parameter(self) -> dict[int, dict[str, Tensor]]:
        """The state as `torch.optim` lays it out."""
        return {i: {name: x[i] for name, x in self.state.items()} for i in range(len(self.parameters))}

    @abstractmethod
    def step(self, rate: Tensor) -> None: ...


class _Adam(_Rule):
    BETAS, EPSILON = (0.9, 0.99), 1e-8

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__(parameters, "exp_avg", "exp_avg_sq")
        self.means, self.squares = self.state.values()
        self.counts = self.state["step"] = [p.new_zeros((), dtype=torch.float32) for p in parameters]

    def step(self, rate: Tensor) -> None:
        torch._foreach_add_(self.counts, 1)
        torch._fused_adam_(
            self.parameters,
            _gradients(self.parameters),
            self.means,
            self.squares,
            [],
            self.counts,
            amsgrad=False,
            beta1=self.BETAS[0],
            beta2=self.BETAS[1],
            lr=rate,
            weight_decay=0.0,
            eps=self.EPSILON,
            maximize=False,
        )


class _RMSprop(_Adam):
    """Adam without momentum, and so old that it corrects no bias. That is one pass over memory, not five."""

    BETAS, EPSILON = (0.0, 0.99), 1e-5

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__(parameters)
        self.state = {"square_avg": self.squares}
        for count in self.counts:
            count.fill_(1e6)


class _Muon(_Rule):
    """Nesterov momentum, orthogonalised, and scaled to the size of Adam's steps (Jordan et al., 2024).

    Matrices whose shorter sides are equal are orthogonalised as one batch. Columns of zeros pad them,
    which changes nothing.
    """

    MOMENTUM = 0.95

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__(parameters, "momentum_buffer")
        self.batches: list[tuple[Tensor, Tensor]] = []  # [N, short side, longest side], and N scales
        slots = {}
        for side in sorted({min(p.shape) for p in parameters}):
            members = [p for p in parameters if min(p.shape) == side]
            batch = members[0].new_zeros(len(members), side, max(max(p.shape) for p in members))
            scales = batch.new_tensor([0.2 * math.sqrt(max(p.shape)) for p in members])
            self.batches.append((batch, scales[:, None, None]))
            for p, padded in zip(members, batch, strict=True):
                slots[p] = padded[:, : p.shape[1]] if len(p) == side else padded[:, : len(p)].T
        self.slots = [slots[p] for p in parameters]

    def step(self, rate: Tensor) -> None:
        gradients, momenta = _gradients(self.parameters), self.state["momentum_buffer"]
        torch._foreach_lerp_(momenta, gradients, 1 - self.MOMENTUM)
        torch._foreach_copy_(self.slots, torch._foreach_lerp(gradients, momenta, self.MOMENTUM))
        for batch, scales in self.batches:
            batch.copy_(_orthogonalized(batch)).mul_(scales * rate)
        torch._foreach_sub_(self.parameters, self.slots)


def _orthogonalized(wide: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring the singular values of [N, rows, columns] near 1."""
    x = wide / torch.linalg.vector_norm(wide, dim=(1, 2), keepdim=True).clamp_min(1e-7)
    if x.is_cuda or torch.cpu._is_avx512_bf16_supported():  # on other CPUs it is 15 times slower
        x = x.bfloat16()
    for _ in range(5):
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def _gradients(parameters: list[Any]) -> list[Tensor]:
    return [p.grad for p in parameters]


def _rules(parameters: list[nn.Parameter], kind: str) -> list[_Rule]:
    """Rules that together cover each parameter once."""
    if kind == "rmsprop":
        return [_RMSprop(parameters)]

    def for_muon(p: nn.Parameter) -> bool:
        return kind == "muon" and p.ndim == 2 and min(p.shape) > MIN_MUON_SIDE

    rules: list[_Rule] = [_Adam([p for p in parameters if not for_muon(p)])]
    if matrices := [p for p in parameters if for_muon(p)]:
        rules.append(_Muon(matrices))
    return rules
