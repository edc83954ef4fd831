"""What pe_kernels.hf.patch gains in models with real widths, few layers and random weights.

    python -m benchmarks.hf_gains [--device cuda] [--dtype float32] [--only steps ...]

Prints Markdown. docs/huggingface-speed.md has the method.
"""

import copy
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import diffusers
import torch
import transformers
from torch import Tensor, nn

from benchmarks import hf_results
from benchmarks.hf_models import clock, decode, speed_row
from benchmarks.hf_results import counts
from benchmarks.results import Row
from benchmarks.watch import Ops
from pe_kernels import hf
from pe_kernels.positions import grid

Rows = Iterator[Row]
Shape = tuple[int, ...]
Step = Callable[[nn.Module], object]
SECONDS = 10  # at least, for each row
QWEN3 = {"hidden_size": 1024, "intermediate_size": 3072, "head_dim": 128, "vocab_size": 1024}
QWEN3 |= {"num_attention_heads": 16, "num_key_value_heads": 8}
NARROW = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "vocab_size": 256}
NARROW |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 28}


def both(stock: nn.Module, device: torch.device) -> list[nn.Module]:
    """They share weights, so neither has better memory."""
    stock.to(device)
    patched = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
    hf.patch(patched)
    return [stock, patched]


def in_each_mode(models: list[Any]) -> Iterator[tuple[str, list[Any]]]:
    yield "eager", models
    torch.compiler.reset()
    yield "compiled", [torch.compile(model, dynamic=False) for model in models]


def timed(label: str, models: list[Any], step: Step, device: torch.device) -> Rows:
    def seconds(model: nn.Module) -> float:
        start = clock(device)
        step(model)
        return clock(device) - start

    for mode, pair in in_each_mode(models):
        runs = [functools.partial(seconds, model) for model in pair]
        yield speed_row(label, mode, runs, SECONDS)


def qwen3(layers: int, dtype: torch.dtype) -> nn.Module:
    config = transformers.Qwen3Config(**QWEN3, num_hidden_layers=layers, use_cache=False)
    return transformers.Qwen3Model(config).to(dtype)


def flux(rows: int, dtype: torch.dtype) -> tuple[nn.Module, dict[str, Tensor]]:
    """One double and one single block, on a square image and 512 tokens of text."""
    model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1).to(dtype)
    return model, {
        "hidden_states": torch.randn(1, rows**2, 64, dtype=dtype),
        "encoder_hidden_states": torch.randn(1, 512, 4096, dtype=dtype),
        "pooled_projections": torch.randn(1, 768, dtype=dtype),
        "timestep": torch.rand(1),
        "img_ids": grid(1, rows, rows).to(dtype),
        "txt_ids": torch.zeros(512, 3, dtype=dtype),
    }


def wan(frames: int, dtype: torch.dtype) -> tuple[nn.Module, dict[str, Tensor]]:
    """Two blocks of the 1.3B model, on frames of 32 x 32 patches."""
    model = diffusers.WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=2)
    for part in model.children():
        part.to(torch.float32 if part is model.rope else dtype)  # as from_pretrained leaves it
    # On a Xeon with AMX, torch takes minutes over this convolution's gradient in bfloat16.
    model.patch_embedding.requires_grad_(False)
    return model, {
        "hidden_states": torch.randn(1, 16, frames, 64, 64, dtype=dtype),
        "encoder_hidden_states": torch.randn(1, 512, 4096, dtype=dtype),
        "timestep": torch.ones(1),
    }


def kept_bytes(model: nn.Module, ids: Tensor) -> int:
    """Of the distinct storages that backward holds, apart from weights."""
    sizes = {}

    def note(x: Tensor) -> Tensor:
        sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        output = model(ids)
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    del output
    return sum(size for address, size in sizes.items() if address not in weights)


def memory(device: torch.device, dtype: torch.dtype) -> Rows:
    ids = torch.randint(1024, (1, 2048), device=device)
    for mode, pair in in_each_mode(both(qwen3(4, dtype), device)):
        sizes = [kept_bytes(model, ids) / 2**20 for model in pair]
        yield counts("Qwen3-0.6B, 4 layers, 2048 tokens: MiB kept for backward", mode, *sizes)


@torch.no_grad()
def decoding(device: torch.device, dtype: torch.dtype) -> Rows:
    label, ids = (
        "Qwen3, 28 narrow layers: a decoding step",
        torch.randint(256, (1, 32), device=device),
    )
    models = both(
        transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**NARROW)).to(dtype).eval(), device
    )
    seen = []
    for model in models:
        cache = transformers.DynamicCache(config=model.config)
        model(ids, cache=cache)
        with Ops() as counter:
            model(ids[:, :1], cache=cache)
        seen.append(counter)
    yield counts(f"{label}, ops", "eager", *(len(each.names) for each in seen))
    yield counts(
        "The same, without views", "eager", *(len(each.names) - each.views for each in seen)
    )
    yield speed_row(label, "eager", [decode(model, ids) for model in models], SECONDS)

    def compiled(model: Any) -> Callable[[], float]:
        cache = transformers.StaticCache(config=model.config, max_cache_len=64)
        step = torch.compile(model.forward, dynamic=False)

        def run() -> float:
            cache.reset()
            model(ids, cache=cache)
            start = clock(device)
            for n in range(8):
                step(ids[:, n, None], cache=cache)
            return (clock(device) - start) / 8

        return run

    yield speed_row(label, "compiled", [compiled(model) for model in models], SECONDS)


