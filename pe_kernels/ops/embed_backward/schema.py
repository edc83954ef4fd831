"""The arguments of ``embed_backward``, their checks, and its output."""

from typing import NamedTuple

import torch
from torch import Tensor

from pe_kernels.core import checks, symbols
from pe_kernels.core.spec import NONE, parse
from pe_kernels.ops.common import reference, rows
from pe_kernels.ops.common.tokens import Tokens, check_seq_dim

SCHEMA = (
    f"embed_backward(Tensor ids, Tensor grad, {rows.SCHEMA}, SymInt? padding_idx, "
    "SymInt num_rows, ScalarType dtype) -> Tensor"
)


class EmbedBackwardArgs(NamedTuple):
    ids: Tensor
    grad: Tensor
    scales: Tensor | None = None
    seed: Tensor | None = None
    token_numbers: Tensor | None = None
    positions: Tensor | None = None
    offsets: Tensor | None = None
    offset: int = 0
    spec: str = NONE
    seq_dim: int | None = None
    scale: float = 1.0
    dropout: float = 0.0
    padding_idx: int | None = None
    num_rows: int = 0
    dtype: torch.dtype = torch.float32
    backend: str | None = None

    @property
    def working_dtype(self) -> torch.dtype:
        return torch.float64 if self.dtype == torch.float64 else reference.working_dtype(self.grad)

    @property
    def skipped_id(self) -> int:
        """The id whose row stays zero, or -1."""
        return -1 if self.padding_idx is None else self.padding_idx % self.num_rows

    def named_tensors(self) -> dict[str, Tensor | None]:
        return {"ids": self.ids, "grad": self.grad, **rows.named_tensors(self)}

    def check(self) -> None:
        ids, grad, spec = self.ids, self.grad, parse(self.spec)
        checks.operand("grad", grad, checks.FLOATS)
        checks.operand("ids", ids, checks.IDS, grad.device)
        checks.dtype("dtype", self.dtype, checks.FLOATS)
        checks.integer("num_rows", self.num_rows, 0)
        if grad.dim() == 0 or symbols.differ(grad.shape[:-1], ids.shape):
            raise ValueError(
                f"grad must have the shape of ids, {tuple(ids.shape)}, and a dim of channels, "
                f"got {tuple(grad.shape)}"
            )
        if spec.kind not in ("rotary", "none"):
            raise ValueError(f"spec must be a rotation or none, got a {spec.kind} one")
        if spec.kind == "rotary" or ids.dim() > 0:
            check_seq_dim("ids", ids, self.seq_dim, has_channels=False)
        spec.check_width("grad", grad.shape[-1])
        rows.check(self, Tokens.of_ids(ids, self), grad.device, per_token=True)
        if self.padding_idx is not None:
            checks.padding_index(self.padding_idx, self.num_rows)
        checks.addressable(ids, self.num_rows)

    def allocate(self) -> Tensor:
        return self.grad.new_empty(self.num_rows, self.grad.shape[-1], dtype=self.dtype)
