"""The copy of a T5 attention, whose ``position_bias`` has one value for each distance.

That form has three dims, ``(1, H, Sq + Sk - 1)``, where the model's own has four.
"""

import ast
import inspect
import types
from typing import Any

import torch
from torch import Tensor

from pe_kernels.hf.fusion import forms, origin, runtime, source
from pe_kernels.hf.fusion.cache import Cache
from pe_kernels.nn import attention
from pe_kernels.ops.attention import reference, schema

BIAS = "position_bias"
_MAKERS = {"self.compute_bias": "_pe_row", "torch.zeros": "_pe_zeros"}
_SDPA, _EAGER = "sdpa_attention_forward", "eager_attention_forward"
_ADDS_IT_ITSELF = (
    "it adds its bias to the scores in its own code, and not through the attention interface; "
    "docs/biases.md shows how such code can call relative_attention"
)


def row(compute_bias: Any, q_len: int, k_len: int, past_seen_tokens: Any = 0, **kwargs: Any) -> Any:
    """One query, in the last one's place, has every distance to as many keys."""
    last = past_seen_tokens + (q_len - 1)
    return compute_bias(1, q_len + k_len - 1, past_seen_tokens=last, **kwargs)[:, :, 0]


def zeros(make: Any, shape: tuple[int, ...], **kwargs: Any) -> Any:
    return make((*shape[:2], shape[2] + shape[3] - 1), **kwargs)


def attend(
    interface: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **kwargs: Any
) -> Any:
    bias, q_len = kwargs.pop(BIAS), q.shape[2]
    if bias.dim() != 3 or not _is_known(interface, (q, k, v, bias), mask, kwargs):
        whole = bias if bias.dim() != 3 else reference.spread(bias, q_len, k.shape[2])
        return interface(module, q, k, v, mask, position_bias=whole, **kwargs)
    if runtime.needs_guards():  # on one token, so that a change to it compiles again
        interface(
            module, *(x[:, :, :1] for x in (q, k, v)), None, position_bias=bias[..., :1, None]
        )
    is_causal = module.is_causal if kwargs.get("is_causal") is None else kwargs["is_causal"]
    is_causal = is_causal and mask is None and interface.__name__ == _SDPA
    lowest = max(torch.finfo(k.dtype).min, torch.finfo(bias.dtype).min)  # as transformers masks
    q, k, v = attention.autocast(q, k, v)
    dropout, scale = kwargs["dropout"], kwargs["scaling"]
    out = attention.attend(q, k, v, bias, mask, 0 if is_causal else None, dropout, scale, lowest)
    return out.transpose(1, 2), None


def _is_known(interface: Any, tensors: tuple[Any, ...], mask: Any, kwargs: dict[str, Any]) -> bool:
    if not isinstance(interface, types.FunctionType) or interface.__name__ not in (_SDPA, _EAGER):
        return False
    if isinstance(_INTERFACES.get(interface), str) or kwargs.get("softcap") is not None:
        return False
    if not all(map(forms.is_plain, tensors if mask is None else (*tensors, mask))):
        return False
    q, k, v = attention.autocast(*tensors[:3])
    if not (q.dtype == k.dtype == v.dtype and schema.shapes_agree(q.shape, k.shape, v.shape)):
        return False  # the model's own code broadcasts a batch
    if mask is None:
        return True
    is_understood = mask.is_floating_point() or (mask.dtype, interface.__name__) == (
        torch.bool,
        _SDPA,
    )
    return is_understood and schema.broadcasts(mask.shape, schema.scores_shape(q, k))


def _copy(snapshot: origin.Snapshot, function: Any) -> types.FunctionType:
    """Raises unless all that it does with the bias is to make it, and to hand it on."""
    plain = inspect.unwrap(function, stop=lambda wrapper: not origin.is_own(wrapper))
    if not origin.is_own(plain):
        raise origin.ForeignCodeError(origin.reason())
    snapshot.read(plain, "__code__")
    tree, class_name = source.definition(plain)
    handed_on = False
    for node in list(ast.walk(tree)):
        parts = [x.value if isinstance(x, ast.keyword) else x for x in ast.iter_child_nodes(node)]
        if not any(isinstance(x, ast.Name) and x.id == BIAS for x in parts):
            continue
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "attention_interface":
            _through("_pe_attend", node)
            handed_on = True
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
            _through(_MAKERS.get(ast.unparse(node.value.func)), node.value)
        elif not _leaves_it_alone(node):
            raise ValueError(_ADDS_IT_ITSELF)
    if not handed_on:
        raise ValueError(_ADDS_IT_ITSELF)
    helpers = {f"_pe_{each.__name__}": each for each in (row, zeros, attend)}
    return source.redecorated(function, source.compiled(tree, class_name, plain, helpers))


def _through(helper: str | None, call: ast.Call) -> None:
    if helper is None:
        raise ValueError(_ADDS_IT_ITSELF)
    call.args.insert(0, call.func)
    call.func = ast.copy_location(ast.Name(helper, ast.Load()), call)


def _leaves_it_alone(node: ast.AST) -> bool:
    harmless = (f"{BIAS} is None", f"{BIAS}.requires_grad", f"{BIAS}={BIAS}")
    return isinstance(node, ast.Tuple) or ast.unparse(node) in harmless


COPIES, _INTERFACES = Cache(_copy), Cache(origin.check)
