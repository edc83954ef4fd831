"""Copies of a function that see other globals, attributes and inner functions.

Attention finds its rotation as a global of its file, which every model of the family shares. A
copy of ``forward`` with globals of its own changes that for one module alone.
"""

import dis
import inspect
import itertools
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from torch import nn

PREFIX = "_pe_"  # of the attributes that a copy reads instead
_INNER = "def "  # before an inner function's name, which no global's can then equal

# Where a name was looked up, the name, and what was found.
Binding = tuple[dict[str, Any], str, Any]


def _plain(function: Callable[..., Any]) -> types.FunctionType | None:
    inner = inspect.unwrap(function)
    return inner if isinstance(inner, types.FunctionType) else None


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _names(each)


def _globals_read(function: types.FunctionType) -> dict[str, Any]:
    scope = function.__globals__
    return {name: scope[name] for name in _names(function.__code__) if name in scope}


def functions_called(function: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    """The global and inner functions that ``rewritten`` can replace, under any decorators."""
    if (plain := _plain(function)) is None:
        return {}
    # With the `kernels` package installed, a rotation is a module.
    found = {
        name: value
        for name, value in _globals_read(plain).items()
        if callable(value) and not isinstance(value, type)
    }
    inner = [each for each in plain.__code__.co_consts if _is_free_standing(each)]
    for code in inner:
        if [each.co_name for each in inner].count(code.co_name) == 1:
            found[_INNER + code.co_name] = types.FunctionType(code, plain.__globals__)
    return found


def methods_called(cls: type[nn.Module]) -> tuple[tuple[str, Callable[..., Any]], ...]:
    """The class's own methods that its ``forward`` names."""
    plain = _plain(cls.forward)
    names = () if plain is None else dict.fromkeys(_names(plain.__code__))
    found = {name: getattr(cls, name, None) for name in names if not hasattr(nn.Module, name)}
    return tuple((name, each) for name, each in found.items() if inspect.isfunction(each))


def _is_free_standing(code: object) -> bool:
    """Whether it is the code of a ``def`` that uses no variable of the function around it."""
    if not isinstance(code, types.CodeType) or not code.co_flags & inspect.CO_OPTIMIZED:
        return False
    return code.co_name.isidentifier() and not code.co_freevars


def is_inner(name: str) -> bool:
    return name.startswith(_INNER)


def attributes_read(function: Callable[..., Any], parameter: int) -> set[str]:
    """The names that it uses for nothing but reading an attribute of that parameter."""
    plain = _plain(function)
    if plain is None or parameter >= plain.__code__.co_argcount:
        return set()
    code, others = plain.__code__, set()
    steps = (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for before, step in itertools.pairwise(itertools.chain([None], steps)):
        if step is not None and step.opcode in dis.hasname:
            is_read = step.opname in ("LOAD_ATTR", "LOAD_METHOD") and not step.is_jump_target
            if not is_read or _variable_loaded(before) != code.co_varnames[parameter]:
                others.add(step.argval)
    return set(code.co_names) - others


def _variable_loaded(step: dis.Instruction | None) -> object:
    if step is None or not ("LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF"):
        return None
    return step.argval[-1] if isinstance(step.argval, tuple) else step.argval


def bindings(function: Callable[..., Any], replaced: Collection[str] | None) -> list[Binding]:
    """The globals that a copy would not see change: its own, and those of what it replaces.

    With None, the whole function is replaced.
    """
    found: dict[tuple[int, str], Binding] = {}
    called, seen = functions_called(function), set()
    left = [(called[name], True) for name in replaced or () if name in called]
    left.append((function, replaced is None))
    while left:
        each, goes_deeper = left.pop()
        plain = _plain(type(each).forward if isinstance(each, nn.Module) else each)
        if plain is None or plain in seen:
            continue
        seen.add(plain)
        scope, read = plain.__globals__, _globals_read(plain)
        found |= {(id(scope), name): (scope, name, value) for name, value in read.items()}
        if goes_deeper:
            helpers = [x for x in read.values() if getattr(x, "__globals__", None) is scope]
            helpers += [x for x in map(_contents, plain.__closure__ or ()) if inspect.isfunction(x)]
            left += [(helper, True) for helper in helpers]
    return list(found.values())


def rewritten(
    function: Callable[..., Any],
    functions: Mapping[str, Callable[..., Any]],
    attributes: Collection[str] = (),
) -> Callable[..., Any]:
    """A copy of ``function``, decorators included.

    Args:
        function: What to copy.
        functions: What it calls in place of some of ``functions_called``.
        attributes: Some of ``attributes_read``, which it reads under ``PREFIX`` instead.
    """
    if not isinstance(function, types.FunctionType):
        raise ValueError(f"{function!r} is not a Python function")
    wrapped = getattr(function, "__wrapped__", None)
    code, closure, scope = function.__code__, function.__closure__, function.__globals__
    if wrapped is None:
        scope = scope | dict(functions)
        # Given a name, torch.compile would read the globals of the module of that name instead.
        scope.pop("__name__", None)
        code = code.replace(
            co_names=tuple(PREFIX + each if each in attributes else each for each in code.co_names),
            co_consts=tuple(_handed_on(each, functions) for each in code.co_consts),
        )
    else:
        held = [_contents(cell) is wrapped for cell in closure or ()]
        if not any(held):
            raise ValueError(f"the decorator on {function.__qualname__} cannot be copied")
        wrapped = rewritten(wrapped, functions, attributes)
        closure = tuple(
            types.CellType(wrapped) if holds else cell
            for cell, holds in zip(closure or (), held, strict=True)
        )
        # torch.compile keeps its results on the code object, and they refer to the globals.
        code = code.replace()
    copy = types.FunctionType(code, scope, function.__name__, function.__defaults__, closure)
    for name in ("__kwdefaults__", "__qualname__", "__module__", "__doc__", "__annotations__"):
        setattr(copy, name, getattr(function, name))
    vars(copy).update(vars(function))
    if wrapped is not None:
        vars(copy)["__wrapped__"] = wrapped
    return copy


def _handed_on(constant: Any, functions: Collection[str]) -> Any:
    """For an inner function that is replaced, code that calls its replacement among the globals."""
    if not _is_free_standing(constant) or _INNER + constant.co_name not in functions:
        return constant
    return _calls_a_global.__code__.replace(co_names=(_INNER + constant.co_name,))


def _calls_a_global(*args: Any, **kwargs: Any) -> Any:
    return _calls_a_global(*args, **kwargs)


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # an empty cell
        return None
