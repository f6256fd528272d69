"""Ulysses: each rank holds a part of the sequence and, during attention, a part of the heads instead."""

import torch
import torch.nn.functional as F

from samegrad.kernels._common.groups import AllToAll, Group, size_of
from samegrad.kernels.sequence.attention import HEADS, TOKENS, Inputs, check_call, packed_attention, repeat_heads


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
    check_call((query, key, value), lengths, group, window, options)
    return attend_over_ranks((query, key, value), lengths, group, scale, window, dropout)


def attend_over_ranks(
    inputs: Inputs, lengths: list[int], group: Group, scale: float | None, window: int | None, dropout: float
) -> torch.Tensor:
    """`ulysses_attention` for callers that know that the ranks agree, and need not ask again in every layer."""
    if inputs[0].shape[TOKENS] == sum(lengths):  # this rank has the whole stream
        return packed_attention(inputs, lengths, scale, window, dropout)
    size, heads = size_of(group), inputs[0].shape[HEADS]

    def trade(tensor: torch.Tensor, split: int, join: int) -> torch.Tensor:
        """Deal dimension `split` out to the ranks, and join what arrives along `join`."""
        parts = torch.stack(tensor.chunk(size, dim=split))
        return torch.cat(AllToAll.apply(parts, [1] * size, [1] * size, group).unbind(), dim=join)

    if inputs[1].shape[HEADS] % size:  # the keys' heads cannot be dealt out: copy them, and fill up with zeros
        inputs = [F.pad(repeat_heads(each, heads), (0, 0, 0, 0, 0, -heads % size)) for each in inputs]
    # (1, heads, tokens / ranks, width) becomes (1, heads / ranks, tokens, width), and afterwards the reverse.
    output = packed_attention([trade(each, HEADS, TOKENS) for each in inputs], lengths, scale, window, dropout)
    return trade(output, TOKENS, HEADS)[:, :heads]
