"""Meeting, and what collectives compute."""

import hashlib
import json
import weakref

import numpy as np
import pytest

import tensorshm
from support import groups
from support.groups import in_threads, run_ranks, step_all
from support.peers import eventually
from support.system import cli


@pytest.mark.parametrize("size", [1, 2, 3])
def test_every_reduction_is_exact_and_has_the_same_bits_on_every_rank(spawn, size):
    def reduce(store, rig, rank, size):
        group = store.group("g", rank=rank, size=size, device=rig.device)
        wrong, digest = [], hashlib.sha256()
        for dtype in groups.REDUCIBLE:
            for op, count in [
                ("sum", 70_000),
                ("sum", 1001),
                ("min", 4096),
                ("max", 7),
                ("sum", 0),
            ]:
                parts = [groups.values(each, count, dtype) for each in range(size)]
                tensor = groups.upload(store, rig, parts[rank])
                assert group.all_reduce(tensor, op) is tensor
                group.check()
                digest.update(rig.read_bytes(tensor))
                if not groups.same(rig.read(tensor), groups.reduced(op, parts)):
                    wrong.append((dtype, op, count))
        yield wrong, digest.digest()

    results = step_all(run_ranks(spawn, size, reduce))
    assert results == [([], results[0][1])] * size


def test_tensors_larger_than_a_stage_are_reduced_gathered_and_broadcast(spawn):
    def large(store, rig, rank, size):
        group = store.group("g", rank=rank, size=size, device=rig.device)
        parts = [groups.values(each, (9 << 20) + 4, "int32") for each in range(size)]
        own, other = (groups.upload(store, rig, parts[rank]) for _ in range(2))
        gathered = group.all_gather(own)
        group.all_reduce(own)
        group.broadcast(other, root=1)
        group.check()
        wanted = np.stack(parts), parts[0] + parts[1], parts[1]
        yield list(map(np.array_equal, map(rig.read, (gathered, own, other)), wanted))

    assert step_all(run_ranks(spawn, 2, large)) == [[True] * 3] * 2


def test_ranks_may_have_different_strides_and_gaps_are_left_alone(store, rig):
    def work(group):
        base = np.arange(48, dtype=np.float32).reshape(6, 8) * (group.rank + 1)
        view = [base[1:5, 2:5], base.T[:4, :3], base[::-1, ::2][:4, :3]][group.rank]
        whole, tensor, before = rig.tensor(base), rig.tensor(view), view.copy()
        gathered = group.all_gather(tensor)
        group.all_reduce(tensor)
        group.check()
        after = np.frombuffer(rig.read_array(whole), np.float32).reshape(6, 8).copy()
        return (
            before,
            gathered if isinstance(gathered, np.ndarray) else rig.read(gathered),
            after,
            base,
            view,
        )

    results = in_threads(store, rig, 3, work)
    parts = [result[0] for result in results]
    for rank, (_, gathered, after, base, view) in enumerate(results):
        base[:] = np.arange(48).reshape(6, 8) * (rank + 1)
        view[:] = sum(parts)
        assert np.array_equal(gathered, parts)
        assert np.array_equal(after, base)


def test_any_dtype_and_odd_sizes_are_gathered_and_broadcast(store, rig):
    def work(group):
        for dtype, shape in [
            ("uint8", (3,)),
            ("bool", ()),
            ("complex64", (2, 1)),
            ("int16", (0, 2)),
        ]:
            parts = np.arange(group.size * np.prod(shape)).astype(dtype).reshape(group.size, *shape)
            tensor = groups.upload(store, rig, parts[group.rank, ...])
            gathered = group.all_gather(tensor)
            group.broadcast(tensor, root=2)
            group.check()
            assert np.array_equal(rig.read(gathered), parts)
            assert np.array_equal(rig.read(tensor), parts[2])

    in_threads(store, rig, 5, work)


