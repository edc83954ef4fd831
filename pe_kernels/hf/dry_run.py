"""Runs a weightless copy of a model once, to see where its cosines and sines go.

The copy gets stand-ins, so the run ends only if every use is a call that can be replaced. Its norms
wait as they would in a patched model, which shows those whose results reach a rotation.
"""

import functools
import types
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from pe_kernels.hf import angles, attention, copies, norm_probe, rebind
from pe_kernels.hf.angles import Angles, Positions, StockTables
from pe_kernels.hf.norms import Later, Norm, Normed, Pending, Streams, Waiting
from pe_kernels.hf.standins import real

BATCH, LENGTH = 2, 11


@dataclass
class Call:
    """A function that was given the tables."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    form: Hashable
    shapes: tuple[torch.Size, ...]
    tables: list[Angles]

    def run(self, tensors: list[Tensor], tables: Any) -> Any:
        """The same call on other tensors and tables."""
        given = iter(tensors)

        def replaced(value: Any) -> Any:
            if isinstance(value, Angles):
                return tables if isinstance(tables, Tensor) else tables[value.index]
            if isinstance(value, (Tensor, Waiting)):
                return next(given)
            if type(value) in (tuple, list):
                return type(value)(replaced(x) if isinstance(x, Angles) else x for x in value)
            return value

        args = [replaced(value) for value in self.args]
        return self.function(*args, **{key: replaced(value) for key, value in self.kwargs.items()})

    def rotated(self, tensors: list[Tensor], tables: Any) -> tuple[Tensor, ...]:
        """``run``, with a result for each tensor. Those are copied, in case it writes."""
        results = self.run([x.clone() for x in tensors], tables)
        results = (results,) if isinstance(results, Tensor) else tuple(results)
        if [getattr(y, "shape", None) for y in results] != [x.shape for x in tensors]:
            raise ValueError(f"{self.name} does not return one tensor like each that it is given")
        return results


@dataclass
class Use:
    """What became of a rotary module's tables for one layer type."""

    positions: Tensor  # of its first call
    tables: int | None  # as for hand_out
    token_dim: int | None
    calls: dict[Hashable, Call] = field(default_factory=dict)
    seq_dims: None = None  # so that it can stand for the Convention that is yet to be found


@dataclass
class Caller:
    """A module that rotates."""

    processor: type | None
    functions: set[str] = field(default_factory=set)
    norms: dict[str, Norm] = field(default_factory=dict)  # those that can wait for the rotation


@dataclass
class Trace:
    uses: dict[nn.Module, dict[str | None, Use]] = field(default_factory=dict)
    callers: dict[nn.Module, Caller] = field(default_factory=dict)


# Runs a rotary module on the arguments of a call, and gives: the tables, the layer type, the
# positions as the probe wants them, and as each table's stand-in carries them, and their token dim.
Reader = Callable[..., tuple[Any, str | None, Tensor, list[Tensor], int | None]]


def trace(model: nn.Module, inputs: dict[str, Any], readers: Mapping[nn.Module, Reader]) -> Trace:
    """Follow the tables of the rotary modules that have ``readers``."""
    try:
        return _Run(watches_all=True).trace(model, inputs, readers)
    except Exception:  # the rotation may be replaceable although the rest is not
        return _Run(watches_all=False).trace(model, inputs, readers)


class _Watched(Angles):
    def used_for(self, purpose: str) -> Tensor:
        raise ValueError(
            f"the model uses its cosines or sines outside a rotation function, for {purpose} (a "
            "rotation counts only where a module's own forward calls it, not one under super())"
        )


