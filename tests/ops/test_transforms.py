"""Under torch's transforms and modes, every encoding gives what its plain recipe gives."""

import copy

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pe_kernels as pe
from pe_kernels.ops.common import constants
from tests.support import plain_recipes
from tests.support.plain_recipes import WIDTH

ROWS, SCALE, PADDING = 7, 1.5, 2


@pytest.fixture(params=plain_recipes.NAMES)
def recipe(request, device):
    return plain_recipes.make(request.param, device)


def lookups(recipe, sparse=False):
    """Our embedding and the plain one, as functions of ids, weight and positions."""
    options = {"padding_idx": PADDING, "sparse": sparse}

    def ours(ids, weight, positions):
        return pe.embed(ids, weight, recipe.encoding, positions=positions, scale=SCALE, **options)

    def plain(ids, weight, positions):
        return recipe.plain(functional.embedding(ids, weight, **options) * SCALE, positions)

    return ours, plain


def agree(transform, ours, plain):
    assert_close(transform(ours), transform(plain))


def some_ids(device, *shape):
    """Repeated ids, padding among them."""
    count = torch.Size(shape).numel()
    return (torch.randperm(count, device=device) % (ROWS - 1)).view(shape)


@pytest.mark.parametrize("in_dims", [(0, None), (None, 0), (0, 0), (2, 1)], ids=str)
def test_vmap(recipe, device, in_dims):
    x = torch.randn(3, 2, 5, WIDTH, device=device)
    positions = recipe.positions(3, 5, device=device)
    inputs = [
        each[0] if dim is None else each.movedim(0, dim)
        for each, dim in zip((x, positions), in_dims, strict=True)
    ]
    agree(lambda f: func.vmap(f, in_dims)(*inputs), recipe.ours, recipe.plain)


@pytest.mark.parametrize("in_dims", [(0, None, None), (None, 0, None), (0, 0, 0)], ids=str)
def test_vmap_of_a_lookup(recipe, device, in_dims):
    weight = torch.randn(3, ROWS, WIDTH, device=device)
    batched = (some_ids(device, 3, 5), weight, recipe.positions(3, 5, device=device))
    inputs = [x[0] if dim is None else x for x, dim in zip(batched, in_dims, strict=True)]
    agree(lambda f: func.vmap(f, in_dims)(*inputs), *lookups(recipe))


def test_vmap_of_a_pair_and_an_offset(device):
    q, k = torch.randn(3, 4, 5, WIDTH, device=device), torch.randn(4, 5, WIDTH, device=device)
    offsets, rope = torch.tensor([0, 7, 2**24], device=device), pe.Rotary(WIDTH, layout="half")
    results = func.vmap(lambda q, offset: rope(q, k, offset=offset))(q, offsets)
    positions = offsets.view(3, 1, 1) + torch.arange(5, device=device)
    assert_close(results, tuple(plain_recipes.rotate_half(x, positions).float() for x in (q, k)))


def test_backward_through_vmap(recipe, device):
    x = torch.randn(3, 5, WIDTH, device=device, requires_grad=True)
    positions, leaves = recipe.positions(3, 5, device=device), [x, *recipe.encoding.parameters()]

    def gradients(f):
        return torch.autograd.grad(func.vmap(f)(x, positions).sin().sum(), leaves)

    agree(gradients, recipe.ours, recipe.plain)


def test_per_sample_gradients(recipe, device):
    model = pe.Embedding(
        ROWS, WIDTH, recipe.encoding, scale=SCALE, padding_idx=PADDING, device=device
    )
    ids, positions = some_ids(device, 3, 5), recipe.positions(3, 5, device=device)
    parameters = dict(model.named_parameters())

    def loss(parameters, ids, positions):
        return func.functional_call(model, parameters, ids, {"positions": positions}).sin().sum()

    detached = {name: x.detach() for name, x in parameters.items()}
    results = func.vmap(func.grad(loss), (None, 0, 0))(detached, ids, positions)
    for sample in range(3):
        plain = lookups(recipe)[1](ids[sample], model.weight, positions[sample])
        expected = torch.autograd.grad(plain.sin().sum(), list(parameters.values()))
        assert_close([results[name][sample] for name in parameters], list(expected))


