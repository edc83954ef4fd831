"""`LearnedRotary` against its law. `test_differential.py` draws its shapes, strides and dtypes."""

import copy
import pickle
import random

import mpmath
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.profiler import profile
from torch.testing import assert_close

import pe_kernels as pe
from tests.support import angle_cases, backends, draws, watching
from tests.support.angle_cases import Learned, Span
from tests.support.oracle import assert_same_bits


def learned(*shape, **options):
    return pe.LearnedRotary(torch.randn(shape), **{"layout": "half"} | options)


@pytest.mark.parametrize("position", [2**31 - 1, -(2**40) - 5])
def test_every_stored_value_is_exact(any_device, position):
    """Past 2^31 the error is that of 2^-65 turns a position, so 2^40 shows nearly all 64 bits."""
    sizes = torch.rand(277).double().add(1) * 2.0 ** torch.arange(-150, 127).double()
    edges = torch.tensor([0.0, -0.0, 1.0, torch.finfo().max, -torch.finfo().max])
    values = torch.cat((sizes.float() * torch.randn(277).sign(), edges))
    rope = pe.LearnedRotary(values, layout="half").to(any_device)
    cos, sin = rope.cos_sin(torch.tensor(position, device=any_device))
    with mpmath.workprec(400):
        angles = [mpmath.mpf(each) * position for each in values.tolist()]
        expected = [[float(f(each)) for each in angles] for f in (mpmath.cos, mpmath.sin)]
    assert_close(torch.stack((cos, sin)).cpu(), torch.tensor(expected), rtol=0, atol=1e-6)


def test_what_is_not_finite_spoils_only_its_own_channels(any_device):
    values = torch.ones(2, 1, 4)
    values[0, 0, 1], values[1, 0, 3] = torch.inf, torch.nan
    rope = pe.LearnedRotary(values, layout="half", start=0).to(any_device)
    positions = torch.tensor([[0.0, 2.0], [1.0, torch.nan]], device=any_device)
    y = rope(torch.ones(2, 9, dtype=torch.bfloat16, device=any_device), positions=positions)
    assert y.isnan().tolist() == [[False, True] * 4 + [False], [True] * 8 + [False]]


def test_an_infinite_input_leaves_its_gradient_finite(device):
    x = torch.full((3, 16), torch.inf, device=device, requires_grad=True)
    learned(8).to(device)(x).backward(torch.ones_like(x))
    assert x.grad.isfinite().all()


@pytest.mark.parametrize(
    ("shape", "transposed"),
    [((32,), False), ((3, 32), False), ((5, 6, 32), True), ((2, 1, 520), True)],
    ids=str,
)
def test_across_tiles_and_chunks(device, many_rows_per_thread, few_partial_sums, transposed, shape):
    if backends.is_interpreted() and (transposed or shape[0] != 3):
        pytest.skip("too slow to interpret")
    length = 150 if backends.current() == "cpp" else 21
    seq, width = 1 if transposed else 2, 2 * shape[-1]
    shapes = [[2, *((length, n) if transposed else (n, length)), width] for n in (18, 6)]
    if width > 100 or backends.is_interpreted():
        shapes = [[1, *((length, 3) if transposed else (3, length)), width]] * 2
    positions = torch.randint(-50, 50, (length, *shape[:-2]))
    spread = positions.view(*((length, 1) if transposed else (1, length)), -1)
    for seed in range(2 if backends.is_interpreted() else 6):
        rope = learned(*shape).to(device)
        law = Learned(Span("half", 0, width), draws.exact(rope.frequencies), 3 - seq)
        place = {"seq_dim": seq, "positions": positions.to(device)}
        angle_cases.check_call(
            random.Random(seed), device, rope, law, shapes, 3 - seq, place, spread,
            torch.tensor(0),
        )  # fmt: skip


@pytest.mark.parametrize("shape", [(16,), (2, 16)], ids=str)
def test_a_tokens_bits_depend_on_its_position_alone(device, shape):
    rope, x = learned(*shape, seq_dim=2).to(device), torch.randn(2, 4, 19, 32, device=device)
    whole, at = rope(x, offset=2**20), torch.full((2, 1), 2**20 + 18, device=device)
    for place in ({"offset": 2**20 + 18}, {"positions": at}, {"positions": at.double()}):
        assert_same_bits(rope(x[:, :, 18:], **place), whole[:, :, 18:])
    assert_same_bits(
        rope(x.transpose(1, 2).contiguous(), offset=2**20, seq_dim=1), whole.transpose(1, 2)
    )


@pytest.mark.parametrize("heads", [1, 4])
def test_the_gradient_does_not_depend_on_the_threads(heads):
    rope, (q, grad) = learned(heads, 32, seq_dim=1), torch.randn(2, 2, 900, 8, 64)
    found, usual = [], torch.get_num_threads()
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            found += torch.autograd.grad(rope(q), rope.frequencies, grad)
    finally:
        torch.set_num_threads(usual)
    assert all(torch.equal(each, found[0]) for each in found)


