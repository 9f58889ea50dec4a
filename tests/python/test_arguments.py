"""Limits and bad arguments get typed errors that name the cause."""

import pickle

import pytest

import tensorshm


@pytest.mark.parametrize("name", ["a/b/../c", "模型 🙂", "x" * 255, "-rf", '"quoted"'])
def test_any_text_is_a_name(store, name):
    store.put(name, {name + "\n\0": b"1"}, metadata={name: "\0\x1b[2J"})
    assert [entry.name for entry in store.list(name[:1])] == [name]
    assert (list(store.get(name)), store.get(name).metadata) == (
        [name + "\n\0"],
        {name: "\0\x1b[2J"},
    )


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda s: s.put("", b""), "empty"),
        (lambda s: s.put("é" * 128, b""), "256 bytes; the limit is 255"),
        (lambda s: s.put("a\nb", b""), r"a\\x0ab.*control"),
        (lambda s: s.put("\ud800", b""), "UTF-8"),
        (lambda s: s.get(None), "must be a str"),
        (lambda s: s.put(b"", "a"), "the name comes first"),
        (lambda s: s.put("a", iter([("k", b"")])), r"dict\(\)"),
        (lambda s: s.sender("a", capacity=1e9), "as an int"),
        (lambda s: s.sender("a", capacity="1 lot"), "no size"),
        (lambda s: s.put("a", {1.5: b""}), "key must be a str or an int"),
        (lambda s: s.put("a", {"k" * 70_000: b""}), "limit is 65535"),
        (lambda s: s.put("a", dict.fromkeys(range(1_000_001))), "limit of 1000000"),
        (lambda s: s.put("a", b"", metadata={"step": 7}), "'step' must be a str, not int"),
        (lambda s: s.put("a", b"", metadata="x"), "mapping"),
        (lambda s: s.put("a", b"", metadata={"k": "x" * (16 << 20)}), "16 MiB"),
        (lambda s: s.put("a", b"", device="tpu"), "unknown device 'tpu'"),
        (lambda s: s.put("a", b"", device=1.5), "unknown device"),
        (lambda s: s.put("a", b"", if_version=-1), "if_version"),
        (lambda s: s.put("a", b"", stream="main"), "stream must be"),
        (lambda s: s.get("a", timeout=-1), "time-out"),
        (lambda s: s.get("a", timeout=float("nan")), "time-out"),
        (lambda s: s.get("a", timeout="1"), "time-out"),
        (lambda s: s.get("a", framework="tf"), "unknown framework"),
        (lambda s: s.create("a", [1]), "mapping"),
        (lambda s: s.create("a", {"x": (2, 3)}), "'x'"),
        (lambda s: s.create("a", {"x": ((2,), "float")}), "'x'.*unknown dtype"),
        (lambda s: s.create("a", {"x": ((-2,), "int8")}), "'x'.*negative"),
        (lambda s: s.create("a", {"x": ((2**40, 2**40), "int8")}), "'x'.*too large"),
        (lambda s: s.create("a", {"x": ((2, 2), "int8", (1, 1))}), "'x'.*overlap"),
        (lambda s: s.get_or_create("a", b""), "function"),
        (lambda s: s.load("a", None), "not a path"),
        (lambda s: s.load("a", "a\0b"), "not a path"),
    ],
)
def test_a_bad_argument_is_named(store, call, cause):
    with pytest.raises(tensorshm.InvalidArgument, match=cause):
        call(store)
    assert store.list() == []


def test_a_beginners_slips_each_say_what_to_do(store, tmp_path, monkeypatch):
    store.put("a", b"1")
    entry, tx = store.get("a"), store.sender("c")
    with pytest.raises(tensorshm.NotFound, match=r"among these 1: 'data'$"):
        entry["image"]
    with pytest.raises(AttributeError, match=r"no 'sum'.*framework="):
        entry.tensor.sum()
    with tx, pytest.raises(tensorshm.Conflict, match=r"with receiver\(\)"):
        store.get("c")
    monkeypatch.chdir(tmp_path)
    for path in "model.safetensors", "path/to/model":
        with pytest.raises(tensorshm.NotFound, match=f"^there is no '{tmp_path / path}'$"):
            store.load("b", path)
    with store.create("b", {"k": (1, "uint8")}, device="cpu") as draft:
        with pytest.raises(TypeError, match="in place"):
            draft["k"] = b"1"
        with pytest.raises(tensorshm.InvalidArgument, match="stream"):
            draft.commit(stream="main")
    assert "b" in store


def test_metadata_at_its_limit_is_kept_and_listed(store):
    metadata = {"k": "x" * ((16 << 20) - 1)}
    store.put("a", b"", metadata=metadata)
    assert store.get("a").metadata == store.list()[0].metadata == metadata


def test_a_closed_store_refuses_calls_and_its_entries_go_on(store):
    store.put("a", b"abc")
    entry = store.get("a")
    store.close()
    for call in (lambda: store.get("a"), lambda: store.create("b", {}), store.list):
        with pytest.raises(tensorshm.Closed):
            call()
    assert (bytes(entry.tensor), entry.stale) == (b"abc", False)


def test_errors_are_also_the_built_in_ones_and_pickle():
    kinds = {"NotFound": KeyError, "Timeout": TimeoutError, "InvalidArgument": ValueError}
    kinds |= {
        "FormatError": ValueError,
        "OutOfMemory": MemoryError,
        "PermissionDenied": PermissionError,
    }
    for name, built_in in kinds.items():
        error = pickle.loads(pickle.dumps(getattr(tensorshm, name)("words")))
        assert isinstance(error, tensorshm.Error) and isinstance(error, built_in)
        assert str(error) == "words"


def test_a_size_may_be_text(store):
    with pytest.raises(tensorshm.InvalidArgument, match=r"capacity of 1\.5 KiB"):
        store.sender("c", capacity="1.5KiB").send(bytes(1537))
    assert store.make_room("cpu", "1kB")
    with pytest.raises(tensorshm.OutOfMemory):
        tensorshm.Pool("cpu", max_bytes="4MiB").empty(5 << 20, "uint8")


def test_remove_can_pass_over_a_missing_name_and_nothing_else(store):
    store.put("a", b"")
    with pytest.raises(tensorshm.Conflict):
        store.remove("a", if_version=2, missing_ok=True)
    for version in None, None, 1:
        store.remove("a", if_version=version, missing_ok=True)
    with pytest.raises(tensorshm.NotFound):
        store.remove("a")
