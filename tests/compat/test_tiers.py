"""Spares and evictable entries, where the other side is the first release."""

import subprocess

import pytest

import tensorshm
from support import groups, tiers
from support.releases import RELEASED, TODAY
from support.tiers import is_right, places, publish


def reader(store, rig):
    name = yield
    while True:
        with store.get(name) as entry:
            seen = entry["rest"].device, tiers.is_right(rig, entry)
        name = yield *seen, [(it.name, it.devices) for it in store.list()]


@pytest.mark.gpu
def test_a_released_client_opens_entries_that_have_spares_or_are_evicted(
    serve, client, rig, directory
):
    serve(TODAY, *tiers.limits(rig, 4))
    store, old = tensorshm.connect(directory), client(RELEASED, reader)
    publish(store, rig, "ab")
    store.get("a").close()
    assert places(store) == ("a", "b", "a")
    old.step()
    listed = [("a", [rig.device]), ("b", ["cpu"])]
    assert old.step("a") == (rig.device, True, listed)
    assert old.step("b") == ("cpu", True, listed)  # It cannot bring it back.
    assert is_right(rig, store.get("b", timeout=30)) and places(store) == ("b", "a", "b")


@pytest.mark.gpu
def test_a_released_client_moves_an_entry_that_has_a_spare(serve, rig, directory):
    serve(TODAY, *tiers.limits(rig, 4))
    store = tensorshm.connect(directory)
    publish(store, rig, "a", device="cpu")
    store.move("a", rig.device, keep=True)
    RELEASED.cli(directory, "move", "a", "cpu")
    assert store.usage()["cpu"].used_bytes == 4 << 20
    RELEASED.cli(directory, "move", "a", rig.device)
    assert store.make_room(rig.device, 1) and is_right(rig, store.get("a"))


def test_what_takes_no_copy_gives_way_to_a_released_client(serve, client, rig, directory):
    def writer(store, rig):
        yield store.put("n", bytes(4 << 20), device="cpu")

    serve(TODAY, "--limit=cpu=8MiB")
    store = tensorshm.connect(directory)
    publish(store, rig, "ab", device="cpu")
    assert client(RELEASED, writer).step() == 1 and places(store)[1] == "bn"


def test_a_released_daemon_refuses_what_it_lacks_and_serves_the_rest(serve, rig, directory):
    serve(RELEASED)
    store = tensorshm.connect(directory)
    publish(store, rig, "a", device="cpu", evictable=False)
    refused = [lambda: publish(store, rig, "b"), store.usage]
    refused += [lambda: store.move("a", rig.device, keep=True)] * rig.is_gpu
    for call in refused:
        kind, reason = groups.error_of(call)
        assert kind == "Unsupported" and "tensorshm restart" in reason
    assert (store.info("a").evictable, store.info("a").last_used) == (False, 0)
    assert store.make_room("cpu", 1 << 20) and not store.make_room("cpu", 1 << 50)
    assert is_right(rig, store.get("a")) and "b" not in store


def test_the_daemon_goes_back_to_the_release_once_nothing_is_evictable(serve, rig, directory):
    serve(TODAY, "--limit=cpu=4MiB")
    store = tensorshm.connect(directory)
    publish(store, rig, "ab", device="cpu")
    command = [RELEASED.program, "restart", "--dir", directory]
    assert subprocess.run(command, capture_output=True).returncode != 0
    assert TODAY.is_serving(directory) and store.info("b").evictable
    publish(store, rig, "b", device="cpu", evictable=False)
    RELEASED.cli(directory, "restart")
    assert RELEASED.is_serving(directory) and is_right(rig, store.get("b"))
