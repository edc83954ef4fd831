"""The package's files import each other in no circle."""

import ast
import graphlib
from pathlib import Path

import pe_kernels

ROOT = Path(pe_kernels.__file__).parents[1]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "pe_kernels").rglob("*.py")
}


def imports(path):
    """Those inside functions, and those for types alone, count too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            for each in node.names:
                yield name if (name := f"{node.module}.{each.name}") in FILES else node.module


def test_there_is_no_circle():
    graph = {name: set(imports(path)) & FILES.keys() for name, path in FILES.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("pe_kernels.core.spec") < order.index("pe_kernels.nn.rotary")
