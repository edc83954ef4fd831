"""What the encodings share."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pe_kernels.core import modules, private
from pe_kernels.core.spec import changed_fields, field, parse
from pe_kernels.encodings import checkpoints, functional
from pe_kernels.ops.add import op as add_op


def argument(name: str) -> Any:
    """A property for one that the spec holds as it was given."""
    return modules.read_only(name, lambda encoding: field(encoding._spec, name))


def frequency_argument(name: str) -> Any:
    """A property for one that given frequencies replace."""

    def read(encoding: Encoding) -> object:
        return field(encoding._spec, name) if field(encoding._spec, "frequencies") is None else None

    return modules.read_only(name, read)


class Encoding(modules.Module):
    """An encoding keeps its conventions as one string, and so never changes."""

    _spec: str
    _rotates = False
    _pe_seq_dim: int | None = None  # for older pickles
    _forwards: tuple[Callable[..., object], ...] = ()  # those that do what the spec says

    seq_dim = modules.read_only("seq_dim", lambda encoding: encoding._pe_seq_dim)

    def _is_fusable(self) -> bool:
        """Whether the spec stands for calling it: a subclass or a hook may do more.

        One whose own ``forward`` hands it to us is being called already.
        """
        return private.is_untouched(self, self._forwards) or modules.is_running(self)

    def _learned_rows(self) -> Tensor | None:
        return None

    def _add_to(
        self, x: Tensor, positions: Tensor | None, offset: int | Tensor, seq_dim: int | None,
        scale: float, dropout: float,
    ) -> Tensor:  # fmt: skip
        if self._pe_seq_dim is not None:
            seq_dim = functional.or_own(seq_dim, self._pe_seq_dim)
        rows = self._learned_rows()
        return add_op.add(
            x, self._spec, rows, positions, offset, seq_dim, scale, dropout, self.training
        )

    def _described_seq_dim(self) -> str:
        return "" if self._pe_seq_dim is None else f", seq_dim={self._pe_seq_dim}"


class Fixed(Encoding):
    """An encoding with nothing to train. It loads the checkpoint of a module that stored it."""

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        for name in checkpoints.KEYS:
            if (key := prefix + name) not in unexpected_keys:
                continue
            if reason := checkpoints.mismatch(name, state_dict[key], self._spec):
                message = f"{key} in the checkpoint is not this {type(self).__name__}: {reason}"
                warnings.warn(message, stacklevel=2)
            else:
                unexpected_keys.remove(key)


class Additive(Encoding):
    """An encoding that is added to its input."""

    def forward(
        self,
        x: Tensor,
        *,
        positions: Tensor | None = None,
        offset: int | Tensor = 0,
        seq_dim: int | None = None,
        scale: float = 1.0,
        dropout: float = 0.0,
    ) -> Tensor:
        """Return ``scale * x + encoding``, rounded once.

        Args:
            x: ``(..., channels)``, with any strides.
            positions: ``(S,)``, or 2-D over the batch and sequence dims in the order of ``x``.
                None counts from 0.
            offset: Added to the positions: an int, or a tensor, scalar or ``(B,)``.
            seq_dim: The sequence dim. None is the module's own, or else -2, which is refused for
                four or more dims.
            scale: Multiplies ``x``, not the encoding.
            dropout: In training mode, the probability that an element of the result is dropped.
        """
        return self._add_to(x, positions, offset, seq_dim, scale, dropout)

    _forwards = (forward,)


class Periodic(Fixed):
    """An encoding made of sines and cosines."""

    @property
    def dim(self) -> int:
        """The number of channels that it covers."""
        return field(self._spec, "dim")  # type: ignore[no-any-return]

    @property
    def frequencies(self) -> Tensor:
        """Radians per position, one per pair, as a new float64 tensor on the CPU."""
        return torch.tensor(field(self._spec, "inv_freq"), dtype=torch.float64, device="cpu")

    def extra_repr(self) -> str:
        spec = parse(self._spec)
        described = [changed_fields(block) for block in spec.blocks]
        if spec.start is not None:
            described[0]["start"] = spec.start
        if self._pe_seq_dim is not None:
            described[-1]["seq_dim"] = self._pe_seq_dim
        return "\n".join(
            ", ".join(
                f"{name}=({len(value)} values)" if isinstance(value, tuple) else f"{name}={value!r}"
                for name, value in fields.items()
            )
            for fields in described
        )


class Rotating(Periodic):
    """What ``Rotary`` and an ``Axial`` of them offer a decoder."""

    def move(
        self,
        x: Tensor,
        *,
        offset: int | Tensor = 0,
        positions: Tensor | None = None,
        seq_dim: int | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Move keys that are already rotated to other positions. The gain is not applied again.

        Each move rounds once more, so move rarely and in large steps.

        Args:
            x: ``(..., channels)``, as the encoding returned it.
            offset: How far every token moves: an int, or a tensor, scalar or ``(B,)``.
            positions: How much further each token moves. None is 0 for all.
            seq_dim: As in ``forward``.
            out: Likewise.
        """
        self._require_rotation("move")
        if self._pe_seq_dim is not None:
            seq_dim = functional.or_own(seq_dim, self._pe_seq_dim)
        return functional.move(x, self._spec, positions, offset, seq_dim, out)

    def cos_sin(
        self, positions: Tensor, *, dtype: torch.dtype = torch.float32
    ) -> tuple[Tensor, Tensor]:
        """Each pair's cosine and sine, times the gain, for kernels that want a table.

        Both are contiguous and ``(*positions.shape, dim // 2)``, without any dim of axes.
        """
        self._require_rotation("cos_sin")
        return functional.cos_sin(positions, self._spec, dtype)

    def _require_rotation(self, name: str) -> None:
        if not self._rotates:
            raise TypeError(f"{name} is for an Axial of Rotary, got one of Sinusoidal")
