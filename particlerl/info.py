"""`python -m particlerl.info`: what a bug report should say about the installation."""

import platform
import warnings
from importlib import metadata
from importlib.util import find_spec

import torch

from particlerl.ops import backends
from particlerl.ops.backends import cpu


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _gpu(index: int) -> dict[str, str]:
    """What each GPU back end does when it is tried there, and which ones the ops therefore use."""
    lines = {f"GPU {index}": torch.cuda.get_device_name(index)}
    for name in "cuda", "triton":
        found = backends.obstacle(name, index)
        lines[f"GPU {index} {name}"] = "works" if found is None else f"unavailable ({found.reason})"
    with warnings.catch_warnings(action="ignore"):  # the lines above say the same
        forward, others = backends.gpu_default("step", index), backends.gpu_default("density", index)
    lines[f"GPU {index} uses"] = (
        f"{forward} for {', '.join(sorted(backends.CUDA_OPS))}; {others} for the rest"
    )
    return lines


def describe() -> dict[str, str]:
    """Versions, hardware and back ends."""
    gpus = {key: line for index in range(torch.cuda.device_count()) for key, line in _gpu(index).items()}
    return {
        **{
            name: _version(name) for name in ("particlerl", "torch", "triton", "numpy", "gymnasium", "ale-py")
        },
        "python": platform.python_version(),
        "platform": platform.platform(),
        "threads": str(torch.get_num_threads()),
        "instruction set": f"{cpu.INSTRUCTION_SET} (of {', '.join(cpu.INSTRUCTION_SETS)})",
        "CUDA extension": "built" if find_spec("particlerl._cuda") else "not built",
        **(gpus or {"GPUs": "none, so the GPU back ends were not tried"}),
        "forced back end": backends.forced() or "none",
    }


if __name__ == "__main__":
    for key, value in describe().items():
        print(f"{key:20}{value}")
