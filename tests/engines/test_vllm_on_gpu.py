"""What only vLLM's GPU worker does: graphs, compiling, quantising, sleep and the memory budget."""

import pytest
import torch

from support.engines import UPDATABLE, RemoteError, write_adapter
from support.peers import eventually
from support.quantised import quantised

GIB = 1 << 30
#: vLLM requires that sleep frees memory, so it must free more than other tests take meanwhile.
SLEEPY = {"enable_sleep_mode": True, "kv_cache_memory_bytes": 2 * GIB}
SHORT_BATCHES = {"max_num_batched_tokens": 256}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}

pytestmark = pytest.mark.usefixtures("real_gpu")


def on_gpu(store):
    return [it.name for it in store.list() if it.nbytes and it.devices != ["cpu"]]


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("model", "options"),
    [
        pytest.param({}, {"compilation_config": {}}, id="compiled"),
        pytest.param({}, {}, id="bf16"),
        pytest.param({}, {"quantization": "fp8"}, id="fp8"),
        pytest.param({"kind": "Llama", "tie_word_embeddings": True}, {}, id="transformers"),
        pytest.param({"kind": "Qwen3Moe", **MOE}, {}, id="moe"),
    ],
)
def test_tokens_equal_an_ordinary_loads_after_attach_sleep_and_update(
    processes, checkpoints, store, model, options
):
    ordinary = processes.ordinary(checkpoints(**model), **options)
    trained = processes.ordinary(checkpoints(seed=1, **model), **options)
    engines = [
        processes.engine(checkpoints(**model), **options | SLEEPY | UPDATABLE) for _ in range(2)
    ]
    first, second = engines
    before, after = ordinary.result(), trained.result()
    assert first.result() == second.result() == before != after
    assert first.entries() == second.entries() == on_gpu(store)

    first.call("sleep")
    assert second.result() == before and len(on_gpu(store)) == 1
    second.call("sleep")
    assert on_gpu(store) == []
    for engine in engines:
        engine.call("wake_up")
        assert engine.result() == before

    trainer = processes.trainer(*engines, **model)
    with pytest.raises(RemoteError, match="ZeroDivisionError"):
        trainer.send(1, lambda: 1 / 0)
    assert first.result() == second.result() == before
    trainer.send(1)
    assert first.result() == second.result() == after
    assert first.entries() == second.entries() == on_gpu(store)

    for engine in engines:
        engine.call("sleep", 2)
    assert on_gpu(store) == []
    for engine in engines:
        engine.call("wake_up", ["weights"])
    trainer.send(0)
    for engine in engines:
        engine.call("wake_up", ["kv_cache"])
        assert engine.result() == before


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("fp8", {"kv_cache_dtype": "fp8", "attention_backend": "TRITON_ATTN"}),
        ("compressed-tensors", {}),
    ],
)
def test_a_quantised_checkpoint_is_shared_and_reloaded(processes, checkpoints, method, options):
    model, other = (quantised(checkpoints(seed=it), method) for it in (0, 1))
    engines = [processes.engine(model, **options) for _ in range(2)]
    ordinary = processes.ordinary(model, **options)
    before = ordinary.result()
    assert [it.result() for it in engines] == [before] * 2
    for engine in ordinary, *engines:
        engine.call("collective_rpc", "reload_weights", kwargs={"weights_path": str(other)})
    assert [it.result() for it in engines] == [ordinary.result()] * 2 != [before] * 2
    assert engines[0].entries() == engines[1].entries() != [None]


def test_a_method_that_vllm_cannot_attach_loads_as_usual(processes, checkpoints, store):
    model, options = checkpoints("Qwen3Moe", **MOE), {"quantization": "fp8"}
    engine, ordinary = processes.engine(model, **options), processes.ordinary(model, **options)
    assert engine.result() == ordinary.result() and store.list() == []
    assert "are not shared: vLLM cannot give Fp8" in engine.log


def test_an_eager_engine_shares_with_one_that_captures_graphs(processes, checkpoints):
    eager = processes.engine(checkpoints(), enforce_eager=True, compilation_config={})
    assert processes.engine(checkpoints(), **SLEEPY).entries() == eager.entries() != [None]


@pytest.fixture
def large_model(real_gpu, checkpoints):
    """3 GiB."""
    with torch.device("cuda"):
        folder = checkpoints(intermediate_size=1 << 19)
    torch.cuda.empty_cache()
    return folder


def test_a_lora_adapter_is_each_engines_own(processes, checkpoints, tmp_path):
    from vllm.lora.request import LoRARequest

    adapter = LoRARequest("adapter", 1, str(write_adapter(tmp_path / "adapter")))
    options = {"enable_lora": True, **UPDATABLE}
    engines = [processes.engine(checkpoints(), **options) for _ in range(2)]
    ordinary = processes.ordinary(checkpoints(), **options)
    for _ in range(2):
        adapted, plain = ordinary.tokens(lora_request=adapter), ordinary.tokens()
        for engine in engines:
            assert engine.tokens(lora_request=adapter) == adapted != plain == engine.tokens()
        assert engines[0].entries() == engines[1].entries() != [None]
        processes.trainer(ordinary, *engines).send(1)


def test_a_draft_model_loads_as_usual_beside_a_shared_target(processes, checkpoints, store):
    draft = {
        "model": str(checkpoints(seed=1)),
        "method": "draft_model",
        "num_speculative_tokens": 2,
    }
    engines = [processes.engine(checkpoints(), speculative_config=dict(draft)) for _ in range(2)]
    ordinary = processes.ordinary(checkpoints(), speculative_config=draft)
    for engine in engines:
        assert engine.result() == ordinary.result() and engine.entries() == on_gpu(store)
        assert "are not shared: it is a draft model" in engine.log


@pytest.mark.alone
def test_a_full_gpu_needs_no_room_for_two_copies_and_gives_way_to_a_waking_engine(
    processes, large_model, store
):
    def fill_gpu(state):
        nbytes = torch.cuda.mem_get_info()[0] - 13 * GIB // 2
        state.ballast = torch.empty(nbytes, dtype=torch.uint8, device="cuda")

    def fill_the_rest(state):
        specs = {"w": (torch.cuda.mem_get_info()[0] - GIB // 4, "uint8")}
        store.create("idle", specs, device="cuda", evictable=True).commit()

    other = processes.process()
    other.run(fill_gpu)
    small = {"kv_cache_memory_bytes": GIB // 2, "gpu_memory_utilization": 0.01}
    engine = processes.engine(large_model, enable_sleep_mode=True, **small | SHORT_BATCHES)
    expected, (name,) = engine.tokens(), engine.entries()
    assert store.info(name).spares == ["cpu"]
    engine.call("sleep")
    other.run(fill_the_rest)
    eventually(lambda: not store.info("idle").holders)
    engine.call("wake_up")
    assert engine.tokens() == expected and on_gpu(store) == [name]


@pytest.mark.alone
@pytest.mark.parametrize("is_extensible", [True, False])
def test_the_kv_cache_is_as_large_as_with_an_ordinary_load(processes, large_model, is_extensible):
    options = {"kv_cache_memory_bytes": None, "enable_extensible_kv_cache": is_extensible}
    options |= {"gpu_memory_utilization": 0.1, **SHORT_BATCHES}
    sizes = []
    for load_format in "auto", "tensorshm", "tensorshm":
        engine = processes.engine(large_model, load_format=load_format, **options)
        sizes.append(engine.kv_blocks())
        engine.kill()
    assert sizes[1:] == pytest.approx([sizes[0]] * 2, rel=0.01)
