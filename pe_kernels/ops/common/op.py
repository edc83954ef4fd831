"""Registers an op with torch, and sends each call to it.

Every op exists twice. ``pe_kernels::_name`` is in C++: it checks, allocates and launches, for
tensors of up to four dims, and has no autograd. Its twin ``_triton_name`` launches Triton's
kernels. ``pe_kernels::name`` is registered here. It takes any rank and dtype, has autograd, and
picks the backend.

A plain eager call goes straight to the C++ op. Any other call goes to the Python op, and so does
one that C++ refuses, to be served or to be told what is wrong. Exported programs keep the Python
op. ``torch.compile`` and AOTInductor trace through it, so their graphs hold the C++ op.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Parameter
from torch.overrides import has_torch_function_unary

from pe_kernels import backends, libraries
from pe_kernels.core import checks, modules, private, symbols
from pe_kernels.ops.common import compile_cache

Result = TypeVar("Result", bound=Tensor | tuple[Tensor | None, ...] | None)


class Arguments(Protocol):
    """A named tuple with the arguments of a schema: tensors first, and ``backend`` last."""

    @property
    def backend(self) -> str | None:
        """As given to ``use_backend``. None is the choice of the thread that runs the call."""

    @property
    def working_dtype(self) -> torch.dtype:
        """float32, or float64 if that is the dtype of any data."""

    def named_tensors(self) -> dict[str, Tensor | None]:
        """All of them, by the names that errors use."""

    def check(self) -> None:
        """Raises for all that is wrong but the values in a tensor."""

    def allocate(self) -> Any:
        """The op's result, with nothing in it yet."""

    def __getitem__(self, index: Any, /) -> Any: ...
    def __iter__(self) -> Any: ...
    def _replace(self, *, backend: None) -> Any: ...


Args = TypeVar("Args", bound=Arguments)

_OUT_OF_MEMORY = "out of memory"  # in the errors of csrc/torch, and of CUDA
# Begins a refusal of csrc/torch. That is a ValueError in older torch, and a RuntimeError in 2.16.
_REFUSAL = "pe_kernels refuses the call: "
_CPP_PREFIXES = {"_": ("cpp", "cuda"), "_triton_": ("triton",)}  # and the backends of such ops
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
_AUTOGRAD_KEYS = (
    torch.DispatchKeySet(torch.DispatchKey.AutogradFunctionality)
    .add(torch.DispatchKey.AutogradOther)
    .add(torch.DispatchKey.AutogradNestedTensor)
)

# A library's registrations last as long as it does. Torch's namespace alone holds this one, so a
# second import of the package replaces the first one's.
_NAMESPACE: Any = torch.ops.pe_kernels
_NAMESPACE.implementations = torch.library.Library("pe_kernels", "IMPL")


def define(schema: str, tags: Sequence[torch.Tag] = _TAGS) -> torch.library.Library:
    """Defines an op, unless an earlier import has. Returns the library for its kernels."""
    name, bracket, rest = schema.partition("(")
    if not hasattr(_NAMESPACE, name):
        torch.library.define(f"pe_kernels::{name}", bracket + rest, tags=tags)
    library: torch.library.Library = _NAMESPACE.implementations
    return library


