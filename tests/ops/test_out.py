"""`out=`. The differential tests draw it too; these are the cases that they would seldom meet."""

import functools
import io
import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import pe_kernels as pe
from pe_kernels.core import backends
from tests.support import backends as stand_ins
from tests.support import ops, outs, processes, torchscript, watching
from tests.support.oracle import Part, Recipe, assert_rounded, assert_same_bits, counting

ROPE = pe.Rotary(16, layout="half", gain=1.2, seq_dim=1)
WEIGHT = torch.linspace(0.5, 1.5, 16)


def normed(q, k=None, **options):
    weight = WEIGHT.to(q.device)
    return pe.norm_rotate(q, k, ROPE, weight, None if k is None else weight, **options)


both = pytest.mark.parametrize("turn", [ROPE, normed], ids=["rotate", "norm_rotate"])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def projection(device="cpu", length=3):
    """A fused projection, and its q, k and v."""
    fused = torch.randn(2, length, 8, 16, device=device)
    return fused, *fused.split((4, 2, 2), 2)


@both
def test_slices_of_one_projection_in_place(any_device, turn):
    _, q, k, _ = projection(any_device)
    call = functools.partial(turn, offset=2**30)
    outs.check(call, [q, k], [q, k], call(q, k))


@both
@pytest.mark.parametrize("shifted", range(4), ids=["q", "k", "out[0]", "out[1]"])
def test_one_tensor_alone_is_not_aligned(device, turn, shifted):
    memory = torch.randn(4, 112, device=device)
    q, k, *out = (x[int(n == shifted) :][:96].view(1, 3, 2, 16) for n, x in enumerate(memory))
    outs.check(turn, [q, k], out, turn(q.clone(), k.clone()))


@both
def test_decoding_into_a_cache(device, turn):
    _, q, k, _ = projection(device, 5)
    cache, (all_q, all_k) = torch.zeros(2, 2, 9, 16, device=device).transpose(1, 2), turn(q, k)
    for t in range(5):
        now = slice(t, t + 1)
        expected, call = [all_q[:, now], all_k[:, now]], functools.partial(turn, offset=t)
        outs.check(call, [q[:, now], k[:, now]], [q[:, now], cache[:, now]], expected)


@pytest.mark.parametrize("across_heads", [False, True])
@pytest.mark.parametrize("layout", ["half", "interleaved"])
def test_many_rows_per_thread_and_wide_means_in_place(
    any_device, many_rows_per_thread, layout, across_heads
):
    width = 32 if stand_ins.is_interpreted() else 640
    rope = pe.Rotary(width, layout=layout, seq_dim=1)
    q, k = (torch.randn(1, 9, heads, width).bfloat16().to(any_device) for heads in (11, 3))
    norm = functools.partial(pe.norm_rotate, encoding=rope, across_heads=across_heads)
    for call in (rope, norm):
        outs.check(call, [q, k], [q, k], call(q, k))


@pytest.mark.parametrize("k_in_place", [False, True])
def test_channels_that_do_not_turn_are_not_touched(device, k_in_place):
    """Any arithmetic would make a signalling NaN quiet."""
    rope = pe.Rotary(8, layout="interleaved", start=-8, seq_dim=0)
    q, k = torch.randn(3, 4, 24, device=device), torch.randn(3, 1, 72, device=device)
    expected = rope(q, k)
    for x in (q, expected[0], *[k, expected[1]] * k_in_place):
        x.view(torch.int32)[..., :-8] = 0x7F800001
    outs.check(rope, [q, k], [q, k if k_in_place else torch.empty_like(k)], expected)


def test_five_dims_that_do_not_merge(device):
    x = torch.randn(3, 4, 3, 3, 16, device=device)[:2, :, :2, :2]
    for turn in (ROPE, normed):
        outs.check(turn, [x], [x], [turn(x)])


@both
def test_five_dims_that_merge_are_not_copied(turn):
    x = torch.randn(2, 3, 4, 2, 16)
    expected = turn(x)
    with torch.profiler.profile() as profile:
        turn(x, out=x)
    assert_same_bits(x, expected)
    assert not {"aten::copy_", "aten::clone"} & {event.name for event in profile.events()}


