"""`split_qkv` and joined streams with the rest of torch, beside the code that they replace."""

import io
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch import func
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code
from torch.autograd import gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import pe_kernels as pe
from tests.ops.test_norm_rotate import loss, with_gradients
from tests.ops.test_overhead import entered
from tests.support import backends, ops, torchscript
from tests.support.plain_recipes import rotate_half
from tests.support.split_cases import parts

ROPE, HEADS, WIDTH = pe.Rotary(8, layout="half"), (4, 2), 8
FUSED = (HEADS[0] + 2 * HEADS[1]) * WIDTH


def layer_norm(x, weight, bias=None):
    y = functional.layer_norm(x.double(), [WIDTH], eps=1e-6) * weight
    return y if bias is None else y + bias


def rotated(x, like, offset):
    positions = torch.arange(x.shape[1], device=x.device) + offset
    return rotate_half(x.double(), positions[:, None]).to(like.dtype)


def our_rotation(qkv, offset=3):
    return pe.split_qkv(qkv, ROPE, heads=HEADS, offset=offset)


def plain_rotation(qkv, offset=3):
    q, k, v = parts(qkv, HEADS, False)
    return rotated(q, q, offset), rotated(k, k, offset), v


def our_groups(qkv, q_weight, k_weight, q_bias, offset=3):
    options = {"norm": "layer", "grouped": True, "q_bias": q_bias, "offset": offset}
    return pe.split_qkv(qkv, ROPE, q_weight, k_weight, heads=HEADS, **options)


def plain_groups(qkv, q_weight, k_weight, q_bias, offset=3):
    q, k, v = parts(qkv, HEADS, True)
    q, k = layer_norm(q, q_weight, q_bias), layer_norm(k, k_weight)
    return rotated(q, v, offset), rotated(k, v, offset), v


def our_projections(text, image, text_weight, image_weight, offset=3):
    weights = [text_weight, image_weight]
    return pe.split_qkv([text, image], ROPE, weights, heads=HEADS, norm="layer", offset=offset)


def plain_projections(text, image, text_weight, image_weight, offset=3):
    qs, ks, vs = zip(parts(text, HEADS, False), parts(image, HEADS, False), strict=True)
    q = torch.cat([layer_norm(qs[0], text_weight), layer_norm(qs[1], image_weight)], 1)
    k = layer_norm(torch.cat(ks, 1), 1.0)
    return rotated(q, text, offset), rotated(k, text, offset), torch.cat(vs, 1)


def our_streams(q0, q1, k0, k1, weight0, weight1, offset=3):
    options = {"norm": "layer", "offset": offset, "seq_dim": 1}
    return pe.norm_rotate([q0, q1], [k0, k1], ROPE, [weight0, weight1], **options)


def plain_streams(q0, q1, k0, k1, weight0, weight1, offset=3):
    q = torch.cat([layer_norm(q0, weight0), layer_norm(q1, weight1)], 1)
    k = layer_norm(torch.cat((k0, k1), 1), 1.0)
    return rotated(q, q0, offset), rotated(k, q0, offset)


class Form(NamedTuple):
    ours: Callable
    plain: Callable
    data: list  # of each input with tokens: its stream, and its dims after the sequence
    weights: int

    def inputs(self, device="cpu", lengths=(3, 2), batch=2, dtype=torch.float32):
        data = [torch.randn(batch, lengths[n], *rest).to(dtype) for n, rest in self.data]
        weights = torch.randn(self.weights, WIDTH, dtype=torch.promote_types(dtype, torch.float32))
        return [x.to(device, copy=True).requires_grad_() for x in (*data, *weights)]


FORMS = {
    "rotation": Form(our_rotation, plain_rotation, [(0, [FUSED])], 0),
    "groups": Form(our_groups, plain_groups, [(0, [FUSED])], 3),
    "projections": Form(our_projections, plain_projections, [(0, [FUSED]), (1, [FUSED])], 2),
    "streams": Form(
        our_streams, plain_streams, [(n, [h, WIDTH]) for h in HEADS for n in (0, 1)], 2
    ),
}


@pytest.fixture(params=FORMS)
def form(request):
    torch.compiler.reset()
    return FORMS[request.param]


def assert_near(found, expected):
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_gradcheck(form):
    leaves = form.inputs(lengths=(1, 2), batch=1, dtype=torch.float64)
    options = {"fast_mode": True, "check_batched_grad": True}
    assert gradcheck(form.ours, leaves, check_forward_ad=True, **options)
    assert gradgradcheck(form.ours, leaves, check_fwd_over_rev=True, **options)


