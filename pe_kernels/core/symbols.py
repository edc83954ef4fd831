"""Sizes and numbers that may be symbols, while torch traces.

Dynamo shows a symbol as a plain int, float or bool. Torch's helpers are imported late, because they
bring sympy with them.
"""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pe_kernels.core import private

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
# torch 2.16 has no jit.trace, so this question may go too.
in_jit_trace: Callable[[], bool] = getattr(torch.jit, "is_tracing", lambda: False)


@private.constant
def is_exporting() -> bool:
    """A constant, so that Dynamo calls it. In torch 2.11 it takes torch's own to be always true."""
    return torch.compiler.is_exporting()


def in_onnx() -> bool:
    """Asks without importing the exporter."""
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


@contextlib.contextmanager
def reading_sizes() -> Iterator[None]:
    """``jit.trace`` warns of every size that is read. For code that reads only to check, or reads
    only the channels."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", torch.jit.TracerWarning)  # type: ignore[attr-defined]
        yield


def reading_sizes_if_traced() -> contextlib.AbstractContextManager[None]:
    return reading_sizes() if in_jit_trace() else contextlib.nullcontext()


def plain_size(x: Tensor, dim: int) -> int:
    """A size that never varies, such as the channels, as an int under any tracer."""
    size = x.shape[dim]
    if type(size) is int:
        return size
    with reading_sizes():
        return int(size)


def holds(condition: Any) -> bool:
    """False for a condition on a tensor's values, which is then left to the op's own checks."""
    if not (is_dynamo_compiling() or type(condition) is torch.SymBool):
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def always_holds(condition: Any) -> bool:
    """Whether it holds for every value of its symbols. Asking does not narrow their range."""
    if not (is_dynamo_compiling() or type(condition) is torch.SymBool):
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def differ(first: Any, second: Any) -> bool:
    """Whether two shapes are known to."""
    if len(first) != len(second):
        return True
    return any(holds(a != b) for a, b in zip(first, second, strict=True))


def at_least_one(size: Any) -> Any:
    """``jit.trace`` gives a size as a tensor."""
    if type(size) is int and not is_dynamo_compiling():
        return max(size, 1)
    return size.clamp(min=1) if isinstance(size, Tensor) else torch.sym_max(size, 1)


def example(size: Any) -> int | None:
    """Its value in the call that is being traced, with no guard. None if it depends on data."""
    return size.node.hint if isinstance(size, torch.SymInt) else int(size)


def varies(number: Any) -> bool:
    """Whether a traced graph takes this number as an input, or computes it."""
    if not is_dynamo_compiling():
        return isinstance(number, SYMBOLS)
    if type(number) in (int, float):
        from torch.fx.experimental.symbolic_shapes import has_static_value

        return not has_static_value(number)
    return is_numpy_scalar(number)  # which Dynamo turns into a tensor


def is_numpy_scalar(value: Any) -> bool:
    return type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0


def constant(value: Any) -> Any:
    """Ties a traced graph to the present value of a number, or of each in a sequence."""
    if not torch.compiler.is_compiling():
        return value
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    if is_dynamo_compiling() and (isinstance(value, Tensor) or type(value).__module__ == "numpy"):
        value = value.tolist()
    if isinstance(value, (list, tuple)):
        return tuple(constant(each) for each in value)
    return guard_scalar(value) if isinstance(value, (int, float, *SYMBOLS)) else value
