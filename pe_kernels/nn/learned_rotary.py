"""A rotation whose frequencies are a parameter."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pe_kernels.core import checks, private
from pe_kernels.core.spec import LAYOUTS
from pe_kernels.nn import methods
from pe_kernels.nn.encoding import Rotating
from pe_kernels.nn.module import SelfInitialising, Setting
from pe_kernels.ops.rope.call import Angles


def _set_freeze(rope: "LearnedRotary", freeze: object) -> None:
    rope.frequencies.requires_grad_(not checks.flag("freeze", freeze))


class LearnedRotary(Rotating, SelfInitialising):
    """A ``Rotary`` whose frequencies can be trained, loaded or overwritten.

    A pair's angle is the sum, over the axes, of the position times the frequency. It is exact for
    the stored value at any position, and no table is built.

    Args:
        frequencies: The first value of the parameter, in radians per position: ``(pairs,)``,
            ``(heads, pairs)`` or ``(axes, heads, pairs)``. It is copied, as float32. Each of its
            heads serves an equal group of adjacent heads of an input. With axes, positions end in
            a dim of axes.
        layout: As for ``Rotary``.
        start: Likewise.
        gain: Likewise.
        freeze: Leaves the frequencies untrained.
        seq_dim: The sequence dim, for calls that give none.

    Example:
        >>> rope = LearnedRotary([1.0], layout="half")
        >>> rope(torch.tensor([[1.0, 0.0]]), offset=2)[0, 1].backward()
        >>> rope.frequencies.grad  # 2 * cos(2)
        tensor([-0.8323])
    """

    layout: Setting[str] = Setting(lambda rope: rope._pe_layout)
    start: Setting[int | None] = Setting(lambda rope: rope._pe_start)
    gain: Setting[float] = Setting(lambda rope: rope._pe_gain)
    dim: Setting[int] = Setting(lambda rope: 2 * rope.frequencies.shape[-1])
    freeze = Setting(lambda rope: not rope.frequencies.requires_grad, _set_freeze)

    def __init__(
        self,
        frequencies: Tensor | Sequence[Any],
        *,
        layout: str,
        start: int | None = None,
        gain: float = 1.0,
        freeze: bool = False,
        seq_dim: int | None = None,
    ) -> None:
        super().__init__()
        self._pe_layout = checks.choice("layout", layout, LAYOUTS)
        self._pe_start = checks.optional_integer("start", start)
        self._pe_gain = checks.finite("gain", gain)
        self._pe_seq_dim = checks.optional_integer("seq_dim", seq_dim)
        given = _as_tensor(frequencies)
        methods.learned_spec(
            given, self._pe_layout, self._pe_start, self._pe_gain
        )  # checks its shape
        first = given.detach().to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        is_trained = not checks.flag("freeze", freeze)
        # The default device, if one is set, decides where the parameter is.
        self.frequencies = nn.Parameter(torch.as_tensor(first).clone(), is_trained)
        self._first_value = None if first.is_meta else first.cpu()  # no buffer: to_empty spares it
        self._was_built_empty = self.frequencies.is_meta

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Restores the constructor's values. If those were on the meta device, it writes NaN."""
        own, first = self.frequencies, self._first_value
        if first is None:
            own.fill_(torch.nan)
        elif private.is_dtensor(own):
            from torch.distributed.tensor import DTensor

            own.copy_(DTensor.from_local(first.to(own.device), own.device_mesh))  # type: ignore[attr-defined]
        else:
            own.copy_(first)

    def _describe(self, *inputs: Any) -> tuple[str, Angles]:
        frequencies = self.frequencies
        spec = methods.learned_spec(frequencies, self._pe_layout, self._pe_start, self._pe_gain)
        return spec, {"frequencies": frequencies}

    @property
    def _spec(self) -> str:  # type: ignore[override]
        return self._describe()[0]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "LearnedRotary":
        """What ``.to()`` and its like run. The frequencies follow the device, and stay float32."""
        own = self._parameters.get("frequencies")
        kept = () if own is None else (own, own.grad)

        def keep_dtype(x: Tensor) -> Tensor:
            y = fn(x)
            is_cast = y.dtype not in (x.dtype, torch.float32) and any(x is each for each in kept)
            return x.to(y.device) if is_cast else y

        return super()._apply(keep_dtype, recurse)  # type: ignore[no-any-return,no-untyped-call]

    def extra_repr(self) -> str:
        options = {
            f", start={self.start}": self.start is not None,
            f", gain={self.gain:g}": self.gain != 1,
            ", freeze=True": self.freeze,
        }
        changed = "".join(text for text, differs in options.items() if differs)
        shape = tuple(self.frequencies.shape)
        return f"{shape}, layout={self.layout!r}{changed}{self._described_seq_dim()}"


def _as_tensor(frequencies: Tensor | Sequence[Any]) -> Tensor:
    given = frequencies
    if not isinstance(given, Tensor):
        try:
            given = torch.tensor(given, dtype=torch.float64, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            allowed = "a tensor or a sequence of real numbers"
            raise checks.wrong_type("frequencies", given, allowed) from error
    checks.operand("frequencies", given, checks.FLOATS + checks.INTEGERS)
    if given.numel() == 0:
        raise ValueError(f"frequencies must not be empty, got shape {tuple(given.shape)}")
    return given
