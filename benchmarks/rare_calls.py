"""The less usual calls, on few tokens and on many, each beside the plain formula."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import pe_kernels as pe
from benchmarks.contenders import Contender

Run = Callable[[], Sequence[Tensor]]

LARGE = "8 x 1024 tokens"
SIZES = {"4 tokens": (1, 4), LARGE: (8, 1024)}
Q_HEADS, K_HEADS, HEAD = 8, 2, 64
ROPE = pe.Rotary(HEAD, layout="half")


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return x * cos + torch.cat((-x[..., HEAD // 2 :], x[..., : HEAD // 2]), -1) * sin


def _table(length: int) -> list[Tensor]:
    """With an entry for each channel."""
    return [each.repeat(1, 2) for each in ROPE.cos_sin(torch.arange(length))]


def _cos_sin(batch: int, length: int) -> tuple[Run, Run]:
    positions = torch.arange(length).repeat(batch, 1)
    inv_freq = ROPE.frequencies.to(positions.device, torch.float32)

    def plain() -> tuple[Tensor, Tensor]:
        angles = positions[..., None].float() * inv_freq
        return angles.cos(), angles.sin()

    return lambda: ROPE.cos_sin(positions), plain


def _five_dims(batch: int, length: int) -> tuple[Run, Run]:
    x, (cos, sin) = torch.randn(batch, K_HEADS, Q_HEADS // K_HEADS, length, HEAD), _table(length)
    return lambda: [ROPE(x, seq_dim=3)], lambda: [_rotate(x, cos, sin)]


def _trained_table(batch: int, length: int) -> tuple[Run, Run]:
    q, k = (torch.randn(batch, heads, length, HEAD) for heads in (Q_HEADS, K_HEADS))
    (cos, sin), grads = _table(length), [torch.randn_like(x) for x in (q, k)]
    leaves = [each.requires_grad_() for each in (q, k, cos, sin)]

    def ours() -> Sequence[Tensor]:
        rotated = pe.RotaryTable(cos, sin, layout="half")(q, k, seq_dim=2)
        return torch.autograd.grad(rotated, leaves, grads)

    return ours, lambda: torch.autograd.grad([_rotate(x, cos, sin) for x in (q, k)], leaves, grads)


def _split_qkv(batch: int, length: int) -> tuple[Run, Run]:
    qkv = torch.randn(batch, length, (Q_HEADS + 2 * K_HEADS) * HEAD)
    cos, sin = (each[:, None] for each in _table(length))

    def plain() -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = qkv.unflatten(-1, (-1, HEAD)).split((Q_HEADS, K_HEADS, K_HEADS), 2)
        return _rotate(q, cos, sin), _rotate(k, cos, sin), v

    return lambda: pe.split_qkv(qkv, ROPE, heads=(Q_HEADS, K_HEADS)), plain


def _alibi_mask(batch: int, length: int) -> tuple[Run, Run]:
    alibi, at = pe.ALiBi(Q_HEADS), torch.arange(length)
    slopes = alibi.slopes[:, None, None]
    return lambda: [alibi(length, length)], lambda: [slopes * -(at - at[:, None]).abs()]


def _t5_mask(batch: int, length: int) -> tuple[Run, Run]:
    bias, at = pe.RelativeBias(Q_HEADS), torch.arange(length)
    grad = torch.randn(Q_HEADS, length, length)

    def plain() -> Tensor:
        distance = at - at[:, None]
        far = (8 + (distance.abs() / 8).log2() * 2).long().clamp(max=15)
        bucket = torch.where(distance.abs() < 8, distance.abs(), far) + 16 * (distance > 0)
        return torch.nn.functional.embedding(bucket, bias.weight).permute(2, 0, 1)

    def with_backward(mask: Tensor) -> Sequence[Tensor]:
        return mask, *torch.autograd.grad(mask, bias.weight, grad)

    return lambda: with_backward(bias(length, length)), lambda: with_backward(plain())


WORK = {
    "ALiBi's mask": _alibi_mask,
    "RelativeBias's mask, with backward": _t5_mask,
    "cos_sin": _cos_sin,
    "a rotation of five dims": _five_dims,
    "a RotaryTable that is trained, with backward": _trained_table,
    "split_qkv": _split_qkv,
}


def contenders(name: str, size: str, device: torch.device) -> list[Contender]:
    torch.manual_seed(0)
    with device:
        ours, plain = WORK[name](*SIZES[size])
    for found, expected in zip(ours(), plain(), strict=True):
        assert (found - expected).norm() < 1e-3 * expected.norm(), f"{name} is wrong"
    return [Contender("ours", ours), Contender("eager", plain)]
