"""Loads the libraries built from ``csrc``."""

import ctypes
import functools
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pe_kernels.core import interface

_CTYPES: dict[Any, Any] = {
    None: None,
    int: ctypes.c_int64,
    str: ctypes.c_char_p,
    interface.Address: ctypes.c_void_p,
}


class Library:
    """Loaded on first use. ``problem`` says why it could not be."""

    def __init__(
        self, path: Path, tool: str, set_up: Callable[[ctypes.CDLL], None] = lambda library: None
    ) -> None:
        self.path, self._tool, self._set_up = path, tool, set_up

    @functools.cached_property
    def functions(self) -> ctypes.CDLL:
        if not self.path.exists():
            raise OSError(f"{self.path.name} is missing; installing with {self._tool} builds it")
        if _is_truncated(self.path):
            raise OSError(f"{self.path} is truncated; reinstall pe_kernels")
        library = ctypes.CDLL(str(self.path))
        for name, (result, *parameters) in interface.FUNCTIONS.items():
            if function := getattr(library, name, None):
                function.restype = _CTYPES[result]
                function.argtypes = [_CTYPES[each] for each in parameters]
        built_for = getattr(library, "pe_interface_digest", None)
        if built_for is None or built_for() != interface.digest():
            raise OSError(
                f"{self.path} was built for another version of pe_kernels; reinstall to rebuild it"
            )
        self._set_up(library)
        return library

    @functools.cached_property
    def problem(self) -> str | None:
        try:
            _ = self.functions
        except (OSError, AttributeError) as error:
            return str(error)
        return None

    def kernel(self, kernel: interface.Kernel) -> Callable[[bytes, bytes, bytes, bytes], int]:
        """It takes packed options, sizes, buffers and target."""
        return getattr(self.functions, f"pe_{kernel.name}")  # type: ignore[no-any-return]


def installed(name: str) -> Path:
    return Path(__file__).parent.parent / f"lib{name}.so"


def _is_truncated(path: Path) -> bool:
    """The loader would map such a file and kill the process on the first missing page."""
    with path.open("rb") as file:
        header = file.read(64)
    if len(header) < 64 or header[:6] != b"\x7fELF\x02\x01":
        return False  # the loader's own error serves
    start, entry_size, entries = struct.unpack_from("<40xQ10xHH", header)
    return bool(path.stat().st_size < start + entry_size * entries)  # section headers come last
