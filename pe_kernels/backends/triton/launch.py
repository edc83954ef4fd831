"""What the launchers of the Triton kernels share."""

from collections.abc import Callable, Hashable
from typing import Any

from pe_kernels.core.interface import Type

# Tuned on an H100.
WARPS = 4
BLOCK_BYTES = 2048  # of one row: 16 for each thread
TILE_BYTES = 4096
MAX_WALK = 8
BUSY_PROGRAMS = 2048  # walks shorten until there are about this many, to fill a large GPU

# debug compiles the device asserts in; the angle's product is meant to overflow. Kernels fuse a
# multiply and an add only where they say so, which gives the same bits in every variant.
_OPTIONS = {"debug": True, "sanitize_overflow": False, "enable_fp_fusion": False}
_ANY_INTEGER = 2**40 + 1  # Triton knows nothing of it, but that it takes 64 bits


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def element_size(element_type: int) -> int:
    return 4 if element_type == Type.FLOAT32 else 2


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def walk_for(programs: int, longest: int) -> int:
    """For a call that would have ``programs`` programs if none of them walked."""
    return 1 << max(1, min(longest, programs // BUSY_PROGRAMS)).bit_length() - 1


def block_for(size: int, limit: int) -> int:
    """The power of two that covers ``size`` in blocks, if it can with at most an eighth idle."""
    block = min(limit, power_of_two(size))
    while block > limit // 4 and -size % block > size // 8:
        block //= 2
    return block


def _unknown(value: Any) -> Any:
    if isinstance(value, tuple):
        return type(value)(*map(_unknown, value))
    return _ANY_INTEGER if isinstance(value, int) else value


class Variants:
    """The compiled forms of one kernel for one plan, whose dtypes are fixed.

    Triton would compile again for an integer that is 1, is a multiple of 16 or passes 32 bits, and
    cannot be told not to for one inside a tuple. So it compiles with a stand-in for each.
    """

    def __init__(self, kernel: Any, ptx: bool) -> None:
        self._kernel, self._ptx = kernel, ptx
        self._compiled: dict[Hashable, Any] = {}

    def launch(
        self, programs: int, constants: tuple[Any, ...], warps: int = WARPS
    ) -> Callable[..., None]:
        """A function of the rows, whose alignment matters, and then of the other arguments.

        The kernel takes those, in that order, and then ``constants``.
        """
        grid, runners = (programs, 1, 1), dict[tuple[bool, ...], Any]()
        # For AMD, Triton also compiles by the size of a tensor, so it has to look for itself.
        compiled = self._compiled.setdefault((constants, warps), {}) if self._ptx else {}

        def run(rows: tuple[Any, ...], *others: Any) -> None:
            aligned = tuple([x is None or x.data_ptr() % 16 == 0 for x in rows])
            if aligned not in runners:
                if aligned not in compiled:
                    arguments = (*rows, *map(_unknown, others), *constants)
                    compiled[aligned] = self._kernel.warmup(
                        *arguments, grid=grid, num_warps=warps, **_OPTIONS
                    )
                runners[aligned] = (compiled[aligned] or self._kernel)[grid]  # or interpreted
            runners[aligned](*rows, *others, *constants)

        return run
