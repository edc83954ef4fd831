"""Memory that is not as a tensor's sizes say, and the advice that a call gives about its own."""

from pathlib import Path

import pytest
import torch

import pe_kernels as pe
from tests.support import processes

ROPE = pe.Rotary(8, layout="half")


def arguments(device):
    floats = {"x": (2, 3, 8), "k": (2, 3, 8), "weight": (4, 8), "q_weight": (8,)}
    given = {name: torch.ones(2, *shape, device=device)[1] for name, shape in floats.items()}
    for name in ("ids", "positions"):
        given[name] = torch.ones(2, 3, dtype=torch.int64, device=device)
    return given


CALLS = {
    "weight": lambda a: pe.embed(a["ids"], a["weight"], None),
    "ids": lambda a: pe.embed(a["ids"], a["weight"], ROPE),
    "x": lambda a: pe.Sinusoidal(8)(a["x"]),
    "k": lambda a: ROPE(a["x"], a["k"]),
    "positions": lambda a: ROPE(a["x"], positions=a["positions"]),
    "q_weight": lambda a: pe.norm_rotate(a["x"], None, ROPE, a["q_weight"]),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_freed_storage_is_an_error(device, name):
    given = arguments(device)
    given[name].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=f"{name} must have its data allocated"):
        CALLS[name](given)


def test_a_storage_that_is_freed_before_backward_is_an_error(device):
    given = arguments(device)
    given["x"].requires_grad_()
    y = CALLS["q_weight"](given)
    given["q_weight"].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="q_weight must have its data allocated"):
        y.sum().backward()


@pytest.mark.parametrize("name", CALLS)
def test_a_lazy_clone_is_read_without_being_copied(device, name):
    if not hasattr(torch.Tensor, "const_data_ptr"):
        pytest.skip("this torch has no address for reading")
    originals = arguments(device)
    given = {key: x._lazy_clone() for key, x in originals.items()}
    CALLS[name](given)
    assert given[name].const_data_ptr() == originals[name].const_data_ptr()


ADVICE = """
import ctypes, mmap, re, torch, pe_kernels as pe

def call():
    return pe.Sinusoidal(1024)(torch.zeros(1, 1024).expand(16384, -1))

def advice(y):
    middle = y.data_ptr() + y.nbytes // 2
    pattern = r"^(\\w+)-(\\w+) .*?VmFlags: ([^\\n]*)"
    for start, end, flags in re.findall(pattern, open("/proc/self/smaps").read(), re.M | re.S):
        if int(start, 16) <= middle < int(end, 16):
            print(flags)
"""
ON_THE_HEAP = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=0x40000000"


def advice(code="advice(call())", **environment):
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if not (setting.exists() and "[madvise]" in setting.read_text()):
        pytest.skip("this system takes no advice on huge pages")
    return {"hg", "nh"} & set(processes.script(ADVICE + code, **environment).stdout.split())


@pytest.mark.slow
def test_the_advice_to_use_huge_pages_is_taken_back_and_can_be_turned_off():
    assert advice() == {"nh"}  # which is as none, where huge pages are given only on request
    assert advice(PE_KERNELS_HUGE_PAGES="0") == set()
    assert advice(THP_MEM_ALLOC_ENABLE="1") == {"hg"}  # torch's own


def test_the_advice_of_the_allocator_stands():
    tunables = {"GLIBC_TUNABLES": f"glibc.malloc.hugetlb=1:{ON_THE_HEAP}"}
    unrelated = "advice(torch.empty(16384, 1024))"
    if advice(unrelated, **tunables) != {"hg"}:
        pytest.skip("this C library gives no advice of its own")
    assert advice(f"call(); {unrelated}", **tunables) == {"hg"}


def test_the_advice_of_the_last_user_of_the_memory_stands():
    """As numpy leaves it."""
    code = """
first = call()
used = torch.zeros(3, 16384, 1024)
start, size = ctypes.c_void_p(used.data_ptr() & -4096), ctypes.c_size_t(used.nbytes)
assert ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE) == 0
del used
advice(call())
"""
    assert advice(code, GLIBC_TUNABLES=ON_THE_HEAP) == {"hg"}
