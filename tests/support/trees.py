"""Random nested values, and what `tree()` is to give for them."""

import collections
import dataclasses
import math

import numpy as np
from hypothesis import strategies as st

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Box:
    content: object
    label: object


def _array(dtype, shape, seed):
    return np.random.default_rng(seed).integers(0, 100, shape).astype(dtype)


_arrays = st.builds(
    _array,
    st.sampled_from(["bool", "uint8", "int64", "float16", "float32"]),
    st.lists(st.integers(0, 3), max_size=3),
    st.integers(0, 99),
)
_plain = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.complex_numbers(), st.text()
)
# No two of these can make one path.
_keys = st.one_of(
    st.integers(),
    st.sampled_from(["data", "keys", "tuple", "float", "_metadata", "", "模型 🙂", '"\n\\']),
)


def _nodes(children):
    return st.one_of(
        st.lists(children, max_size=4),
        st.lists(children, max_size=4).map(tuple),
        st.dictionaries(_keys, children, max_size=4),
        st.dictionaries(_keys, children, max_size=3).map(collections.OrderedDict),
        st.builds(Pair, children, children),
        st.builds(Box, children, children),
    )


trees = _arrays | _nodes(st.recursive(_arrays | _plain, _nodes, max_leaves=12))


def children_of(value):
    """None for a leaf."""
    if dataclasses.is_dataclass(value):
        return vars(value)
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else None


def paths_of(value, path=()):
    if isinstance(value, np.ndarray):
        return ["/".join(path) if path else "data"]
    children = (children_of(value) or {}).items()
    return [found for key, it in children for found in paths_of(it, (*path, str(key)))]


def _bits(number):
    return "nan" if math.isnan(number) else number.hex()


def describe(value, built_in=False):
    """Equal for values of equal classes, order and bits, or with `built_in` of equal kinds."""
    kind = type(value)
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if (children := children_of(value)) is not None:
        if built_in:
            kind = next((it for it in (list, tuple) if isinstance(value, it)), dict)
        return kind, [(type(key), key, describe(it, built_in)) for key, it in children.items()]
    if isinstance(value, (float, complex)):
        return kind, _bits(value.real), _bits(value.imag)
    return kind, value
