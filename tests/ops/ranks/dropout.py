"""Dropout on DTensors gives the mask of one process, however the ranks are seeded."""

import itertools

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import pe_kernels as pe
from tests.ops.ranks import case
from tests.ops.ranks.dtensors import FIXED, ROPE, S0, S1, S2, R, check, floats, gathered, spread


def seeded(function):
    """Only the first rank's seed may count. The ranks then go on to draw the same numbers."""

    def run(x, *rest):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(5 + (torch.distributed.get_rank() if isinstance(x, DTensor) else 0))
            return function(x, *rest)

    return run


@case()
def dropout_of_shards_and_replicas(mesh):
    function = seeded(lambda x: FIXED["sinusoidal"](x, seq_dim=2, dropout=0.5))
    for shape, placement in itertools.product([(3, 3, 5), (1, 1, 1)], [R, S0, S1, S2]):
        check(mesh, function, (floats(*shape, 8), placement), local=False)
    x = torch.randn(5, 3, 2, 8).transpose(0, 2).requires_grad_()
    check(mesh, function, (x, S2), local=False)


@case("replicated", "vocabulary", "width")
def dropout_of_a_lookup(mesh, kind):
    held = {"replicated": R, "vocabulary": S0, "width": S1}[kind]
    options = {"scale": 2.0, "padding_idx": 1, "encode_padding": False, "dropout": 0.3}
    function = seeded(lambda ids, weight: pe.embed(ids, weight, ROPE, **options))
    for placement in (R, S0, S1):
        ids = torch.randint(5, (3, 5))
        check(mesh, function, (ids, placement), (floats(5, 8), held), local=False)


@case()
def compiled_dropout(mesh):
    torch.compiler.reset()
    function = torch.compile(
        lambda x: FIXED["normalized"](x, dropout=0.5), fullgraph=True, backend="aot_eager"
    )
    x = torch.ones(2, 5, 8)
    expected = seeded(lambda x: FIXED["normalized"](x, dropout=0.5))(x)
    assert torch.equal(gathered(seeded(function)(spread(x, mesh, S1))), expected)


@case(world=4)
def dropout_over_two_mesh_dims(mesh):
    mesh = init_device_mesh("cpu", (2, 2))
    function = seeded(lambda x: FIXED["sinusoidal"](x, dropout=0.5))
    for placements in [(S0, S1), (S1, S1), (R, S1)]:
        check(mesh, function, (floats(3, 7, 8), placements), local=False)
