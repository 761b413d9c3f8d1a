"""Rules on the source that the linters cannot state."""

import ast
from collections import Counter
from pathlib import Path

import mc2emu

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


def test_no_package_hides_a_public_function():
    packages = {path.parent.name for path in SOURCE.glob("*/__init__.py")}
    assert [name for name in packages if callable(getattr(mc2emu, name, None))] == []
