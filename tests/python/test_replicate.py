import importlib
import os
import signal

import pytest
import torch

import tensorshm
from support import groups, replication, system


def test_three_stores_get_identical_bytes_under_torchrun(directories):
    first, second, third = directories(3)
    replication.check_torchrun([first, second, third, third], "gloo", "cpu")


def test_a_killed_sender_leaves_the_old_version_and_no_draft(directories, spawn, tmp_path):
    def member(store, rig, rank, meeting):
        torch.distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
        stream = importlib.import_module("tensorshm.distributed._stream")
        stream.CHUNK_BYTES, broadcast = 1 << 16, torch.distributed.broadcast
        store.put("model", torch.full((1 << 20,), rank))
        calls = iter(range(1000))

        def die_halfway(*arguments, **options):
            if rank == 0 and next(calls) == 60:
                os.kill(os.getpid(), signal.SIGKILL)
            return broadcast(*arguments, **options)

        torch.distributed.broadcast = die_halfway
        yield groups.error_of(tensorshm.distributed.replicate, store, "model")

    places = directories(2)
    _, receiver = (
        spawn(member, rank, tmp_path / "meeting", directory=place, env=replication.LOOPBACK)
        for rank, place in enumerate(places)
    )
    assert receiver.step()[0] == "PeerLost"
    entry = tensorshm.connect(places[1]).get("model", framework="torch")
    assert (entry.version, entry.tensor.unique().tolist()) == (1, [1])
    assert system.segment_bytes([receiver.pid], "tensorshm-segment") == 0


def test_it_says_that_it_needs_a_process_group(store):
    with pytest.raises(tensorshm.InvalidArgument, match="init_process_group"):
        tensorshm.distributed.replicate(store, "model")
