"""Torch's CUDA kernels, replaced by its CPU kernels on the same memory.

Each first finishes the work on its stream, and then runs at once. A capture records it instead.
"""

import warnings

import torch
from torch._decomp import decompositions
from torch.utils._pytree import tree_leaves, tree_map

from tests.support import mock_cuda

CPU = torch.device("cpu")
# These launch nothing, or only copy.
KEPT = {"empty", "empty_strided", "resize_", "set_", "is_set_to", "_efficientzerotensor"}
KEPT |= {"_local_scalar_dense", "_fused_sdp_choice", "record_stream"}
MIXES_DEVICES = {"copy_", "_foreach_copy_", "index", "_unsafe_index", "_index_put_impl_"}

_library = torch.library.Library("aten", "IMPL")


def on_the_host(x):
    """For a CUDA tensor, a CPU tensor on its memory, which it does not keep alive."""
    if isinstance(x, torch.device):
        return CPU
    if isinstance(x, torch.Generator) and x.device.type == "cuda":
        return None
    if not (isinstance(x, torch.Tensor) and x.is_cuda):
        return x
    if x.numel() == 0:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=CPU)
    storage = x.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), CPU, storage.nbytes()
    )
    alias = torch.empty(0, dtype=x.dtype, device=CPU)
    alias.set_(memory, x.storage_offset(), x.shape, x.stride())
    torch._C._set_conj(alias, x.is_conj())
    torch._C._set_neg(alias, x.is_neg())
    return alias


def _tensors(values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


def _without_autograd(function):
    def call(*args, **kwargs):
        with (
            torch._C.DisableTorchFunction(),
            torch.no_grad(),
            torch._C._AutoDispatchBelowADInplaceOrView(),
        ):
            return function(*args, **kwargs)

    return call


class Kernel:
    """The CUDA kernel of one op."""

    def __init__(self, op):
        self.op, self.schema, self.name = op, op._schema, op._schema.name.removeprefix("aten::")

    @_without_autograd
    def __call__(self, *args, **kwargs):
        if self.name == "copy_" and _is_a_memcpy(*args[:2]):  # which torch's own code then makes
            return self.op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        given = self.by_name(args, kwargs)
        devices = [x.device for x in _tensors(given) if x.is_cuda or x.dim()]
        if len(set(devices)) > 1 and self.name not in MIXES_DEVICES:
            raise RuntimeError(f"Expected all tensors to be on the same device, got {set(devices)}")
        gpus = [each for each in devices if each.type == "cuda"] or [given.get("device") or "cuda"]
        for gpu in set(gpus) - {gpus[0]}:
            with torch.cuda.device(gpu):
                mock_cuda.finish(torch.cuda.current_stream().cuda_stream)
        with torch.cuda.device(gpus[0]):
            return self.run(given)

    def by_name(self, args, kwargs):
        given = (
            dict(zip((each.name for each in self.schema.arguments), args, strict=False)) | kwargs
        )
        if not torch._C._should_allow_numbers_as_tensors(self.name):
            for each in self.schema.arguments:  # Python has unwrapped a tensor that was a number
                if str(each.type) == "Tensor" and type(x := given.get(each.name)) in (int, float):
                    dtype = torch.float64 if type(x) is float else None
                    given[each.name] = torch.tensor(x, dtype=dtype, device=CPU)
        return given

    def run(self, given):
        stream = torch.cuda.current_stream().cuda_stream
        is_captured = torch.cuda.is_current_stream_capturing()
        aliases = tree_map(on_the_host, given)
        written = [x.name for x in self.schema.arguments if x.alias_info and x.alias_info.is_write]
        compute = _without_autograd(lambda: self.op(**aliases))
        if not is_captured:
            mock_cuda.finish(stream)
        if written and all(each.alias_info for each in self.schema.returns):
            if not is_captured or any(
                x.numel() == 0 for name in written for x in _tensors(given.get(name))
            ):
                compute()  # which resizes an empty `out`
                for name in written:
                    _follow_a_resize(given.get(name), aliases.get(name))
            if is_captured:
                aliases = tree_map(on_the_host, given)
                mock_cuda.enqueue(stream, compute)
            outputs = tuple(given[name] for name in written[: len(self.schema.returns)])
            return outputs[0] if len(outputs) == 1 else outputs or None
        found = compute()  # in a capture too, for the shapes
        result = tree_map(_to_the_device, tuple(found) if isinstance(found, tuple) else found)
        if is_captured:
            places = [on_the_host(x) for x in _tensors(result)]
            replay = lambda: torch._foreach_copy_(places, _tensors(compute()))  # noqa: E731
            mock_cuda.enqueue(stream, _without_autograd(replay))
        return result


def _is_a_memcpy(to, source):
    return (
        isinstance(source, torch.Tensor)
        and (to.dtype, to.shape) == (source.dtype, source.shape)
        and all(x.is_contiguous() and not (x.is_conj() or x.is_neg()) for x in (to, source))
    )


def _follow_a_resize(x, alias):
    if isinstance(x, torch.Tensor) and x.is_cuda and x.shape != alias.shape:
        on_the_host(x.resize_(alias.shape)).copy_(alias)


def _to_the_device(y):
    if not isinstance(y, torch.Tensor):
        return y
    moved = torch.empty_strided(y.shape, y.stride(), dtype=y.dtype, device="cuda")
    on_the_host(moved).copy_(y)
    return moved


def _rms_norm(x, shape, weight=None, eps=None):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    square = wide.square().mean(tuple(range(-len(shape), 0)), keepdim=True)
    factor = (square + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (wide * factor * (1 if weight is None else weight)).to(x.dtype), factor


def replace_kernels():
    has_kernel, kernels = torch._C._dispatch_has_kernel_for_dispatch_key, {}
    for qualified in torch._C._dispatch_get_all_op_names():
        name, _, overload = qualified.removeprefix("aten::").partition(".")
        if not qualified.startswith("aten::") or name in KEPT:
            continue
        runs_on_a_cpu = any(has_kernel(qualified, x) for x in ("CPU", "CompositeExplicitAutograd"))
        if qualified == "aten::copy_" or (has_kernel(qualified, "CUDA") and runs_on_a_cpu):
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            if not op.is_view:
                kernels[op] = Kernel(op)
    # These have no CPU kernel.
    kernels[torch.ops.aten._fused_rms_norm.default] = _rms_norm
    kernels[torch.ops.aten._fused_rms_norm_backward.default] = (
        decompositions._fused_rms_norm_backward
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for op, kernel in kernels.items():
            _library.impl(op, kernel, "CUDA")
    torch.backends.cudnn.enabled = False
    for kind in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{kind}_sdp")(False)
