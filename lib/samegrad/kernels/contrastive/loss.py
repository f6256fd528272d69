"""The in-batch contrastive (InfoNCE) loss over the documents of all ranks, and its learnable scale."""

import math
from typing import Literal, overload

import numpy as np
import torch

from samegrad.kernels._common.autocast import autocast_dtype, outside_autocast
from samegrad.kernels._common.exchange import one_verdict
from samegrad.kernels._common.groups import Group, is_sharded, rank_in, size_of
from samegrad.kernels.contrastive import tiled
from samegrad.kernels.contrastive.gather import expect_alike, gather_rows, joining_backward, require_plain_tensors
from samegrad.kernels.contrastive.tiled import operands

Scale = float | torch.Tensor


@overload
def contrastive_loss(
    queries: torch.Tensor,
    docs: torch.Tensor,
    scale: Scale,
    group: Group = None,
    *,
    symmetric: bool = False,
    tile_rows: int | None = None,
    return_accuracy: Literal[False] = False,
) -> torch.Tensor: ...
@overload
def contrastive_loss(
    queries: torch.Tensor,
    docs: torch.Tensor,
    scale: Scale,
    group: Group = None,
    *,
    symmetric: bool = False,
    tile_rows: int | None = None,
    return_accuracy: Literal[True],
) -> tuple[torch.Tensor, torch.Tensor]: ...
def contrastive_loss(
    queries: torch.Tensor,
    docs: torch.Tensor,
    scale: Scale,
    group: Group = None,
    *,
    symmetric: bool = False,
    tile_rows: int | None = None,
    return_accuracy: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """The InfoNCE loss of this rank's queries against every rank's documents.

    The loss is from van den Oord et al. (2018), and its symmetric form is that of CLIP (Radford et al., 2021). The mean
    of the ranks' losses is the loss of the whole batch, also when their row counts differ, so averaging gradients (as
    DDP does) gives the one-process gradient. Every rank must run the backward.

    Args:
        queries: `[n, width]`, where n may differ between ranks or be zero. Nothing is normalised.
        docs: `[n * k, width]`: for each query, its positive followed by its k - 1 hard negatives.
        scale: A number, or a tensor with one element, that multiplies the dot products. It is the same on all ranks.
        group: The ranks whose documents are the negatives.
        symmetric: Whether to average in the other direction, each positive against every rank's queries.
        tile_rows: How many rows of scores are held at a time, which keeps memory linear in the batch. By default a
            tile has about 4M scores on a CPU and 64M on a GPU. Only a loss that fits one tile has a second derivative.
        return_accuracy: Whether to also return the share of all ranks' queries that score their own positive highest.

    Raises:
        ValueError: On every rank, if any rank's shapes, scale or options do not fit, or no rank has a query.
    """
    with one_verdict(group) as call:  # nothing else in the loss waits for the device
        _check_arguments(queries, docs, scale, tile_rows, rank_in(group))
        counts, doc_counts, tiles = map(call.share, (len(queries), len(docs), tile_rows or 0))
        kind = docs.shape[1], docs.dtype, (queries.dtype, autocast_dtype(docs)) if symmetric else None, return_accuracy
        description = f"{docs.dtype} {list(docs.shape)}, symmetric={symmetric}, return_accuracy={return_accuracy}"
        queries_learn, docs_learn, scale_learns = expect_alike(call, kind, description, queries, docs, scale)
        if size_of(group) > 1:
            call.judge(float(scale.detach() if isinstance(scale, torch.Tensor) else scale), _require_one_scale)
    docs_per_query = _docs_per_query(counts, doc_counts)
    own = sum(counts[: rank_in(group)]) + torch.arange(len(queries), device=queries.device)
    positives, best = own * docs_per_query, torch.empty_like(own) if return_accuracy else None

    all_docs = gather_rows(joining_backward(docs, docs_learn), doc_counts, group)
    # All ranks must take the same path, also where each passes its own `tile_rows=len(queries)`.
    tile_rows = min((tile for tile, count in zip(tiles, counts) if 0 < tile < count), default=max(tiles))
    tile_rows = tile_rows or tiled.default_tile_rows(all_docs)
    if max(counts) <= tile_rows:
        total = _dense_cross_entropy(operands(queries, all_docs, scale), positives, best)
        if symmetric:
            all_queries = gather_rows(joining_backward(queries, queries_learn), counts, group)
            total = total + _dense_cross_entropy(operands(docs[::docs_per_query], all_queries, scale), own)
    elif symmetric:
        cast = operands(joining_backward(queries, queries_learn + scale_learns), all_docs, scale)
        with outside_autocast(queries):
            total = tiled.SymmetricCrossEntropy.apply(counts, tile_rows, group, best, *cast)
    else:
        total = tiled.cross_entropy(operands(queries, all_docs, scale), positives, tile_rows, best)
    loss = (total / 2 if symmetric else total) * len(counts) / sum(counts)
    if best is None:
        return loss
    hits = gather_rows((best == positives).sum()[None], [1] * len(counts), group)
    return loss, hits.sum().to(loss.dtype) / sum(counts)


def _dense_cross_entropy(
    operands: list[torch.Tensor], targets: torch.Tensor, best: torch.Tensor | None = None
) -> torch.Tensor:
    rows, columns, scale = operands
    logits = (rows @ columns.T).to(scale.dtype) * scale
    if best is not None:
        best.copy_(logits.argmax(dim=1))
    return torch.nn.functional.cross_entropy(logits, targets, reduction="sum")


def _require_one_scale(scales: list[float]) -> None:
    if not np.allclose(scales, scales[0], rtol=1e-6, atol=0, equal_nan=True):
        raise ValueError(
            f"The ranks pass different scales, {scales}, so their losses are not parts of one loss. If the "
            "scale is learned, put it inside DDP, or average its gradient with all_reduce_gradients."
        )


def _docs_per_query(query_counts: list[int], doc_counts: list[int]) -> int:
    if sum(query_counts) == 0:
        raise ValueError("There are no queries on any rank.")
    docs_per_query, rows = sum(doc_counts) // sum(query_counts), list(zip(query_counts, doc_counts))
    if docs_per_query == 0 or any(d != q * docs_per_query for q, d in rows):
        held = "; ".join(f"rank {rank} has {q} queries and {d} documents" for rank, (q, d) in enumerate(rows))
        raise ValueError(f"The documents do not divide into the same number for every query: {held}.")
    return docs_per_query


def _check_arguments(queries: torch.Tensor, docs: torch.Tensor, scale: Scale, tile_rows: object, rank: int) -> None:
    if tile_rows is not None and (not isinstance(tile_rows, int) or tile_rows < 1):
        raise ValueError(f"tile_rows must be a positive whole number, not {tile_rows!r}.")
    require_plain_tensors(queries, docs)
    if not (queries.ndim == docs.ndim == 2 and queries.shape[1] == docs.shape[1]):
        shapes = f"{list(queries.shape)} and {list(docs.shape)}"
        raise ValueError(f"queries and docs must be matrices of one width, but on rank {rank} they are {shapes}.")
    if is_sharded(scale):
        raise ValueError(
            "FSDP has sharded the scale. Keep it outside the model, or among fully_shard's ignored_params."
        )
    if isinstance(scale, torch.Tensor) and scale.numel() != 1:
        raise ValueError(f"scale must be a single number, not of shape {list(scale.shape)}.")


class LogitScale(torch.nn.Module):
    """A learnable inverse temperature, held in log space. Calling it gives the scale.

    Call `clamp_()` after each optimizer step. Clamping in the forward would zero the gradient at the limit,
    and the scale could never come back down.

    Args:
        initial: The first scale. The default is CLIP's (Radford et al., 2021), as is that of `maximum`.
        maximum: The largest scale that `clamp_()` leaves.

    Raises:
        ValueError: Unless `0 < initial <= maximum`.
    """

    def __init__(
        self,
        initial: float = 1 / 0.07,
        maximum: float = 100.0,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not 0 < initial <= maximum:
            raise ValueError(f"The scale must start above 0 and at most at its maximum of {maximum}, not at {initial}.")
        self.maximum = maximum
        self.log_scale = torch.nn.Parameter(torch.tensor(math.log(initial), device=device, dtype=dtype))

    def forward(self) -> torch.Tensor:
        return self.log_scale.exp()

    @torch.no_grad()
    def clamp_(self) -> None:
        self.log_scale.clamp_(max=math.log(self.maximum))
