"""Picks the encoding for one call of a model, from its positions, as the stock module does."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pe_kernels.encodings import Rotary
from pe_kernels.hf import norms
from pe_kernels.hf.standins import real

# (tensors, positions, seq_dim) -> the tensors, rotated. Some may still wait for their norm.
RotateFn = Callable[[Sequence[Any], Tensor, int], tuple[Tensor, ...]]


@dataclass(frozen=True)
class Pairs:
    """A rotation apart from the values of its frequencies."""

    layout: str
    start: int
    gain: float
    picks: tuple[int, ...]  # for each pair, its entry of signed(inv_freq)
    axes: tuple[int, ...] | None
    unzip: bool  # even channels are first moved before odd ones (DeepSeek V3)

    def arranged(self, tensors: Sequence[Any]) -> Sequence[Any]:
        if not self.unzip:
            return tensors
        return [real(x).unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2) for x in tensors]


def signed(inv_freq: Tensor) -> Tensor:
    """Every frequency that a pair may have."""
    inv_freq = inv_freq.flatten().double()
    return torch.cat((inv_freq.new_zeros(1), inv_freq, -inv_freq))


class Rotation:
    """One fixed rotation."""

    def __init__(self, pairs: Pairs, inv_freq: Tensor) -> None:
        self.pairs = pairs
        self.num_axes = None if pairs.axes is None else max(pairs.axes) + 1
        frequencies = signed(inv_freq).tolist()
        self.encoding = Rotary(
            2 * len(pairs.picks),
            layout=pairs.layout,
            frequencies=[frequencies[pick] for pick in pairs.picks],
            gain=pairs.gain,
            start=pairs.start,
            axes=pairs.axes,
        )

    def same_as(self, other: "Rotation") -> bool:
        return (self.encoding._spec, self.pairs.unzip) == (other.encoding._spec, other.pairs.unzip)

    def __call__(
        self, tensors: Sequence[Any], positions: Tensor, seq_dim: int
    ) -> tuple[Tensor, ...]:
        if self.num_axes is not None and self.num_axes != positions.shape[-1]:
            positions = positions[..., : self.num_axes]
        return norms.rotate(self.encoding, self.pairs.arranged(tensors), positions, seq_dim)


Turn = Rotation  # its name in the pickles of 0.1.0


@dataclass
class Fixed:
    """The same rotation at every length."""

    rotation: Rotation

    @property
    def pairs(self) -> Pairs:
        return self.rotation.pairs

    def pick(self, module: nn.Module, positions: Tensor, layer_type: str | None) -> RotateFn:
        return self.rotation

    def __setstate__(self, state: dict[str, Rotation]) -> None:
        (self.rotation,) = state.values()  # which 0.1.0 called turn


@dataclass
class Switched:
    """One rotation up to a length and another beyond it (longrope)."""

    short: Rotation
    long: Rotation
    length: int

    @property
    def pairs(self) -> Pairs:
        return self.short.pairs

    def pick(self, module: nn.Module, positions: Tensor, layer_type: str | None) -> RotateFn:
        is_long = positions.max() + 1 > self.length
        if (
            torch.compiler.is_compiling()
            or positions.is_meta
            or (positions.is_cuda and torch.cuda.is_current_stream_capturing())
        ):
            return functools.partial(self._either, is_long)
        return self.long if is_long else self.short

    def _either(
        self, is_long: Tensor, tensors: Sequence[Any], positions: Tensor, seq_dim: int
    ) -> tuple[Tensor, ...]:
        """A graph cannot read the length, so it computes both."""
        long, short = (
            rotation(tensors, positions, seq_dim) for rotation in (self.long, self.short)
        )
        is_long = is_long.to(positions.device)
        return tuple(torch.where(is_long, a, b) for a, b in zip(long, short, strict=True))


@dataclass
class Growing:
    """Frequencies that follow the longest recent call (dynamic NTK).

    transformers' own update keeps that length on the module, so ``unpatch`` carries on from it.
    """

    short: Rotation
    latest: tuple[int, Rotation] | None = None

    @property
    def pairs(self) -> Pairs:
        return self.short.pairs

    def pick(self, module: nn.Module, positions: Tensor, layer_type: str | None) -> RotateFn:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._pick)(module, positions, layer_type, True)  # type: ignore[no-any-return]
        return self._pick(module, positions, layer_type, False)

    def _pick(
        self, module: Any, positions: Tensor, layer_type: str | None, in_graph: bool
    ) -> RotateFn:
        from transformers import modeling_rope_utils as rope

        rope.dynamic_rope_update(lambda *args, **kwargs: None)(
            module, positions, positions, layer_type
        )
        length = int(getattr(module, f"{layer_type}_max_seq_len_cached", module.max_seq_len_cached))
        if length <= module.original_max_seq_len:
            return self.short
        latest = self.latest
        if latest is None or latest[0] != length:
            # Not the module's buffer, which a cast may have rounded.
            inv_freq, _ = rope.ROPE_INIT_FUNCTIONS["dynamic"](
                module.config, seq_len=torch.tensor(length), layer_type=layer_type
            )
            latest = self.latest = length, Rotation(self.short.pairs, inv_freq)
        return _InGraph(latest[1]) if in_graph else latest[1]


class _InGraph:
    """A rotation in torch's ops, whose frequencies are a tensor.

    The kernel's are constants of a graph, which would be compiled again for every length.
    """

    def __init__(self, rotation: Rotation) -> None:
        self.pairs, self.frequencies = rotation.pairs, rotation.encoding.frequencies

    def __call__(
        self, tensors: Sequence[Any], positions: Tensor, seq_dim: int
    ) -> tuple[Tensor, ...]:
        pairs, results = self.pairs, []
        by_pair = positions[..., None] if pairs.axes is None else positions[..., list(pairs.axes)]
        angles = by_pair.double() * self.frequencies.to(positions.device)
        start, stop = pairs.start, pairs.start + 2 * len(pairs.picks)
        sizes, dim = ((2, -1), -2) if pairs.layout == "half" else ((-1, 2), -1)
        for x in pairs.arranged(real(tensors)):
            shape = [angles.shape[0], *[1] * (x.dim() - 2), angles.shape[2]]
            shape[seq_dim] = angles.shape[1]
            work = torch.promote_types(x.dtype, torch.float32)
            cos, sin = (
                (pairs.gain * each).to(work).view(shape) for each in (angles.cos(), angles.sin())
            )
            a, b = x[..., start:stop].unflatten(-1, sizes).unbind(dim)
            turned = torch.stack((a * cos - b * sin, b * cos + a * sin), dim).flatten(-2)
            results.append(torch.cat((x[..., :start], turned.to(x.dtype), x[..., stop:]), -1))
        return tuple(results)


Schedule = Fixed | Switched | Growing
