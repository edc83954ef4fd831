"""The functions that ``csrc/torch/triton.cpp`` calls, each with a struct's bytes and a stream.

The C++ op has checked the call, allocated its results and made its device current.
"""

import torch

from pe_kernels.core.spec import KINDS
from pe_kernels.ops.add.triton import plan_add
from pe_kernels.ops.common.triton import interface
from pe_kernels.ops.common.triton.launch import Launch, Launcher, called_from_cpp
from pe_kernels.ops.embed_backward.triton.sort_ids import plan_find_starts, plan_narrow, plan_sort
from pe_kernels.ops.embed_backward.triton.sums import plan_sums
from pe_kernels.ops.embed_sum.triton import plan_embed_sum
from pe_kernels.ops.rope.triton.frequencies import plan_convert
from pe_kernels.ops.rope.triton.norm_tiling import plan_norm
from pe_kernels.ops.rope.triton.rotate import plan_rotate


def _plan_encode(a: interface.Encode) -> list[Launch]:
    plan = plan_rotate if KINDS[a.g.kind] == "rotary" else plan_add
    return [plan(a.g, a.io)]


encode = Launcher(interface.Encode, _plan_encode)
embed_backward = Launcher(interface.EmbedBackward, plan_sums)
embed_sum = Launcher(interface.EmbedSum, plan_embed_sum)
norm_rotate = Launcher(interface.Norm, plan_norm)
convert_frequencies = Launcher(interface.Frequencies, plan_convert)
sort_ids = Launcher(interface.SortIds, plan_sort)
narrow_ids = Launcher(interface.SortIds, plan_narrow)
find_starts = Launcher(interface.SortIds, plan_find_starts)


@called_from_cpp
def is_capturing(data: bytes, stream: int) -> bool:
    return torch.cuda.is_current_stream_capturing()


@called_from_cpp
def raise_any_fault(data: bytes, stream: int) -> None:
    """Any call that reaches the device does. This one does not wait, and a capture allows it."""
    torch.cuda.mem_get_info()
