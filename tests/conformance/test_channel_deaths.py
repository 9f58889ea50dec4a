"""A channel when a sender, a receiver or the daemon dies (hazards 2 and 17)."""

import os
import signal
import time

import pytest

import tensorshm
from support import channels, chaos
from support.channels import post, value_of, values
from support.peers import eventually
from support.system import cli, daemon_pid, descriptors, stopped_server


def holder(store, rig, count, scribbles=False):
    rx = store.receiver("c")
    yield
    held = [rx.recv(30) for _ in range(count)]
    if scribbles:
        rig.fill(held[0].tensor, 99, rig.late_stream(0.5), wait=False)
    yield


@pytest.mark.needs("virtual_memory")
def test_a_killed_senders_whole_messages_arrive_and_then_its_loss_is_told_once(store, rig, spawn):
    def sender(store, rig):
        tx = store.sender("c", device=rig.device, capacity=1000)
        channels.post(tx, rig, 1)
        channels.post(tx, rig, 2)
        channels.await_usage(tx, "2 waiting for a receiver to connect", size=1000)
        half_written = tx.reserve({"x": (64, "uint8")})
        rig.fill(half_written["x"], 3)
        if rig.is_gpu:
            channels.post(tx, rig, 4, stream=rig.late_stream(60))
            channels.post(tx, rig, 5)
        yield

    peer = spawn(sender)
    peer.step()
    peer.kill()
    rx = store.receiver("c")
    assert [value_of(rig, rx.recv(30)) for _ in range(2)] == [1, 2]
    with pytest.raises(tensorshm.PeerLost, match="died without closing"):
        list(rx)
    with pytest.raises(tensorshm.Timeout):
        rx.recv(0.01)
    post(store.sender("c", device=rig.device), rig, 6)
    assert values(rig, rx) == [6]


def test_a_senders_death_is_no_error_while_another_goes_on(store, rig, spawn):
    def sender(store, rig):
        _tx = store.sender("c", device=rig.device)
        yield
        os._exit(0)

    rx, peer = store.receiver("c"), spawn(sender)
    with store.sender("c", device=rig.device) as tx:
        peer.step()
        peer.resume()
        peer.process.wait()
        assert "c" in store
        post(tx, rig, 1)
    assert values(rig, rx) == [1]


@pytest.mark.parametrize("mode", ["queue", "broadcast"])
def test_what_a_killed_receiver_held_is_freed_and_counted_as_lost(store, rig, spawn, mode):
    peer = spawn(holder, 2)
    peer.step()
    with store.sender("c", device=rig.device, mode=mode, depth=3) as tx:
        for value in range(3):
            post(tx, rig, value)
        peer.step()
        assert [(r["pid"], r["held"]) for r in channels.listed(store)["receivers"]] == [
            (peer.pid, 2)
        ]
        rx = store.receiver("c")
        peer.kill()
        for value in range(3, 5):
            post(tx, rig, value)
    found = [(message.sequence, value_of(rig, message)) for message in rx]
    assert found == [(n, n) for n in range(2 if mode == "queue" else 3, 5)]
    assert channels.listed(store)["lost"] == 2


def test_a_loss_is_counted_although_the_sender_sees_the_death_before_the_daemon(store, rig, spawn):
    peer = spawn(holder, 1)
    peer.step()
    with store.sender("c", device=rig.device, depth=1) as tx:
        post(tx, rig, 1)
        peer.step()
        with stopped_server(store.directory):
            peer.kill()
            time.sleep(0.5)  # From then on, a sender that has to wait looks for deaths itself.
            with pytest.raises(tensorshm.Timeout):
                post(tx, rig, 2, timeout=0)
        post(tx, rig, 2)
        assert channels.listed(store)["lost"] == 1


@pytest.mark.gpu
@pytest.mark.alone
def test_gpu_memory_that_a_dead_receiver_could_write_to_is_not_used_again(
    store, rig, spawn, used_bytes
):
    peer = spawn(holder, 1, True)
    peer.step()
    with store.sender("c", device=rig.device, capacity=64 << 20) as tx:
        with tx.reserve({"x": (64, "uint8")}) as out:
            in_old_ring = out["x"]
            rig.fill(in_old_ring, 0)
        peer.step()
        post(tx, rig, 1)
        straddling = tx.reserve({"x": (64, "uint8")}, metadata={"k": "v"})
        rig.fill(straddling["x"], 3)
        peer.kill()
        assert "c" in store
        post(tx, rig, 2)
        assert straddling.commit() == 3
        with store.receiver("c") as rx:
            messages = [rx.recv(30) for _ in range(3)]
            rig.fill(in_old_ring, 99)
            assert [value_of(rig, message) for message in messages] == [1, 2, 3]
            assert messages[2].metadata == {"k": "v"}
        del messages, in_old_ring
        one_ring, contexts = 66 << 20, 0 if rig.driver.is_standin else 8 << 20
        assert eventually(lambda: used_bytes() <= one_ring + contexts)


