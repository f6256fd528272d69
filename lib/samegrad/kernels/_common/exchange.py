"""Small records between ranks, and a verdict that all ranks share.

On a GPU each exchange waits for the device, so a kernel puts all that it must ask into one:

    with one_verdict(group) as call:
        check(rows)                                           # if this raises on one rank, it raises on all
        call.alike(rows.dtype, "All ranks must pass one dtype.")
        counts = call.share(len(rows))                        # filled when the block ends
"""

import contextlib
import hashlib
import json
import os
import pickle
import traceback
import zlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from samegrad.kernels._common.groups import Group, device_of, ranks_of, size_of
from samegrad.kernels._common.torch_internals import uncompiled

Value = TypeVar("Value")

_FRAME = 512  # bytes; a record that is longer even when compressed takes a second all-gather
_HEADER = 8


class OutOfStep(ValueError):
    """Ranks met in an exchange from different places. All of `ranks` raise it there, so they need no verdict on it."""

    ranks: list[int]


def digest(value: object) -> int:
    """A number that is the same in every process for values that print alike."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest())


def exchange(value: Value, group: Group) -> list[Value]:
    """Every rank's value, sent as a pickle. To the backend all exchanges look alike, so each says where it is from."""
    if size_of(group) == 1:
        return [value]
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    place = "/".join(next(each for each in files if each not in (__file__, contextlib.__file__)).split(os.sep)[-2:])
    places, values = zip(*map(pickle.loads, _gather_bytes(pickle.dumps((place, value)), group)))
    if len(set(places)) > 1:
        causes = (f"On rank {rank}: {each}" for rank, each in enumerate(values) if isinstance(each, Exception))
        advice = f"All ranks must call the same kernels in the same order, but they are in {list(places)}."
        error = OutOfStep(next(causes, advice))
        error.ranks = ranks_of(group)
        raise error
    return list(values)


def exchange_json(value: Any, group: Group) -> list[Any]:
    """Every rank's value, sent as JSON. Use it with peers from another job, since a pickle could run their code."""
    text = json.dumps(value).encode()
    # NCCL gives no Work for a blocking call, and without one a dead peer is never reported to the caller.
    return [json.loads(each) for each in (_gather_bytes(text, group, async_op=True) if size_of(group) > 1 else [text])]


@uncompiled
def _gather_bytes(data: bytes, group: Group, async_op: bool = False) -> list[bytes]:
    def gather(own: bytes, length: int) -> list[bytes]:
        mine = torch.frombuffer(bytearray(own[:length].ljust(length)), dtype=torch.uint8).to(device_of(group))
        everyone = mine.new_empty(size_of(group), length)
        if work := dist.all_gather(list(everyone), mine, group=group, async_op=async_op):
            work.wait()
        return [row.tobytes() for row in everyone.cpu().numpy()]

    data = zlib.compress(data, 1)
    frames = gather(len(data).to_bytes(_HEADER) + data, _FRAME)
    longest = max(int.from_bytes(frame[:_HEADER]) for frame in frames)
    bodies = gather(data, longest) if _HEADER + longest > _FRAME else [frame[_HEADER:] for frame in frames]
    return [zlib.decompress(body) for body in bodies]


class Verdict:
    """What this rank tells the others. When the block has ended, the answers are judged in the order of asking."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.values: list[Any] = []
        self.judges: list[Callable[[list[Any]], object]] = []

    def judge(self, value: Value, judge: Callable[[list[Value]], object]) -> None:
        """Every rank will call `judge` with all ranks' values."""
        self.values.append(value)
        self.judges.append(judge)

    def share(self, value: Value) -> list[Value]:
        """A list that will hold each rank's value."""
        by_rank: list[Value] = []
        self.judge(value, by_rank.extend)
        return by_rank

    def alike(self, value: object, message: str, among: object = None) -> None:
        """All ranks will raise a ValueError with `message` unless the values print alike wherever `among` does."""

        def require_one(digests: list[tuple[int, int]]) -> None:
            if len(set(digests)) > len(dict(digests)):
                raise ValueError(message)

        self.judge((0 if among is None else digest(among), digest(value)), require_one)


@contextlib.contextmanager
def one_verdict(group: Group) -> Iterator[Verdict]:
    """If the block raises on one rank, it raises on all. The block must not communicate after a point where it may."""
    verdict = Verdict(group)
    try:
        yield verdict
    except Exception as error:
        if not (isinstance(error, OutOfStep) and error.ranks == ranks_of(group)):
            kind = NotImplementedError if isinstance(error, NotImplementedError) else ValueError
            with contextlib.suppress(OutOfStep):
                exchange(kind(str(error)), group)
        raise
    by_rank: list[Any] = exchange(verdict.values, group)
    for rank, values in enumerate(by_rank):
        if isinstance(values, Exception):
            raise type(values)(f"On rank {rank}: {values}")
    for judge, *values in zip(verdict.judges, *by_rank, strict=True):
        judge(values)