@pytest.mark.slow_on("triton")
def test_second_derivatives(device, form):
    leaves = form.inputs(device)

    def second(function):
        first = torch.autograd.grad(loss(function(*leaves)), leaves, create_graph=True)
        return torch.autograd.grad(loss(first), leaves)

    assert_close(second(form.ours), second(form.plain), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("trained", ["data", "weights", "last stream"])
@pytest.mark.parametrize("used", [(0,), (1,), (2,), (0, 2), (0, 1, 2)], ids=str)
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_frozen_inputs_and_unused_outputs(form, trained, used, compiled):
    leaves, count = form.inputs(), len(form.data)
    chosen = {"data": range(count), "weights": range(count, 9), "last stream": [count - 1]}[trained]
    given = [x.detach().requires_grad_(n in chosen) for n, x in enumerate(leaves)]

    def gradients(function):
        outputs = function(*given)
        reached = [y for n, y in enumerate(outputs) if n in used and y.requires_grad]
        wanted = [x for x in given if x.requires_grad]
        found = reached and torch.autograd.grad(loss(reached), wanted, materialize_grads=True)
        return [y.requires_grad for y in outputs], found

    ours = torch.compile(form.ours, fullgraph=True, backend="aot_eager") if compiled else form.ours
    assert_near(gradients(ours), gradients(form.plain))


@pytest.mark.parametrize(("batch", "lengths"), [(0, (3, 2)), (2, (0, 2)), (2, (2, 0)), (2, (0, 0))])
@pytest.mark.slow_on("triton")
def test_empty_inputs_and_streams(device, form, batch, lengths):
    leaves = form.inputs(device, lengths, batch)
    assert_near(with_gradients(form.ours, leaves), with_gradients(form.plain, leaves))


def test_v_is_a_view():
    (qkv,) = FORMS["rotation"].inputs()
    for grouped in (False, True):
        *_, v = pe.split_qkv(qkv, ROPE, heads=HEADS, grouped=grouped)
        expected = parts(qkv, HEADS, grouped)[2]
        assert v.data_ptr() == expected.data_ptr() and torch.equal(v, expected)


def test_q_and_k_may_be_changed_in_place(form):
    def scaled(function):
        def run(*leaves):
            q, k, *v = function(*(x.clone() for x in leaves))
            return q.mul_(2), k.add_(1), *v

        return with_gradients(run, leaves)

    leaves = form.inputs()
    assert_near(scaled(form.ours), scaled(form.plain))


@pytest.mark.parametrize("op", ["forward", "out", "backward"])
@pytest.mark.slow_on("triton", "cuda")
def test_opcheck(device, op):
    qkv, *weights = FORMS["groups"].inputs(device, batch=1)
    named = dict(zip(("q_weight", "k_weight", "q_bias"), weights, strict=True))
    options = {"norm": True, "center": True, "key_heads": 2, "grouped": True, "seq_dim": 1}
    args = ops.rope_args(qkv.unflatten(-1, (-1, WIDTH)), ROPE._spec, **named, **options)
    args = args.replace(q=args.q.detach().requires_grad_())
    q, k, v = (torch.randn(shape, device=device) for shape in args.output_shapes())
    if op == "backward":
        args = ops.backward_args(args, q, k, ["q", *named], v)
    if op == "out":
        plain = {name: x.detach() for name, x in (named | {"q": args.q}).items()}
        args = args.replace(**plain).into([q, k, v])
    ops.opcheck(args)


def moves(function, leaves):
    """The ops of one step, apart from views and allocations."""
    grads = [torch.randn_like(y) for y in function(*leaves)]
    torch.autograd.grad(function(*leaves), leaves, grads)
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        torch.autograd.grad(function(*leaves), leaves, grads)
    allowed = "view|view_as|reshape|_reshape_alias|unflatten|narrow|slice|as_strided|expand|detach"
    allowed += "|alias|empty|empty_permuted|empty_strided|new_empty|new_empty_strided"
    names = {each.name for each in profiler.events() if each.name.startswith("aten::")}
    return names - {f"aten::{name}" for name in allowed.split("|")}


def test_nothing_is_joined_copied_or_filled_beside_the_kernels(device, form):
    if backends.current() == "reference":
        pytest.skip("the reference is made of torch's ops")
    leaves = form.inputs(device)
    assert moves(form.ours, leaves) == set() and "aten::cat" in moves(form.plain, leaves)


def check_inductor(function, leaves, dynamic=False):
    """It generates no code, so it only allocates and calls the C++ ops."""
    trained = [x for x in leaves if x.requires_grad]
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic)
    grads = [torch.randn_like(y) for y in function(*leaves)]

    def step(function=compiled):
        outputs = function(*leaves)
        return [*outputs, *torch.autograd.grad(outputs, trained, grads)]

    found, sources = run_and_get_code(step)
    assert all(map(torch.equal, found, step(function))) and len(sources) == 2
    for source in sources:
        assert "pe_kernels._rope" in source and "async_compile.cpp" not in source
        assert "torch.ops.aten." not in source.split("def call")[1]
    assert entered(step) == []


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_nor_under_inductor(form, dynamic):
    check_inductor(form.ours, form.inputs(), dynamic)


