"""Attention with a bias by distance, beside the other ways to get it, and beside none."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import pe_kernels as pe
from benchmarks.contenders import Contender

HEADS, WIDTH = 8, 64
FLEX_FROM = 128  # queries, which are one of its blocks


class Work(NamedTuple):
    is_alibi: bool  # and causal; else T5's bias, in an encoder
    queries: int
    keys: int
    backward: bool = False
    batch: int = 1

    def __str__(self) -> str:
        kind = "causal ALiBi" if self.is_alibi else "T5's bias"
        size = f"{self.queries} tokens" if self.queries > 1 else f"a step after {self.keys} tokens"
        return f"{kind}, {self.batch} x {size}{', with backward' * self.backward}"


WORK = {
    str(work): work
    for kind in (True, False)
    for work in (
        *(Work(kind, n, n) for n in (128, 512, 2048, 4096, 8192)),
        Work(kind, 128, 128, batch=16),
        *(Work(kind, 1, 2048, batch=n) for n in (1, 16)),
        *(Work(kind, n, n, backward=True) for n in (2048, 4096)),
    )
}


def contenders(work: Work, dtype: torch.dtype, device: torch.device) -> list[Contender]:
    torch.manual_seed(0)
    torch.compiler.reset()
    sizes, offset, is_causal = (work.queries, work.keys), work.keys - work.queries, work.is_alibi
    with device:
        bias = pe.ALiBi(HEADS) if work.is_alibi else pe.RelativeBias(HEADS)
        lengths = (work.queries, work.queries, work.keys, work.keys)
        grad, q, k, v = (torch.randn(work.batch, HEADS, n, WIDTH).to(dtype) for n in lengths)
        future = torch.ones(sizes, dtype=torch.bool).triu(offset + 1)
    leaves = [x.requires_grad_(work.backward) for x in (q, k, v, *bias.parameters())]

    def mask() -> Tensor:
        built = bias(*sizes, offset=offset)
        return (built.masked_fill_(future, -math.inf) if is_causal else built).to(dtype)[None]

    cached, has_future = mask().detach(), is_causal and work.queries > 1
    ways = {
        "ours": lambda: pe.relative_attention(q, k, v, bias, is_causal=is_causal, offset=offset),
        "built mask": lambda: scaled_dot_product_attention(q, k, v, mask()),
        "cached mask": lambda: scaled_dot_product_attention(q, k, v, cached),
        "no bias": lambda: scaled_dot_product_attention(q, k, v, is_causal=has_future),
    }
    if work.queries >= FLEX_FROM and (device.type == "cuda" or not work.backward):  # none on a CPU
        blocks = create_block_mask(lambda b, h, i, j: j <= i, None, None, *sizes, device)
        compiled, add = torch.compile(flex_attention, dynamic=False), bias.score_mod()
        ways["FlexAttention"] = lambda: compiled(q, k, v, add, blocks if is_causal else None)

    def step(way: Callable[[], Tensor]) -> Callable[[], Sequence[Tensor]]:
        if not work.backward:
            return lambda: [way()]
        return lambda: [y := way(), *torch.autograd.grad(y, leaves, grad, allow_unused=True)]

    everyone = [Contender(name, step(way)) for name, way in ways.items()]
    expected, allowed = everyone[1].run(), 1e-4 if dtype == torch.float32 else 0.03
    for each in everyone:
        for found, wanted in (
            zip(each.run(), expected, strict=True) if each.name != "no bias" else ()
        ):
            is_right = found is None or (found - wanted).norm() < allowed * wanted.norm()
            assert is_right, f"{each.name} is wrong"
    return everyone
