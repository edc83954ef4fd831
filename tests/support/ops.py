"""Calls the registered ops with their arguments by name."""

import torch

from pe_kernels.ops.add.schema import AddArgs
from pe_kernels.ops.embed.schema import EmbedArgs
from pe_kernels.ops.embed_backward.schema import EmbedBackwardArgs
from pe_kernels.ops.rope.schema import NUM_GRADIENTS, RopeArgs, RopeBackwardArgs, RopeOutArgs

NAMES = {
    AddArgs: "add",
    EmbedArgs: "embed",
    EmbedBackwardArgs: "embed_backward",
    RopeArgs: "rope",
    RopeOutArgs: "rope_out",
    RopeBackwardArgs: "rope_backward",
}
ROTATION = RopeArgs(*[None] * 11, 0, "none", None, 1e-6, 0.0, False, False, False, 0, False, False)


def rope_args(q, spec, **others):
    return ROTATION._replace(q=q, spec=spec, **others)


def backward_args(args, q_grad, k_grad=None, wanted=("q",), v_grad=None):
    mask = [name in wanted for name in RopeArgs._fields[:NUM_GRADIENTS]]
    return RopeBackwardArgs.of(args, [q_grad, k_grad, v_grad], mask)


def python_op(args):
    return getattr(torch.ops.pe_kernels, NAMES[type(args)]).default


def call(args):
    return python_op(args)(*args)


def call_cpp(args):
    """A refusal is a ValueError, on every torch."""
    op = getattr(torch.ops.pe_kernels, f"_{NAMES[type(args)]}").default
    try:
        return op(*args[: len(op._schema.arguments)])
    except RuntimeError as error:
        if str(error).startswith("pe_kernels refuses the call: "):
            raise ValueError(str(error)) from None
        raise


def opcheck(args):
    assert set(torch.library.opcheck(python_op(args), tuple(args)).values()) == {"SUCCESS"}
