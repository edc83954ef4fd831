"""The ``torch.ops.pe_kernels`` ops. Each is one file, which hands its parts to ``define``.

Importing this registers them all, as a saved program needs.
"""

from pe_kernels.ops import encode, sum_rows

__all__ = ["encode", "sum_rows"]
