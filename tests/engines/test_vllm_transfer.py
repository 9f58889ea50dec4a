"""Weights from a trainer, held to an ordinary load of the same weights."""

import os
import signal

import pytest

from support.engines import UPDATABLE, RemoteError, random_model
from support.peers import eventually
from support.system import serving

LAYERWISE = {"VLLM_RELOAD_MODE": "layerwise"}


@pytest.fixture
def expected(processes, checkpoints):
    """What an ordinary engine gives for the checkpoint with a seed."""
    engine = processes.ordinary(checkpoints())
    results = {}

    def result(seed):
        if seed not in results:
            path = str(checkpoints(seed=seed))
            engine.call("collective_rpc", "reload_weights", kwargs={"weights_path": path})
            results[seed] = engine.result()
        return results[seed]

    return result


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise ZeroDivisionError


def entries(store):
    """The kinds of those that are not a checkpoint's."""
    later = [it.name for it in store.list() if it.name != it.metadata.get("checkpoint")]
    return [it.rpartition("/")[2].partition("-")[0] for it in later]


def test_engines_move_to_one_new_entry_and_leave_others_alone(
    processes, checkpoints, store, expected
):
    model = checkpoints()
    first, second, bystander = (processes.engine(model, **UPDATABLE) for _ in range(3))
    own = processes.ordinary(model, **UPDATABLE)
    (checkpoint,) = bystander.entries()
    allocator = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    trainer = processes.trainer(first, second, own, environment=allocator)
    for seed in 1, 2:
        trainer.send(seed)
        assert [it.result() for it in (first, second, own)] == [expected(seed)] * 3
        assert first.entries() == second.entries() != [checkpoint] and entries(store) == ["update"]
    assert expected(1) != expected(2) and first.is_ready() and own.entries() == [None]
    assert bystander.result() == expected(0)

    second.kill()
    restarted = processes.engine(model, **UPDATABLE)
    assert restarted.result() == expected(0)
    processes.trainer(first, restarted).send(1)
    assert restarted.result() == expected(1) and restarted.entries() == first.entries()

    for engine in first, restarted:
        engine.call("collective_rpc", "reload_weights")
    assert first.result() == expected(0) and first.entries() == [checkpoint]
    assert entries(store) == []


@pytest.mark.parametrize("environment", [{}, LAYERWISE], ids=["direct", "layerwise"])
def test_engines_keep_their_weights_when_the_trainer_fails(
    processes, checkpoints, store, expected, environment
):
    options = {"environment": environment, **UPDATABLE}
    engines = [processes.engine(checkpoints(), **options) for _ in range(2)]
    engines.append(processes.ordinary(checkpoints(), **options))
    trainer = processes.trainer(*engines)
    trainer.send(1)
    with pytest.raises(RemoteError, match="ZeroDivisionError"):
        trainer.send(2, fail)
    assert [(it.result(), it.is_ready()) for it in engines] == [(expected(1), True)] * 3
    with pytest.raises(RemoteError, match="keeps its old weights"):
        trainer.send(2, intermediate_size=64)
    assert any("vLLM refused 'model.layers.0.mlp" in it.log for it in engines)
    with pytest.raises(RemoteError, match="it died"):
        trainer.send(2, die)
    for engine in engines:
        assert engine.result() == expected(1)
        assert "the update failed, and the engine keeps its old weights" in engine.errors[-1]

    engines[0].start_weight_update()  # As a trainer that dies between two calls leaves it.
    trainer = processes.trainer(*engines)
    assert all(it.is_ready() for it in engines)
    trainer.send(2)
    assert [it.result() for it in engines] == [expected(2)] * 3 and entries(store) == ["update"]


def test_an_engine_keeps_its_weights_when_the_one_that_loads_for_it_dies(
    processes, checkpoints, store
):
    engines = [processes.engine(checkpoints(), **UPDATABLE) for _ in range(2)]
    before, (name,), pids = engines[0].result(), engines[1].entries(), [it.pid for it in engines]

    def kill_the_loader():
        eventually(lambda: len(store.info(name).holders) == 1)
        (loader,) = store.info(name).holders
        assert loader.pid in pids
        os.kill(loader.pid, signal.SIGKILL)

    with pytest.raises(RemoteError, match=r"it died|was loading it for this one"):
        processes.trainer(*engines).send(1, kill_the_loader)
    (survivor,) = [it for it in engines if it.is_alive]
    assert survivor.result() == before and survivor.is_ready()
    assert [it.name for it in store.list()] == [name]


