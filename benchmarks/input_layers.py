"""BERT's input layer: three tables, a LayerNorm and dropout."""

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

import pe_kernels as pe
from benchmarks import peers
from benchmarks.contenders import Contender, check

VOCABULARY = 30522


class Work(NamedTuple):
    batch: int
    length: int
    width: int
    backward: bool = False
    dropout: float = 0.0

    def __str__(self) -> str:
        passes = ", with backward" * self.backward + " and dropout" * bool(self.dropout)
        return f"{self.batch}x{self.length}x{self.width}{passes}"


_SHAPES = ((32, 512, 768), (64, 128, 384))
_ALL = [Work(*x, *way) for x in _SHAPES for way in ((), (True,), (True, 0.1))]
WORK = {str(work): work for work in (*_ALL, Work(1, 4, 768))}
STEP, LAYERS = Work(8, 128, 384, True, 0.1), 6  # MiniLM's size


class Layer(nn.Module):
    def __init__(self, work: Work) -> None:
        super().__init__()
        self.words, self.types, self.places = (
            nn.Embedding(n, work.width) for n in (VOCABULARY, 2, 512)
        )
        self.norm, self.dropout = nn.LayerNorm(work.width), nn.Dropout(work.dropout)

    def forward(self, ids: Tensor, types: Tensor, at: Tensor) -> Tensor:
        return self.dropout(self.norm(self.words(ids) + self.types(types) + self.places(at)))

    def fused(self, ids: Tensor, types: Tensor, at: Tensor) -> Tensor:
        terms = (self.words, ids), (self.types, types), (self.places, at)
        return pe.embed_sum(*terms, norm=self.norm, dropout=self.dropout)


def inputs(work: Work) -> tuple[Tensor, Tensor, Tensor]:
    tokens, zipf = (work.batch, work.length), 1 / torch.arange(1.0, VOCABULARY + 1)
    ids = torch.multinomial(zipf, work.batch * work.length, True).view(tokens)
    return ids, torch.randint(2, tokens), torch.arange(work.length)[None]


def whole_steps(dtype: torch.dtype, device: torch.device) -> tuple[str, list[Contender]]:
    """Training steps of one encoder, which differ in its input layer alone."""
    torch.manual_seed(0)
    with device:
        block = nn.TransformerEncoderLayer(STEP.width, 12, 4 * STEP.width, batch_first=True)
        layer, encoder, given = Layer(STEP), nn.TransformerEncoder(block, LAYERS), inputs(STEP)
    weights = nn.ModuleList([layer, encoder]).to(dtype).parameters()
    optimizer = torch.optim.AdamW(weights, lr=1e-5, fused=True)

    def step(way: Callable[..., Tensor]) -> list[Tensor]:
        optimizer.zero_grad()
        loss = encoder(way(*given))[:, 0, 0].float().square().mean()
        loss.backward()
        optimizer.step()
        return [loss.detach()]

    ways = {"ours": layer.fused, "eager": layer}
    label = f"{STEP.batch}x{STEP.length}x{STEP.width}, {LAYERS} layers"
    return label, [Contender(name, functools.partial(step, way)) for name, way in ways.items()]


def contenders(work: Work, dtype: torch.dtype, device: torch.device) -> list[Contender]:
    torch.manual_seed(0)
    torch.compiler.reset()
    with device:
        layer, given = Layer(work).to(dtype).requires_grad_(work.backward), inputs(work)
        grad = torch.randn(work.batch, work.length, work.width).to(dtype)

    def step(way: Callable[..., Tensor], own: nn.Module = layer) -> Callable[[], Sequence[Tensor]]:
        if not work.backward:
            return lambda: [way(*given)]
        leaves = list(own.parameters())
        return lambda: [y := way(*given), *torch.autograd.grad(y, leaves, grad.to(y.dtype))]

    ways = {"ours": layer.fused, "eager": layer}
    ways["torch.compile"] = torch.compile(layer, dynamic=False, fullgraph=True)
    if device.type == "cpu" and dtype == torch.float32 and not work.backward:
        with contextlib.suppress(ImportError):
            ways["ONNX Runtime"] = peers.onnx_input_layer(layer)
    everyone = [Contender(name, step(way)) for name, way in ways.items()]
    exact = copy.deepcopy(layer.eval()).float()  # each would draw another mask
    expected = [each.detach() for each in step(exact, exact)()]
    for each in everyone:
        # In bfloat16, torch's sums over thousands of tokens are too far off to be checked.
        run = (
            each.run
            if each.name == "ours" or dtype == torch.float32
            else lambda x=each: x.run()[:1]
        )
        check(Contender(each.name, run), lambda _, run=run: expected[: len(run())], len(expected))
    layer.train()
    return everyone
