"""A run folder: its settings, checkpoint and metrics, and perhaps a replay buffer and a `.pomdp` file."""

import errno
import io
import json
import os
import pickle
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from filelock import FileLock, Timeout

from particlerl.config import Config, UsageError, to_json
from particlerl.envs.fingerprint import is_from_python
from particlerl.envs.make import is_pomdp_file
from particlerl.learners.ring import Ring, Rows, Span
from particlerl.run import formats

BEST = "checkpoint-best.pt"
_READ_ERRORS = (OSError, EOFError, ValueError, zipfile.BadZipFile)
_DRAFT = ".particlerl-draft"
_PIECE = re.compile(rf"steps-\d+-\d+\.npz({_DRAFT})?")


class RunFolder:
    """Reading needs no lock, since whole files are replaced atomically. Writing needs `locked`."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config_file = self.path / "config.json"
        self.checkpoint_file = self.path / "checkpoint.pt"
        self.best_file = self.path / BEST
        self.metrics_file = self.path / "metrics.jsonl"
        self.replay_folder = self.path / "replay"
        self.model_file = self.path / "env-copy.pomdp"

    def holds_run(self) -> bool:
        return any(file.exists() for file in (self.config_file, self.checkpoint_file, self.metrics_file))

    def of_seed(self, seed: int) -> "RunFolder":
        return RunFolder(self.path / f"seed-{seed}")

    def seeds(self) -> list[int]:
        """Those of the runs that `--seeds` has put here, unless the folder is a run itself."""
        names = [] if self.holds_run() else [x.parent.name for x in self.path.glob("seed-*/config.json")]
        return sorted(int(name[5:]) for name in names if re.fullmatch("seed-(0|[1-9][0-9]*)", name))

    def require_room(self, model: bytes | None) -> None:
        """Refuse to start a run where it would replace or delete a file that it did not write."""
        if self.holds_run():
            raise UsageError(f"{self.path} already holds a run: add --resume, or choose another --out")
        other_model = model is not None and self.model_file.exists() and self.model_file.read_bytes() != model
        taken = [self.model_file] * other_model + [self.best_file] * self.best_file.exists()
        if taken := taken + sorted(self._pieces()):
            raise UsageError(f"{taken[0]} has a name that a run writes to: move it, or choose another --out")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder and be its only writer. The lock dies with the process."""
        lock = FileLock(self.path / ".particlerl-lock")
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
        """The settings as they were saved, unchecked. It imports nothing."""
        if seeds := self.seeds():
            raise UsageError(
                f"{self.path} holds several seeds: name one, such as {self.of_seed(seeds[0]).path}"
            )
        try:
            saved = json.loads(self.config_file.read_bytes())
        except (OSError, UnicodeError, json.JSONDecodeError) as error:
            raise UsageError(f"cannot read a run from {self.config_file}: {error}") from error
        old = formats.version(saved, self.config_file) < 3
        if lacking := [x for x in ("agent", "preset", "belief", "env") if not isinstance(saved.get(x), str)]:
            raise UsageError(f"{self.config_file} does not name its {lacking[0]}")
        if old:
            formats.upgrade_settings(saved, self.model_of(saved["env"]))
        return Config(**{name: value for name, value in saved.items() if name != "format"})

    def model_of(self, env: str) -> Path | None:
        """The run's `.pomdp` file, if `env` is one: its own copy, or else the original if that is there."""
        files = (self.model_file, Path(env)) if is_pomdp_file(env) else ()
        return next((file for file in files if file.exists()), None)

    def with_own_model(self, config: Config) -> Config:
        """The run's settings, with its copy of a `.pomdp` file in place of the original."""
        return config.replace(env=os.path.abspath(file)) if (file := self.model_of(config.env)) else config

    def write_config(self, config: Config, model: bytes | None = None) -> None:
        """`model` is the run's `.pomdp` file. It is kept, since the original may move or change."""
        text = json.dumps({"format": formats.FORMAT, **to_json(vars(config))}, indent=2) + "\n"
        if model is not None:
            _replace(self.model_file, lambda file: file.write(model))
        _replace(self.config_file, lambda file: file.write(text.encode()))

    def read_checkpoint(self, best: bool = False) -> dict[str, Any]:
        """The last one, or the one with the `best` evaluation, which has no replay buffer.

        A learner's `"replay"` is an iterator for `Ring.restore`, which reads nothing until it is used.
        """
        path = self.best_file if best else self.checkpoint_file
        if best and not path.exists():
            raise UsageError(f"{self.path} has no best checkpoint: train with --eval-every to keep one")
        try:
            with path.open("rb") as file:
                if member := zipfile.ZipFile(file).testzip():  # torch.load ignores the checksums
                    raise zipfile.BadZipFile(member)
                try:
                    checkpoint = _load(file)
                except pickle.UnpicklingError:
                    with torch.serialization.safe_globals(formats.key_types(file)):
                        checkpoint = _load(file)
        except (*_READ_ERRORS, RuntimeError, TypeError, pickle.UnpicklingError) as error:
            raise _unreadable(path, error) from error
        if formats.version(checkpoint, path) < 3:
            formats.upgrade_checkpoint(checkpoint)
        formats.upgrade_episodes(checkpoint)
        if "replay" in (learner := checkpoint.get("learner", {})):
            learner["replay"] = map(self._read_piece, learner["replay"])
        return checkpoint

    def write_checkpoint(self, state: dict[str, Any]) -> None:
        """If the learner's `"replay"` is a `Ring`, its new rows go to `replay/`, and the checkpoint lists the
        files. Those of the last checkpoint stay until the new one is in place."""
        if self.metrics_file.exists():  # so that no line up to this step is lost with the power
            _sync(self.metrics_file)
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
        self._keep_pieces(spans)

    def write_best(self, state: dict[str, Any]) -> None:
        learner = {name: value for name, value in state["learner"].items() if name != "replay"}
        self._write_state(state | {"learner": learner}, self.best_file)

    def _write_state(self, state: dict[str, Any], path: Path | None = None) -> None:
        data = io.BytesIO()  # torch.save would report a full disk as a fault of its own
        with ExitStack() as stack:
            stack.callback(torch.serialization.set_crc32_options, torch.serialization.get_crc32_options())
            torch.serialization.set_crc32_options(True)
            torch.save({**state, "format": formats.FORMAT}, data)
        _replace(path or self.checkpoint_file, lambda file: file.write(data.getbuffer()))
        _sync(self.path)

    def _piece_file(self, span: Span) -> Path:
        return self.replay_folder / f"steps-{span[0]}-{span[1]}.npz"

    def _read_piece(self, span: Span) -> tuple[Span, Rows]:
        try:
            with self._piece_file(span).open("rb") as file:
                return span, dict(np.load(file))
        except _READ_ERRORS as error:
            raise _unreadable(self._piece_file(span), error) from error

    def _pieces(self) -> set[Path]:
        return {file for file in self.replay_folder.glob("*") if _PIECE.fullmatch(file.name)}

    def _keep_pieces(self, spans: list[Span]) -> None:
        for file in self._pieces() - set(map(self._piece_file, spans)):
            file.unlink()

    def read_metrics(self) -> list[dict[str, float]]:
        """Every whole line. A live or killed run may end in half a line, and a power cut leave NUL bytes."""
        try:
            texts = self.metrics_file.read_text(encoding="utf-8-sig").split("\n")
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot read {self.metrics_file}: {error}") from error
        lines = []
        for number, text in enumerate(texts, 1):
            half = number == len(texts) and text.startswith("{") and "}" not in text
            if text.strip() and "\0" not in text and not half:
                try:
                    lines.append(_decode(text))
                except ValueError as error:
                    raise UsageError(f"cannot read {self.metrics_file}, line {number}: {error}") from error
        return lines

    @contextmanager
    def metrics_writer(self, step: int) -> Iterator[Callable[[dict[str, float]], None]]:
        """A function that logs a line, after dropping whatever was logged later than `step`."""
        from torch.utils.tensorboard import SummaryWriter  # slow to import, which readers need not pay

        kept = [x for x in self.read_metrics() if x["step"] <= step] if self.metrics_file.exists() else []
        _replace(self.metrics_file, lambda file: file.writelines(map(_encode, kept)))
        folder = self.path / "tensorboard"

        def write(line: dict[str, float]) -> None:
            with _writing(self.metrics_file), self.metrics_file.open("ab") as file:
                file.write(_encode(line))
            with _writing(folder):
                for name in line.keys() - {"step"}:
                    board.add_scalar(name, line[name], line["step"])

        with _writing(folder):
            board = SummaryWriter(str(folder), purge_step=step + 1, flush_secs=10)
        try:
            yield write
        finally:
            with _writing(folder):
                board.close()


