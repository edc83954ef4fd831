"""``embed`` on Triton: the kernel of ``add`` or of ``rope``, reading its rows through ids."""

from torch import Tensor

from pe_kernels.ops.add.triton import launch_add
from pe_kernels.ops.common.triton.tiling import Rows
from pe_kernels.ops.embed.schema import EmbedArgs
from pe_kernels.ops.rope.triton.rotate import launch_rotate


def embed(args: EmbedArgs) -> Tensor:
    out = args.allocate()
    if out.numel():
        rows = Rows(args, [args.weight], [out], args, args.ids, args.table, args.unencoded_id)
        (launch_rotate if rows.spec.kind == "rotary" else launch_add)(rows)
    return out
