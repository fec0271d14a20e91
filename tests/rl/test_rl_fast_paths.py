"""Each fast path against the plain one: the same loss and the same gradients."""

import copy

import pytest
import torch
import torch.nn.functional as F
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st
from rl_tasks import Sampler, assemble
from torch import nn

import particlerl as prl
from particlerl.config import Config
from particlerl.learners.actor_critic import losses
from particlerl.nn import fused
from particlerl.nn.decoder import ImageModel
from particlerl.ops.backends import cpu

DTYPES = {torch.float32: 2e-5, torch.bfloat16: 1e-2}  # and their errors, relative to the largest entry
sizes = st.integers(1, 40)


@pytest.fixture(scope="module", params=cpu.INSTRUCTION_SETS)
def instruction_set(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "kernels", getattr(cpu._cpu, request.param))
        yield


def assert_near(actual, expected, tolerance):
    for a, e in zip(actual, expected, strict=True):
        torch.testing.assert_close(
            a.double(),
            e.double(),
            rtol=0,
            atol=tolerance * e.double().abs().numpy(force=True).max(initial=0.1),
        )


def assert_matches_float64(function, formula, inputs, tolerance):
    """Both map tensors to a tuple of them. Compares those, and the gradients of a random projection."""
    results = []
    for call, arguments in ((function, inputs), (formula, [x.double() for x in inputs])):
        arguments = [x.detach().requires_grad_() for x in arguments]
        outputs = call(*arguments)
        generator = torch.Generator().manual_seed(0)
        projections = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in outputs]
        results.append([*outputs, *torch.autograd.grad(outputs, arguments, projections)])
    assert_near(*results, tolerance)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("dtype", DTYPES)
@given(count=st.integers(1, 5), size=sizes, own=st.booleans(), scale=st.sampled_from([1, 200]))
def test_the_fused_gru(dtype, count, size, own, scale):
    def formula(gates, recurrent, shared, state, own=0):
        reset, update = (gates + shared[..., : 2 * size]).sigmoid().chunk(2, -1)
        return [(1 - update) * (own + shared[..., 2 * size :] + reset * recurrent).tanh() + update * state]

    torch.manual_seed(size)
    gates, recurrent, state, part = (torch.randn(3, count, width * size) for width in (2, 1, 1, 1))
    inputs = [(scale * gates).to(dtype), recurrent.to(dtype), torch.randn(3, 1, 3 * size).to(dtype), state]
    assert_matches_float64(
        lambda gates, recurrent, shared, state, own=None: [fused.gru(gates, recurrent, own, shared, state)],
        formula,
        inputs + [(scale * part).to(dtype)] * own,
        DTYPES[dtype],
    )


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("dtype", DTYPES)
@given(rows=sizes, size=sizes, scale=st.sampled_from([1, 10, 200]))
def test_the_fused_gaussian(dtype, rows, size, scale):
    def formula(outputs):
        return outputs[:, :size], (F.softplus(outputs[:, size:]) + 1e-6).log() / 2

    def function(outputs):  # the logarithm makes the error of a small deviation count
        mean, std = fused.gaussian(outputs, 1e-6)
        return mean, std.log()

    torch.manual_seed(size)
    assert_matches_float64(
        function, formula, [(scale * torch.randn(2 * size, rows)).T.to(dtype)], DTYPES[dtype]
    )


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("dtype", DTYPES)
@given(
    steps=st.integers(1, 3), side=st.sampled_from([2, 5, 9]), channels=sizes, offset=st.sampled_from([0, 30])
)
def test_the_fused_batch_norm(dtype, steps, side, channels, offset):
    norm, wide = nn.BatchNorm2d(channels), nn.BatchNorm2d(channels).double()

    def function(maps, weight, bias):
        norm._parameters.update(weight=weight, bias=bias)
        return [fused.norm_relu(maps, norm, steps)]

    def formula(maps, weight, bias):
        wide._parameters.update(weight=weight, bias=bias)
        return [torch.cat([wide(step) for step in maps.chunk(steps)]).relu()]

    torch.manual_seed(channels)
    maps = (offset + torch.randn(2 * steps, channels, side, side)).to(dtype)
    assert_matches_float64(
        function, formula, [maps, *torch.randn(2, channels)], DTYPES[dtype] + offset * 1e-5
    )
    assert_near(norm.buffers(), wide.buffers(), 1e-6)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_fused_layers_pass_nan_on(dtype):
    nan, one = torch.full((2, 1, 2), torch.nan, dtype=dtype), torch.ones(2, 1, 1, dtype=dtype)
    assert fused.gru(nan, one, None, one.expand(2, 1, 3), one.float()).isnan().all()
    assert fused.gaussian(nan, 1e-6)[1].isnan().all()
    assert fused.norm_relu(nan[:, 0], nn.BatchNorm1d(2), 1).isnan().all()


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize("shape", [(1, 36, 44), (3, 41, 38)])
def test_the_image_model_is_three_transposed_convolutions(shape, batch_norm):
    model = ImageModel(3, shape, Config(action_layer_size=2, batch_norm=batch_norm))
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.1)
    action, features, image = torch.randn(2, 3, 2), torch.randn(2, 3, 4, 3), torch.rand(2, 3, *shape)
    steps = []
    for maps in model.net.first(model.net.share(action), features).flatten(1, 2):
        for layer in model.net.rest:
            maps = (nn.ConvTranspose2d if isinstance(layer, nn.ConvTranspose2d) else type(layer)).forward(
                layer, maps
            )
        steps.append(maps.unflatten(0, (3, 4)))
    pixels = torch.distributions.Bernoulli(logits=torch.stack(steps), validate_args=False)
    expected, actual = (
        pixels.log_prob(image.unsqueeze(2)).sum((3, 4, 5)),
        model.log_prob(action, features, image),
    )
    torch.testing.assert_close(model.logits(action, features), pixels.logits)
    torch.testing.assert_close(
        (actual, gradients(actual.sum(), model)), (expected, gradients(expected.sum(), model))
    )


