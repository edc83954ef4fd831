"""Modules that say what position does to a vector."""

from pe_kernels.encodings.axial import Axial
from pe_kernels.encodings.base import Encoding
from pe_kernels.encodings.learned import Learned
from pe_kernels.encodings.learned_rotary import LearnedRotary
from pe_kernels.encodings.normalized import Normalized
from pe_kernels.encodings.rotary import Rotary
from pe_kernels.encodings.rotary_table import RotaryTable
from pe_kernels.encodings.sinusoidal import Sinusoidal

__all__ = [
    "Axial",
    "Encoding",
    "Learned",
    "LearnedRotary",
    "Normalized",
    "Rotary",
    "RotaryTable",
    "Sinusoidal",
]
