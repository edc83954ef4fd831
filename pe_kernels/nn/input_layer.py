"""``embed_sum``. It fuses the modules that are plain, and calls the others."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pe_kernels.core import backends, checks, private, symbols, tracers
from pe_kernels.nn import unfused
from pe_kernels.nn.encoding import Encoding, rotation_in
from pe_kernels.nn.functional import check_encoding
from pe_kernels.ops.embed_sum.op import EMBED_SUM
from pe_kernels.ops.embed_sum.schema import IDS, MAX_NORMED, MAX_TERMS, TERMS, EmbedSumArgs

Term = Tensor | tuple[nn.Module | Tensor, Tensor]

# As torch defines them. One that has been replaced since is not among these.
_FORWARDS = tuple(
    x.forward for x in (nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.Identity)
)


@tracers.fx_leaf
def embed_sum(
    *terms: Term,
    encoding: nn.Module | None = None,
    norm: nn.Module | None = None,
    dropout: float | nn.Module = 0.0,
    scale: float = 1.0,
    dtype: torch.dtype | None = None,
    positions: Tensor | None = None,
    offset: int | Tensor = 0,
    seq_dim: int = -1,
) -> Tensor:
    """A model's whole input layer, in one pass.

    The result is ``dropout(norm(encoding(scale * terms[0] + terms[1] + ...)))``, computed in
    float32 and rounded once. A module that is hooked, wrapped, subclassed or quantised, or is of
    another type, is called, and the rest is still fused.

    Args:
        terms: 1 to 32, whose tokens broadcast. Each is ``(table, ids)``, where the table is an
            ``nn.Embedding`` or a ``(V, D)`` tensor, or else a tensor ``(..., D)``.
        encoding: One that adds, such as a ``Sinusoidal``.
        norm: An ``nn.LayerNorm`` or ``nn.RMSNorm`` of the last dim.
        dropout: A probability, which applies whenever it is above 0, or an ``nn.Dropout``.
        scale: Multiplies the first term.
        dtype: Of the result. None is the one that torch would give.
        positions: For ``encoding``, as in ``embed``.
        offset: Likewise.
        seq_dim: The sequence among the tokens' dims.

    Raises:
        IndexError: An id is outside its table. On a GPU this is a device-side assert.

    Example:
        >>> import torch
        >>> words, places = torch.eye(2), torch.tensor([[10.0, 10.0], [20.0, 20.0]])
        >>> embed_sum((words, torch.tensor([[1, 1], [0, 1]])), (places, torch.arange(2)))[1]
        tensor([[11., 10.],
                [20., 21.]])
    """
    if not 1 <= len(terms) <= MAX_TERMS:
        raise ValueError(f"terms must be 1 to {MAX_TERMS}, got {len(terms)}")
    if dtype is not None:
        checks.dtype("dtype", dtype, checks.FLOATS)
    if norm is not None and not isinstance(norm, nn.Module):
        raise checks.wrong_type("norm", norm, "an nn.Module or None")
    encoding, norm = _unless_identity(encoding), _unless_identity(norm)
    args = _summing(terms)
    args.set_positions(args.terms[0], positions, offset, seq_dim)
    # A module that is called gets the result so far, which is then the one term of a new call.
    if encoding is not None and not _take_encoding(args, encoding):
        args, scale = _summing([_encoded(args, encoding, scale)]), 1.0
    elif encoding is None and (args.offsets is not None or symbols.holds(args.offset != 0)):
        raise ValueError(f"offset must be 0 without an encoding, got {offset!r:.80}")
    if norm is not None and not _take_norm(args, norm):
        normed = norm(_run(args, scale))
        if dtype in (None, normed.dtype) and type(dropout) is float and dropout == 0:
            return normed  # type: ignore[no-any-return]
        args, scale = _summing([normed]), 1.0
    args.dtype = dtype or args.dtype
    if isinstance(dropout, nn.Module):
        if type(dropout) is not nn.Dropout or not private.is_untouched(dropout, _FORWARDS):
            y: Tensor = dropout(_run(args, scale))
            return y if dtype is None else y.to(dtype)
        dropout = dropout.p if dropout.training else 0.0
    return _run(args, scale, dropout)


def _unless_identity(module: nn.Module | None) -> nn.Module | None:
    is_identity = type(module) is nn.Identity and private.is_untouched(module, _FORWARDS)
    return None if is_identity else module


def _run(args: EmbedSumArgs, scale: float, dropout: float = 0.0) -> Tensor:
    args.set_scale_and_dropout(args.terms[0], scale, dropout)
    return EMBED_SUM.run(args)


def _summing(terms: Any) -> EmbedSumArgs:
    """A call that only adds them, with the dtype that torch would give."""
    tensors: list[Tensor] = []
    all_ids: list[Tensor] = []
    is_lookup: list[int] = []
    skipped_ids, sparse = [], []
    for n, term in enumerate(terms):
        ids, skipped, is_sparse = None, None, False
        if type(term) is tuple or type(term) is list:
            if len(term) != 2:
                raise ValueError(f"{TERMS[n]} must be (table, ids), got {len(term)} entries")
            term, ids = term[0], checks.tensor(IDS[n], term[1])
            if (weight := _plain_weight(table := term)) is not None:
                term, skipped, is_sparse = weight, table.padding_idx, table.sparse
            elif isinstance(term, Encoding) and term._is_fusable():
                raise checks.wrong_type(TERMS[n], term, "a table, as an encoding goes in encoding=")
            elif isinstance(term, nn.Module) or private.is_quantised(term):
                if all_ids and _rewrites_rows(term):  # earlier tables may share them: read first
                    read = [_looked_up(*terms[i]) if is_lookup[i] else tensors[i] for i in range(n)]
                    return _summing([*read, *terms[n:]])
                term, ids = _looked_up(term, ids), None
        if not isinstance(term, Tensor):
            raise checks.wrong_type(TERMS[n], term, "a tensor, or (table, ids) for a module too")
        tensors.append(term)
        all_ids += [] if ids is None else [ids]
        is_lookup.append(int(ids is not None))
        skipped_ids.append(-1 if skipped is None else checks.padding_index(skipped, term.shape[0]))
        sparse.append(int(is_sparse))
    args = EmbedSumArgs(
        terms=tensors, ids=all_ids, is_lookup=is_lookup, skipped_ids=skipped_ids, sparse=sparse
    )
    args.backend, args.dtype = backends.state.choice, tensors[0].dtype
    for n, each in enumerate(tensors):
        if each.dtype is not args.dtype:
            for at in (0, n):
                checks.dtype(f"the dtype of {TERMS[at]}", tensors[at].dtype, checks.FLOATS)
            args.dtype = torch.promote_types(args.dtype, each.dtype)
    return args


def _looked_up(table: Any, ids: Tensor) -> Tensor:
    return table(ids) if isinstance(table, nn.Module) else functional.embedding(ids, table)


def _rewrites_rows(table: Any) -> bool:
    parts = table.modules() if isinstance(table, nn.Module) else ()
    return any(getattr(part, "max_norm", None) is not None for part in parts)


def _plain_weight(table: Any) -> Tensor | None:
    if type(table) is not nn.Embedding or table.max_norm is not None or table.scale_grad_by_freq:
        return None
    weight: Tensor = table.weight
    is_plain = private.is_untouched(table, _FORWARDS) and not private.is_quantised(weight)
    return weight if is_plain else None


def _take_encoding(args: EmbedSumArgs, encoding: Any) -> bool:
    is_callable = isinstance(encoding, nn.Module) and type(encoding) is not nn.Embedding
    if not is_callable or rotation_in(encoding) is not None:
        raise checks.wrong_type("encoding", encoding, "one that adds, such as a Sinusoidal")
    if not isinstance(encoding, Encoding):
        for part in encoding.modules():
            if isinstance(part, Encoding):
                check_encoding(part)
        return False
    check_encoding(encoding)
    if not encoding._is_fusable():
        return False
    args.spec, args.table = encoding._spec, encoding._learned_rows()
    return True


def _encoded(args: EmbedSumArgs, encoding: nn.Module, scale: float) -> Tensor:
    place: dict[str, Any] = {"positions": args.positions, "seq_dim": args.seq_dim}
    place["offset"] = args.offset if args.offsets is None else args.offsets
    x = _run(args.replace(positions=None, offsets=None), scale)
    with unfused.calling(encoding):
        return unfused.encode_rows(x, x[..., 0], encoding, **place, scale=1.0, unencoded_id=None)


def _take_norm(args: EmbedSumArgs, norm: Any) -> bool:
    center, first = type(norm) is nn.LayerNorm, args.terms[0]
    if not (center or type(norm) is nn.RMSNorm) or not private.is_untouched(norm, _FORWARDS):
        return False
    weight, bias, shape = norm.weight, norm.bias if center else None, norm.normalized_shape
    if len(shape) != 1 or shape[0] > MAX_NORMED or private.is_quantised(weight):
        return False
    if first.dim() and symbols.holds(first.shape[-1] != shape[0]):
        raise ValueError(f"norm must have the terms' {first.shape[-1]} channels, got {shape[0]}")
    args.norm, args.center, args.norm_weight, args.norm_bias = True, center, weight, bias
    wide = torch.float64 if args.dtype is torch.float64 else torch.float32
    args.eps = torch.finfo(wide).eps if norm.eps is None else checks.real("eps", norm.eps)
    if (
        args.dtype is not wide
        and not first.is_meta
        and torch.is_autocast_enabled(first.device.type)
    ):
        # Whether autocast widens a norm depends on the device and the torch.
        nothing = torch.empty(0, 1, dtype=args.dtype, device=first.device)
        args.dtype = (functional.layer_norm if center else functional.rms_norm)(nothing, [1]).dtype
    return True
