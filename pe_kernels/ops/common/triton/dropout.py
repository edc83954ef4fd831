"""Dropout's mask, which ``ops/common/dropout.py`` defines."""

import triton.language as tl

from pe_kernels.ops.common.triton import kernels


@kernels.jit
def index_of_token(token: tl.tensor, numbers: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """That of its first element. ``token`` is its place in the output's memory, and must exist."""
    if numbers is not None:
        token = tl.load(numbers + token)
    return token.to(tl.int64) * WIDTH


@kernels.jit
def index_at(
    offset: tl.tensor, live: tl.tensor, numbers: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """That of the first element of the row at ``offset`` in the output."""
    if numbers is not None:
        offset = index_of_token(tl.where(live, offset // WIDTH, 0), numbers, WIDTH)
    return offset


@kernels.jit
def _words(seed: tl.tensor, index: tl.tensor) -> tl.tuple:
    counter = index.to(tl.uint64) >> 3
    low, high = counter.to(tl.uint32), (counter >> 32).to(tl.uint32)
    return tl.philox(seed, low, high, tl.zeros_like(low), tl.zeros_like(low))


@kernels.jit
def _factors(bits: tl.tensor, options: tl.tuple) -> tl.tensor:
    return tl.where(bits.to(tl.int32) >= options.threshold.to(tl.int32), options.factor, 0.0)


@kernels.jit
def of_elements(seed: tl.tensor, index: tl.tensor, options: tl.tuple) -> tl.tensor:
    """What multiplies each of any elements. It runs the generator for every one."""
    a, b, c, d = _words(seed, index)
    is_odd = (index & 2) != 0
    word = tl.where((index & 4) != 0, tl.where(is_odd, d, c), tl.where(is_odd, b, a))
    return _factors(tl.where((index & 1) != 0, word >> 16, word & 0xFFFF), options)


@kernels.jit
def of_rows(
    seed: tl.tensor, first: tl.tensor, options: tl.tuple, BLOCK: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """The same for ``BLOCK`` channels from each of a column of indices, in rows of ``WIDTH``."""
    if WIDTH % 8 == 0 and BLOCK % 8 == 0:
        a, b, c, d = _words(seed, first + 8 * tl.arange(0, BLOCK // 8)[None, :])
        words = tl.join(tl.join(a, c), tl.join(b, d))
        bits = tl.reshape(tl.join(words & 0xFFFF, words >> 16), (first.shape[0], BLOCK))
        factors = _factors(bits, options)
    else:
        factors = of_elements(seed, first + tl.arange(0, BLOCK)[None, :], options)
    return factors
