"""Illegal actions are never taken, and learning never counts on them."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete
from rl_tasks import ON_POLICY, assemble, tiny

from particlerl.agents import load
from particlerl.config import UsageError
from particlerl.envs.inputs import MASK
from particlerl.evaluate import evaluate
from particlerl.learners.actor_critic import losses, replay
from particlerl.train import train


class Doors(gymnasium.Env):
    """Two of four doors are open, and it raises if another is taken. Door i pays i. It never terminates."""

    observation_space, action_space = Discrete(2), Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, self.deal()

    def step(self, action):
        assert self.open[action], "illegal"
        return 0, float(action), False, False, self.deal()

    def deal(self):
        self.open = self.np_random.permutation([1, 1, 0, 0]).astype(np.int8)
        return {"action_mask": self.open}


class DoorsWithAMethod(Doors):
    def deal(self):
        super().deal()
        return {}

    def action_masks(self):
        return [bool(x) for x in self.open]


class DoorsFromTheSecondStep(Doors):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.open = np.ones(4)
        return 0, {"action_mask": None}


ONE_PASS = {"preset": "paper", "history": 2, "minibatches": 1}


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        *((Doors, {"agent": name}) for name in (*ON_POLICY, "dqn", "drqn", "adrqn", "ddrqn")),
        *(
            (env, x)
            for env in (DoorsWithAMethod, DoorsFromTheSecondStep)
            for x in (ONE_PASS, {"agent": "drqn"})
        ),
        (DoorsFromTheSecondStep, {"overlap": True, "stagger": 0, "precision": "bfloat16"}),
    ],
)
def test_no_agent_takes_an_illegal_action_in_training_in_evaluation_or_alone(env, settings, tmp_path):
    train(env, out=tmp_path, **tiny(**{"episode_limit": 3, "stagger": 5} | settings))
    agent = load(train(env, out=tmp_path, resume=True, steps=80, progress=False))
    for greedy in False, True:
        assert evaluate(agent, 8, env=env, greedy=greedy)["episodes"] == 8
        assert [agent.act(0, 0.0, greedy=greedy, action_mask=row) for row in np.eye(4)] == [0, 1, 2, 3]
    with pytest.raises(UsageError, match="pass the present one as action_mask"):
        agent.act(0, 0.0)


@pytest.mark.parametrize(
    ("space", "mask", "action"),
    [
        (MultiDiscrete([2, 3], start=[5, 0]), (np.int8([0, 1]), np.int8([0, 0, 1])), [6, 2]),
        (MultiDiscrete([2, 3]), [True, False, False, True, False], [0, 1]),
        (MultiBinary(2), [0, 1, 1, 0], [1, 0]),
    ],
)
def test_each_entry_of_an_action_has_its_own_classes_in_the_mask(space, mask, action, tmp_path):
    class Fixed(Doors):
        action_space = space

        def deal(self):
            return {"action_mask": mask}

        def step(self, taken):
            assert taken.tolist() == action
            return 0, 1.0, True, False, self.deal()

    assert load(train(Fixed, out=tmp_path, **tiny())).act(0, action_mask=mask).tolist() == action


def test_the_policy_and_its_prior_are_laws_over_the_legal_actions_alone():
    agent, learner, stream = assemble(Doors, prior_in_weights=True, stagger=0)
    network = agent.network
    torch.nn.init.normal_(network.policy.net[-1].weight)
    rollout = [learner.collect(stream) for _ in range(2)][-1]
    output, legal = replay(network, rollout), rollout.inputs.observation[MASK]
    torch.testing.assert_close(output.policy.log_prob(rollout.action), rollout.log_prob)

    def mixed(head):
        odds = head.net(output.features).exp() * legal.unsqueeze(2)
        return (output.belief.log_weights.exp()[..., None] * odds / odds.sum(-1, keepdim=True)).sum(2)[legal]

    own, prior, terms = (
        mixed(network.policy),
        mixed(network.prior),
        losses(network, rollout, learner.settings),
    )
    torch.testing.assert_close(terms["entropy"], -(own * own.log()).sum() / 16)
    torch.testing.assert_close(terms["kl"], (own * (own / prior).log()).sum() / 16)

    seen = []
    network.belief.action_prior = lambda features, action, mask: seen.append(mask) or features[..., 0]
    replay(network, rollout)
    assert seen[0][1:].equal(legal[:-1]) and seen[0].gather(-1, rollout.inputs.action).all()


@pytest.mark.parametrize("name", ["dqn", "drqn"])
def test_a_q_target_takes_the_best_legal_action_even_at_a_truncation(name):
    class Marked(Doors):
        """The observation is the best open door."""

        observation_space = Discrete(4)

        def reset(self, **options):
            return self.marked(super().reset(**options))

        def step(self, action):
            return self.marked(super().step(action))

        def marked(self, result):
            return np.flatnonzero(self.open)[-1], *result[1:]

    one_step = {"td_lambda": 0.0} if name == "drqn" else {}
    _, learner, stream = assemble(Marked, agent=name, episode_limit=2, stagger=3, discount=0.5, **one_step)
    torch.nn.init.zeros_(learner.target.head[-1].weight)
    learner.target.head[-1].bias.copy_(torch.arange(4.0))
    for _ in range(4):
        learner.collect(stream)
    windows = learner.sample(200)
    best = windows.inputs.observation["vector"][1:].argmax(-1)
    torch.testing.assert_close(learner._targets(windows), windows.reward + 0.5 * best)


def test_exploration_is_uniform_over_the_legal_actions():
    _, learner, stream = assemble(Doors, agent="dqn", num_envs=2, warmup=99)
    output = learner.network.step(stream.inputs, learner.network.initial_state(2))[0]
    values = output.policy.values.detach()[:, :1].expand(1, 4000, 4)
    shares = learner.explore(output.policy._replace(values=values)).flatten().bincount(minlength=4) / 4000
    assert shares.tolist() == pytest.approx((stream.inputs.observation[MASK][0, 0] / 2).tolist(), abs=0.03)


@pytest.mark.parametrize(("mask", "message"), [([0] * 4, "allows no action"), ([1] * 3, "has 3 entries")])
def test_a_mask_that_cannot_be_followed_is_refused(mask, message):
    with pytest.raises(UsageError, match=message):
        assemble(type("Shut", (Doors,), {"deal": lambda _: {"action_mask": mask}}))
    with pytest.raises(UsageError, match=message):
        assemble(Doors)[0].act(0, action_mask=mask)
