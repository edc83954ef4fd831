"""Registers an op with torch, and chooses the route of each call.

Every op exists twice. ``pe_kernels::_name`` is in C++: it allocates and launches, for tensors of up
to four dims, and has no autograd. Its twin ``_triton_name`` launches Triton's kernels.
``pe_kernels::name`` is registered here. It takes any rank and dtype, has autograd, and picks the
backend.

An eager call on plain tensors goes straight to the C++ op, if it fits that. Any other call goes to
the Python op. Exported programs keep the Python op. ``torch.compile`` and AOTInductor trace through
it, so their graphs hold the C++ op.
"""

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar, cast

import torch
from torch import Tensor, float64
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Parameter
from torch.overrides import has_torch_function_unary

from pe_kernels.core import backends, checks, libraries, private, symbols
from pe_kernels.ops.common import compile_cache
from pe_kernels.ops.common.arguments import Arguments, Signature

Args = TypeVar("Args", bound=Arguments)
Result = TypeVar("Result", bound=Tensor | tuple[Tensor | None, ...] | None)

# An error of csrc/torch arrives with a type that depends on the torch. These words tell its own.
_OUT_OF_MEMORY, _REFUSAL = "out of memory", "pe_kernels refuses the call: "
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


def define(schema: str) -> torch.library.Library:
    """Defines an op, unless an earlier import has. Returns the library for its kernels."""
    name, bracket, rest = schema.partition("(")
    if not hasattr(_NAMESPACE, name):
        torch.library.define(f"pe_kernels::{name}", bracket + rest, tags=_TAGS)
    library: torch.library.Library = _NAMESPACE.implementations
    return library


class Computed(NamedTuple):
    """A finished call, to which an ``autograd.Function`` attaches the gradient."""

    args: Any
    result: Any
    wanted: tuple[str, ...]  # the fields that need a gradient, which are the function's inputs


