"""``python -m pe_kernels check``: what is installed, and whether it computes the right values."""

import importlib.metadata
import itertools
import platform
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import pe_kernels as pe
from pe_kernels.core import backends, libraries

_WIDTH, _LENGTH = 64, 40
_OFFSET = 2**24  # where a float32 angle is noise and a float64 one is still within 1e-8


def _next_mask(ids: Tensor, dropout: float) -> Tensor:
    """What the next lookup of ``ids`` will be multiplied by, according to the reference."""
    ones, gpus = torch.ones(3, _WIDTH, device=ids.device), [ids.device] * ids.is_cuda
    with torch.random.fork_rng(gpus), pe.use_backend("reference"):
        return pe.embed(ids, ones, None, dropout=dropout).cpu().double()


def _angles() -> Tensor:
    frequencies = 10000.0 ** (-torch.arange(0, _WIDTH, 2, dtype=torch.float64) / _WIDTH)
    return (torch.arange(_LENGTH) + _OFFSET)[:, None] * frequencies


def _rotated(x: Tensor) -> Tensor:
    pairs = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * _angles())
    return torch.cat((pairs.real, pairs.imag), -1)


def _results(dtype: torch.dtype, device: torch.device) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each primitive's result, beside that of a float64 formula on the CPU."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(3, (4, _LENGTH), generator=generator)
    weight = torch.randn(5, _WIDTH, generator=generator).to(dtype)
    x = torch.randn(4, _LENGTH, _WIDTH, generator=generator).to(dtype)
    angles = _angles()

    leaf = weight.detach().to(device).requires_grad_()
    sinusoid = pe.Sinusoidal(_WIDTH, layout="half")
    rows = 2 * weight.double()[ids] + torch.cat((angles.sin(), angles.cos()), -1)
    for dropout in (0.0, 0.5):
        mask = _next_mask(ids.to(device), dropout)
        y = pe.embed(ids.to(device), leaf, sinusoid, offset=_OFFSET, scale=2.0, dropout=dropout)
        yield f"embed with dropout {dropout}", y, rows * mask
        total = weight.new_zeros(weight.shape, dtype=torch.float64)
        total.index_add_(0, ids.flatten(), 2 * (x * mask).flatten(0, 1))
        yield "the gradient of embed", torch.autograd.grad(y, leaf, x.to(device))[0], total

    rope = pe.Rotary(_WIDTH, layout="half")
    yield "rotary", rope(x.to(device), offset=_OFFSET), _rotated(x.double())
    own = x.to(device, copy=True)
    yield "rotary in place", rope(own, offset=_OFFSET, out=own), _rotated(x.double())

    grad = x.flip(1)[None]
    for across_heads in (False, True):
        leaves = [each.detach().to(device).requires_grad_() for each in (x[None], weight[0])]
        exact = [each.double().requires_grad_() for each in (x[None], weight[0])]
        options: dict[str, Any] = {"across_heads": across_heads, "offset": _OFFSET, "seq_dim": 2}
        y = pe.norm_rotate(leaves[0], None, rope, leaves[1], **options)
        square = exact[0].square().mean((1, 3) if across_heads else 3, keepdim=True)
        expected = _rotated(exact[0] * (square + 1e-6).rsqrt() * exact[1])
        yield "norm_rotate", y, expected.detach()
        own = x[None].to(device, copy=True)
        pe.norm_rotate(own, None, rope, leaves[1].detach(), out=own, **options)
        yield "norm_rotate in place", own, expected.detach()
        found = torch.autograd.grad(y, leaves, grad.to(device))
        for pair in zip(found, torch.autograd.grad(expected, exact, grad.double()), strict=True):
            yield "a gradient of norm_rotate", *pair


