"""Builds the manual as a site in site/, and fails on a broken link or reference.

Its pages are docs/, the README, the changelog and the examples. The tables of settings are filled in here.
"""

import html
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from particlerl.agents import AGENTS
from particlerl.agents.settings import Flags
from particlerl.config import Setting, Task, flag

ROOT = Path(__file__).parents[1]
PAGES = ROOT / "build" / "manual"  # `docs_dir` in mkdocs.yml
CASES = {
    "On pixels": ("default", Task(pixels=True)),
    "On Atari": ("default", Task(pixels=True, atari=True)),
    "`--preset paper`": ("paper", Task()),
    "`--preset paper` on Atari": ("paper", Task(pixels=True, atari=True)),
    "`--preset wide`": ("wide", Task()),
}


def main() -> None:
    shutil.rmtree(PAGES, ignore_errors=True)
    shutil.copytree(ROOT / "docs", PAGES)
    write("LICENSE.md", listing(ROOT / "LICENSE", "text"))
    (PAGES / "examples").mkdir()
    for path in ROOT.glob("examples/*.py"):
        write(f"examples/{path.stem}.md", listing(path, "python"))
    sources = {"index.md": ROOT / "README.md", "CHANGELOG.md": ROOT / "CHANGELOG.md"}
    for name, path in (sources | {path.name: path for path in ROOT.glob("docs/*.md")}).items():
        text = (
            path.read_text(encoding="utf-8").replace("](docs/", "](").replace("](LICENSE)", "](LICENSE.md)")
        )
        write(name, re.sub(r"\]\((?:\.\./)?examples/(\w+)\.py\)", r"](examples/\1.md)", text))
    settings = (ROOT / "docs/reference/settings.md").read_text(encoding="utf-8")
    settings = settings.replace("<!-- flags -->", flag_tables()).replace(
        "<!-- defaults -->", default_tables()
    )
    write("reference/settings.md", settings)
    sys.exit(subprocess.call([sys.executable, "-m", "zensical", "build", "--clean", "--strict"], cwd=ROOT))


def write(name: str, text: str) -> None:
    (PAGES / name).write_text(text, encoding="utf-8")


def listing(path: Path, language: str) -> str:
    return f"# {path.name}\n\n```{language}\n{path.read_text(encoding='utf-8')}```\n"


def flag_tables() -> str:
    """A table for each part, in which a flag stands under the first part that has it."""
    flags = [Flags({"agent": agent}) for agent in AGENTS]
    parts: dict[str | None, dict[str, Setting]] = defaultdict(dict)
    seen = set()
    for part, settings in (item for each in flags for item in each.parts.items()):
        parts[part.__doc__] |= {name: x for name, x in settings.items() if (name, x.help) not in seen}
        seen |= {(name, x.help) for name, x in settings.items()}

    def row(setting: Setting) -> list[str]:
        agents = [
            x.agent for x in flags if setting.name in x.table and x.table[setting.name].help == setting.help
        ]
        choices = f" One of {', '.join(map(code, setting.choices))}." if setting.choices else ""
        needs = f" It needs {setting.when.text}." if setting.when else ""
        who = "All" if len(agents) == len(flags) else ", ".join(agents)
        return [
            code(flag(setting.name)),
            code(setting.default),
            html.escape(setting.help + needs) + choices,
            who,
        ]

    head = ["Flag", "Default", "Meaning", "Agents"]
    return "\n".join(
        f"### {title}\n\n{table(head, list(map(row, x.values())))}" for title, x in parts.items() if x
    )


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
    return "".join(
        f"| {' | '.join(x.replace('|', '&#124;') for x in row)} |\n"
        for row in (head, ["---"] * len(head), *rows)
    )


if __name__ == "__main__":
    main()
