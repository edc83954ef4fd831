"""Every private name of torch that the package uses. None has a public equal.

Any of them may vanish in a release of torch, so each has a stand-in that is slower and still right.
``missing`` lists those that were not found.
"""

import contextlib
import functools
import inspect
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

Function = TypeVar("Function", bound=Callable[..., object])

_PLAIN = (Tensor, torch.nn.Parameter)

probed: list[str] = []
missing: list[str] = []


def _find(path: str) -> Any:
    probed.append(path)
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        missing.append(path)
        return None


def _question(path: str) -> Callable[[], bool]:
    """A function of torch that asks whether something is there. If it is gone, the thing may be."""
    return _find(path) or (lambda: True)


has_dispatch_mode = _question("_C._len_torch_dispatch_stack")
has_transform = _question("_C._are_functorch_transforms_active")
may_autocast = _question("_C._is_any_autocast_enabled")
_compile_context = _find("_guards.CompileContext.try_get")
_function_modes = _find("overrides._get_current_function_mode_stack")
_saved_tensor_hooks = _find("_C._autograd._top_saved_tensors_default_hooks")
_no_dispatch_modes = _find("utils._python_dispatch._disable_current_modes")
_no_function_modes = _find("_C.DisableTorchFunction")
_no_transforms = _find("_functorch.pyfunctorch.temporarily_clear_interpreter_stack")
_assert_async = _find("_assert_async")
_unsafe_view = getattr(getattr(torch.ops.aten, "_unsafe_view", None), "default", None)
_call_boxed = _find("_C._dispatch_call_boxed")
_find_op = _find("_C._dispatch_find_schema_or_throw")

_HOOK_KINDS = ("forward_pre", "forward", "backward_pre", "backward")
# Hooks on every module. If one of these dicts is gone, there may be some.
_GLOBAL_HOOKS = tuple(
    {0: None} if (hooks := _find(f"nn.modules.module._global_{kind}_hooks")) is None else hooks
    for kind in _HOOK_KINDS
)

# For each checkpoint that may still run again, the modules that were hooked in its first run.
_touched: dict[int, set[int]] = {}

# Negative outside forward-mode AD.
dual_level: Callable[[], int] = functools.partial(getattr, forward_ad, "_current_level", 0)
_find("autograd.forward_ad._current_level")

# The mode that frees a traced graph of mutation. Without it, compiled graphs keep the Python ops.
FUNCTIONAL_MODE = _find("_subclasses.functional_tensor.FunctionalTensorMode")

# The dispatch keys of any torch.func transform, and of autograd's is_grads_batched.
TRANSFORM_KEYS = ("FuncTorchDynamicLayerFrontMode", "Batched")


def may_be_transformed(x: Tensor) -> bool:
    """Whether ``torch.func`` may hide the values of ``x``."""
    if "_C._are_functorch_transforms_active" in missing:
        return torch.func.debug_unwrap(x) is not x
    return has_transform()


def is_free_to_read(x: Tensor) -> bool:
    """Whether its values are here, and reading them neither waits for a GPU nor breaks a trace."""
    if torch.compiler.is_compiling() or may_be_transformed(x):
        return False
    return type(x) is Tensor and x.is_cpu


def for_plain_tensors(op: Any) -> Callable[..., Any]:
    """``op`` without the search of its arguments for ``__torch_function__``, which takes 2 µs."""
    if _call_boxed is None or _find_op is None:
        return op  # type: ignore[no-any-return]
    return functools.partial(_call_boxed, _find_op(op.name(), ""))


def register_for_transforms(
    library: torch.library.Library, name: str, kernel: Callable[..., object]
) -> None:
    for key in TRANSFORM_KEYS:
        try:
            library.impl(name, kernel, key)
        except RuntimeError:  # no call can arrive by a key that torch does not know
            missing.append(key)


def register_container(kind: type, children: tuple[str, ...], constants: tuple[str, ...]) -> None:
    """Lets torch find the tensors among the attributes of an object, as it does in a tuple."""
    register, key = (_find(f"utils._pytree.{x}") for x in ("register_pytree_node", "GetAttrKey"))
    if register is None or key is None:
        return

    def flatten(value: object) -> tuple[list[Any], list[Any]]:
        return [getattr(value, x) for x in children], [getattr(value, x) for x in constants]

    def with_keys(value: object) -> tuple[list[Any], list[Any]]:
        leaves, context = flatten(value)
        return list(zip(map(key, children), leaves, strict=True)), context

    def unflatten(leaves: Iterable[Any], context: list[Any]) -> object:
        value: object = object.__new__(kind)  # its constructor would refuse torch's placeholders
        for name, each in zip((*children, *constants), (*leaves, *context), strict=True):
            setattr(value, name, each)
        return value

    name = f"pe_kernels.{kind.__name__}"
    register(kind, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=with_keys)


