"""Which tokens each rank of a ring holds, and which blocks of scores two ranks' tokens have in common."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from samegrad.kernels.sequence.attention import TOKENS


class Run(NamedTuple):
    """Consecutive tokens on one rank."""

    start: int  # the first one's place in the stream
    stop: int
    offset: int  # the first one's place in the rank's shard

    @property
    def length(self) -> int:
        return self.stop - self.start

    def of(self, shard: torch.Tensor) -> torch.Tensor:
        """A view of these tokens in a tensor of the shard, (rows, heads, tokens, ...)."""
        return shard.narrow(TOKENS, self.offset, self.length)

    def between(self, start: int, stop: int) -> "Run":
        """The part that lies between these places of the stream."""
        start = max(start, self.start)
        return Run(start, max(start, min(stop, self.stop)), self.offset + start - self.start)

    def cut(self, most: int) -> Iterator["Run"]:
        return (self.between(start, start + most) for start in range(self.start, self.stop, most))


def spans_of(rank: int, shard_sizes: list[int], zigzag: bool) -> list[Run]:
    """The places in the stream of a rank's tokens, in the order in which it holds them.

    In a zigzag, the stream holds the first halves of the shards in rank order, and then their second halves in the
    opposite order. A first half has the odd token.
    """
    late = [size // 2 if zigzag else 0 for size in shard_sizes]
    early = [size - half for size, half in zip(shard_sizes, late)]
    start, stop = sum(early[:rank]), sum(shard_sizes) - sum(late[:rank])
    return [Run(start, start + early[rank], 0), Run(stop - late[rank], stop, early[rank])]


class Block(NamedTuple):
    """Queries and keys of one document, of which at least one pair attends."""

    queries: Run
    keys: Run
    has_later_keys: bool  # some pairs are hidden because the key comes after the query
    has_distant_keys: bool  # some pairs are hidden because the key lies outside the query's window


@dataclass(frozen=True)
class RingLayout:
    """The same on every rank, so each can work out what any other holds."""

    lengths: list[int]
    shard_sizes: list[int]
    zigzag: bool
    causal: bool
    window: int | None

    def blocks(self, query_rank: int, key_rank: int) -> Iterator[Block]:
        """Every pair of a query on one rank and a key on the other that attends lies in exactly one of these."""
        for query_runs, key_runs in zip(self._runs[query_rank], self._runs[key_rank]):
            yield from filter(None, itertools.starmap(self._visible_part, itertools.product(query_runs, key_runs)))

    def tiles(self, block: Block, most: int) -> Iterator[Block]:
        """The block in parts of at most `most` queries and keys, without the parts that are wholly hidden."""
        for queries in block.queries.cut(most):
            if row := self._visible_part(queries, block.keys):
                yield from filter(None, (self._visible_part(queries, keys) for keys in row.keys.cut(most)))

    def _visible_part(self, queries: Run, keys: Run) -> Block | None:
        """Drops the keys that no query sees, and the queries that see no key. So no row of a block is all hidden."""
        if not self.causal:
            return Block(queries, keys, False, False)
        reach = self.window or queries.stop  # without a window, a query reaches back to the start of the stream
        keys = keys.between(queries.start - reach + 1, queries.stop)
        if keys.length == 0:
            return None
        queries = queries.between(keys.start, keys.stop - 1 + reach)
        return Block(queries, keys, keys.stop - 1 > queries.start, queries.stop - 1 - keys.start >= reach)

    @functools.cached_property
    def _runs(self) -> list[list[list[Run]]]:
        """For each rank and each document, the runs that the rank holds of it."""
        documents = list(itertools.pairwise([0, *itertools.accumulate(self.lengths)]))
        held = [spans_of(rank, self.shard_sizes, self.zigzag) for rank in range(len(self.shard_sizes))]
        return [
            [[run for span in spans if (run := span.between(*each)).length] for each in documents] for spans in held
        ]
