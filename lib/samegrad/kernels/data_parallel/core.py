"""The average of gradients over replicas: small tensors share a bucket, and each bucket is one all-reduce."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from samegrad.kernels._common.blocks import blocks
from samegrad.kernels._common.exchange import exchange
from samegrad.kernels._common.groups import Group, all_reduce, is_sharded, local, size_of
from samegrad.kernels._common.torch_internals import fsdp2_parameters

BUCKET_BYTES = 25 << 20
# What a rank has for a parameter. The largest value on any rank says what all will have.
_NO_GRADIENT, _SPARSE, _DENSE = range(3)


def kinds_of(trainable: Sequence[torch.Tensor]) -> list[int]:
    return [_NO_GRADIENT if each.grad is None else _SPARSE if each.grad.is_sparse else _DENSE for each in trainable]


@torch.no_grad()
def reduce_gradients(
    trainable: Sequence[torch.Tensor],
    group: Group,
    op: str = "mean",
    bucket_bytes: int = BUCKET_BYTES,
    kinds_by_rank: Sequence[list[int]] = (),
) -> None:
    """`all_reduce_gradients` without its checks. A caller that has each rank's `kinds_of` saves an exchange."""
    if size_of(group) == 1 or not trainable:
        return

    kinds = dict(zip(trainable, map(max, zip(*kinds_by_rank or exchange(kinds_of(trainable), group)))))
    used = [parameter for parameter in trainable if kinds[parameter] != _NO_GRADIENT]
    gradients = [dense_local_gradient(parameter) for parameter in used]
    for bucket in buckets_of(gradients, bucket_bytes):
        flat = torch.cat([gradient.reshape(-1) for gradient in bucket]) if len(bucket) > 1 else bucket[0].reshape(-1)
        if op == "mean":
            flat /= size_of(group)  # first, so that half precision does not overflow
        dist.all_reduce(flat, group=group)
        for gradient, part in zip(bucket, flat.split([gradient.numel() for gradient in bucket])):
            gradient.copy_(part.view(gradient.shape))
    for parameter, gradient in zip(used, gradients):
        if kinds[parameter] == _SPARSE:
            parameter.grad = gradient.to_sparse(1)


def dense_local_gradient(parameter: Any) -> torch.Tensor:
    """Give the parameter a dense gradient that is laid out as it is itself, and return this rank's part of it."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter, dtype=parameter.grad_dtype)
    elif is_sharded(parameter):
        if parameter.grad.placements != parameter.placements:
            parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
    else:
        parameter.grad = parameter.grad.to_dense()
    return local(parameter.grad)


def buckets_of(tensors: Sequence[torch.Tensor], limit: int) -> Iterator[list[torch.Tensor]]:
    """Runs of one dtype and device, in the order in which they fill. Each has at most `limit` bytes, or one tensor."""
    filling: dict[object, list[torch.Tensor]] = {}
    sizes: Counter[object] = Counter()
    for tensor in tensors:
        kind = tensor.dtype, tensor.device
        if kind in filling and sizes[kind] + tensor.nbytes > limit:
            yield filling.pop(kind)
            sizes[kind] = 0
        filling.setdefault(kind, []).append(tensor)
        sizes[kind] += tensor.nbytes
    yield from filling.values()


def give_zeros_to_partly_used(model: nn.Module, used: Container[torch.Tensor], group: Group) -> None:
    """Give a gradient of zeros to each parameter that another rank has `used`, and this rank has not.

    FSDP2 reduces whichever gradients a rank has, laid end to end. Ranks that have different ones would wait for
    one another, or add up unrelated gradients. Call this on all ranks, between a forward and its backward.
    """
    gathered = [each.gathered for module in model.modules() for each in fsdp2_parameters(module)]
    if not gathered or size_of(group) == 1:
        return
    used_on_ranks = zip(*exchange([parameter in used for parameter in gathered], group))
    for parameter, used_on in zip(gathered, used_on_ranks):
        if any(used_on) and parameter is not None and parameter not in used and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter, dtype=parameter.grad_dtype)


@torch.no_grad()
def total_norm(copies: Mapping[Any, int], device: torch.device | None) -> torch.Tensor:
    """The L2 norm of all ranks' gradients. Each number of a parameter has `copies`, of which each adds its share."""
    squares = torch.zeros((), dtype=torch.float64, device=device)
    for parameter in (each for each in copies if each.grad is not None):
        values = parameter.grad.coalesce().values() if parameter.grad.is_sparse else local(parameter.grad)
        for block in blocks(values, 1 << 22):  # a long sum needs float64, and a whole gradient may not fit in that
            norm = torch.linalg.vector_norm(block, dtype=torch.promote_types(block.dtype, torch.float64))
            squares += norm.square() / copies[parameter]
    return all_reduce(squares, None).sqrt()
