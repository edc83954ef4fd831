"""Loads the libraries that are built from ``csrc``. Loading them registers the C++ ops."""

import ctypes
import functools
import struct
from pathlib import Path

import torch


class Library:
    """A shared library, loaded if it can be.

    Attributes:
        problem: Why it cannot be used, or None.
        functions: Its C functions, if there is no problem.
    """

    def __init__(self, name: str, tool: str) -> None:
        self.path = Path(__file__).resolve().parents[1] / name
        self.problem: str | None = None
        try:
            if not self.path.exists():
                if (log := self.path.with_suffix(".log")).exists():
                    raise OSError(f"{name} could not be built: {log.read_text(encoding='utf-8')}")
                raise OSError(f"{name} is missing; installing with {tool} builds it")
            if _is_truncated(self.path):
                raise OSError(f"{self.path} is truncated; reinstall pe_kernels")
            self.functions = ctypes.CDLL(str(self.path))
        except OSError as error:
            self.problem = str(error)
        if not self.problem and not hasattr(self.functions, "pe_interface_checksum"):
            self.reject()

    def reject(self) -> None:
        self.problem = (
            f"{self.path} was built for another version of pe_kernels; reinstall to rebuild it"
        )

    def text(self, function: str) -> str | None:
        """The result of a function that returns a C string."""
        found: bytes | None = ctypes.CFUNCTYPE(ctypes.c_char_p)((function, self.functions))()
        return None if found is None else found.decode()


def _is_truncated(path: Path) -> bool:
    """The loader would map such a file and kill the process on the first missing page."""
    with path.open("rb") as file:
        header = file.read(64)
    if len(header) < 64 or header[:6] != b"\x7fELF\x02\x01":
        return False  # the loader's own error serves
    start, entry_size, entries = struct.unpack_from("<40xQ10xHH", header)
    return bool(path.stat().st_size < start + entry_size * entries)  # section headers come last


# The ops, their kernels for the CPU, and the way to Triton's.
cpu = Library("libpe_cpu.so", "a C++ compiler")


@functools.cache
def cuda() -> Library:
    """Their kernels for CUDA."""
    library = Library("libpe_cuda.so", "nvcc")
    if cpu.problem:
        library.problem = cpu.problem
    elif (
        not library.problem
        and len({x.functions.pe_interface_checksum() for x in (cpu, library)}) > 1
    ):
        library.reject()
    return library


if torch.version.cuda:  # now, since an AOTInductor package calls the ops with no word to Python
    cuda()


def has_op(schema: str) -> bool:
    """Whether there is a C++ op of this schema. A library that lacks it is of another version."""
    if not cpu.problem and schema not in (cpu.text("pe_schemas") or "").splitlines():
        cpu.reject()
        cuda.cache_clear()
    return not cpu.problem


def instruction_set() -> str:
    """That of the CPU kernels: the best that the processor has and ``PE_KERNELS_ISA`` allows.

    Raises:
        ValueError: An environment variable of the CPU library has a value that is not allowed.
    """
    text = ctypes.c_char_p()
    is_valid = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)(("pe_read_settings", cpu.functions))
    if not is_valid(ctypes.byref(text)):
        raise ValueError((text.value or b"").decode(errors="replace"))
    return (text.value or b"").decode()


def library_paths() -> list[str]:
    """The files to load, in order, to run an AOTInductor package without this Python package.

    Load them after LibTorch, with ``dlopen`` or ``torch.ops.load_library``. The CUDA library is
    among them if it was built.

    Raises:
        RuntimeError: The package was installed without its C++ library.

    Example:
        >>> Path(library_paths()[0]).name
        'libpe_cpu.so'
    """
    if cpu.problem:
        raise RuntimeError(f"pe_kernels has no library to load: {cpu.problem}")
    return [str(library.path) for library in (cpu, cuda()) if not library.problem]
