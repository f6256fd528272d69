"""A checkpoint on disk, as one rank sees it: finding it, making sure that it is whole, and reading from it."""

import dataclasses
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from samegrad.kernels._common.exchange import one_verdict
from samegrad.kernels._common.groups import Group, is_sharded, rank_in, size_of

INDEX = ".metadata"  # torch's name
CHECKSUMS = "SHA256SUMS"  # in the format of `sha256sum`
RANK_FILE = "rank-{}.pt"

State = dict[str, Any]  # nested dictionaries and lists, as torch's `state_dict()` methods give them
Tree = dict[Any, Any]  # the stored state's nesting, with torch's flat keys as leaves; a list has whole numbers as keys


class Stored:
    """Opening one is a collective, which checks the files. After that, each rank reads by itself.

    Attributes:
        tree: Where each key stands in the state that was saved.
        dtypes: Each stored tensor's, by key.
        rank_files: The content of this rank's, or on another number of ranks everyone's. The first layout has none.
        unplaced: What this rank has not taken. torch would pass over whatever no rank takes.
    """

    def __init__(self, directory: Path, group: Group) -> None:
        self.group = group
        with one_verdict(group) as call:
            self.path = _newest(directory)
            self._reader = dcp.FileSystemReader(self.path)
            checksums, self._index = self._verify()
            advice = f"Other ranks found another checkpoint than {self.path}. Do they all see the same folder?"
            call.alike((self.path.name, checksums), advice)

        self._reader.set_up_storage_reader(self._index, True)
        self._entries = dict[str, Any](self._index.state_dict_metadata)
        self.dtypes = {key: each.properties.dtype for key, each in self._entries.items() if hasattr(each, "size")}
        self.unplaced = set(self._entries)
        self.tree: Tree = {}
        for key in self._entries:
            *parents, last = self._index.planner_data[key]
            node = self.tree
            for parent in parents:
                node = node.setdefault(parent, {})
            node[last] = key

        self.saved_ranks = sum(name.startswith("rank-") for name in checksums)
        self.is_resized = self.saved_ranks not in (0, size_of(group))
        ranks = [rank_in(group)] if self.saved_ranks == size_of(group) else range(self.saved_ranks)
        with one_verdict(group):
            files = [self.path / RANK_FILE.format(rank) for rank in ranks]
            self.rank_files: list[State] = [torch.load(file, "cpu", weights_only=False) for file in files]

    def _verify(self) -> tuple[dict[str, str], dcp.Metadata]:
        """Each file's checksum, and torch's index of the stored values. Each rank hashes only its share of the files.

        The first layout has neither checksums nor the ranks' files, so there only the files' sizes can be checked.
        """
        folder, checksums = self.path, dict[str, str]()
        rank_files = [file.name for file in folder.glob(RANK_FILE.format("*"))]
        if (folder / CHECKSUMS).exists():
            text = (folder / CHECKSUMS).read_text(encoding="ascii", errors="replace").removesuffix("\n")
            lines = [re.fullmatch(r"([0-9a-f]{64})  ([\w.-]+)", line) for line in text.split("\n")]
            checksums = {line[2]: line[1] for line in lines if line}
            if not all(lines) or {INDEX, RANK_FILE.format(0), *rank_files} - set(checksums):
                raise self._damage(f"{CHECKSUMS} is incomplete or cannot be read")
        elif rank_files:
            raise self._damage(f"{CHECKSUMS} is missing")
        try:
            if checksums and checksum(folder / INDEX) != checksums[INDEX]:
                raise ValueError("it does not match its checksum")
            index = self._reader.read_metadata()
        except Exception as error:  # unpickling half a file can raise anything
            raise self._damage(f"its {INDEX} cannot be read ({error})") from error

        needed = dict.fromkeys(checksums, 0)  # each file's least size
        for item in index.storage_data.values():
            needed[item.relative_path] = max(needed.get(item.relative_path, 0), item.offset + item.length)
        for name, size in needed.items():
            if not (folder / name).exists() or (folder / name).stat().st_size < size:
                raise self._damage(f"{name} is {'truncated' if (folder / name).exists() else 'missing'}")
        for name in sorted(needed)[rank_in(self.group) :: size_of(self.group)] if checksums else ():
            if checksum(folder / name) != checksums.get(name):
                raise self._damage(f"{name} does not match its line in {CHECKSUMS}")
        return checksums, index

    def _damage(self, cause: str) -> ValueError:
        return ValueError(f"{self.path} is damaged: {cause}.")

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

    def take(self, node: Tree | str, like: Any = None) -> Any:
        """Read what is stored under `node`. A tensor in `like` lends its device and its layout over the ranks."""
        if isinstance(node, dict):
            likes = like if isinstance(like, Mapping) else {}
            parts = {part: self.take(node[part], likes.get(part)) for part in node}
            return [parts.get(index) for index in range(max(parts) + 1)] if type(next(iter(parts))) is int else parts
        self.unplaced.discard(node)
        if self.rank_files and node in self.rank_files[0]["own"]:
            return self.rank_files[0]["own"][node]
        if node not in self.dtypes:
            return self.read(node, None)
        size, dtype = self._entries[node].size, self.dtypes[node]
        if isinstance(like, torch.Tensor) and like.shape == size:
            room = like.clone()
        else:  # a DTensor's moments are DTensors in any shape, as Adafactor makes them
            room = like.new_zeros(size) if is_sharded(like) and size else torch.empty(size, dtype=dtype)
        return self.read(node, room.to(dtype) if is_sharded(room) else room)

    def read(self, key: str, room: Any, start: int | None = None) -> Any:
        """Fill `room` with a tensor, or with the stretch of a vector from `start`. Other values need no room."""
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
        try:
            planner.set_up_planner({key: room}, self._index)
            if start is None:
                plan = planner.create_local_plan()
            else:
                stretch = dcp.ChunkStorageMetadata(torch.Size([start]), room.shape)
                items = create_read_items_for_chunk_list(key, self._entries[key], [stretch])
                plan = dcp.LoadPlan([dataclasses.replace(item, dest_index=MetadataIndex(key)) for item in items])
            self._reader.read_data(plan, planner).wait()
        except Exception as error:
            raise self._damage(f"rank {rank_in(self.group)} met {type(error).__name__}: {error}") from error
        return planner.state_dict[key] if room is None else room


def _newest(directory: Path) -> Path:
    """The complete checkpoint with the highest step in `directory`, or `directory` itself if it is a checkpoint."""
    if re.fullmatch(r"step-\d+", directory.name) and directory.is_dir():
        return directory
    found = [each for each in directory.glob("step-*") if re.fullmatch(r"step-\d+", each.name)]
    if not found:
        raise FileNotFoundError(f"There is no complete checkpoint in {directory}.")
    return max(found, key=lambda each: int(each.name.removeprefix("step-")))


def checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
