"""The Triton kernels of ``rope``, ``rope_out`` and ``rope_backward``."""
