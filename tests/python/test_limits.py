"""`serve --limit`, and logging."""

import contextlib
import os
import re
import signal

import pytest

import tensorshm
from support import groups
from support.peers import eventually
from support.system import BUILD, cli, daemon_pids, kill_daemon, serving

MIB = 1 << 20
STANDIN = {"LD_LIBRARY_PATH": str(BUILD / "standin")}


@contextlib.contextmanager
def limited(directory, *limits, env=None):
    with serving(directory, *(f"--limit={it}" for it in limits), env=env):
        yield tensorshm.connect(directory)


def test_entries_held_old_versions_and_channels_count_against_a_limit(directory):
    with limited(directory, "cpu=10MiB") as store:
        store.put("a", bytes(4 * MIB))
        old = store.get("a")
        store.put("a", bytes(4 * MIB))
        os.kill(daemon_pids(directory)[0], signal.SIGKILL)
        with pytest.raises(
            MemoryError, match=r"limit of 10(\.0)? MiB on the host, where it holds 8"
        ):
            store.put("b", bytes(4 * MIB))
        with pytest.raises(tensorshm.OutOfMemory, match="limit"):
            store.sender("c", device="cpu", capacity=4 * MIB)
        assert [(entry.name, entry.version) for entry in store.list()] == [("a", 2)]
        old.close()
        with store.sender("c", device="cpu", capacity=4 * MIB), pytest.raises(MemoryError):
            store.put("b", bytes(4 * MIB))
        assert eventually(lambda: "c" not in store)
        store.put("b", bytes(4 * MIB))
        store.put("slice of b", store.get("b"), copy=False)


def test_large_metadata_counts_against_the_hosts_limit(directory):
    metadata = {"k": "x" * (4 * MIB)}
    with limited(directory, "cpu=10MiB") as store:
        for name in "ab":
            store.put(name, b"1", metadata=metadata)
        os.kill(daemon_pids(directory)[0], signal.SIGKILL)
        with pytest.raises(tensorshm.OutOfMemory, match="on the host, where it holds 7"):
            store.put("c", b"1", metadata=metadata)
        for name in "ab":
            store.remove(name)
        assert store.put("c", bytes(10 * MIB), metadata={"k": "small"}) == 1


def test_a_large_entry_is_refused_before_it_is_allocated(directory):
    with (
        limited(directory, "cpu=1.5GB") as store,
        pytest.raises(MemoryError, match="daemon's limit"),
    ):
        store.create("a", {"x": (1 << 50, "uint8")}, device="cpu")


def test_a_gpus_own_limit_comes_before_that_of_each_gpu(directory, spawn):
    def publisher(store, rig):
        yield [
            groups.error_of(store.put, it, bytes(5 << 20), device=it)[0]
            for it in ("cuda:0", "cuda:1", "cpu")
        ]

    # The daemon's second GPU is the publisher's first.
    with limited(
        directory,
        "cuda=4Mi",
        "cuda:1=1Mi",
        "cuda:1=1G",
        env={**STANDIN, "CUDA_VISIBLE_DEVICES": "1,0"},
    ):
        assert spawn(publisher, env=STANDIN).step() == ["nothing", "OutOfMemory", "nothing"]
        for pid in daemon_pids(directory):
            with open(f"/proc/{pid}/maps") as maps:
                assert "libcuda" not in maps.read()


@pytest.mark.parametrize("limit", ["cpu", "cpu=", "cpu=-1", "cpu=4 apples", "cpu=nan", "disk=1G"])
def test_a_malformed_limit_is_bad_usage(directory, limit):
    assert "--limit" in cli(directory, "serve", "--limit", limit, status=2).stderr


@pytest.mark.parametrize("end", ["killed", "terminated"])
def test_no_client_starts_a_daemon_that_would_lack_the_limits(directory, end):
    with limited(directory, "cpu=1MiB") as store:
        if end == "killed":
            kill_daemon(directory)
    with pytest.raises(tensorshm.NotFound, match="would lack its limits"):
        store.put("a", bytes(2 * MIB))
    assert "the last one had limits" in cli(directory, "doctor", status=1).stdout
    with limited(directory, "cpu=1MiB"), pytest.raises(MemoryError):
        store.put("a", bytes(2 * MIB))
    cli(directory, "stop")
    assert store.put("a", bytes(2 * MIB)) == 1


def test_a_daemon_with_no_limits_ends_those_of_the_one_before(directory):
    for limits in ["cpu=1MiB"], []:
        with limited(directory, *limits):
            pass
    assert tensorshm.connect(directory).put("a", bytes(2 * MIB)) == 1


def test_the_log_has_a_line_for_each_event_and_names_stay_text(directory, spawn, tmp_path):
    def user(store, rig):
        store.put("größe {}", b"abc")
        store.get("größe {}")
        groups.error_of(store.remove, "missing")
        store.remove("größe {}")
        store.put("brief", b"abc", transient=True)
        yield

    peer = spawn(user, env={"TENSORSHM_LOG": str(tmp_path / "log")})
    peer.step()
    peer.finish()
    assert eventually(lambda: "removed 'brief'" in (tmp_path / "log").read_text())
    lines = (tmp_path / "log").read_text().splitlines()
    assert all(re.match(r"\d{4}-\S+Z tensorshm\[\d+\] ", line) for line in lines)
    for words in "serving", "connected", "published 'größe {}'", "opened", "refused", "removed 'g":
        assert any(words in line for line in lines), words
    to_stderr = spawn(user, env={"TENSORSHM_LOG": "1"})
    to_stderr.step()
    assert "connected" in to_stderr.stderr()
