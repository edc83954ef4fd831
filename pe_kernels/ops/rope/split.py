"""From the arguments of ``split_qkv`` to calls of ``rope`` on fused projections."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from pe_kernels.core import checks, private, symbols
from pe_kernels.core.spec import MAX_NORM_CHANNELS
from pe_kernels.ops.common import tokens
from pe_kernels.ops.rope import angles, streams
from pe_kernels.ops.rope.call import Angles, Norm
from pe_kernels.ops.rope.schema import RopeArgs

Heads = int | Sequence[int]


def _counts(heads: Any, grouped: bool) -> tuple[int, int]:
    """Of the heads of q, and of k and v each."""
    both = heads if isinstance(heads, (tuple, list)) else (heads, heads)
    if len(both) != 2:
        raise ValueError(f"heads must be one number, or those of q and of k, got {heads}")
    queries, keys = [
        int(symbols.constant(checks.integer("heads", each, 1, 2**31 - 1))) for each in both
    ]
    if checks.flag("grouped", grouped) and queries % keys != 0:
        raise ValueError(f"heads must form equal groups with grouped=True, got {(queries, keys)}")
    return queries, keys


@fx.wrap
def by_head(qkv: Tensor, heads: Heads, grouped: bool) -> Tensor:
    """A view with a dim of heads."""
    queries, keys = _counts(heads, grouped)
    count = queries + 2 * keys
    if (
        checks.tensor("qkv", qkv).dim() < 2
        or (channels := symbols.plain_size(qkv, -1)) % count != 0
    ):
        raise ValueError(
            f"qkv must have a sequence, and then a multiple of {queries} + 2 * {keys} = {count} "
            f"channels for heads={heads}, got shape {tuple(qkv.shape)}"
        )
    if private.is_dtensor(qkv):
        from pe_kernels.ops.rope import dtensor

        qkv = dtensor.in_whole_groups(qkv, keys if grouped else 1)
    return torch.unflatten(qkv, -1, (count, channels // count))


@fx.wrap
def sequence_dim(x: Tensor, seq_dim: int | None, of_encoding: int | None) -> int:
    """Of a result of ``by_head``. An encoding's counts the dims of q, and not those of qkv."""
    rank = x.dim() - 1  # of qkv
    if seq_dim is None and of_encoding is None:
        if rank > 3:
            raise ValueError(f"seq_dim must be given for qkv of {rank} dims, got None")
        return rank - 2
    if seq_dim is None:
        if (
            of_encoding is not None
            and -x.dim() <= of_encoding < x.dim()
            and of_encoding % x.dim() < rank - 1
        ):
            return of_encoding % x.dim()
        raise ValueError(
            f"the encoding's seq_dim must lie before the heads, in a q of {x.dim()} dims, got "
            f"{of_encoding}; pass seq_dim to split_qkv"
        )
    seq_dim = checks.integer("seq_dim", seq_dim)
    if not -rank <= seq_dim < rank or seq_dim % rank == rank - 1:
        raise ValueError(
            f"seq_dim must be in [0, {rank - 2}] or [{-rank}, -2] for qkv of {rank} dims, "
            f"got {seq_dim}"
        )
    return seq_dim % rank


@fx.wrap
def split(
    qkv: Sequence[Tensor],
    heads: Heads,
    grouped: bool,
    spec: str,
    *,
    positions: Tensor | None = None,
    offset: int | Tensor = 0,
    seq: int,
    norm: Norm,
    angles: Angles | None = None,
) -> tuple[Tensor, ...]:
    """q, k and v, for results of ``by_head``."""
    calls = streams.calls_for("qkv", qkv, None, spec, norm, angles)
    _, keys = _counts(heads, grouped)
    for call in calls:
        call.set_positions(call.q, positions, offset, seq)
        call.key_heads, call.grouped = keys, bool(grouped)
    calls = streams.placed("qkv", calls)
    x = qkv[0]
    if x.dim() == 4:
        return streams.run(calls)
    others = [size for dim, size in enumerate(x.shape[:-2]) if dim != seq]
    outputs = streams.run([_in_four_dims(call, seq, others) for call in calls])
    return tuple([y.view(*others, *y.shape[1:]).movedim(-3, seq) for y in outputs])


def _in_four_dims(call: RopeArgs, seq: int, others: Sequence[int]) -> RopeArgs:
    """As (batch, seq, heads, channels), where all dims of ``others`` make up the batch."""
    rows, repeats = math.prod(others), math.prod(others[1:])

    def merged(x: Tensor) -> Tensor:
        x = x.movedim(seq, -3)
        return x.expand(*others, *x.shape[-3:]).reshape(rows, *x.shape[-3:])

    def by_row(x: Tensor, batch: int) -> Tensor:
        """For one that is over batch and sequence."""
        x = x.movedim(batch, 0)
        return x if symbols.always_holds(x.shape[0] == 1) else x.repeat_interleave(repeats, 0)

    where = tokens.Tokens.of_rows(call.q, call)
    checks.integer("the channels of each head of qkv", call.q.shape[-1], 0, MAX_NORM_CHANNELS)
    if call.cos is not None:  # now, so that an error shows the caller's own sizes
        angles.check(call)
    changes: dict[str, Any] = {"q": merged(call.q), "seq_dim": 1}
    if others:
        where.check_sizes()
        if call.positions is not None and len(where.position_dims()) == 2:
            changes["positions"] = by_row(call.positions, where.batch)
        if call.offsets is not None and call.offsets.dim():
            changes["offsets"] = by_row(call.offsets, 0)
    for name, table in (("cos", call.cos), ("sin", call.sin)):
        if table is not None and call.table_broadcasts():
            changes[name] = merged(table)
        elif table is not None and table.dim() == 3:
            changes[name] = by_row(table, where.batch)
    return call.replace(**changes)
