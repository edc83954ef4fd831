"""The arguments of ``add``, their checks, and its output."""

from typing import NamedTuple

import torch
from torch import Tensor

from pe_kernels.core import checks
from pe_kernels.core.spec import NONE, parse
from pe_kernels.ops.common import layouts, reference, rows
from pe_kernels.ops.common.tokens import Tokens, check_seq_dim

SCHEMA = f"add(Tensor x, Tensor? table, {rows.SCHEMA}) -> Tensor"


class AddArgs(NamedTuple):
    x: Tensor
    table: Tensor | None = None  # the rows of a learned encoding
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
    backend: str | None = None

    @property
    def working_dtype(self) -> torch.dtype:
        return reference.working_dtype(self.x, self.table)

    def data(self) -> dict[str, Tensor | None]:
        return {"x": self.x, "the learned table": self.table}

    def named_tensors(self) -> dict[str, Tensor | None]:
        return {**self.data(), **rows.named_tensors(self)}

    def check(self) -> None:
        x, spec = self.x, parse(self.spec)
        if spec.kind == "rotary":
            raise ValueError("spec must be an encoding that is added, got a rotary one")
        checks.operand("x", x, checks.FLOATS)
        check_seq_dim("x", x, self.seq_dim, has_channels=True)
        spec.check_width("x", x.shape[-1])
        rows.check_table(self.table, self.spec, x)
        rows.check(self, Tokens.of_rows(x, self), x.device)

    def allocate(self) -> Tensor:
        return layouts.empty_like(self.x)
