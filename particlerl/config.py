"""Every setting of a training run. The fields are the flags of `python -m particlerl.train`."""

import json
import math
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self, get_args, get_origin, get_type_hints

import tyro

JsonObject = Annotated[
    dict[str, Any],
    tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="JSON",
        instance_from_str=lambda words: json.loads(words[0]),
        is_instance=lambda value: isinstance(value, dict),
        str_from_instance=lambda value: [json.dumps(value)],
    ),
]

MACHINE_SETTINGS = ("device", "threads", "cuda_graphs")
"""They may differ between the processes of a run, and when it is resumed."""


class UsageError(ValueError):
    """A setting, environment or run folder that cannot be used. The commands print it without a traceback."""


@dataclass(frozen=True)
class Config:
    """Train an agent on a partially observable task.

    The defaults shown are those of the joint agent on vector observations. --agent, --preset and
    pixel observations change some of them (docs/agents.md, docs/off-policy.md), and a flag overrides
    all three.
    """

    agent: str = "joint"
    """joint, dvrl, dpfrl or rnn; or, from a replay buffer, dqn, dbqn, drqn, adrqn, ddrqn or vrm."""
    env: str = "particlerl/MountainHike-v0"
    """Any Gymnasium id, such as ALE/Pong-v5 or my_module:MyEnv-v0, or the path of a .pomdp file."""
    env_kwargs: JsonObject = field(default_factory=dict)
    """Keyword arguments of the environment."""
    preset: Literal["default", "paper", "wide"] = "default"
    """The tuned settings, the published ones, or many environments in bfloat16 for a GPU."""
    steps: int = 1_000_000
    """Agent steps over all environments and processes, rounded up to a whole rollout."""
    seed: int = 0
    """Seeds the networks, the agent's draws and the environments."""
    device: str = "auto"
    """A torch device; auto is the GPU if there is one."""
    threads: int = 1
    """CPU threads for torch, or 0 for torch's own choice. The default networks are too small to use more."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """Precision of the networks. Weights of particles and losses stay in float32."""

    cuda_graphs: bool = True
    """On a GPU, replay acting and the update as CUDA graphs."""
    overlap: bool = False
    """Make a rollout's updates while the environments step through the next one, so one rollout late."""

    # What the agent sees
    flicker: float | None = None
    """Probability that an observation is zeroed. By default the environment's own, usually 0."""
    flicker_rewards: bool = False
    """A zeroed observation also hides its reward from the filter. Returns use the true reward."""
    clip_rewards: bool = False
    """Learn from the sign of the reward, which the model then treats as one of three classes."""
    normalize_observations: bool = True
    """Standardise real-valued observations by their running mean and deviation."""
    episode_limit: int | None = None
    """Truncate episodes at this length. By default the environment's own limit, or 2,000 if it has none."""
    stagger: int = 200
    """Restart each environment once within this many steps, so that their episodes fall out of phase."""

    # The belief
    belief: str = "particlerl.beliefs:ParticleFilter"
    """A subclass of particlerl.beliefs.Belief, as module:Class."""
    belief_kwargs: JsonObject = field(default_factory=dict)
    """Keyword arguments of a belief of your own."""
    particles: int = 8
    """K, the number of particles."""
    resampling: Literal["systematic", "stratified", "multinomial", "residual"] = "systematic"
    """How ancestors are drawn."""
    soft_resampling: float = 0.9
    """DPFRL draws ancestors from this share of the weights and the rest of a uniform law."""
    reward_in_filter: bool = True
    """Feed rewards to the belief, and weigh particles by the reward's likelihood."""
    prior_in_weights: bool = False
    """Weigh particles by the prior policy's probability of the action taken."""
    summary: Literal["mixture", "gru", "moments"] = "mixture"
    """Mix one policy per particle, or summarise the particles first, as DVRL (gru) or DPFRL (moments)."""
    moment_function: Literal["exp", "relu"] = "exp"
    """The function under the mean in the moments summary: exp in DPFRL's paper, relu in its code."""
    frames: int = 1
    """Observations that dqn sees at once."""

    # Sizes
    hidden_size: int = 64
    """Width of the recurrent state h."""
    latent_size: int = 4
    """Width of the stochastic state z."""
    latent_layer_size: int = 16
    """Width of the hidden layers of the proposal and the transition, and of the code of z."""
    layer_size: int = 64
    """Width of the layers that encode and decode vectors and rewards."""
    action_layer_size: int = 32
    """Width of the codes of the action and the reward."""
    decoder_layers: int = 1
    """Hidden layers in the models of vector observations and rewards."""
    head_size: int = 160
    """Width of the hidden layer of the policy and the value (vrm has two); 0 makes them linear."""
    batch_norm: bool = False
    """Batch normalisation where DVRL has it, with the statistics of each time step."""
    min_std: float = 0.1
    """Floor on the deviation of the Gaussian models of observations and (standardised) rewards."""

    # The learner
    algorithm: Literal["ppo", "a2c"] = "ppo"
    """The policy loss: PPO's clipped ratio, or the plain policy gradient."""
    num_envs: int = 64
    """Environments stepped together, in each process under torchrun."""
    rollout: int = 16
    """Steps of each environment between updates."""
    history: int = 0
    """Steps before the rollout that are replayed, so that gradients reach back through them."""
    epochs: int = 3
    """Passes over each rollout."""
    minibatches: int = 4
    """Groups of environments, and so optimiser steps, in each pass."""
    discount: float = 0.97
    """The discount of future rewards. A tabular task brings its own default."""
    advantage: Literal["gae", "average"] = "gae"
    """Generalised advantage estimation, or the paper's plain average over all horizons."""
    gae_lambda: float = 0.85
    """GAE's decay; 1 gives the n-step return."""
    initial_std: float = 1.0
    """Deviation of a Gaussian policy before training, in half-widths of the action's range."""
    clip_range: float = 0.2
    """PPO's bound on the change of an action's probability."""
    normalize_returns: bool = True
    """Rescale advantages and value targets, so that the scale of rewards does not matter."""
    value_coef: float = 0.5
    """Weight of the value loss."""
    entropy_coef: float = 0.005
    """Weight of the entropy bonus. vrm starts from it, and tunes it."""
    elbo_coef: float = 0.3
    """Weight of the SMC bound; 0 is the "no ELBO" ablation."""
    kl_coef: float = 0.01
    """Weight of the KL divergence from the prior policy."""
    prior: Literal["tracking", "uniform", "none"] = "tracking"
    """The prior policy: a slow copy of the policy, the uniform law (maximum entropy), or no KL term."""
    prior_rate: float = 0.01
    """Share of the policy mixed into the tracking prior after each optimiser step."""
    joint_optimization: bool = True
    """Let the gradients of the policy and the value into the belief."""
    optimizer: Literal["muon", "adam", "rmsprop"] = "muon"
    """muon takes the hidden matrices, and leaves the other parameters to Adam."""
    learning_rate: float = 3e-3
    """The optimiser's step size."""
    anneal: bool = True
    """Lower the learning rate linearly to 0 over the run."""
    max_grad_norm: float = 0.5
    """Gradients are scaled down to this norm."""

    # Learning from a replay buffer
    replay_size: int = 100_000
    """Steps that the buffer holds."""
    warmup: int = 1000
    """Steps of random actions before the first update."""
    updates: int = 8
    """Optimiser steps after each rollout."""
    batch_size: int = 64
    """Windows in each update."""
    window: int = 1
    """Consecutive steps of one episode that a window learns from."""
    burn_in: int = 0
    """Steps before a window that set its first state, without gradients."""
    target_period: int = 2000
    """Steps between copies of the Q-network into its target."""
    final_epsilon: float = 0.05
    """The probability of a random action falls linearly from 1 to this."""
    exploration_steps: int | None = None
    """The length of that fall, in steps. By default a third of the run."""
    td_lambda: float = 0.0
    """The share of a Q-target that comes from the next one in its window; 0 is one-step Q-learning."""
    td_loss: Literal["squared", "huber"] = "squared"
    """The loss of a TD error. Huber's, as published, discounts rare large rewards."""
    target_rate: float = 0.005
    """Share of vrm's critics mixed into their targets after each optimiser step."""
    pretraining: int = 1000
    """Updates of vrm's model after the warm-up, before its first impression is frozen."""
    model_updates: int = 1
    """Updates of vrm's model after each rollout."""
    model_learning_rate: float = 3e-3
    """The step size for vrm's model."""

    # Records
    log_steps: int = 2048
    """Steps between lines of metrics.jsonl."""
    checkpoint_seconds: float = 30.0
    """Seconds between checkpoints."""

    def check(self) -> Self:
        """Raise a `UsageError` that names the first flag with an impossible value."""
        for name, hint in get_type_hints(Config).items():
            value = getattr(self, name)
            if get_origin(hint) is Literal and value not in get_args(hint):
                raise UsageError(f"{flag(name)} must be one of {', '.join(get_args(hint))}, not {value!r}")
            if get_origin(hint) is dict and not isinstance(value, dict):
                raise UsageError(f"{flag(name)} must be a JSON object, not {value!r}")
            if hint in (int, float, int | None, float | None) and value is not None:
                _check_number(name, value, whole=hint in (int, int | None))
        if self.num_envs < self.minibatches * (2 if self.batch_norm else 1):
            need = "two environments with --batch-norm" if self.batch_norm else "an environment"
            raise UsageError(f"each of the {self.minibatches} --minibatches needs {need}: raise --num-envs")
        if self.prior_in_weights and self.summary != "mixture":
            raise UsageError(
                f"--summary {self.summary} has no policy per particle: add --no-prior-in-weights"
            )
        if self.overlap and self.algorithm != "ppo":
            raise UsageError(
                "--overlap learns from an older policy's actions: use --algorithm ppo, or --no-overlap"
            )
        return self


_FRACTIONS = {
    "flicker",
    "soft_resampling",
    "discount",
    "gae_lambda",
    "prior_rate",
    "final_epsilon",
    "target_rate",
    "td_lambda",
}
_MAY_BE_ZERO = {
    "seed",
    "threads",
    "stagger",
    "head_size",
    "history",
    "checkpoint_seconds",
    "warmup",
    "burn_in",
}


def _check_number(name: str, value: Any, *, whole: bool) -> None:
    if not isinstance(value, int if whole else int | float) or not -math.inf < value < math.inf:
        raise UsageError(f"{flag(name)} must be a {'whole' if whole else 'finite'} number, not {value!r}")
    if whole and value >= 2**63:
        valid, wanted = False, "below 2^63"
    elif name in _FRACTIONS:
        valid, wanted = 0 <= value <= 1, "between 0 and 1"
    elif name in _MAY_BE_ZERO or name.endswith("_coef"):
        valid, wanted = value >= 0, "at least 0"
    else:
        valid, wanted = value > 0, "positive"
    if not valid:
        raise UsageError(f"{flag(name)} must be {wanted}, not {value}")


def flag(name: str) -> str:
    """The command-line spelling of a field."""
    return "--" + name.replace("_", "-")
