"""The patch of a rotary module: its own code makes its tables, with the angles in float64."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from pe_kernels.core import symbols
from pe_kernels.hf import subclasses
from pe_kernels.hf.fusion.norm_check import foreign_code

POSITIONS = "position_ids"
DEVICES_WITH_FLOAT64 = ("cpu", "cuda", "meta")
_HALVES = (torch.bfloat16, torch.float16)
_CASTS = ("float", "to", "type", "type_as")
_DIVISIONS = ("div", "true_divide", "__truediv__")
_PRODUCTS = ("mul", "__mul__", "__rmul__", "matmul", "__matmul__", "bmm", "outer", "einsum")
_TABLES = ("cos", "sin", "polar")
# RoPE scaling reads the length, and must compute with it as it always does.
_ENDS = ("max", "amax", "double")


class _Float64Angles(TorchFunctionMode):
    """Keeps in float64 whatever is computed from the positions, until it becomes a table."""

    def __init__(self, positions: Tensor) -> None:
        super().__init__()
        self._derived = [positions]

    def _is_derived(self, values: Any) -> bool:
        """Whether any of them is."""
        for value in values:
            if isinstance(value, Tensor):
                for each in reversed(self._derived):
                    if value is each:
                        return True
            elif type(value) in (tuple, list) and self._is_derived(value):
                return True
        return False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _ENDS or not self._is_derived(args):
            return func(*args, **kwargs)
        if name in _TABLES:
            if symbols.is_exporting() or symbols.in_onnx():  # for runtimes with no float64 sines
                args = [*map(_narrowed, args[:-1]), _narrowed(_within_a_turn(args[-1]))]
            table = _narrowed(func(*args, **kwargs))
            # This makes Inductor store it. It would compute float64 sines again in every layer.
            return table.as_strided(table.shape, table.stride()) if is_dynamo_compiling() else table
        if name in _PRODUCTS + _DIVISIONS and _would_be_float32(name, args):
            args = [each.double() if isinstance(each, Tensor) else each for each in args]
            result = func(*args, **kwargs)
        elif name in _CASTS and self._is_derived(args[:1]):
            result = func(*args, **kwargs)
            if getattr(result, "dtype", None) == torch.float32:
                result = args[0].to(result.device, torch.float64, copy=result is not args[0])
        else:
            result = func(*_in_one_dtype(name, args), **kwargs)
        for each in result if type(result) is tuple else (result,):
            # A stored table that the positions index is not computed from them.
            if isinstance(each, Tensor) and (self._is_derived(args[:1]) or name != "__getitem__"):
                self._derived.append(each)
        return result

    def plain(self, value: Any) -> Any:
        """For a module that returns its angles."""
        if type(value) in (tuple, list):
            return type(value)([self.plain(each) for each in value])
        return _narrowed(value) if self._is_derived([value]) else value


def _would_be_float32(name: str, args: Any) -> bool:
    kinds = [each.dtype if isinstance(each, Tensor) else type(each) for each in args]
    is_real = name in _DIVISIONS or any(x in (float, torch.float32, torch.float64) for x in kinds)
    return is_real and not any(x in (*_HALVES, torch.complex64, torch.complex128) for x in kinds)


def _in_one_dtype(name: str, args: Any) -> Any:
    """Many ops do not take float64 beside float32. One that writes in place has its target's."""
    dtypes = [each.dtype if isinstance(each, Tensor) else None for each in args]
    if torch.float32 not in dtypes or torch.float64 not in dtypes or name in _CASTS:
        return args
    writes = name.startswith(("__i", "__set")) or (name.endswith("_") and not name.endswith("__"))
    dtype = dtypes[0] if writes else torch.float64
    both = (torch.float32, torch.float64)
    return [x.to(dtype) if kind in both else x for x, kind in zip(args, dtypes, strict=True)]


def _within_a_turn(angles: Tensor) -> Tensor:
    turn = torch.tensor(math.tau, dtype=angles.dtype, device=angles.device)
    return angles - (angles / turn).round() * turn


