"""Turns the structs of ``core/interface.py`` into the bytes that C reads."""

import functools
import struct
from collections.abc import Callable
from typing import Any

from torch import Tensor

from pe_kernels.backends.binding import Binding
from pe_kernels.core import interface
from pe_kernels.core.interface import Address, Constant, Input, Output

_CODES: dict[Any, str] = {int: "q", float: "d"}
_CODES |= dict.fromkeys((Address, Input, Output, Constant), "P")


@functools.cache
def codes(annotation: Any) -> str:
    """The format of a type, in the ``struct`` module's terms."""
    if found := interface.array(annotation):
        return codes(found[0]) * found[1]
    return _CODES.get(annotation) or "".join(map(codes, interface.members(annotation).values()))


def pack(value: Any, annotation: Any = None) -> bytes:
    """Any struct. An array is filled up with zeros."""
    annotation = annotation or type(value)
    if annotation in _CODES:
        return struct.pack(_CODES[annotation], value)
    if interface.array(annotation):
        return b"".join(map(pack, value)).ljust(struct.calcsize(codes(annotation)), b"\0")
    return b"".join(map(pack, value, interface.members(annotation).values()))


def flat_packer(annotation: Any) -> Callable[..., bytes]:
    """Quicker than ``pack``. It takes the numbers of a struct, in order."""
    return struct.Struct(codes(annotation)).pack


def buffer_packer(binding: Binding) -> Callable[[Any, list[Tensor]], bytes]:
    """From a call and its outputs to the kernel's buffers."""
    return binding.addresses(flat_packer(binding.kernel.buffers))