def test_it_builds_no_table_and_keeps_its_input_only_to_train():
    rope, x = learned(8, 64, seq_dim=1), torch.randn(1, 2048, 8, 128, requires_grad=True)
    rope(x)  # the first large call tries out the allocator
    with pe.use_backend("cpp"), profile(profile_memory=True) as profiler:
        rope(x).backward(x.detach())
    y, grad, *others = sorted(watching.allocations(profiler), reverse=True)
    # The partial sums are bounded. A table of cosines and sines would be as large as x.
    assert y == grad == x.nbytes and sum(others) < x.nbytes / 12
    for freeze in (False, True):
        rope.freeze = freeze
        y = rope(x)
        assert any(each is x for each in y.grad_fn.saved_tensors) != freeze


def test_with_a_rotarys_frequencies_it_is_that_rotary(device):
    ours = learned(4, start=-8, gain=1.5, seq_dim=1).to(device)
    fixed = pe.Rotary(8, layout="half", frequencies=ours.frequencies.detach(), start=-8, gain=1.5)
    x, at = torch.randn(2, 5, 3, 12, device=device), torch.randint(2**31, (2, 5), device=device)
    assert_close(ours(x, positions=at), fixed(x, positions=at, seq_dim=1))
    assert_close(ours.move(x, offset=-7), fixed.move(x, offset=-7, seq_dim=1))
    assert_close(ours.cos_sin(at), fixed.cos_sin(at))
    ids, weight = at % 5, x[0, :, 0]
    rope = pe.LearnedRotary(ours.frequencies, layout="half", start=-8, gain=1.5)
    for options in ({"scale": 2.0}, {"padding_idx": 1, "encode_padding": False}):
        assert_close(
            pe.embed(ids, weight, rope, **options), pe.embed(ids, weight, fixed, **options)
        )
    pe.Embedding.from_pretrained(weight, rope)(ids).sum().backward()
    assert rope.frequencies.grad.all()


def test_cos_sin_of_heads_and_axes_and_its_gradient(device):
    rope, at = learned(2, 3, 4, gain=2.0).to(device), torch.randn(6, 5, 2)
    exact = draws.exact(rope.frequencies)
    angles = torch.einsum("bsa,ahp->bshp", at.double(), exact)
    cos, sin = rope.cos_sin(at.to(device))
    assert cos.is_contiguous() and sin.is_contiguous()
    assert_close((cos.cpu(), sin.cpu()), (2 * angles.cos().float(), 2 * angles.sin().float()))
    sin.sum().backward()
    (2 * angles.sin()).sum().backward()
    assert_close(rope.frequencies.grad.cpu(), exact.grad.float())


@pytest.mark.parametrize("cast", ["half", "bfloat16", "double"])
def test_a_cast_leaves_the_frequencies(cast):
    class WithMore(pe.LearnedRotary):
        def __init__(self):
            super().__init__(torch.randn(4), layout="half")
            self.other = nn.Parameter(torch.ones(1))

    rope = WithMore()
    rope(torch.randn(3, 8)).sum().backward()
    own, before = rope.frequencies, (rope.frequencies.clone(), rope.frequencies.grad.clone())
    dtype = getattr(nn.Sequential(rope), cast)()[0].other.dtype
    assert rope.frequencies is own and dtype != torch.float32
    assert_close((own, own.grad), before, rtol=0, atol=0)
    rope.to("meta", dtype)
    assert (rope.frequencies.device.type, rope.frequencies.dtype) == ("meta", torch.float32)


def test_it_is_stored_and_built_on_the_meta_device():
    given, x = torch.randn(2, 4), torch.randn(5, 2, 8)
    rope = pe.LearnedRotary(given, layout="half", seq_dim=0)
    assert (
        list(rope.state_dict()) == ["frequencies"]
        and rope.frequencies.data_ptr() != given.data_ptr()
    )
    with torch.device("meta"):
        empty = [
            pe.LearnedRotary(each, layout="half", seq_dim=0) for each in (given, torch.ones(2, 4))
        ]
    assert all(each(x.to("meta")).is_meta for each in empty)
    for each in empty:
        each.to_empty(device="cpu").reset_parameters()
    assert empty[1](x).isnan().all()
    empty[1].load_state_dict(rope.state_dict(), assign=True)
    for other in (*empty, copy.deepcopy(rope), pickle.loads(pickle.dumps(rope))):
        assert torch.equal(other(x), rope(x))
    assert repr(learned(2, 4, freeze=True, gain=2)) == (
        "LearnedRotary((2, 4), layout='half', gain=2, freeze=True)"
    )