def test_float64():
    recipe, x = Recipe("rotary", 8, (Part(8),)), torch.randn(5, 8, dtype=torch.float64)
    expected, size = recipe.apply(x, *counting(5, 9))
    assert_rounded(recipe.build()(x, offset=9, out=x), expected, size * 1e-6)


REFUSED = r"""
turn(q, k, out=(k, q))                              | out\[0\] must have its input's shape
turn(k, v, out=(v, k))                              | out\[0\] must be [xq] itself.*overlaps k
turn(k, k, out=(k, v))                              | overlaps k
turn(k, v, out=[fresh, fresh])                      | overlaps out\[1\]
turn(q, k, out=(q, fused[:, :, 5:7]))               | out\[1\] must be k itself.*overlaps k
turn(q, k, out=(q, fused[:, :, :2]))                | overlaps out\[1\]
turn(fused[:, 1:], out=fused[:, :2])                | out must be [xq] itself
turn(k[:, :2], out=k[:, :2].transpose(0, 1))        | out must be [xq] itself
turn(k, positions=k[0, :, 0, 3], out=k)             | overlaps positions
turn(k, offset=k.view(torch.int32)[1, 1, 1, 1], out=k) | overlaps offset
turn(k, out=fresh[:1].expand_as(k))                 | memory of its own for each element
turn(k, out=fresh.as_strided(k.shape, (8, 32, 16, 1))) | memory of its own for each element
turn(k, out=torch.zeros(16, 2, 3, 2, device=k.device).movedim(0, -1)) | a last stride of 1
turn(q, k, out=(q, fresh[..., :8]))                 | out\[1\] must have its input's shape
turn(q, k, out=(q, fresh.half()))                   | dtype of out\[1\] must be one of float32
turn(q, k, out=(q, fresh.to("meta")))               | out\[1\] must be on
turn(q, k, out=q)                                   | a pair of tensors if k is given
turn(q, k, out=(q,))                                | two tensors if k is given, got 1
turn(q, k, out=(q, None))                           | out\[1\] must be a tensor
turn(q, out=(q, k))                                 | out must be a tensor, got tuple
turn(q, k, positions=torch.arange(9, device=q.device), out=(q, k)) | positions must have shape
turn(q, k, out=(q, fresh.requires_grad_()))         | needs a gradient, got out\[1\]
turn(q, fresh.requires_grad_(), out=(q, k))         | needs a gradient, got k
turn(q, positions=q[0, :, 0, 0].clone().requires_grad_(), out=q) | needs a gradient, got positions
"""


@both
@pytest.mark.parametrize("line", REFUSED.strip().splitlines(), ids=lambda line: line.split("  ")[0])
def test_a_refused_call_writes_nothing(device, turn, line):
    (fused, q, k, v), (code, message) = projection(device), line.split(" | ")
    fresh, before = torch.zeros_like(k), fused.clone()
    names = {"turn": turn, "torch": torch, "fused": fused, "q": q, "k": k, "v": v, "fresh": fresh}
    with pytest.raises((TypeError, ValueError), match=message):
        eval(code, names)
    assert torch.equal(fused, before) and not fresh.any() and fused._version == 0


def test_overlap_is_checked_at_every_call_and_across_storages(device):
    buffer = torch.randn(1, 9, 16, device=device)
    ROPE(buffer[:, :3], out=buffer[:, 3:6])
    for out in (buffer[:, 2:5], torch.from_dlpack(buffer)[:, 2:5]):
        with pytest.raises(ValueError, match="overlaps x"):
            ROPE(buffer[:, :3], out=out)
    with pytest.raises(ValueError, match="overlaps q_weight"):
        pe.norm_rotate(buffer, None, ROPE, buffer[0, 8], out=buffer)


def test_a_weight_that_needs_a_gradient_is_refused_unless_grad_is_off():
    x, weight = torch.randn(1, 3, 16), torch.nn.Parameter(WEIGHT.clone())
    with pytest.raises(ValueError, match="got q_weight that requires one"):
        pe.norm_rotate(x, None, ROPE, weight, out=x)
    call = functools.partial(pe.norm_rotate, k=None, encoding=ROPE, q_weight=weight)
    outs.check(call, [x], [x], [call(x)])