def _results_of_tensor_angles(
    dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """The same for a table and for learned frequencies, each alone and with a norm."""
    generator = torch.Generator().manual_seed(0)
    x, grad = torch.randn(2, 1, 4, _LENGTH, _WIDTH, generator=generator).to(dtype)
    table = torch.randn(2, _LENGTH, _WIDTH, generator=generator).to(dtype)
    frequencies = torch.rand(2, 4, _WIDTH // 2, generator=generator)
    positions = pe.positions.grid(_LENGTH // 8, 8) + _OFFSET
    for name, has_norm in itertools.product(("RotaryTable", "LearnedRotary"), (False, True)):
        leaves, exact = [x.to(device, copy=True)], [x.double()]
        encoding: pe.RotaryTable | pe.LearnedRotary
        options: dict[str, Any] = {"seq_dim": 2}
        if name == "RotaryTable":
            encoding, (cos, sin) = pe.RotaryTable(*table.to(device), layout="half"), table.double()
        else:
            encoding = pe.LearnedRotary(frequencies.to(device), layout="half")
            options["positions"] = positions.to(device)
            leaves.append(encoding.frequencies)
            exact.append(frequencies.double().requires_grad_())
            angles = torch.einsum("sa,ahp->hsp", positions.double(), exact[1]).tile(2)
            cos, sin = angles.cos(), angles.sin()
        own, wide = leaves[0].requires_grad_(), exact[0].requires_grad_()
        y = pe.norm_rotate(own, None, encoding, **options) if has_norm else encoding(own, **options)
        if has_norm:
            wide = wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        u, v = wide.chunk(2, -1)
        expected = wide * cos + torch.cat((-v, u), -1) * sin
        assert isinstance(y, Tensor)
        yield name, y, expected.detach()
        found = torch.autograd.grad(y, leaves, grad.to(device))
        for pair in zip(found, torch.autograd.grad(expected, exact, grad.double()), strict=True):
            yield f"a gradient of {name}", *pair


def _results_of_streams(
    dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """The same for a projection with grouped heads and LayerNorm, whole and in two streams."""
    generator = torch.Generator().manual_seed(0)
    qkv, grad = torch.randn(2, 1, _LENGTH, 2, 4, _WIDTH, generator=generator).to(dtype)
    given = [qkv, *torch.randn(2, _WIDTH, generator=generator)]
    wide, weight, bias = exact = [each.double().requires_grad_() for each in given]
    normed = torch.nn.functional.layer_norm(wide, [_WIDTH], weight, bias, 1e-6)
    q, k, _ = _rotated(normed.movedim(1, -2)).movedim(-2, 1).split([2, 1, 1], 3)
    expected = [each.flatten(2, 3) for each in (q, k, wide[:, :, :, 3:])]
    grads = [each.flatten(2, 3) for each in grad.split([2, 1, 1], 3)]
    expected += torch.autograd.grad(expected, exact, [each.double() for each in grads])
    for lengths in ([_LENGTH], [8, _LENGTH - 8]):
        own, weight, bias = leaves = [x.to(device, copy=True).requires_grad_() for x in given]
        outputs = pe.split_qkv(
            own.flatten(2).split(lengths, 1),
            pe.Rotary(_WIDTH, layout="half"),
            weight,
            weight,
            heads=(4, 2),
            norm="layer",
            grouped=True,
            q_bias=bias,
            k_bias=bias,
            offset=_OFFSET,
        )
        found = torch.autograd.grad(outputs, leaves, [each.to(device) for each in grads])
        for actual, wanted in zip((*outputs, *found), expected, strict=True):
            yield f"split_qkv of {len(lengths)} streams", actual, wanted.detach()


def _results_of_an_input_layer(
    dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """The same for a table that serves twice, rows, a sinusoid, LayerNorm and dropout."""
    generator = torch.Generator().manual_seed(0)
    ids, angles = torch.randint(3, (4, _LENGTH), generator=generator), _angles()
    x, grad = torch.randn(2, 4, _LENGTH, _WIDTH, generator=generator).to(dtype)
    given = [torch.randn(3, _WIDTH, generator=generator).to(dtype), x]
    given += torch.randn(2, _WIDTH, generator=generator)
    table, rows, weight, bias = exact = [each.double().requires_grad_() for each in given]
    total = 2 * table[ids] + table[ids[0]] + rows + torch.cat((angles.sin(), angles.cos()), -1)
    expected = torch.nn.functional.layer_norm(total, [_WIDTH], weight, bias, 1e-5)
    expected = expected * _next_mask(ids := ids.to(device), 0.5)
    leaves = [torch.nn.Parameter(each.to(device)) for each in given]
    norm, sinusoid = torch.nn.LayerNorm(_WIDTH, 1e-5), pe.Sinusoidal(_WIDTH, layout="half")
    norm.weight, norm.bias = leaves[2:]
    terms = (leaves[0], ids), (leaves[0], ids[0]), leaves[1]
    y = pe.embed_sum(*terms, encoding=sinusoid, norm=norm, dropout=0.5, scale=2.0, offset=_OFFSET)
    yield "embed_sum", y, expected.detach()
    found = torch.autograd.grad(y, leaves, grad.to(device))
    for pair in zip(found, torch.autograd.grad(expected, exact, grad.double()), strict=True):
        yield "a gradient of embed_sum", *pair


def _fault(name: str, device: torch.device) -> str | None:
    with pe.use_backend(name):
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            for what, actual, expected in (
                *_results(dtype, device),
                *_results_of_tensor_angles(dtype, device),
                *_results_of_streams(dtype, device),
                *_results_of_an_input_layer(dtype, device),
            ):
                error = (actual.detach().cpu().double() - expected).abs()
                allowed = (
                    expected.abs() * torch.finfo(actual.dtype).eps / 2 + 1e-6 * expected.abs().max()
                )
                if not (error <= allowed).all():
                    return f"{what} in {dtype} is off by {error.max():.2g}"
    return None


def check() -> bool:
    """Print a line for each backend, and return whether every available one is right."""
    triton = next(
        (each.version for each in importlib.metadata.distributions(name="triton")), "none"
    )
    print(
        f"pe_kernels {pe.__version__}, Python {platform.python_version()}, "
        f"torch {torch.__version__}, Triton {triton}"
    )
    try:
        instruction_set = None if backends.missing("cpp") else libraries.instruction_set()
        backends.check_default()
    except (ValueError, RuntimeError) as error:
        print(f"FAILED: {error}")
        return False
    passed = True
    for name in backends.NAMES:
        if problem := backends.missing(name):
            print(f"{name:10} not available: {problem}")
            continue
        device = torch.device(backends.DEVICE_TYPES.get(name, "cpu"))
        where = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU"
        if name == "cpp":
            where += f" ({instruction_set})"
        try:
            fault = _fault(name, device)
        except Exception as error:  # the other backends are still worth checking
            fault = f"{type(error).__name__}: {error}"
        print(f"{name:10} {'FAILED' if fault else 'ok'} on {where}{f': {fault}' if fault else ''}")
        passed = passed and fault is None
    return passed
