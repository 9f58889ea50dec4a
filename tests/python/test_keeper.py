"""The daemon outlives either of its processes, and an upgrade."""

import contextlib
import os
import random
import resource
import shutil
import signal
import subprocess
import threading
import time

import numpy as np
import pytest

import tensorshm
from support import channels
from support.peers import eventually
from support.system import (
    PROGRAM,
    cli,
    daemon_pids,
    descriptors,
    is_running,
    kill_daemon,
    segment_bytes,
)


def kill(directory, index, number=signal.SIGKILL):
    pid = daemon_pids(directory)[index]
    os.kill(pid, number)
    assert eventually(lambda: not is_running(pid))


@pytest.fixture(params=["server", "keeper, then server", "restart"])
def disturb(request, directory):
    def disturb():
        if request.param == "restart":
            cli(directory, "restart")
            return
        if request.param != "server":
            kill(directory, 1)
        kill(directory, 0)

    return disturb


def test_entries_versions_and_holders_carry_on(store, disturb):
    store.put("a", b"old")
    old = store.get("a")
    store.put("a", b"new", metadata={"k": "v"}, writable=True)
    store.put("gone", b"")
    store.remove("gone")
    new = store.get("a")
    before = cli(store.directory, "ls", "--json").stdout
    disturb()
    assert cli(store.directory, "ls", "--json").stdout == before
    assert (old.stale, new.stale, bytes(store.get("a", writable=True).tensor)) == (
        True,
        False,
        b"new",
    )
    assert store.put("gone", b"") == 2
    new.close()
    with pytest.raises(tensorshm.Timeout, match=str(os.getpid())):
        store.remove("a", wait=0.05)
    old.close()
    assert eventually(lambda: "(old)" not in cli(store.directory, "ls").stdout)
    assert segment_bytes(daemon_pids(store.directory), "tensorshm-segment") == 0


def test_waits_claims_and_transient_entries_carry_on(store, spawn, disturb):
    def owner(store, rig):
        store.put("transient", b"", transient=True)
        claimed = threading.Event()

        def make():
            claimed.set()
            threading.Event().wait()

        threading.Thread(target=store.get_or_create, args=("made", make)).start()
        claimed.wait()
        yield

    peer, results = spawn(owner), {}
    peer.step()
    waits = {
        "late": lambda: store.get("late", timeout=60),
        "made": lambda: store.get_or_create("made", lambda: b"second"),
    }
    threads = [
        threading.Thread(target=lambda key=key: results.update({key: bytes(waits[key]().tensor)}))
        for key in waits
    ]
    [thread.start() for thread in threads]
    disturb()
    assert "transient" in store and not eventually(lambda: results, 0.2)
    store.put("late", b"here")
    peer.kill()
    [thread.join() for thread in threads]
    assert results == {"late": b"here", "made": b"second"} and "transient" not in store


def test_an_owner_that_dies_while_there_is_no_server_is_noticed(store, spawn):
    def owner(store, rig):
        store.put("transient", b"", transient=True)
        _tx = store.sender("c")
        yield

    peer, rx = spawn(owner), store.receiver("c")
    peer.step()
    server = daemon_pids(store.directory)[0]
    os.kill(server, signal.SIGSTOP)
    peer.kill()
    os.kill(server, signal.SIGKILL)
    assert "transient" not in store
    with pytest.raises(tensorshm.PeerLost):
        rx.recv(30)


def test_a_lent_block_and_a_slice_of_it_stay_protected(store, disturb):
    pool = tensorshm.Pool("cpu")
    block = pool.empty(1000, "uint8", framework="numpy")
    block[:] = 7
    store.put("whole", block, copy=False)
    store.put("slice", store.get("whole", framework="numpy").tensor[10:20], copy=False)
    store.remove("whole")
    del block
    disturb()
    assert bytes(store.get("slice").tensor) == b"\7" * 10 and pool.stats().allocated_bytes > 0
    store.remove("slice")
    assert eventually(lambda: pool.stats().allocated_bytes == 0)


