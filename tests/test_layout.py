import ast
import graphlib
import importlib.util
import re

import mxinit

from tests.helpers import ROOT

# A module may import from its own level and from those after it.
LEVELS = [
    *(
        "__main__",
        "cli",
        "experiments",
        "plot",
        "scripts",
        "isolation",
        "watching",
        "comparing",
        "diagnosis",
        "suggesting",
    ),
    *("recording", "training", "schemes", "replica", "model", "graph", "initializers", "mlp"),
    *(
        "checkpoint",
        "sampling",
        "arrays",
        "param",
        "worker",
        "threads",
        "progress",
        "tables",
        "files",
        "errors",
    ),
    *("_compat", "__version__"),
]
# MXNet calls an initializer, which hands the call to the schemes that are built on it.
LATE_IMPORTS = {("initializers", "schemes")}


def imports():
    for path in (ROOT / "mxinit").rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                name = "." * node.level + (node.module or node.names[0].name)
                yield parts[1], importlib.util.resolve_name(name, ".".join(parts[:-1])).split(".")
            elif isinstance(node, ast.Import):
                yield parts[1], node.names[0].name.split(".")


def test_imports_point_one_way():
    edges = {
        (user, used[1]) for user, used in imports() if used[0] == "mxinit" and user != "__init__"
    }
    assert {(a, b) for a, b in edges if LEVELS.index(a) > LEVELS.index(b)} == LATE_IMPORTS


def test_no_file_imports_itself_through_others():
    uses = {}
    for path in (ROOT / "mxinit").rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        found = (n for n in ast.walk(ast.parse(path.read_bytes())) if isinstance(n, ast.ImportFrom))
        names = ("." * node.level + (node.module or node.names[0].name) for node in found)
        used = {importlib.util.resolve_name(name, ".".join(parts[:-1])) for name in names}
        uses[".".join(parts).removesuffix(".__init__")] = used
    uses["mxinit.initializers.base"].remove("mxinit.schemes")
    assert set(graphlib.TopologicalSorter(uses).static_order()) >= set(uses)


def test_examples_and_workloads_stand_alone():
    for folder in ("examples", "benchmarks", "tests"):
        for path in (ROOT / folder).rglob("*.py"):
            used = set(
                re.findall(r"^(?:from|import) (examples|tests|benchmarks)", path.read_text(), re.M)
            )
            assert used <= (
                {"tests", "benchmarks"} if folder == "tests" else {folder} - {"examples"}
            ), path


def test_matplotlib_and_mxnet_stay_where_they_belong():
    assert {user for user, used in imports() if used[0] == "matplotlib"} == {"plot"}
    assert "sampling" not in {user for user, used in imports() if used[0] == "mxnet"}


def test_every_public_name_has_its_own_docstring():
    assert [name for name in mxinit.__all__ if not getattr(mxinit, name).__doc__] == []
