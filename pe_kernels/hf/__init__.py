"""Moves a loaded model of transformers or diffusers onto the kernels, and back."""

from pe_kernels.hf.patching import patch, unpatch
from pe_kernels.hf.report import explain

__all__ = ["explain", "patch", "unpatch"]
