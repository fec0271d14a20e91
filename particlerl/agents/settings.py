"""An agent's flags are the settings of its parts. From some of them, or from a saved run, to a `Config`."""

import difflib
import inspect
import pkgutil
from collections.abc import Iterable
from typing import Any, Literal

from particlerl import beliefs
from particlerl.agents.presets import ATARI, Layer
from particlerl.agents.table import AGENTS
from particlerl.beliefs import Belief
from particlerl.config import PASSED, Config, Setting, Settings, Task, UsageError, describe, flag, setting
from particlerl.envs.inputs import InputSettings
from particlerl.envs.make import TaskSettings
from particlerl.run.settings import RunSettings

# What other libraries call our settings.
_OTHER_NAMES = {
    "learning_rate": ("lr", "rate", "step_size"),
    "discount": ("gamma",),
    "steps": ("total_timesteps", "timesteps", "total_steps"),
    "rollout": ("n_steps", "num_steps", "train_freq"),
    "entropy_coef": ("ent_coef",),
    "value_coef": ("vf_coef",),
    "replay_size": ("buffer_size",),
    "warmup": ("learning_starts",),
    "updates": ("gradient_steps",),
    "target_rate": ("tau",),
    "particles": ("k",),
    "eval_every": ("eval_freq",),
    "wrapper": ("env_wrapper", "wrapper_class"),
}


class AgentSettings(Settings):
    """The agent"""

    agent: str = setting("joint", f"One of {', '.join(AGENTS)}. With --help, it shows that agent's flags.")
    preset: Literal["default", "paper", "wide"] = setting(
        "default", "The tuned settings, the published ones, or many environments in bfloat16 for a GPU."
    )
    belief: str = setting("", "A subclass of particlerl.beliefs.Belief, as module:Class.")
    belief_kwargs: dict[str, Any] = setting({}, "Keyword arguments of a belief of your own.")


def belief_name(belief: Any) -> Any:
    """A class's name as module:Class, which `belief_class` then finds. Anything else is left as it is."""
    if not isinstance(belief, type):
        return belief
    ours = getattr(beliefs, belief.__name__, None) is belief
    name = f"{beliefs.__name__ if ours else belief.__module__}:{belief.__qualname__}"
    PASSED[name] = belief
    return name


def belief_class(name: str) -> type[Belief]:
    """It imports the module that `name` names."""
    try:
        belief = PASSED.get(name) or pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UsageError(f"cannot import the belief {name!r} (write module:Class): {error}") from error
    if not (isinstance(belief, type) and issubclass(belief, Belief)):
        raise UsageError(f"{name} is not a subclass of particlerl.beliefs.Belief")
    if inspect.isabstract(belief):
        raise UsageError(f"{name} must define {' and '.join(sorted(belief.__abstractmethods__))}")
    return belief


