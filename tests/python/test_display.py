"""What a mapping of tensors shows at a prompt and in a notebook."""

import xml.etree.ElementTree

import numpy as np


def test_repr_shows_keys_shapes_and_dtypes(store):
    store.put("a", {"model": {"weight": np.ones((2, 3), "float32")}, "n": np.int8(1)})
    assert repr(store.get("a")) == (
        "<tensorshm.Entry 'a' version 1: 2 tensors, 25 bytes\n"
        "  'model/weight'  (2, 3)  float32  cpu\n"
        "  'n'             ()      int8     cpu>"
    )


def test_every_mapping_shows_its_tensors_until_it_is_closed(store):
    store.put("a", {"x": b"12"})
    tx, specs = store.sender("c"), {"x": (2, "uint8")}
    tx.send({"x": b"12"})
    asleep = store.follow("a")
    asleep.sleep()
    stored = store.get("a"), store.follow("a"), asleep, store.create("b", specs, device="cpu")
    for it in *stored, store.receiver("c").recv(30), tx.reserve(specs):
        assert repr(it).endswith("'x'  (2,)  uint8  cpu>") and "uint8" in it._repr_html_()
        it.close()
        assert repr(it).endswith(": closed>") and "closed" in it._repr_html_()


def test_a_large_entry_is_cut_short(store):
    store.put("a", {f"{n}{'k' * 5000}": b"1" for n in range(1000)})
    entry = store.get("a")
    assert len(repr(entry)) < 4000 and repr(entry).endswith("and 980 more>")
    assert "and 500 more" in entry._repr_html_()


def test_the_users_text_stays_text(store):
    store.put("<b>&", {"<script>\x1b[2J\n": b"1"})
    entry = store.get("<b>&")
    assert "\x1b" not in repr(entry) and len(repr(entry).splitlines()) == 2
    table = xml.etree.ElementTree.fromstring(entry._repr_html_())
    assert "'<b>&'" in table.find("caption").text
    assert [it.text for it in table.iter("td")] == [r"'<script>\x1b[2J\n'", "(1,)", "uint8", "cpu"]
