"""Where image and video models keep their positions, and what runs in their rotary modules.

Each ``Grid`` is a guess at how a module numbers its tokens, which the probe then checks. Pickles
name these classes.
"""

import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pe_kernels.encodings import Rotary
from pe_kernels.hf import swap
from pe_kernels.hf.angles import Positions, StockTables, hand_out
from pe_kernels.hf.rotary import OUTDATED, RotaryState, TablelessRole, kept
from pe_kernels.hf.standins import warn
from pe_kernels.positions import grid

Arguments = tuple[Any, ...]
_LINE = 513  # so that the last position is a power of two, where a float32 angle is exact


def _blank(*shape: int) -> Tensor:
    return torch.zeros((), dtype=torch.float32).expand(shape)


def _parameters(module: nn.Module) -> list[str]:
    return list(inspect.signature(swap.stock_class(module).forward).parameters)[1:]


class Grid:
    """The methods that take the arguments of a call take them as the module's ``forward`` does."""

    @staticmethod
    def fits(module: nn.Module) -> bool:
        raise NotImplementedError

    def positions(self, module: Any, *args: Any, **kwargs: Any) -> list[Tensor] | None:
        """``(tokens, axes)`` for all tables or for each, or None for a call of another kind."""
        raise NotImplementedError

    def line(self, module: Any, axis: int, axes: int) -> Arguments:
        """A call whose first table has many tokens, which differ along one axis, by small steps."""
        raise NotImplementedError

    def samples(self, module: Any, axes: int) -> Iterator[Arguments]:
        """Calls that would tell this guess from one like it."""
        raise NotImplementedError

    def tables(
        self, module: Any, encoding: Rotary, positions: Tensor, args: Any, kwargs: Any
    ) -> StockTables:
        return StockTables(swap.stock_class(module).forward, module, *args, **kwargs)


class Ids(Grid):
    """They are its last argument (Flux, Qwen2-VL's tower)."""

    @staticmethod
    def fits(module: nn.Module) -> bool:
        return _parameters(module) in (["ids"], ["x", "position_ids"])

    def positions(self, module: Any, *args: Any, **kwargs: Any) -> list[Tensor] | None:
        ids = kwargs.get("ids", kwargs.get("position_ids", args[-1] if args else None))
        if not isinstance(ids, Tensor) or ids.dim() != 2:
            return None
        return [kept(ids.float() if ids.is_floating_point() else ids)]

    def _call(self, module: Any, ids: Tensor) -> Arguments:
        return (_blank(1), ids)[-len(_parameters(module)) :]

    def line(self, module: Any, axis: int, axes: int) -> Arguments:
        return self._call(module, grid(*(_LINE if each == axis else 1 for each in range(axes))))

    def samples(self, module: Any, axes: int) -> Iterator[Arguments]:
        random = torch.Generator().manual_seed(0)
        yield self._call(module, 2 ** torch.randint(13, (40, axes), generator=random))
        yield self._call(module, torch.randint(-99, 99, (40, axes), generator=random) / 4)


