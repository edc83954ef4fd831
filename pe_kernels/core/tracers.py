"""How public functions meet ``torch.fx`` and ``torch.jit.script``."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from torch import fx
from torch.overrides import handle_torch_function

Function = TypeVar("Function", bound=Callable[..., Any])


def refuse_script() -> NoReturn:
    raise RuntimeError("torch.jit.script cannot compile pe_kernels; use torch.export")


def not_scriptable(function: Function) -> Function:
    function.__prepare_scriptable__ = refuse_script  # type: ignore[attr-defined]
    return function


def fx_leaf(function: Function) -> Function:
    """As ``fx.wrap``, for a public function: that one misses it where it was imported by name."""

    @functools.wraps(function)
    def leaf(*args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            for each in value if type(value) in (tuple, list) else (value,):
                if isinstance(each, fx.Proxy):
                    return handle_torch_function(leaf, [each], *args, **kwargs)
        return function(*args, **kwargs)

    return not_scriptable(leaf)  # type: ignore[return-value]
