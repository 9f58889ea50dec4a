"""`--load-format tensorshm`, held to an ordinary load."""

import mmap
import shutil

import pytest
from safetensors.torch import load_file, save_file

from support.engines import RemoteError, overwrite
from support.peers import eventually


def names(store):
    return [it.name for it in store.list()]


@pytest.mark.parametrize(
    ("kind", "config"), [("Qwen3", {}), ("Llama", {"tie_word_embeddings": True})]
)
def test_engines_share_one_entry_that_outlives_them(processes, checkpoints, store, kind, config):
    model = checkpoints(kind, **config)
    ordinary, *pair = processes.ordinary(model), processes.engine(model), processes.engine(model)
    expected = ordinary.result()
    assert [it.result() for it in pair] == [expected, expected]
    (name,) = names(store)
    assert name.startswith(f"vllm/{model.parent.name}/{kind}-0/bfloat16-")
    assert [it.entries() for it in pair] == [[name], [name]]
    assert sorted("tensorshm: attached" in it.log for it in pair) == [False, True]

    for engine in pair:
        engine.kill()
    eventually(lambda: not store.info(name).holders)
    later = processes.engine(model, max_model_len=128, max_num_seqs=3, seed=5)
    assert later.result() == expected and later.entries() == [name]
    assert "Loading weights took" not in later.log and store.info(name).version == 1


def test_other_values_or_settings_get_other_entries_and_old_ones_go(
    processes, checkpoints, store, tmp_path
):
    model = shutil.copytree(checkpoints(), tmp_path / "my model")
    first, other = processes.engine(model), processes.ordinary(checkpoints(seed=1))
    before = first.result()
    assert "/my_model/" in names(store)[0]
    overwrite(model, checkpoints(seed=1))
    second = processes.engine(model)
    assert second.result() == other.result() != before == first.result()
    assert len(names(store)) == 2

    first.kill()
    eventually(lambda: sum(len(it.holders) for it in store.list()) == 1)
    (tmp_path / "link").symlink_to(model)
    linked = processes.engine(tmp_path / "link")
    tied = processes.engine(model, hf_overrides={"rms_norm_eps": 1e-3})
    assert linked.entries() == second.entries() != tied.entries()
    assert names(store) == sorted(linked.entries() + tied.entries())


def test_a_head_that_the_checkpoint_repeats_is_tied_as_vllm_ties_it(
    processes, checkpoints, tmp_path
):
    model = shutil.copytree(checkpoints(tie_word_embeddings=True), tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    (model / "model.safetensors").unlink()
    save_file(tensors, model / "model.safetensors")
    ordinary, *pair = processes.ordinary(model), processes.engine(model), processes.engine(model)
    for engine in pair:
        assert engine.result() == ordinary.result() and engine.entries() != [None]
        assert engine.call(
            "apply_model", lambda it: it.lm_head.weight is it.model.embed_tokens.weight
        )[0]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"weight_transfer_config": {"backend": "ipc"}}, "another weight transfer back end"),
        ({"model_loader_extra_config": {"directory": "/dev/null/store"}}, "/dev/null"),
    ],
)
def test_what_cannot_be_shared_loads_as_usual_and_says_why(
    processes, checkpoints, store, options, reason
):
    ordinary, engine = processes.ordinary(checkpoints()), processes.engine(checkpoints(), **options)
    assert engine.result() == ordinary.result() and engine.entries() == [None]
    (line,) = [it for it in engine.log.splitlines() if "tensorshm: " in it]
    assert "are not shared" in line and reason in line and names(store) == []


def test_a_vllm_that_lacks_a_hook_is_refused_only_when_it_asks_for_us(processes, checkpoints):
    def remove_hook():
        from vllm.model_executor.model_loader import BaseModelLoader

        del BaseModelLoader.on_sleep

    ordinary = processes.ordinary(checkpoints(), prepare=remove_hook)
    with pytest.raises(RemoteError, match=r"vLLM 0.36.0 lacks .*BaseModelLoader.on_sleep"):
        processes.engine(checkpoints(), prepare=remove_hook).wait()
    assert ordinary.entries() == [None]


def test_a_write_through_an_open_mapping_changes_the_checkpoints_state(checkpoints, tmp_path):
    from tensorshm.vllm._fingerprint import Checkpoint

    path = shutil.copytree(checkpoints(), tmp_path / "model") / "model.safetensors"
    checkpoint, states = Checkpoint("", path.parent, [str(path)]), set()
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        for seed in 0, 1:
            mapped[:] = (checkpoints(seed=seed) / path.name).read_bytes()
            states.add(checkpoint.state())
    assert len(states) == 2


def test_a_rerankers_head_follows_its_tokenizer(processes, checkpoints, tmp_path):
    import tokenizers
    import transformers

    def start(first, second):
        vocabulary = tokenizers.models.WordLevel({"?": 0, first: 1, second: 2}, "?")
        tokenizer = tokenizers.Tokenizer(vocabulary)
        transformers.TokenizersBackend(tokenizer_object=tokenizer).save_pretrained(tmp_path / first)
        overrides = {
            "architectures": ["Qwen3ForSequenceClassification"],
            "classifier_from_token": ["no", "yes"],
            "is_original_qwen3_reranker": True,
        }
        options = {"tokenizer": str(tmp_path / first), "skip_tokenizer_init": False}
        return processes.engine(checkpoints(), runner="pooling", hf_overrides=overrides, **options)

    engines = start("yes", "no"), start("no", "yes")
    one, other = (
        it.call("apply_model", lambda it: it.score.weight.tolist()[0])[0] for it in engines
    )
    assert one == [-it for it in other] and any(one)
    assert [None] != engines[0].entries() != engines[1].entries() != [None]
