"""The norm and rotation of q and k in one launch, or their gradients.

A program holds whole rows, as a tile for each segment. Where each head has its own mean, a tile's
rows are positions, and the program computes their cosines and sines once and loops over heads.
Where heads share a mean or have weights of their own, the rows are one token's heads.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl

from pe_kernels.ops.common.triton import kernels
from pe_kernels.ops.common.triton.kernels import COPY, INTERLEAVED
from pe_kernels.ops.rope.triton import angles

SMALLEST_SQUARE = tl.constexpr(2.0**-126)  # below it a mean square counts as zero


@dataclass(frozen=True)
class TileShape:
    """The shape of q's or k's tiles, which the kernel is compiled for."""

    rows: int  # in a tile
    rows_are_heads: bool
    across_heads: bool
    center: bool
    has_groups: bool  # of query heads, in a fused projection


class ProgramSplit(NamedTuple):
    """How the work items of q or of k are split among programs.

    Programs are numbered through (chunk, program_head). A chunk is ``rounds`` work items.
    """

    programs: int
    programs_per_chunk: int  # 1, unless each program keeps to one head
    rounds: int
    inv_count: float  # 1 / the number of channels in a mean


@kernels.jit
def _channels(BOXED_SEGMENT: tl.constexpr) -> tl.tuple:
    """The channels and the mask of a segment's first half, and then those of its second half."""
    SEGMENT: tl.constexpr = BOXED_SEGMENT.value
    if SEGMENT.layout == INTERLEAVED:  # the first holds the whole segment, and the second is empty
        c = tl.arange(0, 2 * SEGMENT.pairs)[None, :]
        channels = (SEGMENT.channel + c, c < SEGMENT.width, c, c < 0)
    else:  # a copied segment may have an odd width
        HALF: tl.constexpr = (SEGMENT.width + 1) // 2
        c = tl.arange(0, SEGMENT.pairs)[None, :]
        channels = (
            SEGMENT.channel + c,
            c < HALF,
            SEGMENT.channel + HALF + c,
            c < SEGMENT.width - HALF,
        )
    return channels


@kernels.jit
def _load(rows: tl.tensor, row_mask: tl.tensor, BOXED_SEGMENT: tl.constexpr) -> tl.tuple:
    """The first and the second channel of each pair of a segment, padded with zeros."""
    first, has_first, second, has_second = _channels(BOXED_SEGMENT)
    PAIRS: tl.constexpr = BOXED_SEGMENT.value.pairs
    u = tl.load(rows + first, row_mask & has_first, 0).to(tl.float32)
    if BOXED_SEGMENT.value.layout == INTERLEAVED:
        u, v = tl.split(tl.reshape(u, (u.shape[0], PAIRS, 2)))
    else:
        v = tl.load(rows + second, row_mask & has_second, 0).to(tl.float32)
    return u, v


@kernels.jit
def _store(
    rows: tl.tensor, row_mask: tl.tensor, u: tl.tensor, v: tl.tensor, BOXED_SEGMENT: tl.constexpr
) -> None:
    first, has_first, second, has_second = _channels(BOXED_SEGMENT)
    if BOXED_SEGMENT.value.layout == INTERLEAVED:
        u = tl.reshape(tl.join(u, v), (u.shape[0], 2 * u.shape[1]))
    else:
        tl.store(rows + second, v.to(rows.dtype.element_ty), row_mask & has_second)
    tl.store(rows + first, u.to(rows.dtype.element_ty), row_mask & has_first)


@kernels.jit
def _zeros(column: tl.tensor, BOXED_SEGMENT: tl.constexpr) -> tl.tensor:
    PAIRS: tl.constexpr = BOXED_SEGMENT.value.pairs
    return tl.zeros((column.shape[0], PAIRS), tl.float32)


@kernels.jit
def _sum_columns(x: tl.tensor) -> tl.tensor:
    """Adds neighbours pairwise. The order of ``tl.sum`` would vary with tile size and alignment."""
    for _ in tl.static_range(16):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    return x


@kernels.jit
def _sum_into_every_column(x: tl.tensor) -> tl.tensor:
    """The same sum, in the shape of ``x``."""
    ROWS: tl.constexpr = x.shape[0]
    COLUMNS: tl.constexpr = x.shape[1]
    for level in tl.static_range(16):
        if COLUMNS >> level > 1:
            pairs = tl.reshape(x, (ROWS, COLUMNS >> level + 1, 2, 1 << level))
            x = tl.reshape(tl.broadcast_to(tl.sum(pairs, 2, keep_dims=True), pairs.shape), x.shape)
    return x


