"""What `make wheel` builds installs with no compiler, and works."""

import os
import platform
import shutil
import sys
import zipfile

import pytest

import tensorshm
from support.installed import WITH_TORCH, check_c_page, check_cmake_examples, check_readme, run
from support.system import BUILD, ROOT
from support.tutorial import check_tutorial

pytestmark = [
    pytest.mark.timeout(1500),
    pytest.mark.skipif(not shutil.which("micromamba"), reason="`make wheel` needs micromamba"),
]

OLDEST, NEWEST = "3.10", "3.15"


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run("make", "wheel", f"DIST={folder}", cwd=ROOT)
    return folder


def install(python, wheels, folder):
    """Gives the new environment's folder of programs."""
    run(python, "-m", "venv", "venv", cwd=folder)
    pip = folder / "venv/bin/pip"
    run(pip, "install", "--no-index", "--find-links", wheels, "tensorshm", cwd=folder, PATH="")
    return pip.parent


@pytest.fixture(scope="module")
def programs(wheels, tmp_path_factory):
    return install(sys.executable, wheels, tmp_path_factory.mktemp("outside"))


@pytest.fixture(scope="module", params=[OLDEST, NEWEST])
def python(request, wheels, tmp_path_factory):
    folder = tmp_path_factory.mktemp("python")
    create = "micromamba create -q -y -p ./python --override-channels -c conda-forge"
    run(*create.split(), f"python={request.param}", cwd=folder)
    return install(folder / "python/bin/python", wheels, folder) / "python"


def test_three_wheels_serve_every_python_and_name_no_folder_of_the_build(wheels):
    names = sorted(it.name for it in wheels.iterdir())
    assert names == [
        f"tensorshm-{tensorshm.__version__}-{it}-manylinux_2_28_{platform.machine()}.whl"
        for it in ("cp310-cp310", "cp311-cp311", "cp312-abi3")
    ]
    with zipfile.ZipFile(wheels / names[-1]) as wheel:
        assert [it for it in wheel.namelist() if bytes(ROOT / "build") in wheel.read(it)] == []


def test_every_back_end_works(python, directory, tmp_path):
    code = """
import sys, tensorshm
store = tensorshm.connect()
with store.sender("c", device=sys.argv[1]) as sender:
    sender.send({"x": b"abc"})
store.put("a", store.receiver("c").recv())
print(store.info("a").devices)
store.move("a", "cpu")
print(bytes(store.get("a")["x"]))
"""
    drivers = os.pathsep.join(str(BUILD / it) for it in ("hip-shim", "standin"))
    env = {"TENSORSHM_DIR": str(directory), "LD_LIBRARY_PATH": drivers, "PATH": ""}
    for device in "cpu", "cuda:0", "hip:0":
        vendor = {"TENSORSHM_GPU": "hip"} if device == "hip:0" else {}
        printed = run(python, "-c", code, device, cwd=tmp_path, **env, **vendor)
        assert printed == f"{[device]}\nb'abc'\n"


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
@pytest.mark.parametrize("kind", ["return", "exception", "exception with a local sender"])
def test_a_strict_receiver_learns_how_a_worker_ended(python, store, tmp_path, method, kind):
    """multiprocessing ends its workers differently from one Python to the next."""
    with store.receiver("c", strict=True) as rx:
        run(python, ROOT / "tests/programs/workers.py", store.directory, method, kind, cwd=tmp_path)
        assert rx.recv(30).sequence == 0
        with pytest.raises(tensorshm.Closed if kind == "return" else tensorshm.PeerLost):
            rx.recv(30)


def test_the_readme_and_the_tutorial_run(programs, directories, tmp_path):
    one, other = directories(2)
    check_readme(programs / "python", tmp_path, TENSORSHM_DIR=str(one), PATH=os.defpath)
    check_tutorial(other, [programs], WITH_TORCH | {"PATH": os.defpath})


def test_c_and_cpp_programs_link_to_it(programs, directory, tmp_path):
    ask = programs / "python", "-m", "tensorshm"
    check_c_page(f"{ask[0]} -m tensorshm --cflags --libs", tmp_path, TENSORSHM_DIR=str(directory))
    folder = run(*ask, "--cmake-dir", cwd=tmp_path).strip()
    check_cmake_examples(f"-Dtensorshm_DIR={folder}", tmp_path, TENSORSHM_DIR=str(directory))


def test_it_shares_the_cpp_runtime_of_the_program(programs, directory, tmp_path):
    """With a runtime of its own, it would not see the program's exception end a sender."""
    (tmp_path / "app.cpp").write_text("""
#include <iostream>
#include <tensorshm/dlpack.hpp>
#include <tensorshm/tensorshm.hpp>
int main() {
  const auto store = tensorshm::Store::connect();
  const tensorshm::Receiver receiver(store, "c", {.strict = true});
  try {
    const tensorshm::Sender sender(store, "c");
    throw 1;
  } catch (int) {
  }
  try {
    receiver.recv({});
  } catch (const tensorshm::PeerLost&) {
    std::cout << "lost " << std::uncaught_exceptions();
  }
}
""")
    build = f"c++ -std=c++20 app.cpp $({programs}/python -m tensorshm --cflags --libs) -o app"
    run("sh", "-c", build, cwd=tmp_path)
    assert run("./app", cwd=tmp_path, TENSORSHM_DIR=str(directory)) == "lost 0"
