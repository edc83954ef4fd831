"""Memory that is not as a tensor's sizes say, and the advice that a call gives about its own."""

import pytest
import torch

import pe_kernels as pe
from pe_kernels.backends import cpp
from tests.support import backends, processes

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
    CALLS[name](given)  # so that its plan is remembered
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
    if backends.current() == "triton":
        pytest.skip("Triton's own launcher asks for an address to write to")
    originals = arguments(device)
    given = {key: x._lazy_clone() for key, x in originals.items()}
    CALLS[name](given)
    assert given[name].const_data_ptr() == originals[name].const_data_ptr()


HUGE_PAGES = """
import re, torch, pe_kernels as pe

y = pe.Sinusoidal(1024)(torch.zeros(1, 1024).expand(16384, -1))
middle = y.data_ptr() + y.nbytes // 2
pattern = r"^(\\w+)-(\\w+) .*?VmFlags: ([^\\n]*)"
for start, end, flags in re.findall(pattern, open("/proc/self/smaps").read(), re.M | re.S):
    if int(start, 16) <= middle < int(end, 16):
        print(flags)
"""


def test_the_advice_to_use_huge_pages_is_taken_back_and_can_be_turned_off():
    if not cpp.BACKEND._huge_pages:
        pytest.skip("this system takes no advice on huge pages")

    def advice(**environment):
        return {"hg", "nh"} & set(processes.script(HUGE_PAGES, **environment).stdout.split())

    assert advice() == {"nh"}  # which is as none, where huge pages are given only on request
    assert advice(PE_KERNELS_HUGE_PAGES="0") == set()
    assert advice(THP_MEM_ALLOC_ENABLE="1") == {"hg"}  # torch's own
