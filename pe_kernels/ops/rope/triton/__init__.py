"""``rope``, ``rope_out`` and ``rope_backward`` on Triton."""

from collections.abc import Sequence

from torch import Tensor

from pe_kernels.core.spec import NONE, parse
from pe_kernels.ops.common.triton.tiling import Rows
from pe_kernels.ops.rope.schema import (
    Gradients,
    Outputs,
    RopeArgs,
    RopeBackwardArgs,
    RopeOutArgs,
    given,
)
from pe_kernels.ops.rope.triton.angles import AngleSource, kernel_seq_dim
from pe_kernels.ops.rope.triton.frequencies import launch_convert
from pe_kernels.ops.rope.triton.norm_tiling import FrequencyGradient, NormTensors, launch_norm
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
    launches, of_frequencies = _launches(forward, tensors, True), outputs[4]
    if of_frequencies is not None and not launches:
        of_frequencies.zero_()
    for n, (group, source) in enumerate(launches):
        gradient = None if of_frequencies is None else FrequencyGradient(of_frequencies, n > 0)
        launch_norm(forward, group, source, False, gradient)
    return outputs


def _forward(args: RopeArgs, outputs: Sequence[Tensor], given_out: bool) -> None:
    tensors = [NormTensors(each, out) for each, out in zip(args.inputs(), outputs, strict=True)]
    for group, source in _launches(args, tensors, args.norm):
        if args.norm:
            launch_norm(args, group, source, given_out)
        else:
            inputs, outs = [x.input.x for x in group], [x.out for x in group if x.out is not None]
            launch_rotate(Rows(args, inputs, outs, given_out=given_out), args.inverse, source)


def _launches(
    args: RopeArgs, tensors: list[NormTensors], by_head: bool
) -> list[tuple[list[NormTensors], AngleSource]]:
    """A kernel has one width, and a rotation one length. Empty tensors are dropped."""
    tensors = [each for each in tensors if each.input.x.numel()]
    if not tensors:
        return []
    learned = (
        None if args.frequencies is None else launch_convert(args.frequencies, parse(args.spec))
    )
    shared = [-1] if args.spec == NONE else [-1, kernel_seq_dim(args, args.q)]
    together = all(tensors[0].input.x.shape[d] == tensors[-1].input.x.shape[d] for d in shared)
    groups = [tensors] if together else [[each] for each in tensors]
    return [(group, AngleSource.of(args, group[0].input.x, learned, by_head)) for group in groups]
