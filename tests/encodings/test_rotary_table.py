"""`RotaryTable` against its law. `test_differential.py` draws its shapes, strides and dtypes."""

import random

import pytest
import torch
from torch.profiler import profile
from torch.testing import assert_close

import pe_kernels as pe
from tests.support import angle_cases, backends, watching
from tests.support.angle_cases import Span, Table
from tests.support.oracle import assert_same_bits


def by_the_law(x, cos, sin, layout="half"):
    if layout == "half":
        u, v = x.chunk(2, -1)
        return x * cos + torch.cat((-v, u), -1) * sin
    return x * cos + torch.stack((-x[..., 1::2], x[..., 0::2]), -1).flatten(-2) * sin


@pytest.mark.parametrize("layout", ["half", "interleaved"])
@pytest.mark.parametrize("trains_table", [False, True])
def test_the_law_and_its_gradients(device, layout, trains_table):
    exact = [torch.randn(shape).double() for shape in ((2, 3, 5, 16), (2, 1, 5, 16), (2, 1, 5, 16))]
    ours = [each.float().to(device) for each in exact]
    for each in (*exact, *(ours if trains_table else ours[:1])):
        each.requires_grad_()
    y, expected = pe.RotaryTable(*ours[1:], layout=layout)(ours[0]), by_the_law(*exact, layout)
    grad = torch.randn_like(expected)
    y.backward(grad.float().to(device))
    expected.backward(grad)
    assert_close(y.cpu(), expected.float())
    for found, wanted in list(zip(ours, exact, strict=True))[: 3 if trains_table else 1]:
        assert_close(found.grad.cpu(), wanted.grad.float())


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("by_head", [False, True])
def test_across_tiles(device, many_rows_per_thread, transposed, by_head):
    length, heads = (19, 3) if backends.is_simulated() else (150, 19)
    shape = [2, length, heads, 64] if transposed else [2, heads, length, 64]
    seq = 1 if transposed else 2
    cos, sin = torch.randn(2, *[n if by_head or d != 3 - seq else 1 for d, n in enumerate(shape)])
    table = pe.RotaryTable(cos.to(device), sin.to(device), layout="half")
    for seed in range(1 if backends.is_interpreted() else 3):
        angle_cases.check_call(
            random.Random(seed), device, table, Table(Span("half", 0, 64), cos, sin),
            [shape, shape], 3 - seq, {"seq_dim": seq}, torch.tensor(0), torch.tensor(1),
        )  # fmt: skip


def test_a_rotarys_own_table_gives_its_result(device):
    rope, x = pe.Rotary(32, layout="half", start=-32), torch.randn(2, 7, 3, 48, device=device)
    positions = torch.randint(2**30, (2, 7), device=device)
    table = pe.RotaryTable(*rope.cos_sin(positions), layout="half", start=-32)
    assert_close(table(x, seq_dim=1), rope(x, positions=positions, seq_dim=1))


def test_decoding_matches_prefill(device):
    x, cos, sin = (torch.randn(3, n, 5, 32, device=device) for n in (4, 1, 1))
    whole = pe.norm_rotate(x, None, pe.RotaryTable(cos, sin, layout="half"))
    last = pe.RotaryTable(cos[:, 0, 4:], sin[:, 0, 4:], layout="half")
    assert_same_bits(pe.norm_rotate(x[:, :, 4:], None, last, seq_dim=2), whole[:, :, 4:])


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_a_complex_table_is_not_copied(dtype):
    z, x = torch.randn(50, 8, dtype=dtype), torch.randn(3, 50, 16)
    table = pe.RotaryTable(z.real, z.imag, layout="interleaved")
    with pe.use_backend("cpp"), profile(profile_memory=True) as profiler:
        y = table(x)
    assert watching.allocations(profiler) == [y.nbytes]
    expected = torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (8, 2))) * z).flatten(-2)
    assert_close(y, expected.float())
    back = pe.RotaryTable(z.real, z.conj().imag, layout="interleaved")  # a lazily negated view
    assert_close(back(y, out=y), x * z.abs().square().repeat_interleave(2, -1).float())


