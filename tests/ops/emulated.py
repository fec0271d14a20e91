"""The cuda back end on CPU tensors: its own sources, compiled against the stand-ins in `emulator/`."""

import contextlib
import functools
import hashlib
import importlib.util
import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import pytest
from filelock import FileLock

import particlerl
from particlerl.ops import backends
from particlerl.ops.backends import cpu

ROOT = Path(__file__).parents[2]
FOLDERS = ROOT / "tests/ops/emulator", ROOT / "csrc/common", ROOT / "csrc/cuda"
FROM_TRITON = ["gather_", "density", "moment"]
FROM_TRITON += [f"{op}_backward" for op in ("normalize", "gather", "step", "density", "moment")]


@functools.cache
def _module():
    includes = FOLDERS[0], ROOT / "csrc", pytest.importorskip("pybind11").get_include()
    command = ["c++", "-std=c++17", "-O1", "-fPIC", "-shared", "-fvisibility=hidden", "-ffp-contract=off"]
    command += ["-U_FORTIFY_SOURCE", *shlex.split(os.environ.get("CXXFLAGS", ""))]
    command += [f"-I{folder}" for folder in (*includes, sysconfig.get_path("include"))]
    command += ["-xc++", *sorted(map(str, [*FOLDERS[2].glob("*.cu"), *FOLDERS[2].glob("*.cpp")]))]
    contents = [path.read_text() for folder in FOLDERS for path in sorted(folder.rglob("*.*"))]
    target = ROOT / "build/emulator" / f"{hashlib.sha256(repr((command, contents)).encode()).hexdigest()}.so"
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            subprocess.run([*command, "-o", target], check=True)
    specification = importlib.util.spec_from_file_location("emulated._cuda", target)
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


@contextlib.contextmanager
def on_the_cpu():
    """The cpu back end stands in for Triton."""
    pytest.importorskip("triton")
    if sys.platform != "linux":
        pytest.skip("the emulator needs Linux")
    if importlib.util.find_spec("particlerl._cuda") is None:
        with mock.patch.object(particlerl, "_cuda", _module(), create=True):
            backends.load("cuda")
    with mock.patch.multiple(
        backends.load("cuda"),
        _cuda=_module(),
        accepts=cpu.accepts,
        _stream=lambda _: (0, 0),
        **{name: getattr(cpu, name) for name in FROM_TRITON},
    ):
        yield
