"""Tensors that follow from a seed. It travels as metadata, so any reader can check every byte."""

import random

import numpy as np


def words(seed, shape):
    count = int(np.prod(shape))
    return (np.arange(count, dtype=np.uint32) * np.uint32(2 * seed + 1) + seed).reshape(shape)


def tensors_of(seed, kind):
    """`kind` is "any", "small" for a message, "fixed" for the same specs every time, or "model"."""
    if kind == "model":  # Large enough to be registered.
        return {"w": words(seed, (8400, 1000))}
    if kind == "fixed":
        return {"w": words(seed, (700, 1000)), "b": words(seed + 1, (5,))}
    choose, tensors = random.Random(seed), {}
    for number in range(choose.randint(1, 4)):
        is_large = kind == "any" and choose.random() < 0.03
        rows = choose.randint(4000, 12000) if is_large else choose.randint(1, 40)
        array = words(seed + number, (rows, choose.randint(2, 300)))
        tensors[f"t{number}"] = choose.choice([array, array, array.T, array[:, ::2]])
    if kind == "any" and choose.random() < 0.2:
        tensors["tied"] = tensors["t0"]
    return tensors


def new_contents(choose, kind="any"):
    """Tensors, and the metadata that goes with them."""
    seed = choose.randrange(1 << 30)
    return tensors_of(seed, kind), {"seed": str(seed), "kind": kind}


def specs_of(tensors):
    return {key: (array.shape, "uint32") for key, array in tensors.items()}


def check(rig, tensors, metadata=None):
    metadata = metadata or tensors.metadata
    wanted = tensors_of(int(metadata["seed"]), metadata["kind"])
    assert set(tensors) == set(wanted), f"{tensors!r} has the wrong keys"
    for key, array in wanted.items():
        assert np.array_equal(rig.read(tensors[key]), array), f"{key} of {tensors!r} is wrong"
