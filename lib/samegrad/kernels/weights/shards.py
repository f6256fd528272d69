"""Reading and writing whole tensors that may be DTensors."""

import math
from typing import Any

import torch
import torch.distributed as dist

from samegrad.kernels._common.groups import is_sharded


def gather(tensor: Any) -> torch.Tensor:
    """All of a tensor, detached. For a DTensor this is a collective over its mesh.

    `full_tensor()` uses a coalesced all-gather, which gloo lacks for CUDA tensors, so it fails where ranks share a
    card. Ordinary shards are therefore gathered with the plain all-gather, which every backend has.
    """
    tensor = tensor.detach()
    if not is_sharded(tensor):
        return tensor
    from torch.distributed.tensor import Replicate, Shard

    if any(type(placement) not in (Shard, Replicate) for placement in tensor.placements):
        return tensor.full_tensor()

    # The mesh's axes cut the tensor one after another, as torch.chunk does. Note each cut, and then undo them.
    mesh, shape, cuts = tensor.device_mesh, list(tensor.shape), []
    for axis, placement in enumerate(tensor.placements):
        if placement.is_shard() and mesh.size(axis) > 1:
            length = shape[placement.dim]
            chunk = math.ceil(length / mesh.size(axis))
            cuts.append((mesh.get_group(axis), placement.dim, length, chunk))
            shape[placement.dim] = min(chunk, max(0, length - chunk * mesh.get_local_rank(axis)))
    part = tensor.to_local().to(mesh.device_type).reshape(shape)  # FSDP2 may have offloaded it to the CPU
    for group, dim, length, chunk in reversed(cuts):
        shape = list(part.shape)
        shape[dim] = chunk
        padded = part.new_zeros(shape)
        padded.narrow(dim, 0, part.shape[dim]).copy_(part)
        parts = [torch.empty_like(padded) for _ in range(group.size())]
        dist.all_gather(parts, padded, group=group)
        part = torch.cat(parts, dim).narrow(dim, 0, length)
    return part


def has_replicas(tensor: Any) -> bool:
    return not is_sharded(tensor) or any(placement.is_replicate() for placement in tensor.placements)


def assign(target: Any, value: torch.Tensor) -> None:
    """Write `value` into `target` in place. A DTensor takes its own part of it, without communication."""
    if is_sharded(target):
        from torch.distributed.tensor import distribute_tensor

        value = value.detach().to(target.device, target.dtype)
        value = distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None)
    with torch.inference_mode() if target.is_inference() else torch.no_grad():
        target.copy_(value)
