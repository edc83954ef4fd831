"""The arguments of ``embed_sum`` and its backward, their checks, and their outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pe_kernels.core import checks
from pe_kernels.core.spec import NONE, parse
from pe_kernels.core.symbols import differ, holds
from pe_kernels.ops.common import ranks, rows
from pe_kernels.ops.common.arguments import PYTHON_ONLY, SymInt, working_dtype
from pe_kernels.ops.common.tokens import Tokens

MAX_TERMS, MAX_NORMED = 32, 8192  # as in csrc/interface.h
TERMS = tuple(f"terms[{n}]" for n in range(MAX_TERMS))
IDS = tuple(f"the ids of {name}" for name in TERMS)


@dataclass(kw_only=True)
class EmbedSumArgs(rows.RowArgs):
    table: Tensor | None = None  # the rows of a learned encoding
    norm_weight: Tensor | None = None
    norm_bias: Tensor | None = None
    terms: Sequence[Tensor]  # a table for a lookup, and else rows
    ids: Sequence[Tensor]  # of each lookup. With no lookup, it may have one unread entry
    is_lookup: Sequence[int]  # of each term. jit.trace takes no list of bools
    norm: bool = False
    center: bool = False
    eps: float = 0.0
    dtype: torch.dtype = torch.float32
    # Of each term: the id that gets no gradient, or -1, and whether the gradient is sparse.
    skipped_ids: Sequence[int] = field(default=(-1,) * MAX_TERMS, metadata=PYTHON_ONLY)
    sparse: Sequence[int] = field(default=(0,) * MAX_TERMS, metadata=PYTHON_ONLY)

    def each_term(self) -> Iterator[tuple[Tensor, Tensor | None]]:
        """With its ids."""
        ids = iter(self.ids)
        for term, is_lookup in zip(self.terms, self.is_lookup, strict=True):
            yield term, next(ids) if is_lookup else None

    def tensors(self) -> dict[str, Tensor]:
        lookups = [name for name, is_lookup in zip(IDS, self.is_lookup, strict=False) if is_lookup]
        named = dict(zip(TERMS, self.terms, strict=False)) | dict(
            zip(lookups, self.ids, strict=False)
        )
        return named | super().tensors()

    def trained_tensors(self) -> dict[str, Tensor]:
        terms = zip(TERMS, self.terms if torch.is_grad_enabled() else (), strict=False)
        return {name: x for name, x in terms if x.requires_grad} | super().trained_tensors()

    @property
    def working_dtype(self) -> torch.dtype:
        if self.dtype is torch.float64:
            return self.dtype
        return working_dtype(*self.terms, self.table, self.norm_weight, self.norm_bias)

    def fits_cpp_op(self) -> bool:
        rank = 0
        for term, ids in self.each_term():
            rank = max(rank, term.dim() - 1 if ids is None else ids.dim())
        return ranks.tokens_fit(rank, self) and self.dtype is not torch.float64


@dataclass(kw_only=True)
class EmbedSumBackwardArgs(EmbedSumArgs):
    grad: Tensor
    chunks: SymInt  # of tokens, each with its own sums for the norm's weight and bias


def token_shape(args: EmbedSumArgs) -> tuple[int, ...]:
    shape: tuple[int, ...] = ()
    for name, (term, ids) in zip(TERMS, args.each_term(), strict=False):
        own = tuple(term.shape[:-1] if ids is None else ids.shape)
        rank = max(len(own), len(shape))
        pairs = list(zip(*[(1,) * (rank - len(x)) + x for x in (shape, own)], strict=True))
        if any(holds(a != b) and holds(a != 1) and holds(b != 1) for a, b in pairs):
            raise ValueError(
                f"the tokens of {name} must broadcast with those of the terms before it, {shape}, "
                f"got {own}"
            )
        shape = tuple(b if holds(a == 1) else a for a, b in pairs)
    return shape


def tokens_of(args: EmbedSumArgs) -> Tokens:
    return Tokens.of_shape(token_shape(args), args)


def sequence_dim(args: EmbedSumArgs, shape: tuple[int, ...]) -> int:
    seq_dim = -1 if args.seq_dim is None else args.seq_dim
    if not -len(shape) <= seq_dim < len(shape):
        raise ValueError(f"seq_dim must be a dim of the tokens, {shape}, got {seq_dim}")
    return seq_dim % len(shape)


def check_terms(args: EmbedSumArgs) -> None:
    count = len(args.terms)
    if not 1 <= count <= MAX_TERMS:
        raise ValueError(f"terms must be 1 to {MAX_TERMS}, got {count}")
    checks.sequence("is_lookup", args.is_lookup, [count], "one for each term")
    for name in ("skipped_ids", "sparse"):
        checks.sequence(name, getattr(args, name), [count, MAX_TERMS], "one for each term")
    lookups = sum(map(bool, args.is_lookup))
    checks.sequence("ids", args.ids, [lookups] if lookups else [0, 1], "one for each lookup")
    first = args.terms[0]
    for n, (term, ids) in enumerate(args.each_term()):
        checks.operand(TERMS[n], term, checks.FLOATS, first.device)
        if ids is not None:
            checks.matrix(f"the table of {TERMS[n]}", term)
            checks.operand(IDS[n], ids, checks.IDS, first.device)
            checks.addressable(ids, term.shape[0], IDS[n])
        if term.dim() == 0 or differ(term.shape[-1:], first.shape[-1:]):
            wanted = f"the {first.shape[-1]} channels of terms[0]" if n else "a dim of channels"
            raise ValueError(f"{TERMS[n]} must have {wanted}, got shape {tuple(term.shape)}")


def check(args: EmbedSumArgs) -> None:
    check_terms(args)
    first, spec, shape = args.terms[0], parse(args.spec), token_shape(args)
    if spec.kind == "rotary":
        raise ValueError("spec must be an encoding that is added, got a rotary one")
    checks.dtype("dtype", args.dtype, checks.FLOATS)
    if args.spec != NONE or shape:
        sequence_dim(args, shape)
    elif args.offsets is not None:
        raise ValueError("offset must be an int for tokens with no dims, got a tensor")
    if args.token_numbers is not None:
        raise ValueError("token_numbers must be None for embed_sum, got a tensor")
    spec.check_width("terms[0]", width := first.shape[-1])
    rows.check_table(args.table, args.spec, first)
    rows.check(args, tokens_of(args), first.device, per_token=True)
    for name, x in (("the norm's weight", args.norm_weight), ("the norm's bias", args.norm_bias)):
        if x is not None:
            checks.operand(name, x, checks.FLOATS, first.device)
            if differ(x.shape, (width,)) or not args.norm:
                raise ValueError(f"{name} must be ({width},), with a norm, got {tuple(x.shape)}")
    if args.norm and holds(width > MAX_NORMED):
        raise ValueError(f"a norm must have at most {MAX_NORMED} channels, got {width}")


def check_backward(args: EmbedSumBackwardArgs) -> None:
    check(args)
    checks.operand("grad", args.grad, checks.FLOATS, args.terms[0].device)
    checks.integer("chunks", args.chunks, 1, 65536)
    if differ(args.grad.shape, shape := _shape(args)) or not args.norm:
        raise ValueError(f"grad must be {shape}, with a norm, got {tuple(args.grad.shape)}")


def _shape(args: EmbedSumArgs) -> tuple[int, ...]:
    return *token_shape(args), args.terms[0].shape[-1]


def allocate(args: EmbedSumArgs) -> Tensor:
    return args.terms[0].new_empty(_shape(args), dtype=args.dtype)


def allocate_backward(args: EmbedSumBackwardArgs) -> tuple[Tensor, Tensor]:
    """The gradient of the sum, and partial sums of those of the norm's weight and bias."""
    of_sum = args.grad.new_empty(args.grad.shape, dtype=args.working_dtype)
    return of_sum, of_sum.new_empty(args.chunks, 2, of_sum.shape[-1])
