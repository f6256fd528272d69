"""Named loss-scaling conventions. Each assumes that gradients are then *averaged* over ranks, as DDP and FSDP2 do."""

from typing import Any

import torch
import torch.distributed as dist

from samegrad.kernels._common.groups import Group, device_of, size_of
from samegrad.kernels._common.torch_internals import uncompiled


def global_mean(mean_loss: torch.Tensor, rows: int, group: Group = None) -> torch.Tensor:
    """Weight the mean over this rank's `rows` so that the gradient is that of the mean over all ranks' rows.

    With equal row counts this changes nothing. A rank without rows contributes zero, though its own mean is NaN.
    It is a collective, and raises a ValueError on every rank if any rank's `rows` is not a whole number of at least 0.
    """
    share = share_of_one(rows, group)
    return mean_loss * (rows * share) if rows else mean_loss.nan_to_num() * 0


def sum_over_ranks(loss: torch.Tensor, group: Group = None) -> torch.Tensor:
    """`loss * W`: the gradient of the *sum* of the ranks' losses, which is W times that of their mean."""
    return loss * size_of(group)


def token_weighted(summed_loss: torch.Tensor, tokens: int | torch.Tensor, group: Group = None) -> torch.Tensor:
    """Divide a loss that is *summed* over tokens once, by the token count of all ranks.

    `tokens` is this rank's count for the whole optimizer step: with microbatches, pass the same total for each.
    Each call is a collective, so where ranks have different numbers of microbatches, call it once on a tensor
    of one and multiply by the result. It raises a ValueError on every rank if any rank's `tokens` is not a whole
    number of at least 0.
    """
    return summed_loss * share_of_one(tokens, group)


@uncompiled
def share_of_one(count: int | torch.Tensor, group: Group) -> float:
    """The weight of one item: 1 / the global count, times the world size that the average will divide by."""
    counts = torch.full((size_of(group), 1), as_count(count), device=device_of(group))
    if len(counts) > 1:
        dist.all_gather(list(counts), counts[0].clone(), group=group)
    return share_among(counts.flatten().tolist())


def as_count(count: Any) -> int:
    """It is -1 for what is no count, so that `share_among` raises on all ranks."""
    try:
        number = float(count)
    except (TypeError, ValueError, RuntimeError):  # such as a mask in place of its sum
        return -1
    return int(number) if number >= 0 and number.is_integer() else -1


def share_among(counts: list[int]) -> float:
    if min(counts) < 0:
        raise ValueError(f"A count must be a whole number of at least 0, and that of rank {counts.index(-1)} is not.")
    return len(counts) / max(sum(counts), 1)