@pytest.mark.parametrize("is_honest", [True, False], ids=["declared", "undeclared"])
def test_an_update_of_some_tensors_keeps_each_engines_others(processes, checkpoints, is_honest):
    options = {"environment": LAYERWISE, **UPDATABLE}
    trained, untrained = (processes.engine(checkpoints(), **options) for _ in range(2))
    own = processes.ordinary(checkpoints(), **options)
    processes.trainer(trained, own).send(1)
    before = own.result(), untrained.result()
    trainer = processes.trainer(trained, untrained, own, only="mlp", is_honest=is_honest)
    if not is_honest:
        with pytest.raises(RemoteError, match="other tensors than its metadata has"):
            trainer.send(2)
    trainer.send(2)
    assert trained.result() == own.result() not in before
    assert untrained.result() not in (own.result(), *before)


def test_an_engine_with_no_room_for_both_says_that_its_weights_are_incomplete(
    processes, checkpoints, directory, rig, expected
):
    with serving(directory, f"--limit={rig.device}=8MiB"):
        engine = processes.ordinary(checkpoints(), **UPDATABLE)
        with pytest.raises(RemoteError, match="it died"):
            processes.trainer(engine).send(1, die)
        eventually(lambda: engine.errors)
        assert "weights are incomplete" in engine.errors[-1]
        trainer = processes.trainer(engine)
        assert not engine.is_ready()
        trainer.send(1)
        assert engine.is_ready() and engine.result() == expected(1)


@pytest.mark.gpu
def test_engines_on_a_gpu_with_room_for_one_copy_update_by_way_of_the_host(
    processes, checkpoints, limited, expected
):
    store = limited(22)
    engines = [processes.engine(checkpoints(), **UPDATABLE) for _ in range(2)]
    trainer = processes.trainer(*engines)
    trainer.send(1)
    with pytest.raises(RemoteError, match="ZeroDivisionError"):
        trainer.send(2, fail)
    assert [it.result() for it in engines] == [expected(1)] * 2
    trainer.send(2)
    assert [it.result() for it in engines] == [expected(2)] * 2
    assert engines[0].entries() == engines[1].entries() and entries(store) == ["update"]


def test_writing_to_shared_weights_is_refused_and_a_path_is_reloaded(
    processes, checkpoints, store, expected
):
    engine, other = processes.engine(checkpoints()), processes.engine(checkpoints())
    weights = list(random_model(seed=1).state_dict().items())
    for format in True, False:
        with pytest.raises(RemoteError, match="cannot be written to directly"):
            engine.call("collective_rpc", "reload_weights", args=(weights, None, format))
    with pytest.raises(RemoteError, match="cannot be written to directly"):
        engine.call("apply_model", lambda model: model.load_weights(weights))
    assert engine.result() == expected(0)

    path = {"weights_path": str(checkpoints(seed=1))}
    engine.call("collective_rpc", "reload_weights", kwargs=path)
    assert (engine.result(), other.result()) == (expected(1), expected(0))
    other.call("collective_rpc", "reload_weights", kwargs=path)
    assert other.result() == expected(1) and other.entries() == engine.entries()


def test_a_trainer_of_another_store_is_refused(processes, checkpoints, directories):
    engine = processes.engine(checkpoints(), **UPDATABLE)
    with pytest.raises(RemoteError, match="not connected to this engine's store"):
        processes.trainer(engine, options={"directory": str(directories(1)[0])})


@pytest.mark.parametrize("layout", ["tensor", "pipeline"])
def test_each_rank_has_its_own_entry_and_takes_its_part_of_an_update(
    processes, checkpoints, store, layout
):
    if processes.is_gpu:
        pytest.skip("two ranks need two GPUs")
    options = {f"{layout}_parallel_size": 2, **UPDATABLE}
    ordinary = processes.ordinary(checkpoints(), **options)
    engines = [processes.engine(checkpoints(), **options) for _ in range(2)]
    before = ordinary.result()
    assert [it.result() for it in engines] == [before] * 2
    names = [it.name for it in store.list()]
    assert engines[0].entries() == engines[1].entries() == names
    assert [it.split("-")[-2][1:] for it in names] == ["p0of2", "p1of2"]
    processes.trainer(ordinary, *engines).send(1)
    assert [it.result() for it in engines] == [ordinary.result()] * 2 != [before] * 2
    assert engines[0].entries() == engines[1].entries() and entries(store) == ["update"] * 2