@both
@pytest.mark.parametrize("watched", [False, True])
def test_autograd_notices_the_write(device, turn, watched):
    fused, q, k, _ = projection(device)
    leaf, cache = torch.ones((), device=device, requires_grad=True), torch.zeros_like(k)
    losses = [(leaf * each).sum() for each in (fused, cache)]
    with watching.Watcher() if watched else torch.no_grad():
        turn(q, k, out=(q, cache))
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_inference_tensors_and_lazy_clones(device):
    with torch.inference_mode():
        x = torch.randn(1, 3, 16, device=device)
        outs.check(ROPE, [x], [x], [ROPE(x)])
    with pytest.raises(RuntimeError, match="normal tensor outside inference mode"):
        ROPE(x, out=x)
    x = torch.randn(1, 3, 16, device=device)
    before, expected, lazy = x.clone(), ROPE(x), x._lazy_clone()
    assert torch.equal(ROPE(x, out=lazy), expected) and torch.equal(x, before)


@both
@pytest.mark.parametrize("with_k", [False, True])
def test_where_saved_tensors_may_be_written(device, turn, with_k):
    leaf = torch.ones((), device=device, requires_grad=True)
    with torch.autograd.graph.allow_mutation_on_saved_tensors():
        q, k = (torch.randn(1, 3, 2, 16, device=device) for _ in range(2))
        total, expected, loss = q.sum(), turn(q), (leaf * q).sum()
        turn(q, k, out=(q, k)) if with_k else turn(q, out=q)
        loss.backward()
    assert_same_bits(q, expected)
    torch.testing.assert_close(leaf.grad, total)


@both
def test_lazily_negated_views(device, turn):
    x = torch.randn(1, 3, 16, device=device)
    out = torch.zeros_like(x)
    with pytest.raises(ValueError, match="out must not be a lazily negated view"):
        turn(x, out=out._neg_view())
    assert not out.any() and torch.equal(turn(x._neg_view(), out=out), turn(-x))


def test_a_freed_output_is_refused(device):
    x, out = torch.randn(2, 1, 3, 16, device=device)
    out = out.clone()
    out.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="out must have its data allocated"):
        ROPE(x, out=out)


def test_threads_that_fail_to_start_turn_no_row_twice():
    if problem := backends.missing("cpp"):
        pytest.skip(problem)
    processes.script(
        """
import ctypes, torch, pe_kernels as pe
rope, x = pe.Rotary(64, layout="half"), torch.randn(4096, 64)
expected, number = rope(x), ctypes.c_int64
Work = ctypes.CFUNCTYPE(None, number, number, ctypes.c_void_p)

@ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.POINTER(ctypes.c_uint32))
def count(threads):
    threads[0] = 4
    return 0

@ctypes.CFUNCTYPE(ctypes.c_int32, number, number, number, Work, ctypes.c_void_p)
def run_some_and_fail(begin, end, grain, work, context):
    work(1, 3, context)
    return 1

pe.core.libraries.cpu.functions.pe_use_threads(count, run_some_and_fail)
assert torch.equal(rope(x, out=x), expected)
"""
    )


# Tracing


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.slow_on("triton", "cuda")
def test_opcheck(device, norm, in_place):
    q, k = torch.randn(2, 3, 4, 16, device=device), torch.randn(2, 3, 1, 16, device=device)
    out, cache = q if in_place else torch.zeros_like(q), torch.zeros(2, 9, 1, 16, device=device)
    place = {"offsets": torch.tensor([1, 2], device=device), "offset": 5, "seq_dim": 1}
    args = ops.rope_args(
        q, ROPE._spec, k=k, q_weight=WEIGHT.to(device) if norm else None, norm=norm, **place
    )
    ops.opcheck(args.into([out, cache[:, 4:7]]))


class Step(torch.nn.Module):
    def __init__(self, turn):
        super().__init__()
        self.turn = turn

    def forward(self, x, cache, past):
        """`past` has the length of what the cache holds already."""
        q, k, v = (x * 2).split((4, 2, 2), 2)
        t = past.shape[0]
        self.turn(q, k, offset=t, out=(q, cache.narrow(1, t, x.shape[1])))
        return torch.cat((q, v), 2)