def new_folder(config: Config) -> Path:
    """A folder under `runs/`. Creating it claims it, so runs that start together get different ones."""
    task = config.env.split()[1] if is_from_python(config.env) else re.split("[/:]", config.env)[-1]
    Path("runs").mkdir(exist_ok=True)
    number = 1
    while True:
        folder = Path("runs", "-".join([config.agent, re.sub(r"[^\w-]", "", task), str(number)]))
        try:
            folder.mkdir()
            return folder
        except FileExistsError:
            number += 1


def runs_in(folders: Iterable[str | Path] | str | Path) -> list[RunFolder]:
    """Each run once. A folder of seeds stands for all of its runs."""
    given = map(RunFolder, [folders] if isinstance(folders, str | Path) else folders)
    runs = [run for folder in given for run in list(map(folder.of_seed, folder.seeds())) or [folder]]
    if not runs:
        raise UsageError("give one run folder or more")
    return list({run.path.resolve(): run for run in runs}.values())


def _encode(line: dict[str, float]) -> bytes:
    return json.dumps(line).encode() + b"\n"


def _decode(text: str) -> dict[str, float]:
    if not isinstance(line := json.loads(text), dict) or "step" not in line:
        raise ValueError('it must be a JSON object with a "step"')
    for name, value in line.items():
        if not isinstance(value, int | float):
            raise ValueError(f"{name} must be a number, not {value!r}")
    return line


def _load(file: IO[bytes]) -> Any:
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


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


def _replace(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Leave either the old file or the whole new one, whenever the process or the machine stops."""
    draft = path.with_name(path.name + _DRAFT)
    try:
        with _writing(path):
            with draft.open("wb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    """Put a file, or a folder's renames, on the disk, so that they outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