def test_a_group_of_the_largest_size_works_and_a_larger_is_refused(store, rig, spawn):
    # In a process of its own: later tests' releases would queue behind its 4,096 mappings.
    def all_ranks(store, rig):
        def work(group):
            bit = np.array([1 << group.rank], np.uint64).view(np.int64)
            tensor = groups.upload(store, rig, bit)
            group.all_reduce(tensor)
            group.check()
            return rig.read(tensor).item()

        yield groups.in_threads(store, rig, 64, work)

    assert spawn(all_ranks).step() == [-1] * 64
    for rank, size, words in [(0, 65, "1 to 64"), (2, 2, "0 to 1"), (-1, 2, "-1"), (0, 0, "size")]:
        with pytest.raises(tensorshm.InvalidArgument, match=words):
            store.group("g", rank=rank, size=size, device=rig.device)


def test_symmetric_buffers_start_zeroed_are_written_by_peers_and_outlive_the_group(spawn):
    def ring(store, rig, rank, size):
        with store.group("g", rank=rank, size=size, device=rig.device) as group:
            buffers = group.symmetric((3, 5), "uint8")
            zeroed = all(rig.read_bytes(it) == bytes(15) for it in buffers)
            stream = rig.late_stream(0.1 * rank) if rig.is_gpu else 0
            group.barrier(stream=stream)
            rig.fill(buffers[(rank + 1) % size], rank + 1, stream, wait=False)
            group.barrier(stream=stream)
        yield zeroed, buffers[0].shape, [set(rig.read_bytes(it)) for it in buffers]

    assert step_all(run_ranks(spawn, 3, ring)) == [(True, (3, 5), [{3}, {1}, {2}])] * 3


@pytest.mark.gpu
def test_a_collective_waits_for_its_stream_and_for_earlier_ones_on_other_streams(spawn):
    def late(store, rig, rank, size):
        group = store.group("g", rank=rank, size=size, device=rig.device)
        tensor = groups.upload(store, rig, np.zeros(4, np.int32))
        first, second = rig.late_stream(0.2 * (rank + 1)), rig.late_stream(0)
        rig.fill(tensor, 1, first, wait=False)
        for stream in first, second, first, second:
            group.all_reduce(tensor, stream=stream)
        group.check()
        yield set(rig.read_bytes(tensor))

    assert step_all(run_ranks(spawn, 2, late)) == [{16}] * 2


@pytest.mark.needs("captured_waits")
def test_replays_of_a_graph_meet_plain_calls_and_the_host_never_waits(spawn):
    def replay(store, rig, rank, size):
        group = store.group("g", rank=rank, size=size, device=rig.device)
        tensor, stream = groups.upload(store, rig, np.ones(1, np.int64)), rig.late_stream(0)

        def call():
            group.all_reduce(tensor, stream=stream)

        with rig.on() as driver:
            again = driver.capture(stream, call) if rank != 2 else call
            yield
            for i in range(30):
                (call if i % 7 == rank else again)()
            yield driver.busy(stream)
        group.check()
        yield rig.read(tensor).item()

    ranks = run_ranks(spawn, 3, replay)
    step_all(ranks)
    assert ranks[0].step()
    step_all(ranks[1:])
    assert step_all(ranks) == [3**30] * 3


@pytest.mark.two_gpus
@pytest.mark.parametrize("are_peers", [True, False])
def test_ranks_on_two_gpus_use_peer_access_or_say_that_there_is_none(spawn, rig, are_peers):
    def across(store, rig, rank, size):
        try:
            group = store.group("g", rank=rank, size=size, device=f"{rig.kind}:{rank}")
        except tensorshm.Error as error:
            yield str(error)
        own = group.symmetric(2, "int32")[rank]
        rig.write(own, np.array([rank, 10], np.int32))
        group.all_reduce(own)
        group.check()
        yield own.device, rig.read(own).tolist()

    if not are_peers and not rig.driver.is_standin:
        pytest.skip("needs the stand-in driver")
    results = step_all(
        run_ranks(spawn, 2, across, env={} if are_peers else {"STANDIN_LACKS": "peer-access"})
    )
    if are_peers:
        assert results == [(f"{rig.kind}:0", [1, 20]), (f"{rig.kind}:1", [1, 20])]
    else:
        assert any("has no peer access" in message for message in results)


