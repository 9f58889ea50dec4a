"""The loader's part in sleep. vLLM's CPU worker does not sleep, so these call its hooks."""

import shutil

import pytest

from support.engines import UPDATABLE, RemoteError, overwrite


def hook(engine, name, argument):
    def call(model):
        from vllm.model_executor.model_loader.base_loader import get_bound_model_loader

        getattr(get_bound_model_loader(model), name)(argument)

    engine.call("apply_model", call)


def test_weights_that_leave_the_store_come_back_or_the_engine_says_why(
    processes, checkpoints, store, tmp_path
):
    model = shutil.copytree(checkpoints(), tmp_path / "model")
    engine = processes.engine(model)
    expected, (name,) = engine.result(), engine.entries()
    store.remove(name)
    hook(engine, "on_sleep", 1)
    assert not store.info(name).holders
    hook(engine, "on_wake_up", ["kv_cache"])
    assert not store.info(name).holders
    hook(engine, "on_wake_up", ["weights"])
    assert engine.result() == expected and [it.name for it in store.list()] == [name]

    hook(engine, "on_sleep", 1)
    store.remove(name)
    hook(engine, "on_wake_up", None)
    assert engine.result() == expected and "is read again" in engine.log

    hook(engine, "on_sleep", 1)
    store.remove(store.list()[0].name)
    overwrite(model, checkpoints(seed=1))
    with pytest.raises(RemoteError, match="its checkpoint has other weights"):
        hook(engine, "on_wake_up", None)


def test_updated_weights_are_kept_at_level_1_and_dropped_at_level_2(processes, checkpoints, store):
    sleeper, other = (processes.engine(checkpoints(), **UPDATABLE) for _ in range(2))
    both = processes.trainer(sleeper, other)
    both.send(1)
    expected = sleeper.result()
    hook(sleeper, "on_sleep", 1)
    with pytest.raises(RemoteError, match="the engine is asleep"):
        both.send(1)
    processes.trainer(other).send(2)
    hook(sleeper, "on_wake_up", None)
    assert sleeper.result() == expected != other.result()

    for engine in sleeper, other:
        hook(engine, "on_sleep", 2)
    assert len(store.list()) == 1
    for engine in sleeper, other:
        hook(engine, "on_wake_up", ["weights"])
    assert sleeper.entries() == other.entries()
    with pytest.raises(RemoteError, match="weights are incomplete"):
        both.send(1, intermediate_size=64)
    both.send(1)
    assert sleeper.result() == other.result() == expected and len(store.list()) == 2
