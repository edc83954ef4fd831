"""Dropout in the pass: the generator, the mask, and the rest of torch."""

import copy
import io
import math
import pickle

import numpy
import pytest
import torch
from torch import func
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pe_kernels as pe
from pe_kernels.ops.add.schema import AddArgs
from pe_kernels.ops.common import dropout
from pe_kernels.ops.embed.schema import EmbedArgs
from pe_kernels.ops.embed_backward.schema import EmbedBackwardArgs
from tests.support import backends, masks, ops, plain_recipes
from tests.support.oracle import DTYPES, assert_same_bits
from tests.support.plain_recipes import WIDTH

# Counter, key and result, from Random123's kat_vectors.
KNOWN_ANSWERS = [
    "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
    "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
    "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
]


def dropped(x, seed, p=0.5, token_numbers=None):
    seed = torch.tensor(seed, device=x.device)
    options = {"dropout": p, "seed": seed, "token_numbers": token_numbers}
    return ops.call(AddArgs(x, seq_dim=0, **options))


@pytest.mark.parametrize("line", KNOWN_ANSWERS, ids=lambda line: line[:8])
def test_the_generator_gives_its_published_answers(line):
    words = [int(word, 16) for word in line.split()]
    given = torch.tensor(words)
    assert [int(each) for each in dropout.philox(given[:4], given[4:6])] == words[6:]
    assert [int(each) for each in masks.philox(words[:4], words[4:6])] == words[6:]


def test_kernels_keep_exactly_the_elements_whose_published_bits_reach_the_threshold(any_device):
    words = [int(word, 16) for word in KNOWN_ANSWERS[0].split()[6:]]
    pieces = [word >> shift & 0xFFFF for word in words for shift in (0, 16)]
    for threshold in (pieces[0], pieces[0] + 1, pieces[3], pieces[3] + 1):
        kept = dropped(torch.ones(1, 8, device=any_device), 0, threshold / 65536) != 0
        assert kept[0].tolist() == [piece >= threshold for piece in pieces]


@pytest.mark.parametrize("width", [7, 12, 64, 520])
@pytest.mark.parametrize("seed", [2**63 - 12345, -3])
def test_one_seed_gives_one_mask_in_any_dtype_and_memory_order(
    any_device, many_rows_per_thread, width, seed
):
    expected = masks.factors(seed, (2, 5, width), 0.5)
    for dtype, order in zip(DTYPES, [(0, 1, 2), (1, 0, 2), (0, 2, 1)], strict=True):
        x = torch.ones(2, 5, width, device=any_device, dtype=dtype)
        x = x.permute(order).contiguous().permute(order)
        assert torch.equal(dropped(x, seed).cpu().double(), expected)


