"""What is measured: the shapes, and their inputs."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Embed:
    """Lookup, scale and sinusoid. With no vocabulary, scale and sinusoid on an existing tensor."""

    batch: int
    length: int
    width: int
    vocabulary: int
    per_row: bool = False  # each batch row has its own positions
    offset: int = 0
    dropout: float = 0.0

    def __str__(self) -> str:
        sizes = f"{self.batch}x{self.length}x{self.width}"
        name = f"embed {sizes} of {self.vocabulary}" if self.vocabulary else f"add {sizes}"
        return "dropout " * bool(self.dropout) + name + " per-row" * self.per_row

    @property
    def elements(self) -> int:
        return self.batch * self.length * self.width

    @property
    def scale(self) -> float:
        return float(self.width**0.5)

    def tensors(self, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
        shape = (self.vocabulary,) if self.vocabulary else (self.batch, self.length)
        return [torch.randn(*shape, self.width, device=device).div_(self.scale).to(dtype)]

    def ids(self, device: torch.device) -> Tensor | None:
        """Zipf's law, with the frequent tokens spread over the vocabulary."""
        if not self.vocabulary:
            return None
        odds = 1 / torch.arange(1, self.vocabulary + 1)
        ranks = torch.multinomial(odds, self.batch * self.length, replacement=True)
        return torch.randperm(self.vocabulary)[ranks].view(self.batch, self.length).to(device)


