"""``norm_rotate_out``: ``norm_rotate``, in place or into the caller's tensors."""

from typing import Any, NamedTuple

from torch import Tensor

from pe_kernels.backends.base import KernelBackend
from pe_kernels.ops import destinations, norm_rotate
from pe_kernels.ops.norm_rotate import NormRotate
from pe_kernels.ops.parts import DirectFit
from pe_kernels.ops.writing import Twin, define_twin


class NormRotateOut(NamedTuple):
    q: Tensor
    k: Tensor | None
    out: Tensor
    k_out: Tensor | None
    q_weight: Tensor | None
    k_weight: Tensor | None
    positions: Tensor | None
    offsets: Tensor | None
    offset: int
    encoding: str  # a Spec's text
    seq_dim: int | None = None
    eps: float = 1e-6
    weight_offset: float = 0.0
    across_heads: bool = False
    backend: str | None = None

    def allocating(self) -> NormRotate:
        q, k, _, _, *others = self
        return NormRotate(q, k, *others)  # type: ignore[arg-type]

    def apart(self) -> list["NormRotateOut"]:
        sides = zip(self.allocating().apart(), (self.out, self.k_out), strict=False)
        return [_writing(call, out, None) for call, out in sides]


def _writing(call: NormRotate, out: Any, k_out: Any) -> NormRotateOut:
    q, k, *others = call
    return NormRotateOut(q, k, out, k_out, *others)  # type: ignore[arg-type]


def norm_rotate_out(call: NormRotate, out: Any) -> None:
    _OP.route(_writing(call, *destinations.from_user(out, call.k)))


def _direct(call: NormRotate, backend: KernelBackend) -> DirectFit[NormRotate]:
    return norm_rotate.direct(call, backend, given_out=True)


_OP = define_twin(
    Twin(
        norm_rotate.OP,
        _direct,
        "norm_rotate_out(Tensor q, Tensor? k, Tensor(a!) out, Tensor(b!)? k_out, Tensor? q_weight, "
        "Tensor? k_weight, Tensor? positions, Tensor? offsets, SymInt offset, str encoding, "
        "int? seq_dim=None, float eps=1e-06, float weight_offset=0.0, bool across_heads=False, "
        "str? backend=None) -> ()",
        NormRotateOut,
    )
)
