"""Splits a batch into chunks of rows, also where images are stored as one flat run of patches."""

import copy
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch

from samegrad.kernels._common.torch_internals import pytree

Batch = torch.Tensor | Mapping[str, Any]

# Qwen-VL style inputs: patches, the (time, height, width) grid of each image, its mm_token_type_ids value, extras.
_MEDIA = (
    ("pixel_values", "image_grid_thw", 1, ()),
    ("pixel_values_videos", "video_grid_thw", 2, ("second_per_grid_ts",)),
)


def count_rows(batch: Batch) -> int:
    """The number of examples in the batch. An entry with a single row is taken to be meant for all of them."""
    if isinstance(batch, torch.Tensor) and batch.ndim:
        return len(batch)
    if not isinstance(batch, Mapping):
        raise TypeError(f"An input must be a tensor of rows or a mapping of them, not a {type(batch).__name__}.")
    if "input_ids" in batch:
        return len(batch["input_ids"])
    flat = {patches for patches, grid, *_ in _MEDIA if batch.get(grid) is not None}
    entries = [entry for name, value in batch.items() if name not in flat for entry in _entries(value)]
    lengths = [len(entry) for entry in entries if _has_rows(entry)]
    if not lengths:
        raise ValueError(f"None of the inputs {list(batch)} has rows to split.")
    return next((length for length in lengths if length != 1), 1)


def split_batch(batch: Batch, chunk_size: int) -> list[Batch]:
    """Consecutive chunks of at most `chunk_size` rows. Their tensors are views of the batch's."""
    if not isinstance(chunk_size, int) or chunk_size < 1:
        raise ValueError(f"chunk_size must be a positive whole number, not {chunk_size!r}.")
    rows = count_rows(batch)
    if any(tensor.grad_fn is not None for tensor in tensors_of(batch)):
        raise ValueError("An input is itself the result of a trainable computation. Move that into the encoder.")
    return slice_rows(batch, list(pairwise([*range(0, rows, chunk_size), rows])))


def slice_rows(batch: Batch, bounds: Sequence[tuple[int, int]]) -> list[Batch]:
    """A chunk for each (start, stop). Values without rows (flags, scalars, a row meant for all) go to every chunk."""
    if isinstance(batch, torch.Tensor):
        return [batch[start:stop] for start, stop in bounds]
    rows = count_rows(batch)
    starts = _ragged_starts(batch, rows)
    chunks: list[dict[str, Any]] = [{} for _ in bounds]
    for name, value in batch.items():
        for chunk, (start, stop) in zip(chunks, bounds):
            if name not in starts:
                chunk[name] = _slice_value(name, value, slice(start, stop), rows)
            elif starts[name][start] < starts[name][stop]:  # a chunk without images must not get empty ones
                chunk[name] = value[starts[name][start] : starts[name][stop]]
    return list(chunks)


def _slice_value(name: str, value: Any, span: slice, rows: int) -> Any:
    if is_nested(value):
        if isinstance(value, Mapping):
            return {key: _slice_value(f"{name}.{key}", entry, span, rows) for key, entry in value.items()}
        entries = [_slice_value(f"{name}.{index}", entry, span, rows) for index, entry in enumerate(value)]
        return type(value)(*entries) if hasattr(value, "_fields") else tuple(entries)
    if name == "position_ids" and getattr(value, "ndim", 0) == 3 and value.shape[1] == rows:
        return value[:, span]  # (time, height, width) come first
    if _has_rows(value) and len(value) == rows:
        return value[span]
    if not _has_rows(value) or len(value) == 1:
        return value
    raise ValueError(f"Cannot split {name!r}: it has {len(value)} rows, and the batch has {rows}.")


def tensors_of(batch: Any) -> list[torch.Tensor]:
    """Every tensor in the batch, however deeply it is nested."""
    if isinstance(batch, Mapping):
        return [tensor for value in batch.values() for tensor in tensors_of(value)]
    return [leaf for leaf in pytree.tree_leaves(batch) if isinstance(leaf, torch.Tensor)]


def copy_of(chunk: Batch) -> Any:
    """A chunk that an encoder may write to, without changing the user's batch or what a second forward gets."""

    def copy_value(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.clone()
        return copy.copy(value) if _has_rows(value) else value  # a NumPy array

    return pytree.tree_map(copy_value, chunk)


def moved(chunk: Batch, device: torch.device | str) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(device, copy=True), chunk)


def is_nested(value: object) -> bool:
    """Whether the value is a mapping or a tuple of further inputs, such as a second tokenizer's output."""
    return isinstance(value, Mapping | tuple) and bool(tensors_of(value))


def _entries(value: Any) -> list[Any]:
    if not is_nested(value):
        return [value]
    return [entry for each in (value.values() if isinstance(value, Mapping) else value) for entry in _entries(each)]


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
