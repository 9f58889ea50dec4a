"""Runs a generator function in another process, one `yield` at a time."""

import inspect
import multiprocessing
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
from pathlib import Path

TESTS = Path(__file__).parents[1]


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


class Peer:
    """`function(store, rig, *arguments)` may use the modules that its file imports, and no more."""

    def __init__(self, function, arguments, directory, backend, env=None, prefix=()):
        source = textwrap.dedent(inspect.getsource(function))
        modules = {
            alias: value.__name__
            for alias, value in function.__globals__.items()
            if inspect.ismodule(value) and f"{alias}." in source
        }
        path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            bufsize=0,
            env={**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1", **(env or {})},
        )
        self.pid = self.process.pid
        self._started = False
        self._send((source, function.__name__, modules, arguments, str(directory), backend))

    def _send(self, value):
        self.process.stdin.write(pickle.dumps(value))

    def resume(self, value=None):
        """Lets it run on from its `yield`, without waiting for the next."""
        self._send(value)
        self._started = False

    def start_step(self):
        """The same, unless it is running already."""
        if self._started:
            self.resume()

    def step(self, value=None):
        """What it yields next. It runs up to its first `yield` by itself."""
        if self._started:
            self._send(value)
        self._started = True
        assert select.select([self.process.stdout], [], [], 200)[0], "the peer hangs"
        try:
            return pickle.load(self.process.stdout)
        except EOFError:
            raise AssertionError(f"the peer ended: {self.stderr()}") from None

    def stderr(self):
        self._errors.seek(0)
        return self._errors.read().decode(errors="replace")

    def finish(self):
        """Lets it run to its end, which must be clean and silent."""
        self.process.stdin.close()
        assert (self.process.wait(60), self.stderr()) == (0, "")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        self.kill()
        for file in (self.process.stdin, self.process.stdout, self._errors):
            file.close()


def _main():
    import importlib

    import tensorshm

    from .rigs import make_everything_transient, make_rig

    # A job in a shell's background starts with it ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    to_parent = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    source, name, modules, arguments, directory, backend = pickle.load(sys.stdin.buffer)
    scope = {alias: importlib.import_module(module) for alias, module in modules.items()}
    exec(source, scope)
    if os.environ.get("TEST_ALL_TRANSIENT"):
        make_everything_transient()
    store = tensorshm.connect(directory) if directory else None
    # Kept until the interpreter ends, so that what the function holds is dropped during exit.
    steps = sys.peer_steps = scope[name](store, make_rig(backend), *arguments)
    reply = None
    try:
        while True:
            to_parent.write(pickle.dumps(steps.send(reply)))
            reply = pickle.load(sys.stdin.buffer)
    except (StopIteration, EOFError):
        pass
    except Exception:
        traceback.print_exc()
        sys.exit(1)


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")  # As in conftest.py.
    _main()
