"""One release's clients with the other's daemon, and with the other's clients."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import tensorshm
from support import channels, groups
from support.releases import RELEASED, TODAY
from support.system import BUILD


def test_a_client_has_the_package_and_the_library_of_its_release(release, client):
    def look(store, rig):
        with open("/proc/self/maps") as maps:
            yield tensorshm.__file__, {it.split()[-1] for it in maps if "libtensorshm" in it}

    package, libraries = client(release, look).step()
    assert Path(package).parent == release.package
    assert {Path(it).parent for it in libraries} == {(release.package / "lib").resolve()}


@pytest.mark.parametrize("daemon", [RELEASED, TODAY], ids=lambda it: f"daemon {it.name}")
class TestBothDaemons:
    @pytest.fixture(autouse=True)
    def served(self, serve, daemon):
        serve(daemon)

    def test_entries_pass_from_one_release_to_the_other(self, release, other, client, rig):
        def writer(store, rig):
            weight = rig.tensor(np.arange(12, dtype="float32").reshape(3, 4))
            tensors = {"weight": weight, "tied": weight, "größe": rig.tensor(np.int64([7]))}
            store.put("a", tensors, device=rig.device, metadata={"step": "1"})
            block = tensorshm.Pool(rig.device).empty(1000, "uint8")
            rig.fill(block, 9)
            store.put("lent", block, copy=False)
            store.put("transient", b"t", device="cpu", transient=True)
            yield
            with store.create(
                "a", {k: (v.shape, v.dtype) for k, v in store.get("a").items()}, device=rig.device
            ) as new:
                rig.write(new["größe"], np.int64([8]))
            yield new.version

        def reader(store, rig):
            entry, lent = store.get("a"), store.get("lent")
            tied = entry["tied"].data_ptr == entry["weight"].data_ptr
            yield entry.metadata, rig.read(entry["weight"])[2].tolist(), tied
            yield set(rig.read_bytes(lent.tensor)), [(it.name, it.nbytes) for it in store.list()]
            yield entry.stale, rig.read(store.get("a")["größe"]).tolist()
            store.move("a", "cpu")
            made = store.get_or_create("made", lambda: b"m", device="cpu")
            yield "transient" in store, store.list("a")[0].devices, bytes(made.tensor)
            yield (
                groups.error_of(store.put, "a", b"", if_version=1)[0],
                groups.error_of(store.receiver, "a")[0],
                groups.error_of(store.remove, "none")[0],
            )

        putting = client(release, writer)
        putting.step()
        getting = client(other, reader)
        assert getting.step() == ({"step": "1"}, [8, 9, 10, 11], True)
        assert getting.step() == ({9}, [("a", 56), ("lent", 1000), ("transient", 1)])
        assert putting.step() == 2
        assert getting.step() == (True, [8])
        putting.kill()
        assert getting.step() == (False, ["cpu"], b"m")
        assert getting.step() == ("Conflict", "Conflict", "NotFound")

    @pytest.mark.parametrize("mode", ["queue", "broadcast"])
    def test_one_channel_has_ends_of_both_releases(self, client, mode):
        def sender(store, rig, mode, first):
            tx = store.sender("c", device=rig.device, mode=mode, depth=4)
            yield
            for value in range(first, first + 50):
                channels.post(tx, rig, value, size=1 + 100 * value)
            tx.close()
            yield

        def receiver(store, rig):
            rx = store.receiver("c", senders=2)
            yield
            yield channels.values(rig, rx)

        receivers = [client(it, receiver) for it in (RELEASED, TODAY)]
        senders = [client(RELEASED, sender, mode, 0), client(TODAY, sender, mode, 50)]
        groups.step_all(receivers + senders)
        first, second, _, _ = groups.step_all(receivers + senders)
        for received in [first, second] if mode == "broadcast" else [first + second]:
            assert sorted(received) == list(range(100))
        for received in first, second:
            by_sender = sorted(received, key=lambda value: value >= 50)
            assert by_sender == sorted(received)

    def test_a_crowd_of_both_releases_is_heard_and_woken(self, release, client):
        def senders(store, rig):
            ends = [store.sender("c", device=rig.device, capacity=64, depth=1) for _ in range(8)]
            number, values = yield
            while True:
                for value in values:
                    channels.post(ends[number], rig, value)
                number, values = yield

        def receiver(store, rig):
            rx = store.receiver("c")
            count = yield groups.error_of(rx.recv, 0)[0]
            while True:
                count = yield [channels.value_of(rig, rx.recv(30)) for _ in range(count)]

        crowds = [client(it, senders) for it in (RELEASED, TODAY)]
        groups.step_all(crowds)
        listener = client(release, receiver)
        assert listener.step() == "Timeout"
        for value in range(16):
            crowds[value % 2].step((value // 2, [value]))
            assert listener.step(1) == [value]
        for crowd in crowds:
            crowd.resume((0, range(20)))
            assert listener.step(20) == list(range(20))
            crowd.step()

    def test_a_waiting_receiver_learns_of_the_daemons_end(self, store, directory, daemon):
        with store.receiver("c") as rx:
            daemon.cli(directory, "stop", "--force")
            with pytest.raises(tensorshm.PeerLost, match="daemon that knew channel"):
                rx.recv(30)

    def test_one_group_has_ranks_of_both_releases_and_sees_a_death(self, release, other, client):
        def rank(store, rig, rank):
            group = store.group("g", rank=rank, size=2, device=rig.device)
            mine = groups.upload(store, rig, np.arange(300_000, dtype="int64") * (rank + 1))
            group.all_reduce(mine)
            yield np.array_equal(rig.read(mine), np.arange(300_000) * 3)
            buffers = group.symmetric(4, "uint8")
            rig.fill(buffers[rank], 5 + rank)
            group.barrier()
            yield [rig.read(it)[0] for it in buffers]
            yield groups.error_of(lambda: (group.barrier(), rig.read(mine), group.check()))[0]

        ranks = [client(release, rank, 0), client(other, rank, 1)]
        assert groups.step_all(ranks) == [True, True]
        assert groups.step_all(ranks) == [[5, 6], [5, 6]]
        ranks[1].kill()
        assert ranks[0].step() == "PeerLost"


def test_cpp_clients_use_the_other_releases_daemon(release, other, serve, client, directory):
    def peer(store, rig):
        store.put("a", {"x": bytes([1, 2, 3])}, device="cpu")
        rx = store.receiver("camera")
        yield
        yield [rig.read_bytes(message.tensor, count=1)[0] for message in rx]

    serve(other)
    watching = client(other, peer)
    watching.step()

    def example(name, *arguments):
        return release.run(release.example(name), *arguments, directory=directory)

    assert example("put_and_get") == "step 7, last value 6\n"
    assert example("checksum", "a", "x") == "cpu 6\n"
    example("camera", "cpu", "20")
    assert watching.step() == list(range(20))
    assert other.is_serving(directory)


def test_both_programs_show_a_daemon_alike(release, serve, client, directory):
    def user(store, rig):
        store.put("a", {"x": np.arange(4)}, device="cpu", metadata={"k": "v"})
        _held, tx = store.get("a"), store.sender("c", device="cpu")
        tx.send(b"waiting")
        _group = store.group("g", rank=0, size=1, device="cpu")
        yield

    serve(release)
    client(RELEASED, user).step()
    for command in ["ls"], ["show", "a"], ["show", "a", "x"]:
        assert TODAY.cli(directory, *command) == RELEASED.cli(directory, *command)
    ours, theirs = (json.loads(it.cli(directory, "ls", "--json")) for it in (TODAY, RELEASED))
    assert [it["name"] for it in ours] == list("acg")
    assert all(new.items() >= old.items() for new, old in zip(ours, theirs, strict=True))


def test_a_file_that_one_release_saved_loads_in_the_other(release, other, client, tmp_path):
    def saver(store, rig, path):
        weight = np.arange(6.0).reshape(2, 3)
        store.put("a", {"x": weight, "tied": weight}, device="cpu", metadata={"k": "v"})
        yield store.save("a", path)

    def loader(store, rig, path):
        store.load("b", path, device="cpu")
        entry = store.get("b", framework="numpy")
        yield (
            entry.metadata["k"],
            entry["tied"].tolist(),
            np.shares_memory(entry["x"], entry["tied"]),
        )

    path = os.fspath(tmp_path / "a.safetensors")
    client(release, saver, path).step()
    assert client(other, loader, path).step() == ("v", [[0, 1, 2], [3, 4, 5]], True)


def later_client(directory, deed):
    return TODAY.run(BUILD / "tests/later_client", directory, deed)


def test_a_new_feature_on_an_older_daemon_is_unsupported_and_names_restart(
    release, serve, directory
):
    serve(release)
    printed = later_client(directory, "feature")
    assert printed.startswith("Unsupported: ") and "lacks teleports" in printed
    assert "`tensorshm restart`" in printed


def test_a_later_manifest_fails_only_its_own_entry(release, other, serve, client, directory):
    def user(store, rig):
        store.put("a", b"abc", device="cpu")
        yield [it.name for it in store.list()], groups.error_of(store.get, "later")[0]

    serve(release)
    assert later_client(directory, "manifest") == "done\n"
    assert client(other, user).step() == (["a", "later"], "Unsupported")


def test_a_daemon_with_limits_refuses_a_manifest_that_it_cannot_count(serve, directory):
    serve(TODAY, "--limit=cpu=1GiB")
    printed = later_client(directory, "manifest")
    assert printed.startswith("Unsupported: ") and "`tensorshm restart`" in printed
