"""The settings with which a run starts: anew, from another run's weights, or from its own checkpoint."""

from pathlib import Path
from typing import Any, NamedTuple

from particlerl.agents.agent import trusted
from particlerl.agents.settings import Flags, belief_name, configure, reopen
from particlerl.config import Config, Task, UsageError, describe, flag, to_json
from particlerl.envs.fingerprint import is_from_python
from particlerl.envs.make import MODEL_ENV, EnvSource, TaskSettings, inherited_kwargs, probe
from particlerl.run import distributed
from particlerl.run.folder import BEST, RunFolder
from particlerl.run.settings import FREE_SETTINGS, MACHINE_SETTINGS, RunSettings
from particlerl.spaces import Spaces

Values = dict[str, Any]


class Saved(NamedTuple):
    """What a folder holds of a run."""

    config: Config | None = None  # once it has begun
    step: int = 0
    spaces: Spaces | None = None  # once it has a checkpoint


def saved_run(run: RunFolder) -> Saved:
    config = run.read_config() if run.holds_run() else None
    if not run.checkpoint_file.exists():
        return Saved(config)
    checkpoint = run.read_checkpoint()
    return Saved(config, checkpoint["step"], Spaces.from_dict(checkpoint["agent"]["spaces"]))


def begun(settings: Values, factory: EnvSource | None, trust: bool) -> Config:
    """A new run's settings."""
    inherited = _inherited(settings, factory, trust) if settings.get("init_from") else {}
    settings = Flags(inherited | settings).checked(settings)
    if settings.get("model") and "env" not in inherited | settings:
        settings["env"] = MODEL_ENV
    if inherited and "env_kwargs" in settings:
        settings["env_kwargs"] = inherited["env_kwargs"] | settings["env_kwargs"]
    task = _task(Config(**inherited | settings), factory)
    if task.discount is not None and {"env", "env_kwargs"} & settings.keys():
        inherited.pop("discount", None)
    return configure(task, inherited, **settings)


def continued(saved: Config, settings: Values, factory: EnvSource | None, trust: bool) -> Config:
    """The saved run's settings, with the only changes that leave it the same run."""
    if saved.env == "<python>" and is_from_python(settings.get("env", "")):
        saved = saved.replace(env=settings["env"])  # formats 1 and 2 did not say which
    for name in {"agent", "belief"} & settings.keys():
        _require_same(saved, name, belief_name(settings[name]))
    saved = trusted(saved, settings.get("belief"), trust)
    flags = Flags(vars(saved))
    settings = flags.checked(settings)
    if saved.init_from and "env_kwargs" in settings:  # they were laid over the inherited ones
        settings["env_kwargs"] = saved.env_kwargs | settings["env_kwargs"]
    for name, value in settings.items():
        if name not in FREE_SETTINGS and not (name == "steps" and value > saved.steps):
            _require_same(saved, name, value)
    config = reopen(saved.replace(**settings))
    if changed := [name for name in settings if name in FREE_SETTINGS and settings[name] != saved.get(name)]:
        flags.require_effect(changed, config, _task(config, factory) if "workers" in changed else Task())
    return config


def parent_checkpoint(config: Config) -> Values:
    """The checkpoint that `init_from` names, without its replay buffer."""
    run, best = _parent(config.init_from, config.seed)
    checkpoint = run.read_checkpoint(best)
    checkpoint["learner"].pop("replay", None)
    return checkpoint


def require_one_run(config: Config) -> None:
    """The processes of torchrun must agree on their settings."""
    configs = distributed.gather(config)
    for rank, own in enumerate(configs):
        for name, value in to_json(vars(own)).items():
            if name not in MACHINE_SETTINGS and value != (first := to_json(configs[0].get(name))):
                raise UsageError(f"process {rank} has {flag(name)} {value}, but process 0 has {first}")


def _task(config: Config, factory: EnvSource | None) -> Task:
    return distributed.from_first(Task() if distributed.rank() else probe(config, factory))


def _require_same(saved: Config, name: str, value: Any) -> None:
    if to_json(value) != (before := saved.get(name)):
        edited = name == "env" and is_from_python(value) and is_from_python(before)
        advice = f'. If the task is the same, write {value} as "env" in config.json' if edited else ""
        raise UsageError(f"{flag(name)} {value} conflicts with the saved run, which has {before}{advice}")


def _parent(init_from: str, seed: int) -> tuple[RunFolder, bool]:
    """The run that gives the weights, and whether its best checkpoint does."""
    if (path := Path(init_from)).name in ("checkpoint.pt", BEST):
        return RunFolder(path.parent), path.name == BEST
    run = RunFolder(path)
    return run.of_seed(seed) if run.seeds() else run, False


def _inherited(settings: Values, factory: EnvSource | None, trust: bool) -> Values:
    """The parent's settings, less its seed, length, machine and records. Those that are given win later."""
    parent, _ = _parent(settings["init_from"], settings.get("seed", RunSettings.seed))
    saved = distributed.from_first(Config() if distributed.rank() else parent.read_config())
    task = saved.of(TaskSettings)
    if "env" in settings:
        saved = saved.replace(
            env=settings["env"], env_kwargs=inherited_kwargs(task, factory or settings["env"])
        )
    else:
        saved = saved.replace(env=distributed.from_first(parent.with_own_model(saved).env))
    saved = saved.replace(wrapper=settings.get("wrapper", task.wrapper))
    values = dict(vars(trusted(saved, settings.get("belief"), trust)))
    if any(settings.get(name, values[name]) != values[name] for name in ("agent", "preset")):
        values = {name: values[name] for name in ("agent", "preset", *describe(TaskSettings))}
    for name in "initial_std", *(["entropy_coef"] if saved.agent == "vrm" else []):
        if name in settings and settings[name] != saved.get(name):
            raise UsageError(f"{flag(name)} would change nothing here: --init-from brings the learned value")
    return {name: x for name, x in values.items() if name not in (*describe(RunSettings), *FREE_SETTINGS)}
