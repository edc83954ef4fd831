"""Lets the norm of q or k wait for the rotation, so that the two take one pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pe_kernels.backends import state
from pe_kernels.core import private
from pe_kernels.encodings import Rotary
from pe_kernels.functional import norm_rotate
from pe_kernels.hf import swap
from pe_kernels.hf.standins import StandIn, real
from pe_kernels.ops.rope.op import ROPE
from pe_kernels.ops.rope.schema import RopeArgs

_HEADS = 2  # the dim that a token's channels are split into


@dataclass
class Norm:
    """What the probe found a module to be: the RMS norm of its input's last dim."""

    kind: type[nn.Module]
    forwards: tuple[Callable[..., Any], ...]  # the one that was probed
    settings: swap.Settings
    width: int
    weight: str | None
    eps: float
    weight_offset: float

    def holds_for(self, module: Any) -> bool:
        """Whether calling ``module`` would still compute this, and do nothing else."""
        if type(module) is not self.kind or not private.is_untouched(module, self.forwards):
            return False
        return swap.still_has(module, self.settings) and not private.has_global_hooks()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"forwards": self.kind.forward in self.forwards}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, forwards=(state["kind"].forward,) * state["forwards"])


class Later:
    """Is called in place of a norm module, and does not run it."""

    def __init__(self, module: nn.Module, norm: Norm) -> None:
        self._module, self._norm = module, norm

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, norm = self._module, self._norm
        if len(args) == 1 and not kwargs and _is_plain(x := args[0]) and x.shape[-1] == norm.width:
            weight = None if norm.weight is None else module._parameters.get(norm.weight)
            if norm.weight is None or _is_plain(weight):
                return Normed(Pending(module, norm, weight, x), x)
        return module(*real(args), **real(kwargs))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _is_plain(x: Any) -> bool:
    if type(x) is Tensor or type(x) is nn.Parameter:
        return True
    return isinstance(x, Tensor) and not hasattr(type(x), "__tensor_flatten__")


class Pending:
    """One call of a norm. Its views share the result, if that has to be made after all."""

    def __init__(self, module: nn.Module, norm: Norm, weight: Tensor | None, x: Tensor) -> None:
        self.module, self.norm, self.weight, self.x = module, norm, weight, x
        self.result: Tensor | None = None


class Waiting(StandIn):
    """Stands in for normed q or k."""

    raw: Tensor  # of its rank, dtype and device

    def dim(self) -> int:
        return self.raw.dim()

    @property
    def dtype(self) -> torch.dtype:
        return self.raw.dtype

    @property
    def device(self) -> torch.device:
        return self.raw.device


class Normed(Waiting):
    """The result of a norm, after some changes of view.

    Args:
        raw: The norm's input, after the same changes.
        steps: Each change, as a method's name and arguments.
        heads: The dim of ``raw`` that shares the mean with its last, once that has been split.
    """

    def __init__(
        self, pending: Pending, raw: Tensor, steps: tuple[Any, ...] = (), heads: int | None = None
    ) -> None:
        self.pending, self.raw, self.steps, self.heads = pending, raw, steps, heads

    def real(self) -> Tensor:
        pending = self.pending
        if pending.result is None:
            pending.result = pending.module(pending.x)
        result: Tensor = pending.result
        for name, args in self.steps:
            result = getattr(result, name)(*args)
        return result

    @property
    def shape(self) -> torch.Size:
        return self.raw.shape

    def can_fuse(self, seq_dim: int) -> bool:
        return self.pending.result is None and self.heads not in (0, seq_dim)

    def transpose(self, dim0: int, dim1: int) -> Any:
        raw = self.raw.transpose(dim0, dim1)
        rank = raw.dim()
        dims = (dim0 % rank, dim1 % rank)
        if rank - 1 in dims:
            return self.real().transpose(dim0, dim1)
        heads = sum(dims) - self.heads if self.heads in dims else self.heads
        return Normed(self.pending, raw, (*self.steps, ("transpose", dims)), heads)

    def view(self, *sizes: Any, **options: Any) -> Any:
        if options or isinstance(sizes[0], torch.dtype):
            return self.real().view(*sizes, **options)
        return self._reshaped(self.raw.reshape(*sizes), "view")

    def reshape(self, *args: Any, **kwargs: Any) -> Any:
        return self._reshaped(self.raw.reshape(*args, **kwargs), "reshape")

    def unflatten(self, *args: Any, **kwargs: Any) -> Any:
        return self._reshaped(self.raw.unflatten(*args, **kwargs), "reshape")

    def _reshaped(self, raw: Tensor, name: str) -> Any:
        before, steps = self.raw.shape, (*self.steps, (name, (raw.shape,)))
        if self.heads is None and raw.shape[-1] == before[-1]:
            return Normed(self.pending, raw, steps)
        if len(before) == 3 and raw.dim() == 4 and raw.shape[:_HEADS] == before[:_HEADS]:
            return Normed(self.pending, raw, steps, _HEADS)
        return getattr(self.real(), name)(raw.shape)

    def joined(self, parts: Sequence[Any], dim: int) -> "Streams | None":
        if all(isinstance(each, Normed) and each.dtype == self.dtype for each in parts):
            return Streams(list(parts), dim % self.dim())
        return None


