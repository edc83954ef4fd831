"""What an encoding is, as data.

A ``Spec`` holds no tensor and is written as a short string. That string is all that an encoding
stores and all that a traced graph holds, so casts, meta devices and checkpoints cannot damage it:

    rotary start=-64 dim=64 layout=half base=500000.0

It is the kind, and then each field that differs from its default. ``dim`` opens a block. It has no
quote or backslash, because Inductor pastes it into C++. ``csrc/torch/spec.cpp`` reads it too. Saved
programs and pickles contain it: a field may be added with a default, and never changed.
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from pe_kernels.core import angles, checks, private, symbols

MAX_AXES = 16
MAX_BLOCKS = 16
MAX_WIDTH = 65536
MAX_NORM_CHANNELS = 16384  # under one mean: a Triton program holds them all at once
LAYOUTS = ("interleaved", "half")
KINDS = ("none", "sinusoidal", "rotary", "learned", "normalized")
SOURCES = ("table", "frequencies")


class Sine(NamedTuple):
    """``gain * sin(frequency * position[axis] + quarter * pi / 2)``."""

    frequency: float
    axis: int
    quarter: int
    gain: float


class FrequencyTable(NamedTuple):
    """All of an encoding's sines, as backends compute with them."""

    increments: list[int]  # of the phase from one position to the next, in 2 ** -64 turns
    phases: list[int]  # at position 0, in 2 ** -64 turns
    rates: list[float]  # in radians, for a position's fraction
    gains: list[float]
    axes: list[int]


class Segment(NamedTuple):
    """Adjacent channels that a rotation pairs in one way, or copies."""

    layout: str  # one of LAYOUTS, or "copy"
    channel: int
    width: int
    first_freq: int  # the index of its first pair in the frequency table


