"""``encode``: read rows, scale them, add to them or rotate them by position, and drop some out.

It is linear in its rows. Their gradient is ``sum_rows`` if they were looked up, and otherwise a
scaling or the opposite rotation, so derivatives of any order run on the kernels.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from pe_kernels.backends import state
from pe_kernels.backends.base import KernelBackend, Launch, launch_zeros
from pe_kernels.backends.binding import Binding
from pe_kernels.core import checks, interface, layouts, private, symbols
from pe_kernels.core.interface import EncodeOptions, EncodeSizes, LookupSizes, Status
from pe_kernels.core.layouts import Layout
from pe_kernels.core.spec import NONE, parse
from pe_kernels.ops import formulas, geometry, jagged
from pe_kernels.ops.define import define
from pe_kernels.ops.dropout import Dropout, draw_seed
from pe_kernels.ops.parts import DirectFit, Fetch, Fit, Parts, Sharding
from pe_kernels.ops.sum_rows import SumRows, sparse_sums, sum_rows, sum_rows_except
from pe_kernels.ops.tokens import Tokens, check_indices, check_seq_dim, from_user

if TYPE_CHECKING:
    from pe_kernels.ops.mesh import Mesh, Split

_NO_LOOKUP = LookupSizes()
_ROWS = ("x", "k", "table")


class Encode(NamedTuple):
    x: Tensor  # the rows; a lookup reads it as ``weight``
    k: Tensor | None  # a second tensor to rotate
    ids: Tensor | None
    table: Tensor | None  # the rows of a learned encoding
    positions: Tensor | None
    offsets: Tensor | None
    offset: int
    encoding: str  # a Spec's text
    seq_dim: int | None = None
    scale: float = 1.0
    padding_idx: int | None = None
    encode_padding: bool = True
    sparse: bool = False
    inverse: bool = False  # rotate by the negated angle
    backend: str | None = None
    dropout: float = 0.0
    seed: Tensor | None = None
    token_numbers: Tensor | None = None
    scales: Tensor | None = None

    @property
    def weight(self) -> Tensor:
        assert self.ids is not None
        return self.x

    @property
    def inputs(self) -> list[Tensor]:
        return [self.x] if self.k is None else [self.x, self.k]

    @property
    def unencoded_id(self) -> int | None:
        """The id whose tokens get no position."""
        if self.padding_idx is None or self.encode_padding:
            return None
        return self.padding_idx % self.weight.shape[0]

    def apart(self) -> list["Encode"]:
        """A call for x alone, and one for k in its place."""
        return [self._replace(x=x, k=None) for x in self.inputs]

    def tokens(self) -> Tokens:
        spec = parse(self.encoding)
        if self.ids is not None:
            return Tokens.of_ids(self.ids, self, spec)
        shape = tuple(self.x.shape)
        seq = len(shape) - 2 if self.seq_dim is None else self.seq_dim % len(shape)
        return Tokens(shape[:-1], seq, self.positions, self.offsets, self.offset, spec.num_axes)


def encode(
    x: Tensor,
    k: Tensor | None,
    ids: Tensor | None,
    table: Tensor | None,
    encoding: str,
    positions: Any,
    offset: Any,
    seq_dim: Any,
    scale: Any = 1.0,
    padding_idx: Any = None,
    encode_padding: bool = True,
    sparse: bool = False,
    dropout: Any = 0.0,
) -> list[Tensor]:
    """What the public functions call: gives a user's arguments the op's types, and runs it."""
    offsets, offset, seq_dim = from_user(x, positions, offset, seq_dim)
    scales = None
    if type(scale) is not float or is_dynamo_compiling():
        scale, scales = _scale_from_user(scale, x, table)
    if padding_idx is not None:
        padding_idx = checks.integer("padding_idx", padding_idx)
    seed = None
    if type(dropout) is not float or dropout:
        dropout = checks.probability("dropout", dropout)
        seed = draw_seed(x.device) if dropout else None
    fields = (
        x, k, ids, table, positions, offsets, offset, encoding, seq_dim, scale,
        padding_idx, encode_padding, sparse, False, state.choice, dropout, seed, None, scales,
    )  # fmt: skip
    call = tuple.__new__(Encode, fields)  # twice as quick as Encode(*fields)
    return OP.route(call)


def _scale_from_user(scale: Any, x: Tensor, table: Tensor | None) -> tuple[float, Tensor | None]:
    """A graph holds an op's float as a constant, so one that varies goes in as a tensor."""
    if not symbols.varies(scale):
        return checks.real("scale", scale), None
    work = formulas.working_dtype(x, table)
    if symbols.is_numpy_scalar(scale):
        return 1.0, torch.as_tensor(scale).to(x.device, work)
    return 1.0, torch.ones((), dtype=work, device=x.device) * scale


