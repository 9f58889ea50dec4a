"""What the pages cite exists, and the reference is complete."""

import inspect
import re
from collections.abc import Mapping

import tensorshm
from support.examples import code_blocks
from support.system import ROOT


def test_every_crash_promise_names_a_test_that_exists():
    cited = re.findall(r"`([\w/]+\.py)`: `(\w+)`", (ROOT / "docs/crashes.md").read_text())
    assert len(cited) > 10
    for path, name in cited:
        assert f"def {name}(" in (ROOT / "tests" / path).read_text(), name


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings]
            assert anchor in anchors, f"{page.name}: {path}#{anchor}"


def test_the_manuals_index_lists_every_page():
    listed = re.findall(r"\]\(([\w-]+\.md)\)", (ROOT / "docs/README.md").read_text())
    assert sorted([*listed, "README.md"]) == sorted(it.name for it in ROOT.glob("docs/*.md"))


def reference():
    """Maps each name on the page to its text, as in {"Store.get": "get(name, ...) -> Entry"}."""
    blocks = code_blocks("docs/python.md", "text")
    # A line goes on after a comma.
    lines = re.sub(r",\n +", ", ", "".join(blocks)).splitlines()
    found, owner = {}, None
    for line in filter(None, lines):
        name = re.match(r" *([\w.]+)", line)[1]
        if line.startswith(" "):
            found[f"{owner}.{name}"] = line.strip()
            continue
        owner = name
        found.setdefault(name, line)
        attributes = line.partition(": ")[2].partition(";")[0]
        found |= {f"{name}.{it}": it for it in attributes.split(", ") if it}
    return found


def public_names():
    for module in tensorshm, tensorshm.ipc, tensorshm.torch, tensorshm.distributed, tensorshm.ray:
        prefix = f"{module.__name__}.".removeprefix("tensorshm.")
        for name in module.__all__:
            value = getattr(module, name)
            is_class = inspect.isclass(value)
            if name in ("__version__", "ipc") or (is_class and issubclass(value, Exception)):
                continue
            yield prefix + name, value
            if is_class and name not in ("GroupBatchNorm", "DataLoader"):
                members = {*dir(value), *getattr(value, "__dataclass_fields__", ())}
                base = next(it for it in (Mapping, tuple, object) if issubclass(value, it))
                for it in members - {*dir(base)}:
                    if it[0] != "_" and it != "close":
                        yield f"{prefix}{name}.{it}", getattr(value, it, None)


def test_the_reference_has_each_public_name_under_its_own_class_and_no_other():
    assert set(reference()) == set(dict(public_names()))


def test_the_reference_has_each_functions_arguments():
    functions = {name: it for name, it in public_names() if inspect.isfunction(it)}
    assert len(functions) > 35
    page = reference()
    for name, function in functions.items():
        parameters = inspect.signature(function).parameters.values()
        bare = [it.replace(annotation=it.empty) for it in parameters if it.name != "self"]
        assert page[name][page[name].index("(") :].startswith(str(inspect.Signature(bare))), name
