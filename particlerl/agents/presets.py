"""Settings that depend on the task and the preset, as changes to the defaults of an agent's parts.

An agent takes from a layer only the settings that it has.
"""

from typing import Any, NamedTuple

Layer = dict[str, Any]


class Family(NamedTuple):
    """The layers of settings that some agents share."""

    base: Layer
    pixels: Layer
    paper: Layer
    paper_pixels: Layer
    wide: Layer


# Tuned on flickering Pong.
PIXELS: Layer = {
    "foreground": True,
    "particles": 2,
    "hidden_size": 128,
    "latent_size": 8,
    "latent_layer_size": 32,
    "action_layer_size": 16,
    "head_size": 128,
    "num_envs": 64,
    "rollout": 16,
    "epochs": 2,
    "minibatches": 4,
    "clip_range": 0.25,
    "discount": 0.98,
    "gae_lambda": 0.8,
    "value_coef": 0.25,
    # With less at first, noise drives the policy into a corner before the encoder has learned to see.
    "entropy_coef": 0.04,
    "anneal_entropy": True,
    "elbo_coef": 0.2,
    "learning_rate": 3e-3,
}

# The emulators have threads of their own, and so can run beside the learner.
ATARI: Layer = {"clip_rewards": True, "stagger": 0, "overlap": True}

# Few, large updates, which keep a GPU and many cores of emulators busy. Not tuned.
WIDE: Layer = {
    "threads": 0,
    "precision": "bfloat16",
    "overlap": True,
    "num_envs": 256,
    "rollout": 16,
    "epochs": 2,
    "minibatches": 8,
}

PAPER: Layer = {
    "threads": 0,
    "algorithm": "a2c",
    "overlap": False,
    "num_envs": 16,
    "rollout": 5,
    # DVRL cuts its graph every 50 steps, so a loss reaches back 25 steps on average.
    "history": 20,
    "epochs": 1,
    "minibatches": 1,
    "discount": 0.99,
    "gae_lambda": 1.0,
    "value_coef": 0.5,
    "entropy_coef": 0.01,
    "anneal_entropy": False,
    "elbo_coef": 1.0,
    "kl_coef": 0.01,
    "prior_rate": 0.01,
    "optimizer": "rmsprop",
    "learning_rate": 2e-4,
    "anneal": False,
    "max_grad_norm": 0.5,
    "normalize_observations": False,
    "normalize_returns": False,
    "stagger": 0,
    "reward_in_filter": False,
    "particles": 30,
    "hidden_size": 128,
    "latent_size": 128,
    "latent_layer_size": 128,
    "layer_size": 64,
    "action_layer_size": 64,
    "decoder_layers": 2,
    "head_size": 0,
    "initial_std": 1.0,
}

PAPER_PIXELS: Layer = {
    "foreground": False,
    "clip_range": 0.2,
    "particles": 15,
    "hidden_size": 256,
    "latent_size": 256,
    "latent_layer_size": 256,
    "action_layer_size": 128,
    "batch_norm": True,
    "elbo_coef": 0.1,
}

ACTOR_CRITIC = Family({}, PIXELS, PAPER, PAPER_PIXELS, WIDE)

# Tuned on LightDark, RockSample, Tiger, Heaven and Hell and MountainHike together.
_FILTER: Layer = {
    "device": "cpu",  # a model that is no `nn.Module` may hold tensors that would not follow it to a GPU
    "steps": 3_000_000,
    "num_envs": 512,
    "head_size": 128,
    "head_layers": 2,
    "prior": "none",
    "epochs": 2,
    "discount": 0.98,
    "gae_lambda": 0.8,
    "entropy_coef": 0.7,
    "anneal_entropy": True,
    "bounded_entropy": True,
    "std_speed": 5.0,
    "log_steps": 16_384,
}
FILTER = Family(
    _FILTER, {}, {"algorithm": "a2c", "epochs": 1, "minibatches": 1}, {}, WIDE | {"device": "auto"}
)

_REPLAY: Layer = {
    "stagger": 0,
    "discount": 0.99,
    "optimizer": "adam",
    "max_grad_norm": 10.0,
}
_REPLAY_PAPER: Layer = {
    "threads": 0,
    "anneal": False,
    "normalize_observations": False,
    "normalize_returns": False,
}
_REPLAY_WIDE: Layer = {  # not tuned
    "threads": 0,
    "precision": "bfloat16",
    "num_envs": 256,
    "batch_size": 256,
    "warmup": 50_000,
    "replay_size": 400_000,
}

