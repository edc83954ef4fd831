"""The arguments of ``embed_backward``, their checks, and its output."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pe_kernels.core import checks, symbols
from pe_kernels.core.spec import parse
from pe_kernels.ops.common import ranks, rows
from pe_kernels.ops.common.arguments import SymInt, working_dtype
from pe_kernels.ops.common.tokens import Tokens, check_seq_dim


@dataclass
class EmbedBackwardArgs(rows.RowArgs):
    ids: Tensor
    grad: Tensor
    padding_idx: SymInt | None = None
    num_rows: SymInt = 0
    dtype: torch.dtype = torch.float32

    @property
    def working_dtype(self) -> torch.dtype:
        return torch.float64 if self.dtype == torch.float64 else working_dtype(self.grad)

    @property
    def skipped_id(self) -> int:
        """The id whose row stays zero, or -1."""
        return -1 if self.padding_idx is None else self.padding_idx % self.num_rows

    def fits_cpp_op(self) -> bool:
        return ranks.ids_fit(self.ids, self) and self.dtype != torch.float64


def check(args: EmbedBackwardArgs) -> None:
    ids, grad, spec = args.ids, args.grad, parse(args.spec)
    checks.operand("grad", grad, checks.FLOATS)
    checks.operand("ids", ids, checks.IDS, grad.device)
    checks.dtype("dtype", args.dtype, checks.FLOATS)
    checks.integer("num_rows", args.num_rows, 0)
    if grad.dim() == 0 or symbols.differ(grad.shape[:-1], ids.shape):
        raise ValueError(
            f"grad must have the shape of ids, {tuple(ids.shape)}, and a dim of channels, "
            f"got {tuple(grad.shape)}"
        )
    if spec.kind not in ("rotary", "none"):
        raise ValueError(f"spec must be a rotation or none, got a {spec.kind} one")
    if spec.kind == "rotary" or ids.dim() > 0:
        check_seq_dim("ids", ids, args.seq_dim, has_channels=False)
    spec.check_width("grad", grad.shape[-1])
    rows.check(args, Tokens.of_ids(ids, args), grad.device, per_token=True)
    if args.padding_idx is not None:
        checks.padding_index(args.padding_idx, args.num_rows)
    checks.addressable(ids, args.num_rows)


def allocate(args: EmbedBackwardArgs) -> Tensor:
    return args.grad.new_empty(args.num_rows, args.grad.shape[-1], dtype=args.dtype)