def look_up(weight: Tensor, ids: Tensor, backend: str | None, **options: Any) -> Tensor:
    """With no encoding, unless ``options`` give one."""
    call = Encode(weight, None, ids, None, None, None, 0, NONE, backend=backend)._replace(**options)
    (rows,) = OP.route(call)
    return rows


# Checks and layout


def _check(call: Encode) -> None:
    spec, name = parse(call.encoding), "x" if call.ids is None else "weight"
    checks.operand(name, call.x, checks.FLOATS)
    device = call.x.device
    if call.ids is None:
        check_seq_dim("x", call.x, call.seq_dim, has_channels=True)
        if call.padding_idx is not None:
            raise ValueError(f"padding_idx must be None without ids, got {call.padding_idx}")
    else:
        checks.operand("ids", call.ids, checks.IDS, device)
        checks.matrix("weight", call.weight)
        if spec.kind != "none" or call.ids.dim() > 0:
            check_seq_dim("ids", call.ids, call.seq_dim, has_channels=False)
        elif call.offsets is not None:
            raise ValueError("offset must be an int for ids with no dims, got a tensor")
    spec.check_width(name, call.x.shape[-1])
    if spec.kind == "learned":
        table = checks.tensor("table", call.table)
        checks.operand("the learned table", table, checks.FLOATS, device)
    elif call.table is not None:
        raise ValueError(f"table must be None for a {spec.kind} encoding, got a tensor")
    if spec.kind != "rotary" or call.ids is not None:
        if call.inverse:
            raise ValueError("inverse must be False, except to rotate without ids, got True")
        if call.k is not None:
            raise ValueError("k must be None, except to rotate without ids, got a tensor")
    elif call.seed is not None:
        raise ValueError("seed must be None to rotate without ids, got a tensor")
    check_indices(call.positions, call.offsets, spec, device)
    Dropout.of(call).check(device)
    formulas.check_scales(call, formulas.working_dtype(call.x, call.table), device)
    if call.k is not None:
        checks.operand("k", call.k, (call.x.dtype,), device)


def _lay_out(call: Encode) -> list[Layout]:
    x, k, ids, table = call.x, call.k, call.ids, call.table
    if table is not None and (
        table.dim() != 2 or table.shape[0] == 0 or table.shape[1] != x.shape[-1]
    ):
        raise ValueError(
            f"the learned table must have at least one row and the input's {x.shape[-1]} "
            f"channels, got shape {tuple(table.shape)}"
        )
    if call.token_numbers is not None:
        Dropout.of(call).check_sizes(call.tokens().shape)
    if k is not None or call.positions is not None or call.offsets is not None:
        tokens = call.tokens()
        tokens.check_sizes(per_token=ids is not None)
        if k is not None:
            tokens.check_partner("x", x, k, parse(call.encoding))
            return [layouts.like(x), layouts.like(k)]
    if ids is None:
        return [layouts.like(x)]
    rows, width = call.weight.shape
    if call.padding_idx is not None:
        checks.padding_index(call.padding_idx, rows)
    checks.addressable(ids, rows)
    return [layouts.contiguous((*ids.shape, width), x.dtype)]


# The formula


