"""Starts the daemon and the clients, kills and pauses them, and looks for hangs and leaks."""

import collections
import contextlib
import json
import os
import random
import signal
import subprocess
import time
from pathlib import Path

from support.peers import eventually
from support.system import PROGRAM, cli, daemon_pids, descriptors, segment_bytes

from . import client
from .board import DRIVER_RESOURCES, Board, Dial, Phase, shared
from .jobs import JOBS

HANG_SECONDS = 60
#: One call in so many fails.
CLIENT_FAULTS, DAEMON_FAULTS = 300, 1000
#: Each device's. The clients' work passes it now and then.
LIMIT_BYTES = 160 << 20
#: Rings' tables take pages as they are used, which nobody can be refused.
UNREFUSED_BYTES = 1 << 20
#: How far a figure may end above its baseline. Those that are not named here may not at all.
SLACK = {
    # Heaps do not shrink to the byte, and the daemon remembers its last 8,192 results.
    "resident bytes": 16 << 20,
    # A process keeps a few of each from their first use on, which may come after the baseline.
    **dict.fromkeys(["pinned ranges", "events", "streams", "modules"], 8),
    # The driver takes memory of its own for those. A leak of ours shows in the exact counts.
    "GPU bytes": 16 << 20,
}


def _resident_bytes(pid):
    """Without the pages of files, which come in as code is first run."""
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(status.partition("RssAnon:")[2].split()[0])


