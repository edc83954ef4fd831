"""Measures whether a module is an RMS norm that the kernels reproduce."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from pe_kernels.functional import norm_rotate
from pe_kernels.hf import copies, swap
from pe_kernels.hf.norms import Norm
from pe_kernels.hf.refusal import probing

_TOLERANCE = 1e-5  # of the largest entry in a row
_TINY = 2.0**-40  # whose square is lost beside any eps in use
_SCALES = (0.0, 1e-6, 1e-4, 1e-3, 1e-2, 1.0, 100.0)


def may_be_a_norm(module: Any) -> bool:
    if not isinstance(module, nn.Module) or module._modules or module._buffers:
        return False
    return [each.dim() for each in module.parameters()] in ([], [1])


class Prober:
    """Measures each kind of module once."""

    def __init__(self) -> None:
        self._found: dict[Any, Norm | None] = {}

    def norm(self, module: nn.Module, shape: torch.Size) -> Norm | None:
        """``module`` is a copy, and ``shape`` that of its input."""
        settings = swap.settings_of(module)
        weights = tuple(name for name, value in module._parameters.items() if value is not None)
        functions = tuple(id(value) for value in vars(module).values() if callable(value))
        key = (type(module), settings, functions, weights, shape)
        if key not in self._found:
            try:
                with probing("a norm"), torch.inference_mode(False):
                    self._found[key] = _measure(module, settings, weights, shape)
            except ValueError:
                self._found[key] = None
        return self._found[key]


def _measure(module: nn.Module, settings: Any, weights: tuple[str, ...], shape: Any) -> Norm:
    width = shape[-1]

    def stock(x: Tensor, weight: Tensor, training: bool = False) -> Tensor:
        own = copies.bare(module).train(training)
        own._parameters.update(dict.fromkeys(module._parameters) | dict.fromkeys(weights, weight))
        return own(x.clone())  # type: ignore[no-any-return]

    def first(value: float, weight: float) -> float:
        x, filled = (
            torch.full(s, v, dtype=torch.float32) for s, v in ((shape, value), ((width,), weight))
        )
        return float(stock(x, filled).flatten()[0])

    offset = round(first(2.0**20, 0.0), 5) if weights else 0.0
    eps = (_TINY * (offset + 1) / first(_TINY, 1.0)) ** 2 - _TINY**2
    # The measurement has six digits, so it serves to pick among the module's own numbers.
    stated = [value for _, value in settings if type(value) is float]
    eps = next(
        (each for each in stated if math.isclose(each, eps, rel_tol=1e-5, abs_tol=1e-28)), eps
    )
    kind = type(module)
    norm = Norm(kind, (kind.forward,), settings, width, next(iter(weights), None), eps, offset)
    for dtype, training in ((torch.float32, False), (torch.float32, True), (torch.bfloat16, False)):
        _check(norm, lambda x, weight, training=training: stock(x, weight, training), shape, dtype)
    return norm


@torch.enable_grad()
def _check(norm: Norm, stock: Any, shape: torch.Size, dtype: torch.dtype) -> None:
    """Values and gradients, on rows of every size. An eps may depend on the dtype."""
    random = torch.Generator().manual_seed(0)
    shape = torch.Size((len(_SCALES), *(min(size, 3) for size in shape[1:-1]), shape[-1]))
    x, grad = torch.randn(2, *shape, generator=random, dtype=torch.float32)
    x = (x + 0.5) * torch.tensor(_SCALES, dtype=x.dtype).view(-1, *[1] * (len(shape) - 1))
    weight = torch.randn(norm.width, generator=random, dtype=torch.float32)
    x, weight = (each.to(dtype).requires_grad_() for each in (x, weight))
    given, leaves = (weight, (x, weight)) if norm.weight else (None, (x,))
    ours = norm_rotate(x, None, None, given, eps=norm.eps, weight_offset=norm.weight_offset)
    results = [
        (y, *torch.autograd.grad((y * grad).sum(), leaves)) for y in (stock(x, weight), ours)
    ]
    allowed = _TOLERANCE if dtype == torch.float32 else 0.05
    for expected, actual in list(zip(*results, strict=True))[
        : None if dtype == torch.float32 else 1
    ]:
        largest = expected.abs().amax(-1, keepdim=True)
        if (
            expected.shape != actual.shape
            or not ((expected - actual).abs() <= allowed * largest).all()
        ):
            raise ValueError("it is no RMS norm")
