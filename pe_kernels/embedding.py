"""Token lookup fused with an encoding."""

import torch
from torch import Tensor, nn

from pe_kernels.core import checks
from pe_kernels.core.spec import MAX_WIDTH, NONE
from pe_kernels.encodings import Encoding, Learned
from pe_kernels.ops.encode import encode

_ENCODINGS = "a Sinusoidal, Rotary, Axial, Learned, Normalized or None"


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

    The result is ``encoding(weight[ids] * scale)``, computed in float32 and rounded once.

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
    if encoding is None:
        text, table = NONE, None
    elif isinstance(encoding, Encoding):
        text, table = encoding._text, encoding._learned_rows()
    else:
        raise checks.wrong_type("encoding", encoding, _ENCODINGS)
    if not (isinstance(ids, Tensor) and isinstance(weight, Tensor)):
        checks.tensor("ids", ids)
        checks.tensor("weight", weight)
    if encode_padding is not True or sparse is not False:
        checks.flag("encode_padding", encode_padding)
        checks.flag("sparse", sparse)
    return encode(
        weight, None, ids, table, text, positions, offset, seq_dim, scale,
        padding_idx, encode_padding, sparse, dropout,
    )[0]  # fmt: skip


class Embedding(nn.Embedding):
    """An ``nn.Embedding`` that also scales its rows and encodes their positions.

    It has the same ``weight``, initialisation and state dict, and keeps the encoding as
    ``.encoding``. The other arguments are those of ``embed``. It drops out only in training mode.

    Example:
        >>> from pe_kernels import Sinusoidal
        >>> embedding = Embedding(100, 16, Sinusoidal(16), scale=4.0)
        >>> embedding(torch.tensor([[7, 3, 9]])).shape
        torch.Size([1, 3, 16])
    """

    _dropout = 0.0  # for older pickles. A subclass may have a dropout of its own.

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        encoding: Encoding | None,
        *,
        scale: float = 1.0,
        padding_idx: int | None = None,
        encode_padding: bool = True,
        sparse: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        dropout: float = 0.0,
    ) -> None:
        rows = checks.integer("num_embeddings", num_embeddings, 0)
        width = checks.integer("embedding_dim", embedding_dim, 0, MAX_WIDTH)
        if encoding is not None:
            if not isinstance(encoding, Encoding):
                raise checks.wrong_type("encoding", encoding, _ENCODINGS)
            encoding._spec.check_width("the embedding", width)
        if isinstance(encoding, Learned) and encoding.embedding_dim != width:
            raise ValueError(
                f"the embedding must have {encoding.embedding_dim} channels, got {width}"
            )
        if padding_idx is not None:
            padding_idx = checks.padding_index(padding_idx, rows)
        checks.dtype("dtype", dtype or torch.get_default_dtype(), checks.FLOATS)
        sparse = checks.flag("sparse", sparse)
        super().__init__(rows, width, padding_idx, sparse=sparse, device=device, dtype=dtype)
        self.encoding = encoding
        self.scale = checks.real("scale", scale)
        self.encode_padding = checks.flag("encode_padding", encode_padding)
        self._dropout = checks.probability("dropout", dropout)

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls,
        weight: Tensor,
        encoding: Encoding | None,
        *,
        freeze: bool = True,
        scale: float = 1.0,
        padding_idx: int | None = None,
        encode_padding: bool = True,
        sparse: bool = False,
        dropout: float = 0.0,
    ) -> "Embedding":
        """Use ``weight`` as it is, without copying it. ``freeze=False`` lets it train."""
        embedding = cls(
            *checks.matrix("weight", weight),
            encoding,
            scale=scale,
            padding_idx=padding_idx,
            encode_padding=encode_padding,
            sparse=sparse,
            device="meta",
            dropout=dropout,
        )
        embedding.weight = nn.Parameter(weight, requires_grad=not checks.flag("freeze", freeze))
        return embedding

    def forward(
        self,
        ids: Tensor,
        *,
        positions: Tensor | None = None,
        offset: int | Tensor = 0,
        seq_dim: int = -1,
    ) -> Tensor:
        """``embed`` with this module's weight, encoding and options."""
        return embed(
            ids,
            self.weight,
            self.encoding,
            positions=positions,
            offset=offset,
            seq_dim=seq_dim,
            scale=self.scale,
            padding_idx=self.padding_idx,
            encode_padding=self.encode_padding,
            sparse=self.sparse,
            dropout=self._dropout if self.training else 0.0,
        )

    def extra_repr(self) -> str:
        scale = "" if self.scale == 1 else f", scale={self.scale:g}"
        padding = "" if self.encode_padding else ", encode_padding=False"
        dropout = f", dropout={self._dropout:g}" if self._dropout else ""
        return super().extra_repr() + scale + padding + dropout
