"""Which ops a piece of code runs."""

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from pe_kernels.ops.rope.op import ROPE


class Ops(TorchDispatchMode):
    """Records their names. A rotation with a norm is "normed rope"."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []
        self.views = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.replace("rope_out", "rope")
        has_norm = name == "rope" and args[ROPE.signature.names.index("norm")]
        self.names.append("normed rope" if has_norm else name)
        self.views += func.is_view or name == "_unsafe_view"
        return func(*args, **(kwargs or {}))
