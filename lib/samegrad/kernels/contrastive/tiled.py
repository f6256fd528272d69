"""Cross-entropy over a matrix of dot products that is never held whole, in one direction or in both.

Both directions take four matrix products, where two one-way losses would need six. The first pass finds each row's and
each column's log-sum-exp from the same scores. The second, in the backward, forms both gradients at once. A column runs
over the queries of all ranks, so the ranks combine their column statistics, and never need each other's queries.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from samegrad.kernels._common.autocast import as_autocast_would, outside_autocast
from samegrad.kernels._common.groups import Group, all_reduce, rank_in

_CPU_TILE_ELEMENTS = 1 << 22
_ACCELERATOR_TILE_ELEMENTS = 1 << 26  # an accelerator needs larger tiles to stay busy
_LEAST_ROWS = 128  # fewer make the matrix products slow


def default_tile_rows(columns: torch.Tensor) -> int:
    elements = _CPU_TILE_ELEMENTS if columns.device.type == "cpu" else _ACCELERATOR_TILE_ELEMENTS
    return max(elements // len(columns), _LEAST_ROWS)


def operands(rows: torch.Tensor, columns: torch.Tensor, scale: float | torch.Tensor) -> list[torch.Tensor]:
    """The matrices as autocast would multiply them, and the scale in the dtype of the logits: at least float32."""
    rows, columns = as_autocast_would(rows), as_autocast_would(columns)
    precise = torch.promote_types(rows.dtype, torch.float32)
    if isinstance(scale, torch.Tensor):
        return [rows, columns, scale.reshape(()).to(rows.device, precise)]
    return [rows, columns, rows.new_full((), scale, dtype=precise)]  # filled in on the device: a copy would wait for it


class Tiles:
    """The logits `scale * rows @ columns.T`, a tile of rows at a time, and the gradients of the operands that `learn`.

    A tile's *slope* is the loss's derivative with respect to its logits.
    """

    def __init__(self, operands: Sequence[torch.Tensor], tile_rows: int, learn: Sequence[bool] = (False,) * 3) -> None:
        self._rows, self._columns, self._scale = rows, columns, scale = operands
        self._tile_rows = tile_rows
        self._for_rows, for_columns, self._for_scale = learn
        self._row_grads = torch.empty_like(rows, dtype=scale.dtype) if self._for_rows or self._for_scale else None
        self._column_grads = scale.new_zeros(columns.shape) if for_columns else None
        self._boost = 1024 if rows.dtype == torch.float16 else 1  # keeps small slopes from underflowing

    def __iter__(self) -> Iterator[tuple[slice, torch.Tensor]]:
        """Each tile's rows, and its logits, which the caller may overwrite."""
        buffer = self._rows.new_empty(self._tile_rows, len(self._columns))
        for start in range(0, len(self._rows), self._tile_rows):
            span = slice(start, start + self._tile_rows)
            tile, scale = self._rows[span], self._scale
            if tile.dtype == scale.dtype:  # in full precision the scale goes on the small factor, which saves a sweep
                yield span, torch.mm(tile * scale, self._columns.T, out=buffer[: len(tile)])
            else:
                yield span, torch.mm(tile, self._columns.T, out=buffer[: len(tile)]).to(scale.dtype).mul_(scale)

    def add(self, span: slice, slope: torch.Tensor) -> None:
        """Add one tile's part of the gradients. Autocast must be off."""
        slope = (slope if self._boost == 1 else slope.mul_(self._boost)).to(self._rows.dtype)
        if self._row_grads is not None:
            self._row_grads[span] = slope @ self._columns
        if self._column_grads is not None and slope.dtype == self._scale.dtype:
            self._column_grads.addmm_(slope.T, self._rows[span])
        elif self._column_grads is not None:
            self._column_grads += slope.T @ self._rows[span]

    def gradients(self, weight: float | torch.Tensor = 1) -> list[torch.Tensor | None]:
        """`weight` times the gradients of the rows, the columns and the scale, once all slopes have been added."""
        weight, scale_grad = weight / self._boost, None
        if self._for_scale and self._row_grads is not None:
            scale_grad = torch.linalg.vecdot(self._row_grads, self._rows.to(self._scale.dtype)).sum() * weight
        matrices = self._row_grads if self._for_rows else None, self._column_grads
        return [*(None if each is None else each.mul_(weight * self._scale) for each in matrices), scale_grad]


def exp_(exponents: torch.Tensor) -> torch.Tensor:
    """In place, and with a floor: lower exponents give subnormal numbers, which CPUs multiply slowly."""
    return exponents.clamp_(min=-600 if exponents.dtype == torch.float64 else -60).exp_()


def refuse_second_derivative() -> None:
    """Call it in a backward, where grad mode is on only under `create_graph=True`."""
    if torch.is_grad_enabled():
        raise RuntimeError("The tiled loss has no second derivative. Pass tile_rows=len(queries) for the dense one.")


def cross_entropy(
    operands: list[torch.Tensor], targets: torch.Tensor, tile_rows: int, best: torch.Tensor | None
) -> torch.Tensor:
    """The summed cross-entropy of `scale * rows @ columns.T`. `best` is filled with each row's highest column."""
    learn = [torch.is_grad_enabled() and each.requires_grad for each in operands]
    with outside_autocast(operands[0]):
        return _Tiled.apply(Tiles(operands, tile_rows, learn), targets, best, *operands)


class _Tiled(torch.autograd.Function):
    """A row's softmax needs only that row. So each tile's gradient is formed while the tile is at hand, and the
    backward only multiplies by what comes from above: the same three matrix products as the dense loss."""

    @staticmethod
    def forward(ctx: Any, tiles: Tiles, targets: torch.Tensor, best: torch.Tensor | None, *operands: Any) -> Any:
        losses = operands[2].new_empty(len(targets))
        for span, logits in tiles:
            if best is not None:
                best[span] = logits.argmax(dim=1)
            target = targets[span, None]
            torch.log_softmax(logits, dim=1, out=logits)
            losses[span] = -logits.gather(1, target)[:, 0]
            tiles.add(span, exp_(logits).scatter_(1, target, (-losses[span, None]).expm1()))  # the softmax minus one
        ctx.save_for_backward(*tiles.gradients())
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_second_derivative()
        return None, None, None, *(None if each is None else each * grad for each in ctx.saved_tensors)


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

        overall_max = all_reduce(column_max.clone(), group, op=dist.ReduceOp.MAX)
        column_sum = all_reduce(column_sum * (column_max - overall_max).exp(), group)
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
        unit = all_reduce(weights, group).abs().max().clamp(min=1e-20)  # so that half floats fit
        column_weights = torch.cat([weight.expand(count) for weight, count in zip(weights / unit, counts)]) / column_sum
        row_weight, work = grad / unit, grad.new_empty(tile_rows, len(operands[1]))

        tiles = Tiles(operands, tile_rows, ctx.needs_input_grad[-3:])
        with outside_autocast(grad):
            for span, logits in tiles:
                slope = exp_(torch.log_softmax(logits, dim=1, out=work[: len(logits)])).mul_(row_weight)
                slope[:, ::step].addcmul_(exp_(logits[:, ::step].sub_(column_max)), column_weights)
                tiles.add(span, slope.scatter_(1, targets[span], row_weight * at_targets[span]))
            return None, None, None, None, *tiles.gradients(unit)