@kernels.jit
def _terms(a: tl.tuple, b: tl.tuple, INDEX: tl.constexpr) -> tl.tensor:
    u, v = a[INDEX]
    return u + v if b is None else tl.fma(u, b[INDEX][0], v * b[INDEX][1])


@kernels.jit
def _mean(a: tl.tuple, b: tl.tuple, inv_count: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """The mean of ``a * b``, or of ``a``, over channels. Each has a (u, v) for every segment.

    Under LayerNorm, the compiler gives the layout of a mean to the rows. In that of a column, a
    thread holds whole rows, which for wide ones takes minutes to compile. So where it can, the mean
    is a scalar or has the rows' own shape.
    """
    ROWS: tl.constexpr = SHAPE.rows
    total = tl.zeros((ROWS, 1), tl.float32)
    for i in tl.static_range(len(a)):
        if SHAPE.center and len(a) == 1 and not SHAPE.across_heads:
            total += _sum_into_every_column(_terms(a, b, i))
        else:
            total += _sum_columns(_terms(a, b, i))
    if SHAPE.across_heads:
        total = tl.full((1, 1), tl.sum(_sum_columns(tl.reshape(total, (1, ROWS)))), tl.float32)
    return total * inv_count


@kernels.jit
def _subtract(
    values: tl.tuple, number: tl.tensor, row_mask: tl.tensor, SEGMENTS: tl.constexpr
) -> tl.tuple:
    """The padding stays zero."""
    result = ()  # type: tuple[tl.tuple, ...]
    for i in tl.static_range(len(SEGMENTS)):
        result += (_subtract_in_segment(values[i], number, row_mask, SEGMENTS[i]),)
    return result


@kernels.jit
def _subtract_in_segment(
    values: tl.tuple, number: tl.tensor, row_mask: tl.tensor, BOXED_SEGMENT: tl.constexpr
) -> tl.tuple:
    WIDTH: tl.constexpr = BOXED_SEGMENT.value.width
    pair = tl.arange(0, BOXED_SEGMENT.value.pairs)[None, :]
    u = tl.where(row_mask & (pair < (WIDTH + 1) // 2), values[0] - number, 0.0)
    return u, tl.where(row_mask & (pair < WIDTH // 2), values[1] - number, 0.0)


@kernels.jit
def _rotate_pairs(
    u: tl.tensor, v: tl.tensor, cos_sin: tl.tuple, BOXED_SEGMENT: tl.constexpr
) -> tl.tuple:
    if BOXED_SEGMENT.value.layout != COPY:
        u, v = angles.rotate_pairs(u, v, cos_sin)
    return u, v


@kernels.jit
def _segment_cos_sin(
    angle_args: tl.tuple, position_args: tl.tuple, tile: tl.tuple,
    SIGN: tl.constexpr, BOXED_SEGMENT: tl.constexpr, CONFIG: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    SEGMENT: tl.constexpr = BOXED_SEGMENT.value
    if SEGMENT.layout == COPY:
        cos_sin = tile  # unused
    else:
        pair = tl.arange(0, SEGMENT.pairs)[None, :]
        cos_sin = angles.cos_sin(
            angle_args, position_args, tile, pair, 1.0, SIGN, BOXED_SEGMENT, CONFIG
        )
    return cos_sin


@kernels.jit
def _norm_rotate_tensor(
    program: tl.tensor, pointers: tl.tuple, shared_args: tl.tuple, angle_args: tl.tuple,
    desc: tl.tuple, work_items: tl.tuple, split: tl.tuple,
    SHAPE: tl.constexpr, SEGMENTS: tl.constexpr, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    x, out, weight, bias, grad, partials, bias_partials, freq_partials = pointers
    positions, offsets, offset, sizes, eps, weight_offset = shared_args
    programs_per_chunk, rounds = split.programs_per_chunk.to(tl.int32), split.rounds.to(tl.int32)
    chunk, program_head = program // programs_per_chunk, (program % programs_per_chunk).to(tl.int64)
    row, zero_1x1 = tl.arange(0, SHAPE.rows)[:, None], tl.zeros((1, 1), tl.int64)
    heads = row.to(tl.int64) if SHAPE.rows_are_heads else zero_1x1 + program_head
    is_head = heads < desc.heads
    SIGN: tl.constexpr = 1.0 if grad is None else -1.0

    weights, biases = (), ()  # type: tuple[tl.tuple, ...], tuple[tl.tuple, ...]
    sums, bias_sums = (), ()  # type: tuple[tl.tensor, ...], tuple[tl.tensor, ...]
    for i in tl.static_range(len(SEGMENTS)):
        if weight is not None:
            u, v = _load(weight + heads * desc.weight_stride * CONFIG.align, is_head, SEGMENTS[i])
            weights += ((u + weight_offset, v + weight_offset),)
        if bias is not None:
            biases += (_load(bias + heads * desc.bias_stride * CONFIG.align, is_head, SEGMENTS[i]),)
        if partials is not None:
            sums += (_zeros(row, SEGMENTS[i]), _zeros(row, SEGMENTS[i]))
        if bias_partials is not None:
            bias_sums += (_zeros(row, SEGMENTS[i]), _zeros(row, SEGMENTS[i]))
    # With learned frequencies one segment rotates, and this is it.
    ROTATED: tl.constexpr = 1 if SEGMENTS[0].value.layout == COPY else 0
    freq_sums = ()  # type: tuple[tl.tensor, ...]
    if freq_partials is not None:
        for _axis in tl.static_range(tl.constexpr(CONFIG.axes)):
            freq_sums += (_zeros(row, SEGMENTS[ROTATED]),)

    for work_item in range(
        chunk * rounds, tl.minimum((chunk + 1) * rounds, work_items.total.to(tl.int32))
    ):
        b, step, head_group = kernels.locate_work_item(tl.cast(work_item, tl.int32), work_items)
        if SHAPE.rows_are_heads:
            s, h, count = zero_1x1 + step, heads, 1
        else:
            tiles_per_item = work_items.tiles_per_item.to(tl.int32)
            s, h = step * SHAPE.rows + row, program_head + head_group * tiles_per_item
            count = tl.minimum(tiles_per_item, desc.heads - h).to(tl.int32)
        is_token = s < desc.length
        row_mask = is_token & is_head
        position_args = (b, positions, offsets, offset, sizes)
        tile = (s, is_token, h, desc.heads)
        cos_sin = ()  # type: tl.tuple
        for i in tl.static_range(len(SEGMENTS)):
            cos_sin += (
                _segment_cos_sin(angle_args, position_args, tile, SIGN, SEGMENTS[i], CONFIG),
            )
        in_offset, out_offset = kernels.row_offsets(desc, b, s, h)
        if SHAPE.has_groups:  # a key and a value follow each
            in_offset += h // desc.group * 2 * desc.in_head
            if grad is not None:
                out_offset += h // desc.group * 2 * desc.out_head
        grad_offset = b * desc.grad_batch + s * desc.grad_seq + h * desc.grad_head
        if freq_partials is not None:
            angle_grads = _zeros(row, SEGMENTS[ROTATED])

        for _ in range(count):
            values, out_grads = (), ()  # type: tuple[tl.tuple, ...], tuple[tl.tuple, ...]
            for i in tl.static_range(len(SEGMENTS)):
                if x is not None:
                    values += (_load(x + in_offset * CONFIG.align, row_mask, SEGMENTS[i]),)
                if grad is not None:  # load now: the compiler moves no load above a mean's barriers
                    out_grads += (_load(grad + grad_offset * CONFIG.align, row_mask, SEGMENTS[i]),)
            if SHAPE.center:
                # This difference is exact where the mean is large, so its rounding does no harm.
                at = b * desc.in_batch + s * desc.in_seq if SHAPE.across_heads else in_offset
                is_there = is_token if SHAPE.across_heads else row_mask
                shift = tl.load(x + at * CONFIG.align, is_there, 0).to(tl.float32)
                values = _subtract(values, shift, row_mask, SEGMENTS)
                values = _subtract(
                    values, _mean(values, None, split.inv_count, SHAPE), row_mask, SEGMENTS
                )
            if eps is None:
                inv_rms = None
            else:
                mean_square = _mean(values, values, split.inv_count, SHAPE) + eps
                inv_rms = tl.where(mean_square < SMALLEST_SQUARE, 0.0, tl.rsqrt(mean_square))
            if grad is None:
                kernels.barrier_if_in_place(CONFIG)
                out_rows = out + out_offset * CONFIG.align
                for i in tl.static_range(len(SEGMENTS)):
                    first, second = _normed(values, inv_rms, weights, biases, i)
                    first, second = _rotate_pairs(first, second, cos_sin[i], SEGMENTS[i])
                    _store(out_rows, row_mask, first, second, SEGMENTS[i])
            else:
                grads = ()  # type: tuple[tl.tuple, ...]
                for i in tl.static_range(len(SEGMENTS)):
                    grads += (
                        _rotate_pairs(out_grads[i][0], out_grads[i][1], cos_sin[i], SEGMENTS[i]),
                    )
                if partials is not None:
                    sums = _add_products(sums, grads, values, inv_rms)
                if bias_partials is not None:
                    bias_sums = _add(bias_sums, grads)
                if freq_partials is not None:
                    normed = _normed(values, inv_rms, weights, biases, ROTATED)
                    angle_grads += tl.fma(
                        normed[0], grads[ROTATED][1], normed[1] * grads[ROTATED][0] * -1.0
                    )
                if out is not None:
                    out_args = (out + out_offset * CONFIG.align, row_mask, split.inv_count)
                    _input_gradient(values, inv_rms, weights, grads, out_args, SHAPE, SEGMENTS)
                grad_offset += desc.grad_head
            in_offset += desc.in_head
            out_offset += desc.out_head
        if freq_partials is not None:
            freq_sums = _add_by_axis(freq_sums, angle_grads, position_args, s, is_token, CONFIG)

    own = chunk * desc.heads + heads if SHAPE.rows_are_heads else zero_1x1 + program
    if freq_partials is not None:
        _store_by_axis(freq_partials, own, is_head, freq_sums, SHAPE, SEGMENTS[ROTATED])
    if partials is not None:
        _store_sums(partials + own * CONFIG.width, is_head, sums, SHAPE, SEGMENTS)
    if bias_partials is not None:
        _store_sums(bias_partials + own * CONFIG.width, is_head, bias_sums, SHAPE, SEGMENTS)


@kernels.jit
def _store_sums(
    rows: tl.tensor,
    row_mask: tl.tensor,
    sums: tl.tuple,
    SHAPE: tl.constexpr,
    SEGMENTS: tl.constexpr,
) -> None:
    for i in tl.static_range(len(SEGMENTS)):
        u, v = sums[2 * i], sums[2 * i + 1]
        if not SHAPE.rows_are_heads:
            u, v = tl.sum(u, 0, keep_dims=True), tl.sum(v, 0, keep_dims=True)
        _store(rows, row_mask, u, v, SEGMENTS[i])


@kernels.jit
def _normed(
    values: tl.tuple, inv_rms: tl.tensor, weights: tl.tuple, biases: tl.tuple, INDEX: tl.constexpr
) -> tl.tuple:
    """What goes into the rotation, of one segment."""
    u, v = values[INDEX]
    if inv_rms is not None:
        u, v = u * inv_rms, v * inv_rms
    if len(weights) > 0:
        u, v = u * weights[INDEX][0], v * weights[INDEX][1]
    if len(biases) > 0:
        u, v = u + biases[INDEX][0], v + biases[INDEX][1]
    return u, v


@kernels.jit
def _add(sums: tl.tuple, grads: tl.tuple) -> tl.tuple:
    added = ()  # type: tuple[tl.tensor, ...]
    for i in tl.static_range(len(grads)):
        added += (sums[2 * i] + grads[i][0], sums[2 * i + 1] + grads[i][1])
    return added


@kernels.jit
def _add_products(
    sums: tl.tuple, grads: tl.tuple, values: tl.tuple, inv_rms: tl.tensor
) -> tl.tuple:
    added = ()  # type: tuple[tl.tensor, ...]
    for i in tl.static_range(len(grads)):
        for n in tl.static_range(2):
            added += (tl.fma(grads[i][n], values[i][n] * inv_rms, sums[2 * i + n]),)
    return added


@kernels.jit
def _add_by_axis(
    sums: tl.tuple, angle_grads: tl.tensor, position_args: tl.tuple, s: tl.tensor,
    is_token: tl.tensor, CONFIG: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A frequency's gradient is the sum of its angle's gradient times the position."""
    added = ()  # type: tuple[tl.tensor, ...]
    for axis in tl.static_range(len(sums)):
        whole, fraction, _ = kernels.read_position(position_args, s, is_token, axis, CONFIG)
        added += (tl.fma(angle_grads, whole.to(tl.float32) + fraction, sums[axis]),)
    return added


@kernels.jit
def _store_by_axis(
    partials: tl.tensor, rows: tl.tensor, row_mask: tl.tensor, sums: tl.tuple,
    SHAPE: tl.constexpr, BOXED_SEGMENT: tl.constexpr,
) -> None:  # fmt: skip
    PAIRS: tl.constexpr = BOXED_SEGMENT.value.width // 2
    pair = tl.arange(0, BOXED_SEGMENT.value.pairs)[None, :]
    for axis in tl.static_range(len(sums)):
        total = sums[axis] if SHAPE.rows_are_heads else tl.sum(sums[axis], 0, keep_dims=True)
        tl.store(
            partials + (rows * len(sums) + axis) * PAIRS + pair, total, row_mask & (pair < PAIRS)
        )


@kernels.jit
def _input_gradient(
    values: tl.tuple, inv_rms: tl.tensor, weights: tl.tuple, grads: tl.tuple, out_args: tl.tuple,
    SHAPE: tl.constexpr, SEGMENTS: tl.constexpr,
) -> None:  # fmt: skip
    out, row_mask, inv_count = out_args
    weighted = ()  # type: tuple[tl.tuple, ...]
    for i in tl.static_range(len(SEGMENTS)):
        u, v = grads[i]
        if len(weights) > 0:
            u, v = u * weights[i][0], v * weights[i][1]
        weighted += ((u, v),)
    if inv_rms is not None:
        slope = _mean(weighted, values, inv_count, SHAPE) * inv_rms * inv_rms * -1.0
    if SHAPE.center:
        weighted = _subtract(weighted, _mean(weighted, None, inv_count, SHAPE), row_mask, SEGMENTS)
    for i in tl.static_range(len(SEGMENTS)):
        u, v = weighted[i]
        if inv_rms is not None:
            u, v = (
                tl.fma(values[i][0], slope, u) * inv_rms,
                tl.fma(values[i][1], slope, v) * inv_rms,
            )
        _store(out, row_mask, u, v, SEGMENTS[i])


@kernels.kernel
def norm_rotate(
    q: tl.tensor, q_out: tl.tensor, q_weight: tl.tensor, q_bias: tl.tensor, q_grad: tl.tensor,
    q_partials: tl.tensor, q_bias_partials: tl.tensor, q_freq_partials: tl.tensor,
    k: tl.tensor, k_out: tl.tensor, k_weight: tl.tensor, k_bias: tl.tensor, k_grad: tl.tensor,
    k_partials: tl.tensor, k_bias_partials: tl.tensor, k_freq_partials: tl.tensor,
    positions: tl.tensor, offsets: tl.tensor, freqs: tl.tensor, offset: tl.tensor, sizes: tl.tuple,
    learned: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    cos_strides: tl.tuple, sin_strides: tl.tuple, angle_heads: tl.tensor,
    eps: tl.tensor, weight_offset: tl.tensor,
    q_desc: tl.tuple, q_work_items: tl.tuple, q_split: tl.tuple,
    k_desc: tl.tuple, k_work_items: tl.tuple, k_split: tl.tuple,
    Q_SHAPE: tl.constexpr, K_SHAPE: tl.constexpr, SEGMENTS: tl.constexpr, CONFIG: tl.constexpr,
) -> None:  # fmt: skip
    """Computes the backward pass if it is given gradients, and else the forward pass.

    With no ``eps`` there is no norm. Backward then has q and k only for learned frequencies.
    """
    program, q_programs = tl.program_id(0), q_split.programs.to(tl.int32)
    shared_args = (positions, offsets, offset, sizes, eps, weight_offset)
    angle_args = (freqs, learned, cos, sin, cos_strides, sin_strides, angle_heads)
    if program < q_programs:
        q_pointers = (
            q,
            q_out,
            q_weight,
            q_bias,
            q_grad,
            q_partials,
            q_bias_partials,
            q_freq_partials,
        )
        _norm_rotate_tensor(
            program, q_pointers, shared_args, angle_args,
            q_desc, q_work_items, q_split, Q_SHAPE, SEGMENTS, CONFIG,
        )  # fmt: skip
    elif K_SHAPE is not None:
        k_pointers = (
            k,
            k_out,
            k_weight,
            k_bias,
            k_grad,
            k_partials,
            k_bias_partials,
            k_freq_partials,
        )
        _norm_rotate_tensor(
            program - q_programs, k_pointers, shared_args, angle_args,
            k_desc, k_work_items, k_split, K_SHAPE, SEGMENTS, CONFIG,
        )  # fmt: skip
