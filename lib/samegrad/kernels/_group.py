"""Process-group questions that also have an answer in a single process."""

import hashlib
from typing import Any

import torch
import torch.distributed as dist

Group = Any  # a ProcessGroup, or None for the default; torch builds without distributed support lack the class


def size_of(group: Group) -> int:
    if group is None and not (dist.is_available() and dist.is_initialized()):
        return 1
    if dist.get_rank(group) < 0:
        raise ValueError(f"Rank {dist.get_rank()} is not a member of the group that it passed.")
    return dist.get_world_size(group)


def rank_in(group: Group) -> int:
    return dist.get_rank(group) if size_of(group) > 1 else 0


def exchange(numbers: list[int], group: Group) -> list[list[int]]:
    """Every rank's integers. Kernels check these, not only their own, so that all ranks raise together."""
    if size_of(group) == 1:
        return [numbers]
    on_cpu = "cpu:" in dist.get_backend_config(group)
    mine = torch.tensor(numbers, dtype=torch.int64, device="cpu" if on_cpu else torch.accelerator.current_accelerator())
    everyone = [torch.empty_like(mine) for _ in range(size_of(group))]
    dist.all_gather(everyone, mine, group=group)
    return torch.stack(everyone).tolist()


def exchange_objects(value: Any, group: Group) -> list[Any]:
    everyone = [value] * size_of(group)
    if len(everyone) > 1:
        dist.all_gather_object(everyone, value, group=group)
    return everyone


def digest(value: object) -> int:
    """A number that is the same in every process for values that print alike."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest())
