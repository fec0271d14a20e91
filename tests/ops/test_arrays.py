import numpy as np
import pytest
import torch
from scipy.special import log_softmax, logsumexp

import particlerl as prl
from particlerl.ops.arrays import from_numpy

pytestmark = pytest.mark.filterwarnings("error")


def field(array):
    records = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


LAYOUTS = {
    "contiguous": (lambda x: x, True),
    "transposed": (lambda x: x.T, True),
    "strided": (lambda x: x[:, ::2], True),
    "read_only": (lambda x: np.broadcast_to(x[0], x.shape), True),
    "one_row": (lambda x: x[0], True),
    "reversed": (lambda x: x[:, ::-1], False),
    "reversed_axis_of_one": (lambda x: x[:1][::-1], False),
    "big_endian": (lambda x: x.astype(x.dtype.newbyteorder()), False),
    "unaligned": (field, False),
}


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_arrays_in_give_arrays_out(layout, dtype):
    arrange, shared = LAYOUTS[layout]
    rng = np.random.default_rng(0)
    log_w = arrange(rng.normal(size=(3, 8)).astype(dtype))
    wide, u = log_w.astype(np.float64), rng.random(log_w.shape)
    assert np.shares_memory(from_numpy("x", log_w).numpy(), log_w) == shared

    out = prl.normalize(log_w)
    assert all(isinstance(result, np.ndarray | np.floating) for result in out)
    np.testing.assert_allclose(out.log_weights, log_softmax(wide, -1), atol=1e-5)
    np.testing.assert_allclose(out.log_sum, logsumexp(wide, -1), atol=1e-5)
    ancestors = prl.resample(log_w, method="multinomial", uniforms=u)
    assert isinstance(ancestors, np.ndarray)
    cdf = np.exp(log_softmax(wide, -1)).cumsum(-1)
    np.testing.assert_array_equal(ancestors, (cdf[..., None, :] <= u[..., None]).sum(-1))
    np.testing.assert_array_equal(log_w, wide)


@pytest.mark.parametrize("seeded", [np.random.default_rng, lambda seed: torch.Generator().manual_seed(seed)])
def test_either_kind_of_generator_fixes_the_draw(seeded):
    def draw(generator):
        return prl.resample(np.zeros(50), method="multinomial", generator=generator).tolist()

    generator = seeded(1)
    assert draw(generator) == draw(seeded(1)) != draw(generator)


@pytest.mark.parametrize("op", [prl.resample, prl.conditional_resample])
@pytest.mark.parametrize("generator", [0, np.random.RandomState(0)])
def test_another_kind_of_generator_is_named(op, generator):
    with pytest.raises(TypeError, match="generator must be"):
        op(torch.zeros(3), generator=generator)


def test_a_number_serves_as_the_uniform_of_one_row():
    assert prl.resample(np.array([-np.inf, 0, 0]), uniforms=0.0).tolist() == [1, 1, 2]


@pytest.mark.parametrize("op", [prl.normalize, prl.resample])
@pytest.mark.parametrize(
    "array", [np.arange(3), np.zeros(3, complex), np.array(["a"]), np.ma.zeros(3), np.zeros(()), np.zeros(0)]
)
def test_bad_arrays_are_named(op, array):
    with pytest.raises((TypeError, ValueError), match="log_weights"):
        op(array)
