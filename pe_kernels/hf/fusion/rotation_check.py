"""Finds the plan that gives what a model's function gives, on random inputs and tables."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pe_kernels.core.spec import LAYOUTS, describe_source
from pe_kernels.hf.fusion import cache, forms, origin, plans
from pe_kernels.hf.fusion.cache import Cache
from pe_kernels.hf.fusion.origin import Snapshot
from pe_kernels.hf.fusion.plans import Plan

NO_MATCH = "it is no rotation that the kernels reproduce"
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class _Sample:
    """One call of the function, in float32 or in the form's own dtypes."""

    def __init__(
        self, function: Any, keywords: tuple[str, ...], form: forms.Form, scale: float, own: bool
    ) -> None:
        random = torch.Generator().manual_seed(0)
        self.tensors: list[Tensor] = []
        self.tolerance = (0.2 if own else 1e-5) * scale * max(scale, 1)

        def make(dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
            if not (dtype.is_floating_point or dtype.is_complex):
                raise ValueError(f"it takes a tensor of {dtype}")
            full = torch.complex64 if dtype.is_complex else torch.float32
            x = scale * torch.randn(shape, generator=random, dtype=full)
            self.tensors.append((x.to(dtype) if own else x).requires_grad_())
            return cache.reversed_in_memory(self.tensors[-1])

        values = forms.arguments(form, make)
        count = len(values) - len(keywords)
        with cache.running():
            result = function(*values[:count], **dict(zip(keywords, values[count:], strict=True)))
        self.given: list[Tensor] = []
        forms.exact_form(values, self.given)
        if not all(map(torch.equal, self.given, self.tensors)):
            raise ValueError("it writes to its arguments")
        self.results = _tensors_of(result)
        self.nones = tuple(result[len(self.results) :]) if type(result) is tuple else None
        if not self.results or any(each is not None for each in self.nones or ()):
            raise ValueError(NO_MATCH)

    def fits(self, plan: Plan, with_gradients: bool = False) -> bool:
        inputs = self.tensors[plan.inputs]
        tensors = [x if any(x is y for y in inputs) else x.detach() for x in self.tensors]
        try:
            with torch.set_grad_enabled(with_gradients):
                results = _tensors_of(plan.run(tensors))
        except (ValueError, RuntimeError):
            return False
        if not self._are_close(results, self.results):
            return False
        if not with_gradients:
            return True
        weights = [x.detach().flip(-1) for x in inputs]
        ours, theirs = (torch.autograd.grad(y, inputs, weights) for y in (results, self.results))
        return self._are_close(ours, theirs)

    def _are_close(self, actual: Any, expected: Any) -> bool:
        return all(
            a.shape == b.shape and torch.allclose(a.float(), b.float(), 0, self.tolerance)
            for a, b in zip(actual, expected, strict=True)
        )


def _tensors_of(result: Any) -> list[Tensor]:
    values = result if type(result) is tuple else [result]
    return list(itertools.takewhile(lambda each: isinstance(each, Tensor), values))


def _find(
    snapshot: Snapshot, callee: Any, keywords: tuple[str, ...], form: forms.Form, needs_grad: bool
) -> Plan:
    function = origin.without_hub_wrapper(callee)
    origin.check(snapshot, function)
    large, small, own = (
        _Sample(function, keywords, form, scale, is_own)
        for scale, is_own in ((10, False), (0.01, False), (1, True))
    )
    for plan in _candidates(large):
        if large.fits(plan) and small.fits(plan) and large.fits(plan, needs_grad):
            for x, y in zip(own.tensors[plan.inputs], own.results, strict=True):
                if x.dtype not in _FLOATS or y.dtype not in (x.dtype, torch.float32):
                    raise ValueError(f"it takes {x.dtype} and gives {y.dtype}")
            dtypes = tuple(y.dtype for y in own.results)
            pairs = zip(own.given[plan.inputs], own.results, strict=True)
            is_contiguous = any(y.is_contiguous() and not x.is_contiguous() for x, y in pairs)
            plan = dataclasses.replace(plan, dtypes=dtypes, is_contiguous=is_contiguous)
            if own.fits(plan):
                return plan
    raise ValueError(NO_MATCH)


def _candidates(sample: _Sample) -> Iterator[Plan]:
    """The commonest come first."""
    count, shapes = len(sample.results), [y.shape for y in sample.results]
    common = {"dtypes": (torch.float32,) * count, "nones": sample.nones}
    for inputs, tables in (
        (slice(count), slice(count, None)),
        (slice(-count, None), slice(-count)),
    ):
        xs, given = sample.tensors[inputs], sample.tensors[tables]
        if [x.shape for x in xs] != shapes or len(given) not in (1, 2):
            continue
        firsts = plans.FROM_ONE if len(given) == 1 else plans.FROM_TWO
        for steps in itertools.product(firsts, plans.ENTRIES, (None, plans.add_batch)):
            found: Any = given
            try:
                for step in filter(None, steps):
                    found = step(*found)
            except (RuntimeError, IndexError):
                continue
            for rest in _geometries(xs[0], found[0]):
                yield Plan(inputs, tables, tuple(filter(None, steps)), **rest, **common)  # type: ignore[arg-type]


def _geometries(x: Tensor, cos: Tensor) -> Iterator[dict[str, Any]]:
    splits_heads = (x.dim(), cos.dim()) == (3, 4)
    rank, width = (4, x.shape[-1] // cos.shape[1]) if splits_heads else (x.dim(), x.shape[-1])
    seq_dims = [None] if cos.dim() == rank else range(rank - 2, -1, -1)
    entries = cos.shape[-1]
    for dim, seq_dim, layout in itertools.product((entries, 2 * entries), seq_dims, LAYOUTS):
        if not 0 < dim <= width or dim % 2 or cos.dim() < 2 or cos.is_complex():
            continue
        skips_prefix = seq_dim == rank - 2 and cos.shape[-2] < x.shape[-2]
        for start, unzips in [(0, False), (-dim, False) if dim < width else (0, True)]:
            spec = describe_source("table", dim, layout, start)
            flags = {"splits_heads": splits_heads, "skips_prefix": skips_prefix, "unzips": unzips}
            yield {"seq_dim": seq_dim, "spec": spec, **flags}


PLANS = Cache(_find)
