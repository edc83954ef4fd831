"""Gives our objects the names that old pickles hold, and reads the old form of an encoding."""

import functools
import json
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

from pe_kernels.core import private
from pe_kernels.core.spec import Block, Spec


def alias(path: str, value: object) -> None:
    """Has ``pe_kernels.<path>`` import as ``value``, though its module may be gone."""
    module, _, name = f"pe_kernels.{path}".rpartition(".")
    setattr(sys.modules.setdefault(module, module_from_spec(ModuleSpec(module, None))), name, value)


@private.constant
def spec_from_json(encoding: str) -> str:
    """0.1.0 and 0.2.0 wrote an encoding as JSON."""
    return _from_json(encoding)


@functools.lru_cache(maxsize=256)
def _from_json(encoding: str) -> str:
    try:
        fields = dict(json.loads(encoding))
        blocks = tuple(Block(**block) for block in fields.pop("blocks", ()))
        return Spec(blocks=blocks, **fields).text()
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(
            f"encoding must describe an encoding, got {encoding[:200]!r}: {error}"
        ) from None
