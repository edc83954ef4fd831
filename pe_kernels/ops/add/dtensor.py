"""``add`` on DTensors."""

from typing import Any

import torch
from torch import Tensor

from pe_kernels.ops.add.schema import AddArgs
from pe_kernels.ops.common.dtensor import Mesh
from pe_kernels.ops.common.tokens import Tokens


def add(*values: Any) -> Tensor:
    args = AddArgs(*values)
    x, mesh = args.x, Mesh(args.data(), args)
    args.check()  # on global shapes, so that every rank raises alike
    tokens = Tokens.of_rows(x, args)
    split = mesh.split(x, tokens)
    if mesh.holds_nothing:
        return mesh.wrap_nothing(split, x)
    local = args._replace(**mesh.localize_rows(args, args.table, tokens, split))
    local = local._replace(x=mesh.local(x, split, range(x.dim())))
    return mesh.wrap_like(torch.ops.pe_kernels.add.default(*local), split, x)