def assert_steps_alike(step, traced, device="cpu"):
    caches = [torch.zeros(2, 20, 2, 16, device=device) for _ in range(2)]
    for t in (2, 5, 8, 11):
        x, past = projection(device)[0], torch.zeros(t)
        assert_same_bits(traced(x, caches[0], past), step(x, caches[1], past))
    assert caches[0].any() and torch.equal(*caches)


@both
@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.slow_on("triton", "cuda", "reference")
def test_compiled_steps(device, turn, dynamic):
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        compiled = torch.compile(Step(turn), fullgraph=True, dynamic=dynamic)
        assert_steps_alike(Step(turn), compiled, device)


FORMS = {
    "inputs": lambda turn, x, k, cache: turn(x, k, out=(x, k)),
    "slices": lambda turn, x, k, cache: turn(
        x[:, :, :4], x[:, :, 4:6], out=x.split((4, 2, 2), 2)[:2]
    ),
    "cache": lambda turn, x, k, cache: turn(x, k, offset=4, out=(x, cache[:, 4:7])),
}


@both
@pytest.mark.parametrize("form", FORMS)
def test_inductor_adds_no_copy(turn, form):
    arguments = [torch.randn(2, length, heads, 16) for length, heads in ((3, 8), (3, 2), (9, 2))]
    expected, step = [x.clone() for x in arguments], functools.partial(FORMS[form], turn)
    step(*expected)
    _, (code,) = run_and_get_code(torch.compile(step, fullgraph=True), *arguments)
    assert all(map(torch.equal, arguments, expected)) and arguments[0]._version > 0
    body = code[code.index("def call(") : code.index("def get_args(")]
    assert "._rope_out" in body and not re.search(r"empty_strided|cpp_fused|copy_|clone", body)


@both
@pytest.mark.parametrize("form", ["strict", "non-strict", "functional", "reference"])
def test_exported_steps(turn, form):
    example = (projection()[0], torch.zeros(2, 20, 2, 16), torch.zeros(4))
    shapes, file = (None, None, {0: torch.export.Dim.DYNAMIC}), io.BytesIO()
    with pe.use_backend("reference" if form == "reference" else "auto"):
        program = torch.export.export(
            Step(turn), example, dynamic_shapes=shapes, strict=form == "strict"
        )
        program = program.run_decompositions() if form == "functional" else program
        assert ("rope_out" in str(program.graph)) == (form in ("strict", "non-strict"))
        assert ("pe_kernels" in str(program.graph)) == (form != "reference")
        torch.export.save(program, file)
        file.seek(0)
        assert_steps_alike(Step(turn), torch.export.load(file).module())


class IntoViews(Step):
    def forward(self, x, cache):
        q, k = x[:, :, 0], x[:, :, 1]
        self.turn(q, k, offset=2, out=(q, cache[:, 2 : 2 + x.shape[1]]))


@pytest.mark.parametrize("first", [0, 1], ids=["traced at 0", "traced at an offset"])
@pytest.mark.parametrize(
    "form",
    ["compile", "dynamic", "inference", "aot_eager", "functional", "functional in inference"],
)
@pytest.mark.slow
def test_views_of_inputs_that_start_inside_their_storage(form, first):
    step, traced = IntoViews(normed if first else ROPE), None
    for n, length in [(first, 3), (2, 3), (1, 4), (0, 4)][: 2 if "functional" in form else 4]:
        with torch.inference_mode("inference" in form):
            memory = [torch.randn(3, 2, length, 3, 2, 16), torch.randn(2, 20, 2, 16)]
            expected = [x.clone() for x in memory]
            given, twins = ((x[n], cache[:, 4 * n : 4 * n + 9]) for x, cache in (memory, expected))
            if traced is None and "functional" in form:
                traced = torch.export.export(step, given).run_decompositions().module()
            elif traced is None:
                options = {"backend": form} if form == "aot_eager" else {}
                dynamic = form == "dynamic" or None
                traced = torch.compile(step, fullgraph=True, dynamic=dynamic, **options)
            traced(*given)
            step(*twins)
        assert all(map(torch.equal, memory, expected))


def in_place(q, k, v):
    ROPE(q, k, out=(q, k))
    return v + 1