class _Run:
    """One run. Unless it ``watches_all``, it follows global functions alone, and no norm."""

    def __init__(self, watches_all: bool) -> None:
        self.watches_all, self.result, self.prober = watches_all, Trace(), norm_probe.Prober()
        self.normed: list[tuple[nn.Module, str, Pending | None]] = []
        self.rotated: set[Pending] = set()

    def trace(self, model: nn.Module, inputs: Any, readers: Mapping[nn.Module, Reader]) -> Trace:
        twins = copies.weightless(model)
        for module, twin in twins.items():
            if module in readers:
                uses = self.result.uses[module] = {}
                vars(twin)["forward"] = functools.partial(_hand_out, readers[module], uses)
            elif not type(twin).__module__.startswith("torch."):
                self.watch(module, twin)
        with copies.SkipProducts():
            twins[model](**inputs)
        self.find_waiting_norms()
        return self.result

    def find_waiting_norms(self) -> None:
        """Those whose every result went to a rotation, and nowhere else."""
        ruled_out = {
            (module, name)
            for module, name, pending in self.normed
            if pending not in self.rotated or pending.result is not None
        }
        for module, name, pending in self.normed:
            if pending and (module, name) not in ruled_out and module in self.result.callers:
                self.result.callers[module].norms[name] = pending.norm

    def watch(self, module: nn.Module, twin: Any) -> None:
        processor = getattr(twin, attention.PROCESSOR, None)
        if not callable(processor) or attention.PROCESSOR not in rebind.attributes_read(
            type(twin).forward, 0
        ):
            processor = None
        kind = None if processor is None else type(processor)
        functions = {
            name: functools.partial(self.call, module, kind, name, function)
            for name, function in rebind.functions_called(
                attention.code_of(type(twin), kind)[0]
            ).items()
            if self.watches_all or not rebind.is_inner(name)
        }
        children = twin._modules if self.watches_all and functions else {}
        norms = [name for name, child in children.items() if norm_probe.may_be_a_norm(child)]
        try:
            forward, for_processor = attention.rewritten(type(twin), kind, functions, norms)
        except ValueError:
            return  # If it does use the tables, the run fails.
        own = {name: functools.partial(self.norm, module, name, children[name]) for name in norms}
        if for_processor is not None:
            own[attention.PROCESSOR] = for_processor(processor)
        vars(twin).update({rebind.PREFIX + name: value for name, value in own.items()})
        vars(twin)["forward"] = types.MethodType(forward, twin)

    def norm(
        self, module: nn.Module, name: str, child: nn.Module, *args: Any, **kwargs: Any
    ) -> Any:
        is_plain = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
        norm = self.prober.norm(child, args[0].shape) if is_plain else None
        result = (child if norm is None else Later(child, norm))(*args, **kwargs)
        self.normed.append((module, name, result.pending if isinstance(result, Normed) else None))
        return result

    def call(
        self, module: nn.Module, processor: type | None, name: str, function: Any, /,
        *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        form, tensors, tables = angles.read_call(name, args, kwargs)
        if not tables:
            return function(*args, **kwargs)
        source = tables[0].source
        if not all(each.source.same_as(source) for each in tables):
            raise ValueError(f"{name} mixes the tables of two calls")
        call = Call(name, function, args, kwargs, form, tuple(x.shape for x in tensors), tables)
        source.convention.calls.setdefault((function, form, call.shapes), call)
        self.result.callers.setdefault(module, Caller(processor)).functions.add(name)
        for x in tensors:
            parts = x.parts if isinstance(x, Streams) and x.result is None else [x]
            self.rotated.update(each.pending for each in parts if isinstance(each, Normed))
        given = [
            torch.zeros(x.shape, dtype=x.dtype) if isinstance(x, Waiting) else x for x in tensors
        ]
        return call.run(given, {each.index: real(each) for each in tables})


def _hand_out(read: Reader, uses: dict[str | None, Use], /, *args: Any, **kwargs: Any) -> Any:
    tables, layer_type, given, streams, token_dim = read(*args, **kwargs)
    count = None if isinstance(tables, Tensor) else len(tables)
    use = uses.setdefault(layer_type, Use(given, count, token_dim))
    sources = [Positions(use, None, positions) for positions in streams]
    return angles.hand_out(sources, StockTables(lambda: tables), count, _Watched)
