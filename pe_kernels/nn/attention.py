"""``relative_attention``."""

import math
from typing import Any, cast

import torch
from torch import Tensor, nn

from pe_kernels.core import backends, checks, private, symbols, tracers
from pe_kernels.nn import bias as biases
from pe_kernels.nn.encoding import Encoding
from pe_kernels.ops.attention import reference, schema
from pe_kernels.ops.attention.op import ATTENTION
from pe_kernels.ops.common import rows


@tracers.fx_leaf
def relative_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: biases.ALiBi | biases.RelativeBias | Tensor,
    *,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    dropout_p: float = 0.0,
    scale: float | None = None,
    offset: int | Tensor | None = None,
) -> Tensor:
    """``scaled_dot_product_attention`` with a bias by distance, in memory linear in the length.

    Args:
        q: ``(B, Hq, Sq, D)``.
        k: ``(B, Hk, Sk, D)``, where ``Hk`` divides ``Hq``.
        v: ``(B, Hk, Sk, Dv)``.
        bias: An ``ALiBi``, a ``RelativeBias``, or ``(Hq or 1, Sq + Sk - 1)``, whose entry
            ``j - i + Sq - 1`` goes to query ``i`` and key ``j``. A module that is hooked,
            subclassed or wrapped is called for its whole mask.
        attn_mask: Boolean, where True is seen, or added. It broadcasts to ``(B, Hq, Sq, Sk)``.
        is_causal: Query ``i`` sees the keys up to ``offset + i``. It may go with ``attn_mask``.
        dropout_p: Of the attention's weights. It applies whenever it is above 0.
        scale: Multiplies the products of q and k, and not the bias. None is ``D ** -0.5``.
        offset: The first query's position: an int, or a tensor, scalar or ``(B,)``. None is 0,
            and raises if ``Sq != Sk`` and the result depends on it.

    Returns:
        ``(B, Hq, Sq, Dv)``, in q's memory order. A query that sees no key gets zeros.

    Example:
        >>> from pe_kernels import ALiBi
        >>> q = k = torch.zeros(1, 8, 3, 4)
        >>> v = torch.eye(3).expand(1, 8, 3, 3)  # so that the result shows the weights
        >>> relative_attention(q, k, v, ALiBi(8), is_causal=True)[0, 0]
        tensor([[1.0000, 0.0000, 0.0000],
                [0.3775, 0.6225, 0.0000],
                [0.1863, 0.3072, 0.5065]])
    """
    q, k, v = autocast(checks.tensor("q", q), checks.tensor("k", k), checks.tensor("v", v))
    with symbols.reading_sizes_if_traced():
        schema.check_inputs(q, k, v)
        if checks.optional_tensor("attn_mask", attn_mask) is not None:
            schema.check_mask("attn_mask", attn_mask, q, k)  # type: ignore[arg-type]
        depends = checks.flag("is_causal", is_causal) or isinstance(bias, nn.Module)
        start = _checked_offset(offset, q, k, depends)
        by_distance, mask = _bias_and_mask(bias, attn_mask, q, k, start)
    causal_offset = start if is_causal else None
    if isinstance(causal_offset, Tensor):
        by_distance = reference.without_future(
            by_distance, q.shape[2], causal_offset.view(-1, 1, 1)
        )
        causal_offset = None
    return attend(q, k, v, by_distance, mask, causal_offset, dropout_p, scale)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    mask: Tensor | None,
    causal_offset: int | None,
    dropout: float,
    scale: float | None,
    masked_bias: float = -math.inf,
) -> Tensor:
    """For checked tensors. ``AttentionArgs`` explains them."""
    args = schema.AttentionArgs(q, k, v, bias, backend=backends.state.choice)
    args.causal_offset, args.masked_bias = causal_offset, masked_bias
    args.attn_mask = None if mask is None else mask[(None,) * (4 - mask.dim())]
    args.scale = symbols.plain_size(q, 3) ** -0.5 if scale is None else checks.real("scale", scale)
    args.dropout = checks.probability("dropout_p", dropout)
    if args.dropout:
        args.seed = rows.draw_seed(q.device)
    return ATTENTION.run(args)


def autocast(*inputs: Tensor) -> tuple[Tensor, ...]:
    """As torch's attention casts them."""
    kind = "cpu" if inputs[0].is_cpu else inputs[0].device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return inputs
    dtype = torch.get_autocast_dtype(kind)
    return tuple(x.to(dtype) if x.dtype in checks.FLOATS[:3] else x for x in inputs)


def _checked_offset(offset: Any, q: Tensor, k: Tensor, depends: bool) -> int | Tensor:
    q_len, k_len = q.shape[2], k.shape[2]
    if offset is None and depends and symbols.holds(q_len != k_len) and symbols.holds(q_len > 0):
        raise ValueError(
            f"offset must be given for {q_len} queries and {k_len} keys, got None. It is the first "
            f"query's position: {k_len - q_len} if the queries are the last tokens, as in "
            "decoding, or 0 if they are the first, as for torch's is_causal"
        )
    start = biases.checked_offset(0 if offset is None else offset, q.device)
    if isinstance(start, Tensor) and not schema.broadcasts(start.shape, q.shape[:1]):
        raise ValueError(
            f"offset must have shape () or ({q.shape[0]},), as q's batch, got {tuple(start.shape)}"
        )
    return start


def _bias_and_mask(
    bias: Any, mask: Tensor | None, q: Tensor, k: Tensor, offset: int | Tensor
) -> tuple[Tensor, Tensor | None]:
    heads, q_len, k_len = q.shape[1], q.shape[2], k.shape[2]
    distances = symbols.at_least_one(q_len + k_len) - 1
    if isinstance(bias, Tensor):
        checks.operand("bias", bias, checks.FLOATS, q.device)
        is_long_enough = bias.dim() == 2 and not symbols.holds(bias.shape[1] != distances)
        if not (is_long_enough and schema.broadcasts(bias.shape[:1], [heads])):
            raise ValueError(
                f"bias must be (Hq or 1, Sq + Sk - 1), which is ({heads} or 1, {distances}), got "
                f"{tuple(bias.shape)}"
            )
        return bias[None], mask
    if not isinstance(bias, nn.Module) or type(bias) is nn.Embedding or isinstance(bias, Encoding):
        raise checks.wrong_type("bias", bias, "an ALiBi, a RelativeBias or a tensor")
    if isinstance(bias, biases.Bias) and symbols.holds(bias.num_heads != heads):
        raise ValueError(f"bias must have q's {heads} heads, got {bias.num_heads}")
    if type(bias) in (biases.ALiBi, biases.RelativeBias) and private.is_untouched(bias, _OURS):
        plain = cast(biases.Bias, bias)
        if (device := plain._device()) != q.device:
            raise ValueError(f"bias must be on {q.device}, like q, got {device}")
        by_distance = plain._by_distance(q_len, k_len, offset)
        return by_distance if by_distance.dim() == 3 else by_distance[None], mask
    whole = bias(q_len, k_len, offset=offset)
    checks.operand("what bias returns", whole, checks.FLOATS)
    schema.check_mask("what bias returns", whole, q, k)
    if mask is not None:
        whole = whole.where(mask, -math.inf) if mask.dtype == torch.bool else whole + mask
    return q.new_zeros(1, 1, distances), whole


_OURS = (biases.Bias.forward,)
