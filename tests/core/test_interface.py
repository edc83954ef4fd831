"""What Python packs is what C reads, and a library built for anything else is refused."""

import ctypes
import itertools
import shutil

import pytest

from pe_kernels.backends import cpp, native, packing
from pe_kernels.core import interface
from tests.support import builds, processes

KERNELS = [each for each in vars(interface).values() if isinstance(each, interface.Kernel)]
STRUCTS = {interface.Target, *(each for k in KERNELS for each in (k.options, k.sizes, k.buffers))}


def numbered(annotation, path, numbers, leaves):
    """A value whose every field has its own number. `leaves` gets each, by its name in C."""
    if found := interface.array(annotation):
        return [numbered(found[0], f"{path}[{n}]", numbers, leaves) for n in range(found[1])]
    if hasattr(annotation, "_fields"):
        members = interface.members(annotation).items()
        return annotation(*(numbered(a, f"{path}.{name}", numbers, leaves) for name, a in members))
    leaves[path] = next(numbers)
    return leaves[path]


def compiled(folder, source):
    (folder / "probe.cpp").write_text(f'#include "interface.h"\nusing namespace pe;\n{source}')
    compiler = [*builds.BUILD["host_compiler"](), *builds.BUILD["HOST_FLAGS"]]
    objects = {"probe": (folder / "probe.cpp", [])}
    return builds.BUILD["ninja"](folder, "probe.so", compiler, objects, ["-shared"])


def test_c_finds_every_field_where_python_puts_it(tmp_path):
    source, cases = "", {}
    for struct in STRUCTS:
        leaves = {}
        cases[struct.__name__] = (numbered(struct, "s", itertools.count(1), leaves), leaves)
        reads = "".join(f"*out++ = (int64_t){path};" for path in leaves)
        source += f"PE_EXPORT int read_{struct.__name__}(const {struct.__name__}& s, int64_t* out)"
        source += f"{{ {reads} return sizeof s; }}\n"
    library = ctypes.CDLL(compiled(tmp_path, source))
    for name, (value, leaves) in cases.items():
        packed, found = packing.pack(value), (ctypes.c_int64 * len(leaves))()
        assert getattr(library, f"read_{name}")(packed, found) == len(packed)
        assert dict(zip(leaves, found, strict=True)) == leaves
        if name.endswith("Sizes"):
            assert packing.flat_packer(type(value))(*sum(value, ())) == packed


CHANGES = {
    "swapped fields": ("    channel: int\n    width: int\n", "    width: int\n    channel: int\n"),
    "another type": ("    ramp_length: float", "    ramp_length: int"),
    "swapped values": ("HALF = 1\n    INTERLEAVED = 2", "HALF = 2\n    INTERLEAVED = 1"),
    "another parameter": ('"pe_can_run": (int,)', '"pe_can_run": (int, int)'),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_makes_the_library_stale(tmp_path, name):
    package = shutil.copytree(builds.ROOT / "pe_kernels", tmp_path / "pe_kernels")
    file, (old, new) = package / "core/interface.py", CHANGES[name]
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
    code = "from pe_kernels.backends import cpp; print(cpp.BACKEND.missing())"
    assert "built for another version" in processes.script(code, cwd=tmp_path).stdout
    assert cpp.BACKEND.missing() is None


def test_a_library_of_the_first_release_is_stale(tmp_path):
    path = compiled(tmp_path, "PE_EXPORT int64_t pe_struct_bytes() { return 1024; }")
    assert "built for another version" in native.Library(path, "a compiler").problem
