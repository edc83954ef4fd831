"""The arguments that ``embed``, ``add`` and ``embed_backward`` share: positions, scale, dropout."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pe_kernels.core import checks, private_compile, symbols
from pe_kernels.core.spec import NONE, parse
from pe_kernels.ops.common import tokens
from pe_kernels.ops.common.tokens import PositionArgs, Tokens

# In the place of a call's own, they leave out the encoding.
NO_ENCODING: dict[str, Any] = {"spec": NONE, "positions": None, "offsets": None}


@dataclass(kw_only=True)
class RowArgs(PositionArgs):
    scale: float = 1.0
    scales: Tensor | None = None  # stands for ``scale`` in a graph in which that varies
    dropout: float = 0.0
    seed: Tensor | None = None
    # Each token's row-major number, where the call has only some tokens or has reordered them.
    token_numbers: Tensor | None = None

    @property
    def factor(self) -> float | Tensor:
        return self.scale if self.scales is None else self.scales

    def set_scale_and_dropout(self, x: Tensor, scale: Any, dropout: Any) -> None:
        """From a user's arguments for the input ``x``. It draws dropout's seed."""
        if type(scale) is float and not is_dynamo_compiling():
            self.scale = scale
        elif not symbols.varies(scale):
            self.scale = checks.real("scale", scale)
        # A graph holds an op's float as a constant, so one that varies goes in as a tensor.
        elif symbols.is_numpy_scalar(scale):
            self.scales = torch.as_tensor(scale).to(x.device, self.working_dtype)
        else:
            self.scales = torch.ones((), dtype=self.working_dtype, device=x.device) * scale
        self.dropout = checks.probability("dropout", dropout)
        if self.dropout:
            self.seed = draw_seed(x.device)


def draw_seed(device: torch.device) -> Tensor:
    """From torch's generator, and as a tensor, so that torch replays it."""
    if is_dynamo_compiling():
        private_compile.require("dropout")
    return torch.randint(checks.INT64_MAX, (), dtype=torch.int64, device=device)


def check(args: RowArgs, where: Tokens, device: torch.device, per_token: bool = False) -> None:
    """``per_token`` also allows positions with the whole shape of the tokens."""
    if parse(args.spec).source is not None:
        raise ValueError(f"spec must hold its own frequencies, got {args.spec!r}")
    tokens.check_dtypes(args, device)
    where.check_sizes(per_token)
    checks.probability("dropout", args.dropout)
    if args.seed is not None:
        private_compile.keep_seeds()
    elif args.dropout or args.token_numbers is not None:
        raise ValueError("seed must be given with dropout or token_numbers, got None")
    for name, x, dtype, shape in (
        ("seed", args.seed, torch.int64, ()),
        ("token_numbers", args.token_numbers, torch.int64, where.shape),
        ("scales", args.scales, args.working_dtype, ()),
    ):
        if x is not None:
            checks.operand(name, x, (dtype,), device)
            if x.shape != shape:
                raise ValueError(f"{name} must have shape {shape}, got {tuple(x.shape)}")


def check_table(table: Tensor | None, spec: str, rows: Tensor) -> None:
    if (kind := parse(spec).kind) != "learned":
        if table is not None:
            raise ValueError(f"table must be None for a {kind} encoding, got a tensor")
        return
    table = checks.tensor("table", table)
    checks.operand("the learned table", table, checks.FLOATS, rows.device)
    if table.dim() != 2 or table.shape[0] == 0 or table.shape[1] != rows.shape[-1]:
        raise ValueError(
            f"the learned table must have at least one row and the input's {rows.shape[-1]} "
            f"channels, got shape {tuple(table.shape)}"
        )
