"""Runs a launch in Triton's interpreter, made to round as a GPU does and spared needless work.

The language is changed only during a launch, so one process can interpret and compile.
"""

import contextlib
import dataclasses
import functools
import threading
from types import SimpleNamespace
from unittest import mock

import numpy
import torch
import triton.language as tl
from triton.runtime import interpreter, jit

from pe_kernels.ops.common.triton.launch import Slot


def _rounding(convert):
    """It truncates to bfloat16, where a GPU rounds to nearest."""

    def rounded(values, source, target, rounding):
        if (source, target) == (tl.float32, tl.bfloat16):
            wide = torch.tensor(values.view("float32"), device="cpu")
            return wide.bfloat16().view(torch.uint16).numpy()
        if (source, target) == (tl.bfloat16, tl.float32):
            return values.view("uint16").astype("uint32") << 16
        return convert(values, source, target, rounding)

    return rounded


def _sine_in_assembly(builder, code, constraints, values, types, is_pure, pack):
    """The one use that our kernels make of inline assembly."""
    function = {"sin.approx.f32 $0, $1;": numpy.sin, "cos.approx.f32 $0, $1;": numpy.cos}[code]
    result = interpreter.TensorHandle(function(values[0].data), tl.float32)
    return SimpleNamespace(get_result=lambda index: result)


class _Language:
    """The interpreter puts its own builtins into the language at every call of a helper, and takes
    only the first call's out again."""

    def __init__(self):
        self.scopes = {}

    def patch(self, function, patch_language=interpreter._patch_lang):
        modules = frozenset(x for x in function.__globals__.values() if x is tl or x is tl.core)
        if modules not in self.scopes:
            self.scopes[modules] = patch_language(function)
        return self

    def restore(self):
        while self.scopes:
            self.scopes.popitem()[1].restore()


def _cached(numpy_type):
    of_scalar = functools.cache(numpy_type)
    return lambda of: of_scalar(of) if type(of) is tl.dtype else numpy_type(of)


# A third of its time goes on deriving the same few types and shapes again, for each value.
_block_fields, _tensor_fields = {}, {}


def _init_block(self, element_ty, shape, init=tl.block_type.__init__):
    key = (element_ty.name, *shape)
    if (fields := _block_fields.get(key)) is None:
        init(self, element_ty, shape)
        fields = _block_fields[key] = vars(self).copy()
    vars(self).update(fields)


def _init_tensor(self, handle, type, init=tl.tensor.__init__):
    if (fields := _tensor_fields.get(type.name)) is None:
        init(self, None, type)
        fields = _tensor_fields[type.name] = vars(self).copy()
    vars(self).update(fields, handle=handle)


_interpreted = functools.cache(interpreter.InterpretedFunction)
_BUILDER = interpreter.interpreter_builder
_ADJUSTMENTS = [
    mock.patch.object(
        jit.JITFunction,
        "__call__",
        lambda self, *args, **more: _interpreted(self.fn)(*args, **more),
    ),
    # As in the real launch.
    mock.patch.object(
        _BUILDER,
        "options",
        dataclasses.replace(_BUILDER.options, debug=True, sanitize_overflow=False),
    ),
    mock.patch.object(type(_BUILDER), "create_inline_asm", _sine_in_assembly),
    mock.patch.object(tl.block_type, "__init__", _init_block),
    mock.patch.object(tl.tensor, "__init__", _init_tensor),
    mock.patch.multiple(  # it would copy tensors to the host and back
        interpreter.GridExecutor,
        _init_args_hst=lambda self, args, kwargs: (args, kwargs),
        _restore_args_dev=lambda *_: None,
    ),
    mock.patch.multiple(
        interpreter,
        _convert_float=_rounding(interpreter._convert_float),
        _patch_lang=_Language().patch,
        _get_np_dtype=_cached(interpreter._get_np_dtype),
    ),
]
_ONE_AT_A_TIME = threading.Lock()


def _typed(planned, value):
    if type(planned) is tuple:
        return tuple(_typed(*pair) for pair in zip(planned, value, strict=True))
    return Slot(value, planned.dtype) if isinstance(planned, Slot) and planned.dtype else value


def run(launch, values):
    """`values` are what Triton's launcher would get: the arguments filled in, and the constants."""
    typed = _typed((*launch.arguments, *launch.constants), values)
    with _ONE_AT_A_TIME, contextlib.ExitStack() as stack:
        for each in _ADJUSTMENTS:
            stack.enter_context(each)
        _interpreted(launch.kernel.fn)[(launch.programs,)](*typed)


def load(launch):
    """In the place of the package's own, for tensors on the CPU."""
    return lambda *values, stream: run(launch, values)
