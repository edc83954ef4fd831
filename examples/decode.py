"""Decode without end in a cache of fixed size, under YaRN, and check the logits at every step.

    python examples/decode.py

When the cache is full, it keeps its first tokens and the newer half of the rest, which it moves
down. The check keeps the same keys unrotated, and rotates them all again at every step.
"""

import argparse
import sys

import torch
from model import Size, Transformer
from torch import Tensor
from torch.nn import functional
from training import count

import pe_kernels as pe

SIZE = Size(width=64, heads=2)
FIRST, HALF = 4, 30  # slots that are never given up, and slots that one move frees
SLOTS = FIRST + 2 * HALF
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": SLOTS // 4}
CONFIG = {"head_dim": SIZE.head_width, "rope_theta": 10000.0, "rope_scaling": YARN}
ROPE = pe.Rotary.from_config(CONFIG, layout="half", seq_dim=2)
TOLERANCE = 1e-5  # for any logit, in float32


class Cache:
    """One layer's keys and values. A token's position is its slot."""

    def __init__(self) -> None:
        self.keys, self.values = torch.zeros(2, 1, SIZE.heads, SLOTS, SIZE.head_width)
        self.used = 0

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.used == SLOTS:
            older, newer = slice(FIRST, FIRST + HALF), slice(FIRST + HALF, SLOTS)
            self.move(self.keys[:, :, newer], self.keys[:, :, older])
            self.values[:, :, older] = self.values[:, :, newer]
            self.used -= HALF
        slot, self.used = self.used, self.used + 1
        self.values[:, :, slot : slot + 1] = v
        q, keys = self.add(q, k, slot)
        return functional.scaled_dot_product_attention(q, keys, self.values[:, :, : self.used])

    def move(self, keys: Tensor, destination: Tensor) -> None:
        # Every move rounds again, so this one is rare and large: no key is moved twice.
        ROPE.move(keys, offset=-HALF, out=destination)

    def add(self, q: Tensor, k: Tensor, slot: int) -> tuple[Tensor, Tensor]:
        ROPE(q, k, offset=slot, out=(q, self.keys[:, :, slot : slot + 1]))
        return q, self.keys[:, :, : slot + 1]


class UnrotatedCache(Cache):
    def move(self, keys: Tensor, destination: Tensor) -> None:
        destination.copy_(keys)

    def add(self, q: Tensor, k: Tensor, slot: int) -> tuple[Tensor, Tensor]:
        self.keys[:, :, slot : slot + 1] = k
        return ROPE(q, offset=slot), ROPE(self.keys[:, :, : slot + 1])


def step(model: Transformer, caches: list[Cache], token: Tensor) -> Tensor:
    x = model.embedding(token)
    for block, cache in zip(model.blocks, caches, strict=True):
        heads = block.qkv(block.norm(x)).unflatten(-1, (3 * SIZE.heads, -1)).transpose(1, 2)
        x = x + block.out(cache.attend(*heads.chunk(3, 1)).transpose(1, 2).flatten(2))
        x = x + block.mlp(x)
    return model.head(model.norm(x))[:, 0]


@torch.inference_mode()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tokens", type=count, default=500, help="(default: %(default)s)")
    tokens = parser.parse_args(argv).tokens
    torch.manual_seed(0)
    model, token, error = Transformer(SIZE), torch.zeros(1, 1, dtype=torch.int64), 0.0
    caches, checks = ([kind() for _ in model.blocks] for kind in (Cache, UnrotatedCache))
    for _ in range(tokens):
        logits = step(model, caches, token)
        error = max(error, float((logits - step(model, checks, token)).abs().max()))
        token = torch.multinomial(logits.softmax(-1), 1)
    print(f"{tokens} tokens in {SLOTS} slots, with a gain of {ROPE.gain:.3f}")
    print(f"largest difference in a logit: {error:.1e}, where {TOLERANCE:.0e} is allowed")
    if error > TOLERANCE:
        sys.exit("the logits differ")


if __name__ == "__main__":
    main()
