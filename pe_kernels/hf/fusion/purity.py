"""Tells whether a check on a few small inputs can speak for every call of a function.

It can if the function keeps no state, reads only code and constants, and holds no number that a
size or a value could pass in a real call and not in the check.
"""

import dis
import inspect
import re
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from pe_kernels.hf.fusion.cache import Snapshot

MAX_NUMBER = 5
_PURE_PACKAGES = ("torch", "einops", "math", "builtins")
_MODEL_PACKAGES = ("transformers", "diffusers")
# What torch keeps of its own: modes, defaults and random numbers.
_STATE = re.compile(
    r"is_\w+_enabled|get_(default|autocast)_\w+|requires_grad"
    r"|rand\w*|dropout|bernoulli_?|normal_?|uniform_"
)
_CONSTANTS = (int, float, str, type(None), torch.dtype, types.EllipsisType)


def is_constant(value: object) -> bool:
    if isinstance(value, (tuple, frozenset)):
        return all(is_constant(each) for each in value)
    return isinstance(value, _CONSTANTS)


def package_of(value: Any) -> str:
    """A function's ``__module__`` may be that of one which it wraps."""
    if isinstance(value, types.FunctionType):
        name = value.__globals__.get("__name__")
    else:
        name = getattr(value, "__name__" if inspect.ismodule(value) else "__module__", None)
    return str(name).partition(".")[0]


def without_hub_wrapper(value: Any) -> Any:
    """The ``kernels`` package makes a rotation a module, whose ``forward`` calls the function."""
    forward = type(value).forward if isinstance(value, nn.Module) else value
    if isinstance(forward, types.FunctionType) and package_of(forward) == "kernels":
        return inspect.getclosurevars(forward).nonlocals.get("func", value)
    return value


def check(snapshot: Snapshot, function: Any, owner: type | None = None) -> set[str]:
    """Raises unless it is pure, with all that it calls. Returns the attribute names that they use.

    Args:
        snapshot: Gains all that was read.
        function: The one to start from.
        owner: The class, if it is a method.
    """
    names: set[str] = set()
    left, seen = [function], set()
    while left:
        if (each := left.pop()) in seen:
            continue
        seen.add(each)
        if not isinstance(each, types.FunctionType):
            raise ValueError(f"it calls {each!r}, which is no Python function")
        for name, value in _values_read(snapshot, each, names):
            left += _to_follow(each, name, without_hub_wrapper(value))
        for name in names - set(dir(nn.Module)) if owner else ():
            if (value := getattr(owner, name, None)) is not None:
                snapshot.methods.append((owner, name, value))  # type: ignore[arg-type]
                left += _to_follow(each, name, value)
    return names


def check_number(value: Any) -> None:
    for each in value if isinstance(value, (tuple, frozenset)) else [value]:
        if isinstance(each, (int, float)) and abs(each) > MAX_NUMBER:
            raise ValueError(f"it uses the number {each}, so it may treat large inputs otherwise")


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _codes(each)


def _values_read(
    snapshot: Snapshot, function: types.FunctionType, names: set[str]
) -> Iterator[tuple[str, Any]]:
    for name in ("__code__", "__defaults__"):
        if (value := getattr(function, name)) is not None:
            snapshot.internals.append((function, name, value))
    for value in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
        yield "a default argument", value
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name == "__class__":
            raise ValueError("it calls super()")
        snapshot.internals.append((cell, "cell_contents", cell.cell_contents))
        yield name, cell.cell_contents
    scope, read = function.__globals__, set()
    for code in _codes(function.__code__):
        names.update(code.co_names, (each for each in code.co_consts if isinstance(each, str)))
        for step in dis.get_instructions(code):
            if step.opname in ("STORE_GLOBAL", "STORE_ATTR") or step.argval in ("print", "setattr"):
                raise ValueError(f"it has a side effect, on line {code.co_firstlineno} or after")
            if step.opname == "IMPORT_NAME" and package_of(function) not in _MODEL_PACKAGES:
                raise ValueError(f"it imports {step.argval} as it runs")
            if step.opname != "LOAD_FAST" and _STATE.fullmatch(str(step.argval)):
                raise ValueError(f"it uses {step.argval}, which may change")
            if step.opname == "LOAD_GLOBAL" and step.argval in scope:
                read.add(step.argval)
            elif step.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
                check_number(step.argval)
    for name in sorted(read):
        if scope[name] is not torch:  # each check costs a decoding step some time
            snapshot.globals.append((scope, name, scope[name]))
        yield name, scope[name]


def _to_follow(reader: types.FunctionType, name: str, value: Any) -> list[types.FunctionType]:
    if is_constant(value):
        check_number(value)
        return []
    if inspect.isfunction(value) and package_of(value) == "torch":  # such as no_grad's wrapper
        value = inspect.unwrap(value)
    package = package_of(value)
    if package in _PURE_PACKAGES and (inspect.ismodule(value) or inspect.isroutine(value)):
        return []
    if package == "torch" and inspect.isclass(value):
        return []
    is_of_another_file = getattr(value, "__globals__", None) is not reader.__globals__
    if package in _MODEL_PACKAGES and package_of(reader) == package and is_of_another_file:
        return []  # a utility such as is_torch_npu_available
    if isinstance(value, types.FunctionType):
        return [value]
    raise ValueError(f"it reads {name}, a {type(value).__name__} that may change")
