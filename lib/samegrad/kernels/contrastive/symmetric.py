"""The two-way contrastive loss in tiles, with four matrix products where two one-way losses would need six.

The first pass finds each row's and each column's log-sum-exp from the same scores. The second, in the backward, forms
the gradient of both directions at once. A column runs over the queries of all ranks, so the ranks combine their
column statistics, and never need each other's queries.
"""

from typing import Any

import torch
import torch.distributed as dist

from samegrad.kernels._common.autocast import outside_autocast
from samegrad.kernels._common.groups import Group, rank_in, size_of
from samegrad.kernels.contrastive.tiled import Tiles, exp_, refuse_second_derivative


class SymmetricCrossEntropy(torch.autograd.Function):
    """The summed losses of this rank's queries against all documents, and of its positives against all queries.

    `counts` has each rank's number of queries, and `best` is filled with each query's highest column. The operands are
    the queries, all documents and the scale. The forward and the backward are both collectives.
    """

    @staticmethod
    def forward(
        ctx: Any, counts: list[int], tile_rows: int, group: Group, best: torch.Tensor | None, *operands: torch.Tensor
    ) -> torch.Tensor:
        queries, docs, scale = operands
        step = len(docs) // sum(counts)  # from one positive to the next
        own = sum(counts[: rank_in(group)]) + torch.arange(len(queries), device=queries.device)
        targets, work = own[:, None] * step, scale.new_empty(tile_rows, len(docs))
        row_losses, positive_logits = scale.new_empty(len(queries)), scale.new_empty(len(queries))
        column_max = scale.new_full((sum(counts),), -torch.inf)  # of each positive, over the tiles so far
        column_sum = torch.zeros_like(column_max)  # of exp(logit - column_max)
        for span, logits in Tiles(operands, tile_rows):
            if best is not None:
                best[span] = logits.argmax(dim=1)
            positive_logits[span] = logits.gather(1, targets[span])[:, 0]
            row_losses[span] = -torch.log_softmax(logits, dim=1, out=work[: len(logits)]).gather(1, targets[span])[:, 0]
            positives = logits[:, ::step]
            new_max = torch.maximum(column_max, positives.amax(dim=0))
            column_sum *= (column_max - new_max).exp_()
            column_sum += exp_(positives.sub_(new_max)).sum(dim=0)
            column_max = new_max

        overall_max = _all_reduce(column_max.clone(), dist.ReduceOp.MAX, group)
        column_sum = _all_reduce(column_sum * (column_max - overall_max).exp(), dist.ReduceOp.SUM, group)
        column_losses = (overall_max[own] - positive_logits) + column_sum[own].log()
        at_targets = (-row_losses).expm1() + (-column_losses).expm1()  # each softmax minus one
        ctx.layout = counts, tile_rows, group, step
        ctx.save_for_backward(*operands, targets, at_targets[:, None], overall_max, column_sum)
        return row_losses.sum() + column_losses.sum()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_second_derivative()
        *operands, targets, at_targets, column_max, column_sum = ctx.saved_tensors
        counts, tile_rows, group, step = ctx.layout

        # A column's loss belongs to the rank that holds its document, and has the weight that its backward brings.
        weights = grad.new_zeros(len(counts))
        weights[rank_in(group)] = grad
        unit = _all_reduce(weights, dist.ReduceOp.SUM, group).abs().max().clamp(min=1e-20)  # so that half floats fit
        column_weights = torch.cat([weight.expand(count) for weight, count in zip(weights / unit, counts)]) / column_sum
        row_weight, work = grad / unit, grad.new_empty(tile_rows, len(operands[1]))

        tiles = Tiles(operands, tile_rows, ctx.needs_input_grad[-3:])
        with outside_autocast(grad):
            for span, logits in tiles:
                slope = exp_(torch.log_softmax(logits, dim=1, out=work[: len(logits)])).mul_(row_weight)
                slope[:, ::step].addcmul_(exp_(logits[:, ::step].sub_(column_max)), column_weights)
                tiles.add(span, slope.scatter_(1, targets[span], row_weight * at_targets[span]))
            return None, None, None, None, *tiles.gradients(unit)


def _all_reduce(tensor: torch.Tensor, op: Any, group: Group) -> torch.Tensor:
    if size_of(group) > 1:
        dist.all_reduce(tensor, op, group=group)
    return tensor
