"""A whole input layer. A program holds the sums of a tile of tokens.

With a norm a tile has whole rows. In backward a program loops over a chunk of tokens, and keeps its
share of the gradients of the weight and the bias. The mean is corrected by that of what it leaves.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl

from pe_kernels.ops.add.triton import load_sinusoid, position_row_of
from pe_kernels.ops.common.triton import dropout, kernels
from pe_kernels.ops.common.triton.blocks import ceil_div, choose_block_size, power_of_two
from pe_kernels.ops.common.triton.interface import FLOAT32, EmbedSum
from pe_kernels.ops.common.triton.kernels import KernelConfig, Positions
from pe_kernels.ops.common.triton.launch import WARPS, Launch, pointer
from pe_kernels.ops.embed_sum.schema import IDS

_TILE = 1024  # elements: 8 for each thread
_BAD_ID = tl.constexpr(tuple(f"{name} must be rows of the table" for name in IDS))
_SMALLEST_SQUARE = tl.constexpr(2.0**-126)


class _Strides(NamedTuple):
    """Along the tokens' dims. Those between rows of channels count in units of ``align``."""

    outer: int
    middle: int
    inner: int
    rows: int = 0  # of a table
    row_stride: int = 0


class _Sizes(NamedTuple):
    tokens: int
    middle: int
    inner: int
    in_chunk: int
    table_rows: int
    table_stride: int


@dataclass(frozen=True)
class _Layer:
    block: int  # channels of a tile
    has_norm: bool
    center: bool
    seq_dim: int
    batch_dim: int
    lookups: tuple[int, ...]  # of each term, its place among the lookups, or -1


