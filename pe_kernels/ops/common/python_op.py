"""Registers an op that is written in Python, with autograd and with all that tracers need."""

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_unary

from pe_kernels.core import backends, checks, private, symbols
from pe_kernels.ops.common import compile_cache
from pe_kernels.ops.common.arguments import Arguments, Signature

Args = TypeVar("Args", bound=Arguments)
Result = TypeVar("Result", bound=Tensor | tuple[Tensor | None, ...] | None)

_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
_AUTOGRAD_KEYS = (
    torch.DispatchKeySet(torch.DispatchKey.AutogradFunctionality)
    .add(torch.DispatchKey.AutogradOther)
    .add(torch.DispatchKey.AutogradNestedTensor)
)

# A library's registrations last as long as it does. Torch's namespace alone holds this one, so a
# second import of the package replaces the first one's.
NAMESPACE: Any = torch.ops.pe_kernels
NAMESPACE.implementations = torch.library.Library("pe_kernels", "IMPL")


def define(schema: str) -> torch.library.Library:
    """Defines an op, unless an earlier import has. Returns the library for its kernels."""
    name, bracket, rest = schema.partition("(")
    if not hasattr(NAMESPACE, name):
        torch.library.define(f"pe_kernels::{name}", bracket + rest, tags=_TAGS)
    library: torch.library.Library = NAMESPACE.implementations
    return library


class Computed(NamedTuple):
    """A finished call, to which an ``autograd.Function`` attaches the gradient."""

    args: Any
    result: Any
    wanted: tuple[str, ...]  # the fields that need a gradient, which are the function's inputs


class PythonOp(Generic[Args, Result]):
    """``pe_kernels::name``. A subclass says how it computes.

    Args:
        name: That of the op.
        arguments: The dataclass of its arguments.
        returns: Its results, as a schema has them.
        package: The op's folder. Its ``dtensor`` has a function of the op's name.
        check: Raises for all that is wrong but the values in a tensor.
        allocate: Gives the op's result, with nothing in it yet.
        reference: The definition, in torch's own ops.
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
        function: type[torch.autograd.Function] | None = None,
        differentiable: Collection[str] = (),
        jagged: Callable[[Args], Result] | None = None,
    ) -> None:
        self.name, self._arguments, self._package = name, arguments, package
        self._check: Callable[[Args], None] = check
        self._allocate: Callable[[Args], Result] = allocate
        self._reference: Callable[[Args], Result] = reference
        self._jagged: Callable[[Args], Result] | None = jagged
        # It runs function.forward, as function.apply would, less the support for torch.func.
        self._attach_gradient: Any = function and super(torch.autograd.Function, function).apply  # type: ignore[misc]
        self._differentiable = frozenset(differentiable)
        self.signature = Signature(arguments, in_cpp=False)
        self._tensors: Callable[[Args], Sequence[Any]] = operator.attrgetter(
            *self.signature.tensor_names
        )
        self._register_python_op(returns)

    def _register_python_op(self, returns: str) -> None:
        qualified = f"pe_kernels::{self.name}"
        # jit.trace takes no optional result. As in torch's own ops, a Tensor may then be None.
        library = define(f"{self.name}({self.signature.text}) -> {returns.replace('?', '')}")
        self._python_op: Callable[..., Result] = getattr(NAMESPACE, self.name).default
        kernel = functools.partial(self._kernel, self.signature)
        library.impl(self.name, kernel(self._autograd), "Autograd")
        library.impl(self.name, kernel(self._compute), "CompositeExplicitAutograd")
        private.register_for_transforms(library, self.name, kernel(self._trace_reference))
        torch.library.register_fake(qualified, kernel(self._fake), lib=library)
        if private.FUNCTIONAL_MODE is not None:
            mode = private.FUNCTIONAL_MODE
            torch.library.register_torch_dispatch(qualified, mode, self._lower, lib=library)

    def _kernel(
        self, signature: Signature, method: Callable[[Args], Result]
    ) -> Callable[..., Result]:
        return lambda *values: method(self._named(signature, values))

    def _named(self, signature: Signature, values: Sequence[Any]) -> Args:
        """Torch passes arguments in order, and leaves out any last ones that have their default."""
        return self._arguments(**dict(zip(signature.names, values, strict=False)))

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

    def _with_gradient(self, args: Args, result: Result, trained: dict[str, Tensor]) -> Result:
        call = Computed(args, result, tuple(trained))
        return self._attach_gradient(call, *trained.values())  # type: ignore[no-any-return]

    # The kernels of the op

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
        raise NotImplementedError

    def _check_real(self, args: Args) -> None:
        self._check(args)
        for name, x in args.tensors().items():
            checks.allocated(name, x)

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
        """What a compiler's graph holds in the place of the op."""
        if symbols.in_onnx():
            with mode:
                return self._trace_reference(self._named(self.signature, values))
        return mode.__torch_dispatch__(op, types, values, kwargs)  # type: ignore[no-any-return]


def is_intercepted(x: Tensor) -> bool:
    """Whether a mode, a transform, forward-mode AD or ``jit.trace`` must see a call on ``x``."""
    return (
        (has_torch_function_unary(x) and not private.only_sets_the_device())
        or private.has_dispatch_mode()
        or private.has_transform()
        or private.dual_level() >= 0
        or symbols.in_jit_trace()
    )
