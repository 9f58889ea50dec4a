"""The build takes CUDA 12.0's headers where it can, and a GPU machine may have only CUDA 13's."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support.system import BUILD


@pytest.mark.parametrize("folder", ["tests/standin_driver", "tests/hip_shim", "src/backend/cuda"])
def test_it_compiles_against_the_headers_of_cuda_13(folder):
    found = [it for root in sys.path if (it := Path(root, "nvidia/cu13/include/cuda.h")).exists()]
    if not found:
        pytest.skip("no package has installed CUDA 13's headers")
    commands = json.loads((BUILD / "compile_commands.json").read_text())
    units = [it for it in commands if f"/{folder}/" in it["file"] + Path(it["file"]).read_text()]
    if not units:
        pytest.skip(f"{folder} is not in this build")
    for unit in units:
        compiler, *options = shlex.split(unit["command"])
        command = [compiler, "-isystem", found[0].parent, "-fsyntax-only", *options]
        result = subprocess.run(command, cwd=unit["directory"], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
