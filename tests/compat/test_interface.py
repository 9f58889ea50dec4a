"""What was written against the release works on today's build."""

import inspect
import operator
import re
import sys
from collections import abc

import pytest

import tensorshm
from support import groups
from support.examples import EXAMPLES
from support.releases import RELEASED, TODAY


def test_every_released_message_and_record_has_the_same_bytes_today():
    files = list(RELEASED.source.glob("tests/golden/*.txt"))
    assert len(files) >= 5
    for released in files:
        today = (TODAY.source / "tests/golden" / released.name).read_text().splitlines()
        assert set(released.read_text().splitlines()) - set(today) == set(), released.name
    printed = TODAY.run(TODAY.package / "bin/cpp_tests", "--gtest_filter=Golden*")
    assert int(re.search(r"PASSED  ] (\d+)", printed)[1]) >= len(files)


@pytest.mark.parametrize(
    "name", ["demo", "kv_cache", "kv_fences", "loader", "rl_loop", "standby", "video"]
)
def test_a_released_python_example_runs_unchanged(name, directory):
    arguments, wanted = EXAMPLES.get(name, ([], ["killed"]))
    arguments = [RELEASED.example(it.name) for it in arguments]
    script = RELEASED.source / f"examples/python/{name}.py"
    printed = TODAY.run(sys.executable, script, *arguments, directory=directory)
    assert all(words in printed for words in wanted), printed


def test_a_released_cpp_example_runs_on_todays_library_and_builds_with_its_headers(
    directory, tmp_path
):
    built = RELEASED.example("put_and_get")
    assert str(TODAY.package / "lib") in TODAY.run("ldd", built)
    assert TODAY.run(built, directory=directory) == "step 7, last value 6\n"
    sources = RELEASED.source.glob("examples/cpp/*.cpp")
    TODAY.run("c++", "-std=c++20", "-fsyntax-only", f"-I{TODAY.source}/include", *sources)


def test_the_library_still_exports_every_public_symbol():
    def symbols(release):
        listed = release.run("nm", "-DC", "--defined-only", release.package / "lib/libtensorshm.so")
        return {line[19:] for line in listed.splitlines() if line[17] == "T"}

    headers = "".join(it.read_text() for it in RELEASED.source.glob("include/tensorshm/*"))
    words = set(re.findall(r"\w+", headers)) - {"detail"}
    # The library also exports what only its own Python package calls.
    public = {
        it
        for it in symbols(RELEASED)
        if set(re.findall(r"\w+", it.split("(")[0])) <= words | {"abi", "cxx11"}
    }
    assert len(public) > 80 and public - symbols(TODAY) == set()


def test_python_has_every_released_name_with_its_arguments(client):
    def describe(store, rig):
        def parameters(value):
            if not inspect.isfunction(value):
                return []
            found = inspect.signature(value).parameters.values()
            return [(it.name, it.kind.name, repr(it.default)) for it in found]

        names = {}
        for module in tensorshm, tensorshm.ipc, tensorshm.torch, tensorshm.distributed:
            for name in module.__all__:
                value = getattr(module, name)
                names[module.__name__, name] = parameters(value)
                for member in dir(value) if inspect.isclass(value) else []:
                    if not member.startswith("_"):
                        names[module.__name__, name, member] = parameters(getattr(value, member))
        yield names

    peers = [client(it, describe) for it in (RELEASED, TODAY)]
    released, today = (peer.step() for peer in peers)
    assert len(released) > 150 and released.keys() - today.keys() == set()
    for name, parameters in released.items():
        by_position = [it for it in parameters if it[1].startswith("POSITIONAL")]
        # A method may have become native, which hides its signature.
        if today[name]:
            assert today[name][: len(by_position)] == by_position, name
            assert set(parameters) <= set(today[name]), name


def test_the_program_has_every_released_command_and_flag():
    def flags(release):
        listed = release.run(release.program, "--help").partition("Subcommands:")[2]
        return {
            (command, flag)
            for command in re.findall(r"^  (\w+)", listed, re.M)
            for flag in re.findall(r"--[\w-]+", release.run(release.program, command, "--help"))
        }

    assert len(flags(RELEASED)) > 20 and flags(RELEASED) <= flags(TODAY)


def test_the_mappings_behave_as_the_released_ones_do(client):
    def observe(store, rig, name):
        store.put(name, {"x": b"1"}, device="cpu")
        tx, rx = store.sender(f"{name}/c", device="cpu"), store.receiver(f"{name}/c")
        tx.send({"x": b"1"})
        specs = {"x": (1, "uint8")}
        stored = store.get(name), store.follow(name), store.create(name, specs, device="cpu")
        seen = []
        for it in (*stored, rx.recv(30), tx.reserve(specs)):
            seen += [
                isinstance(it, abc.Mapping),
                abc.Mapping in type(it).__mro__,
                bool(it),
                it == it,
            ]
            seen += [list(it.keys()), len(it.values()), dict(it.items()).keys() == {"x"}, it.nbytes]
            seen += [it.get("y", 7), it.get(3), 3 in it, it.metadata, it.tensor.shape]
            seen.append(groups.error_of(operator.getitem, type(it), int)[0])
            it.close()
            seen.append(groups.error_of(len, it))
            if not isinstance(it, tensorshm.Draft):  # The release's had no repr of its own.
                seen.append(repr(it).replace(name, ""))
        entry, closed = store.get(name), []
        entry.close = lambda: closed.append(True)
        with entry:
            pass
        yield seen, closed

    released, today = (client(it, observe, it.name).step() for it in (RELEASED, TODAY))
    assert today == released and today[1] == [True]
