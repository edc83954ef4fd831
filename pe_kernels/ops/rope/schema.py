"""The arguments of ``rope``, ``rope_out`` and ``rope_backward``, and their outputs."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from pe_kernels.core.spec import NONE
from pe_kernels.ops.common import layouts, reference, tokens
from pe_kernels.ops.rope import angles, checks

_INPUTS = (
    "Tensor q, Tensor? k, Tensor? q_weight, Tensor? k_weight, Tensor? q_bias, Tensor? k_bias, "
    "Tensor? frequencies, Tensor? cos, Tensor? sin"
)
_NUM_INPUTS = _INPUTS.count("Tensor")
_OPTIONS = (
    f"{tokens.SCHEMA}, float eps, float weight_offset, bool across_heads, bool norm, bool center, "
    "int key_heads, bool grouped"
)
# The inputs that have a gradient come first. One for k follows each but the last of these.
INPUT, WEIGHT, BIAS, FREQUENCIES, NUM_GRADIENTS = 0, 2, 4, 6, 7
# The results are no lists: under cpp_wrapper, torch crashes on a list of one tensor.
SCHEMA = f"rope({_INPUTS}, {_OPTIONS}, bool inverse) -> (Tensor, Tensor?)"
OUT_SCHEMA = (
    f"rope_out({_INPUTS}, {_OPTIONS}, bool inverse, bool out_is_new, Tensor(a!)[] out) -> ()"
)
BACKWARD_SCHEMA = (
    f"rope_backward({_INPUTS}, Tensor? q_grad, Tensor? k_grad, Tensor? v_grad, {_OPTIONS}, "
    f"bool[] output_mask) -> ({', '.join(['Tensor?'] * NUM_GRADIENTS)})"
)

Outputs = tuple[Tensor, Tensor | None]  # for q and for k
Gradients = tuple[Tensor | None, ...]


def pair(outputs: Sequence[Tensor]) -> Outputs:
    return outputs[0], outputs[1] if len(outputs) > 1 else None


def given(outputs: Sequence[Tensor | None]) -> list[Tensor]:
    return [y for y in outputs if y is not None]


class Input(NamedTuple):
    """q or k, with its weight and bias. Of a fused projection, ``x`` is the whole."""

    name: str
    x: Tensor
    shape: tuple[int, ...]
    weight: Tensor | None
    bias: Tensor | None

    def goes_by_head(self, parameter: Tensor | None) -> bool:
        return parameter is not None and parameter.shape != (self.shape[-1],)


class RopeArgs(NamedTuple):
    q: Tensor
    k: Tensor | None
    q_weight: Tensor | None
    k_weight: Tensor | None
    q_bias: Tensor | None
    k_bias: Tensor | None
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
    center: bool  # the norm subtracts the mean first, as LayerNorm does
    key_heads: int  # if not 0, q is a fused projection, with its heads in dim 2
    grouped: bool  # in it, each key head follows its own queries and precedes its value
    inverse: bool  # rotate by the negated angle, or by the transpose of a table
    backend: str | None = None

    @property
    def working_dtype(self) -> torch.dtype:
        return reference.working_dtype(self.q, *self.differentiable()[WEIGHT:])

    @property
    def name(self) -> str:
        """Of the first argument, in errors."""
        return "qkv" if self.key_heads else "q" if self.norm else "x"

    def differentiable(self) -> tuple[Tensor | None, ...]:
        return cast("tuple[Tensor | None, ...]", self[:NUM_GRADIENTS])

    def output_shapes(self) -> list[tuple[int, ...]]:
        """Of q, of any k, and of the v of a fused projection."""
        if not self.key_heads:
            return [tuple(x.shape) for x in given((self.q, self.k))]
        *first, heads, width = self.q.shape
        counts = (heads - 2 * self.key_heads, self.key_heads, self.key_heads)
        return [(*first, count, width) for count in counts]

    def inputs(self) -> list[Input]:
        shapes, k = self.output_shapes(), self.q if self.key_heads else self.k
        name = "q" if self.key_heads else self.name
        first = Input(name, self.q, shapes[0], self.q_weight, self.q_bias)
        return (
            [first] if k is None else [first, Input("k", k, shapes[1], self.k_weight, self.k_bias)]
        )

    def apart(self) -> list["RopeArgs"]:
        """A call for q alone, and one for k in the place of q. Not for a fused projection."""
        alone = self._replace(k=None, k_weight=None, k_bias=None)
        return [alone._replace(q=x.x, q_weight=x.weight, q_bias=x.bias) for x in self.inputs()]

    def data(self) -> dict[str, Tensor | None]:
        return {
            self.name: self.q,
            "k": self.k,
            "q_weight": self.q_weight,
            "k_weight": self.k_weight,
            "q_bias": self.q_bias,
            "k_bias": self.k_bias,
            "frequencies": self.frequencies,
        }

    def named_tensors(self) -> dict[str, Tensor | None]:
        table = {"cos": self.cos, "sin": self.sin}
        return {**self.data(), **table, "positions": self.positions, "offset": self.offsets}

    def needs_a_sequence(self) -> bool:
        """Neither a norm alone nor a table that broadcasts does, unless the caller names one."""
        return self.seq_dim is not None or not (self.spec == NONE or angles.table_broadcasts(self))

    def check(self) -> None:
        checks.forward(self)

    def allocate(self) -> Outputs:
        return pair([layouts.empty_like(each.x, each.shape) for each in self.inputs()])


class RopeOutArgs(NamedTuple):
    q: Tensor
    k: Tensor | None
    q_weight: Tensor | None
    k_weight: Tensor | None
    q_bias: Tensor | None
    k_bias: Tensor | None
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
    center: bool
    key_heads: int
    grouped: bool
    inverse: bool
    out_is_new: bool  # its memory has never been written, which only changes how it is written
    out: list[Tensor]  # one for each of ``output_shapes``
    backend: str | None = None

    @staticmethod
    def of(args: RopeArgs, out: list[Tensor], is_new: bool = False) -> "RopeOutArgs":
        return RopeOutArgs(*args[:-1], is_new, out, args.backend)

    @property
    def rope(self) -> RopeArgs:
        """The same call, into new tensors."""
        return RopeArgs(*self[:-3], self.backend)

    @property
    def working_dtype(self) -> torch.dtype:
        return self.rope.working_dtype

    def outputs(self) -> dict[str, Tensor]:
        if len(self.out) == 1:
            return {"out": self.out[0]}
        return {f"out[{n}]": each for n, each in enumerate(self.out)}

    def named_tensors(self) -> dict[str, Tensor | None]:
        """The outputs come first, and then their inputs in the same order, as ``overlap`` needs."""
        return {**self.outputs(), **self.rope.named_tensors()}

    def check(self) -> None:
        checks.forward(self.rope)
        checks.outputs(self.outputs(), self.rope.output_shapes(), self.q)

    def allocate(self) -> None:
        return None


class RopeBackwardArgs(NamedTuple):
    q: Tensor
    k: Tensor | None
    q_weight: Tensor | None
    k_weight: Tensor | None
    q_bias: Tensor | None
    k_bias: Tensor | None
    frequencies: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    q_grad: Tensor | None  # of a fused projection, any two may be None, and then count as zeros
    k_grad: Tensor | None
    v_grad: Tensor | None
    positions: Tensor | None
    offsets: Tensor | None
    offset: int
    spec: str
    seq_dim: int | None
    eps: float
    weight_offset: float
    across_heads: bool
    norm: bool
    center: bool
    key_heads: int
    grouped: bool
    output_mask: list[bool]  # which gradients to return
    backend: str | None = None

    @property
    def rope(self) -> RopeArgs:
        """The forward call."""
        options = self[_NUM_INPUTS + 3 : -2]
        return RopeArgs._make((*self[:_NUM_INPUTS], *options, False, self.backend))

    @staticmethod
    def of(
        args: RopeArgs, grads: Sequence[Tensor | None], mask: Sequence[bool]
    ) -> "RopeBackwardArgs":
        *options, _inverse, backend = args[_NUM_INPUTS:]
        values = (*args[:_NUM_INPUTS], *(*grads, None, None)[:3], *options, list(mask), backend)
        return RopeBackwardArgs._make(values)

    @property
    def working_dtype(self) -> torch.dtype:
        return self.rope.working_dtype

    def grads(self) -> dict[str, Tensor | None]:
        return {"q_grad": self.q_grad, "k_grad": self.k_grad, "v_grad": self.v_grad}

    def named_tensors(self) -> dict[str, Tensor | None]:
        return {**self.rope.named_tensors(), **self.grads()}

    def check(self) -> None:
        checks.forward(self.rope)
        checks.gradients(self)
        mask, grads = self.output_mask, (self.q_grad, self.k_grad)
        if (
            len(mask) != NUM_GRADIENTS
            or any(wanted and x is None for wanted, x in zip(mask, self, strict=False))
            or (self.v_grad is not None and not mask[INPUT])
            or any(
                not _has_a_part(mask, n, self.key_heads)
                if grads[n] is not None
                else mask[WEIGHT + n] or mask[BIAS + n]
                for n in range(2)
            )
        ):
            raise ValueError(
                "output_mask must ask for a gradient that each input has a part in, and for no "
                f"other, in the order {', '.join(self._fields[:NUM_GRADIENTS])}, got {mask}"
            )

    def allocate(self) -> Gradients:
        masked = zip(self.rope.differentiable(), self.output_mask, strict=True)
        q, k, *trained = (x if is_wanted else None for x, is_wanted in masked)
        inputs = [None if x is None else layouts.empty_like(x) for x in (q, k)]
        return (*inputs, *(None if x is None else x.new_empty(x.shape) for x in trained))


def _has_a_part(wanted: Sequence[bool], n: int, key_heads: int) -> bool:
    """Whether a wanted gradient depends on that of output ``n``, which is 0 for q and 1 for k."""
    of_input = wanted[INPUT if key_heads else INPUT + n]
    return of_input or wanted[WEIGHT + n] or wanted[BIAS + n] or wanted[FREQUENCIES]
