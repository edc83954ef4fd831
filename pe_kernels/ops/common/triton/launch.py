"""Launches Triton's kernels for the C++ ops.

A *plan* is a function from one of the structs of ``interface.py`` to the launches that serve it.
That is slow, so ``Launcher`` keeps its results, and a repeated call only fills in its addresses.
"""

import ctypes
import functools
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from triton.runtime import driver

from pe_kernels.core.private import Function
from pe_kernels.ops.common.triton.interface import DTYPES, Variable

WARPS = 4  # tuned on an H100
USES_PTX = torch.version.hip is None  # whether kernels may hold NVIDIA's assembly

# debug compiles the device asserts in; the angle's product is meant to overflow. Kernels fuse a
# multiply and an add only where they say so, which gives the same bits in every config.
_OPTIONS = {"debug": True, "sanitize_overflow": False, "enable_fp_fusion": False}
_ANY_INTEGER = 2**40 + 1  # Triton assumes nothing about this value, except that it is an int64
_ALIGNMENT = 16  # of a pointer, which Triton compiles for

_compiled: dict[tuple[object, ...], Any] = {}


def called_from_cpp(function: Function) -> Function:
    """Dynamo would try to compile it, where it has given up on the frame that called the op."""
    disabled: Function = torch.compiler.disable(function)
    return disabled


class Slot:
    """An argument that each call fills in: a pointer to ``dtype``, or without one an integer.

    A plan never sees the value of a ``Variable``. Unless that is null, it sees a *tag*, which has
    the alignment of the value and says which variable it is.
    """

    __slots__ = ("dtype", "tag")

    def __init__(self, tag: int, dtype: torch.dtype | None) -> None:
        self.tag, self.dtype = tag, dtype

    def data_ptr(self) -> int:
        """With this and ``dtype``, Triton takes it for a tensor."""
        return self.tag


def pointer(tag: int | None, element_type: int) -> Slot | None:
    return None if tag is None else Slot(tag, DTYPES[element_type])


def integer(tag: int | None) -> Slot | int:
    return 0 if tag is None else Slot(tag, None)


class Launch(NamedTuple):
    """``kernel(*arguments, *constants)``. A plain tuple may hold slots, and a named one not."""

    kernel: Any
    programs: int
    arguments: Sequence[object]
    constants: Sequence[object]
    warps: int = WARPS


def load(launch: Launch) -> Callable[..., None]:
    """Compiles for the current device. The result takes the arguments, constants and ``stream``."""
    # Triton's own lookup takes as long as a whole plan, and each new length needs one.
    types = map(_compiled_for, launch.arguments)
    key = (
        driver.active.get_current_device(),
        launch.kernel,
        launch.warps,
        *launch.constants,
        *types,
    )
    grid = (launch.programs, 1, 1)
    if (compiled := _compiled.get(key)) is None:
        # Triton would compile again for an integer that is 1, is a multiple of 16 or passes 32
        # bits, and cannot be told not to for one inside a tuple. So it gets placeholders.
        placeholders = map(_placeholder, launch.arguments)
        compiled = _compiled[key] = launch.kernel.warmup(
            *placeholders, *launch.constants, grid=grid, num_warps=launch.warps, **_OPTIONS
        )
    run: Callable[..., None] = compiled[grid]
    return run


def _compiled_for(value: Any) -> object:
    if type(value) is tuple:
        return tuple(map(_compiled_for, value))
    return (value.dtype, value.tag % _ALIGNMENT) if type(value) is Slot else type(value)


def _placeholder(value: Any) -> object:
    if type(value) is tuple:
        return tuple(map(_placeholder, value))
    if isinstance(value, tuple):
        named_tuple: Any = type(value)
        return named_tuple._make([_ANY_INTEGER if type(each) is int else each for each in value])
    is_integer = type(value) is int or (type(value) is Slot and value.dtype is None)
    return _ANY_INTEGER if is_integer else value


def _index(slot: Slot) -> int:
    """Among the variables of its struct."""
    return slot.tag // _ALIGNMENT - 1


class _Loaded:
    def __init__(self, launch: Launch) -> None:
        self.run = load(launch)
        self.arguments = [*launch.arguments, *launch.constants]
        self.slots = [
            (place, _index(each))
            for place, each in enumerate(launch.arguments)
            if type(each) is Slot
        ]
        self.tuples = [
            (place, list(map(_index, each)))
            for place, each in enumerate(launch.arguments)
            if type(each) is tuple and each and type(each[0]) is Slot
        ]

    def __call__(self, variables: Sequence[int], stream: int) -> None:
        arguments = self.arguments.copy()
        for place, index in self.slots:
            arguments[place] = variables[index]
        for place, indices in self.tuples:
            arguments[place] = tuple([variables[index] for index in indices])
        self.run(*arguments, stream=stream)


class Launcher:
    """Called with the bytes of a struct and a stream, it makes the launches of ``plan``."""

    def __init__(
        self, kind: type[ctypes.Structure], plan: Callable[[Any], Iterable[Launch]]
    ) -> None:
        self._kind, self._plan = kind, plan
        self._variables, self._numbers = _readers(kind)
        self.cache = functools.lru_cache(maxsize=1024)(self._load)

    @called_from_cpp
    def __call__(self, data: bytes, stream: int) -> None:
        variables = self._variables.unpack(data)
        # 0 is null, 1 is aligned, and 2 is not.
        alignments = bytes([each and 1 + (each % _ALIGNMENT != 0) for each in variables])
        device = driver.active.get_current_device()
        for loaded in self.cache(device, self._numbers.unpack(data), alignments):
            loaded(variables, stream)

    def _load(self, device: int, numbers: tuple[bytes, ...], alignments: bytes) -> list[_Loaded]:
        tags = [each and n * _ALIGNMENT + each - 1 for n, each in enumerate(alignments, 1)]
        # Each packs zeros into the bytes of the other.
        parts = self._numbers.pack(*numbers), self._variables.pack(*tags)
        merged = int.from_bytes(parts[0], "big") | int.from_bytes(parts[1], "big")
        call = self._kind.from_buffer_copy(merged.to_bytes(self._numbers.size, "big"))
        return [_Loaded(each) for each in self._plan(call)]


def _readers(kind: type[ctypes.Structure]) -> tuple[struct.Struct, struct.Struct]:
    """One reads the variables of a struct, and the other its runs of bytes that hold numbers."""
    roles = ["padding"] * ctypes.sizeof(kind)
    for start, field in _scalars(kind, 0):
        size = ctypes.sizeof(field)
        roles[start : start + size] = ["variable" if field is Variable else "number"] * size
    runs = [(role, len(list(each))) for role, each in itertools.groupby(roles)]
    variables = (f"{size // 8}q" if role == "variable" else f"{size}x" for role, size in runs)
    numbers = (f"{size}s" if role == "number" else f"{size}x" for role, size in runs)
    return struct.Struct("".join(variables)), struct.Struct("".join(numbers))


def _scalars(kind: Any, start: int) -> Iterator[tuple[int, Any]]:
    """The offset and the type of each."""
    if issubclass(kind, ctypes.Structure):
        for name, field, *_ in kind._fields_:
            yield from _scalars(field, start + getattr(kind, name).offset)
    elif issubclass(kind, ctypes.Array):
        element: Any = kind._type_
        for offset in range(0, ctypes.sizeof(kind), ctypes.sizeof(element)):
            yield from _scalars(element, start + offset)
    else:
        yield start, kind
