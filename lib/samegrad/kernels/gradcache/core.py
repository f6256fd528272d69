"""GradCache: the gradient of a loss over a whole batch, in the memory of one chunk.

The method is from Gao et al. (2021), "Scaling Deep Contrastive Learning Batch Size under Memory Limited Setup".
A contrastive loss L is not a sum over rows, so gradient accumulation cannot split it. But the weights θ reach L only
through the rows' embeddings f(s_i), and by the chain rule

    dL/dθ = sum over i of  u_i · df(s_i)/dθ,   where u_i = dL/df(s_i).

Given the u_i, which the paper calls the representation gradient cache, that *is* a sum over rows. So a step is:

    caches = [embed(forwards) for forwards in inputs]    # 1. every f(s_i), without a graph
    fill_caches(loss_fn(*map(join, caches)))             # 2. every u_i, from the loss's graph alone
    for cache in reversed(caches):
        backpropagate(cache)                             # 3. the sum, one chunk's graph at a time

It pays when the whole batch's activations do not fit in memory, and it costs one more forward. It is exact if a row's
embedding depends on no other row, and a chunk's second forward repeats its first. This file trusts both.
`gradcache_step` checks them, makes the chunks, and averages over ranks.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from samegrad.kernels._common.autocast import outside_autocast, without_weight_cache
from samegrad.kernels._common.random_state import RandomState

# Runs an encoder on one chunk. An encoder may give several tensors, each of shape (the chunk's rows, ...).
Forward = Callable[[], list[torch.Tensor]]
# Sees the tensors that a backward is about to start from, and the values that they had in the first pass.
Observer = Callable[[Sequence[torch.Tensor], Sequence[torch.Tensor]], None]


@dataclass
class Cached:
    """One chunk between the two passes."""

    forward: Forward
    random_state: RandomState  # from before its first forward, so that dropout draws the same masks
    embeddings: list[torch.Tensor]  # they are leaves, so the loss's backward ends in their `.grad`, which is the cache


@without_weight_cache()
def embed(forwards: Iterable[Forward], devices: Iterable[torch.device] = ()) -> list[Cached]:
    """Phase 1: run every chunk without a graph, and keep only its output. `devices` are where it draws numbers."""
    cache = []
    for forward in forwards:
        random_state = RandomState(devices)
        with torch.no_grad():
            # Cloned, because a view such as hidden[:, 0] would keep the whole hidden state alive.
            embeddings = [tensor.clone() for tensor in forward()]
        for embedding in embeddings:
            embedding.requires_grad_(embedding.is_floating_point() or embedding.is_complex())
        cache.append(Cached(forward, random_state, embeddings))
    return cache


def join(cache: list[Cached]) -> list[torch.Tensor]:
    """The embeddings of the whole batch, each (all rows, ...)."""
    return [torch.cat(parts) for parts in zip(*(chunk.embeddings for chunk in cache))]


def fill_caches(loss: torch.Tensor, scaler: torch.amp.GradScaler | None = None) -> None:
    """Phase 2: backpropagate through the loss alone. Its own parameters, such as a temperature, are then done."""
    with outside_autocast(loss):
        (loss if scaler is None else scaler.scale(loss)).backward()


@without_weight_cache()
def backpropagate(cache: list[Cached], devices: Iterable[torch.device] = (), observer: Observer | None = None) -> None:
    """Phase 3: from the last chunk to the first, run each again with a graph, and push its u_i through that graph."""
    after_first_pass = RandomState(devices)
    for chunk in reversed(cache):
        chunk.random_state.restore()
        _backpropagate_chunk(chunk, observer)
    after_first_pass.restore()  # the next step must not draw the same numbers again


def _backpropagate_chunk(chunk: Cached, observer: Observer | None) -> None:
    """The chunk's graph lives only as long as this call."""
    pairs = zip(chunk.forward(), chunk.embeddings)  # f(s_i), with a graph and as it was cached
    used = [(output, cached) for output, cached in pairs if output.requires_grad and cached.grad is not None]
    if not used:
        return
    outputs, embeddings = zip(*used)
    if observer is not None:
        observer(outputs, embeddings)
    with outside_autocast(outputs[0]):  # this adds the chunk's terms of the sum to each weight's .grad
        torch.autograd.backward(outputs, [embedding.grad for embedding in embeddings])
