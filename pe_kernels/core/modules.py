"""How our modules meet users' subclasses, and tools that wrap or script them."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

from torch import Tensor, fx, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function

from pe_kernels.core import private

Value = TypeVar("Value")
Function = TypeVar("Function", bound=Callable[..., Any])


class Derived(Generic[Value]):
    """Like a property, but it gives way to whatever is stored under its name.

    Users' subclasses may be older than the name, and may hold a value, a parameter, a buffer or a
    module of their own under it.
    """

    def __init__(self, read: Callable[[Any], Value]) -> None:
        self._read = read

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, module: Any, owner: type | None = None) -> Value:
        if module is None:
            return self  # type: ignore[return-value]
        for stored in (module._parameters, module._buffers, module._modules):
            if self._name in stored:
                return stored[self._name]  # type: ignore[no-any-return]
        if self._name in module._pe_deleted:
            raise AttributeError(self._name)
        return self._read(module)


class Argument(Derived[Value]):
    """An argument of the constructor, read back. Our own classes refuse to have it assigned."""


class Module(nn.Module):
    """The base of our modules."""

    _pe_unused: tuple[str, ...] = ()  # settings of a torch base class that our forward lacks
    _pe_deleted: tuple[str, ...] = ()  # names of a Derived, freed for a parametrisation

    def __setattr__(self, name: str, value: Any) -> None:
        cls = type(self)
        is_ours = cls.__module__.startswith("pe_kernels.")
        if is_ours and type(getattr(cls, name, None)) is Argument:
            raise AttributeError(
                f"{name} cannot be changed, got {value!r:.80}; build a new {cls.__name__}"
            )
        if is_ours and name in cls._pe_unused and value is not None and value is not False:
            warnings.warn(f"{name} has no effect on a {cls.__name__}, got {value!r}", stacklevel=2)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if isinstance(getattr(type(self), name, None), Derived):
            self._pe_deleted = (*self._pe_deleted, name)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        self._make_room(name, "_parameters")
        super().register_parameter(name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        self._make_room(name, "_buffers")
        super().register_buffer(name, tensor, persistent)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        self._make_room(name, "_modules")
        super().add_module(name, module)

    def _make_room(self, name: str, store: str) -> None:
        """Torch refuses to register a name that reads as an attribute, unless it is stored."""
        if isinstance(name, str) and isinstance(getattr(type(self), name, None), Derived):
            getattr(self, store).setdefault(name, None)

    def __prepare_scriptable__(self) -> NoReturn:
        _refuse_script()


def not_scriptable(function: Function) -> Function:
    function.__prepare_scriptable__ = _refuse_script  # type: ignore[attr-defined]
    return function


def fx_leaf(function: Function) -> Function:
    """As ``fx.wrap``, for a public function: that one misses it where it was imported by name."""

    @functools.wraps(function)
    def leaf(*args: Any, **kwargs: Any) -> Any:
        proxies = [each for each in (*args, *kwargs.values()) if isinstance(each, fx.Proxy)]
        if proxies:
            return handle_torch_function(leaf, proxies, *args, **kwargs)
        return function(*args, **kwargs)

    return not_scriptable(leaf)  # type: ignore[return-value]


def _refuse_script() -> NoReturn:
    raise RuntimeError(
        "torch.jit.script cannot compile pe_kernels; use torch.export, or torch.jit.trace"
    )


def is_untouched(module: nn.Module, forwards: tuple[Callable[..., Any], ...]) -> bool:
    """Whether calling it would run one of ``forwards``, and nothing else."""
    if type(module).forward not in forwards or private.has_hooks(module):
        return False
    if "forward" not in module.__dict__:
        return True
    # accelerate replaces the instance's forward, and leaves the bound original when it is done.
    return getattr(module.forward, "__func__", None) in forwards


def is_running(module: nn.Module) -> bool:
    """Whether this thread is inside its ``forward``. Dynamo shows no frames, so there it is not."""
    frame = None if is_dynamo_compiling() else inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        is_forward = code.co_name == "forward" and code.co_argcount > 0
        if is_forward and frame.f_locals.get(code.co_varnames[0]) is module:
            return True
        frame = frame.f_back
    return False


def is_quantised(weight: Any) -> bool:
    """Whether it is made of other tensors, in a way that only its own class knows."""
    return hasattr(type(weight), "__tensor_flatten__") and not is_dtensor(weight)


def is_dtensor(x: Any) -> bool:
    """Asks without importing DTensor, which is slow to import."""
    return hasattr(type(x), "to_local")
