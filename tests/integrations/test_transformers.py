"""tensorshm.torch with models from transformers, on the host."""

import gc
import json
import os
import shutil

import pytest
import safetensors.torch
import torch
import transformers

import tensorshm
from support import memory, models, objects
from tensorshm.torch import attach_module, from_pretrained, share


@pytest.mark.parametrize("tied", [False, True])
def test_a_loaded_llama_attaches_to_a_meta_model_rotary_buffers_and_all(store, tmp_path, tied):
    models.write_llama(tmp_path, shard_size="100KB", tie_word_embeddings=tied)
    store.load("llama", tmp_path, device="cpu")
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(tmp_path))
    attach_module(store, "llama", model)
    assert torch.equal(models.logits(model), models.logits(models.ordinary(tmp_path)))


@pytest.mark.parametrize("dtype", [None, torch.float64])
def test_an_evictable_model_cannot_be_dropped_before_its_loader_has_opened_it(
    limited, tmp_path, monkeypatch, dtype
):
    def open_after_a_rival(store, name):
        if name in store:
            rivals.append(store.make_room("cpu", 64 << 20))
        return open_entry(store, name)

    store, rivals, open_entry = limited(64), [], tensorshm.torch._shared_object.open_entry
    models.write_llama(tmp_path)
    with monkeypatch.context() as patched:
        for module in tensorshm.torch._shared_object, tensorshm.torch._pretrained._sharing:
            patched.setattr(module, "open_entry", open_after_a_rival)
        model = from_pretrained(store, tmp_path, device="cpu", dtype=dtype, evictable=True)
    expected = models.logits(models.ordinary(tmp_path, dtype=dtype))
    assert rivals == [False] and torch.equal(models.logits(model), expected)
    del model
    gc.collect()
    assert store.make_room("cpu", 64 << 20) and not store.list()
    model = from_pretrained(store, tmp_path, device="cpu", dtype=dtype, evictable=True)
    assert torch.equal(models.logits(model), expected)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_from_pretrained_loads_once_and_again_when_the_checkpoint_changes(store, tmp_path, dtype):
    for version in (1, 2):
        models.write_llama(tmp_path, seed=version, tie_word_embeddings=True)
        first, second = (from_pretrained(store, tmp_path, device="cpu", dtype=dtype) for _ in "ab")
        (info,) = store.list()
        assert (info.version, "tensorshm.source" in info.metadata) == (version, dtype is None)
        assert not first.training and first.dtype == (dtype or torch.float32)
        assert memory.entries_of(first) == memory.entries_of(second) == {info.name}
        assert torch.equal(
            models.logits(first), models.logits(models.ordinary(tmp_path, dtype=dtype))
        )


def test_from_pretrained_shares_what_transformers_has_to_convert(store, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 100}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2)
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path)
    model = from_pretrained(store, tmp_path, name="moe", device="cpu")
    assert memory.entries_of(model) == {"moe"}
    assert torch.equal(models.logits(model), models.logits(models.ordinary(tmp_path)))


def test_from_pretrained_takes_a_class_and_config_options_and_refuses_others(store, tmp_path):
    models.write_llama(tmp_path)
    options = {"device": "cpu", "attn_implementation": "eager", "use_cache": False}
    base = from_pretrained(store, tmp_path, model_class=transformers.AutoModel, **options)
    assert type(base) is transformers.LlamaModel
    assert (base.config._attn_implementation, base.config.use_cache) == ("eager", False)
    from_pretrained(store, tmp_path, device="cpu")
    assert len(store.list()) == 1
    with pytest.raises(tensorshm.InvalidArgument, match="device_map"):
        from_pretrained(store, tmp_path, device_map="auto")
    with pytest.raises(tensorshm.InvalidArgument, match="no_such_option"):
        from_pretrained(store, tmp_path, device_map="cpu", no_such_option=1)


def test_gpt2_from_the_hub_cache_outlives_its_loader_and_serves_two_processes(store, spawn):
    def loader(store, rig, path):
        yield store.load("model", path, device="cpu")

    def worker(store, rig, path):
        tokens, shared, _model = models.serve(store, path, "cpu")
        yield tokens, shared

    hub_id = "openai-community/gpt2"
    folder = models.download(hub_id, "config.json", "generation_config.json", "model.safetensors")
    first = spawn(loader, hub_id)
    assert first.step() == 1
    first.kill()
    workers = [spawn(worker, hub_id) for _ in range(2)]
    expected = models.generate(models.ordinary(folder))
    assert [peer.step() for peer in workers] == [(expected, True)] * 2
    (info,) = store.list()
    assert (info.version, len(info.holders)) == (1, 2)


