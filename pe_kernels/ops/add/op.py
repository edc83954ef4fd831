"""Registers ``add``, with its gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pe_kernels.ops.add import reference, schema
from pe_kernels.ops.add.schema import AddArgs
from pe_kernels.ops.common import dropout, jagged, layouts, ranks, rows, saved
from pe_kernels.ops.common.op import Op
from pe_kernels.ops.common.python_op import Computed
from pe_kernels.ops.common.tokens import Tokens
from pe_kernels.ops.embed_backward.op import table_gradient


class Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Computed, *inputs: Tensor) -> Any:
        args, ctx.wanted = call.args, call.wanted
        kept = args.by_name(rows.RowArgs)
        if "table" in ctx.wanted:
            ctx.table_rows, ctx.table_dtype = args.table.shape[0], args.table.dtype
        else:  # an offset that backward never reads may be advanced in place before it
            kept |= rows.NO_ENCODING
        saved.save(ctx, rows.RowArgs.tensor_fields, kept)
        return call.result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (kept,), found = saved.load(ctx), {}
        args = AddArgs(grad, **kept)
        if args.scales is not None:
            args.scales = args.scales.to(args.working_dtype)
        if "table" in ctx.wanted:
            tokens = Tokens.of_rows(grad, args)
            found["table"] = table_gradient(args, grad, tokens, ctx.table_rows, ctx.table_dtype)
        if "x" in ctx.wanted and args.seed is not None:
            found["x"] = ADD.run(args.replace(**rows.NO_ENCODING))
        elif "x" in ctx.wanted:
            found["x"] = grad if args.scales is None and args.scale == 1 else grad * args.factor
        return None, *[found[name] for name in ctx.wanted]


def _rearrange(args: AddArgs, kernel: Callable[[AddArgs], Tensor]) -> Tensor:
    x = args.x
    if x.dim() > ranks.MAX_DIMS:
        heads = ranks.MergedHeads(x, Tokens.of_rows(x, args).seq)
        merged = args.replace(x=heads.merge(x), seq_dim=heads.seq_dim)
        if args.seed is not None:
            merged.token_numbers = heads.merge(dropout.token_numbers(args, x))
        return heads.restore(_rearrange(merged, kernel))
    if args.needs_token_numbers():
        numbers = layouts.in_order_of(x, dropout.token_numbers(args, x).unsqueeze(-1))
        args = args.replace(token_numbers=numbers.squeeze(-1))
    return kernel(args)


def _jagged(args: AddArgs) -> Tensor:
    x = jagged.Rows("x", args.x, args.seq_dim)
    return x.wrap(ADD.run(args.replace(x=x.dense, **x.place(args))))


ADD = Op(
    "add",
    AddArgs,
    "Tensor",
    package=__package__,
    check=schema.check,
    allocate=schema.allocate,
    reference=reference.add,
    rearrange=_rearrange,
    function=Add,
    differentiable=("x", "table"),
    jagged=_jagged,
)
