"""Uses an installation from outside the checkout, as the docs say."""

import os
import re
import site
import subprocess
from pathlib import Path

from .examples import code_blocks
from .system import ROOT

#: Lends an installation this environment's PyTorch.
WITH_TORCH = {"PYTHONPATH": os.pathsep.join(site.getsitepackages())}


def run(*command, cwd, **env):
    outside = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=outside | env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def promised(code):
    return "".join(re.findall(r"(?:#|//) prints: (.*\n)", code))


def check_readme(python, cwd, **env):
    """Each example runs in a process of its own, with the tensorshm of that Python's venv."""
    env |= WITH_TORCH
    where = "import tensorshm; print(tensorshm.__file__)"
    assert str(python.parents[1]) in run(python, "-c", where, cwd=cwd, **env)
    examples = code_blocks("README.md", "python")
    assert len(examples) == 4
    for code in examples:
        Path(cwd, "example.py").write_text(code)
        assert run(python, "example.py", cwd=cwd, **env) == promised(code)


def check_c_page(flags, cwd, **env):
    """Builds its first program with what the shell command `flags` prints, and runs it."""
    code = code_blocks("docs/c.md", "c")[0]
    Path(cwd, "app.c").write_text(code)
    strictly = "-std=c11 -pedantic -Wall -Wextra -Werror"
    run("sh", "-c", f"cc {strictly} app.c $({flags}) -o app", cwd=cwd, **env)
    assert run("./app", cwd=cwd, **env | {"PATH": ""}) == promised(code) != ""


def check_cmake_examples(option, cwd, **env):
    """`option` tells CMake where the installation is."""
    for language, target in ("c", "feed"), ("cpp", "put_and_get"):
        run("cmake", "-S", ROOT / "examples" / language, "-B", language, option, cwd=cwd)
        run("cmake", "--build", language, "--target", target, cwd=cwd)
    assert run("cpp/put_and_get", cwd=cwd, PATH="", **env) == "step 7, last value 6\n"