class Video(Grid):
    """The frame, row and column of each patch of the latents (Wan)."""

    @staticmethod
    def fits(module: nn.Module) -> bool:
        return _parameters(module) == ["hidden_states"] and hasattr(module, "max_seq_len")

    def positions(self, module: Any, hidden_states: Tensor) -> list[Tensor]:
        sizes = zip(hidden_states.shape[2:], module.patch_size, strict=True)
        return [grid(*(size // patch for size, patch in sizes), device=hidden_states.device)]

    def _call(self, module: Any, *counts: int) -> Arguments:
        pairs = zip(counts, module.patch_size, strict=True)
        return (_blank(1, 1, *(min(count, module.max_seq_len) * patch for count, patch in pairs)),)

    def line(self, module: Any, axis: int, axes: int) -> Arguments:
        return self._call(module, *(_LINE if each == axis else 1 for each in range(axes)))

    def samples(self, module: Any, axes: int) -> Iterator[Arguments]:
        yield from (self._call(module, 2, 3, 5), self._call(module, 5, 4, 2))


class CentredImages(Grid):
    """Images that are centred on zero, and text that starts past their edge (Qwen-Image)."""

    @staticmethod
    def fits(module: nn.Module) -> bool:
        return _parameters(module) == ["video_fhw", "device", "max_txt_seq_len"]

    def positions(
        self, module: Any, video_fhw: Any, device: Any = None, max_txt_seq_len: Any = None
    ) -> list[Tensor] | None:
        batch = video_fhw if isinstance(video_fhw, list) else [video_fhw]
        if max_txt_seq_len is None or not module.scale_rope or any(x != batch[0] for x in batch):
            return None  # for the module's own error or warning
        parts, edge = [], 0
        for n, (frames, rows, columns) in enumerate(
            batch[0] if isinstance(batch[0], list) else batch[:1]
        ):
            at = grid(frames, rows, columns, device=device).unbind(-1)
            moved = (at[0] + n, at[1] - (rows + 1) // 2, at[2] - (columns + 1) // 2)
            parts.append(torch.stack(moved, -1))
            edge = max(edge, rows // 2, columns // 2)
        text = torch.arange(edge, edge + int(max_txt_seq_len), device=device)
        return [torch.cat(parts), text[:, None].expand(-1, 3)]

    def line(self, module: Any, axis: int, axes: int) -> Arguments:
        return [tuple(_LINE if each == axis else 1 for each in range(axes))], "cpu", 1

    def samples(self, module: Any, axes: int) -> Iterator[Arguments]:
        yield [(1, 3, 6)] * 2, "cpu", 5
        yield [[(1, 2, 2), (2, 7, 4), (1, 2, 3)]], "cpu", 3


class PatchCentres(Grid):
    """Real positions that span one turn either way, and move at random in training (DINOv3)."""

    @staticmethod
    def fits(module: nn.Module) -> bool:
        return _parameters(module) == ["pixel_values"] and "inv_freq" in module._buffers

    def positions(self, module: Any, pixel_values: Tensor) -> list[Tensor]:
        config, own = module.config, swap.stock_class(module).forward.__globals__
        height, width = as_pair(config.patch_size)
        centres = own["get_patches_center_coordinates"](
            pixel_values.shape[2] // height,
            pixel_values.shape[3] // width,
            dtype=torch.float32,
            device=pixel_values.device,
        )
        if module.training:
            centres = own["augment_patches_center_coordinates"](
                centres, config.pos_embed_shift, config.pos_embed_jitter, config.pos_embed_rescale
            )
        return [2 * math.pi * centres]

    def _call(self, module: Any, rows: int, columns: int) -> Arguments:
        height, width = as_pair(module.config.patch_size)
        return (_blank(1, 1, rows * height, columns * width),)

    def line(self, module: Any, axis: int, axes: int) -> Arguments:
        return self._call(module, *(_LINE if each == axis else 1 for each in range(2)))

    def samples(self, module: Any, axes: int) -> Iterator[Arguments]:
        yield from (self._call(module, 3, 5), self._call(module, 6, 2))

    def tables(
        self, module: Any, encoding: Rotary, positions: Tensor, args: Any, kwargs: Any
    ) -> StockTables:
        """The module's own ``forward`` would draw other positions."""
        pixels = args[0] if args else kwargs["pixel_values"]
        return StockTables(_twice_over, encoding, positions, pixels.dtype)


def as_pair(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else tuple(size)


def _twice_over(encoding: Rotary, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
    used = positions[..., : 1 + max(encoding.axes or ())]
    return tuple(each.tile(2) for each in encoding.cos_sin(used, dtype=dtype))


GRIDS = (Ids, Video, CentredImages, PatchCentres)


@dataclass
class GridState(RotaryState):
    grid: Grid
    axes: int


def is_split_among_ranks(module: nn.Module) -> bool:
    """Whether diffusers' context parallelism cuts its tables, which must then be tensors."""
    registry = swap.diffusers_hooks(module)
    return registry is not None and any(name.startswith("cp_") for name in registry.hooks)


class GridRole(TablelessRole):
    """The rotary module of an image or video model."""

    _pe: GridState

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_outdated():
            warn(OUTDATED)
        elif is_split_among_ranks(self):
            warn("context parallelism cuts this model's tables, so it rotates as stock does")
        elif (tables := stand_ins(self._pe, self, args, kwargs)) is not None:
            return tables
        else:
            warn("a rotary module got other arguments than patch checked, so it runs as stock")
        return self._stock.forward(self, *args, **kwargs)


def stand_ins(state: GridState, module: nn.Module, args: Any, kwargs: Any) -> Any:
    streams = state.grid.positions(module, *args, **kwargs)
    if streams is None or streams[0].shape[-1] != state.axes:
        return None
    convention: Any = state.by_layer_type[None]
    rotation = convention.schedule.rotation
    tables = state.grid.tables(module, rotation.encoding, streams[0], args, kwargs)
    return hand_out(
        [Positions(convention, rotation, each) for each in streams], tables, state.tables
    )
