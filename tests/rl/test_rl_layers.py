"""Each rearranged layer against the torch layer that it stands for."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from particlerl.nn.convolutions import Tiles
from particlerl.nn.layers import BatchNorm, GRUCell, Linear, OverTime, exact_state

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("own_size", [0, 3])
def test_the_split_gru_is_torchs(own_size):
    cell, plain = GRUCell(4, own_size, 5), nn.GRUCell(4 + own_size, 5)
    with torch.no_grad():
        shared_weight, own_weight = plain.weight_ih.split([4, own_size], dim=1)
        cell.shared.weight.copy_(shared_weight)
        cell.shared.bias.copy_(plain.bias_ih)
        cell.gates.weight.copy_(torch.cat([plain.weight_hh[:10], own_weight[:10]], dim=1))
        cell.gates.bias.copy_(plain.bias_hh[:10])
        cell.recurrent.weight.copy_(plain.weight_hh[10:])
        cell.recurrent.bias.copy_(plain.bias_hh[10:])
        if own_size:
            cell.own.weight.copy_(own_weight[10:])
    shared, own, state = torch.randn(2, 4), torch.randn(2, 6, own_size), torch.randn(2, 6, 5)
    joined = torch.cat([shared[:, None].expand(2, 6, 4), own], dim=-1)
    expected = plain(joined.flatten(0, 1), state.flatten(0, 1)).view(2, 6, 5)
    torch.testing.assert_close(cell(cell.share(shared), state, own if own_size else None), expected)


def assert_same(actual, expected, inputs, **tolerances):
    """Equal values, and equal gradients of a random projection."""
    projection = torch.randn_like(expected)
    torch.testing.assert_close(
        *((result, torch.autograd.grad(result, inputs, projection)) for result in (actual, expected)),
        **tolerances,
    )


@pytest.mark.parametrize(
    ("channels", "kernel", "stride", "padding"),
    [(1, 8, 4, (0, 0)), (3, 8, 4, (1, 3)), (6, 4, 2, (1, 0)), (2, 3, 1, (0, 0))],
)
def test_tiles_make_a_transposed_convolution(channels, kernel, stride, padding):
    layer = Tiles(5, channels, kernel, stride, output_padding=padding)
    maps = torch.randn(2, 5, 4, 6, requires_grad=True)
    expected = F.conv_transpose2d(maps, layer.weight, layer.bias, stride, output_padding=padding)
    assert_same(layer.assemble(layer(maps)), expected, [maps, *layer.parameters()])


@pytest.mark.parametrize("bias", [False, True])
def test_a_large_linear_layer_is_a_product(bias):
    layer = Linear(130, 150, bias).float()
    rows = torch.randn(7, 130, 33).float().mT.requires_grad_()
    assert rows.numel() * 150 > Linear.LARGE
    assert_same(
        layer(rows),
        F.linear(rows, layer.weight, layer.bias),
        [rows, *layer.parameters()],
        atol=1e-4,
        rtol=1e-4,
    )


def test_batch_norm_over_time_keeps_each_steps_statistics():
    values = torch.randn(3, 4, 2, 5) + torch.arange(3.0).view(3, 1, 1, 1)
    variance, mean = torch.var_mean(values, dim=(1, 2), correction=0, keepdim=True)
    torch.testing.assert_close(OverTime(BatchNorm(5))(values), (values - mean) / (variance + 1e-5).sqrt())


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_a_gpu_s_autocast_is_kept_from_recurrent_layers():
    torch.set_autocast_enabled("cuda", True)
    try:
        with exact_state(torch.device("cuda")):
            assert not torch.is_autocast_enabled("cuda")
        assert torch.is_autocast_enabled("cuda")
    finally:
        torch.set_autocast_enabled("cuda", False)
