"""Imports point one way, and the kernels' users need only torch and NumPy."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "particlerl"
KERNEL_HALF = ("ops", "kernels", "smc", "adapters", "info", "_cpu", "_cuda")
DESCRIPTIONS = ("ops.cache", "ops.layout", "ops.methods", "ops.outputs", "ops.private", "ops.require")

# What each part may import besides itself. The first row that matches a module is its own.
MAY_IMPORT = {
    **dict.fromkeys(DESCRIPTIONS, DESCRIPTIONS),
    "kernels": DESCRIPTIONS,
    "ops.backends": (*DESCRIPTIONS, "kernels", "_cpu", "_cuda"),
    "ops": (),
    "smc.compiled": ("smc", "ops", "kernels", "_cpu"),
    "smc": ("ops",),
    "adapters": ("ops",),
    "info": ("ops",),
}
COMMANDS = (
    "train",
    "evaluate",
    "plot",
    "flags",
    "labels",
    "cli",
    "starts",
    "seeds",
    "table",
    "export",
    "figures",
    "cloud",
)
MAY_NOT_IMPORT = {
    "envs": ("nn", "beliefs", "learners", "agents", "run", *COMMANDS),
    "nn": ("beliefs", "learners", "agents", "run", *COMMANDS),
    "beliefs": ("learners", "agents", "run", *COMMANDS),
    "learners": ("agents", "run", *COMMANDS),
    "agents": COMMANDS,
    "run": COMMANDS,
}


def name_of(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")


FILES = {name_of(path): path for path in {*PACKAGE.rglob("*.py"), *PACKAGE.glob("kernels/*.py")}}


def imports_of(path):
    """The package's modules that a file imports anywhere, without the package's name."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (
                x.name.removeprefix("particlerl.") for x in node.names if x.name.startswith("particlerl.")
            )
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            root, *parts = node.module.split(".")
            for alias in node.names if root == "particlerl" else ():
                member = ".".join([*parts, alias.name])
                yield member if member in FILES or not parts else ".".join(parts)


IMPORTS = {name: set(imports_of(path)) for name, path in FILES.items()}


def within(module, parts):
    return any(f"{module}.".startswith(f"{part}.") for part in parts)


def test_the_kernel_half_imports_only_what_lies_below():
    assert {"ops.backends", "ops.outputs"} <= IMPORTS["ops.dispatch"]
    for module, imported in IMPORTS.items():
        if part := next((part for part in MAY_IMPORT if within(module, [part])), None):
            assert not {x for x in imported if not within(x, [part, *MAY_IMPORT[part]])}, module
    assert all(within(module, KERNEL_HALF) for module in IMPORTS["__init__"])


@pytest.mark.parametrize("part", MAY_NOT_IMPORT)
def test_the_agents_import_nothing_that_lies_above(part):
    imported = {x for module in IMPORTS if within(module, [part]) for x in IMPORTS[module]}
    assert imported
    assert not {x for x in imported if within(x, MAY_NOT_IMPORT[part])}


def test_there_is_no_cycle():
    graph = {module: imported - {module} for module, imported in IMPORTS.items()}
    graph["ops.dispatch"].remove("ops.opaque")  # the part of it that loads only under the compiler
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(FILES)


def test_the_kernels_load_nothing_beyond_torch_and_numpy():
    code = """
import sys, numpy, torch
before = set(sys.modules)
import particlerl as prl, particlerl.adapters.filterpy, particlerl.adapters.particles, particlerl.info
prl.step(torch.zeros(3), torch.zeros(3, requires_grad=True)).log_weights.sum().backward()
print(*set(sys.modules) - before)
"""
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names <= {
        "particlerl",
        "numpy",
        "torch",
    }
    assert "torch._dynamo" not in loaded
    ours = {name.removeprefix("particlerl.") for name in loaded if name.startswith("particlerl.")}
    assert "smc" in ours
    assert {
        name for name in ours if not within(name, KERNEL_HALF) or within(name, ["kernels", "_cuda"])
    } == set()
