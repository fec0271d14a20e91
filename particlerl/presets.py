"""Settings that depend on the task and the preset, as changes to the defaults of `Config`."""

from typing import Any

Settings = dict[str, Any]

# DVRL's sizes for Atari, and rollouts that keep K decoded frames a step in memory. Not tuned.
PIXELS: Settings = {
    "threads": 0,
    "hidden_size": 256,
    "latent_size": 32,
    "latent_layer_size": 256,
    "action_layer_size": 128,
    "head_size": 256,
    "num_envs": 16,
    "rollout": 32,
    "minibatches": 4,
    "discount": 0.99,
    "gae_lambda": 0.95,
    "entropy_coef": 0.01,
    "elbo_coef": 0.1,
    "optimizer": "adam",
    "learning_rate": 3e-4,
}

ATARI: Settings = {"clip_rewards": True, "stagger": 0}

# Few, large updates, which keep a GPU and many cores of emulators busy. Not tuned.
WIDE: Settings = {
    "threads": 0,
    "precision": "bfloat16",
    "overlap": True,
    "num_envs": 256,
    "rollout": 16,
    "epochs": 2,
    "minibatches": 4,
}

PAPER: Settings = {
    "threads": 0,
    "algorithm": "a2c",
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

PAPER_PIXELS: Settings = {
    "particles": 15,
    "hidden_size": 256,
    "latent_size": 256,
    "latent_layer_size": 256,
    "action_layer_size": 128,
    "batch_norm": True,
    "elbo_coef": 0.1,
}
