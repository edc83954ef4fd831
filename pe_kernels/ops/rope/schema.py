"""The arguments of ``rope``, ``rope_out`` and ``rope_backward``, and their outputs."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pe_kernels.core.spec import NONE
from pe_kernels.ops.common import layouts, ranks
from pe_kernels.ops.common.arguments import Written, working_dtype
from pe_kernels.ops.common.tokens import PositionArgs

# The results are no lists: under cpp_wrapper, torch crashes on a list of one tensor.
Outputs = tuple[Tensor, Tensor | None]  # for q and for k
Gradients = tuple[Tensor | None, ...]  # in the order of GRADIENTS

# The inputs whose gradients ``rope_backward`` gives, in the order of its results and of its mask.
GRADIENTS = ("q", "k", "q_weight", "k_weight", "q_bias", "k_bias", "frequencies")
TABLE = frozenset(("cos", "sin"))
OF_Q, OF_K = ("q", "q_weight", "q_bias"), ("k", "k_weight", "k_bias")
# With these names exchanged, k takes the place of q.
SWAPPED = dict(zip(OF_Q + OF_K, OF_K + OF_Q, strict=True))
# For each output, the inputs that it depends on. A fused projection is the input q.
_SOURCES = {"q": TABLE | {"frequencies", *OF_Q}, "k": TABLE | {"frequencies", *OF_K}}
_SOURCES_IF_FUSED = {"q": _SOURCES["q"], "k": _SOURCES["k"] - {"k"} | {"q"}, "v": frozenset("q")}


def sources(is_fused: bool) -> Mapping[str, frozenset[str]]:
    """For each of the outputs q, k and v, the inputs that it depends on."""
    return _SOURCES_IF_FUSED if is_fused else _SOURCES


@functools.cache
def trained_outputs(wanted: tuple[str, ...], is_fused: bool) -> tuple[str, ...]:
    """Those that depend on an input whose gradient is wanted."""
    return tuple(name for name, x in sources(is_fused).items() if not x.isdisjoint(wanted))


@functools.cache
def backward_mask(
    wanted: tuple[str, ...], used: tuple[str, ...], is_fused: bool
) -> tuple[tuple[str, ...], tuple[bool, ...]]:
    """Of the outputs that were ``used``, those whose gradients ``rope_backward`` must read, and its
    ``output_mask``."""
    wanted = tuple(name for name in wanted if name in GRADIENTS)
    outputs = tuple(name for name in trained_outputs(wanted, is_fused) if name in used)
    reached = {name for output in outputs for name in sources(is_fused)[output]}
    return outputs, tuple(name in wanted and name in reached for name in GRADIENTS)


def swap(values: Mapping[str, Any]) -> dict[str, Any]:
    return {SWAPPED.get(name, name): value for name, value in values.items()}


def pair(outputs: Sequence[Tensor]) -> Outputs:
    return outputs[0], outputs[1] if len(outputs) > 1 else None


def given(outputs: Sequence[Tensor | None]) -> list[Tensor]:
    return [y for y in outputs if y is not None]


class Input(NamedTuple):
    """q or k, with its weight and bias. Of a fused projection, ``x`` is the whole."""

    field: str  # "q" or "k"
    name: str  # in errors
    x: Tensor
    shape: tuple[int, ...]
    weight: Tensor | None
    bias: Tensor | None

    def goes_by_head(self, parameter: Tensor | None) -> bool:
        return parameter is not None and parameter.shape != (self.shape[-1],)


@dataclass
class RopeCall(PositionArgs):
    """What the three ops share."""

    q: Tensor
    k: Tensor | None = None
    q_weight: Tensor | None = None
    k_weight: Tensor | None = None
    q_bias: Tensor | None = None
    k_bias: Tensor | None = None
    frequencies: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None
    eps: float = 0.0
    weight_offset: float = 0.0
    across_heads: bool = False
    norm: bool = False
    center: bool = False  # the norm subtracts the mean first, as LayerNorm does
    key_heads: int = 0  # if not 0, q is a fused projection, with its heads in dim 2
    grouped: bool = False  # in it, each key head follows its own queries and precedes its value

    @property
    def working_dtype(self) -> torch.dtype:
        parameters = (self.q_weight, self.k_weight, self.q_bias, self.k_bias, self.frequencies)
        return working_dtype(self.q, *parameters)

    def fits_cpp_op(self) -> bool:
        return self.q.dim() <= ranks.MAX_DIMS

    @property
    def name(self) -> str:
        """Of the field q, in errors."""
        return "qkv" if self.key_heads else "q" if self.norm else "x"

    def tensors(self) -> dict[str, Tensor]:
        named = super().tensors()
        return {self.name: named.pop("q")} | named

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
        found = [Input("q", name, self.q, shapes[0], self.q_weight, self.q_bias)]
        if k is not None:
            found.append(Input("k", "k", k, shapes[1], self.k_weight, self.k_bias))
        return found

    def apart(self) -> list["RopeArgs"]:
        """A call for q alone, and one for k in the place of q. Not for a fused projection."""
        alone = self.as_forward().replace(k=None, k_weight=None, k_bias=None)
        return [alone.replace(q=x.x, q_weight=x.weight, q_bias=x.bias) for x in self.inputs()]

    def as_forward(self) -> "RopeArgs":
        """The call of ``rope`` on these inputs."""
        return RopeArgs(**self.by_name(RopeCall))

    def table_broadcasts(self) -> bool:
        """Whether there is a table with the rank of the inputs. It needs no ``seq_dim``."""
        return self.cos is not None and self.cos.dim() == self.q.dim()

    def needs_a_sequence(self) -> bool:
        """Neither a norm alone nor a table that broadcasts does, unless the caller names one."""
        return self.seq_dim is not None or not (self.spec == NONE or self.table_broadcasts())


@dataclass
class RopeArgs(RopeCall):
    inverse: bool = False  # rotate by the negated angle, or by the transpose of a table

    def as_forward(self) -> "RopeArgs":
        return RopeArgs(**self.by_name(RopeArgs))

    def into(self, out: Sequence[Tensor], is_new: bool = False) -> "RopeOutArgs":
        return RopeOutArgs(**self.by_name(RopeArgs), out_is_new=is_new, out=list(out))

    def as_backward(self, wanted: Collection[str], **grads: Any) -> "RopeBackwardArgs":
        mask = [name in wanted for name in GRADIENTS]
        return RopeBackwardArgs(**(self.by_name(RopeCall) | grads), output_mask=mask)


@dataclass
class RopeOutArgs(RopeArgs):
    out_is_new: bool = False  # its memory has never been written, which only changes how it is
    out: Written = ()  # one for each of ``output_shapes``

    def outputs(self) -> dict[str, Tensor]:
        return name_outputs(self.out)

    def tensors(self) -> dict[str, Tensor]:
        return self.outputs() | super().tensors()


@dataclass
class RopeBackwardArgs(RopeCall):
    q_grad: Tensor | None = None  # of a fused projection, any two may be None, and count as zeros
    k_grad: Tensor | None = None
    v_grad: Tensor | None = None
    output_mask: Sequence[bool] = ()  # which of GRADIENTS to return

    def grads(self) -> dict[str, Tensor | None]:
        """By the output that each is of."""
        return {"q": self.q_grad, "k": self.k_grad, "v": self.v_grad}

    def wanted(self) -> set[str]:
        return {name for name, flag in zip(GRADIENTS, self.output_mask, strict=False) if flag}


def name_outputs(out: Sequence[Tensor]) -> dict[str, Tensor]:
    return {"out": out[0]} if len(out) == 1 else {f"out[{n}]": x for n, x in enumerate(out)}


def in_order(gradients: Mapping[str, Tensor | None]) -> Gradients:
    return tuple([gradients.get(name) for name in GRADIENTS])


def named_gradients(gradients: Gradients) -> dict[str, Tensor]:
    return {name: x for name, x in zip(GRADIENTS, gradients, strict=True) if x is not None}


def allocate(args: RopeArgs) -> Outputs:
    return pair([layouts.empty_like(each.x, each.shape) for each in args.inputs()])


def allocate_gradients(args: RopeBackwardArgs) -> Gradients:
    found = {}
    for name in args.wanted():
        x = getattr(args, name)
        found[name] = layouts.empty_like(x) if name in ("q", "k") else x.new_empty(x.shape)
    return in_order(found)