def _formula(call: Encode, fetch: Fetch) -> list[Tensor]:
    spec, tokens, device = parse(call.encoding), call.tokens(), call.x.device
    work = formulas.working_dtype(call.x, call.table)
    if call.ids is None:
        rows = [x.to(work) for x in call.inputs]
    else:
        rows = [_rows_of("ids", call.ids, call.weight, work, call.padding_idx, call.sparse)]
    rows = [row * formulas.scale_of(call) for row in rows]

    if spec.kind == "none":
        encoded = rows
    elif call.table is not None:
        encoded = [rows[0] + _rows_of("positions", tokens.integers(device), call.table, work)]
    elif spec.length is not None:
        whole, fraction = formulas.split(tokens, work, device)
        encoded = [rows[0] + (whole.to(work) + fraction) / spec.length]
    elif spec.kind == "sinusoidal":
        angles, gains = formulas.angles_and_gains(tokens, spec, work, device, fetch)
        encoded = [rows[0] + gains * angles.sin()]
    else:
        encoded = formulas.rotate(rows, tokens, spec, fetch, call.inverse)

    if call.ids is not None and call.unencoded_id is not None:
        encoded = [torch.where((call.ids == call.unencoded_id).unsqueeze(-1), rows[0], encoded[0])]
    encoded = [Dropout.of(call).apply(y).to(call.x.dtype) for y in encoded]
    if call.ids is not None:
        return [encoded[0].contiguous()]
    return list(map(layouts.in_order_of, call.inputs, encoded))


def _rows_of(
    name: str,
    index: Tensor,
    weight: Tensor,
    work: torch.dtype,
    padding_idx: int | None = None,
    sparse: bool = False,
) -> Tensor:
    is_trained = weight.requires_grad or private.may_be_transformed(weight)
    widens = weight.dtype != work and is_trained and torch.is_grad_enabled()
    try:
        if not widens:
            return functional.embedding(index, weight, padding_idx, sparse=sparse).to(work)
        # Rows are widened before they are repeated, so that autograd sums in ``work`` too.
        if not sparse:
            return functional.embedding(index, weight.to(work), padding_idx)
        ordered = index.flatten().sort().values
        rows = functional.embedding(ordered, weight, padding_idx, sparse=True).to(work)
        return functional.embedding(torch.searchsorted(ordered, index.contiguous()), rows)
    except IndexError:
        if private.may_be_transformed(index):
            raise IndexError(f"{name} must be in [0, {weight.shape[0]})") from None
        raise checks.out_of_range(name, index, weight.shape[0]) from None


# The gradient


def _save(ctx: Any, call: Encode, outputs: list[Tensor]) -> None:
    # An offset that backward never reads may be advanced in place before it.
    spec = parse(call.encoding)
    ctx.rotates, ctx.axes = spec.kind == "rotary", spec.num_axes
    place = (call.positions, call.offsets) if ctx.rotates or "table" in ctx.wanted else (None, None)
    ctx.save_for_backward(call.ids, *place, call.seed, call.token_numbers, call.scales)
    ctx.seq, ctx.offset, ctx.encoding = call.tokens().seq, call.offset, call.encoding
    ctx.scale, ctx.inverse, ctx.dropout = call.scale, call.inverse, call.dropout
    ctx.unencoded_id = call.unencoded_id
    if call.ids is not None:
        ctx.rows, ctx.padding_idx, ctx.sparse = call.weight.shape[0], call.padding_idx, call.sparse
    if call.table is not None:
        ctx.table_rows, ctx.table_dtype = call.table.shape[0], call.table.dtype
    if call.k is not None and len(ctx.wanted) == 1:
        ctx.mark_non_differentiable(outputs[1] if "x" in ctx.wanted else outputs[0])


