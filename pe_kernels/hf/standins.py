"""Objects that a patched model passes where it passed tensors, so that work can wait or be spared.

Code that knows nothing of them may use one as a tensor, and then it becomes that tensor.
"""

import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pe_kernels.core import private

_JOINS = (torch.cat, torch.concat)


class StandIn:
    def real(self) -> Tensor:
        """What the stock model would have had in its place."""
        raise NotImplementedError

    def used_for(self, purpose: str) -> Tensor:
        """``real``, for foreign code."""
        return self.real()

    def joined(self, parts: Sequence[Any], dim: int) -> "StandIn | None":
        """A stand-in for ``torch.cat`` of ``parts``, which start with this one, if there is any."""
        return None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.used_for(name), name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return torch.clone, (self.used_for("copy").detach(),)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _JOINS and args and isinstance(args[0][0], StandIn) and "out" not in kwargs:
            result = args[0][0].joined(args[0], args[1] if args[1:] else kwargs.get("dim", 0))
            if result is not None:
                return result
        purpose = getattr(func, "__name__", "a function")
        return func(*real(args, purpose), **real(kwargs, purpose))


def real(value: Any, purpose: str = "") -> Any:
    """``value``, with a tensor for each stand-in that it is or holds."""
    if isinstance(value, StandIn):
        return value.used_for(purpose) if purpose else value.real()
    if type(value) in (tuple, list):
        return type(value)([real(each, purpose) for each in value])
    if type(value) is dict:
        return {key: real(each, purpose) for key, each in value.items()}
    return value


@private.constant
def warn(message: str) -> None:
    """Without breaking a compiled graph."""
    warnings.warn(message, stacklevel=2)


def _operator(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    purpose = function.__name__

    def method(*operands: Any) -> Any:
        return function(*real(operands[::-1] if is_reflected else operands, purpose))

    return method


# Python looks these up on the class, so they never reach __getattr__.
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"):
    setattr(StandIn, f"__{_name}__", _operator(getattr(operator, _name)))
    setattr(StandIn, f"__r{_name}__", _operator(getattr(operator, _name), is_reflected=True))
    setattr(StandIn, f"__i{_name}__", _operator(getattr(operator, f"i{_name}")))
for _name in ("neg", "pos", "abs", "lt", "le", "gt", "ge", "getitem", "setitem"):
    setattr(StandIn, f"__{_name}__", _operator(getattr(operator, _name)))
for _function in (len, iter):
    setattr(StandIn, f"__{_function.__name__}__", _operator(_function))
for _name in ("eq", "ne"):
    setattr(StandIn, f"__{_name}__", _operator(getattr(operator, _name)))
