"""Each part of the source uses only what docs/architecture.md allows it."""

import ast
import graphlib
import re

from support.system import ROOT

LOW = ["core", "os", "protocol"]
DAEMON = ["daemon/failover", "daemon/memory", "daemon/server", "daemon/members"]
CLIENT = ["backend", "memory", "client", "formats", "tiers"]
FEATURES = ["daemon/entries", "daemon/channels", "daemon/groups", "daemon/caches"]
SIBLINGS = ["ipc", "store", "channel", "group", "cache"]

MAY_USE = {
    **{it: (LOW + DAEMON)[:at] for at, it in enumerate(LOW + DAEMON)},
    **{it: (LOW + CLIENT)[:at] for at, it in enumerate(LOW + CLIENT)},
    **dict.fromkeys(FEATURES, LOW + DAEMON),
    **dict.fromkeys(SIBLINGS, LOW + CLIENT),
    "c": LOW + SIBLINGS,
    "daemon": LOW + DAEMON + FEATURES,
    "cli": LOW + CLIENT + SIBLINGS + ["daemon", "daemon/memory"],
}


def layer_of(path):
    return max((it for it in MAY_USE if path.startswith(f"{it}/")), key=len)


def includes_of(path):
    found = next(it / path for it in (ROOT / "src", ROOT / "include") if (it / path).exists())
    return re.findall(r'^#include "(\w+/.*)"', found.read_text(), re.M)


def sources():
    found = [str(it.relative_to(ROOT / "src")) for it in ROOT.glob("src/**/*.[ch]pp")]
    assert len(found) > 200
    return found


def test_a_folder_includes_only_the_layers_below_it():
    assert [
        (path, used)
        for path in sources()
        for used in includes_of(path)
        if not used.startswith("tensorshm/")
        and layer_of(used) not in [layer_of(path), *MAY_USE[layer_of(path)]]
    ] == []


def test_no_low_layer_includes_the_store_even_through_another_header():
    def reaches_store(path):
        return path == "tensorshm/store.hpp" or any(map(reaches_store, public_includes(path)))

    def public_includes(path):
        return [it for it in includes_of(path) if it.startswith("tensorshm/")]

    users = {layer_of(path) for path in sources() if reaches_store(path)}
    assert users == {*SIBLINGS, "c", "cli"}


def test_the_python_package_has_no_import_cycle_even_for_types():
    def module_at(path):
        return next(
            filter(modules.__contains__, (path.with_suffix(".py"), path / "__init__.py")), None
        )

    def imported_by(module):
        for node in ast.walk(ast.parse(module.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = module.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                for it in node.names:
                    if it.name != "_core":
                        yield module_at(base / it.name) or module_at(base)

    modules = set(ROOT.glob("python/tensorshm/**/*.py"))
    graph = {module: set(imported_by(module)) - {None} for module in modules}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == modules
    assert sum(map(len, graph.values())) > len(modules)
