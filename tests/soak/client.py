"""One client, in a forked process. The first two are never killed, so that leaks add up in them."""

import ctypes
import faulthandler
import gc
import os
import random
import signal
import time
import traceback

import tensorshm
from support.rigs import make_rig

from .board import Phase
from .data import check, new_contents
from .jobs import JOBS, SOCIAL

STEADY = 2
_RACES = (
    tensorshm.NotFound,
    tensorshm.Conflict,
    tensorshm.Timeout,
    tensorshm.Closed,
    tensorshm.PeerLost,
)


class Client:
    def __init__(self, soak, number, seed):
        self.number, self.is_steady, self.client_count = number, number < STEADY, soak.clients
        self.folder, self.board, self.seat = soak.folder, soak.board, soak.board.seats[number]
        self.choose = random.Random(seed)
        self.rig = make_rig(soak.backend)
        self.patience = 0.3 if self.rig.is_gpu else 0.1
        self.store = tensorshm.connect(soak.directory, autostart=False)
        self.follower, self._held = None, []
        self._lasting_rig = make_rig(soak.backend)
        tensors, metadata = new_contents(self.choose, "fixed")
        self.lasting_contents = self.on_device(tensors, self._lasting_rig), metadata
        if self.is_steady:  # This makes the staging buffers and the lifeline that a process keeps.
            self.store.put(
                f"warm/{number}", bytes(32 << 20), device=self.rig.device, transient=True
            )
            for device in self.rig.device, "cpu":
                self.store.move(f"warm/{number}", device)
                self.store.save(f"warm/{number}", self.folder / f"{number}.safetensors")
        self._daemon_dial = soak.daemon_dial
        self._faults = ctypes.CDLL(None)
        self._faults.faults_start(bytes(soak.folder / "client-dial"), ctypes.c_uint64(seed))

    def name(self):
        return f"entry/{self.choose.randrange(8)}"

    def device(self):
        return self.choose.choice(["cpu", self.rig.device, self.rig.device])

    def on_device(self, tensors, rig=None):
        return {key: (rig or self.rig).tensor(array) for key, array in tensors.items()}

    def hold(self, entry):
        """It is checked now, and again once other jobs have had the chance to spoil it."""
        check(self.rig, entry)
        self._held.append((dict(entry.items()), entry.metadata))
        if len(self._held) > 3:
            check(self.rig, *self._held.pop(self.choose.randrange(4)))

    def run(self):
        while (phase := self.board.phase) != Phase.EXIT:
            self.seat.heard_at = time.monotonic()
            if phase == Phase.WORK:
                self._do(self._next_job())
            elif not self.is_steady:
                return self._let_go()
            else:
                self._let_go()
                if phase == Phase.TRIM:
                    self._trim()
                time.sleep(0.02)
            self.seat.phase = phase

    def _next_job(self):
        """For part of each second, all clients do the same job, and so meet."""
        turn, part = divmod(time.monotonic(), 0.7)
        return SOCIAL[int(turn) % len(SOCIAL)] if part < 0.2 else self.choose.choice(JOBS)

    def _faults_so_far(self):
        return self._faults.faults_so_far() + self._daemon_dial.system_faults

    def _do(self, job):
        self.seat.job, before = job.__name__.encode()[:23], self._faults_so_far()
        try:
            job(self)
            self.seat.done[JOBS.index(job)] += 1
        except _RACES:
            pass
        except tensorshm.Error as error:
            if "the daemon's limit" in str(error):
                self.seat.over_limit += 1
            elif self._faults_so_far() == before:
                raise
            else:
                self.seat.refused += 1
        if self.rig.is_gpu:
            self.rig.free_all()

    def _let_go(self):
        while self._held:
            check(self.rig, *self._held.pop())
        self.follower = None
        gc.collect()

    def _trim(self):
        self.store.list()  # A call that timed out took the idle connection along.
        for device in "cpu", self.rig.device:
            tensorshm.default_pool(device).trim()
        ctypes.CDLL(None).malloc_trim(0)
        if self.rig.is_gpu:
            with self.rig.on() as driver:
                self.seat.gpu_bytes = 0 if driver.is_standin else driver.used_bytes()
            counts = self.seat.driver_resources
            counts[:] = [self._faults.faults_in_use(it) for it in range(len(counts))]


def start(soak, number, seed):
    """Returns its process id."""
    soak.board.seats[number].heard_at = time.monotonic()
    if pid := os.fork():
        return pid
    try:
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR1)
        Client(soak, number, seed).run()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    os._exit(1)
