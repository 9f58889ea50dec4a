"""A sidecar swaps an engine's KV blocks into a block cache, where they outlive both of them.

The engine shares its layers without a copy. It runs on the GPU if there is one.
"""

import hashlib
import multiprocessing
import tempfile
from multiprocessing.connection import Connection

import torch

import tensorshm

LAYERS, ROWS, PROMPT_BLOCKS = 4, 32, 8
ROW_SHAPE = (2, 16, 8, 64)  # Keys and values, tokens, heads, head size.
BLOCK_BYTES = LAYERS * torch.Size(ROW_SHAPE).numel() * torch.float16.itemsize
PROMPT = bytes(range(16 * PROMPT_BLOCKS))  # A byte stands for a token.
#: A block depends on every token up to its end, so its key does too.
KEYS = [hashlib.sha256(PROMPT[: 16 * (it + 1)]).digest() for it in range(PROMPT_BLOCKS)]


def open_cache(store: tensorshm.Store) -> tensorshm.Cache:
    return store.cache("kv/blocks", block_bytes=BLOCK_BYTES, capacity="64MiB")


def new_layers() -> list[torch.Tensor]:
    pool, shape = tensorshm.default_pool(), (ROWS, *ROW_SHAPE)
    return [pool.empty(shape, torch.float16, framework="torch").zero_() for _ in range(LAYERS)]


def value_of(layer: int, block: int) -> int:
    return 100 * layer + block + 1


def first_engine(store: tensorshm.Store, control: Connection) -> None:
    layers, rows = new_layers(), [5, 9, 2, 30, 17, 0, 11, 23]  # Wherever it had room.
    for number, layer in enumerate(layers):
        for block, row in enumerate(rows):
            layer[row].fill_(value_of(number, block))
    store.put("kv/layers", {str(number): it for number, it in enumerate(layers)}, copy=False)
    control.send((rows, str(layers[0].device)))
    control.recv()  # Serves until it is killed.


def sidecar(store: tensorshm.Store, control: Connection) -> None:
    cache, entry = open_cache(store), store.get("kv/layers", framework="torch", timeout=60)
    layers = [entry[str(number)] for number in range(LAYERS)]
    while True:
        done = cache.put(KEYS, layers, control.recv())
        done.wait()  # The engine may then reuse those rows.
        control.send(done.count)


def second_engine(store: tensorshm.Store, control: Connection) -> None:
    cache, layers = open_cache(store), new_layers()
    found = cache.match(KEYS)
    count = cache.get(KEYS[:found], layers, range(found)).count  # Later work comes after the copy.
    control.send([[layer[row].unique().tolist() for row in range(count)] for layer in layers])


def main(store: tensorshm.Store) -> None:
    context = multiprocessing.get_context("spawn")

    def start(role: object) -> tuple[multiprocessing.process.BaseProcess, Connection]:
        ours, theirs = context.Pipe()
        process = context.Process(target=role, args=(store, theirs), daemon=True)
        process.start()
        theirs.close()
        return process, ours

    (engine, to_engine), (helper, to_sidecar) = start(first_engine), start(sidecar)
    rows, device = to_engine.recv()
    print(f"engine: computed {len(rows)} blocks on {device}")
    to_sidecar.send(rows)
    print(f"sidecar: {to_sidecar.recv()} blocks are in the cache, on the host")

    for process in engine, helper:
        process.kill()
        process.join()
    store.remove("kv/layers")
    print("engine and sidecar: crashed")

    wanted = [[[value_of(layer, it)] for it in range(PROMPT_BLOCKS)] for layer in range(LAYERS)]
    if (found := start(second_engine)[1].recv()) != wanted:
        raise SystemExit(f"the cache is damaged: {found}")
    print(f"new engine: all {PROMPT_BLOCKS} blocks are intact")
    store.remove("kv/blocks")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(tensorshm.connect(temporary))
