"""What the ops' tests run on: every back end, instruction set and size regime."""

import contextlib
import math
import os
from dataclasses import dataclass
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

import particlerl as prl
from particlerl.ops.backends import cpu

REGIMES = ("single", "partial_vector", "small", "one_tile", "several_tiles", "threads")
GPU_COUNTS = (1, 3, 37, 4096, 4099, 40_001)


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
        if self.backend in ("triton", "cuda"):
            pytest.skip("it fails a device assert instead, which tests/gpu checks")

    @contextlib.contextmanager
    def active(self):
        kernels = getattr(cpu._cpu, self.instruction_set or cpu.INSTRUCTION_SET)
        with prl.use_backend(self.backend), mock.patch.object(cpu, "kernels", kernels):
            yield self


class Interpreted(Target):
    @contextlib.contextmanager
    def active(self):
        from interpreter import small_and_quick

        with small_and_quick(), super().active():
            yield self


class OnGpu(Target):
    @contextlib.contextmanager
    def active(self):
        with super().active():
            yield self
        try:
            torch.cuda.synchronize()  # so that a kernel's fault fails its own test
        except RuntimeError:
            if "PYTEST_XDIST_WORKER" in os.environ:
                os._exit(1)  # its CUDA context is lost, and xdist starts another worker
            raise


def _targets():
    # Triton reads this variable as it is imported, so its interpreter needs a process of its own.
    if os.environ.get("TRITON_INTERPRET") == "1":
        return [Interpreted("triton", counts=(1, 3, 37, 256, 515, 1100), max_elements=50_000)]
    targets = [Target("reference"), *[Target("cpu", instruction_set=name) for name in cpu.INSTRUCTION_SETS]]
    if not torch.cuda.is_available():
        return targets
    needs = {"triton": "triton", "cuda": "particlerl._cuda"}
    return targets + [OnGpu(name, "cuda", counts=GPU_COUNTS) for name in needs if find_spec(needs[name])]


TARGETS = _targets()

BACKENDS = list({target.backend: target for target in TARGETS}.values())
"""One target for each back end."""
