"""A checkpoint on disk, as one rank sees it."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from samegrad.kernels._common.exchange import exchange, one_verdict
from samegrad.kernels._common.groups import Group, is_sharded, rank_in, size_of
from samegrad.kernels.checkpoint import folder
from samegrad.kernels.checkpoint.rank_state import RankState

Tree = dict[Any, Any]  # the stored state's nesting, with torch's flat keys as leaves; a list has whole numbers as keys


class Stored:
    """Opening one is a collective. It checks the files, and reads all values except the tensors.

    `take` makes room for tensors, and `read` then fills them all at once.

    Attributes:
        tree: Where each key stands in the state that was saved.
        dtypes: Each stored tensor's, by key.
        rank_states: This rank's own, or on another number of ranks everyone's. The first layout has none.
        stretches: More for `read` to fill: each is a stored vector's key, a place in it, and room for what follows.
        unplaced: What this rank has not taken. `read` refuses whatever no rank has, which torch would pass over.
    """

    def __init__(self, directory: Path, group: Group) -> None:
        self.group = group
        with one_verdict(group) as call:
            self.path = folder.newest(directory)
            checksums, index = folder.verify(self.path, group)
            advice = f"Other ranks found another checkpoint than {self.path}. Do they all see the same folder?"
            call.alike((self.path.name, checksums), advice)

        self._entries = dict[str, Any](index.state_dict_metadata)
        self.dtypes = {key: each.properties.dtype for key, each in self._entries.items() if hasattr(each, "size")}
        self.tree: Tree = {}
        for key in self._entries:
            *parents, last = index.planner_data[key]
            node = self.tree
            for parent in parents:
                node = node.setdefault(parent, {})
            node[last] = key
        self.unplaced = set(self._entries)
        self.stretches: list[tuple[str, int, torch.Tensor]] = []
        self._tensors: dict[str, torch.Tensor] = {}

        self.saved_ranks = sum(name.startswith("rank-") for name in checksums)
        self.is_resized = self.saved_ranks not in (0, size_of(group))
        ranks = [rank_in(group)] if self.saved_ranks == size_of(group) else range(self.saved_ranks)
        files = [self.path / folder.RANK_FILE.format(rank) for rank in ranks]
        self._values = {key: None for key in self._entries if key not in self.dtypes}
        with one_verdict(group):
            self.rank_states: list[RankState] = [torch.load(file, "cpu", weights_only=False) for file in files]
            self._load(self._values)
        self._values |= self.rank_states[0]["own"] if self.rank_states else {}

    def misfit(self, cause: str) -> ValueError:
        return ValueError(f"{self.path} does not fit: {cause}.")

    def find(self, *path: str) -> Any:
        """The part of the tree at this path."""
        node: Any = self.tree
        for part in path:
            if not isinstance(node, dict) or part not in node:
                raise self.misfit(f"it has no {'.'.join(path)}")
            node = node[part]
        return node

    def shape(self, node: Tree | str) -> list[int] | None:
        """None for anything but a tensor."""
        if not isinstance(node, str):
            return None
        size = getattr(self._values[node], "shape", None) if node in self._values else self._entries[node].size
        return None if size is None else list(size)

    def take(self, node: Tree | str, like: Any = None) -> Any:
        """What is stored under `node`. A tensor in `like` that fits lends its device and its layout over the ranks."""
        if isinstance(node, dict):
            likes = like if isinstance(like, Mapping) else {}
            parts = {part: self.take(node[part], likes.get(part)) for part in node}
            return [parts.get(index) for index in range(max(parts) + 1)] if type(next(iter(parts))) is int else parts
        self.unplaced.discard(node)
        if node in self._values:
            return self._values[node]
        if node not in self._tensors:
            size, dtype = self._entries[node].size, self.dtypes[node]
            fits = isinstance(like, torch.Tensor) and like.shape == size
            room = like.clone() if fits else torch.empty(size, dtype=dtype)
            self._tensors[node] = room.to(dtype) if is_sharded(room) else room
        return self._tensors[node]

    def read(self) -> None:
        """It is a collective."""
        if lost := set.intersection(*exchange(self.unplaced, self.group)):
            raise self.misfit(f"there is no place for its {min(lost)}")
        with one_verdict(self.group):
            self._load(dict(self._tensors))
            if self.stretches:
                self._load({}, _StretchPlanner(self.stretches))

    def _load(self, flat: dict[str, Any], planner: dcp.LoadPlanner | None = None) -> None:
        """Each rank reads by itself."""
        try:
            with folder.naming_the_cause(rank_in(self.group), alone=True):
                dcp.load(flat, checkpoint_id=self.path, planner=planner, no_dist=True)
        except ValueError as error:
            raise ValueError(f"{self.path} is damaged: {error}") from None


class _StretchPlanner(dcp.DefaultLoadPlanner):
    """Reads stretches of vectors, however the ranks that saved them had cut them."""

    def __init__(self, stretches: list[tuple[str, int, torch.Tensor]]) -> None:
        super().__init__()
        self._stretches = stretches

    def create_local_plan(self) -> dcp.LoadPlan:
        items: list[dcp.ReadItem] = []
        entries: Any = self.metadata and self.metadata.state_dict_metadata
        for number, (key, start, into) in enumerate(self._stretches):
            stretch = dcp.ChunkStorageMetadata(torch.Size([start]), into.shape)
            found = create_read_items_for_chunk_list(key, entries[key], [stretch])
            items += [dataclasses.replace(item, dest_index=MetadataIndex(str(number))) for item in found]
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        return self._stretches[int(index.fqn)][2]