def test_a_converted_entry_follows_the_named_file_and_each_callers_config(store, tmp_path):
    models.write_llama(tmp_path / "a", seed=1)
    models.write_llama(tmp_path / "b", seed=2)
    named = (tmp_path / "b/model.safetensors").rename(tmp_path / "a/ema.safetensors")
    (tmp_path / "b/model.safetensors").symlink_to(named)
    for theta in (10.0, 1e6):
        rope = {"rope_type": "default", "rope_theta": theta}
        is_old = transformers.__version__.startswith("4.")
        options = {"dtype": torch.bfloat16} | (
            {"rope_theta": theta} if is_old else {"rope_parameters": rope}
        )
        model = from_pretrained(store, named, device="cpu", **options)
        assert torch.equal(
            models.logits(model), models.logits(models.ordinary(tmp_path / "b", **options))
        )
    assert [info.version for info in store.list()] == [1]


@pytest.mark.parametrize("name", [None, "loaded"])
@pytest.mark.parametrize("pickled", [False, True])
def test_an_entry_that_load_made_from_the_same_files_is_reused(store, tmp_path, name, pickled):
    models.write_llama(tmp_path, shard_size="100KB")
    if pickled:
        torch.save(models.ordinary(tmp_path).state_dict(), tmp_path / "pytorch_model.bin")
        (tmp_path / "model.safetensors.index.json").unlink()
    store.load("loaded", tmp_path, device="cpu")
    model = from_pretrained(store, tmp_path, name=name, device="cpu")
    models.assert_same(model, models.ordinary(tmp_path))
    assert memory.entries_of(model) == {"loaded"} and len(store.list()) == 1


@pytest.mark.parametrize("difference", ["dtype", "files", "tensors"])
def test_an_entry_that_load_made_is_never_overwritten_or_taken_for_other_weights(
    store, tmp_path, difference
):
    store.load("loaded", models.write_llama(tmp_path), device="cpu")
    options = {"dtype": torch.bfloat16} if difference == "dtype" else {}
    if difference == "files":
        models.write_llama(tmp_path, seed=1)
    elif difference == "tensors":
        entry = store.get("loaded", framework="torch")
        store.put("loaded", {key: it + 1 for key, it in entry.items()}, metadata=entry.metadata)
    version = store.get("loaded").version
    with pytest.raises(tensorshm.Conflict, match="'loaded' was loaded from"):
        from_pretrained(store, tmp_path, name="loaded", device="cpu", **options)
    model = from_pretrained(store, tmp_path, device="cpu", **options)
    models.assert_same(model, models.ordinary(tmp_path, **options))
    assert store.get("loaded").version == version


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_caller_hears_of_missing_weights_and_initialises_its_own(store, tmp_path, dtype):
    kind = transformers.AutoModelForSequenceClassification
    models.write_llama(tmp_path)
    for seed in (1, 2):
        torch.manual_seed(seed)
        with pytest.warns(UserWarning, match=r"no weights for \['score.weight'\]"):
            model, info = from_pretrained(
                store,
                tmp_path,
                model_class=kind,
                device="cpu",
                dtype=dtype,
                output_loading_info=True,
            )
        torch.manual_seed(seed)
        models.assert_same(model, kind.from_pretrained(tmp_path, dtype=dtype))
        assert list(info["missing_keys"]) == ["score.weight"]
        assert (memory.entries_of(model.model), memory.entries_of(model.score)) == (
            {store.list()[0].name},
            {None},
        )


