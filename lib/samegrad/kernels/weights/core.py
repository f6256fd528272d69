"""The weight broadcast itself: describe the tensors, let each receiver object, and then move their bytes.

1. The sender describes each `Weight` by an `Entry`: its names, dtype and shape.
2. It cuts the entries into messages with `plan_messages`, and tells the others its `Plan`.
3. Each receiver lists its `objections`. Nothing is sent unless there are none.
4. All ranks call `transfer`. An update of N bytes takes about N / bandwidth + messages × latency, so small tensors
   share a message. A large one travels from and to where it lies, which saves a copy on each side.

`broadcast.py` carries the entries, objections and plan between the ranks. The code here trusts them.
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


class Plan(NamedTuple):
    """The sender's decision on what travels, and how."""

    messages: list[list[Entry]]  # the tensors of one message lie end to end
    bucket_bytes: int
    direct: bool  # between two ranks, send and recv in place of a broadcast, which on gloo queues for a thread

    @property
    def entries(self) -> list[Entry]:
        return [entry for message in self.messages for entry in message]

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries)

    def targets(self, weights: list[Weight]) -> list[list[Weight]]:
        """Each entry's weights: several if it is tied in the sender only, and none for a buffer that is not here."""
        by_name = {name: weight for weight in weights for name in weight.names}
        return [list(dict.fromkeys(by_name[name] for name in entry.names if name in by_name)) for entry in self.entries]


def objections(entries: Sequence[Entry], weights: list[Weight], cast: bool, complete: bool) -> list[str]:
    """Why `weights` cannot take these entries. With `complete`, no weight may be left out or be written twice."""
    by_name = {name: weight for weight in weights for name in weight.names}
    source: dict[Weight, Entry] = {}
    found = []
    for entry in entries:
        for name in entry.names:
            weight = by_name.get(name)
            if weight is None:
                found.append(f"unknown name {name}")
                continue
            own = weight.entry
            if entry.shape != own.shape:
                found.append(f"{name} has shape {own.shape} here, not {entry.shape}")
            elif entry.dtype != own.dtype and not cast:
                found.append(f"{name} is {own.dtype} here, not {entry.dtype} (pass cast=True to convert)")
            elif weight.tensor.is_meta:
                found.append(f"{name} is on the meta device here")
            elif source.setdefault(weight, entry) is not entry and complete:
                found.append(f"{name} is tied to {source[weight].names[0]} here, but not in the sender")
    if complete:
        sent = {name for entry in entries for name in entry.names}
        found += [f"{weight.names[0]} is not sent" for weight in weights if sent.isdisjoint(weight.names)]
    return found


def plan_messages(weights: list[Weight], bucket_bytes: int, direct: bool = False) -> Plan:
    """Give each large run of memory a message of its own, and pack what is small into buckets."""
    large = min(bucket_bytes, _WORTH_A_MESSAGE)
    messages: list[list[Entry]] = []
    bucket: list[Entry] = []
    filled = 0
    for run in _runs_of_memory(weights, bucket_bytes):
        size = sum(entry.nbytes for entry in run)
        if size >= large:
            messages.append(run)
            continue
        if filled + size > min(bucket_bytes, _PACKED_BYTES):
            messages.append(bucket)
            bucket, filled = [], 0
        bucket += run
        filled += size
    return Plan([*messages, bucket] if bucket else messages, bucket_bytes, direct)


def _runs_of_memory(weights: list[Weight], limit: int) -> list[list[Entry]]:
    """Group the tensors that lie end to end in one storage, up to `limit` bytes. Otherwise the order is the model's."""
    by_storage: dict[object, list[Weight]] = {}
    for weight in weights:
        by_storage.setdefault(weight.place[0] if weight.place else weight, []).append(weight)
    runs: list[list[Entry]] = []
    for neighbours in by_storage.values():
        previous, filled = None, 0
        for weight in sorted(neighbours, key=lambda each: each.place or ()):
            entry = weight.entry
            if previous is None or not _follows(previous, weight) or filled + entry.nbytes > limit:
                runs.append([])
                filled = 0
            runs[-1].append(entry)
            previous, filled = weight, filled + entry.nbytes
    return runs


def _follows(first: Weight, second: Weight) -> bool:
    start = first.place
    return start is not None and second.place == (start[0], start[1] + first.tensor.nbytes)


def transfer(weights: list[Weight], plan: Plan, role: Role, root: int | None, group: Group) -> None:
    """Do this rank's part. `root` is the sender's rank in `group`, or None for a helper outside the group."""
    all_targets = iter(plan.targets(weights))
    pending: list[Any] = []
    for message in plan.messages:
        targets = [next(all_targets) for _ in message]
        if role == "helper":
            for weight in (own[0] for own in targets if own):
                weight.value()  # the sender is gathering it now
            # Its shards are the very ones that are sent, unless they have replicas, which may differ.
            targets = [[each for each in own if not each.compute and has_replicas(each.tensor)] for own in targets]
        if root is None:
            continue

        data = _bytes_in_place(message, targets, group)
        staged = data is None
        if data is None:
            data = _staging_bytes(message, targets, role, group)
        if len(data) and size_of(group) > 1:
            pending += [_start(piece, plan, role, root, group) for piece in data.split(plan.bucket_bytes)]
        if staged:  # wait now, so that only one copy exists at a time
            while pending:
                pending.pop(0).wait()
            if role != "sender":
                for entry, own, part in zip(message, targets, data.split([entry.nbytes for entry in message])):
                    for weight in own:
                        assign(weight.tensor, entry.read(part))
    for work in pending:
        work.wait()


def _bytes_in_place(message: list[Entry], targets: list[list[Weight]], group: Group) -> torch.Tensor | None:
    """The message's bytes as a view of the model's own memory, if they lie there just as they travel."""
    if any(len(own) != 1 or own[0].entry.dtype != entry.dtype for entry, own in zip(message, targets)):
        return None
    weights = [own[0] for own in targets]
    first = weights[0]
    if first.place is None or not carries(group, first.tensor.device) or not all(map(_follows, weights, weights[1:])):
        return None
    return as_bytes(first.tensor).as_strided((sum(entry.nbytes for entry in message),), (1,))


def _staging_bytes(message: list[Entry], targets: list[list[Weight]], role: Role, group: Group) -> torch.Tensor:
    """A copy of the message's bytes on the sender, and room for them elsewhere."""
    devices = [weight.tensor.device for weight in targets[0] if carries(group, weight.tensor.device)]
    device = devices[0] if devices else device_of(group)
    if role == "sender":
        return torch.cat([as_bytes(own[0].value()).to(device) for own in targets])
    return torch.empty(sum(entry.nbytes for entry in message), dtype=torch.uint8, device=device)


def _start(piece: torch.Tensor, plan: Plan, role: Role, root: int, group: Group) -> Any:
    if not plan.direct:
        return dist.broadcast(piece, group=group, group_src=root, async_op=True)
    if role == "sender":
        return dist.isend(piece, group=group, tag=_TAG, group_dst=1 - root)
    return dist.irecv(piece, group=group, tag=_TAG, group_src=root)
