"""Builds the native libraries. Without a working compiler one is left out; the install goes on."""

import os
import runpy
import shutil
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

BUILD = runpy.run_path(str(Path(__file__).with_name("csrc") / "build.py"))

# "0" leaves the CUDA library out, and "1" fails the install rather than go on without it.
WITH_CUDA = os.environ.get("PE_KERNELS_BUILD_CUDA") or "auto"
if WITH_CUDA not in ("0", "1", "auto"):
    raise ValueError(f"PE_KERNELS_BUILD_CUDA must be 0, 1 or auto, got {WITH_CUDA!r}")
LIBRARIES = ["cpu"] if WITH_CUDA == "0" else ["cpu", "cuda"]
FAILURES = (BUILD["MissingToolError"], BUILD["CompileError"], subprocess.CalledProcessError)


class BuildLibraries(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        kind = ext.name.rpartition("_")[2]
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        for each in (target, target.with_suffix(".log")):
            each.unlink(missing_ok=True)
        try:
            library = BUILD[kind](Path("build", kind).resolve())
        except FAILURES as error:
            # An nvcc that rejects the host compiler is as good as none; Triton serves instead.
            excused = kind == "cuda" or isinstance(error, BUILD["MissingToolError"])
            if not excused or (kind == "cuda" and WITH_CUDA == "1"):
                raise
            self.warn(f"pe_kernels is built without its {kind} library: {error}")
            target.with_suffix(".log").write_text(str(error), encoding="utf-8")  # for `check`
            return
        target.write_bytes(library.read_bytes())

    def copy_extensions_to_source(self) -> None:
        super().copy_extensions_to_source()
        for ext in self.extensions:
            log = Path(self.get_ext_filename(ext.name)).with_suffix(".log")
            log.unlink(missing_ok=True)
            if (built := self.build_lib / log).exists():
                shutil.copy(built, log)


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension(f"pe_kernels.libpe_{kind}", [], optional=True) for kind in LIBRARIES],
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": AnyPythonWheel},
)
