"""The settings that belong to a run, whatever its agent."""

from particlerl.config import Count, Natural, Settings, Weight, When, setting

MACHINE_SETTINGS = ("device", "threads", "cuda_graphs", "workers")
"""They may differ between the processes of a run."""
FREE_SETTINGS = (*MACHINE_SETTINGS, "log_steps", "checkpoint_seconds", "eval_every", "eval_episodes")
"""They leave a run the same run, so they may change when it is resumed."""


class RunSettings(Settings):
    """The run"""

    steps: Count = setting(1_000_000, "Agent steps over all environments, rounded up to a whole rollout.")
    seed: Natural = setting(0, "Seeds the networks, the agent's draws and the environments.")
    device: str = setting("auto", "A torch device; auto is the GPU if there is one.")
    threads: Natural = setting(1, "CPU threads, or 0 for torch's own choice. Small networks use only one.")
    log_steps: Count = setting(2048, "Steps between lines of metrics.jsonl.")
    checkpoint_seconds: Weight = setting(30.0, "Seconds between checkpoints.")
    eval_every: Count | None = setting(
        None, "Steps between evaluations, which log eval_return and keep checkpoint-best.pt."
    )
    eval_episodes: Count = setting(
        32, "Episodes of each evaluation.", when=When("--eval-every", lambda config: config.eval_every)
    )
    init_from: str | None = setting(
        None,
        "A run folder, or its checkpoint-best.pt, whose weights and normalisers this run starts from. Its "
        "settings become the defaults, but for those of this group. In a folder of seeds, the same seed's.",
    )
