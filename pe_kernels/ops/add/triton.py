"""Lookup, scale, and addition of a sinusoid, a learned row or nothing.

A program keeps a block of channels and walks down tiles of tokens: across batch rows that share
their positions, with the term generated once, or else along the sequence.
"""

import triton.language as tl
from torch import Tensor

from pe_kernels.ops.add.schema import AddArgs
from pe_kernels.ops.common.triton import dropout, kernels, launch, tiling
from pe_kernels.ops.common.triton.kernels import PHASE, find_rows, first_rows, locate, read_position
from pe_kernels.ops.common.triton.tiling import Rows


def add(args: AddArgs) -> Tensor:
    out = args.allocate()
    if out.numel():
        launch_add(Rows(args, [args.x], [out], args, table=args.table))
    return out


def launch_add(rows: Rows) -> None:
    rows = rows.readable()
    (x,), (out,) = rows.inputs, rows.outputs
    block = launch.block_for(x.shape[-1], launch.BLOCK_BYTES // x.itemsize)
    tile_tokens = launch.TILE_BYTES // (x.itemsize * block)
    tiles = tiling.tile(rows, launch.ceil_div(x.shape[-1], block), tile_tokens)
    arguments = (x, out, rows.table, *tiles.arguments, rows.spec.length or 1.0)
    launch.launch(add_rows, tiles.programs, arguments, (tiles.variant, block, tiles.along_seq))


@kernels.jit
def _term(
    place: tl.tuple, s: tl.tensor, live: tl.tensor, c: tl.tensor, inside: tl.tensor,
    waves: tl.tuple, table: tl.tuple, ramp_length: tl.tensor, V: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if V.kind == kernels.SINUSOIDAL:
        steps, gain, quarter = waves
        phase, gain = kernels.phases(place, s, live, steps, gain, V)
        term = gain * kernels.sine(phase + quarter, False, V.ptx)
    elif V.kind == kernels.LEARNED:
        data, rows, stride = table
        row, _, _ = read_position(place, s, live, 0, V)
        valid = (row >= 0) & (row < rows)
        tl.device_assert(valid | ~live, "positions must be rows of the learned table")
        term = tl.load(data + row * stride + c, live & valid & inside, 0).to(tl.float32)
    elif V.kind == kernels.NORMALIZED:
        whole, fraction, poison = read_position(place, s, live, 0, V)
        term = tl.div_rn(whole.to(tl.float32) + fraction + poison, ramp_length)
    else:
        term = tl.zeros(s.shape, tl.float32)
    return term


@kernels.kernel
def add_rows(
    x: tl.tensor, out: tl.tensor, table: tl.tensor,
    ids: tl.tensor, positions: tl.tensor, offsets: tl.tensor, waves: tl.tensor,
    seed: tl.tensor, numbers: tl.tensor, drops: tl.tuple,
    offset: tl.tensor, scale: tl.tensor, scales: tl.tensor,
    sizes: tl.tuple, lookup: tl.tuple, operand: tl.tuple, items: tl.tuple, ramp_length: tl.tensor,
    V: tl.constexpr, BLOCK: tl.constexpr, ALONG_SEQ: tl.constexpr,
) -> None:  # fmt: skip
    if scales is not None:
        scale = tl.load(scales)
    BLOCKS: tl.constexpr = (V.width + BLOCK - 1) // BLOCK
    TOKENS: tl.constexpr = V.tokens
    WIDTH: tl.constexpr = V.width
    channel = tl.program_id(0) % BLOCKS * BLOCK
    c = channel + tl.arange(0, BLOCK)[None, :]
    inside = c < V.width
    b, first, h = locate(tl.program_id(0) // BLOCKS, items)
    walk = items.walk.to(tl.int32)
    first *= walk * TOKENS if ALONG_SEQ else TOKENS
    tokens = tl.arange(0, TOKENS)[:, None]
    s, left = first + tokens, tl.minimum(sizes.length - first, walk * TOKENS).to(tl.int32)
    if ALONG_SEQ:
        count = (left + TOKENS - 1) // TOKENS
        x_step, out_step = TOKENS * operand.in_seq, TOKENS * operand.out_seq
    else:
        h *= walk
        count = tl.minimum(walk, operand.heads - h).to(tl.int32)
        x_step, out_step = operand.in_head, operand.out_head
    live = tokens < left
    at, to = kernels.row_offsets(operand, b, s, h)
    cursor, target = first_rows(x, ids, at, c, V), out + to * V.align + c
    x_step *= V.align if ids is None else 1
    out_step *= V.align

    place = (b, positions, offsets, offset, sizes)
    learned = (table, lookup.table_rows, lookup.table_stride * V.align)
    if V.kind == kernels.SINUSOIDAL:
        steps, gain = kernels.load_waves(waves + c, inside, V)
        quarter = tl.load(waves + c + PHASE * V.slots, inside, 0).to(tl.uint32, bitcast=True)
        sinusoid = (steps, gain, quarter)
    else:
        sinusoid = None
    COUNTED: tl.constexpr = ALONG_SEQ and V.counts and V.kind == kernels.SINUSOIDAL
    if COUNTED:  # adding a step gives the very bits that multiplying would
        step = (steps[1].to(tl.uint64) << 32) | steps[0].to(tl.uint64)
        whole, _, _ = read_position(place, s, live, 0, V)
        turn = whole.to(tl.uint64) * step + (quarter.to(tl.uint64) << 32)
    if not ALONG_SEQ:
        shared = _term(place, s, live, c, inside, sinusoid, learned, ramp_length, V)

    if seed is not None:
        key, written = tl.load(seed), to * V.align

    good = tl.full(s.shape, True, tl.int1)
    for _step in range(count):
        pointers, readable, plain = find_rows(x, ids, cursor, c, live, lookup, V)
        good &= readable
        row = tl.load(pointers, readable & inside).to(tl.float32)
        if COUNTED:
            term = gain * kernels.sine((turn >> 32).to(tl.uint32), False, V.ptx)
            turn += step * TOKENS
        elif ALONG_SEQ:
            term = _term(place, s, live, c, inside, sinusoid, learned, ramp_length, V)
        else:
            term = shared
        y = row * scale if V.kind == kernels.NONE else tl.fma(row, scale, term)
        if V.skips:
            y = tl.where(plain, row * scale, y)
        if seed is not None:
            index = dropout.index_at(written, live, numbers, WIDTH) + channel
            y *= dropout.of_rows(key, index, drops, BLOCK, WIDTH)
            written += out_step
        tl.store(target, y.to(out.dtype.element_ty), live & inside)
        cursor += x_step
        target += out_step
        if ALONG_SEQ:
            s += TOKENS
            left -= TOKENS
            live = tokens < left
    if ids is not None:
        tl.device_assert(good, "ids must be rows of the weight")
