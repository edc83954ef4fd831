"""The public functions: ``embed`` and ``norm_rotate``."""

from collections.abc import Callable
from typing import Any, overload

import torch
from torch import Tensor, nn

from pe_kernels import unfused
from pe_kernels.core import checks, modules, private
from pe_kernels.core.spec import LEARNED, NONE
from pe_kernels.encodings import Axial, Encoding, LearnedRotary, Rotary, RotaryTable
from pe_kernels.encodings import functional as traced
from pe_kernels.ops.embed import op as embed_op
from pe_kernels.ops.rope import op as rope_op
from pe_kernels.ops.rope import out as rope_out_op

Rotation = Rotary | Axial | LearnedRotary | RotaryTable

_ROTATIONS = "a Rotary, an Axial of Rotary, a LearnedRotary, a RotaryTable or None"
_PLAIN = (nn.Parameter, Tensor)
_ENCODINGS = "a Sinusoidal, Rotary, LearnedRotary, Axial, Learned, Normalized or None"


def check_encoding(encoding: object) -> None:
    """Whether a lookup can take it."""
    if isinstance(encoding, Encoding):
        if encoding._pe_seq_dim is not None:
            raise ValueError(
                f"encoding must have no seq_dim of its own, got {encoding._pe_seq_dim}: a lookup "
                "counts the dims of its ids, so give seq_dim to the lookup"
            )
    elif isinstance(encoding, nn.Module):
        raise TypeError(
            f"encoding must be {_ENCODINGS}, got {type(encoding).__name__}. If a tool has wrapped "
            "or replaced the encoding, exclude it from that tool"
        )
    elif encoding is not None:
        raise checks.wrong_type("encoding", encoding, _ENCODINGS)


@modules.not_scriptable
def embed(
    ids: Tensor,
    weight: Tensor,
    encoding: Encoding | None,
    *,
    positions: Tensor | None = None,
    offset: int | Tensor = 0,
    seq_dim: int = -1,
    scale: float = 1.0,
    padding_idx: int | None = None,
    encode_padding: bool = True,
    sparse: bool = False,
    dropout: float = 0.0,
) -> Tensor:
    """Look up tokens, scale them and encode their positions, in one pass.

    The result is ``encoding(weight[ids] * scale)``, computed in float32 and rounded once. An
    encoding with hooks or a ``forward`` of its own is called on the scaled rows.

    Args:
        ids: int64 or int32 rows of ``weight``, of any shape.
        weight: ``(V, D)``.
        encoding: None looks up and scales only.
        positions: ``(S,)``, 2-D over the batch and sequence dims in the order of ``ids``, or
            shaped like ``ids``. None counts from 0.
        offset: Added to the positions: an int, or a tensor, scalar or ``(B,)``.
        seq_dim: The sequence dim of ``ids``.
        scale: Multiplies the token's row before it is encoded.
        padding_idx: This row gets no gradient. Negative counts from the end.
        encode_padding: False leaves ``padding_idx`` tokens without a position.
        sparse: Gives ``weight`` a sparse gradient.
        dropout: Zeroes each element of the result with this probability, and scales up the rest.
            It applies whenever it is above 0.

    Returns:
        A contiguous ``(*ids.shape, D)`` tensor of the weight's dtype.

    Raises:
        IndexError: An id is outside ``[0, V)``. On a GPU this is a device-side assert.

    Example:
        >>> from pe_kernels import Sinusoidal
        >>> embed(torch.tensor([1, 1]), torch.eye(2), Sinusoidal(2), scale=10.0)
        tensor([[ 0.0000, 11.0000],
                [ 0.8415, 10.5403]])
    """
    # The usual call is told without a further one, since decoding pays for each.
    is_fusable = type(weight) in _PLAIN or not modules.is_quantised(weight)
    spec = NONE
    table: Any = None
    if encoding is not None:
        if not isinstance(encoding, Encoding) or encoding._pe_seq_dim is not None:
            check_encoding(encoding)  # raises
        if encoding._parts or not private.is_untouched(encoding, encoding._forwards):
            is_fusable = is_fusable and encoding._is_fusable()
        if isinstance(encoding, LearnedRotary):  # a lookup's kernel reads no angles from tensors
            is_fusable = False
        else:
            spec = encoding._spec
        if is_fusable and spec == LEARNED:
            table = encoding.weight
            if type(table) not in _PLAIN or encoding.padding_idx is not None:
                table = encoding._learned_rows()
    if is_fusable:
        return embed_op.embed(
            ids, weight, spec, table, positions, offset, seq_dim, scale, padding_idx,
            encode_padding, sparse, dropout,
        )  # fmt: skip

    if padding_idx is not None:
        padding_idx = checks.padding_index(padding_idx, weight.shape[0])
    if modules.is_quantised(weight):
        rows = torch.nn.functional.embedding(ids, weight, padding_idx, sparse=sparse)
    else:
        rows = embed_op.embed(
            ids, weight, NONE, None, None, 0, None, 1.0, padding_idx, True, sparse, 0.0
        )
    unencoded_id = unfused.unencoded_id(encode_padding, padding_idx, weight.shape[0])
    return unfused.encode_rows(
        rows, ids, None, encoding, positions, offset, seq_dim, scale, unencoded_id, dropout
    )


@overload
def norm_rotate(
    q: Tensor,
    k: None,
    encoding: Rotation | None,
    q_weight: Tensor | None = None,
    k_weight: None = None,
    *,
    eps: float | None = 1e-6,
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
    encoding: Rotation | None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    *,
    eps: float | None = 1e-6,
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
    encoding: Rotation | None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    *,
    eps: float | None = 1e-6,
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
        eps: At least 0. None is torch's default: the epsilon of float32, or of float64 data.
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
    options, seq, spec, angles = (eps, weight_offset, across_heads), seq_dim, NONE, None
    is_fusable = True
    if isinstance(encoding, RotaryTable):
        spec, angles = encoding._describe(q, k)
        is_fusable = type(encoding).__call__ is RotaryTable.__call__
    elif encoding is not None:
        if not isinstance(encoding, (Rotary, Axial, LearnedRotary)):
            raise checks.wrong_type("encoding", encoding, _ROTATIONS)
        if not encoding._rotates:
            raise TypeError(f"encoding must be {_ROTATIONS}, got an Axial of Sinusoidal")
        if encoding._pe_seq_dim is not None:
            seq = traced.or_own(seq_dim, encoding._pe_seq_dim)
        if encoding._parts or not private.is_untouched(encoding, encoding._forwards):
            is_fusable = encoding._is_fusable()
        if not isinstance(encoding, LearnedRotary):
            spec = encoding._spec
        elif is_fusable:  # or else a hook may have yet to fetch the frequencies
            spec, angles = encoding._describe()
    norm = (q_weight, k_weight, *options)
    if encoding is None or is_fusable:
        if out is None:
            return rope_op.rope(q, k, spec, positions, offset, seq, norm, angles)
        return rope_out_op.rope_out(q, k, spec, positions, offset, seq, out, norm, angles)
    if k is None:
        normed = [rope_op.rope(q, None, NONE, None, 0, seq, norm)]
    else:  # apart, since their widths may differ
        normed = [
            rope_op.rope(x, None, NONE, None, 0, seq, (weight, None, *options))
            for x, weight in ((q, q_weight), (k, k_weight))
        ]
    call: Callable[..., Tensor | tuple[Tensor, Tensor]] = encoding
    return call(*normed, **unfused.given(positions, offset, seq_dim, out))
