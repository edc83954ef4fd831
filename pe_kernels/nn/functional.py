"""The public functions: ``embed``, ``norm_rotate`` and ``split_qkv``."""

from collections.abc import Sequence
from typing import Any, overload

from torch import Tensor, nn

from pe_kernels.core import checks, private, tracers
from pe_kernels.core.spec import NONE
from pe_kernels.nn import methods, unfused
from pe_kernels.nn.axial import Axial
from pe_kernels.nn.encoding import Encoding, Rotating, rotation_in
from pe_kernels.nn.learned_rotary import LearnedRotary
from pe_kernels.nn.rotary import Rotary
from pe_kernels.nn.rotary_table import RotaryTable
from pe_kernels.ops.embed import call as embed_call
from pe_kernels.ops.rope import call as rope_call
from pe_kernels.ops.rope import split, streams

Rotation = Rotary | Axial | LearnedRotary | RotaryTable
Streams = Tensor | Sequence[Tensor]
Parameters = Tensor | Sequence[Tensor | None] | None

_ROTATIONS = "a Rotary, an Axial of Rotary, a LearnedRotary, a RotaryTable or None"
_ENCODINGS = "a Sinusoidal, Rotary, LearnedRotary, Axial, Learned, Normalized or None"


def check_encoding(encoding: object) -> None:
    """Whether a lookup can take it."""
    ours = encoding if isinstance(encoding, Encoding) else rotation_in(encoding)
    if ours is not None:
        if ours._pe_seq_dim is not None:
            raise ValueError(
                f"encoding must have no seq_dim of its own, got {ours._pe_seq_dim}: a lookup "
                "counts the dims of its ids, so give seq_dim to the lookup"
            )
    elif isinstance(encoding, nn.Module):
        raise TypeError(
            f"encoding must be {_ENCODINGS}, got {type(encoding).__name__}. If a tool has wrapped "
            "or replaced the encoding, exclude it from that tool"
        )
    elif encoding is not None:
        raise checks.wrong_type("encoding", encoding, _ENCODINGS)


