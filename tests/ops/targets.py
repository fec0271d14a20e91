"""What the ops' tests run on: every back end, instruction set and size regime."""

import contextlib
import math
from dataclasses import dataclass
from unittest import mock

import pytest

import particlerl as prl
from particlerl.ops.backends import cpu

REGIMES = ("single", "partial_vector", "small", "one_tile", "several_tiles", "threads")


@dataclass(frozen=True)
class Target:
    backend: str
    device: str = "cpu"
    instruction_set: str | None = None
    counts: tuple[int, ...] = (1, 3, 37, 2048, 4099, 70_001)
    """A number of particles for each of REGIMES."""
    max_elements: float = math.inf

    def __str__(self):
        return self.instruction_set or self.backend

    def __call__(self, tensor):
        """The tensor on this target's device."""
        return tensor.to(self.device)

    def count(self, regime):
        return self.counts[REGIMES.index(regime)]

    def needs(self, elements):
        if elements > self.max_elements:
            pytest.skip(f"too large for {self}")

    def needs_value_errors(self):
        if self.device != "cpu":
            pytest.skip("a device assert would end the process")

    @contextlib.contextmanager
    def active(self):
        kernels = getattr(cpu._cpu, self.instruction_set or cpu.INSTRUCTION_SET)
        with prl.use_backend(self.backend), mock.patch.object(cpu, "kernels", kernels):
            yield self


TARGETS = [Target("reference"), *[Target("cpu", instruction_set=name) for name in cpu.INSTRUCTION_SETS]]

BACKENDS = list({target.backend: target for target in TARGETS}.values())
"""One target for each back end."""
