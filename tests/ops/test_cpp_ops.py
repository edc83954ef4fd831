"""The C++ ops, called with no Python before them, as compiled graphs and packages call them."""

import math
import random
import subprocess

import mpmath
import pytest
import torch
from torch.utils import cpp_extension

import pe_kernels as pe
from pe_kernels.core.spec import LEARNED, NONE, parse
from pe_kernels.ops.add.schema import AddArgs
from pe_kernels.ops.embed.schema import EmbedArgs
from pe_kernels.ops.embed_backward.schema import EmbedBackwardArgs
from pe_kernels.ops.embed_sum.schema import EmbedSumArgs, EmbedSumBackwardArgs
from pe_kernels.ops.rope.op import ROPE as ROPE_OP
from pe_kernels.ops.rope.schema import RopeOutArgs
from tests.support import backends, builds, ops

ROPE, SINUSOID = pe.Rotary(4, layout="half")._spec, pe.Sinusoidal(4)._spec
SPECS = [NONE, LEARNED, ROPE, SINUSOID, pe.Normalized(3)._spec]
SPECS += [
    pe.Rotary(2, layout="half", start=-2)._spec,
    pe.Rotary(4, layout="half", axes=[0, 1])._spec,
]
TABLE, FREQUENCIES = (f"rotary source={x} dim=4 layout=half" for x in ("table", "frequencies"))
MIXED = pe.LearnedRotary(torch.ones(2, 1, 1), layout="interleaved", start=0)._spec
SPECS += [TABLE, FREQUENCIES, MIXED]
BOTH = ["q", "k", "q_weight", "k_weight"]
DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.int32, torch.uint8, torch.bool]


@pytest.fixture(params=["cpp", "cuda"])
def on_the_host(request):
    if request.param == "cuda" and backends.GPU:
        pytest.skip("a bad id is a device-side assert there")
    with backends.activate(request.param):
        yield


def good_calls():
    q, k, x = torch.randn(2, 3, 2, 4), torch.randn(2, 3, 1, 4), torch.randn(2, 3, 4)
    ids, weight = torch.zeros(2, 3).long(), torch.randn(3, 4)
    place = {"positions": ids.clone(), "offsets": torch.tensor([0, 1]), "seq_dim": 1}
    rows = {"seed": torch.tensor(3), "dropout": 0.5, **place}
    rotation = ops.rope_args(q, ROPE, k=k, **place)
    norm = rotation.replace(norm=True, q_weight=torch.randn(2, 4), k_weight=torch.randn(4))
    cos, sin = torch.randn(2, 2, 3, 1, 4)
    table = ops.rope_args(q, TABLE, k=k, cos=cos, sin=sin)
    learned = rotation.replace(spec=FREQUENCIES, k=q + 2, frequencies=torch.randn(2, 2))
    mixed = norm.replace(spec=MIXED, frequencies=torch.randn(2, 1, 1), positions=x[..., :2])
    layer = norm.replace(center=True, q_bias=torch.randn(4), k_bias=torch.randn(1, 4))
    fused = layer.replace(q=torch.randn(2, 3, 8, 4), k=None, key_heads=2, grouped=True)
    fused = fused.replace(q_weight=torch.randn(4, 4), k_bias=torch.randn(8))
    outs = [torch.randn(2, 3, heads, 4) for heads in (4, 2, 2)]
    terms = {"terms": [weight, x, weight], "ids": [ids, ids[0]], "is_lookup": [1, 0, 1]}
    summed = EmbedSumArgs(**terms, spec=SINUSOID, **rows, norm=True, center=True, eps=0.1)
    summed = summed.replace(norm_weight=weight[0], norm_bias=weight[1])
    return [
        summed,
        EmbedSumArgs(terms=[x], ids=[], is_lookup=[0], table=weight, spec=LEARNED, seq_dim=-1),
        EmbedSumBackwardArgs(**summed.by_name(), grad=x + 1, chunks=1),
        table,
        table.replace(cos=cos[:, :, 0, :2], sin=sin[:, :, 0, :2], seq_dim=1, norm=True),
        table.replace(cos=x[0], sin=x[1], seq_dim=1).into([q, torch.empty_like(k)]),
        learned,
        ops.rope_args(x[:, :2], FREQUENCIES, frequencies=torch.randn(2, 2), seq_dim=0),
        ops.backward_args(learned, q + 1, q - 1, ["q", "frequencies"]),
        ops.backward_args(mixed, q + 1, k + 1, [*BOTH, "frequencies"]),
        EmbedArgs(ids, weight, spec=ROPE, padding_idx=1, **rows),
        EmbedArgs(ids, weight, torch.randn(5, 4), spec=LEARNED, token_numbers=ids + 1, **rows),
        AddArgs(x, spec=SINUSOID, scales=torch.tensor(2.0), **rows),
        AddArgs(x),
        EmbedBackwardArgs(ids, x, spec=ROPE, num_rows=3, padding_idx=-1, **rows),
        rotation,
        ops.rope_args(x, ROPE, k=x[:, :1], seq_dim=0),
        norm,
        norm.replace(spec=NONE, positions=None, q_weight=None),
        rotation.into([q, torch.empty_like(k)]),
        norm.into([torch.empty_like(q), k]),
        ops.backward_args(norm, q + 1, k + 1, BOTH),
        layer,
        ops.backward_args(layer, q + 1, k + 1, ["q", "q_bias", "k_bias"]),
        fused,
        fused.replace(
            **dict.fromkeys(("q_weight", "k_weight", "q_bias", "k_bias")),
            norm=False,
            center=False,
            spec=NONE,
            positions=None,
        ),
        fused.into(outs),
        fused.replace(grouped=False).into(outs, is_new=True),
        ops.backward_args(fused, outs[0] + 1, None, ["q", "q_weight"], outs[2] + 1),
        ops.backward_args(fused, None, outs[1] + 1, ["k_bias"]),
    ]


