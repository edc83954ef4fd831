"""A small causal Transformer over bytes, with a choice of position layers.

This module imports none of its neighbours, so it also works as ``examples.model``.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

import pe_kernels as pe

Split = Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]


@dataclass(frozen=True)
class Size:
    length: int = 128
    width: int = 128
    heads: int = 4
    layers: int = 2
    vocabulary: int = 256

    @property
    def head_width(self) -> int:
        return self.width // self.heads


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        width = size.width
        # LayerNorm subtracts the mean over channels, which would erase pe.Normalized entirely.
        self.norm = nn.RMSNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.RMSNorm(width),
            nn.Linear(width, 4 * width, bias=False),
            nn.GELU(),
            nn.Linear(4 * width, width, bias=False),
        )

    def forward(self, x: Tensor, split: Split, bias: nn.Module | None) -> Tensor:
        q, k, v = (each.transpose(1, 2) for each in split(self.qkv(self.norm(x))))
        if bias is None:
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            mixed = pe.relative_attention(q, k, v, bias, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    """Maps ``(B, S)`` tokens to logits. Position enters in up to three places.

    Args:
        encoding: Added to the token rows, by ``pe.Embedding``.
        rotary: Turns queries and keys in every layer.
        bias: Added to the attention scores of every layer.
        dropout: Of the token rows, after their encoding.
    """

    def __init__(
        self,
        size: Size,
        *,
        encoding: nn.Module | None = None,
        rotary: nn.Module | None = None,
        bias: nn.Module | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.embedding = pe.Embedding(
            size.vocabulary, size.width, encoding, scale=size.width**0.5, dropout=dropout
        )
        nn.init.normal_(self.embedding.weight, std=size.width**-0.5)
        self.heads, self.rotary, self.bias = size.heads, rotary, bias
        self.blocks = nn.ModuleList(Block(size) for _ in range(size.layers))
        self.norm = nn.RMSNorm(size.width)
        self.head = nn.Linear(size.width, size.vocabulary, bias=False)

    def split(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From a projection to q, k and v, each (batch, length, heads, head width)."""
        return pe.split_qkv(qkv, self.rotary, heads=self.heads)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x, self.split, self.bias)
        return self.head(self.norm(x))


def with_kernels(size: Size, dropout: float = 0.0) -> Transformer:
    """The demo's model: sinusoids added to the tokens, and rotary in attention."""
    rotary = pe.Rotary(size.head_width, layout="half")
    return Transformer(size, encoding=pe.Sinusoidal(size.width), rotary=rotary, dropout=dropout)


def the_usual_way(size: Size, dropout: float = 0.0) -> Transformer:
    """The same model on cached float32 tables. From the same seed it has the same weights."""
    positions = torch.arange(size.length)
    model = UsualTransformer(size, rotary=UsualRotary(size.head_width, positions))
    model.embedding = UsualEmbedding(model.embedding.weight, positions, dropout)
    return model


def usual_angles(dim: int, positions: Tensor) -> Tensor:
    return torch.outer(positions.float(), 1 / 10000 ** (torch.arange(0, dim, 2) / dim))


class UsualTransformer(Transformer):
    def split(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).unbind(2)
        return *self.rotary(q, k, seq_dim=1), v


class UsualEmbedding(nn.Module):
    def __init__(self, weight: nn.Parameter, positions: Tensor, dropout: float = 0.0) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.weight, self.scale = weight, weight.shape[1] ** 0.5
        angles = usual_angles(weight.shape[1], positions)
        table = torch.stack((angles.sin(), angles.cos()), -1).flatten(1)
        self.register_buffer("table", table, persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        rows = functional.embedding(ids, self.weight) * self.scale
        return self.dropout(rows + self.table[: ids.shape[1]])


class UsualRotary(nn.Module):
    def __init__(self, dim: int, positions: Tensor) -> None:
        super().__init__()
        angles = usual_angles(dim, positions).repeat(1, 2)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, q: Tensor, k: Tensor, *, seq_dim: int) -> tuple[Tensor, Tensor]:
        length = q.shape[seq_dim]
        shape = (length, *[1] * (q.dim() - seq_dim - 2), -1)
        cos, sin = self.cos[:length].view(shape), self.sin[:length].view(shape)

        def turn(x: Tensor) -> Tensor:
            first, second = x.chunk(2, -1)
            return x * cos + torch.cat((-second, first), -1) * sin

        return turn(q), turn(k)
