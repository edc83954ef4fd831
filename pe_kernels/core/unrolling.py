"""Functions that are written out field by field, as ``dataclasses`` writes ``__init__``.

Decoding pays for the short route at every token. Looping over a call's fields there, three times,
would add a third to its cost.
"""

from collections.abc import Callable
from typing import Any


def unrolled(parameters: str, expression: str, **names: Any) -> Callable[..., Any]:
    """``lambda parameters: expression``, which sees only ``names``."""
    return eval(f"lambda {parameters}: {expression}", names)  # type: ignore[no-any-return]
