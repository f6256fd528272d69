"""The frames in which small records travel, and the announcements that let a rank which has failed keep in step.

Under FSDP or sequence parallelism, a forward is a series of collectives. A rank that raises halfway would leave the
others waiting in the next, and cannot know which that is. So inside `announcing`, each collective is described in a
frame that goes ahead of it. The ranks do not read these frames, which would be a wait for the device. But a rank that
has gone on to its verdict finds them there. It joins that collective with zeros, and asks for the verdict again.
"""

import contextlib
import functools
import io
import pickle
import pkgutil
import threading
import traceback
import zlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

from samegrad.kernels._common.groups import Group, device_of, ranks_of, size_of
from samegrad.kernels._common.torch_internals import group_named, is_in_backward, pytree, uncompiled

_FRAME, _HEADER = 512, 8  # bytes; the header has a record's length, or 0 for an announcement
_COLLECTIVES = "all_gather all_gather_into_tensor all_gather_single all_reduce all_to_all_single reduce_scatter"
_COLLECTIVES += " barrier broadcast reduce reduce_scatter_single reduce_scatter_tensor"
_WRAPPERS = ("torch.distributed.fsdp.", "torch.nn.modules.")  # FSDP and SyncBatchNorm, whose subgroups all keep in step
_listening: dict[Group, list[Any]] = {}  # the groups that hear announcements, outermost first, with those under way


class Announced(RuntimeError):
    """Its arguments are the announcements that some ranks have sent in place of a record."""


@uncompiled
def gather_bytes(data: bytes, group: Group, async_op: bool = False) -> list[bytes]:
    """Every rank's data. One that does not fit a frame, even when compressed, takes a second all-gather."""

    def gather(own: bytes, length: int) -> list[bytes]:
        everyone, work = _start_gather(own, length, group, async_op)
        if work:
            work.wait()
        return [row.tobytes() for row in everyone.cpu().numpy()]

    _warn_inner_groups(group)
    data = zlib.compress(data, 1)
    frames = gather(len(data).to_bytes(_HEADER) + data, _FRAME)
    lengths, bodies = [int.from_bytes(frame[:_HEADER]) for frame in frames], [frame[_HEADER:] for frame in frames]
    if 0 in lengths:
        raise Announced(*(body for body, length in zip(bodies, lengths) if length == 0))
    return list(map(zlib.decompress, gather(data, max(lengths)) if _HEADER + max(lengths) > _FRAME else bodies))


def _start_gather(own: bytes, length: int, group: Group, async_op: bool) -> tuple[torch.Tensor, Any]:
    mine = torch.frombuffer(bytearray(own[:length].ljust(length)), dtype=torch.uint8)
    everyone = mine.new_empty(size_of(group), length, device=device_of(group))
    all_gather = dist.distributed_c10d.all_gather  # under this name it is never announced
    return everyone, all_gather(list(everyone), mine.to(everyone.device, non_blocking=True), group, async_op)


@contextlib.contextmanager
def announcing(group: Group) -> Iterator[None]:
    """All ranks of the group must go to a verdict after the block.

    Only collectives that all of them are sure to make are announced, and so not a script's own on a subgroup. Inside
    another such block, `group` must be a part of that one's. Its own collectives are announced to it alone.
    """
    with contextlib.ExitStack() as stack:
        if size_of(group) > 1 and (group := group or dist.group.WORLD) not in _listening:
            for name in () if _listening else vars(dist).keys() & _COLLECTIVES.split():
                wrapper = _announced(name, getattr(dist, name), threading.current_thread())
                stack.enter_context(patch.object(dist, name, wrapper))
            stack.enter_context(patch.dict(_listening, {group: []}))
            stack.callback(_wait_for, _listening[group])
        yield


@functools.lru_cache  # compiled code would be compiled again for another function
def _announced(name: str, original: Callable[..., Any], thread: threading.Thread) -> Callable[..., Any]:
    def collective(*args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values())
        is_member = dist.GroupMember.NON_GROUP_MEMBER not in (each for each in values if isinstance(each, int))
        is_ours = threading.current_thread() is thread or is_in_backward()  # another thread may save a checkpoint
        if _listening and is_member and is_ours:
            group = next(filter(_is_group, values), dist.group.WORLD)
            listener = group if group in _listening else next(iter(_listening))
            if group is listener or _is_called_by_wrapper() or set(ranks_of(listener)) <= set(ranks_of(group)):
                announce(listener, f"torch.distributed:{name}", args, kwargs)
        return original(*args, **kwargs)

    return uncompiled(collective)


def _is_called_by_wrapper() -> bool:
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return next(each for each in callers if not each.startswith((__package__, "torch._"))).startswith(_WRAPPERS)


def is_listening(group: Group) -> bool:
    return (group or dist.group.WORLD) in _listening


def announce(group: Group, function: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Tell the group, if it listens, of a call. The function is given as "module:name"."""
    if (group := group or dist.group.WORLD) in _listening:
        _warn_inner_groups(group)
        _Describer(description := io.BytesIO()).dump((function, args, kwargs))
        _wait_for(_listening[group])
        frame = bytes(_HEADER) + zlib.compress(description.getvalue(), 1)
        _listening[group].append(_start_gather(frame, _FRAME, group, async_op=True)[1])


def _warn_inner_groups(group: Group) -> None:
    """A rank that has failed listens to the innermost group, so it must be told of a frame on an outer one."""
    *outer, innermost = _listening or [None]
    if (group := group or dist.group.WORLD) in outer:
        announce(innermost, "", (group,), {})


def join(announced: Announced, answer: Callable[[Group], object]) -> None:
    """Take part in whichever of the calls is on a group of this rank's. For a frame, that is to `answer` it."""
    for description in announced.args:
        try:
            function, args, kwargs = pickle.loads(zlib.decompress(description))
        except KeyError:
            continue
        with patch.dict(_listening, clear=True):
            result = (pkgutil.resolve_name(function) if function else answer)(*args, **kwargs)
        return _wait_for([each for each in pytree.tree_leaves(result) if isinstance(each, dist.Work)])


def _wait_for(works: list[Any]) -> None:
    while works:
        works.pop().wait()


def _is_group(value: object) -> bool:
    return isinstance(value, dist.ProcessGroup)


class _Describer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return functools.partial(torch.zeros, dtype=value.dtype, device=value.device.type), (list(value.shape),)
        return (group_named, (value.group_name,)) if _is_group(value) else NotImplemented
