"""Launches a Triton kernel, and the arithmetic that chooses its tiles."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# Tuned on an H100.
WARPS = 4
BLOCK_BYTES = 2048  # of one row: 16 for each thread
TILE_BYTES = 4096
MAX_TILES_PER_PROGRAM = 8
BUSY_PROGRAMS = 2048  # programs take fewer tiles until there are about this many, to fill a GPU

USES_PTX = torch.version.hip is None  # whether kernels may hold NVIDIA's assembly

# debug compiles the device asserts in; the angle's product is meant to overflow. Kernels fuse a
# multiply and an add only where they say so, which gives the same bits in every config.
_OPTIONS = {"debug": True, "sanitize_overflow": False, "enable_fp_fusion": False}
_ANY_INTEGER = 2**40 + 1  # Triton assumes nothing about this value, except that it is an int64


def launch(
    kernel: Any,
    programs: int,
    arguments: Sequence[object],
    constants: Sequence[object],
    warps: int = WARPS,
) -> None:
    """Runs ``kernel(*arguments, *constants)`` on the device of its first tensor.

    Triton would compile again for an integer that is 1, is a multiple of 16 or passes 32 bits, and
    cannot be told not to for one inside a tuple. So we look the kernel up with placeholders.
    """
    grid, first = (programs, 1, 1), next(x for x in arguments if isinstance(x, Tensor))
    with torch.cuda.device(first.device) if first.is_cuda else contextlib.nullcontext():
        placeholders = map(_placeholder, arguments)
        compiled = kernel.warmup(*placeholders, *constants, grid=grid, num_warps=warps, **_OPTIONS)
        (compiled or kernel)[grid](*arguments, *constants)  # the interpreter compiles nothing


def _placeholder(value: object) -> object:
    if isinstance(value, tuple):
        named_tuple: Any = type(value)
        return named_tuple(*[_ANY_INTEGER if isinstance(each, int) else each for each in value])
    return _ANY_INTEGER if isinstance(value, int) else value


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(minimum: int) -> int:
    return 1 << (minimum - 1).bit_length()


def choose_tiles_per_program(programs: int, limit: int) -> int:
    """``programs`` is the number of programs that the call would have if each took one tile."""
    return 1 << max(1, min(limit, programs // BUSY_PROGRAMS)).bit_length() - 1


def choose_block_size(size: int, limit: int) -> int:
    """The power of two that covers ``size`` in blocks, if it can with at most an eighth idle."""
    block = min(limit, power_of_two(size))
    while block > limit // 4 and -size % block > size // 8:
        block //= 2
    return block
