"""Names for groups of runs: the settings that tell them apart."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from particlerl.agents.settings import AgentSettings, Flags, reopen
from particlerl.config import Task, UsageError
from particlerl.envs.fingerprint import is_from_python
from particlerl.envs.make import is_pomdp_file
from particlerl.run.folder import RunFolder, runs_in
from particlerl.run.settings import FREE_SETTINGS

Folders = Sequence[str | Path] | str | Path
Values = dict[str, Any]

_NOT_COMPARED = {"seed", *FREE_SETTINGS}


def grouped(folders: Folders) -> dict[str, list[RunFolder]]:
    """The runs by label. Those under one differ only in their seed. It imports nothing that they name."""
    runs = runs_in(folders)
    settings = [_settings(run) for run in runs]
    _name_files(runs, settings)
    _name_functions(settings)
    varying = _varying(settings)
    chosen = [[name for name in _chosen(own) if name in varying] for own in settings]
    drafts = [_label(own, names) for own, names in zip(settings, chosen, strict=True)]
    groups: dict[str, list[RunFolder]] = {}
    for run, own, names, draft in zip(runs, settings, chosen, drafts, strict=True):
        # A choice can pass for another kind of task's default, as unclipped rewards do on Atari.
        alike = [other for other, label in zip(settings, drafts, strict=True) if label == draft]
        groups.setdefault(_label(own, names + _varying(alike)), []).append(run)
    return groups


def renamed(names: list[str], labels: Sequence[str]) -> list[str]:
    """The caller's `labels` in place of these names, if there are any."""
    labels = [labels] if isinstance(labels, str) else list(labels)
    if labels and not (len(labels) == len(set(labels)) == len(names) and all(labels)):
        raise UsageError(f"--labels must give each of these {len(names)} its own name: {'; '.join(names)}")
    return labels or names


def _settings(run: RunFolder) -> Values:
    saved = run.read_config()
    return dict(vars(reopen(saved) if saved.belief.startswith("particlerl.") else saved))


def _name_files(runs: list[RunFolder], settings: list[Values]) -> None:
    """Shorten the paths of `.pomdp` files, and mark the versions of one that changed between runs."""
    on_files = [(run, own) for run, own in zip(runs, settings, strict=True) if is_pomdp_file(own["env"])]
    files = [(own, os.path.abspath(own["env"]), _digest(run.model_of(own["env"]))) for run, own in on_files]
    for own, path, digest in files:
        changed = any(path == other and digest != theirs for _, other, theirs in files)
        shared = os.path.commonpath([os.path.dirname(other) for _, other, _ in files])
        own["env"] = os.path.relpath(path, shared) + (f" ({digest})" if changed else "")


def _name_functions(settings: list[Values]) -> None:
    """Drop a function's digest, unless another function has its name."""
    words = {own["env"]: own["env"].split() for own in settings if is_from_python(own["env"])}
    names = {env: parts[1] for env, parts in words.items() if len(parts) == 3}
    for own in settings:
        if list(names.values()).count(name := names.get(own["env"], "")) == 1:
            own["env"] = f"{name}()"


def _digest(file: Path | None) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()[:8] if file else "gone"


def _varying(settings: list[Values]) -> list[str]:
    """The settings that differ between runs that have them."""
    names = dict.fromkeys(name for own in settings for name in own if name not in _NOT_COMPARED)
    values = {name: [own[name] for own in settings if name in own] for name in names}
    return [name for name in names if any(value != values[name][0] for value in values[name])]


def _label(settings: Values, names: list[str]) -> str:
    shown = (f"{name}={_show(settings[name])}" for name in names if name in settings)
    return ", ".join([settings["agent"], *shown])


def _chosen(settings: Values) -> list[str]:
    """The settings that do not follow from the agent and the preset, on the kind of task that fits best."""
    flags, lists = Flags({"agent": settings["agent"]}), []
    for task in Task(), Task(pixels=True), Task(pixels=True, atari=True):
        implied = flags.implied(settings["preset"], task) | {"preset": AgentSettings.preset}
        lists.append([name for name, value in implied.items() if settings.get(name, value) != value])
    return min(lists, key=len)


def _show(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
