"""Containers made with unshare, which share one volume and nothing else."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np

from .system import PROGRAM

NAMESPACES = ["--pid", "--ipc", "--net", "--uts", "--mount", "--mount-proc"]
UNSHARE = ["unshare", *NAMESPACES, "--fork", "--kill-child"]
MOUNTS = 'mount -t tmpfs none /dev/shm && mount --bind -o "$1" "$2" "$3" && shift 3 && exec "$@"'


def can_make_containers():
    return (
        os.geteuid() == 0
        and subprocess.run([*UNSHARE, "true"], capture_output=True).returncode == 0
    )


class Node:
    """`volume` is seen in each container as `mount`. `program` and `sample` are in every one."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.chmod(0o755)
        self.volume, self.mount = self.folder / "volume", self.folder / "mount"
        self.volume.mkdir()
        self.mount.mkdir()
        self.program = shutil.copy(PROGRAM, folder)
        self.sample = self.folder / "sample.npy"
        np.save(self.sample, np.array([4, 5, 6]))
        self.sample.chmod(0o644)
        self._started = []

    def own_volume(self, user, group, mode):
        os.chown(self.volume, user, group)
        self.volume.chmod(mode)

    def entering(self, access="rw"):
        """A command's prefix that makes it process 1 of a new container, as root."""
        return [*UNSHARE, "sh", "-c", MOUNTS, "sh", access, self.volume, self.mount]

    def start(self, user, *command, group=None, groups=(), access="rw", directory=""):
        """Runs a command in a new container, with no capability."""
        identity = [
            f"--reuid={user}",
            f"--regid={user if group is None else group}",
            f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups",
        ]
        limits = ["--bounding-set=-all", "--inh-caps=-all", "--no-new-privs", "--pdeathsig=KILL"]
        process = subprocess.Popen(
            [*self.entering(access), "setpriv", *identity, *limits, *command],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            cwd=self.folder,
            env={
                "PATH": f"{self.folder}:{os.environ['PATH']}",
                "TENSORSHM_DIR": self.mount / directory,
            },
        )
        self._started.append(process)
        return process

    def run(self, user, *command, status=0, **options):
        """The same, to its end. Gives its output."""
        process = self.start(user, *command, **options)
        output, _ = process.communicate(timeout=120)
        assert process.returncode == status, output
        return output

    def serve(self, user, *arguments, **options):
        process = self.start(user, "tensorshm", "serve", *arguments, **options)
        assert (line := process.stdout.readline()).startswith("serving"), line
        return process

    def close(self):
        for process in self._started:
            process.kill()
            process.communicate()


def first_process(container):
    """The id that its process 1 has out here."""
    command = ["ps", "-o", "pid=", "--ppid", str(container.pid)]
    return int(subprocess.run(command, capture_output=True, check=True).stdout)


def end(container, number=signal.SIGKILL):
    """As a container runtime does it. Gives the exit status."""
    os.kill(first_process(container), number)
    return container.wait(60)
