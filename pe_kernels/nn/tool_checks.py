"""Refuses the tools that would take an ``Embedding`` for a plain lookup, and lose its encoding.

A tool does not announce itself. It is known by an attribute that it reads, and by who reads it.
"""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch.compiler import is_dynamo_compiling

from pe_kernels.core import private, private_compile
from pe_kernels.nn.encoding import Encoding
from pe_kernels.nn.lookup import Lookup

USE_ENCODED = "Use pe.Encoded(nn.Embedding(...), encoding), and apply the tool to its lookup"

_LORA = "peft.tuners.lora.layer"
_OPTIONS = {"padding_idx", "max_norm", "norm_type"}  # that a lookup of torch's is given


def check_rebuilding(embedding: Lookup) -> None:
    """For a read of ``norm_type``, which only code that builds a lookup of its own needs."""
    if _is_plain(embedding):
        return
    tool = _rebuilder(is_dynamo_compiling())
    if tool is not None and not (tool == _LORA and _only_adds(embedding)):
        raise _refusal(tool)


def check_wrapping(embedding: Lookup) -> None:
    """For a read of ``base_layer``, which each layer of PEFT looks for in what it wraps."""
    if is_dynamo_compiling() or _is_plain(embedding):
        return
    reader = next(_callers(is_traced=False))
    if reader.f_code.co_name == "get_base_layer":
        wrapper = reader.f_locals.get("self")
        tool = type(wrapper).__module__
        is_plain_lora = tool == _LORA and not getattr(wrapper, "lora_variant", None)
        if tool.startswith("peft.") and not is_plain_lora:
            raise _refusal(tool)


def _is_plain(embedding: Lookup) -> bool:
    return embedding.encoding is None and embedding.scale == 1 and not embedding._pe_dropout


def _only_adds(embedding: Lookup) -> bool:
    """Then plain LoRA is right: it adds its update, times ``embed_scale``, to our result."""
    if embedding.training and embedding._pe_dropout:
        return False
    encoding = embedding.encoding
    return encoding is None or (isinstance(encoding, Encoding) and encoding._adds_only_its_own())


@private.constant
def _rebuilder(is_traced: bool) -> str | None:
    """The module that asks for a lookup's options by name, unless a method of the lookup does."""
    reader = next(_callers(is_traced), None)
    if reader is None:  # Dynamo began below it. A refusal has it ask again without tracing.
        return "a tool"
    if not _OPTIONS.issubset(reader.f_code.co_names):  # it wants this one, or every attribute
        return None
    if isinstance(reader.f_locals.get("self"), Lookup):
        return None
    return str(reader.f_globals.get("__name__"))


def _callers(is_traced: bool) -> Iterator[Any]:
    """The frames outside this package, innermost first."""
    for frame in private_compile.traced_frames() if is_traced else _frames():
        if not frame.f_globals.get("__name__", "").startswith("pe_kernels."):
            yield frame


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _refusal(tool: str) -> TypeError:
    return TypeError(
        f"{tool} takes a pe.Embedding for a plain lookup, and would leave out its encoding, scale "
        f"or dropout. {USE_ENCODED}"
    )
