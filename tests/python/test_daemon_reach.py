"""A daemon that an operator can always reach, and that clients cannot lose."""

import concurrent.futures
import contextlib
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

import tensorshm
from support.peers import eventually
from support.system import cli, daemon_pid, daemon_pids, is_running, paused, serving, stopped_server

CALLS = {
    "get": lambda store, timeout: store.get("a", timeout=timeout),
    "follow": lambda store, timeout: store.follow("a", timeout=timeout),
    "claim": lambda store, timeout: store.claim("b", timeout=timeout).__enter__(),
    "get_or_create": lambda store, timeout: store.get_or_create("b", bytes, timeout=timeout),
    "remove": lambda store, timeout: store.remove("c", wait=timeout + 0.01),
}


def test_time_outs_hold_on_old_and_new_connections_while_the_daemon_is_stopped(store):
    store.put("a", b"abc")
    live = store.follow("a")
    calls = [lambda _, timeout: live.refresh(timeout), *CALLS.values()]
    with concurrent.futures.ThreadPoolExecutor(16) as pool, stopped_server(store.directory):
        started = [pool.submit(call, store, timeout) for call in calls for timeout in (0, 0.1)]
        errors = [it.exception(timeout=12) for it in started]
    assert all(isinstance(it, tensorshm.Timeout) and "does not answer" in str(it) for it in errors)
    assert store.put("a", b"new") == 2 and live.refresh()


@pytest.mark.parametrize("reader", ["ends", "stalls"])
def test_the_reader_of_the_log_cannot_harm_the_daemon(directory, reader):
    with serving(directory, env={"TENSORSHM_LOG": "1"}, stderr=subprocess.PIPE) as serve:
        store, pids = tensorshm.connect(directory), daemon_pids(directory)
        if reader == "ends":
            serve.stderr.close()
        store.put(name := "n" * 255, b"abc")
        assert all(store.get(name, timeout=10).version == 1 for _ in range(500))
        assert daemon_pids(directory) == pids
    assert serve.returncode == 0


def test_a_keeper_that_starts_slowly_gets_the_time_and_then_has_everything(store):
    server, first = daemon_pids(store.directory)
    with paused(first):
        store.put("before", b"abc")
        # With no commit meanwhile, the next keeper has not yet answered when it is found.
        children = f"/proc/{server}/task/{server}/children"

        def successors():
            with open(children) as file:
                return set(map(int, file.read().split())) - {first}

        assert eventually(successors)
    (second,) = successors()
    # Until it runs its own program, the server waits for it in posix_spawn.
    commands = [Path(f"/proc/{pid}/cmdline") for pid in (server, second)]
    assert eventually(lambda: commands[0].read_bytes() != commands[1].read_bytes())
    with paused(second):
        for number in range(20):
            store.put(str(number), b"abc")
        assert not eventually(lambda: not is_running(second), 1.5)
    assert daemon_pids(store.directory) == [server, second]
    os.kill(server, signal.SIGKILL)
    assert len(store.list()) == 21


def put_from_threads(store):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        return sorted(pool.map(lambda _: store.put("a", b""), range(200)))


@pytest.mark.parametrize("is_supervised", [False, True])
def test_a_deleted_directory_is_made_again_for_those_who_need_the_daemon(directory, is_supervised):
    with serving(directory) if is_supervised else contextlib.nullcontext():
        store = tensorshm.connect(directory)
        store.put("a", b"")
        if is_supervised:
            store.close()
        shutil.rmtree(directory)
        assert eventually((directory / "daemon.sock").exists)
        assert put_from_threads(tensorshm.connect(directory)) == list(range(2, 202))


@pytest.mark.parametrize("file", ["daemon.sock", "daemon.lock", "daemon.limited"])
def test_each_deleted_file_is_made_again_unasked(directory, file):
    with serving(directory, "--limit=cpu=1MiB"):
        tensorshm.connect(directory).put("a", b"")
        (directory / file).unlink()
        assert eventually((directory / file).exists)
        assert tensorshm.connect(directory).put("a", b"") == 2


def test_a_daemon_that_loses_its_directory_to_another_says_so(directory):
    with serving(directory, "--limit=cpu=1MiB", stderr=subprocess.PIPE) as serve:
        with stopped_server(directory):
            shutil.rmtree(directory)
            _other = tensorshm.connect(directory)
        assert serve.wait(30) == 1 and b"another daemon took" in serve.stderr.read()


def test_a_directory_that_was_made_again_for_nobody_goes_with_the_last_client(directory):
    with tensorshm.connect(directory) as store:
        store.put("a", b"")
        pid = daemon_pid(directory)
        shutil.rmtree(directory)
        assert eventually((directory / "daemon.sock").exists)
    assert eventually(lambda: not is_running(pid)) and not directory.exists()


def test_a_store_that_meets_another_daemon_leaves_the_first_for_good(directory, tmp_path):
    with tensorshm.connect(directory) as store, concurrent.futures.ThreadPoolExecutor(1) as pool:
        store.put("a", b"")
        waiter = pool.submit(store.get, "b", timeout=60)
        assert eventually(lambda: "connections  1" in cli(directory, "status").stdout)
        directory.rename(tmp_path / "old")
        try:
            tensorshm.connect(directory).put("b", b"abc")
            put_from_threads(store)
            assert bytes(waiter.result().tensor) == b"abc"
            first = store.get("a").version + 1
            assert put_from_threads(store) == list(range(first, first + 200))
        finally:
            cli(tmp_path / "old", "stop", "--force")


def test_a_daemon_out_of_descriptors_says_so_and_still_serves_its_operator(directory):
    with serving(directory, prefix=["prlimit", "--nofile=128:128"]) as serve:
        stores = [tensorshm.connect(directory)]
        with pytest.raises(tensorshm.Error, match="out of file descriptors"):
            for number in range(128):
                stores[0].put(str(number), b"abc")
        stores += [tensorshm.connect(directory) for _ in range(50)]
        with concurrent.futures.ThreadPoolExecutor(30) as pool:
            waits = [pool.submit(it.get, "later", timeout=60) for it in stores[:30]]
            refused = next(concurrent.futures.as_completed(waits)).exception()
            assert "out of file descriptors" in str(refused)
            doctor = cli(directory, "doctor", status=1).stdout
            assert re.search("daemon.*out of file descriptors", doctor)
            for command in "ls", "metrics", "top", "status", "rm " + " ".join("0123456789"):
                cli(directory, *command.split())
            stores[0].put("later", b"")
        assert all(bytes(it.get("10").tensor) == b"abc" for it in stores)
        cli(directory, "stop", "--force")
        assert serve.wait(30) == 0


def test_past_the_limit_on_connections_the_longest_idle_gives_way(store):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 9000:
        pytest.skip("needs 9,000 descriptors")
    with contextlib.ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        for _ in range(8200):
            silent = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            silent.connect(f"{store.directory}/daemon.sock")
        assert "connections  8191" in cli(store.directory, "status").stdout
        assert store.put("a", b"abc") == 1