@pytest.mark.parametrize("transform", [func.jacrev, func.jacfwd, func.hessian])
def test_jacobians(recipe, device, transform):
    x, positions = torch.randn(2, WIDTH, device=device), recipe.positions(2, device=device)
    agree(lambda f: transform(lambda x: f(x, positions).sin())(x), recipe.ours, recipe.plain)


def test_batched_backward(recipe, device):
    ids, positions = some_ids(device, 2, 5), recipe.positions(5, device=device)
    weight = torch.randn(ROWS, WIDTH, device=device, requires_grad=True)
    incoming = torch.randn(3, 2, 5, WIDTH, device=device)
    leaves = [weight, *recipe.encoding.parameters()]

    def gradients(f):
        y = f(ids, weight, positions)
        return torch.autograd.grad(y, leaves, incoming, is_grads_batched=True)

    agree(gradients, *lookups(recipe))


def dual_numbers(f, primals, tangents):
    """``func.jvp``, through ``torch.autograd.forward_ad``."""
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(*map(forward_ad.make_dual, primals, tangents))))


forward_modes = pytest.mark.parametrize("jvp", [func.jvp, dual_numbers])


@forward_modes
def test_forward_mode_through_an_input(recipe, device, jvp):
    x, tangent = torch.randn(2, 2, 5, WIDTH, device=device)
    positions = recipe.positions(5, device=device)
    agree(lambda f: jvp(lambda x: f(x, positions), (x,), (tangent,)), recipe.ours, recipe.plain)


@forward_modes
def test_forward_mode_through_a_weight(recipe, device, jvp):
    weight, tangent = torch.randn(2, ROWS, WIDTH, device=device)
    ids, positions = some_ids(device, 2, 5), recipe.positions(5, device=device)
    agree(lambda f: jvp(lambda w: f(ids, w, positions), (weight,), (tangent,)), *lookups(recipe))


@forward_modes
def test_forward_mode_through_a_learned_table(device, jvp):
    learned, x = pe.Learned(9, WIDTH, device=device), torch.randn(5, WIDTH, device=device)
    table, tangent = torch.randn(2, 9, WIDTH, device=device)

    def ours(table):
        return func.functional_call(learned, {"weight": table}, x, {"offset": 3})

    assert_close(jvp(ours, (table,), (tangent,)), (x + table[3:8], tangent[3:8]))


@forward_modes
@pytest.mark.parametrize("name", [name for name in plain_recipes.NAMES if name != "learned"])
def test_forward_mode_through_real_positions(name, device, jvp):
    recipe, x = plain_recipes.make(name), torch.randn(2, 5, WIDTH, device=device)
    positions, tangent = torch.rand(2, 5, *recipe.axes, device=device)
    primals = (positions * 1000,)
    agree(lambda f: jvp(lambda p: f(x, p), primals, (tangent,)), recipe.ours, recipe.plain)


@forward_modes
def test_forward_mode_through_a_timestep(device, jvp):
    t = torch.tensor([0.0, 0.5, 3.0, 999.25], device=device)
    _, tangent = jvp(pe.Sinusoidal(2, frequencies=[3.0]).table, (t,), (torch.ones_like(t),))
    angle = 3 * t.double()
    assert_close(tangent, torch.stack((3 * angle.cos(), -3 * angle.sin()), -1).float())


def checkpointed(f, reentrant, compiled):
    def run(*inputs):
        return checkpoint(f, *inputs, use_reentrant=reentrant)

    torch.compiler.reset()
    return torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run


def backward(f, inputs, incoming, parameters=()):
    """Outputs and gradients, through ``backward``, which reentrant checkpointing needs."""
    leaves = [x for x in (*inputs, *parameters) if x.requires_grad]
    for leaf in leaves:
        leaf.grad = None
    outputs = f(*inputs)
    torch.autograd.backward(outputs, incoming)
    return outputs, [leaf.grad for leaf in leaves]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("heads", [1, 4])
