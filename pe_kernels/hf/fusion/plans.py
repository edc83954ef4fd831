"""How one kind of call of a model's rotation function maps onto the kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pe_kernels.core.backends import state
from pe_kernels.core.spec import field
from pe_kernels.hf.fusion.deferred import Deferred, Normed, Streams, real
from pe_kernels.hf.fusion.norm_measure import Norm
from pe_kernels.ops.rope import streams
from pe_kernels.ops.rope.op import ROPE
from pe_kernels.ops.rope.schema import RopeArgs

Tables = tuple[Tensor, Tensor]
Step = Callable[..., Tables]


def _from_matrices(m: Tensor) -> Tables:
    """A 2 x 2 matrix for each pair, as a cosine and a sine for each channel."""
    cos = torch.stack((m[..., 0, 0], m[..., 1, 1]), -1)
    return cos.flatten(-2), torch.stack((-m[..., 0, 1], m[..., 1, 0]), -1).flatten(-2)


# The ways in which models get from their tables to cos and sin, one step after another.
FROM_TWO: list[Step | None] = [None, lambda a, b: (b, a), lambda a, b: (a, -b)]
FROM_ONE: list[Step | None] = [
    lambda z: (z.real, z.imag),
    lambda angles: (angles.cos(), angles.sin()),
    lambda both: (both.chunk(2, -1)[0], both.chunk(2, -1)[1]),
    lambda both: (both.chunk(2, -1)[1], both.chunk(2, -1)[0]),
    _from_matrices,
]
ENTRIES: list[Step | None] = [
    None,
    lambda cos, sin: (cos[..., : cos.shape[-1] // 2], sin[..., : sin.shape[-1] // 2]),
    lambda cos, sin: (cos[..., 0::2], sin[..., 1::2]),
]


def _shared_by_a_launch(norm: Norm) -> tuple[Any, ...]:
    return norm.eps, norm.weight_offset, norm.center, norm.head_dim


def starts_at_zero(plan: "Plan") -> bool:
    """Whether it would also do for inputs with further channels, which it leaves as they are."""
    return not (plan.unzips or plan.splits_heads) and field(plan.spec, "start") == 0


def add_batch(cos: Tensor, sin: Tensor) -> Tables:
    return cos[None], sin[None]


@dataclass(frozen=True)
class Plan:
    """``rotation_check`` finds the one that reproduces a function."""

    inputs: slice  # of the call's tensors; the others are its tables
    tables: slice
    steps: tuple[Step, ...]
    seq_dim: int | None  # None if the tables broadcast
    spec: str
    unzips: bool  # even channels are first moved before odd ones (DeepSeek V3)
    splits_heads: bool  # the input is (B, S, H * D), and the tables are (B, H, S, D) (LTX-2)
    skips_prefix: bool  # the input has more tokens, of which the first do not rotate (DINOv3)
    dtypes: tuple[torch.dtype, ...]  # of the results
    nones: tuple[None, ...] | None  # what follows them in the tuple, if there is one
    is_contiguous: bool = False  # so are the results, and else they follow the inputs' order

    def run(self, tensors: Sequence[Any], is_contiguous: bool = False) -> Any:
        xs, tables = tensors[self.inputs], tensors[self.tables]
        for step in self.steps:
            tables = step(*tables)
        cos, sin = tables
        if self.unzips:
            xs = [real(x).unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2) for x in xs]
        if self.splits_heads:
            xs = [x.unflatten(-1, (cos.shape[1], -1)) for x in xs]
            cos, sin = cos.transpose(1, 2), sin.transpose(1, 2)
        if self.skips_prefix:
            padding = (0, 0, xs[0].shape[-2] - cos.shape[-2], 0)
            cos, sin = nn.functional.pad(cos, padding, value=1), nn.functional.pad(sin, padding)
        dtypes = self.dtypes
        if len(xs) == 2 and dtypes[0] == dtypes[1] and self._are_alike(*xs):
            results = self._launch(xs[0], xs[1], cos, sin, dtypes[0])
        else:
            results = tuple([self._one(x, cos, sin, dtypes[n]) for n, x in enumerate(xs)])
        if self.splits_heads:
            results = tuple([y.flatten(-2) for y in results])
        # A view that works on the model's own results must work on ours.
        if is_contiguous or self.is_contiguous or type(xs[0]) is Streams:
            results = tuple([y.contiguous() for y in results])
        return results[0] if self.nones is None else results + self.nones

    def _are_alike(self, q: Any, k: Any) -> bool:
        if not isinstance(q, Deferred):
            return not isinstance(k, Deferred)
        if type(q) is Streams and type(k) is Streams and len(q.parts) == len(k.parts):
            are_alike = all(map(self._are_alike, q.parts, k.parts))
            return are_alike and q.can_fuse(self.seq_dim) and k.can_fuse(self.seq_dim)
        if type(q) is not Normed or type(k) is not Normed or q.heads != k.heads:
            return False
        a, b = q.call.norm, k.call.norm
        is_same = a is b or _shared_by_a_launch(a) == _shared_by_a_launch(b)
        return is_same and q.can_fuse(self.seq_dim) and k.can_fuse(self.seq_dim)

    def _one(self, x: Any, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tensor:
        if isinstance(x, Deferred) and not x.can_fuse(self.seq_dim):
            x = x.real()
        return self._launch(x, None, cos, sin, dtype)[0]  # type: ignore[no-any-return]

    def _launch(self, q: Any, k: Any, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Any:
        if type(q) is not Streams:
            return ROPE.run(self._call(q, k, cos, sin, dtype))
        parts = zip(q.parts, [None] * len(q.parts) if k is None else k.parts, strict=True)
        calls = [self._call(a, b, cos, sin, dtype) for a, b in parts]
        return streams.run(streams.placed("q", calls))

    def _call(self, q: Any, k: Any, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> RopeArgs:
        """The op's arguments. The checks of the public functions would slow a decoding step."""
        args = RopeArgs(q, k)
        args.cos, args.sin, args.spec, args.seq_dim = cos, sin, self.spec, self.seq_dim
        args.backend = state.choice
        if isinstance(q, Normed):
            norm = q.call.norm
            if q.heads is not None and self.seq_dim is None:
                args.seq_dim = 3 - q.heads
            args.norm, args.center, args.eps = True, norm.center, norm.eps
            args.weight_offset = norm.weight_offset
            args.across_heads = q.heads is not None and not norm.heads
            args.q, args.q_weight, args.q_bias = q.raw, q.call.weight, q.call.bias
            if k is not None:
                args.k, args.k_weight, args.k_bias = k.raw, k.call.weight, k.call.bias
        # Where the model's result is wider than its input, as under autocast, so is ours.
        if args.q.dtype != dtype:
            args.q = args.q.to(dtype)
        if args.k is not None and args.k.dtype != dtype:
            args.k = args.k.to(dtype)
        return args
