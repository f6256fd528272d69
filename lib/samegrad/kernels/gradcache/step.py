"""`gradcache_step`: the three phases of `core`, with a verdict of all ranks after each."""

import contextlib
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel

from samegrad.kernels._common.autocast import without_weight_cache
from samegrad.kernels._common.graph import leaves_of, nodes_behind, stored_tensors
from samegrad.kernels._common.groups import Group, size_of
from samegrad.kernels._common.ownership import communicates
from samegrad.kernels._common.torch_internals import fsdp1_unit, reshard
from samegrad.kernels.data_parallel.step import OUTSIDE_FSDP, ReplicatedStep
from samegrad.kernels.gradcache import core, trials
from samegrad.kernels.gradcache.chunking import Batch, Plan
from samegrad.kernels.gradcache.encoder import Watched
from samegrad.kernels.gradcache.tower import Room, Tower

Encoder = Callable[..., Any]


def gradcache_step(
    encoders: Encoder | Sequence[Encoder],
    inputs: Sequence[Batch],
    loss_fn: Callable[..., torch.Tensor],
    chunk_size: int | Sequence[int],
    *,
    group: Group = None,
    scaler: GradScaler | None = None,
    trim: bool | None = None,
    keep_bytes: float = 0,
) -> torch.Tensor:
    """Add to `.grad` what `loss_fn(*embeddings).backward()` would, and return the detached loss.

    The method is from Gao et al. (2021), "Scaling Deep Contrastive Learning Batch Size under Memory Limited Setup".
    Gradients end up averaged over `group`: by FSDP, or else once a step and during the last backward. That covers
    every trainable tensor, such as the loss's own. Ranks may have different numbers of rows, or none. For mixed
    precision, call this under autocast.

    Args:
        encoders: A module or function for each input, or one for all. It is called as `encoder(chunk)` for a tensor
            and `encoder(**chunk)` for a mapping, and returns a tensor `[rows, ...]`, or a tuple or mapping of such
            tensors. A `SentenceTransformer` is taken as it is, and gives its `sentence_embedding`.
        inputs: This rank's batches, each a tensor `[rows, ...]` or a mapping of them. Encoders get copies.
        loss_fn: Gets each encoder's output for all of this rank's rows, in their original order, and returns a
            tensor with one element.
        chunk_size: The most rows in one forward, for each input or for all.
        group: The data-parallel ranks.
        scaler: Your GradScaler, if you use one. The gradients are then scaled, and the returned loss is not.
        trim: Whether padded rows are sorted by length and each chunk loses its padding (see `plan_chunks`). By default
            they are for transformers' text models. With True, you vouch that another encoder ignores its padding.
            An encoder that fails a trial on some rows is never trimmed.
        keep_bytes: How much memory for activations may be spent, beyond one chunk's, on graphs that then need no
            second forward. `math.inf` keeps them all.

    Raises:
        ValueError: On every rank, with gradients and buffers as they were, if the result would not be the whole
            batch's gradient: an encoder mixes its rows or keeps statistics of them, a second forward differs from the
            first, a wrapper spans other ranks than `group`, or the ranks' weights are not replicas.
        TypeError: If an input, an encoder's output or the loss has the wrong type.
    """
    with without_weight_cache(), ReplicatedStep(group) as step:
        towers = _make_towers(encoders, inputs, chunk_size, trim, step)

        # 1. Embed every chunk, mostly without a graph.
        with step.deferring_errors():
            room = Room(keep_bytes)
            caches = [core.embed(tower.forwards(room, tower is towers[-1]), tower.devices) for tower in towers]
        trials.require_independent_rows(towers, keep_bytes)

        # 2. Backpropagate through the loss alone. That caches its gradient in each embedding's `.grad`.
        loss, wanted = _checked_loss(towers, caches, Watched(loss_fn, step), step)
        with step.deferring_errors():
            core.fill_caches(loss, scaler)
            for embedding in wanted:  # all ranks run again what any has used, since its forward may be a collective
                embedding.grad = torch.zeros_like(embedding) if embedding.grad is None else embedding.grad
            loss = loss.detach()

            # 3. Run each chunk again with a graph, and push its rows of the cached gradient through it.
            used = [(tower, cache) for tower, cache in zip(towers, caches) if wanted & set(cache[0].embeddings)]
            for tower, cache in reversed(used):
                tower.backpropagate(cache, ends_the_step=tower is used[0][0])

        # 4. Finish the average over the ranks, which began during the last backward.
        reshard(step.modules)
        step.finish()
    return loss


