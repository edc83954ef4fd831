"""``rotate_out``: the rotation of ``encode``, in place or into the caller's tensors."""

import functools
from typing import Any, NamedTuple

from torch import Tensor

from pe_kernels.backends import state
from pe_kernels.backends.base import KernelBackend
from pe_kernels.core.spec import Spec, parse
from pe_kernels.ops import destinations, encode
from pe_kernels.ops.encode import Encode
from pe_kernels.ops.parts import DirectFit
from pe_kernels.ops.tokens import from_user
from pe_kernels.ops.writing import Lighter, Twin, define_twin


class RotateOut(NamedTuple):
    x: Tensor
    k: Tensor | None
    out: Tensor
    k_out: Tensor | None
    positions: Tensor | None
    offsets: Tensor | None
    offset: int
    encoding: str  # a Spec's text
    seq_dim: int | None = None
    backend: str | None = None

    def allocating(self) -> Encode:
        x, k, _, _, positions, offsets, offset, encoding, seq_dim, backend = self
        fields = (
            x, k, None, None, positions, offsets, offset, encoding, seq_dim, 1.0,
            None, True, False, False, backend, 0.0, None, None, None,
        )  # fmt: skip
        return tuple.__new__(Encode, fields)  # twice as quick as Encode(*fields)

    def sides(self) -> list[tuple[Tensor, Tensor]]:
        if self.k is None or self.k_out is None:
            return [(self.x, self.out)]
        return [(self.x, self.out), (self.k, self.k_out)]

    def apart(self) -> list["RotateOut"]:
        return [self._replace(x=x, k=None, out=out, k_out=None) for x, out in self.sides()]


def rotate_out(
    x: Tensor, k: Tensor | None, out: Any, encoding: str, positions: Any, offset: Any, seq_dim: Any
) -> None:
    """What the public functions call: gives a user's arguments the op's types, and runs it."""
    first, second = destinations.from_user(out, k)
    offsets, offset, seq_dim = from_user(x, positions, offset, seq_dim)
    fields = (x, k, first, second, positions, offsets, offset, encoding, seq_dim, state.choice)
    _OP.route(tuple.__new__(RotateOut, fields))


def _check(call: RotateOut) -> None:
    if (kind := parse(call.encoding).kind) != "rotary":
        raise ValueError(f"encoding must be a rotation, got a {kind} one")


def _direct(call: Encode, backend: KernelBackend) -> DirectFit[Encode]:
    return encode.direct(call, backend, given_out=True)


def _lighter(call: RotateOut) -> Lighter | None:
    """In place, only the channels that turn are read or written: they go as a view of their own."""
    spec = parse(call.encoding)
    if all(x.shape[-1] == spec.dim for x, _ in call.sides()):
        return None
    whole, start, dim = _without_start(spec), spec.start or 0, spec.dim

    def lighter(call: RotateOut, in_place: list[int]) -> list[RotateOut]:
        sides = call.sides()
        x, *k = (sides[n][1].detach().narrow(-1, start, dim) for n in in_place)
        partner = k[0] if k else None
        turning = call._replace(x=x, k=partner, out=x, k_out=partner, encoding=whole)
        if len(in_place) == len(sides):
            return [turning]
        return [turning, call.apart()[1 - in_place[0]]]

    return lighter


@functools.lru_cache(maxsize=256)
def _without_start(spec: Spec) -> str:
    return Spec(spec.kind, spec.blocks).text()


_OP = define_twin(
    Twin(
        encode.OP,
        _direct,
        "rotate_out(Tensor x, Tensor? k, Tensor(a!) out, Tensor(b!)? k_out, Tensor? positions, "
        "Tensor? offsets, SymInt offset, str encoding, int? seq_dim=None, str? backend=None) -> ()",
        RotateOut,
        check=_check,
        lighter=_lighter,
    )
)
