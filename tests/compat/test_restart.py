"""`restart` moves a busy daemon from one release to the other, and back."""

import json
import os
import signal
import threading

import numpy as np

from support import channels, groups
from support.peers import eventually
from support.releases import RELEASED
from support.system import daemon_pids, is_running


def owner(store, rig):
    """Has a transient entry and a claim, and makes the entry when it is told to."""
    store.put("transient", b"t", device="cpu", transient=True)
    claimed, may_finish = threading.Event(), threading.Event()

    def make():
        claimed.set()
        may_finish.wait()
        return b"first"

    making = threading.Thread(target=lambda: store.get_or_create("made", make, device="cpu"))
    making.start()
    claimed.wait()
    yield
    may_finish.set()
    making.join()
    yield


def waiter(store, rig):
    yield
    yield bytes(store.get_or_create("made", lambda: b"second", device="cpu").tensor)


def follower(store, rig):
    store.put("weights", np.full(1000, 1), device=rig.device)
    live, old = store.follow("weights"), store.get("weights")
    store.put("weights", np.full(1000, 2), device=rig.device, metadata={"k": "v"})
    store.put("gone", b"", device="cpu")
    store.remove("gone")
    live.refresh()
    yield
    live.refresh(60)
    yield live.version, set(rig.read(live.tensor)), set(rig.read(old.tensor))


def sender(store, rig):
    store.sender("quiet", device=rig.device).close()
    with store.sender("left", device=rig.device) as gone:
        channels.post(gone, rig, 1)
    tx = store.sender("live", device=rig.device)
    channels.post(tx, rig, 2)
    yield
    channels.post(tx, rig, 3)
    tx.close()
    yield


def rank(store, rig, rank):
    group = store.group("g", rank=rank, size=2, device=rig.device)
    yield
    yield len(group.symmetric(4, "uint8"))


def newcomer(store, rig):
    yield store.get("weights").metadata, store.put("gone", b"", device="cpu")
    yield [channels.values(rig, store.receiver(name)) for name in ("quiet", "left", "live")]
    yield store.put("weights", np.full(1000, 3), device=rig.device)
    yield groups.error_of(store.create, "large", {"x": (1 << 30, "uint8")}, device="cpu")
    yield "transient" in store


def test_everything_in_flight_carries_on(release, other, serve, client, directory):
    def snapshot():
        status = json.loads(release.cli(directory, "status", "--json"))
        return RELEASED.cli(directory, "ls", "--json"), status["entries"], status["channels"]

    serve(release, "--limit=cpu=1GiB")
    owning, waiting, following, sending = peers = [
        client(release, it) for it in (owner, waiter, follower, sender)
    ]
    ranks = [client(release, rank, number) for number in range(2)]
    groups.step_all(peers + ranks)
    waiting.resume()
    following.resume()
    before = snapshot()

    for program in other, release, other:
        program.cli(directory, "restart")
        assert program.is_serving(directory) and snapshot() == before
    # The keeper's copy is whole too.
    server = daemon_pids(directory)[0]
    os.kill(server, signal.SIGKILL)
    assert eventually(lambda: not is_running(server)) and snapshot() == before

    coming = client(other, newcomer)
    assert coming.step() == ({"k": "v"}, 2)
    sending.step()
    assert coming.step() == [[], [1], [2, 3]]
    assert coming.step() == 3 and following.step() == (3, {3}, {1})
    kind, reason = coming.step()
    assert kind == "OutOfMemory" and "limit of 1" in reason
    assert groups.step_all(ranks) == [2, 2]
    owning.step()
    assert waiting.step() == b"first"
    owning.kill()
    assert coming.step() is False
