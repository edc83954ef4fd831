"""Whole models under torch's parallel wrappers, against one process with the whole batch."""

import copy
import tempfile

import pytest
import torch
from torch import distributed, nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import distribute_module, parallel
from torch.nn import functional
from torch.testing import assert_close

import pe_kernels as pe
from tests.ops.ranks import case
from tests.ops.ranks.dtensors import FAR, FIXED, ROPE, S0, S1, R, gathered, spread
from tests.test_embed_sum import Layer

VOCABULARY, WIDTH = 11, 8


def encoding_named(name):
    return pe.Learned(9, WIDTH) if name == "learned" else copy.deepcopy(FIXED[name])


class Model(nn.Module):
    offset = FAR

    def __init__(self, name, tied=True, sparse=False):
        super().__init__()
        encoding = encoding_named(name)
        self.embedding = pe.Embedding(VOCABULARY, WIDTH, encoding, scale=2.0, sparse=sparse)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.rope = pe.Rotary(4, layout="half")
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, ids):
        x = self.embedding(ids)
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        q, k = self.rope(q, k, offset=self.offset, seq_dim=2)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        logits = self.head(x + attended.transpose(1, 2).flatten(2))
        return functional.cross_entropy(logits.flatten(0, 1).float(), ids.roll(1, 1).flatten())


def assert_same_gradients(model, single):
    for ours, theirs in zip(model.parameters(), single.parameters(), strict=True):
        assert_close(gathered(ours.grad).to_dense(), theirs.grad.to_dense())


def train_beside(model, single, mesh):
    """Two steps with the batch split between the ranks of ``mesh``."""
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, single)]
    for ids in torch.randint(VOCABULARY, (2, 4, 5)):
        loss, expected = model(ids.chunk(mesh.size())[mesh.get_local_rank()]), single(ids)
        loss.backward()
        expected.backward()
        total = loss.detach().clone()
        distributed.all_reduce(total, group=mesh.get_group())
        assert_close(total / mesh.size(), expected)
        assert_same_gradients(model, single)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def sharded_from_meta(name, mesh, **options):
    with torch.device("meta"):
        model = Model(name)
    fully_shard([model.embedding, model.head], mesh=mesh, **options)  # tied, so in one group
    fully_shard(model, mesh=mesh, **options)
    return model.to_empty(device="cpu")


def load_whole(model, single, mesh):
    state = {name: spread(x, mesh, S0) for name, x in single.state_dict().items()}
    model.load_state_dict(state)


@case("sinusoidal", "learned", "sparse")
def ddp(mesh, name):
    single = Model("rotary", tied=False, sparse=True) if name == "sparse" else Model(name)
    train_beside(nn.parallel.DistributedDataParallel(copy.deepcopy(single)), single, mesh)


class WithAnInputLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.head = Layer(WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids):
        return functional.cross_entropy(self.head(self.layer(ids, ids % 2)).mT, ids.roll(1, 1))


@case("ddp", "fsdp", "fsdp_of_each_module")
def input_layer(mesh, how):
    model = copy.deepcopy(single := WithAnInputLayer())
    parts = [model.layer] if how == "fsdp" else [model.layer.words, model.layer.norm]
    for each in () if how == "ddp" else (*parts, model):
        fully_shard(each, mesh=mesh)
    train_beside(
        nn.parallel.DistributedDataParallel(model) if how == "ddp" else model, single, mesh
    )


@case("batch", "sequence")
def input_layer_on_dtensors(mesh, cut):
    single, ids = Layer(WIDTH), torch.randint(VOCABULARY, (4, 5))
    model = distribute_module(copy.deepcopy(single), mesh)
    given = [spread(x, mesh, S0 if cut == "batch" else S1) for x in (ids, ids % 2)]
    y, expected = model(*given).full_tensor(), single.plain(ids, ids % 2)
    for each in (y, expected):
        each.sin().sum().backward()
    assert_close(y, expected)
    assert_same_gradients(model, single)


@case()
def ddp_from_meta(mesh):
    single = Model("sinusoidal")
    with torch.device("meta"):
        model = Model("sinusoidal")
    model.to_empty(device="cpu")
    model.head.weight = model.embedding.weight
    if mesh.get_rank() == 0:  # DDP sends it to the others
        model.load_state_dict(single.state_dict())
    train_beside(nn.parallel.DistributedDataParallel(model), single, mesh)


@case("sinusoidal", "rotary", "learned")
def fsdp_from_meta(mesh, name):
    single, model = Model(name), sharded_from_meta(name, mesh)
    load_whole(model, single, mesh)
    assert model.head.weight is model.embedding.weight
    train_beside(model, single, mesh)


@case()
def fsdp_mixed_precision_changes_no_angle(mesh):
    single = pe.Embedding(VOCABULARY, WIDTH, FIXED["sinusoidal"])
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    model = fully_shard(copy.deepcopy(single), mesh=mesh, mp_policy=policy)
    ids = torch.randint(VOCABULARY, (2, 5))
    assert torch.equal(model(ids, offset=FAR), single.bfloat16()(ids, offset=FAR))


