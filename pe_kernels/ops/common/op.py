"""Joins a Python op to its C++ op, and chooses the route of each call.

Every op with a kernel exists twice. ``pe_kernels::_name`` is in C++: it allocates and launches, for
up to four dims, and has no autograd. Its twin ``_triton_name`` launches Triton's kernels.
``pe_kernels::name`` is in Python. It takes any rank and dtype, has autograd, and picks the backend.

An eager call on plain tensors goes straight to the C++ op, if it fits that. Any other call goes to
the Python op. Exported programs keep the Python op. ``torch.compile`` and AOTInductor trace through
it, so their graphs hold the C++ op.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, float64
from torch.compiler import is_compiling
from torch.nn import Parameter

from pe_kernels.core import backends, libraries, private, symbols
from pe_kernels.ops.common.arguments import Signature
from pe_kernels.ops.common.python_op import NAMESPACE, Args, PythonOp, Result, is_intercepted

# An error of csrc/torch arrives with a type that depends on the torch. These words tell its own.
_OUT_OF_MEMORY, _REFUSAL = "out of memory", "pe_kernels refuses the call: "
_CPP_PREFIXES = {"_": ("cpp", "cuda"), "_triton_": ("triton",)}  # and the backends of such ops


class Op(PythonOp[Args, Result]):
    """``rearrange`` brings checked arguments to the form that the C++ op takes, and calls it."""

    def __init__(
        self,
        name: str,
        arguments: type[Args],
        returns: str,
        *,
        rearrange: Callable[[Args, Callable[[Args], Result]], Result],
        **options: Any,
    ) -> None:
        super().__init__(name, arguments, returns, **options)
        self._rearrange: Callable[[Args, Callable[[Args], Result]], Result] = rearrange
        self._register_cpp_ops(returns)

    def _register_cpp_ops(self, returns: str) -> None:
        """The library has defined them. This adds what tracing them takes."""
        signature, library = Signature(self._arguments, in_cpp=True), NAMESPACE.implementations
        kernel = functools.partial(self._kernel, signature)
        self._cpp_values = operator.attrgetter(*signature.names)
        self._cpp_ops: dict[str, Callable[..., Result]] = {}  # by backend
        self._eager_cpp_ops: dict[str, Callable[..., Result]] = {}  # the same, for plain tensors
        for prefix, served in _CPP_PREFIXES.items():
            name = prefix + self.name
            if not libraries.has_op(f"{name}({signature.text}) -> {returns}"):
                return
            op = getattr(NAMESPACE, name).default
            self._cpp_ops |= dict.fromkeys(served, op)
            self._eager_cpp_ops |= dict.fromkeys(served, private.for_plain_tensors(op))
            torch.library.register_fake(op, kernel(self._fake), lib=library)
            library.impl(name, torch.library.fallthrough_kernel, "Autograd")
            private.register_for_transforms(library, name, kernel(self._trace_reference))

    def run(self, args: Args) -> Result:
        """Runs the op by the shortest route that serves the call."""
        if is_compiling():
            return self.dispatch(args)
        tensors = self._tensors(args)
        first = tensors[0]  # the main input: q, x or ids
        backend = backends.kernels_for(args.backend, first.device)
        if backend is None or is_intercepted(first):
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

    def _compute(self, args: Args) -> Result:
        self._check_real(args)
        return self._compute_on(self._backend(args), args)

    def _compute_on(self, backend: str, args: Args) -> Result:
        if backend == "reference":
            with torch.no_grad():
                return _detached(self._reference(args))
        return _detached(self._rearrange(args, functools.partial(self._launch, backend)))

    def _backend(self, args: Args) -> str:
        return backends.select(args.backend, self._tensors(args)[0].device, args.working_dtype)

    def _lower(
        self, mode: Any, op: object, types: object, values: Sequence[object], kwargs: object
    ) -> Result:
        args = self._named(self.signature, values)
        is_compiled = private.is_for_a_compiler() and not symbols.in_onnx()
        if not is_compiled or (backend := self._backend(args)) == "reference":
            return super()._lower(mode, op, types, values, kwargs)
        cpp_op = self._cpp_ops[backend]
        with mode:
            self._check(args)
            return _detached(self._rearrange(args, lambda each: cpp_op(*self._cpp_values(each))))


def _detached(result: Result) -> Result:
    """Autograd forbids writing to a view that an op returns, even one of its own temporary."""
    if isinstance(result, tuple):
        return cast(Result, tuple(map(_detached, result)))
    return cast(Result, None if result is None else result.detach())
