"""`norm_rotate` with the rest of torch, beside the few lines of ordinary torch that it replaces."""

import io

import pytest
import torch
from torch import func
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import pe_kernels as pe
from tests.support import ops
from tests.support.plain_recipes import rotate_half

ROPE = pe.Rotary(8, layout="half")
BACKWARD = torch.ops.pe_kernels.rope_backward.default


def ours(q, k, q_weight, k_weight, offset=3):
    return pe.norm_rotate(q, k, ROPE, q_weight, k_weight, offset=offset, seq_dim=2)


def plain(q, k, q_weight, k_weight, offset=3):
    positions = torch.arange(q.shape[2], device=q.device) + offset
    return tuple(
        rotate_half(functional.rms_norm(x.double(), [8], eps=1e-6) * w, positions).to(x.dtype)
        for x, w in ((q, q_weight), (k, k_weight))
    )


def inputs(device="cpu", length=3, batch=2, dtype=torch.float32):
    q, k = (torch.randn(batch, length, heads, 8).transpose(1, 2) for heads in (2, 1))
    return [x.to(device, dtype).requires_grad_() for x in (q, k, torch.randn(8), torch.randn(8))]


def loss(outputs):
    return sum(y.sin().sum() for y in outputs)


def with_gradients(function, leaves, *more):
    outputs = function(*leaves, *more)
    return [*outputs, *torch.autograd.grad(loss(outputs), leaves)]


@pytest.mark.parametrize("across_heads", [False, True])
def test_gradcheck(across_heads):
    rope = pe.Rotary(4, layout="interleaved", start=1, gain=1.2)

    def function(q, k, q_weight, k_weight):
        options = {"across_heads": across_heads, "weight_offset": 1.0, "offset": 9, "seq_dim": 1}
        return pe.norm_rotate(q, k, rope, q_weight, k_weight, **options)

    shapes = [(1, 2, 2, 6), (1, 2, 1, 6), (12,), (6,)]
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert gradcheck(function, leaves, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, leaves, check_fwd_over_rev=True, check_batched_grad=True)


def test_gradcheck_of_positions():
    x, positions = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in [(3, 8), 3])
    assert gradcheck(lambda x, p: pe.norm_rotate(x, None, ROPE, positions=p), (x, positions))


def test_second_derivatives(device):
    leaves = inputs(device)

    def second(function):
        first = torch.autograd.grad(loss(function(*leaves)), leaves, create_graph=True)
        return torch.autograd.grad(loss(first), leaves)

    assert_close(second(ours), second(plain), rtol=1e-4, atol=1e-4)


class Backwards(TorchDispatchMode):
    """Notes the shapes of what each backward op returns."""

    shapes = ()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op is BACKWARD:
            self.shapes += ([x.shape for x in result if x is not None],)
        return result


@pytest.mark.parametrize("trained", ["1111", "1100", "0011", "0100", "0001", "1001"])
@pytest.mark.parametrize("used", [(0, 1), (0,), (1,)], ids=str)
def test_frozen_inputs_and_unused_outputs_cost_no_work(device, trained, used):
    given = inputs(device, batch=1)
    given = [x.detach().requires_grad_(flag == "1") for x, flag in zip(given, trained, strict=True)]
    wanted = [x for n, x in enumerate(given) if n % 2 in used and x.requires_grad]
    outputs = ours(*given)
    assert [y.requires_grad for y in outputs] == ["1" in trained[n::2] for n in (0, 1)]
    if wanted:
        with Backwards() as watcher:
            loss(outputs[n] for n in used).backward()
        assert watcher.shapes == ([x.shape for x in wanted],)
        expected = torch.autograd.grad(loss(plain(*given)[n] for n in used), wanted)
        assert_close([x.grad for x in wanted], list(expected))
    assert sum(x.grad is not None for x in given) == len(wanted)


def test_changing_q_before_backward_is_an_error():
    q, *rest = inputs()
    q = q * 2
    outputs = ours(q, *rest)
    q += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss(outputs).backward()


