"""Memory follows its holders, through every kind of death (hazards 1, 2 and 17)."""

import itertools
import os
import random
import signal
import time

import numpy as np
import pytest

import tensorshm
from support.peers import eventually
from support.system import cli, daemon_pid, descriptors, is_running, segment_bytes

SIZE = 32 << 20


def reader(store, rig, times=1):
    tensors = [store.get("a").tensor for _ in range(times)]
    how = yield len(rig.read_bytes(tensors[0]))
    if how == "_exit":
        os._exit(0)
    yield


@pytest.mark.alone
@pytest.mark.parametrize("count", [0, 1, 8])
def test_memory_returns_after_remove_and_the_last_close(store, rig, spawn, used_bytes, count):
    store.put("a", bytes(SIZE), device=rig.device)
    readers = [spawn(reader, 2 if i == 0 else 1) for i in range(count)]
    assert [peer.step() for peer in readers] == [SIZE] * count
    assert len(store.list()[0].holders) == count
    store.remove("a")
    for peer, how in zip(readers, itertools.cycle(["kill", "_exit", "exit"])):
        assert used_bytes() >= SIZE
        if how == "kill":
            peer.kill()
        else:
            peer.resume(how)
            peer.finish()
    assert eventually(lambda: used_bytes() <= 0)
    assert cli(store.directory, "ls", "--json").stdout.strip() == "[]"


@pytest.mark.alone
def test_a_thousand_rounds_hold_only_a_few_versions(store, rig, used_bytes):
    size, daemon = 4 << 20, daemon_pid(store.directory)
    store.put("source", bytes(size), device=rig.device)
    source = store.get("source").tensor
    before = len(descriptors(daemon)), len(descriptors(os.getpid()))
    peak = 0
    for round in range(1000):
        store.put("a", source)
        assert store.get("a").tensor.nbytes == size
        if round % 20 == 0:
            peak = max(peak, used_bytes())
    assert peak <= 8 * size
    assert len(descriptors(daemon)) <= before[0] + 8
    assert len(descriptors(os.getpid())) <= before[1] + 8


@pytest.mark.needs("virtual_memory")
@pytest.mark.alone
def test_a_writer_killed_at_any_moment_leaves_a_whole_version(store, rig, spawn, used_bytes):
    def writer(store, rig):
        store.put("a", bytes(1 << 20), device=rig.device)
        yield
        for value in itertools.cycle(range(1, 255, 2)):
            data = np.full(1 << 20, value, "uint8")
            store.put("a", data, device=rig.device, metadata={"value": str(value)})
            specs, metadata = {"data": (1 << 20, "uint8")}, {"value": str(value + 1)}
            with store.create("a", specs, device=rig.device, metadata=metadata) as draft:
                rig.fill(draft["data"], value + 1, wait=False)

    moments = random.Random(0)
    writers = [spawn(writer) for _ in range(8)]
    [peer.step() for peer in writers]
    for peer in writers:
        version = store.get("a").version
        peer.resume()
        assert eventually(lambda: store.get("a").version > version)  # noqa: B023
        time.sleep(moments.uniform(0, 0.01))
        peer.kill()
        with store.get("a") as entry:
            assert (rig.read(entry.tensor) == int(entry.metadata["value"])).all()
    store.remove("a")
    assert eventually(lambda: used_bytes() <= 0)


@pytest.mark.needs("virtual_memory")
@pytest.mark.parametrize("step", ["allocated", "half written", "written", "committed"])
def test_a_writer_killed_at_each_step_leaves_the_old_version_or_the_new(store, rig, spawn, step):
    def writer(store, rig):
        draft = store.create("a", {"x": (4, "uint8"), "y": (4, "uint8")}, device=rig.device)
        yield "allocated"
        rig.fill(draft["x"], 2)
        yield "half written"
        rig.fill(draft["y"], 2)
        yield "written"
        draft.commit()
        yield "committed"

    store.put("a", {"x": b"\1" * 4, "y": bytearray(b"\1" * 4)}, device=rig.device)
    peer = spawn(writer)
    while peer.step() != step:
        pass
    peer.kill()
    expected = b"\2" * 4 if step == "committed" else b"\1" * 4
    assert [rig.read_bytes(tensor) for tensor in store.get("a").values()] == [expected] * 2