def test_a_later_process_converts_nothing_and_gets_hidden_states(store, spawn, tmp_path):
    def caller(store, rig, path):
        transformers.PreTrainedModel.from_pretrained = objects.never
        model = tensorshm.torch.from_pretrained(store, path, device="cpu", dtype=torch.bfloat16)
        output = model(torch.tensor(models.PROMPT), output_hidden_states=True)
        yield models.generate(model), len(output.hidden_states), None in memory.entries_of(model)

    first = from_pretrained(store, models.write_llama(tmp_path), device="cpu", dtype=torch.bfloat16)
    assert spawn(caller, tmp_path).step() == (models.generate(first), 3, False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_callers_at_the_same_time_publish_once(store, spawn, tmp_path, dtype):
    def caller(store, rig, path, dtype):
        assert transformers.LlamaForCausalLM
        yield
        yield memory.entries_of(
            tensorshm.torch.from_pretrained(store, path, device="cpu", dtype=dtype)
        )

    models.write_llama(tmp_path)
    callers = [spawn(caller, tmp_path, dtype) for _ in range(2)]
    [it.step() for it in callers], [it.resume() for it in callers]
    found = [it.step() for it in callers]
    (info,) = store.list()
    assert found == [{info.name}] * 2 and info.version == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_file_that_is_overwritten_with_its_size_and_time_kept_is_loaded_anew(
    store, tmp_path, dtype
):
    live = models.write_llama(tmp_path / "live")
    for seed in (1, 2):
        file = models.write_llama(tmp_path / "new", seed=seed) / "model.safetensors"
        os.utime(file, (0, 0))
        shutil.copy2(file, live)
        models.assert_same(
            from_pretrained(store, live, device="cpu", dtype=dtype),
            models.ordinary(live, dtype=dtype),
        )


def test_one_pytorch_file_is_a_path_too(store, tmp_path):
    other = models.ordinary(models.write_llama(tmp_path / "other", seed=1))
    torch.save(other.state_dict(), file := models.write_llama(tmp_path / "a") / "last.pt")
    assert torch.equal(
        models.logits(from_pretrained(store, file, device="cpu")), models.logits(other)
    )


def test_a_model_whose_head_copies_its_bias_is_still_shared_as_stored(store, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 50}
    model = transformers.BertForMaskedLM(transformers.BertConfig(**sizes, num_attention_heads=2))
    torch.nn.init.normal_(model.cls.predictions.bias)
    model.save_pretrained(tmp_path)
    models.assert_same(
        ours := from_pretrained(store, tmp_path, device="cpu"),
        type(model).from_pretrained(tmp_path),
    )
    (info,) = store.list()
    assert "tensorshm.source" in info.metadata and memory.entries_of(ours) == {info.name}


def test_calls_with_different_weights_get_different_entries(store, tmp_path):
    models.write_llama(tmp_path)
    for dtype in (torch.bfloat16, torch.float16, torch.bfloat16, torch.float16):
        (config := transformers.AutoConfig.from_pretrained(tmp_path)).dtype = dtype
        model = from_pretrained(store, tmp_path, device="cpu", config=config, dtype="auto")
        models.assert_same(model, models.ordinary(tmp_path, config=config, dtype="auto"))
        assert None not in memory.entries_of(model)
    assert [it.version for it in store.list()] == [1, 1]


def test_a_cache_dir_and_a_revision_choose_the_snapshot(store, tmp_path):
    root = tmp_path / "models--me--net"
    for seed, (ref, commit) in enumerate({"main": "a" * 40, "v2": "b" * 40}.items()):
        models.write_llama(root / "snapshots" / commit, seed=seed)
        (root / "refs").mkdir(exist_ok=True)
        (root / "refs" / ref).write_text(commit)
    options = {"cache_dir": tmp_path, "local_files_only": True}
    for path, revision, more in [
        ("me/net", "main", {}),
        ("me/net", "v2", {"revision": "v2"}),
        ("me/net@v2", "v2", {}),
    ]:
        model = from_pretrained(store, path, device="cpu", **options, **more)
        models.assert_same(model, models.ordinary("me/net", revision=revision, **options))
    assert [it.name[:16] for it in store.list()] == ["me--net/float32/"] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_hub_model_is_downloaded_once(store, tmp_path, dtype):
    hub_id = "sentence-transformers/all-MiniLM-L6-v2"
    models.download(hub_id, "config.json")
    both = [
        from_pretrained(store, hub_id, cache_dir=tmp_path, device="cpu", dtype=dtype) for _ in "ab"
    ]
    (info,) = store.list()
    for model in both:
        models.assert_same(
            model, transformers.AutoModel.from_pretrained(hub_id, cache_dir=tmp_path, dtype=dtype)
        )
        assert memory.entries_of(model) == {info.name} and info.version == 1


@pytest.mark.parametrize("change", ["renamed", "no index", "utf-8-sig", "utf-16"])
def test_a_folder_that_only_load_understands_gives_the_same_model(store, tmp_path, change):
    models.write_llama(tmp_path, shard_size="1GB" if change == "renamed" else "100KB")
    expected, index = models.ordinary(tmp_path), tmp_path / "model.safetensors.index.json"
    if change == "renamed":
        (tmp_path / "model.safetensors").rename(tmp_path / "final.safetensors")
    elif change == "no index":
        index.unlink()
    else:
        index.write_bytes(index.read_text().replace("\n", "\r\n").encode(change))
    models.assert_same(model := from_pretrained(store, tmp_path, device="cpu"), expected)
    assert memory.entries_of(model) == {store.list()[0].name}


def test_a_damaged_or_missing_checkpoint_is_refused_with_the_cause(store, tmp_path):
    file = models.write_llama(tmp_path) / "model.safetensors"
    for content, cause in [
        (file.read_bytes()[:-1], "truncated in tensor"),
        (b"version https://git-lfs\n", "LFS"),
    ]:
        file.write_bytes(content)
        with pytest.raises(tensorshm.FormatError, match=cause):
            from_pretrained(store, tmp_path, device="cpu")
    for gone, cause in [(file, "no file named"), (tmp_path / "config.json", "no config.json")]:
        gone.unlink()
        with pytest.raises(tensorshm.NotFound, match=cause):
            from_pretrained(store, tmp_path, device="cpu")
    with pytest.raises(tensorshm.NotFound, match="there is no"):
        from_pretrained(store, tmp_path / "gone", device="cpu")
    assert store.list() == []


REMOTE_CODE = """
import torch, transformers

class OwnConfig(transformers.PretrainedConfig):
    model_type = "own"

class OwnModel(transformers.PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.linear, self.table = torch.nn.Linear(4, 4), torch.nn.Module()
        self.table.register_buffer("steps", torch.arange(4.0), persistent=False)
        self.table.register_buffer("doubled", self.table.steps * 2, persistent=False)
        self.post_init()

    def _init_weights(self, module):
        if module is self.table:
            module.steps.copy_(torch.arange(4.0))
            module.doubled.copy_(module.steps * 2)

    def eval(self):
        self.linear.weight.data.mul_(self.config.factor) if self.config.factor != 1 else None
        return super().eval()
"""


@pytest.mark.parametrize("factor", [1, 2])
def test_remote_code_that_changes_a_weight_as_it_loads_gets_the_changed_one(
    store, tmp_path, factor
):
    (tmp_path / "own.py").write_text(REMOTE_CODE)
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}
    config = {
        "model_type": "own",
        "architectures": ["OwnModel"],
        "auto_map": auto_map,
        "factor": factor,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    weights = {"linear.weight": torch.rand(4, 4), "linear.bias": torch.rand(4)}
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    for _ in range(2):
        model = from_pretrained(store, tmp_path, device="cpu", trust_remote_code=True)
        assert torch.equal(model.linear.weight, weights["linear.weight"] * factor)
        assert model.table.doubled.tolist() == [0, 2, 4, 6] and None not in memory.entries_of(model)
    store.put("state", weights)
    with torch.device("meta"):
        twin = type(model)(model.config)
    attach_module(store, "state", twin)
    assert twin.table.doubled.tolist() == [0, 2, 4, 6]


def test_rwkv_rescales_private_copies_and_does_so_again_after_a_refresh(store, spawn, tmp_path):
    def caller(store, rig, path):
        live = store.follow("policy")
        engine = transformers.RwkvForCausalLM(transformers.AutoConfig.from_pretrained(path))
        tensorshm.torch.attach_module(store, live, engine.eval())
        loaded = tensorshm.torch.from_pretrained(store, path, device="cpu")
        shared = tensorshm.torch.share(store, "shared", lambda: models.ordinary(path))
        while True:
            memory.make_writes_fault()
            yield [models.logits(it).tolist() for it in (engine, loaded, shared)]
            live.refresh()

    config = transformers.RwkvConfig(
        vocab_size=50, hidden_size=16, num_hidden_layers=4, rescale_every=2
    )
    first, second = (transformers.RwkvForCausalLM(config).eval() for _ in "ab")
    for parameter in (*first.parameters(), *second.parameters()):
        torch.nn.init.normal_(parameter)
    first.save_pretrained(tmp_path)
    tensorshm.torch.put_module(store, "policy", first)
    assert (peer := spawn(caller, tmp_path)).step() == [models.logits(first).tolist()] * 3
    tensorshm.torch.put_module(store, "policy", second)
    assert peer.step() == [models.logits(it).tolist() for it in (second, first, first)]


def test_transformers_loads_what_save_wrote(store, tmp_path):
    model = share(
        store,
        "a",
        lambda: models.ordinary(models.write_llama(tmp_path / "a", tie_word_embeddings=True)),
    )
    model.config.save_pretrained(tmp_path / "b")
    store.put("b", model.state_dict(), metadata={"step": "7"})
    for name in "ab":
        store.save(name, tmp_path / "b/model.safetensors")
        assert torch.equal(models.logits(models.ordinary(tmp_path / "b")), models.logits(model))
