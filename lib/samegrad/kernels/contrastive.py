"""The in-batch contrastive (InfoNCE) loss over the documents of all ranks, and its learnable scale."""

import math
from typing import Literal, overload

import torch
import torch.nn.functional as F

from samegrad.kernels._group import Group, exchange, rank_in
from samegrad.kernels.gather import gather_with_grad

Scale = float | torch.Tensor


@overload
def contrastive_loss(
    queries: torch.Tensor,
    docs: torch.Tensor,
    scale: Scale,
    group: Group = None,
    *,
    symmetric: bool = False,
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
    return_accuracy: Literal[True],
) -> tuple[torch.Tensor, torch.Tensor]: ...
def contrastive_loss(
    queries: torch.Tensor,
    docs: torch.Tensor,
    scale: Scale,
    group: Group = None,
    *,
    symmetric: bool = False,
    return_accuracy: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """This rank's queries against every rank's documents.

    `docs` holds, for each query, its positive followed by its hard negatives. `scale` multiplies the dot products;
    nothing is normalised. The mean of the ranks' losses is the loss of the whole batch, also when their row counts
    differ, so averaging gradients (as DDP does) gives the one-process gradient.

    `symmetric` averages in the other direction, each positive against every rank's queries. `return_accuracy` adds
    the share of all ranks' queries that score their own positive highest.
    """
    counts, docs_per_query = _count(queries, docs, group)
    if isinstance(scale, torch.Tensor):
        if scale.numel() != 1:
            raise ValueError(f"scale must be a single number, not of shape {list(scale.shape)}.")
        scale = scale.reshape(())
    own = sum(counts[: rank_in(group)]) + torch.arange(len(queries), device=queries.device)

    logits = _logits(queries, gather_with_grad(docs, group), scale)
    total = F.cross_entropy(logits, own * docs_per_query, reduction="sum")
    if symmetric:
        reverse = _logits(docs[::docs_per_query], gather_with_grad(queries, group), scale)
        total = (total + F.cross_entropy(reverse, own, reduction="sum")) / 2
    loss = total * len(counts) / sum(counts)
    if not return_accuracy:
        return loss
    hits = (logits.argmax(dim=1) == own * docs_per_query).sum()
    return loss, gather_with_grad(hits, group).sum().to(loss.dtype) / sum(counts)


def _logits(rows: torch.Tensor, columns: torch.Tensor, scale: Scale) -> torch.Tensor:
    products = rows @ columns.T
    return products.to(torch.promote_types(products.dtype, torch.float32)) * scale


def _count(queries: torch.Tensor, docs: torch.Tensor, group: Group) -> tuple[list[int], int]:
    """Each rank's number of queries, and the number of documents a query."""
    fits = queries.ndim == docs.ndim == 2 and queries.shape[1] == docs.shape[1]
    rows = exchange([len(queries), len(docs)] if fits else [-1, -1], group)
    if [-1, -1] in rows:
        here = f"here they are {list(queries.shape)} and {list(docs.shape)}"
        raise ValueError(
            f"queries and docs must be matrices of one width, and on rank {rows.index([-1, -1])} are not ({here})."
        )
    all_queries, all_docs = map(sum, zip(*rows))
    if all_queries == 0:
        raise ValueError("There are no queries on any rank.")
    docs_per_query = all_docs // all_queries
    if docs_per_query == 0 or any(d != q * docs_per_query for q, d in rows):
        held = "; ".join(f"rank {rank} has {q} queries and {d} documents" for rank, (q, d) in enumerate(rows))
        raise ValueError(f"The documents do not divide into the same number for every query: {held}.")
    return [q for q, _ in rows], docs_per_query


class LogitScale(torch.nn.Module):
    """A learnable inverse temperature, held in log space. Calling it gives the scale.

    Call `clamp_()` after each optimizer step. Clamping in the forward would zero the gradient at the limit,
    and the scale could never come back down.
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
