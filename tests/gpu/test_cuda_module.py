"""What can be checked of the compiled CUDA module with no GPU."""

import importlib
import os
import re
import subprocess

import pytest
import torch

triton = pytest.importorskip("triton")


@pytest.fixture
def module():
    required = os.environ.get("PARTICLERL_CUDA") == "1"
    return (importlib.import_module if required else pytest.importorskip)("particlerl._cuda")


def dump(module, option):
    return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, module.__file__], text=True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the launch would succeed")
def test_a_failed_launch_raises(module):
    with pytest.raises(RuntimeError, match="CUDA error"):
        module.gather(0, 0, 1, 1, 1, [4], [16, 16, 32])


def test_kernels_hardly_spill(module):
    stacks = [int(size) for size in re.findall(r"STACK:(\d+)", dump(module, "-res-usage"))]
    assert stacks and max(stacks) <= 32


def test_streaming_kernels_load_16_bytes_at_a_time(module):
    kernels = dump(module, "-ptx").split(".entry")[1:]
    streaming = [text for text in kernels if re.match(r"\s*\S*(weigh_|expand_|count_|gather_words)", text)]
    assert streaming and all(re.search(r"ld\.global(\.nc)?\.(v4\.\w32|v2\.\w64)", text) for text in streaming)


@pytest.mark.parametrize(("method", "limit"), [(0, 0.1), (1, 0.1), (2, 5.1), (3, 5.1), (4, 8.1)])
def test_scratch_bytes_for_a_particle(module, method, limit):
    for count in 4097, 2**20 + 4, 10**8:
        plan = module.Plan(3, count, count, method, True, [0] * 4, 3, 5, 5, [])
        assert 0 < 4 * plan.workspace_size() / (3 * count) < limit + 512 / count
