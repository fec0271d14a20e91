"""An agent's flags are its parts' settings, and each of them does something."""

import json
import re
from contextlib import redirect_stdout
from functools import cache, partial
from io import StringIO
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from rl_tasks import LastObservation, LearnedHike, Sampler, assembled, pixels, tiny

from particlerl.agents import AGENTS, configure, load, presets
from particlerl.agents.settings import Flags, every_setting
from particlerl.beliefs import EncoderSettings, Recurrent
from particlerl.config import Config, Count, UsageError, flag, setting
from particlerl.envs.make import env_name, probe
from particlerl.envs.model import model_name
from particlerl.run.folder import RunFolder
from particlerl.train import main, train

# These choose the agent, the task, the machine or the records, and other tests show what they do.
ELSEWHERE = {"agent", "belief", "belief_kwargs", "env", "env_kwargs", "steps", "seed"}
ELSEWHERE |= {"device", "threads", "cuda_graphs", "log_steps", "checkpoint_seconds"}
ELSEWHERE |= {"wrapper", "workers", "eval_every", "eval_episodes", "init_from", "model", "model_kwargs"}
# Another value than twice the present one, or the next choice.
CHANGES = {"flicker": 0.5, "episode_limit": 2, "exploration_steps": 999, "replay_size": 104, "stagger": 4}
CHANGES |= {"history": 2, "burn_in": 1, "head_size": 3, "clip_range": 1e-4, "max_grad_norm": 1e-3}
CHANGES |= {"target_period": 1000, "warmup": 32, "particles": 5}
SMALL = {
    "learning_rate": 0.02,
    "steps": 64,
    "particles": 12,
    "head_size": 18,
    "layer_size": 18,
}


def changed(entry, value):
    if entry.choices:
        return [choice for choice in entry.choices if choice != value]
    if entry.kind is bool:
        return [not value]
    return [CHANGES.get(entry.name, 2 * (value or 1) if entry.kind is int else 0.35)]


def outcome(config, env):
    """The weights after a few iterations."""
    torch.manual_seed(0)
    agent, learner, stream = assembled(config, env)
    for step in range(8 if config.get("replay_size") else 3):
        learner.iterate(stream, step / 9)
    return [x.tolist() for x in agent.network.parameters() if x.requires_grad]


class Trial:
    def __init__(self, agent, env, **settings):
        self.env, self.flags = env, Flags({"agent": agent} | settings)
        self.task = probe(Config(env=env_name(env), flicker=settings.get("flicker")), env)
        self.task = self.task._replace(flicker="flicker" in settings)
        self.base = {name: x for name, x in tiny(agent, self.task, **settings).items() if name != "progress"}
        self.base |= {name: x for name, x in SMALL.items() if name in self.base or name == "learning_rate"}
        self.base |= {"env": env_name(env), "episode_limit": 7} | settings
        self.config = configure(self.task, **self.base)
        self.plain = outcome(self.config, env)

    def verdict(self, name, value):
        """Whether the setting is accepted, and whether it would change the weights."""
        try:
            config, accepted = configure(self.task, **self.base | {name: value}), True
        except UsageError as error:
            if "would change nothing" not in str(error):
                return None
            config, accepted = self.config.replace(**{name: value}), False
        return accepted, outcome(config, self.env) != self.plain


def home(agent):
    if agent == "filter":
        return "particlerl/MountainHike-v0"
    if agent == "dbqn":
        return "particlerl/Tiger-v0"
    return partial(Sampler, Box(-4, 9, (2,)), Discrete(3) if "q" in agent else Box(-1, 1))


@pytest.mark.parametrize("agent", AGENTS)
def test_every_flag_changes_the_weights_or_is_refused(agent):
    model = {"model": model_name(LearnedHike)} if agent == "filter" else {}
    trial, wrong = Trial(agent, home(agent), normalize_returns="q" not in agent, **model), []
    for name, entry in every_setting().items():
        if name not in trial.flags.table:
            with pytest.raises(UsageError, match=f"{agent} does not use {flag(name)}"):
                configure(agent=agent, **{name: entry.default})
        elif name not in ELSEWHERE and (name, agent) != ("flicker", "dbqn"):
            values = changed(trial.flags.table[name], getattr(trial.config, name))
            verdicts = [(x, trial.verdict(name, x)) for x in (["paper"] if name == "preset" else values)]
            wrong += [(name, x, verdict) for x, verdict in verdicts if verdict and verdict[0] != verdict[1]]
    assert not wrong


@pytest.mark.parametrize(
    ("agent", "env", "settings"),
    [
        ("joint", pixels, {"clip_rewards": True, "flicker": 0.5, "algorithm": "a2c", "kl_coef": 0.0}),
        ("dvrl", pixels, {"particles": 1, "advantage": "average", "epochs": 1, "minibatches": 1}),
        ("dpfrl", home("dpfrl"), {"particles": 1, "prior": "uniform", "flicker": 0.5}),
        ("rnn", home("dbqn"), {"belief": "particlerl.beliefs:ExactBelief", "prior": "tracking"}),
        ("filter", "particlerl/Tiger-v0", {"particles": 1, "head_size": 0}),
        ("drqn", pixels, {"window": 1}),
    ],
)
def test_a_flag_that_depends_on_another_or_on_the_task_is_refused_just_when_it_does_nothing(
    agent, env, settings
):
    trial = Trial(agent, env, **settings)
    names = [name for name in trial.flags.table if trial.flags.needs(name) and name not in ELSEWHERE]
    values = {name: changed(trial.flags.table[name], getattr(trial.config, name))[0] for name in names}
    verdicts = {name: verdict for name, value in values.items() if (verdict := trial.verdict(name, value))}
    assert (False, False) in verdicts.values()
    assert not {name for name, (accepted, matters) in verdicts.items() if accepted != matters}


