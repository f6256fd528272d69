"""An all-gather that gradients flow through."""

from typing import Any

import torch
import torch.distributed as dist

from samegrad.kernels._common.exchange import Verdict, digest, one_verdict
from samegrad.kernels._common.groups import Group, is_sharded, rank_in, size_of


def gather_with_grad(tensor: torch.Tensor, group: Group = None) -> torch.Tensor:
    """The rows of all ranks, in rank order.

    Every rank goes on to use this rank's rows, so their gradient is the sum of what each rank finds. The backward
    is therefore a collective too, and every rank must run it.

    Args:
        tensor: This rank's rows, `[rows, ...]`. Row counts may differ or be zero, and a scalar counts as one row.
        group: The ranks to gather from.

    Raises:
        ValueError: On every rank, if the ranks' tensors differ in dtype or in more than their number of rows, or one
            is a DTensor.
    """
    if size_of(group) == 1:
        return tensor.unsqueeze(0) if tensor.ndim == 0 else tensor
    with one_verdict(group) as call:
        require_plain_tensors(tensor)
        rows = tensor.unsqueeze(0) if tensor.ndim == 0 else tensor
        counts = call.share(len(rows))
        (learns,) = expect_alike(call, (rows.shape[1:], rows.dtype), f"{rows.dtype} {list(rows.shape)}", rows)
    return gather_rows(joining_backward(rows, learns), counts, group)


def require_plain_tensors(*values: object) -> None:
    for value in values:
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"Expected a tensor of rows, not a {type(value).__name__}. A rank may pass an empty one.")
        if is_sharded(value):
            raise ValueError("Each rank must pass its own rows as a plain tensor. Call to_local() on a DTensor first.")


def expect_alike(call: Verdict, kind: object, description: str, *values: object) -> list[list[bool]]:
    """The ranks must agree on `kind`, and on running a backward. Returns which ranks want each value's gradient."""
    is_on = torch.is_grad_enabled()
    wants = [call.share(is_on and isinstance(value, torch.Tensor) and value.requires_grad) for value in values]

    def judge(by_rank: list[tuple[bool, int, str]]) -> None:
        modes, kinds, passed = zip(*by_rank)
        if any(map(any, wants)) and not all(modes):
            raise ValueError(f"Rank {modes.index(False)} has grad mode off, so the others would wait for its backward.")
        if len(set(kinds)) > 1:
            raise ValueError(f"Ranks may differ only in their number of rows, but they pass: {'; '.join(passed)}.")

    call.judge((is_on, digest(kind), description), judge)
    return wants


def joining_backward(rows: torch.Tensor, wanted_on_ranks: list[bool]) -> torch.Tensor:
    """A rank with nothing to learn must still join the collectives of the other ranks' backward."""
    return rows.detach().requires_grad_() if any(wanted_on_ranks) and not rows.requires_grad else rows


def gather_rows(rows: torch.Tensor, counts: list[int], group: Group) -> torch.Tensor:
    """`gather_with_grad` for a caller that has checked all ranks' shapes. It does not wait for the device."""
    return rows if len(counts) == 1 else _Gather.apply(rows, counts, group)


def _pad(rows: torch.Tensor, length: int) -> torch.Tensor:
    if len(rows) == length:
        return rows.contiguous()
    return torch.cat([rows, rows.new_zeros(length - len(rows), *rows.shape[1:])]).contiguous()


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, counts: list[int], group: Group) -> torch.Tensor:
        ctx.counts, ctx.group = counts, group
        mine = _pad(rows, max(counts))  # backends want equal sizes
        parts = [torch.empty_like(mine) for _ in counts]
        if mine.numel():
            dist.all_gather(parts, mine, group=group)
        return torch.cat([part[:count] for part, count in zip(parts, counts)])

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _SumAndScatter.apply(grad, ctx.counts, ctx.group), None, None


class _SumAndScatter(torch.autograd.Function):
    """The gather's transpose. Each is the other's backward, so higher derivatives work too."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, counts: list[int], group: Group) -> torch.Tensor:
        ctx.counts, ctx.group = counts, group
        parts = [_pad(part, max(counts)) for part in rows.split(counts)]
        mine = torch.empty_like(parts[0])
        if mine.numel():
            dist.reduce_scatter(mine, parts, group=group)
        return mine[: counts[rank_in(group)]]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _Gather.apply(grad, ctx.counts, ctx.group), None, None
