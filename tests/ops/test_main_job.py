"""The resampling benchmark's cases and the default training run, through the GPU back ends."""

import importlib
import json
from pathlib import Path

import pytest
import torch
from oracles import KINDS, weights
from test_resample import check_against_definition, methods, uniforms_for

import particlerl as prl


@methods
@pytest.mark.parametrize("case", range(7))
def test_the_cases_of_the_resampling_benchmark(gpu, monkeypatch, method, case):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    cases = importlib.import_module("cases")
    rows, count = cases.SHAPES[case]
    gpu.needs(len(KINDS) * rows * count)
    for kind in cases.KINDS:
        log_w, uniforms = cases.log_weights(kind, rows, count, "cpu"), uniforms_for(method, rows, count)
        ancestors = prl.resample(gpu(log_w), method=method, uniforms=gpu(uniforms))
        check_against_definition(ancestors, log_w, method, uniforms)
        if method == "multinomial_sorted":  # back ends draw their spacings differently
            continue
        draws = []
        for name in gpu.backend, "reference":
            torch.manual_seed(1)
            with prl.use_backend(name):
                draws.append(prl.resample(gpu(log_w), method=method).cpu())
        # Rounding may move a probe across a boundary, and in a residual draw move a copy to the remainders.
        counts = [torch.zeros(rows, count).scatter_add_(1, x, torch.ones(rows, count)) for x in draws]
        assert (counts[0] - counts[1]).cumsum(1).abs().max() <= 1 + 1e-5 * count
        assert (draws[0] != draws[1]).float().mean() <= 1e-3 + 1e-7 * count or method == "residual"
        assert (weights(log_w).gather(1, draws[0]) > 0).all()


def test_a_few_iterations_of_the_default_agent(gpu, tmp_path):
    gpu.needs(10**5)
    from particlerl.train import train

    def run(name):
        with prl.use_backend(name):
            folder = train(
                out=tmp_path / name,
                progress=False,
                device=gpu.device,
                particles=8,  # one would not be resampled
                num_envs=4,
                rollout=8,
                steps=96,
                log_steps=32,
            )
        return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]

    actual, expected = run(gpu.backend), run("reference")
    assert len(expected) == 3
    for line, wanted in zip(actual, expected, strict=True):
        learned = {key: value for key, value in wanted.items() if "second" not in key}
        # The KL term is a small difference of the bound's other terms, and so has their rounding.
        assert line["bound_kl"] == pytest.approx(learned.pop("bound_kl"), abs=2e-4 * abs(wanted["bound"]))
        assert {"bound", "ess", "value_loss"} <= learned.keys()
        assert {key: line[key] for key in learned} == pytest.approx(learned, rel=2e-3, abs=1e-4)
