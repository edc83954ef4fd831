"""Pictures of encodings. Each function returns a matplotlib figure, to show or to save."""

import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from pe_kernels import Axial, Learned, Rotary, Sinusoidal
from pe_kernels.core import checks
from pe_kernels.core.spec import parse

try:
    from matplotlib import pyplot
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.image import AxesImage
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError(
        "pe_kernels.plot needs matplotlib, which the plot extra brings: pip install matplotlib",
        name=missing.name,
    ) from missing

__all__ = ["dot_products", "error", "heat_map", "save_all", "wavelengths"]

_Periodic = Sinusoidal | Rotary | Axial
_DEFAULT_LENGTH = 128
_ERROR_WINDOW = 64


def heat_map(encoding: _Periodic | Learned, positions: int | Tensor | None = None) -> Figure:
    """Draw the vector of each position as a row of colours.

    That vector is what an additive encoding adds, or what a rotary one makes of all ones.

    Args:
        positions: A count, from 0, or the positions themselves: ``(S,)``, or ``(S, axes)`` for
            an encoding with several axes. None is 128, or all the rows of a ``Learned``.

    Example:
        >>> figure = heat_map(Sinusoidal(16), 50)
        >>> figure.axes[0].images[0].get_array().shape
        (50, 16)
        >>> pyplot.close(figure)
    """
    vectors, label = _vectors(encoding, positions)
    figure, axes = _canvas(f"{type(encoding).__name__} encoding", "Channel", label)
    limit = float(vectors.nan_to_num(0, 0, 0).abs().max()) or 1.0
    image = _cells(axes, vectors)
    image.set(cmap="RdBu_r", clim=(-limit, limit))
    figure.colorbar(image, label="Value")
    return figure


def dot_products(encoding: _Periodic | Learned, positions: int | Tensor | None = None) -> Figure:
    """Draw the dot product between the vectors of every two positions, and its middle row.

    The vectors and the arguments are those of ``heat_map``.
    """
    vectors, label = _vectors(encoding, positions)
    products, middle = vectors @ vectors.T, len(vectors) // 2
    figure, (square, row) = pyplot.subplots(1, 2, figsize=(8, 3.6), layout="constrained")
    square.set(title=f"{type(encoding).__name__}: dot products", xlabel=label, ylabel=label)
    figure.colorbar(_cells(square, products))
    row.plot(products[middle].numpy())
    row.set(title=f"Row {middle}", xlabel=label, ylabel="Dot product")
    row.grid(alpha=0.3)
    return figure


def wavelengths(encodings: _Periodic | Mapping[str, _Periodic]) -> Figure:
    """Draw how many positions each pair of channels takes to make one turn.

    Args:
        encodings: One encoding, or several by their labels. A pair that stands still is left out.
    """
    if not isinstance(encodings, Mapping):
        encodings = {type(encodings).__name__: encodings}
    if not encodings:
        raise ValueError("encodings must hold at least one encoding, got none")
    for encoding in encodings.values():
        if not isinstance(encoding, _Periodic):
            allowed = "a Sinusoidal, Rotary or Axial, or a mapping from labels to them"
            raise checks.wrong_type("encodings", encoding, allowed)
    figure, axes = _canvas("Wavelength of each pair", "Pair of channels", "Wavelength (positions)")
    for index, (label, encoding) in enumerate(encodings.items()):
        lengths = (math.tau / encoding.frequencies.abs()).nan_to_num(posinf=math.nan)
        # Schedules coincide over whole ranges, where solid lines would hide one another.
        style = ("-", "--", "-.", ":")[index % 4]
        axes.semilogy(lengths.numpy(), linestyle=style, linewidth=2, label=label)
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def error(dim: int = 128, *, base: float = 10000.0) -> Figure:
    """Draw the error of sines and cosines against position, for the float32 recipe and for ours.

    Each point is the largest difference from float64 over all channels, and over the 64
    positions (or as many as there are) that end at a power of two, up to ``2**31``.
    """
    encoding = Sinusoidal(dim, base=base)
    ends = 2 ** torch.arange(32, device="cpu")
    positions = (ends[:, None] - torch.arange(_ERROR_WINDOW, device="cpu")).clamp(min=0)

    def recipe(dtype: torch.dtype) -> Tensor:
        frequencies = 1 / float(base) ** (torch.arange(0, dim, 2, dtype=dtype, device="cpu") / dim)
        angles = positions.to(dtype)[..., None] * frequencies
        return torch.stack((angles.sin(), angles.cos()), -1).flatten(-2)[..., :dim]

    exact = recipe(torch.float64)
    tables = {"float32 recipe": recipe(torch.float32), "pe_kernels": encoding.table(positions)}
    title = f"Error of sines and cosines (dim {dim}, base {base:g})"
    figure, axes = _canvas(title, "Position", "Largest difference from float64")
    for (label, table), colour in zip(tables.items(), ("C3", "C0"), strict=True):
        worst = (table - exact).abs().amax((1, 2))
        axes.semilogy(ends.numpy(), worst.numpy(), f"{colour}.-", label=label)
    axes.axhline(1e-6, color="gray", linestyle=":", label="pe_kernels' bound, 1e-6")
    axes.set_xscale("log", base=2)
    axes.set_xticks(ends[::4].tolist())
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def save_all(directory: str | os.PathLike[str]) -> list[Path]:
    """Write one PNG of each kind into ``directory``, which is made if need be. Return the paths."""
    if not isinstance(directory, (str, os.PathLike)):
        raise checks.wrong_type("directory", directory, "a path")
    directory = Path(directory)
    if directory.exists() and not directory.is_dir():
        raise NotADirectoryError(f"directory must be a directory, got the file {directory}")
    directory.mkdir(parents=True, exist_ok=True)
    pictures: dict[Path, Callable[[], Figure]] = {
        directory / "heat_map.png": lambda: heat_map(Sinusoidal(128)),
        directory / "dot_products.png": lambda: dot_products(Sinusoidal(128)),
        directory / "wavelengths.png": lambda: wavelengths(_schedules()),
        directory / "error.png": error,
    }
    for path, draw in pictures.items():
        figure = draw()
        try:
            figure.savefig(path, dpi=100)
        finally:
            pyplot.close(figure)
    return list(pictures)