class Flags:
    """The settings of the agent and the belief that `given` names, by part."""

    def __init__(self, given: Layer) -> None:
        self.agent = given.get("agent", AgentSettings.agent)
        if not isinstance(self.agent, str) or self.agent not in AGENTS:
            raise UsageError(f"--agent must be one of {', '.join(AGENTS)}, not {self.agent!r}")
        self.recipe = AGENTS[self.agent]
        self.belief_name = belief_name(given.get("belief", f"{beliefs.__name__}:{self.recipe.belief}"))
        self.belief = belief_class(self.belief_name)
        lacks = self.belief.promise("lacks")
        parts = AgentSettings, TaskSettings, RunSettings, InputSettings, *_belief_parts(self.belief)
        self.parts = {
            part: {name: entry for name, entry in describe(part).items() if entry.trait not in lacks}
            for part in (*parts, *self.recipe.learner.parts)
        }
        # Parts may share a setting. The first one describes it.
        self.table = {name: entry for part in reversed(self.parts.values()) for name, entry in part.items()}

    def checked(self, given: Layer) -> Layer:
        """`given` in plain types, or an error if one is not this agent's or has an impossible value."""
        if foreign := [name for name in given if name not in self.table]:
            known = every_setting()
            if unknown := [name for name in foreign if name not in known]:
                raise UsageError(f"there is no {flag(unknown[0])}{self._suggestion(unknown[0])}")
            own = "" if self.belief_name.endswith(f":{self.recipe.belief}") else f" with {self.belief_name}"
            raise UsageError(f"{self.agent}{own} does not use {', '.join(map(flag, foreign))}")
        given = given | ({"belief": self.belief_name} if "belief" in given else {})
        return {name: self.table[name].checked(value) for name, value in given.items()}

    def implied(self, preset: str, task: Task) -> Layer:
        """All settings. Later layers win: the parts' defaults, the agent's, the task's, the preset's."""
        family = self.recipe.family
        layers = family.base | self.recipe.own | (family.pixels if task.pixels else {})
        layers |= ATARI if task.atari else {}
        if preset == "paper":
            layers |= family.paper | (family.paper_pixels if task.pixels else {}) | self.recipe.paper
        elif preset == "wide":
            layers |= family.wide
        layers |= {} if task.discount is None else {"discount": task.discount}
        return self.whole(layers | {"agent": self.agent, "preset": preset, "belief": self.belief_name})

    def whole(self, values: Layer) -> Layer:
        """This agent's among `values`, and its parts' defaults for the rest."""
        return {name: values.get(name, self.table[name].default) for x in self.parts.values() for name in x}

    def config(self, values: Layer) -> Config:
        config = Config(**values)
        for part in self.parts:
            config.of(part).check(config)
        return config

    def needs(self, name: str) -> list[Any]:
        """The conditions of which one must hold for a setting to have an effect, if it has any."""
        conditions = [part[name].when for part in self.parts.values() if name in part]
        return conditions if all(conditions) else []

    def require_effect(self, names: Iterable[str], config: Config, task: Task) -> None:
        """Refuse a value that would change nothing on this `task`."""
        context = config.replace(task=task, belief_class=self.belief)
        for name in names:
            if (needs := self.needs(name)) and not any(need.holds(context) for need in needs):
                wanted = ", or ".join(dict.fromkeys(need.text for need in needs))
                raise UsageError(f"{flag(name)} would change nothing here: it needs {wanted}")

    def _suggestion(self, name: str) -> str:
        names = {name: name for name in self.table}
        names |= {other: own for own, others in _OTHER_NAMES.items() if own in names for other in others}
        close = difflib.get_close_matches(name.lower(), names, 1)
        return f": did you mean {flag(names[close[0]])}?" if close else ""


def configure(task: Task = Task(), inherited: Layer | None = None, /, **given: Any) -> Config:  # noqa: B008
    """The `Config` of a new run, whose defaults give way to `inherited` values.

    A setting that would change nothing on this `task` is an error.
    """
    flags = Flags(chosen := (inherited or {}) | given)
    given = flags.checked(given)
    implied = flags.whole(flags.implied(chosen.get("preset", AgentSettings.preset), task) | (inherited or {}))
    changed = [name for name, value in given.items() if value != implied[name]]
    flags.require_effect(changed, Config(**implied | given), task)
    return flags.config(implied | given)


def reopen(saved: Config) -> Config:
    """The `Config` of a saved run, which may lack newer settings, and hold some that it never read."""
    flags = Flags(vars(saved))
    return flags.config(flags.checked(flags.whole(vars(saved))))


def every_setting() -> dict[str, Setting]:
    """Those of all built-in agents."""
    return {name: entry for agent in AGENTS for name, entry in Flags({"agent": agent}).table.items()}


def _belief_parts(belief: type[Belief]) -> Iterable[type[Settings]]:
    if own := belief.promise("settings_class"):
        return [own]
    classes = belief, *(getattr(beliefs, recipe.belief) for recipe in AGENTS.values())
    return [x.settings_class for x in classes if x.settings_class]
