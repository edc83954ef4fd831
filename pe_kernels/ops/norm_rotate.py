"""``norm_rotate``: the RMS norm of q and k, and then their rotation.

Backward keeps the inputs and finds each norm again, in the pass that it makes over them anyway.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from pe_kernels.backends import state
from pe_kernels.backends.base import KernelBackend, Launch, launch_zeros
from pe_kernels.backends.binding import Binding
from pe_kernels.core import checks, interface, layouts
from pe_kernels.core.layouts import Layout
from pe_kernels.core.spec import NONE, parse
from pe_kernels.ops import formulas, geometry, jagged, norms
from pe_kernels.ops.define import define
from pe_kernels.ops.norm_rotate_backward import NormRotateBackward, norm_rotate_backward
from pe_kernels.ops.parts import DirectFit, Fetch, Fit, Parts, Sharding
from pe_kernels.ops.tokens import from_user

if TYPE_CHECKING:
    from pe_kernels.ops.mesh import Mesh, Split

_DATA = ("q", "k", "q_weight", "k_weight")


class NormRotate(NamedTuple):
    q: Tensor
    k: Tensor | None
    q_weight: Tensor | None
    k_weight: Tensor | None
    positions: Tensor | None
    offsets: Tensor | None
    offset: int
    encoding: str  # a Spec's text
    seq_dim: int | None = None
    eps: float = 1e-6
    weight_offset: float = 0.0
    across_heads: bool = False
    backend: str | None = None

    def apart(self) -> list["NormRotate"]:
        """A call for q alone, and one for k in the place of q."""
        return [
            self._replace(q=x, q_weight=weight, k=None, k_weight=None)
            for _, x, weight in norms.sides(self)
        ]


def call_from_user(
    q: Any,
    k: Any,
    q_weight: Any,
    k_weight: Any,
    encoding: str,
    positions: Any,
    offset: Any,
    seq_dim: Any,
    eps: Any,
    weight_offset: Any,
    across_heads: Any,
) -> NormRotate:
    """Gives a user's arguments the op's types."""
    checks.tensor("q", q)
    for name, given in (("k", k), ("q_weight", q_weight), ("k_weight", k_weight)):
        if given is not None and not isinstance(given, Tensor):
            raise checks.wrong_type(name, given, "a tensor or None")
    offsets, offset, seq_dim = from_user(q, positions, offset, seq_dim)
    return NormRotate(
        q, k, q_weight, k_weight, positions, offsets, offset, encoding, seq_dim,
        checks.real("eps", eps), checks.real("weight_offset", weight_offset),
        checks.flag("across_heads", across_heads), state.choice,
    )  # fmt: skip


def _lay_out(call: NormRotate) -> list[Layout]:
    norms.check_sizes(call)
    return [layouts.like(x) for x in (call.q, call.k) if x is not None]


def _formula(call: NormRotate, fetch: Fetch) -> list[Tensor]:
    work, sides = formulas.working_dtype(call.q, call.q_weight, call.k_weight), norms.sides(call)
    rows = []
    for side in sides:
        x = side.x.to(work)
        rows.append(norms.weighted(call, side, x * norms.inverse_rms(call, x)))
    if call.encoding != NONE:
        rows = formulas.rotate(rows, norms.tokens_of(call, call.q), parse(call.encoding), fetch)
    return [layouts.in_order_of(x, y.to(x.dtype)) for (_, x, _), y in zip(sides, rows, strict=True)]


# The gradient


def _save(ctx: Any, call: NormRotate, outputs: list[Tensor]) -> None:
    kept: dict[str, Tensor | None] = {}
    for (name, x, weight), y in zip(norms.sides(call), outputs, strict=True):
        if ctx.wanted.isdisjoint((name, f"{name}_weight")):
            ctx.mark_non_differentiable(y)
        else:
            kept |= {name: x, f"{name}_weight": weight}
    # An offset that backward never reads may be advanced in place before it.
    offsets = None if call.encoding == NONE else call.offsets
    ctx.save_for_backward(*map(kept.get, _DATA), call.positions, offsets)
    names = ("offset", "encoding", "seq_dim", "eps", "weight_offset", "across_heads")
    ctx.options = {name: getattr(call, name) for name in names}


def _gradient(ctx: Any, q_grad: Tensor | None, k_grad: Tensor | None = None) -> dict[str, Tensor]:
    q, k, q_weight, k_weight, positions, offsets = ctx.saved_tensors
    each = (("q", q, q_weight, q_grad), ("k", k, k_weight, k_grad))
    used = [side for side in each if all(x is not None for x in (side[1], side[3]))]
    if not used:
        return {}
    fields: dict[str, Any] = {"k": None, "k_weight": None, "k_grad": None}
    wanted = []
    for place, (name, x, weight, grad) in zip("qk", used, strict=False):  # k alone goes as q
        fields |= {place: x, f"{place}_weight": weight, f"{place}_grad": grad}
        for part in ("", "_weight"):
            fields[f"wants_{place}{part}"] = name + part in ctx.wanted
            wanted += [name + part] if name + part in ctx.wanted else []
    call = NormRotateBackward(
        positions=positions, offsets=offsets, backend=ctx.backend, **fields, **ctx.options
    )
    return dict(zip(wanted, norm_rotate_backward(call), strict=True))


# The kernel


def direct(
    call: NormRotate, backend: KernelBackend, given_out: bool = False
) -> DirectFit[NormRotate]:
    waves = geometry.waves(parse(call.encoding), call.q.device)
    outputs = [f"{name}_out" for name, _, _ in norms.sides(call)]
    binding = Binding(interface.NORM_ROTATE, call, outputs, waves)
    options = norms.options(call, inverse=False, given_out=given_out)
    launcher = backend.launcher(binding, options, call.q.device)

    def fit(call: NormRotate, wanted: list[Layout]) -> Launch | None:
        return None if (sizes := norms.sizes(call, wanted)) is None else launcher(sizes)

    return fit


def _plan(call: NormRotate, backend: KernelBackend) -> Fit[NormRotate]:
    make_readable = OP.instead(lambda call: geometry.readable(call, _DATA))
    if not geometry.is_readable(call, ()):
        return lambda call, wanted: make_readable
    fit_directly = direct(call, backend)

    def fit(call: NormRotate, wanted: list[Layout]) -> Launch:
        if (launch := fit_directly(call, wanted)) is not None:
            return launch
        if call.k is not None:
            return _launch_apart
        if call.q.numel() == 0:
            return launch_zeros
        if not geometry.is_readable(call, _DATA):
            return make_readable
        return OP.instead(lambda call: norms.one_by_one(call, ["q"]))

    return fit


def _launch_apart(call: NormRotate, outputs: list[Tensor]) -> int:
    for each, y in zip(call.apart(), outputs, strict=True):
        OP.fill(each, [y])
    return interface.Status.OK


# Jagged tensors


def _jagged(call: NormRotate) -> list[Tensor]:
    rows = jagged.Rows("q", call.q, call.seq_dim)
    if call.k is not None and not jagged.share_rows("q", call.q, call.k):
        return [y for each in call.apart() for y in _jagged(each)]
    k = None if call.k is None else jagged.Rows("k", call.k, rows.seq).dense
    outputs = OP.route(call._replace(q=rows.dense, k=k, **rows.place(call)))
    return [rows.wrap(y) for y in outputs]


# DTensors


def _shard(call: NormRotate, mesh: "Mesh") -> list[Tensor]:
    sides, tokens = norms.sides(call), norms.tokens_of(call, call.q)
    split, *k_split = (mesh.split(x, norms.tokens_of(call, x)) for _, x, _ in sides)
    if k_split and k_split != [split]:
        return [y for each in call.apart() for y in _shard(each, mesh)]
    heads, wanted = norms.head_dim(tokens), _lay_out(call)
    if mesh.holds_nothing:
        empty = [mesh.unwrap(x).clone() for _, x, _ in sides]
        return [mesh.wrap(y, split, layout) for y, layout in zip(empty, wanted, strict=True)]
    # A mean across heads needs them all. Each rank then keeps its own again.
    whole = [None if call.across_heads and dim == heads else dim for dim in split]
    local: dict[str, Any] = mesh.localize(tokens, whole)
    for side in sides:
        local[side.name] = mesh.local(side.x, whole, range(side.x.dim()))
        local[f"{side.name}_weight"] = _local_weight(side, heads, mesh, whole)
    outputs = OP.route(call._replace(**local))
    return [
        mesh.respread(mesh.wrap(layouts.in_order_of(x, y), whole, layout), split)
        for (_, x, _), y, layout in zip(sides, outputs, wanted, strict=True)
    ]


def _local_weight(side: norms.Side, heads: int, mesh: "Mesh", split: "Split") -> Tensor | None:
    weight, shape = side.weight, side.x.shape
    if weight is None:
        return None
    if weight.dim() == 2 and heads in mesh.shards(weight, (heads,)):
        return mesh.local(weight, split, (heads,))
    whole = mesh.local(weight, split, ())
    if not side.is_per_head:
        return whole
    # A replicated weight gets a partial gradient. A flat one's shards need not end where heads do.
    return whole.reshape(shape[heads], shape[-1]).narrow(0, *mesh.span(shape[heads], split, heads))


OP = define(
    Parts(
        schema="norm_rotate(Tensor q, Tensor? k, Tensor? q_weight, Tensor? k_weight, "
        "Tensor? positions, Tensor? offsets, SymInt offset, str encoding, int? seq_dim=None, "
        "float eps=1e-06, float weight_offset=0.0, bool across_heads=False, str? backend=None) "
        "-> Tensor[]",
        arguments=NormRotate,
        unplanned=("offset",),
        check=norms.check,
        lay_out=_lay_out,
        formula=_formula,
        dtypes=norms.dtypes,
        plan=_plan,
        save=_save,
        gradient=_gradient,
        formula_only=("positions",),
        jagged=_jagged,
        sharding=Sharding(lambda call: {name: getattr(call, name) for name in _DATA}, _shard),
    )
)