@pytest.mark.parametrize("heads_first", [False, True])
def test_nor_in_two_layers_whose_results_have_equal_sizes(heads_first):
    def layers(*xs):
        xs, seq_dim = [x.transpose(1, 2) if heads_first else x for x in xs], 1 + heads_first
        return [
            y
            for n in (0, 4)
            for y in pe.norm_rotate(xs[n : n + 2], xs[n + 2 : n + 4], ROPE, seq_dim=seq_dim)
        ]

    torch.compiler.reset()
    check_inductor(layers, [torch.randn(2, n, 4, 8, requires_grad=True) for n in (3, 2) * 4])


def test_new_lengths_and_offsets_make_at_most_three_graphs(form):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(form.ours, fullgraph=True, backend=counter)
    for n in range(8):
        leaves = form.inputs(lengths=(n + 1, 2 * n + 2))
        expected = with_gradients(form.plain, leaves, 7 * n)
        assert_near(with_gradients(compiled, leaves, 7 * n), expected)
    assert counter.frame_count <= 3


@pytest.mark.slow_on("triton", "cuda")
def test_compiled_on_every_backend(device, form):
    leaves = form.inputs(device)
    compiled = torch.compile(form.ours, fullgraph=True, backend="aot_eager")
    assert_near(with_gradients(compiled, leaves), with_gradients(form.plain, leaves))
    with torch.inference_mode():
        assert_near(compiled(*leaves), form.plain(*leaves))


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, leaves):
        return self.function(*leaves)


@pytest.mark.parametrize(
    "how", ["strict", "non-strict", pytest.param("reference", marks=pytest.mark.slow)]
)
def test_export(form, how):
    batch, *lengths = torch.export.dims("batch", "text", "image")
    shapes = [{0: batch, 1: lengths[n]} for n, _ in form.data] + [None] * form.weights
    example, file = [x.detach() for x in form.inputs()], io.BytesIO()
    with pe.use_backend("reference" if how == "reference" else "auto"):
        program = torch.export.export(
            Module(form.ours), (example,), dynamic_shapes=[shapes], strict=how == "strict"
        )
    assert ("pe_kernels" in str(program.graph)) == (how != "reference")
    torch.export.save(program, file)
    file.seek(0)
    loaded, leaves = torch.export.load(file).module(), form.inputs(lengths=(7, 4), batch=3)
    found = with_gradients(lambda *leaves: loaded(list(leaves)), leaves)
    assert_near(found, with_gradients(form.plain, leaves))


def with_fx(function, leaves):
    names = ", ".join(f"x{n}" for n in range(len(leaves)))
    return torch.fx.symbolic_trace(
        eval(f"lambda {names}: function({names})", {"function": function})
    )


