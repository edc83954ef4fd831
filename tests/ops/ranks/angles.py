"""`RotaryTable` and `LearnedRotary` on DTensors and under FSDP2, against one process."""

import copy
import itertools

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import pe_kernels as pe
from tests.ops.ranks import case
from tests.ops.ranks.dtensors import S0, S1, S2, R, check, check_compiled, floats, spread
from tests.ops.ranks.training import Model, load_whole, train_beside

FREQUENCIES = [[0.9, 0.2], [0.6, 0.05]]


def by_table(q, k, cos, sin, seq_dim=2):
    return pe.RotaryTable(cos, sin, layout="half")(q, k, seq_dim=seq_dim)


def by_frequencies(q, k, frequencies, positions=None):
    rope = pe.LearnedRotary(torch.ones(4), layout="half")
    del rope.frequencies
    rope.frequencies = frequencies
    return pe.norm_rotate(q * 0.1, k * 0.1, rope, eps=1.0, positions=positions, seq_dim=2)


def pair(placement, heads=(4, 2), batch=3, length=5):
    return [(floats(batch, count, length, 8), placement) for count in heads]


@case()
def each_rank_takes_its_part_of_a_table(mesh):
    shapes = [(5, 8), (1, 5, 4), (3, 5, 8), (3, 1, 1, 8), (1, 3, 5, 4)]
    for placement, how, shape in itertools.product([R, S0, S1, S2], [None, R, S0], shapes):
        table = [(torch.randn(shape), how) for _ in range(2)]
        inputs = *pair(placement, (3, 3)), *table
        check(mesh, by_table, *inputs, gives=[placement] * 2, local=how != S0)
    table = [(torch.randn(1, 8), None) for _ in range(2)]  # the second rank holds no token
    check(mesh, by_table, *pair(S2, length=1), *table, gives=[S2] * 2)
    for how in (None, R):
        table = [(floats(1, 1, 5, 8), how) for _ in range(2)]
        check(mesh, lambda *x: by_table(*x, None), *pair(S2), *table, gives=[S2] * 2, local=False)


@case()
def learned_frequencies_of_shards(mesh):
    for placement, how in itertools.product([R, S0, S1, S2], [R, S0]):
        for shape, heads in [((4,), (4, 2)), ((2, 4), (4, 2)), ((3, 4), (9, 3))]:
            inputs = *pair(placement, heads), (floats(*shape), how)
            is_local = how == R and (placement != S1 or shape != (2, 4))
            check(mesh, by_frequencies, *inputs, gives=[placement] * 2, local=is_local)
    check(mesh, by_frequencies, *pair(S1), (floats(2, 4), S0), gives=[S1] * 2)
    mixed = (floats(2, 2, 4), S1), (torch.randint(9, (5, 2)), None)
    check(mesh, by_frequencies, *pair(S1), *mixed, gives=[S1] * 2)
    with pytest.raises(TypeError, match="frequencies must be a DTensor"):
        by_frequencies(*(spread(x, mesh, S0) for x, _ in pair(S0)), floats(4))


@case(world=4)
def a_rank_that_holds_no_head(mesh):
    check(mesh, by_frequencies, *pair(S1, (6, 3)), (floats(3, 4), R), gives=[S1] * 2)
    mesh = init_device_mesh("cpu", (2, 2))
    inputs = *pair((S2, S1)), (floats(2, 4), (R, S0))
    check(mesh, by_frequencies, *inputs, gives=[(S2, S1)] * 2)


@case()
def compiled_with_angles_as_tensors(mesh):
    rope = pe.LearnedRotary(torch.ones(2, 4), layout="half", seq_dim=2)

    def both(q, k, cos, sin, frequencies):
        q, k = by_table(q, k, cos, sin)
        return torch.func.functional_call(rope, {"frequencies": frequencies}, (q, k))

    table = [(torch.rand(5, 8), None) for _ in range(2)]
    check_compiled(mesh, both, *pair(S2), *table, (floats(2, 4), R), gives=[S2] * 2)


class WithLearnedRotary(Model):
    offset = 0  # a far one would make the gradient too large to compare

    def __init__(self):
        super().__init__("sinusoidal", tied=False)
        self.rope = pe.LearnedRotary(FREQUENCIES, layout="half")


@case()
def fsdp_trains_the_frequencies(mesh):
    single = WithLearnedRotary()
    with torch.device("meta"):
        model = WithLearnedRotary()
    fully_shard(model, mesh=mesh).to_empty(device="cpu")
    model.rope.reset_parameters()
    assert torch.equal(model.rope.frequencies.full_tensor(), torch.tensor(FREQUENCIES))
    load_whole(model, single, mesh)
    train_beside(model, single, mesh)


@case()
def fsdp_mixed_precision_is_refused_until_the_frequencies_are_apart(mesh):
    single, ids = WithLearnedRotary(), torch.randint(9, (2, 5))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    with pytest.raises(TypeError, match="call fully_shard on the LearnedRotary"):
        fully_shard(copy.deepcopy(single), mesh=mesh, mp_policy=policy)(ids)
    model = copy.deepcopy(single)
    fully_shard(model.rope, mesh=mesh)
    loss, expected = fully_shard(model, mesh=mesh, mp_policy=policy)(ids), single.bfloat16()(ids)
    torch.autograd.backward([loss, expected])
    assert torch.equal(loss, expected)
    assert torch.equal(model.rope.frequencies.grad.full_tensor(), single.rope.frequencies.grad)