@case("sinusoidal", "learned")
def checkpoint_round_trip(mesh, name):
    def with_optimizer():
        model = sharded_from_meta(name, mesh)
        return model, torch.optim.Adam(model.parameters(), lr=0.1)

    def step(model, optimizer):
        loss = model(ids)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    def state_of(pair):
        return dict(zip(("model", "optimizer"), get_state_dict(*pair), strict=True))

    ids = torch.randint(VOCABULARY, (2, 2, 5))[mesh.get_rank()]
    saved, loaded, single = with_optimizer(), with_optimizer(), Model(name)
    load_whole(saved[0], single, mesh)
    step(*saved)
    with tempfile.TemporaryDirectory() as own:
        folder = [own]
        distributed.broadcast_object_list(folder)
        checkpoint.save(state_of(saved), checkpoint_id=folder[0])
        state = state_of(loaded)
        checkpoint.load(state, checkpoint_id=folder[0])
        checkpoint.load({"model": single.state_dict()}, checkpoint_id=folder[0])
        distributed.barrier()
    set_state_dict(*loaded, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    keys = {"embedding.weight", "qkv.weight", "qkv.bias", "head.weight"}
    assert set(state["model"]) == keys | (
        {"embedding.encoding.weight"} if name == "learned" else keys
    )
    assert loaded[0].head.weight is loaded[0].embedding.weight
    expected = step(*saved)
    assert_close(single(ids), expected)  # it loads into a model that is not sharded, too
    assert torch.equal(step(*loaded), expected)
    assert torch.equal(step(*loaded), step(*saved))  # which takes the optimizer's state


STYLES = {
    "rowwise": lambda: parallel.RowwiseParallel(input_layouts=R, use_local_output=False),
    "rowwise_to_sequence": lambda: parallel.RowwiseParallel(
        input_layouts=R, output_layouts=S1, use_local_output=False
    ),
    "colwise": lambda: parallel.ColwiseParallel(use_local_output=False),
    "sequence": parallel.SequenceParallel,
}


@case(*STYLES)
def parallel_style(mesh, style):
    ids, offsets = torch.randint(VOCABULARY, (3, 6)), torch.tensor([0, 5, FAR])
    for encoding in (FIXED["sinusoidal"], ROPE):
        single = pe.Embedding(VOCABULARY, WIDTH, encoding, scale=2.0, padding_idx=7)
        model = parallel.parallelize_module(copy.deepcopy(single), mesh, STYLES[style]())
        given = ids.chunk(2, 1)[mesh.get_rank()] if style == "sequence" else ids
        y, expected = model(given, offset=offsets).full_tensor(), single(ids, offset=offsets)
        assert torch.equal(y, expected)
        cotangent = torch.randn_like(expected)
        y.backward(cotangent)
        expected.backward(cotangent)
        assert_same_gradients(model, single)


@case()
def compiled_parallel_style_with_a_learned_table(mesh):
    single = pe.Embedding(VOCABULARY, WIDTH, encoding_named("learned"), scale=2.0)
    model = copy.deepcopy(single)
    encoding, model.encoding = model.encoding, None  # torch's styles refuse nested parameters
    parallel.parallelize_module(model, mesh, parallel.RowwiseParallel(input_layouts=R))
    model.encoding = torch.distributed.tensor.distribute_module(encoding, mesh)
    ids = torch.randint(VOCABULARY, (3, 6))
    torch.compiler.reset()
    y, expected = torch.compile(model, fullgraph=True, backend="aot_eager")(ids), single(ids)
    assert_close(y, expected)
    y.square().sum().backward()
    expected.square().sum().backward()
    assert_same_gradients(model, single)


@case(*STYLES, "rowwise_to_whole")
def parallel_style_on_the_lookup_of_encoded(mesh, style):
    styles = STYLES | {"rowwise_to_whole": lambda: parallel.RowwiseParallel(input_layouts=R)}
    ids, offsets = torch.randint(VOCABULARY, (3, 6)), torch.tensor([0, 3, 1])
    for name in ("learned", *FIXED):
        lookup = nn.Embedding(VOCABULARY, WIDTH)
        single = pe.Encoded(lookup, encoding_named(name), scale=2.0)
        model = parallel.parallelize_module(
            copy.deepcopy(single), mesh, {"lookup": styles[style]()}
        )
        given = ids.chunk(2, 1)[mesh.get_rank()] if style == "sequence" else ids
        y, expected = gathered(model(given, offset=offsets)), single(ids, offset=offsets)
        assert_close(y, expected)
        torch.autograd.backward([y, expected], [torch.randn_like(expected)] * 2)
        assert_same_gradients(model, single)


@case()
def parallel_styles_that_are_refused(mesh):
    by_rows = parallel.RowwiseParallel(input_layouts=R, output_layouts=S1)
    for style in (parallel.ColwiseParallel(), by_rows):
        model = pe.Encoded(nn.Embedding(VOCABULARY, WIDTH), encoding_named("learned"))
        parallel.parallelize_module(model, mesh, {"lookup": style})
        with pytest.raises(ValueError, match="use_local_output=False"):
            model(torch.randint(VOCABULARY, (3, 6)))
        with pytest.raises(KeyError, match=r"pe\.Encoded"):
            parallel.parallelize_module(pe.Embedding(4, WIDTH, pe.Learned(4, WIDTH)), mesh, style)


@case()
def fsdp_with_a_learned_table_in_its_own_group(mesh):
    single = Model("learned", tied=False)
    model = copy.deepcopy(single)
    fully_shard(model.embedding.encoding, mesh=mesh)
    train_beside(fully_shard(model, mesh=mesh), single, mesh)


@case(world=4)
def fsdp_over_tensor_parallel(mesh):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    single = Model("sinusoidal", tied=False)
    plan = {"embedding": parallel.RowwiseParallel(input_layouts=R)}
    plan["qkv"] = parallel.ColwiseParallel(output_layouts=R)
    plan["head"] = parallel.ColwiseParallel(output_layouts=R, use_local_output=False)
    model = parallel.parallelize_module(copy.deepcopy(single), mesh["tensor"], plan)
    model.head.register_forward_hook(lambda module, inputs, output: output.to_local())
    train_beside(fully_shard(model, mesh=mesh["data"]), single, mesh["data"])
