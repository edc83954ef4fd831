"""From a user's arguments to a call of ``add``."""

from torch import Tensor, fx

from pe_kernels.core import backends, checks
from pe_kernels.ops.add.op import ADD
from pe_kernels.ops.add.schema import AddArgs


@fx.wrap
def add(
    x: Tensor,
    spec: str,
    table: Tensor | None = None,
    *,
    positions: Tensor | None = None,
    offset: int | Tensor = 0,
    seq_dim: int | None = None,
    scale: float = 1.0,
    dropout: float = 0.0,
) -> Tensor:
    args = AddArgs(checks.tensor("x", x), table, spec=spec, backend=backends.state.choice)
    args.set_positions(x, positions, offset, seq_dim)
    args.set_scale_and_dropout(x, scale, dropout)
    return ADD.run(args)
