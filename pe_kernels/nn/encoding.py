"""What the encodings share."""

from collections.abc import Callable
from typing import Any, overload

import torch
from torch import Tensor, nn

from pe_kernels.core import private
from pe_kernels.core.spec import changed_fields, field, parse
from pe_kernels.nn import checkpoints, methods
from pe_kernels.nn.module import Module, Setting
from pe_kernels.ops.add import call as add_call
from pe_kernels.ops.rope import call as rope_call


def argument(name: str) -> Setting[Any]:
    """One that the spec holds as it was given."""
    return Setting(lambda encoding: field(encoding._spec, name))


def frequency_argument(name: str) -> Setting[Any]:
    """One that given frequencies replace."""

    def read(encoding: Encoding) -> object:
        return field(encoding._spec, name) if field(encoding._spec, "frequencies") is None else None

    return Setting(read)


class Encoding(Module):
    """An encoding keeps its conventions as one string, and so never changes."""

    _spec: str
    _rotates = False
    _pe_seq_dim: int | None
    _forwards: tuple[Callable[..., object], ...] = ()  # those that do what the spec says
    _parts: tuple["Encoding", ...] = ()  # of an Axial

    seq_dim: Setting[int | None] = Setting(lambda encoding: encoding._pe_seq_dim)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        owner = next(each for each in cls.__mro__ if "__call__" in vars(each))
        if owner is not nn.Module and owner.__module__ != __name__:
            cls._forwards = ()  # a user's __call__ may do more than any forward

    def _is_fusable(self) -> bool:
        """Whether the spec stands for calling it: a subclass or a hook may do more."""
        if self._parts:
            self._check_parts()
        return private.is_untouched(self, self._forwards)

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

    def _describe(self, *inputs: Any) -> tuple[str, rope_call.Angles | None]:
        """The spec, and the tensors that a rotation's angles come from."""
        return self._spec, None

    def _learned_rows(self) -> Tensor | None:
        return None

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
        table = self._learned_rows()
        return add_call.add(
            x,
            self._spec,
            table,
            positions=positions,
            offset=offset,
            seq_dim=methods.or_own(seq_dim, self._pe_seq_dim),
            scale=scale,
            dropout=self._dropout_in_mode(dropout, x, table),
        )

    _forwards = (forward,)


def _frequencies(encoding: Encoding) -> Tensor:
    """Radians per position, one per pair, as a new float64 tensor on the CPU."""
    return torch.tensor(field(encoding._spec, "inv_freq"), dtype=torch.float64, device="cpu")


class Periodic(Fixed):
    """An encoding made of sines and cosines."""

    dim: Setting[int] = argument("dim")  # the number of channels that it covers
    frequencies = Setting(_frequencies)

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
    """What ``Rotary``, ``LearnedRotary`` and ``Axial`` share."""

    _rotates = True

    @overload
    def forward(
        self,
        x: Tensor,
        k: None = None,
        *,
        positions: Tensor | None = None,
        offset: int | Tensor = 0,
        seq_dim: int | None = None,
        out: Tensor | None = None,
    ) -> Tensor: ...

    @overload
    def forward(
        self,
        x: Tensor,
        k: Tensor,
        *,
        positions: Tensor | None = None,
        offset: int | Tensor = 0,
        seq_dim: int | None = None,
        out: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]: ...

    def forward(
        self,
        x: Tensor,
        k: Tensor | None = None,
        *,
        positions: Tensor | None = None,
        offset: int | Tensor = 0,
        seq_dim: int | None = None,
        out: Tensor | tuple[Tensor, Tensor] | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotate ``x``, or ``x`` and ``k`` in one call.

        Args:
            x: ``(..., channels)``, with any strides.
            k: Like ``x``, with any number of heads. With ``start``, its width may differ too.
            positions: ``(S,)``, or 2-D over the batch and sequence dims in the order of ``x``.
                None counts from 0.
            offset: Added to the positions: an int, or a tensor, scalar or ``(B,)``.
            seq_dim: The sequence dim. None is the module's own, or else -2, which is refused for
                four or more dims.
            out: Where to write: a tensor, or a pair if ``k`` is given. Each is its input, to rotate
                it in place, or overlaps no other argument. The call must need no gradient.
        """
        (spec, angles), seq_dim = self._describe(), methods.or_own(seq_dim, self._pe_seq_dim)
        return rope_call.rope(  # type: ignore[no-any-return]
            x, k, spec, positions=positions, offset=offset, seq_dim=seq_dim, out=out, angles=angles
        )

    _forwards: tuple[Callable[..., object], ...] = (forward,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = super().__call__(*args, **kwargs)
        out = kwargs.get("out")
        if out is None or (isinstance(out, Tensor) and result is out):
            return result
        if private.is_untouched(self, self._forwards):
            return result
        return methods.copy_to_out(result, out)  # a hook may have made a new tensor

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
        (spec, angles), seq_dim = self._describe(), methods.or_own(seq_dim, self._pe_seq_dim)
        return methods.move(
            x, spec, positions=positions, offset=offset, seq_dim=seq_dim, out=out, angles=angles
        )

    def cos_sin(
        self, positions: Tensor, *, dtype: torch.dtype = torch.float32
    ) -> tuple[Tensor, Tensor]:
        """Each pair's cosine and sine, times the gain, for kernels that want a table.

        Both are contiguous and ``(*positions.shape, dim // 2)``, without any dim of axes.
        Learned frequencies that have a dim of heads put it before the last.
        """
        self._require_rotation("cos_sin")
        spec, angles = self._describe()
        return methods.cos_sin(positions, spec, dtype, angles)

    def _require_rotation(self, name: str) -> None:
        if not self._rotates:
            raise TypeError(f"{name} is for an Axial of Rotary, got one of Sinusoidal")


def rotation_in(module: object) -> Rotating | None:
    """The module itself if it rotates, or else a rotation that it wraps, as PEFT's wrappers do."""
    if isinstance(module, Encoding):
        return module if isinstance(module, Rotating) and module._rotates else None
    inside = module.modules() if isinstance(module, nn.Module) else ()
    return next((x for x in inside if isinstance(x, Rotating) and x._rotates), None)