def test_channels_carry_on(store, spawn, disturb):
    def holder(store, rig):
        rx = store.receiver("live")
        yield
        _held = rx.recv(30)
        yield

    store.sender("c").send(b"undelivered")
    store.sender("empty").close()
    peer = spawn(holder)
    peer.step()
    tx, unopened = store.sender("live", mode="broadcast", depth=1), store.receiver("live")
    tx.send(b"1")
    peer.step()
    before = channels.listed(store, "live")
    disturb()
    assert channels.listed(store, "live") == before
    assert [bytes(message.tensor) for message in store.receiver("c")] == [b"undelivered"]
    assert list(store.receiver("empty")) == []
    with pytest.raises(tensorshm.Conflict):
        store.sender("live")
    peer.kill()
    assert bytes(unopened.recv(30).tensor) == b"1"
    late = store.receiver("live")
    tx.send(b"2", timeout=30)
    assert bytes(late.recv(30).tensor) == b"2" and channels.listed(store, "live")["lost"] == 1


def test_a_keeper_that_is_stuck_or_told_to_end_is_replaced(store):
    stuck = daemon_pids(store.directory)[1]
    os.kill(stuck, signal.SIGSTOP)
    store.put("a", b"abc")
    assert eventually(lambda: not is_running(stuck))
    kill(store.directory, 1, signal.SIGTERM)
    kill(store.directory, 0)
    assert bytes(store.get("a").tensor) == b"abc"


def test_an_idle_server_replaces_its_keeper_unasked(store):
    store.put("a", b"abc")
    server = daemon_pids(store.directory)[0]
    kill(store.directory, 1)
    children = f"/proc/{server}/task/{server}/children"
    if not os.path.exists(children):
        pytest.skip("this kernel does not list a process's children")
    assert eventually(lambda: open(children).read())  # noqa: SIM115


@pytest.mark.parametrize("how", ["stop", "SIGTERM"])
def test_stopping_ends_both_processes(store, disturb, how):
    store.put("a", b"")
    disturb()
    pids = daemon_pids(store.directory)
    cli(store.directory, "stop", "--force") if how == "stop" else os.kill(pids[0], signal.SIGTERM)
    assert eventually(lambda: not any(map(is_running, pids)))
    assert daemon_pids(store.directory) == []


def test_restart_moves_to_the_program_that_asks_and_a_deleted_one_still_recovers(
    directory, tmp_path
):
    old, new = (shutil.copy(PROGRAM, tmp_path / name) for name in ("old", "new"))
    with subprocess.Popen([old, "serve", "--dir", directory], stdout=subprocess.PIPE) as server:
        try:
            server.stdout.readline()
            store = tensorshm.connect(directory)
            store.put("a", b"abc")
            subprocess.run([new, "restart", "--dir", directory], check=True)
            pids = daemon_pids(directory)
            assert [os.readlink(f"/proc/{pid}/exe") for pid in pids] == [str(new)] * 2
            new.unlink()
            kill(directory, 1)
            kill(directory, 0)
            assert bytes(store.get("a").tensor) == b"abc"
            assert server.poll() is None  # So a container or a service unit goes on.
        finally:
            server.terminate()
    assert server.returncode == 0 and daemon_pids(directory) == []


def test_serve_fails_when_both_processes_are_killed(directory):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([PROGRAM, "serve", "--dir", directory], **pipes) as server:
        server.stdout.readline()
        kill_daemon(directory)
        assert b"names are lost" in server.stderr.read()
    assert server.returncode == 1


@pytest.mark.parametrize("command", ["restart", "stop"])
def test_a_server_that_dies_at_any_moment_of_a_command_changes_nothing_about_it(directory, command):
    for step in range(40):
        with tensorshm.connect(directory) as store:
            version = store.put("a", b"")
        server, keeper = daemon_pids(directory)
        options = ["--force"] if command == "stop" else []
        with subprocess.Popen([PROGRAM, command, "--dir", directory, *options]) as running:
            # Every other time, just when the keeper has gone.
            while step % 2 and is_running(keeper):
                pass
            time.sleep(0 if step % 2 else step * 0.0004)
            with contextlib.suppress(ProcessLookupError):
                os.kill(server, signal.SIGKILL)
        assert running.returncode == 0
        assert (version, len(daemon_pids(directory))) == ((1, 0) if options else (step + 1, 2))


