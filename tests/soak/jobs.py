"""What a client does. Each job checks all that it reads, and may lose a race or meet a fault."""

import contextlib
import pickle
import select
import time

import numpy as np

import tensorshm
from support import caches
from support.rigs import HostRig

from .data import check, new_contents, specs_of, words

JOBS = []


def job(function):
    JOBS.append(function)
    return function


@job
def put(me):
    tensors, metadata = new_contents(me.choose)
    if me.choose.random() < 0.5:
        tensors = me.on_device(tensors)
    transient = me.choose.random() < 0.2
    options = {"metadata": metadata, "transient": transient, "evictable": me.choose.random() < 0.3}
    me.store.put(me.name(), tensors, device=me.device(), **options)


@job
def create(me):
    tensors, metadata = new_contents(me.choose)
    with me.store.create(me.name(), specs_of(tensors), device=me.device(), metadata=metadata) as it:
        for key, array in tensors.items():
            assert not me.rig.read(it[key]).any(), "a draft does not start zeroed"
            me.rig.write(it[key], array)


@job
def crowd_the_limit(me):
    with contextlib.ExitStack() as drafts:
        for _ in range(me.choose.choice([1] * 9 + [5])):
            draft = me.store.create("unpublished", {"x": (32 << 20, "uint8")}, device=me.device())
            drafts.callback(draft.close)


@job
def open_an_old_version(me):
    entry = me.store.get(name := me.name())
    with contextlib.suppress(tensorshm.NotFound):
        me.store.remove(name)
    again = pickle.loads(pickle.dumps(entry))
    assert again.version == entry.version
    me.hold(again)


@job
def get(me):
    me.hold(me.store.get(me.name(), timeout=me.choose.choice([0, 0.01])))


@job
def get_or_create(me):
    tensors, metadata = new_contents(me.choose)
    options = {"device": me.device(), "metadata": metadata, "replace": True, "timeout": 1}
    entry = me.store.get_or_create(me.name(), lambda: tensors, **options)
    assert entry.metadata["seed"] == metadata["seed"]
    me.hold(entry)


@job
def remove(me):
    name = me.choose.choice([me.name()] * 8 + ["queue", "broadcast", f"cache/{me.device()}"])
    me.store.remove(name, wait=me.choose.choice([0, 0.01]))


@job
def list_names(me):
    names = [entry.name for entry in me.store.list()]
    assert names == sorted(set(names))


@job
def save_and_load(me):
    path = me.folder / f"{me.number}.safetensors"
    me.store.save(me.name(), path)
    me.store.load(me.name(), path, device=me.device())


@job
def move(me):
    me.store.move(me.name(), me.device())


@job
def share_from_the_pool(me):
    tensors, metadata = new_contents(me.choose)
    pool = tensorshm.default_pool(me.device())
    blocks = {key: pool.empty(*spec) for key, spec in specs_of(tensors).items()}
    for key, array in tensors.items():
        me.rig.write(blocks[key], array)
    me.store.put(me.name(), blocks, metadata=metadata, copy=False)
    if me.choose.random() < 0.2:
        pool.trim()


@job
def republish(me):
    entry = me.store.get(me.name())
    try:
        me.store.put(me.name(), dict(entry.items()), metadata=entry.metadata, copy=False)
    except tensorshm.Unsupported:
        assert entry.stale


@job
def serve_a_model(me):
    """There are more of them than the limit holds."""
    name = f"model/{me.choose.randrange(8)}"
    if name not in me.store:
        tensors, metadata = new_contents(me.choose, "model")
        me.store.put(name, tensors, device=me.rig.device, metadata=metadata, evictable=True)
    with me.store.get(name) as entry:
        check(me.rig, entry)


@job
def give_way(me):
    name = f"model/{me.choose.randrange(8)}"
    if me.choose.random() < 0.5:
        me.store.make_room(me.device(), me.choose.randrange(100 << 20))
    else:
        for device in "cpu", me.rig.device:
            me.store.move(name, device, keep=True)


@job
def share_a_raw_handle(me):
    """Only steady clients do, since such memory ends with its process."""
    if me.is_steady:
        tensors, metadata = me.lasting_contents
        options = {"metadata": metadata, "copy": not me.rig.is_gpu, "transient": True}
        me.store.put(f"raw/{me.number}", tensors, **options)
    me.hold(me.store.get(f"raw/{me.choose.randrange(2)}"))


