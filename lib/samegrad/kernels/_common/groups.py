"""Questions to a process group, and collectives on it, that also have an answer in a single process."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist

from samegrad.kernels._common.torch_internals import device_types_of

Group = Any  # a ProcessGroup, or None for the default; torch builds without distributed support lack the class


def size_of(group: Group) -> int:
    """The number of ranks in the group, which is 1 where no process group has been initialised."""
    if group is None and not (dist.is_available() and dist.is_initialized()):
        return 1
    if group is not None and not isinstance(group, dist.ProcessGroup):
        if group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(f"Rank {dist.get_rank()} is not a member of the group that it passed.")
        raise TypeError(f"group must be a process group or None, not a {type(group).__name__}.")
    return int(dist.get_world_size() if group is None else group.size())


def rank_in(group: Group) -> int:
    """This process's place in the group. It also works for a group that reaches beyond this process's world."""
    return 0 if size_of(group) == 1 else dist.get_rank() if group is None else int(group.rank())


def ranks_of(group: Group) -> list[int]:
    """The global ranks of the group's members. A group that reaches beyond this world has only its own numbering."""
    members = list(range(size_of(group)))
    if group is not None:
        with contextlib.suppress(KeyError, ValueError):
            members = dist.get_process_group_ranks(group)
    return members


def group_rank(rank: int, group: Group) -> int:
    """A global rank's place in the group."""
    members = ranks_of(group)
    if rank not in members:
        raise ValueError(f"Rank {rank!r} is not in the group, whose ranks are {members}.")
    return members.index(rank)


def carries(group: Group, device: torch.device) -> bool:
    """Whether the group has a backend for tensors on this device."""
    if size_of(group) == 1:
        return True
    group = group or dist.group.WORLD
    return torch.device(device.type) in device_types_of(group)


def device_of(group: Group) -> torch.device:
    """Where the group wants its tensors: on the CPU, if it can take them there."""
    if carries(group, torch.device("cpu")):
        return torch.device("cpu")
    return torch.device(torch.accelerator.current_accelerator() or "cpu")


def is_sharded(tensor: object) -> bool:
    """Whether the tensor is a DTensor. Other tensors can be shards too: `ownership` knows which."""
    return hasattr(tensor, "placements")


def local(tensor: Any) -> torch.Tensor:
    """This rank's part of a DTensor, or a plain tensor itself."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def all_reduce(tensor: torch.Tensor, group: Group, **options: Any) -> torch.Tensor:
    """In place."""
    if size_of(group) > 1:
        dist.all_reduce(tensor, group=group, **options)
    return tensor


class AllToAll(torch.autograd.Function):
    """Sends `sent[r]` rows to rank r, and gets `received[r]` from it.

    That only moves numbers, so the backward moves them back. torch's own is deprecated in newer releases.
    """

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, sent: list[int], received: list[int], group: Group) -> torch.Tensor:
        ctx.way_back = received, sent, group
        incoming = rows.new_empty((sum(received), *rows.shape[1:]))
        dist.all_to_all_single(incoming, rows.contiguous(), received, sent, group=group)
        return incoming

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return AllToAll.apply(grad, *ctx.way_back), None, None, None
