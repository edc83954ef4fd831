"""The ``torch.ops.pe_kernels`` ops. Each is one file, which hands its parts to ``define``.

Importing this registers them all, as a saved program needs.
"""

from pe_kernels.ops import (
    encode,
    norm_rotate,
    norm_rotate_backward,
    norm_rotate_out,
    rotate_out,
    sum_rows,
)

__all__ = [
    "encode",
    "norm_rotate",
    "norm_rotate_backward",
    "norm_rotate_out",
    "rotate_out",
    "sum_rows",
]
