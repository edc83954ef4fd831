"""Every private name of torch that the package uses, each probed at import.

Any of them may vanish in a release of torch. Each has a public substitute, or else its loss closes
the short route, and calls go through the registered op. ``missing`` lists those not found.
"""

import ctypes
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler

Function = TypeVar("Function", bound=Callable[..., Any])

probed: list[str] = []
missing: list[str] = []


def _find(path: str) -> Any:
    probed.append(path)
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        missing.append(path)
        return None


_dispatch_modes = _find("_C._len_torch_dispatch_stack")
_function_modes = _find("_C._is_torch_function_mode_enabled")
_transforms = _find("_C._are_functorch_transforms_active")
_tracing = _find("_C._is_tracing")
_has_dual_level = _find("autograd.forward_ad._current_level") is not None
_find("autograd.profiler._is_profiler_enabled")
dispatch_keys = _find("_C._dispatch_keys")
key_bits = _find("_C.DispatchKeySet.raw_repr")
# Keys that say where a tensor lives or how it is tracked, but not how its memory is to be read.
_plain_keys = [
    _find(f"_C.DispatchKey.{name}")
    for name in (
        *("CPU", "AutogradCPU", "AutocastCPU", "ADInplaceOrView"),
        *("CUDA", "AutogradCUDA", "AutocastCUDA"),
    )
]
_SHORT_ROUTE = not missing

ODD_KEYS = 2**64 - 1  # the bits of all other keys
for _key in _plain_keys if _SHORT_ROUTE else ():
    ODD_KEYS &= ~key_bits(torch.DispatchKeySet(_key))


def needs_dispatcher() -> bool:
    """Whether anything watches or transforms this thread's ops, or might."""
    return (
        not _SHORT_ROUTE
        or _dispatch_modes()
        or _function_modes()
        or _transforms()
        or _tracing()
        or forward_ad._current_level >= 0
        or profiler._is_profiler_enabled
    )


def may_have_tangent(tensors: Iterable[Tensor]) -> bool:
    if _has_dual_level:
        return bool(forward_ad._current_level >= 0)
    return any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)


def may_be_transformed(x: Tensor) -> bool:
    """Whether ``torch.func`` may hide the values of ``x``."""
    return bool(_transforms() if _transforms else torch.func.debug_unwrap(x) is not x)


def is_free_to_read(x: Tensor) -> bool:
    """Whether its values are here, and reading them neither waits for a GPU nor breaks a trace."""
    if torch.compiler.is_compiling() or may_be_transformed(x):
        return False
    return type(x) is Tensor and x.is_cpu


def _exclude_autograd() -> Any:
    keys = torch.DispatchKeySet(torch.DispatchKey.AutogradFunctionality)
    for key in (torch.DispatchKey.AutogradOther, torch.DispatchKey.AutogradNestedTensor):
        keys = keys.add(key)
    return torch.ExcludeDispatchKeyGuard(keys)  # type: ignore[attr-defined]


below_autograd: Callable[[], Any] = _find("_C._AutoDispatchBelowAutograd") or _exclude_autograd
_global_hooks = _find("nn.modules.module._has_any_global_hook")
is_view: Callable[[Tensor], bool] = _find("Tensor._is_view") or (lambda x: True)

# Where a tensor's data is, for reading. Torch 2.11 has only the way that copies a lazy clone.
address: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", Tensor.data_ptr)

# What Inductor's code allocates with, from a shape, strides and a dtype. It takes half the time.
empty_on_cpu: Callable[..., Tensor] | None = _find("_C._dynamo.guards._empty_strided_cpu")

# Builds of torch without CUDA lack these two.
current_gpu: Callable[[], int] = _find("_C._cuda_getDevice") or torch.cuda.current_device
current_stream: Callable[[int], int] = _find("_C._cuda_getCurrentRawStream") or (
    lambda index: torch.cuda.current_stream(index).cuda_stream
)

# The dispatch keys of any torch.func transform, and of autograd's is_grads_batched.
TRANSFORM_KEYS = ("FuncTorchDynamicLayerFrontMode", "Batched")


def register_for_transforms(library: torch.library.Library, name: str, kernel: Any) -> None:
    for key in TRANSFORM_KEYS:
        try:
            library.impl(name, kernel, key)
        except RuntimeError:  # no call can arrive by a key that torch does not know
            missing.append(key)


def constant(function: Function) -> Function:
    """``torch.compiler.assume_constant_result``, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether it has any for its calls, or might."""
    try:
        return bool(
            module._forward_pre_hooks
            or module._forward_hooks
            or module._backward_pre_hooks
            or module._backward_hooks
        )
    except AttributeError:
        return True


def has_global_hooks() -> bool:
    """Whether the calls of all modules have any, or might."""
    return _global_hooks is None or bool(_global_hooks())


JIT_MODULE = "torch._jit_internal"


def functional_base(x: Tensor) -> Tensor | None:
    """What ``x`` is a view of, if it is one in a graph that is being freed of mutation."""
    return getattr(x, "_base", None) if type(x).__name__ == "FunctionalTensor" else None


def edit_count(x: Tensor) -> int | None:
    """How often it has been written to, if that is known."""
    return None if x.is_inference() else getattr(x, "_version", None)


def jagged_dim(x: Tensor) -> int:
    found: int | None = getattr(x, "_ragged_idx", None)
    return found or next(dim for dim, size in enumerate(x.shape) if type(size) is not int)


def length_bounds(x: Tensor) -> dict[str, Any]:
    """Those that a jagged tensor remembers. Attention would wait for a GPU to find them again."""
    return {name: getattr(x, f"_maybe_{name}", None) for name in ("min_seqlen", "max_seqlen")}


def is_cut_in_mesh_order(x: Tensor) -> bool:
    """Whether each dim of a DTensor that several dims of its mesh shard is cut in their order."""
    order = getattr(getattr(x, "_spec", None), "shard_order", None) or ()
    return all(list(each.mesh_dims) == sorted(each.mesh_dims) for each in order)


def mark_cacheable(function: Callable[..., Any], version: str) -> None:
    """Lets compiled graphs that hold an ``allow_in_graph`` function be cached."""
    from torch._inductor import config

    marked = getattr(config, "unsafe_marked_cacheable_functions", {})
    marked[f"{function.__module__}.{function.__name__}"] = version


def libtorch() -> ctypes.CDLL:
    """A handle through which LibTorch's stable C functions are found."""
    return ctypes.CDLL(torch._C.__file__)
