"""A transformers model on packed, sequence-parallel rows: its logits, and a step of supervised fine-tuning."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from samegrad.kernels._common.autocast import outside_autocast
from samegrad.kernels._common.exchange import one_verdict
from samegrad.kernels._common.groups import Group, all_reduce, ranks_of, size_of
from samegrad.kernels._common.ownership import Owners
from samegrad.kernels._common.wire import announcing
from samegrad.kernels.data_parallel.overlap import Average
from samegrad.kernels.data_parallel.step import ReplicatedStep
from samegrad.kernels.sequence.hf_attention import forward_shard, transformers_model_in
from samegrad.kernels.sequence.packing import IGNORE, Packed, pack_batch
from samegrad.kernels.sequence.torch_internals import precise
from samegrad.kernels.sequence.trial import expect_ready


def packed_logits(model: nn.Module, shard: Packed, group: Group = None) -> torch.Tensor:
    """Run a transformers causal language model on this rank's part of a packed stream.

    The first call tries the model on a few tokens against its own forward, and so does one after its layers, hooks or
    mode have changed. It also switches the model to our attention for good, since activation checkpointing runs that
    again in the backward. Called in the ordinary way, the model then uses sdpa.

    Args:
        model: The model, which DDP, FSDP or peft may wrap.
        shard: `pack(...).shard(group)`, from the same batch on every rank of `group`. A shard that was made with
            `zigzag=True` gets ring attention, and any other Ulysses.
        group: The ranks that share the stream.

    Returns:
        The logits of the shard's tokens, (1, tokens / ranks, vocabulary).

    Raises:
        NotImplementedError: If packing would change what the model computes.
        ValueError: On all ranks, if their shards are not parts of one stream, or their models are not replicas.
    """
    with one_verdict(group) as call:
        tokens, size = shard.input_ids.shape[1], size_of(group)
        if tokens * size != sum(shard.lengths):
            raise ValueError(f"{tokens} tokens are not 1/{size} of {sum(shard.lengths)}. Pass pack(...).shard(group).")
        call.alike(bool(shard.zigzag), "Only some ranks' shards were made with zigzag=True. All must be cut alike.")
        call.alike(shard.lengths, "The ranks' documents differ in length. All ranks must pack the same batch.")
        expect_ready(call, model, Owners(model), [shard], with_loss=False)
    return forward_shard(model, shard, group)


def sft_step(
    model: nn.Module,
    microbatches: Sequence[Mapping[str, torch.Tensor]],
    sp_group: Group = None,
    *,
    keep_padding: bool = False,
    attention: Literal["ulysses", "ring"] = "ulysses",
    scaler: torch.amp.GradScaler | None = None,
) -> torch.Tensor:
    """Add to `.grad` the gradient of the mean cross-entropy over all ranks' target tokens.

    Args:
        model: A transformers causal language model: plain, or under DDP or FSDP over *all* ranks, because as far as
            the weights know, a shard of the sequence is a shard of the data.
        microbatches: Equally many on every rank. Each has `input_ids`, and optionally `attention_mask`, `labels` and
            `position_ids`, as for `pack`. In a batch that is packed already, `seq_idx` or `cu_seq_lens_q` may mark
            the documents instead.
        sp_group: The ranks that pass the same microbatches, and split each between them.
        keep_padding: Keep the padding, which leaves sequence parallelism without packing.
        attention: "ulysses", or "ring" for `ring_attention` on zigzag shards, which has no attention dropout.
        scaler: Your GradScaler, if you use one. The gradients are then scaled, and the returned losses are not.

    Returns:
        Each microbatch's term of the mean, summed over ranks: (microbatches,). The terms add up to the loss.

    Raises:
        NotImplementedError: If packing would change what the model computes, or its own loss has other terms.
        ValueError: If the microbatches or the wrapper do not fit the ranks. All ranks raise, and no gradient changes.
    """
    with one_verdict(None) as call:
        if isinstance(microbatches, Mapping) or not microbatches:
            raise ValueError("microbatches must be a list with at least one batch.")
        if attention not in ("ulysses", "ring"):
            raise ValueError(f"attention must be 'ulysses' or 'ring', not {attention!r}.")
        if not torch.is_grad_enabled():
            raise ValueError("sft_step computes gradients, so it cannot run under torch.no_grad().")
        core, device = transformers_model_in(model), next(model.parameters()).device
        owners = Owners(model)
        replicated = _replicated_parameters(model, owners)
        arguments = inspect.signature(core.forward).parameters
        streams = [pack_batch(batch, arguments, device, keep_padding) for batch in microbatches]
        shards = [stream.shard(sp_group, zigzag=attention == "ring") for stream in streams]
        contents = [(s.input_ids.tolist(), s.position_ids.tolist(), s.targets.tolist(), s.lengths) for s in streams]
        call.alike(attention, "All ranks must pass the same value for attention.")
        call.alike(len(streams), "Every rank needs the same number of microbatches.")
        call.alike(contents, "The ranks of one sp_group must pass the same microbatches.", among=ranks_of(sp_group))
        targets = call.share(sum(int((shard.targets != IGNORE).sum()) for shard in shards))
        sp_sizes = call.share(size_of(sp_group))
        expect_ready(call, model, owners, streams, with_loss=True)

    weight, losses = size_of(None) / max(sum(targets), 1), []  # the average will divide by the number of ranks
    with ReplicatedStep(None, model.modules(), [device]) as step:
        step.has_collectives |= max(sp_sizes) > 1
        step.average = Average(replicated, None)
        # DDP is kept from reducing, because it would wait in vain for a parameter that the last microbatch does not
        # use. With a static graph its first backward ignores no_sync, so then it is passed by.
        callee = model.module if isinstance(model, DistributedDataParallel) and model.static_graph else model
        for module in callee.modules():
            if isinstance(module, DistributedDataParallel):
                step.while_running.enter_context(module.no_sync())
        with step.deferring_errors(), one_verdict(sp_group), announcing(sp_group):
            for shard in shards:
                logits = precise(forward_shard(callee, shard, sp_group)[0])  # (tokens, vocabulary)
                loss = F.cross_entropy(logits, shard.targets[0], reduction="sum") * weight  # of no targets 0, not NaN
                step.before_backward([loss], model, is_last=shard is shards[-1])
                with outside_autocast(loss):
                    (loss if scaler is None else scaler.scale(loss)).backward()
                losses.append(loss.detach())
            del logits, loss  # a leaf that the last forward made for itself must go with its graph
        step.finish()
    return all_reduce(torch.stack(losses), None) / size_of(None)


def _replicated_parameters(model: nn.Module, owners: Owners) -> list[nn.Parameter]:
    """The parameters whose gradients `sft_step` must average, because FSDP does not."""
    replicated = []
    for name, parameter in model.named_parameters():
        ownership = owners.of(parameter, name)
        if ownership.manager == "DTensor" and size_of(None) > 1:
            raise ValueError(f"{name} is a DTensor that FSDP2 does not manage. sft_step has no tensor parallelism.")
        needs_average = ownership.needs_average(None, "Wrap the model over dp and sp both.")
        if parameter.requires_grad and (needs_average or ownership.manager == "DDP"):
            replicated.append(parameter)
    return replicated