@dataclass(frozen=True)
class Block:
    """One plain sinusoid or rotation. ``Axial`` has several, side by side."""

    dim: int
    layout: str
    base: float = 10000.0
    shift: float | None = None
    frequencies: tuple[float, ...] | None = None
    gain: float = 1.0
    cos_first: bool = False
    axes: tuple[int, ...] | None = None  # one per frequency
    only: str | None = None  # "sin" or "cos": a sinusoid of just those, in half as many channels
    # Radians per position, one per pair.
    inv_freq: tuple[float, ...] = dataclasses.field(init=False, compare=False)

    def __post_init__(self) -> None:
        put = functools.partial(object.__setattr__, self)
        put("dim", checks.integer("dim", self.dim, 1, MAX_WIDTH))
        put("base", checks.positive("base", self.base))
        put("gain", checks.finite("gain", self.gain))
        checks.choice("layout", self.layout, LAYOUTS)
        put("cos_first", checks.flag("cos_first", self.cos_first))
        if self.only is not None:
            checks.choice("only", self.only, ("sin", "cos") if self.dim % 2 == 0 else ())
        if self.shift is not None:
            put("shift", checks.finite("shift", self.shift))
        if self.frequencies is not None:
            counts = sorted({self.dim // 2, (self.dim + 1) // 2})
            given = checks.sequence("frequencies", self.frequencies, counts, f"for dim {self.dim}")
            put("frequencies", tuple(checks.finite("frequencies", each) for each in given))
        put("inv_freq", self._from_base() if self.frequencies is None else self.frequencies)
        if self.axes is not None:
            given = checks.sequence("axes", self.axes, [len(self.inv_freq)], "one per pair")
            put("axes", tuple(checks.integer("axes", each, 0, MAX_AXES - 1) for each in given))

    def _from_base(self) -> tuple[float, ...]:
        count, span = (self.dim + 1) // 2, self.dim / 2
        if self.shift is not None:
            count, span = self.dim // 2, self.dim // 2 - self.shift
            if span <= 0:
                raise ValueError(f"shift must be below dim // 2 = {count}, got {self.shift}")
        try:
            return tuple(angles.inv_freq(self.base, count, span))
        except OverflowError:
            raise ValueError(f"base must give finite frequencies, got {self.base}") from None

    def pairs(self) -> list[Sine]:
        axes = self.axes or (0,) * len(self.inv_freq)
        return [Sine(w, axis, 0, self.gain) for w, axis in zip(self.inv_freq, axes, strict=True)]

    def channels(self) -> list[Sine]:
        sines = self.pairs()
        cosines = [sine._replace(quarter=1) for sine in sines[: self.dim // 2]]
        if self.only is not None:
            return sines if self.only == "sin" else cosines
        first, second = (cosines, sines) if self.cos_first else (sines, cosines)
        if self.layout == "half":
            row = first + second
        else:
            row = [sine for pair in zip(first, second, strict=False) for sine in pair]
            row += sines[len(cosines) :]
        return row + [Sine(0.0, 0, 0, 0.0)] * (self.dim - len(row))


@dataclass(frozen=True, eq=False)
class Spec:
    """A whole encoding. Compared by identity; ``parse`` gives one object for one text."""

    kind: str
    blocks: tuple[Block, ...] = ()
    start: int | None = None  # first channel of a partial rotation
    length: float | None = None  # of "normalized"
    source: str | None = None  # one of SOURCES, if a rotation's angles come as tensors
    position_axes: int | None = None  # of learned frequencies
    dim: int = dataclasses.field(init=False)
    # The size of the positions' last dim, or None where they have no such dim.
    num_axes: int | None = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        put = functools.partial(object.__setattr__, self)
        named = [max(block.axes, default=0) for block in self.blocks if block.axes is not None]
        put("num_axes", max(named) + 1 if named else self.position_axes)
        put("dim", sum(block.dim // 2 if block.only else block.dim for block in self.blocks))
        checks.choice("kind", self.kind, KINDS)
        periodic = int(self.kind in ("sinusoidal", "rotary"))
        checks.integer("the number of encodings", len(self.blocks), periodic, periodic * MAX_BLOCKS)
        checks.integer("dim", self.dim, 0, MAX_WIDTH)
        if self.kind == "rotary" and any(block.dim % 2 for block in self.blocks):
            dims = ", ".join(str(block.dim) for block in self.blocks)
            raise ValueError(f"dim must be even to rotate pairs, got {dims}")
        if self.kind == "rotary" and any(block.only for block in self.blocks):
            raise ValueError("only is for a sinusoid, got a rotation with it")
        if self.start is not None:
            if self.kind != "rotary" or len(self.blocks) != 1:
                raise ValueError(f"start is for a plain rotary encoding, got {self.start}")
            start = checks.integer("start", self.start, -MAX_WIDTH, MAX_WIDTH - self.dim)
            if -self.dim < start < 0:
                raise ValueError(
                    f"a negative start must be at most -dim = {-self.dim}, got {start}"
                )
            put("start", start)
        if self.kind == "normalized":
            put("length", checks.positive("length", self.length))
        if self.source is not None or self.position_axes is not None:
            self._check_source()

    def _check_source(self) -> None:
        is_learned = checks.choice("source", self.source, SOURCES) == "frequencies"
        fields = {"dim", "layout", *["gain"] * is_learned}
        is_plain = len(self.blocks) == 1 and changed_fields(self.blocks[0]).keys() <= fields
        if self.kind != "rotary" or not is_plain:
            raise ValueError(f"source={self.source} is for one rotation with only {sorted(fields)}")
        if self.position_axes is not None:
            checks.integer("the number of axes", self.position_axes, 1, MAX_AXES * is_learned)

    @property
    def inv_freq(self) -> tuple[float, ...]:
        return tuple(each for block in self.blocks for each in block.inv_freq)

    def frequency_table(self) -> FrequencyTable:
        """An entry for each pair of a rotation, or for each channel of a sinusoid."""
        expand = Block.pairs if self.kind == "rotary" else Block.channels
        sines = [sine for block in self.blocks for sine in expand(block)]
        return FrequencyTable(
            increments=[angles.phase_increment(sine.frequency) for sine in sines],
            phases=[sine.quarter << 62 for sine in sines],
            rates=[angles.fraction_rate(sine.frequency) for sine in sines],
            gains=[sine.gain for sine in sines],
            axes=[sine.axis for sine in sines],
        )

    def segments(self, width: int) -> list[Segment]:
        """How a rotation covers a row of ``width`` channels, in order."""
        start = self.start or 0
        channel = start + width if start < 0 else start
        segments, freq = [Segment("copy", 0, channel, 0)], 0
        for block in self.blocks:
            last = segments[-1]
            if block.layout == last.layout == "interleaved":
                segments[-1] = last._replace(width=last.width + block.dim)
            else:
                segments.append(Segment(block.layout, channel, block.dim, freq))
            channel, freq = channel + block.dim, freq + block.dim // 2
        segments.append(Segment("copy", channel, width - channel, 0))
        return [segment for segment in segments if segment.width > 0]

    def check_width(self, name: str, width: int) -> None:
        """Whether it fits rows of ``width`` channels."""
        if self.blocks and self.start is None:
            if width != self.dim:
                hint = "; pass start= to rotate only some" if self.kind == "rotary" else ""
                raise ValueError(f"{name} must have {self.dim} channels, got {width}{hint}")
        elif width > MAX_WIDTH:
            raise ValueError(f"{name} must have at most {MAX_WIDTH} channels, got {width}")
        elif self.start is not None:
            least = -self.start if self.start < 0 else self.start + self.dim
            if width < least:
                raise ValueError(
                    f"{name} must have at least {least} channels to rotate {self.dim} "
                    f"from start={self.start}, got {width}"
                )

    def text(self) -> str:
        words = [self.kind]
        records: list[Spec | Block] = [self, *self.blocks]
        for record in records:
            for name, value in changed_fields(record).items():
                if name not in ("kind", "blocks"):
                    written = ",".join(map(str, value)) if isinstance(value, tuple) else value
                    words.append(f"{name}={written}")
        return " ".join(words)


def changed_fields(record: Block | Spec) -> dict[str, Any]:
    """The fields that differ from their defaults."""
    fields = [each for each in dataclasses.fields(record) if each.init]
    return {f.name: value for f in fields if (value := getattr(record, f.name)) != f.default}


# For the fields that are not floats.
_READERS: dict[str, Callable[[str], object]] = {
    "start": int,
    "dim": int,
    "layout": str,
    "only": str,
    "source": str,
    "position_axes": int,
    "cos_first": {"False": False, "True": True}.get,
    "frequencies": lambda text: [float(each) for each in text.split(",") if text],
    "axes": lambda text: [int(each) for each in text.split(",") if text],
}


@functools.lru_cache(maxsize=256)
def parse(text: str) -> Spec:
    """The ``Spec`` that ``Spec.text`` wrote."""
    kind, *words = text.split(" ")
    records: list[dict[str, Any]] = [{}]
    try:
        for word in words:
            name, value = word.split("=")
            if name == "dim":
                records.append({})
            records[-1][name] = _READERS.get(name, float)(value)
        return Spec(kind, tuple(Block(**block) for block in records[1:]), **records[0])
    except (TypeError, ValueError) as error:
        raise ValueError(f"spec must describe an encoding, got {text[:200]!r}: {error}") from None


# Dynamo cannot trace all this, so what a compiled function needs of a spec is a constant to it.


def describe(
    kind: str, *, start: int | None = None, length: float | None = None, **block: object
) -> str:
    """The text of a ``Spec`` with at most one block, which is given as its fields."""
    block = {name: symbols.constant(value) for name, value in block.items()}
    return _text(kind, symbols.constant(start), symbols.constant(length), **block)


@private.constant
def _text(kind: str, start: int | None, length: float | None, **block: Any) -> str:
    return Spec(kind, (Block(**block),) if block else (), start=start, length=length).text()


def describe_source(
    source: str,
    dim: int,
    layout: str,
    start: int | None,
    gain: float = 1.0,
    axes: int | None = None,
) -> str:
    """The text of a rotation whose angles come as tensors. It is asked for at every call."""
    return _source_text(source, *symbols.constant((dim, layout, start, gain, axes)))


@private.constant
def _source_text(source: str, *fields: Any) -> str:
    return _cached_source_text(source, *fields)


@functools.lru_cache(maxsize=256, typed=True)
def _cached_source_text(
    source: str, dim: int, layout: str, start: int | None, gain: float, axes: int | None
) -> str:
    blocks = (Block(dim, layout, gain=gain),)
    return Spec("rotary", blocks, start=start, source=source, position_axes=axes).text()


@private.constant
def field(text: str, name: str) -> Any:
    """An attribute of the ``Spec``, or else of its first block."""
    spec = parse(text)
    return getattr(spec if hasattr(spec, name) else spec.blocks[0], name)


@private.constant
def without_gain(text: str) -> str:
    return _changed(text, "rotary", parse(text).start, gain=1.0)


@private.constant
def as_sinusoid(text: str, only: str) -> str:
    """The sinusoid that has the ``"cos"`` or the ``"sin"`` of each pair of a rotation."""
    return _changed(text, "sinusoidal", None, only=only)


@private.constant
def as_halves(text: str) -> str:
    """The same rotation of just its own channels, in the layout ``"half"``."""
    return _changed(text, "rotary", None, layout="half")


@functools.lru_cache(maxsize=256)
def _changed(text: str, kind: str, start: int | None, **fields: Any) -> str:
    spec = parse(text)
    blocks = tuple(dataclasses.replace(block, **fields) for block in spec.blocks)
    return dataclasses.replace(spec, kind=kind, blocks=blocks, start=start).text()


NONE = Spec("none").text()
LEARNED = Spec("learned").text()
