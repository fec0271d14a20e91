"""The promises that only a real GPU can show."""

import subprocess
import sys

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import particlerl as prl

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
methods = pytest.mark.parametrize("method", prl.METHODS)
counts = pytest.mark.parametrize("count", [15, 40_001])


@pytest.fixture(autouse=True, params=["triton", "cuda"])
def name(request):
    pytest.importorskip("triton" if request.param == "triton" else "particlerl._cuda")
    with prl.use_backend(request.param):
        yield request.param


def inputs_for(count, device="cuda"):
    return [torch.randn(3, count, device=device) for _ in range(2)]


def every_op(method, *inputs):
    """Ancestors, then other results and gradients."""
    x, log_w = (tensor.detach().requires_grad_() for tensor in inputs)
    z, log_ratio = prl.sample_proposal(x[..., None], 1.0, 0.0, 1.5)
    score = prl.normal_log_prob(0.5, z, 2.0, event_dims=1) + prl.bernoulli_log_prob(1.0, z, event_dims=1)
    out = prl.step(z, log_w, log_ratio + score, method=method, ess_threshold=1)
    results = [*out[:5], *prl.normalize(log_w), prl.gather(x, prl.resample(log_w, method=method))]
    grads = torch.autograd.grad(sum(result.sin().sum() for result in results), [x, log_w])
    return [out.ancestors, *[result.detach() for result in results], *grads]


def seeded(*arguments):
    torch.manual_seed(1)
    return every_op(*arguments)


def same(first, second):
    return all(a.equal(b) for a, b in zip(first, second, strict=True))


@methods
@counts
def test_the_same_bits_on_every_run(method, count):
    inputs = inputs_for(count)
    expected = seeded(method, *inputs)
    assert all(same(seeded(method, *inputs), expected) for _ in range(20))


@methods
@counts
def test_nothing_waits_for_the_device(method, count):
    inputs = inputs_for(count)
    every_op(method, *inputs)
    torch.cuda.synchronize()
    torch.cuda._sleep(2 * 10**9)  # about a second
    asleep = torch.cuda.Event()
    asleep.record()
    every_op(method, *inputs)
    assert not asleep.query()
    torch.cuda.synchronize()


@methods
@counts
def test_graphs_replay_with_fresh_draws_and_inputs(method, count):
    inputs, graph = inputs_for(count), torch.cuda.CUDAGraph()
    every_op(method, *inputs)
    with torch.cuda.graph(graph):
        results = every_op(method, *inputs)
    inputs[1].normal_()
    expected = seeded(method, *inputs)
    torch.manual_seed(1)
    graph.replay()
    assert same(results, expected)
    draws = set()
    for _ in range(5):
        graph.replay()
        draws.add(tuple(results[0].flatten().tolist()))
    assert len(draws) > 1


@counts
def test_a_side_stream_orders_the_work(count):
    inputs, stream = inputs_for(count), torch.cuda.Stream()
    expected = seeded("residual", *inputs)
    late = [torch.zeros_like(tensor) for tensor in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**9)  # a kernel on any other stream would find the zeros
        torch._foreach_copy_(late, inputs)
        results = seeded("residual", *late)
    torch.cuda.synchronize()
    assert same(results, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@counts
def test_tensors_on_another_device(count):
    inputs = inputs_for(count)
    results = seeded("residual", *[tensor.to("cuda:1") for tensor in inputs])
    assert torch.cuda.current_device() == 0
    assert same([result.cuda() for result in results], seeded("residual", *inputs))


def launches(call):
    call()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        call()
        torch.cuda.synchronize()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in trace.events())


def test_a_small_step_is_one_launch_each_way():
    inputs = [
        torch.randn(16, 15, *event, device="cuda", requires_grad=True) for event in ([256], [3], [], [])
    ]
    uniforms = torch.rand(16, device="cuda")
    assert launches(lambda: prl.step(inputs[:2], *inputs[2:], uniforms=uniforms)) == 1
    out = prl.step(inputs[:2], *inputs[2:], uniforms=uniforms)
    results = [*out.particles, *out[1:5]]
    upstream = [torch.randn_like(result) for result in results]
    assert launches(lambda: torch.autograd.grad(results, inputs, upstream, retain_graph=True)) == 1


@methods
def test_scratch_memory(method):
    log_w = torch.randn(10**7, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ancestors = prl.resample(log_w, method=method)
    scratch = torch.cuda.max_memory_allocated() - before - ancestors.nbytes
    assert scratch / len(log_w) <= (16 if method in ("multinomial", "residual") else 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("prl.resample(x.log())", "cannot resample a row"),
        ("prl.resample(x, uniforms=x[0] + 1)", "uniforms must lie"),
        ("prl.step(None, x, ess_threshold=x[0] + 2)", "ess_threshold"),
        ("prl.gather(x, x.long() + 9)", "out of bounds"),
    ],
)
def test_bad_values_fail_a_device_assert(name, call, message):
    code = f"""
import torch, particlerl as prl
x = torch.zeros(9, device="cuda")
with prl.use_backend("{name}"):
    {call}
torch.cuda.synchronize()
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode and "device-side assert" in result.stderr, result.stderr
    assert message in result.stdout + result.stderr
