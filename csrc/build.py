"""Compiles the two native libraries with ninja. Used by setup.py and by the tests.

Neither includes a header of Python or torch. The CPU library holds the ops, which call only
LibTorch's stable C ABI, so one build serves every supported version of both.
"""

import ctypes
import functools
import itertools
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import warnings
import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

CSRC = Path(__file__).resolve().parent

# Kernels fuse a multiply and an add only where they say so: the same bits on every path.
HOST_FLAGS = ["-std=c++17", "-O2", "-ffp-contract=off", "-fPIC", "-fvisibility=hidden"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_X86 = {"avx2": _AVX2, "avx512": [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]}
# A GPU runs the code of an earlier minor version, so these cover sm_75 to sm_121, but for sm_110.
ARCHITECTURES = ("7.5", "8.0", "9.0", "10.0", "12.0")
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute
_FAMILIES = {  # as torch reads them
    "Kepler": "3.5+PTX",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0 5.2+PTX",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Blackwell+Tegra": "11.0",
}

Objects = Mapping[str, tuple[Path, Sequence[str]]]  # name: source and its own flags


class MissingToolError(Exception):
    """The library cannot be built on this machine, through no fault in its source."""


class CompileError(Exception):
    """The compiler has failed, and this is what it said."""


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
        f"rule compile\n  command = {words(compiler)} $flags -MMD -MF $out.d -c $in -o $out",
        "  depfile = $out.d\n  deps = gcc",
        f"rule link\n  command = {words(compiler)} $in {words(link)} -o $out",
        f"build {name}: link {' '.join(f'{each}.o' for each in objects)}",
    ]
    for each, (source, flags) in objects.items():
        path = re.sub(r"([$ :])", r"$\1", str(source))
        lines.append(f"build {each}.o: compile {path}\n  flags = {words(flags)}")
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "build.ninja").write_text("\n".join(lines) + "\n")
    jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
    command, log = [program, "-C", str(directory), *jobs], []
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        for line in process.stdout or ():
            print(line, end="", file=sys.stderr)
            log.append(line)
    if process.returncode:
        raise CompileError(_first_failure(log))
    return directory / name


def _first_failure(log: Sequence[str]) -> str:
    """What the compiler said. Ninja puts a line that says FAILED, and the command, before that."""
    start = next((n + 2 for n, line in enumerate(log) if line.startswith("FAILED: ")), 0)
    said = itertools.takewhile(lambda x: not re.match(r"\[\d+/\d+\] |ninja: build", x), log[start:])
    lines = list(said)
    first_error = next((n for n, line in enumerate(lines) if "error" in line), 0)
    return "".join(lines[first_error : first_error + 12]).strip()


def _stub(directory: Path, name: str) -> str:
    """The linker's options, between commas, for a dependency on the library ``name``.

    That is not here to link to. The loader finds its symbols in the real one, which the process
    has loaded already.
    """
    if sys.platform == "darwin":
        return "-undefined,dynamic_lookup"
    stub = directory / "stubs" / name
    stub.parent.mkdir(parents=True, exist_ok=True)
    command = [*host_compiler(), "-shared", "-nostdlib", f"-Wl,-soname,{name}", "-xc++", os.devnull]
    subprocess.run([*command, "-o", stub], check=True)
    return f"--no-as-needed,stubs/{name},--as-needed"  # as one option, or nvcc would reorder them


def _interface_flag() -> str:
    """Lets the two libraries tell whether they agree on their structs."""
    return f"-DPE_INTERFACE_CHECKSUM={zlib.crc32((CSRC / 'interface.h').read_bytes())}"


def host_compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if sys.platform == "win32" or shutil.which(command[0]) is None:
        raise MissingToolError(f"no C++ compiler: {command[0]} was not found (set CXX)")
    if (complaint := _complaint(*command)) is not None:
        raise MissingToolError(
            f"{shlex.join(command)} cannot build a C++17 library (set CXX): {complaint}"
        )
    return command


