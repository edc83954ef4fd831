"""All that exists only to open what earlier releases stored. ``tests/stored`` has samples."""

from pe_kernels.compat import graphs, modules, patched_models, programs  # noqa: F401
