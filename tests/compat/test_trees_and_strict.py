"""The release knows neither nested values nor strict receivers."""

import contextlib

import pytest

import tensorshm
from support.peers import eventually
from support.releases import RELEASED, TODAY


def test_the_release_sees_a_trees_tensors_as_flat_and_keeps_the_rest(
    release, serve, client, directory, tmp_path
):
    def old(store, rig, path):
        mappings = store.get("a"), store.receiver("c").recv(30)
        store.move("a", "cpu")
        store.save("a", path)
        store.load("b", path, device="cpu")
        yield [{key: bytes(tensor) for key, tensor in it.items()} for it in mappings]

    serve(release)
    store, text = tensorshm.connect(directory), "x" * 100_000
    value = {"model": {"w": b"12"}, "pair": (b"3", text)}
    store.put("a", value, device="cpu")
    store.sender("c", device="cpu").send(value)
    flat = {"model/w": b"12", "pair/0": b"3"}
    assert client(RELEASED, old, tmp_path / "a.safetensors").step() == [flat, flat]
    assert store.get("b").tree()["pair"][1] == text


def test_the_releases_daemon_refuses_a_strict_receiver(serve, directory):
    serve(RELEASED)
    with pytest.raises(tensorshm.Unsupported, match="tensorshm restart"):
        tensorshm.connect(directory).receiver("c", strict=True)


def test_a_strict_receiver_learns_of_a_released_senders_death(serve, client, directory):
    def old(store, rig):
        _tx, _rx = store.sender("c"), store.receiver("c")
        yield

    serve(TODAY)
    store, peer = tensorshm.connect(directory), client(RELEASED, old)
    with store.receiver("c", strict=True) as rx, store.sender("c") as other:
        other.wait_for_receivers(2, timeout=60)
        peer.kill()
        with pytest.raises(tensorshm.PeerLost):
            rx.recv(30)


def test_a_failed_sender_does_not_stop_a_return_to_the_release(serve, directory):
    serve(TODAY)
    store = tensorshm.connect(directory)
    with contextlib.suppress(ValueError), store.sender("c"):
        raise ValueError
    assert eventually(lambda: "c" not in store)
    RELEASED.cli(directory, "restart")
    assert RELEASED.is_serving(directory) and list(store.receiver("c")) == []


def test_a_receiver_that_was_built_with_the_releases_options_is_not_strict(directory, tmp_path):
    (tmp_path / "old.cpp").write_text("""
        #include <cstring>
        #include <tensorshm/tensorshm.hpp>
        using namespace tensorshm;
        int main() {
          ReceiverOptions options;
          auto* padding = reinterpret_cast<char*>(&options.copy_on_write + 1);
          std::memset(padding, 1, reinterpret_cast<char*>(&options + 1) - padding);
          const Store store = Store::connect();
          const Receiver rx(store, "c", options);
          try {
            const Sender tx(store, "c");
            throw 0;
          } catch (int) {
          }
          return rx.next({}).has_value();
        }""")
    library, program = TODAY.package / "lib", tmp_path / "old"
    flags = f"-I{RELEASED.source}/include", f"-L{library}", f"-Wl,-rpath,{library}", "-ltensorshm"
    TODAY.run("c++", "-std=c++20", tmp_path / "old.cpp", "-o", program, *flags)
    assert TODAY.run(program, directory=directory) == ""