@functools.cache
def _complaint(*compiler: str) -> str | None:
    """What it says if it fails on a trivial library. Any other failure is one of our source."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.cpp")
        source.write_text("#include <optional>\nstd::optional<int> probe;\n")
        command = [*compiler, *HOST_FLAGS, "-shared", source, "-o", source.with_suffix(".so")]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode == 0:
        return None
    return result.stderr.strip() or f"it exits with {result.returncode}"


def cpu_kernels(machine: str) -> Objects:
    sets = {"baseline": [], **(_X86 if machine in ("x86_64", "amd64") else {})}
    return {"backend": (CSRC / "cpu/backend.cpp", [])} | {
        name: (CSRC / "cpu/kernels.cpp", [f"-DPE_ISA={name}", *flags])
        for name, flags in sets.items()
    }


def cpu(directory: Path, flags: Sequence[str] = ()) -> Path:
    compiler = [*host_compiler(), *HOST_FLAGS, *flags]
    ops = {each.stem: (each, [_interface_flag()]) for each in sorted(CSRC.glob("torch/*.cpp"))}
    link = ["-shared", "-Wl," + _stub(directory, "libtorch_cpu.so"), "-ldl", "-pthread"]
    if sys.platform != "darwin":
        link.append("-Wl,-soname,libpe_cpu.so")  # by which the CUDA library finds it
    objects = {**cpu_kernels(platform.machine().lower()), **ops}
    return ninja(directory, "libpe_cpu.so", compiler, objects, link)


def find_nvcc() -> str:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = shutil.which(f"{home}/bin/nvcc") if home else None
    nvcc = nvcc or shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if nvcc is None:
        raise MissingToolError("nvcc was not found (set CUDA_HOME)")
    return nvcc


def known_architectures(nvcc: str) -> list[str]:
    """Such as ``sm_90``."""
    return subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()


def installed_gpus() -> list[str]:
    """Their compute capabilities, such as ``9.0``, from the driver: the build has no torch."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, major, minor, found = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), set()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    for index in range(count.value):
        driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, index)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, index)
        found.add((major.value, minor.value))
    return [f"{each[0]}.{each[1]}" for each in sorted(found)]


def _default_architectures(known: Collection[str], gpus: Sequence[str]) -> str:
    """The machine's GPUs, or without any the usual ones. The newest gets PTX, for later GPUs."""
    numbers = sorted(int(x[3:]) for x in known if x[3:].isdigit())
    if gpus:  # one that nvcc has yet to learn runs the code, or the PTX, of an earlier one
        wanted = [int(each.replace(".", "")) for each in gpus]
        chosen = {max((n for n in numbers if n <= each), default=each) for each in wanted}
    else:
        chosen = {int(each.replace(".", "")) for each in ARCHITECTURES}.intersection(numbers)
    return " ".join(f"{n // 10}.{n % 10}" for n in sorted(chosen)) + "+PTX"


def architecture_flags(
    listed: str | None, known: Collection[str], gpus: Sequence[str] = ()
) -> list[str]:
    """nvcc's flags for a ``TORCH_CUDA_ARCH_LIST`` such as ``8.0;9.0+PTX`` or ``Hopper``.

    Containers set that list for torch, often with GPUs that nvcc has dropped or has yet to learn.
    Those are left out with a warning, so that the others still get their library.
    """
    if listed == "native":
        return ["-arch=native"]
    listed = listed or _default_architectures(known, gpus)
    names = listed.replace(";", " ").replace(",", " ").split()
    flags, unknown = [], []
    for entry in " ".join(_FAMILIES.get(name, name) for name in names).split():
        match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", entry)
        if match is None:
            raise MissingToolError(
                f"TORCH_CUDA_ARCH_LIST must be like '8.0 9.0+PTX' or 'Hopper', got {entry!r}"
            )
        if f"sm_{match[1]}{match[2]}" not in known:
            unknown.append(entry)
            continue
        number = match[1] + match[2] + match[3]
        codes = ["sm", "compute"] if match[4] else ["sm"]
        flags += [f"-gencode=arch=compute_{number},code={code}_{number}" for code in codes]
    if not flags:
        raise MissingToolError(
            f"TORCH_CUDA_ARCH_LIST must name one of this nvcc's {', '.join(known)}, got {listed!r}"
        )
    if unknown:
        message = f"this nvcc cannot build {', '.join(unknown)} of TORCH_CUDA_ARCH_LIST: left out"
        warnings.warn(message, stacklevel=2)
    return list(dict.fromkeys(flags))


def cuda(directory: Path) -> Path:
    """Needs nvcc, but no GPU."""
    nvcc, host = find_nvcc(), host_compiler()
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST")
    compiler = [
        nvcc,
        "-std=c++17",
        "-O3",
        "--fmad=false",
        "--threads=0",
        "-Xfatbin=-compress-all",
        "-Xcompiler=-fPIC,-fvisibility=hidden",
        *architecture_flags(listed, known_architectures(nvcc), () if listed else installed_gpus()),
    ]
    if os.environ.get("CXX") and len(host) == 1:  # or else nvcc picks a compiler that it supports
        compiler += ["-ccbin", *host]
    # The norms take the longest to compile, so they start first.
    sources = sorted((CSRC / "cuda").glob("*.cu"), key=lambda x: ("norm" not in x.name, x.name))
    objects = {source.stem: (source, []) for source in sources}
    objects["register"] = (CSRC / "cuda/register.cpp", [_interface_flag()])
    # NVIDIA's pip packages keep their libraries in lib, where nvcc does not look.
    link = ["-shared", "-cudart=static", f"-L{Path(nvcc).parent.parent / 'lib'}"]
    link.append("--no-device-link")  # no kernel calls into another file, and it would record paths
    link += ["-Xlinker", _stub(directory, "libpe_cpu.so")]
    return ninja(directory, "libpe_cuda.so", compiler, objects, link)
