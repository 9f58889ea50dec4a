"""What `keep_views`, `share`, `put_module` and `send_weights` now write, as the release sees it."""

import numpy as np
import pytest
import torch

import tensorshm
from support import groups, objects
from support.releases import RELEASED, TODAY


@pytest.fixture(autouse=True)
def served(serve):
    serve(RELEASED)


def test_the_release_opens_and_moves_kept_views_and_refuses_to_follow_them(store, client, rig):
    def reader(store, rig):
        yield groups.error_of(store.follow, "a")[0]
        for device in ("cpu", rig.device):
            store.move("a", device)
            yield {key: rig.read(it).tolist() for key, it in store.get("a").items()}

    whole = np.arange(12.0).reshape(3, 4)
    views = {"column": whole[:, 1], "row": whole[0], "whole": whole}
    store.put("a", views, device="cpu", keep_views=True)
    peer, expected = client(RELEASED, reader), {key: it.tolist() for key, it in views.items()}
    assert [peer.step() for _ in range(3)] == ["Unsupported", expected, expected]


def test_no_route_through_the_release_makes_a_pickle_trusted(store, client, tmp_path):
    def copier(store, rig, path):
        store.save("trap", path)
        yield store.load("copy", path, device="cpu")

    tensorshm.torch.share(store, "trap", lambda: objects.Trap(tmp_path / "sprung"))
    client(RELEASED, copier, tmp_path / "saved").step()
    with pytest.raises(tensorshm.PermissionDenied):
        tensorshm.torch.share(store, "copy", objects.never)
    assert not (tmp_path / "sprung").exists()
    assert tensorshm.torch.share(store, "trap", objects.never).weight.tolist() == [1] * 4


def test_a_tied_module_is_published_and_streamed_to_the_other_release(release, other, client):
    def trainer(store, rig):
        model = objects.Net().eval()
        tensorshm.torch.put_module(store, "a", model)
        with store.sender("w", device="cpu") as tx:
            tensorshm.torch.send_weights(tx, model.named_parameters(), metadata={"step": "1"})
        yield model(torch.arange(3)).tolist(), model.head.weight.tolist(), {"step": "1"}

    def engine(store, rig):
        attached, own = objects.Net().eval(), objects.Net()
        tensorshm.torch.attach_module(store, store.follow("a"), attached)
        metadata = tensorshm.torch.receive_weights(store.receiver("w"), own, timeout=100)
        yield attached(torch.arange(3)).tolist(), own.head.weight.tolist(), metadata

    assert client(release, trainer).step() == client(other, engine).step()


PROGRAM = """
#include <cstdio>
#include <cstring>
#include <new>
#include <tensorshm/tensorshm.hpp>
using namespace tensorshm;

int main(int, char** argv) {
  // Whatever lies after the options must not be read as a newer one.
  alignas(PutOptions) char room[sizeof(PutOptions) + 64];
  std::memset(room, 1, sizeof room);
  const PutOptions& options =
      *new (room) PutOptions{.device = Device::cpu(), .metadata = {{"k", "v"}}};
  const Store store = Store::connect();
  const char bytes[4] = {};
  store.put({}, "put", {{"x", {bytes, {2}, DType::uint8, Device::cpu(), {2}}}}, options);
  store.create("create", {{"x", {{2}, DType::uint8}}}, options).commit();
  store.share({}, "share", {{"x", store.get("put")["x"]}}, options);
  alignas(GetOrCreateOptions) char more_room[sizeof(GetOrCreateOptions) + 64];
  std::memset(more_room, 1, sizeof more_room);
  store.get_or_create("load", [&](const PutOptions& it) { load(store, "load", argv[1], it); },
      *new (more_room) GetOrCreateOptions{.device = Device::cpu(), .metadata = options.metadata});
  store.move("load", Device::cpu());
  for (const EntryInfo& it : store.list())
    std::printf("%s %s %d,", it.name.c_str(), it.metadata.at("k").c_str(), int(it.nbytes));
}
"""


def test_a_program_built_with_the_releases_options_runs_on_todays_library(directory, tmp_path):
    (tmp_path / "main.cpp").write_text(PROGRAM)
    np.save(tmp_path / "a.npy", np.zeros(2, "uint8"))
    library, program = TODAY.package / "lib/libtensorshm.so", tmp_path / "main"
    TODAY.run(
        "c++",
        "-std=c++20",
        f"-I{RELEASED.source}/include",
        tmp_path / "main.cpp",
        library,
        "-o",
        program,
    )
    printed = TODAY.run(program, tmp_path / "a.npy", directory=directory)
    assert printed == "create v 2,load v 2,put v 2,share v 2,"
    assert not any(it.evictable for it in tensorshm.connect(directory).list())
