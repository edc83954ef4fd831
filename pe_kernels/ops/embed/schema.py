"""The arguments of ``embed``, their checks, and its output."""

from typing import NamedTuple

import torch
from torch import Tensor

from pe_kernels.core import checks
from pe_kernels.core.spec import NONE, parse
from pe_kernels.ops.common import reference, rows
from pe_kernels.ops.common.tokens import Tokens, check_seq_dim

SCHEMA = (
    f"embed(Tensor ids, Tensor weight, Tensor? table, {rows.SCHEMA}, int? padding_idx, "
    "bool encode_padding) -> Tensor"
)


class EmbedArgs(NamedTuple):
    ids: Tensor
    weight: Tensor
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
    padding_idx: int | None = None
    encode_padding: bool = True
    sparse: bool = False
    backend: str | None = None

    @property
    def working_dtype(self) -> torch.dtype:
        return reference.working_dtype(self.weight, self.table)

    @property
    def unencoded_id(self) -> int | None:
        """The id whose tokens get no position."""
        if self.padding_idx is None or self.encode_padding:
            return None
        return self.padding_idx % self.weight.shape[0]

    def data(self) -> dict[str, Tensor | None]:
        return {"weight": self.weight, "ids": self.ids, "the learned table": self.table}

    def named_tensors(self) -> dict[str, Tensor | None]:
        return {**self.data(), **rows.named_tensors(self)}

    def check(self) -> None:
        ids, weight = self.ids, self.weight
        num_rows, width = checks.matrix("weight", weight)
        checks.operand("ids", ids, checks.IDS, weight.device)
        if self.spec != NONE or ids.dim() > 0:
            check_seq_dim("ids", ids, self.seq_dim, has_channels=False)
        elif self.offsets is not None:
            raise ValueError("offset must be an int for ids with no dims, got a tensor")
        parse(self.spec).check_width("weight", width)
        rows.check_table(self.table, self.spec, weight)
        rows.check(self, Tokens.of_ids(ids, self), weight.device, per_token=True)
        if self.padding_idx is not None:
            checks.padding_index(self.padding_idx, num_rows)
        checks.addressable(ids, num_rows)

    def allocate(self) -> Tensor:
        return self.weight.new_empty(*self.ids.shape, self.weight.shape[1])
