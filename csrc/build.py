"""Compiles the two native libraries with ninja. Used by setup.py and by the tests.

Neither library includes a header of Python or torch, or links to them, so one build serves every
supported version of both.
"""

import os
import platform
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

CSRC = Path(__file__).resolve().parent
INTERFACE = CSRC.parent / "pe_kernels/core/interface.py"

# Kernels fuse a multiply and an add only where they say so: the same bits on every path.
HOST_FLAGS = ["-std=c++17", "-O2", "-ffp-contract=off", "-fPIC", "-fvisibility=hidden"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_X86 = {"avx2": _AVX2, "avx512": [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]}
ARCHITECTURES = ("8.0", "9.0", "10.0")
_FAMILIES = {
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
}

Objects = Mapping[str, tuple[Path, Sequence[str]]]  # name: source and its own flags


class MissingToolError(Exception):
    """The library cannot be built on this machine, through no fault in its source."""


def ninja(
    directory: Path, name: str, compiler: Sequence[str], objects: Objects, link: Sequence[str]
) -> Path:
    """Bring ``directory / name`` up to date. ``link`` holds the flags for linking alone."""
    program = shutil.which("ninja") or shutil.which("ninja", path=str(Path(sys.executable).parent))
    if program is None:
        raise MissingToolError("ninja was not found (pip install ninja)")

    def words(command: Sequence[str]) -> str:
        return shlex.join(command).replace("$", "$$")

    lines = [
        f"rule compile\n  command = {words(compiler)} -I. $flags -MMD -MF $out.d -c $in -o $out",
        "  depfile = $out.d\n  deps = gcc",
        f"rule link\n  command = {words(compiler)} $in {words(link)} -o $out",
        f"build {name}: link {' '.join(f'{each}.o' for each in objects)}",
    ]
    for each, (source, flags) in objects.items():
        path = re.sub(r"([$ :])", r"$\1", str(source))
        lines.append(f"build {each}.o: compile {path}\n  flags = {words(flags)}")
    directory.mkdir(parents=True, exist_ok=True)
    _write_header(directory / "interface.h")
    (directory / "build.ninja").write_text("\n".join(lines) + "\n")
    jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
    subprocess.run([program, "-C", str(directory), *jobs], check=True)
    return directory / name


def _write_header(path: Path) -> None:
    text = runpy.run_path(str(INTERFACE))["header"]()
    if not path.exists() or path.read_text() != text:  # or ninja would rebuild everything
        path.write_text(text)


def host_compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if sys.platform == "win32" or shutil.which(command[0]) is None:
        raise MissingToolError(f"no C++ compiler: {command[0]} was not found (set CXX)")
    return command


def cpu_objects(machine: str) -> Objects:
    sets = {"baseline": [], **(_X86 if machine in ("x86_64", "amd64") else {})}
    return {"library": (CSRC / "cpu/library.cpp", [])} | {
        name: (CSRC / "cpu/kernels.cpp", [f"-DPE_ISA={name}", *flags])
        for name, flags in sets.items()
    }


def cpu(directory: Path, flags: Sequence[str] = ()) -> Path:
    compiler = [*host_compiler(), *HOST_FLAGS, *flags]
    return ninja(
        directory, "libpe_cpu.so", compiler, cpu_objects(platform.machine().lower()), ["-shared"]
    )


def find_nvcc() -> str:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = shutil.which(f"{home}/bin/nvcc") if home else None
    nvcc = nvcc or shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if nvcc is None:
        raise MissingToolError("nvcc was not found (set CUDA_HOME)")
    return nvcc


def architecture_flags(listed: str) -> list[str]:
    """nvcc's flags for a ``TORCH_CUDA_ARCH_LIST`` such as ``8.0;9.0+PTX`` or ``Hopper``."""
    if listed == "native":
        return ["-arch=native"]
    flags = []
    listed = re.sub("[A-Z][a-z]+", lambda name: _FAMILIES.get(name[0], name[0]), listed)
    for entry in listed.replace(";", " ").replace(",", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
        if match is None:
            raise MissingToolError(
                f"TORCH_CUDA_ARCH_LIST must be like '8.0 9.0+PTX', got {entry!r}"
            )
        number = match[1] + match[2]
        codes = ["sm", "compute"] if match[3] else ["sm"]
        flags += [f"-gencode=arch=compute_{number},code={code}_{number}" for code in codes]
    return flags


def default_architectures(nvcc: str) -> str:
    """Those that this nvcc knows, the newest with PTX for later GPUs."""
    known = subprocess.run([nvcc, "--list-gpu-code"], capture_output=True, text=True, check=True)
    names = known.stdout.split()
    return " ".join(a for a in ARCHITECTURES if f"sm_{a.replace('.', '')}" in names) + "+PTX"


def cuda(directory: Path) -> Path:
    """Needs nvcc, but no GPU."""
    nvcc, host = find_nvcc(), host_compiler()
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST") or default_architectures(nvcc)
    compiler = [
        nvcc,
        "-std=c++17",
        "-O3",
        "--fmad=false",
        "--threads=0",
        *architecture_flags(listed),
    ]
    compiler += ["-Xcompiler=-fPIC,-fvisibility=hidden", *(["-ccbin", *host] * (len(host) == 1))]
    objects = {source.stem: (source, []) for source in sorted((CSRC / "cuda").glob("*.cu"))}
    # NVIDIA's pip packages keep their libraries in lib, where nvcc does not look.
    link = ["-shared", "-cudart=static", f"-L{Path(nvcc).parent.parent / 'lib'}"]
    return ninja(directory, "libpe_cuda.so", compiler, objects, link)
