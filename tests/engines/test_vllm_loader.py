"""`--load-format tensorshm`, held to an ordinary load."""

import pytest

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
    assert name.startswith(f"vllm/{kind}-0/bfloat16-")
    assert [it.entries() for it in pair] == [[name], [name]]
    assert sorted("tensorshm: attached" in it.log for it in pair) == [False, True]

    for engine in pair:
        engine.kill()
    eventually(lambda: not store.info(name).holders)
    later = processes.engine(model, max_model_len=128, max_num_seqs=3, seed=5)
    assert later.result() == expected and later.entries() == [name]
    assert "Loading weights took" not in later.log and store.info(name).version == 1