class Soak:
    def __init__(self, folder, backend, clients, seed):
        self.folder, self.backend, self.clients = folder, backend, clients
        self.directory = folder / "store"
        self.board = shared(Board, folder / "board")
        self.client_dial = shared(Dial, folder / "client-dial")
        self.daemon_dial = shared(Dial, folder / "daemon-dial")
        self.kills, self.pauses = collections.Counter(), collections.Counter()
        self._choose, self._pids = random.Random(seed), {}
        # A keeper that meets a fault says so and ends, and the server starts another.
        self._daemon_errors = (folder / "daemon-errors").open("a+")
        self._serve = subprocess.Popen(
            [PROGRAM, "serve", "--dir", self.directory]
            + [f"--limit={device}={LIMIT_BYTES}" for device in ("cpu", "cuda")],
            env={**os.environ, "FAULTS_DIAL": str(folder / "daemon-dial")},
            stdout=subprocess.DEVNULL,
            stderr=self._daemon_errors,
        )

    def run(self, seconds):
        """Returns what is in use before and after."""
        # The first server has a descriptor that its successors lack, which would hide a leak.
        os.kill(first := self._whole_daemon()[0], signal.SIGKILL)
        self._server = self._whole_daemon(without=first)[0]
        self._work_calmly()
        before = self._settle()
        self._work_roughly(seconds / 2, hits_the_daemon=True)
        # The same server then goes on to the end, so that leaks add up in it.
        self._work_roughly(seconds / 2, hits_the_daemon=False)
        self._work_calmly()
        after = self._settle(before)
        self.board.phase = Phase.EXIT
        self._await(lambda: not self._pids)
        return before, after

    def close(self):
        self.daemon_dial.one_in = 0
        for pid in self._pids.values():
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        self._serve.terminate()
        self._serve.wait()
        self._daemon_errors.close()

    def progress(self):
        seats = self.board.seats
        jobs = {job.__name__: sum(it.done[i] for it in seats) for i, job in enumerate(JOBS)}
        return jobs | {
            it: sum(getattr(seat, it) for seat in seats) for it in ("messages", "blocks")
        }

    def evictions(self):
        lines = cli(self.directory, "metrics").stdout.splitlines()
        return sum(
            int(it.split()[-1]) for it in lines if it.startswith("tensorshm_evictions_total")
        )

    def _let_them_work(self):
        self.board.phase = Phase.WORK
        for number in set(range(self.clients)) - set(self._pids):
            self._pids[number] = client.start(self, number, self._choose.getrandbits(32))
        time.sleep(self._choose.random() * 0.4)
        self._look()

    def _work_calmly(self):
        """Jobs may time out, so a feature that is stuck shows only by never ending well."""
        before, give_up_at = self.progress(), time.monotonic() + 2 * HANG_SECONDS
        while stuck := [what for what, count in self.progress().items() if count == before[what]]:
            assert time.monotonic() < give_up_at, f"these are stuck: {stuck}"
            self._let_them_work()

    def _work_roughly(self, seconds, hits_the_daemon):
        self.client_dial.one_in, self.daemon_dial.one_in = CLIENT_FAULTS, DAEMON_FAULTS
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            self._let_them_work()
            if self._choose.random() < 0.15:
                self._pause(hits_the_daemon)
            elif hits_the_daemon and self._choose.random() < 0.3:
                self._hit_the_daemon()
            else:
                self._kill_a_client()
        self.client_dial.one_in = self.daemon_dial.one_in = 0
        self._check_the_server()

    def _last_words(self):
        self._daemon_errors.seek(0)
        return self._daemon_errors.readlines()[-5:]

    def _look(self):
        assert self._serve.poll() is None, f"the daemon has ended: {self._last_words()}"
        for number, pid in list(self._pids.items()):
            seat = self.board.seats[number]
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                del self._pids[number]
                assert status == 0, f"client {number} failed in {seat.job.decode()}"
            elif time.monotonic() - seat.heard_at > HANG_SECONDS:
                os.kill(pid, signal.SIGUSR1)  # It prints where it is.
                time.sleep(1)
                raise AssertionError(f"client {number} hangs in {seat.job.decode()}")

    def _await(self, condition):
        assert eventually(lambda: self._look() or condition(), 2 * HANG_SECONDS)

    def _kill_a_client(self):
        number = self._choose.randrange(client.STEADY, self.clients)
        seat = self.board.seats[number]
        # One that is starting has nothing to lose, and killing a silent one would hide a hang.
        if not seat.job or time.monotonic() - seat.heard_at > 2:
            return
        pid = self._pids.pop(number)
        os.kill(pid, signal.SIGKILL)
        status = os.waitpid(pid, 0)[1]
        assert status == signal.SIGKILL, f"client {number} failed in {seat.job.decode()}"
        seat.job = b""
        self.kills["clients"] += 1

    def _pause(self, hits_the_daemon):
        """Mostly for a moment, and sometimes for longer than the daemon waits for its keeper."""
        victims = {"clients": self._choose.choice(list(self._pids.values()))}
        if hits_the_daemon:
            self.daemon_dial.one_in = 0
            victims["servers"], victims["keepers"] = self._check_the_server()
        what = self._choose.choice(list(victims))
        os.kill(victims[what], signal.SIGSTOP)
        time.sleep(self._choose.choice([0.05, 0.05, 0.3, 1.3]))
        with contextlib.suppress(ProcessLookupError):
            os.kill(victims[what], signal.SIGCONT)
        self.pauses[what] += 1
        assert max(self._accounted().values(), default=0) <= LIMIT_BYTES + UNREFUSED_BYTES
        self.daemon_dial.one_in = DAEMON_FAULTS

    def _accounted(self):
        """Nothing if a fault strikes the request."""
        status = cli(self.directory, "status", "--json", status=None).stdout or "{}"
        return {it["device"]: it["used_bytes"] for it in json.loads(status).get("memory", [])}

    def _whole_daemon(self, without=None):
        pids = []

        def is_whole():
            pids[:] = daemon_pids(self.directory)
            return len(pids) == 2 and without not in pids

        self._await(is_whole)
        return pids

    def _check_the_server(self):
        server, keeper = self._whole_daemon()
        assert server == self._server, f"a fault has ended the server: {self._last_words()}"
        return server, keeper

    def _hit_the_daemon(self):
        # With no faults meanwhile, since the names are lost if both of its processes end.
        self.daemon_dial.one_in = 0
        server, keeper = self._check_the_server()
        what = self._choose.choice(["servers", "servers", "keepers", "keepers", "restarts"])
        victim = server if what == "servers" else keeper
        if what == "restarts":
            cli(self.directory, "restart")
        else:
            os.kill(victim, signal.SIGKILL)
        self._server = self._whole_daemon(without=victim)[0]
        self.kills[what] += 1
        self.daemon_dial.one_in = DAEMON_FAULTS

    def _names(self):
        return json.loads(cli(self.directory, "ls", "--json").stdout)

    def _enter(self, phase):
        self.board.phase = phase
        steady = self.board.seats[: client.STEADY]
        self._await(
            lambda: len(self._pids) == len(steady) and {it.phase for it in steady} == {phase}
        )

    def _settle(self, baseline=None):
        self._enter(Phase.LET_GO)
        for name in {it["name"] for it in self._names()}:
            cli(self.directory, "rm", name, status=None)  # It may be an old version, or transient.
        for seat in self.board.seats:
            seat.acknowledged_version = 0
        self._enter(Phase.TRIM)
        assert eventually(lambda: not self._names()), f"these are still held: {self._names()}"
        assert eventually(lambda: set(self._accounted().values()) == {0}), self._accounted()
        history = []

        def is_settled():
            time.sleep(0.1)
            history.append(self._in_use())
            if baseline:
                return not leaks(baseline, history[-1])
            return len(history) > 4 and not leaks(history[-1], history[-5])

        eventually(is_settled, 15)
        # A connection of ours that the daemon has not yet closed must not raise the baseline.
        return (
            history[-1] if baseline else min(history[-5:], key=lambda it: it["server: descriptors"])
        )

    def _in_use(self):
        owners = dict(zip(["server", "keeper"], self._whole_daemon(), strict=True))
        owners |= {f"client {number}": pid for number, pid in self._pids.items()}
        labels = "memfd:tensorshm", "standin-gpu"
        in_use = {
            "GPU bytes": self.board.seats[0].gpu_bytes,
            "shared bytes": sum(segment_bytes(owners.values(), it) for it in labels),
        }
        for owner, pid in owners.items():
            in_use[f"{owner}: descriptors"] = len(descriptors(pid))
            in_use[f"{owner}: resident bytes"] = _resident_bytes(pid)
        if self.backend != "host":
            for number in self._pids:
                counts = self.board.seats[number].driver_resources
                for what, count in zip(DRIVER_RESOURCES, counts, strict=True):
                    in_use[f"client {number}: {what}"] = count
        return in_use


def leaks(before, after):
    return [it for it in before if after[it] > before[it] + SLACK.get(it.split(": ")[-1], 0)]
