"""What a run borrows from the process that it lives in: threads, random states, signals and the heap."""

import ctypes
import os
import platform
import random
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import torch

PATIENCE = 0.25  # seconds between two looks at the scheduler
CROWDED = 0.15  # the share of that time spent waiting for a core, from which others are taken to need it

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's parameters


def cores() -> int:
    """Those that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def retain_memory() -> None:
    """Tell glibc to keep freed memory. That cannot be undone, so only the commands call it.

    It would return an update's activations to the system as soon as they are freed, and the next update
    would pay a page fault for every 4 KiB of them: a quarter of the time of an agent on pixels.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, 256 * 2**20)
        libc.mallopt(_TRIM_THRESHOLD, 2047 * 2**20)


@contextmanager
def own_random_states() -> Iterator[None]:
    """Give the caller back the global generators of Python, NumPy and torch as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(devices=gpus), ExitStack() as stack:
        stack.callback(random.setstate, python)
        stack.callback(np.random.set_state, numpy)
        yield


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM, so that a loop can stop where it is safe. A second Ctrl-C acts at once."""
    received: list[int] = []

    def defer(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, defer) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def interruption(number: int) -> BaseException:
    """What to raise for a deferred signal."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Give torch `count` threads within the block, or its own choice for 0, and share their cores fairly."""
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, before := torch.get_num_threads())
        torch.set_num_threads(count := count or before)
        schedule = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
        if count > 1 and schedule.exists():
            stack.enter_context(_in_thread(_share_cores, schedule, count))
        yield


def _share_cores(done: threading.Event, schedule: Path, threads: int) -> None:
    """Keep torch's idle threads from spinning for as long as another program wants their cores.

    GNU OpenMP spins for milliseconds at each barrier. That is a third faster than sleeping on cores of
    one's own, and twenty times slower on shared ones. It reads its policy only when it is loaded, but stops
    spinning whenever it has more threads than cores. So idle teams of threads are the switch, and no
    result changes.
    """

    def waited() -> float:
        return int(schedule.read_text().split()[1]) / 1e9

    def crowded() -> bool:
        before = waited()
        return not done.wait(PATIENCE) and waited() - before > CROWDED * PATIENCE

    while not done.is_set():
        if crowded():
            with ExitStack() as teams:
                for _ in range(cores() // (threads - 1)):
                    teams.enter_context(_in_thread(_idle_team))
                while crowded() or crowded():
                    pass


def _idle_team(done: threading.Event) -> None:
    torch.ones(2**18)  # large enough to start a team, which lasts as long as this thread
    done.wait()


@contextmanager
def _in_thread(work: Callable[..., None], *arguments: object) -> Iterator[None]:
    """Run `work(done, *arguments)` beside the block. The event `done` is set at its end."""
    done = threading.Event()
    thread = threading.Thread(target=work, args=(done, *arguments), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
