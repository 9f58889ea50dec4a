"""The package works outside the checkout, however it was installed."""

import os
import re
import site
import subprocess
import sys
import tarfile

import pytest

from support.system import BUILD, ROOT

pytestmark = pytest.mark.timeout(900)


def run(*command, cwd, **env):
    outside = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=outside | env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    """Of the working tree."""
    folder = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "build", "--sdist", "-nxo", folder, ROOT, cwd=folder)
    (archive,) = folder.glob("*.tar.gz")
    return archive


@pytest.fixture(scope="module")
def venv(sdist, tmp_path_factory):
    """A new environment with a wheel that was built from the sdist."""
    folder = tmp_path_factory.mktemp("outside")
    quick = ["CMAKE_CXX_FLAGS_RELEASE=-O0", "CMAKE_UNITY_BUILD_BATCH_SIZE=0"]
    settings = [f"--config-settings=cmake.define.{it}" for it in quick]
    run(sys.executable, "-m", "pip", "wheel", *settings, sdist, cwd=folder)
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    run(folder / "venv/bin/pip", "install", "--no-index", *folder.glob("*.whl"), cwd=folder)
    return folder / "venv"


def test_the_readmes_example_runs_from_the_wheel(venv, directory, tmp_path):
    # PyTorch comes from this environment, and tensorshm must come from the wheel.
    env = {"TENSORSHM_DIR": str(directory), "PYTHONPATH": os.pathsep.join(site.getsitepackages())}
    writer, reader = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[:2]
    run(venv / "bin/python", "-c", writer, cwd=tmp_path, **env)
    printed = run(
        venv / "bin/python", "-c", reader + "print(tensorshm.__file__)", cwd=tmp_path, **env
    )
    assert printed.splitlines()[0] == re.search(r"# prints: (.*)", reader)[1]
    assert str(venv) in printed
    assert "weights" in run(venv / "bin/tensorshm", "ls", cwd=tmp_path, **env)


def test_the_wheel_has_types_and_a_cuda_back_end_for_the_oldest_driver(venv, directory, tmp_path):
    (package,) = venv.glob("lib/*/site-packages/tensorshm")
    assert (package / "py.typed").exists() and (package / "_core.pyi").exists()
    assert b".version 8.0\n" in (package / "lib/libtensorshm.so.0").read_bytes()
    code = "import tensorshm as t; s = t.connect(); s.put('a', b'1', device='cuda');print(s.list())"
    env = {"TENSORSHM_DIR": str(directory), "LD_LIBRARY_PATH": str(BUILD / "standin")}
    assert "cuda:0" in run(venv / "bin/python", "-c", code, cwd=tmp_path, **env)


def test_the_wheel_has_vllms_entry_point_which_imports_no_framework(venv, tmp_path):
    code = (
        "import importlib.metadata as m, sys; (it,) = m.entry_points(group='vllm.general_plugins')"
        "; print(it.name, it.load().__name__, 'torch' in sys.modules)"
    )
    assert run(venv / "bin/python", "-c", code, cwd=tmp_path) == "tensorshm register False\n"


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is no git checkout")
def test_the_sdist_has_every_file_as_it_is_in_the_working_tree(sdist):
    with tarfile.open(sdist) as archive:
        packed = {it.name.partition("/")[2]: archive.extractfile(it).read() for it in archive}
    listed = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    present = [name for name in listed.splitlines() if (ROOT / name).exists()]
    assert [name for name in present if packed.get(name) != (ROOT / name).read_bytes()] == []


@pytest.mark.parametrize("installed_by", ["cmake", "pip"])
def test_a_cpp_program_builds_with_find_package(request, directory, tmp_path, installed_by):
    if installed_by == "cmake":
        prefix = tmp_path / "prefix"
        run("cmake", "--install", BUILD, "--prefix", prefix, cwd=tmp_path)
    else:
        (prefix,) = request.getfixturevalue("venv").glob("lib/*/site-packages/tensorshm")
    run("cmake", ROOT / "examples/cpp", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path)
    run("cmake", "--build", ".", "--target", "put_and_get", cwd=tmp_path)
    printed = run("./put_and_get", cwd=tmp_path, TENSORSHM_DIR=str(directory), PATH="")
    assert printed == "step 7, last value 6\n"
