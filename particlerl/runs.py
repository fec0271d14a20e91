"""A run folder: its settings, checkpoint and metrics, and perhaps a replay buffer and a `.pomdp` file."""

import errno
import io
import json
import os
import pickle
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch.utils import serialization

from particlerl.config import Config, UsageError
from particlerl.envs.make import is_pomdp_file
from particlerl.ring import Ring, Rows, Span

# Raise it with any change to the fields of Config or the keys of a checkpoint, and convert older
# folders as they are read: tests/rl/format-* must keep opening. The fields that format 1 lacks take
# their defaults.
FORMAT = 2

_READ_ERRORS = (OSError, EOFError, ValueError, zipfile.BadZipFile)


class RunFolder:
    """Reading needs no lock, since whole files are replaced atomically. Writing needs `locked`."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config_file = self.path / "config.json"
        self.checkpoint_file = self.path / "checkpoint.pt"
        self.metrics_file = self.path / "metrics.jsonl"
        self.replay_folder = self.path / "replay"
        self.model_file = self.path / "env-copy.pomdp"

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
        except (OSError, UnicodeError, json.JSONDecodeError, TypeError) as error:
            raise UsageError(f"cannot read a run from {self.config_file}: {error}") from error

    def with_own_model(self, config: Config) -> Config:
        """The run's settings, with its copy of a `.pomdp` file in place of the original, if it has one."""
        if is_pomdp_file(config.env) and self.model_file.exists():
            return replace(config, env=os.path.abspath(self.model_file))
        return config

    def write_config(self, config: Config) -> None:
        """The first call also copies a `.pomdp` file, since the original may move or change."""
        try:
            text = json.dumps({"format": FORMAT, **asdict(config)}, indent=2) + "\n"
        except TypeError as error:
            raise UsageError(f"env_kwargs and belief_kwargs must be JSON: {error}") from error
        if is_pomdp_file(config.env) and not (self.config_file.exists() and self.model_file.exists()):
            model = Path(config.env).read_bytes()
            _replace(self.model_file, lambda file: file.write(model))
        _replace(self.config_file, lambda file: file.write(text.encode()))

    def read_checkpoint(self) -> dict[str, Any]:
        """A learner's `"replay"` is an iterator for `Ring.restore`, which reads nothing until it is used."""
        try:
            with self.checkpoint_file.open("rb") as file:
                if member := zipfile.ZipFile(file).testzip():  # torch.load ignores the checksums
                    raise zipfile.BadZipFile(member)
                file.seek(0)
                checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        except (*_READ_ERRORS, RuntimeError, pickle.UnpicklingError) as error:
            raise _unreadable(self.checkpoint_file, error) from error
        _check_format(checkpoint, self.checkpoint_file)
        if "replay" in (learner := checkpoint.get("learner", {})):
            learner["replay"] = map(self._read_piece, learner["replay"])
        return checkpoint

    def write_checkpoint(self, state: dict[str, Any]) -> None:
        """If the learner's `"replay"` is a `Ring`, its new rows go to `replay/`, and the checkpoint lists the
        files. Those of the last checkpoint stay until the new one is in place."""
        ring = state.get("learner", {}).get("replay")
        if not isinstance(ring, Ring):
            return self._write_state(state)
        with _writing(self.replay_folder):
            self.replay_folder.mkdir(exist_ok=True)
        new = ring.unsaved()
        spans = [span for span in ring.saved if span[1] > ring.start] + new
        try:
            for span in new:
                _replace(self._piece_file(span), partial(_write_rows, ring.view(span)))
            _sync(self.replay_folder)
            self._write_state(state | {"learner": state["learner"] | {"replay": spans}})
        except UsageError:
            self._keep_pieces(ring.saved)
            raise
        ring.saved = spans
        _sync(self.path)
        self._keep_pieces(spans)

    def _write_state(self, state: dict[str, Any]) -> None:
        data = io.BytesIO()  # torch.save would report a full disk as a fault of its own
        with serialization.config.patch({"save.compute_crc32": True}):  # type: ignore[attr-defined]
            torch.save({"format": FORMAT, **state}, data)
        _replace(self.checkpoint_file, lambda file: file.write(data.getbuffer()))

    def _piece_file(self, span: Span) -> Path:
        return self.replay_folder / f"steps-{span[0]}-{span[1]}.npz"

    def _read_piece(self, span: Span) -> tuple[Span, Rows]:
        try:
            with self._piece_file(span).open("rb") as file:
                return span, dict(np.load(file))
        except _READ_ERRORS as error:
            raise _unreadable(self._piece_file(span), error) from error

    def _keep_pieces(self, spans: list[Span]) -> None:
        for file in set(self.replay_folder.glob("steps-*.npz*")) - set(map(self._piece_file, spans)):
            file.unlink()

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
        kept = (
            [line for line in self.read_metrics() if line["step"] <= step]
            if self.metrics_file.exists()
            else []
        )
        _replace(self.metrics_file, lambda file: file.writelines(_encode(line) for line in kept))
        board = self.path / "tensorboard" / f"events.out.tfevents.{time.time():.6f}"
        restart = {"step": step + 1, "session_log": {"status": "START"}}  # hides the later steps there too
        _append(board, _events({"file_version": "brain.Event:2"}, restart))

        def write(line: dict[str, float]) -> None:
            scalars = [{"tag": name, "simple_value": line[name]} for name in line.keys() - {"step"}]
            _append(self.metrics_file, _encode(line))
            _append(board, _events({"step": line["step"], "summary": {"value": scalars}}))

        yield write


def _events(*events: dict[str, Any]) -> bytes:
    """Records for TensorBoard. Its own writer works in a thread, where a full disk would be a traceback."""
    # Slow to import, which readers need not pay.
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    data = io.BytesIO()
    for event in events:
        RecordWriter(data).write(Event(wall_time=time.time(), **event).SerializeToString())
    return data.getvalue()


def _encode(line: dict[str, float]) -> bytes:
    return json.dumps(line).encode() + b"\n"


def _check_format(saved: Any, file: Path) -> None:
    if not isinstance(saved, dict) or not isinstance(saved.get("format"), int):
        raise UsageError(f"{file} was not written by particlerl")
    if saved["format"] > FORMAT:
        raise UsageError(
            f"{file} has format {saved['format']}, and this version reads up to {FORMAT}: upgrade"
        )


def _write_rows(rows: dict[str, Any], file: IO[bytes]) -> None:
    np.savez(file, **rows)


def _unreadable(file: Path, error: Exception) -> UsageError:
    # In a file that is cut short, a reader may seek to before the start.
    refused = isinstance(error, OSError) and error.errno != errno.EINVAL and error.strerror
    return UsageError(f"cannot read {file}: {refused or 'it is cut short or damaged'}")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


def _append(path: Path, data: bytes) -> None:
    with _writing(path):
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            file.write(data)


def _replace(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Leave either the old file or the whole new one, whenever the process or the machine stops."""
    draft = path.with_name(path.name + ".partial")
    try:
        with _writing(path):
            with draft.open("wb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _sync(folder: Path) -> None:
    """Put a folder's renames on the disk, so that they outlast a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
