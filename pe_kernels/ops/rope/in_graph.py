"""``joined.run`` under ``torch.compile``. It has its own file because it imports the compiler."""

from typing import Any

import torch
from torch import Tensor

from pe_kernels.core import private
from pe_kernels.ops.rope import joined
from pe_kernels.ops.rope.schema import RopeArgs


# Dynamo records one call, which AOTAutograd then traces through, with its gradient.
@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def run(*calls: dict[str, Any]) -> tuple[Tensor, ...]:
    return joined.run([RopeArgs(**fields) for fields in calls])


private.mark_cacheable(run)
