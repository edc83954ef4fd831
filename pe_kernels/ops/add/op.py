"""Registers ``add``, with its gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from pe_kernels.backends import state
from pe_kernels.core import checks
from pe_kernels.core.spec import NONE
from pe_kernels.ops.add import reference
from pe_kernels.ops.add.schema import SCHEMA, AddArgs
from pe_kernels.ops.common import jagged, layouts, ranks, rows
from pe_kernels.ops.common.dropout import Dropout
from pe_kernels.ops.common.op import Op
from pe_kernels.ops.common.reference import working_dtype
from pe_kernels.ops.common.tokens import Tokens
from pe_kernels.ops.embed_backward.op import table_gradient


@fx.wrap
def add(
    x: Tensor, spec: str, table: Tensor | None, positions: Tensor | None, offset: int | Tensor,
    seq_dim: int | None, scale: float, dropout: float, training: bool,
) -> Tensor:  # fmt: skip
    """Checks the types of a user's arguments, and runs the op. FX records it as one node."""
    if not isinstance(x, Tensor):
        checks.tensor("x", x)
    if not training and (type(dropout) is not float or dropout):
        checks.probability("dropout", dropout)
        dropout = 0.0
    shared = rows.from_user(x, table, spec, positions, offset, seq_dim, scale, dropout)
    return ADD.run((x, table, *shared, state.choice))


class Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[AddArgs, Tensor], *_: Tensor) -> Tensor:
        args, y = call
        table = args.table
        # An offset that backward never reads may be advanced in place before it.
        is_read = table is not None and table.requires_grad
        place = (args.positions, args.offsets) if is_read else (None, None)
        ctx.save_for_backward(args.scales, args.seed, args.token_numbers, *place)
        ctx.options = (args.offset, args.spec, args.seq_dim, args.scale, args.dropout)
        ctx.table = None if table is None else (table.shape[0], table.dtype)
        ctx.backend = args.backend or state.choice
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        scales, *tensors = ctx.saved_tensors
        *_, wants_x, wants_table = ctx.needs_input_grad
        if scales is not None:
            scales = scales.to(working_dtype(grad))
        args = AddArgs._make((grad, None, scales, *tensors, *ctx.options, ctx.backend))
        x_grad = table_grad = None
        if wants_table:
            tokens, dropout = Tokens.of_rows(grad, args), Dropout.of(args)
            table_grad = table_gradient(grad, tokens, dropout, ctx.table, ctx.backend)
        if wants_x and args.seed is not None:
            x_grad = ADD.run(args._replace(spec=NONE, positions=None, offsets=None))
        elif wants_x:
            x_grad = grad if scales is None and args.scale == 1 else grad * rows.scale_of(args)
        return None, x_grad, table_grad


def _rearrange(args: AddArgs, kernel: Callable[[AddArgs], Tensor]) -> Tensor:
    x, dropout = args.x, Dropout.of(args)
    if x.dim() > ranks.MAX_DIMS:
        heads = ranks.MergedHeads(x, Tokens.of_rows(x, args).seq)
        merged = args._replace(x=heads.merge(x), seq_dim=heads.seq_dim)
        if args.seed is not None:
            numbers = dropout.numbers(x.shape[:-1], x.device)
            merged = merged._replace(token_numbers=heads.merge(numbers))
        return heads.restore(_rearrange(merged, kernel))
    numbers_in_order = dropout.numbers_in_order(x.shape[:-1], layouts.memory_order(x))
    return kernel(args._replace(token_numbers=numbers_in_order))


def _jagged(args: AddArgs) -> Tensor:
    x = jagged.Rows("x", args.x, args.seq_dim)
    return x.wrap(ADD.run(args._replace(x=x.dense, **x.place(args))))


ADD = Op(
    "pe_kernels.ops.add",
    SCHEMA,
    AddArgs,
    reference.add,
    rearrange=_rearrange,
    function=Add,
    differentiable=2,
    jagged=_jagged,
)