@pytest.mark.parametrize("options", [{}, {"dynamic": True}, {"backend": "aot_eager"}], ids=str)
def test_slices_of_one_buffer_as_separate_inputs(options):
    torch.compiler.reset()
    compiled, buffer = (
        torch.compile(in_place, fullgraph=True, **options),
        torch.randn(2, 2, 3, 6, 16),
    )
    expected = buffer.clone()
    for layer in (0, 1, 0):
        given, twins = (x[layer].chunk(3, 2) for x in (buffer, expected))
        assert torch.equal(compiled(*given), in_place(*twins)) and torch.equal(buffer, expected)


def test_inputs_that_lie_apart_in_one_buffer_compile_once():
    torch.compiler.reset()
    compiled, buffer = torch.compile(in_place, fullgraph=True), torch.randn(3, 3, 2, 3, 2, 16)
    expected = buffer.clone()
    with torch._dynamo.config.patch(recompile_limit=1, fail_on_recompile_limit_hit=True):
        for given, twins in zip(buffer, expected, strict=True):
            assert torch.equal(compiled(*given), in_place(*twins))
    assert torch.equal(buffer, expected)


@both
@pytest.mark.parametrize("pair", [False, True])
def test_out_holds_what_a_hook_returns(turn, pair):
    rope, inputs = pe.Rotary(16, layout="half", seq_dim=1), [*torch.randn(1 + pair, 2, 3, 4, 16)]
    call = rope if turn is ROPE else lambda q, k=None, **rest: pe.norm_rotate(q, k, rope, **rest)
    plain = call(*inputs)
    rope.register_forward_hook(lambda module, args, y: y[::-1] if pair else 2 * y)
    expected = plain[::-1] if pair else 2 * plain
    for run in (call, torch.compile(call, fullgraph=True, backend="aot_eager")):
        out = tuple(map(torch.zeros_like, inputs)) if pair else torch.zeros_like(plain)
        result = run(*inputs, out=out)
        torch.testing.assert_close((out, result), (expected, expected), rtol=0, atol=0)
    rope.register_forward_hook(lambda module, args, y: y[0])
    with pytest.raises(ValueError, match="must return tensors that fit out"):
        call(*inputs, out=out)


class Shift(torch.nn.Module):
    def forward(self, x):
        return ROPE(x[:, 1:], out=x[:, :-1])


@pytest.mark.parametrize("form", ["compile", "dynamic", "export", "reference", "meta"])
def test_overlap_is_refused_while_tracing(form):
    x = torch.randn(2, 5, 16)
    with pytest.raises(Exception, match="out must be x itself"):
        if form in ("compile", "dynamic"):
            torch.compile(Shift(), fullgraph=True, dynamic=form == "dynamic")(x)
        elif form == "meta":
            Shift()(x.to("meta"))
        else:
            with pe.use_backend("reference" if form == "reference" else "auto"):
                torch.export.export(Shift(), (x,))


def test_a_gradient_is_refused_while_tracing_and_under_transforms():
    def step(x):
        return ROPE(x, out=torch.empty_like(x)).sum()

    for run in (torch.compile(step, fullgraph=True), torch.func.grad(step)):
        with pytest.raises(Exception, match="needs a gradient"):
            run(torch.randn(1, 3, 16, requires_grad=True))


@both
@pytest.mark.parametrize("tool", ["fx", "vmap", "jit.trace"])
def test_fx_vmap_and_jit_trace(turn, tool):
    class InPlace(Step):
        def forward(self, x):
            self.turn(x, out=x)
            return x + 1

    step, x = InPlace(turn), torch.randn(2, 3, 4, 16)
    if tool == "fx":
        run = torch.fx.symbolic_trace(step)
        run.graph.eliminate_dead_code()
        run.recompile()
    elif tool == "vmap":
        run = torch.func.vmap(lambda x: step(x[None])[0])
    else:
        run = torchscript.trace(step, x.clone(), check_trace=False)
    given = x.clone()
    torch.testing.assert_close((run(given), given), (turn(x) + 1, turn(x)))


@both
def test_jagged(turn):
    x = torch.nested.nested_tensor([torch.randn(n, 2, 16) for n in (3, 5)], layout=torch.jagged)
    expected = [turn(each[None])[0] for each in x.unbind()]
    assert turn(x, out=x) is x and all(map(torch.equal, x.unbind(), expected))
    with pytest.raises(ValueError, match="its input's layout and offsets"):
        turn(x, out=x.values())