def _gradient(ctx: Any, grad: Tensor | None, k_grad: Tensor | None = None) -> dict[str, Tensor]:
    ids, positions, offsets, seed, token_numbers, scales = ctx.saved_tensors
    given = {name: each for name, each in (("x", grad), ("k", k_grad)) if each is not None}
    grad, *rest = given.values()
    tokens = Tokens(grad.shape[:-1], ctx.seq, positions, offsets, ctx.offset, ctx.axes)
    shared = {"backend": ctx.backend, **Dropout(ctx.dropout, seed, token_numbers)._asdict()}
    found = {}
    if "table" in ctx.wanted:
        index = tokens.integers(grad.device).expand(tokens.shape)
        call = SumRows(grad, index, ctx.table_rows, ctx.table_dtype, **shared)
        unencoded = None if ctx.unencoded_id is None else ids == ctx.unencoded_id
        found["table"] = sum_rows_except(call, unencoded)
    if scales is not None:
        scales = scales.to(formulas.working_dtype(grad))
    shared |= {"scale": ctx.scale, "scales": scales}
    if ids is None and ctx.rotates:
        shared |= {"encoding": ctx.encoding, "inverse": not ctx.inverse, **tokens.as_arguments()}
        turned = OP.route(Encode(grad, rest[0] if rest else None, None, None, **shared))
        return dict(zip(given, turned, strict=True))
    if "x" not in ctx.wanted:
        return found
    if ids is not None:
        shared |= {"rotation": ctx.encoding, **tokens.as_arguments()} if ctx.rotates else {}
        call = SumRows(grad, ids, ctx.rows, grad.dtype, padding_idx=ctx.padding_idx, **shared)
        found["x"] = sparse_sums(call) if ctx.sparse else sum_rows(call)
    elif seed is not None:
        (found["x"],) = OP.route(Encode(grad, None, None, None, None, None, 0, NONE, -2, **shared))
    elif scales is not None:
        found["x"] = grad * scales
    else:
        found["x"] = grad if ctx.scale == 1 else grad * ctx.scale
    return found


# The kernel


def direct(call: Encode, backend: KernelBackend, given_out: bool = False) -> DirectFit[Encode]:
    spec, device = parse(call.encoding), call.x.device
    rows = geometry.row_options(spec, call.x, call.positions, call.offsets, call.inverse)
    options = EncodeOptions(
        rows=rows._replace(given_out=given_out),
        dropout=Dropout.of(call).options(),
        id_type=geometry.type_of(call.ids),
        table_type=geometry.type_of(call.table),
        ramp_length=spec.length or 1.0,
    )
    outputs = ["out"] if call.k is None else ["out", "k_out"]
    binding = Binding(interface.ENCODE, call, outputs, geometry.waves(spec, device))
    launcher = backend.launcher(binding, options, device)

    def fit(call: Encode, wanted: list[Layout]) -> Launch | None:
        if (sizes := _sizes(call, wanted)) is None:
            return None
        return launcher(sizes) if sizes.x.batch or sizes.k.batch else launch_zeros

    return fit


def _plan(call: Encode, backend: KernelBackend) -> Fit[Encode]:
    make_readable = OP.instead(lambda call: geometry.readable(call, _ROWS))
    if not geometry.is_readable(call, ()):
        return lambda call, wanted: make_readable
    fit_directly = direct(call, backend)

    def fit(call: Encode, wanted: list[Layout]) -> Launch:
        if call.seed is not None and not _is_numbered_in_order(call, wanted[0]):
            return OP.instead(_numbered_in_order)
        if (launch := fit_directly(call, wanted)) is not None:
            return launch
        if not geometry.is_readable(call, _ROWS):
            return make_readable
        return OP.instead(_one_by_one) if call.k is None else _launch_apart

    return fit


def _sizes(call: Encode, wanted: list[Layout]) -> EncodeSizes | None:
    """None where the call must be rearranged for the kernels."""
    tokens = call.tokens()
    if not tokens.shape or (found := geometry.token_sizes(tokens)) is None:
        return None
    sizes, seq, batch = found
    x = geometry.operand(call.x if call.ids is None else call.ids, wanted[0], seq, batch)
    k = geometry.NO_OPERAND if call.k is None else geometry.operand(call.k, wanted[1], seq, batch)
    if x is None or k is None or wanted[0][0][-1] != wanted[-1][0][-1]:  # a kernel has one width
        return None
    if call.ids is None and call.table is None:
        return EncodeSizes(sizes, _NO_LOOKUP, x, k)
    weight = None if call.ids is None else call.weight
    if not (geometry.has_dense_channels(weight) and geometry.has_dense_channels(call.table)):
        return None
    unencoded_id = -1 if call.encode_padding or call.unencoded_id is None else call.unencoded_id
    lookup = LookupSizes(*_extent(weight), unencoded_id, *_extent(call.table))
    return EncodeSizes(sizes, lookup, x, k)


def _extent(table: Tensor | None) -> tuple[int, int]:
    return (0, 0) if table is None else (table.shape[0], table.stride()[0])


def _launch_apart(call: Encode, outputs: list[Tensor]) -> int:
    for each, y in zip(call.apart(), outputs, strict=True):
        OP.fill(each, [y])
    return Status.OK