class Streams(Waiting):
    """Tensors that were normed apart, each with its own weight, and then joined (Flux)."""

    def __init__(self, parts: list[Normed], along: int) -> None:
        self.parts, self.along, self.raw = parts, along, parts[0].raw
        self.result: Tensor | None = None

    def real(self) -> Tensor:
        if self.result is None:
            self.result = torch.cat([each.real() for each in self.parts], self.along)
        return self.result

    @property
    def shape(self) -> torch.Size:
        sizes = list(self.parts[0].shape)
        sizes[self.along] = sum(each.shape[self.along] for each in self.parts)
        return torch.Size(sizes)

    def can_fuse(self, seq_dim: int) -> bool:
        is_waiting = self.result is None and self.along == seq_dim
        return is_waiting and all(each.can_fuse(seq_dim) for each in self.parts)


def rotate(
    encoding: Rotary, tensors: Sequence[Any], positions: Tensor, seq_dim: int
) -> tuple[Tensor, ...]:
    """Each of ``tensors``, normed if it still waits for that, and rotated."""
    if len(tensors) == 2 and _share_a_norm(tensors[0], tensors[1], seq_dim):
        return _norm_rotate(encoding, tensors[0], tensors[1], positions, seq_dim)  # type: ignore[no-any-return]
    given = [x.real() if isinstance(x, Waiting) and not x.can_fuse(seq_dim) else x for x in tensors]
    if len(given) == 2 and _are_alike(*given):
        return tuple(encoding.forward(given[0], given[1], positions=positions, seq_dim=seq_dim))
    return tuple(_rotate_one(encoding, x, positions, seq_dim) for x in given)


def _share_a_norm(q: Any, k: Any, seq_dim: int) -> bool:
    if type(q) is not Normed or type(k) is not Normed or q.heads != k.heads:
        return False
    first, second = q.pending.norm, k.pending.norm
    if first.eps != second.eps or first.weight_offset != second.weight_offset:
        return False
    return q.can_fuse(seq_dim) and k.can_fuse(seq_dim) and _are_alike(q.raw, k.raw)


def _are_alike(q: Any, k: Any) -> bool:
    if not (isinstance(q, Tensor) and isinstance(k, Tensor)):
        return False
    return q.dtype == k.dtype and q.shape[-1] == k.shape[-1] and q.dim() == k.dim()


def _rotate_one(encoding: Rotary, x: Any, positions: Tensor, seq_dim: int) -> Any:
    if isinstance(x, Normed):
        return _norm_rotate(encoding, x, None, positions, seq_dim)
    if not isinstance(x, Streams):
        return encoding.forward(x, positions=positions, seq_dim=seq_dim)
    lengths = [each.shape[seq_dim] for each in x.parts]
    cut = positions.split(lengths, -1 if encoding.axes is None else -2)
    if (
        torch.is_grad_enabled()
        or torch.compiler.is_compiling()
        or private.may_be_transformed(x.raw)
    ):
        pairs = zip(x.parts, cut, strict=True)
        return torch.cat([_norm_rotate(encoding, y, None, at, seq_dim) for y, at in pairs], seq_dim)
    whole = x.raw.new_empty(x.shape)
    for part, at, out in zip(x.parts, cut, whole.split(lengths, seq_dim), strict=True):
        norm, weight = part.pending.norm, part.pending.weight
        norm_rotate(
            part.raw, None, encoding, weight, eps=norm.eps, weight_offset=norm.weight_offset,
            across_heads=part.heads is not None, positions=at, seq_dim=seq_dim, out=out,
        )  # fmt: skip
    return whole


def _norm_rotate(encoding: Rotary, q: Normed, k: Any, positions: Tensor, seq_dim: int) -> Any:
    """The checks of the public functions would add a third to a decoding step's call."""
    norm, partner = q.pending.norm, (None, None) if k is None else (k.raw, k.pending.weight)
    args = RopeArgs(
        q.raw, partner[0], q.pending.weight, partner[1], None, None, None, positions, None, 0,
        encoding._spec, seq_dim, norm.eps, norm.weight_offset, q.heads is not None, True, False,
        state.choice,
    )  # fmt: skip
    outputs = ROPE.run(args)
    return outputs[0] if k is None else outputs
