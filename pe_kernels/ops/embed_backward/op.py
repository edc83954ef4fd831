"""Registers ``embed_backward``, and builds the gradients of weights and learned tables on it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pe_kernels.backends import state
from pe_kernels.core import private
from pe_kernels.ops.common import ranks
from pe_kernels.ops.common.dropout import Dropout
from pe_kernels.ops.common.op import Op
from pe_kernels.ops.common.tokens import Tokens
from pe_kernels.ops.embed.schema import EmbedArgs
from pe_kernels.ops.embed_backward import reference
from pe_kernels.ops.embed_backward.schema import SCHEMA, EmbedBackwardArgs


def sparse_gradient(args: EmbedBackwardArgs) -> Tensor:
    """The same sums as a sparse tensor, in which each id's is whole, in one row."""
    ids, skipped_id, shape = args.ids, args.skipped_id, (args.num_rows, args.grad.shape[-1])
    is_readable = private.is_free_to_read(ids)
    if is_readable:
        rows, places = ids.unique(return_inverse=True)
        if skipped_id >= 0 and (rows == skipped_id).any():
            rows, places = rows[rows != skipped_id], places - (ids > skipped_id).long()
    else:  # a row for each token, of which an id's later ones stay zero
        rows = ids.reshape(-1).sort().values
        places = torch.searchsorted(rows, ids.contiguous())
    args = args._replace(ids=places, num_rows=rows.shape[0], padding_idx=None)
    sums = _without(args, None if skipped_id < 0 else ids == skipped_id)
    return torch.sparse_coo_tensor(
        rows.long()[None], sums, shape, is_coalesced=is_readable, check_invariants=False
    )


def table_gradient(
    grad: Tensor, tokens: Tokens, dropout: Dropout, table: tuple[int, torch.dtype],
    backend: str, unencoded: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """For a learned table, given its rows and dtype. ``unencoded`` marks tokens that got no row."""
    index, (num_rows, dtype) = tokens.integers(grad.device).expand(tokens.shape), table
    options = {"num_rows": num_rows, "dtype": dtype, "backend": backend, **dropout._asdict()}
    return _without(EmbedBackwardArgs(index, grad, **options), unencoded)


def _without(args: EmbedBackwardArgs, left_out: Tensor | None) -> Tensor:
    """Leaves out the tokens that are marked. They go to one more row, which is dropped."""
    if left_out is None:
        return EMBED_BACKWARD.run(args)
    rows, ids = args.num_rows, args.ids.masked_fill(left_out, args.num_rows)
    return EMBED_BACKWARD.run(args._replace(ids=ids, num_rows=rows + 1, padding_idx=rows))[:rows]


class EmbedBackward(torch.autograd.Function):
    """Its own gradient is the lookup, so derivatives of any order run on the kernels."""

    @staticmethod
    def forward(ctx: Any, call: tuple[EmbedBackwardArgs, Tensor], *_: Tensor) -> Tensor:
        args, sums = call
        ctx.save_for_backward(
            args.ids, args.scales, args.seed, args.token_numbers, args.positions, args.offsets
        )
        ctx.options = (args.offset, args.spec, args.seq_dim, args.scale, args.dropout)
        ctx.skipped_id, ctx.dtype = args.skipped_id, args.grad.dtype
        ctx.backend = args.backend or state.choice
        return sums

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ids, *tensors = ctx.saved_tensors
        lookup = EmbedArgs(ids, grad, None, *tensors, *ctx.options)._replace(backend=ctx.backend)
        rows = torch.ops.pe_kernels.embed.default(*lookup)
        if ctx.skipped_id >= 0:
            rows = rows.masked_fill((ids == ctx.skipped_id).unsqueeze(-1), 0)
        return None, None, rows.to(ctx.dtype)


def _rearrange(args: EmbedBackwardArgs, kernel: Callable[[EmbedBackwardArgs], Tensor]) -> Tensor:
    if flat := ranks.flatten_ids(args.ids, args):
        grad = args.grad.reshape(*flat["ids"].shape, args.grad.shape[-1])
        args = args._replace(grad=grad, **flat)
    if args.token_numbers is not None:
        args = args._replace(token_numbers=args.token_numbers.contiguous())
    return kernel(args)


EMBED_BACKWARD = Op(
    "pe_kernels.ops.embed_backward",
    SCHEMA,
    EmbedBackwardArgs,
    reference.embed_backward,
    rearrange=_rearrange,
    function=EmbedBackward,
    differentiable=2,
)
