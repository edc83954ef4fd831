"""Positions for Transformers: one pass, no table, exact at any position."""

import importlib
from types import ModuleType

from pe_kernels import compat, positions  # noqa: F401 (stored files need what compat registers)
from pe_kernels.backends import backend_for, use_backend
from pe_kernels.bias import ALiBi, RelativeBias
from pe_kernels.embedding import Embedding
from pe_kernels.encoded import Encoded
from pe_kernels.encodings import (
    Axial,
    Learned,
    LearnedRotary,
    Normalized,
    Rotary,
    RotaryTable,
    Sinusoidal,
)
from pe_kernels.functional import embed, norm_rotate, split_qkv
from pe_kernels.libraries import library_paths

__version__ = "0.3.0"

__all__ = [
    "ALiBi",
    "Axial",
    "Embedding",
    "Encoded",
    "Learned",
    "LearnedRotary",
    "Normalized",
    "RelativeBias",
    "Rotary",
    "RotaryTable",
    "Sinusoidal",
    "backend_for",
    "embed",
    "library_paths",
    "norm_rotate",
    "positions",
    "split_qkv",
    "use_backend",
]


def __getattr__(name: str) -> ModuleType:
    """``pe_kernels.hf`` and ``pe_kernels.plot``, which are imported on first use."""
    if name in ("hf", "plot"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