def test_presets_name_only_settings_that_exist():
    layers = [presets.ATARI, *(layer for x in AGENTS.values() for layer in (*x.family, x.own, x.paper))]
    assert {name for layer in layers for name in layer} <= every_setting().keys()


@cache
def help_of(*words):
    with pytest.raises(SystemExit, match="0"), redirect_stdout(text := StringIO()):
        main([*words, "--help"])
    return " ".join(text.getvalue().split())


@pytest.mark.parametrize(
    ("words", "name", "default"),
    [
        ((), "--steps", "1000000"),
        (("--agent", "dqn"), "--steps", "200000"),
        (("--agent=dqn", "--preset", "paper"), "--frames", "4"),
        (("--agent", "vrm"), "--entropy-coef", "0.02"),
        (("--env", "particlerl/Tiger-v0"), "--discount", "0.95"),
        (("--env", "ALE/Pong-v5"), "--clip-rewards", "on"),
    ],
)
def test_help_shows_the_defaults_that_would_be_used(words, name, default):
    assert re.search(rf" {name}(?:,| [A-Z]+ ).*?\(default: (.*?)\)", help_of(*words))[1] == default


def test_help_groups_the_flags_of_that_agent_alone():
    text = help_of("--agent", "dqn")
    assert text.index("The stack of frames:") < text.index("--frames") < text.index("The optimiser:")
    assert "--particles" not in text and "--window" not in text and "--particles" in help_of()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--lr", "0.1"], "no --lr: did you mean --learning-rate"),
        (["--gamma=0.9"], "did you mean --discount"),
        (["--n_envs", "2"], "did you mean --num-envs"),
        (["--partcles", "2"], "did you mean --particles"),
        (["--agent", "rnn", "--particles", "64"], "rnn does not use --particles"),
        (
            ["--agent", "dvrl", "--kl-coef", "5"],
            "--kl-coef would change nothing here: it needs --prior tracking",
        ),
        (["--env", "CartPole-v1", "--initial-std", "2"], "it needs Box actions"),
        (["--flicker-rewards"], "it needs flicker"),
        (["--steps", "many"], "--steps must be a whole number, not 'many'"),
        (["--env-kwargs", "{noise: 1}"], "--env-kwargs must be a JSON object"),
        (["--anneal", "False"], "'False' belongs to no flag"),
        (["--steps"], "expected one argument"),
    ],
)
def test_a_wrong_flag_is_explained(words, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        main([*words, "--out", str(tmp_path / "run")])
    assert not list(tmp_path.iterdir())


def test_numbers_of_any_type_are_taken_and_saved_plainly(tmp_path):
    given = {"seed": np.int64(1), "steps": 3.2e1, "discount": np.float32(0.5), "anneal": np.False_}
    train(out=tmp_path, **tiny("rnn", env_kwargs={"distractors": np.int32(1)}, **given))
    saved = json.loads((tmp_path / "config.json").read_text())
    assert [repr(saved[name]) for name in (*given, "env_kwargs")] == [
        "1",
        "32",
        "0.5",
        "False",
        "{'distractors': 1}",
    ]
    main(["--out", str(tmp_path), "--resume", "--steps", "4.8e1", "--num_envs=4", "--no-progress"])
    assert RunFolder(tmp_path).read_config().steps == 48


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward_in_filter": "false"}, "True or False, not 'false'"),
        ({"particles": True}, "a whole number"),
        ({"steps": 2.5}, "a whole number"),
        ({"seed": None}, "a whole number"),
        ({"discount": "0.9"}, "a finite number"),
        ({"device": 0}, "must be text"),
        ({"env_kwargs": {"table": {1: 2}}}, "the key 1 would be read back as text"),
        ({"env_kwargs": {"file": Path()}}, "must be JSON"),
        ({"lr": 0.1}, "did you mean --learning-rate"),
    ],
)
def test_a_value_of_the_wrong_type_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        configure(**settings)


class GainSettings(EncoderSettings):
    """The gain"""

    gain: Count = setting(2, "It multiplies the observation.")


class Amplified(LastObservation):
    settings_class, lacks = GainSettings, ("evidence",)

    def __init__(self, spaces, config):
        super().__init__(spaces, config, config.of(GainSettings).gain)


def test_a_belief_s_own_settings_are_flags(tmp_path):
    own = ["--belief", "test_rl_settings:Amplified"]
    main([*own, "--agent=rnn", "--gain", "5", "--steps=1", "--num-envs=4", "--out", str(tmp_path)])
    assert load(tmp_path).network.belief.gain == 5 and "--gain N It multiplies" in help_of(*own)
    with pytest.raises(UsageError, match="Amplified does not use --particles, --elbo-coef"):
        configure(belief=Amplified, particles=2, elbo_coef=0)


def test_a_belief_may_be_a_class_and_reads_any_belief_s_settings_if_it_declares_none(tmp_path):
    class Local(Recurrent):
        def __init__(self, spaces, config):
            super().__init__(spaces, config)
            self.count = config.particles

    train(out=tmp_path, **tiny("rnn", belief=Local, particles=5))
    train(out=tmp_path, resume=True, belief=Local, steps=64, progress=False)
    assert load(tmp_path).network.belief.count == 5
