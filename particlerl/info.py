"""`python -m particlerl.info`: what a bug report should say about the installation."""

import platform
from importlib import metadata

import torch

from particlerl.ops import backends
from particlerl.ops.backends import cpu


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _status(backend: str) -> str:
    try:
        backends.load(backend)
    except ImportError as error:
        return f"unavailable ({error})"
    return "available"


def describe() -> dict[str, str]:
    """Versions, hardware and back ends."""
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return {
        **{
            name: _version(name) for name in ("particlerl", "torch", "triton", "numpy", "gymnasium", "ale-py")
        },
        "python": platform.python_version(),
        "platform": platform.platform(),
        "threads": str(torch.get_num_threads()),
        "instruction set": f"{cpu.INSTRUCTION_SET} (of {', '.join(cpu.INSTRUCTION_SETS)})",
        "GPUs": ", ".join(gpus) or "none",
        **{f"back end {name}": _status(name) for name in backends.MODULES},
        "forced back end": backends.forced() or "none",
    }


if __name__ == "__main__":
    for key, value in describe().items():
        print(f"{key:20}{value}")
