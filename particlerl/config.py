"""Settings. Each part of an agent declares its own, and a `Config` holds those of one run, flat."""

import json
import math
import sys
from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields
from functools import cache
from types import NoneType, SimpleNamespace, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    NoReturn,
    TypeVar,
    Union,
    dataclass_transform,
    get_args,
    get_origin,
    get_type_hints,
)

import numpy as np

TRUSTED_PACKAGES = ("particlerl", "ale_py", "popgym")
PASSED: dict[str, Any] = {}
"""Classes and functions that were passed from Python, by their names in settings, which may lead nowhere."""


class UsageError(ValueError):
    """A setting, environment or run folder that cannot be used. The commands print it without a traceback."""


class Task(NamedTuple):
    """What settings depend on in an environment. Under these defaults, every setting has an effect."""

    pixels: bool = False
    atari: bool = False
    vector: bool = True  # some observation is no image
    real: bool = True  # and has real values
    continuous: bool = True  # of the actions
    flicker: bool = True
    copies: bool = True  # its environments are stepped one by one, and not as arrays
    discount: float | None = None  # if the task has its own


class When(NamedTuple):
    """A condition, in words and as a test."""

    text: str
    holds: Callable[[Any], Any]


Count = Annotated[int, When("positive", lambda x: x > 0)]
Natural = Annotated[int, When("at least 0", lambda x: x >= 0)]
Positive = Annotated[float, When("positive", lambda x: x > 0)]
Weight = Annotated[float, When("at least 0", lambda x: x >= 0)]
Fraction = Annotated[float, When("between 0 and 1", lambda x: 0 <= x <= 1)]


def setting(default: Any, help: str, *, when: When | None = None, trait: str | None = None) -> Any:
    """A field of `Settings`. Runs that were saved without it get `default`.

    It has an effect only `when` a test holds, which is given the run's `Config` with its `task` and its
    `belief_class`. It does not exist under a belief whose class `lacks` the `trait`.

    Its annotation is `bool`, `int`, `float`, `str`, `dict`, a `Literal`, or one of the checked numbers
    `Count` (from 1), `Natural` (from 0), `Positive`, `Weight` (from 0) and `Fraction`.
    """
    metadata = {"help": help, "when": when, "trait": trait}
    if isinstance(default, dict | list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def equals(name: str, value: str) -> When:
    return When(f"{flag(name)} {value}", lambda config: config.get(name) == value)


def flag(name: str) -> str:
    """The command-line spelling of a setting."""
    return "--" + name.replace("_", "-")


class Setting(NamedTuple):
    """A field of `Settings`, with its annotation taken apart."""

    name: str
    default: Any
    kind: Any  # bool, int, float, str, dict or a list of str; any other type goes unchecked
    optional: bool
    choices: tuple[Any, ...]
    bounds: When | None
    help: str = ""
    when: When | None = None
    trait: str | None = None

    def checked(self, value: Any) -> Any:
        """`value` as the plain Python type that `config.json` holds, or a `UsageError` that says why not."""
        value = value.item() if isinstance(value, np.generic) else value
        if value is None and self.optional:
            return None
        if self.choices and value not in self.choices:
            self._refuse(f"one of {', '.join(map(str, self.choices))}", value)
        if self.kind is bool:
            return bool(value) if value in (False, True) else self._refuse("True or False", value)
        if self.kind in (int, float):
            return self._number(value)
        if self.kind in (str, dict) and not isinstance(value, self.kind):
            self._refuse("text" if self.kind is str else "a JSON object", value)
        if self.kind is list and not (isinstance(value, list) and all(isinstance(x, str) for x in value)):
            self._refuse("a list of names", value)
        try:
            to_json(value)
        except (TypeError, ValueError) as error:
            raise UsageError(f"{flag(self.name)} must be JSON, to be saved with the run: {error}") from error
        return value

    def _number(self, value: Any) -> float:
        finite = (
            isinstance(value, int | float) and not isinstance(value, bool) and -math.inf < value < math.inf
        )
        if not finite or (self.kind is int and value % 1):
            self._refuse(f"a {'whole' if self.kind is int else 'finite'} number", value)
        if self.kind is int and value >= 2**63:
            self._refuse("below 2^63", value)
        if self.bounds and not self.bounds.holds(value):
            self._refuse(self.bounds.text, value)
        return self.kind(value)

    def _refuse(self, wanted: str, value: Any) -> NoReturn:
        raise UsageError(f"{flag(self.name)} must be {wanted}, not {value!r}")


@dataclass_transform(frozen_default=True, kw_only_default=True)
@dataclass(frozen=True)
class Settings:
    """The settings of one part. A subclass is a frozen dataclass, whose docstring heads its flags."""

    def __init_subclass__(cls) -> None:
        dataclass(cls, frozen=True, kw_only=True)

    def check(self, config: "Config") -> None:
        """Raise a `UsageError` if these settings cannot go with each other, or with the rest of `config`."""


@cache
def describe(part: type[Settings]) -> dict[str, Setting]:
    hints, table = get_type_hints(part, include_extras=True), {}
    for entry in fields(part):
        hint, optional, bounds, choices = hints[entry.name], False, None, ()
        if get_origin(hint) in (Union, UnionType) and get_args(hint)[1:] == (NoneType,):
            hint, optional = get_args(hint)[0], True
        if get_origin(hint) is Annotated:
            hint, bounds = get_args(hint)
        if get_origin(hint) is Literal:
            hint, choices = type(get_args(hint)[0]), get_args(hint)
        default = entry.default if entry.default_factory is MISSING else entry.default_factory()
        kind = get_origin(hint) or hint
        table[entry.name] = Setting(entry.name, default, kind, optional, choices, bounds, **entry.metadata)
    return table


Part = TypeVar("Part", bound=Settings)


class Config(SimpleNamespace):
    """The settings of one run, as read-only attributes: those of its agent's parts, and no others."""

    def of(self, part: type[Part]) -> Part:
        """One part's settings. Those that this run lacks have their defaults."""
        return part(**{x.name: vars(self)[x.name] for x in fields(part) if x.name in vars(self)})

    def get(self, name: str, default: Any = None) -> Any:
        return vars(self).get(name, default)

    def replace(self, **changes: Any) -> "Config":
        return Config(**vars(self) | changes)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"a Config cannot change: use replace({name}=...)")


def to_json(value: Any) -> Any:
    """`value` as it will be read back: tuples and arrays become lists, and NumPy's numbers Python's."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple):
        return list(map(to_json, value))
    if not isinstance(value, dict):
        return json.loads(json.dumps(value))
    if other := [key for key in value if not isinstance(key, str)]:
        raise TypeError(f"the key {other[0]!r} would be read back as text")
    return {key: to_json(entry) for key, entry in value.items()}


def require_trust(module: str, setting: str) -> None:
    """Refuse a module that only a run folder names, since importing it would run a stranger's code."""
    if module and module.partition(".")[0] not in TRUSTED_PACKAGES and module not in sys.modules:
        raise UsageError(
            f"the run's {flag(setting)} would import the module {module}, and so run its code: if you trust "
            f"it, pass --trust (trust=True in Python), or give {flag(setting)} again"
        )
