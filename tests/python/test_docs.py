"""The Python examples in docs/ run, and what the pages cite exists."""

import inspect
import re
from collections.abc import Mapping

import pytest

import tensorshm
from support import models
from support.system import ROOT

PAGES = {
    page.name: blocks
    for page in sorted(ROOT.glob("docs/*.md"))
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
}


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_examples_run_in_order(page, directory, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORSHM_DIR", str(directory))
    monkeypatch.chdir(tmp_path)
    models.write_llama(tmp_path / "openai-community/gpt2")  # A folder comes before a hub id.
    scope = {}
    exec("\n".join(PAGES[page]), scope)
    assert scope["store"].directory == str(directory)


def test_every_crash_promise_names_a_test_that_exists():
    cited = re.findall(r"`([\w/]+\.py)`: `(\w+)`", (ROOT / "docs/crashes.md").read_text())
    assert len(cited) > 10
    for path, name in cited:
        assert f"def {name}(" in (ROOT / "tests" / path).read_text(), name


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings]
            assert anchor in anchors, f"{page.name}: {path}#{anchor}"


def public_names():
    for module in tensorshm, tensorshm.ipc, tensorshm.torch, tensorshm.distributed:
        for name in module.__all__:
            value = getattr(module, name)
            is_class = inspect.isclass(value)
            if name == "__version__" or (is_class and issubclass(value, Exception)):
                continue
            yield name, value
            if is_class and name != "GroupBatchNorm":
                members = set(dir(value)) - {*dir(Mapping), *dir(tuple), "close"}
                yield from ((it, getattr(value, it)) for it in members if it[0] != "_")


def test_the_reference_has_every_public_name_with_its_arguments():
    page, checked = " ".join((ROOT / "docs/python.md").read_text().split()), 0
    for name, value in public_names():
        if inspect.isfunction(value):
            parameters = inspect.signature(value).parameters.values()
            bare = [it.replace(annotation=it.empty) for it in parameters if it.name != "self"]
            name += str(inspect.Signature(bare))
            checked += 1
        assert name in page
    assert checked > 35
