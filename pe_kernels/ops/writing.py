"""Makes the twin of an op that writes into tensors that its caller gives, and returns nothing.

An output may be its input. That is found by address at each call, so a compiler is free to alias
the two or to keep them apart.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from pe_kernels.backends.base import KernelBackend, Launch
from pe_kernels.core import checks, private
from pe_kernels.core.interface import Status
from pe_kernels.core.layouts import Layout
from pe_kernels.ops import destinations, geometry
from pe_kernels.ops.define import Op, define
from pe_kernels.ops.parts import DirectFit, Fit, Parts, Run, Sharding

_OUTPUTS = ("out", "k_out")

# From a call and the numbers of its outputs that are in place, to calls that do as much with less.
Lighter = Callable[[Any, list[int]], Sequence[Any]]


@dataclass(frozen=True)
class Twin:
    """A call starts with the inputs of ``out`` and ``k_out``, and has two methods: ``allocating``
    gives the same call to ``base``, and ``apart`` gives a call for each output.

    Attributes:
        base: The op that allocates.
        direct: Describes calls of ``base`` to a backend, for outputs that the caller gives.
        check: Raises for options that ``base`` would take and the twin does not.
        lighter: For calls of these sizes, how to spare work in place, if there is any to spare.
    """

    base: Op[Any]
    direct: Callable[[Any, KernelBackend], DirectFit[Any]]
    schema: str
    arguments: type[Any]
    check: Callable[[Any], None] = lambda call: None
    lighter: Callable[[Any], Lighter | None] = lambda call: None


def define_twin(twin: Twin) -> Op[Any]:
    return _Writer(twin).op


def _outputs(call: Any) -> list[Tensor]:
    return [call.out] if call.k_out is None else [call.out, call.k_out]


def _given(call: Any) -> list[str]:
    """The names of its tensors, in the order that ``destinations`` wants."""
    names = dict.fromkeys((*_OUTPUTS, *call._fields))
    return [name for name in names if isinstance(getattr(call, name), Tensor)]


def _user_name(call: Any, name: str) -> str:
    if name in _OUTPUTS and call.k is not None:
        return f"out[{_OUTPUTS.index(name)}]"
    return "offset" if name == "offsets" else name


def _named(call: Any) -> destinations.Named:
    return [(_user_name(call, name), getattr(call, name)) for name in _given(call)]


def _copy(call: Any, results: list[Tensor]) -> list[Tensor]:
    return [out.copy_(y) for out, y in zip(_outputs(call), results, strict=True)]


@dataclass(frozen=True, kw_only=True)
class _WritingParts(Parts[Any]):
    def fake(self, call: Any) -> list[Tensor]:
        self.checked_layouts(call)
        destinations.check_traced(_named(call), len(_outputs(call)))
        return []

    def in_torch(self, call: Any) -> list[Tensor]:
        destinations.refuse_gradient(_named(call))
        self.fake(call)
        return _copy(call, super().in_torch(call))


class _Writer:
    def __init__(self, twin: Twin) -> None:
        self._twin, self._base = twin, twin.base.parts
        assert self._base.sharding is not None
        self._sharding = self._base.sharding
        inputs = [name for name in self._base.tensors if name in twin.arguments._fields]
        parts = _WritingParts(
            schema=twin.schema,
            arguments=twin.arguments,
            unplanned=("offset",),
            check=self._check,
            lay_out=self._lay_out,
            formula=lambda call, fetch: self._base.formula(call.allocating(), fetch),
            dtypes=lambda call: self._base.dtypes(call.allocating()),
            plan=self._plan,
            around=self._guarded,
            formula_only=(*_OUTPUTS, *inputs),  # where ``in_torch`` refuses a gradient
            user_name=_user_name,
            sharding=Sharding(self._data, self._shard),
            jagged=self._jagged,
            detour=self._detour,
        )
        self.op = define(parts)

    def _check(self, call: Any) -> None:
        self._twin.check(call)
        self._base.check(call.allocating())
        if (call.k is None) != (call.k_out is None):
            raise ValueError("k and k_out must be given together, got only one of them")
        for name, out in _named(call)[: len(_outputs(call))]:
            checks.operand(name, out, (call[0].dtype,), call[0].device)

    def _lay_out(self, call: Any) -> list[Layout]:
        self._base.lay_out(call.allocating())
        for (name, out), x in zip(_named(call), call[: len(_outputs(call))], strict=False):
            destinations.check_shape(name, out, x)
            destinations.check_strides(name, out)
        return [(tuple(out.shape), out.stride(), out.dtype) for out in _outputs(call)]

    def _guarded(self, call: Any, run: Run) -> Run:
        guard = destinations.Guard(_named(call), len(_outputs(call)))
        tensors = itemgetter(*map(call._fields.index, _given(call)))
        lighter, address = self._twin.lighter(call), private.address

        def run_guarded(call: Any, _: object) -> list[Tensor]:
            outputs = _outputs(call)
            for out in outputs:
                destinations.claim(out)
            in_place = guard.in_place([*map(address, tensors(call))])
            increment_version(outputs)
            if lighter is None or not in_place:
                return run(call, outputs)
            for each in lighter(call, in_place):
                self.op.fill(each, None)
            return outputs

        return run_guarded

    def _plan(self, call: Any, backend: KernelBackend) -> Fit[Any]:
        data = list(self._sharding.data(call.allocating()).keys() & _given(call))
        make_readable = self.op.instead(lambda call: geometry.readable(call, data))
        if not geometry.is_readable(call, ()):
            return lambda call, wanted: make_readable
        direct = self._twin.direct(call.allocating(), backend)

        def fit(call: Any, wanted: list[Layout]) -> Launch:
            if (launch := direct(call.allocating(), wanted)) is not None:
                return lambda call, outputs: launch(call.allocating(), outputs)
            if not geometry.is_readable(call, data):
                return make_readable
            return self._launch_through_a_copy if call.k is None else self._launch_apart

        return fit

    def _launch_apart(self, call: Any, outputs: list[Tensor]) -> int:
        for each in call.apart():
            self.op.fill(each, None)
        return Status.OK

    def _launch_through_a_copy(self, call: Any, outputs: list[Tensor]) -> int:
        """For five dims or more, with strides that do not merge."""
        with torch.no_grad():
            _copy(call, self._twin.base.fill(call.allocating(), None))
        return Status.OK

    def _detour(self, call: Any) -> list[Tensor] | None:
        if not any(map(destinations.may_be_misplaced, _outputs(call))):
            return None
        self.op.parts.fake(call)
        return _copy(call, self._twin.base.route(call.allocating()))

    # DTensors and jagged tensors may have to be rearranged, so their results are copied too.

    def _data(self, call: Any) -> dict[str, Tensor | None]:
        outputs = {_user_name(call, name): getattr(call, name) for name in _OUTPUTS}
        return self._sharding.data(call.allocating()) | outputs

    def _shard(self, call: Any, mesh: Any) -> list[Tensor]:
        destinations.refuse_gradient(_named(call))
        local = [(name, mesh.unwrap(x)) for name, x in _named(call) if name in self._data(call)]
        destinations.check_traced(local, len(_outputs(call)))
        return _copy(call, self._sharding.rule(call.allocating(), mesh))

    def _jagged(self, call: Any) -> list[Tensor]:
        named = _named(call)
        destinations.refuse_gradient(named)
        results = self._twin.base.route(call.allocating())
        for (name, out), y in zip(named, results, strict=False):
            checks.dtype(f"the dtype of {name}", out.dtype, (y.dtype,))
            if out.layout != y.layout or out.shape != y.shape:
                raise ValueError(
                    f"{name} must have its input's layout and offsets, with no gaps: "
                    f"{tuple(y.shape)}, got {tuple(out.shape)}"
                )
        if not torch.compiler.is_dynamo_compiling():
            dense = [(name, x.values() if x.is_nested else x) for name, x in named]
            destinations.check_traced(dense, len(results))
        return _copy(call, results)
