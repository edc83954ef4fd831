"""The arguments of ``add``, their checks, and its output."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pe_kernels.core import checks
from pe_kernels.core.spec import parse
from pe_kernels.core.symbols import holds
from pe_kernels.ops.common import layouts, ranks, rows
from pe_kernels.ops.common.arguments import working_dtype
from pe_kernels.ops.common.tokens import Tokens, check_seq_dim


@dataclass
class AddArgs(rows.RowArgs):
    x: Tensor
    table: Tensor | None = None  # the rows of a learned encoding

    @property
    def working_dtype(self) -> torch.dtype:
        return working_dtype(self.x, self.table)

    def fits_cpp_op(self) -> bool:
        return self.x.dim() <= ranks.MAX_DIMS and not self.needs_token_numbers()

    def needs_token_numbers(self) -> bool:
        """Without them, a kernel takes a token's place in the output's memory for its number."""
        if self.seed is None or self.x.layout != torch.strided or self.x.is_nested:
            return False
        moved = [dim for dim in layouts.memory_order(self.x) if not holds(self.x.shape[dim] == 1)]
        return self.token_numbers is not None or moved != sorted(moved)


def check(args: AddArgs) -> None:
    x, spec = args.x, parse(args.spec)
    if spec.kind == "rotary":
        raise ValueError("spec must be an encoding that is added, got a rotary one")
    checks.operand("x", x, checks.FLOATS)
    check_seq_dim("x", x, args.seq_dim, has_channels=True)
    spec.check_width("x", x.shape[-1])
    rows.check_table(args.table, args.spec, x)
    rows.check(args, Tokens.of_rows(x, args), x.device)


def allocate(args: AddArgs) -> Tensor:
    return layouts.empty_like(args.x)
