"""Everyone's version of one workload, each checked before it may be timed."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

import pe_kernels as pe
from benchmarks import peers, recipes, workloads
from benchmarks.recipes import Function
from benchmarks.workloads import Embed, NormRotate, Rotate, Workload
from pe_kernels.core import backends

OURS = {"cpu": ("cpp",), "cuda": ("cuda", "triton")}


@dataclass
class Contender:
    name: str
    run: Callable[[], Sequence[Tensor]]

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """Naming a backend would keep backward off autograd's threads, which the rivals pay for."""
        with (
            pe.use_backend(self.name if self.name in backends.NAMES else "auto"),
            torch.autograd.set_multithreading_enabled(True),
        ):
            yield


def _rope(work: Rotate) -> pe.Rotary | pe.Axial:
    if isinstance(work, NormRotate) and work.axes:
        return pe.Axial(*(pe.Rotary(dim, layout=work.layout) for dim in work.axes))
    return pe.Rotary(work.dim, layout=work.layout, start=0 if work.turned else None)


def _our_rotation(work: Rotate, positions: Tensor | None) -> Function:
    rope, offset = _rope(work), work.offset
    return lambda q, k, out=None: rope(q, k, positions=positions, offset=offset, seq_dim=2, out=out)


def ours(work: Workload, ids: Tensor | None, positions: Tensor | None) -> Function:
    offset = work.offset
    if isinstance(work, NormRotate):
        rope, across = _rope(work), work.across_heads
        return lambda q, k, q_weight, k_weight: pe.norm_rotate(
            q, k, rope, q_weight, k_weight,
            across_heads=across, positions=positions, offset=offset, seq_dim=2,
        )  # fmt: skip
    if not isinstance(work, Embed):
        return _our_rotation(work, positions)
    sinusoid, scale = pe.Sinusoidal(work.width), work.scale
    if ids is None:
        return lambda x: (sinusoid(x, positions=positions, offset=offset, scale=scale),)
    dropout = work.dropout
    return lambda w: (
        pe.embed(
            ids, w, sinusoid, positions=positions, offset=offset, scale=scale, dropout=dropout
        ),
    )


def eager(work: Workload, ids: Tensor | None, positions: Tensor | None, like: Tensor) -> Function:
    if isinstance(work, Embed):
        return recipes.eager_embed(work, ids, positions, like)
    rotate = recipes.eager_rotate(work, positions, like)
    if isinstance(work, NormRotate):
        return recipes.norm_then(work, recipes.written_out_norm, rotate)
    return rotate


def bound(function: Function, inputs: list[Tensor], grads: list[Tensor] | None) -> Function:
    if grads is None:
        return lambda: function(*inputs)
    leaves = [torch.nn.Parameter(x) for x in inputs]

    def run() -> Sequence[Tensor]:
        outputs = function(*leaves)
        return (*outputs, *torch.autograd.grad(outputs, leaves, grads))

    return run


def _with_mask(plain: Function, dropout: float, y: Tensor) -> Function:
    """``plain``, which does not drop, under the mask that ``y`` shows."""
    kept = y != 0
    assert abs(1 - kept.float().mean() - dropout) < 0.01, "the rate of dropout is wrong"
    return lambda *inputs: [plain(*inputs)[0] * kept / (1 - dropout)]


def check(
    contender: Contender, expect: Callable[[Tensor], Sequence[Tensor]], sums_from: int
) -> None:
    with contender.context():
        results = contender.run()
    expected = expect(results[0].detach())
    for n, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        error = float((actual.detach().float() - wanted).norm() / wanted.norm())
        allowed = max(torch.finfo(actual.dtype).eps / 2, 1e-5)
        if contender.name not in backends.NAMES:
            # Rivals round at each step, may use float32 angles, and may sum in bfloat16.
            allowed = 0.2 if n >= sums_from and actual.dtype != torch.float32 else 0.01
        assert error < allowed, f"{contender.name} is wrong: result {n} is off by {error:.2g}"


