"""CPU copies of a model's modules, for probing. Running one cannot change the model."""

import contextlib
import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pe_kernels.core import checks
from pe_kernels.hf import libraries, swap
from pe_kernels.hf.refusal import probing
from pe_kernels.hf.standins import StandIn

_HALVES = (torch.bfloat16, torch.float16)
_ATTACHED = ("forward", "_old_forward", "_hf_hook", "_diffusers_hook", "_compiled_call_impl", "_pe")
_LARGE = 2**20  # elements, which a state-space layer reaches by padding to its chunk
_PRODUCTS = (nn.functional.linear, torch.matmul, torch.bmm, Tensor.matmul, Tensor.__matmul__)


def bare(module: nn.Module, configs: dict[int, Any] | None = None) -> Any:
    """A stock copy in eval mode with its own buffers and config, and no hooks, weights or children.

    Args:
        module: What to copy.
        configs: A ``deepcopy`` memo, for copies that are to share one config.
    """

    def own(value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.is_meta:
                return _zeros(value.shape, value.dtype)
            dtype = torch.float32 if value.is_floating_point() else value.dtype
            return value.detach().to("cpu", dtype, copy=True)
        if libraries.is_transformers_config(value):
            value = copy.deepcopy(value, configs)
            # The others may need a GPU.
            value._attn_implementation = value._experts_implementation = "eager"
        elif hasattr(type(value), "_attention_backend"):  # a processor of diffusers
            value = copy.copy(value)
            value._attention_backend, value._parallel_config = "native", None
        return copy.copy(value) if type(value) in (list, dict) else value

    state = {name: own(value) for name, value in vars(module).items() if name not in _ATTACHED}
    state |= vars(nn.Module().eval())
    state["_buffers"] = {name: own(value) for name, value in module._buffers.items()}
    result = object.__new__(swap.stock_class(module))
    vars(result).update(state)
    return result


def weightless(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """A copy of each module of a model, whose weights are zeros that take no memory.

    It runs under ``SkipProducts`` in the time of a tiny model, wherever the real weights are.
    """
    copies: dict[nn.Module, nn.Module] = {}
    configs: dict[int, Any] = {}

    def visit(module: Any) -> nn.Module:
        module = module._modules.get("_orig_mod", module)  # torch.compile's wrapper
        if module not in copies:
            source = module
            if _is_packed_linear(module):
                source = nn.Linear(module.in_features, module.out_features, device="meta")
            result = copies[module] = bare(source, configs)
            for name, weight in source._parameters.items():
                zeros = None if weight is None else _zeros(weight.shape, weight.dtype)
                result._parameters[name] = zeros
            for name, child in source._modules.items():
                result._modules[name] = None if child is None else visit(child)
        return copies[module]

    visit(model)
    return copies


class SkipProducts(TorchFunctionMode):
    """Gives zeros for a matrix product, or for work on a large tensor, without computing it."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        is_large = any(isinstance(x, Tensor) and x.numel() > _LARGE for x in args)
        if (func in _PRODUCTS or is_large) and not any(isinstance(x, StandIn) for x in args):
            with contextlib.suppress(RuntimeError, NotImplementedError):  # it needs the values
                shaped = func(*(_meta(x) if isinstance(x, Tensor) else x for x in args), **kwargs)
                if isinstance(shaped, Tensor) and shaped.is_meta:
                    if shaped.numel() > _LARGE:
                        return torch.zeros((), dtype=shaped.dtype).expand(shaped.shape)
                    return torch.zeros(shaped.shape, dtype=shaped.dtype)
        return func(*args, **kwargs)


def _meta(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


def all_as_trained(rotaries: dict[str, nn.Module]) -> dict[nn.Module, nn.Module]:
    """A copy of each rotary module, with the float32 values that a cast has rounded away."""
    result = {}
    for name, rotary in rotaries.items():
        with probing(name):
            if rotary.state_dict():
                raise ValueError("its frequencies are weights, which may change")
            result[rotary] = _as_trained(rotary)
    return result


def _rebuilt(module: nn.Module) -> dict[str, Tensor]:
    """The buffers of a module like it, if it has kept the arguments that those came from."""
    names = inspect.signature(type(module)).parameters
    try:
        fresh = type(module)(
            **{name: getattr(module, name) for name in names if name in vars(module)}
        )
    except (AttributeError, KeyError, TypeError):
        return {}
    return {name: x.float() if x.is_floating_point() else x for name, x in fresh.named_buffers()}


def _as_trained(rotary: nn.Module) -> Any:
    for name, value in vars(rotary).items():
        if isinstance(value, Tensor) and value.is_meta:
            raise ValueError(f"its {name} is on the meta device, and no load would restore it")
    result = bare(rotary)
    fresh = _rebuilt(result)
    for name, live in rotary.named_buffers(recurse=False):
        value, exact = result._buffers[name], fresh.get(name)
        if exact is None or exact.shape != live.shape:
            if live.is_meta or live.dtype in _HALVES:
                raise ValueError(f"its {name} has lost its float32 values and cannot be rebuilt")
        elif live.is_meta or (
            # Values that differ by more than rounding were set on purpose, and are kept.
            fits_16_bits(value) and equal_but_for_a_cast(value, exact)
        ):
            result._buffers[name] = exact
    return result


def as_tuple(tables: Any) -> tuple[Any, ...]:
    return tuple(tables) if isinstance(tables, (tuple, list)) else (tables,)


def equal_but_for_a_cast(x: Tensor, y: Tensor) -> bool:
    """Within one step of bfloat16, or of float16's subnormals."""
    common = torch.promote_types(x.dtype, y.dtype)
    return torch.allclose(x.to("cpu", common), y.to("cpu", common), rtol=2**-7, atol=2**-24)


def fits_16_bits(x: Tensor) -> bool:
    return any(torch.equal(x.to(dtype).to(x.dtype), x) for dtype in _HALVES)


def _zeros(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=torch.float32 if dtype.is_floating_point else dtype).expand(shape)


def _is_packed_linear(module: Any) -> bool:
    """Whether it is a quantized linear layer, whose code cannot run on zeros."""
    shape = (getattr(module, "out_features", None), getattr(module, "in_features", None))
    weight = getattr(module, "weight", None)
    plain = isinstance(weight, Tensor) and weight.dtype in checks.FLOATS and weight.shape == shape
    return all(isinstance(size, int) for size in shape) and not plain