TRACERS = {
    "fx": with_fx,
    "make_fx": lambda function, leaves: make_fx(lambda *x: function(*x))(*leaves),
    "jit": lambda function, leaves: torchscript.trace(lambda *x: function(*x), tuple(leaves)),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*")
@pytest.mark.parametrize("name", TRACERS)
def test_a_traced_call_trains(form, name):
    traced, leaves = TRACERS[name](form.ours, form.inputs()), form.inputs()
    assert_near(with_gradients(traced, leaves), with_gradients(form.plain, leaves))


TRANSFORMS = {
    "vmap": lambda f, *x: func.vmap(f)(*(torch.stack((each, -2 * each)) for each in x)),
    "grad": lambda f, *x: func.grad(lambda *x: loss(f(*x)), tuple(range(len(x))))(*x),
    "jvp": lambda f, *x: func.jvp(f, x, tuple(each.cos() for each in x)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(form, name):
    given = [x.detach() for x in form.inputs()]
    assert_near(TRANSFORMS[name](form.ours, *given), TRANSFORMS[name](form.plain, *given))


@pytest.mark.parametrize("how", ["reentrant", "not reentrant", "compiled"])
def test_checkpointing(form, how):
    def run(*leaves):
        return loss(checkpoint(form.ours, *leaves, use_reentrant=how == "reentrant"))

    leaves = form.inputs()
    (torch.compile(run, fullgraph=True, backend="aot_eager") if how == "compiled" else run)(
        *leaves
    ).backward()
    assert_near([x.grad for x in leaves], with_gradients(form.plain, leaves)[-len(leaves) :])


def test_selective_checkpointing_that_saves_only_our_ops(form):
    def policy(ctx, op, *args, **kwargs):
        is_ours = op.namespace == "pe_kernels"
        return CheckpointPolicy.MUST_SAVE if is_ours else CheckpointPolicy.PREFER_RECOMPUTE

    leaves = form.inputs()
    options = {"context_fn": lambda: create_selective_checkpoint_contexts(policy)}
    checkpoint(lambda *x: loss(form.ours(*x)), *leaves, use_reentrant=False, **options).backward()
    assert_near([x.grad for x in leaves], with_gradients(form.plain, leaves)[-len(leaves) :])


def test_compiled_autograd_after_an_eager_forward(form):
    leaves = form.inputs()
    y = loss(form.ours(*leaves))
    with torch._dynamo.compiled_autograd._enable(
        torch.compile(backend="aot_eager", fullgraph=True)
    ):
        y.backward()
    assert_near([x.grad for x in leaves], with_gradients(form.plain, leaves)[-len(leaves) :])


@pytest.mark.slow_on("triton")
def test_autocast_with_float32_weights(device, form):
    leaves = form.inputs(device, batch=1, dtype=torch.bfloat16)
    expected = with_gradients(form.ours, leaves)
    with torch.autocast(device.type, torch.bfloat16):
        found = with_gradients(form.ours, leaves)
    assert [x.dtype for x in found[-len(leaves) :]] == [x.dtype for x in leaves]
    assert found[0].dtype == torch.bfloat16 and all(map(torch.equal, found, expected))


def test_inference_mode_and_meta(form):
    with torch.inference_mode():
        given = [x.detach() for x in form.inputs()]
        assert_near(form.ours(*given), form.plain(*given))
    leaves = form.inputs("meta")
    found, expected = (with_gradients(each, leaves) for each in (form.ours, form.plain))
    assert [x.shape for x in found] == [x.shape for x in expected] and found[0].is_meta


def test_an_encoding_with_a_hook_is_called(form):
    leaves, calls = form.inputs(), []
    with ROPE.register_forward_hook(lambda *_: calls.append(1)):
        assert_near(with_gradients(form.ours, leaves), with_gradients(form.plain, leaves))
    assert calls == [1]


def test_a_jagged_projection():
    values, *weights = FORMS["groups"].inputs(lengths=(5,), batch=1)

    def ours(values, *weights):
        qkv = torch.nested.nested_tensor_from_jagged(values[0], torch.tensor([0, 2, 2, 5]))
        return [y.values() for y in our_groups(qkv, *weights)]

    def plain(values, *weights):
        each = [plain_groups(x, *weights) for x in values.split([2, 3], 1)]
        return [torch.cat(ys, 1)[0] for ys in zip(*each, strict=True)]

    leaves = [values, *weights]
    assert_near(with_gradients(ours, leaves), with_gradients(plain, leaves))


def test_streams_into_out():
    given = [x.detach() for x in FORMS["streams"].inputs()]
    expected, (q0, q1, k0, k1, weight0, weight1) = plain_streams(*given), given
    out = tuple(map(torch.empty_like, expected))
    options = {"norm": "layer", "offset": 3, "seq_dim": 1, "out": out}
    found = pe.norm_rotate([q0, q1], [k0, k1], ROPE, [weight0, weight1], **options)
    assert found[0] is out[0] and found[1] is out[1]
    assert_near(out, expected)


def test_a_compiled_call_checks_the_out_of_streams():
    def run(x, out):
        return pe.norm_rotate([x, x], None, ROPE, out=out)

    torch.compiler.reset()
    with pytest.raises(ValueError, match="out must have"):
        torch.compile(run, backend="aot_eager")(torch.ones(1, 2, 8), torch.empty(3, 4, 8))


def test_the_weights_of_streams_may_be_a_parameter_list():
    text, image, *weights = FORMS["projections"].inputs()
    listed = torch.nn.ParameterList(weights)
    found = pe.split_qkv([text, image], ROPE, listed, heads=HEADS, norm="layer", offset=3)
    assert_near(found, plain_projections(text, image, *weights))


def test_a_table_that_is_trained():
    (qkv,), (cos, sin) = FORMS["rotation"].inputs(), torch.randn(2, 3, 1, WIDTH)

    def ours(qkv, cos, sin):
        table = pe.RotaryTable(cos[None], sin[None], layout="half")
        return pe.split_qkv(list(qkv.split([1, 2], 1)), table, heads=HEADS)

    def plain(qkv, cos, sin):
        q, k, v = parts(qkv, HEADS, False)
        return *(x * cos + torch.cat((-x[..., 4:], x[..., :4]), -1) * sin for x in (q, k)), v

    leaves = [qkv, cos.requires_grad_(), sin.requires_grad_()]
    assert_near(with_gradients(ours, leaves), with_gradients(plain, leaves))