@job
def keep_what_was_acknowledged(me):
    tensors, metadata = new_contents(me.choose, "small")
    version = me.store.put(f"kept/{me.number}", tensors, device=me.device(), metadata=metadata)
    assert version > me.seat.acknowledged_version
    me.seat.acknowledged_version = version
    other = me.choose.randrange(me.client_count)
    if wanted := me.board.seats[other].acknowledged_version:
        assert f"kept/{other}" in me.store, "an entry is lost"
        entry = me.store.get(f"kept/{other}")
        assert entry.version >= wanted, "a version is lost"
        check(me.rig, entry)


@job
def follow(me):
    if me.choose.random() < 0.5:
        tensors, metadata = new_contents(me.choose, "fixed")
        me.store.put("live", tensors, device=me.rig.device, metadata=metadata)
    if me.follower is None or me.choose.random() < 0.05:
        me.follower = me.store.follow("live")
    if me.choose.random() < 0.2:
        me.follower.sleep()
    try:
        me.follower.refresh()
    finally:
        if not me.follower.asleep:
            check(me.rig, me.follower)


def _send(me, mode):
    options = {"mode": mode, "depth": 4, "capacity": 1 << 20, "transient": me.choose.random() < 0.5}
    token = str(me.choose.random())
    with me.store.sender(mode, device=me.device(), **options) as tx:
        for _ in range(me.choose.randrange(40)):
            tensors, metadata = new_contents(me.choose, "small")
            options = {"metadata": {**metadata, "from": token}, "timeout": 0.05}
            if me.choose.random() < 0.5:
                tx.send(me.on_device(tensors) if me.choose.random() < 0.5 else tensors, **options)
                continue
            with tx.reserve(specs_of(tensors), **options) as out:
                for key, array in tensors.items():
                    me.rig.write(out[key], array)


def _receive(me, mode):
    last = {}
    with me.store.receiver(mode, keep_last=me.choose.choice([None, None, 2])) as rx:
        for _ in range(me.choose.randrange(80)):
            with rx.recv(timeout=0.05) as message:
                check(me.rig, message)
                sender = message.metadata["from"]
                assert message.sequence > last.get(sender, -1), "a message is out of order"
                last[sender] = message.sequence
                me.seat.messages += 1
                if me.choose.random() < 0.05:  # It outlasts its receiver, and often its sender.
                    me.hold(message)
                elif mode == "queue":  # So that one that came twice would be wrong.
                    me.rig.write(message["t0"], np.full(1, 0xFFFFFFFF, np.uint32))


@job
def queue(me):
    me.choose.choice([_send, _receive])(me, "queue")


@job
def broadcast(me):
    me.choose.choice([_send, _receive])(me, "broadcast")


@job
def poll_a_queue(me):
    with me.store.receiver("queue") as rx:
        if select.select([rx], [], [], 0.01)[0]:
            check(me.rig, rx.recv(timeout=0))


@job
def group(me):
    size = 2 + int(time.monotonic()) % 2
    team, rank = divmod(me.number, size)
    options = {"rank": rank, "size": size, "device": me.rig.device, "timeout": me.patience}
    with me.store.group(f"group/{size}/{team}", **options) as ranks:
        buffers = ranks.symmetric(1000, "int32")
        for step in range(5):
            parts = [words(step * 8 + it, (1000,)).view(np.int32) for it in range(size)]
            me.rig.write(buffers[rank], parts[rank])
            gathered = ranks.all_gather(buffers[rank])
            ranks.all_reduce(buffers[rank])
            ranks.barrier()
            ranks.check()
            theirs = me.rig.read(buffers[rank - 1])
            ranks.barrier()
            ranks.check()
            assert np.array_equal(me.rig.read(gathered), parts), "all_gather is wrong"
            assert np.array_equal(theirs, sum(parts)), "all_reduce is wrong"


@job
def cache(me):
    device = me.device()
    with caches.open_cache(me.store, 24, device, f"cache/{device}") as blocks:
        for _ in range(me.choose.randrange(12)):
            first = me.choose.randrange(8) * 6
            numbers = range(first, first + me.choose.randint(1, 6))
            rig = me.choose.choice([me.rig, me.rig, HostRig()])
            if me.choose.random() < 0.5:
                caches.start_put(blocks, rig, numbers)
            me.seat.blocks += caches.get(blocks, rig, numbers)
        if me.choose.random() < 0.05:
            blocks.clear()


#: Jobs that need company.
SOCIAL = [queue, broadcast, group, cache]
