"""Chunks of rows of like length, each cut to its own longest row, so that little time goes on padding."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from samegrad.kernels.gradcache.chunking import Batch, count_rows, is_nested, split_batch

# The inputs that are known to have one column for each column of `attention_mask`. No other input is ever cut.
_FOLLOW_THE_MASK = {
    "attention_mask",
    "global_attention_mask",
    "input_ids",
    "input_values",
    "inputs_embeds",
    "mm_token_type_ids",
    "position_ids",
    "special_tokens_mask",
    "token_type_ids",
}


class Chunk(NamedTuple):
    rows: torch.Tensor  # where they stand in the batch
    batch: Batch


def plan_chunks(batch: Batch, chunk_size: int, *, trim: bool = True) -> list[Chunk]:
    """The chunks that `gradcache_step` runs, in its order. A reference needs them to draw the same dropout masks.

    Args:
        batch: A tensor of rows, or a mapping of them.
        chunk_size: The most rows in a chunk.
        trim: Whether a mapping with an `attention_mask` is trimmed, and sorted shortest first if it fills several
            chunks. Padding on the left is cut only if the batch has `position_ids`, since the positions would otherwise
            change. A batch with an unknown input as wide as the mask is split as it stands, as is anything without a
            mask. Pass False for an encoder that `gradcache_step` does not trim.

    Raises:
        ValueError: If `chunk_size` is not a positive whole number, or the batch's inputs differ in their rows.
    """
    chunks = split_batch(batch, chunk_size)
    if trim and (padded := PaddedBatch.of(batch, chunk_size)):
        return [Chunk(rows, padded.take(rows)) for rows in padded.chunks]
    return [Chunk(rows, chunk) for rows, chunk in zip(torch.arange(count_rows(batch)).split(chunk_size), chunks)]


@dataclass
class PaddedBatch:
    """A batch that can be trimmed, and the columns that each of its rows needs."""

    batch: Mapping[str, Any]
    starts: torch.Tensor  # [rows], on the CPU
    stops: torch.Tensor
    chunks: tuple[torch.Tensor, ...]  # the rows of each

    @classmethod
    def of(cls, batch: Batch, chunk_size: int) -> "PaddedBatch | None":
        """None if there is nothing to gain, or an input that cannot safely be reordered or cut."""
        if not isinstance(batch, Mapping) or not isinstance(mask := batch.get("attention_mask"), torch.Tensor):
            return None
        if mask.ndim != 2 or not mask.numel() or len(mask) != count_rows(batch):
            return None
        width = mask.shape[1]
        if not all(_allows_trimming(name, value, width) for name, value in batch.items()):
            return None
        real = (mask != 0).cpu().int()
        stops = width - real.flip(1).argmax(dim=1)
        starts = real.argmax(dim=1) if batch.get("position_ids") is not None else torch.zeros_like(stops)
        # A single chunk gains nothing by sorting, and its encoder may rightly depend on the order of the rows.
        order = ((stops - starts) * (len(real) > chunk_size)).argsort(stable=True)
        return cls(batch, starts, stops, order.split(chunk_size)) if (stops - starts < width).any() else None

    def shortest(self, rows: torch.Tensor, count: int | None) -> torch.Tensor:
        return rows[(self.stops - self.starts)[rows].argsort(stable=True)[:count]]

    def take(self, rows: torch.Tensor, trim: bool = True) -> dict[str, Any]:
        """These rows, by default without the columns that are padding in all of them."""
        columns = slice(int(self.starts[rows].min()), int(self.stops[rows].max())) if trim else slice(None)
        chunk = dict(self.batch)
        for name, value in self.batch.items():
            if isinstance(value, torch.Tensor) and value.ndim > 0:
                value = value[:, columns] if name in _FOLLOW_THE_MASK else value
                chunk[name] = value[rows] if len(value) == len(self.starts) else value
        return chunk


def _allows_trimming(name: str, value: object, width: int) -> bool:
    if not isinstance(value, torch.Tensor):
        return not isinstance(value, list) and not is_nested(value) and getattr(value, "ndim", 0) == 0
    if name in _FOLLOW_THE_MASK:
        return value.ndim == (3 if name == "inputs_embeds" else 2) and value.shape[1] == width
    return "grid" not in name and width not in value.shape[1:]
