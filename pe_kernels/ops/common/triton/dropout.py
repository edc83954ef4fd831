"""Dropout's mask, which ``ops/common/dropout.py`` defines."""

from typing import NamedTuple

import triton.language as tl

from pe_kernels.ops.common.triton import kernels
from pe_kernels.ops.common.triton.interface import INT64, Buffers, Geometry
from pe_kernels.ops.common.triton.launch import pointer


class DropoutOptions(NamedTuple):
    threshold: int
    factor: float  # of an element that is kept


def arguments(g: Geometry, io: Buffers) -> tuple[object, ...]:
    """A kernel's ``seed``, ``token_numbers`` and ``dropout_options``."""
    options = DropoutOptions(threshold=g.drop_below, factor=g.kept_factor)
    return pointer(io.seed, INT64), pointer(io.token_numbers, INT64), options


@kernels.jit
def token_element_index(
    token: tl.tensor, token_numbers: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """The index in the mask of a token's first element.

    ``token`` counts tokens in the output's memory order, and must be in bounds.
    """
    if token_numbers is not None:
        token = tl.load(token_numbers + token)
    return token.to(tl.int64) * WIDTH


@kernels.jit
def row_element_index(
    offset: tl.tensor, row_mask: tl.tensor, token_numbers: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """The index in the mask of the first element of the row at ``offset`` in the output."""
    if token_numbers is not None:
        offset = token_element_index(tl.where(row_mask, offset // WIDTH, 0), token_numbers, WIDTH)
    return offset


@kernels.jit
def _random_words(seed: tl.tensor, index: tl.tensor) -> tl.tuple:
    counter = index.to(tl.uint64) >> 3
    low, high = counter.to(tl.uint32), (counter >> 32).to(tl.uint32)
    return tl.philox(seed, low, high, tl.zeros_like(low), tl.zeros_like(low))


@kernels.jit
def _factors(bits: tl.tensor, options: tl.tuple) -> tl.tensor:
    return tl.where(bits.to(tl.int32) >= options.threshold.to(tl.int32), options.factor, 0.0)


@kernels.jit
def element_factors(seed: tl.tensor, index: tl.tensor, options: tl.tuple) -> tl.tensor:
    """Dropout's multiplier for arbitrary elements. It runs Philox once for each element."""
    a, b, c, d = _random_words(seed, index)
    is_odd = (index & 2) != 0
    word = tl.where((index & 4) != 0, tl.where(is_odd, d, c), tl.where(is_odd, b, a))
    return _factors(tl.where((index & 1) != 0, word >> 16, word & 0xFFFF), options)


@kernels.jit
def row_factors(
    seed: tl.tensor,
    first_index: tl.tensor,
    options: tl.tuple,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Dropout's multipliers for ``BLOCK`` adjacent channels of rows that have ``WIDTH``.

    ``first_index`` is a column that holds the index of the first such element in each row.
    """
    if WIDTH % 8 == 0 and BLOCK % 8 == 0:
        a, b, c, d = _random_words(seed, first_index + 8 * tl.arange(0, BLOCK // 8)[None, :])
        words = tl.join(tl.join(a, c), tl.join(b, d))
        bits = tl.reshape(tl.join(words & 0xFFFF, words >> 16), (first_index.shape[0], BLOCK))
        factors = _factors(bits, options)
    else:
        factors = element_factors(seed, first_index + tl.arange(0, BLOCK)[None, :], options)
    return factors
