"""The interface between a learner and the training loop."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from particlerl.beliefs import Belief, Tensors
from particlerl.config import Config, Count, Fraction, Settings, setting
from particlerl.envs.stream import Stream
from particlerl.nn.layers import in_float32
from particlerl.spaces import Spaces


class LearnerSettings(Settings):
    """The learner"""

    num_envs: Count = setting(64, "Environments stepped together, in each process under torchrun.")
    rollout: Count = setting(16, "Steps of each environment between updates.")
    discount: Fraction = setting(0.97, "The discount of future rewards. A tabular task brings its own.")
    normalize_returns: bool = setting(True, "Rescale values, so that the scale of rewards does not matter.")
    precision: Literal["float32", "bfloat16"] = setting(
        "float32", "Precision of the networks. Weights of particles and losses stay in float32."
    )


class Runtime(NamedTuple):
    """What a run does for its learner. The defaults are those of one process, without CUDA graphs."""

    rank: int = 0
    size: int = 1
    average: Callable[[Sequence[Tensor]], None] = lambda tensors: None  # in place, over the processes
    join: Callable[[Tensor, int], Tensor] = lambda tensor, dim: tensor  # their tensors, concatenated
    graphed: Callable[[Any], Any] = lambda function: function


class Network(nn.Module, ABC):
    """A belief, and what acts on it."""

    raw_inputs: ClassVar[bool] = False  # it standardises them itself
    cache_casts: ClassVar[bool] = True  # of weights, under autocast

    def __init__(self, belief: Belief, spaces: Spaces, config: Config) -> None:
        super().__init__()
        self.belief, self.spaces, self.config = belief, spaces, config

    @abstractmethod
    def step(self, inputs: Any, state: Tensors) -> tuple[Any, Tensors]:
        """One step with fresh draws: an output with a `policy` and a `belief`, and the draws [1, B, ...]."""

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    def initial_state(self, batch: int) -> Tensors:
        with in_float32():
            return {name: x.to(self.device) for name, x in self.belief.initial_state(batch).items()}

    def autocast(self) -> AbstractContextManager:
        if self.config.precision == "float32":
            return nullcontext()  # a disabled autocast costs as much as a small layer
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=self.cache_casts)


class Learner(ABC):
    """Acts and learns, with an instance of its `network_class`. The fields of `parts` are its flags."""

    network_class: ClassVar[type[Network]]
    parts: ClassVar[tuple[type[Settings], ...]]

    @abstractmethod
    def __init__(self, network: Any, config: Config, runtime: Runtime) -> None: ...

    @abstractmethod
    def iterate(self, stream: Stream, progress: float) -> dict[str, float]:
        """Act and learn once, at `progress` in [0, 1) through the run. Returns figures to log."""

    def finish(self) -> dict[str, float]:
        """Make the updates that are still owed, before the run ends or stops. Returns their figures."""
        return {}

    @property
    def trained(self) -> bool:
        """Whether the policy has had an update, after at least one iteration."""
        return True

    def inherit(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Of the `state_dict` of the run that gave this one its weights, take what they depend on."""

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
