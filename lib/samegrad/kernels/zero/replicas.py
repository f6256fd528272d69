"""Which ranks hold replicas of the tensors that ShardedAdamW is given, and which hold other parts of the model."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from samegrad.kernels._common.blocks import as_bytes
from samegrad.kernels._common.exchange import exchange, one_verdict
from samegrad.kernels._common.groups import Group, carries, device_of, is_sharded, local, rank_in, ranks_of, size_of
from samegrad.kernels._common.ownership import Owners, Ownership, stage_of


def data_parallel_group(parameters: list[torch.Tensor], group: Group) -> Group:
    """`group`, or by default the replicas of the pipeline stage that the parameters belong to, if they do."""
    if group is not None:
        return group
    staged = next((stage.model() for stage in map(stage_of, parameters) if stage), None)
    if len(set(exchange(staged is None, None))) > 1:
        raise ValueError("Only some ranks pass parameters of a pipeline. Cut it so that every rank has some.")
    return None if staged is None else staged.core.dp


def groups_across(parameters: Iterable[Any], replicas: Group) -> list[Group]:
    """The groups over which pipeline and tensor parallelism have split the model. A norm or an overflow spans them."""
    found: dict[Group, None] = {}
    for parameter in parameters:
        if (stage := stage_of(parameter)) and (staged := stage.model()):
            found[staged.core.pp] = None
        elif is_sharded(parameter):
            found |= dict.fromkeys(parameter.device_mesh.get_all_groups())
    by_ranks = {frozenset(ranks_of(group)): group for group in found if size_of(group) > 1}
    return [group for ranks, group in by_ranks.items() if len(ranks.intersection(ranks_of(replicas))) == 1]


def counts_here(own: Ownership, across: list[Group]) -> bool:
    """Of all the copies of a parameter in these groups, only one counts in a norm."""
    is_first = all(own.over(group) != "replicated" or rank_in(group) == 0 for group in across)
    return own.stage.is_first_copy if own.stage else is_first


def require_replica(name: str, tensor: torch.Tensor, owners: Owners, group: Group) -> None:
    """Raise a ValueError, on this rank, unless the ranks of `group` are meant to hold equal copies of the tensor."""
    advice = "Under tensor parallelism, pass the data-parallel group. Under FSDP, torch's AdamW shards its state too."
    (ownership := owners.of(tensor, name)).require_replicated(group, advice)
    if ownership.manager == "ignored by DDP" and size_of(group) > 1:
        raise ValueError(f"DDP ignores {name}, so it may be this rank's own. Give it to another optimizer.")
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device. Give the model its weights before you make the optimizer.")


def start_alike(tensors: Mapping[str, torch.Tensor], trained: set[str], owners: Owners, group: Group) -> set[str]:
    """Give all ranks the first rank's replicas, and return their names. Others are refused if `trained`."""
    replicas = {}
    with one_verdict(group) as call:
        for name, tensor in tensors.items():
            try:
                require_replica(name, tensor, owners, group)
            except ValueError:
                if name in trained:
                    raise
            else:
                replicas[name] = local(tensor.detach())
        call.alike(
            [list(tensors), [(name, tensor.shape, tensor.dtype, name in trained) for name, tensor in replicas.items()]],
            "The ranks of the group must hold the same parameters and buffers, in the same order, and freeze the same.",
        )
    for tensor in replicas.values() if size_of(group) > 1 else ():
        if tensor.numel() > 0 and tensor.layout == torch.strided:
            _broadcast(tensor, group)
    return set(replicas)


def _broadcast(tensor: torch.Tensor, group: Group) -> None:
    """As bytes, because the backends lack some dtypes."""
    staged = tensor.to(tensor.device if carries(group, tensor.device) else device_of(group)).contiguous()
    dist.broadcast(as_bytes(staged), group=group, group_src=0)
    if staged is not tensor and rank_in(group) != 0:
        for dimension, stride in enumerate(tensor.stride()):
            if stride == 0:  # an expanded buffer holds one value along this dimension, and takes only one
                tensor, staged = tensor.narrow(dimension, 0, 1), staged.narrow(dimension, 0, 1)
        tensor.copy_(staged)
