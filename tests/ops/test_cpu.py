"""What is particular to the `cpu` back end: its build, threads, processes and memory."""

import io
import multiprocessing
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracles import INF, NAN, close, gradients, leaves, log_weights
from torch.utils.data import DataLoader

import particlerl as prl
from particlerl.ops.backends import memory


def python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )


def test_the_instruction_set_and_the_back_end_can_be_chosen():
    code = "import runpy; runpy.run_module('particlerl.info', run_name='__main__')"
    info = python(code, PARTICLERL_ISA="baseline", PARTICLERL_BACKEND="reference").stdout.splitlines()
    words = [line.split() for line in info]
    assert ["forced", "back", "end", "reference"] in words
    assert ["instruction", "set", "baseline"] in [line[:3] for line in words]


def test_a_missing_extension_says_how_to_build_it():
    result = python("import sys; sys.modules['particlerl._cpu'] = None; import particlerl")
    assert "pip install -e ." in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("method", prl.METHODS)
@pytest.mark.parametrize("count", [2, 5, 6, 7, 10, 11, 18, 19])
def test_many_short_rows_match_the_reference(on, method, count):
    log_w, increments = log_weights("half_dead", 21, count), torch.randn(21, count)
    log_w[3], increments[9], log_w[20, 0] = -INF, -INF, NAN
    inputs = leaves(on(torch.randn(21, count, 2)), on(log_w), on(increments))
    uniforms = on(torch.rand(21) if method == "systematic" else torch.rand(21, count))
    options = {"method": method, "uniforms": uniforms, "ess_threshold": on(torch.rand(21))}
    actual = prl.step(*inputs, **options)
    with prl.use_backend("reference"):
        expected = prl.step(*inputs, **options)
    for a, b in zip(*[(*out, *gradients(out[:5], inputs)) for out in (actual, expected)], strict=True):
        close(a[:20], b[:20], torch.float32)


def filter_step(seed):
    generator = torch.Generator().manual_seed(seed)
    inputs = leaves(*torch.randn(2, 300_000, generator=generator))
    increments = prl.normal_log_prob(1.0, inputs[0], 0.5, event_dims=0)
    out = prl.step(*inputs, increments, method=prl.METHODS[seed % 5], generator=generator)
    return out.ancestors, *torch.autograd.grad(out.particles.sum() + out.log_evidence, inputs)


def all_equal(actual, expected):
    return all(a.equal(b) for row in zip(actual, expected, strict=True) for a, b in zip(*row, strict=True))


def test_several_python_threads():
    with ThreadPoolExecutor(4) as pool:
        assert all_equal(pool.map(filter_step, range(12)), map(filter_step, range(12)))


def test_a_forced_back_end_stays_in_its_thread():
    with prl.use_backend("reference"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(prl.ops.backends.forced).result() != "reference"


def large_ancestors(seed):
    return (prl.resample(LARGE, generator=torch.Generator().manual_seed(seed)),)


LARGE = torch.linspace(-3, 3, 300_000)


@pytest.fixture
def threads_started():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield [large_ancestors(seed) for seed in range(3)]
    torch.set_num_threads(before)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_data_loader_workers(threads_started):
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 300}
    assert all_equal(DataLoader(range(3), None, collate_fn=large_ancestors, **options), threads_started)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_plain_fork_that_keeps_its_thread_count(threads_started):
    def child():
        os._exit(0 if (large_ancestors(0)[0].numpy() == threads_started[0][0].numpy()).all() else 1)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(300)
    assert process.exitcode == 0


def test_recycled_memory_is_never_shared_with_a_live_result():
    kept = prl.normalize(LARGE).log_weights[5:].numpy()
    expected = kept.copy()
    for _ in range(3):
        prl.normalize(-LARGE)
    assert (kept == expected).all()


@pytest.mark.parametrize(
    "keep", [lambda x: x[5:], lambda x: x.untyped_storage(), torch.utils.dlpack.to_dlpack]
)
def test_memory_is_recycled_only_once_nothing_refers_to_it(keep, monkeypatch):
    monkeypatch.setattr(memory, "_kept", {})
    result = prl.normalize(LARGE).log_weights
    address, kept = result.data_ptr(), keep(result)
    del result
    others = [prl.normalize(LARGE).log_weights for _ in range(3)]
    assert address not in [other.data_ptr() for other in others]
    del kept
    bystander = torch.empty_like(LARGE)
    assert address == prl.normalize(LARGE).log_weights.data_ptr() != bystander.data_ptr()


def test_remembered_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(memory, "MOST_KEPT", 3 * LARGE.nbytes)
    storages = [weakref.ref(prl.normalize(LARGE[i:]).log_weights.untyped_storage()) for i in range(1, 7)]
    assert [storage() is not None for storage in storages] == [False] * 3 + [True] * 3


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize(
    "earlier",
    [
        torch.Tensor.numpy,
        torch.Tensor.share_memory_,
        lambda x: x.resize_(10**6),
        lambda x: x.untyped_storage().resize_(0),
    ],
)
def test_large_results_can_grow_whatever_was_done_to_earlier_ones(earlier):
    earlier(prl.normalize(LARGE).log_weights)
    result = prl.normalize(LARGE).log_weights
    assert not result.is_shared()
    close(result.resize_(2, len(LARGE))[0], LARGE.log_softmax(0))
    assert torch.ones(10**6, out=prl.normalize(LARGE).log_weights).sum() == 10**6


def test_large_results_are_ordinary_tensors():
    (x,) = leaves(LARGE)
    gathered = prl.gather(x, torch.arange(len(x)))
    gathered *= 2
    gathered.sum().backward()
    torch.save([gathered.detach(), x.grad], file := io.BytesIO())
    file.seek(0)
    assert all_equal([torch.load(file, weights_only=True)], [[2 * LARGE, torch.full_like(x, 2)]])
    with torch.inference_mode():
        assert prl.normalize(LARGE).log_weights.is_inference()
