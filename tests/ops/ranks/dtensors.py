"""Calls on DTensors, against the same calls on whole tensors."""

import functools
import itertools

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing import assert_close

import pe_kernels as pe
from tests.ops.ranks import case

R, P = Replicate(), Partial()
S0, S1, S2, S3 = map(Shard, range(4))
FAR = 2**24 + 1
ROPE = pe.Rotary(8, layout="half")
FIXED = {
    "sinusoidal": pe.Sinusoidal(8),
    "rotary": ROPE,
    "partial_rotary": pe.Rotary(4, layout="interleaved", start=2),
    "normalized": pe.Normalized(16),
}


def spread(whole, mesh, placements):
    """``whole`` as a DTensor leaf, or as a plain one for None."""
    x = whole.detach().clone()
    if placements is not None:
        placements = placements if isinstance(placements, tuple) else (placements,)
        cuts = [R if each == P else each for each in placements]
        local = distribute_tensor(x, mesh, cuts, src_data_rank=None).to_local()
        for dim, each in enumerate(placements):
            if each == P:  # unequal parts whose sum is exact
                local = local * (-1, 2)[mesh.get_local_rank(dim)]
        x = DTensor.from_local(local, mesh, placements, shape=x.shape, stride=x.stride())
    return x.requires_grad_(whole.requires_grad)


def gathered(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def listed(outputs):
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def check(mesh, function, *inputs, gives=None, local=True, compiled=None):
    """Compare values, bit for bit, and gradients. ``inputs`` are (whole tensor, placements).

    ``gives`` holds the placements of each output, and ``local`` forbids communication.
    """
    wholes = [spread(x, mesh, None) for x, _ in inputs]
    parts = [spread(x, mesh, placements) for x, placements in inputs]
    expected = listed(function(*wholes))
    cotangents = [torch.randn_like(y) for y in expected]
    torch.autograd.backward(expected, cotangents)

    def run(parts):
        outputs = listed((compiled or function)(*parts))
        pairs = zip(cotangents, outputs, strict=True)
        incoming = [spread(g, mesh, y.placements) for g, y in pairs]
        leaves = [part for part in parts if part.requires_grad]
        return outputs, torch.autograd.grad(outputs, leaves, incoming)

    if local and not compiled:  # a run of its own, since a mode changes the route to the kernels
        with CommDebugMode() as mode:
            run([part.clone() for part in parts])  # its module hooks refuse leaves
        assert mode.get_total_counts() == 0, mode.get_comm_counts()
    outputs, gradients = run(parts)
    for y, placements in zip(outputs, gives or [inputs[0][1]], strict=True):
        assert y.placements == (placements if isinstance(placements, tuple) else (placements,))
    for y, whole in zip(outputs, expected, strict=True):
        exact = {} if compiled else {"rtol": 0, "atol": 0}
        assert_close(y.full_tensor(), whole, **exact)
    assert_close(list(map(gathered, gradients)), [x.grad for x in wholes if x.requires_grad])


def floats(*shape, **options):
    return torch.randn(shape, **options).requires_grad_()


def rope(q, k=None, positions=None, offset=FAR):
    return ROPE(q, k, positions=positions, offset=offset, seq_dim=2)


def learned(x, table, **options):
    return torch.func.functional_call(pe.Learned(*table.shape), {"weight": table}, (x,), options)


def embed_learned(ids, weight, table, **options):
    encoding = pe.Learned(*table.shape)
    del encoding.weight
    encoding.weight = table
    return pe.embed(ids, weight, encoding, **options)


def check_compiled(mesh, function, *inputs, backend="aot_eager", **options):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend=backend)
    check(mesh, function, *inputs, compiled=compiled, **options)


# First, so that the sharding module is imported while Dynamo traces.
@case("aot_eager", "inductor")
def compiled_rotation(mesh, backend):
    q, k = (floats(3, 4, 5, 8), S2), (floats(3, 2, 5, 8), S1)
    check_compiled(mesh, rope, q, k, gives=[S2, S1], backend=backend)


@case(*FIXED)
def token_shards_stay(mesh, name):
    encode = functools.partial(FIXED[name], offset=FAR, seq_dim=2)
    # Even, uneven, and with nothing on the second rank.
    for shape, placement in itertools.product([(2, 4, 6), (3, 3, 5), (1, 1, 1)], [R, S0, S1, S2]):
        check(mesh, encode, (floats(*shape, 8), placement))


