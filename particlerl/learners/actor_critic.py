"""The on-policy learner: A2C or PPO, with the SMC bound and the KL from a prior policy."""

from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from particlerl.beliefs import Tensors
from particlerl.config import Config
from particlerl.inputs import Inputs
from particlerl.learners.base import Learner, finite_means
from particlerl.learners.network import ActorCritic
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


def losses(network: ActorCritic, rollout: Rollout, config: Config) -> Tensors:
    """The loss and its terms, each a mean over steps and environments:

        loss = -Â log π̄(a) + c_V (G - V̄)² + α KL(π̄ ‖ μ̄) - c_H H(π̄) - c_E log mean w

    PPO replaces the first term by its clipped surrogate. The belief is replayed with the draws that
    it made when acting, so before the first update the ratio of probabilities is exactly 1.
    """
    state, window = rollout.state, (rollout.inputs, rollout.draws)
    if history := len(rollout.inputs.first) - len(rollout.action):
        inputs, draws = tree_map(lambda tensor: tensor[:history], window)
        with network.autocast():
            state = network.belief.advance(inputs, state, draws)
        window = tree_map(lambda tensor: tensor[history:], window)
    output = network(window[0], state, window[1])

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
    """Collects a rollout without gradients, then replays it to learn."""

    network_class = ActorCritic

    def __init__(self, network: ActorCritic, config: Config) -> None:
        self.network, self.config = network, config
        self.descent = Descent(network.parameters(), config)
        self._state = network.initial_state(config.num_envs)
        self._window: deque[tuple[Tensors, Inputs, Tensors]] = deque(maxlen=config.history + config.rollout)

    def iterate(self, stream: Stream, progress: float) -> dict[str, float]:
        config = self.config
        self.descent.schedule(progress)
        rollout = self.collect(stream)
        if config.normalize_returns:
            self.network.value.rescale(rollout.target)
            centred = rollout.advantage - rollout.advantage.mean()
            rollout = rollout._replace(advantage=centred / centred.square().mean().sqrt().clamp_min(1e-20))
        records = []
        for _ in range(config.epochs):
            order = torch.randperm(config.num_envs, device=self.network.device)
            records += [self.update(rollout.select(envs)) for envs in order.tensor_split(config.minibatches)]
        return finite_means(records)

    def collect(self, stream: Stream) -> Rollout:
        """Act for `config.rollout` steps, and estimate advantages."""
        network, config = self.network, self.config
        steps = []
        with torch.inference_mode():
            for _ in range(config.rollout):
                output, draws = network.step(stream.inputs, self._state)
                self._window.append((self._state, stream.inputs, draws))
                self._state = output.belief.state
                action = output.policy.sample()
                reward, terminated, truncated, final = stream.step(action[0])
                if final is not None:  # a truncated episode would have gone on
                    ending, _ = network.step(final, self._state)
                    reward = reward + config.discount * truncated * ending.value[0]
                log_prob = output.policy.log_prob(action)
                steps.append((action[0], log_prob[0], output.value[0], reward, terminated | truncated))
            last_value = network.step(stream.inputs, self._state)[0].value

        action, log_prob, value, reward, ended = (torch.stack(column) for column in zip(*steps, strict=True))
        errors = reward + config.discount * ~ended * torch.cat([value[1:], last_value]) - value
        if config.advantage == "gae":
            advantage = generalized_advantages(errors, ended, config.discount * config.gae_lambda)
        else:
            advantage = average_advantages(errors, ended, config.discount)
        inputs, draws = tree_map(lambda *parts: torch.cat(parts), *(step[1:] for step in self._window))
        return Rollout(self._window[0][0], inputs, draws, action, log_prob, advantage, advantage + value)

    def update(self, rollout: Rollout) -> Tensors:
        """One optimiser step, on tensors alone."""
        terms = losses(self.network, rollout, self.config)
        terms["grad_norm"] = self.descent.step(terms["loss"])
        self.network.update_prior()
        return {name: term.detach() for name, term in terms.items()}

    def state_dict(self) -> dict[str, Any]:
        return self.descent.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.descent.load_state_dict(state)
