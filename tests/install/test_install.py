"""A build from source works outside the checkout, whether pip or CMake installed it."""

import sys
import tarfile

import pytest

from support.installed import check_c_page, check_cmake_examples, check_readme, run
from support.system import BUILD, ROOT

pytestmark = pytest.mark.timeout(900)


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


def test_the_readmes_examples_run(venv, directory, tmp_path):
    env = {"TENSORSHM_DIR": str(directory)}
    check_readme(venv / "bin/python", tmp_path, **env)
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
def test_programs_build_with_find_package_and_pkg_config(
    request, directory, tmp_path, installed_by
):
    if installed_by == "cmake":
        prefix = tmp_path / "prefix"
        run("cmake", "--install", BUILD, "--prefix", prefix, cwd=tmp_path)
    else:
        (prefix,) = request.getfixturevalue("venv").glob("lib/*/site-packages/tensorshm")
    env = {"TENSORSHM_DIR": str(directory)}
    check_cmake_examples(f"-DCMAKE_PREFIX_PATH={prefix}", tmp_path, **env)
    env |= {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig", "LD_LIBRARY_PATH": f"{prefix}/lib"}
    check_c_page("pkg-config --cflags --libs tensorshm", tmp_path, **env)