@pytest.mark.parametrize("op", ["forward", "backward"])
@pytest.mark.slow_on("triton", "cuda")
def test_opcheck(device, op):
    q, k, _, k_weight = inputs(device, batch=1)
    data = {
        "k": k,
        "q_weight": torch.randn(2, 8, device=device).requires_grad_(),
        "k_weight": k_weight,
    }
    place = {"positions": torch.rand(3, device=device), "offset": 5, "seq_dim": 2}
    norm = {"norm": True, "eps": 1e-5, "weight_offset": 1.0, "across_heads": True}
    args = ops.rope_args(q, ROPE._spec, **data, **place, **norm)
    if op == "backward":
        args = ops.backward_args(
            args, torch.randn_like(q), torch.randn_like(k), ["q", "k", "q_weight", "k_weight"]
        )
    ops.opcheck(args)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.slow_on("triton", "cuda")
def test_inductor(device, dynamic):
    torch.compiler.reset()
    leaves, compiled = inputs(device), torch.compile(ours, fullgraph=True, dynamic=dynamic)
    assert all(map(torch.equal, with_gradients(compiled, leaves), with_gradients(ours, leaves)))


def test_new_lengths_and_offsets_make_at_most_three_graphs():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(ours, fullgraph=True, backend=counter)
    for n in range(12):
        leaves = inputs(length=n + 1)
        assert_close(with_gradients(compiled, leaves, 7 * n), with_gradients(plain, leaves, 7 * n))
    assert counter.frame_count <= 3


class Module(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.randn(8) for _ in range(2))

    def forward(self, q, k):
        return ours(q, k, *self.weights)


@pytest.mark.parametrize("how", ["strict", "non-strict", "reference"])
def test_export(how):
    module, file = Module(), io.BytesIO()
    shapes = [{0: torch.export.Dim("batch"), 2: torch.export.Dim("length")}] * 2
    example = tuple(x.detach().contiguous() for x in inputs()[:2])
    with pe.use_backend("reference" if how == "reference" else "auto"):
        program = torch.export.export(
            module, example, dynamic_shapes=shapes, strict=how == "strict"
        )
    assert ("pe_kernels" in str(program.graph)) == (how != "reference")
    torch.export.save(program, file)
    file.seek(0)
    loaded = torch.export.load(file).module()
    leaves = [x.detach().contiguous().requires_grad_() for x in inputs(length=7, batch=3)[:2]]
    assert_close(with_gradients(loaded, leaves), with_gradients(plain, leaves, *module.weights))


TRANSFORMS = {
    "vmap": lambda f, *x: func.vmap(f, (0, None, None, 0))(
        torch.stack((x[0], -x[0])), x[1], x[2], torch.stack((x[3], 2 * x[3]))
    ),
    "grad": lambda f, *x: func.grad(lambda *x: loss(f(*x)), (0, 1, 2, 3))(*x),
    "jvp": lambda f, *x: func.jvp(f, x, tuple(each.cos() for each in x)),
    "hessian": lambda f, *x: func.hessian(lambda *x: loss(f(*x)), 2)(*x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    given = [x.detach().contiguous() for x in inputs()]
    assert_close(TRANSFORMS[name](ours, *given), TRANSFORMS[name](plain, *given))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.slow_on("triton")
def test_checkpointing(device, reentrant):
    leaves = inputs(device, batch=1)
    loss(checkpoint(ours, *leaves, use_reentrant=reentrant)).backward()
    assert_close([x.grad for x in leaves], with_gradients(plain, leaves)[2:])


def test_autocast_with_float32_weights(device):
    leaves = inputs(device, batch=1, dtype=torch.bfloat16)[:2] + inputs(device)[2:]
    expected = with_gradients(ours, leaves)
    with torch.autocast(device.type, torch.bfloat16):
        found = with_gradients(ours, leaves)
    assert [x.dtype for x in found] == [torch.bfloat16] * 4 + [torch.float32] * 2
    assert all(map(torch.equal, found, expected))


def test_inference_mode_and_meta():
    with torch.inference_mode():
        given = [x.detach() for x in inputs()]
        assert_close(ours(*given), plain(*given))
    found = with_gradients(ours, leaves := inputs("meta"))
    assert [x.shape for x in found[2:]] == [x.shape for x in leaves] and found[0].is_meta


def test_a_float64_weight_is_computed_in_float64():
    q, weight = torch.ones(1, 8), torch.ones(8, dtype=torch.float64, requires_grad=True)
    pe.norm_rotate(q, None, None, weight).sum().backward()
    assert weight.grad.tolist() == pytest.approx([(1 + 1e-6) ** -0.5] * 8, rel=1e-15)
