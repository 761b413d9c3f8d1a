"""Rules on the source that the linters cannot state."""

import ast
from collections import Counter
from pathlib import Path

import mc2emu
from mc2emu._operators import OPERATORS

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


def test_nothing_tests_an_operators_name():
    def names_in(node):
        texts = (x.value for x in ast.walk(node) if isinstance(x, ast.Constant))
        return [text for text in texts if text in OPERATORS]

    tests = {
        path
        for path, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare | ast.MatchValue) and names_in(node)
    }
    # The reference states the built-in algorithms by itself, and so cannot ask a contract.
    assert tests == {"reference/_orders.py"}


def test_no_package_hides_a_public_function():
    packages = {path.parent.name for path in SOURCE.glob("*/__init__.py")}
    assert [name for name in packages if callable(getattr(mc2emu, name, None))] == []
