"""Ulysses: each rank holds a part of the sequence and, during attention, a part of the heads instead."""

import torch
import torch.nn.functional as F

from samegrad.kernels._common.all_to_all import AllToAll
from samegrad.kernels._common.groups import Group, size_of
from samegrad.kernels.sequence.attention import HEADS, TOKENS, check_call, packed_attention, repeat_heads


def ulysses_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    lengths: list[int],
    group: Group = None,
    *,
    scale: float | None = None,
    dropout: float = 0.0,
    window: int | None = None,
) -> torch.Tensor:
    """Causal attention within documents, on this rank's shard of a stream (DeepSpeed Ulysses; Jacobs et al., 2023).

    Args:
        query: (1, heads, tokens / ranks, width). The heads need not divide by the number of ranks.
        key: Like `query`, but it may have fewer heads (grouped-query attention).
        value: Like `key`.
        lengths: The lengths of the documents of the whole stream, the same on every rank.
        group: The ranks that share the stream, in its order.
        scale: The factor of the scores. By default 1 / sqrt(width).
        dropout: The probability of dropping an attention weight.
        window: If given, a token sees only this many tokens, counting itself.

    Returns:
        The output for this rank's tokens, (1, heads, tokens / ranks, width).

    Raises:
        ValueError: On all ranks, if they describe different streams or the shapes do not fit `lengths`.
    """
    # Each rank must hold as many tokens, and each tensor that needs a gradient makes a collective in the backward.
    options = [scale, dropout, [(each.shape, each.dtype, each.requires_grad) for each in (query, key, value)]]
    check_call(query, key, value, lengths, group, window, options)
    return attend_over_ranks(query, key, value, lengths, group, scale, dropout, window)


def attend_over_ranks(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    lengths: list[int],
    group: Group,
    scale: float | None,
    dropout: float,
    window: int | None,
) -> torch.Tensor:
    """`ulysses_attention` for callers that know that the ranks agree, and need not ask again in every layer."""
    if query.shape[TOKENS] == sum(lengths):  # this rank has the whole stream
        return packed_attention(query, key, value, lengths, scale, dropout, window)
    size, heads = size_of(group), query.shape[HEADS]

    def trade(tensor: torch.Tensor, split: int, join: int) -> torch.Tensor:
        """Deal dimension `split` out to the ranks, and join what arrives along `join`."""
        parts = torch.stack(tensor.chunk(size, dim=split))
        return torch.cat(AllToAll.apply(parts, [1] * size, [1] * size, group).unbind(), dim=join)

    if key.shape[HEADS] % size:  # they cannot be dealt out: copy them, then fill up with heads of zeros
        key, value = (repeat_heads(each, heads) for each in (key, value))
        query, key, value = (F.pad(each, (0, 0, 0, 0, 0, -heads % size)) for each in (query, key, value))
    # (1, heads, tokens / ranks, width) becomes (1, heads / ranks, tokens, width), and afterwards the reverse.
    query, key, value = (trade(each, HEADS, TOKENS) for each in (query, key, value))
    output = packed_attention(query, key, value, lengths, scale, dropout, window)
    return trade(output, TOKENS, HEADS)[:, :heads]
