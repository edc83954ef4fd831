"""How our modules meet users' subclasses, and tools that wrap or script them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from torch import fx, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function

from pe_kernels.core import checks

Function = TypeVar("Function", bound=Callable[..., Any])


class Property(property):
    """One whose setter sees every value. Torch would register a parameter or a module past it."""


class Module(nn.Module):
    """The base of our modules."""

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(getattr(type(self), name, None), Property):
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, self._checked(name, value))

    def _checked(self, name: str, value: Any) -> Any:
        """The value to store in a plain attribute. It raises for one that would not apply."""
        return value

    def _traced_dropout(self, dropout: Any, *inputs: object) -> Any:
        """``dropout`` in training mode, and else 0. An FX graph decides that each time it runs."""
        for each in inputs:
            if isinstance(each, fx.Proxy):
                tracer: Any = each.tracer
                path = f"{tracer.path_of_module(self)}._pe_mode".lstrip(".")
                return dropout_in_mode(dropout, tracer.create_proxy("get_attr", path, (), {}), each)
        return dropout_in_mode(dropout, self, None)

    @property
    def _pe_mode(self) -> nn.Module:
        """A traced graph takes this as a child, which then follows its ``train`` and ``eval``."""
        return nn.Module().train(self.training)

    def __prepare_scriptable__(self) -> NoReturn:
        _refuse_script()


class SelfInitialising(Module):
    """One that resets its parameters when transformers loads a checkpoint that lacks them.

    transformers builds a model on the meta device, and then initialises what is missing, by type.
    All that it does to a type that it does not know is to ask for one name.
    """

    _was_built_empty = False  # for older pickles

    def reset_parameters(self) -> None:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        is_loading = name == "_is_hf_initialized" and self._was_built_empty
        if is_loading and not any(getattr(each, name, False) for each in self.parameters()):
            self.reset_parameters()
        return super().__getattr__(name)


@fx.wrap
def dropout_in_mode(dropout: float, mode: nn.Module, x: object) -> float:
    """``x`` keeps the call in a graph that is unpickled, which traces it again."""
    dropout = checks.probability("dropout", dropout)
    return dropout if mode.training else 0.0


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
    raise RuntimeError("torch.jit.script cannot compile pe_kernels; use torch.export")


def is_running(module: nn.Module, method: str) -> bool:
    """Whether this thread is inside its ``method``. Dynamo shows no frames, so there it is not."""
    frame = None if is_dynamo_compiling() else inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        is_method = code.co_name == method and code.co_argcount > 0
        if is_method and frame.f_locals.get(code.co_varnames[0]) is module:
            return True
        frame = frame.f_back
    return False


def is_quantised(weight: object) -> bool:
    """Whether it is made of other tensors, in a way that only its own class knows."""
    return hasattr(type(weight), "__tensor_flatten__") and not is_dtensor(weight)


def is_dtensor(x: object) -> bool:
    """Asks without importing DTensor, which is slow to import."""
    return hasattr(type(x), "to_local")