class Fixed(nn.Module):
    """In place of a projection, its result."""

    def __init__(self, result: Tensor) -> None:
        super().__init__()
        self.result = result

    def forward(self, x: Tensor) -> Tensor:
        return self.result


class Between(nn.Module):
    """An attention module without its projections, after its model's rotary module."""

    def __init__(self, rotary: nn.Module, attention: Any, streams: list[Tensor]) -> None:
        super().__init__()
        self.rotary, self.attention, self.streams = rotary, attention, streams
        for names, x in zip(("to_{}", "add_{}_proj"), streams, strict=False):
            for name in map(names.format, "qkv"):
                setattr(attention, name, Fixed(torch.randn_like(x)))
        attention.to_out = nn.ModuleList([nn.Identity(), nn.Identity()])
        attention.to_add_out = nn.Identity()

    def forward(self, tables: Any) -> Any:
        return self.attention(self.streams[0], next(iter(self.streams[1:]), None), None, tables)


@torch.no_grad()
def attention(device: torch.device, dtype: torch.dtype) -> Rows:
    """The attention itself only keeps its inputs, so that a compiler must still make them."""
    kept: dict[str, Any] = {}

    def keep(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        kept["inputs"] = q, k, v
        return q

    def rows(label: str, models: list[Any], parts: Any, source: Tensor, *shapes: Shape) -> Rows:
        streams = [torch.randn(shape, dtype=dtype, device=device) for shape in shapes]
        pair = [Between(*parts(model), streams) for model in models]
        tables = {id(each.attention): each.rotary(source.to(device)) for each in pair}
        yield from timed(label, pair, lambda each: each(tables[id(each.attention)]), device)

    model, inputs = flux(64, dtype)
    with mock.patch.object(sys.modules[type(model).__module__], "dispatch_attention_fn", keep):
        models, ids = both(model, device), torch.cat((inputs["txt_ids"], inputs["img_ids"]))
        yield from rows(
            "Flux, double block, 4608 tokens: from projections to attention", models,
            lambda model: (model.pos_embed, model.transformer_blocks[0].attn),
            ids, (1, 4096, 3072), (1, 512, 3072),
        )  # fmt: skip
        yield from rows(
            "Flux, single block: the same", models,
            lambda model: (model.pos_embed, model.single_transformer_blocks[0].attn),
            ids, (1, 4608, 3072),
        )  # fmt: skip
    model, inputs = wan(8, dtype)
    with mock.patch.object(sys.modules[type(model).__module__], "dispatch_attention_fn", keep):
        yield from rows(
            "Wan 1.3B, 8192 tokens: the same", both(model, device),
            lambda model: (model.rope, model.blocks[0].attn1),
            inputs["hidden_states"], (1, 8192, 1536),
        )  # fmt: skip


def steps(device: torch.device, dtype: torch.dtype) -> Rows:
    def train(model: nn.Module, inputs: dict[str, Tensor]) -> None:
        model(**inputs)[0].float().square().mean().backward()
        model.zero_grad()

    @torch.no_grad()
    def denoise(model: nn.Module, inputs: dict[str, Tensor]) -> None:
        model(**inputs)

    cases = [
        (
            "Qwen3-0.6B, 4 layers, 1024 tokens: training",
            train,
            lambda: (qwen3(4, dtype), {"input_ids": torch.randint(1024, (1, 1024))}),
        ),
        ("Flux, 2 blocks, 1536 tokens: denoising", denoise, lambda: flux(32, dtype)),
        ("Wan 1.3B, 2 blocks, 2048 tokens: denoising", denoise, lambda: wan(2, dtype)),
        ("Wan 1.3B, 2 blocks, 2048 tokens: training", train, lambda: wan(2, dtype)),
    ]
    for label, step, build in cases:
        model, inputs = build()
        inputs = {name: x.to(device) for name, x in inputs.items()}
        yield from timed(label, both(model, device), functools.partial(step, inputs=inputs), device)


def main() -> None:
    parts = {each.__name__: each for each in (memory, decoding, attention, steps)}
    parser = hf_results.parser(__doc__)
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="bfloat16")
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    dtype = getattr(torch, args.dtype)
    rows = [
        {"suite": "steps" if name == "steps" else "layers", "dtype": args.dtype} | row
        for name in args.only
        for row in parts[name](args.device, dtype)
    ]
    hf_results.publish(rows, args)


if __name__ == "__main__":
    main()
