"""vLLM with an 8B-parameter model: loading, sleep, updates and tokens, beside vLLM's own ways."""

import functools
import importlib.util
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import tensorshm
from harness import Row, milliseconds, timed

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # For support.engines.

#: Qwen3 8B's.
SIZES = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
}
OPTIONS = {
    "kv_cache_memory_bytes": None,
    "gpu_memory_utilization": 0.3,
    "max_num_seqs": 32,
    "max_num_batched_tokens": 2048,
}
SLEEPY = OPTIONS | {"enable_sleep_mode": True}
ROUNDS = 5
median = statistics.median


def write_checkpoint(store: tensorshm.Store, folder: Path) -> torch.nn.Module:
    import transformers

    config = transformers.Qwen3Config(**SIZES, architectures=["Qwen3ForCausalLM"])
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    config.save_pretrained(folder)
    store.put("checkpoint", model.state_dict(), metadata={"format": "pt"})
    store.save("checkpoint", folder / "model.safetensors")
    store.remove("checkpoint")
    return model


def stop_after_loading() -> None:
    """In an engine's process. The time is from vLLM's first call to the loader until it has loaded.

    In between, vLLM measures the free memory and sets up its runner.
    """
    from vllm.v1.worker import gpu_worker

    get_loader, load_model, times = gpu_worker.get_model_loader, gpu_worker.Worker.load_model, []

    def begin(config: Any) -> Any:
        times.append(time.perf_counter())
        return get_loader(config)

    def end(worker: Any) -> None:
        load_model(worker)
        torch.cuda.synchronize()
        raise TimeoutError(time.perf_counter() - times[0])

    gpu_worker.get_model_loader, gpu_worker.Worker.load_model = begin, end


def load_seconds(processes: Any, folder: Path, load_format: str, **options: Any) -> float:
    from support.engines import RemoteError

    engine = processes.engine(
        folder, prepare=stop_after_loading, load_format=load_format, **OPTIONS | options
    )
    try:
        engine.wait()
    except RemoteError as error:
        assert "not shared" not in engine.log and "TimeoutError" in str(error), error
        return float(str(error).split()[-1])
    finally:
        engine.kill()
    raise AssertionError("the engine was not stopped")


def preload(state: Any, folder: Path) -> None:
    from vllm.entrypoints.cli.main import main

    sys.argv = ["vllm", "preload", f"--model={folder}", "--skip-tokenizer-init", "--enforce-eager"]
    sys.argv += ["--max-model-len=256", f"--weight-cache-socket-dir={folder.parent}"]
    main()


def loading(processes: Any, store: tensorshm.Store, folder: Path) -> Iterator[Row]:
    daemon = processes.process().start(functools.partial(preload, folder=folder))
    while "READY" not in daemon.log:
        assert daemon.is_alive and "Traceback" not in daemon.log, daemon.log[-3000:]
        time.sleep(0.2)
    load = functools.partial(load_seconds, processes, folder)
    plain, first = load("auto"), load("tensorshm")
    cache = {"model_loader_extra_config": {"socket_dir": str(folder.parent), "fallback": False}}
    ours, theirs = zip(
        *[(load("tensorshm"), load("ipc_cache", **cache)) for _ in range(ROUNDS)], strict=True
    )
    daemon.kill()
    assert [it.version for it in store.list("vllm/")] == [1]
    yield Row("load the model, first engine", f"{first:.2f} s", f"an ordinary load, {plain:.2f} s")
    yield Row(
        "load the model, later engine",
        milliseconds(list(ours)),
        f"`ipc_cache`, {milliseconds(list(theirs))}",
        target="under 1 s, and not behind",
        met=median(ours) < min(1, median(theirs)),
    )


def tokens_a_second(state: Any) -> float:
    import vllm

    prompts = [{"prompt_token_ids": list(range(it, it + 32))} for it in range(32)]
    greedy = vllm.SamplingParams(temperature=0, max_tokens=128, ignore_eos=True)
    return 32 * 128 / timed(lambda: state.llm.generate(prompts, greedy, use_tqdm=False))[0]


def serving(ours: Any, theirs: Any) -> Iterator[Row]:
    yield Row("KV cache", f"{ours.kv_blocks()} blocks", f"an ordinary load, {theirs.kv_blocks()}")
    rounds = [[it.run(tokens_a_second) for it in (ours, theirs)] for _ in range(ROUNDS + 1)]
    mine, plain = map(median, zip(*rounds[1:], strict=True))
    yield Row(
        "tokens a second",
        f"{mine:.0f}",
        f"an ordinary load, {plain:.0f}",
        target="within 1%",
        met=mine >= 0.99 * plain,
    )


