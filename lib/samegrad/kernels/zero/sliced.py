"""Scatter and gather for large CPU tensors, through a group that may carry only the device's tensors.

NCCL cannot send from the host, and the tensors may not fit on the GPU. So they pass, a slice at a time, through one
staging buffer there, and no second group is needed.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from samegrad.kernels._common.blocks import blocks
from samegrad.kernels._common.exchange import one_verdict
from samegrad.kernels._common.groups import Group, device_of, group_rank, rank_in, size_of

SLICE_BYTES = 16 << 20


def sliced_gather(
    tensor: torch.Tensor,
    gather_list: Sequence[torch.Tensor] | None = None,
    dst: int = 0,
    group: Group = None,
    *,
    slice_bytes: int = SLICE_BYTES,
) -> None:
    """As `dist.gather`, but the tensors may lie on any device, and travel `slice_bytes` at a time.

    `dst` is a global rank. Only it passes a `gather_list`, with one tensor of `tensor`'s shape and dtype for each rank
    of `group`. Raises a ValueError on all ranks if the arguments do not fit, or differ between the ranks.
    """
    _move(tensor, gather_list, dst, group, slice_bytes, to_root=True)


def sliced_scatter(
    tensor: torch.Tensor,
    scatter_list: Sequence[torch.Tensor] | None = None,
    src: int = 0,
    group: Group = None,
    *,
    slice_bytes: int = SLICE_BYTES,
) -> None:
    """The reverse of `sliced_gather`, as `dist.scatter` is of `dist.gather`. Only `src` passes a `scatter_list`."""
    _move(tensor, scatter_list, src, group, slice_bytes, to_root=False)


@torch.no_grad()
def _move(
    own: torch.Tensor, parts: Sequence[torch.Tensor] | None, root: int, group: Group, slice_bytes: int, to_root: bool
) -> None:
    """Move `own` to this rank's entry in the root's `parts`, or the other way."""
    rank, parts = rank_in(group), list(parts) if parts is not None else []
    with one_verdict(group) as call:
        root = group_rank(root, group)
        if not isinstance(slice_bytes, int) or slice_bytes < own.element_size():
            raise ValueError(f"slice_bytes must be a whole number that holds at least one element, not {slice_bytes}.")
        if len(parts) != (expected := size_of(group) if rank == root else 0):
            raise ValueError(f"Only the root passes a tensor for each rank: expected {expected}, got {len(parts)}.")
        for part in parts:
            if (part.shape, part.dtype) != (own.shape, own.dtype):
                found = f"{part.dtype} {list(part.shape)}"
                raise ValueError(f"The list must hold {own.dtype} {list(own.shape)}, like the tensor, not {found}.")
        call.alike(
            (own.shape, own.dtype, root, slice_bytes, to_root),
            "All ranks must make the same call, with the same shape, dtype, root and slice_bytes.",
        )

    transfers = dict(enumerate(parts)) if rank == root else {root: own}
    if rank == root:
        source, destination = (own, transfers.pop(root)) if to_root else (transfers.pop(root), own)
        destination.copy_(source)

    limit = slice_bytes // own.element_size()
    staging = torch.empty(min(limit, own.numel()), dtype=own.dtype, device=device_of(group))
    for peer, tensor in transfers.items():
        for block in blocks(tensor, limit):
            window = staging[: block.numel()]
            if (rank == root) == to_root:  # this rank receives
                dist.recv(window.view(torch.uint8), group=group, group_src=peer)
                block.copy_(window.view(block.shape))
            else:
                window.view(block.shape).copy_(block)
                dist.send(window.view(torch.uint8), group=group, group_dst=peer)
