"""The RMS norm of q and k, fused with their rotation."""

from typing import overload

from torch import Tensor

from pe_kernels import leaves, unfused
from pe_kernels.core import checks, modules
from pe_kernels.core.spec import NONE
from pe_kernels.encodings import Axial, Rotary

_ENCODINGS = "a Rotary, an Axial of Rotary or None"


@overload
def norm_rotate(
    q: Tensor,
    k: None,
    encoding: Rotary | Axial | None,
    q_weight: Tensor | None = None,
    k_weight: None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    across_heads: bool = False,
    positions: Tensor | None = None,
    offset: int | Tensor = 0,
    seq_dim: int | None = None,
    out: Tensor | None = None,
) -> Tensor: ...


@overload
def norm_rotate(
    q: Tensor,
    k: Tensor,
    encoding: Rotary | Axial | None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    across_heads: bool = False,
    positions: Tensor | None = None,
    offset: int | Tensor = 0,
    seq_dim: int | None = None,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]: ...


@modules.not_scriptable
def norm_rotate(
    q: Tensor,
    k: Tensor | None,
    encoding: Rotary | Axial | None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    across_heads: bool = False,
    positions: Tensor | None = None,
    offset: int | Tensor = 0,
    seq_dim: int | None = None,
    out: Tensor | tuple[Tensor, Tensor] | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Norm q and k by their root mean square and rotate them, in one pass.

    With ``norm(x, w) = x * rsqrt(mean(x ** 2) + eps) * (weight_offset + w)``, the result is
    ``encoding(norm(q, q_weight), norm(k, k_weight))``, computed in float32 and rounded once.
    An encoding with hooks or a ``forward`` of its own is called on the normed tensors.

    Args:
        q: ``(..., channels)``, with any strides.
        k: Like ``q``, with any number of heads. With None, one tensor is returned.
        encoding: None only norms, and then k may have any sizes but its width.
        q_weight: ``(D,)``, or with an entry for each head, ``(H, D)`` or ``(H * D,)``. Any
            floating dtype. None leaves out the last factor, ``weight_offset`` included.
        k_weight: Likewise.
        eps: At least 0.
        weight_offset: 1 gives Gemma's ``1 + w``.
        across_heads: Takes the mean over all of a token's heads, and not over each.
        positions: As for ``Rotary``.
        offset: Likewise.
        seq_dim: Likewise. ``across_heads`` and weights for each head need it, and four dims.
        out: As for ``Rotary``.

    Example:
        >>> import torch
        >>> q = torch.tensor([[3.0, 0.0, 0.0, 0.0]])
        >>> norm_rotate(q, None, Rotary(4, layout="half"), offset=1)
        tensor([[1.0806, 0.0000, 1.6829, 0.0000]])
    """
    norm, seq, text = (eps, weight_offset, across_heads), seq_dim, NONE
    if encoding is not None:
        if not isinstance(encoding, (Rotary, Axial)):
            raise checks.wrong_type("encoding", encoding, _ENCODINGS)
        if not encoding._rotates:
            raise TypeError(f"encoding must be {_ENCODINGS}, got an Axial of Sinusoidal")
        if encoding._pe_seq_dim is not None:
            seq = leaves.or_own(seq_dim, encoding._pe_seq_dim)
        text = encoding._text
    if encoding is None or encoding._is_fusable():
        arguments = (q, k, q_weight, k_weight, text, positions, offset, seq, *norm)
        if out is None:
            return leaves.norm_rotate(*arguments)
        return leaves.norm_rotate_out(out, *arguments)
    if k is None:
        normed = [leaves.norm_rotate(q, None, q_weight, k_weight, NONE, None, 0, seq, *norm)]
    else:  # apart, since their widths may differ
        normed = [
            leaves.norm_rotate(x, None, weight, None, NONE, None, 0, seq, *norm)
            for x, weight in ((q, q_weight), (k, k_weight))
        ]
    return encoding(*normed, **unfused.given(positions, offset, seq_dim, out))  # type: ignore[no-any-return]
