"""The techniques, as functions for your own model in a plain torchrun script.

`group=None` means the default group, or one process where none is initialised. Every rank of the group must
make the call. Nothing here starts a group, seeds, prints or turns autocast on.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from samegrad.kernels.broadcast import broadcast_weights
from samegrad.kernels.contrastive import LogitScale, contrastive_loss
from samegrad.kernels.gather import gather_with_grad
from samegrad.kernels.gradcache import gradcache_step
from samegrad.kernels.hf_attention import packed_logits
from samegrad.kernels.llama import llama_layers
from samegrad.kernels.packing import pack
from samegrad.kernels.replicas import check_replicas
from samegrad.kernels.scaling import global_mean, sum_over_ranks, token_weighted
from samegrad.kernels.sft import sft_step
from samegrad.kernels.sliced import sliced_gather, sliced_scatter
from samegrad.kernels.sync import all_reduce_gradients
from samegrad.kernels.trimming import plan_chunks
from samegrad.kernels.ulysses import ulysses_attention
from samegrad.kernels.zero import ShardedAdamW

if TYPE_CHECKING:
    from samegrad.kernels.checkpoint import load_checkpoint, save_checkpoint
    from samegrad.kernels.pipeline import Pipeline

__all__ = [
    "LogitScale",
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
    "save_checkpoint",
    "sft_step",
    "sliced_gather",
    "sliced_scatter",
    "sum_over_ranks",
    "token_weighted",
    "ulysses_attention",
]

_SLOW_TO_IMPORT = {"Pipeline": "pipeline", "load_checkpoint": "checkpoint", "save_checkpoint": "checkpoint"}


def __getattr__(name: str) -> Any:
    if name not in _SLOW_TO_IMPORT:
        raise AttributeError(f"module 'samegrad.kernels' has no attribute {name!r}")
    return getattr(import_module(f"samegrad.kernels.{_SLOW_TO_IMPORT[name]}"), name)
