"""``rope``, ``rope_out`` and ``rope_backward`` on Triton."""

from collections.abc import Sequence

from torch import Tensor

from pe_kernels.core.spec import NONE, parse
from pe_kernels.ops.common.triton import geometry
from pe_kernels.ops.common.triton.tiling import Rows
from pe_kernels.ops.rope import projection
from pe_kernels.ops.rope.schema import (
    BIAS,
    FREQUENCIES,
    INPUT,
    WEIGHT,
    Gradients,
    Outputs,
    RopeArgs,
    RopeBackwardArgs,
    RopeOutArgs,
    given,
)
from pe_kernels.ops.rope.triton.angles import AngleSource, kernel_seq_dim
from pe_kernels.ops.rope.triton.copy_heads import launch_copy_heads
from pe_kernels.ops.rope.triton.frequencies import launch_convert
from pe_kernels.ops.rope.triton.norm_tiling import FrequencyGradient, NormTensors, launch_norm
from pe_kernels.ops.rope.triton.rotate import launch_rotate


def rope(args: RopeArgs) -> Outputs:
    outputs = args.allocate()
    _forward(args, given(outputs), given_out=False)
    return outputs


def rope_out(args: RopeOutArgs) -> None:
    _forward(args.rope, args.out, given_out=not args.out_is_new)
    for v in projection.values(args.rope):
        launch_copy_heads(v, args.out[2], 0)


def rope_backward(args: RopeBackwardArgs) -> Gradients:
    outputs, forward = args.allocate(), args.rope
    grads, outs = list(args.grads().values()), list(outputs[:WEIGHT])
    if args.key_heads and (whole := outputs[INPUT]) is not None:
        q, k, v = projection.views(forward, whole)
        outs = [q, k]
        launch_copy_heads(args.v_grad, v, 0)
        for out, grad, group in zip((q, k), grads, (projection.group(forward), 0), strict=False):
            if grad is None:
                launch_copy_heads(None, out, group)
    tensors = [
        each._replace(grad=grads[n], weight_out=outputs[WEIGHT + n], bias_out=outputs[BIAS + n])
        for n, each in enumerate(_tensors(forward, outs))
        if grads[n] is not None
    ]
    for each in tensors:
        for total in given((each.weight_out, each.bias_out)) if each.input.x.numel() == 0 else ():
            total.zero_()
    launches, of_frequencies = _launches(forward, tensors, True), outputs[FREQUENCIES]
    if of_frequencies is not None and not launches:
        of_frequencies.zero_()
    for n, (together, source) in enumerate(launches):
        gradient = None if of_frequencies is None else FrequencyGradient(of_frequencies, n > 0)
        launch_norm(forward, together, source, False, gradient)
    return outputs


def _forward(args: RopeArgs, outputs: Sequence[Tensor], given_out: bool) -> None:
    uses_norm_kernel = args.norm or args.key_heads > 0
    for together, source in _launches(args, _tensors(args, outputs), uses_norm_kernel):
        if uses_norm_kernel:
            launch_norm(args, together, source, given_out)
        else:
            inputs, outs = [x.input.x for x in together], given([x.out for x in together])
            launch_rotate(Rows(args, inputs, outs, given_out=given_out), args.inverse, source)


def _tensors(args: RopeArgs, outputs: Sequence[Tensor | None]) -> list[NormTensors]:
    """q and any k, as the kernels see them."""
    inputs, groups = args.inputs(), (0, 0)
    if args.key_heads:
        views = projection.views(args, geometry.with_dense_channels(args.q))
        inputs = [each._replace(x=x) for each, x in zip(inputs, views, strict=False)]
        groups = (projection.group(args), 0)
    return [NormTensors(each, outputs[n], group=groups[n]) for n, each in enumerate(inputs)]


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
