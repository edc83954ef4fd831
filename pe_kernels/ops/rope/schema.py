"""The arguments of ``rope``, ``rope_out`` and ``rope_backward``, their checks and their outputs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pe_kernels.core import checks, symbols
from pe_kernels.core.spec import MAX_NORM_CHANNELS, NONE, parse
from pe_kernels.ops.common import layouts, reference, tokens
from pe_kernels.ops.common.tokens import Tokens
from pe_kernels.ops.rope import angles, overlap

_INPUTS = (
    "Tensor q, Tensor? k, Tensor? q_weight, Tensor? k_weight, Tensor? frequencies, Tensor? cos, "
    "Tensor? sin"
)
_NUM_INPUTS = _INPUTS.count("Tensor")
_OPTIONS = f"{tokens.SCHEMA}, float eps, float weight_offset, bool across_heads, bool norm"
# The results are no lists: under cpp_wrapper, torch crashes on a list of one tensor.
SCHEMA = f"rope({_INPUTS}, {_OPTIONS}, bool inverse) -> (Tensor, Tensor?)"
OUT_SCHEMA = f"rope_out({_INPUTS}, {_OPTIONS}, bool inverse, Tensor(a!)[] out) -> ()"
BACKWARD_SCHEMA = (
    f"rope_backward({_INPUTS}, Tensor q_grad, Tensor? k_grad, {_OPTIONS}, bool[] output_mask) "
    "-> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)"
)

Outputs = tuple[Tensor, Tensor | None]  # for q and for k
Gradients = tuple[Tensor | None, ...]  # of q, k, q_weight, k_weight and frequencies


def pair(outputs: Sequence[Tensor]) -> Outputs:
    return outputs[0], outputs[1] if len(outputs) > 1 else None


def given(outputs: Outputs) -> list[Tensor]:
    return [y for y in outputs if y is not None]


class Input(NamedTuple):
    """q or k, with its weight."""

    name: str
    x: Tensor
    weight: Tensor | None

    @property
    def has_weight_per_head(self) -> bool:
        return self.weight is not None and self.weight.shape != (self.x.shape[-1],)


class RopeArgs(NamedTuple):
    q: Tensor
    k: Tensor | None
    q_weight: Tensor | None
    k_weight: Tensor | None
    frequencies: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    positions: Tensor | None
    offsets: Tensor | None
    offset: int
    spec: str
    seq_dim: int | None
    eps: float
    weight_offset: float
    across_heads: bool
    norm: bool
    inverse: bool  # rotate by the negated angle, or by the transpose of a table
    backend: str | None = None

    @property
    def working_dtype(self) -> torch.dtype:
        return reference.working_dtype(self.q, self.q_weight, self.k_weight, self.frequencies)

    def inputs(self) -> list[Input]:
        first = Input("q" if self.norm else "x", self.q, self.q_weight)
        return [first] if self.k is None else [first, Input("k", self.k, self.k_weight)]

    def apart(self) -> list["RopeArgs"]:
        """A call for q alone, and one for k in the place of q."""
        return [
            self._replace(q=x, q_weight=weight, k=None, k_weight=None)
            for _, x, weight in self.inputs()
        ]

    def data(self) -> dict[str, Tensor | None]:
        name = "q" if self.norm else "x"
        trained = {"q_weight": self.q_weight, "k_weight": self.k_weight}
        return {name: self.q, "k": self.k, **trained, "frequencies": self.frequencies}

    def named_tensors(self) -> dict[str, Tensor | None]:
        table = {"cos": self.cos, "sin": self.sin}
        return {**self.data(), **table, "positions": self.positions, "offset": self.offsets}

    def needs_a_sequence(self) -> bool:
        """Neither a norm alone nor a table that broadcasts does, unless the caller names one."""
        return self.seq_dim is not None or not (self.spec == NONE or angles.table_broadcasts(self))

    def check(self) -> None:
        spec, (name, q, _) = parse(self.spec), self.inputs()[0]
        if spec.kind != "rotary" and not (self.norm and spec.kind == "none"):
            raise ValueError(f"spec must be a rotation, or with a norm none, got a {spec.kind} one")
        checks.operand(name, q, checks.FLOATS)
        angles.check_sources(self)
        if self.cos is not None:
            angles.check_no_positions(self)
        seq_dim = self.seq_dim if self.needs_a_sequence() else -2
        tokens.check_seq_dim(name, q, seq_dim, has_channels=True)
        spec.check_width(name, q.shape[-1])
        tokens.check_dtypes(self, q.device)
        Tokens.of_rows(q, self).check_sizes()
        if self.k is not None:
            _check_k(self, name, self.k)
        elif self.k_weight is not None:
            raise ValueError("k_weight must be None without k, got a tensor")
        angles.check(self)
        if self.norm:
            _check_norm(self)
        elif self.q_weight is not None or self.k_weight is not None or self.across_heads:
            raise ValueError("norm must be True with a weight or across_heads, got False")

    def allocate(self) -> Outputs:
        return pair([layouts.empty_like(x) for _, x, _ in self.inputs()])


class RopeOutArgs(NamedTuple):
    q: Tensor
    k: Tensor | None
    q_weight: Tensor | None
    k_weight: Tensor | None
    frequencies: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    positions: Tensor | None
    offsets: Tensor | None
    offset: int
    spec: str
    seq_dim: int | None
    eps: float
    weight_offset: float
    across_heads: bool
    norm: bool
    inverse: bool
    out: list[Tensor]  # one for each input
    backend: str | None = None

    @staticmethod
    def of(args: RopeArgs, out: list[Tensor]) -> "RopeOutArgs":
        return RopeOutArgs(*args[:-1], out, args.backend)

    @property
    def rope(self) -> RopeArgs:
        """The same call, into new tensors."""
        return RopeArgs(*self[:-2], self.backend)

    @property
    def working_dtype(self) -> torch.dtype:
        return self.rope.working_dtype

    def outputs(self) -> dict[str, Tensor]:
        if self.k is None:
            return {"out": self.out[0]}
        return {"out[0]": self.out[0], "out[1]": self.out[1]}

    def named_tensors(self) -> dict[str, Tensor | None]:
        """The outputs come first, and then their inputs in the same order, as ``overlap`` needs."""
        return {**self.outputs(), **self.rope.named_tensors()}

    def check(self) -> None:
        self.rope.check()
        inputs = self.rope.inputs()
        if len(self.out) != len(inputs):
            raise ValueError(f"out must hold a tensor for each input, got {len(self.out)}")
        for (name, out), (_, x, _) in zip(self.outputs().items(), inputs, strict=True):
            checks.operand(name, out, (x.dtype,), x.device)
            if symbols.differ(out.shape, x.shape):
                raise ValueError(
                    f"{name} must have its input's shape, {tuple(x.shape)}, got {tuple(out.shape)}"
                )
            overlap.check_strides(name, out)

    def allocate(self) -> None:
        return None


class RopeBackwardArgs(NamedTuple):
    q: Tensor
    k: Tensor | None
    q_weight: Tensor | None
    k_weight: Tensor | None
    frequencies: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    q_grad: Tensor
    k_grad: Tensor | None
    positions: Tensor | None
    offsets: Tensor | None
    offset: int
    spec: str
    seq_dim: int | None
    eps: float
    weight_offset: float
    across_heads: bool
    norm: bool
    output_mask: list[bool]  # which to return, of the gradients of the first five
    backend: str | None = None

    @property
    def rope(self) -> RopeArgs:
        """The forward call."""
        _q_grad, _k_grad, *options, _mask, _backend = self[_NUM_INPUTS:]
        return RopeArgs._make((*self[:_NUM_INPUTS], *options, False, self.backend))

    @staticmethod
    def of(args: RopeArgs, grads: Sequence[Tensor], mask: Sequence[bool]) -> "RopeBackwardArgs":
        *options, _inverse, backend = args[_NUM_INPUTS:]
        values = (*args[:_NUM_INPUTS], *pair(grads), *options, list(mask), backend)
        return RopeBackwardArgs._make(values)

    @property
    def working_dtype(self) -> torch.dtype:
        return self.rope.working_dtype

    def grads(self) -> list[Tensor]:
        return [self.q_grad] if self.k_grad is None else [self.q_grad, self.k_grad]

    def named_tensors(self) -> dict[str, Tensor | None]:
        return {**self.rope.named_tensors(), "q_grad": self.q_grad, "k_grad": self.k_grad}

    def check(self) -> None:
        self.rope.check()
        if (self.k is None) != (self.k_grad is None):
            raise ValueError("k_grad must be given exactly when k is, got only one of them")
        if not self.norm and self.frequencies is None:
            raise ValueError("norm must be True without frequencies, got False")
        mask, inputs = self.output_mask, self.rope.inputs()
        if (
            len(mask) != 5
            or any(wanted and x is None for wanted, x in zip(mask, self[:5], strict=True))
            or not all(mask[n] or mask[2 + n] or mask[4] for n in range(len(inputs)))
        ):
            raise ValueError(
                "output_mask must ask for a gradient that each input has a part in, and for no "
                f"other, in the order q, k, q_weight, k_weight, frequencies, got {mask}"
            )
        for (name, x, _), grad in zip(inputs, self.grads(), strict=True):
            checks.operand(f"{name}_grad", grad, (x.dtype,), x.device)
            if symbols.differ(grad.shape, x.shape):
                raise ValueError(
                    f"{name}_grad must have the shape of {name}, {tuple(x.shape)}, "
                    f"got {tuple(grad.shape)}"
                )

    def allocate(self) -> Gradients:
        masked = zip(self[:5], self.output_mask, strict=True)
        q, k, *trained = (x if is_wanted else None for x, is_wanted in masked)
        inputs = [None if x is None else layouts.empty_like(x) for x in (q, k)]
        return (*inputs, *(None if x is None else x.new_empty(x.shape) for x in trained))


def _check_k(args: RopeArgs, name: str, k: Tensor) -> None:
    """That it has the tokens of q, with any number of heads."""
    checks.operand("k", k, (args.q.dtype,), args.q.device)
    spec, where, shape = parse(args.spec), Tokens.of_rows(args.q, args), args.q.shape
    shared, parts = [-1], " and channels"
    if args.spec != NONE and spec.start is not None:
        shared, parts = [], ""
    if args.spec != NONE and args.needs_a_sequence():
        shared.append(where.seq)
        parts = ", batch, length and channels" if spec.start is None else ", batch and length"
        if len(shape) > 2 and not where.is_packed():
            shared.append(where.batch)
    if k.dim() != len(shape) or any(symbols.holds(shape[d] != k.shape[d]) for d in shared):
        raise ValueError(
            f"k must have the rank{parts} of {name}, {tuple(shape)}, got {tuple(k.shape)}"
        )
    spec.check_width("k", k.shape[-1])


def _check_norm(args: RopeArgs) -> None:
    if args.inverse:
        raise ValueError("inverse must be False with a norm, got True")
    if not 0 <= args.eps < math.inf:
        raise ValueError(f"eps must be finite and at least 0, got {args.eps}")
    if not -math.inf < args.weight_offset < math.inf:
        raise ValueError(f"weight_offset must be finite, got {args.weight_offset}")
    has_heads = args.q.dim() == 4 and args.seq_dim is not None
    if args.across_heads and not has_heads:
        raise _needs_heads("across_heads=True", args)
    for each in args.inputs():
        width = each.x.shape[-1]
        heads = each.x.shape[angles.head_dim(args)] if has_heads else None
        channels = width * heads if args.across_heads and heads is not None else width
        if channels > MAX_NORM_CHANNELS:
            raise ValueError(
                f"{each.name} must have at most {MAX_NORM_CHANNELS} channels under one mean, "
                f"got {channels}"
            )
        if each.weight is not None:
            checks.operand(f"{each.name}_weight", each.weight, checks.FLOATS, args.q.device)
            if each.has_weight_per_head:
                _check_weight_per_head(args, f"{each.name}_weight", each.weight, heads, width)


def _check_weight_per_head(
    args: RopeArgs, name: str, weight: Tensor, heads: int | None, width: int
) -> None:
    shape = tuple(weight.shape)
    if heads is None:
        wrong = f"{name} must have shape ({width},), got {shape}"
        if len(shape) == 2 or (width and weight.numel() % width == 0):
            raise _needs_heads(f"{wrong}. One for each head", args)
        raise ValueError(wrong)
    if shape != ((heads, width) if len(shape) == 2 else (heads * width,)):
        raise ValueError(
            f"{name} must have shape ({width},), ({heads}, {width}) or ({heads * width},), "
            f"got {shape}"
        )


def _needs_heads(what: str, args: RopeArgs) -> ValueError:
    return ValueError(
        f"{what} needs q with four dims and a seq_dim, to tell which dim holds the heads, got "
        f"shape {tuple(args.q.shape)} and seq_dim={args.seq_dim}. Pass packed (tokens, heads, "
        "channels) input as q[None], with seq_dim=1"
    )
