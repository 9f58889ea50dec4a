"""JAX and Paddle start threads and bring their own libraries, so each gets a process."""

import gc

import numpy as np
import pytest

import tensorshm
from support import channels, groups


def test_jax_shares_memory_and_never_narrows(store, spawn):
    def user(store, rig):
        import jax.numpy as jnp

        store.put(
            "b", {"x": jnp.arange(4, dtype=jnp.bfloat16), "y": jnp.ones(2, jnp.float8_e4m3fn)}
        )
        entry = store.get("a", framework="jax")
        yield (
            entry["x"].unsafe_buffer_pointer() == store.get("a")["x"].data_ptr,
            (entry["t"] + 0).tolist(),
        )
        try:
            entry["wide"]
        except tensorshm.Unsupported as error:
            yield str(error)

    values = np.arange(6, dtype="float32").reshape(2, 3)
    store.put("a", {"x": values, "t": values.T, "wide": np.array([2**40])})
    peer = spawn(user, env={"JAX_PLATFORMS": "cpu"})
    assert peer.step() == (True, values.T.tolist())
    assert "jax_enable_x64" in peer.step()
    assert [t.float().tolist() for t in store.get("b", framework="torch").values()] == [
        [0, 1, 2, 3],
        [1, 1],
    ]


def test_paddle_shares_memory_and_two_takes_of_a_tensor_do_not_collide(store, spawn):
    def user(store, rig):
        import paddle

        store.put("b", dict(paddle.nn.Linear(2, 3).named_parameters()), device=paddle.CPUPlace())
        with store.get("a", framework="paddle") as entry:
            first, second = entry["x"], entry["x"]
        same = first.data_ptr() == second.data_ptr()
        del first
        gc.collect()
        yield same, (second.clone() + 0).tolist(), store.get("a", framework="paddle")["t"].tolist()
        second.cast_("float64")
        yield str(store.get("a", framework="paddle")["x"].dtype)
        del second
        gc.collect()
        yield store.create("c", {"x": (1, paddle.bfloat16)}, device="cpu", framework="paddle")[
            "x"
        ].tolist()

    values = np.arange(6, dtype="float32").reshape(2, 3)
    store.put("a", {"x": values, "t": values.T})
    peer = spawn(user)
    assert peer.step() == (True, values.tolist(), values.T.tolist())
    assert peer.step() == "paddle.float32"
    assert peer.step() == [0]
    assert store.list("a")[0].holders == []
    assert store.get("b")["weight"].shape == (2, 3)


def test_paddles_dtype_numbers_are_read_as_paddle_means_them(spawn):
    def user(store, rig):
        import paddle

        types = paddle.base.core.DataType.__members__
        yield {int(value): name.lower() for name, value in types.items()}

    assert tensorshm.ipc._PADDLE_DTYPES.items() <= spawn(user).step().items()


def test_a_group_gathers_jax_arrays_and_never_writes_to_one(spawn):
    def user(store, rig):
        import jax.numpy as jnp

        with store.group("g", rank=0, size=1, device="cpu") as alone:
            gathered = alone.all_gather(array := jnp.arange(3.0))
            yield type(gathered) is type(array), gathered.tolist()
            yield groups.error_of(alone.all_reduce, array)

    peer = spawn(user, env={"JAX_PLATFORMS": "cpu"})
    assert peer.step() == (True, [[0, 1, 2]])
    kind, reason = peer.step()
    assert kind == "InvalidArgument" and "read-only" in reason


@pytest.mark.parametrize("framework", ["jax", "paddle"])
def test_each_receives_messages_and_lets_go_of_them(spawn, framework):
    def user(store, rig, framework):
        yield channels.check_framework(store, framework)

    assert spawn(user, framework, env={"JAX_PLATFORMS": "cpu"}).step() is None


def test_a_jax_array_that_cannot_be_donated_is_the_same_memory_and_lets_go_of_it(store, spawn):
    def user(store, rig):
        import jax

        own = jax.numpy.arange(1024.0)
        guarded = tensorshm._frameworks.undonatable(jax, own)
        address = guarded.unsafe_buffer_pointer()
        # On the host, XLA copies what it may not take.
        result = jax.jit(lambda it: it + 1, donate_argnums=0)(guarded)
        yield address == own.unsafe_buffer_pointer() != result.unsafe_buffer_pointer()
        guarded = tensorshm._frameworks.undonatable(jax, store.get("a", framework="jax").tensor)
        yield guarded.tolist()
        del guarded
        gc.collect()
        yield

    store.put("a", np.ones(2, "float32"))
    peer = spawn(user)
    assert (peer.step(), peer.step(), peer.step()) == (True, [1, 1], None)
    store.remove("a", wait=30)


def test_an_optax_training_state_comes_back_in_its_own_classes(spawn):
    def user(store, rig):
        import jax
        import optax

        x = jax.numpy.ones((2, 3))
        optimizer = optax.adamw(0.1)

        def start(seed):
            weights = {"mlp/~/linear": {"w": jax.random.normal(jax.random.key(seed), (3, 4))}}
            return weights, optimizer.init(weights)

        def step(weights, moments):
            gradients = jax.grad(lambda it: ((x @ it["mlp/~/linear"]["w"]) ** 2).sum())(weights)
            updates, moments = optimizer.update(gradients, moments, weights)
            return optax.apply_updates(weights, updates), moments

        state = step(*start(0))
        store.put("state", state)
        again = store.get("state", framework="jax").tree(like=jax.eval_shape(start, 1))
        same = jax.tree.map(lambda a, b: bool((a == b).all()), step(*again), step(*state))
        yield jax.tree.leaves(same), groups.error_of(store.put, "key", [jax.random.key(0)])[1]

    same, refusal = spawn(user, env={"JAX_PLATFORMS": "cpu"}).step()
    assert same == [True] * 4 and "key_data" in refusal


def test_a_paddle_optimizers_state_comes_back(spawn):
    def user(store, rig):
        import paddle

        layer = paddle.nn.Linear(2, 3)
        schedule = paddle.optimizer.lr.StepDecay(0.1, 2)
        optimizer = paddle.optimizer.Adam(schedule, parameters=layer.parameters())
        layer(paddle.ones([1, 2])).sum().backward()
        optimizer.step()
        store.put("state", optimizer.state_dict())
        again = store.get("state", framework="paddle").tree()
        yield [
            {key: it if isinstance(it, dict) else it.tolist() for key, it in state.items()}
            for state in (again, optimizer.state_dict())
        ]

    again, first = spawn(user).step()
    assert again == first and "LR_Scheduler" in again
