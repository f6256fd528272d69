"""The weight broadcast itself: describe the tensors, let each receiver object, and then move their bytes.

1. The sender describes each `Weight` by an `Entry`: its names, dtype and shape.
2. It cuts the entries into messages with `plan_messages`, and tells the others.
3. Each receiver lists its `objections`. Nothing is sent unless there are none.
4. All ranks run a `Transfer`. An update of N bytes takes about N / bandwidth + messages × latency, so small tensors
   share a message. A large one travels from and to where it lies, which saves a copy on each side.

`broadcast.py` carries the messages' entries and the objections between the ranks. The code here trusts them.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist

from samegrad.kernels._common.blocks import as_bytes
from samegrad.kernels._common.groups import Group, carries, device_of, is_sharded, size_of
from samegrad.kernels.weights.shards import assign, gather, has_replicas

_WORTH_A_MESSAGE = 1 << 19  # below these many bytes, copying into a bucket costs less than a call of its own
_PACKED_BYTES = 8 << 20  # small enough to stay in the cache
_TAG = 0x5A6D  # keeps our sends apart from any that the caller has under way

# A helper holds shards of the sender's model, and so takes part in gathering them.
Role = Literal["sender", "helper", "receiver"]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Entry(NamedTuple):
    """One tensor of an update, as it is announced. It travels as a JSON list."""

    names: list[str]  # several, if it is tied
    dtype: str
    shape: list[int]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * int(getattr(torch, self.dtype).itemsize)

    def read(self, data: torch.Tensor) -> torch.Tensor:
        """The tensor whose bytes are `data`. It is a view, unless they are not aligned for the dtype."""
        dtype = getattr(torch, self.dtype)
        aligned = data.clone() if data.storage_offset() % dtype.itemsize else data
        return aligned.view(dtype).view(self.shape)


@dataclass(eq=False)
class Weight:
    """A parameter or buffer of a model in this process."""

    names: list[str]  # several, if it is tied
    tensor: torch.Tensor
    compute: Callable[[], torch.Tensor] | None = None  # gives what to send in its place, such as W + BA under LoRA
    persistent: bool = True  # False for a buffer that the state dict leaves out

    @functools.cached_property
    def place(self) -> tuple[int, int] | None:
        """The storage and the offset, if its bytes can travel from, or arrive at, where they lie."""
        tensor = self.tensor
        if self.compute or is_sharded(tensor) or not tensor.is_contiguous() or tensor.is_conj():
            return None
        return tensor.untyped_storage().data_ptr(), int(tensor.storage_offset()) * tensor.element_size()

    @functools.cached_property
    def entry(self) -> Entry:
        return Entry(self.names, dtype_name(self.tensor.dtype), list(self.tensor.shape))

    def value(self) -> torch.Tensor:
        """The whole tensor to send. It is a collective if DTensors are involved."""
        return self.compute().to(self.tensor.dtype) if self.compute else gather(self.tensor).resolve_conj()

    def misfit(self, entry: Entry, cast: bool) -> str | None:
        """Why the tensor that `entry` describes cannot be written here."""
        own = self.entry
        if entry.shape != own.shape:
            return f"has shape {own.shape} here, not {entry.shape}"
        if entry.dtype != own.dtype and not cast:
            return f"is {own.dtype} here, not {entry.dtype}, which needs cast=True"
        if self.tensor.is_meta:
            return "is on the meta device here"
        if any(stride == 0 and size > 1 for stride, size in zip(self.tensor.stride(), own.shape)) and own.nbytes:
            return "is expanded here, and has no memory of its own to write to"
        return None


def by_name(weights: list[Weight]) -> dict[str, Weight]:
    return {name: weight for weight in weights for name in weight.names}


def objections(entries: Sequence[Entry], weights: list[Weight], cast: bool, complete: bool) -> list[str]:
    """Why `weights` cannot take these entries. With `complete`, no weight may be left out or be written twice."""
    here, sent = by_name(weights), [(name, entry) for entry in entries for name in entry.names]
    source: dict[Weight, Entry] = {}
    found = []
    for name, entry in sent:
        if (weight := here.get(name)) is None:
            found.append(f"unknown name {name}")
            continue
        first = source.setdefault(weight, entry)
        if cause := weight.misfit(entry, cast):
            found.append(f"{name} {cause}")
        elif complete and first is not entry:
            found.append(f"{name} is tied to {first.names[0]} here, but not in the sender")
    return found + [f"{weight.names[0]} is not sent" for weight in weights if complete and weight not in source]


def plan_messages(weights: list[Weight], bucket_bytes: int) -> list[list[Entry]]:
    """Give each large run of memory a message of its own, and pack what is small into buckets."""
    by_storage: dict[object, list[Weight]] = {}
    for weight in weights:
        by_storage.setdefault(weight.place[0] if weight.place else weight, []).append(weight)
    in_order = [each for found in by_storage.values() for each in sorted(found, key=lambda each: each.place or ())]
    large, small = [], []
    for run in _cut(in_order, bucket_bytes, end_to_end=True):
        if sum(weight.entry.nbytes for weight in run) >= min(bucket_bytes, _WORTH_A_MESSAGE):
            large.append(run)
        else:
            small += run
    buckets = _cut(small, min(bucket_bytes, _PACKED_BYTES), end_to_end=False)
    return [[weight.entry for weight in message] for message in large + buckets]


def _cut(weights: list[Weight], limit: int, end_to_end: bool) -> list[list[Weight]]:
    """Cut the list into runs of up to `limit` bytes. With `end_to_end`, cut it at every gap in memory too."""
    runs: list[list[Weight]] = []
    filled = 0
    for weight in weights:
        filled += weight.entry.nbytes
        if not runs or filled > limit or (end_to_end and not _follows(runs[-1][-1], weight)):
            runs.append([])
            filled = weight.entry.nbytes
        runs[-1].append(weight)
    return runs


def _follows(first: Weight, second: Weight) -> bool:
    return first.place is not None and second.place == (first.place[0], first.place[1] + first.tensor.nbytes)


@dataclass
class Transfer:
    """One rank's part in moving the bytes."""

    messages: list[list[Entry]]  # the tensors of one message lie end to end
    weights: dict[str, Weight]  # this rank's, by name
    role: Role
    root: int | None  # the sender's rank in `group`, or None for a helper outside the group
    group: Group
    bucket_bytes: int
    direct: bool  # between two ranks, send and recv in place of a broadcast, which on gloo queues for a thread

    @property
    def entries(self) -> list[Entry]:
        return [entry for message in self.messages for entry in message]

    def targets(self, entry: Entry) -> list[Weight]:
        """The entry's weights: several if it is tied in the sender only, and none for a buffer that is not here."""
        return list(dict.fromkeys(self.weights[name] for name in entry.names if name in self.weights))

    def run(self) -> int:
        """Returns the bytes of all the messages."""
        pending: list[Any] = []
        for message in self.messages:
            targets, sizes = [self.targets(entry) for entry in message], [entry.nbytes for entry in message]
            if self.role == "helper":
                for weight in (own[0] for own in targets if own):
                    weight.value()  # the sender is gathering it now
                # Its shards are the very ones that are sent, unless they have replicas, which may differ.
                targets = [[each for each in own if not each.compute and has_replicas(each.tensor)] for own in targets]
            if self.root is None:
                continue

            in_place = self._lies_in_place(message, targets)
            if in_place:
                data = as_bytes(targets[0][0].tensor).as_strided((sum(sizes),), (1,))
            else:
                data = self._staging_bytes(targets, sum(sizes))
            if len(data) and size_of(self.group) > 1:
                pending += [self._start(piece, self.root) for piece in data.split(self.bucket_bytes)]
            while pending and not in_place:  # wait now, so that only one copy exists at a time
                pending.pop(0).wait()
            if self.role != "sender" and not in_place:
                for entry, own, part in zip(message, targets, data.split(sizes)):
                    for weight in own:
                        assign(weight.tensor, entry.read(part))
        for work in pending:
            work.wait()
        return sum(entry.nbytes for entry in self.entries)

    def _lies_in_place(self, message: list[Entry], targets: list[list[Weight]]) -> bool:
        """Whether the message's bytes lie in the model's own memory just as they travel."""
        if any(len(own) != 1 or own[0].entry.dtype != entry.dtype for entry, own in zip(message, targets)):
            return False
        weights = [own[0] for own in targets]
        is_one_run = weights[0].place is not None and all(map(_follows, weights, weights[1:]))
        return is_one_run and carries(self.group, weights[0].tensor.device)

    def _staging_bytes(self, targets: list[list[Weight]], size: int) -> torch.Tensor:
        """A copy of the message's bytes on the sender, and room for them elsewhere."""
        devices = [weight.tensor.device for weight in targets[0] if carries(self.group, weight.tensor.device)]
        device = devices[0] if devices else device_of(self.group)
        if self.role == "sender":
            return torch.cat([as_bytes(own[0].value()).to(device) for own in targets])
        return torch.empty(size, dtype=torch.uint8, device=device)

    def _start(self, piece: torch.Tensor, root: int) -> Any:
        if not self.direct:
            return dist.broadcast(piece, group=self.group, group_src=root, async_op=True)
        if self.role == "sender":
            return dist.isend(piece, group=self.group, tag=_TAG, group_dst=1 - root)
        return dist.irecv(piece, group=self.group, tag=_TAG, group_src=root)
