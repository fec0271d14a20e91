"""Tensors whose memory is not where their shape says. A kernel that read one would crash the process."""

import pytest
import torch

import particlerl as prl

ANCESTORS = torch.zeros(2, 4, dtype=torch.int64)
GOOD = torch.full((2, 4), 0.5)
CALLS = {
    "normalize": prl.normalize,
    "resample": prl.resample,
    "uniforms": lambda x: prl.resample(GOOD, method="stratified", uniforms=x),
    "gather": lambda x: prl.gather(x, ANCESTORS),
    "gather_": lambda x: prl.gather_(x, ANCESTORS),
    "particles": lambda x: prl.step(x, GOOD),
    "increments": lambda x: prl.step(None, GOOD, x),
    "thresholds": lambda x: prl.step(None, GOOD[..., None], ess_threshold=x),
    "normal": lambda x: prl.normal_log_prob(GOOD, x, 1.0, event_dims=1),
    "mean": lambda x: prl.weighted_mean(x, GOOD),
    "quantile": lambda x: prl.weighted_quantile(x, GOOD, 0.5),
    "poisson": lambda x: prl.poisson(x, shape=(3, 2, 4)),
    "gradient": lambda x: prl.normalize(GOOD.clone().requires_grad_()).log_weights.backward(x),
}


def kept_from(transform, make):
    kept = []
    transform(lambda x: kept.append(make(x)) or x.sum())(GOOD.clone())
    return kept[0]


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


TENSORS = {
    "functional": lambda: kept_from(torch.func.functionalize, lambda x: x * 1),
    "functional_view": lambda: kept_from(torch.func.functionalize, lambda x: x.repeat(2, 1)[2:]),
    "batched": lambda: kept_from(torch.vmap, lambda x: x.repeat(2, 1)),
    "freed": lambda: freed(GOOD.clone()),
    "freed_view": lambda: freed(GOOD.repeat(2, 2)[2:, ::2]),
    "sparse": GOOD.to_sparse,
}


@pytest.mark.parametrize("make", TENSORS.values(), ids=TENSORS)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_they_raise(call, make):
    tensor = make()
    for _ in range(2):  # so that a call with these shapes is recorded
        call(GOOD.clone())
    with pytest.raises((ValueError, RuntimeError, NotImplementedError)):
        call(tensor)


def test_the_error_names_the_cause():
    with pytest.raises(ValueError, match=r"\[2, 4\] has no memory.*functionalize"):
        prl.normalize(TENSORS["functional"]())


def test_a_saved_tensor_that_changes_its_shape():
    x = torch.randn(2, 4, 3, requires_grad=True)
    mean = prl.weighted_mean(x, GOOD)
    x.data = torch.randn(2, 4, 10**6)
    with pytest.raises(RuntimeError, match="changed its shape"):
        mean.sum().backward()