def sleeping(ours: Any, theirs: Any) -> Iterator[Row]:
    def cycle(engine: Any) -> tuple[float, float]:
        asleep = timed(lambda: engine.call("sleep"))[0]
        time.sleep(0.3)  # The driver scrubs what was freed.
        return asleep, timed(lambda: engine.call("wake_up"))[0]

    (sleeps, wakes), (their_sleeps, their_wakes) = (
        map(list, zip(*[cycle(it) for _ in range(ROUNDS + 1)], strict=True))
        for it in (ours, theirs)
    )
    first, later = sleeps[0], sleeps[1:]
    yield Row("first sleep", f"{first:.2f} s", f"{their_sleeps[0]:.2f} s", "", "1 s", first <= 1)
    yield Row(
        "later sleep",
        milliseconds(later),
        milliseconds(their_sleeps[1:]),
        "",
        "0.15 s",
        median(later) <= 0.15,
    )
    is_level = median(wakes) <= median(their_wakes)
    yield Row("wake", milliseconds(wakes), milliseconds(their_wakes), "", "not behind", is_level)


def updater(engine: Any, model: torch.nn.Module, info: Any) -> Callable[[], float]:
    from vllm.distributed.weight_transfer import ModuleSource, WeightTransferTrainerFactory

    trainer = WeightTransferTrainerFactory.trainer_init(
        info, client=engine, source=ModuleSource(model)
    )

    def update() -> float:
        with torch.no_grad():
            torch._foreach_mul_(list(model.parameters()), 1.03)
        torch.cuda.synchronize()
        time.sleep(0.1)
        return timed(trainer.send_weights)[0]

    return update


def updating(engines: dict[str, Any], model: torch.nn.Module) -> Iterator[Row]:
    from vllm.distributed.weight_transfer.ipc_engine import IPCTrainerInitInfo

    from tensorshm.vllm import TensorshmTrainerInitInfo

    def run(name: str, info: Any, rounds: int = ROUNDS) -> list[float]:
        engine = engines[name]
        engine.call("wake_up")
        update = updater(engine, model, info)
        times = [update() for _ in range(rounds + 1)]
        assert engine.call("apply_model", sums) == [sums(model)]
        engine.call("sleep", 2)
        return times

    for engine in engines.values():
        engine.call("sleep")
    ours = TensorshmTrainerInitInfo(rank=0, directory=os.environ["TENSORSHM_DIR"])
    theirs = [run("ipc", IPCTrainerInitInfo(rank=0, packed=it))[1:] for it in (False, True)]
    peers = f"`ipc`, {milliseconds(theirs[0])}; packed, {milliseconds(theirs[1])}"
    best = min(map(median, theirs))
    for name in "shared", "own":
        times = run(name, ours)[1:]
        yield Row(
            f"update, {name} weights", milliseconds(times), peers, "", "ahead", median(times) < best
        )
    engines["shared"].call("wake_up")
    ballast = torch.empty(
        torch.cuda.mem_get_info()[0] - (8 << 30), dtype=torch.uint8, device="cuda"
    )
    yield Row("the same, shared, with no room for both", milliseconds(run("shared", ours, 2)[1:]))
    del ballast


def sums(model: torch.nn.Module) -> int:
    """The same whether or not layers are fused."""
    return sum(int(it.data.view(torch.int32).sum()) for it in model.parameters())


def run(store: tensorshm.Store) -> Iterator[Row]:
    if importlib.util.find_spec("vllm") is None:
        yield Row("vllm", "skipped: vLLM is not installed")
        return
    from support import engines

    os.environ.update(engines.QUIET, TENSORSHM_DIR=store.directory)
    with (
        tempfile.TemporaryDirectory() as scratch,
        engines.Processes(store.directory, True, Path(scratch)) as processes,
    ):
        folder = Path(scratch, "Qwen3-8B")
        model = write_checkpoint(store, folder)
        yield from loading(processes, store, folder)
        started = {}
        for name, load_format, backend in (
            ("ipc", "auto", "ipc"),
            ("shared", "tensorshm", "tensorshm"),
            ("own", "auto", "tensorshm"),
        ):
            options = SLEEPY | {"weight_transfer_config": {"backend": backend}}
            started[name] = processes.engine(folder, load_format=load_format, **options)
            expected = started[name].tokens()
            if name == "shared":
                pair = started["shared"], started["ipc"]
                yield from serving(*pair)
                yield from sleeping(*pair)
                assert pair[0].tokens() == pair[1].tokens() == expected
                pair[1].call("sleep")
        yield from updating(started, model)
    for entry in store.list("vllm/"):
        store.remove(entry.name)
