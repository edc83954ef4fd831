import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pe_kernels as pe
from pe_kernels.positions import from_mask, grid, packed
from tests.support import torchscript

seeded = settings(max_examples=40, deadline=None, derandomize=True, database=None)


@seeded
@given(st.lists(st.booleans(), max_size=20), st.sampled_from([torch.bool, torch.uint8, torch.long]))
def test_from_mask_counts_true_entries(flags, dtype):
    counter = itertools.count()
    result = from_mask(torch.tensor([flags, flags], dtype=dtype))
    assert result.dtype == torch.int64
    assert result.tolist() == [[next(counter) if flag else 0 for flag in flags]] * 2


def test_from_mask_counts_past_the_range_of_its_dtype():
    assert from_mask(torch.full((300,), 7, dtype=torch.uint8)).tolist() == list(range(300))


@seeded
@given(st.lists(st.integers(0, 6), max_size=8), st.integers(0, 3))
def test_packed_restarts_for_each_sequence(lengths, spare):
    edges = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    result = packed(edges, sum(lengths) + spare)
    assert result.dtype == torch.int64
    assert result.tolist() == [p for length in [*lengths, spare] for p in range(length)]


@pytest.mark.parametrize("sizes", [(4,), (2, 3), (2, 1, 3), (3, 0)])
def test_grid_is_row_major(sizes):
    cells = list(itertools.product(*map(range, sizes)))
    assert grid(*sizes).shape == (len(cells), len(sizes))
    assert grid(*sizes).tolist() == [list(cell) for cell in cells]


def test_no_value_is_read_off_the_cpu():
    # A meta tensor has no values, so reading one would raise.
    ones = torch.ones(4, dtype=torch.long, device="meta")
    results = from_mask(ones), packed(ones, 9), grid(2, 3, device="meta")
    assert [(x.is_meta, x.shape) for x in results] == [(True, (4,)), (True, (9,)), (True, (6, 2))]


def test_compiles_whole_for_any_length():
    def positions(mask, edges):
        return from_mask(mask), packed(edges, mask.shape[0]), grid(2, mask.shape[0])

    graphs = []
    compiled = torch.compile(
        positions, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for length in range(4, 9):
        inputs = torch.rand(length) < 0.5, torch.tensor([0, 2, length])
        torch.testing.assert_close(compiled(*inputs), positions(*inputs))
    assert len(graphs) <= 2


class Packing(torch.nn.Module):
    def forward(self, edges):
        return packed(edges, 5)


TRACERS = {
    "compile": lambda edges: torch.compile(Packing(), fullgraph=True),
    "export": lambda edges: torch.export.export(Packing(), (edges,)).run_decompositions().module(),
    "jit": lambda edges: torchscript.trace(Packing(), edges),
    "vmap": lambda edges: lambda edges: torch.vmap(Packing())(edges[None])[0],
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", TRACERS)
def test_entries_that_cannot_be_read_are_asserted(tracer):
    good = torch.tensor([0, 2, 4])
    traced = TRACERS[tracer](good)
    assert traced(good).tolist() == [0, 1, 0, 1, 0]
    for bad in ([0, 3, 2], [1, 2, 4], [0, 2, 6], [-4, -5, -9]):
        with pytest.raises((RuntimeError, IndexError), match=r"cu_seqlens must|out of (bou|ran)"):
            traced(torch.tensor(bad))


def test_packed_and_padded_input_match_separate_runs(device):
    rope, x = pe.Rotary(4, layout="half"), torch.randn(5, 2, 4, device=device)
    apart = torch.cat([rope(part, seq_dim=0) for part in x.split([2, 3])])
    edges = torch.tensor([0, 2, 5], device=device)
    assert torch.equal(rope(x, positions=packed(edges, 5), seq_dim=0), apart)
    mask = torch.tensor([0, 0, 1, 1, 1], device=device)
    assert torch.equal(rope(x, positions=from_mask(mask), seq_dim=0)[2:], apart[2:])


@pytest.mark.parametrize(
    ("function", "args", "error", "message"),
    [
        (from_mask, ([1, 0],), TypeError, "mask must be a tensor, got list"),
        (from_mask, (torch.zeros(3),), TypeError, "dtype of mask .* got torch.float32"),
        (from_mask, (torch.tensor(True),), ValueError, "mask must have a sequence dim"),
        (packed, ([0, 2], 2), TypeError, "cu_seqlens must be a tensor"),
        (packed, (torch.zeros(2), 2), TypeError, "dtype of cu_seqlens"),
        (packed, (torch.tensor([[0, 2]]), 2), ValueError, r"cu_seqlens .* got \(1, 2\)"),
        (packed, (torch.zeros(0).long(), 2), ValueError, r"cu_seqlens .* got \(0,\)"),
        (packed, (torch.tensor([3, 5]), 5), ValueError, "start at 0, got 3"),
        (packed, (torch.tensor([0, 3, 2]), 5), ValueError, "never fall, got 3 then 2 at index 1"),
        (packed, (torch.tensor([0, 6]), 5), ValueError, "total = 5 or before, got 6"),
        (packed, (torch.tensor([0]), -1), ValueError, "total must be in"),
        (packed, (torch.tensor([0]), torch.tensor(1.5)), TypeError, "total must be an int"),
        (grid, (), ValueError, "number of sizes"),
        (grid, (2, -1), ValueError, "sizes .* got -1"),
        (grid, ((2, 3),), TypeError, "sizes must be an int, got tuple"),
    ],
)
def test_bad_input(function, args, error, message):
    with pytest.raises(error, match=message):
        function(*args)
