"""Registers ``embed``, with its gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pe_kernels.ops.common import jagged, ranks, rows, saved
from pe_kernels.ops.common.op import Op
from pe_kernels.ops.common.python_op import Computed
from pe_kernels.ops.common.tokens import Tokens
from pe_kernels.ops.embed import reference, schema
from pe_kernels.ops.embed.schema import EmbedArgs
from pe_kernels.ops.embed_backward.op import EMBED_BACKWARD, sparse_gradient, table_gradient
from pe_kernels.ops.embed_backward.schema import EmbedBackwardArgs


class Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Computed, *inputs: Tensor) -> Any:
        args, ctx.wanted, ctx.sparse = call.args, call.wanted, call.args.sparse
        kept = args.by_name(rows.RowArgs)
        kept.update(ids=args.ids, padding_idx=args.padding_idx, num_rows=args.weight.shape[0])
        if "table" in ctx.wanted:
            ctx.table_rows, ctx.table_dtype = args.table.shape[0], args.table.dtype
            ctx.unencoded_id = args.unencoded_id
        elif not args.spec.startswith("rotary"):
            # Backward never reads the offset then, so that may be advanced in place before it.
            kept |= rows.NO_ENCODING
        saved.save(ctx, ("ids", *rows.RowArgs.tensor_fields), kept)
        return call.result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (kept,), found = saved.load(ctx), {}
        args = EmbedBackwardArgs(grad=grad, dtype=grad.dtype, **kept)
        if args.scales is not None:
            args.scales = args.scales.to(args.working_dtype)
        if "table" in ctx.wanted:
            tokens = Tokens.of_ids(args.ids, args)
            unencoded = None if ctx.unencoded_id is None else args.ids == ctx.unencoded_id
            found["table"] = table_gradient(
                args, grad, tokens, ctx.table_rows, ctx.table_dtype, unencoded
            )
            args = args.replace(**rows.NO_ENCODING)  # what is added has no part in the weight's
        if "weight" in ctx.wanted:
            found["weight"] = sparse_gradient(args) if ctx.sparse else EMBED_BACKWARD.run(args)
        return None, *[found[name] for name in ctx.wanted]


def _rearrange(args: EmbedArgs, kernel: Callable[[EmbedArgs], Tensor]) -> Tensor:
    if ranks.ids_fit(args.ids, args):
        return kernel(args)
    flat = args.replace(**ranks.flatten_ids(args.ids, args))
    return kernel(flat).view(*args.ids.shape, args.weight.shape[1])


def _jagged(args: EmbedArgs) -> Tensor:
    ids = jagged.Rows("ids", args.ids, args.seq_dim)
    return ids.wrap(EMBED.run(args.replace(ids=ids.dense, **ids.place(args))))


EMBED = Op(
    "embed",
    EmbedArgs,
    "Tensor",
    package=__package__,
    check=schema.check,
    allocate=schema.allocate,
    reference=reference.embed,
    rearrange=_rearrange,
    function=Embed,
    differentiable=("weight", "table"),
    jagged=_jagged,
)
