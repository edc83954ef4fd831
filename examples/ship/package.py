"""Packages a small model with AOTInductor, for ``run.cpp``. It prints the libraries to load.

python examples/ship/package.py model.pt2
"""

import sys

import torch
from torch import Tensor, nn
from torch.nn import functional

import pe_kernels as pe


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = pe.Embedding(100, 32, pe.Sinusoidal(32), scale=32**0.5)
        self.qkv = nn.Linear(32, 96)
        self.rope = pe.Rotary(16, layout="half", seq_dim=2)
        self.q_weight, self.k_weight = (nn.Parameter(torch.ones(16)) for _ in range(2))

    def forward(self, ids: Tensor) -> Tensor:
        q, k, v = self.qkv(self.embedding(ids)).unflatten(-1, (6, 16)).transpose(1, 2).chunk(3, 1)
        q, k = pe.norm_rotate(q, k, self.rope, self.q_weight, self.k_weight)
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def build() -> Attention:
    torch.manual_seed(0)
    return Attention().eval()


def main(path: str) -> None:
    example, shapes = torch.arange(8)[None], {"ids": {1: torch.export.Dim.DYNAMIC}}
    program = torch.export.export(build(), (example,), dynamic_shapes=shapes)
    torch._inductor.aoti_compile_and_package(program, package_path=path)
    print(*pe.library_paths(), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1])