def _schedules() -> dict[str, Rotary]:
    """The default frequencies, and three ways to stretch their context of 4096 eightfold."""
    stretch = {"factor": 8.0, "original_max_position_embeddings": 4096}
    schedules: dict[str, dict[str, object]] = {
        "default": {"rope_type": "default"},
        "linear, 8x": {"rope_type": "linear", "factor": 8.0},
        "YaRN, 8x": {"rope_type": "yarn", **stretch},
        "Llama 3, 8x": {
            "rope_type": "llama3",
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            **stretch,
        },
    }
    model = {"head_dim": 128, "max_position_embeddings": 32768, "rope_theta": 10000.0}
    return {
        label: Rotary.from_config({**model, "rope_scaling": schedule}, layout="half")
        for label, schedule in schedules.items()
    }


def _canvas(title: str, x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure, axes = pyplot.subplots(figsize=(7, 3.8), layout="constrained")
    axes.set(title=title, xlabel=x_label, ylabel=y_label)
    return figure, axes


def _cells(axes: Axes, values: Tensor) -> AxesImage:
    # Sharp cells while each has a pixel; with more, sampling would draw false patterns.
    interpolation = "nearest" if max(values.shape) <= 256 else "antialiased"
    return axes.imshow(values.numpy(), aspect="auto", interpolation=interpolation)


@torch.no_grad()
def _vectors(encoding: _Periodic | Learned, positions: int | Tensor | None) -> tuple[Tensor, str]:
    """A float64 row on the CPU for each position, and what to call a row's number."""
    if not isinstance(encoding, _Periodic | Learned):
        raise checks.wrong_type("encoding", encoding, "a Sinusoidal, Rotary, Axial or Learned")
    spec = parse(encoding._spec)
    if isinstance(positions, Tensor):
        label = "Index into positions"
        if positions.dim() != (1 if spec.num_axes is None else 2) or not len(positions):
            shape = "(S,)" if spec.num_axes is None else f"(S, {spec.num_axes})"
            raise ValueError(
                f"positions must have shape {shape} with S above 0, got {tuple(positions.shape)}"
            )
    elif spec.num_axes is not None:
        allowed = f"an (S, {spec.num_axes}) tensor for this encoding, as from positions.grid"
        raise checks.wrong_type("positions", positions, allowed)
    else:
        if positions is None:
            positions = len(encoding.weight) if isinstance(encoding, Learned) else _DEFAULT_LENGTH
        label = "Position"
        positions = torch.arange(checks.integer("positions", positions, 1), device="cpu")

    if isinstance(encoding, Learned):
        x = encoding.weight.new_zeros(len(positions), encoding.embedding_dim)
        return encoding(x, positions=positions.to(x.device)).cpu().double(), label
    # A partial rotation needs an input that reaches its channels; only those are drawn.
    start = spec.start or 0
    width, first = (-start, 0) if start < 0 else (start + encoding.dim, start)
    fill = 1.0 if spec.kind == "rotary" else 0.0
    x = torch.full((len(positions), width), fill, dtype=torch.float32, device="cpu")
    vectors: Tensor = encoding(x, positions=positions.cpu())
    return vectors.narrow(1, first, encoding.dim).double(), label
