"""The demo, the C and C++ programs and the stubs stay true."""

import enum
import os
import re
import subprocess
import sys
import typing

import tensorshm
from support.installed import check_c_page
from support.system import BUILD, ROOT


def test_the_demo_shows_three_readers_the_same_data():
    printed = subprocess.check_output([sys.executable, ROOT / "examples/python/demo.py"], text=True)
    checksums = [line.split()[-1] for line in printed.splitlines() if line.startswith("reader")]
    assert "killed" in printed and len(checksums) == 3 and len(set(checksums)) == 1


def test_the_frame_benchmark_checks_its_frames_on_the_stand_in_driver(directory):
    env = {**os.environ, "TENSORSHM_DIR": directory, "LD_LIBRARY_PATH": BUILD / "standin"}
    printed = subprocess.check_output([BUILD / "benchmarks/bench_frames", "quick"], env=env)
    assert len(printed.splitlines()) == 6


def test_a_cpp_program_reads_what_python_put(store):
    store.put("a", {"x": bytes([1, 2, 3])})
    env = {**os.environ, "TENSORSHM_DIR": store.directory}
    assert (
        subprocess.check_output([BUILD / "examples/cpp/checksum", "a", "x"], env=env) == b"cpu 6\n"
    )


def test_the_c_pages_program_builds_against_this_package(directory, tmp_path):
    flags = f"PYTHONPATH={BUILD / 'site'} {sys.executable} -m tensorshm --cflags --libs"
    check_c_page(flags, tmp_path, TENSORSHM_DIR=str(directory))


def test_the_library_exports_each_c_function_under_a_version():
    header = (ROOT / "include/tensorshm/tensorshm.h").read_text()
    declared = re.findall(r"^\w[\w *]* (tshm_\w+)\(", header, re.M)
    library = BUILD / "site/tensorshm/lib/libtensorshm.so.0"
    listed = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    assert len(declared) > 30
    assert sorted(re.findall(r" (tshm_\w+)@@TENSORSHM_", listed)) == sorted(declared)


def test_the_stubs_list_what_the_extension_has():
    text = (ROOT / "python/tensorshm/_core.pyi").read_text()
    imported = {"TypeVar": typing.TypeVar, "Enum": enum.Enum}
    stubs = imported.copy()
    exec("from __future__ import annotations\n" + re.sub(r"(?m)^from .*", "", text), stubs)

    def public(scope):
        return {name for name in scope if not name.startswith("_")}

    declared = public({*stubs, *stubs["__annotations__"]}) - {"annotations", *imported}
    assert declared == public(vars(tensorshm._core))
    for name in declared:
        if isinstance(stubs.get(name), type):
            assert public(vars(stubs[name])) == public(vars(getattr(tensorshm._core, name))), name