def test_a_nan_with_a_payload_stays_a_nan(device):
    cos = torch.tensor([[0x7FFFFFFF, 0]], dtype=torch.int32, device=device).view(torch.float32)
    x = torch.ones(1, 4, dtype=torch.bfloat16, device=device)
    y = pe.RotaryTable(cos, torch.ones_like(cos), layout="half")(x)
    assert y.isnan().tolist() == [[True, False, True, False]]


@pytest.mark.parametrize(
    ("shape", "seq_dim"),
    [
        ((4, 8), 2),  # too short
        ((1, 8), 2),
        ((9, 8), 2),  # as a cache for longer sequences is
        ((5, 6), 2),
        ((3, 5, 8), 2),  # (heads, sequence), as it would broadcast
        ((5, 1, 8), 1),
        ((8,), 2),
        ((), 2),
        ((2, 2, 5, 8), None),
        ((1, 1, 1, 5, 8), 2),
    ],
    ids=str,
)
def test_a_misshapen_table_shows_both_shapes(device, shape, seq_dim):
    x, cos = torch.ones(2, 3, 5, 8, device=device), torch.ones(shape, device=device)
    for call in (
        lambda table: table(x, seq_dim=seq_dim),
        lambda table: pe.norm_rotate(x, x, table, seq_dim=seq_dim),
    ):
        with pytest.raises(ValueError, match="cos and sin must") as error:
            call(pe.RotaryTable(cos, cos, layout="half"))
        assert str(shape) in str(error.value) and "(2, 3, 5, 8)" in str(error.value)


X, COS = torch.ones(2, 3, 5, 8), torch.ones(1, 3, 5, 8)


