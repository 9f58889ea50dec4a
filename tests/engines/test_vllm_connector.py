"""Engines take prefixes from the block cache, and give the tokens that they would have computed."""

import pytest

pytest.importorskip("vllm")

from support.engines import BLOCK_SIZE, SMALL, UPDATABLE, RemoteError, random_model, write_adapter

#: Three blocks, and a few tokens.
CACHED = 3 * BLOCK_SIZE
LOCAL = {"enable_prefix_caching": True, "block_size": BLOCK_SIZE}


def prompt(number, length=CACHED + 5):
    return [(number * 131 + it * it) % 2000 for it in range(length)]


def from_its_own_cache(engine, tokens):
    """What it gives when it has the prefix, which rounds in another way than computing all."""
    engine.complete(tokens)
    return engine.complete(tokens)


def test_a_second_engine_and_a_restarted_one_take_a_prefix(processes, checkpoints, store):
    model = checkpoints()
    first = processes.connected(model, max_num_batched_tokens=64)
    second = processes.connected(model, {}, load_format="tensorshm", **LOCAL)
    ordinary = processes.ordinary(model, max_num_batched_tokens=64, **LOCAL)
    first.wait()
    assert first.complete(prompt(1)) == ordinary.complete(prompt(1))
    wanted = ordinary.complete(prompt(1))
    assert second.complete(prompt(1)) == first.complete(prompt(1)) == wanted
    assert wanted[1] == CACHED

    # The next turn of a chat has the last answer in it.
    answer, _ = first.complete(prompt(2), 70)
    assert ordinary.complete(prompt(2), 70) == (answer, 0)
    turn = prompt(2) + answer
    assert second.complete(turn) == ordinary.complete(turn)
    assert first.complete(turn)[1] == 5 * BLOCK_SIZE

    assert second.complete(prompt(1), extra={"cache_salt": "a"})[1] == 0
    assert first.complete(prompt(1), extra={"cache_salt": "b"})[1] == 0
    assert first.complete(prompt(1), extra={"cache_salt": "a"}) == wanted
    first.kill()
    second.kill()
    other_seed = {"environment": {"PYTHONHASHSEED": "7"}, "max_model_len": 200}
    restarted = processes.connected(model, **other_seed)
    assert restarted.complete(prompt(1)) == wanted
    tokens, cached = restarted.complete(prompt(1)[:CACHED])
    assert tokens == ordinary.complete(prompt(1)[:CACHED])[0] and cached >= CACHED - 1


def lose_blocks_after_the_next_lookup(state, keep):
    from tensorshm.vllm._kv.scheduler import SchedulerHalf

    match = SchedulerHalf._match

    def match_and_evict(self, identities, hashes):
        SchedulerHalf._match = match
        count, cache = match(self, identities, hashes), self._caches[0]
        match(self, identities, hashes[:keep])
        others = [b"%d" % it for it in range(cache.stats().capacity_blocks - keep)]
        row = memoryview(bytes(int(cache.name.rpartition("/")[2])))
        cache.put(others, [row.cast("B", (1, len(row)))], [0] * len(others))
        return count

    SchedulerHalf._match = match_and_evict


def test_blocks_that_have_gone_are_computed_again(processes, checkpoints, store):
    engine = processes.connected(checkpoints(), {"capacity": "4MiB", "name": "own"})
    ordinary = processes.ordinary(checkpoints(), **LOCAL)
    wanted = ordinary.complete(prompt(1))
    assert engine.complete(prompt(1)) == wanted
    for keep in 0, 2:
        engine.run(lambda state, keep=keep: lose_blocks_after_the_next_lookup(state, keep))
        # The ordinary engine gets just the blocks that stay, so that both round alike.
        assert ordinary.call("reset_prefix_cache")
        ordinary.complete(prompt(1)[: keep * BLOCK_SIZE] + prompt(2)[keep * BLOCK_SIZE :])
        assert engine.complete(prompt(1))[0] == ordinary.complete(prompt(1))[0]
        assert engine.complete(prompt(1)) == (ordinary.complete(prompt(1))[0], CACHED)

    assert engine.call("reset_prefix_cache") and engine.complete(prompt(1))[1] == CACHED
    assert engine.call("reset_prefix_cache", reset_connector=True)
    assert [engine.complete(prompt(1))[1] for _ in range(2)] == [0, CACHED]

    store.remove(engine.log.partition("the KV cache goes on in ")[2].partition(",")[0])
    assert engine.complete(prompt(1)) == wanted
    assert "was removed, so this engine goes on without it" in engine.log


