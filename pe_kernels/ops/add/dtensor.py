"""``add`` on DTensors."""

from typing import Any

from torch import Tensor

from pe_kernels.ops.add import schema
from pe_kernels.ops.add.op import ADD
from pe_kernels.ops.common.dtensor import Mesh
from pe_kernels.ops.common.tokens import Tokens


def add(**fields: Any) -> Tensor:
    args = schema.AddArgs(**fields)
    x, mesh = args.x, Mesh(args)
    schema.check(args)  # on global shapes, so that every rank raises alike
    tokens = Tokens.of_rows(x, args)
    split = mesh.split(x, tokens)
    if mesh.holds_nothing:
        return mesh.wrap_nothing(split, x)
    local = args.replace(**mesh.localize_rows(args, args.table, tokens, split))
    local.x = mesh.local(x, split, range(x.dim()))
    return mesh.wrap_like(ADD.call_python_op(local), split, x)