@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize("name", ["joint", "dvrl", "dpfrl", "rnn"])
def test_the_fast_agent_has_the_loss_and_gradients_of_the_reference_back_end(name, batch_norm):
    """That covers the fused layers in place, and a history that moves only the particles with offspring."""
    agent, learner, stream = assemble(
        lambda: Sampler(Box(0, 255, (36, 36), "uint8"), Discrete(3)),
        **{"agent": name, "batch_norm": batch_norm, "history": 5, "stagger": 3, "rollout": 2},
        **({} if name == "rnn" else {"particles": 6}),
    )
    for _ in range(2):
        learner.iterate(stream, 0.0)

    def results(rollout, backend):
        network = copy.deepcopy(agent.network)
        with prl.use_backend(backend):
            loss = losses(network, rollout, learner.settings)["loss"]
            return loss, torch.cat([g.flatten() for g in gradients(loss, network)]), *network.buffers()

    errors = []
    for rollout in [learner.collect(stream) for _ in range(5)]:
        (loss, gradient, *buffers), (plain_loss, plain, *plain_buffers) = (
            results(rollout, backend) for backend in ("cpu", "reference")
        )
        assert_near([loss, *buffers], [plain_loss, *plain_buffers], 1e-4)
        errors.append((gradient - plain).abs().max() / plain.abs().max())
    # Now and then a ReLU's input rounds to the other side of 0, and the gradient jumps.
    assert torch.stack(errors).median() < 1e-4


def test_a_history_ends_where_the_whole_filter_does():
    agent, learner, stream = assemble(
        particles=6, rollout=8, resampling="multinomial", batch_norm=True, stagger=0
    )
    state, inputs, draws, *_ = learner.collect(stream)
    belief = agent.network.belief
    pruned, whole = belief.advance(inputs, state, draws)["h"], belief(inputs, state, draws).state["h"]
    assert_near([pruned, *gradients(pruned.sum(), belief)], [whole, *gradients(whole.sum(), belief)], 1e-4)


def gradients(loss, network):
    return torch.autograd.grad(
        loss, [p for p in network.parameters() if p.requires_grad], materialize_grads=True
    )


@pytest.mark.parametrize("history", [0, 6])
@pytest.mark.parametrize("name", ["joint", "dvrl", "dpfrl", "rnn"])
def test_the_graph_of_acting_gives_what_a_replay_gives(name, history):
    agent, learner, stream = assemble(
        agent=name, history=history, epochs=1, minibatches=1, episode_limit=7, batch_norm=True
    )
    network = agent.network
    for _ in range(3):  # the weights move, so the stored states go stale
        learner.iterate(stream, 0.0)
    outputs = []
    rollout = learner.collect(stream, outputs)
    network.value.rescale(rollout.target)
    kept = losses(network, rollout, learner.settings, network.join(outputs, rollout.inputs))
    replayed = losses(network, rollout, learner.settings)
    torch.testing.assert_close(kept, replayed, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        gradients(kept["loss"], network), gradients(replayed["loss"], network), atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize("layer", ["gru", "gaussian", "norm_relu"])
def test_a_second_derivative_of_a_fused_layer_is_refused(layer):
    function = {
        "gru": lambda x: fused.gru(x[:, :2], x[:, 2:3], None, x[:1, :3], x[:, 3:]),
        "gaussian": lambda x: fused.gaussian(x, 1e-6)[1],
        "norm_relu": lambda x: fused.norm_relu(x, nn.BatchNorm1d(4), 1),
    }[layer]
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.functional.hessian(lambda x: function(x).sum(), torch.randn(3, 4))


def test_the_reference_back_end_gives_the_hessian_of_a_belief():
    agent, _, stream = assemble(agent="rnn")
    belief, inputs = agent.network.belief, stream.inputs._replace(first=~stream.inputs.first)

    def total(h):
        return belief(inputs, {"h": h}, {}).features.sum()

    h, direction = torch.randn(2, 4, 1, 20)
    with prl.use_backend("reference"):
        _, product = torch.autograd.functional.vhp(total, h, direction)
    ahead, behind = (torch.autograd.functional.vjp(total, h + e * direction)[1] for e in (1e-2, -1e-2))
    assert product.abs().max() > 0.1
    torch.testing.assert_close(product, (ahead - behind) / 2e-2, atol=2e-3, rtol=0)