def test_the_mask_is_the_same_on_any_number_of_threads():
    x, before = torch.ones(3, 500, 260), torch.get_num_threads()
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            assert torch.equal(dropped(x, 5).double(), masks.factors(5, x.shape, 0.5))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("width", [12, 64])
def test_indices_past_2_to_the_32(any_device, width):
    """Rows on both sides of where an index, and then a counter, no longer fits 32 bits."""
    edges = [2**32 // width, 2**35 // width, 2**56]
    numbers = torch.tensor(
        [edge + step for edge in edges for step in (-1, 0, 1)], device=any_device
    )
    x, expected = (
        torch.ones(9, width, device=any_device),
        masks.factors(7, (9, width), 0.5, numbers),
    )
    assert torch.equal(dropped(x, 7, 0.5, numbers).cpu().double(), expected)
    options = {"dropout": 0.5, "seed": torch.tensor(7, device=any_device), "token_numbers": numbers}
    sums = ops.call(EmbedBackwardArgs(torch.arange(9, device=any_device), x, num_rows=9, **options))
    assert torch.equal(sums.cpu().double(), expected)


@pytest.mark.slow
def test_an_output_past_2_to_the_31_elements_and_past_2_to_the_32(device):
    backends.needs_room(device)
    length, width = 2**20 + 3, 4096
    weight = torch.ones(2, width, device=device, dtype=torch.bfloat16, requires_grad=True)
    ids, seed = (torch.arange(length, device=device) == length - 1).long(), masks.next_seed(device)
    y = pe.embed(ids, weight, None, dropout=0.5)
    expected = masks.factors(seed, (1, width), 0.5, torch.tensor([length - 1]))
    assert torch.equal(y[-1:].cpu().double(), expected)
    (grad,) = torch.autograd.grad(y, weight, y.detach())
    assert torch.equal(grad[1:].cpu().double(), expected.square())


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
def test_rate_and_independence(p):
    """Each statistic is within five standard deviations."""
    ids, weight = torch.zeros(32, 128, dtype=torch.int64), torch.ones(1, 256)
    first, second = (pe.embed(ids, weight, None, dropout=p).eq(0).double() for _ in range(2))
    first, second = ((mask - p) / math.sqrt(p * (1 - p)) for mask in (first, second))
    statistics = [first, first * second]
    statistics += [first * first.roll(lag, dim) for dim in range(3) for lag in (1, 2, 8)]
    for each in statistics:
        assert each.mean().abs() < 5 / math.sqrt(each.numel())
    for dim in range(3):  # no batch row, position or channel is favoured
        means = first.transpose(0, dim).flatten(1).mean(1)
        assert means.abs().max() < 5 / math.sqrt(first.numel() / len(means))


def test_zero_and_eval_mode_change_no_bit_and_draw_nothing(device):
    ids, sinusoid = torch.randint(5, (2, 3), device=device), pe.Sinusoidal(8)
    embedding = pe.Embedding(5, 8, sinusoid, scale=2.0, dropout=0.5, device=device).eval()
    expected, seed = pe.embed(ids, embedding.weight, sinusoid, scale=2.0), masks.next_seed(device)
    assert_same_bits(pe.embed(ids, embedding.weight, sinusoid, scale=2.0, dropout=0), expected)
    assert_same_bits(embedding(ids), expected)
    assert_same_bits(sinusoid(expected, dropout=0.5), sinusoid(expected))
    assert masks.next_seed(device) == seed
    # The function drops whatever the mode of its encoding, and the modules once they train.
    assert pe.embed(ids, embedding.weight, sinusoid, dropout=0.5).eq(0).any()
    assert embedding.train()(ids).eq(0).any() and sinusoid(expected, dropout=0.5).eq(0).any()


def test_at_one_all_is_zero(device):
    embedding = pe.Embedding(5, 8, pe.Learned(3, 8), dropout=1).to(device)
    y = embedding(torch.randint(5, (2, 3), device=device))
    y.sum().backward()
    assert not y.any() and not any(each.grad.any() for each in embedding.parameters())


def test_the_modules_argument_survives_copies():
    ids, module = torch.arange(5), pe.Embedding.from_pretrained(torch.ones(5, 8), None, dropout=0.5)
    assert "dropout=0.5" in repr(module) and list(module.state_dict()) == ["weight"]
    for each in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert each(ids).unique().tolist() == [0, 2]


@pytest.mark.parametrize("name", plain_recipes.NAMES)
def test_the_law_and_its_derivatives_in_float64(name):
    recipe, ids = plain_recipes.make(name), torch.tensor([[0, 2, 2], [1, 2, 0]])
    encoding, positions = recipe.encoding.double(), recipe.positions(3) % 16

    def ours(weight, *table):
        torch.manual_seed(1)
        return pe.embed(ids, weight, encoding, positions=positions, scale=1.5, dropout=0.3)

    leaves = (
        torch.randn(3, WIDTH, dtype=torch.float64, requires_grad=True),
        *encoding.parameters(),
    )
    torch.manual_seed(1)
    mask = masks.factors(masks.next_seed(ids.device), (2, 3, WIDTH), 0.3)
    assert_close(ours(*leaves), recipe.plain(leaves[0][ids] * 1.5, positions) * mask)
    assert gradcheck(ours, leaves) and gradgradcheck(ours, leaves)


def test_backward_keeps_only_the_ids_and_a_seed(device):
    ids, saved = torch.randint(9, (2, 50), device=device), []
    embedding = pe.Embedding(9, 16, pe.Sinusoidal(16), dropout=0.1, device=device)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        pe.Normalized(4)(embedding(ids), dropout=0.1)
    assert sorted(x.untyped_storage().nbytes() for x in saved) == [8, 8, ids.nbytes]


class Twice(torch.nn.Module):
    """Its output and its gradient show each call's mask."""

    def __init__(self, device="cpu"):
        super().__init__()
        self.embedding = pe.Embedding.from_pretrained(
            torch.ones(6, 64, device=device), None, freeze=False, dropout=0.5
        )

    def forward(self, ids):
        return torch.stack((self.embedding(ids), self.embedding(ids)))


def check_masks(run, module, device="cpu"):
    """Calls differ, `manual_seed` repeats them, and backward uses the mask of forward."""
    ids, results = torch.arange(6, device=device), []
    for seed in (1, 1, None):
        seed and torch.manual_seed(seed)
        module.zero_grad()
        y = run(ids)
        y.sum().backward()
        (weight,) = module.parameters()
        assert torch.equal(weight.grad, y.sum(0)) and y.unique().tolist() == [0, 2]
        results.append(y)
    assert torch.equal(results[0], results[1]) and not torch.equal(results[1], results[2])
    assert not torch.equal(*results[0])
    return results[0]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.slow_on("triton")
def test_checkpointing(device, reentrant):
    module, anchor = Twice(device), torch.zeros((), device=device, requires_grad=True)

    def run(ids):
        return checkpoint(lambda x: module(ids) + x, anchor, use_reentrant=reentrant)

    assert torch.equal(check_masks(run, module, device), check_masks(module, module, device))


@pytest.mark.parametrize("how", ["static", "dynamic", "checkpointed"])
def test_inductor(how):
    torch.compiler.reset()
    module = Twice()
    run = module if how != "checkpointed" else lambda x: checkpoint(module, x, use_reentrant=False)
    check_masks(torch.compile(run, fullgraph=True, dynamic=how == "dynamic"), module)


@pytest.mark.parametrize(
    ("how", "setting"),
    [
        ("static", {"activation_memory_budget": 0.0}),
        ("dynamic", {"activation_memory_budget": 0.0}),
        ("checkpointed", {"activation_memory_budget": 0.01}),
        ("exported", {"activation_memory_budget": 0.0}),
        ("static", {"aggressive_recomputation": True}),
    ],
    ids=str,
)
def test_a_compiler_that_saves_memory_draws_no_new_seed(how, setting):
    torch.compiler.reset()
    run = module = Twice()
    if how == "exported":
        run = module = torch.export.export(module, (torch.arange(6),)).module()
    elif how == "checkpointed":
        run = lambda ids: checkpoint(module, ids, use_reentrant=False)  # noqa: E731
    with torch._functorch.config.patch(setting):
        check_masks(torch.compile(run, fullgraph=True, dynamic=how == "dynamic"), module)


class Calling(torch.nn.Module):
    def __init__(self, inner, **options):
        super().__init__()
        self.inner, self.options = inner, options

    def forward(self, x):
        return self.inner(x, **self.options)


IDS, ROWS = torch.arange(6), torch.ones(6, 64)
DROPPING = {
    "Embedding": lambda: (pe.Embedding(6, 64, None, dropout=0.5), IDS),
    "child": lambda: (Calling(pe.Embedding(6, 64, None, dropout=0.5)), IDS),
    "Encoded": lambda: (Calling(pe.Encoded(torch.nn.Embedding(6, 64), None, dropout=0.5)), IDS),
    "wrapped": lambda: (
        pe.Encoded(torch.nn.Sequential(torch.nn.Embedding(6, 64)), None, dropout=0.5),
        IDS,
    ),
    "Learned": lambda: (Calling(pe.Learned(6, 64), dropout=0.5), ROWS),
    "Normalized": lambda: (Calling(pe.Normalized(6), dropout=0.5), ROWS),
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", DROPPING)
def test_an_fx_graph_follows_its_own_mode(name, training):
    module, x = DROPPING[name]()
    traced = torch.fx.symbolic_trace(module.train(training))
    assert traced(x).all() != training
    for graph in (traced, copy.deepcopy(traced), pickle.loads(pickle.dumps(traced))):
        assert not graph.train()(x).all()
        assert torch.equal(graph.eval()(x), module.eval()(x))


@pytest.mark.parametrize("how", ["strict", "non-strict", "reference"])
def test_export(how):
    module, file = Twice(), io.BytesIO()
    shapes, example = [{0: torch.export.Dim("length")}], (torch.arange(4),)
    with pe.use_backend("reference" if how == "reference" else "auto"):
        program = torch.export.export(
            module, example, dynamic_shapes=shapes, strict=how == "strict"
        )
    torch.export.save(program, file)
    file.seek(0)
    loaded = torch.export.load(file).module()
    assert torch.equal(check_masks(loaded, loaded), check_masks(module, module))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap(randomness):
    embed = lambda ids: pe.embed(ids, torch.ones(1, 64), None, dropout=0.5)  # noqa: E731
    first, second = func.vmap(embed, randomness=randomness)(torch.zeros(2, 3, dtype=torch.int64))
    assert torch.equal(first, second) == (randomness == "same")


@pytest.mark.parametrize("op", ["embed", "embed_backward"])
@pytest.mark.slow_on("triton", "cuda")
def test_opcheck(device, op):
    ids, rope = torch.randint(4, (2, 3), device=device), pe.Rotary(8, layout="half")._spec
    options = {"dropout": 0.25, "seed": torch.tensor(9, device=device), "token_numbers": ids + 5}
    options |= {"spec": rope, "positions": ids, "offset": 1}
    if op == "embed":
        ops.opcheck(EmbedArgs(ids, torch.randn(4, 8, device=device).requires_grad_(), **options))
    else:
        grad = torch.randn(2, 3, 8, device=device).requires_grad_()
        ops.opcheck(EmbedBackwardArgs(ids, grad, num_rows=4, **options))


def test_a_numpy_probability():
    y = pe.embed(torch.arange(4), torch.ones(4, 8), None, dropout=numpy.float32(0.5))
    assert y.unique().tolist() == [0, 2]


def test_threads_that_share_a_frequent_ids_channels_mask_each_their_own():
    ids, before = torch.zeros(1, 2048).long(), torch.get_num_threads()
    weight = torch.ones(1, 128, requires_grad=True)
    y = pe.embed(ids, weight, None, dropout=0.5)
    torch.set_num_threads(3)
    try:
        (grad,) = torch.autograd.grad(y.sum(), weight)
    finally:
        torch.set_num_threads(before)
    assert torch.equal(grad, y.sum(1))


@pytest.mark.parametrize("argument", ["dropout", "out"])
def test_a_compiler_without_the_private_names_is_refused(argument, monkeypatch):
    def call(x):
        if argument == "out":
            return pe.Rotary(8, layout="half")(x, out=x)
        return pe.Sinusoidal(8)(x, dropout=0.5)

    torch.compiler.reset()
    monkeypatch.setattr("pe_kernels.core.private_compile._translator", lambda: None)
    with pytest.raises(Exception, match=f"{argument} cannot be compiled on torch"):
        torch.compile(call, fullgraph=True, backend="aot_eager")(torch.ones(3, 8))
