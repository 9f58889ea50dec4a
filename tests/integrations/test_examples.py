"""The Python examples in docs/ and examples/ run."""

import pytest

from support import models
from support.examples import EXAMPLES, check_example, code_blocks
from support.system import ROOT

PAGES = {
    page.name: blocks
    for page in sorted(ROOT.glob("docs/*.md"))
    if (blocks := code_blocks(page, "python"))
}


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_examples_run_in_order(page, directory, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORSHM_DIR", str(directory))
    monkeypatch.chdir(tmp_path)
    models.write_llama(tmp_path / "openai-community/gpt2")  # A folder comes before a hub id.
    scope = {}
    exec("\n".join(PAGES[page]), scope)
    assert scope["store"].directory == str(directory)


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name):
    check_example(name)
