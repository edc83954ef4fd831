"""Registers ``embed``, with its gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.compiler import is_dynamo_compiling

from pe_kernels.backends import state
from pe_kernels.core import checks
from pe_kernels.core.spec import NONE
from pe_kernels.ops.common import jagged, ranks, rows
from pe_kernels.ops.common.dropout import Dropout
from pe_kernels.ops.common.op import Op
from pe_kernels.ops.common.reference import working_dtype
from pe_kernels.ops.common.tokens import Tokens
from pe_kernels.ops.embed import reference
from pe_kernels.ops.embed.schema import SCHEMA, EmbedArgs
from pe_kernels.ops.embed_backward.op import EMBED_BACKWARD, sparse_gradient, table_gradient
from pe_kernels.ops.embed_backward.schema import EmbedBackwardArgs


@fx.wrap
def embed(
    ids: Tensor, weight: Tensor, spec: str, table: Tensor | None, positions: Tensor | None,
    offset: int | Tensor, seq_dim: int | None, scale: float, padding_idx: int | None,
    encode_padding: bool, sparse: bool, dropout: float,
) -> Tensor:  # fmt: skip
    """Checks the types of a user's arguments, and runs the op. FX records it as one node."""
    if not (isinstance(ids, Tensor) and isinstance(weight, Tensor)):
        checks.tensor("ids", ids)
        checks.tensor("weight", weight)
    if type(encode_padding) is not bool or type(sparse) is not bool:
        encode_padding = checks.flag("encode_padding", encode_padding)
        sparse = checks.flag("sparse", sparse)
    if padding_idx is not None and (
        type(padding_idx) is not int or is_dynamo_compiling() or abs(padding_idx) > checks.INT64_MAX
    ):
        padding_idx = checks.integer("padding_idx", padding_idx)
    shared = rows.from_user(weight, table, spec, positions, offset, seq_dim, scale, dropout)
    return EMBED.run(
        (ids, weight, table, *shared, padding_idx, encode_padding, sparse, state.choice)
    )


class Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[EmbedArgs, Tensor], *_: Tensor) -> Tensor:
        args, y = call
        table, ctx.rotates = args.table, args.spec.startswith("rotary")
        # An offset that backward never reads may be advanced in place before it.
        is_read = ctx.rotates or (table is not None and table.requires_grad)
        place = (args.positions, args.offsets) if is_read else (None, None)
        ctx.save_for_backward(args.ids, args.scales, args.seed, args.token_numbers, *place)
        ctx.options = (args.offset, args.spec, args.seq_dim, args.scale, args.dropout)
        ctx.padding_idx, ctx.encode_padding = args.padding_idx, args.encode_padding
        ctx.num_rows, ctx.sparse = args.weight.shape[0], args.sparse
        ctx.table = None if table is None else (table.shape[0], table.dtype)
        ctx.backend = args.backend or state.choice
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ids, scales, seed, token_numbers, positions, offsets = ctx.saved_tensors
        *_, wants_weight, wants_table = ctx.needs_input_grad
        if scales is not None:
            scales = scales.to(working_dtype(grad))
        tensors = (ids, grad, scales, seed, token_numbers, positions, offsets)
        weight = (ctx.padding_idx, ctx.num_rows, grad.dtype)
        args = EmbedBackwardArgs._make((*tensors, *ctx.options, *weight, ctx.backend))
        weight_grad = table_grad = None
        if wants_table:
            is_encoded = ctx.encode_padding or ctx.padding_idx is None
            unencoded = None if is_encoded else ids == args.skipped_id
            tokens, dropout = Tokens.of_ids(ids, args), Dropout.of(args)
            table_grad = table_gradient(grad, tokens, dropout, ctx.table, ctx.backend, unencoded)
        if wants_weight:
            if not ctx.rotates:  # what is added has no part in it
                args = args._replace(spec=NONE, positions=None, offsets=None)
            weight_grad = sparse_gradient(args) if ctx.sparse else EMBED_BACKWARD.run(args)
        return None, None, weight_grad, table_grad


def _rearrange(args: EmbedArgs, kernel: Callable[[EmbedArgs], Tensor]) -> Tensor:
    if args.token_numbers is not None:
        args = args._replace(token_numbers=args.token_numbers.contiguous())
    if flat := ranks.flatten_ids(args.ids, args):
        return kernel(args._replace(**flat)).view(*args.ids.shape, args.weight.shape[1])
    return kernel(args)


def _jagged(args: EmbedArgs) -> Tensor:
    ids = jagged.Rows("ids", args.ids, args.seq_dim)
    return ids.wrap(EMBED.run(args._replace(ids=ids.dense, **ids.place(args))))


EMBED = Op(
    "pe_kernels.ops.embed",
    SCHEMA,
    EmbedArgs,
    reference.embed,
    rearrange=_rearrange,
    python_only="bool sparse, str? backend",
    function=Embed,
    differentiable=3,
    jagged=_jagged,
)
