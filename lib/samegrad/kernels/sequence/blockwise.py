"""One round of ring attention: this rank's queries against one rank's keys, without ever holding all their scores.

One of torch's fused kernels takes a whole block. Where none fits, as at the edge of a sliding window, plain operators
work through it in tiles. All tensors are (rows, heads, tokens, ...). Blocks are merged in float32 or float64.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from samegrad.kernels.sequence.attention import HEADS, repeat_heads
from samegrad.kernels.sequence.ring_layout import Block, RingLayout
from samegrad.kernels.sequence.torch_internals import precise

_TILE = 512  # queries and keys at a time


@dataclass
class PlainAttention:
    """With `causal`, query i sees the keys up to i + `own_key`, and of these only the last `window`."""

    own_key: int
    window: int | None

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
        if not causal:
            return scores
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril(self.own_key)
        if self.window is not None:
            visible = visible.triu(self.own_key - self.window + 1)
        return scores.masked_fill_(~visible, -torch.inf)


@dataclass
class Blockwise:
    """The attention of one rank's queries, to which each round adds one rank's keys.

    A `pair` is the keys beside the values. Its shared heads are repeated only here, so that the copies do not travel.
    `own` is the query, the attention over the keys so far, and for each query the log-sum-exp of its scores so far.
    """

    layout: RingLayout
    rank: int
    scale: float
    fused: Any  # one of torch's fused kernels, or None

    def attend(self, key_rank: int, pair: torch.Tensor, own: Sequence[torch.Tensor]) -> None:
        """Merge the keys of `key_rank` into the output and the log-sum-exp of `own`."""
        heads, width = own[0].shape[HEADS], own[0].shape[-1]
        pair = repeat_heads(pair, heads)
        for block, attention, is_masked in self._parts(key_rank):
            query, output, log_sum = map(block.queries.of, own)
            key, value = block.keys.of(pair).tensor_split([width], dim=-1)
            new_output, new_log_sum = attention.attend([query, key, value], is_masked, self.scale)
            # The new keys' share of the softmax is e^new / (e^old + e^new). As a sigmoid, it cannot overflow.
            output.lerp_(precise(new_output), torch.sigmoid(new_log_sum - log_sum)[..., None])
            log_sum.copy_(torch.logaddexp(log_sum, new_log_sum))

    def differentiate(self, key_rank: int, pair: torch.Tensor, own: Sequence[torch.Tensor]) -> torch.Tensor:
        """Add these keys' part to the query's gradient, and return these queries' part of the pair's gradient.

        `own` must be that over all keys, since each block's softmax is then a part of the whole one. It goes on with
        the gradients of the output and of the query.
        """
        heads, width = own[0].shape[HEADS], own[0].shape[-1]
        repeated = repeat_heads(pair, heads)
        grad_pair = own[-1].new_zeros(repeated.shape)
        for block, attention, is_masked in self._parts(key_rank):
            query, output, log_sum, grad_output, grad_query = map(block.queries.of, own)
            key, value = block.keys.of(repeated).tensor_split([width], dim=-1)
            parts = attention.differentiate([grad_output, query, key, value, output], log_sum, is_masked, self.scale)
            for total, part in zip([grad_query, *block.keys.of(grad_pair).tensor_split([width], dim=-1)], parts):
                total.add_(part)
        return grad_pair if repeated is pair else grad_pair.unflatten(HEADS, (pair.shape[HEADS], -1)).sum(HEADS + 1)

    def _parts(self, key_rank: int) -> Iterator[tuple[Block, Any, bool]]:
        """Each block or tile, with the attention that takes it, and whether it hides any keys."""
        for block in self.layout.blocks(self.rank, key_rank):
            for part in [block] if self._can_fuse(block) else self.layout.tiles(block, _TILE):
                plain = PlainAttention(part.queries.start - part.keys.start, self.layout.window)
                yield part, self.fused if self._can_fuse(part) else plain, part.has_later_keys or part.has_distant_keys

    def _can_fuse(self, block: Block) -> bool:
        """The only mask on which all fused kernels agree is the triangle of a square."""
        has_simple_mask = not block.has_distant_keys and (block.queries == block.keys or not block.has_later_keys)
        return self.fused is not None and has_simple_mask