def test_blocks_saved_while_requests_are_preempted_are_right(processes, checkpoints):
    crowded = processes.connected(checkpoints(), num_gpu_blocks_override=12, **LOCAL)
    reader = processes.connected(checkpoints())
    prompts = [prompt(it % 7, 40 + 7 * it) for it in range(12)]
    answers = [crowded.complete_all(prompts, 50) for _ in range(2)][-1]
    turns = [asked + tokens for asked, (tokens, _) in zip(prompts, answers, strict=True)]

    def log_probabilities(state, salt):
        import vllm

        sampling = vllm.SamplingParams(temperature=0, max_tokens=1, logprobs=0)
        inputs = [{"prompt_token_ids": it, "cache_salt": salt} for it in turns]
        outputs = state.llm.generate(inputs, sampling, use_tqdm=False)
        return [it.outputs[0].cumulative_logprob for it in outputs], outputs[-1].num_cached_tokens

    # Batches round differently, which may change a token, but hardly the best one's probability.
    loaded, cached = reader.run(lambda state: log_probabilities(state, None))
    computed, _ = reader.run(lambda state: log_probabilities(state, "nothing has this"))
    assert loaded == pytest.approx(computed, abs=0.2) and cached >= 4 * BLOCK_SIZE


@pytest.mark.parametrize("other", ["weights", "dtype", "rope"])
def test_an_engine_that_would_compute_other_blocks_gets_none(processes, checkpoints, other):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
    options = {
        "weights": {"load_format": "dummy"},
        "dtype": {"dtype": "float16", "attention_backend": "TRITON_ATTN"},
        "rope": {"hf_overrides": rope},
    }[other]
    if not processes.is_gpu:
        options.pop("attention_backend", None)
    engines = processes.connected(checkpoints()), processes.connected(checkpoints(), **options)
    assert [it.complete(prompt(1))[1] for it in engines * 2] == [0, 0, CACHED, CACHED]


def write_directly(state, seed):
    """As a trainer in the engine's own process may, with no call that vLLM sees."""
    worker = state.llm.llm_engine.model_executor.driver_worker
    worker.get_model().load_weights(random_model(seed=seed).state_dict().items())


def test_blocks_follow_the_weights_through_updates(processes, checkpoints):
    shared = processes.connected(checkpoints(), load_format="tensorshm", **UPDATABLE, **LOCAL)
    own = processes.connected(checkpoints(), **UPDATABLE)
    ordinary = processes.ordinary(checkpoints(), **UPDATABLE, **LOCAL)
    computed, old = (ordinary.complete(prompt(1)) for _ in range(2))
    assert shared.complete(prompt(1))[1] == 0 and own.complete(prompt(1)) == old

    processes.trainer(shared, ordinary).send(1)
    assert own.complete(prompt(1)) == old
    processes.trainer(own).send(1)
    # Its own prefix cache has not been reset, and what it computes on top of that is nobody's.
    longer = prompt(1, CACHED + 2 * BLOCK_SIZE + 5)
    assert shared.complete(longer) == ordinary.complete(longer)
    assert ordinary.call("reset_prefix_cache") and shared.call("reset_prefix_cache")
    assert own.complete(longer) == ordinary.complete(longer)
    new = ordinary.complete(prompt(1))
    assert shared.complete(prompt(1)) == new != old and new[1] == CACHED

    own.run(lambda state: write_directly(state, 0))
    assert own.complete(prompt(1)) == computed
    assert own.complete(prompt(1)) == old


def steer(model):
    model.hook = model.model.layers[0].mlp.register_forward_hook(lambda *args: args[2] * 3)


def test_a_model_that_is_changed_in_another_way_gets_no_blocks_until_that_is_undone(
    processes, checkpoints
):
    def attention(model):
        return model.model.layers[0].self_attn

    def negate_rotary_table(model):
        attention(model).rotary_emb.cos_sin_cache.data.neg_()

    def negate_scale(model):
        attention(model).attn.impl.scale *= -1

    engine = processes.connected(checkpoints())
    wanted = from_its_own_cache(engine, prompt(1))
    assert wanted[1] == CACHED
    for change, undo in [
        (steer, lambda model: model.hook.remove()),
        (negate_rotary_table, negate_rotary_table),
        (negate_scale, negate_scale),
    ]:
        engine.call("apply_model", change)
        assert [engine.complete(prompt(1))[1] for _ in range(2)] == [0, CACHED]
        engine.call("apply_model", undo)
        assert engine.complete(prompt(1)) == wanted


def write_llava(folder):
    import tokenizers
    import transformers

    words = {"<image>": 0, "word": 1}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="word"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, extra_special_tokens={"image_token": "<image>"}
    )
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    strategy = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    transformers.LlavaProcessor(images, tokenizer, patch_size=4, **strategy).save_pretrained(folder)
    vision = transformers.CLIPVisionConfig(
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=32,
        patch_size=4,
    )
    text = transformers.Qwen3Config(**SMALL, architectures=["Qwen3ForCausalLM"])
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=0)
    transformers.LlavaForConditionalGeneration(config).bfloat16().save_pretrained(folder)
    return folder


