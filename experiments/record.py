"""The summaries of finished runs, in a file that is kept with the code."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

Results = dict[str, dict[str, float]]


def read(record: Path) -> Results:
    return json.loads(record.read_text()) if record.exists() else {}


def complete(
    record: Path,
    plan: Callable[[Results], Iterable[Any]],
    measure: Callable[[Any, Path], dict[str, float]],
    out: Path,
    only: Iterable[str],
) -> None:
    """Measure each run of the plan that matches a pattern and is not on record, in a folder under `out`.

    The plan may follow from the results so far. Several processes that do this at once share the runs.
    """
    out.mkdir(parents=True, exist_ok=True)
    for pattern in only:
        for run in plan(results := read(record)):
            folder = out / re.sub(r"\W+", "-", name := str(run))
            with suppress(Timeout), FileLock(f"{folder}.lock", blocking=False):
                if re.search(pattern, name) and name not in read(record):
                    _add(record, name, measure(run, folder), out / "record.lock")
            results |= read(record)


def _add(record: Path, name: str, figures: dict[str, float], lock: Path) -> None:
    with FileLock(lock):
        results = read(record) | {name: {key: round(x, 3) for key, x in figures.items()}}
        lines = [f"  {json.dumps(key)}: {json.dumps(x)}" for key, x in sorted(results.items())]
        (partial := record.with_suffix(".partial")).write_text("{\n" + ",\n".join(lines) + "\n}\n")
        partial.replace(record)


def table(*rows: list[str]) -> str:
    """In Markdown, with the first row as its head."""
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])