def table(cos=COS, sin=COS, layout="half", **options):
    return pe.RotaryTable(cos, sin, layout=layout, **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: table()(X, X[:, :1]), ValueError, r"for k of shape \(2, 1, 5, 8\), got \(1, 3,"),
        (lambda: table(sin=COS[0])(X), ValueError, "sin must have the shape of cos"),
        (lambda: table(COS[0, 0], COS[0, 0])(X), ValueError, "seq_dim must be given"),
        (lambda: table()(X, positions=torch.arange(5)), ValueError, "positions must be left out"),
        (lambda: pe.norm_rotate(X, None, table(), offset=1), ValueError, "offset must be left out"),
        (lambda: table()(X, offset=torch.tensor(0)), ValueError, "offset must be left out"),
        (lambda: table(COS.long())(X), TypeError, "the dtype of cos must be"),
        (lambda: table(COS.cfloat())(X), TypeError, "the dtype of cos must be"),
        (lambda: table(sin=COS.to("meta"))(X), ValueError, "sin must be on cpu"),
        (lambda: table(sin=None), TypeError, "sin must be a tensor"),
        (lambda: table(layout="neox"), ValueError, "layout must be one of"),
        (lambda: table(dim=4)(X), ValueError, "pass start="),
        (lambda: table(dim=8, start=2)(X), ValueError, "at least 10 channels"),
        (lambda: table(start=1)(X), ValueError, "even number of channels"),
        (lambda: table(start=0)(X, X[..., :4]), ValueError, "even number of channels"),
        (lambda: table()([1.0]), TypeError, "x must be a tensor"),
        (lambda: table()(X[:1], out=COS), ValueError, "overlaps cos"),
        (lambda: pe.embed(X[0, 0, 0].long(), X[0, 0], table()), TypeError, "got RotaryTable"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_its_attributes_are_read_at_each_call():
    own, x = table(), torch.randn(2, 3, 5, 8)
    own.cos, own.layout = COS * 2, "interleaved"
    assert_close(own(x), by_the_law(x, COS * 2, COS, "interleaved"))


def test_accelerate_moves_it():
    given = table(start=0)
    moved = pytest.importorskip("accelerate.utils").send_to_device(given, "meta")
    assert moved.cos.is_meta and moved.sin.is_meta and moved.start == 0 and given.cos is COS


def test_norm_rotate_calls_a_subclass():
    class Doubled(pe.RotaryTable):
        def __call__(self, x, **options):
            return 2 * super().__call__(x, **options)

    doubled = pe.norm_rotate(X, None, Doubled(COS, COS, layout="half"))
    assert_close(doubled, 2 * pe.norm_rotate(X, None, table()))


@pytest.mark.parametrize("form", ["flat", "jagged", "jagged with heads"])
def test_jagged(form):
    def jagged(values):
        return torch.nested.nested_tensor_from_jagged(values, edges)

    edges, x = torch.tensor([0, 2, 7]), torch.randn(7, 3, 8)
    cos, sin = torch.randn(2, 7, 3 if "heads" in form else 1, 8)
    given = [each if "heads" in form else each[:, 0] for each in (cos, sin)]
    y = table(*(given if form == "flat" else map(jagged, given)))(jagged(x))
    assert_close(y.values(), by_the_law(x, cos, sin))


@pytest.mark.parametrize("norm", [None, "layer"])
@pytest.mark.parametrize("form", ["apart", "streams", "fused"])
@pytest.mark.parametrize("shape", [(5, 8), (2, 5, 4), (2, 5, 1, 8)], ids=str)
def test_the_gradient_of_a_trained_table(device, shape, form, norm):
    exact = [torch.randn(x).double() for x in ((2, 5, 6, 12), shape, shape, (12,))]
    ours = [each.float().to(device).requires_grad_() for each in exact]
    qkv, cos, sin, weight = (each.requires_grad_() for each in exact)
    if shape[-1] == 4:
        cos, sin = (each.repeat_interleave(2, -1) for each in (cos, sin))
    cos, sin = (each.view(-1, 5, 1, 8) for each in (cos, sin))
    expected = []
    for x in qkv.split((4, 1, 1), 2)[:2]:
        x = torch.nn.functional.layer_norm(x, [12], weight, eps=1e-6) if norm else x
        expected.append(
            torch.cat((x[..., :4], by_the_law(x[..., 4:], cos, sin, "interleaved")), -1)
        )

    table = pe.RotaryTable(*ours[1:3], layout="interleaved", dim=8, start=4)
    given, inputs = [table, *[ours[3] if norm else None] * 2], ours[0].split((4, 1, 1), 2)[:2]
    if form == "fused":
        found = pe.split_qkv(ours[0].flatten(2), *given, heads=(4, 1), norm=norm)[:2]
    else:
        inputs = [list(x.split((2, 3), 1)) for x in inputs] if form == "streams" else inputs
        found = pe.norm_rotate(*inputs, *given, norm=norm, seq_dim=1)
    count = 4 if norm else 3
    for used in (slice(2), slice(1, 2)):
        results = []
        for outputs, leaves in ((found, ours[:count]), (expected, exact[:count])):
            loss = sum(y.sin().sum() for y in outputs[used])
            first = torch.autograd.grad(loss, leaves, create_graph=True)
            second = torch.autograd.grad(
                sum(x.square().sum() for x in first), leaves, retain_graph=True
            )
            results.append([*first, *second])
        for y, right in zip(*results, strict=True):
            assert (y.cpu() - right).norm() < 1e-4 * right.norm()


@pytest.mark.parametrize("backend", ["cpp", "reference"])
def test_a_half_dtype_that_is_not_autocasts_own(backend):
    x, learned = torch.randn(1, 3, 3, 8).half().requires_grad_(), pe.Learned(9, 8).half()
    table = pe.RotaryTable(*torch.randn(2, 6, 8, requires_grad=True), layout="half")
    learned.padding_idx, positions = 1, torch.rand(6, requires_grad=True)

    def run():
        rope = pe.Rotary(8, layout="half")
        outputs = [
            pe.norm_rotate([x, x], None, table, seq_dim=1),
            pe.norm_rotate([x, x], None, rope, positions=positions, seq_dim=1),
            pe.split_qkv(x.flatten(2), rope, heads=1)[0],
            learned(x[0]),
        ]
        return outputs, torch.autograd.grad(sum(y.sum() for y in outputs), x)

    with pe.use_backend(backend):
        expected = run()
        with torch.autocast("cpu"):
            assert_close(run(), expected, rtol=0, atol=0)
