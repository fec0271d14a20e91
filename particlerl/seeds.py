"""Several seeds of one run, side by side, each in a process and a folder of its own."""

import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium

from particlerl import starts
from particlerl.cli import plain_errors
from particlerl.config import PASSED, Config, UsageError, describe, require_trust
from particlerl.envs.make import is_pomdp_file, module_of
from particlerl.envs.wrappers import find_wrapper
from particlerl.run import distributed, host
from particlerl.run.folder import RunFolder, new_folder
from particlerl.run.settings import RunSettings

# A fresh interpreter, since CUDA and OpenMP do not survive a fork, and `spawn` would run the user's script.
_CHILD = "from particlerl import seeds, train; seeds.serve(train.train_one)"


def train_seeds(
    seeds: Iterable[int],
    jobs: int | None,
    out: str | Path | None,
    resume: bool,
    trust: bool,
    settings: dict[str, Any],
    **common: Any,
) -> Path:
    """Every seed's settings are checked, and then written, before any trains. `common` go to `train_one`."""
    if not isinstance(seeds, Iterable):
        raise UsageError(f"--seeds must be a list of seeds, such as range(3), not {seeds!r}")
    seeds = [describe(RunSettings)["seed"]._replace(name="seeds").checked(seed) for seed in seeds]
    if not seeds or len(set(seeds)) < len(seeds) or "seed" in settings:
        raise UsageError("--seeds must name each seed once, and takes the place of --seed")
    if jobs is not None:
        jobs = describe(RunSettings)["steps"]._replace(name="jobs").checked(jobs)
    if distributed.world_size() > 1:
        raise UsageError("the processes of torchrun train one agent together: leave out --seeds")
    if out and RunFolder(out).holds_run():
        raise UsageError(f"{out} holds a single run: choose another --out for --seeds")
    plans = {seed: _plan(seed, out, resume, trust, settings, common["factory"]) for seed in seeds}
    root = RunFolder(out or new_folder(plans[seeds[0]][0]))
    for seed, (_, model, saved) in plans.items():
        if saved.config is None:
            root.of_seed(seed).require_room(model)

    common |= {"resume": True, "trust": True, "settings": {}}
    tasks = {
        seed: _packed(config, common | {"out": root.of_seed(seed).path})
        for seed, (config, _, saved) in plans.items()
        if saved.step < config.steps
    }
    for seed in tasks:  # so that even one that has not had its turn resumes without its flags
        with (run := root.of_seed(seed)).locked():
            run.write_config(*plans[seed][:2])
    if not tasks:
        print(f"{root.path} is finished", file=sys.stderr)
        return root.path
    try:
        failed = _side_by_side(tasks, jobs or _jobs(len(tasks), plans[seeds[0]][0]))
    except (KeyboardInterrupt, SystemExit):
        print(f"continue all the seeds with --resume --out {root.path}", file=sys.stderr)
        raise
    if failed:
        raise UsageError(f"these seeds of {root.path} failed, and --resume tries them again: {failed}")
    return root.path


def _plan(
    seed: int, out: str | Path | None, resume: bool, trust: bool, settings: dict[str, Any], factory: Any
) -> tuple[Config, bytes | None, starts.Saved]:
    """A seed's settings, its `.pomdp` file, and what it has saved. A new one is like those beside it."""
    saved, others = starts.Saved(), RunFolder(out).seeds() if out and resume else []
    if out and others:
        like = RunFolder(out).of_seed(seed if seed in others else others[0])
        saved = starts.saved_run(like) if seed in others else saved
        config = starts.continued(like.read_config(), settings, factory, trust).replace(seed=seed)
        source = like.with_own_model(config).env
        # The seed's process trusts its folder, so what this one may not import is refused here.
        require_trust(module_of(config.env), "env")
        list(map(find_wrapper, config.wrapper))
    else:
        config = starts.begun(settings | {"seed": seed}, factory, trust)
        source = config.env
    return config, Path(source).read_bytes() if is_pomdp_file(source) else None, saved


def _packed(config: Config, arguments: dict[str, Any]) -> bytes:
    """With what only this process knows: the objects behind the names in `config`, and the registered ids."""
    names = [*vars(config).values(), *config.wrapper]
    passed = {name: value for name, value in PASSED.items() if name in names}
    try:
        return cloudpickle.dumps((arguments, passed, gymnasium.registry))
    except (TypeError, pickle.PicklingError) as error:
        raise UsageError(
            f"--seeds must send the environment and the callback to a process: {error}"
        ) from error


def _jobs(count: int, config: Config) -> int:
    """As many as fit the cores, or a few more: three seeds that share two cores end before two rounds do."""
    fit = max(1, host.cores() // max(config.threads or host.cores(), config.workers))
    return math.ceil(count / max(1, count // fit))


def _side_by_side(tasks: dict[int, bytes], jobs: int) -> list[int]:
    """Returns the seeds that failed. A process saves and ends when its input is closed."""
    waiting, failed = list(tasks), []
    running: dict[int, tuple[int, Any]] = {}  # by the row of its progress bar
    with host.deferred_signals() as signals, tempfile.TemporaryDirectory() as folder:
        try:
            while (waiting or running) and not signals:
                if waiting and len(running) < jobs:
                    row, seed = min(set(range(len(tasks))) - running.keys()), waiting.pop(0)
                    (file := Path(folder, str(seed))).write_bytes(tasks[seed])
                    own = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "TQDM_POSITION": str(row)}
                    command = [sys.executable, "-c", _CHILD, str(file)]
                    running[row] = (
                        seed,
                        subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | own),
                    )
                time.sleep(0.02)
                for row, (seed, process) in list(running.items()):
                    if process.poll() is not None:
                        failed += [seed] if process.returncode else []
                        running.pop(row)[1].stdin.close()
        finally:
            for _, process in running.values():
                process.stdin.close()
            for _, process in running.values():
                process.wait()
    if signals:
        raise host.interruption(signals[0])
    return failed


def serve(train_one: Callable[..., Path]) -> None:
    """The process of one seed."""

    def stop_with_parent() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_with_parent, daemon=True).start()
    host.retain_memory()
    with plain_errors():
        arguments, passed, specs = pickle.loads(Path(sys.argv[1]).read_bytes())
        PASSED.update(passed)
        gymnasium.registry.update(specs)
        warnings.filterwarnings("ignore", ".*Overriding environment")
        train_one(**arguments)
