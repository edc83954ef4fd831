"""Checks of single arguments. Each names the argument, what it was and what is allowed."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pe_kernels.core import symbols

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
IDS = (torch.int64, torch.int32)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def wrong_type(name: str, value: object, allowed: str) -> TypeError:
    return TypeError(f"{name} must be {allowed}, got {type(value).__name__}")


def integer(name: str, value: Any, low: int = INT64_MIN, high: int = INT64_MAX) -> int:
    """An int in ``[low, high]``. A symbolic one, met while tracing, passes as it is."""
    if type(value) is not int:
        value = _as_int(name, value)
        if type(value) is not int:
            return value  # type: ignore[no-any-return]
    if is_dynamo_compiling() and symbols.varies(value):
        return value
    if not low <= value <= high:
        raise ValueError(f"{name} must be in [{low}, {high}], got {value}")
    return value


def _as_int(name: str, value: Any) -> Any:
    number = value
    if isinstance(value, Tensor) and value.dim() == 0 and value.dtype in INTEGERS:
        if symbols.in_jit_trace():  # which gives sizes as tensors
            return value
        number = value.item()
    elif symbols.is_numpy_scalar(value):
        number = value.item()
    if isinstance(number, torch.SymInt):
        return number
    if isinstance(number, bool) or not isinstance(number, numbers.Integral):
        raise wrong_type(name, value, "an int")
    return int(number)


def optional_integer(name: str, value: Any) -> int | None:
    return None if value is None else integer(name, value)


def real(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    number = value.item() if symbols.is_numpy_scalar(value) else value
    if isinstance(number, bool) or not isinstance(
        number, (numbers.Real, torch.SymInt, torch.SymFloat)
    ):
        raise wrong_type(name, value, "a real number")
    try:
        return float(number)
    except OverflowError:
        raise ValueError(f"{name} must fit a float64, got {value}") from None


def finite(name: str, value: Any) -> float:
    number = real(name, value)
    if not math.isfinite(number):
        raise ValueError(f"{name} must be finite, got {number}")
    return number


def positive(name: str, value: Any) -> float:
    number = finite(name, value)
    if number <= 0:
        raise ValueError(f"{name} must be positive, got {number}")
    return number


def probability(name: str, value: Any) -> float:
    number = value if type(value) is float else real(name, value)
    if not 0 <= number <= 1:
        raise ValueError(f"{name} must be in [0, 1], got {number}")
    return number


def flag(name: str, value: Any) -> bool:
    if value is True or value is False:
        return value
    if symbols.is_numpy_scalar(value) and isinstance(value.item(), bool):
        return bool(value)
    raise wrong_type(name, value, "a bool")


def choice(name: str, value: object, allowed: Sequence[str]) -> str:
    if not isinstance(value, str):
        raise wrong_type(name, value, f"one of {tuple(allowed)}")
    if value not in allowed:
        raise ValueError(f"{name} must be one of {tuple(allowed)}, got {value!r}")
    return value


def sequence(name: str, value: Any, lengths: Sequence[int] = (), why: str = "") -> Sequence[Any]:
    """The entries of a sequence, or of a constant 1-D tensor or array.

    If ``lengths`` are given, it must have one of them, for the reason ``why``.
    """
    if isinstance(value, Tensor) and (value.requires_grad or value.is_meta):
        state = "is on the meta device" if value.is_meta else "requires a gradient"
        raise ValueError(f"{name} must hold constant values, got a tensor that {state}")
    if hasattr(value, "tolist") and hasattr(value, "shape"):
        if len(value.shape) != 1:
            raise ValueError(f"{name} must have one dim, got shape {tuple(value.shape)}")
    elif isinstance(value, (str, bytes)) or not isinstance(value, Sequence):
        raise wrong_type(name, value, "a sequence or a 1-D tensor")
    if lengths and len(value) not in lengths:
        allowed = " or ".join(map(str, lengths))
        raise ValueError(f"{name} must have {allowed} entries, {why}, got {len(value)}")
    entries: Sequence[Any] = value.tolist() if hasattr(value, "tolist") else value
    return entries


def tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise wrong_type(name, value, "a tensor")
    return value


def optional_tensor(name: str, value: object) -> Tensor | None:
    if value is not None and not isinstance(value, Tensor):
        raise wrong_type(name, value, "a tensor or None")
    return value


def dtype(name: str, value: object, allowed: Sequence[torch.dtype]) -> None:
    if value not in allowed:
        names = ", ".join(str(each).removeprefix("torch.") for each in allowed)
        raise TypeError(f"{name} must be one of {names}, got {value}")


def operand(
    name: str, value: object, dtypes: Sequence[torch.dtype], device: torch.device | None = None
) -> None:
    """A dense tensor of one of ``dtypes``, on ``device`` if that is given."""
    value = tensor(name, value)
    if value.layout != torch.strided or value.is_nested:
        kind = "nested" if value.is_nested else value.layout
        raise TypeError(f"{name} must be a dense tensor, got a {kind} one")
    dtype(f"the dtype of {name}", value.dtype, dtypes)
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device}, like the input, got {value.device}")


def allocated(name: str, x: Tensor) -> None:
    """FSDP, for one, frees the memory of a tensor and leaves its sizes."""
    if x.numel() == 0 or x.is_meta:
        return
    reach = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    needed, held = (x.storage_offset() + reach + 1) * x.itemsize, x.untyped_storage().nbytes()
    if held < needed:
        raise RuntimeError(
            f"{name} must have its data allocated, got a storage of {held} bytes where its shape "
            f"{tuple(x.shape)} needs {needed}. FSDP frees a weight outside its module's forward"
        )


def padding_index(value: object, rows: int) -> int:
    """``padding_idx`` as a row number; a negative one counts from the end."""
    index = integer("padding_idx", value, -rows, rows - 1)
    return index + rows if index < 0 else index


def addressable(ids: Tensor, rows: int, name: str = "ids") -> None:
    if rows == 0 and ids.numel() != 0:
        raise IndexError(
            f"{name} must be empty for a weight with no rows, got shape {tuple(ids.shape)}"
        )


def out_of_range(name: str, values: Tensor, rows: int) -> IndexError:
    """The error for row numbers of which at least one is known to be outside ``[0, rows)``."""
    low, high = int(values.min()), int(values.max())
    return IndexError(f"{name} must be in [0, {rows}), got {low if low < 0 else high}")


def matrix(name: str, value: Tensor) -> tuple[int, int]:
    """The shape of a table of floating-point rows."""
    operand(name, value, FLOATS)
    if value.dim() != 2:
        raise ValueError(f"{name} must have shape (rows, channels), got {tuple(value.shape)}")
    return value.shape[0], value.shape[1]