def test_a_keeper_is_replaced_even_when_descriptors_have_run_out(store):
    server, keeper = daemon_pids(store.directory)
    resource.prlimit(server, resource.RLIMIT_NOFILE, (64, 64))
    store.put("a", b"abc")
    _others = [tensorshm.connect(store.directory) for _ in range(100)]
    os.kill(keeper, signal.SIGKILL)
    assert eventually(lambda: not is_running(keeper))
    store.remove("a")  # This has the server start one, with no descriptor to spare.
    os.kill(server, signal.SIGKILL)
    assert eventually(lambda: not is_running(server)) and store.put("a", b"") == 2


@pytest.mark.parametrize(
    ("known", "unknown", "named"),
    [
        (b"--inherit\0", b"--unknown\0", "--inherit"),
        (b"entry/\0", b"other/\0", "record 'entry/a'"),
        (b"member/\0", b"nobody/\0", "record 'member/"),
    ],
    ids=["a flag", "an entry's record", "a member's record"],
)
def test_a_program_that_cannot_read_the_state_changes_nothing(
    store, tmp_path, known, unknown, named
):
    store.put("a", b"abc")
    rx = store.receiver("c")
    before = daemon_pids(store.directory)
    other = tmp_path / "other"
    other.write_bytes(PROGRAM.read_bytes().replace(known, unknown))
    other.chmod(0o755)
    command = [other, "restart", "--dir", store.directory]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "cannot take over" in result.stderr and named in result.stderr
    assert daemon_pids(store.directory) == before
    assert [os.readlink(f"/proc/{pid}/exe") for pid in before] == [str(PROGRAM.resolve())] * 2
    store.sender("c").send(store.get("a"))
    assert bytes(rx.recv(30).tensor) == b"abc"


def test_updates_of_many_segments_and_many_names_reach_the_keeper_whole(store, spawn):
    def owner(store, rig):
        for number in range(400):
            store.put(f"{number:0255}", b"", transient=True)
        yield

    pools = [tensorshm.Pool("cpu") for _ in range(150)]
    blocks = {str(i): pool.empty(1, "uint8", framework="numpy") for i, pool in enumerate(pools)}
    for key, block in blocks.items():
        block[0] = int(key)
    store.put("a", blocks, copy=False)
    peer, keeper = spawn(owner), daemon_pids(store.directory)[1]
    peer.step()
    peer.kill()
    assert len(store.list()) == 1 and daemon_pids(store.directory)[1] == keeper
    kill(store.directory, 0)
    assert [bytes(tensor)[0] for tensor in store.get("a").values()] == list(range(150))
    assert len(store.list()) == 1


def test_a_thousand_kills_under_load_lose_no_version_and_show_no_partial_one(store, spawn):
    def writer(store, rig, name):
        yield
        version = 0
        while "stop" not in store:
            arrays = {key: np.full(2000, version + 1) for key in "ab"}
            assert store.put(name, arrays, if_version=version) == version + 1
            version += 1
            entry = store.get(name, framework="numpy")
            assert entry.version == version and all((t == version).all() for t in entry.values())
            log = f"{name}/log"
            with store.sender(log, capacity=64, transient=True) as tx, store.receiver(log) as rx:
                tx.send(np.array(version))
                assert np.asarray(rx.recv(30).tensor) == version
            time.sleep(0.002)
        yield version

    def reader(store, rig):
        waiter = threading.Thread(target=lambda: store.get("stop", timeout=None))
        waiter.start()
        yield
        seen = 0
        while waiter.is_alive():
            entry = store.get("x", framework="numpy", timeout=30)
            assert entry.version >= seen and all((t == entry.version).all() for t in entry.values())
            seen = entry.version
            time.sleep(0.002)
        yield seen

    def kept_by(pid):
        return sum("memfd" in to or "pipe" in to for to in descriptors(pid).values())

    peers = [spawn(writer, "x"), spawn(writer, "y"), spawn(reader)]
    for peer in peers:
        peer.step()
        peer.resume()
    choose = random.Random(1)
    for _ in range(1000):
        pids = daemon_pids(store.directory)
        time.sleep(choose.random() * 0.004)
        victim = choose.choice(pids)
        os.kill(victim, signal.SIGKILL)
    store.put("stop", b"")
    x, y, seen = (peer.step() for peer in peers)
    [peer.finish() for peer in peers]
    assert (store.get("x").version, store.get("y").version) == (x, y) and min(x, y, seen) > 100
    for name in "x", "y", "stop":
        store.remove(name)
    assert eventually(lambda: list(map(kept_by, daemon_pids(store.directory))) == [0, 0])
