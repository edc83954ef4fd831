"""Makes the copy of a function that calls the kernels, and notes what is in it."""

import ast
import importlib
import inspect
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from pe_kernels.hf.fusion import origin, parts, source, syntax
from pe_kernels.hf.fusion.origin import Snapshot
from pe_kernels.hf.fusion.rewrite import Rewriter

PROCESSOR = "processor"  # the attribute to which an attention module of diffusers hands on
NO_ROTATION = "it calls no rotation function"


class Site(NamedTuple):
    """One call of a rotation."""

    name: str
    callee: Callable[[], Any]  # as it is bound now, or None if only a run would tell
    arity: int | None  # the number of its other arguments, if the code shows that
    options: dict[str, Any]  # its keyword arguments that are literals


class Copy(NamedTuple):
    function: types.FunctionType
    sites: list[Site]
    norms: set[str]  # the children that it calls and that are named like norms
    fused_norms: set[str]  # those whose result can reach a rotation untouched
    callees: list[tuple[Any, type | None]]  # the functions under it that rotate, with their class
    calls_processor: bool


def make(
    snapshot: Snapshot,
    function: Any,
    owner: type | None,
    helpers: Mapping[str, Any],
    callers: tuple[Any, ...] = (),
) -> Copy:
    """Raises unless it rotates, or calls what does. The copy can name ``helpers``."""
    plain = inspect.unwrap(function, stop=lambda wrapper: not origin.is_own(wrapper))
    if not origin.is_own(plain):
        raise origin.ForeignCodeError(origin.reason())
    if plain in callers or origin.package_of(plain) == "torch":
        raise ValueError(NO_ROTATION)
    snapshot.read(plain, "__code__")
    tree, class_name = source.definition(plain)
    callees: list[tuple[Any, type | None]] = []
    to_processor = []

    def leads_to_rotation(callee: ast.expr) -> bool:
        if ast.unparse(callee) == f"self.{PROCESSOR}":
            to_processor.append(callee)
            return True
        for each in _functions_named(callee, plain, owner):
            try:
                make(Snapshot(), *each, helpers, (*callers, plain))
            except ValueError:
                continue
            callees.append(each)
            return True
        return False

    imports = [each for each in ast.walk(tree) if isinstance(each, ast.ImportFrom)]
    scope = syntax.Scope(tree, owner, plain.__code__.co_cellvars)
    inner = _take_inner_rotations(tree, scope, plain)
    parts.merge(tree, scope)
    rewriter = Rewriter(tree, scope, leads_to_rotation)
    if not (rewriter.rotations or callees or to_processor):
        raise ValueError(NO_ROTATION)
    copy = source.compiled(tree, class_name, plain, {**helpers, **inner})
    sites = [_site(each, plain, owner, inner, imports) for each in rewriter.rotations]
    norms = rewriter.norms, rewriter.fused_norms
    return Copy(source.redecorated(function, copy), sites, *norms, callees, bool(to_processor))


def _functions_named(
    callee: ast.expr, function: types.FunctionType, owner: type | None
) -> Iterator[tuple[Any, type | None]]:
    """Methods, and functions of the same file."""
    if isinstance(callee, ast.Name):
        found = function.__globals__.get(callee.id)
        if getattr(found, "__globals__", None) is function.__globals__:
            yield found, None
    elif isinstance(callee, ast.Attribute) and owner is not None:
        receiver = callee.value.func if isinstance(callee.value, ast.Call) else callee.value
        if syntax.last_name(receiver) in ("self", "super"):
            found = (vars(cls).get(callee.attr) for cls in owner.__mro__)
            yield from ((each, owner) for each in found if isinstance(each, types.FunctionType))


def _take_inner_rotations(
    tree: ast.FunctionDef, scope: syntax.Scope, function: types.FunctionType
) -> dict[str, Any]:
    """An inner function is a new object at each call, so its calls get one that stays."""
    codes = [each for each in function.__code__.co_consts if isinstance(each, types.CodeType)]
    inner = [each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef)][1:]
    found = {}
    for call in ast.walk(tree):
        if not (isinstance(call, ast.Call) and isinstance(callee := call.func, ast.Name)):
            continue
        nodes = [each for each in inner if each.name == callee.id]
        if not nodes or not scope.is_rotation(call):
            continue
        code = next((each for each in codes if each.co_name == callee.id), None)
        has_state = nodes[0].decorator_list or nodes[0].args.defaults or nodes[0].args.kwonlyargs
        if code is None or len(nodes) > 1 or has_state or code.co_freevars:
            raise ValueError(f"its inner function {callee.id} depends on more than its arguments")
        callee.id = f"_pe_inner_{callee.id}"
        found[callee.id] = types.FunctionType(code, function.__globals__)
    return found


def _site(
    call: ast.Call,
    function: types.FunctionType,
    owner: type | None,
    inner: dict[str, Any],
    imports: list[ast.ImportFrom],
) -> Site:
    name, scope = syntax.last_name(call.func), function.__globals__

    def callee() -> Any:
        if isinstance(call.func, ast.Attribute):
            return getattr(owner, name, None)
        for each in imports:
            if any(alias.name == name for alias in each.names):
                path = "." * each.level + (each.module or "")
                return getattr(importlib.import_module(path, scope.get("__package__")), name, None)
        return inner.get(name) or scope.get(name)

    keywords = [x for x in call.keywords if x.arg != parts.KEYWORD]
    literals = {x.arg: x.value.value for x in keywords if isinstance(x.value, ast.Constant)}
    count = len(call.args) + len(keywords) - len(literals)
    is_starred = any(isinstance(each, ast.Starred) for each in call.args)
    name_shown = name.removeprefix("_pe_inner_")
    return Site(name_shown, callee, None if is_starred else count, literals)  # type: ignore[arg-type]
