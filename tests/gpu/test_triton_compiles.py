"""Compiles the Triton kernels for sm_90 through their real launchers, with no GPU and no driver.

Meta tensors stand in for data, so that sizes past 2^31 cost nothing.
"""

import re
import subprocess
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import particlerl as prl
from particlerl.ops import backends

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="the interpreter compiles nothing")


@pytest.fixture
def compiled():
    """The kernels that the test's calls would have launched."""
    kernels, run = [], triton.JITFunction.run
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: "sm_90", get_current_stream=lambda _: 0, get_current_target=lambda: target
    )

    def warm_up(self, *args, grid, warmup, **options):
        assert 0 < grid[0] < 2**31 and all(0 < size < 2**16 for size in grid[1:])
        kernels.append(run(self, *args, grid=grid, warmup=True, **options))

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", warm_up),
        mock.patch.object(backends.load("triton"), "accepts", lambda tensor: tensor.is_meta),
        prl.use_backend("triton"),
    ):
        yield kernels


def empty(*shape, dtype=torch.float32, grad=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)


def differentiate(results):
    torch.autograd.backward(results, [torch.empty_like(result) for result in results])


def check(kernels, launches, tmp_path, wide_loads=False):
    """The launches, spills, shared memory and, if asked for, 16-byte loads. `pytest -s` shows them."""
    assert len(kernels) == launches
    for kernel in kernels:
        (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"]
        usage = re.search(r"REG:\d+ STACK:(\d+)", subprocess.check_output(command, text=True))
        print(kernel.name, usage[0], f"SHARED:{kernel.metadata.shared} WARPS:{kernel.metadata.num_warps}")
        assert int(usage[1]) <= 16
        assert kernel.metadata.shared <= 48 * 1024
    assert not wide_loads or all("ld.global.v4" in kernel.asm["ptx"] for kernel in kernels)


@pytest.mark.parametrize(("shape", "launches"), [((1,), 2), ((8192, 128), 2), ((10**8,), 5)], ids=str)
def test_normalize(compiled, tmp_path, shape, launches):
    differentiate(prl.normalize(empty(*shape, grad=True)))
    check(compiled, launches, tmp_path)


@pytest.mark.parametrize("method", prl.METHODS)
@pytest.mark.parametrize("shape", [(16, 15), (10**8,)], ids=str)
def test_resample(compiled, tmp_path, method, shape):
    prl.resample(empty(*shape), method=method)
    check(
        compiled,
        1 if shape == (16, 15) else {"systematic": 3, "stratified": 3, "residual": 6}.get(method, 4),
        tmp_path,
    )
    assert any("__assertfail" in kernel.asm["ptx"] for kernel in compiled)


@pytest.mark.parametrize(
    ("method", "count", "num_samples", "dtype", "launches"),
    [
        ("residual", 1, 1, torch.bfloat16, 1),
        ("stratified", 4096, 4096, torch.float32, 1),
        ("stratified", 1, 2**31 + 5, torch.float16, 3),
        ("multinomial_sorted", 2**31 + 5, 1, torch.float64, 4),
    ],
    ids=str,
)
def test_given_uniforms_and_extreme_sizes(compiled, tmp_path, method, count, num_samples, dtype, launches):
    uniforms = empty(1, num_samples, dtype=dtype)
    prl.resample(empty(1, count, dtype=dtype), num_samples, method=method, uniforms=uniforms)
    check(compiled, launches, tmp_path)


@pytest.mark.parametrize(
    ("rows", "count", "gradient", "launches"),
    [(16, 15, "stop_gradient", 2), (1, 1, "drop", 2), (1, 10**6, "stop_gradient", 15)],
)
def test_step(compiled, tmp_path, rows, count, gradient, launches):
    particles = empty(rows, count, 256, dtype=torch.bfloat16, grad=True), empty(rows, count, dtype=torch.bool)
    weights = empty(rows, count, grad=True), empty(rows, count, grad=True)
    out = prl.step(particles, *weights, gradient=gradient, ess_threshold=empty(rows) if count == 1 else 0.3)
    differentiate([out.particles[0], *out[1:5]])
    check(compiled, launches, tmp_path)


@pytest.mark.parametrize(("count", "most"), [(15, 8), (1000, 11)])
def test_a_state_that_grows_compiles_few_kernels(compiled, count, most):
    for width in range(1, 200):
        differentiate([prl.step(empty(4, count, width, grad=True), empty(4, count)).particles])
    assert len({kernel.hash for kernel in compiled}) <= most


@pytest.mark.parametrize(("count", "width", "launches"), [(20, 4, 2), (1000, 2**22, 3)])
def test_gather(compiled, tmp_path, count, width, launches):
    differentiate([prl.gather(empty(count, width, grad=True), empty(count, dtype=torch.int64))])
    check(compiled, launches, tmp_path, wide_loads=True)


@pytest.mark.parametrize("shape", [(1, 1, 1, 1, 1), (32, 4, 64, 8, 2**18)], ids=str)
def test_gather_in_place(compiled, tmp_path, shape):
    cache = empty(*shape, dtype=torch.bfloat16)[..., : 2**17]
    prl.gather_(cache, empty(*shape[1:3], dtype=torch.int64), dim=2)
    check(compiled[1:], 1, tmp_path, wide_loads=shape[0] > 1)


@pytest.mark.parametrize("shape", [(16, 15, 7056), (2**15, 15, 7056)], ids=str)
def test_bernoulli(compiled, tmp_path, shape):
    frame = empty(shape[0], 1, shape[2])
    differentiate([prl.bernoulli_log_prob(frame, empty(*shape, grad=True), event_dims=1)])
    check(compiled, 2, tmp_path, wide_loads=True)


@pytest.mark.parametrize(("shape", "launches"), [((1, 1, 1), 2), ((64, 1024, 3), 3)], ids=str)
def test_normal(compiled, tmp_path, shape, launches):
    value, std = empty(shape[0], 1, shape[2], grad=True), empty(dtype=torch.float64, grad=True)
    mean = empty(*shape, dtype=torch.float16, grad=True)
    differentiate([prl.normal_log_prob(value, mean, std, event_dims=1)])
    check(compiled, launches, tmp_path)


def test_proposal(compiled, tmp_path):
    differentiate(prl.sample_proposal(*[empty(16, 15, 256, grad=True) for _ in range(4)]))
    check(compiled, 2, tmp_path, wide_loads=True)


def test_densities_of_changing_shapes_compile_few_kernels(compiled):
    for size in range(2, 200):
        prl.normal_log_prob(empty(4, 1, size), empty(4, 250 - size, size), empty(size), event_dims=1)
    assert len({kernel.hash for kernel in compiled}) <= 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_samplers(compiled, tmp_path, dtype):
    parameter = empty(1 if dtype is torch.float32 else 2**31 + 5, dtype=dtype)
    prl.binomial(5, parameter), prl.poisson(parameter), prl.gamma(parameter)
    check(compiled, 3, tmp_path)
