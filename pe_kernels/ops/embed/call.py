"""From a user's arguments to a call of ``embed``."""

from torch import Tensor, fx

from pe_kernels.core import backends, checks
from pe_kernels.ops.embed.op import EMBED
from pe_kernels.ops.embed.schema import EmbedArgs


@fx.wrap
def embed(
    ids: Tensor,
    weight: Tensor,
    spec: str,
    table: Tensor | None = None,
    *,
    positions: Tensor | None = None,
    offset: int | Tensor = 0,
    seq_dim: int | None = None,
    scale: float = 1.0,
    padding_idx: int | None = None,
    encode_padding: bool = True,
    sparse: bool = False,
    dropout: float = 0.0,
) -> Tensor:
    args = EmbedArgs(checks.tensor("ids", ids), checks.tensor("weight", weight), table)
    args.spec, args.backend = spec, backends.state.choice
    if padding_idx is not None:
        args.padding_idx = checks.integer("padding_idx", padding_idx)
    if encode_padding is not True:
        args.encode_padding = checks.flag("encode_padding", encode_padding)
    if sparse is not False:
        args.sparse = checks.flag("sparse", sparse)
    args.set_positions(weight, positions, offset, seq_dim)
    args.set_scale_and_dropout(weight, scale, dropout)
    return EMBED.run(args)
