"""Moves a loaded model of transformers or diffusers onto the kernels, and back."""

from pe_kernels.hf.patching import patch, unpatch

__all__ = ["patch", "unpatch"]
