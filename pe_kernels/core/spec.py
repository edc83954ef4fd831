"""What an encoding is, as data.

A ``Spec`` holds no tensor and is written as a JSON string. That string is all that an encoding
stores and all that a traced graph holds, so casts, meta devices and checkpoints cannot damage it.
Saved programs and pickles contain it: a field may be added with a default, and never changed.
"""

import dataclasses
import functools
import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from pe_kernels.core import angles, checks, private, symbols
from pe_kernels.core.interface import MAX_AXES, MAX_RUNS, Kind, Pairing, Run

MAX_WIDTH = 65536
LAYOUTS = ("interleaved", "half")
KINDS = tuple(kind.name.lower() for kind in Kind)


class Wave(NamedTuple):
    """``gain * sin(frequency * position[axis] + quarter * pi / 2)``."""

    frequency: float
    axis: int
    quarter: int
    gain: float


class Waves(NamedTuple):
    """All of an encoding's waves, as backends compute with them."""

    steps: list[int]  # in 2 ** -64 turns a position
    phases: list[int]  # in 2 ** -64 turns
    rates: list[float]  # in radians, for a position's fraction
    gains: list[float]
    axes: list[int]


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

    def __post_init__(self) -> None:
        put = functools.partial(object.__setattr__, self)
        put("dim", checks.integer("dim", self.dim, 1, MAX_WIDTH))
        put("base", checks.positive("base", self.base))
        put("gain", checks.finite("gain", self.gain))
        checks.choice("layout", self.layout, LAYOUTS)
        put("cos_first", checks.flag("cos_first", self.cos_first))
        if self.shift is not None:
            put("shift", checks.finite("shift", self.shift))
        if self.frequencies is not None:
            given = checks.sequence("frequencies", self.frequencies)
            counts = sorted({self.dim // 2, (self.dim + 1) // 2})
            if len(given) not in counts:
                raise ValueError(
                    f"frequencies must have {' or '.join(map(str, counts))} entries "
                    f"for dim {self.dim}, got {len(given)}"
                )
            put("frequencies", tuple(checks.finite("frequencies", each) for each in given))
        count = len(self.ladder)
        if self.axes is not None:
            given = checks.sequence("axes", self.axes)
            if len(given) != count:
                raise ValueError(f"axes must have {count} entries, one per pair, got {len(given)}")
            put("axes", tuple(checks.integer("axes", each, 0, MAX_AXES - 1) for each in given))

    @functools.cached_property
    def ladder(self) -> tuple[float, ...]:
        """Radians per position, one per pair."""
        if self.frequencies is not None:
            return self.frequencies
        count, span = (self.dim + 1) // 2, self.dim / 2
        if self.shift is not None:
            count, span = self.dim // 2, self.dim // 2 - self.shift
            if span <= 0:
                raise ValueError(f"shift must be below dim // 2 = {count}, got {self.shift}")
        try:
            return tuple(angles.ladder(self.base, count, span))
        except OverflowError:
            raise ValueError(f"base must give finite frequencies, got {self.base}") from None

    def pairs(self) -> list[Wave]:
        axes = self.axes or (0,) * len(self.ladder)
        return [Wave(w, axis, 0, self.gain) for w, axis in zip(self.ladder, axes, strict=True)]

    def channels(self) -> list[Wave]:
        sines = self.pairs()
        cosines = [wave._replace(quarter=1) for wave in sines[: self.dim // 2]]
        first, second = (cosines, sines) if self.cos_first else (sines, cosines)
        if self.layout == "half":
            waves = first + second
        else:
            waves = [wave for pair in zip(first, second, strict=False) for wave in pair]
            waves += sines[len(cosines) :]
        return waves + [Wave(0.0, 0, 0, 0.0)] * (self.dim - len(waves))


@dataclass(frozen=True, eq=False)
class Spec:
    """A whole encoding. Compared by identity; ``parse`` gives one object for one text."""

    kind: str
    blocks: tuple[Block, ...] = ()
    start: int | None = None  # first channel of a partial rotation
    length: float | None = None  # of "normalized"

    def __post_init__(self) -> None:
        checks.choice("kind", self.kind, KINDS)
        periodic = int(self.kind in ("sinusoidal", "rotary"))
        checks.integer("the number of encodings", len(self.blocks), periodic, periodic * MAX_RUNS)
        checks.integer("dim", self.dim, 0, MAX_WIDTH)
        if self.kind == "rotary" and any(block.dim % 2 for block in self.blocks):
            dims = ", ".join(str(block.dim) for block in self.blocks)
            raise ValueError(f"dim must be even to rotate pairs, got {dims}")
        if self.start is not None:
            if self.kind != "rotary" or len(self.blocks) != 1:
                raise ValueError(f"start is for a plain rotary encoding, got {self.start}")
            start = checks.integer("start", self.start, -MAX_WIDTH, MAX_WIDTH - self.dim)
            if -self.dim < start < 0:
                raise ValueError(
                    f"a negative start must be at most -dim = {-self.dim}, got {start}"
                )
            object.__setattr__(self, "start", start)
        if self.kind == "normalized":
            object.__setattr__(self, "length", checks.positive("length", self.length))

    @functools.cached_property
    def dim(self) -> int:
        return sum(block.dim for block in self.blocks)

    @functools.cached_property
    def num_axes(self) -> int | None:
        """The size of the positions' last dim, or None where they have no such dim."""
        named = [max(block.axes, default=0) for block in self.blocks if block.axes is not None]
        return max(named) + 1 if named else None

    @functools.cached_property
    def ladder(self) -> tuple[float, ...]:
        return tuple(each for block in self.blocks for each in block.ladder)

    def waves(self) -> Waves:
        """One per pair for a rotation, one per channel for a sinusoid."""
        expand = Block.pairs if self.kind == "rotary" else Block.channels
        waves = [wave for block in self.blocks for wave in expand(block)]
        return Waves(
            steps=[angles.step(wave.frequency) for wave in waves],
            phases=[wave.quarter << 62 for wave in waves],
            rates=[angles.fraction_rate(wave.frequency) for wave in waves],
            gains=[wave.gain for wave in waves],
            axes=[wave.axis for wave in waves],
        )

    def runs(self, width: int) -> list[Run]:
        """How a rotation covers a row of ``width`` channels, in order."""
        start = self.start or 0
        channel = start + width if start < 0 else start
        runs, slot = [Run(Pairing.COPY, 0, channel, 0)], 0
        for block in self.blocks:
            pairing = Pairing[block.layout.upper()]
            if pairing == runs[-1].pairing == Pairing.INTERLEAVED:
                runs[-1] = runs[-1]._replace(width=runs[-1].width + block.dim)
            else:
                runs.append(Run(pairing, channel, block.dim, slot))
            channel, slot = channel + block.dim, slot + block.dim // 2
        runs.append(Run(Pairing.COPY, channel, width - channel, 0))
        return [run for run in runs if run.width > 0]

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
        return json.dumps(self, default=changed_fields, separators=(",", ":"))


def changed_fields(record: Any) -> dict[str, Any]:
    """The fields of a ``Block`` or ``Spec`` that differ from their defaults."""
    fields = dataclasses.fields(record)
    return {f.name: value for f in fields if (value := getattr(record, f.name)) != f.default}


@functools.lru_cache(maxsize=256)
def parse(text: str) -> Spec:
    """The ``Spec`` that ``Spec.text`` wrote."""
    try:
        fields = dict(json.loads(text))
        blocks = tuple(Block(**block) for block in fields.pop("blocks", ()))
        return Spec(blocks=blocks, **fields)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(
            f"encoding must describe an encoding, got {text[:200]!r}: {error}"
        ) from None


# Dynamo cannot trace JSON, so what a compiled function needs of a text is folded into a constant.


def describe(kind: str, block: tuple[Any, ...] = (), start: Any = None, length: Any = None) -> str:
    """The text of a ``Spec`` with at most one block, which is given as its fields."""
    return _text(kind, *(symbols.constant(each) for each in (block, start, length)))


@private.constant
def _text(kind: str, block: tuple[Any, ...], start: Any, length: Any) -> str:
    return Spec(kind, (Block(*block),) if block else (), start, length).text()


@private.constant
def field(text: str, name: str) -> Any:
    """An attribute of the ``Spec``, or else of its first block."""
    spec = parse(text)
    return getattr(spec if hasattr(spec, name) else spec.blocks[0], name)


@private.constant
def without_gain(text: str) -> str:
    return _changed(text, "rotary", parse(text).start, gain=1.0)


@private.constant
def as_cos_sin(text: str) -> str:
    """The sinusoid that holds the cosine and then the sine of each pair of a rotation."""
    return _changed(text, "sinusoidal", None, layout="interleaved", cos_first=True)


@functools.lru_cache(maxsize=256)
def _changed(text: str, kind: str, start: int | None, **fields: Any) -> str:
    blocks = tuple(dataclasses.replace(block, **fields) for block in parse(text).blocks)
    return Spec(kind, blocks, start).text()


NONE = Spec("none").text()
LEARNED = Spec("learned").text()
