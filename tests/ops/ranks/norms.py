"""`norm_rotate` on DTensors, against the same call on whole tensors."""

import functools
import itertools

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

import pe_kernels as pe
from tests.ops.ranks import case
from tests.ops.ranks.dtensors import (
    FAR,
    ROPE,
    S0,
    S1,
    S2,
    S3,
    P,
    R,
    check,
    check_compiled,
    floats,
    spread,
)


def normed(q, k, q_weight, k_weight, positions=None, **options):
    place = {"positions": positions, "offset": FAR, "seq_dim": 2}
    return pe.norm_rotate(q, k, ROPE, q_weight, k_weight, **place, **options)


def pair(placement, batch=3, heads=(5, 1), length=5):
    """Uneven, and with no head of k on the second rank."""
    return [(floats(batch, count, length, 8), placement) for count in heads]


@case()
def norm_of_token_shards_needs_no_communication(mesh):
    for placement in (R, S0, S1, S2):
        check(mesh, normed, *pair(placement), (floats(8), R), (floats(8), R), gives=[placement] * 2)


@case()
def norm_weight_shared_by_sharded_heads_gets_a_partial_gradient(mesh):
    q, weight = spread(floats(2, 4, 3, 8), mesh, S1), spread(floats(8), mesh, R)
    y = pe.norm_rotate(q, None, ROPE, weight, seq_dim=2)
    assert torch.autograd.grad(y, weight, y.detach())[0].placements == (P,)


@case("per head", "across heads")
def norm_weights_for_each_head(mesh, kind):
    function = functools.partial(normed, across_heads=kind == "across heads")
    for placement, held in itertools.product([S0, S1, S2], [R, S0]):
        weights = [(floats(5 * 8), held), (floats(1, 8), held)]
        local = held == R and not (placement == S1 and kind == "across heads")
        check(mesh, function, *pair(placement), *weights, gives=[placement] * 2, local=local)


@case()
def norm_of_mixed_placements(mesh):
    q, k, weights = (floats(3, 4, 5, 8), S2), (floats(3, 2, 5, 8), S3), [(floats(8), R)] * 2
    positions = (torch.randint(99, (3, 5)), None)
    check(mesh, normed, q, k, *weights, positions, gives=[S2, R], local=False)
    alone = functools.partial(pe.norm_rotate, encoding=None)
    check(mesh, alone, q, (floats(1, 2, 7, 8), S2), gives=[S2, S2])
    with pytest.raises(TypeError, match="q_weight must be a DTensor"):
        normed(spread(q[0], mesh, S1), None, floats(8), None)


@case()
def compiled_norm(mesh):
    function = functools.partial(normed, across_heads=True)
    weights = [(floats(4 * 8), R), (floats(8), R)]
    check_compiled(mesh, function, *pair(S1, heads=(4, 2)), *weights, gives=[S1, S1])
    check_compiled(mesh, normed, *pair(S2, heads=(4, 2)), *weights, gives=[S2, S2])


def split(qkv, *parameters, heads=(4, 2), **options):
    named = dict(zip(("q_weight", "k_weight", "q_bias", "k_bias"), parameters, strict=False))
    return pe.split_qkv(qkv, ROPE, heads=heads, norm="layer", offset=FAR, **named, **options)


@case()
def split_of_token_shards_needs_no_communication(mesh):
    for placement, grouped in itertools.product((R, S0, S1), (False, True)):
        function, weights = functools.partial(split, grouped=grouped), [(floats(8), R)] * 4
        check(mesh, function, (floats(3, 5, 64), placement), *weights, gives=[placement] * 3)


@case()
def split_of_whole_groups_needs_no_communication(mesh):
    function, qkv = functools.partial(split, grouped=True), (floats(3, 5, 64), S2)
    for weights in ([(floats(8), R)] * 4, [(floats(n, 8), S0) for n in (4, 2, 4, 2)]):
        check(mesh, function, qkv, *weights, gives=[S2] * 3)
    check_compiled(mesh, function, qkv, (floats(8), R), gives=[S2] * 3)


@case()
def split_gathers_shards_that_are_no_whole_groups(mesh):
    check(mesh, split, (floats(3, 5, 64), S2), gives=[R] * 3, local=False)
    three = functools.partial(split, heads=(6, 3), grouped=True)
    check(mesh, three, (floats(3, 5, 96), S2), gives=[R] * 3, local=False)
    across = functools.partial(split, grouped=True, across_heads=True)
    check(mesh, across, (floats(3, 5, 64), S2), gives=[S2] * 3, local=False)


@case()
def streams(mesh):
    def fused(text, image, *weights):
        return split([text, image], weights, grouped=True)

    def apart(text, image, *weights):
        return normed([text, image], None, weights, None)

    weights = [(floats(8), R)] * 2
    for placement in (S0, S2):
        qkv = [(floats(3, length, 64), placement) for length in (2, 5)]
        check(mesh, fused, *qkv, *weights, gives=[placement] * 3)
    check(mesh, apart, *[(floats(3, 4, n, 8), S1) for n in (2, 5)], *weights)
    check(
        mesh, apart, *[(floats(3, 4, n, 8), S2) for n in (2, 5)], *weights, gives=[R], local=False
    )


@case(world=4)
def norm_over_two_mesh_dims(mesh):
    mesh = init_device_mesh("cpu", (2, 2))
    for across_heads in (False, True):
        function, both = functools.partial(normed, across_heads=across_heads), (S2, S1)
        weights = [(floats(5, 8), (R, S0)), (floats(8), (R, R))]
        check(mesh, function, *pair(both), *weights, gives=[both] * 2, local=not across_heads)
