"""The messages of `send_weights` and `replicate`, between releases."""

import datetime
import inspect

import torch

import tensorshm
from support import groups
from support.replication import LOOPBACK


def test_weights_stream_and_replicate_from_one_release_to_the_other(
    release, other, spawn, directories, tmp_path
):
    def member(store, rig, rank, meeting, source):
        torch.manual_seed(0)
        weights = {"a": torch.randn(300, 70), "b": torch.randn(5).bfloat16()}

        def is_exact(got):
            return all(torch.equal(got[key], weights[key]) for key in weights)

        shared = tensorshm.connect(source)
        if rank == 0:
            with shared.sender("w", device="cpu", capacity=1 << 16) as tx:
                tensorshm.torch.send_weights(tx, weights, metadata={"step": "7"}, timeout=100)
            store.put("model", weights, device="cpu")
            yield
        else:
            got = {}

            def load(pairs):
                got.update({key: it.clone() for key, it in pairs})

            metadata = tensorshm.torch.receive_weights(shared.receiver("w"), load, timeout=100)
            yield metadata, is_exact(got)
        patience = datetime.timedelta(seconds=100)
        torch.distributed.init_process_group("gloo", f"file://{meeting}", patience, 2, rank)
        tensorshm.distributed.replicate(store, "model")
        yield is_exact(store.get("model", framework="torch"))
        has_deltas = "base" in inspect.signature(tensorshm.distributed.replicate).parameters
        options = {"base": store.get("model")} if has_deltas else {}
        weights["a"][5] = 0
        if rank == 0:
            store.put("model", weights, device="cpu")
        tensorshm.distributed.replicate(store, "model", **options)
        yield is_exact(store.get("model", framework="torch"))

    places = directories(2)
    arguments = tmp_path / "meeting", places[0]
    members = [
        spawn(member, rank, *arguments, directory=places[rank], env=it.env | LOOPBACK)
        for rank, it in enumerate([release, other])
    ]
    assert groups.step_all(members) == [None, ({"step": "7"}, True)]
    assert groups.step_all(members) == groups.step_all(members) == [True, True]
