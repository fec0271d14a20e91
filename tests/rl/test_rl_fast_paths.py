"""Each fast path against the plain one: the same loss and the same gradients."""

import pytest
import torch
from rl_tasks import assemble

from particlerl.learners.actor_critic import losses


def gradients(loss, network):
    return torch.autograd.grad(loss, [p for p in network.parameters() if p.requires_grad], allow_unused=True)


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
    kept = losses(network, rollout, agent.config, network.join(outputs))
    replayed = losses(network, rollout, agent.config)
    torch.testing.assert_close(kept, replayed, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        gradients(kept["loss"], network), gradients(replayed["loss"], network), atol=1e-4, rtol=1e-3
    )
