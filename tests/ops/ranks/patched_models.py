"""A model that ``hf.patch`` has changed, before or after it is sharded, against one process."""

import copy
from unittest import mock

import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel

from pe_kernels import hf
from tests.ops.ranks import case
from tests.ops.ranks.dtensors import S0, gathered, spread

ORDERS = ("patched_first", "patched_last")


def in_order(order, model, shard):
    for step in (hf.patch, shard)[:: 1 if order == "patched_first" else -1]:
        step(model)
    return model


def assert_same_step(model, single, launches):
    from tests.hf import tiny

    with tiny.Ops() as ops:
        for each in (model, single):
            each(tiny.ids())[0].sin().sum().backward()
    assert (ops.names.count("normed rope"), ops.names.count("rope")) == launches
    for ours, theirs in zip(model.parameters(), single.parameters(), strict=True):
        tiny.assert_same(gathered(ours.grad), theirs.grad)


@case(*ORDERS)
def fsdp_from_the_meta_device(mesh, order):
    from tests.hf import tiny

    def shard(model):
        first, second = model.model.layers
        for part in (second.self_attn.k_norm, first.self_attn, first, second, model):
            fully_shard(part, mesh=mesh)
        model.to_empty(device="cpu")

    single = tiny.decoder("qwen3")
    with torch.device("meta"):
        model = tiny.decoder("qwen3")
    in_order(order, model, shard)._init_weights(model.model.rotary_emb)
    model.load_state_dict({name: spread(x, mesh, S0) for name, x in single.state_dict().items()})
    # One norm is a group of its own, and so runs alone. Its rotation's backward is a rotation.
    assert_same_step(model, single, (2, 2))


def sum_over_ranks(weight):
    torch.distributed.all_reduce(weight.grad)


@case(*ORDERS)
def tensor_parallel_heads(mesh, order):
    from tests.hf import tiny

    def shard(model):
        plan = {f"{name}_proj": parallel.ColwiseParallel() for name in "qkv"}
        for layer in model.model.layers:
            attention = layer.self_attn
            parallel.parallelize_module(
                attention, mesh, plan | {"o_proj": parallel.RowwiseParallel()}
            )
            for norm in (attention.q_norm, attention.k_norm):  # which all heads share
                norm.weight.register_post_accumulate_grad_hook(sum_over_ranks)

    single = tiny.decoder("qwen3")
    assert_same_step(in_order(order, copy.deepcopy(single), shard), single, (2, 0))


@case(*ORDERS)
def context_parallel_video(mesh, order):
    from tests.hf import tiny, tiny_vision

    def shard(model):
        config = tiny_vision.diffusers.ContextParallelConfig(ulysses_degree=2)
        with mock.patch("torch.accelerator.device_count", lambda: 1):  # it divides by this
            model.enable_parallelism(config=config)

    single, inputs = tiny_vision.build(tiny_vision.wan, num_attention_heads=2)
    inputs["return_dict"] = False
    expected = tiny_vision.output(single, inputs)
    model = in_order(order, copy.deepcopy(single), shard)
    with tiny.Ops() as ops:
        tiny.assert_same(tiny_vision.output(model, inputs), expected)
    assert ops.names.count("normed rope") == 2
