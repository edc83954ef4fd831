"""Triton's interpreter, made to round as a GPU does, and spared work that has no effect."""

import contextlib
import dataclasses
import functools
from unittest import mock

import torch
import triton.language as tl
from triton.runtime import interpreter


def _rounding(convert):
    """It truncates to bfloat16, where a GPU rounds to nearest."""

    def rounded(values, source, target, rounding):
        if (source, target) == (tl.float32, tl.bfloat16):
            return torch.tensor(values.view("float32")).bfloat16().view(torch.uint16).numpy()
        if (source, target) == (tl.bfloat16, tl.float32):
            return values.view("uint16").astype("uint32") << 16
        return convert(values, source, target, rounding)

    return rounded


def _once_a_launch(patch_language):
    """It puts its own builtins into the language again at every call of a helper."""
    patched = set()

    def patch(function):
        modules = frozenset(x for x in function.__globals__.values() if x is tl or x is tl.core)
        if modules in patched:
            return None
        scope = patch_language(function)
        patched.add(modules)
        restore = scope.restore  # which only the launch calls, as it ends
        scope.restore = lambda: (patched.clear(), restore())
        return scope

    return patch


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


@contextlib.contextmanager
def adjusted():
    builder = interpreter.interpreter_builder
    # As in the real launch. The interpreter would compute the check, and then drop its result.
    options = dataclasses.replace(builder.options, sanitize_overflow=False)
    with (
        mock.patch.object(builder, "options", options),
        mock.patch.object(tl.block_type, "__init__", _init_block),
        mock.patch.object(tl.tensor, "__init__", _init_tensor),
        mock.patch.multiple(
            interpreter,
            _convert_float=_rounding(interpreter._convert_float),
            _patch_lang=_once_a_launch(interpreter._patch_lang),
            _get_np_dtype=_cached(interpreter._get_np_dtype),
        ),
    ):
        yield
