"""The on-policy learner: A2C or PPO, with the SMC bound and the KL from a prior policy."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from particlerl.beliefs import Tensors
from particlerl.config import Config
from particlerl.inputs import Inputs
from particlerl.learners.base import Learner, finite_means
from particlerl.learners.network import ActorCritic, Output
from particlerl.learners.optimizers import Descent
from particlerl.learners.value import average_advantages, generalized_advantages
from particlerl.stream import Stream


class Rollout(NamedTuple):
    """T steps to learn from. `inputs` and `draws` may begin earlier, with the history to replay."""

    state: Tensors  # [B, ...], before the first of `inputs`
    inputs: Inputs
    draws: Tensors
    action: Tensor  # [T, B, A]
    log_prob: Tensor  # [T, B], of the action when it was taken
    advantage: Tensor  # [T, B]
    target: Tensor  # [T, B], for the value

    def select(self, envs: Tensor) -> "Rollout":
        state = {name: tensor[envs] for name, tensor in self.state.items()}
        return Rollout(state, *tree_map(lambda tensor: tensor.index_select(1, envs), self[1:]))


def replay(network: ActorCritic, rollout: Rollout) -> Output:
    """The network on the rollout's steps, with the draws that it made when acting.

    So before the first update the ratio of probabilities is exactly 1.
    """
    state, window = rollout.state, (rollout.inputs, rollout.draws)
    if history := len(rollout.inputs.first) - len(rollout.action):
        inputs, draws = tree_map(lambda tensor: tensor[:history], window)
        state = network.advance(inputs, state, draws)
        window = tree_map(lambda tensor: tensor[history:], window)
    return network(window[0], state, window[1])


def losses(network: ActorCritic, rollout: Rollout, config: Config, output: Output | None = None) -> Tensors:
    """The loss and its terms, each a mean over steps and environments:

        loss = -Â log π̄(a) + c_V (G - V̄)² + α KL(π̄ ‖ μ̄) - c_H H(π̄) - c_E log mean w

    PPO replaces the first term by its clipped surrogate. `output` spares the `replay`.
    """
    output = output or replay(network, rollout)
    log_prob = output.policy.log_prob(rollout.action)
    if config.algorithm == "ppo":
        # Ratios past e^20 are far outside the clip range, and would overflow.
        ratio = (log_prob - rollout.log_prob).clamp(max=20).exp()
        clipped = ratio.clamp(1 - config.clip_range, 1 + config.clip_range)
        gain = torch.minimum(ratio * rollout.advantage, clipped * rollout.advantage)
    else:
        gain = log_prob * rollout.advantage
    terms = {
        "policy_loss": -gain.mean(),
        "value_loss": ((rollout.target - output.value) / network.value.std).square().mean(),
        "entropy": output.policy.entropy().mean(),
    }
    loss = terms["policy_loss"] + config.value_coef * terms["value_loss"]
    loss = loss - config.entropy_coef * terms["entropy"]
    if config.prior == "tracking":
        terms["kl"] = output.policy.kl(network.prior_policy(output)).mean()
        loss = loss + config.kl_coef * terms["kl"]
    elif config.prior == "uniform":
        loss = loss - config.kl_coef * terms["entropy"]  # the KL from a uniform law, up to a constant
    if output.belief.log_evidence is not None:
        terms["bound"] = output.belief.log_evidence.mean()
        loss = loss - config.elbo_coef * terms["bound"]
    ess = 1 / (2 * output.belief.log_weights.detach()).exp().sum(-1)
    return {**terms, "ess": ess.mean(), "loss": loss}


class ActorCriticLearner(Learner):
    """Collects a rollout without gradients, then replays it to learn.

    If a rollout serves a single update, the CPU keeps the graph of acting instead, and saves that replay.
    """

    network_class = ActorCritic

    def __init__(self, network: ActorCritic, config: Config) -> None:
        self.network, self.config = network, config
        self.descent = Descent(network.parameters(), config)
        self.one_pass = config.epochs == config.minibatches == 1 and network.device.type == "cpu"
        self._state = network.initial_state(config.num_envs)
        self._window: deque[tuple[Tensors, Inputs, Tensors]] = deque(maxlen=config.history + config.rollout)

    def iterate(self, stream: Stream, progress: float) -> dict[str, float]:
        config = self.config
        self.descent.schedule(progress)
        outputs: list[Output] | None = [] if self.one_pass else None
        rollout = self.collect(stream, outputs)
        if config.normalize_returns:
            self.network.value.rescale(rollout.target)
            centred = rollout.advantage - rollout.advantage.mean()
            rollout = rollout._replace(advantage=centred / centred.square().mean().sqrt().clamp_min(1e-20))
        if outputs:
            return finite_means([self.update(rollout, self.network.join(outputs))])
        records = []
        for _ in range(config.epochs):
            order = torch.randperm(config.num_envs, device=self.network.device)
            records += [self.update(rollout.select(envs)) for envs in order.tensor_split(config.minibatches)]
        return finite_means(records)

    def collect(self, stream: Stream, outputs: list[Output] | None = None) -> Rollout:
        """Act for `config.rollout` steps, and estimate advantages.

        `outputs` receives each step's output with its graph, which reaches back through the history.
        """
        network, config = self.network, self.config
        steps = []
        with torch.inference_mode(outputs is None):
            state = self._state if outputs is None else self._replay_history()
            for _ in range(config.rollout):
                output, draws = network.step(stream.inputs, state)
                self._window.append((self._state, stream.inputs, draws))
                state = output.belief.state
                self._state = {name: tensor.detach() for name, tensor in state.items()}
                if outputs is not None:
                    outputs.append(output)
                with torch.no_grad():
                    action = output.policy.sample()
                    reward, terminated, truncated, final = stream.step(action[0])
                    if final is not None:  # a truncated episode would have gone on
                        ending, _ = network.step(final, state)
                        reward = reward + config.discount * truncated * ending.value[0]
                    log_prob = output.policy.log_prob(action)
                    steps.append(
                        (action[0], log_prob[0], output.value[0].detach(), reward, terminated | truncated)
                    )
            with torch.no_grad():
                last_value = network.step(stream.inputs, state)[0].value

        action, log_prob, value, reward, ended = (torch.stack(column) for column in zip(*steps, strict=True))
        errors = reward + config.discount * ~ended * torch.cat([value[1:], last_value]) - value
        if config.advantage == "gae":
            advantage = generalized_advantages(errors, ended, config.discount * config.gae_lambda)
        else:
            advantage = average_advantages(errors, ended, config.discount)
        return Rollout(*_stacked(self._window), action, log_prob, advantage, advantage + value)

    def _replay_history(self) -> Tensors:
        """The present state again, with a graph under the present weights."""
        if not (self.config.history and self._window):
            return self._state
        state, inputs, draws = _stacked(list(self._window)[-self.config.history :])
        return self._state | self.network.advance(inputs, state, draws)

    def update(self, rollout: Rollout, output: Output | None = None) -> Tensors:
        """One optimiser step, on tensors alone."""
        terms = losses(self.network, rollout, self.config, output)
        terms["grad_norm"] = self.descent.step(terms["loss"])
        self.network.update_prior()
        return {name: term.detach() for name, term in terms.items()}

    def state_dict(self) -> dict[str, Any]:
        return self.descent.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.descent.load_state_dict(state)


def _stacked(steps: Sequence[tuple[Tensors, Inputs, Tensors]]) -> tuple[Tensors, Inputs, Tensors]:
    """The state before the first step, and the inputs and draws of all."""
    inputs, draws = tree_map(lambda *parts: torch.cat(parts), *(step[1:] for step in steps))
    return steps[0][0], inputs, draws
