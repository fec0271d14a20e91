"""Hooks for MkDocs: pages from the README, the changelog and the examples, and the tables of settings."""

import html
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

from particlerl.agents import AGENTS
from particlerl.agents.settings import Flags
from particlerl.config import Setting, Task, flag

ROOT = Path(__file__).parents[1]
CASES = {
    "On pixels": ("default", Task(pixels=True)),
    "On Atari": ("default", Task(pixels=True, atari=True)),
    "`--preset paper`": ("paper", Task()),
    "`--preset paper` on Atari": ("paper", Task(pixels=True, atari=True)),
    "`--preset wide`": ("wide", Task()),
}


def on_files(files: Files, config: Any) -> Files:
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    pages = {
        "index.md": readme.replace("](docs/", "](").replace("](CHANGELOG.md", "](changelog.md"),
        "changelog.md": (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"),
        "LICENSE": (ROOT / "LICENSE").read_text(encoding="utf-8"),
    }
    for path in ROOT.glob("examples/*.py"):
        pages[f"examples/{path.stem}.md"] = f"# {path.name}\n\n```python\n{path.read_text(encoding='utf-8')}```\n"
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    markdown = re.sub(r"\]\((?:\.\./)?examples/(\w+)\.py\)", r"](examples/\1.md)", markdown)
    return markdown.replace("<!-- flags -->", flag_tables()).replace("<!-- defaults -->", default_tables())


def flag_tables() -> str:
    """A table for each part, in which a flag stands under the first part that has it."""
    flags = [Flags({"agent": agent}) for agent in AGENTS]
    parts: dict[str | None, dict[str, Setting]] = defaultdict(dict)
    seen = set()
    for part, settings in (item for each in flags for item in each.parts.items()):
        parts[part.__doc__] |= {name: x for name, x in settings.items() if (name, x.help) not in seen}
        seen |= {(name, x.help) for name, x in settings.items()}

    def row(setting: Setting) -> list[str]:
        agents = [x.agent for x in flags if setting.name in x.table and x.table[setting.name].help == setting.help]
        choices = f" One of {', '.join(map(code, setting.choices))}." if setting.choices else ""
        needs = f" It needs {setting.when.text}." if setting.when else ""
        who = "All" if len(agents) == len(flags) else ", ".join(agents)
        return [code(flag(setting.name)), code(setting.default), html.escape(setting.help + needs) + choices, who]

    head = ["Flag", "Default", "Meaning", "Agents"]
    return "\n".join(f"### {title}\n\n{table(head, list(map(row, x.values())))}" for title, x in parts.items() if x)


def default_tables() -> str:
    """For each agent, the settings that differ from their parts' defaults in some case."""
    sections = []
    for agent in AGENTS:
        flags = Flags({"agent": agent})
        usual, *others = [flags.implied(*case) for case in (("default", Task()), *CASES.values())]
        rows = [
            [code(flag(name)), code(value), *("" if x[name] == value else code(x[name]) for x in others)]
            for name, value in usual.items()
            if name not in ("agent", "preset", "belief")
            and any(x[name] != flags.table[name].default for x in (usual, *others))
        ]
        sections.append(f"### {agent}\n\n{table(['Flag', 'On vectors', *CASES], rows)}")
    return "\n".join(sections)


def code(value: Any) -> str:
    return f"`{('on' if value else 'off') if isinstance(value, bool) else value}`" if value != "" else ""


def table(head: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(x.replace('|', '&#124;') for x in row)} |\n" for row in (head, ["---"] * len(head), *rows))
