"""Follows docs/tutorial.md as a reader would.

A `py` block is a script, whose first line is a comment with its name. A `console` block has
commands after "$ ", each followed by what it prints.
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from .system import PROGRAM, ROOT

PAGE = ROOT / "docs/tutorial.md"
_THIS_BUILD = PROGRAM.parent, Path(sys.executable).parent


def check_tutorial(directory, path_folders=_THIS_BUILD, env=os.environ):
    """Runs the page with the `python` and `tensorshm` of those folders, and returns the output."""
    path = os.pathsep.join([*map(str, path_folders), env.get("PATH", os.defpath)])
    env = {**env, "PATH": path, "TENSORSHM_DIR": str(directory)}
    printed = []
    with tempfile.TemporaryDirectory() as folder:
        for kind, block in re.findall(r"^```(\w*)\n(.*?)^```", PAGE.read_text(), re.S | re.M):
            if kind == "py":
                Path(folder, re.match(r"# (\w+\.py)\n", block)[1]).write_text(block)
                continue
            assert kind == "console" and block.startswith("$ "), f"cannot follow:\n{block}"
            for step in re.split(r"^\$ ", block, flags=re.M)[1:]:
                command, _, shown = step.partition("\n")
                printed.append(_check_command(command, shown, folder, env))
    assert printed, "the page has no commands"
    return "".join(printed)


def _check_command(command, shown, folder, env):
    # Unlike subprocess's time-out, this one also ends what the command has started.
    limited = ["timeout", "200", "bash", "-c", command]
    result = subprocess.run(limited, cwd=folder, env=env, capture_output=True, text=True)
    killed = result.returncode in (-signal.SIGKILL, 128 + signal.SIGKILL)
    printed = result.stdout + ("Killed\n" if killed else "")  # As an interactive shell says.
    assert (killed or result.returncode == 0) and _comparable(printed) == _comparable(shown), (
        f"`{command}` ended with {result.returncode} and printed:\n{printed}\n"
        f"The page shows:\n{shown}\nIts stderr was:\n{result.stderr}"
    )
    return printed


def _comparable(text):
    """Leaves out what differs between machines: devices, process ids and the widths of columns."""
    text = re.sub(r"\b(cuda|hip):\d+", "cpu", text)
    text = re.sub(r"\d+ \(python[\d.]*\)", "a holder", text)
    return [line.split() for line in text.splitlines()]
