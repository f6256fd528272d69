"""Splits a batch into chunks of rows, also where images are stored as one flat run of patches.

To *trim* is to put rows of like length together, and cut each chunk to its longest row, so that little time goes on
padding.
"""

import copy
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch

from samegrad.kernels._common.torch_internals import pytree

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
Batch = torch.Tensor | Mapping[str, Any]
Rows = slice | torch.Tensor  # a tensor of indices, only where the batch is trimmed

# Qwen-VL style inputs: patches, the (time, height, width) grid of each image, its mm_token_type_ids value, extras.
_MEDIA = (
    ("pixel_values", "image_grid_thw", 1, ()),
    ("pixel_values_videos", "video_grid_thw", 2, ("second_per_grid_ts",)),
)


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
    plan = Plan(batch, chunk_size, trim)
    places = torch.arange(plan.count)
    return [Chunk(places[rows], plan.take(rows)) for rows in plan.chunks]


class Plan:
    """A batch, and the rows of each of its chunks. Sorted rows are a copy, so a chunk is taken only when needed."""

    def __init__(self, batch: Batch, chunk_size: int, trim: bool = False) -> None:
        if not isinstance(chunk_size, int) or chunk_size < 1:
            raise ValueError(f"chunk_size must be a positive whole number, not {chunk_size!r}.")
        self.batch, self.chunk_size, self.count = batch, chunk_size, count_rows(batch)
        if any(tensor.grad_fn is not None for tensor in tensors_of(batch)):
            raise ValueError("An input is itself the result of a trainable computation. Move that into the encoder.")
        self._ragged = _ragged_starts(batch, self.count) if isinstance(batch, Mapping) else {}
        self.columns = _needed_columns(batch, self.count) if trim else None  # None unless it is trimmed
        self.take(slice(0, 0), trim=False)  # raises if an input cannot be split
        cuts = [*range(0, self.count, chunk_size), self.count]
        self.chunks: Sequence[Rows] = [slice(start, stop) for start, stop in pairwise(cuts)]
        self.order: torch.Tensor | None = None  # the rows of all chunks, if they are sorted
        # A single chunk gains nothing by sorting, and its encoder may rightly depend on the order of the rows.
        if self.columns is not None and self.count > chunk_size:
            self.order = _shortest_first(self.columns)
            self.chunks = self.order.split(chunk_size)

    def shortest(self, count: int) -> Rows:
        """A sample of at most one chunk, which has the most padding to lose."""
        rows = slice(0, min(count, self.chunk_size, self.count))
        return rows if self.columns is None else _shortest_first(self.columns)[rows]

    def take(self, rows: Rows, trim: bool = True) -> Batch:
        """These rows of the batch. In a trimmed one, by default without the columns that are padding in all of them."""
        if isinstance(self.batch, torch.Tensor):
            return self.batch[rows]
        chunk = {}
        for name, value in self.batch.items():
            if trim and self.columns is not None and name in _FOLLOW_THE_MASK and torch.is_tensor(value):
                value = value[:, int(self.columns[rows].min()) : int(self.columns[rows].max())]
            starts = self._ragged.get(name)
            if starts is None or not isinstance(rows, slice):
                chunk[name] = self._take_from(name, value, rows)
            elif starts[rows.start] < starts[rows.stop]:  # a chunk without images must not get empty ones
                chunk[name] = value[starts[rows.start] : starts[rows.stop]]
        return chunk

    def _take_from(self, name: str, value: Any, rows: Rows) -> Any:
        """Values without rows (flags, scalars, a row meant for all) go to every chunk."""
        if _is_nested(value):
            if isinstance(value, Mapping):
                return {key: self._take_from(f"{name}.{key}", entry, rows) for key, entry in value.items()}
            entries = [self._take_from(f"{name}.{index}", entry, rows) for index, entry in enumerate(value)]
            return type(value)(*entries) if hasattr(value, "_fields") else tuple(entries)
        if name == "position_ids" and getattr(value, "ndim", 0) == 3 and value.shape[1] == self.count:
            return value[:, rows]  # (time, height, width) come first
        if _has_rows(value) and len(value) == self.count:
            return value[rows]
        if not _has_rows(value) or len(value) == 1:
            return value
        raise ValueError(f"Cannot split {name!r}: it has {len(value)} rows, and the batch has {self.count}.")


def _shortest_first(columns: torch.Tensor) -> torch.Tensor:
    return (columns[:, 1] - columns[:, 0]).argsort(stable=True)