def other_tensor(rng, x):
    """Like `x` in all but one way, or like nothing."""
    if x is None or rng.random() < 0.15:
        x = torch.zeros([rng.randint(1, 4) for _ in range(rng.randint(0, 4))])
        return x.to(rng.choice(DTYPES))
    shape, change = list(x.shape), rng.randrange(4)
    if change == 0 and shape:
        shape[rng.randrange(len(shape))] = rng.choice([0, 1, 2, 3, 4, 6])
    elif change == 1 and shape:
        del shape[rng.randrange(len(shape))]
    elif change == 2 and len(shape) < 4:
        shape.insert(rng.randint(0, len(shape)), rng.choice([1, 2]))
    return torch.zeros(shape, dtype=rng.choice(DTYPES) if change == 3 else x.dtype)


def spoiled(rng, args):
    """With one argument changed, which may or may not make the call wrong."""
    schema = getattr(torch.ops.pe_kernels, f"_{ops.NAMES[type(args)]}").default._schema
    argument = rng.choice(schema.arguments)
    name, kind, value = argument.name, str(argument.type), getattr(args, argument.name)
    if name == "out":
        value = rng.choice([value[:1], value[::-1], [value[0], other_tensor(rng, value[-1])]])
    elif kind == "List[Tensor]":
        others = [other_tensor(rng, x) if rng.random() < 0.4 else x for x in value]
        value = rng.choice([value[:-1], value[::-1], others, others, others])
    elif name == "is_lookup":
        value = rng.choice([value[:-1], rng.sample(value, len(value))])
    elif name == "chunks":
        value = rng.choice([-1, 0, 1, 10**6])  # the reference puts all sums into the first
    elif name == "output_mask":
        value = [x != (rng.random() < 0.2) for x in value][: rng.choice([6, 7, 7, 7])]
    elif kind.startswith("Optional") and rng.random() < 0.25:
        value = None
    elif "Tensor" in kind:
        value = other_tensor(rng, value)
    else:
        choices = {"str": SPECS, "bool": [False, True], "float": [0.0, 0.5, -1.0, 2.0]}
        choices["float"] += [math.nan] * (name != "scale")
        value = rng.choice(DTYPES if name == "dtype" else choices.get(kind, range(-5, 6)))
    return args.replace(**{name: value})


