"""Other libraries' kernels. Each gives None for a call that it does not offer.

They are imported when asked for; one that is not installed is left out of the results.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.recipes import EPS, Function, angles, norm_then
from benchmarks.workloads import NormRotate, Projections, Rotate


def _session(model: Any) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # others need the cores
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def onnx_input_layer(layer: Any) -> Callable[..., Tensor]:
    from onnx import TensorProto, helper, numpy_helper

    weights = [
        layer.words.weight,
        layer.places.weight,
        layer.types.weight,
        *layer.norm.parameters(),
    ]
    constants = [numpy_helper.from_array(x.numpy(), f"weight{n}") for n, x in enumerate(weights)]
    names = ["ids", "types", *(each.name for each in constants)]
    node = helper.make_node(
        "EmbedLayerNormalization",
        names,
        ["y", "lengths"],
        domain="com.microsoft",
        epsilon=layer.norm.eps,
    )
    inputs = [helper.make_tensor_value_info(x, TensorProto.INT32, ["B", "S"]) for x in names[:2]]
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    graph = helper.make_graph([node], "input layer", inputs, [output], constants)
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    session = _session(helper.make_model(graph, opset_imports=opsets, ir_version=10))

    def run(ids: Tensor, types: Tensor, at: Tensor) -> Tensor:
        given = {"ids": ids.int().numpy(), "types": types.int().numpy()}
        return torch.from_numpy(session.run(None, given)[0])

    return run


def onnx_runtime(work: Rotate, like: Tensor, backward: bool) -> Function | None:
    from onnx import TensorProto, helper

    if like.dtype != torch.float32 or backward:
        return None
    angle = angles(work, work.dim, like.device)
    where = torch.arange(work.offset, work.offset + work.length).repeat(work.batch, 1)
    fixed = {"cos": angle.cos().float().numpy(), "sin": angle.sin().float().numpy()}
    fixed["where"] = where.numpy()
    nodes = [
        helper.make_node(
            "RotaryEmbedding",
            [name, "cos", "sin", "where"],
            [f"{name}_out"],
            interleaved=int(work.layout != "half"),
            rotary_embedding_dim=work.dim,
            num_heads=heads,
        )
        for name, heads in (("q", work.q_heads), ("k", work.k_heads))
    ]

    def values(*names: str) -> list[object]:
        kinds = [TensorProto.INT64 if name == "where" else TensorProto.FLOAT for name in names]
        return [
            helper.make_tensor_value_info(*each, None) for each in zip(names, kinds, strict=True)
        ]

    graph = helper.make_graph(nodes, "rotary", values("q", "k", *fixed), values("q_out", "k_out"))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)
    session = _session(model)

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        q, k = (x.transpose(1, 2).flatten(2) if work.transposed else x for x in inputs)
        results = session.run(None, {"q": q.numpy(), "k": k.numpy(), **fixed})
        outputs = [torch.from_numpy(each) for each in results]
        if work.transposed:
            return [y.unflatten(2, (-1, work.width)).transpose(1, 2) for y in outputs]
        return outputs

    return run


def rotary_embedding_torch(work: Rotate, like: Tensor, backward: bool) -> Function | None:
    from rotary_embedding_torch import RotaryEmbedding, apply_rotary_emb

    if work.layout == "half":
        return None
    cached = RotaryEmbedding(work.dim)(torch.arange(work.offset, work.offset + work.length))
    return lambda *inputs: [apply_rotary_emb(cached, x) for x in inputs]


def liger(work: Rotate, like: Tensor, backward: bool) -> Function | None:
    """Overwrites its inputs, so it allocates no output."""
    from liger_kernel.ops.rope import LigerRopeFunction

    if work.layout != "half" or work.turned:
        return None
    angle = angles(work, work.dim, like.device)[None, work.offset :].repeat(1, 1, 2)
    cos, sin = angle.cos().to(like.dtype), angle.sin().to(like.dtype)
    return lambda q, k: LigerRopeFunction.apply(q, k, cos, sin)


def flash_attention(work: Rotate, like: Tensor, backward: bool) -> Function | None:
    from flash_attn.layers.rotary import apply_rotary_emb

    angle, interleaved = angles(work, work.dim, like.device)[work.offset :], work.layout != "half"
    cos, sin = angle.cos().to(like.dtype), angle.sin().to(like.dtype)
    return lambda *inputs: [
        apply_rotary_emb(x.transpose(1, 2), cos, sin, interleaved).transpose(1, 2) for x in inputs
    ]


def flashinfer(
    work: Rotate, like: Tensor, backward: bool, in_place: bool = False
) -> Function | None:
    from flashinfer.rope import apply_rope_pos_ids, apply_rope_pos_ids_inplace

    if like.dtype == torch.float32 or backward or (work.batch > 1 and not work.transposed):
        return None
    where = torch.arange(work.offset, work.offset + work.length, device=like.device)
    options = (where.repeat(work.batch).int(), work.dim, work.layout != "half")

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        q, k = (x.transpose(1, 2).flatten(0, 1) for x in inputs)
        if in_place:
            apply_rope_pos_ids_inplace(q, k, *options)
            return inputs
        outputs = apply_rope_pos_ids(q, k, *options)
        return [y.unflatten(0, (work.batch, -1)).transpose(1, 2) for y in outputs]

    return run


def liger_norm(work: NormRotate, like: Tensor, backward: bool) -> Function | None:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    rotate = liger(work, like, backward)
    return rotate and norm_then(work, lambda x, w: LigerRMSNormFunction.apply(x, w, EPS), rotate)


def flashinfer_norm(work: NormRotate, like: Tensor, backward: bool) -> Function | None:
    from flashinfer.norm import rmsnorm

    def norm(x: Tensor, weight: Tensor) -> Tensor:
        return rmsnorm(x.reshape(-1, x.shape[-1]), weight, EPS).view(x.shape)

    rotate = flashinfer(work, like, backward)
    return rotate and norm_then(work, norm, rotate)


def _angles_by_channel(length: int, width: int, like: Tensor) -> Tensor:
    return angles(Rotate(1, 1, 1, length, width), width, like.device).repeat(1, 2)


def axolotl_rotation(length: int, width: int, like: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """Of one tensor, (batch, length, heads, width), with its weight."""
    from axolotl.kernels.gemma4_fused_rope import fused_rms_norm_rope

    angle = _angles_by_channel(length, width, like)[None]
    cos, sin = angle.cos().to(like.dtype), angle.sin().to(like.dtype)
    return lambda x, weight: fused_rms_norm_rope(x, weight, cos, sin, EPS)


def axolotl(work: NormRotate, like: Tensor, backward: bool) -> Function | None:
    if work.layout != "half" or work.across_heads or work.offset:
        return None
    rotate = axolotl_rotation(work.length, work.width, like)
    return lambda q, k, *weights: [
        rotate(x.transpose(1, 2), weight).transpose(1, 2)
        for x, weight in zip((q, k), weights, strict=True)
    ]


def megatron(work: Projections, like: Tensor) -> Function | None:
    from megatron.core.fusions.fused_qkv_qknorm_rope import fused_qkv_qknorm_rope

    if not work.megatron:
        return None
    angle = _angles_by_channel(work.lengths[0], work.width, like).float()[:, None, None]
    return lambda qkv, *weights: fused_qkv_qknorm_rope(
        qkv.unflatten(-1, (work.k_heads, -1)),
        angle,
        None,
        *weights,
        work.q_heads // work.k_heads,
        EPS,
    )


PEERS: dict[str, dict[str, Callable[[Rotate, Tensor, bool], Function | None]]] = {
    "cpu": {"ONNX Runtime": onnx_runtime, "rotary-embedding-torch": rotary_embedding_torch},
    "cuda": {
        "Liger": liger,
        "flash-attention": flash_attention,
        "FlashInfer": flashinfer,
        "FlashInfer in place": functools.partial(flashinfer, in_place=True),
    },
}
NORM_PEERS = {
    "cpu": {},
    "cuda": {"Liger": liger_norm, "FlashInfer": flashinfer_norm, "Axolotl": axolotl},
}
IN_PLACE = ("Liger", "FlashInfer in place")
PACKAGES = (
    "onnxruntime",
    "rotary-embedding-torch",
    "liger-kernel",
    "flash-attn",
    "flashinfer-python",
    "axolotl",
    "megatron-core",
    "transformers",
    "diffusers",
)
