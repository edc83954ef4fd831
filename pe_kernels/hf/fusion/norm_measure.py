"""Measures whether a class of module is a norm that the kernels reproduce."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pe_kernels.hf.fusion import cache, origin
from pe_kernels.hf.fusion.origin import Snapshot
from pe_kernels.nn.functional import norm_rotate

_TINY = 2.0**-40  # whose square is lost beside any eps in use
_SCALES = (0.0, 1e-6, 1e-4, 1e-3, 1e-2, 1.0, 1e2, 1e5)
_FLOATS = {torch.float32, torch.bfloat16, torch.float16}
_LONG = 7
NO_NORM = "it is no RMSNorm or LayerNorm of the last dim"

State = tuple[tuple[str, Any], ...]
Autocast = tuple[str, torch.dtype] | None  # the device and the dtype, if it is on
Run = Callable[[Tensor, Tensor, Tensor], Tensor]  # of x, a weight and a bias


class Norm(NamedTuple):
    weight: str | None  # the parameter's name
    bias: str | None
    eps: float
    weight_offset: float
    center: bool
    dtype: torch.dtype  # of its result
    head_dim: int | None = None  # of its input, if each head has parameters of its own
    heads: int = 0
    children: str | None = None  # the list of modules that holds those, if one does
    is_contiguous: bool = False  # its result is, whatever its input's order in memory


def _blank(cls: type[nn.Module], state: State) -> nn.Module:
    """A new module, which has nothing but what a cache's key holds."""
    module = object.__new__(cls)
    nn.Module.__init__(module)
    vars(module).update(state)
    return module


def measure(
    snapshot: Snapshot,
    cls: type[nn.Module],
    state: State,
    parameters: State,
    rank: int,
    width: int,
    dtype: torch.dtype,
    autocast: Autocast,
    needs_grad: bool,
) -> Norm:
    """``parameters`` has the shape and dtype of each, or None."""
    origin.check(snapshot, cls)
    present = {name: kind for name, kind in parameters if kind is not None}
    bias = next((name for name in present if name in ("bias", "beta")), None)
    weights = [name for name in present if name != bias]
    weight = weights[0] if weights else None
    shape, parameter_dtype = next(iter(present.values()), ((width,), dtype))
    if len(weights) > 1 or len(set(present.values())) > 1:
        raise ValueError(NO_NORM)
    if (
        shape[-1:] != (width,)
        or len(shape) > 1 + (rank == 4)
        or not {dtype, parameter_dtype} <= _FLOATS
    ):
        raise ValueError("it needs one weight for each channel, and at most 32 bits")

    def own(x: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
        module, values = _blank(cls, state), {weight: weights, bias: biases}
        module._parameters.update({name: values.get(name) for name, _ in parameters})  # type: ignore[misc]
        with cache.running():
            return module.forward(x)  # type: ignore[no-any-return]

    def first(row: Tensor, factor: float) -> float:
        x = row.expand(*[1] * (rank - len(shape)), *shape).clone()
        return float(own(x, row.new_full(shape, factor), row.new_zeros(shape)).flatten()[0])

    row = torch.ones(width, dtype=torch.float32)
    if center := first(row, 1.0) == 0:
        row[1::2] = -1
    offset = round(first(row * 2.0**20, 0.0), 5) if weight else 0.0
    if not (unit := first(row * _TINY, 1.0)):
        raise ValueError(NO_NORM)
    eps = max((_TINY * (offset + 1) / unit) ** 2 - _TINY**2, 0.0)
    # The measurement has six digits, so it serves to pick among the module's own numbers.
    stated = [value for _, value in state if type(value) is float]
    eps = next((x for x in stated if math.isclose(x, eps, rel_tol=1e-5, abs_tol=1e-28)), eps)
    norm = Norm(weight, bias, eps, offset, center, dtype, *((2, shape[0]) if shape[1:] else ()))
    sizes = (len(_SCALES), *[_LONG] * (rank - 1 - len(shape)), *shape)
    _compare(norm, own, sizes, needs_grad, torch.float32, torch.float32)
    result = _compare(norm, own, sizes, False, dtype, parameter_dtype)  # eps may follow the dtype
    x = cache.reversed_in_memory(torch.ones(sizes, dtype=torch.float32))
    is_contiguous = own(x, *x.new_ones(2, *shape)).is_contiguous()
    if autocast is not None:  # on a GPU, it gives torch's own norms a result in float32
        x = torch.ones(sizes, dtype=dtype, device=autocast[0])
        with torch.autocast(x.device.type, autocast[1]):
            result = own(x, *x.new_ones(2, *shape, dtype=parameter_dtype)).dtype
    if result not in (dtype, torch.float32):
        raise ValueError(f"it rounds {dtype} to {result}")
    return norm._replace(dtype=result, is_contiguous=is_contiguous)


def _compare(
    norm: Norm, own: Run, shape: tuple[int, ...], needs_grad: bool, *dtypes: torch.dtype
) -> torch.dtype:
    """Values, and any gradients, on rows of every size. Returns the result's dtype."""
    is_full = set(dtypes) == {torch.float32}
    random = torch.Generator().manual_seed(0)
    x, grad = torch.randn(2, *shape, generator=random, dtype=torch.float32)
    scales = torch.tensor(_SCALES, dtype=x.dtype).view(-1, *[1] * (len(shape) - 1))
    x = ((x + 0.5) * (scales if is_full else scales.clamp(max=10))).to(dtypes[0]).requires_grad_()
    both = torch.randn(2, *shape[norm.head_dim or -1 :], generator=random, dtype=torch.float32)
    weight, bias = (each.to(dtypes[1], copy=True).requires_grad_() for each in both)
    given = (weight if norm.weight else None, bias if norm.bias else None)
    ours = norm_rotate(
        x,
        None,
        None,
        given[0],
        q_bias=given[1],
        norm="layer" if norm.center else "rms",
        eps=norm.eps,
        weight_offset=norm.weight_offset,
        seq_dim=1 if norm.heads else None,
    )
    theirs = own(x, weight, bias)  # raises if it writes to x
    pairs, leaves = [(theirs, ours)], [each for each in (x, *given) if each is not None]
    if needs_grad and theirs.shape == ours.shape:
        grads = (torch.autograd.grad((y * grad).sum(), leaves) for y in (theirs, ours))
        pairs += zip(*grads, strict=True)
    for expected, actual in pairs:
        allowed = (1e-5 if is_full else 0.05) * expected.abs().amax(-1, keepdim=True)
        if expected.shape != actual.shape or not ((expected - actual).abs() <= allowed).all():
            raise ValueError(NO_NORM)
    return theirs.dtype


def find_head_dim(
    snapshot: Snapshot, cls: type[nn.Module], state: State, name: str, heads: int
) -> int:
    """For a module that has a list of norms, the dim of four along which each gets one head."""
    origin.check(snapshot, cls)
    module, shrinks = _blank(cls, state), [nn.Softshrink(n / heads) for n in range(heads)]
    module.add_module(name, nn.ModuleList(shrinks))
    random = torch.Generator().manual_seed(0)
    for dim in (1, 2):
        x = torch.randn(2, heads, _LONG, 8, generator=random, dtype=torch.float32).transpose(1, dim)
        expected = torch.stack(
            [f(each) for f, each in zip(shrinks, x.unbind(dim), strict=True)], dim
        )
        with cache.running():
            if torch.equal(module.forward(x), expected):
                return dim
    raise ValueError(NO_NORM)