def gather(
    work: Workload, dtype: torch.dtype, device: torch.device, backward: bool, skip: Collection[str]
) -> list[Contender]:
    """The first is the backend that a user would get."""
    torch.manual_seed(0)
    torch.compiler.reset()
    inputs, positions = work.tensors(dtype, device), workloads.positions(work, device)
    ids = work.ids(device) if isinstance(work, Embed) else None

    dropout = work.dropout if isinstance(work, Embed) else 0.0

    kernels, default = ours(work, ids, positions), pe.backend_for(inputs[0])
    usable = [name for name in OURS[device.type] if backends.missing(name) is None]
    functions = dict.fromkeys([default, *usable, "reference"], kernels)
    functions["eager"] = eager(work, ids, positions, inputs[0])
    functions["torch.compile"] = torch.compile(functions["eager"], dynamic=False, fullgraph=True)
    if (
        isinstance(work, Embed)
        and ids is not None
        and positions is None
        and not (backward or dropout)
    ):
        functions["naive"] = recipes.naive_embed(work, ids)
    if isinstance(work, NormRotate):
        rotate = _our_rotation(work, positions)
        functions["rms_norm + ours"] = recipes.norm_then(work, recipes.torchs_norm, rotate)
    if not isinstance(work, Embed) and positions is None:
        offered = peers.NORM_PEERS if isinstance(work, NormRotate) else peers.PEERS
        for name, make in offered[device.type].items():
            with contextlib.suppress(ImportError):
                if name not in skip and (function := make(work, inputs[0], backward)):
                    functions[name] = function

    outputs = list(kernels(*inputs))
    grads = [torch.randn_like(y) for y in outputs] if backward else None
    exact = [x.float() for x in inputs]
    without_dropout = dataclasses.replace(work, dropout=0.0) if dropout else work
    plain = eager(without_dropout, ids, positions, exact[0])
    if dropout and grads:  # a result that is zero anyway does not show its mask
        grads[0].masked_fill_(plain(*exact)[0].abs() < 1e-5, 0)
    exact_grads = grads and [grad.float() for grad in grads]
    undropped = None if dropout else [each.detach() for each in bound(plain, exact, exact_grads)()]

    def expect(y: Tensor) -> Sequence[Tensor]:
        if undropped is not None:
            return undropped
        return [
            each.detach() for each in bound(_with_mask(plain, dropout, y), exact, exact_grads)()
        ]

    # The gradients of weights come after each output and the gradient of each other input.
    contenders, sums_from = [], 1 if ids is not None else 2 * len(outputs)
    for name, function in functions.items():
        if name not in skip:
            own = torch.clone if name in peers.IN_PLACE else torch.detach
            run = bound(function, [own(x) for x in inputs], grads and [own(x) for x in grads])
            contenders.append(Contender(name, run))
            check(contenders[-1], expect, sums_from)
    if isinstance(work, NormRotate):
        contenders.append(Contender("rotation alone", bound(rotate, inputs[:2], grads)))
    if dropout:
        undropping = ours(without_dropout, ids, positions)
        contenders.append(Contender("no dropout", bound(undropping, inputs, grads)))
    if not backward:
        contenders.append(Contender("clone", lambda: [y.clone() for y in outputs]))
    if not backward and type(work) is Rotate:
        contenders += _without_allocating(kernels, inputs, outputs)
    return contenders


def _without_allocating(
    rotate: Function, inputs: list[Tensor], outputs: list[Tensor]
) -> list[Contender]:
    """Turning in place goes on from its own results, which stay of the same size."""
    (q, k), out = inputs, tuple(torch.zeros_like(y) for y in outputs)
    own = (q.clone(), k.clone())
    contenders = [
        Contender("out=", lambda: rotate(*inputs, out=out)),
        Contender("in place", lambda: rotate(*own, out=own)),
    ]
    for each in contenders:
        assert all(map(torch.equal, each.run(), outputs)), f"{each.name} is wrong"
    return [*contenders, Contender("copy_", lambda: [out[0].copy_(q), out[1].copy_(k)])]
