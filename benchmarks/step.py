"""A whole training step of the examples' Transformer, beside its position layers alone."""

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.contenders import Contender
from examples.model import Size, Transformer, the_usual_way, with_kernels

SETTINGS = {
    "cpu": (4, Size(length=512, width=512, heads=8, layers=2, vocabulary=8000), torch.float32),
    "cuda": (
        8,
        Size(length=2048, width=2048, heads=16, layers=4, vocabulary=32000),
        torch.bfloat16,
    ),
}


def _pair(name: str, model: Transformer, size: Size, ids: Tensor) -> list[Contender]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    weight = model.embedding.weight
    x = torch.randn(*ids.shape, size.width).to(weight)
    qkv, head_grads = x.repeat(1, 1, 3).requires_grad_(), [x.unflatten(-1, (size.heads, -1))] * 3

    def whole() -> list[Tensor]:
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(ids).flatten(0, 1), ids.roll(-1, 1).flatten())
        loss.backward()
        optimizer.step()
        return [loss.detach()]

    def positions() -> list[Tensor]:
        for _ in range(size.layers):
            torch.autograd.grad(model.split(qkv), qkv, head_grads)
        return list(torch.autograd.grad(model.embedding(ids), weight, x))

    return [Contender(f"{name} step", whole), Contender(f"{name} positions", positions)]


def contenders(device: torch.device) -> tuple[str, str, list[Contender]]:
    batch, size, dtype = SETTINGS[device.type]
    ids, everyone = torch.randint(size.vocabulary, (batch, size.length), device=device), []
    for name, build in (("our", with_kernels), ("eager", the_usual_way)):
        torch.manual_seed(0)
        with device:
            everyone += _pair(name, build(size).to(dtype), size, ids)
    torch.testing.assert_close(everyone[0].run(), everyone[2].run())
    label = f"{size.layers} layers of width {size.width}, {batch}x{size.length} tokens"
    return label, str(dtype).removeprefix("torch."), everyone
