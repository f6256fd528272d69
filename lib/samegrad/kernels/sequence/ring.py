"""Ring attention: each rank keeps its queries, while the keys and values travel from rank to rank."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable

from samegrad.kernels._common.autocast import as_autocast_would, outside_autocast
from samegrad.kernels._common.groups import Group, rank_in, size_of
from samegrad.kernels._common.torch_internals import uncompiled
from samegrad.kernels._common.wire import announce, is_listening
from samegrad.kernels.sequence.attention import HEADS, TOKENS, Inputs, agrees, check_call, repeat_heads
from samegrad.kernels.sequence.blockwise import RingLayout
from samegrad.kernels.sequence.torch_internals import FUSED, precise

Tensors = Sequence[torch.Tensor]
# Groups of heads travel as messages of their own, so that one group's transfer hides behind another's work. A GPU
# needs large groups to stay busy.
_MOST_LANES, _CPU_LANE_BYTES, _GPU_LANE_BYTES = 8, 1 << 19, 1 << 25


def ring_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    lengths: list[int],
    group: Group = None,
    *,
    scale: float | None = None,
    window: int | None = None,
    causal: bool = True,
    zigzag: bool = False,
) -> torch.Tensor:
    """Attention within documents, on this rank's shard of a stream (Ring Attention; Liu et al., 2023).

    A rank holds its own shard and two visiting ones at most, so its memory is linear in the shard. 16-bit tensors
    travel as they are, and their blocks are summed in float32. The backward is a collective too: every rank must
    backpropagate through its output, even an empty one. There is no second derivative.

    Args:
        query: (1, heads, this rank's tokens, width). The ranks' numbers of tokens may differ, and may be 0.
        key: Like `query`, but it may have fewer heads (grouped-query attention).
        value: Like `key`, with a width of its own.
        lengths: The lengths of the documents of the whole stream, the same on every rank.
        group: The ranks that share the stream, in its order.
        scale: The factor of the scores. By default 1 / sqrt(width).
        window: If given, a token sees only this many tokens, counting itself. It needs `causal`.
        causal: Whether a token sees only itself and earlier tokens, or its whole document.
        zigzag: Whether each rank holds an early and a late part of the stream, which evens out the work of causal
            attention. Of `parts = stream.tensor_split(2 * ranks)`, rank r holds `parts[r]` and then `parts[-1 - r]`.
            `pack(...).shard(group, zigzag=True)` gives such a shard too.

    Returns:
        The output for this rank's tokens, (1, heads, this rank's tokens, the value's width).

    Raises:
        ValueError: On all ranks, if they describe different streams or the shapes do not fit `lengths`.
    """
    sizes = check_call((query, key, value), lengths, group, window, [scale and float(scale), bool(zigzag)], causal)
    layout = RingLayout(list(map(int, lengths)), sizes, zigzag, causal, window)
    return attend_around_ring((query, key, value), layout, group, scale)


@uncompiled
def attend_around_ring(inputs: Inputs, layout: RingLayout, group: Group, scale: float | None) -> torch.Tensor:
    """`ring_attention` for callers that know that the ranks agree, and need not ask again in every layer."""
    query, key, value = map(as_autocast_would, inputs)
    width = query.shape[-1]
    scale = width**-0.5 if scale is None else float(scale)
    fused = fused_attention(query.device, query.dtype, width) if width == value.shape[-1] and scale > 0 else None
    return _RingAttention.apply(query.contiguous(), key, value, _Ring(layout, rank_in(group), group, scale, fused))


@functools.cache
def fused_attention(device: torch.device, dtype: torch.dtype, width: int) -> Any:
    """The first of the device's fused kernels that agrees with the plain path in a ring of one rank, or None."""

    def alone(kernel: Any, inputs: Inputs, lengths: list[int], scale: Any, window: int | None) -> torch.Tensor:
        layout = RingLayout(lengths, [sum(lengths)], True, True, window)  # a zigzag, so that blocks must be merged
        return _RingAttention.apply(*inputs, _Ring(layout, 0, None, scale, kernel))

    for kernel in FUSED.get(device.type, ()):
        fused, plain = functools.partial(alone, kernel), functools.partial(alone, None)
        if agrees(type(kernel).__name__, fused, plain, device, dtype, width):
            return kernel
    return None


def pass_on(outgoing: torch.Tensor, incoming: torch.Tensor, group: Group) -> list[Any]:
    """Start to send to the next rank, and to receive from the previous one."""
    announce(group, f"{__name__}:pass_on", (outgoing, incoming, group), {})
    transfers = [
        dist.P2POp(operation, each, group=group, group_peer=(rank_in(group) + step) % size_of(group))
        for operation, each, step in ((dist.isend, outgoing, 1), (dist.irecv, incoming, -1))
        if each.numel() > 0  # both ends know which shards are empty
    ]
    return dist.batch_isend_irecv(transfers) if transfers else []


@dataclass
class _Ring:
    """One rank's part of the work. In each round, the keys of one `owner` visit its queries.

    A `pair` is the keys beside the values. Its shared heads are repeated only after it has travelled.
    """

    layout: RingLayout
    rank: int
    group: Group
    scale: float
    fused: Any  # one of torch's fused kernels, or None
    under_way: dict[torch.Tensor, tuple[list[Any], torch.Tensor]] = field(default_factory=dict)  # by what will arrive

    def lanes(self, key: torch.Tensor, value: torch.Tensor, *own: torch.Tensor) -> tuple[Tensors, list[Tensors]]:
        """For each group of heads, its pair and its views of `own`."""
        sizes = self.layout.shard_sizes
        shard_bytes = 2 * key.shape[HEADS] * max(sizes) * key.shape[-1] * key.element_size()  # the same on all ranks
        most = min(shard_bytes // (_CPU_LANE_BYTES if key.is_cpu else _GPU_LANE_BYTES), _MOST_LANES) * (len(sizes) > 1)
        count = max((count for count in range(1, most + 1) if key.shape[HEADS] % count == 0), default=1)
        keys, values, *views = (each.chunk(count, HEADS) for each in (key, value, *own))
        return [torch.cat(pair, dim=-1).contiguous() for pair in zip(keys, values)], list(zip(*views))

    def start_passing(self, tensor: torch.Tensor, owner: int) -> Callable[[], torch.Tensor]:
        """Returns a function that waits for what the previous rank passes, which belongs to the rank before `owner`."""
        incoming = tensor.new_empty(*tensor.shape[:TOKENS], self.layout.shard_sizes[owner - 1], tensor.shape[-1])
        self.under_way[incoming] = pass_on(tensor, incoming, self.group), tensor
        return functools.partial(self._wait, incoming)

    def _wait(self, incoming: torch.Tensor) -> torch.Tensor:
        requests, _ = self.under_way.pop(incoming)
        for request in requests:
            request.wait()
        return incoming

    @contextlib.contextmanager
    def finishing_transfers(self) -> Iterator[None]:
        """Where a rank that has failed keeps in step, it must not drop the transfers that it has begun."""
        try:
            yield
        except Exception:
            for incoming in list(self.under_way) if is_listening(self.group) else ():
                self._wait(incoming)
            raise

    def visitors(self, own: Tensors) -> Iterator[tuple[int, int, torch.Tensor]]:
        """Each lane's pair of each owner, this rank's first. The next one travels while the caller works."""
        arrivals: dict[int, Callable[[], torch.Tensor]] = {}
        size = len(self.layout.shard_sizes)
        for hop, lane in itertools.product(range(size), range(len(own))):
            owner = (self.rank - hop) % size
            held = arrivals.pop(lane)() if hop else own[lane]
            if hop < size - 1:
                arrivals[lane] = self.start_passing(held, owner)
            yield lane, owner, held

    def attend(self, owner: int, pair: torch.Tensor, own: Tensors) -> None:
        """Merge these keys into the attention so far, and into each query's log-sum-exp of its scores so far."""
        query, output, log_sum = own
        key, value = repeat_heads(pair, query.shape[HEADS]).tensor_split([query.shape[-1]], dim=-1)
        for rows, columns, kernel, is_masked in self.layout.blocks(self.rank, owner, self.fused):
            new_output, new_log_sum = kernel.attend([query[rows], key[columns], value[columns]], is_masked, self.scale)
            # The new keys' share of the softmax is e^new / (e^old + e^new). As a sigmoid, it cannot overflow.
            output[rows].lerp_(precise(new_output), torch.sigmoid(new_log_sum - log_sum[rows])[..., None])
            log_sum[rows] = torch.logaddexp(log_sum[rows], new_log_sum)

    def differentiate(self, owner: int, pair: torch.Tensor, own: Tensors) -> torch.Tensor:
        """Add these keys' part to the query's gradient, and return these queries' part of the pair's gradient."""
        query, output, log_sum, grad_output, grad_query = own  # over all keys, so each block has a part of one softmax
        repeated = repeat_heads(pair, query.shape[HEADS])
        grad_pair = grad_query.new_zeros(repeated.shape)
        key, value = repeated.tensor_split([query.shape[-1]], dim=-1)
        grad_key, grad_value = grad_pair.tensor_split([query.shape[-1]], dim=-1)
        for rows, columns, kernel, is_masked in self.layout.blocks(self.rank, owner, self.fused):
            inputs = [grad_output[rows], query[rows], key[columns], value[columns], output[rows]]
            parts = kernel.differentiate(inputs, log_sum[rows], is_masked, self.scale)
            for total, part in zip([grad_query[rows], grad_key[columns], grad_value[columns]], parts):
                total.add_(part)
        return grad_pair if repeated is pair else grad_pair.unflatten(HEADS, (pair.shape[HEADS], -1)).sum(HEADS + 1)


class _RingAttention(torch.autograd.Function):
    """Saves only this rank's own tensors. The backward sends the keys around again, and their gradients behind them."""

    @staticmethod
    def forward(ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, ring: _Ring) -> torch.Tensor:
        output = precise(query.new_zeros((*query.shape[:-1], value.shape[-1])))
        log_sum = output.new_full(query.shape[:-1], -torch.inf)
        pairs, own = ring.lanes(key, value, query, output, log_sum)
        with outside_autocast(query), ring.finishing_transfers():
            for lane, owner, pair in ring.visitors(pairs):
                ring.attend(owner, pair, own[lane])
        ctx.ring = ring
        ctx.save_for_backward(query, key, value, output, log_sum)
        return output.to(query.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, output, log_sum = ctx.saved_tensors
        ring, grad_query, own_grads = ctx.ring, output.new_zeros(query.shape), []
        pairs, own = ring.lanes(key, value, query, output, log_sum, grad_output.contiguous(), grad_query)
        sums: dict[int, Callable[[], torch.Tensor]] = {}  # of the gradients that earlier ranks found for the visitors
        with outside_autocast(query), ring.finishing_transfers():
            for lane, owner, pair in ring.visitors(pairs):
                if owner != ring.rank:
                    grad_pair = ring.differentiate(owner, pair, own[lane])
                    sums[lane] = ring.start_passing(grad_pair.add_(sums[lane]()) if lane in sums else grad_pair, owner)
                elif lane < max(len(pairs) - 1, 1):
                    own_grads.append(ring.differentiate(owner, pair, own[lane]))
            if len(pairs) > 1:  # this work was kept to hide the last transfer
                own_grads.append(ring.differentiate(ring.rank, pairs[-1], own[-1]))
        for lane in list(sums):  # the last pass brings each sum home
            own_grads[lane] += sums.pop(lane)()
        grad_key, grad_value = torch.cat(own_grads, HEADS).to(key.dtype).split([key.shape[-1], value.shape[-1]], dim=-1)
        return grad_query.to(query.dtype), grad_key, grad_value, None
