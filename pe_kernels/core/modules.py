"""How our modules meet users' subclasses, and tools that wrap or script them."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from torch import fx, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function

Function = TypeVar("Function", bound=Callable[..., Any])


def read_only(name: str, read: Callable[[Any], object]) -> Any:
    """A property that gives back an argument of the constructor."""

    def refuse(module: nn.Module, value: object) -> NoReturn:
        raise AttributeError(
            f"{name} cannot be changed, got {value!r:.80}; build a new {type(module).__name__}"
        )

    return property(read, refuse)


class Module(nn.Module):
    """The base of our modules."""

    _pe_unused: tuple[str, ...] = ()  # settings of a torch base class that our forward lacks

    def __setattr__(self, name: str, value: Any) -> None:
        cls = type(self)
        is_ours = cls.__module__.startswith("pe_kernels.")
        if is_ours and name in cls._pe_unused and value is not None and value is not False:
            warnings.warn(f"{name} has no effect on a {cls.__name__}, got {value!r}", stacklevel=2)
        super().__setattr__(name, value)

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


def is_quantised(weight: object) -> bool:
    """Whether it is made of other tensors, in a way that only its own class knows."""
    return hasattr(type(weight), "__tensor_flatten__") and not is_dtensor(weight)


def is_dtensor(x: object) -> bool:
    """Asks without importing DTensor, which is slow to import."""
    return hasattr(type(x), "to_local")