class Op(Generic[Args, Result]):
    """An op, registered with torch.

    Args:
        name: That of the Python op.
        arguments: The dataclass of its arguments.
        returns: The results of the C++ op, as a schema has them.
        package: The op's folder. Its ``dtensor`` has a function of the op's name.
        check: Raises for all that is wrong but the values in a tensor.
        allocate: Gives the op's result, with nothing in it yet.
        reference: The definition, in torch's own ops.
        rearrange: Brings checked arguments to the form that the C++ op takes, and calls it.
        function: Takes a ``Computed``, and then the tensors that need a gradient.
        differentiable: The fields that ``function`` serves. The reference serves any other.
        jagged: Runs a call with jagged tensors.
    """

    def __init__(
        self,
        name: str,
        arguments: type[Args],
        returns: str,
        *,
        package: str,
        check: Callable[[Args], None],
        allocate: Callable[[Args], Result],
        reference: Callable[[Args], Result],
        rearrange: Callable[[Args, Callable[[Args], Result]], Result],
        function: type[torch.autograd.Function] | None = None,
        differentiable: Collection[str] = (),
        jagged: Callable[[Args], Result] | None = None,
    ) -> None:
        self.name, self._arguments, self._package = name, arguments, package
        self._check: Callable[[Args], None] = check
        self._allocate: Callable[[Args], Result] = allocate
        self._reference: Callable[[Args], Result] = reference
        self._rearrange: Callable[[Args, Callable[[Args], Result]], Result] = rearrange
        self._jagged: Callable[[Args], Result] | None = jagged
        # It runs function.forward, as function.apply would, less the support for torch.func.
        self._attach_gradient: Any = function and super(torch.autograd.Function, function).apply  # type: ignore[misc]
        self._differentiable = frozenset(differentiable)
        self.signature = Signature(arguments, in_cpp=False)
        self._tensors = operator.attrgetter(*self.signature.tensor_names)
        self._register_python_op(returns)
        self._register_cpp_ops(returns)

    def _register_python_op(self, returns: str) -> None:
        qualified = f"pe_kernels::{self.name}"
        # jit.trace takes no optional result. As in torch's own ops, a Tensor may then be None.
        library = define(f"{self.name}({self.signature.text}) -> {returns.replace('?', '')}")
        self._python_op: Callable[..., Result] = getattr(_NAMESPACE, self.name).default
        kernel = functools.partial(self._kernel, self.signature)
        library.impl(self.name, kernel(self._autograd), "Autograd")
        library.impl(self.name, kernel(self._compute), "CompositeExplicitAutograd")
        private.register_for_transforms(library, self.name, kernel(self._trace_reference))
        torch.library.register_fake(qualified, kernel(self._fake), lib=library)
        if private.FUNCTIONAL_MODE is not None:
            mode = private.FUNCTIONAL_MODE
            torch.library.register_torch_dispatch(qualified, mode, self._lower, lib=library)

    def _register_cpp_ops(self, returns: str) -> None:
        """The library has defined them. This adds what tracing them takes."""
        signature, library = Signature(self._arguments, in_cpp=True), _NAMESPACE.implementations
        kernel = functools.partial(self._kernel, signature)
        self._cpp_values = operator.attrgetter(*signature.names)
        self._cpp_ops: dict[str, Callable[..., Result]] = {}  # by backend
        self._eager_cpp_ops: dict[str, Callable[..., Result]] = {}  # the same, for plain tensors
        for prefix, served in _CPP_PREFIXES.items():
            name = prefix + self.name
            if not libraries.has_op(f"{name}({signature.text}) -> {returns}"):
                return
            op = getattr(_NAMESPACE, name).default
            self._cpp_ops |= dict.fromkeys(served, op)
            self._eager_cpp_ops |= dict.fromkeys(served, private.for_plain_tensors(op))
            torch.library.register_fake(op, kernel(self._fake), lib=library)
            library.impl(name, torch.library.fallthrough_kernel, "Autograd")
            private.register_for_transforms(library, name, kernel(self._trace_reference))

    def _kernel(
        self, signature: Signature, method: Callable[[Args], Result]
    ) -> Callable[..., Result]:
        return lambda *values: method(self._named(signature, values))

    def _named(self, signature: Signature, values: Sequence[Any]) -> Args:
        """Torch passes arguments in order, and leaves out any last ones that have their default."""
        return self._arguments(**dict(zip(signature.names, values, strict=False)))

    # The routes of a call

    def run(self, args: Args) -> Result:
        """Runs the op by the shortest route that serves the call."""
        if is_compiling():
            return self.dispatch(args)
        tensors = self._tensors(args)
        first = tensors[0]  # the main input: q, x or ids
        backend = backends.kernels_for(args.backend, first.device)
        if backend is None or _is_intercepted(first):
            return self.dispatch(args)
        requires_grad = has_float64 = False
        for x in tensors:
            if x is not None:
                if type(x) is not Tensor and type(x) is not Parameter:
                    return self.dispatch(args)
                requires_grad = requires_grad or x.requires_grad
                has_float64 = has_float64 or x.dtype is float64
        trained = args.trained_tensors() if requires_grad else None
        if trained and not self._differentiable.issuperset(trained):
            return self.dispatch(args)
        if args.fits_cpp_op() and not (has_float64 and args.working_dtype is float64):
            result = self._launch(backend, args)
        else:
            result = self._below_autograd(args)
        return self._with_gradient(args, result, trained) if trained else result

    def dispatch(self, args: Args) -> Result:
        """The Python op, or what stands for it on jagged tensors, on DTensors and in ONNX."""
        tensors = list(args.tensors().values())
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
            args = args.replace(backend=None)  # a saved program picks its own where it runs
        if any(private.is_dtensor(x) for x in tensors):
            from pe_kernels.ops.common import dtensor

            return dtensor.run_rule(self._package, self.name, args)  # type: ignore[no-any-return]
        return self.call_python_op(args)

    def call_python_op(self, args: Args) -> Result:
        return self._python_op(*[getattr(args, name) for name in self.signature.names])

    def _launch(self, backend: str, args: Args) -> Result:
        """Calls the C++ op on real tensors."""
        try:
            return self._eager_cpp_ops[backend](*self._cpp_values(args))
        except (ValueError, RuntimeError) as error:
            failure = error
        self._explain(failure, args)

    def _explain(self, failure: Exception, args: Args) -> NoReturn:
        """Raises the error that a user should see for one of the C++ op."""
        self._check_real(args)
        text = str(failure)
        if _REFUSAL in text:
            raise ValueError(text.partition(_REFUSAL)[2])
        if _OUT_OF_MEMORY in text:
            self._allocate(args)  # raises torch's own error, which cannot pass the stable ABI
            raise torch.OutOfMemoryError(text)
        raise failure

    def _with_gradient(self, args: Args, result: Result, trained: dict[str, Tensor]) -> Result:
        call = Computed(args, result, tuple(trained))
        return self._attach_gradient(call, *trained.values())  # type: ignore[no-any-return]

    # The kernels of the Python op

    def _autograd(self, args: Args) -> Result:
        trained, tensors = args.trained_tensors(), args.tensors().values()
        has_tangent = any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)
        if has_tangent or not self._differentiable.issuperset(trained):
            return self._trace_reference(args)
        result = self._below_autograd(args)
        if not trained:
            return result
        args.backend = args.backend or backends.state.choice  # backward may run on another thread
        return self._with_gradient(args, result, trained)

    def _below_autograd(self, args: Args) -> Result:
        with torch.ExcludeDispatchKeyGuard(_AUTOGRAD_KEYS):  # type: ignore[attr-defined]
            return self.call_python_op(args)

    def _compute(self, args: Args) -> Result:
        """On real tensors."""
        self._check_real(args)
        return self._compute_on(self._backend(args), args)

    def _compute_on(self, backend: str, args: Args) -> Result:
        if backend == "reference":
            with torch.no_grad():
                return _detached(self._reference(args))
        return _detached(self._rearrange(args, functools.partial(self._launch, backend)))

    def _check_real(self, args: Args) -> None:
        self._check(args)
        for name, x in args.tensors().items():
            checks.allocated(name, x)

    def _backend(self, args: Args) -> str:
        return backends.select(args.backend, self._tensors(args)[0].device, args.working_dtype)

    def _fake(self, args: Args) -> Result:
        compile_cache.add_to_key()
        self._check(args)
        return self._allocate(args)

    def _trace_reference(self, args: Args) -> Result:
        """For whatever must see standard ops: a transform, an exporter, or autograd."""
        compile_cache.add_to_key()
        self._check(args)
        return self._reference(args)

    def _lower(
        self, mode: Any, op: object, types: object, values: Sequence[object], kwargs: object
    ) -> Result:
        """What a compiler's graph holds in the place of the Python op."""
        args = self._named(self.signature, values)
        if symbols.in_onnx():
            with mode:
                return self._trace_reference(args)
        if not private.is_for_a_compiler() or (backend := self._backend(args)) == "reference":
            return mode.__torch_dispatch__(op, types, values, kwargs)  # type: ignore[no-any-return]
        cpp_op = self._cpp_ops[backend]
        with mode:
            self._check(args)
            return _detached(self._rearrange(args, lambda each: cpp_op(*self._cpp_values(each))))


def _is_intercepted(x: Tensor) -> bool:
    """Whether a mode, a transform, forward-mode AD or ``jit.trace`` must see a call on ``x``."""
    return (
        (has_torch_function_unary(x) and not private.only_sets_the_device())
        or private.has_dispatch_mode()
        or private.has_transform()
        or private.dual_level() >= 0
        or symbols.in_jit_trace()
    )


def _detached(result: Result) -> Result:
    """Autograd forbids writing to a view that an op returns, even one of its own temporary."""
    if isinstance(result, tuple):
        return cast(Result, tuple(map(_detached, result)))
    return cast(Result, None if result is None else result.detach())