def plan_embed_sum(a: EmbedSum) -> list[Launch]:
    g, io, terms, tokens = a.g, a.io, a.terms[: a.count], math.prod(a.sizes)
    between_rows = [x for term in terms for x in ([term.row_stride] if term.ids else term.strides)]
    align = math.gcd(8, g.table_stride, *a.grad_strides, *between_rows)
    strides = [
        _Strides(*x.strides, rows=x.rows, row_stride=x.row_stride // align)  # type: ignore[misc]
        if x.ids
        else _Strides(*(each // align for each in x.strides))
        for x in terms
    ]
    lookups = [n for n, term in enumerate(terms) if term.ids]
    layer = _Layer(
        block=power_of_two(g.width) if a.has_norm else choose_block_size(g.width, _TILE),
        has_norm=a.has_norm,
        center=a.center,
        seq_dim=a.seq_dim,
        batch_dim=a.batch_dim,
        lookups=tuple(lookups.index(n) if n in lookups else -1 for n in range(a.count)),
    )
    config = KernelConfig.of(g, align, tokens=min(max(_TILE // layer.block, 1), 64))
    in_chunk = ceil_div(tokens, a.chunks) if a.grad else config.tokens
    arguments = (
        tuple(pointer(x.data, x.type) for x in terms),
        tuple(pointer(terms[n].ids, terms[n].id_type) for n in lookups) or None,
        tuple(strides),
        *(pointer(io.table, g.table_type), *Positions.of(g, io), g.ramp_length),
        *(*dropout.arguments(g, io), g.scale, pointer(io.scales, FLOAT32)),
        *(pointer(a.weight, a.weight_type), pointer(a.bias, a.bias_type), a.eps),
        *(pointer(a.grad, a.grad_type), _Strides(*(each // align for each in a.grad_strides))),
        *(pointer(a.partials, FLOAT32), pointer(io.out[0], g.type)),
        _Sizes(tokens, a.sizes[1], a.sizes[2], in_chunk, g.table_rows, g.table_stride // align),
    )
    programs = (a.chunks or ceil_div(tokens, in_chunk)) * ceil_div(g.width, layer.block)
    warps = min(WARPS * ceil_div(layer.block, _TILE), 16)
    return [Launch(embed_sum, programs, arguments, (config, layer), warps)]


@kernels.jit
def _offset(index: tl.tuple, strides: tl.tuple) -> tl.tensor:
    return index[0] * strides.outer + index[1] * strides.middle + index[2] * strides.inner


@kernels.jit
def _row(
    data: tl.tensor, ids: tl.tensor, strides: tl.tuple, index: tl.tuple, c: tl.tensor,
    row_mask: tl.tensor, N: tl.constexpr, CONFIG: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    at = _offset(index, strides)
    if ids is not None:
        row = tl.load(ids + at, row_mask, 0).to(tl.int64)
        valid = row.to(tl.uint64) < strides.rows.to(tl.uint64)
        tl.device_assert(valid, _BAD_ID.value[N])
        at, row_mask = row * strides.row_stride, row_mask & valid
    return tl.load(data + at * CONFIG.align + c, row_mask & (c < CONFIG.width), 0).to(tl.float32)


@kernels.jit
def _mean(x: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    return tl.div_rn(tl.sum(x, 1, keep_dims=True), tl.full((1, 1), CONFIG.width, tl.float32))


@kernels.jit
def _normalize(
    x: tl.tensor, mask: tl.tensor, eps: tl.tensor, CONFIG: tl.constexpr, LAYER: tl.constexpr
) -> tl.tuple:
    """With its factor. All outside ``mask`` is zero."""
    x = tl.where(mask, x, 0.0)
    if LAYER.center:
        x = tl.where(mask, x - _mean(x, CONFIG), 0.0)
        x = tl.where(mask, x - _mean(x, CONFIG), 0.0)
    square = _mean(x * x, CONFIG) + eps
    factor = tl.where(square < _SMALLEST_SQUARE, 0.0, tl.rsqrt(square))
    return x * factor, factor


@kernels.kernel
def embed_sum(
    terms: tl.tuple, all_ids: tl.tuple, strides: tl.tuple,
    table: tl.tensor, positions: tl.tensor, offsets: tl.tensor, freqs: tl.tensor,
    offset: tl.tensor, position_sizes: tl.tuple, ramp_length: tl.tensor,
    seed: tl.tensor, token_numbers: tl.tensor, dropout_options: tl.tuple,
    scale: tl.tensor, scales: tl.tensor, weight: tl.tensor, bias: tl.tensor, eps: tl.tensor,
    grad: tl.tensor, grad_strides: tl.tuple, partials: tl.tensor, out: tl.tensor, sizes: tl.tuple,
    CONFIG: tl.constexpr, LAYER: tl.constexpr,
) -> None:  # fmt: skip
    if scales is not None:
        scale = tl.load(scales)
    BLOCK: tl.constexpr = LAYER.block
    WIDTH: tl.constexpr = CONFIG.width
    TOKENS: tl.constexpr = CONFIG.tokens
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    chunk, channel = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS * BLOCK
    c = channel + tl.arange(0, BLOCK)[None, :]
    channel_mask = c < WIDTH
    sinusoid = (
        load_sinusoid(freqs + c, channel_mask, CONFIG)
        if CONFIG.kind == kernels.SINUSOIDAL
        else None
    )
    learned = (table, sizes.table_rows, sizes.table_stride * CONFIG.align)
    w = 1.0 if weight is None else tl.load(weight + c, channel_mask, 0).to(tl.float32)
    weight_sums = tl.zeros((TOKENS, BLOCK), tl.float32)
    bias_sums = tl.zeros((TOKENS, BLOCK), tl.float32)

    first = chunk * sizes.in_chunk
    count = tl.minimum(sizes.in_chunk, sizes.tokens - first)
    for step in range(0, 1 if grad is None else count.to(tl.int32), TOKENS):
        own = step + tl.arange(0, TOKENS)[:, None]
        t, row_mask = first + own, own < count
        mask, rest = row_mask & channel_mask, t // sizes.inner
        index = (rest // sizes.middle, rest % sizes.middle, t % sizes.inner)
        for n in tl.static_range(len(terms)):
            ids = None if LAYER.lookups[n] < 0 else all_ids[LAYER.lookups[n]]
            row = _row(terms[n], ids, strides[n], index, c, row_mask, n, CONFIG)
            if n == 0:
                x = row * scale
            else:
                x += row
        if CONFIG.kind != kernels.NONE:
            b = 0 if LAYER.batch_dim < 0 else index[LAYER.batch_dim]
            x += position_row_of(
                (b, positions, offsets, offset, position_sizes), index[LAYER.seq_dim], row_mask,
                c, channel_mask, sinusoid, learned, ramp_length, CONFIG,
            )  # fmt: skip
        if LAYER.has_norm:
            x, factor = _normalize(x, mask, eps, CONFIG, LAYER)
        if seed is not None:
            at = dropout.row_element_index(t * WIDTH, row_mask, token_numbers, WIDTH) + channel
            kept = dropout.row_factors(tl.load(seed), at, dropout_options, BLOCK, WIDTH)
        else:
            kept = 1.0
        if grad is None:
            y = x * w
            if bias is not None:
                y += tl.load(bias + c, channel_mask, 0).to(tl.float32)
            y *= kept
        else:
            own_grad = _row(grad, None, grad_strides, index, c, row_mask, 0, CONFIG) * kept
            weight_sums += own_grad * x
            bias_sums += own_grad
            own_grad *= w
            y = own_grad - x * _mean(own_grad * x, CONFIG)
            if LAYER.center:
                y -= _mean(own_grad, CONFIG)
            y *= factor
        tl.store(out + t * WIDTH + c, y.to(out.dtype.element_ty), mask)
    if grad is not None:
        own_partials = partials + chunk * (2 * WIDTH) + c
        tl.store(own_partials, tl.sum(weight_sums, 0, keep_dims=True), channel_mask)
        tl.store(own_partials + WIDTH, tl.sum(bias_sums, 0, keep_dims=True), channel_mask)