@tracers.not_scriptable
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
        >>> import torch
        >>> from pe_kernels import Sinusoidal
        >>> embed(torch.tensor([1, 1]), torch.eye(2), Sinusoidal(2), scale=10.0)
        tensor([[ 0.0000, 11.0000],
                [ 0.8415, 10.5403]])
    """
    check_encoding(encoding)
    is_fusable = encoding is None or (isinstance(encoding, Encoding) and encoding._is_fusable())
    # A lookup's kernel reads no angles from tensors.
    if is_fusable and not isinstance(encoding, LearnedRotary) and not private.is_quantised(weight):
        return embed_call.embed(
            ids,
            weight,
            NONE if encoding is None else encoding._spec,
            None if encoding is None else encoding._learned_rows(),
            positions=positions,
            offset=offset,
            seq_dim=seq_dim,
            scale=scale,
            padding_idx=padding_idx,
            encode_padding=encode_padding,
            sparse=sparse,
            dropout=dropout,
        )
    with unfused.calling(encoding):
        if padding_idx is not None:
            padding_idx = checks.padding_index(padding_idx, weight.shape[0])
        if private.is_quantised(weight):
            rows = nn.functional.embedding(ids, weight, padding_idx, sparse=sparse)
        else:
            rows = embed_call.embed(ids, weight, NONE, padding_idx=padding_idx, sparse=sparse)
        return unfused.encode_rows(
            rows,
            ids,
            encoding,
            positions=positions,
            offset=offset,
            seq_dim=seq_dim,
            scale=scale,
            unencoded_id=unfused.unencoded_id(encode_padding, padding_idx, weight.shape[0]),
            dropout=dropout,
        )


@overload
def norm_rotate(
    q: Streams,
    k: None,
    encoding: Rotation | None,
    q_weight: Parameters = None,
    k_weight: None = None,
    *,
    norm: str | None = "rms",
    q_bias: Parameters = None,
    k_bias: None = None,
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
    q: Streams,
    k: Streams,
    encoding: Rotation | None,
    q_weight: Parameters = None,
    k_weight: Parameters = None,
    *,
    norm: str | None = "rms",
    q_bias: Parameters = None,
    k_bias: Parameters = None,
    eps: float | None = 1e-6,
    weight_offset: float = 0.0,
    across_heads: bool = False,
    positions: Tensor | None = None,
    offset: int | Tensor = 0,
    seq_dim: int | None = None,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]: ...


@tracers.not_scriptable
def norm_rotate(
    q: Streams,
    k: Streams | None,
    encoding: Rotation | None,
    q_weight: Parameters = None,
    k_weight: Parameters = None,
    *,
    norm: str | None = "rms",
    q_bias: Parameters = None,
    k_bias: Parameters = None,
    eps: float | None = 1e-6,
    weight_offset: float = 0.0,
    across_heads: bool = False,
    positions: Tensor | None = None,
    offset: int | Tensor = 0,
    seq_dim: int | None = None,
    out: Tensor | tuple[Tensor, Tensor] | None = None,
) -> Any:
    """Norm q and k and rotate them, in one pass.

    With ``norm(x, w, b) = x * rsqrt(mean(x ** 2) + eps) * (weight_offset + w) + b``, the result is
    ``encoding(norm(q, q_weight, q_bias), norm(k, k_weight, k_bias))``, computed in float32 and
    rounded once. An encoding with hooks or a ``forward`` of its own is called after the norm.

    Args:
        q: ``(..., channels)``, with any strides. Or a list of streams, such as text and image,
            whose results are joined along the sequence. Positions and tables cover them all.
        k: Like ``q``, with any number of heads. With None, one tensor is returned.
        encoding: None only norms, and then k may have any sizes but its width.
        q_weight: ``(D,)``, or with an entry for each head, ``(H, D)`` or ``(H * D,)``. Any
            floating dtype. None leaves out that factor, ``weight_offset`` included. For streams,
            a list with one for each.
        k_weight: Likewise.
        norm: ``"rms"``; ``"layer"``, which subtracts the mean first; or None, to only rotate.
        q_bias: With the shapes that a weight may have.
        k_bias: Likewise.
        eps: At least 0. None is torch's default: 1e-5 for ``"layer"``, and else the epsilon of
            float32, or of float64 data.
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
    options: rope_call.Norm = {
        "kind": norm,
        "q_weight": q_weight,
        "k_weight": k_weight,
        "q_bias": q_bias,
        "k_bias": k_bias,
        "eps": eps,
        "weight_offset": weight_offset,
        "across_heads": across_heads,
    }
    is_list = isinstance(q, (list, tuple))
    rope: Any = streams.rope_streams if is_list else rope_call.rope
    if encoding is None and norm is None:
        raise ValueError("norm must be 'rms' or 'layer' without an encoding, got None")
    spec, angles, own_seq_dim = _unpack(encoding, *(streams.firsts(q, k) if is_list else (q, k)))
    seq = methods.or_own(seq_dim, own_seq_dim)
    if spec is not None:  # or else the encoding must be called
        return rope(
            q,
            k,
            spec,
            positions=positions,
            offset=offset,
            seq_dim=seq,
            out=out,
            norm=options,
            angles=angles,
        )
    if norm is None:
        raise ValueError(
            "norm must be 'rms' or 'layer' for an encoding with hooks or a forward of its own, got "
            "None; call the encoding itself"
        )
    if k is None and not (k_weight is None and k_bias is None):
        raise ValueError("k_weight and k_bias must be None without k, got a tensor")
    if k is not None and isinstance(q, Tensor):
        checks.tensor("k", k)
    with unfused.calling(encoding):
        # Apart, since their widths may differ.
        of_q = options | {"k_weight": None, "k_bias": None}
        normed = [rope(q, None, NONE, seq_dim=seq, norm=of_q)]
        if k is not None:
            of_k = of_q | {"q_weight": k_weight, "q_bias": k_bias}
            normed.append(rope(k, None, NONE, seq_dim=seq, norm=of_k))
        place = unfused.given(positions=positions, offset=offset, seq_dim=seq_dim, out=out)
        return methods.copy_to_out(encoding(*normed, **place), out)  # type: ignore[misc]