@pytest.mark.needs("stream_waits")
def test_a_tensor_that_is_dropped_at_once_lasts_until_its_collective_has_run(store, rig):
    with store.group("g", rank=0, size=1, device=rig.device) as group:
        tensor, stream = rig.tensor(np.ones(2)), rig.late_stream(0.3)
        alive = weakref.ref(tensor)
        group.all_reduce(tensor, stream=stream)
        del tensor
        with rig.on() as driver:
            assert alive() is not None or not driver.busy(stream)
        assert eventually(lambda: alive() is None)


@pytest.mark.gpu
def test_a_graph_keeps_its_group_or_the_capture_is_refused(store, rig):
    group = store.group("g", rank=0, size=1, device=rig.device)
    stream, capture = rig.late_stream(0), lambda: group.barrier(stream=stream)
    with rig.on() as driver:
        if "captured_waits" not in rig.features:
            with pytest.raises(tensorshm.Unsupported, match="cannot be captured"):
                driver.capture(stream, capture)
            return
        replay = driver.capture(stream, capture)
        group = None
        replay()
        driver.wait(stream)
    assert "at step 3" in cli(store.directory, "ls").stdout


def test_a_refused_argument_leaves_the_group_working(store, rig):
    store.put("fixed", np.ones(2, np.float32), device=rig.device)
    good = groups.upload(store, rig, np.ones(2, np.float32))
    expanded = np.lib.stride_tricks.as_strided(np.ones(1), (4,), (0,))
    with store.group("g", rank=0, size=1, device=rig.device) as group:
        for words, call in {
            "not uint8": lambda: group.all_reduce(groups.upload(store, rig, np.ones(2, np.uint8))),
            "'mean'": lambda: group.all_reduce(good, "mean"),
            "read-only": lambda: group.all_reduce(store.get("fixed").tensor),
            "expanded": lambda: group.all_reduce(rig.tensor(expanded)),
            "root": lambda: group.broadcast(good, root=1),
            "`out` has 2 float32": lambda: group.all_gather(rig.tensor(np.ones(2)), out=good),
            "not a tensor": lambda: group.all_reduce([1.0]),
        }.items():
            with pytest.raises((tensorshm.InvalidArgument, tensorshm.Unsupported), match=words):
                call()
        if rig.is_gpu:
            with pytest.raises(tensorshm.InvalidArgument, match="is on cpu"):
                group.all_reduce(np.ones(2))
        group.broadcast(store.get("fixed").tensor)
        group.check()
    with pytest.raises(tensorshm.Closed):
        group.barrier()


def test_a_duplicate_rank_or_another_size_is_refused_and_the_group_still_forms(store, rig, spawn):
    def member(store, rig):
        with store.group("g", rank=1, size=2, device=rig.device) as group:
            yield group.rank, group.size, group.name

    peer = spawn(member)
    assert eventually(lambda: "g" in store)
    [listed] = json.loads(cli(store.directory, "ls", "--json").stdout)
    assert (listed["kind"], listed["size"], listed["holders"][0]["pid"]) == ("group", 2, peer.pid)
    assert "1 of 2" in cli(store.directory, "ls").stdout
    assert "1 group" in cli(store.directory, "stop", status=1).stderr
    with pytest.raises(tensorshm.Conflict, match=f"process {peer.pid} is rank 1"):
        store.group("g", rank=1, size=2, device=rig.device)
    with pytest.raises(tensorshm.Conflict, match="has size 2, not 3"):
        store.group("g", rank=0, size=3, device=rig.device)
    if rig.is_gpu:
        with pytest.raises(tensorshm.Conflict, match="same kind of device"):
            store.group("g", rank=0, size=2, device="cpu")
    with store.group("g", rank=0, size=2, device=rig.device):
        assert peer.step() == (1, 2, "g")


def test_entries_channels_and_groups_share_their_names(store, rig):
    store.put("entry", b"x")
    with store.receiver("channel"), store.group("g", rank=0, size=1, device=rig.device) as group:
        for name in "entry", "channel":
            with pytest.raises(tensorshm.Conflict, match=f"{name}, not a group"):
                store.group(name, rank=0, size=1, device=rig.device)
        for call in store.get, store.receiver, lambda name: store.put(name, b"x"):
            with pytest.raises(tensorshm.Conflict, match="is a group"):
                call("g")
        store.remove("g")
        assert "g" not in store
        with pytest.raises(tensorshm.Closed, match="removed"):
            group.barrier()