@pytest.mark.parametrize(
    "order", list(itertools.permutations(["writer", "reader", "daemon"])), ids="-".join
)
def test_every_exit_order_is_clean_and_silent(directory, spawn, order):
    def user(store, rig, writes):
        if writes:
            store.put("a", b"abc", device=rig.device)
        entry = store.get("a", timeout=60)
        kept = (
            entry.tensor,
            entry.tensor.__dlpack__(),
            store.create("b", {"x": (1, "bool")}, device=rig.device),
        )
        while True:
            yield rig.read_bytes(kept[0])

    peers = {"writer": spawn(user, True), "reader": spawn(user, False)}
    for name in order:
        assert all(peer.step() == b"abc" for peer in peers.values())
        if name == "daemon":
            cli(directory, "stop", "--force")
        else:
            peers.pop(name).finish()


def test_a_forked_child_reads_the_host_reconnects_and_leaves_its_parent_intact(spawn):
    def parent(store, rig):
        store.put("host", b"abc")
        store.put("device", b"def", device=rig.device, transient=True)
        host, device = store.get("host").tensor, store.get("device")
        draft = store.create("draft", {"x": (4, "uint8")}, device=rig.device)
        if (child := os.fork()) == 0:
            notes = {
                "host": bytes(host).decode(),
                "again": bytes(store.get("host").tensor).decode(),
            }
            calls = {"old": lambda: device.tensor, "new": lambda: store.get("device").tensor}
            for key, call in {**calls, "draft": draft.commit}.items():
                try:
                    notes[key] = bytes(call()).decode()
                except tensorshm.Error as error:
                    notes[key] = str(error)
            store.put("notes", {}, metadata=notes)
            return  # Through the interpreter's whole exit, which drops everything.
        status = os.waitpid(child, 0)[1]
        rig.fill(draft["x"], 1)
        draft.commit()
        yield (
            status,
            store.get("notes").metadata,
            rig.read_bytes(store.get("device").tensor),
            rig.is_gpu,
        )

    peer = spawn(parent, env={"PYTHONWARNINGS": "ignore"})
    status, notes, data, is_gpu = peer.step()
    assert (status, data, notes["host"], notes["again"]) == (0, b"def", "abc", "abc")
    assert all(("spawn" if is_gpu else "def") in notes[key] for key in ("old", "new"))
    assert "the process that created it" in notes["draft"]
    peer.finish()


@pytest.mark.alone
def test_a_lingering_child_neither_pins_memory_nor_hides_a_death(store, rig, spawn, used_bytes):
    def parent(store, rig, size):
        # An empty region of host memory is no reason for the child to hold the rest.
        tensors = {"x": rig.tensor(np.zeros(size, np.uint8)), "none": b""}
        store.put("a", tensors, transient=True)
        kept = [store.create("draft", {"x": (size, "uint8")}, device=rig.device)]
        if rig.is_gpu:
            kept.append(store.get("a"))

        def make():
            if os.fork() == 0:
                store.put("child", {}, metadata={"pid": str(os.getpid())})
                time.sleep(120)
                os._exit(0)
            time.sleep(120)

        yield
        store.get_or_create("claimed", make)

    peer = spawn(parent, SIZE, env={"PYTHONWARNINGS": "ignore"})
    peer.step()
    peer.resume()
    child = int(store.get("child", timeout=60).metadata["pid"])
    try:
        peer.kill()
        assert "a" not in store
        assert store.get_or_create("claimed", dict, timeout=10).version == 1
        assert eventually(lambda: used_bytes() <= 0)
        assert segment_bytes([child], "memfd:") == 0
        assert '"a"' not in cli(store.directory, "ls", "--json").stdout
        assert is_running(child)
    finally:
        os.kill(child, signal.SIGKILL)
