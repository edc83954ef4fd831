"""Token lookup fused with an encoding."""

import inspect
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from pe_kernels.core import checks, modules, private
from pe_kernels.core.spec import MAX_WIDTH, parse
from pe_kernels.encodings import Encoding, Learned
from pe_kernels.encodings import functional as traced
from pe_kernels.functional import check_encoding, embed

_USE_ENCODED = "Use pe.Encoded(nn.Embedding(...), encoding), and apply the tool to its lookup"


def check_width(encoding: Encoding | None, width: int) -> None:
    if encoding is not None:
        parse(encoding._spec).check_width("the embedding", width)
    if isinstance(encoding, Learned) and encoding.embedding_dim != width:
        raise ValueError(f"the embedding must have {encoding.embedding_dim} channels, got {width}")


def describe_options(module: Any) -> list[str]:
    """Those that ``Embedding`` and ``Encoded`` share, where they differ from their defaults."""
    options = {
        f"scale={module.scale:g}": module.scale != 1,
        "encode_padding=False": not module.encode_padding,
        f"dropout={module._pe_dropout:g}": module._pe_dropout,
        f"seq_dim={module._pe_seq_dim}": module._pe_seq_dim is not None,
    }
    return [text for text, differs in options.items() if differs]


class Embedding(modules.Module, nn.Embedding):
    """An ``nn.Embedding`` that also scales its rows and encodes their positions.

    It has the same ``weight``, initialisation and state dict, and keeps the encoding as
    ``.encoding``. The other arguments are those of ``embed``. It drops out only in training mode.
    A tool that rebuilds a lookup from its weight would drop the encoding: ``Encoded`` is for those.

    Example:
        >>> from pe_kernels import Sinusoidal
        >>> embedding = Embedding(100, 16, Sinusoidal(16), scale=4.0)
        >>> embedding(torch.tensor([[7, 3, 9]])).shape
        torch.Size([1, 3, 16])
    """

    # Defaults for older pickles. A subclass may have attributes of its own by plainer names.
    _pe_dropout = 0.0
    _pe_seq_dim: int | None = None
    _pe_unused = ("scale_grad_by_freq",)

    embed_scale = modules.read_only("embed_scale", lambda self: self.scale)  # PEFT reads it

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
        seq_dim: int | None = None,
    ) -> None:
        rows = checks.integer("num_embeddings", num_embeddings, 0)
        width = checks.integer("embedding_dim", embedding_dim, 0, MAX_WIDTH)
        check_encoding(encoding)
        check_width(encoding, width)
        if padding_idx is not None:
            padding_idx = checks.padding_index(padding_idx, rows)
        checks.dtype("dtype", dtype or torch.get_default_dtype(), checks.FLOATS)
        sparse = checks.flag("sparse", sparse)
        super().__init__(rows, width, padding_idx, sparse=sparse, device=device, dtype=dtype)
        self.encoding = encoding
        self.scale = checks.real("scale", scale)
        self.encode_padding = checks.flag("encode_padding", encode_padding)
        self._pe_dropout = checks.probability("dropout", dropout)
        self._pe_seq_dim = checks.optional_integer("seq_dim", seq_dim)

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
        seq_dim: int | None = None,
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
        )
        embedding.weight = nn.Parameter(weight, requires_grad=not checks.flag("freeze", freeze))
        # The constructor of a subclass may lack these two, or mean something else by them.
        embedding._pe_dropout = checks.probability("dropout", dropout)
        embedding._pe_seq_dim = checks.optional_integer("seq_dim", seq_dim)
        return embedding

    def forward(
        self,
        ids: Tensor,
        *,
        positions: Tensor | None = None,
        offset: int | Tensor = 0,
        seq_dim: int | None = None,
    ) -> Tensor:
        """``embed`` with this module's weight, encoding and options."""
        if self._pe_seq_dim is not None:
            seq_dim = traced.or_own(seq_dim, self._pe_seq_dim)
        return embed(
            ids,
            self.weight,
            self.encoding,
            positions=positions,
            offset=offset,
            seq_dim=seq_dim,  # type: ignore[arg-type]
            scale=self.scale,
            padding_idx=self.padding_idx,
            encode_padding=self.encode_padding,
            sparse=self.sparse,
            dropout=self._pe_dropout if self.training else 0.0,
        )

    def extra_repr(self) -> str:
        return ", ".join([super().extra_repr(), *describe_options(self)])

    @property
    def max_norm(self) -> None:
        """None. Every tool that rebuilds a lookup from its weight reads it, so reading warns."""
        if self.encoding is not None or self.scale != 1 or self._pe_dropout:
            encoding = self.encoding
            only_adds = encoding is None or (not encoding._rotates and encoding._is_fusable())
            _warn_of_rebuilding(only_adds and not (self.training and self._pe_dropout))

    @max_norm.setter
    def max_norm(self, value: object) -> None:
        if value is not None:
            raise AttributeError(f"max_norm must be None, got {value}. {_USE_ENCODED}")

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        # Torch's parallel styles take every parameter for a lookup's.
        if name.startswith("encoding."):
            raise KeyError(f"a tool took {name} for a weight of the lookup. {_USE_ENCODED}")
        super().register_parameter(name, param)


@private.constant
def _warn_of_rebuilding(only_adds: bool) -> None:
    """Plain LoRA adds a scaled update to our result, which is right if we only add too."""
    frame: Any = inspect.currentframe()
    caller = frame.f_back.f_back
    if caller.f_globals.get("__name__") in ("inspect", private.JIT_MODULE):  # these read everything
        return
    reader = caller.f_locals.get("self")
    is_lora = type(reader).__module__ == "peft.tuners.lora.layer" and not reader.lora_variant
    if not (isinstance(reader, Embedding) or (is_lora and only_adds)):
        warnings.warn(
            "a tool is using the weight of a pe.Embedding for a lookup of its own, which leaves "
            "out the encoding, scale or dropout. That is right only for plain LoRA with an "
            f"encoding that is added. {_USE_ENCODED}",
            stacklevel=3,
        )
