"""The command line, and what the kernel says about processes."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import tensorshm

from .peers import eventually

PROGRAM = Path(tensorshm._core.__file__).parent / "bin" / "tensorshm"
BUILD = PROGRAM.parents[3]
ROOT = Path(__file__).parents[2]


def cli(directory, *arguments, status=0):
    result = subprocess.run(
        [PROGRAM, "--dir", directory, *arguments], capture_output=True, text=True, timeout=120
    )
    assert status is None or result.returncode == status, result.stderr
    return result


@contextlib.contextmanager
def serving(directory, *options, env=None, prefix=(), **popen):
    """`tensorshm serve`, as a process."""
    command = [*prefix, PROGRAM, "serve", "--dir", directory, *options]
    env = {**os.environ, **(env or {})}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=env, **popen) as serve:
        try:
            assert b"serving" in serve.stdout.readline()
            yield serve
        finally:
            serve.terminate()


@contextlib.contextmanager
def paused(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def accounted_bytes(directory):
    """What the daemon counts, on all devices together."""
    status = json.loads(cli(directory, "status", "--json").stdout)
    return sum(it["used_bytes"] for it in status["memory"])


def daemon_pids(directory):
    """The server's and the keeper's."""
    return json.loads(cli(directory, "status", "--json", status=None).stdout)["pids"]


def daemon_pid(directory):
    """The server's, or None if no daemon runs."""
    return next(iter(daemon_pids(directory)), None)


def kill_daemon(directory):
    """Both of its processes, so that neither can replace the other."""
    pids = daemon_pids(directory)
    for number in signal.SIGSTOP, signal.SIGKILL:
        for pid in pids:
            os.kill(pid, number)
    assert eventually(lambda: not any(map(is_running, pids)))


def stopped_server(directory):
    return paused(daemon_pid(directory))


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def descriptors(pid):
    """What each of a process's descriptors points to, by its path in /proc."""
    found = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            found[link] = os.readlink(link)
    return found


def segment_bytes(pids, label):
    """The size of all memfds with this label that the processes have open or mapped."""
    sizes = {}
    for pid in filter(is_running, pids):
        with contextlib.suppress(OSError):
            for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
                if label in line:
                    start, end = (int(address, 16) for address in line.split()[0].split("-"))
                    sizes[int(line.split()[4])] = end - start
            for link, target in descriptors(pid).items():
                if label in target:
                    with contextlib.suppress(OSError):
                        status = link.stat()
                        sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