@tracers.not_scriptable
def split_qkv(
    qkv: Streams,
    encoding: Rotation | None,
    q_weight: Parameters = None,
    k_weight: Parameters = None,
    *,
    heads: int | tuple[int, int],
    norm: str | None = None,
    grouped: bool = False,
    q_bias: Parameters = None,
    k_bias: Parameters = None,
    eps: float | None = 1e-6,
    weight_offset: float = 0.0,
    across_heads: bool = False,
    positions: Tensor | None = None,
    offset: int | Tensor = 0,
    seq_dim: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Split the output of a fused projection into q, k and v, and norm and rotate q and k.

    Forward is one pass, and so is backward, which writes the gradient of ``qkv`` whole. The
    arguments that are not listed are those of ``norm_rotate``.

    Args:
        qkv: ``(..., (Hq + 2 * Hk) * D)``, or a list of such streams, which are joined.
        heads: ``(Hq, Hk)``, or one number for both.
        norm: ``"rms"``, ``"layer"``, or None for no norm.
        grouped: False if all heads of q come first, then k, then v. True if each key head follows
            its own queries and precedes its value, as in Megatron, litgpt and GPT-NeoX.
        seq_dim: The sequence dim of ``qkv``. By default the one before the channels.

    Returns:
        q, k and v, each ``(..., H, D)``. Unless streams are joined, v is a view of ``qkv``.

    Example:
        >>> import torch
        >>> qkv = torch.randn(2, 10, (4 + 2 + 2) * 16)
        >>> [tuple(x.shape) for x in split_qkv(qkv, Rotary(16, layout="half"), heads=(4, 2))]
        [(2, 10, 4, 16), (2, 10, 2, 16), (2, 10, 2, 16)]
    """
    parts = [split.by_head(each, heads, grouped) for each in streams.listed("qkv", qkv)]
    spec, angles, own_seq_dim = _unpack(encoding, parts[0], None)
    seq = split.sequence_dim(parts[0], seq_dim, own_seq_dim)
    options: rope_call.Norm = {
        "kind": norm,
        "q_weight": q_weight,
        "k_weight": k_weight,
        "q_bias": q_bias,
        "k_bias": k_bias,
        "eps": eps,
        "weight_offset": weight_offset,
        "across_heads": across_heads,
    }
    if spec is not None:
        q, k, v = split.split(
            parts,
            heads,
            grouped,
            spec,
            positions=positions,
            offset=offset,
            seq=seq,
            norm=options,
            angles=angles,
        )
        return q, k, v
    with unfused.calling(encoding):
        q, k, v = split.split(parts, heads, grouped, NONE, seq=seq, norm=options)
        q, k = encoding(q, k, **unfused.given(positions=positions, offset=offset, seq_dim=seq))  # type: ignore[misc]
        return q, k, v


def _unpack(
    encoding: object, q: Any, k: Any
) -> tuple[str | None, rope_call.Angles | None, int | None]:
    """A rotation's spec, its angles and its own ``seq_dim``.

    The spec is ``NONE`` for no rotation, and None for one that the kernel cannot stand for.
    """
    if encoding is None:
        return NONE, None, None
    ours = encoding if isinstance(encoding, RotaryTable) else rotation_in(encoding)
    if ours is None:
        if isinstance(encoding, Rotating):
            raise TypeError(f"encoding must be {_ROTATIONS}, got an Axial of Sinusoidal")
        raise checks.wrong_type("encoding", encoding, _ROTATIONS)
    # Asked first, since a hook may have yet to fetch the frequencies.
    if ours is not encoding or not ours._is_fusable():
        return None, None, ours._pe_seq_dim
    spec, angles = ours._describe(q, k)
    return spec, angles, ours._pe_seq_dim