@pytest.mark.needs("virtual_memory")
@pytest.mark.gpu
def test_a_sender_whose_gpu_faults_gets_an_error_and_counts_as_dead(store, rig, spawn):
    def sender(store, rig):
        store.put("read-only", bytes(64), device=rig.device)
        forbidden, tx = store.get("read-only").tensor, store.sender("c", device=rig.device)
        stream = rig.late_stream(0.2)
        with rig.on() as driver:
            driver.write_byte(forbidden.data_ptr, stream)
        channels.post(tx, rig, 1, stream=stream)
        try:
            tx.close()
        except tensorshm.DeviceError:
            yield "told"

    if rig.driver.is_amd:
        pytest.skip("a fault ends the process on AMD")
    rx = store.receiver("c")
    assert spawn(sender).step() == "told"
    with pytest.raises(tensorshm.PeerLost):
        rx.recv(30)


def test_a_running_channel_outlives_the_daemon_and_still_notices_deaths(store, rig, spawn):
    peer = spawn(holder, 1)
    peer.step()
    with store.sender("c", device=rig.device, mode="broadcast", depth=1) as tx:
        rx = store.receiver("c")
        post(tx, rig, 0)
        peer.step()
        cli(store.directory, "stop", "--force")
        store.close()
        peer.kill()
        for value in range(1, 5):
            assert value_of(rig, rx.recv(30)) == value - 1
            post(tx, rig, value)
    assert values(rig, rx) == [4]


@pytest.mark.parametrize("timeout", [30, 0])
def test_a_receiver_is_told_of_its_senders_death_with_no_daemon(store, rig, spawn, timeout):
    def sender(store, rig):
        tx = store.sender("c", device=rig.device)
        channels.post(tx, rig, 1)
        yield

    def is_told():
        with pytest.raises((tensorshm.PeerLost, tensorshm.Timeout)) as raised:
            rx.recv(timeout)
        return raised.type is tensorshm.PeerLost

    rx, peer = store.receiver("c"), spawn(sender)
    peer.step()
    assert value_of(rig, rx.recv(30)) == 1
    cli(store.directory, "stop", "--force")
    peer.kill()
    assert eventually(is_told)


def test_a_forked_child_neither_uses_nor_ends_nor_prolongs_its_parents_ends(store, rig, spawn):
    def parent(store, rig):
        tx, rx = store.sender("c", device=rig.device), store.receiver("other")
        rx.fileno()
        for lingers in (False, True):
            child = os.fork()
            if child == 0:
                refused = 0
                for call in lambda tx=tx: tx.send({}), rx.recv:
                    try:
                        call()
                    except tensorshm.Closed as error:
                        refused += "forked child" in str(error)
                tx.close()
                del tx, rx, call
                if lingers:
                    signal.pause()
                os._exit(refused)
            if not lingers:
                assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
        channels.post(tx, rig, 1)
        yield child

    rx, peer = store.receiver("c"), spawn(parent)
    child = peer.step()
    try:
        assert value_of(rig, rx.recv(30)) == 1
        peer.kill()
        with pytest.raises(tensorshm.PeerLost):
            rx.recv(30)
    finally:
        os.kill(child, signal.SIGKILL)


@pytest.mark.gpu
def test_a_forked_child_of_a_gpu_process_sends_host_messages(store, spawn):
    def parent(store, rig):
        store.put("a", b"x", device=rig.device)
        with rig.on():
            if (child := os.fork()) == 0:
                with store.sender("c") as tx:
                    tx.send(b"x")
                    tx.reserve({"x": (1, "uint8")}).commit()
                os._exit(0)
        yield os.waitpid(child, 0)[1]

    rx = store.receiver("c")
    assert spawn(parent).step() == 0
    assert len(list(rx)) == 2


@pytest.mark.alone
@pytest.mark.parametrize("mode", ["queue", "broadcast"])
def test_seeded_kills_tear_duplicate_stall_and_leak_nothing(store, rig, spawn, used_bytes, mode):
    def supervisor(store, rig, mode, kills):
        yield chaos.run(store, rig, mode, kills)

    def kept_by_daemon():
        return [to for to in descriptors(daemon).values() if "memfd" in to or "pipe" in to]

    daemon = daemon_pid(store.directory)
    before, kills = kept_by_daemon(), 25 if rig.is_gpu else 500
    peer = spawn(supervisor, mode, kills)
    assert peer.step() > kills
    peer.finish()
    if mode == "queue":
        with store.receiver("c") as rx, pytest.raises((tensorshm.PeerLost, tensorshm.Timeout)):
            while True:
                rx.recv(0)
    assert eventually(lambda: "c" not in store and kept_by_daemon() == before)
    assert eventually(lambda: used_bytes() <= 0)
