"""From a function to its syntax tree, and from an edited tree back to a function."""

import __future__

import ast
import copy
import functools
import inspect
import linecache
import types
from collections.abc import Mapping
from typing import Any

from pe_kernels.hf.fusion.origin import codes, package_of

_COPY = "_pe_copy"


@functools.lru_cache(maxsize=8)
def _parse(text: str, filename: str) -> tuple[ast.Module, types.CodeType]:
    return ast.parse(text), compile(text, filename, "exec", dont_inherit=True)


def _path_to(node: ast.AST, code: types.CodeType) -> list[Any] | None:
    """The nodes from ``node`` down to the definition of ``code``."""
    if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
        first = node.decorator_list[0] if node.decorator_list else node
        if first.lineno == code.co_firstlineno:
            return [node]
    for child in ast.iter_child_nodes(node):
        is_near = isinstance(child, ast.stmt) and (child.end_lineno or 0) >= code.co_firstlineno
        if is_near and (path := _path_to(child, code)):
            return [node, *path]
    return None


def definition(function: types.FunctionType) -> tuple[ast.FunctionDef, str]:
    """Its tree, and the name of the class around it, on which private names depend."""
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    module, whole = _parse(text, code.co_filename)
    if (path := _path_to(module, code)) is None or code not in codes(whole):
        raise ValueError(f"the source of {function.__qualname__} is not the code that runs")
    classes = [each.name for each in path if isinstance(each, ast.ClassDef)]
    return copy.deepcopy(path[-1]), classes[-1] if classes else "_"


def compiled(
    tree: ast.FunctionDef, class_name: str, like: types.FunctionType, helpers: Mapping[str, Any]
) -> types.FunctionType:
    """A function with the body of ``tree``, which can name ``helpers``.

    It shares the globals and the closure of ``like``, so it follows any later change to them.
    """
    cells = dict(zip(like.__code__.co_freevars, like.__closure__ or (), strict=True))
    cells |= {name: types.CellType(value) for name, value in helpers.items()}
    module: Any = ast.parse(f"class {class_name}:\n def _({', '.join(cells)}): pass")
    tree.name, tree.decorator_list = _COPY, []
    module.body[0].body[0].body = [tree]
    filename = like.__code__.co_filename
    flags = like.__code__.co_flags & __future__.annotations.compiler_flag
    whole = compile(ast.fix_missing_locations(module), filename, "exec", flags, dont_inherit=True)
    code = next(each for each in codes(whole) if each.co_name == _COPY)
    code = code.replace(co_name=like.__code__.co_name)
    return _function(code, like, tuple(cells[name] for name in code.co_freevars))


def redecorated(outer: Any, inner: types.FunctionType) -> types.FunctionType:
    """A copy of the decorators around a function, with ``inner`` inside them."""
    if (wrapped := getattr(outer, "__wrapped__", None)) is None:
        return inner
    if package_of(outer) == "kernels":  # it brings in a hub's kernel, and then no copy runs
        return redecorated(wrapped, inner)
    closure = getattr(outer, "__closure__", None) or ()
    if not inspect.isfunction(outer) or not any(cell.cell_contents is wrapped for cell in closure):
        raise ValueError(f"a decorator on {inner.__qualname__} cannot be copied")
    new = types.CellType(redecorated(wrapped, inner))
    cells = tuple(new if cell.cell_contents is wrapped else cell for cell in closure)
    # torch.compile keeps its results on the code object.
    return _function(outer.__code__.replace(), outer, cells)


def _function(
    code: types.CodeType, like: types.FunctionType, closure: tuple[types.CellType, ...]
) -> types.FunctionType:
    result = types.FunctionType(code, like.__globals__, like.__name__, like.__defaults__, closure)
    result.__kwdefaults__, result.__qualname__ = like.__kwdefaults__, like.__qualname__
    return result
