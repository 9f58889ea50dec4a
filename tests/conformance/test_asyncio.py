"""`aget` and `asend` wait without holding up the event loop."""

import asyncio
import threading

import numpy as np
import pytest

import tensorshm
from support.channels import value_of
from support.peers import eventually
from support.system import stopped_server


def no_thread_waits():
    return eventually(lambda: all(it.name != "tensorshm-wait" for it in threading.enumerate()))


async def started(call):
    task = asyncio.ensure_future(call)
    await asyncio.sleep(0.1)
    assert not task.done()
    return task


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


def test_aget_waits_for_a_name_while_the_loop_runs(store, rig):
    async def main():
        with pytest.raises(tensorshm.NotFound):
            await store.aget("a")
        with pytest.raises(tensorshm.Timeout):
            await store.aget("a", timeout=0.02)
        # There are more of them than the loop's executor has threads.
        many = await started(asyncio.gather(*(store.aget("a", timeout=None) for _ in range(40))))
        await asyncio.to_thread(store.put, "a", [b"\7", "text"], device=rig.device)
        return await many

    entries = asyncio.run(main())
    assert {(value_of(rig, it), it.tree()[1]) for it in entries} == {(7, "text")}


def test_cancelling_aget_ends_its_wait_even_while_the_daemon_is_stopped(store):
    async def main():
        await cancel(await started(store.aget("a", timeout=None)))
        with stopped_server(store.directory):
            await cancel(await started(store.aget("a", timeout=None)))

    asyncio.run(main())
    assert no_thread_waits() and store.put("a", b"") == 1


def test_asend_keeps_the_order_of_its_calls_and_a_cancelled_one_sends_nothing(store, rig):
    async def main(tx, rx):
        assert await tx.asend(b"\0") == 0
        calls = [await started(tx.asend([bytes([n]), n], metadata={"a": "b"})) for n in range(1, 6)]
        for timeout in 0, 0.02:
            with pytest.raises(tensorshm.Timeout, match="earlier asend"):
                await tx.asend(b"\11", timeout=timeout)
        await cancel(calls.pop(0))
        await cancel(calls.pop(1))
        seen = []
        for _ in range(4):
            with await rx.arecv(30) as message:
                seen.append((value_of(rig, message), message.metadata))
        assert await asyncio.gather(*calls) == [1, 2, 3]
        return seen

    tx, rx = store.sender("c", device=rig.device, depth=1, transient=True), store.receiver("c")
    assert asyncio.run(main(tx, rx)) == [(0, {})] + [(n, {"a": "b"}) for n in (2, 4, 5)]
    assert no_thread_waits() and tx.send({}, timeout=30) == 4


def test_asend_raises_what_send_does(store, rig):
    async def main(tx):
        for call, cause in (tx.asend(bytes(2000)), "never fit"), (tx.asend({}, timeout=-1), "time"):
            with pytest.raises(tensorshm.InvalidArgument, match=cause):
                await call
        await tx.asend(bytes(600))
        with pytest.raises(tensorshm.Timeout, match="1 of 32 messages"):
            await tx.asend(bytes(600), timeout=0.05)
        waiting = await started(tx.asend(bytes(600)))
        tx.close()
        with pytest.raises(tensorshm.Closed):
            await waiting

    asyncio.run(main(store.sender("c", device=rig.device, capacity="1kB", transient=True)))


def test_calls_with_and_without_a_time_out_keep_their_order(store):
    async def main(tx):
        return await asyncio.gather(*(tx.asend(b"1", timeout=it) for it in [None, 60] * 10))

    tx = store.sender("c", depth=40)
    assert [*asyncio.run(main(tx)), *asyncio.run(main(tx))] == list(range(40))


def test_a_tensor_that_grows_while_asend_waits_is_refused_and_frees_the_space(store):
    async def main(tx, rx):
        tensor = np.ones(4)
        await tx.asend(tensor)
        waiting = await started(tx.asend(tensor))
        tensor.resize(100_000, refcheck=False)
        rx.recv(30).close()
        with pytest.raises(tensorshm.InvalidArgument, match="changed its shape") as caught:
            await waiting
        return await tx.asend(tensor, timeout=30), caught

    assert asyncio.run(main(store.sender("c", depth=1), store.receiver("c")))[0] == 1


def test_the_loop_runs_while_a_first_asend_waits_for_the_daemon(store):
    async def main(tx):
        with stopped_server(store.directory):
            first = await started(tx.asend(b"1"))
        return await first

    assert asyncio.run(main(store.sender("c"))) == 0
