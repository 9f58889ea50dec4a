"""Each framework gives and takes host tensors."""

import array
import gc
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch

import tensorshm

TORCH_DTYPES = sorted(
    {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    - {
        getattr(torch, name)
        for name in dir(torch)
        if (name[0] in "qb" and "int" in name) or "bits" in name
    }
    - {getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in range(1, 8)},
    key=str,
)


def test_importing_loads_no_framework_and_no_driver():
    code = "import sys, tensorshm; print(open('/proc/self/maps').read(), *sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "torch"} & set(loaded)
    assert not [word for word in loaded if "libcuda" in word]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", TORCH_DTYPES, ids=str)
def test_torch_dtypes_round_trip_bit_for_bit(store, dtype):
    raw = torch.arange(256, dtype=torch.uint8) % (2 if dtype == torch.bool else 255)
    store.put("a", raw.view(dtype))
    back = store.get("a", framework="torch").tensor
    assert back.dtype == dtype and torch.equal(back.view(torch.uint8), raw)
    assert (
        store.create("b", {"x": (torch.Size([1]), dtype)}, device=torch.device("cpu"))["x"].dtype
        == str(dtype)[6:]
    )


def test_torch_views_parameters_and_lazy_signs_arrive(store):
    image = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    wave = torch.tensor([1 + 2j, 3 - 1j])
    tensors = {
        "image": image,
        "weight": torch.nn.Parameter(torch.rand(3)),
        "zero": torch.rand(0, 2),
    }
    tensors |= {"conj": wave.conj(), "neg": wave.conj().imag, "one": torch.tensor(3.0)}
    store.put("a", {**tensors, "reversed": np.arange(3)[::-1]})
    entry = store.get("a", framework="torch")
    assert all(torch.equal(entry[key], tensor) for key, tensor in tensors.items())
    assert entry["image"].stride() == image.stride() and not entry["weight"].requires_grad
    assert entry["reversed"].tolist() == [2, 1, 0]


@pytest.mark.parametrize("odd", ["none", "conj", "neg", "numpy", "sparse", "meta", "freed"])
def test_one_odd_tensor_among_many_is_treated_as_it_would_be_alone(store, odd):
    tensors = {f"t{i}": torch.randn(3, 4, dtype=torch.complex64)[i % 3 :] for i in range(100)}
    usual = tensors["t50"].clone()
    tensors["t50"] = {
        "none": lambda: usual,
        "conj": lambda: usual.conj().resolve_conj().conj(),
        "neg": lambda: (-usual)._neg_view(),
        "numpy": usual.numpy,
        "sparse": usual.to_sparse,
        "meta": lambda: usual.to("meta"),
        "freed": usual.clone,
    }[odd]()
    if odd == "freed":
        tensors["t50"].untyped_storage().resize_(0)
    if odd in ("sparse", "meta", "freed"):
        with pytest.raises(tensorshm.InvalidArgument, match=f"'t50'.*{odd}"):
            store.put("a", tensors)
        return
    store.put("a", tensors)
    entry = store.get("a", framework="torch")
    assert list(entry) == list(tensors)
    assert all(torch.equal(entry[key], it) for key, it in (tensors | {"t50": usual}).items())


def test_a_write_through_torch_reaches_no_other_reader(store):
    store.put("a", torch.zeros(3))
    mine = store.get("a", framework="torch").tensor.add_(1)
    assert store.get("a", framework="numpy").tensor.tolist() == [0, 0, 0]
    with pytest.raises(tensorshm.Unsupported, match="private copy"):
        store.put("b", mine, copy=False)
    del mine
    gc.collect()  # The error's traceback has the tensor too.
    store.put("b", store.get("a", framework="torch"), copy=False)
    assert store.get("a", framework="torch").tensor.tolist() == [0, 0, 0]


def test_numpy_gets_read_only_views_and_narrow_types_through_ml_dtypes(store):
    values = np.arange(6.0).reshape(2, 3)
    records = np.array([(1, 2.5)] * 3, "u1,f4")
    arrays = {"t": values.T, "big": values.astype(">f4"), "field": records["f1"], "s": np.int8(3)}
    arrays |= {
        name: values.astype(getattr(ml_dtypes, name)) for name in ("bfloat16", "float8_e3m4")
    }
    store.put("a", arrays)
    entry = store.get("a", framework="numpy")
    for key, found in entry.items():
        assert (found == arrays[key]).all() and found.dtype.name == arrays[key].dtype.name
        assert not found.flags.writeable
    tensor = store.get("a")["t"]
    assert entry["t"].ctypes.data == np.from_dlpack(tensor).ctypes.data == tensor.data_ptr
    copy = np.from_dlpack(tensor, copy=True)
    assert copy.flags.writeable and (copy == values.T).all()


@pytest.mark.parametrize(
    ("framework", "dtype"), [("numpy", "float4_e2m1fn_x2"), ("torch", "float8_e3m4")]
)
def test_a_framework_without_the_type_gets_a_clear_error(store, framework, dtype):
    store.create("a", {"fine": (1, "int8"), "odd": (1, dtype)}, device="cpu").commit()
    entry = store.get("a", framework=framework)
    assert entry["fine"].tolist() == [0]
    with pytest.raises(tensorshm.Unsupported, match=f"'odd', which is {dtype}"):
        dict(entry.items())


@pytest.mark.parametrize("package", ["torch", "numpy"])
def test_a_put_works_while_another_thread_imports_a_framework(store, package):
    program = f"""
import sys, threading, tensorshm
store = tensorshm.connect(sys.argv[1])
threading.Thread(target=__import__, args=["{package}"]).start()
while "{package}" not in sys.modules:
    pass
store.put("a", b"bytes")
"""
    subprocess.run([sys.executable, "-c", program, store.directory], check=True)
    assert bytes(store.get("a").tensor) == b"bytes"


def test_buffers_are_tensors(store):
    store.put("a", {"b": b"ab", "f": array.array("f", [1, 2]), "s": memoryview(b"abcd")[::-2]})
    assert [memoryview(t).tolist() for t in store.get("a").values()] == [
        [97, 98],
        [1, 2],
        [100, 98],
    ]


def test_an_old_dlpack_producer_works(store):
    class Old:
        def __dlpack__(self, stream=None):
            return np.arange(3).__dlpack__()

        def __dlpack_device__(self):
            return 1, 0

    store.put("a", Old())
    assert store.get("a", framework="numpy").tensor.tolist() == [0, 1, 2]


def view_of_shrunk_storage(nbytes):
    view = torch.ones(100)[10:]
    view.untyped_storage().resize_(nbytes)
    return view


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (lambda: {1, 2}, "make an array"),
        (lambda: iter([("a", b"")]), "make a dict"),
        (lambda: torch.nn.Linear(1, 1), "put_module"),
        (lambda: torch.eye(2).to_sparse(), "to_dense"),
        (lambda: torch.empty(2, device="meta"), "materialise"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8), "int_repr"),
        (lambda: torch._subclasses.FakeTensorMode().from_tensor(torch.ones(2)), "DTensor"),
        (lambda: view_of_shrunk_storage(0), "gather"),
        (lambda: view_of_shrunk_storage(396), "gather"),
        (lambda: np.array(["a"]), "not numeric"),
        (lambda: np.ma.array([1], mask=[True]), "mask"),
        (lambda: np.zeros((1,) * 33), "limit of 32"),
    ],
)
def test_what_is_no_tensor_is_refused_with_its_key_and_a_remedy(store, make, remedy):
    with pytest.raises(tensorshm.InvalidArgument, match=f"'bad'.*{remedy}"):
        store.put("a", {"good": torch.ones(1), "bad": make()})
    assert "a" not in store