@pytest.mark.slow_on("triton")
def test_checkpointed_rotation(device, heads, reentrant, compiled):
    # With one head the transposed view is contiguous too, so a copy cannot hide a write.
    q, k, *incoming = (
        torch.randn(2, 5, heads, WIDTH, device=device).transpose(1, 2) for _ in range(4)
    )
    before = copy.deepcopy([q, k, *incoming])
    inputs, rope = (q.requires_grad_(), k.requires_grad_()), pe.Rotary(WIDTH, layout="half")
    positions = torch.arange(5, device=device) + 1000

    def ours(q, k):
        q, k = rope(q, k, offset=1000, seq_dim=2)
        return q.sin(), k  # the sine makes backward run the rotation again

    def plain(q, k):
        q, k = (plain_recipes.rotate_half(x, positions).float() for x in (q, k))
        return q.sin(), k

    results = backward(checkpointed(ours, reentrant, compiled), inputs, incoming)
    assert_close([q, k, *incoming], before, rtol=0, atol=0)
    assert_close(results, backward(plain, inputs, incoming))


def check_checkpointed_lookup_and_encoding(recipe, device, reentrant, compiled):
    weight = torch.randn(ROWS, WIDTH, device=device, requires_grad=True)
    inputs = (some_ids(device, 2, 5), weight, recipe.positions(5, device=device))
    incoming = torch.randn(2, 5, WIDTH, device=device)
    before = copy.deepcopy([*inputs, incoming])
    (lookup, plain_lookup), parameters = lookups(recipe), list(recipe.encoding.parameters())

    def ours(ids, weight, positions):
        return recipe.ours(lookup(ids, weight, positions).sin(), positions)

    def plain(ids, weight, positions):
        return recipe.plain(plain_lookup(ids, weight, positions).sin(), positions)

    results = backward(checkpointed(ours, reentrant, compiled), inputs, incoming, parameters)
    assert_close([*inputs, incoming], before, rtol=0, atol=0)
    assert_close(results, backward(plain, inputs, incoming, parameters))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.slow_on("triton")
def test_checkpointed_lookup_and_encoding(recipe, device, reentrant):
    check_checkpointed_lookup_and_encoding(recipe, device, reentrant, compiled=False)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", plain_recipes.NAMES)
def test_compiled_checkpointed_lookup_and_encoding(name, reentrant):
    recipe = plain_recipes.make(name)
    check_checkpointed_lookup_and_encoding(recipe, "cpu", reentrant, compiled=True)


def test_inference_mode_and_then_training(recipe, device):
    # Whatever the first call keeps must be made here, inside inference mode.
    constants.cached.cache_clear()
    weight = torch.randn(ROWS, WIDTH, device=device, requires_grad=True)
    inputs = (some_ids(device, 2, 5), weight, recipe.positions(5, device=device))
    with torch.inference_mode():
        agree(lambda f: f(*(x.clone() for x in inputs)), *lookups(recipe))
        agree(lambda f: f(*inputs), *lookups(recipe))
    incoming, parameters = torch.randn(2, 5, WIDTH, device=device), recipe.encoding.parameters
    agree(lambda f: backward(f, inputs, incoming, parameters()), *lookups(recipe))


@pytest.mark.slow_on("triton")
@pytest.mark.not_on_the_mock("torch's sparse kernels do nothing")
def test_sparse_adam(recipe, device):
    start = torch.randn(ROWS, WIDTH, device=device)
    batches = [some_ids(device, 2, 5), some_ids(device, 1, 3), some_ids(device, 2, 5)]
    positions = [recipe.positions(ids.shape[1], device=device) for ids in batches]

    def train(f):
        weight, gradients = torch.nn.Parameter(start.clone()), []
        optimizer = torch.optim.SparseAdam([weight], lr=0.1)
        for ids, each in zip(batches, positions, strict=True):
            optimizer.zero_grad()
            f(ids, weight, each).sin().sum().backward()
            gradients.append(weight.grad.coalesce())  # compared with its layout and its rows
            optimizer.step()
        assert torch.equal(weight[[PADDING, ROWS - 1]], start[[PADDING, ROWS - 1]])
        return weight, gradients

    agree(train, *lookups(recipe, sparse=True))
    assert all(not table.grad.is_sparse for table in recipe.encoding.parameters())


@pytest.mark.parametrize("ids", [[[5], [0]], [[0], [-1]]])
def test_an_id_out_of_range_reads_no_other_samples_rows(ids):
    with pytest.raises(IndexError, match=r"ids must be in \[0, 5\)"):
        torch.vmap(pe.embed, (0, 0, None))(torch.tensor(ids), torch.randn(2, 5, 4), None)
