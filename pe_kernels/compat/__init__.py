"""All that exists only to open what earlier releases stored. ``tests/stored`` has samples."""

from pe_kernels.compat import encodings, patched_models  # noqa: F401
