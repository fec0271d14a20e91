"""A run folder: `config.json`, `checkpoint.pt`, `metrics.jsonl` and `tensorboard/`."""

import json
import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import torch
from filelock import FileLock, Timeout

from particlerl.config import Config, UsageError

# Raise it with any change to the fields of Config or the keys of a checkpoint, and convert older
# folders as they are read: tests/rl/format-1 must keep opening.
FORMAT = 1


class RunFolder:
    """Reading needs no lock, since whole files are replaced atomically. Writing needs `locked`."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config_file = self.path / "config.json"
        self.checkpoint_file = self.path / "checkpoint.pt"
        self.metrics_file = self.path / "metrics.jsonl"

    def holds_run(self) -> bool:
        return any(file.exists() for file in (self.config_file, self.checkpoint_file, self.metrics_file))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder and be its only writer. The lock dies with the process."""
        lock = FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            raise UsageError(f"another process is training in {self.path}") from None
        except OSError as error:
            raise UsageError(f"cannot write to {self.path}: {error}") from error
        try:
            yield
        finally:
            lock.release()

    def read_config(self) -> Config:
        try:
            saved = json.loads(self.config_file.read_bytes())
            _check_format(saved, self.config_file)
            return Config(**{name: value for name, value in saved.items() if name != "format"}).check()
        except (OSError, json.JSONDecodeError, TypeError) as error:
            raise UsageError(f"cannot read a run from {self.config_file}: {error}") from error

    def write_config(self, config: Config) -> None:
        try:
            text = json.dumps({"format": FORMAT, **asdict(config)}, indent=2) + "\n"
        except TypeError as error:
            raise UsageError(f"env_kwargs and belief_kwargs must be JSON: {error}") from error
        _replace(self.config_file, lambda file: file.write(text.encode()))

    def read_checkpoint(self) -> dict[str, Any]:
        try:
            checkpoint = torch.load(self.checkpoint_file, map_location="cpu", weights_only=True)
        except (OSError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
            raise UsageError(f"cannot read {self.checkpoint_file}: {error}") from error
        _check_format(checkpoint, self.checkpoint_file)
        return checkpoint

    def write_checkpoint(self, state: dict[str, Any]) -> None:
        _replace(self.checkpoint_file, lambda file: torch.save({"format": FORMAT, **state}, file))

    def read_metrics(self) -> list[dict[str, float]]:
        """Every whole line. A live or killed run may end in half a line."""
        try:
            lines = self.metrics_file.read_text(encoding="utf-8").split("\n")[:-1]
            return [json.loads(line) for line in lines if line.strip()]
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot read {self.metrics_file}: {error}") from error

    @contextmanager
    def metrics_writer(self, step: int) -> Iterator[Callable[[dict[str, float]], None]]:
        """A function that logs a line, after dropping whatever was logged later than `step`."""
        from torch.utils.tensorboard import SummaryWriter  # a second to import, which readers need not pay

        kept = (
            [line for line in self.read_metrics() if line["step"] <= step]
            if self.metrics_file.exists()
            else []
        )
        _replace(self.metrics_file, lambda file: file.writelines(_encode(line) for line in kept))
        with (
            self.metrics_file.open("ab", buffering=0) as file,
            SummaryWriter(self.path / "tensorboard", purge_step=step + 1, flush_secs=10) as board,
        ):

            def write(line: dict[str, float]) -> None:
                file.write(_encode(line))
                for name in line.keys() - {"step"}:
                    board.add_scalar(name, line[name], line["step"])

            yield write


def _encode(line: dict[str, float]) -> bytes:
    return json.dumps(line).encode() + b"\n"


def _check_format(saved: Any, file: Path) -> None:
    if not isinstance(saved, dict) or not isinstance(saved.get("format"), int):
        raise UsageError(f"{file} was not written by particlerl")
    if saved["format"] > FORMAT:
        raise UsageError(
            f"{file} has format {saved['format']}, and this version reads up to {FORMAT}: upgrade"
        )


def _replace(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Leave either the old file or the whole new one, whenever the process or the machine stops."""
    partial = path.with_name(path.name + ".partial")
    with partial.open("wb") as file:
        write(file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
