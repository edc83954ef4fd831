"""An op that the package does not have, with a tensor after its other arguments, just works."""

import re
from typing import NamedTuple

import pytest
import torch
from torch import Tensor, func

from pe_kernels.core import layouts
from pe_kernels.ops.define import define
from pe_kernels.ops.parts import Parts
from tests.support.builds import ROOT


class Blend(NamedTuple):
    x: Tensor
    share: float = 0.5
    backend: str | None = None
    other: Tensor | None = None


def formula(call, fetch):
    return [call.x * call.share + (0 if call.other is None else call.other * (1 - call.share))]


PARTS = {
    "arguments": Blend,
    "unplanned": ("share",),
    "check": lambda call: None,
    "lay_out": lambda call: [layouts.like(call.x)],
    "formula": formula,
    "dtypes": lambda call: [torch.float64],  # which no kernel serves
    "plan": None,
    "save": lambda ctx, call, outputs: setattr(ctx, "share", call.share),
    "gradient": lambda ctx, grad: {"x": grad * ctx.share, "other": grad * (1 - ctx.share)},
}
SCHEMA = "blend(Tensor x, float share=0.5, str? backend=None, Tensor? other=None) -> Tensor"
OP = define(Parts(schema=SCHEMA, **PARTS))


def blend(x, other):
    return OP.route(Blend(x, 0.25, None, other))[0]


@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, func.vmap, lambda f: torch.compile(f, fullgraph=True, backend="aot_eager")],
    ids=["eager", "vmap", "compile"],
)
def test_values_and_the_gradient_of_the_last_tensor(wrap):
    x, other = torch.randn(2, 3), torch.randn(2, 3, requires_grad=True)
    y = wrap(blend)(x, other)
    torch.testing.assert_close(y, x / 4 + other * 0.75)
    assert torch.autograd.grad(y.sum(), other)[0].eq(0.75).all()


def test_opcheck():
    arguments = (torch.randn(2, 3), 0.25, None, torch.randn(2, 3, requires_grad=True))
    results = torch.library.opcheck(torch.ops.pe_kernels.blend.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_arguments_that_differ_from_the_schema_are_refused():
    with pytest.raises(AssertionError, match="differs from the schema"):
        define(Parts(schema=SCHEMA.replace("share", "part"), **PARTS))


def test_routing_plans_and_backends_name_no_op():
    shared = [ROOT / f"pe_kernels/ops/{name}.py" for name in ("routing", "plans", "define", "mesh")]
    for path in (*shared, *ROOT.glob("pe_kernels/backends/*.py")):
        assert not re.search("encode|sum_rows", path.read_text(), re.IGNORECASE), path.name
