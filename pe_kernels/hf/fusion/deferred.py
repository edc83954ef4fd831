"""A norm of q or k that waits for the rotation, so that the two take one pass."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from pe_kernels.core import private
from pe_kernels.hf.fusion.norm_measure import Norm

_HEADS = 2  # the dim that a token's channels are split into
# For explain: the norms whose latest eager call was not fused. A WeakSet is slower.
RAN_ALONE: set["weakref.ref[nn.Module]"] = set()


class Deferred:
    """Takes the place of a tensor, within the code that ``rewrite`` has edited."""

    shape: torch.Size
    dtype: torch.dtype
    requires_grad: bool
    raw: Tensor  # an input of the norm, with this rank and device

    def real(self) -> Tensor:
        """What the unpatched model has in its place."""
        raise NotImplementedError

    def can_fuse(self, seq_dim: int | None) -> bool:
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return self.raw.device

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.real(), name)


def real(value: Any) -> Any:
    return value.real() if isinstance(value, Deferred) else value


def stand_in(value: Any) -> Any:
    """A tensor like the real one, which goes on waiting."""
    is_deferred = isinstance(value, Deferred)
    return value.raw.new_zeros(value.shape, dtype=value.dtype) if is_deferred else value


class NormCall:
    """One call of a norm. Its views share the result, if that has to be made after all."""

    result: Tensor | None = None
    edits: int | None = None

    def __init__(
        self, module: nn.Module, norm: Norm, x: Tensor, weight: Tensor | None, bias: Tensor | None
    ) -> None:
        self.needs_grad = x.requires_grad or (weight is not None and weight.requires_grad)
        self.module, self.norm, self.x, self.weight, self.bias = module, norm, x, weight, bias
        if not is_dynamo_compiling():
            self.edits = private.edit_count(x)
            if RAN_ALONE:
                RAN_ALONE.discard(weakref.ref(module))

    def is_waiting(self) -> bool:
        """Raises after a write to its input that the code did not show."""
        if self.result is not None:
            return False
        if self.edits is None or is_dynamo_compiling() or self.edits == private.edit_count(self.x):
            return True
        raise RuntimeError(
            f"the input of a {type(self.module).__name__} was written to before its result was "
            "rotated, which a patched model cannot follow; call pe_kernels.hf.unpatch on this "
            "attention module"
        )


class Normed(Deferred):
    """The result of a norm, after some changes of view.

    Args:
        raw: The norm's input, after the same changes.
        steps: Each change, as a method's name and arguments.
        heads: The dim of ``raw`` that has the heads, if they share the mean or have weights of
            their own.
    """

    def __init__(
        self, call: NormCall, raw: Tensor, steps: tuple[Any, ...] = (), heads: int | None = None
    ) -> None:
        self.call, self.raw, self.steps, self.heads = call, raw, steps, heads
        self.shape, self.dtype, self.requires_grad = raw.shape, call.norm.dtype, call.needs_grad

    def real(self) -> Tensor:
        call = self.call
        if call.is_waiting():
            call.result = call.module(call.x)
            if not is_dynamo_compiling():
                RAN_ALONE.add(weakref.ref(call.module, RAN_ALONE.discard))
        result: Any = call.result
        for name, args in self.steps:
            result = getattr(result, name)(*args)
        return result  # type: ignore[no-any-return]

    def can_fuse(self, seq_dim: int | None) -> bool:
        if not self.call.is_waiting():  # its result may have been written to
            return False
        if self.heads is None:
            return True
        return self.heads in (1, 2) if seq_dim is None else self.heads == (1 if seq_dim == 2 else 2)

    def transpose(self, dim0: int, dim1: int) -> Any:
        raw, rank = self.raw.transpose(dim0, dim1), len(self.shape)
        dims = (dim0 % rank, dim1 % rank)
        if rank - 1 in dims:
            return self.real().transpose(dim0, dim1)
        heads = sum(dims) - self.heads if self.heads in dims else self.heads
        return Normed(self.call, raw, (*self.steps, ("transpose", dims)), heads)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        is_same = len(args) == 1 and not kwargs and args[0] is self.dtype
        return self if is_same else self.real().to(*args, **kwargs)

    def view(self, *sizes: Any, **options: Any) -> Any:
        if options or isinstance(sizes[0], torch.dtype):
            return self.real().view(*sizes, **options)
        return self._reshaped(self.raw.reshape(*sizes))

    def reshape(self, *args: Any, **kwargs: Any) -> Any:
        return self._reshaped(self.raw.reshape(*args, **kwargs))

    def unflatten(self, *args: Any, **kwargs: Any) -> Any:
        return self._reshaped(self.raw.unflatten(*args, **kwargs))

    def _reshaped(self, raw: Tensor) -> Any:
        before, steps = self.shape, (*self.steps, ("reshape", (raw.shape,)))
        if self.heads is None and raw.shape[-1] == before[-1]:
            return Normed(self.call, raw, steps)
        if len(before) == 3 and raw.dim() == 4 and raw.shape[:_HEADS] == before[:_HEADS]:
            return Normed(self.call, raw, steps, _HEADS)
        return self.real().reshape(raw.shape)


class Streams(Deferred):
    """Tensors that were normed apart, each with its own weight, and then joined (Flux)."""

    def __init__(self, parts: Sequence[Normed], along: int) -> None:
        self.parts, self.along, self.raw, self.dtype = parts, along, parts[0].raw, parts[0].dtype
        sizes = list(parts[0].shape)
        sizes[along] = sum([each.shape[along] for each in parts])
        self.shape = torch.Size(sizes)
        self.requires_grad = any([each.requires_grad for each in parts])  # noqa: C419
        self.result: Tensor | None = None

    def real(self) -> Tensor:
        if self.result is None:
            self.result = torch.cat([each.real() for each in self.parts], self.along)
        return self.result

    def can_fuse(self, seq_dim: int | None) -> bool:
        is_waiting = self.result is None and self.along == seq_dim
        return is_waiting and all(each.can_fuse(seq_dim) for each in self.parts)


def cat(parts: Sequence[Any], dim: int = 0) -> Any:
    if all(type(each) is Normed and each.dtype == parts[0].dtype for each in parts):
        along = dim % len(parts[0].shape)
        others = [(*each.shape[:along], *each.shape[along + 1 :]) for each in parts]
        if all(each == others[0] for each in others):
            return Streams(parts, along)
    return torch.cat([real(each) for each in parts], dim)
