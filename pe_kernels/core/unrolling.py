"""Functions that are written out field by field, as ``dataclasses`` writes ``__init__``.

Decoding pays for the short route at every token. Looping over a call's fields there would add a
third to its cost.
"""

from collections.abc import Callable, Sequence
from typing import Any


def unrolled(
    parameters: str, expression: str, fields: Sequence[str] = (), **names: Any
) -> Callable[..., Any]:
    """A function of ``parameters`` that returns ``expression``.

    That sees ``names``, and the parameter ``call`` unpacked into ``fields``, if those are given.
    """
    unpacking = f"{', '.join(fields)}, = call[:]" if fields else "pass"
    exec(f"def unrolled({parameters}):\n    {unpacking}\n    return {expression}", names)
    # Left among its own globals, it would be a cycle that only a full collection frees.
    return names.pop("unrolled")  # type: ignore[no-any-return]
