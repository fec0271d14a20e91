import os
import subprocess
import sys
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")


@pytest.mark.skipif(triton.knobs.runtime.interpret, reason="this process runs the suite itself")
def test_the_ops_suite_passes_under_the_interpreter():
    suite = Path(__file__).parents[1] / "ops"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "triton", suite]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
