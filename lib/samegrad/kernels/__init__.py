"""The techniques, as functions for your own model in a plain torchrun script.

`group=None` means the default group, or one process where none is initialised. Every rank of the group must
make the call. Nothing here starts a group, seeds, prints or turns autocast on.
"""

from samegrad.kernels.contrastive import LogitScale, contrastive_loss
from samegrad.kernels.gather import gather_with_grad
from samegrad.kernels.gradcache import gradcache_step
from samegrad.kernels.scaling import global_mean, sum_over_ranks, token_weighted
from samegrad.kernels.sync import all_reduce_gradients

__all__ = [
    "LogitScale",
    "all_reduce_gradients",
    "contrastive_loss",
    "gather_with_grad",
    "global_mean",
    "gradcache_step",
    "sum_over_ranks",
    "token_weighted",
]