class Op(Generic[Args, Result]):
    """An op, registered with torch.

    Args:
        package: The op's folder. Its ``dtensor`` has a function of the op's name.
        schema: That of the C++ op, without the underscore.
        arguments: The named tuple of the Python op's arguments.
        reference: The definition, in torch's own ops.
        python_only: The arguments that the Python op has after those of the C++ op.
        function: The gradient of the first ``differentiable`` tensors. Its inputs are the pair
            of the arguments and their result, and then those tensors. The reference serves the
            gradient of any other.
        rearrange: Brings checked arguments to the form that kernels take, and calls a kernel.
        jagged: Runs a call with jagged tensors.
    """

    def __init__(
        self,
        package: str,
        schema: str,
        arguments: type[Args],
        reference: Callable[[Args], Result],
        *,
        rearrange: Callable[[Args, Callable[[Args], Result]], Result],
        python_only: str = "str? backend",
        function: type[torch.autograd.Function] | None = None,
        differentiable: int = 0,
        jagged: Callable[[Args], Result] | None = None,
    ) -> None:
        signature, _, returns = schema.rpartition(") -> ")
        self.name, self._package, self._arguments = schema.partition("(")[0], package, arguments
        self._reference: Callable[[Args], Result] = reference
        self._rearrange: Callable[[Args, Callable[[Args], Result]], Result] = rearrange
        self._jagged: Callable[[Args], Result] | None = jagged
        self._function: Any = function
        self._differentiable = differentiable
        self._num_tensors = signature.count("Tensor ") + signature.count("Tensor? ")
        self._num_in_cpp = signature.count(",") + 1

        # jit.trace takes no optional result. As in torch's own ops, a Tensor may then be None.
        library = define(f"{signature}, {python_only}) -> {returns.replace('?', '')}")
        self._python_op: Callable[..., Result] = getattr(_NAMESPACE, self.name).default
        library.impl(self.name, self._kernel(self._autograd), "Autograd")
        library.impl(self.name, self._kernel(self._compute), "CompositeExplicitAutograd")
        trace_reference = self._kernel(self._trace_reference)
        private.register_for_transforms(library, self.name, trace_reference)
        qualified = f"pe_kernels::{self.name}"
        torch.library.register_fake(qualified, self._kernel(self._fake), lib=library)
        self._cpp_ops: dict[str, Callable[..., Result]] = {}  # by backend
        self._eager_cpp_ops: dict[str, Callable[..., Result]] = {}  # the same, by a shorter way
        for prefix, served in _CPP_PREFIXES.items():
            if not libraries.has_op(prefix + schema):
                break
            packet = getattr(_NAMESPACE, prefix + self.name)
            self._cpp_ops |= dict.fromkeys(served, packet.default)
            self._eager_cpp_ops |= dict.fromkeys(served, packet.op)
            torch.library.register_fake(packet.default, self._kernel(self._fake), lib=library)
            library.impl(prefix + self.name, torch.library.fallthrough_kernel, "Autograd")
            private.register_for_transforms(library, prefix + self.name, trace_reference)
        if private.FUNCTIONAL_MODE is not None:
            mode = private.FUNCTIONAL_MODE
            torch.library.register_torch_dispatch(qualified, mode, self._lower, lib=library)

    def run(self, values: tuple[Any, ...]) -> Result:
        """Runs the op on its arguments, as a named tuple or a plain one."""
        # Decoding pays for this at every token, so it calls no other Python function of ours.
        first = values[0]
        if (
            is_compiling()
            or (backend := backends.kernels_for(values[-1], first.device)) is None
            or (has_torch_function_unary(first) and not private.only_sets_the_device())
            or private.has_dispatch_mode()
            or private.has_transform()
            or private.dual_level() >= 0
            or symbols.in_jit_trace()
        ):
            return self.dispatch(self._arguments(*values))
        needs_grad = False
        for x in values[: self._num_tensors]:
            if x is not None:
                if type(x) is not Tensor and type(x) is not Parameter:
                    return self.dispatch(self._arguments(*values))
                needs_grad = needs_grad or x.requires_grad
        if needs_grad := needs_grad and torch.is_grad_enabled():
            for x in values[self._differentiable : self._num_tensors]:
                if x is not None and x.requires_grad:
                    return self.dispatch(self._arguments(*values))
        try:
            result = self._eager_cpp_ops[backend](*values[: self._num_in_cpp])
        except (ValueError, RuntimeError) as error:
            if not _is_refusal(error):
                raise
        else:
            if not needs_grad:
                return result
            call = (self._arguments(*values), result)
            return self._function.apply(call, *values[: self._differentiable])  # type: ignore[no-any-return]
        return self.dispatch(self._arguments(*values))

    def dispatch(self, args: Args) -> Result:
        """The Python op, or what stands for it on jagged tensors, on DTensors and in ONNX."""
        tensors = [x for x in args.named_tensors().values() if x is not None]
        if self._jagged is not None and any(x.layout == torch.jagged for x in tensors):
            return self._jagged(args)
        is_saved = symbols.is_exporting() or symbols.in_jit_trace()
        if (
            is_saved
            and not is_dynamo_compiling()
            and (args.backend == "reference" or symbols.in_onnx())
        ):
            with symbols.reading_sizes():
                return self._trace_reference(args)
        if symbols.is_exporting():
            args = args._replace(backend=None)  # a saved program picks its own where it runs
        if any(modules.is_dtensor(x) for x in tensors):
            from pe_kernels.ops.common import dtensor

            rank = dtensor.coordinates(tensors)
            return dtensor.shard(self._package, self.name, rank, *args)  # type: ignore[no-any-return]
        return self._python_op(*args)

    # The kernels of the Python op

    def _kernel(self, method: Callable[[Args], Result]) -> Callable[..., Result]:
        return lambda *values: method(self._arguments(*values))

    def _fake(self, args: Args) -> Result:
        compile_cache.add_to_key()
        args.check()
        return args.allocate()  # type: ignore[no-any-return]

    def _trace_reference(self, args: Args) -> Result:
        """For whatever must see standard ops: a transform, an exporter, or autograd."""
        compile_cache.add_to_key()
        args.check()
        return self._reference(args)

    def _autograd(self, args: Args) -> Result:
        tensors = [x for x in args.named_tensors().values() if x is not None]
        data = args[: self._differentiable]
        trained = [x for x in tensors if x.requires_grad] if torch.is_grad_enabled() else []
        others = args[self._differentiable : self._num_tensors]
        if any(forward_ad.unpack_dual(x).tangent is not None for x in tensors) or (
            trained and (not data or any(x is not None and x.requires_grad for x in others))
        ):
            return self._trace_reference(args)
        result = self._below_autograd(args)
        return self._function.apply((args, result), *data) if trained else result

    def _below_autograd(self, args: Args) -> Result:
        with torch.ExcludeDispatchKeyGuard(_AUTOGRAD_KEYS):  # type: ignore[attr-defined]
            return self._python_op(*args)

    def _compute(self, args: Args) -> Result:
        """On real tensors."""
        self._check_real(args)
        return self._run(self._backend(args), args)

    def _check_real(self, args: Args) -> None:
        args.check()
        for name, x in args.named_tensors().items():
            if x is not None:
                checks.allocated(name, x)

    def _backend(self, args: Args) -> str:
        return backends.select(args.backend, args[0].device, args.working_dtype)

    def _run(self, backend: str, args: Args) -> Result:
        if backend == "reference":
            with torch.no_grad():
                return _detached(self._reference(args))
        try:
            return self._run_in_cpp(backend, args)
        except RuntimeError as error:
            if _OUT_OF_MEMORY not in str(error):
                raise
            message = str(error)
        # Torch's own error cannot pass the stable ABI. If the result does not fit, this raises it.
        args.allocate()
        raise torch.OutOfMemoryError(message)

    def _run_in_cpp(self, backend: str, args: Args) -> Result:
        return _detached(self._rearrange(args, functools.partial(self._launch, backend)))

    def _launch(self, backend: str, args: Args) -> Result:
        try:
            return self._cpp_ops[backend](*args[: self._num_in_cpp])
        except (ValueError, RuntimeError) as error:
            if _REFUSAL in str(error):
                raise ValueError(str(error).partition(_REFUSAL)[2]) from None
            raise

    def _lower(
        self, mode: Any, op: object, types: object, values: Sequence[object], kwargs: object
    ) -> Result:
        """What a compiler's graph holds in the place of the Python op."""
        args = self._arguments(*values)
        if symbols.in_onnx():
            with mode:
                return self._trace_reference(args)
        if not private.is_for_a_compiler() or (backend := self._backend(args)) == "reference":
            return mode.__torch_dispatch__(op, types, values, kwargs)  # type: ignore[no-any-return]
        with mode:
            args.check()
            return self._run_in_cpp(backend, args)


def _is_refusal(error: Exception) -> bool:
    """Whether a C++ op has given up before it wrote anything, so that the call can be repeated."""
    text = str(error)
    return isinstance(error, NotImplementedError) or _REFUSAL in text or _OUT_OF_MEMORY in text


def _detached(result: Result) -> Result:
    """Autograd forbids writing to a view that an op returns, even one of its own temporary."""
    if isinstance(result, tuple):
        return cast(Result, tuple(map(_detached, result)))
    return cast(Result, None if result is None else result.detach())