def _make_towers(encoders: Any, inputs: Any, chunk_size: Any, trim: bool | None, step: ReplicatedStep) -> list[Tower]:
    """A tower for each input. Arguments that do not fit raise on every rank."""
    each_encoder: list[Encoder] = []
    with step.deferring_errors():
        each_encoder, sizes = _one_for_each_input(encoders, inputs, chunk_size)
    # A wrapper over other ranks is refused here, before any collective of the group could wait for them in vain.
    watched = [Watched(encoder, step) for encoder in each_encoder]
    with step.verdict() as call:
        replicas = sum(isinstance(module, DistributedDataParallel) for module in step.modules)
        call.alike(
            [trim, replicas, [communicates(each.modules) for each in watched]],
            "All ranks must pass the same number of inputs, the same trim, and encoders with the same wrappers.",
        )
        plans = [Plan(batch, size, trim is None or trim) for batch, size in zip(inputs, sizes)]
        towers = [Tower(index, encoder, plan, call) for index, (encoder, plan) in enumerate(zip(watched, plans))]
        has_padding = [call.share(plan.columns is not None) for plan in plans]
        may_trim = [call.share(trials.may_trim(tower, trim)) for tower in towers]
    step.hold_ddp(step.modules)
    for tower, on_ranks, known in zip(towers, has_padding, may_trim):
        tower.share_rows()
        if any(on_ranks) and not trials.ignores_padding(tower, known, trim):
            tower.plan = Plan(tower.plan.batch, tower.plan.chunk_size, trim=False)
    return towers


def _one_for_each_input(encoders: Any, inputs: object, chunk_size: Any) -> tuple[list[Encoder], list[int]]:
    if not isinstance(inputs, list | tuple) or not inputs:
        raise TypeError("inputs must be a list with one batch for each encoder.")
    each_encoder = list(encoders) if isinstance(encoders, list | tuple | nn.ModuleList) else [encoders] * len(inputs)
    sizes = list(chunk_size) if isinstance(chunk_size, Sequence) else [chunk_size] * len(inputs)
    if not len(each_encoder) == len(inputs) == len(sizes):
        raise ValueError(f"Got {len(each_encoder)} encoders, {len(inputs)} inputs and {len(sizes)} chunk sizes.")
    for encoder in each_encoder:
        if not callable(encoder):
            raise TypeError(f"An encoder must be a module or a function, not a {type(encoder).__name__}.")
    return each_encoder, sizes


def _checked_loss(
    towers: list[Tower], caches: list[list[core.Cached]], loss_fn: Watched, step: ReplicatedStep
) -> tuple[torch.Tensor, set[torch.Tensor]]:
    """The loss, and the cached embeddings of each output that it uses on any rank."""
    constants = loss_fn.constants.union(*(tower.encoder.constants for tower in towers))
    stored = {each: place for each, place in stored_tensors(step.modules).items() if each not in constants}
    with step.deferring_errors(), contextlib.ExitStack() as undo:
        for tensor in (each for each in stored if not each.requires_grad):  # so that the loss's graph shows its use
            undo.callback(tensor.requires_grad_().requires_grad_, False)
        loss = loss_fn.call([tower.for_the_loss(cache) for tower, cache in zip(towers, caches)], {})
    with step.verdict() as verdict:
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            got = f"shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else f"a {type(loss).__name__}"
            raise TypeError(f"loss_fn must return a tensor with one element, not {got}.")
        if not loss.requires_grad:
            raise ValueError("The loss depends on nothing trainable. Is every encoder frozen, or is grad mode off?")
        leaves, nodes = set(leaves_of(loss)), set(nodes_behind([loss]) if stored else ())
        units = map(fsdp1_unit, step.modules.keys() - loss_fn.modules)  # those that the loss has not called
        if any(unit and not leaves.isdisjoint(unit.tensors) for unit in units):
            raise ValueError(OUTSIDE_FSDP.format("A parameter"))
        for module, name in (place for each, place in stored.items() if each in leaves or each.grad_fn in nodes):
            raise ValueError(
                f"loss_fn uses {type(module).__name__}.{name}, which one chunk's forward has stored. Compute it in "
                "loss_fn or, if it depends on the rows, let the encoder return it for each row."
            )
        outputs = [parts for cache in caches for parts in zip(*(chunk.embeddings for chunk in cache))]
        used = [verdict.share(parts[0] in leaves) for parts in outputs]
        step.watch([loss], ignoring=chain(*outputs))
        if size_of(step.group) > 1:
            step.propose_average(verdict)
    return loss, {part for parts, on_ranks in zip(outputs, used) if any(on_ranks) for part in parts}