_Q: Layer = {
    **_REPLAY,
    "steps": 200_000,
    "reward_in_filter": False,
    "rollout": 4,
    "learning_rate": 2e-3,
}
# The published networks, with one update for every 4 steps. Not tuned.
_Q_PIXELS: Layer = {
    "threads": 0,
    "steps": 1_000_000,
    "num_envs": 16,
    "updates": 16,
    "batch_size": 32,
    "replay_size": 400_000,
    "target_period": 10_000,
    "learning_rate": 1e-4,
}
_Q_PAPER: Layer = {
    **_Q_PIXELS,
    **_REPLAY_PAPER,
    "warmup": 50_000,
    "final_epsilon": 0.1,
    "exploration_steps": 1_000_000,
    "td_lambda": 0.0,
    "optimizer": "rmsprop",
    "learning_rate": 2.5e-4,
}
_Q_PAPER_PIXELS: Layer = {"td_loss": "huber"}  # it goes with clipped rewards, and would ruin Tiger
_DQN_SIZES: Layer = {"frames": 4, "head_size": 512}
_DRQN_SIZES: Layer = {"hidden_size": 512, "action_layer_size": 512, "window": 10}
# The light networks, which replay each frame about eight times.
_LIGHT_DRQN: Layer = {
    "threads": 1,
    "foreground": True,
    "hidden_size": 128,
    "head_size": 128,
    "num_envs": 32,
    "updates": 4,
    "batch_size": 16,
    "window": 16,
    "target_period": 2000,
    "optimizer": "muon",
    "learning_rate": 1e-3,
}

FEEDFORWARD_Q = Family(
    base={**_Q, "num_envs": 32, "updates": 8, "batch_size": 128, "target_period": 500},
    pixels=_Q_PIXELS | _DQN_SIZES,
    paper=_Q_PAPER | _DQN_SIZES,
    paper_pixels=_Q_PAPER_PIXELS,
    wide=_REPLAY_WIDE,
)

RECURRENT_Q = Family(
    base={
        **_Q,
        "hidden_size": 32,
        "layer_size": 32,
        "action_layer_size": 16,
        "num_envs": 64,
        "updates": 4,
        "batch_size": 24,
        "window": 24,
        "target_period": 1000,
        # One-step targets overestimate along a corridor, and miss a cue 11 steps back.
        "td_lambda": 0.85,
    },
    pixels=_Q_PIXELS | _LIGHT_DRQN,
    paper=_Q_PAPER | _DRQN_SIZES,
    paper_pixels=_Q_PAPER_PIXELS | {"foreground": False, "head_size": 0},
    wide=_REPLAY_WIDE,
)

VRM = Family(
    base={
        **_REPLAY,
        "steps": 50_000,
        "num_envs": 8,
        "rollout": 8,
        "updates": 16,
        "batch_size": 16,
        "window": 16,
        "burn_in": 8,
        "layer_size": 32,
        "action_layer_size": 16,
        "latent_layer_size": 32,
        "learning_rate": 1e-3,
        "target_rate": 0.01,
        "warmup": 2000,
        "model_updates": 2,
    },
    pixels={"threads": 0, "hidden_size": 256, "latent_size": 32, "latent_layer_size": 256, "head_size": 256},
    paper={
        **_REPLAY_PAPER,
        "hidden_size": 256,
        "latent_size": 64,
        "latent_layer_size": 128,
        "layer_size": 128,
        "decoder_layers": 2,
        "head_size": 256,
        "num_envs": 1,
        "rollout": 5,
        "updates": 5,
        "model_updates": 1,
        "batch_size": 4,
        "window": 64,
        "burn_in": 64,
        "warmup": 1000,
        "pretraining": 5000,
        "entropy_coef": 1.0,
        "target_rate": 0.005,
        "learning_rate": 3e-4,
        "model_learning_rate": 8e-4,
    },
    paper_pixels={},
    wide=_REPLAY_WIDE | {"steps": 1_000_000, "batch_size": 64},
)