def test_a_parametrization_and_a_hook_apply():
    class Exponential(nn.Module):
        def forward(self, x):
            return x.exp()

    rope, x = learned(4), torch.randn(5, 8)
    plain = pe.LearnedRotary(rope.frequencies.exp(), layout="half")
    parametrize.register_parametrization(rope, "frequencies", Exponential())
    pe.norm_rotate(x, None, rope).sum().backward()
    pe.norm_rotate(x, None, plain).sum().backward()
    logarithms = rope.parametrizations.frequencies.original
    assert_close(logarithms.grad, plain.frequencies.grad * plain.frequencies)
    rope.register_forward_hook(lambda module, inputs, y: -y)
    assert_close(pe.norm_rotate(x, None, rope), -pe.norm_rotate(x, None, plain))


def test_jagged():
    rope, x = learned(2, 4), torch.randn(7, 4, 8)
    jagged = torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 2, 7]))
    positions = torch.tensor([0, 1, 0, 1, 2, 3, 4])
    results = rope(jagged).values(), rope(x, positions=positions, seq_dim=0)
    assert_close(*([y, *torch.autograd.grad(y, rope.frequencies, x)] for y in results))


def in_16_bits():
    rope = learned(4)
    rope.load_state_dict({"frequencies": torch.ones(4).bfloat16()}, assign=True)
    return rope


def test_float32_is_reached_from_16_bits_and_under_any_default_dtype():
    assert in_16_bits().float().frequencies.dtype == torch.float32
    torch.set_default_dtype(torch.bfloat16)
    try:
        rope = pe.LearnedRotary([0.1234567], layout="half")
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(rope.frequencies, torch.tensor([0.1234567]))


def test_transformers_initialises_frequencies_that_a_checkpoint_lacks(tmp_path):
    transformers = pytest.importorskip("transformers", minversion="5")

    class Model(transformers.PreTrainedModel):
        config_class = transformers.BertConfig

        def __init__(self, config, rotates=True):
            super().__init__(config)
            self.linear = nn.Linear(2, 2)
            self.rope = pe.LearnedRotary([1.0, 0.3], layout="half") if rotates else None
            self.post_init()

    Model(transformers.BertConfig(), rotates=False).save_pretrained(tmp_path / "without")
    model = Model.from_pretrained(tmp_path / "without")
    assert torch.equal(model.rope.frequencies, torch.tensor([1.0, 0.3]))
    model.rope.frequencies.detach().add_(0.001)
    model.save_pretrained(tmp_path / "with")
    loaded = Model.from_pretrained(tmp_path / "with", dtype=torch.bfloat16)
    assert_close(loaded.rope.frequencies, model.rope.frequencies, rtol=0, atol=0)


X = torch.ones(2, 6, 5, 8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: in_16_bits()(X[0]), TypeError, "must be float32, got torch.bfloat16.*fully_shard"),
        (lambda: learned(), ValueError, r"frequencies must have shape .* got \(\)"),
        (lambda: learned(1, 1, 1, 4), ValueError, r"got \(1, 1, 1, 4\)"),
        (lambda: learned(0, 4), ValueError, "must not be empty"),
        (lambda: learned(17, 1, 4), ValueError, r"axes must be in \[1, 16\], got 17"),
        (lambda: pe.LearnedRotary(8, layout="half"), ValueError, "frequencies must have shape"),
        (lambda: pe.LearnedRotary("1", layout="half"), TypeError, "frequencies must be a tensor"),
        (lambda: pe.LearnedRotary([1j], layout="half"), TypeError, "sequence of real numbers"),
        (lambda: learned(4, start=-2), ValueError, "negative start"),
        (lambda: learned(4, gain=torch.inf), ValueError, "gain must be finite"),
        (lambda: learned(4, freeze=1), TypeError, "freeze must be a bool"),
        (lambda: learned(3)(X[0]), ValueError, "must have 6 channels, got 8"),
        (lambda: learned(4, 4)(X, seq_dim=2), ValueError, r"multiple of 4 heads in dim 1.*\(2, 6,"),
        (lambda: learned(2, 4)(X, X[:, :3], seq_dim=2), ValueError, "k must have a multiple of 2"),
        (lambda: learned(6, 4)(X[0]), ValueError, "must have four dims"),
        (lambda: learned(2, 1, 4)(X[0]), ValueError, "positions must be given .* 2 axes"),
        (lambda: learned(4).to("meta")(X[0]), ValueError, "frequencies must be on cpu"),
        (lambda: learned(4)(X[0], out=X[1]), ValueError, "frequencies that requires"),
        (lambda: learned(4, start=0)(torch.ones(1, 16386)), ValueError, "at most 16384 channels"),
        (lambda: pe.Axial(learned(4)), TypeError, "got LearnedRotary"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
