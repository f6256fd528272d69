"""An update that sends only the values whose bits have changed, as about 1% of bfloat16 weights do in a step of RL.

It follows the handshake of `broadcast_weights`, in place of its transfer.

1. The engines name their dtypes, since a change that their rounding would lose need not travel.
2. The sender holds each tensor against its copy of the last update, and sends the places and values that differ.
3. All ranks take a checksum of each tensor. One that differs anywhere is sent whole, from the copy.

Step 3 alone decides what an engine ends up with. So a stale copy, or a stale engine, costs only time.
"""

import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist

from samegrad.kernels._common.blocks import as_bytes
from samegrad.kernels._common.exchange import exchange_json
from samegrad.kernels._common.groups import Group, device_of
from samegrad.kernels.weights.core import Entry, Transfer, Weight, by_name, plan_messages
from samegrad.kernels.weights.shards import assign

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # by an element's size; larger ones are read as int64
_PLACE = torch.int32
_BLOCK = 1 << 19  # words that are compared at a time, so that the result stays in the cache


class ChangeSender:
    """The sender's side. It keeps what it last sent in host memory."""

    def __init__(self) -> None:
        self.copies: dict[str, torch.Tensor] = {}

    def __call__(self, transfer: Transfer) -> int:
        """Bring the receivers up to date, and return the bytes that this took."""
        group, copies = transfer.group, []
        dtypes_held = zip(*exchange_json(None, group)[1:])
        counts: list[int | None] = []  # of the changed words; None for a tensor that will be sent whole
        parts = []
        for entry, held in zip(transfer.entries, dtypes_held):
            [weight] = transfer.targets(entry)
            dtypes = {dtype for on_rank in held for dtype in on_rank}
            value = weight.value().to("cpu", getattr(torch, dtypes.pop() if len(dtypes) == 1 else entry.dtype))
            places = self._update_copy(entry.names[0], value)
            copies.append(Weight(entry.names, self.copies[entry.names[0]]))
            counts.append(None if places is None else len(places))
            parts += [] if places is None else [as_bytes(places), as_bytes(_words(value)[places])]
        exchange_json([[copy.entry for copy in copies], counts], group)
        data = torch.cat([torch.empty(0, dtype=torch.uint8), *parts]).to(device_of(group))
        _broadcast(data, transfer.bucket_bytes, group)

        own = [None if count is None else _checksum(copy.tensor) for copy, count in zip(copies, counts)]
        found = zip(*exchange_json(None, group)[1:])
        stale = [
            copy
            for copy, checksum, held in zip(copies, own, found)
            if checksum is None or any(each != checksum for on_rank in held for each in on_rank)
        ]
        rest = plan_messages(stale, transfer.bucket_bytes)
        exchange_json(rest, group)
        return len(data) + replace(transfer, messages=rest, weights=by_name(stale)).run()

    def _update_copy(self, name: str, value: torch.Tensor) -> torch.Tensor | None:
        """The places of the words that have changed, or None if the whole tensor is smaller than a list of them."""
        copy, places = self.copies.get(name), None
        if copy is not None and (copy.dtype, copy.shape) == (value.dtype, value.shape):
            places = _differing_places(_words(copy), _words(value))
        if copy is None or places is None:
            self.copies[name] = value.clone(memory_format=torch.contiguous_format)
        else:
            _words(copy)[places] = _words(value)[places]
        return places


def receive_changes(transfer: Transfer) -> int:
    """A receiver's side. The ranks of one engine gather each of their sharded tensors together."""
    group, targets = transfer.group, [transfer.targets(entry) for entry in transfer.entries]
    exchange_json([[weight.entry.dtype for weight in own] for own in targets], group)
    described, counts = exchange_json(None, group)[0]
    entries = [Entry(*entry) for entry in described]
    sizes = [(count or 0) * word.itemsize for entry, count in zip(entries, counts) for word in (_PLACE, _word(entry))]
    data = torch.empty(sum(sizes), dtype=torch.uint8, device=device_of(group))
    _broadcast(data, transfer.bucket_bytes, group)

    parts, checksums = data.split(sizes), []
    for entry, count, own, places, words in zip(entries, counts, targets, parts[::2], parts[1::2]):
        checksums.append([] if count is None else [_patch(weight, entry, places, words) for weight in own])
    exchange_json(checksums, group)
    rest = [[Entry(*entry) for entry in message] for message in exchange_json(None, group)[0]]
    return len(data) + replace(transfer, messages=rest).run()


def _patch(weight: Weight, entry: Entry, places: torch.Tensor, words: torch.Tensor) -> int | None:
    """Write the words whose bytes are given, and return the new checksum. It is None if the dtype is another."""
    if weight.entry.dtype != entry.dtype:
        return None
    value = weight.value().contiguous()
    if len(places):
        places, words = (each.to(value.device, copy=True) for each in (places, words))  # a copy is aligned
        with torch.inference_mode():  # the engine's model may have been made in it
            _words(value)[places.view(_PLACE)] = words.view(_word(entry))
        if weight.place is None:  # `value` is not the weight's own memory
            assign(weight.tensor, value)
    return _checksum(value)


def _word(entry: Entry) -> torch.dtype:
    return _WORDS.get(getattr(torch, entry.dtype).itemsize, torch.int64)


def _words(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's bits as a row of integers, in which -0 differs from 0, and NaN equals itself."""
    return as_bytes(tensor).view(_WORDS.get(tensor.element_size(), torch.int64))


def _differing_places(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor | None:
    if not 0 < len(new) <= torch.iinfo(_PLACE).max:
        return None
    found: list[np.ndarray] = []
    room = new.nbytes // (_PLACE.itemsize + new.element_size())
    for index, (before, after) in enumerate(zip(old.split(_BLOCK), new.split(_BLOCK))):
        found.append(np.flatnonzero(before.numpy() != after.numpy()) + index * _BLOCK)
        if (room := room - len(found[-1])) < 0:
            return None
    return torch.from_numpy(np.concatenate(found)).to(_PLACE)


def _checksum(tensor: torch.Tensor) -> int:
    """On one thread. torch's threads would spin while they wait for cores that the other side is using."""
    return zlib.crc32(as_bytes(tensor).cpu().numpy().data)


def _broadcast(data: torch.Tensor, bucket_bytes: int, group: Group) -> None:
    pieces: Sequence[torch.Tensor] = data.split(bucket_bytes) if len(data) else ()
    for work in [dist.broadcast(piece, group=group, group_src=0, async_op=True) for piece in pieces]:
        work.wait()
