"""Angles that come as tensors, forward with backward: a table, and learned frequencies."""

from collections.abc import Sequence

import torch
from torch import Tensor

import pe_kernels as pe
from benchmarks import recipes
from benchmarks.contenders import Contender, bound, check
from benchmarks.recipes import Function
from benchmarks.workloads import NormRotate, Rotate

# With the shape of the frequencies.
TABLES: dict[str, tuple[Rotate, tuple[int, ...]]] = {
    f"{work}, table": (work, ())
    for work in (
        NormRotate(2, 16, 8, 2048, 128),
        NormRotate(1, 32, 8, 8192, 128),
        NormRotate(1, 24, 24, 4608, 128, layout="interleaved"),
    )
}
LEARNED = {
    f"{work}, learned {'x'.join(map(str, shape))}": (work, shape)
    for work, shape in (
        (Rotate(1, 32, 8, 8192, 128, transposed=True), (64,)),
        (Rotate(2, 16, 16, 2048, 128, transposed=True), (16, 64)),
        (Rotate(64, 12, 12, 256, 64, transposed=True, layout="interleaved"), (2, 12, 32)),
    )
}
WORK = TABLES | LEARNED


def _with_table(work: NormRotate, like: Tensor) -> dict[str, Function]:
    """The table is that of transformers: an entry for each channel, in the input's dtype."""
    angle = recipes.angles(work, work.width, like.device)
    angle = angle.repeat(1, 2) if work.layout == "half" else angle.repeat_interleave(2, -1)
    cos, sin = angle.cos().to(like.dtype), angle.sin().to(like.dtype)
    rope = pe.Rotary(work.width, layout=work.layout)

    def ours(q: Tensor, k: Tensor, *weights: Tensor) -> Sequence[Tensor]:
        table = pe.RotaryTable(cos, sin, layout=work.layout)
        return pe.norm_rotate(q, k, table, *weights, seq_dim=2)

    return {
        "ours": ours,
        "eager": recipes.norm_then(
            work, recipes.written_out_norm, recipes.eager_rotate(work, None, like)
        ),
        "Rotary": lambda q, k, *weights: pe.norm_rotate(q, k, rope, *weights, seq_dim=2),
    }


def _with_frequencies(work: Rotate, frequencies: Tensor) -> dict[str, Function]:
    device, has_axes = frequencies.device, frequencies.dim() == 3
    side, rope = round(work.length**0.5), pe.LearnedRotary(frequencies, layout=work.layout)
    positions = pe.positions.grid(side, side, device=device) if has_axes else None
    reals = torch.arange(work.length, device=device)[:, None] if positions is None else positions

    def ours(q: Tensor, k: Tensor, own: Tensor) -> Sequence[Tensor]:
        rope.frequencies = own
        return rope(q, k, positions=positions, seq_dim=2)

    def eager(q: Tensor, k: Tensor, own: Tensor) -> Sequence[Tensor]:
        angle = torch.einsum("sa,ahp->hsp", reals.float(), own[(None,) * (3 - own.dim())])
        cos, sin, outputs = angle.cos(), angle.sin(), []
        for x in (q, k):
            dim, shape = (-2, (2, -1)) if work.layout == "half" else (-1, (-1, 2))
            u, v = x.float().unflatten(-1, shape).unbind(dim)
            y = torch.stack((u * cos - v * sin, v * cos + u * sin), dim)
            outputs.append(y.flatten(-2).to(x.dtype))
        return outputs

    return {"ours": ours, "eager": eager}


def contenders(name: str, dtype: torch.dtype, device: torch.device) -> list[Contender]:
    torch.manual_seed(0)
    torch.compiler.reset()
    work, shape = WORK[name]
    inputs = work.tensors(dtype, device)
    grads = [torch.randn_like(x) for x in inputs[:2]]
    if isinstance(work, NormRotate):
        functions, plain = _with_table(work, inputs[0]), _with_table(work, inputs[0].float())
    else:
        rates = 10000.0 ** -torch.linspace(0, 1, shape[-1], device=device)
        inputs.append(torch.rand(shape, device=device) * rates)
        functions = plain = _with_frequencies(work, inputs[-1])
    functions["torch.compile"] = torch.compile(functions["eager"], dynamic=False, fullgraph=True)
    exact = bound(plain["eager"], [x.float() for x in inputs], [x.float() for x in grads])()
    expected = [each.detach() for each in exact]
    everyone = [Contender(name, bound(each, inputs, grads)) for name, each in functions.items()]
    for each in everyone:  # all to a rival's tolerance, since the table or the angles are rounded
        check(each, lambda _: expected, sums_from=4)
    if not isinstance(work, NormRotate):
        rope = pe.Rotary(work.width, layout=work.layout, seq_dim=2)
        everyone.append(Contender("Rotary", bound(rope, inputs[:2], grads)))
    return everyone
