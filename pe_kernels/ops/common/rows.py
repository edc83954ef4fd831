"""The arguments that ``embed``, ``add`` and ``embed_backward`` share: positions, scale, dropout."""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pe_kernels.core import checks, symbols
from pe_kernels.core.checks import INT64_MAX, INT64_MIN
from pe_kernels.core.spec import parse
from pe_kernels.ops.common import reference, tokens
from pe_kernels.ops.common.dropout import Dropout
from pe_kernels.ops.common.tokens import PositionArgs, Tokens

SCHEMA = (
    f"Tensor? scales, Tensor? seed, Tensor? token_numbers, {tokens.SCHEMA}, float scale, "
    "float dropout"
)


class RowArgs(PositionArgs, Protocol):
    @property
    def scales(self) -> Tensor | None:
        """Stands for ``scale`` in a graph in which that varies."""

    @property
    def seed(self) -> Tensor | None: ...
    @property
    def token_numbers(self) -> Tensor | None: ...
    @property
    def scale(self) -> float: ...
    @property
    def dropout(self) -> float: ...
    @property
    def working_dtype(self) -> torch.dtype: ...


def from_user(
    x: Tensor, table: Tensor | None, spec: str,
    positions: Tensor | None, offset: Any, seq_dim: int | None, scale: float, dropout: float,
) -> tuple[Any, ...]:  # fmt: skip
    """Checks the types of what a user passed, and gives the values of ``SCHEMA``."""
    scales = seed = offsets = None
    is_traced = is_dynamo_compiling()
    if is_traced or not (  # the usual types are spared the call
        type(offset) is int
        and INT64_MIN <= offset <= INT64_MAX
        and (positions is None or type(positions) is Tensor)
        and (seq_dim is None or (type(seq_dim) is int and -4 <= seq_dim <= 4))
    ):
        offsets, offset, seq_dim = tokens.from_user(x, positions, offset, seq_dim)
    if is_traced or type(scale) is not float:
        scale, scales = _scale_from_user(scale, x, table)
    if type(dropout) is not float or not 0 <= dropout <= 1:
        dropout = checks.probability("dropout", dropout)
    if dropout:  # from torch's generator, and as a tensor, so that torch replays it as its own
        seed = torch.randint(INT64_MAX, (), dtype=torch.int64, device=x.device)
    return scales, seed, None, positions, offsets, offset, spec, seq_dim, scale, dropout


def _scale_from_user(scale: float, x: Tensor, table: Tensor | None) -> tuple[float, Tensor | None]:
    """A graph holds an op's float as a constant, so one that varies goes in as a tensor."""
    if not symbols.varies(scale):
        return checks.real("scale", scale), None
    dtype = reference.working_dtype(x, table)
    if symbols.is_numpy_scalar(scale):
        return 1.0, torch.as_tensor(scale).to(x.device, dtype)
    return 1.0, torch.ones((), dtype=dtype, device=x.device) * scale


def named_tensors(args: RowArgs) -> dict[str, Tensor | None]:
    own = {"scales": args.scales, "seed": args.seed, "token_numbers": args.token_numbers}
    return {**own, "positions": args.positions, "offset": args.offsets}


def check(args: RowArgs, where: Tokens, device: torch.device, per_token: bool = False) -> None:
    """``per_token`` also allows positions with the whole shape of the tokens."""
    if parse(args.spec).source is not None:
        raise ValueError(f"spec must hold its own frequencies, got {args.spec!r}")
    tokens.check_dtypes(args, device)
    where.check_sizes(per_token)
    Dropout.of(args).check(where.shape, device)
    if args.scales is not None:
        checks.operand("scales", args.scales, (args.working_dtype,), device)
        if args.scales.dim() != 0:
            raise ValueError(f"scales must have shape (), got {tuple(args.scales.shape)}")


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


def scale_of(args: RowArgs) -> float | Tensor:
    return args.scale if args.scales is None else args.scales