def test_an_images_blocks_are_its_own_and_never_from_an_old_embedding(processes, tmp_path):
    from PIL import Image

    def ask(colour):
        media = {"multi_modal_data": {"image": Image.new("RGB", (32, 32), colour)}}
        return engine.complete([1, 0, 1, 1, 1], extra=media)

    def change_projector(model):
        next(it for name, it in model.named_parameters() if "linear_2" in name).data.neg_()

    options = {"skip_tokenizer_init": False, "model_impl": "transformers"}
    engine = processes.connected(write_llava(tmp_path / "llava"), **options)
    assert [ask(it)[1] for it in ("red", "blue", "red")] == [0, 0, 2 * BLOCK_SIZE]
    engine.call("apply_model", change_projector)
    assert [ask("red")[1] for _ in range(2)] == [0, 0]
    engine.run(lambda state: state.llm.llm_engine.reset_encoder_cache())
    assert [ask("red")[1] for _ in range(2)] == [0, 2 * BLOCK_SIZE]


@pytest.mark.parametrize("kind", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_each_rank_has_blocks_of_its_own(processes, checkpoints, rig, kind):
    if rig.is_gpu and rig.driver.device_count() < 2:
        pytest.skip("this machine has one GPU")
    model = checkpoints(num_hidden_layers=3)
    ordinary = processes.ordinary(model, **LOCAL, **{kind: 2})
    computed, cached = (ordinary.complete(prompt(1)) for _ in range(2))
    ordinary.kill()
    first = processes.connected(model, **{kind: 2})
    assert first.complete(prompt(1)) == computed
    first.kill()
    assert processes.connected(model, **{kind: 2}).complete(prompt(1)) == (cached[0], CACHED)


@pytest.mark.usefixtures("real_gpu")
def test_an_adapter_counts_by_its_weights(processes, checkpoints, tmp_path):
    from vllm.lora.request import LoRARequest

    path = str(write_adapter(tmp_path / "adapter"))
    first, second = (processes.connected(checkpoints(), enable_lora=True) for _ in range(2))
    plain, _ = first.complete(prompt(1))
    adapted, cached = first.complete(prompt(1), lora_request=LoRARequest("a", 1, path))
    assert adapted != plain and cached == 0
    assert second.complete(prompt(1), lora_request=LoRARequest("a", 5, path)) == (adapted, CACHED)
    write_adapter(tmp_path / "adapter", seed=1)
    assert second.complete(prompt(1), lora_request=LoRARequest("a", 5, path)) == (adapted, CACHED)
    changed, cached = second.complete(prompt(1), lora_request=LoRARequest("a", 6, path))
    assert changed != adapted and cached == 0
    first.run(lambda state: state.llm.llm_engine.remove_lora(1))
    assert first.complete(prompt(1), lora_request=LoRARequest("a", 1, path))[0] == changed


@pytest.mark.usefixtures("real_gpu")
@pytest.mark.parametrize("variant", ["sleep", "draft", "fp8", "layout"])
def test_a_prefix_comes_back_with_vllms_other_features(processes, checkpoints, variant):
    draft = {"model": str(checkpoints(seed=1)), "method": "draft_model"}
    options = {
        "sleep": {"enable_sleep_mode": True},
        "draft": {"speculative_config": draft | {"num_speculative_tokens": 2}},
        "fp8": {"kv_cache_dtype": "fp8", "attention_backend": "TRITON_ATTN"},
        "layout": {"environment": {"VLLM_KV_CACHE_LAYOUT": "LBNHC"}},
    }[variant]
    engine = processes.connected(checkpoints(), **options)
    ordinary = processes.ordinary(checkpoints(), **LOCAL, **options)
    engine.complete(prompt(1))
    if variant == "sleep":
        engine.call("sleep", reset_connector=False)
        engine.call("wake_up")
    assert engine.complete(prompt(1)) == (from_its_own_cache(ordinary, prompt(1))[0], CACHED)


def test_what_it_cannot_cache_is_refused_at_the_start_by_name(processes, checkpoints):
    windowed = checkpoints("Mistral", sliding_window=64)
    hybrid = checkpoints(
        "Lfm2",
        conv_dim=512,
        block_dim=512,
        block_ff_dim=1024,
        layer_types=["conv", "full_attention"],
    )
    several = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    several["kv_connector_extra_config"] = {
        "connectors": [several | {"kv_connector": "TensorshmConnector"}]
    }
    for engine, cause in [
        (processes.ordinary(checkpoints(), kv_transfer_config=several), "in a MultiConnector"),
        (processes.connected(hybrid), "a Lfm2ForCausalLM: it has recurrent layers"),
        (processes.connected(windowed), "a MistralForCausalLM: .*SlidingWindowManager"),
        (processes.connected(checkpoints(), {"size": 1}), "has no option 'size'"),
        (processes.connected(checkpoints(), {"capacity": 24}), "24 bytes is below one block"),
    ]:
        with pytest.raises(RemoteError, match=cause):
            engine.wait()