def outcome(call, args):
    try:
        return call(args)
    except (TypeError, ValueError, IndexError) as error:
        return error


def needs_rearranging(args):
    """The calls that are right, and that the Python op changes before it hands them to C++."""
    if isinstance(args, EmbedSumArgs):
        return not args.fits_cpp_op()
    ids = getattr(args, "ids", None)
    if ids is None:
        return False
    axes = parse(args.spec).num_axes is not None
    return ids.dim() in (0, 4) or (args.positions is not None and args.positions.dim() > 2 + axes)


def test_they_refuse_just_what_the_python_checks_refuse(on_the_host):
    rng, refusals = random.Random(0), []
    for _ in range(6000):
        args = rng.choice(good_calls())
        for _ in range(rng.choice([1, 1, 2])):
            args = spoiled(rng, args)
        expected = outcome(ops.call, args.replace(backend="reference"))
        found = outcome(ops.call_cpp, args)
        refusals.append(isinstance(expected, Exception))
        if refusals[-1] or needs_rearranging(args):
            assert isinstance(found, (ValueError, IndexError)), (args, expected)
            assert " must " in str(found)
        elif not isinstance(args, RopeOutArgs):
            torch.testing.assert_close(found, expected, equal_nan=True, rtol=0.02, atol=0.02)
        else:
            assert found is None, (args, found)
    assert 0.3 < sum(refusals) / len(refusals) < 0.8


def test_their_fakes_are_true():
    for args in good_calls():
        torch.library.opcheck(*ops.bind(args, "_"), test_utils=("test_schema", "test_faketensor"))


MALFORMED = [
    "",
    "rotary",
    "none dim=4 layout=half",
    "rotary dim=4",
    "rotary dim=3 layout=half",
    "rotary dim=0 layout=half",
    "rotary dim=4.5 layout=half",
    "rotary dim=65538 layout=half",
    "rotary dim=4 layout=neox",
    "rotary dim=4 layout=half base=0.0",
    "rotary dim=4 layout=half base=1,5",
    "rotary dim=4 layout=half gain=nan",
    "rotary dim=4 layout=half shift=2.0",
    "rotary dim=4 layout=half frequencies=1.0",
    "rotary dim=4 layout=half frequencies=1.0,inf",
    "rotary dim=4 layout=half axes=0",
    "rotary dim=4 layout=half axes=0,16",
    "rotary dim=4 layout=half axes=0,-1",
    "rotary dim=4 layout=half later=1",
    "rotary start=-2 dim=4 layout=half",
    "rotary start=65534 dim=4 layout=half",
    "rotary start=0 dim=2 layout=half dim=2 layout=half",
    "sinusoidal start=0 dim=4 layout=half",
    "sinusoidal dim=4096 layout=half base=1e-320",
    "rotary" + " dim=2 layout=half" * 17,
    "rotary source=spec dim=4 layout=half",
    "rotary source=table dim=4 layout=half gain=2.0",
    "rotary source=table position_axes=2 dim=4 layout=half",
    "rotary source=frequencies position_axes=17 dim=4 layout=half",
    "rotary source=frequencies dim=4 layout=half base=5.0",
    "rotary source=frequencies dim=2 layout=half dim=2 layout=half",
    "rotary position_axes=2 dim=4 layout=half",
    "sinusoidal source=table dim=4 layout=half",
    "rotary dim=4 layout=half only=sin",
    "sinusoidal dim=7 layout=half only=sin",
    "sinusoidal dim=8 layout=half only=tan",
    "normalized",
    "normalized length=-1.0",
]


@pytest.mark.parametrize("spec", MALFORMED, ids=lambda spec: spec[:60])
def test_a_malformed_spec(spec):
    for call in (ops.call, ops.call_cpp):
        with pytest.raises(ValueError, match="spec must describe an encoding"):
            call(AddArgs(torch.ones(2, 4), spec=spec))


