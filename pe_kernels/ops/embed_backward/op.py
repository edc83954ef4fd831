"""Registers ``embed_backward``, and builds the gradients of weights and learned tables on it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pe_kernels.core import private
from pe_kernels.ops.common import ranks, rows, saved
from pe_kernels.ops.common.op import Op
from pe_kernels.ops.common.python_op import Computed
from pe_kernels.ops.common.tokens import Tokens
from pe_kernels.ops.embed_backward import reference, schema
from pe_kernels.ops.embed_backward.schema import EmbedBackwardArgs


def sparse_gradient(args: EmbedBackwardArgs) -> Tensor:
    """The same sums as a sparse tensor, in which each id's is whole, in one row."""
    ids, skipped_id, shape = args.ids, args.skipped_id, (args.num_rows, args.grad.shape[-1])
    is_readable = private.is_free_to_read(ids)
    if is_readable:
        used, places = ids.unique(return_inverse=True)
        if skipped_id >= 0 and (used == skipped_id).any():
            used, places = used[used != skipped_id], places - (ids > skipped_id).long()
    else:  # a row for each token, of which an id's later ones stay zero
        used = ids.reshape(-1).sort().values
        places = torch.searchsorted(used, ids.contiguous())
    args = args.replace(ids=places, num_rows=used.shape[0], padding_idx=None)
    sums = _without(args, None if skipped_id < 0 else ids == skipped_id)
    return torch.sparse_coo_tensor(
        used.long()[None], sums, shape, is_coalesced=is_readable, check_invariants=False
    )


def table_gradient(
    forward: rows.RowArgs,
    grad: Tensor,
    tokens: Tokens,
    num_rows: int,
    dtype: torch.dtype,
    unencoded: Tensor | None = None,
) -> Tensor:
    """For a learned table of these rows and dtype. ``unencoded`` marks tokens that got no row."""
    args = EmbedBackwardArgs(
        ids=tokens.integers(grad.device).expand(tokens.shape),
        grad=grad,
        num_rows=num_rows,
        dtype=dtype,
        dropout=forward.dropout,
        seed=forward.seed,
        token_numbers=forward.token_numbers,
        backend=forward.backend,
    )
    return _without(args, unencoded)


def _without(args: EmbedBackwardArgs, left_out: Tensor | None) -> Tensor:
    """Leaves out the tokens that are marked. They go to one more row, which is dropped."""
    if left_out is None:
        return EMBED_BACKWARD.run(args)
    last, ids = args.num_rows, args.ids.masked_fill(left_out, args.num_rows)
    return EMBED_BACKWARD.run(args.replace(ids=ids, num_rows=last + 1, padding_idx=last))[:last]


class EmbedBackward(torch.autograd.Function):
    """Its own gradient is the lookup, so derivatives of any order run on the kernels."""

    @staticmethod
    def forward(ctx: Any, call: Computed, grad: Tensor) -> Any:
        args = call.args
        ctx.skipped_id, ctx.dtype = args.skipped_id, grad.dtype
        saved.save(
            ctx,
            ("ids", *rows.RowArgs.tensor_fields),
            args.by_name(rows.RowArgs) | {"ids": args.ids},
        )
        return call.result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        (kept,) = saved.load(ctx)
        # Through torch, since the module of embed imports this one.
        found = torch.ops.pe_kernels.embed.default(
            weight=grad, table=None, padding_idx=None, encode_padding=True, sparse=False, **kept
        )
        if ctx.skipped_id >= 0:
            found = found.masked_fill((kept["ids"] == ctx.skipped_id).unsqueeze(-1), 0)
        return None, found.to(ctx.dtype)


def _rearrange(args: EmbedBackwardArgs, kernel: Callable[[EmbedBackwardArgs], Tensor]) -> Tensor:
    if not ranks.ids_fit(args.ids, args):
        args = args.replace(**ranks.flatten_ids(args.ids, args))
        args.grad = args.grad.reshape(*args.ids.shape, args.grad.shape[-1])
    return kernel(args)


EMBED_BACKWARD = Op(
    "embed_backward",
    EmbedBackwardArgs,
    "Tensor",
    package=__package__,
    check=schema.check,
    allocate=schema.allocate,
    reference=reference.embed_backward,
    rearrange=_rearrange,
    function=EmbedBackward,
    differentiable=("grad",),
)
