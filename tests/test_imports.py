"""import-linter finds cycles among siblings. This also finds one that passes through a package's own __init__.py."""

import graphlib

import pytest


@pytest.mark.once
def test_no_module_imports_itself_through_others():
    grimp = pytest.importorskip("grimp", reason="comes with import-linter")

    graph = grimp.build_graph("handrail", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()  # raises CycleError, which lists the cycle