def constant(function: Function) -> Function:
    """``torch.compiler.assume_constant_result``, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def assert_on_device(condition: Tensor, message: str) -> bool:
    """Fails where the tensor is, with no wait for it. False if torch cannot do that here."""
    if _assert_async is None or may_be_transformed(condition):
        return False
    _assert_async(condition, message)
    return True


def is_untouched(
    module: torch.nn.Module, forwards: tuple[Callable[..., object], ...], alone: bool = False
) -> bool:
    """Whether calling it would run one of ``forwards``, and nothing else.

    ``alone`` leaves out the hooks that are on every module. A checkpoint that runs again must save
    what it did the first time, so it gets the answer that it got then.
    """
    is_traced, own = is_dynamo_compiling(), module.__dict__  # quicker than its attributes
    try:
        untouched = type(module).forward in forwards and not (
            own["_forward_pre_hooks"]
            or own["_forward_hooks"]
            or own["_backward_pre_hooks"]
            or own["_backward_hooks"]
            or (not alone and any(_GLOBAL_HOOKS))
        )
    except KeyError:  # torch keeps hooks elsewhere
        untouched = False
    if untouched and (is_traced or "forward" in own):
        forward: Any = module.forward  # Dynamo guards on one of the instance only if it is read
        # accelerate replaces the instance's forward, and leaves the bound original when it is done.
        untouched = "forward" not in own or (
            getattr(forward, "__func__", None) in forwards and forward.__self__ is module
        )
    if alone or is_traced or (untouched and not _touched):
        return untouched
    return _as_in_first_run(module, untouched)


def _as_in_first_run(module: torch.nn.Module, untouched: bool) -> bool:
    hooks = _saved_tensor_hooks and _saved_tensor_hooks(True)
    pack = inspect.unwrap(hooks[0]) if hooks else None
    if not inspect.isfunction(pack) or pack.__module__ != "torch.utils.checkpoint":
        return untouched
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "target_frame_ref" in cells:  # it is running again
        return id(module) not in _touched.get(id(cells["target_frame_ref"].cell_contents()), ())
    if "frame" in cells and not untouched:
        frame = cells["frame"].cell_contents
        if id(frame) not in _touched:
            weakref.finalize(frame, _touched.pop, id(frame))
        _touched.setdefault(id(frame), set()).add(id(module))
    return untouched


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Runs code as a new thread would: free of the caller's modes, transforms and tracers."""
    if None in (_no_dispatch_modes, _no_transforms, _no_function_modes):
        raise RuntimeError(f"torch {torch.__version__} lacks a private name that this needs")
    with contextlib.ExitStack() as stack:
        for context in (_no_dispatch_modes, _no_function_modes, _no_transforms):
            stack.enter_context(context())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        if _saved_tensor_hooks is None or _saved_tensor_hooks(True):  # a checkpoint's would count
            stack.enter_context(
                torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
            )
        yield


def has_hooks(module: torch.nn.Module, but_of: tuple[str, ...]) -> bool:
    """Whether a call would run a hook that is not from one of those packages."""
    for kind in _HOOK_KINDS:
        if (hooks := module.__dict__.get(f"_{kind}_hooks")) is None:  # torch keeps them elsewhere
            return True
        for hook in hooks.values():
            if not getattr(hook, "__module__", "").startswith(but_of):
                return True
    return any(_GLOBAL_HOOKS)


def has_watched_child(module: torch.nn.Module) -> bool:
    """Whether a forward hook sees a child's output. Torch's own, which shard, do not count."""
    for child in module._modules.values():
        if child is not None and (hooks := child.__dict__.get("_forward_hooks")):
            for hook in hooks.values():
                if not getattr(hook, "__module__", "").startswith("torch."):
                    return True
    return False


def is_plain(x: object) -> bool:
    return type(x) in _PLAIN


def is_dtensor(x: object) -> bool:
    """Asks without importing DTensor, which is slow to import."""
    return hasattr(type(x), "to_local")


def is_quantised(weight: object) -> bool:
    """Whether it is made of other tensors, in a way that only its own class knows."""
    if type(weight) in _PLAIN:
        return False
    return hasattr(type(weight), "__tensor_flatten__") and not is_dtensor(weight)


def is_of_the_compiler(module_name: str) -> bool:
    return module_name.startswith("torch._dynamo")


def is_functional(x: Tensor) -> bool:
    """Whether it is in a graph that is being freed of mutation."""
    return type(x).__name__ == "FunctionalTensor"


def view_of_temporary(x: Tensor, shape: Sequence[int]) -> Tensor:
    """One that autograd takes for a tensor of its own, so that a user may edit it in any way."""
    return x.view(shape) if _unsafe_view is None else _unsafe_view(x, shape)


def view_base(x: Tensor) -> Tensor | None:
    """What ``x`` is a view of, if it is one."""
    return getattr(x, "_base", None)


def is_for_a_compiler() -> bool:
    """Whether such a graph is traced by ``torch.compile`` or AOTInductor, which see to gradients
    themselves. Any other tracer hands its graph to a user, who may train it."""
    return bool(_compile_context and _compile_context())


def only_sets_the_device() -> bool:
    """Whether the one torch function mode is that of ``torch.set_default_device``."""
    modes = _function_modes() if _function_modes else []
    return len(modes) == 1 and type(modes[0]).__name__ == "DeviceContext"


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


def mark_cacheable(function: Callable[..., object]) -> None:
    """Lets compiled graphs that hold an ``allow_in_graph`` function be cached."""
    from torch._inductor import config

    marked = getattr(config, "unsafe_marked_cacheable_functions", {})
    marked[f"{function.__module__}.{function.__name__}"] = ""
