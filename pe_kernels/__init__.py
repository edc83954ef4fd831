"""Positions for Transformers: one pass, no table, exact at any position."""

import importlib
from types import ModuleType

import torch

from pe_kernels import compat, positions  # noqa: F401 (stored files need what compat registers)
from pe_kernels.core.backends import backend_for, use_backend
from pe_kernels.core.libraries import library_paths
from pe_kernels.nn.attention import relative_attention
from pe_kernels.nn.axial import Axial
from pe_kernels.nn.bias import ALiBi, RelativeBias
from pe_kernels.nn.embedding import Embedding
from pe_kernels.nn.encoded import Encoded
from pe_kernels.nn.functional import embed, norm_rotate, split_qkv
from pe_kernels.nn.input_layer import embed_sum
from pe_kernels.nn.learned import Learned
from pe_kernels.nn.learned_rotary import LearnedRotary
from pe_kernels.nn.normalized import Normalized
from pe_kernels.nn.rotary import Rotary
from pe_kernels.nn.rotary_table import RotaryTable
from pe_kernels.nn.sinusoidal import Sinusoidal

__version__ = "0.4.0"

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
    "embed_sum",
    "library_paths",
    "norm_rotate",
    "positions",
    "relative_attention",
    "split_qkv",
    "use_backend",
]

# Pickles then hold the public names, such as pe_kernels.Rotary, and none of our files.
for _name in __all__:
    if callable(globals()[_name]):
        globals()[_name].__module__ = __name__
# Loading one runs no code. An exported program stores its example inputs.
torch.serialization.add_safe_globals([RotaryTable])


def __getattr__(name: str) -> ModuleType:
    """``pe_kernels.hf`` and ``pe_kernels.plot``, which are imported on first use."""
    if name in ("hf", "plot"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
