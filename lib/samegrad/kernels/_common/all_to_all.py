"""An all-to-all with a backward. torch's own is deprecated in newer releases."""

from typing import Any

import torch
import torch.distributed as dist

from samegrad.kernels._common.groups import Group


class AllToAll(torch.autograd.Function):
    """Sends `sent[r]` rows to rank r, and gets `received[r]` from it.

    That only moves numbers, so the backward moves them back. Nothing is summed and nothing is scaled.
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
