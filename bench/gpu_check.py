"""Builds, tests, sanitizes and benchmarks the GPU back ends and training in under ten minutes, offline.

Each stage writes a log to the folder. A stage that fails or runs out of time does not stop the later ones.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
SECONDS = 570
"""For all the stages that are run. What one does not use goes to the later ones."""


class Stage(NamedTuple):
    share: float
    """Of the time."""
    commands: dict[str, list[str]]
    """They run side by side."""


def stages(folder: Path) -> dict[str, Stage]:
    ops, gpu = str(ROOT / "tests/ops"), ROOT / "tests/gpu"
    workers = str(min(os.cpu_count() or 1, 16))
    paths = [ops, str(gpu / "test_on_a_gpu.py"), str(gpu / "test_cuda_module.py")]
    paths.append(str(ROOT / "tests/smc/test_compiled_triton.py"))
    filters = [sys.executable, str(ROOT / "bench/compiled.py"), "--device", "cuda", "--only", "likelihood"]
    filters += ["--models", "volatility", "linear", "tracker", "--sizes", "1x1000", "64x1000", "1x1000000"]
    sample = "test_gpu_regimes or (several_tiles and (half_dead or few)) or (7056 and float32)"
    not_torch = ["--kernel-name-exclude", "kns=at6native,kns=at_cuda_detail"]
    sanitizer = ["compute-sanitizer", "--error-exitcode", "1", "--report-api-errors", "no", *not_torch]
    pong = [sys.executable, str(ROOT / "bench/train.py"), "--task", "pong", "--agents", "joint", "--no-peer"]
    return {
        "build": Stage(
            3, {"both modules": [sys.executable, str(ROOT / "setup.py"), "build_ext", f"--build-lib={ROOT}"]}
        ),
        "tests": Stage(
            7,
            {
                "both back ends": [
                    *PYTEST,
                    *paths,
                    "-n",
                    workers,
                    "-k",
                    "triton or (cuda and not test_density)",
                ]
            },
        ),
        "huge": Stage(2, {"past 2^31": [*PYTEST, ops, "-m", "huge", "-k", "triton or cuda"]}),
        "sanitizer": Stage(
            3,
            {
                f"{tool} {name}": [*sanitizer, "--tool", tool, *PYTEST, ops, "-k", f"{name} and ({sample})"]
                for tool in ("memcheck", "racecheck", "synccheck")
                for name in ("triton", "cuda")
            },
        ),
        "bench": Stage(
            7, {"all ops": [sys.executable, str(ROOT / "bench/gpu.py"), f"--json={folder}/bench.json"]}
        ),
        "filter": Stage(3, {"compiled": [*filters, f"--json={folder}/filter.json"]}),
        "training": Stage(3, {"graphs": [*PYTEST, str(ROOT / "tests/rl/test_rl_on_a_gpu.py"), "-n", "4"]}),
        **{
            preset: Stage(2, {"steps a second": [*pong, "--settings", f'{{"preset": "{preset}"}}']})
            for preset in ("paper", "wide")
        },
    }


def run(stage: str, limit: float, command: list[str]) -> tuple[str, str]:
    """The verdict and the output. An interrupt comes before the kill, so that pytest reports what it has."""
    environment = os.environ | {"PARTICLERL_CUDA": "1", "PYTHONUNBUFFERED": "1"}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    if stage not in ("bench", "filter", "paper", "wide"):
        environment["OMP_NUM_THREADS"] = "1"
    if stage == "sanitizer":  # it sees only whole allocations
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    # Away from pyproject.toml, any version of setuptools can build.
    with tempfile.TemporaryDirectory() as elsewhere, tempfile.TemporaryFile("w+", errors="replace") as log:
        limited = ["timeout", "--signal=INT", "--kill-after=4", f"{max(limit, 1):.0f}", *command]
        code = subprocess.call(limited, cwd=elsewhere, env=environment, stdout=log, stderr=log)
        log.seek(0)
        verdict = "passed" if code == 0 else "OUT OF TIME OR KILLED" if code in (124, 137, -9) else "FAILED"
        return verdict, f"$ {shlex.join(command)}\n{log.read()}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--stages", nargs="+", choices=list(stages(ROOT)), help="only these, with all the time"
    )
    parser.add_argument("--without-gpu", action="store_true", help="try whatever can run on a CPU")
    args = parser.parse_args()
    deadline = time.monotonic() + SECONDS
    probe = [sys.executable, "-c", "import torch; print(torch.cuda.get_device_name(), torch.__version__)"]
    found = subprocess.run(probe, capture_output=True, text=True)
    if found.returncode and not args.without_gpu:
        raise SystemExit(f"torch finds no GPU: {found.stderr.splitlines()[-1]}")
    args.folder.mkdir(parents=True, exist_ok=True)
    chosen = {name: x for name, x in stages(args.folder.resolve()).items() if name in (args.stages or [name])}
    summary, shares, passed = [found.stdout.strip() or "NO GPU"], sum(x.share for x in chosen.values()), True
    for name, (share, commands) in chosen.items():
        start = time.monotonic()
        with ThreadPoolExecutor(len(commands)) as pool:
            results = list(
                pool.map(partial(run, name, (deadline - start) * share / shares), commands.values())
            )
        shares -= share
        (args.folder / f"{name}.log").write_text("".join(output for _, output in results))
        for label, (verdict, output) in zip(commands, results, strict=True):
            passed &= verdict == "passed"
            summary.append(f"{name}, {label}: {verdict} in {time.monotonic() - start:.0f} s")
            print(
                *output.splitlines()[-(4 if verdict == "passed" else 12) :], summary[-1], sep="\n", flush=True
            )
        (args.folder / "summary.txt").write_text("\n".join(summary) + "\n")
    print("", *summary, sep="\n")
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
