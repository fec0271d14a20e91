"""The interface between a learner and the training loop."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch

from particlerl.beliefs import Tensors
from particlerl.config import Config
from particlerl.stream import Stream


class Learner(ABC):
    """Acts and learns, with an instance of its `network_class`."""

    network_class: ClassVar[Any]

    @abstractmethod
    def __init__(self, network: Any, config: Config) -> None: ...

    @abstractmethod
    def iterate(self, stream: Stream, progress: float) -> dict[str, float]:
        """Act and learn once, at `progress` in [0, 1) through the run. Returns figures to log."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """All training state but the network's own."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def finite_means(records: list[Tensors]) -> dict[str, float]:
    """Each term's mean over the updates, or an error that names the first terms to break.

    This is the only wait for the device while learning.
    """
    table = torch.stack([torch.stack(list(record.values())) for record in records]).cpu()
    for row in table.tolist():
        broken = [f"{name} is {x}" for name, x in zip(records[0], row, strict=True) if not math.isfinite(x)]
        if broken:
            raise FloatingPointError(f"the update is not finite: {', '.join(broken)}")
    return dict(zip(records[0], table.mean(0).tolist(), strict=True))
