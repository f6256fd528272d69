"""Cuts the attention between two ranks of a ring into blocks, so that their scores are never all held at once.

One of torch's fused kernels takes a whole block. Where none fits, as at the edge of a sliding window, plain operators
work through it in tiles. A range holds places in the stream, and a tensor is (rows, heads, tokens, ...).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, product
from typing import Any

import torch

from samegrad.kernels.sequence.torch_internals import precise

Index = tuple[slice, slice, slice]  # picks some tokens from a tensor of a shard
_TILE = 512  # queries and keys at a time


def spans_of(rank: int, shard_sizes: list[int], zigzag: bool) -> list[range]:
    """The places in the stream of a rank's tokens, in the order in which it holds them.

    In a zigzag, the stream holds the first halves of the shards in rank order, and then their second halves in the
    opposite order. A first half has the odd token.
    """
    late = [size // 2 if zigzag else 0 for size in shard_sizes]
    early = [size - half for size, half in zip(shard_sizes, late)]
    start, stop = sum(early[:rank]), sum(shard_sizes) - sum(late[:rank])
    return [range(start, start + early[rank]), range(stop - late[rank], stop)]


def _between(span: range, start: int, stop: int) -> range:
    return range(max(span.start, start), min(span.stop, stop))


def _index(run: range, spans: list[range]) -> Index:
    """Where a rank that holds `spans` keeps these consecutive tokens."""
    before = sum(len(_between(span, 0, run.start)) for span in spans)
    return slice(None), slice(None), slice(before, before + len(run))


@dataclass(frozen=True)
class RingLayout:
    """The same on every rank, so each can work out what any other holds."""

    lengths: list[int]
    shard_sizes: list[int]
    zigzag: bool
    causal: bool
    window: int | None

    def blocks(self, query_rank: int, key_rank: int, fused: Any) -> Iterator[tuple[Index, Index, Any, bool]]:
        """Each block's queries and keys, the kernel that takes it, and whether it hides any keys from any queries.

        Every pair of a query on one rank and a key on the other that attends lies in exactly one block.
        """
        own, visiting = (spans_of(rank, self.shard_sizes, self.zigzag) for rank in (query_rank, key_rank))
        documents = pairwise([0, *accumulate(self.lengths)])
        runs = [(run, document) for document in documents for span in own if (run := _between(span, *document))]
        for (run, document), span in product(runs, visiting):
            for queries, keys, kernel, is_masked in self._cut(run, _between(span, *document), fused):
                yield _index(queries, own), _index(keys, visiting), kernel, is_masked

    def _cut(self, queries: range, keys: range, fused: Any) -> Iterator[tuple[range, range, Any, bool]]:
        """Cuts queries and keys of one document until each part fits the `fused` kernel, if any, or is one tile."""
        reach = self.window or queries.stop  # without a window, a query reaches back to the start of the stream
        if self.causal:  # Drop the keys that no query sees, and the queries that see no key. So no row is all hidden.
            keys = _between(keys, queries.start - reach + 1, queries.stop)
            queries = _between(queries, keys.start, keys.stop - 1 + reach)
        if not keys:
            return
        has_later_keys, has_distant_keys = self.causal and keys[-1] > queries[0], queries[-1] - keys[0] >= reach
        # The only mask on which all fused kernels agree is the triangle of a square.
        if fused and not has_distant_keys and (queries == keys or not has_later_keys):
            yield queries, keys, fused, has_later_keys
        elif len(queries) > _TILE:
            for start in range(0, len(queries), _TILE):
                yield from self._cut(queries[start : start + _TILE], keys, fused)
        elif len(keys) > _TILE:
            for start in range(0, len(keys), _TILE):
                yield from self._cut(queries, keys[start : start + _TILE], fused)
        else:
            yield queries, keys, PlainAttention(queries[0] - keys[0], reach), has_later_keys or has_distant_keys


@dataclass
class PlainAttention:
    """Stands in for a fused kernel. With `causal`, query i sees the last `reach` keys up to i + `own_key`."""

    own_key: int
    reach: int

    def attend(self, inputs: Sequence[torch.Tensor], causal: bool, scale: float) -> Sequence[torch.Tensor]:
        query, key, value = map(precise, inputs)
        scores = self._scores(query, key, causal, scale)
        return scores.softmax(dim=-1) @ value, scores.logsumexp(dim=-1)

    def differentiate(
        self, inputs: Sequence[torch.Tensor], log_sum: torch.Tensor, causal: bool, scale: float
    ) -> Sequence[torch.Tensor]:
        grad, query, key, value, output = map(precise, inputs)
        weights = self._scores(query, key, causal, scale).sub_(log_sum[..., None]).exp_()
        grad_scores = (grad @ value.mT).sub_((grad * output).sum(dim=-1, keepdim=True)).mul_(weights)
        return grad_scores @ key * scale, grad_scores.mT @ query * scale, weights.mT @ grad

    def _scores(self, query: torch.Tensor, key: torch.Tensor, causal: bool, scale: float) -> torch.Tensor:
        scores = (query * scale) @ key.mT
        if causal:
            visible = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril(self.own_key)
            scores.masked_fill_(~visible.triu(self.own_key - self.reach + 1), -torch.inf)
        return scores
