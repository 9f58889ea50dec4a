"""Numbered models, and where the store has them."""

import json

import numpy as np

from .system import cli

MIB = 1 << 20


def weights(number, mebibytes=4):
    """Every word differs from its neighbours and from those of other models."""
    words = np.arange(mebibytes * MIB // 4, dtype="uint32") * np.uint32(2 * number + 1)
    return {"first": words[:64], "rest": words[64:]}


def publish(store, rig, names, mebibytes=4, **options):
    options = {"device": rig.device, "evictable": True, **options}
    for name in names:
        store.put(name, weights(ord(name), mebibytes), metadata={"is": name}, **options)


def is_right(rig, opened):
    wanted = weights(ord(opened.name), opened.nbytes // MIB)
    return opened.metadata == {"is": opened.name} and all(
        np.array_equal(rig.read(opened[key]), array) for key, array in wanted.items()
    )


def places(store):
    """The names on a GPU, those on the host, and those that have spares."""
    entries = store.list()
    return (
        "".join(it.name for it in entries if it.devices != ["cpu"]),
        "".join(it.name for it in entries if it.devices == ["cpu"]),
        "".join(it.name for it in entries if it.spares),
    )


def evictions(store):
    listed = json.loads(cli(store.directory, "ls", "--json").stdout)
    return sum(it["evictions"] for it in listed)


def limits(rig, gpu, host=None):
    """Options for `serve`, from mebibytes."""
    given = {rig.device.partition(":")[0]: gpu, "cpu": host} if rig.is_gpu else {"cpu": gpu}
    return [f"--limit={device}={size}MiB" for device, size in given.items() if size is not None]
