"""Cross-entropy over a matrix of dot products that is never held whole."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from samegrad.kernels._common.autocast import as_autocast_would, outside_autocast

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


def dot_cross_entropy(
    operands: list[torch.Tensor], targets: torch.Tensor, tile_rows: int, best: torch.Tensor | None = None
) -> torch.Tensor:
    """The summed cross-entropy of `scale * rows @ columns.T`. `best` is filled with each row's highest column."""
    rows, columns, scale = operands
    if len(rows) > tile_rows:
        learn = [torch.is_grad_enabled() and each.requires_grad for each in operands]
        with outside_autocast(rows):
            return _Tiled.apply(Tiles(operands, tile_rows, learn), targets, best, *operands)
    logits = (rows @ columns.T).to(scale.dtype) * scale
    if best is not None:
        best.copy_(logits.argmax(dim=1))
    return torch.nn.functional.cross_entropy(logits, targets, reduction="sum")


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
