"""Runs an attention module's own code, with the kernels in place of its rotation and q/k norms."""