def _needed_columns(batch: Batch, rows: int) -> torch.Tensor | None:
    """Each row's (start, stop), on the CPU. None if there is nothing to gain, or an input cannot safely be trimmed."""
    if not isinstance(batch, Mapping) or not isinstance(mask := batch.get("attention_mask"), torch.Tensor):
        return None
    if mask.ndim != 2 or not mask.numel() or len(mask) != rows:
        return None
    width = mask.shape[1]
    if not all(_allows_trimming(name, value, width) for name, value in batch.items()):
        return None
    real = (mask != 0).cpu().int()
    stops = width - real.flip(1).argmax(dim=1)
    starts = real.argmax(dim=1) if batch.get("position_ids") is not None else torch.zeros_like(stops)
    return torch.stack([starts, stops], dim=1) if (stops - starts < width).any() else None


def _allows_trimming(name: str, value: object, width: int) -> bool:
    if not isinstance(value, torch.Tensor):
        return not _has_rows(value) and not _is_nested(value)
    if name in _FOLLOW_THE_MASK:
        return value.ndim == (3 if name == "inputs_embeds" else 2) and value.shape[1] == width
    return "grid" not in name and width not in value.shape[1:]


def count_rows(batch: Batch) -> int:
    """The number of examples in the batch. An entry with a single row is taken to be meant for all of them."""
    if isinstance(batch, torch.Tensor) and batch.ndim:
        return len(batch)
    if not isinstance(batch, Mapping):
        raise TypeError(f"An input must be a tensor of rows or a mapping of them, not a {type(batch).__name__}.")
    if "input_ids" in batch:
        return len(batch["input_ids"])
    flat = {patches for patches, grid, *_ in _MEDIA if batch.get(grid) is not None}
    lengths = [length for name, value in batch.items() if name not in flat for length in _lengths(value)]
    if not lengths:
        raise ValueError(f"None of the inputs {list(batch)} has rows to split.")
    return next((length for length in lengths if length != 1), 1)


def _lengths(value: Any) -> list[int]:
    if not _is_nested(value):
        return [len(value)] if _has_rows(value) else []
    return [length for each in (value.values() if isinstance(value, Mapping) else value) for length in _lengths(each)]


def tensors_of(batch: Any) -> list[torch.Tensor]:
    """Every tensor in the batch, however deeply it is nested."""
    if isinstance(batch, Mapping):
        return [tensor for value in batch.values() for tensor in tensors_of(value)]
    return [leaf for leaf in pytree.tree_leaves(batch) if isinstance(leaf, torch.Tensor)]


def copy_of(chunk: Batch, device: torch.device | str | None = None) -> Any:
    """A chunk that an encoder may write to, without changing the user's batch or what a second forward gets."""

    def copy_value(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(device, copy=True)
        return copy.copy(value) if _has_rows(value) else value  # a NumPy array

    return pytree.tree_map(copy_value, chunk)


def _is_nested(value: object) -> bool:
    """Whether the value is a mapping or a tuple of further inputs, such as a second tokenizer's output."""
    return isinstance(value, Mapping | tuple) and bool(tensors_of(value))


def _has_rows(value: object) -> bool:
    return isinstance(value, list) or getattr(value, "ndim", 0) > 0


def _ragged_starts(batch: Mapping[str, Any], rows: int) -> dict[str, list[int]]:
    """For each input that is flat over images or patches, where each row's part starts, and the end."""
    starts: dict[str, list[int]] = {}
    for patches, grid, token_type, extras in _MEDIA:
        if batch.get(patches) is None or batch.get(grid) is None:
            continue
        patch_starts = [0, *accumulate(batch[grid].prod(dim=1).tolist())]
        if patch_starts[-1] != len(batch[patches]):
            raise ValueError(f"{grid} describes {patch_starts[-1]} patches, but {patches} has {len(batch[patches])}.")
        if batch.get("mm_token_type_ids") is not None:
            tokens = [0, *accumulate((batch["mm_token_type_ids"] == token_type).sum(dim=1).tolist())]
            by_row = [count * patch_starts[-1] / max(tokens[-1], 1) for count in tokens]  # a token merges patches
            if not set(by_row) <= set(patch_starts) or by_row[-1] != patch_starts[-1]:
                raise ValueError(f"The placeholder tokens in mm_token_type_ids do not line up with {grid}.")
            item_starts = [patch_starts.index(start) for start in by_row]
        elif len(batch[grid]) == rows:
            item_starts = list(range(rows + 1))
        else:
            raise ValueError(
                f"{grid} has {len(batch[grid])} items for {rows} rows: add mm_token_type_ids to place them."
            )
        starts |= {name: item_starts for name in (grid, *extras) if batch.get(name) is not None}
        starts[patches] = [patch_starts[item] for item in item_starts]
    return starts
