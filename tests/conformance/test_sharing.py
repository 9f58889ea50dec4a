"""The pool, and publishing with no copy."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorshm
from support.peers import eventually
from support.rigs import View

SIZE = 4096


@pytest.fixture
def pool(rig):
    with tensorshm.Pool(rig.device) as pool:
        yield pool


def filled(pool, rig, value):
    tensor = pool.empty(SIZE, "uint8")
    rig.fill(tensor, value)
    return tensor


def holder(store, rig, name, writable=False):
    entry = store.get(name, writable=writable)
    while True:
        if value := (yield {key: rig.read(tensor).tolist() for key, tensor in entry.items()}):
            rig.fill(entry.tensor, value)


def test_a_pool_gives_tensors_and_takes_them_back(pool, rig):
    tensor = pool.empty((2, 3), np.float32)
    assert (tensor.shape, tensor.dtype, tensor.device, tensor.writable) == (
        (2, 3),
        "float32",
        rig.device,
        True,
    )
    assert (pool.stats().allocated_bytes, pool.trim()) == (256, 0)
    address = tensor.data_ptr
    del tensor
    assert pool.empty(7, "int8").data_ptr == address
    assert pool.trim() == pool.stats().peak_reserved_bytes == 2 << 20
    assert pool.empty((0, 2), "int8").nbytes == 0
    assert tensorshm.default_pool(rig.device) is tensorshm.default_pool(rig.device)


def test_a_tensor_outlives_its_pool(rig):
    with tensorshm.Pool(rig.device, max_bytes=2 << 20) as pool:
        tensor = filled(pool, rig, 3)
        with pytest.raises(MemoryError, match="max_bytes=2097152"):
            pool.empty(2 << 20, "uint8")
    with pytest.raises(tensorshm.Closed):
        pool.empty(1, "uint8")
    assert rig.read_bytes(tensor) == b"\3" * SIZE


def test_a_pool_refuses_what_is_not_its_own(pool, rig):
    with pytest.raises(tensorshm.InvalidArgument, match="not a block"):
        pool.record_stream(rig.tensor(np.ones(3)), 0)
    with pytest.raises(tensorshm.InvalidArgument, match="negative"):
        pool.empty(-1, "uint8")


@pytest.mark.gpu
def test_record_stream_keeps_a_block_until_that_streams_work_is_done(pool, rig):
    result, tensor = rig.tensor(np.zeros(SIZE, "uint8")), filled(pool, rig, 1)
    address, late = tensor.data_ptr, rig.late_stream(0.5)
    with rig.on() as driver:
        driver.copy(result.data_ptr, address, SIZE, late)
        pool.record_stream(View(tensor, (8,), offset=16), late)
        del tensor
        assert pool.empty(SIZE, "uint8").data_ptr != address and driver.busy(late)
        driver.wait(late)
        driver.destroy_stream(late)
    assert rig.read_bytes(result) == b"\1" * SIZE
    assert pool.trim() == 2 << 20


@pytest.mark.gpu
def test_publishing_and_dlpack_come_after_the_allocating_stream(store, pool, rig):
    late = rig.late_stream(0.2)
    tensor = pool.empty(SIZE, "uint8", stream=late)
    rig.fill(tensor, 7, late, wait=False)
    store.put("a", tensor, copy=False)
    assert rig.read_bytes(store.get("a").tensor) == b"\7" * SIZE


def test_readers_see_the_very_memory_with_its_offsets_and_strides(store, pool, rig, spawn):
    block = filled(pool, rig, 1)
    rig.fill(View(block, (2,), offset=3), 2)
    views = {
        "all": View(block, (6,)),
        "stepped": View(block, (2, 2), (1, 3), 1),
        "none": View(block, (0,)),
    }
    store.put("a", {**views, "tied": views["all"]}, copy=False, metadata={"k": "v"})
    reader = spawn(holder, "a")
    expected = {"all": [1, 1, 1, 2, 2, 1], "stepped": [[1, 2], [1, 1]], "none": []}
    assert reader.step() == {**expected, "tied": expected["all"]}
    rig.fill(block, 9)
    assert reader.step()["stepped"] == [[9, 9], [9, 9]]
    assert (store.list()[0].nbytes, store.list()[0].devices) == (10, [rig.device])


@pytest.mark.parametrize("ending", ["finish", "kill"])
def test_a_published_block_is_not_reused_while_anybody_holds_it(store, pool, rig, spawn, ending):
    store.put("a", filled(pool, rig, 1), copy=False)
    reader = spawn(holder, "a")
    reader.step()
    store.remove("a")
    others = [filled(pool, rig, 2) for _ in range(3)]
    assert reader.step() == {"data": [1] * SIZE}
    getattr(reader, ending)()
    assert eventually(lambda: pool.stats().allocated_bytes == len(others) * SIZE)


def test_a_block_that_was_published_writable_is_never_reused(store, pool, rig, spawn):
    tensor = filled(pool, rig, 1)
    store.put("a", tensor, copy=False, writable=True)
    writer = spawn(holder, "a", True)
    writer.step()
    writer.step(5)
    assert rig.read_bytes(tensor) == b"\5" * SIZE
    writer.kill()
    address = tensor.data_ptr
    del tensor
    store.remove("a")
    assert eventually(lambda: pool.stats().retired_bytes == SIZE)
    assert pool.empty(SIZE, "uint8").data_ptr != address
    assert (pool.trim(), pool.stats().retired_bytes) == (2 << 20, 0)


def test_many_versions_of_one_tensor_cost_no_descriptors(store, pool, rig):
    tensor = filled(pool, rig, 1)
    store.put("a", tensor, copy=False)
    before = len(os.listdir("/proc/self/fd"))
    assert [store.put("a", tensor, copy=False) for _ in range(200)][-1] == 201
    assert len(os.listdir("/proc/self/fd")) <= before + 2


def republisher(store, rig, source, name):
    from support.rigs import View

    store.put(name, View(store.get(source).tensor, (4,), offset=2), copy=False)
    yield


@pytest.mark.needs("virtual_memory")
@pytest.mark.parametrize("made_by", ["pool", "copy", "draft"])
def test_a_slice_outlives_its_republishers_and_its_sources_name(store, pool, rig, spawn, made_by):
    if made_by == "draft":
        with store.create("a", {"data": (SIZE, "uint8")}, device=rig.device) as draft:
            rig.fill(draft.tensor, 1)
    else:
        store.put("a", filled(pool, rig, 1), copy=made_by == "copy")
    peer = spawn(republisher, "a", "b")
    peer.step()
    peer.finish()
    store.put("c", store.get("b"), copy=False)
    store.remove("b")
    with pytest.raises(tensorshm.Timeout, match="entry:c"):
        store.remove("a", wait=0.05)
    reader = spawn(holder, "c")
    reader.step()
    store.remove("c")
    other = filled(pool, rig, 2)
    assert reader.step() == {"data": [1] * 4}
    reader.kill()
    assert eventually(lambda: pool.stats().allocated_bytes == other.nbytes)


@pytest.mark.needs("virtual_memory")
def test_a_pools_entry_outlives_its_publisher(store, rig, spawn):
    def publisher(store, rig):
        tensor = tensorshm.default_pool(rig.device).empty(4, "uint8")
        rig.fill(tensor, 6)
        yield store.put("a", tensor, copy=False)

    peer = spawn(publisher)
    peer.step()
    peer.finish()
    assert rig.read_bytes(store.get("a").tensor) == b"\6" * 4


def test_what_cannot_be_shared_is_refused_with_the_reason(store, pool, rig):
    block = filled(pool, rig, 1)
    store.put("gone", block)
    gone = store.get("gone").tensor
    store.put("gone", block)
    cases = {
        "malloc.*tensorshm.Pool": np.ones(3),
        "negative stride": View(block, (3,), (-1,), 2),
        "'gone' that does not have that name": gone,
    }
    if "virtual_memory" not in rig.features:
        del cases["'gone' that does not have that name"]  # It is this process's plain memory.
    for reason, tensor in cases.items():
        with pytest.raises(tensorshm.Unsupported, match=f"'bad'.*{reason}"):
            store.put("a", {"good": block, "bad": tensor}, copy=False)
    with pytest.raises(PermissionError, match="writable=True"):
        store.put("a", store.get("gone"), copy=False, writable=True)
    if rig.is_gpu:
        with pytest.raises(tensorshm.Unsupported, match="takes a copy"):
            store.put("a", block, copy=False, device="cpu")
    assert "a" not in store


@pytest.mark.gpu
def test_plain_memory_is_shared_transiently_and_kept_alive_for_its_holders(store, rig, spawn):
    def publisher(store, rig):
        import weakref

        whole = np.arange(8, dtype="uint8")
        tensors = {"x": rig.tensor(whole[2:5]), "y": rig.tensor(whole[::4])}
        try:
            store.put("a", tensors, copy=False)
        except tensorshm.Unsupported as error:
            refusal = str(error)
        store.put("a", tensors, copy=False, transient=True)
        store.put("b", tensors["x"], copy=False, transient=True)
        yield refusal, store.get("a")["x"].data_ptr == tensors["x"].data_ptr
        kept = weakref.ref(tensors.pop("y"))
        while True:
            yield kept() is not None

    peer = spawn(publisher)
    refusal, opens_its_own = peer.step()
    assert "cudaMalloc" in refusal and "transient=True" in refusal and opens_its_own
    with store.get("a") as entry:
        store.remove("a")
        with pytest.raises(tensorshm.Unsupported, match="does not have that name"):
            store.put("c", entry, copy=False, transient=True)
        assert [rig.read(tensor).tolist() for tensor in entry.values()] == [[2, 3, 4], [0, 4]]
        assert not eventually(lambda: not peer.step(), 0.3)
    assert eventually(lambda: not peer.step())
    peer.finish()
    assert store.list() == []


def test_a_forked_child_has_its_own_default_pool(spawn):
    def parent(store, rig):
        own, default = tensorshm.Pool("cpu"), tensorshm.default_pool("cpu")
        array = own.empty(2, "uint8", framework="numpy")
        array[:] = 4
        if (child := os.fork()) == 0:
            fresh = default.empty(2, "uint8", framework="numpy")
            fresh[:] = array + 1
            store.put("a", fresh, copy=False)
            try:
                own.empty(2, "uint8")
            except tensorshm.Closed:
                return
            os._exit(1)
        yield os.waitpid(child, 0)[1], bytes(store.get("a").tensor), array.tolist()

    assert spawn(parent).step() == (0, b"\5\5", [4, 4])


def test_replacing_a_part_of_an_entry_keeps_no_earlier_parts(store, pool, rig):
    store.put("m", {"frozen": filled(pool, rig, 1), "head": filled(pool, rig, 0)}, copy=False)
    for round in range(100):
        store.put(
            "m", {"frozen": store.get("m")["frozen"], "head": filled(pool, rig, round)}, copy=False
        )
    assert [rig.read(tensor)[0] for tensor in store.get("m").values()] == [1, 99]
    assert eventually(lambda: pool.stats().allocated_bytes == 3 * SIZE)


def test_republishing_ones_own_writable_entry_builds_no_chain(store, pool, rig):
    store.put("w", filled(pool, rig, 1), copy=False, writable=True)
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(50):
        store.put("w", store.get("w", writable=True), copy=False, writable=True)
    assert len(os.listdir("/proc/self/fd")) <= before + 2


def test_a_full_pool_waits_for_space_that_is_on_its_way(store, rig):
    pool = tensorshm.Pool(rig.device, max_bytes=2 << 20)
    with ThreadPoolExecutor(4) as threads:
        assert len(list(threads.map(lambda _: pool.empty(256, "uint8"), range(4)))) == 4
    for _ in range(100):
        store.put("a", pool.empty(2 << 20, "uint8"), copy=False)
        store.get("a")
        store.remove("a")


@pytest.mark.gpu
def test_a_stream_may_be_destroyed_while_others_hold_its_published_block(store, pool, rig):
    stream = rig.late_stream(0)
    store.put("a", pool.empty(2 << 20, "uint8", stream=stream), copy=False)
    with rig.on() as driver:
        driver.destroy_stream(stream)
    store.remove("a")
    assert pool.empty(2 << 20, "uint8").nbytes == pool.stats().allocated_bytes
    assert pool.stats().segment_count == 1


def test_a_forked_child_keeps_reading_a_block_that_its_parent_frees(spawn):
    def parent(store, rig):
        pool = tensorshm.Pool("cpu")
        array = pool.empty(2, "uint8", framework="numpy")
        array[:] = 1
        if (child := os.fork()) == 0:
            store.get("freed", timeout=60)
            pool.close()
            os._exit(int(array[0]))
        del array
        pool.empty(2, "uint8", framework="numpy")[:] = 9
        store.put("freed", {})
        yield os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert spawn(parent).step() == 1
