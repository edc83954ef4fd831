"""Tells the code of transformers, diffusers and torch from anyone else's, which is never replaced.

We assume that the libraries' own rotations and norms treat all inputs of one form alike. No sample
could show that of other code.
"""

import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

from torch import nn

from pe_kernels.core import private

FOREIGN = "not the code of transformers, diffusers or torch"
_LIBRARIES = ("transformers", "diffusers", "torch", "kernels", "einops")  # the last two serve them
_OF_A_CALL = {"forward", "__call__", "_call_impl", "__getattr__", "__getattribute__"}


def reason(name: str | None = None) -> str:
    """``name`` is that of the foreign part, if the rest is a library's."""
    what = "it is" if name is None else f"it uses {name}, which is"
    return f"{what} {FOREIGN}; docs/porting.md shows how your own code can call the kernels"


class ForeignCodeError(ValueError):
    pass


class Snapshot:
    """The attributes of modules, classes and functions that a finding rests on."""

    def __init__(self) -> None:
        self._holders: list[object] = []
        self._names: list[str] = []
        self._values: list[object] = []

    def read(self, holder: object, name: str) -> Any:
        value = getattr(holder, name)
        if (holder, name) not in zip(self._holders, self._names, strict=True):
            self._holders.append(holder)
            self._names.append(name)
            self._values.append(value)
        return value

    def is_current(self) -> bool:
        try:
            return list(map(getattr, self._holders, self._names)) == self._values
        except AttributeError:
            return False


def package_of(function: Any) -> str:
    """A function's ``__module__`` may be that of one which it wraps."""
    return str(getattr(function, "__globals__", {}).get("__name__")).partition(".")[0]


def is_own(function: Any) -> bool:
    """Whether a library's file defines it. What ``torch.compile`` has wrapped is the user's."""
    if not isinstance(function, types.FunctionType) or package_of(function) not in _LIBRARIES:
        return False
    scope = function.__globals__
    is_wrapper = private.is_of_the_compiler(scope["__name__"])
    return not is_wrapper and function.__code__.co_filename == scope.get("__file__")


def without_hub_wrapper(value: Any) -> Any:
    """The ``kernels`` package makes a rotation a module, whose ``forward`` calls the function."""
    forward = type(value).forward if isinstance(value, nn.Module) else value
    if package_of(forward) == "kernels":
        return inspect.getclosurevars(forward).nonlocals.get("func", value)
    return value


def codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from codes(each)


def check(snapshot: Snapshot, target: Any) -> tuple[str, ...]:
    """Raises unless a function, or a class of module, is a library's with all that it calls.

    Returns the names that this code reads. An instance may have any of them in place of a method.
    """
    owner = target if isinstance(target, type) else None
    names, seen = set(_OF_A_CALL), set[object]()
    left = [target] if owner is None else list(_methods(snapshot, owner, names))
    while left:
        if not is_own(function := left.pop()):
            raise ForeignCodeError(reason(getattr(function, "__name__", None) if seen else None))
        if function not in seen:
            seen.add(function)
            if function.__defaults__:
                snapshot.read(function, "__defaults__")
            read = {x for code in codes(snapshot.read(function, "__code__")) for x in code.co_names}
            left += filter(
                inspect.isfunction, (x.cell_contents for x in function.__closure__ or ())
            )
            left += _globals(snapshot, function, read)
            left += _methods(snapshot, owner, read - names) if owner else ()
            names |= read
    return tuple(sorted(names))


def _methods(snapshot: Snapshot, owner: type, names: set[str]) -> Iterator[Any]:
    """Those of each base class too, since ``super()`` may reach them."""
    for name in sorted(names):
        bases = [x for x in owner.__mro__ if name in vars(x) and x not in nn.Module.__mro__]
        for cls in [owner, *bases] if bases or name in ("forward", "__call__") else ():
            value = snapshot.read(cls, name)
            value = getattr(value, "fget", getattr(value, "__func__", value))
            if callable(value) and value is not nn.Module.__call__:
                yield value


def _globals(snapshot: Snapshot, function: types.FunctionType, names: set[str]) -> Iterator[Any]:
    """The code to follow, among the globals that it reads and the attributes of such modules."""
    home = sys.modules[function.__globals__["__name__"]]
    for module in (modules := [home]):
        for name in sorted(names & vars(module).keys()):
            value = vars(module)[name]
            if inspect.ismodule(value):
                modules += [value] if value not in modules else []
            elif callable(value) or (module is home and isinstance(value, int | float | str)):
                value = without_hub_wrapper(snapshot.read(module, name))
                if callable(value) and not _is_utility(value, home):
                    yield value


def _is_utility(value: Any, home: types.ModuleType) -> bool:
    """A class, a function of Python or in C, or a library's helper from outside its models."""
    if (
        type(value).__module__ == "numpy"
        or inspect.isclass(value)
        or inspect.isbuiltin(value)
        or package_of(value) in sys.stdlib_module_names
    ):
        return True
    value = value.__wrapped__ if hasattr(value, "cache_info") else value
    name = value.__globals__["__name__"] if is_own(value) else ".models."
    return ".models." not in name and name != home.__name__
