"""Calls the registered ops with their arguments by name."""

import torch

from pe_kernels.ops.add.schema import AddArgs
from pe_kernels.ops.embed.schema import EmbedArgs
from pe_kernels.ops.embed_backward.schema import EmbedBackwardArgs
from pe_kernels.ops.embed_sum.schema import EmbedSumArgs, EmbedSumBackwardArgs
from pe_kernels.ops.rope.schema import RopeArgs, RopeBackwardArgs, RopeOutArgs

NAMES = {
    AddArgs: "add",
    EmbedArgs: "embed",
    EmbedBackwardArgs: "embed_backward",
    EmbedSumArgs: "embed_sum",
    EmbedSumBackwardArgs: "embed_sum_backward",
    RopeArgs: "rope",
    RopeOutArgs: "rope_out",
    RopeBackwardArgs: "rope_backward",
}


def rope_args(q, spec, eps=1e-6, **others):
    return RopeArgs(q, spec=spec, eps=eps, **others)


def backward_args(args, q_grad, k_grad=None, wanted=("q",), v_grad=None):
    return args.as_backward(wanted, q_grad=q_grad, k_grad=k_grad, v_grad=v_grad)


def bind(args, prefix=""):
    """The op, and its arguments in order."""
    op = getattr(torch.ops.pe_kernels, prefix + NAMES[type(args)]).default
    return op, tuple(getattr(args, each.name) for each in op._schema.arguments)


def call(args):
    op, values = bind(args)
    return op(*values)


def call_cpp(args):
    """A refusal is a ValueError, on every torch."""
    op, values = bind(args, "_")
    try:
        return op(*values)
    except RuntimeError as error:
        if str(error).startswith("pe_kernels refuses the call: "):
            raise ValueError(str(error)) from None
        raise


def opcheck(args):
    assert set(torch.library.opcheck(*bind(args)).values()) == {"SUCCESS"}
