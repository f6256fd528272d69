"""A model that is sharded over a mesh: reading and writing its whole tensors, and keeping the mesh's ranks in step."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from samegrad.kernels._common.exchange import exchange_json
from samegrad.kernels._common.groups import Group, is_sharded
from samegrad.kernels._common.torch_internals import own_groups, own_tensors, reshard

_MARK = "samegrad/axis of a mesh that waits"
_PATIENCE = 5.0  # seconds that a mesh's ranks get to come and set their marks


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


def mesh_of(model: nn.Module) -> Any:
    """The largest mesh over which the model's tensors are sharded, or None."""
    reshard(modules := list(model.modules()))
    tensors: list[Any] = [tensor for module in modules for _, tensor, _ in own_tensors(module)]
    return max((each.device_mesh for each in tensors if is_sharded(each)), key=lambda mesh: mesh.size(), default=None)


@contextlib.contextmanager
def meeting(mesh: Any, is_helper: bool) -> Iterator[list[Group]]:
    """Gives the process groups along the mesh's axes, and marks them in their stores until the block ends.

    A helper that has passed an unsharded model by mistake has no mesh, and the others would wait there for ever. It
    gets those of its groups that are marked, so that it can tell them.
    """
    axes = [] if mesh is None else mesh.get_all_groups()
    if is_helper and mesh is None:
        time.sleep(_PATIENCE)
        marked = [group for group in own_groups().values() if group.get_group_store().check([_MARK])]
        axes = sorted(marked, key=lambda group: group.get_group_store().get(_MARK))
    with contextlib.ExitStack() as marks:
        for index, axis in enumerate(axes):
            axis.get_group_store().set(_MARK, str(index))
            marks.callback(axis.get_group_store().delete_key, _MARK)
        yield axes


@contextlib.contextmanager
def on_mesh(axes: list[Group], kind: type[Exception] = RuntimeError) -> Iterator[list[Any]]:
    """Gives a list, which after the block holds the JSON records that all ranks of the mesh have appended to it.

    If the block raises on one rank, it raises on all: a ValueError as such, and any other error as a `kind`.
    """

    def exchange(*outcomes: tuple[str, Any]) -> tuple[tuple[str, Any], ...]:
        for axis in axes:
            outcomes = tuple(each for theirs in exchange_json(outcomes, axis) for each in theirs)
        return outcomes

    records: list[Any] = []
    try:
        yield records
    except Exception as error:
        exchange(("refused" if isinstance(error, ValueError) else "failed", str(error) or repr(error)))
        raise
    outcomes = exchange(("done", records.copy()))
    records.clear()
    for outcome, content in outcomes:
        if outcome == "refused":
            raise ValueError(content)
        if outcome == "failed":
            raise kind(f"The update failed on another rank that holds shards of this model. {content}")
        records += content
