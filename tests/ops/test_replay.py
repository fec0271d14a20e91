"""A CPU call like an earlier one is replayed from C++. Nothing but its speed may show that."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, strategies
from oracles import INF
from test_promises import OPS, RANDOM_OPS, all_close, run

import particlerl as prl
from particlerl.ops.backends import cpu

LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.T.contiguous().T,
    "offset": lambda x: x.repeat(2, 1)[len(x) :],
    "strided": lambda x: x.repeat(1, 2)[:, ::2],
    "expanded": lambda x: x[:1].expand_as(x),
    "negated": lambda x: torch.complex(x, x).conj().imag,
    "strided like negated": lambda x: torch.complex(x, x).imag,
    "float64": lambda x: x.double(),
}


def launchers_run_by(call):
    names = []
    sys.setprofile(lambda frame, *_: frame.f_globals is vars(cpu) and names.append(frame.f_code.co_name))
    try:
        call()
    finally:
        sys.setprofile(None)
    return set(names) - {"<lambda>"}


def warm(call):
    call(), call()
    return call


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
@given(
    calls=strategies.lists(
        strategies.tuples(
            strategies.sampled_from([(2, 3), (3, 2), (2, 40)]),
            strategies.sampled_from(list(LAYOUTS)),
            strategies.booleans(),
        ),
        min_size=4,
        max_size=8,
    )
)
def test_any_sequence_of_calls_matches_the_reference(op, calls):
    for shape, layout, aliased in calls:
        x, y = (LAYOUTS[layout](torch.randn(shape)).requires_grad_() for _ in range(2))
        inputs = [x, x if aliased else y]
        with prl.use_backend("reference"):
            expected = run(op, inputs)
        all_close(run(op, inputs), expected)


@pytest.mark.parametrize("op", RANDOM_OPS.values(), ids=RANDOM_OPS)
def test_a_replay_has_the_same_bits_in_new_tensors(op):
    x, y = torch.randn(2, 3, 43)
    first, *later = [op(x, y, torch.Generator().manual_seed(1)) for _ in range(4)]
    assert not op(x, y, torch.Generator().manual_seed(2))[0].equal(first[0])
    for results in later:
        assert all(a.equal(b) and a.data_ptr() != b.data_ptr() for a, b in zip(results, first, strict=True))


def test_the_third_call_skips_the_launcher_until_an_option_changes(monkeypatch):
    x, log_w = torch.randn(5, 47, 2), torch.randn(5, 47)
    step = warm(lambda threshold=1.0: prl.step(x, log_w, ess_threshold=threshold))
    assert not launchers_run_by(step)
    assert step().resampled.all()
    assert not step(0.0).resampled.any()
    monkeypatch.setattr(cpu, "get_num_threads", lambda: 3)
    assert "step" in launchers_run_by(step)
    monkeypatch.undo()
    monkeypatch.setattr(cpu, "kernels", type(cpu.kernels)("another instruction set"))
    with pytest.raises(AttributeError, match="another instruction set"):
        step()


def test_bad_values_are_still_named():
    log_w, uniforms, ancestors = torch.zeros(2, 53), torch.zeros(2), torch.zeros(2, 53, dtype=torch.int64)
    resample = warm(lambda: prl.resample(log_w, uniforms=uniforms))
    gather = warm(lambda: prl.gather(log_w, ancestors))
    log_w[1], ancestors[1, 5] = -INF, 53
    with pytest.raises(ValueError, match="row 1 of log_weights"):
        resample()
    with pytest.raises((IndexError, RuntimeError), match="53"):
        gather()
    uniforms[0] = 1
    with pytest.raises(ValueError, match="uniforms must lie"):
        resample()


def test_a_lazy_conjugate_is_not_taken_for_its_memory():
    x, ancestors = torch.randn(59, dtype=torch.complex64), torch.arange(59)
    warm(lambda: prl.gather(x, ancestors))
    assert prl.gather(x.conj(), ancestors).equal(x.conj().resolve_conj())


def test_threads_share_the_recordings_while_they_overflow():
    def work(first):
        for count in range(first, first + 1200, 2):
            x = torch.full((count,), float(first))
            assert all(prl.normalize(x).ess == pytest.approx(count) for _ in range(3))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, (1, 2, 1)))
