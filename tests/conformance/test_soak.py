"""A few seconds of `make soak`."""

import re
import subprocess
import sys

import pytest

from support.system import ROOT


@pytest.mark.alone
def test_mixed_work_under_kills_and_failed_calls_leaves_no_wrong_byte_hang_or_leak(backend):
    if backend == "hip":
        pytest.skip("the soak fails calls to the CUDA driver only")
    command = [sys.executable, "-m", "soak", "--seconds=4", "--clients=6", f"--backend={backend}"]
    result = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"failed system calls +[1-9]", result.stdout)