def _order(call: Encode) -> list[int]:
    """The dims of the tokens, from the output's outermost."""
    return list(layouts.memory_order(call.x) if call.ids is None else range(call.ids.dim()))


def _is_numbered_in_order(call: Encode, layout: Layout) -> bool:
    """Kernels find a token's number by its place in the output's memory."""
    order, (shape, _, _) = _order(call), layout
    if call.token_numbers is not None:
        return call.token_numbers.permute(order).is_contiguous()
    moved = [dim for dim in order if shape[dim] != 1]
    return moved == sorted(moved)


def _numbered_in_order(call: Encode) -> Encode:
    order, numbers = _order(call), Dropout.of(call).numbers(call.tokens().shape, call.x.device)
    back = [order.index(dim) for dim in range(len(order))]
    return call._replace(token_numbers=numbers.permute(order).contiguous().permute(back))


def _one_by_one(call: Encode) -> Encode:
    """The same tokens, in the output's order, as a batch of one-token sequences."""
    order = _order(call)
    if call.ids is None:
        flat = call._replace(x=call.x.permute(*order, -1).reshape(-1, 1, call.x.shape[-1]))
    else:
        flat = call._replace(ids=call.ids.reshape(-1, 1))
    if call.token_numbers is not None:
        flat = flat._replace(token_numbers=call.token_numbers.permute(order).reshape(-1, 1))
    if parse(call.encoding).kind == "none":
        return flat._replace(offsets=None, seq_dim=1)
    return flat._replace(**call.tokens().one_by_one(call.x.device, order).as_arguments())


def _blame(call: Encode, status: int) -> Exception | None:
    if status == Status.BAD_ID and call.ids is not None:
        return checks.out_of_range("ids", call.ids, len(call.weight))
    if status == Status.BAD_POSITION and call.table is not None:
        rows = call.tokens().integers(call.table.device)
        return checks.out_of_range("positions", rows, len(call.table))
    return None


# Jagged tensors


def _jagged(call: Encode) -> list[Tensor]:
    if call.ids is not None:
        rows = jagged.Rows("ids", call.ids, call.seq_dim)
        dense = call._replace(ids=rows.dense)
    else:
        rows = jagged.Rows("x", call.x, call.seq_dim)
        if call.k is not None and not jagged.share_rows("x", call.x, call.k):
            return [y for each in call.apart() for y in _jagged(each)]
        k = None if call.k is None else jagged.Rows("k", call.k, rows.seq).dense
        dense = call._replace(x=rows.dense, k=k)
    return [rows.wrap(y) for y in OP.route(dense._replace(**rows.place(call)))]


# DTensors


def _shard(call: Encode, mesh: "Mesh") -> list[Tensor]:
    if call.sparse and call.x.requires_grad and torch.is_grad_enabled():
        raise ValueError("sparse must be False to train a DTensor weight, got True")
    if call.k is not None:
        apart = call.apart()
        x_split, k_split = (mesh.split(each.x, each.tokens()) for each in apart)
        if x_split != k_split:
            return [y for each in apart for y in _shard(each, mesh)]
    tokens = call.tokens()
    split = mesh.split(call.x if call.ids is None else call.ids, tokens)
    if mesh.holds_nothing:
        outputs = [mesh.unwrap(x).clone() for x in call.inputs]
    else:
        table = None if call.table is None else mesh.local(call.table, split, ())
        local = call._replace(table=table, **mesh.localize(tokens, split))
        if call.seed is not None:
            numbers = mesh.token_numbers(tokens, split, call.seed.device)
            local = local._replace(seed=mesh.of_first_rank(call.seed), token_numbers=numbers)
        if call.ids is None:
            x, *k = (mesh.local(each, split, range(each.dim())) for each in call.inputs)
            outputs = OP.route(local._replace(x=x, k=k[0] if k else None))
            # A collective may have changed the order in memory that the global strides describe.
            outputs = list(map(layouts.in_order_of, call.inputs, outputs))
        else:
            outputs = _embed_shard(call, call.ids, local, mesh, split)
    return [mesh.wrap(y, split, each) for y, each in zip(outputs, _lay_out(call), strict=True)]


