"""The on-policy learner: A2C or PPO, with the SMC bound and the KL from a prior policy."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from particlerl.beliefs import Tensors
from particlerl.config import (
    Config,
    Count,
    Fraction,
    Natural,
    Positive,
    Settings,
    UsageError,
    Weight,
    When,
    equals,
    setting,
)
from particlerl.envs.inputs import MASK, Inputs
from particlerl.envs.stream import Stream, Transition
from particlerl.learners.base import Learner, LearnerSettings, Runtime, finite_means
from particlerl.learners.network import ActorCritic, ActorCriticSettings, Output
from particlerl.learners.optimizer import Optimizer, OptimizerSettings
from particlerl.learners.policy import GaussianMixture
from particlerl.learners.value import average_advantages, generalized_advantages
from particlerl.nn.foreground import update_backgrounds
from particlerl.ops.private import tree_map


class OnPolicySettings(LearnerSettings):
    """The on-policy learner"""

    algorithm: Literal["ppo", "a2c"] = setting("ppo", "PPO's clipped ratio, or the plain policy gradient.")
    epochs: Count = setting(3, "Passes over each rollout.")
    minibatches: Count = setting(4, "Groups of environments, and so optimiser steps, in each pass.")
    clip_range: Positive = setting(
        0.2,
        "The bound on the change of an action's probability.",
        when=When(
            "--algorithm ppo, and a rollout that outlives one update",
            lambda config: (
                config.algorithm == "ppo" and (config.epochs * config.minibatches > 1 or config.overlap)
            ),
        ),
    )
    overlap: bool = setting(
        False,
        "Make the passes over a rollout while the environments step through the next. The first of several "
        "is still made at once.",
    )
    history: Natural = setting(
        0, "Steps replayed before the rollout, so that gradients reach back through them.", trait="recurrence"
    )
    advantage: Literal["gae", "average"] = setting(
        "gae", "Generalised advantage estimation, or the paper's plain average over all horizons."
    )
    gae_lambda: Fraction = setting(
        0.85, "Its decay; 1 gives the n-step return.", when=equals("advantage", "gae")
    )
    value_coef: Weight = setting(0.5, "Weight of the value loss.")
    entropy_coef: Weight = setting(0.005, "Weight of the entropy bonus.")
    anneal_entropy: bool = setting(
        False,
        "Scale that weight by the square of the share of the run that is left.",
        when=When("an --entropy-coef", lambda config: config.entropy_coef),
    )
    bounded_entropy: bool = setting(
        False,
        "Take the mean entropy of the entries of an action, less their spread beyond its bounds, which is "
        "clipped and explores nothing. Then one --entropy-coef suits discrete and Box actions.",
        when=When("Box actions and an --entropy-coef", lambda c: c.task.continuous and c.entropy_coef),
    )
    elbo_coef: Weight = setting(
        0.3, 'Weight of the SMC bound; 0 is the "no ELBO" ablation.', trait="evidence"
    )
    kl_coef: Weight = setting(
        0.01,
        "Weight of the KL divergence from the prior policy.",
        when=When("--prior tracking or uniform", lambda config: config.prior != "none"),
    )
    cuda_graphs: bool = setting(True, "On a GPU, replay acting and the update as CUDA graphs.")

    def check(self, config: Config) -> None:
        norm = config.of(ActorCriticSettings).batch_norm
        if self.num_envs < self.minibatches * (2 if norm else 1):
            need = "two environments with --batch-norm" if norm else "an environment"
            raise UsageError(f"each of the {self.minibatches} --minibatches needs {need}: raise --num-envs")
        if self.overlap and self.algorithm != "ppo":
            raise UsageError(
                "--overlap learns from an older policy's actions: use --algorithm ppo, or --no-overlap"
            )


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


def losses(
    network: ActorCritic,
    rollout: Rollout,
    settings: OnPolicySettings,
    output: Output | None = None,
    entropy_share: Tensor | float = 1.0,
) -> Tensors:
    """The loss and its terms, each a mean over steps and environments:

        loss = -Â log π̄(a) + c_V (G - V̄)² + α KL(π̄ ‖ μ̄) - c_H H(π̄) - c_E log mean w

    PPO replaces the first term by its clipped surrogate. `output` spares the `replay`.
    `entropy_share` is what annealing has left of c_H.
    """
    output = output or replay(network, rollout)
    log_prob = output.policy.log_prob(rollout.action)
    if settings.algorithm == "ppo":
        # Ratios past e^20 are far outside the clip range, and would overflow.
        ratio = (log_prob - rollout.log_prob).clamp(max=20).exp()
        clipped = ratio.clamp(1 - settings.clip_range, 1 + settings.clip_range)
        gain = torch.minimum(ratio * rollout.advantage, clipped * rollout.advantage)
    else:
        gain = log_prob * rollout.advantage
    terms = {
        "policy_loss": -gain.mean(),
        "value_loss": ((rollout.target - output.value) / network.value.std).square().mean(),
        "entropy": output.policy.entropy().mean(),
    }
    if settings.bounded_entropy and isinstance(output.policy, GaussianMixture):
        overshoot = output.policy.overshoot(network.policy.bounded).mean()
        terms["entropy"] = (terms["entropy"] - overshoot) / len(output.policy.std)
    loss = terms["policy_loss"] + settings.value_coef * terms["value_loss"]
    loss = loss - settings.entropy_coef * entropy_share * terms["entropy"]
    if network.settings.prior == "tracking":
        terms["kl"] = output.policy.kl(network.prior_policy(output)).mean()
        loss = loss + settings.kl_coef * terms["kl"]
    elif network.settings.prior == "uniform":
        loss = loss - settings.kl_coef * terms["entropy"]  # the KL from a uniform law, up to a constant
    if output.belief.log_evidence is not None:
        terms["bound"] = output.belief.log_evidence.mean()
        loss = loss - settings.elbo_coef * terms["bound"]
    ess = 1 / (2 * output.belief.log_weights.detach()).exp().sum(-1)
    terms |= {name: term.mean() for name, term in ({"ess": ess} | (output.belief.terms or {})).items()}
    return terms | {"loss": loss}


class Choice(NamedTuple):
    """One step of B environments."""

    state: Tensors  # after it
    draws: Tensors  # [1, B, ...]
    action: Tensor  # [B, A]
    log_prob: Tensor  # [B]
    value: Tensor  # [B]


class ActorCriticLearner(Learner):
    """Collects a rollout without gradients, then replays it to learn.

    If a rollout serves a single update, the CPU keeps the graph of acting instead, and saves that replay.
    With `overlap`, a rollout's later passes are made between the steps of the next, while the environments
    run. Delaying the first too would slow learning, since the next rollout would show nothing of its effect.
    """

    network_class: ClassVar[type[ActorCritic]] = ActorCritic
    parts: ClassVar[tuple[type[Settings], ...]] = (ActorCriticSettings, OnPolicySettings, OptimizerSettings)

    def __init__(self, network: ActorCritic, config: Config, runtime: Runtime) -> None:
        self.network, self.runtime = network, runtime
        self.settings = settings = config.of(OnPolicySettings)
        self.optimizer = Optimizer(network.actor_critic_parameters(), config, runtime)
        self._entropy_share = torch.ones((), device=network.device)  # a tensor, for a CUDA graph to follow
        single = settings.epochs == settings.minibatches == 1
        self.one_pass = single and network.device.type == "cpu" and not settings.overlap
        self._late_epochs = max(settings.epochs - 1, 1) if settings.overlap else 0
        # With steps to spare, an update takes two of them, so that fewer wait idly for the environments.
        spare = 2 * self._late_epochs * settings.minibatches <= settings.rollout
        self._halved = spare and network.device.type == "cpu"
        self._state = network.initial_state(settings.num_envs)
        self._window: deque[tuple[Tensors, Inputs, Tensors]] = deque(
            maxlen=settings.history + settings.rollout
        )
        self._overdue: Iterator[Tensors] = iter(())
        self._graphed_choose = runtime.graphed(self._choose)
        self._graphed_value = runtime.graphed(self._value)
        self._graphed_update = runtime.graphed(self._update_on)

    def iterate(self, stream: Stream, progress: float) -> dict[str, float]:
        self.optimizer.schedule(progress)
        if self.settings.anneal_entropy:
            self._entropy_share.fill_((1 - progress) ** 2)
        if self.one_pass:
            outputs: list[Output] = []
            rollout = self._rescaled(self.collect(stream, outputs))
            return finite_means([self.update(rollout, self.network.join(outputs, rollout.inputs))])
        records: list[Tensors] = []
        rollout = self._rescaled(self._collect_learning(stream, records))
        records += self._updates(rollout, self.settings.epochs - self._late_epochs)
        self._overdue = self._updates(rollout, self._late_epochs, self._halved)
        return finite_means(records) if records else {}

    def finish(self) -> dict[str, float]:
        return finite_means(records) if (records := list(filter(None, self._overdue))) else {}

    def _collect_learning(self, stream: Stream, records: list[Tensors]) -> Rollout:
        """`collect`, with the overdue updates between its steps. `records` receives their figures."""
        each_step = math.ceil(self._late_epochs * self.settings.minibatches / self.settings.rollout)

        def learn() -> None:
            records.extend(filter(None, islice(self._overdue, each_step)))

        try:
            return self.collect(stream, meanwhile=learn if each_step else None)
        except Exception:  # if an action is not finite, the update before it is the cause to name
            if records:
                finite_means(records)
            raise

    def collect(
        self, stream: Stream, outputs: list[Output] | None = None, meanwhile: Callable[[], None] | None = None
    ) -> Rollout:
        """Act for `settings.rollout` steps, and estimate advantages.

        `outputs` receives each step's output with its graph, which reaches back through the history.
        `meanwhile` is called in each step, once the actions are on their way.
        """
        settings, steps = self.settings, []
        update_backgrounds(self.network.belief, stream.inputs.observation)
        state = self._state if outputs is None else self._replay_history()
        choose = self._graphed_choose if outputs is None else partial(self._choose, outputs=outputs)
        for _ in range(settings.rollout):
            state, draws, action, log_prob, value = choose(stream.inputs, state)
            if meanwhile is not None:
                stream.send(action)
                meanwhile()
            self._window.append((self._state, stream.inputs, draws))
            self._state = {name: tensor.detach() for name, tensor in state.items()}
            reward, terminated, truncated, final = self._take(stream, action)
            if final is not None:  # a truncated episode would have gone on
                reward = reward + self._final_value(final, truncated) * settings.discount
            steps.append((action, log_prob, value, reward, terminated | truncated))
        last_value = self._graphed_value(stream.inputs, self._state)

        action, log_prob, value, reward, ended = (torch.stack(column) for column in zip(*steps, strict=True))
        errors = reward + torch.cat([value[1:], last_value]) * ~ended * settings.discount - value
        if settings.advantage == "gae":
            advantage = generalized_advantages(errors, ended, settings.discount * settings.gae_lambda)
        else:
            advantage = average_advantages(errors, ended, settings.discount)
        return Rollout(*_stacked(self._window), action, log_prob, advantage, advantage + value)

    def _choose(self, inputs: Inputs, state: Tensors, outputs: list[Output] | None = None) -> Choice:
        with torch.inference_mode(outputs is None):
            output, draws = self.network.step(inputs, state)
            if outputs is not None:
                outputs.append(output)
            with torch.no_grad():
                action = output.policy.sample()
                log_prob = output.policy.log_prob(action)
                return Choice(output.belief.state, draws, action[0], log_prob[0], output.value[0].detach())

    def _take(self, stream: Stream, action: Tensor) -> Transition:
        """What an action leads to, with the reward to learn from."""
        return stream.step(action)

    def _final_value(self, final: Inputs, truncated: Tensor) -> Tensor:
        """[B]: the value of going on in the truncated episodes, and 0 in the others."""
        return self._graphed_value(final, self._state)[0] * truncated

    def _value(self, inputs: Inputs, state: Tensors) -> Tensor:
        """[1, B]."""
        with torch.inference_mode():
            return self.network.step(inputs, state)[0].value

    def _replay_history(self) -> Tensors:
        """The present state again, with a graph under the present weights."""
        if not (self.settings.history and self._window):
            return self._state
        state, inputs, draws = _stacked(list(self._window)[-self.settings.history :])
        return self._state | self.network.advance(inputs, state, draws)

    def _rescaled(self, rollout: Rollout) -> Rollout:
        """Fit the value's scale to the targets of all processes, and standardise advantages likewise."""
        if not self.settings.normalize_returns:
            return rollout
        targets, advantages = self.runtime.join(torch.stack([rollout.target, rollout.advantage]), 2)
        self.network.value.rescale(targets)
        std, mean = torch.std_mean(advantages.double(), correction=0)
        return rollout._replace(advantage=(rollout.advantage - mean) / std.clamp_min(1e-36))

    def _updates(self, rollout: Rollout, epochs: int, halved: bool = False) -> Iterator[Tensors]:
        """Make a rollout's updates, one for each item taken. A halved one first gives an empty item."""
        settings = self.settings
        # While the history is still filling, no shape comes back to be worth a graph.
        full = len(rollout.inputs.first) == self._window.maxlen
        update = self._graphed_update if full else self._update_on
        for _ in range(epochs):
            order = torch.randperm(settings.num_envs, device=self.network.device)
            for envs in order.tensor_split(settings.minibatches):
                if halved:
                    output = replay(self.network, part := rollout.select(envs))
                    yield {}
                    yield self.update(part, output)
                else:
                    yield update(rollout, envs)

    def _update_on(self, rollout: Rollout, envs: Tensor) -> Tensors:
        return self.update(rollout.select(envs))

    def update(self, rollout: Rollout, output: Output | None = None) -> Tensors:
        """One optimiser step, on tensors alone."""
        terms = losses(self.network, rollout, self.settings, output, self._entropy_share)
        terms["grad_norm"] = self.optimizer.step(terms["loss"])
        self.network.update_prior()
        return {name: term.detach() for name, term in terms.items()}

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state)


def _stacked(steps: Sequence[tuple[Tensors, Inputs, Tensors]]) -> tuple[Tensors, Inputs, Tensors]:
    """The state before the first step, and the inputs and draws of all."""
    columns = [step[1:] for step in steps]
    if masks := [inputs.observation[MASK] for inputs, _ in columns if MASK in inputs.observation]:
        free = {MASK: torch.ones_like(masks[0])}  # for the steps that came without one
        columns = [(x._replace(observation=free | x.observation), draws) for x, draws in columns]
    inputs, draws = tree_map(lambda *parts: torch.cat(parts), *columns)
    return steps[0][0], inputs, draws