def test_a_refusal_may_arrive_as_a_runtime_error(monkeypatch):
    """As it does in torch 2.16."""

    def call(*values, cpp_op=ROPE_OP._cpp_ops["cpp"]):
        try:
            return cpp_op(*values)
        except ValueError as error:
            raise RuntimeError(str(error)) from None

    monkeypatch.setitem(ROPE_OP._eager_cpp_ops, "cpp", call)
    with pytest.raises(ValueError, match=r"^x must have 2 channels, got 6") as raised:
        pe.Rotary(2, layout="half")(torch.ones(1, 6))
    assert raised.value.__context__ is None


def test_frequencies_of_every_size_are_reduced_exactly():
    """Past 2^31 the error is that of 2^-65 turns a position, so 2^40 shows nearly all 64 bits."""
    rng, position = random.Random(0), 2**40 + 5
    sizes = [
        5e-324,
        1.7976931348623157e308,
        *(rng.random() * 2.0**n for n in range(-1070, 1024, 7)),
    ]
    frequencies = [rng.choice([-1, 1]) * each for each in sizes]
    rope = pe.Rotary(2 * len(sizes), layout="half", frequencies=frequencies)
    with pe.use_backend("cpp"):
        _, sin = rope.cos_sin(torch.tensor(position))
    with mpmath.workprec(1300):
        expected = [float(mpmath.sin(mpmath.mpf(each) * position)) for each in frequencies]
    torch.testing.assert_close(sin, torch.tensor(expected), rtol=0, atol=1e-6)


def test_errors_keep_their_types_in_a_compiled_graph():
    torch.compiler.reset()
    embedding = pe.Embedding(5, 4, pe.Learned(3, 4))
    compiled = torch.compile(embedding, fullgraph=True, backend="aot_eager")
    with pytest.raises(IndexError, match=r"ids must be in \[0, 5\), got 7"):
        compiled(torch.tensor([1, 7]))
    with pytest.raises(IndexError, match=r"positions must be in \[0, 3\), got -1"):
        compiled(torch.tensor([1, 2]), offset=torch.tensor(-1))


def test_running_out_of_memory_is_torchs_own_error():
    x = torch.zeros(1, 4).expand(2**50, 4)
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        pe.Sinusoidal(4)(x)
    with pytest.raises(RuntimeError, match="out of memory"):
        ops.call_cpp(AddArgs(x))


def test_our_declarations_of_the_stable_abi_are_torchs():
    """C functions cannot be overloaded, so a declaration that differs is an error."""
    source = f"""
        #define USE_CUDA
        #define TORCH_TARGET_VERSION (2ULL << 56 | 11ULL << 48)
        #include <torch/csrc/stable/c/shim.h>
        #include "{builds.ROOT / "csrc/torch/stable_abi.h"}"
        static_assert(pe::kTargetVersion == TORCH_VERSION_2_11_0);
    """
    flags = ["-std=c++20", "-fsyntax-only", "-xc++", f"-I{cpp_extension.include_paths()[0]}"]
    command = [*builds.BUILD["host_compiler"](), *flags, "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[:3000]


def test_a_valid_call_is_never_refused_on_its_way(monkeypatch):
    def explain(self, failure, args):
        raise AssertionError(f"{self.name} was sent a call that it refuses") from failure

    monkeypatch.setattr(type(ROPE_OP), "_explain", explain)
    rope, sinusoid = pe.Rotary(4, layout="half"), pe.Sinusoidal(4)
    for dtype in (torch.float32, torch.float64):
        x = torch.randn(2, 3, 2, 3, 4, dtype=dtype, requires_grad=True)
        weight, ids = x[0, 0, 0], torch.zeros(2, 3, 2, 3, dtype=torch.int64)
        for y in (
            rope(x, seq_dim=2),
            pe.norm_rotate(x[0].float(), None, rope, weight[0], seq_dim=1),
            sinusoid(x, seq_dim=1),
            sinusoid(x[0, 0].transpose(0, 1), dropout=0.5),
            pe.embed(ids, weight, rope),
            pe.embed(ids[0], weight, rope, positions=ids[0]),
            pe.embed(ids[0, 0, 0, 0], weight, None),
        ):
            assert torch.autograd.grad(y.sum(), x)[0].any()
