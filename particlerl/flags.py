"""The command line of `train`, made from the settings of an agent's parts."""

import argparse
import json
import pkgutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from particlerl.agents.settings import AgentSettings, Flags, every_setting
from particlerl.config import Config, Setting, Task, UsageError, flag
from particlerl.envs.make import env_name, probe
from particlerl.envs.wrappers import wrapper_names

_CHOOSING = ("agent", "preset", "belief", "env", "env_kwargs", "wrapper")  # other flags depend on them


class _Parser(argparse.ArgumentParser):
    """Gives only the flags that were typed, since no other may override a preset or a saved run."""

    def __init__(self, **options: Any) -> None:
        super().__init__(
            "python -m particlerl.train",
            "%(prog)s [--FLAG VALUE ...]",
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
            add_help=False,
            **options,
        )
        folder = self.add_argument_group("The command")
        switch = argparse.BooleanOptionalAction
        folder.add_argument("--out", type=Path, metavar="DIR", help="By default a new one under runs/.")
        folder.add_argument("--resume", action=switch, help="Start the run in --out, or continue it.")
        folder.add_argument("--trust", action=switch, help="Import the modules that a saved run names.")
        folder.add_argument("--progress", action=switch, help="Show a progress bar. (default: on)")
        add = folder.add_argument
        add("--callback", type=_function, metavar="MODULE:NAME", help="f(metrics, agent), after each line.")
        add("--seeds", type=int, nargs="+", metavar="N", help="Train these side by side, in DIR/seed-N.")
        add("--jobs", type=int, metavar="N", help="Seeds that train at once. By default all cores are used.")

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def parse(words: list[str]) -> dict[str, Any]:
    """The keywords of `train`. With --help it prints the flags of the agent that `words` name, and exits."""
    known = every_setting()
    words = [_dashed(word) for word in words]
    chosen = _typed([known[name] for name in _CHOOSING], words)[0]
    flags = Flags(chosen)
    if {"-h", "--help"} & set(words):
        print(_help(flags, flags.checked({name: chosen[name] for name in _CHOOSING if name in chosen})))
        raise SystemExit(0)
    given, rest = _typed((known | flags.table).values(), words)
    if rest and rest[0].startswith("-"):
        flags.checked({rest[0].partition("=")[0].lstrip("-").replace("-", "_"): None})  # names a likely flag
    if rest:
        raise UsageError(f"{rest[0]!r} belongs to no flag")
    return given


def _function(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot import {name!r} (write module:name): {error}") from error


def _dashed(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def _typed(settings: Iterable[Setting], words: list[str]) -> tuple[dict[str, Any], list[str]]:
    parser = _Parser()
    for setting in settings:
        _add(parser, setting)
    given, rest = parser.parse_known_args(words)
    return vars(given), rest


def _add(group: Any, setting: Setting, help: str | None = None) -> None:
    def read(word: str) -> Any:
        """A word that is no value of the setting's kind stays text, which its check then refuses."""
        if setting.optional and word == "None":
            return None
        readers: dict[Any, Any] = {str: [], int: [int, float], float: [float]}
        for reader in readers.get(setting.kind, [json.loads]):
            with suppress(ValueError):
                return reader(word)
        return word

    if setting.kind is bool:
        group.add_argument(flag(setting.name), action=argparse.BooleanOptionalAction, help=help)
    elif setting.kind is list:
        group.add_argument(flag(setting.name), action="extend", nargs="+", metavar="TEXT", help=help)
    else:
        kind = {int: "N", float: "X", str: "TEXT"}.get(setting.kind, "JSON")
        shown = f"{{{','.join(map(str, setting.choices))}}}" if setting.choices else kind
        group.add_argument(flag(setting.name), type=read, metavar=shown, help=help)


def _help(flags: Flags, chosen: dict[str, Any]) -> str:
    task, preset = Task(), chosen.get("preset", AgentSettings.preset)
    if "env" in chosen:
        wrapper_names(chosen.get("wrapper"))
        task = probe(Config(**chosen), env_name(chosen["env"]))
    defaults = flags.implied(preset, task)
    parser = _Parser(
        description=f"Train an agent on a partially observable task. These are the flags of {flags.agent}, "
        f"with its defaults under the preset {preset!r} on {chosen.get('env', 'vectors')}. Give --agent, "
        "--preset, --belief or --env beside --help to see others."
    )
    for part, settings in flags.parts.items():
        group = parser.add_argument_group(part.__doc__)
        for name in [name for name in settings if name in defaults]:
            default = defaults.pop(name)
            needs = ", or ".join(dict.fromkeys(need.text for need in flags.needs(name)))
            shown = ("on" if default else "off") if isinstance(default, bool) else default
            text = f"{settings[name].help} {f'Needs {needs}. ' if needs else ''}(default: {shown})"
            _add(group, settings[name], text.replace("%", "%%"))
    return parser.format_help()