def _narrowed(x: Tensor) -> Tensor:
    if x.dtype == torch.complex128:
        return x.to(torch.complex64)
    return x.float() if x.dtype == torch.float64 else x


def _frequencies(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Those in the state dict keep their dtype, as the state dict does."""
    for name, buffer in list(module._buffers.items()):
        is_stored = name not in module._non_persistent_buffers_set
        if name.endswith("inv_freq") and buffer is not None and not is_stored:
            yield name, buffer


def takes_positions(cls: type[nn.Module]) -> bool:
    return POSITIONS in inspect.signature(cls.forward).parameters


def has_frequencies(module: nn.Module) -> bool:
    return any(name.endswith("inv_freq") for name in (*module._buffers, *module._parameters))


class Exact(subclasses.Patch):
    """Its state pairs each buffer of frequencies with the casts that ``unpatch`` owes it."""

    name = "rotary"

    def fits(self, module: nn.Module) -> bool:
        is_known = takes_positions(type(module)) or hasattr(module, "config")
        return has_frequencies(module) and is_known and not any(module.children())

    def members(self, base: type[nn.Module]) -> dict[str, Callable[..., Any]]:
        parameters = list(inspect.signature(base.forward).parameters)[1:]
        index = parameters.index(POSITIONS) if POSITIONS in parameters else len(parameters)

        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            positions = args[index] if index < len(args) else kwargs.get(POSITIONS)
            is_exact = (
                isinstance(positions, Tensor)
                and hasattr(self, "_pe_base")
                and not foreign_code(self)
            )
            if not is_exact or positions.device.type not in DEVICES_WITH_FLOAT64:  # type: ignore[union-attr]
                return base.forward(self, *args, **kwargs)
            mode = _Float64Angles(positions)  # type: ignore[arg-type]
            with mode:
                tables = base.forward(self, *args, **kwargs)
            return mode.plain(tables)

        def apply(self: Any, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
            before = {name: (x, _casts(self, x)) for name, x in _frequencies(self)}
            base._apply(self, fn, *args, **kwargs)
            self._pe = []
            for name, (old, casts) in before.items():
                new = self._buffers[name]
                if new.dtype in _HALVES and old.dtype not in _HALVES:
                    self._buffers[name] = old.to(new.device, torch.float32)
                if casts or new.dtype in _HALVES:
                    dtype = fn(old.new_empty(0, dtype=casts[-1])).dtype if casts else new.dtype
                    self._pe.append((self._buffers[name], (*dict.fromkeys(casts), dtype)))
            return self

        return {"forward": forward, "_apply": apply}

    def enter(self, module: Any) -> None:
        """Undoes an earlier cast, if a new module of the same config shows that there was one."""
        module._pe, new = [], None
        for name, buffer in _frequencies(module):
            casts: tuple[torch.dtype, ...] = (buffer.dtype,) if buffer.dtype in _HALVES else ()
            values = buffer.float() if casts else buffer
            if not buffer.is_meta and (casts or _fits_16_bits(buffer)):
                new = _new_buffers(module) if new is None else new
                exact = new.get(name, values).to(values)
                for half in _HALVES:
                    if torch.equal(exact.to(half).to(buffer.dtype), buffer) and name in new:
                        casts, values = (half, buffer.dtype), exact
            if casts:
                module._buffers[name] = values
                module._pe.append((values, casts))

    def leave(self, module: Any) -> None:
        for name, buffer in _frequencies(module):
            for dtype in _casts(module, buffer):
                module._buffers[name] = module._buffers[name].to(dtype)


def _casts(module: Any, buffer: Tensor) -> tuple[torch.dtype, ...]:
    return next((casts for each, casts in module._pe if each is buffer), ())


def _fits_16_bits(x: Tensor) -> bool:
    return any(torch.equal(x.to(half).to(x.dtype), x) for half in _HALVES)


def _new_buffers(module: Any) -> dict[str, Tensor]:
    with contextlib.suppress(AttributeError, TypeError, KeyError), torch.device("cpu"):
        return dict(module._pe_base(module.config).named_buffers())
    return {}
