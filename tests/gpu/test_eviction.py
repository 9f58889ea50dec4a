"""Whole models that give way, and come back as they were."""

import gc

import pytest
import torch
import transformers

import tensorshm
from support import models
from support.memory import entries_of
from support.peers import eventually


def evict(store):
    gc.collect()
    assert eventually(lambda: not any(it.holders for it in store.list()))
    assert store.make_room("cuda", 64 << 20)
    assert all(it.evicted_from == "cuda:0" for it in store.list())


@pytest.mark.parametrize("dtype", [None, torch.float16], ids=["as stored", "converted"])
def test_from_pretrained_brings_its_weights_back(limited, tmp_path, dtype):
    store, tokens = limited(64), torch.arange(9, device="cuda")[None]
    models.write_llama(tmp_path)
    options = {} if dtype is None else {"dtype": dtype}
    own = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options).cuda()
    for _ in range(3):
        model = tensorshm.torch.from_pretrained(
            store, tmp_path, device="cuda", evictable=True, **options
        )
        assert torch.equal(model(tokens).logits, own(tokens).logits)
        (entry,) = store.list()
        assert entry.version == 1 and entries_of(model) == {entry.name}
        del model
        evict(store)


def test_share_trusts_its_pickle_after_an_eviction(limited):
    def make():
        model = torch.nn.LSTM(8, 8).cuda()
        model.on_the_host = torch.arange(3)
        made.append(model(question)[0].detach())
        return model

    store, question, made = limited(64), torch.randn(5, 8, device="cuda"), []
    for _ in range(3):
        model = tensorshm.torch.share(store, "rnn", make, evictable=True)
        assert len(made) == 1 and torch.equal(model(question)[0], made[0])
        assert model.on_the_host.is_cpu and model.on_the_host.tolist() == [0, 1, 2]
        del model
        evict(store)


def test_a_put_of_many_small_tensors_comes_after_the_streams_work(store):
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        base = torch.randn(1000, 1001, device="cuda").half()
        tensors = {f"t{i}": base[i, i % 9 :] for i in range(1000)}
        store.put("a", tensors)
    entry = store.get("a", framework="torch")
    assert all(torch.equal(entry[key], it) for key, it in tensors.items())