@case()
def second_rank_continues_the_sequence(mesh):
    x = spread(torch.zeros(5, 2), mesh, S0)
    angles = torch.tensor([[0.0, 1, 2], [3, 4]][mesh.get_rank()], dtype=torch.float64) + FAR
    expected = torch.stack((angles.sin(), angles.cos()), -1)
    assert_close(pe.Sinusoidal(2)(x, offset=FAR).to_local().double(), expected, rtol=0, atol=1e-6)
    check(mesh, lambda x: ROPE(x, offset=2**63 - 2), (floats(5, 8), S0))


@case()
def table_of_sharded_positions(mesh):
    positions = torch.arange(5) + FAR
    table = FIXED["sinusoidal"].table(spread(positions, mesh, S0))
    assert table.placements == (S0,)
    assert torch.equal(table.full_tensor(), FIXED["sinusoidal"].table(positions))


@case()
def other_layouts(mesh):
    for placement in (S0, S1):
        check(mesh, lambda x: ROPE(x, seq_dim=0), (floats(5, 3, 8), placement))
        check(mesh, ROPE, (floats(3, 5, 8, dtype=torch.bfloat16), placement))
        packed = (floats(5, 4, 8), placement), (floats(5, 1, 8), placement)
        check(mesh, lambda q, k: ROPE(q, k, seq_dim=0), *packed, gives=[placement] * 2)
    # The output keeps the input's order in memory, so this view must work, after a gather too.
    for placement, gives in ((S0, S0), (S1, S1), (S3, R)):
        check(
            mesh,
            lambda x: rope(x.transpose(1, 2)).transpose(1, 2).view(2, 6, 32),
            (floats(2, 6, 4, 8), placement),
            gives=[gives],
            local=placement != S3,
        )


@case()
def query_and_key_keep_their_own_placements(mesh):
    for first, second in itertools.product([R, S0, S1, S2], repeat=2):
        q, k = (floats(3, 4, 5, 8), first), (floats(3, 1, 5, 8), second)
        check(mesh, rope, q, k, gives=[first, second])
    q, k = (floats(3, 4, 5, 8), S2), (floats(3, 2, 5, 8), S2)
    check(mesh, lambda q, k: rope(q, k)[0], q, (k[0].detach(), S2))


@case("plain", "replicated")
def whole_positions_and_offsets(mesh, kind):
    how = None if kind == "plain" else R
    for placement in (S0, S1, S2):
        q = (floats(3, 2, 5, 8), placement)
        for shape in [(5,), (1, 5), (3, 5)]:
            check(mesh, lambda q, p: rope(q, None, p), q, (torch.randint(FAR, shape), how))
        for shape in [(), (1,), (3,)]:
            check(mesh, lambda q, o: rope(q, offset=o), q, (torch.randint(FAR, shape), how))
    for placement, shape in itertools.product((S0, S1), [(5, 1), (5, 3)]):
        inputs = (floats(5, 3, 8), placement), (torch.rand(shape) * 99, how)
        check(mesh, lambda x, p: ROPE(x, positions=p, seq_dim=0), *inputs)
    axial = pe.Axial(pe.Sinusoidal(4), pe.Sinusoidal(4))
    for placement, shape in itertools.product((S0, S1), [(5, 2), (3, 5, 2)]):
        inputs = (floats(3, 5, 8), placement), (torch.randint(99, shape), how)
        check(mesh, lambda x, p: axial(x, positions=p, offset=3), *inputs)


@case()
def sharded_positions_and_offsets(mesh):
    q, positions, offsets = floats(3, 2, 5, 8), torch.randint(FAR, (3, 5)), torch.randint(FAR, (3,))
    for own, theirs in itertools.product([R, S0, S1, S2], [S0, S1]):
        alike = S0 if theirs == S0 else S2
        check(
            mesh,
            lambda q, p, o: rope(q, None, p, o),
            *((q, own), (positions, theirs), (offsets, S0 if own == S0 else None)),
            gives=[alike if own == R else own],
            local=own == alike,
        )
    check(mesh, lambda q, o: rope(q, offset=o), (q, S2), (offsets, S0), local=False)
    check(mesh, lambda q, p: rope(q, None, p), (q, S0), (positions[:1], S0), local=False)


