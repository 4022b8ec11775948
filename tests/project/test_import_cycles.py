"""No module imports itself by way of others. Imports for type checkers and inside functions count too."""

from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import grimp
import pytest


def cycle_in(package):
    graph = grimp.build_graph(package, cache_dir=None)
    try:
        TopologicalSorter({name: graph.find_modules_directly_imported_by(name) for name in graph.modules}).prepare()
    except CycleError as error:
        return " imports ".join(reversed(error.args[1]))
    return None


def test_the_package_has_none():
    assert cycle_in("agentflow") is None


@pytest.mark.parametrize("place", ["if True:", "if TYPE_CHECKING:", "def later():"])
def test_each_kind_of_import_counts(place, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    folder = Path(tmp_path, "circular")
    folder.mkdir()
    (folder / "__init__.py").touch()
    (folder / "a.py").write_text("from .b import B")
    (folder / "b.py").write_text(f"{place}\n    from .a import A")
    assert "circular.b imports circular.a" in cycle_in("circular")
