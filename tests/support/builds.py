"""Test builds of csrc. They live under build/, and ninja keeps them up to date."""

import functools
import os
import runpy
from pathlib import Path

import filelock
import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = runpy.run_path(str(ROOT / "csrc/build.py"))
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g1", "-O1"]


def lacking(reason):
    """Skip for want of a tool, except where PE_KERNELS_TEST_ALL says that none may be missing."""
    (pytest.fail if os.environ.get("PE_KERNELS_TEST_ALL") else pytest.skip)(reason)


def locked(name, build):
    directory = ROOT / "build" / name
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(directory / "lock"):
            return build(directory)
    except BUILD["MissingToolError"] as error:
        lacking(str(error))


def compile_cuda_for_host(directory, csrc=ROOT / "csrc", flags=()):
    header = Path(__file__).with_name("host_device.h")
    compiler = [*BUILD["host_compiler"](), *BUILD["HOST_FLAGS"], "-O1", *flags, f"-I{csrc}"]
    own = ["-xc++", f'-DPE_DEVICE_HEADER="{header}"']
    objects = {source.stem: (source, own) for source in sorted(csrc.glob("cuda/*.cu"))}
    return BUILD["ninja"](directory, "libpe_host.so", compiler, objects, ["-shared"])


@functools.cache
def cuda_for_host(sanitized=False):
    name, flags = ("host-sanitized", SANITIZERS) if sanitized else ("host", [])
    return locked(name, lambda directory: compile_cuda_for_host(directory, flags=flags))


@functools.cache
def sanitized_cpu():
    return locked("cpu-sanitized", lambda directory: BUILD["cpu"](directory, SANITIZERS))


@functools.cache
def cuda_tiling():
    """A library that tiles a call as the CUDA one does, and launches nothing."""
    compiler = [*BUILD["host_compiler"](), *BUILD["HOST_FLAGS"], f"-I{ROOT / 'csrc'}"]
    objects = {"tiling": (Path(__file__).with_name("tiling.cpp"), [])}
    return locked("tiling", lambda to: BUILD["ninja"](to, "lib.so", compiler, objects, ["-shared"]))
