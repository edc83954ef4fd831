"""From projections to attention, forward with backward: fused projections, and joined streams."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

import pe_kernels as pe
from benchmarks import peers, recipes
from benchmarks.contenders import Contender, bound, check
from benchmarks.recipes import EPS, Function
from benchmarks.workloads import Projections, Rotate

_SHAPES = (Projections(2, (2048,), 32, 8, 128), Projections(16, (1024,), 12, 12, 64))
_FLUX = Projections(1, (512, 4096), 24, 24, 128, layout="interleaved")
WORK = {
    str(work): work
    for work in (
        *(replace(work, norm=norm) for work in _SHAPES for norm in ("rms", "layer")),
        replace(_SHAPES[0], megatron=True),
        replace(_SHAPES[1], norm=None),
        replace(_FLUX, fused=False),
        _FLUX,
    )
}


def _streams(work: Projections, inputs: Sequence[Tensor]) -> list[tuple[list[Tensor], ...]]:
    """Of each: its q, k and any v, as a model's own code takes them apart, and its parameters."""
    size, found = len(inputs) // len(work.lengths), []
    for start in range(0, len(inputs), size):
        x, *rest = inputs[start : start + size]
        if not work.fused:
            parts, rest = [x, rest[0]], rest[1:]
        elif work.megatron:
            groups = x.unflatten(-1, (work.k_heads, -1, work.width))
            parts = [y.flatten(2, 3) for y in groups.split([groups.shape[3] - 2, 1, 1], 3)]
        else:
            heads = [work.q_heads, work.k_heads, work.k_heads]
            parts = list(x.unflatten(-1, (-1, work.width)).split(heads, 2))
        found.append((parts, rest))
    return found


def _joined(streams: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    return [x[0] if len(x) == 1 else torch.cat(x, 1) for x in zip(*streams, strict=True)]


def _named(parameters: Sequence[object]) -> dict[str, object]:
    return dict(zip(("q_weight", "k_weight", "q_bias", "k_bias"), parameters, strict=False))


def _ours(work: Projections) -> Function:
    rope = pe.Rotary(work.width, layout=work.layout, seq_dim=work.seq_dim)
    size = len(work.shapes()) // len(work.lengths)

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        x, *rest = (list(inputs[n::size]) for n in range(size))
        if not work.fused:
            return pe.norm_rotate(x, rest[0], rope, norm=work.norm, **_named(rest[1:]))
        options = {"heads": (work.q_heads, work.k_heads), "grouped": work.megatron}
        return pe.split_qkv(x, rope, norm=work.norm, **options, **_named(rest))

    return run


def _on_slices(work: Projections) -> Function:
    """``norm_rotate`` on each stream's q and k, and then ``cat``."""
    rope = pe.Rotary(work.width, layout=work.layout, seq_dim=work.seq_dim)

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        results = []
        for n, ((q, k, *v), parameters) in enumerate(_streams(work, inputs)):
            options = _named(parameters) | {"norm": work.norm, "offset": sum(work.lengths[:n])}
            results.append((*pe.norm_rotate(q, k, rope, **options), *v))
        return _joined(results)

    return run


def _eager(work: Projections, like: Tensor) -> Function:
    whole = Rotate(work.batch, 1, 1, sum(work.lengths), work.width, layout=work.layout)
    rotate, seq = recipes.eager_rotate(whole, None, like), work.seq_dim

    def norm(x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        if work.norm == "layer":
            # In float32, as under autocast: in bfloat16, a CPU's weight gradient is 30% off.
            wide = [each.float() for each in (x, *parameters)]
            return functional.layer_norm(wide[0], [work.width], *wide[1:], EPS).to(x.dtype)
        return recipes.written_out_norm(x, *parameters) if work.norm else x

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        q, k, *v = _joined(
            [
                (norm(q, parameters[0::2]), norm(k, parameters[1::2]), *v)
                for (q, k, *v), parameters in _streams(work, inputs)
            ]
        )
        return *(y.movedim(2, seq) for y in rotate(q.movedim(seq, 2), k.movedim(seq, 2))), *v

    return run


def _with_axolotl(work: Projections, like: Tensor) -> Function | None:
    if work.megatron or work.norm != "rms" or work.layout != "half" or len(work.lengths) > 1:
        return None
    rotate = peers.axolotl_rotation(work.lengths[0], work.width, like)

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        [((q, k, v), weights)] = _streams(work, inputs)
        return *map(rotate, (q, k), weights), v

    return run


PEERS = {"cpu": {}, "cuda": {"megatron-core": peers.megatron, "Axolotl": _with_axolotl}}


def contenders(work: Projections, dtype: torch.dtype, device: torch.device) -> list[Contender]:
    torch.manual_seed(0)
    torch.compiler.reset()
    inputs = [torch.randn(shape, device=device).to(dtype) for shape in work.shapes()]
    functions = {"ours": _ours(work), "eager": _eager(work, inputs[0])}
    functions["torch.compile"] = torch.compile(functions["eager"], dynamic=False, fullgraph=True)
    functions["on slices"] = _on_slices(work)
    for name, make in PEERS[device.type].items():
        with contextlib.suppress(ImportError):
            if function := make(work, inputs[0]):
                functions[name] = function
    grads = [torch.randn(y.shape, device=device).to(dtype) for y in functions["ours"](*inputs)]
    wide = [x.float() for x in inputs]
    exact = bound(_eager(work, wide[0]), wide, [x.float() for x in grads])()
    expected = [each.detach() for each in exact]
    everyone = [Contender(name, bound(each, inputs, grads)) for name, each in functions.items()]
    for each in everyone:
        check(each, lambda _: expected, sums_from=len(grads) + 2 - work.fused)
    if work.norm == "layer":
        rms = _ours(replace(work, norm="rms"))
        everyone.append(Contender("RMSNorm", bound(rms, inputs[:3], grads)))
    return everyone
