"""vLLM's first token and throughput with the KV connector, beside its own offloading and none."""

import functools
import importlib.util
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorshm
from bench_vllm import SIZES, write_checkpoint
from harness import Row, milliseconds, timed

TOKENS, ROUNDS, CAPACITY_GIB = 8000, 7, 24
OPTIONS = {
    "load_format": "tensorshm",
    "enable_prefix_caching": True,
    "block_size": 16,
    "max_model_len": 8192,
    "max_num_batched_tokens": 8192,
    "max_num_seqs": 64,
    "kv_cache_memory_bytes": 11 << 30,
    "gpu_memory_utilization": 0.3,
}
BLOCK_BYTES = (
    16 * 2 * 2 * SIZES["num_hidden_layers"] * SIZES["num_key_value_heads"] * SIZES["head_dim"]
)
median = statistics.median


def prompt(seed: int, length: int = TOKENS) -> dict[str, list[int]]:
    return {"prompt_token_ids": random.Random(seed).choices(range(SIZES["vocab_size"]), k=length)}


def generate(state: Any, prompts: list[Any], tokens: int) -> tuple[float, Any]:
    import vllm

    greedy = vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    return timed(lambda: state.llm.generate(prompts, greedy, use_tqdm=False))


def first_token(state: Any, seed: int) -> tuple[float, int, int]:
    """With the GPU's own cache empty: the time, the token, and how many were not computed."""
    while not state.llm.reset_prefix_cache():  # vLLM's offloading holds blocks until later steps.
        generate(state, [prompt(0, 1)], 2)
    time.sleep(0.05)
    seconds, (output,) = generate(state, [prompt(seed)], 1)
    return seconds, output.outputs[0].token_ids[0], output.num_cached_tokens


def hits(engines: list[Any], seeds: range) -> list[list[Any]]:
    """For each engine, the results of first_token. They take turns."""
    rounds = [
        [it.run(functools.partial(first_token, seed=seed)) for it in engines] for seed in seeds
    ]
    return [list(it) for it in zip(*rounds, strict=True)]


def seconds_of(results: list[Any], *, is_hit: bool) -> list[float]:
    assert all(cached >= TOKENS - 16 if is_hit else cached == 0 for _, _, cached in results), (
        results
    )
    return [it[0] for it in results]


def tokens_a_second(state: Any, seed: int) -> float:
    prompts = [prompt(1000 * seed + it, 1000) for it in range(64)]
    seconds, outputs = generate(state, prompts, 100)
    assert not any(it.num_cached_tokens for it in outputs)
    return 64 * 1100 / seconds


def throughput(engines: list[Any]) -> Row:
    rounds = [
        [it.run(functools.partial(tokens_a_second, seed=seed)) for it in engines]
        for seed in range(1, 5)
    ]
    ours, offloading, plain = map(median, zip(*rounds[1:], strict=True))
    return Row(
        "tokens a second with no hits",
        f"{ours:,.0f}",
        f"vLLM's offloading, {offloading:,.0f}",
        f"no connector, {plain:,.0f}",
        "within 3%",
        ours >= 0.97 * plain,
    )


def measure(processes: Any, folder: Path) -> Iterator[Row]:
    start = functools.partial(
        processes.connected, folder, {"capacity": CAPACITY_GIB << 30}, **OPTIONS
    )
    ours = start()
    offloading = processes.engine(folder, kv_offloading_size=CAPACITY_GIB, **OPTIONS)
    plain = processes.engine(folder, **OPTIONS)
    seeds = range(1, ROUNDS + 2)
    saved, offloaded, computed = hits([ours, offloading, plain], seeds)
    mine, theirs = (it[1:] for it in hits([ours, offloading], seeds))
    assert [it[1] for it in mine] == [it[1] for it in theirs], "the first tokens differ"
    fast, peer = (seconds_of(it, is_hit=True) for it in (mine, theirs))
    slow = seconds_of(computed[1:], is_hit=False)
    yield Row(
        f"first token of {TOKENS:,}, computed and saved",
        milliseconds(seconds_of(saved[1:], is_hit=False)),
        f"vLLM's offloading, {milliseconds(seconds_of(offloaded[1:], is_hit=False))}",
        f"no connector, {milliseconds(slow)}",
    )
    yield Row(
        f"first token of {TOKENS:,} from the host's cache",
        milliseconds(fast),
        f"vLLM's offloading, {milliseconds(peer)}",
        target="not behind",
        met=median(fast) <= median(peer),
    )
    ours.kill()
    ours = start()
    hits([ours], range(100, 101))
    again = hits([ours], seeds)[0][1:]
    assert [it[1] for it in again] == [it[1] for it in mine], "the first tokens differ"
    fast = seconds_of(again, is_hit=True)
    yield Row(
        "the same in a new engine after SIGKILL",
        milliseconds(fast),
        f"computed again, {milliseconds(slow)}",
        target="4x",
        met=4 * median(fast) <= median(slow),
    )
    yield throughput([ours, offloading, plain])


def run(store: tensorshm.Store) -> Iterator[Row]:
    if importlib.util.find_spec("vllm") is None:
        yield Row("kv", "skipped: vLLM is not installed")
        return
    import torch

    from support import engines

    os.environ.update(engines.QUIET)
    with (
        tempfile.TemporaryDirectory() as scratch,
        engines.Processes(store.directory, True, Path(scratch)) as processes,
    ):
        write_checkpoint(store, folder := Path(scratch, "Qwen3-8B"))
        torch.cuda.empty_cache()
        yield from measure(processes, folder)
    for name in *(it.name for it in store.list("vllm/")), f"vllm/kv/{BLOCK_BYTES}":
        store.remove(name)