@case()
def gradient_of_positions(mesh):
    for placement, how in itertools.product([S0, S1, S2], [None, R, S0]):
        inputs = (floats(3, 2, 5, 8), placement), (floats(5), how)
        check(mesh, lambda q, p: rope(q, None, p), *inputs, local=False)


@case()
def channel_shards_and_partial_sums_are_gathered(mesh):
    for encoding, placement in itertools.product(FIXED.values(), [S2, P]):
        check(mesh, encoding, (floats(3, 5, 8), placement), gives=[R], local=False)
    q, k = (floats(3, 4, 5, 8), S1), (floats(3, 2, 5, 8), P)
    check(mesh, rope, q, k, gives=[S1, R], local=False)


@case()
def strided_shards_are_gathered_or_refused(mesh):
    x = floats(2, 8, 8), _StridedShard(1, split_factor=2)
    try:
        spread(x[0], mesh, x[1]).full_tensor()
    except ValueError:  # torch 2.11 cannot gather this one
        with pytest.raises(ValueError, match="_StridedShard"):
            ROPE(spread(x[0], mesh, x[1]))
    else:
        check(mesh, ROPE, x, gives=[R], local=False)


@case()
def learned_table(mesh):
    for placement, how in itertools.product([R, S0, S1], [R, S0, S1]):
        inputs = (floats(3, 5, 8), placement), (floats(9, 8), how)
        check(mesh, lambda x, t: learned(x, t, offset=2, scale=2.0), *inputs, local=how == R)


@case(*FIXED, "none")
def embedding(mesh, name):
    ids = torch.randint(7, (3, 5))
    embed = functools.partial(pe.embed, encoding=FIXED.get(name), offset=FAR, scale=3.0)
    for placement, how in itertools.product([R, S0, S1], repeat=2):
        check(mesh, embed, (ids, placement), (floats(7, 8), how), local=how == R)


@case("replicated", "vocabulary", "width")
def embedding_options(mesh, kind):
    how = {"replicated": R, "vocabulary": S0, "width": S1}[kind]
    compare = functools.partial(check, mesh, local=False)
    ids, weight = torch.arange(15).view(3, 5) % 7, (floats(7, 8), how)
    for placement, padding_idx, encoded in [(R, 0, True), (S0, -1, False), (S1, 4, False)]:
        options = {"padding_idx": padding_idx, "encode_padding": encoded, "scale": 3.0}
        embed = functools.partial(embed_learned, **options)
        compare(embed, (ids.int(), placement), weight, (floats(9, 8), how))
    for placement in (S0, S1, S2):
        cube = (torch.randint(7, (1, 3, 5)), placement)
        positions = (torch.randint(FAR, (1, 3, 5)), None)
        compare(lambda i, w, p: pe.embed(i, w, ROPE, positions=p), cube, weight, positions)
        compare(lambda i, w: pe.embed(i, w, ROPE, seq_dim=1), cube, weight)
    compare(lambda i, w: pe.embed(i, w, None), (torch.tensor(3), R), weight)
    # The second rank holds none of the weight, or none of the ids.
    compare(lambda i, w: pe.embed(i, w, pe.Normalized(4)), (ids * 0, S1), (floats(1, 1), how))
    compare(lambda i, w: pe.embed(i, w, ROPE), (ids[:1], S0), weight)

    half = torch.randn(7, 8, dtype=torch.bfloat16)
    embed = functools.partial(pe.embed, encoding=FIXED["sinusoidal"], scale=3**0.5)
    y = embed(spread(ids, mesh, R), spread(half, mesh, how))
    assert torch.equal(y.full_tensor(), embed(ids, half))  # still rounded once
    for bad in (-1, 7):
        with pytest.raises(IndexError, match=rf"ids must be in \[0, 7\), got {bad}"):
            embed(spread(torch.tensor([0, bad]), mesh, R), spread(half, mesh, how))


@case()
def sharded_vocabulary_costs_one_collective(mesh):
    for placement, collective in ((R, "all_reduce"), (S1, "reduce_scatter")):
        ids, weight = spread(torch.randint(8, (2, 6)), mesh, placement), floats(8, 8)
        weight = spread(weight, mesh, S0)
        with CommDebugMode() as mode:
            y = pe.embed(ids, weight, ROPE)
        counts = {str(op): count for op, count in mode.get_comm_counts().items()}
        assert [count for op, count in counts.items() if collective in op] == [1]
        assert mode.get_total_counts() == (1 if placement == R else 2)  # and one for the ids
        y.sum().backward()
        assert weight.grad.placements == (S0,)


