"""The techniques, as functions for your own model in a plain torchrun script.

`group=None` means the default group, or one process where none is initialised. Every rank of the group must
make the call. Nothing here starts a group, seeds, prints or turns autocast on.
"""

import atexit
from importlib import import_module
from typing import TYPE_CHECKING, Any

from samegrad.kernels._common.at_exit import wait_for_gloo_threads
from samegrad.kernels.contrastive.gather import gather_with_grad
from samegrad.kernels.contrastive.loss import LogitScale, contrastive_loss
from samegrad.kernels.data_parallel.scaling import global_mean, sum_over_ranks, token_weighted
from samegrad.kernels.data_parallel.sync import all_reduce_gradients
from samegrad.kernels.experts.gradients import reduce_moe_gradients
from samegrad.kernels.experts.layer import MixtureOfExperts
from samegrad.kernels.gradcache.chunking import plan_chunks
from samegrad.kernels.gradcache.step import gradcache_step
from samegrad.kernels.pipeline.llama import llama_layers
from samegrad.kernels.replicas import check_replicas
from samegrad.kernels.sequence.packing import pack
from samegrad.kernels.sequence.ring import ring_attention
from samegrad.kernels.sequence.sft import packed_logits, sft_step
from samegrad.kernels.sequence.ulysses import ulysses_attention
from samegrad.kernels.weights.broadcast import broadcast_weights
from samegrad.kernels.zero.optimizer import ShardedAdamW
from samegrad.kernels.zero.sliced import sliced_gather, sliced_scatter

if TYPE_CHECKING:
    from samegrad.kernels.checkpoint.save_load import load_checkpoint, save_checkpoint
    from samegrad.kernels.pipeline.runner import Pipeline

__all__ = [
    "LogitScale",
    "MixtureOfExperts",
    "Pipeline",
    "ShardedAdamW",
    "all_reduce_gradients",
    "broadcast_weights",
    "check_replicas",
    "contrastive_loss",
    "gather_with_grad",
    "global_mean",
    "gradcache_step",
    "llama_layers",
    "load_checkpoint",
    "pack",
    "packed_logits",
    "plan_chunks",
    "reduce_moe_gradients",
    "ring_attention",
    "save_checkpoint",
    "sft_step",
    "sliced_gather",
    "sliced_scatter",
    "sum_over_ranks",
    "token_weighted",
    "ulysses_attention",
]

_SLOW_TO_IMPORT = {
    "Pipeline": "pipeline.runner",
    "load_checkpoint": "checkpoint.save_load",
    "save_checkpoint": "checkpoint.save_load",
}

atexit.register(wait_for_gloo_threads)


def __getattr__(name: str) -> Any:
    if name not in _SLOW_TO_IMPORT:
        raise AttributeError(f"module 'samegrad.kernels' has no attribute {name!r}")
    return getattr(import_module(f"samegrad.kernels.{_SLOW_TO_IMPORT[name]}"), name)
