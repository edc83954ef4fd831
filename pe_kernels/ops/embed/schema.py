"""The arguments of ``embed``, their checks, and its output."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from pe_kernels.core import checks
from pe_kernels.core.spec import NONE, parse
from pe_kernels.ops.common import ranks, rows
from pe_kernels.ops.common.arguments import PYTHON_ONLY, working_dtype
from pe_kernels.ops.common.tokens import Tokens, check_seq_dim


@dataclass
class EmbedArgs(rows.RowArgs):
    ids: Tensor
    weight: Tensor
    table: Tensor | None = None  # the rows of a learned encoding
    padding_idx: int | None = None
    encode_padding: bool = True
    sparse: bool = field(default=False, metadata=PYTHON_ONLY)

    @property
    def working_dtype(self) -> torch.dtype:
        return working_dtype(self.weight, self.table)

    @property
    def unencoded_id(self) -> int | None:
        """The id whose tokens get no position."""
        if self.padding_idx is None or self.encode_padding:
            return None
        return self.padding_idx % self.weight.shape[0]

    def fits_cpp_op(self) -> bool:
        return ranks.ids_fit(self.ids, self)


def check(args: EmbedArgs) -> None:
    ids, weight = args.ids, args.weight
    num_rows, width = checks.matrix("weight", weight)
    checks.operand("ids", ids, checks.IDS, weight.device)
    if args.spec != NONE or ids.dim() > 0:
        check_seq_dim("ids", ids, args.seq_dim, has_channels=False)
    elif args.offsets is not None:
        raise ValueError("offset must be an int for ids with no dims, got a tensor")
    parse(args.spec).check_width("weight", width)
    rows.check_table(args.table, args.spec, weight)
    rows.check(args, Tokens.of_ids(ids, args), weight.device, per_token=True)
    if args.padding_idx is not None:
        checks.padding_index(args.padding_idx, num_rows)
    checks.addressable(ids, num_rows)


def allocate(args: EmbedArgs) -> Tensor:
    return args.weight.new_empty(*args.ids.shape, args.weight.shape[1])
