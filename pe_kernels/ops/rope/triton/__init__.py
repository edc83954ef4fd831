"""``rope``, ``rope_out`` and ``rope_backward`` on Triton."""

from collections.abc import Sequence

from torch import Tensor

from pe_kernels.ops.common.triton.tiling import Rows
from pe_kernels.ops.rope.schema import (
    Gradients,
    Outputs,
    RopeArgs,
    RopeBackwardArgs,
    RopeOutArgs,
    given,
)
from pe_kernels.ops.rope.triton.norm_tiling import NormTensors, launch_norm
from pe_kernels.ops.rope.triton.rotate import launch_rotate


def rope(args: RopeArgs) -> Outputs:
    outputs = args.allocate()
    _forward(args, given(outputs), given_out=False)
    return outputs


def rope_out(args: RopeOutArgs) -> None:
    _forward(args.rope, args.out, given_out=True)


def rope_backward(args: RopeBackwardArgs) -> Gradients:
    outputs, forward = args.allocate(), args.rope
    tensors = [
        NormTensors(each, outputs[n], grad, outputs[2 + n])
        for n, (each, grad) in enumerate(zip(forward.inputs(), args.grads(), strict=True))
    ]
    for each in tensors:
        if each.weight_out is not None and each.input.x.numel() == 0:
            each.weight_out.zero_()
    for group in _group_by_launch(tensors):
        launch_norm(forward, group, given_out=False)
    return outputs


def _forward(args: RopeArgs, outputs: Sequence[Tensor], given_out: bool) -> None:
    tensors = [NormTensors(each, out) for each, out in zip(args.inputs(), outputs, strict=True)]
    for group in _group_by_launch(tensors):
        if args.norm:
            launch_norm(args, group, given_out)
        else:
            inputs, outs = [x.input.x for x in group], [x.out for x in group if x.out is not None]
            launch_rotate(Rows(args, inputs, outs, given_out=given_out), args.inverse)


def _group_by_launch(tensors: list[NormTensors]) -> list[list[NormTensors]]:
    """A kernel takes q and k together if their widths are equal. Empty tensors are dropped."""
    tensors = [each for each in tensors if each.input.x.numel()]
    if len({each.input.x.shape[-1] for each in tensors}) == 1:
        return [tensors]
    return [[each] for each in tensors]
