"""Rules on the source that the linters cannot state."""

import ast
from collections import Counter
from pathlib import Path

import mc2emu
from mc2emu._operators import KERNELS, OPERATORS
from mc2emu.algorithms import BUILTIN
from mc2emu.calls._call import Call, Work
from mc2emu.calls._workload import Workload
from mc2emu.machines._scope import OPS

SOURCE = Path(mc2emu.__file__).parent
TREES = {
    str(path.relative_to(SOURCE)): ast.parse(path.read_text())
    for path in SOURCE.rglob("*.py")
    if "_stand_in" not in path.parts  # which has the vendor's names
}


def test_no_two_classes_share_a_name():
    classes = (x for tree in TREES.values() for x in tree.body if isinstance(x, ast.ClassDef))
    uses = Counter(x.name.lstrip("_") for x in classes)
    assert [name for name, count in uses.items() if count > 1] == []


def files_that_test(names):
    """List the files that compare something with one of these texts."""

    def sides(node):
        if isinstance(node, ast.MatchValue):
            return [node.value]
        if not isinstance(node, ast.Compare):
            return []
        # `"matmul" in report` looks up a key, and `job.kind == "gather"` asks about a job.
        if isinstance(node.ops[0], ast.In | ast.NotIn):
            return node.comparators
        return [] if getattr(node.left, "attr", "") == "kind" else [node.left, *node.comparators]

    return {
        path
        for path, tree in TREES.items()
        for node in ast.walk(tree)
        for side in sides(node)
        for x in getattr(side, "elts", [side])
        if isinstance(x, ast.Constant) and x.value in names
    }


def outside(paths, *folders):
    return {path for path in paths if not path.startswith(folders)}


def test_only_the_reference_tests_an_operators_name():
    """The reference states every operator by itself, and so cannot ask a contract."""
    found = files_that_test(OPERATORS)
    assert "reference/_orders.py" in found
    assert outside(found, "reference/") == set()


def test_only_its_own_files_test_an_algorithms_name():
    found = files_that_test([*BUILTIN, "hierarchical", "hierarchy"])
    # Dispatch and combine name their hierarchy after the all-to-all that it is made of.
    assert outside(found, "algorithms/", "reference/") == {"moe/_tokens.py"}


def test_nothing_tests_a_calls_family():
    def descendants(cls):
        return {cls.__name__}.union(*map(descendants, cls.__subclasses__()))

    families = set().union(*map(descendants, (Call, Work, Workload)))
    assert {"Fused", "Routed", "CollectiveCall"} <= families
    tested = {
        (path, name.id)
        for path, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.MatchClass | ast.Compare)
        or getattr(getattr(node, "func", None), "id", "") in ("isinstance", "issubclass")
        for name in ast.walk(node)
        if isinstance(name, ast.Name) and name.id in families
    }
    assert tested == set()


def test_a_machine_file_can_name_every_operator():
    assert set(OPS) == OPERATORS.keys() | KERNELS.keys()


def test_no_package_hides_a_public_function():
    packages = {path.parent.name for path in SOURCE.glob("*/__init__.py")}
    assert [name for name in packages if callable(getattr(mc2emu, name, None))] == []