def _embed_shard(
    call: Encode, all_ids: Tensor, local: Encode, mesh: "Mesh", split: "Split"
) -> list[Tensor]:
    ids = mesh.local(all_ids, split, range(all_ids.dim()))
    if all(dim is None for dim in mesh.shards(call.weight, (0, 1))):
        return OP.route(local._replace(x=mesh.local(call.weight, split, ()), ids=ids))
    # Whole rows first, so that each is encoded once. They then serve as a weight, in order.
    rows = mesh.local(_look_up_shards(call, all_ids, mesh, split), split, range(ids.dim()))
    order = torch.arange(ids.numel(), device=ids.device).view(ids.shape)
    weight = rows.reshape(ids.numel(), rows.shape[-1])
    (encoded,) = OP.route(local._replace(x=weight, ids=order, padding_idx=None))
    if call.unencoded_id is None:
        return [encoded]
    options = {"scale": call.scale, "scales": call.scales, **Dropout.of(local)._asdict()}
    plain = look_up(weight, order, call.backend, **options)
    return [torch.where((ids == call.unencoded_id).unsqueeze(-1), plain, encoded)]


def _look_up_shards(call: Encode, ids: Tensor, mesh: "Mesh", split: "Split") -> Tensor:
    """``weight[ids]`` as a DTensor. The shards of the weight stay where they are.

    Torch's own sharded lookup gives zeros for an id out of range, and builds the whole gradient
    of the weight on every rank.
    """
    rank, parts = ids.dim(), mesh.shards(call.weight, (0, 1))
    # Ranks that share a weight between them need the same ids. Width counts as one more dim of
    # the tokens, and vocabulary as another.
    dims = (rank + 1, rank)
    joint = [dim if part is None else dims[part] for dim, part in zip(split, parts, strict=True)]
    ids, weight = mesh.local(ids, joint, range(rank)), mesh.local(call.weight, joint, dims)
    size, held = call.weight.shape[0], weight.shape[0]
    start, _ = mesh.span(size, parts, 0)
    padding_idx = None
    if call.padding_idx is not None and start <= call.padding_idx % size < start + held:
        padding_idx = int(call.padding_idx % size - start)
    if 0 not in parts:
        rows = look_up(weight, ids, call.backend, padding_idx=padding_idx)
    else:
        # Looking the zeros up checks every id against the whole vocabulary, on every rank.
        zeros = look_up(weight.new_zeros(1).expand(size, 1), ids, call.backend)
        if held == 0:
            weight = torch.cat((weight, weight.new_zeros(1, weight.shape[1])))
        mine = (ids >= start) & (ids < start + held)
        own = torch.where(mine, ids - start, 0)
        rows = look_up(weight, own, call.backend, padding_idx=padding_idx)
        rows = torch.where(mine.unsqueeze(-1), rows, zeros)
    return mesh.wrap(rows, joint, _lay_out(call)[0])


def _user_name(call: Encode, name: str) -> str:
    names = {"x": "x" if call.ids is None else "weight", "table": "the learned table"}
    return names.get(name, name)


def _named_tensors(call: Encode) -> dict[str, Tensor | None]:
    return {_user_name(call, name): getattr(call, name) for name in ("x", "k", "ids", "table")}


OP = define(
    Parts(
        schema="encode(Tensor x, Tensor? k, Tensor? ids, Tensor? table, Tensor? positions, "
        "Tensor? offsets, SymInt offset, str encoding, int? seq_dim=None, float scale=1.0, "
        "int? padding_idx=None, bool encode_padding=True, bool sparse=False, bool inverse=False, "
        "str? backend=None, float dropout=0.0, Tensor? seed=None, Tensor? token_numbers=None, "
        "Tensor? scales=None) -> Tensor[]",
        arguments=Encode,
        unplanned=("offset", "scale"),
        check=_check,
        lay_out=_lay_out,
        formula=_formula,
        dtypes=lambda call: [x.dtype for x in (call.x, call.table) if x is not None],
        plan=_plan,
        blame=_blame,
        save=_save,
        gradient=_gradient,
        formula_only=("positions", "scales"),
        user_name=_user_name,
        jagged=_jagged,
        sharding=Sharding(_named_tensors, _shard),
    )
)