@dataclass(frozen=True)
class Rotate:
    """Rotary on q and k, each (batch, heads, length, width)."""

    batch: int
    q_heads: int
    k_heads: int
    length: int
    width: int
    transposed: bool = False  # views of (batch, length, heads, width), as projections give them
    layout: str = "half"
    turned: int = 0  # channels, if not all
    per_row: bool = False
    offset: int = 0

    def __str__(self) -> str:
        name = f"rotary {self.batch}x{self.q_heads}+{self.k_heads}x{self.length}x{self.width}"
        name += " transposed" * self.transposed + " interleaved" * (self.layout != "half")
        return name + f" first {self.turned}" * bool(self.turned) + " per-row" * self.per_row

    @property
    def elements(self) -> int:
        return self.batch * (self.q_heads + self.k_heads) * self.length * self.width

    @property
    def dim(self) -> int:
        return self.turned or self.width

    def tensors(self, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
        def make(heads: int) -> Tensor:
            x = torch.randn(self.batch, self.length, heads, self.width, device=device).to(dtype)
            return x.transpose(1, 2) if self.transposed else x.transpose(1, 2).contiguous()

        return [make(self.q_heads), make(self.k_heads)]


@dataclass(frozen=True)
class NormRotate(Rotate):
    """The RMS norm of q and k, each with a weight, and then rotary."""

    transposed: bool = True
    across_heads: bool = False
    axes: tuple[int, ...] = ()  # the channels of each, for a video

    def __str__(self) -> str:
        name = super().__str__().replace("rotary", "norm_rotate")
        return name + " across heads" * self.across_heads + " three axes" * bool(self.axes)

    def tensors(self, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
        counts = (self.q_heads, self.k_heads) if self.across_heads else (1, 1)
        weights = [torch.rand(count * self.width, device=device) + 0.5 for count in counts]
        return super().tensors(dtype, device) + [each.to(dtype) for each in weights]


@dataclass(frozen=True)
class Projections:
    """From q, k and v as projections give them to the same after a norm and rotary."""

    batch: int
    lengths: tuple[int, ...]  # of each stream
    q_heads: int
    k_heads: int
    width: int
    norm: str | None = "rms"  # with weights, and "layer" with biases too
    layout: str = "half"
    fused: bool = True  # or else there are q and k alone
    megatron: bool = False  # grouped heads, and the sequence first

    def __str__(self) -> str:
        heads = [self.q_heads, *[self.k_heads] * (1 + self.fused)]
        sizes = "x".join(
            "+".join(map(str, each)) for each in ([self.batch], self.lengths, heads, [self.width])
        )
        name = f"{'split_qkv' if self.fused else 'norm_rotate'} {sizes}, {self.norm or 'no'} norm"
        return name + ", grouped" * self.megatron

    @property
    def seq_dim(self) -> int:
        return 0 if self.megatron else 1

    def shapes(self) -> list[tuple[int, ...]]:
        """For each stream, those of its data and then those of its weights and biases."""
        found = []
        for length in self.lengths:
            tokens = (length, self.batch) if self.megatron else (self.batch, length)
            if self.fused:
                found.append((*tokens, (self.q_heads + 2 * self.k_heads) * self.width))
            else:
                found += [(*tokens, heads, self.width) for heads in (self.q_heads, self.k_heads)]
            found += [(self.width,)] * {None: 0, "rms": 2, "layer": 4}[self.norm]
        return found


Workload = Embed | Rotate


def positions(work: Workload, device: torch.device) -> Tensor | None:
    """Left padding of a different length in each row, or the frame, row and column of a patch."""
    if isinstance(work, NormRotate) and work.axes:
        patch = torch.arange(work.length, device=device)
        return torch.stack((patch // 1024, patch // 32 % 32, patch % 32), -1)
    if not work.per_row:
        return None
    pads = torch.randint(work.length // 4, (work.batch, 1))
    return (torch.arange(work.length) - pads).clamp(min=0).to(device)


def parse(text: str) -> Workload:
    """``embed:batch,length,width,vocabulary``, or another op's ``batch,q heads,k heads,...``."""
    name, _, sizes = text.partition(":")
    numbers = [int(each) for each in sizes.split(",") if each.strip().isdigit() and int(each)]
    kinds = {"embed": (Embed, 4), "rotary": (Rotate, 5), "norm_rotate": (NormRotate, 5)}
    if name in kinds and len(numbers) == sizes.count(",") + 1 == kinds[name][1]:
        return kinds[name][0](*numbers)
    raise ValueError(
        f"--shape must be embed:B,S,D,V, or rotary: or norm_rotate:B,HQ,HK,S,D, got {text!r}"
    )


MAIN: list[Workload] = [
    Embed(32, 128, 512, 37000),
    Embed(16, 1024, 1024, 32000),
    Embed(1, 32768, 1024, 32000),
    Rotate(8, 12, 12, 256, 64),
    Rotate(8, 12, 12, 256, 64, transposed=True),
    Rotate(1, 32, 8, 8192, 128),
    Rotate(1, 32, 8, 8192, 128, transposed=True),
    NormRotate(2, 16, 8, 2048, 128),
    NormRotate(1, 32, 8, 8192, 128),
    NormRotate(1, 24, 24, 4608, 128, layout="interleaved", axes=(16, 56, 56)),
    NormRotate(1, 12, 12, 8192, 128, across_heads=True),
]
MAIN += [replace(work, dropout=0.1) for work in MAIN if isinstance(work, Embed)]
VARIANTS: list[Workload] = [
    Embed(16, 1024, 1024, 0),
    Embed(16, 1024, 1024, 32000, per_row=True),
    Embed(12, 1500, 1280, 51865),
    Rotate(4, 32, 8, 2048, 128, transposed=True, per_row=True),
    Rotate(1, 32, 8, 8192, 128, transposed=True, layout="interleaved"),
    Rotate(1, 32, 8, 8192, 128, transposed=True, turned=32),
    Rotate(5, 15, 5, 3000, 64, transposed=True),
    NormRotate(4, 16, 16, 1024, 72, transposed=False),
]
ONE_TOKEN: list[Workload] = [
    Embed(1, 1, 1024, 32000, offset=1000),
    Rotate(1, 32, 8, 1, 128, offset=1000),
    NormRotate(1, 32, 8, 1, 128, offset=1000),
]
LENGTHS: list[Workload] = [Embed(1, 2**20 // 10**n, 256, 32000) for n in (3, 2, 1, 0)]