@case()
def refusals(mesh):
    whole, ids = torch.randn(4, 8), torch.tensor([0, 1])
    x = spread(whole, mesh, S0)
    for name, call in {
        "k": lambda: ROPE(x, whole),
        "x": lambda: ROPE(whole, positions=spread(torch.arange(4), mesh, R)),
        "ids": lambda: pe.embed(ids, x, ROPE),
        "weight": lambda: pe.embed(spread(ids, mesh, R), whole, ROPE),
        "the learned table": lambda: pe.Learned(4, 8)(x),
    }.items():
        with pytest.raises(TypeError, match=f"^{name} must be a DTensor"):
            call()
    for call in (
        lambda: ROPE(whole, x),
        lambda: ROPE(whole, offset=spread(torch.tensor(1), mesh, R)),
        lambda: learned(whole, x),
    ):
        with pytest.raises(TypeError, match=r"^x must be a DTensor"):
            call()
    with pytest.raises(ValueError, match=r"positions must have shape \(4,\), got \(2,\)"):
        ROPE(x, positions=torch.arange(2))  # this rank's, where the global ones belong
    with pytest.raises(ValueError, match="k must be on DeviceMesh"):
        ROPE(x, spread(whole, init_device_mesh("cpu", (1, 2)), (R, S0)))
    with pytest.raises(ValueError, match="sparse must be False"):
        pe.embed(spread(ids, mesh, R), spread(floats(4, 8), mesh, R), ROPE, sparse=True)
    miscut = whole.split((1, 3))[mesh.get_rank()]
    with pytest.raises(ValueError, match=r"must be cut as torch\.chunk cuts it"):
        ROPE(DTensor.from_local(miscut, mesh, [S0], shape=whole.shape, stride=whole.stride()))


@case()
def modes_without_gradients(mesh):
    whole, ids = floats(7, 8), torch.randint(7, (2, 5))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            y = pe.embed(spread(ids, mesh, S1), spread(whole, mesh, S0), ROPE)
            assert torch.equal(y.full_tensor(), pe.embed(ids, whole, ROPE))


@case()
def input_that_is_still_arriving(mesh):
    whole = torch.randn(6, 8)
    arriving = spread(whole, mesh, S0).redistribute(mesh, [R], async_op=True)
    assert torch.equal(ROPE(arriving).to_local(), ROPE(whole))
    arriving = spread(whole, mesh, S0).redistribute(mesh, [R], async_op=True)
    assert torch.equal(ROPE(arriving.to_local()), ROPE(whole))


@case()
def rank_outside_the_mesh(mesh):
    whole = torch.randn(5, 8)
    y = ROPE(distribute_tensor(whole, DeviceMesh("cpu", [1]), [S0]))
    assert y.shape == whole.shape
    assert torch.equal(y.to_local(), ROPE(whole) if mesh.get_rank() == 1 else torch.empty(0))


@case(world=4)
def two_mesh_dims(mesh):
    mesh = init_device_mesh("cpu", (2, 2))
    positions = (torch.randint(FAR, (3, 5)), None)
    for placements in itertools.product([R, S0, S1, S2], repeat=2):
        q = (floats(3, 2, 5, 8), placements)  # twice on the sequence: 2, 1, 1 and 1 tokens
        check(mesh, rope, q)
        check(mesh, lambda q, p: rope(q, None, p), q, positions)
    q, k = (floats(3, 4, 5, 8), (S2, S1)), (floats(3, 1, 5, 8), (S2, R))
    check(mesh, rope, q, k, gives=[(S2, S1), (S2, R)])
    for placements, gives in [
        ((P, S2), (R, S2)),
        ((S2, S3), (S2, R)),
        ((_StridedShard(2, split_factor=2), S2), (R, R)),
    ]:
        check(mesh, rope, (floats(2, 2, 8, 8), placements), gives=[gives], local=False)


