"""Compares what another module stored in a checkpoint with the encoding that replaces it."""

import torch
from torch import Tensor

from pe_kernels.core import private
from pe_kernels.core.backends import use_backend
from pe_kernels.core.spec import parse
from pe_kernels.ops.add.call import add

KEYS = ("pe", "inv_freq", "freqs")

_ROUNDING = 2.0**-24  # of float32
_CHUNK = 2**20  # elements that are compared at once


def mismatch(key: str, stored: object, text: str) -> str | None:
    """Why an entry under one of ``KEYS`` is not the encoding's own, or None if it is."""
    if not isinstance(stored, Tensor) or not stored.is_floating_point():
        return "it is no floating-point tensor"
    if private.is_dtensor(stored):
        return "it is a DTensor, whose values are not all here"
    values = stored.detach().cpu()
    with torch.device("cpu"):
        return _of_table(values, text) if key == "pe" else _of_frequencies(values, text)


def _of_frequencies(stored: Tensor, text: str) -> str | None:
    blocks = [block.inv_freq for block in parse(text).blocks]
    if len(set(blocks)) == 1 and stored.numel() == len(blocks[0]):
        blocks = blocks[:1]  # one list serves every axis
    own = torch.tensor([each for block in blocks for each in block], dtype=torch.float64)
    if stored.numel() != len(own) or stored.squeeze().dim() > 1:
        return f"it has shape {tuple(stored.shape)}, and the encoding has {len(own)} frequencies"
    values = stored.flatten().double()
    wrong = ~_agree(values, own, _frequency_error(own), _narrowest(stored))
    if not wrong.any():
        return None
    at = int(wrong.nonzero()[0])
    return f"its frequency {at} is {values[at]:.7g}, and the encoding's is {own[at]:.7g}"


def _of_table(stored: Tensor, text: str) -> str | None:
    spec = parse(text)
    if spec.kind == "rotary" or spec.num_axes is not None:
        return "only an encoding that is added, along one axis, has a table to compare"
    rows = stored
    if stored.dim() == 3 and 1 in stored.shape[:2]:
        rows = stored.flatten(0, 1)
    if rows.dim() != 2 or rows.numel() == 0 or (spec.blocks and rows.shape[1] != spec.dim):
        width = spec.dim or "D"
        return (
            f"it has shape {tuple(stored.shape)}, "
            f"and not (L, {width}), (1, L, {width}) or (L, 1, {width})"
        )
    sines = [sine for block in spec.blocks for sine in block.channels()]
    slopes = [sine.frequency for sine in sines] or [1 / (spec.length or 1)]
    gain = abs(spec.blocks[0].gain) if sines else 1.0
    # The usual recipe's error grows with the position, by that of its float32 frequency.
    growth = gain * _frequency_error(torch.tensor(slopes, dtype=torch.float64))
    info, first = _narrowest(stored), 0
    for chunk in rows.split(max(1, _CHUNK // rows.shape[1])):
        values = chunk.double()
        with use_backend("reference"):  # the caller's may serve only a GPU
            own = add(torch.zeros_like(values), text, offset=first, seq_dim=0)
        positions = torch.arange(first, first + len(chunk))[:, None]
        wrong = ~_agree(values, own, positions * growth + 4 * _ROUNDING * gain, info)
        if wrong.any():
            row, channel = wrong.nonzero()[0].tolist()
            return (
                f"at position {first + row}, its channel {channel} is {values[row, channel]:.7g}, "
                f"and the encoding's is {own[row, channel]:.7g}. Check layout, base and gain"
            )
        first += len(chunk)
    return None


def _frequency_error(frequencies: Tensor) -> Tensor:
    """That of a few float32 steps. One in the exponent is magnified by the logarithm."""
    size = frequencies.abs()
    return _ROUNDING * (8 * size + 4 * torch.xlogy(size, size).abs())


def _narrowest(stored: Tensor) -> torch.finfo:
    """A checkpoint may have been through a narrower dtype than it now has."""
    for dtype in (torch.bfloat16, torch.float16):
        if torch.equal(stored.to(dtype).to(stored.dtype), stored):
            return torch.finfo(dtype)
    return torch.finfo(torch.float32)


def _agree(values: Tensor, own: Tensor, error: Tensor, info: torch.finfo) -> Tensor:
    rounding = (own.abs() + error).clamp(min=info.tiny) * info.eps / 2
    return (values - own).abs() <= error + rounding
