import os
import subprocess
import sys
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")


@pytest.mark.skipif(triton.knobs.runtime.interpret, reason="this process runs the suite itself")
@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[1].glob("ops/test_*.py")), ids=lambda x: x.stem
)
def test_the_ops_suite_passes_under_the_interpreter(path):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "triton", path]
    result = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert result.returncode in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED), result.stdout
