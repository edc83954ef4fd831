"""``add`` in torch's own ops."""

from torch import Tensor

from pe_kernels.core.spec import parse
from pe_kernels.ops.add.schema import AddArgs
from pe_kernels.ops.common import dropout, layouts, reference
from pe_kernels.ops.common.tokens import Tokens


def add(args: AddArgs) -> Tensor:
    x = args.x.to(args.working_dtype) * args.factor
    y = reference.encode(x, Tokens.of_rows(x, args), parse(args.spec), args.table)
    return layouts.in_order_of(args.x, dropout.apply(args, y).to(args.x.dtype))
