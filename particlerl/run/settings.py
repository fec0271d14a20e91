"""The settings that belong to a run, whatever its agent."""

from particlerl.config import Count, Natural, Settings, Weight, setting

MACHINE_SETTINGS = ("device", "threads", "cuda_graphs")
"""They may differ between the processes of a run, and when it is resumed."""


class RunSettings(Settings):
    """The run"""

    steps: Count = setting(1_000_000, "Agent steps over all environments, rounded up to a whole rollout.")
    seed: Natural = setting(0, "Seeds the networks, the agent's draws and the environments.")
    device: str = setting("auto", "A torch device; auto is the GPU if there is one.")
    threads: Natural = setting(1, "CPU threads, or 0 for torch's own choice. Small networks use only one.")
    log_steps: Count = setting(2048, "Steps between lines of metrics.jsonl.")
    checkpoint_seconds: Weight = setting(30.0, "Seconds between checkpoints.")
