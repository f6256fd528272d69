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
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from samegrad.kernels._common.groups import Group, ranks_of, size_of
from samegrad.kernels._common.wire import Announced, gather_bytes, join

Value = TypeVar("Value")

_KEEP_THEIR_KIND = (NotImplementedError, torch.OutOfMemoryError)  # any other error reaches the others as a ValueError
# Ranks that meet from different places all raise there. The error lists them, since they need no verdict on it.
_RAISED_ON = "samegrad_raised_on"
_FEWER_COLLECTIVES = "It has made fewer collectives than the others. Does the model skip a sharded layer there?"


def digest(value: object) -> int:
    """A number that is the same in every process for values that print alike."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest())


def exchange(value: Any, group: Group) -> list[Any]:
    """Every rank's value, sent as a pickle. To the backend all exchanges look alike, so each says where it is from."""
    if size_of(group) == 1:
        return [value]
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    place = "/".join(next(each for each in files if each not in (__file__, contextlib.__file__)).split(os.sep)[-2:])
    joined = 0
    while (values := _ask(place, joined, value, group)) is None:  # the others have computed with this rank's zeros
        joined, value = joined + 1, value if isinstance(value, Exception) else ValueError(_FEWER_COLLECTIVES)
    return values


def _ask(place: str, joined: int, value: Any, group: Group) -> list[Any] | None:
    """None if some ranks were not there yet, and this one has joined one more of their collectives."""
    try:
        places, counts, values = zip(*map(pickle.loads, gather_bytes(pickle.dumps((place, joined, value)), group)))
    except Announced as announced:
        join(announced, lambda outer: _ask(place, joined + 1, value, outer))
        return None
    if len(set(places)) > 1 or any(counts):
        earliest = [each if count == max(counts) else None for count, each in zip(counts, values)]
        advice = f"All ranks must call the same kernels in the same order, but they are in {list(places)}."
        error = _first_error(earliest) or ValueError(advice)
        setattr(error, _RAISED_ON, ranks_of(group))
        raise error
    return list(values)


def _first_error(values: Sequence[object]) -> Exception | None:
    errors = (type(each)(f"On rank {rank}: {each}") for rank, each in enumerate(values) if isinstance(each, Exception))
    return next(errors, None)


def exchange_json(value: Any, group: Group) -> list[Any]:
    """Every rank's value, sent as JSON. Use it with peers from another job, since a pickle could run their code."""
    text = json.dumps(value).encode()
    # NCCL gives no Work for a blocking call, and without one a dead peer is never reported to the caller.
    return [json.loads(each) for each in (gather_bytes(text, group, async_op=True) if size_of(group) > 1 else [text])]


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
    """If the block raises on one rank, it raises on all. A collective after a point where it may must be announced."""
    verdict = Verdict(group)
    try:
        yield verdict
    except Exception as error:
        if isinstance(error, torch.OutOfMemoryError):
            traceback.clear_frames(error.__traceback__)  # the exchange needs some memory
        if not set(ranks_of(group)).issubset(getattr(error, _RAISED_ON, ())):
            kind = next((each for each in _KEEP_THEIR_KIND if isinstance(error, each)), ValueError)
            exchange(kind(str(error)), group)
        raise
    by_rank: list[Any] = exchange(verdict.values, group)
    if failure := _first_error(by_rank):
        raise failure
    for judge, *values in zip(verdict.judges, *by_rank, strict=True):
        judge(values)
