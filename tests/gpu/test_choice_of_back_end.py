"""Which back end a GPU tensor gets, when some of them cannot run."""

import warnings
from types import SimpleNamespace

import pytest
import torch

from particlerl import info
from particlerl.ops import backends

ON_A_GPU = SimpleNamespace(is_cpu=False, is_cuda=True, get_device=lambda: 0)
OLD_DRIVER = RuntimeError("CUDA driver version is insufficient")
NO_COMPILER = RuntimeError("Failed to find C compiler")
NOT_BUILT = ModuleNotFoundError("not built")


@pytest.fixture(autouse=True)
def _first_use():
    caches = backends.obstacle, backends._for_gpu, backends._warn
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.mark.parametrize(
    ("failures", "for_step", "for_density"),
    [
        ({}, "cuda", "triton"),
        ({"cuda": NOT_BUILT}, "triton", "triton"),
        ({"cuda": OLD_DRIVER}, "triton", "triton"),
        ({"triton": NO_COMPILER}, "cuda", "reference"),
        ({"cuda": OLD_DRIVER, "triton": NO_COMPILER}, "reference", "reference"),
    ],
)
def test_the_next_back_end_takes_over_with_one_warning(monkeypatch, failures, for_step, for_density):
    tried = []

    def load(name):
        def probe(device):
            tried.append(name)
            if name in failures:
                raise failures[name]

        return SimpleNamespace(name=name, probe=probe)

    monkeypatch.setattr(backends, "load", load)
    with warnings.catch_warnings(record=True, action="always") as caught:
        chosen = [
            backends.choose(op, ON_A_GPU).name for op in ("step", "resample", "density", "step_backward") * 2
        ]
    assert chosen == [for_step, for_step, for_density, for_density] * 2
    faults = [error for error in failures.values() if error is not NOT_BUILT]
    assert len(caught) == len(faults)
    assert all(str(error) in str(warning.message) for error, warning in zip(faults, caught, strict=True))

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a GPU")
    lines = info.describe()
    assert lines["GPU 0 uses"].startswith(for_step) and lines["GPU 0 uses"].endswith(
        f"{for_density} for the rest"
    )
    for name in "cuda", "triton":
        assert str(failures.get(name, "works")) in lines[f"GPU 0 {name}"]
    assert sorted(tried) == ["cuda", "triton"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the launch would succeed")
def test_the_real_probes_find_that_there_is_no_driver(monkeypatch):
    pytest.importorskip("triton")
    pytest.importorskip("particlerl._cuda")
    monkeypatch.setattr(backends.load("cuda"), "_stream", lambda device: (device, 0))
    assert "CUDA error" in backends.obstacle("cuda", 0).reason
    assert backends.obstacle("triton", 0).is_installed
