"""Rules of the layout that import-linter cannot state."""

import ast
import sys

from tests.support.models import ROOT


def absolute_imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_core_imports_the_standard_library_alone():
    paths = list((ROOT / "common").rglob("*.py"))
    assert ROOT / "common/twinkv_common/scheduling/scheduler.py" in paths
    for path in paths:
        packages = {name.split(".")[0] for name in absolute_imports(path)}
        assert packages <= sys.stdlib_module_names, path


def test_no_test_or_benchmark_imports_a_test_module():
    paths = [*(ROOT / "tests").rglob("*.py"), *(ROOT / "bench").rglob("*.py")]
    assert ROOT / "tests/support/serving.py" in paths
    for path in paths:
        imported = [name for name in absolute_imports(path) if name.startswith("tests.")]
        assert not [name for name in imported if ".test_" in name], path