@case(world=4)
def two_mesh_dims_embedding(mesh):
    mesh = init_device_mesh("cpu", (2, 2))
    ids = torch.arange(15).view(3, 5) % 5
    embed = functools.partial(embed_learned, offset=1, scale=3.0, padding_idx=3)
    for placements, how in itertools.product(
        [(R, R), (S0, R), (S0, S1), (S1, S1)], [(R, R), (R, S0), (S0, S0), (S0, S1), (S1, R)]
    ):
        inputs = (ids, placements), (floats(5, 8), how), (floats(6, 8), how)
        check(mesh, embed, *inputs, local=how == (R, R))


@case(world=4)
def four_ranks_of_which_one_holds_nothing(mesh):
    check(mesh, ROPE, (floats(5, 8), S0))
    inputs = (torch.arange(5), S0), (floats(5, 8), S0)
    check(mesh, lambda i, w: pe.embed(i, w, ROPE), *inputs, local=False)


@case()
def compiled_with_positions(mesh):
    inputs = (floats(3, 2, 5, 8), S0), (torch.randint(FAR, (3, 5)), None), (torch.arange(3), S0)
    check_compiled(mesh, lambda q, p, o: rope(q, None, p, o), *inputs)


@case("replicated", "vocabulary", "width")
def compiled_embedding(mesh, kind):
    how = {"replicated": R, "vocabulary": S0, "width": S1}[kind]
    options = {"scale": 3.0, "padding_idx": 5, "encode_padding": False}
    inputs = (torch.arange(18).view(3, 6) % 7, S1), (floats(7, 8), how)
    check_compiled(mesh, lambda i, w: pe.embed(i, w, FIXED["sinusoidal"], **options), *inputs)


@case()
def compiled_for_changing_lengths_and_offsets(mesh):
    torch.compiler.reset()
    compiled = torch.compile(rope, fullgraph=True, backend="aot_eager")
    for length, offset in [(4, 2), (6, 9), (12, FAR), (7, 5), (11, 6), (1, 3)]:
        options = {"offset": offset}
        check(
            mesh,
            functools.partial(rope, **options),
            (floats(2, 3, length, 8), S2),
            compiled=functools.partial(compiled, **options),
        )


@case(world=4)
def a_dim_that_is_cut_against_the_order_of_the_mesh(mesh):
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry

    mesh, whole = init_device_mesh("cpu", (2, 2)), torch.randn(2, 8, 8)
    positions, (first, second) = torch.randint(99, (2, 8)), mesh.get_coordinate()

    def against(x):
        usual, order = spread(x, mesh, (S1, S1)), (ShardOrderEntry(1, (1, 0)),)
        spec = DTensorSpec(mesh, usual.placements, usual._spec.tensor_meta, order)
        return DTensor(x.chunk(4, 1)[2 * second + first].clone(), spec, requires_grad=False)

    assert torch.equal(against(whole).full_tensor(), whole)
    assert torch.equal(ROPE(against(whole)).full_tensor(), ROPE(whole))
    y = ROPE(spread(whole, mesh, (S1, S1)), positions=against(positions))
    assert torch.equal(y.full_tensor(), ROPE(whole, positions=positions))


@case()
def a_compiled_graph_is_cached(mesh):
    from torch._dynamo.utils import counters

    x = spread(torch.randn(2, 6, 8), mesh, S1)
    counters.clear()
    for _ in range(2):
        torch.compiler.reset()
        assert torch.equal(torch.compile(ROPE, fullgraph=True)(x).to_local(), ROPE(x).to_local())
    assert counters["aot_autograd"]["autograd_cache_hit"] > 0, dict(counters["aot_autograd"])


@case(False, True)
def out(mesh, compiled):
    def step(q, k, cache):
        ROPE(q, k, offset=3, seq_dim=2, out=(q, cache))
        pe.norm_rotate(k, None, ROPE, seq_dim=2, out=k)

    plain = [torch.randn(2, 4, 5, 8), torch.randn(2, 1, 5, 8), torch.zeros(2, 1, 5, 8)]
    q, k, cache = (
        spread(x.clone(), mesh, where) for x, where in zip(plain, (S1, R, S2), strict=True)
    )
    step(*plain)
    (torch.compile(step, fullgraph=True) if compiled else step)(q, k, cache)
    assert all(torch.equal(x.full_tensor(), y) for x, y in zip((q, k, cache), plain, strict=True))
    with pytest.raises(ValueError, match=r"overlaps out\[1\]"):
        ROPE(k, k.clone(), seq_dim=2, out=(cache, cache))
