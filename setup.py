"""Compiles the torch-free extension modules with ninja, in parallel and incrementally."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOT = Path(__file__).resolve().parent
CSRC = ROOT / "csrc"
CXX = shlex.split(os.environ.get("CXX", "c++"))
# pip's isolated builds move pybind11 each time, so only the bindings may depend on its path.
BINDINGS = ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]

# The interpreter has hundreds of short loops, which unrolling would only make slower to enter and to compile.
OWN_FLAGS = {"machine": ["-fno-unroll-loops"], "filter": ["-fno-unroll-loops"]}


class Unit(NamedTuple):
    """One compiler call. `variant` tells apart the objects of a source that is compiled several times."""

    source: Path
    command: list[str]
    variant: str = ""


def cpu_module() -> tuple[list[Unit], list[str]]:
    """The compiler calls and the link command of `particlerl._cpu`."""
    macos = sys.platform == "darwin"
    shared, flags = [*CXX, *([] if macos else ["-fopenmp"])], shlex.split(os.environ.get("CXXFLAGS", ""))
    compile_ = [*shared, "-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-fno-math-errno"]
    compile_ += [f"-I{CSRC}", "-Wno-psabi", "-funroll-loops", *flags]
    instruction_sets: dict[str, list[str]] = {"baseline": []}
    if platform.machine() == "x86_64":
        compile_.append("-DPRL_X86")
        instruction_sets["avx2"] = ["-mavx2", "-mfma", "-mbmi2", "-mpopcnt"]
        instruction_sets["avx512"] = instruction_sets["avx2"] + [
            f"-mavx512{x}" for x in ("f", "bw", "dq", "vl")
        ]
    once = [
        CSRC / "cpu" / f"{name}.cpp" for name in ("module", "memory", "threads", "density_plan", "program")
    ]
    kernels = sorted(set((CSRC / "cpu").glob("*.cpp")) - set(once))
    # The linker keeps the first copy of an inline library function, so the plainest code goes first.
    units = [Unit(source, compile_ + (BINDINGS if source.stem == "module" else [])) for source in once] + [
        Unit(source, [*compile_, f"-DPRL_ISA={name}", *options, *OWN_FLAGS.get(source.stem, [])], name)
        for name, options in instruction_sets.items()
        for source in kernels
    ]
    return units, [*shared, *flags, "-shared", *(["-undefined", "dynamic_lookup"] if macos else [])]


def cuda_module() -> tuple[list[Unit], list[str]]:
    """The same for `particlerl._cuda`. nvcc takes further flags from `NVCC_APPEND_FLAGS`."""
    nvcc = ["nvcc", "-gencode=arch=compute_75,code=[sm_90,compute_75]"]
    # Kernels recompute each other's results, and must round alike wherever the code is inlined.
    compile_ = [*nvcc, "-std=c++17", "-O3", "-fmad=false", "-lineinfo", f"-I{CSRC}"]
    compile_ += ["-Xcompiler=-fPIC,-fvisibility=hidden"]
    units = [Unit(source, compile_) for source in sorted((CSRC / "cuda").glob("*.cu"))]
    bindings = [*CXX, "-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", f"-I{CSRC}", *BINDINGS]
    # The static runtime stays private, so that it and torch's never get each other's calls.
    link = [*nvcc, "-shared", "-Xlinker=--exclude-libs=ALL"]
    return [*units, Unit(CSRC / "cuda" / "module.cpp", bindings)], link


MODULES = {"particlerl._cpu": cpu_module, "particlerl._cuda": cuda_module}


def extensions() -> list[Extension]:
    """The CUDA module is tried wherever nvcc is found. `PARTICLERL_CUDA=0` skips it, and 1 requires it."""
    wanted = os.environ.get("PARTICLERL_CUDA", "")
    if wanted not in ("", "0", "1"):
        raise SystemExit(f"PARTICLERL_CUDA must be 0 or 1, not {wanted!r}")
    if wanted == "1" and not shutil.which("nvcc"):
        raise SystemExit("PARTICLERL_CUDA=1, but nvcc is not on the PATH")
    cuda = [Extension("particlerl._cuda", sources=[], optional=wanted != "1")]
    return [
        Extension("particlerl._cpu", sources=[]),
        *(cuda if wanted != "0" and shutil.which("nvcc") else []),
    ]


def ninja_file(units: list[Unit], link: list[str]) -> str:
    """Rules that build `module.so`."""
    lines = [
        "rule compile\n  command = $call -MD -MF $out.d -c $in -o $out\n  depfile = $out.d\n  deps = gcc",
        "rule link\n  command = $call $in -o $out",
    ]
    objects = [f"{unit.source.stem}.{unit.variant}.o" for unit in units]
    for unit, target in zip(units, objects, strict=True):
        source = ninja.escape(str(unit.source)).replace(" ", "$ ").replace(":", "$:")
        lines.append(f"build {target}: compile {source}\n  call = {ninja.escape(shlex.join(unit.command))}")
    lines.append(f"build module.so: link {' '.join(objects)}\n  call = {ninja.escape(shlex.join(link))}\n")
    return "\n".join(lines)


class NinjaBuild(build_ext):
    """Keeps its objects in `build/`, so that an editable reinstall compiles only what has changed."""

    def build_extension(self, extension: Extension) -> None:
        if not shutil.which(CXX[0]):
            raise CompileError(f"no C++ compiler {CXX[0]!r} was found: install GCC or Clang, or set CXX")
        folder = ROOT / "build" / f"{extension.name}.{sys.implementation.cache_tag}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text(ninja_file(*MODULES[extension.name]()))
        if subprocess.run([Path(ninja.BIN_DIR, "ninja"), "-C", folder]).returncode:
            raise CompileError(f"could not compile {extension.name}")  # only a warning if it is optional
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(folder / "module.so", target)


setup(ext_modules=extensions(), cmdclass={"build_ext": NinjaBuild})
