"""What the encodings share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from pe_kernels.core import modules, private, settings
from pe_kernels.core.spec import changed_fields, field, parse
from pe_kernels.encodings import checkpoints, functional
from pe_kernels.ops.add import op as add_op
from pe_kernels.ops.rope.op import Angles


def argument(name: str) -> Any:
    """A property for one that the spec holds as it was given."""
    return settings.read_only(name, lambda encoding: field(encoding._spec, name))


def frequency_argument(name: str) -> Any:
    """A property for one that given frequencies replace."""

    def read(encoding: Encoding) -> object:
        return field(encoding._spec, name) if field(encoding._spec, "frequencies") is None else None

    return settings.read_only(name, read)


def _is_zero(dropout: object) -> bool:
    return not isinstance(dropout, fx.Proxy) and dropout == 0


class Encoding(modules.Module):
    """An encoding keeps its conventions as one string, and so never changes."""

    _spec: str
    _rotates = False
    _pe_seq_dim: int | None = None  # for older pickles
    _forwards: tuple[Callable[..., object], ...] = ()  # those that do what the spec says
    _parts: tuple["Encoding", ...] = ()  # of an Axial

    seq_dim = settings.read_only("seq_dim", lambda encoding: encoding._pe_seq_dim)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        owner = next(each for each in cls.__mro__ if "__call__" in vars(each))
        if owner is not torch.nn.Module and owner.__module__ != __name__:
            cls._forwards = ()  # a user's __call__ may do more than any forward

    def _is_fusable(self) -> bool:
        """Whether the spec stands for calling it: a subclass or a hook may do more.

        One whose own ``forward`` or ``__call__`` hands it to us is being called already.
        """
        self._check_parts()
        return (
            private.is_untouched(self, self._forwards)
            or modules.is_running(self, "forward")
            or modules.is_running(self, "__call__")
        )

    def _adds_only_its_own(self) -> bool:
        """Whether its result is its input plus what the spec says."""
        return not self._rotates and private.is_untouched(self, self._forwards, alone=True)

    def _check_parts(self) -> None:
        for each in self._parts:
            if not private.is_untouched(each, each._forwards, alone=True):
                raise TypeError(
                    "encodings must have no hook and no forward or __call__ of their own, got a "
                    f"{type(each).__name__} that has. An Axial reads only their numbers, so hook "
                    "or subclass the Axial"
                )

    def _describe(self) -> tuple[str, Angles | None]:
        """The spec, and the tensors that a rotation's angles come from."""
        return self._spec, None

    def _learned_rows(self) -> Tensor | None:
        return None

    def _add_to(
        self, x: Tensor, positions: Tensor | None, offset: int | Tensor, seq_dim: int | None,
        scale: float, dropout: float,
    ) -> Tensor:  # fmt: skip
        if self._pe_seq_dim is not None:
            seq_dim = functional.or_own(seq_dim, self._pe_seq_dim)
        rows, training = self._learned_rows(), self.training
        if (isinstance(x, fx.Proxy) or isinstance(rows, fx.Proxy)) and not _is_zero(dropout):
            dropout, training = self._traced_dropout(dropout, x, rows), True
        return add_op.add(x, self._spec, rows, positions, offset, seq_dim, scale, dropout, training)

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
            if getattr(state_dict[key], "is_meta", False):  # it has no values to differ
                continue
            unexpected_keys.remove(key)
            if reason := checkpoints.mismatch(name, state_dict[key], self._spec):
                error_msgs.append(  # which fails a load that is not strict too, as a shape does
                    f"{key} in the checkpoint is not this {type(self).__name__}: {reason}. If the "
                    "change is meant, delete the key."
                )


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


def _frequencies(encoding: Encoding) -> Tensor:
    """Radians per position, one per pair, as a new float64 tensor on the CPU."""
    return torch.tensor(field(encoding._spec, "inv_freq"), dtype=torch.float64, device="cpu")


class Periodic(Fixed):
    """An encoding made of sines and cosines."""

    dim: int = argument("dim")  # the number of channels that it covers
    frequencies: Tensor = settings.read_only("frequencies", _frequencies)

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


class Rotating(Encoding):
    """What ``Rotary``, ``LearnedRotary`` and an ``Axial`` offer a decoder."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = super().__call__(*args, **kwargs)
        out = kwargs.get("out")
        if out is None or (isinstance(out, Tensor) and result is out):
            return result
        if private.is_untouched(self, self._forwards):
            return result
        return functional.copy_to_out(result, out)  # a hook may have made a new tensor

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
        spec, angles = self._describe()
        return functional.move(x, spec, positions, offset, seq_dim, out, angles)

    def cos_sin(
        self, positions: Tensor, *, dtype: torch.dtype = torch.float32
    ) -> tuple[Tensor, Tensor]:
        """Each pair's cosine and sine, times the gain, for kernels that want a table.

        Both are contiguous and ``(*positions.shape, dim // 2)``, without any dim of axes.
        Learned frequencies that have a dim of heads put it before the last.
        """
        self._require_rotation("cos_sin")
        spec, angles = self._describe()
        return functional.cos_sin(positions, spec, dtype, angles)

    def _require_rotation(self, name: str) -> None:
        if not self._rotates:
            raise TypeError(f"{name} is for an Axial of Rotary, got one of Sinusoidal")
