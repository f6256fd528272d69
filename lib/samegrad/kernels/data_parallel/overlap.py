"""An average of gradients that travels while the last backward still runs, as DistributedDataParallel's does.

A backward finishes the last layer's gradient first. So the tensors are put into buckets in reverse order, and each
bucket starts its all-reduce as soon as it is complete. All ranks start the buckets in the same order, whichever tensors
they have used. A step then takes about max(backward, all-reduce), plus the last bucket's time.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from samegrad.kernels._common.graph import has_reentrant_checkpoint, leaves_of
from samegrad.kernels._common.groups import Group, local, size_of
from samegrad.kernels.data_parallel.core import BUCKET_BYTES, buckets_of, dense_local_gradient, reduce_gradients

_BUCKETS = 8  # a smaller model gets smaller buckets, or little would be left to overlap with
_LEAST_BYTES = 1 << 20


class Average:
    """One step's average of replicas' gradients. Make it before the step's first backward.

    A gradient moves out of `.grad` into its bucket, so it is never held twice. Whatever a backward adds to `.grad`
    after that is averaged on its own at the end. A wrong guess at the last backward thus costs only time.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], group: Group) -> None:
        self._group = group
        self.earlier = {tensor: tensor.grad for tensor in tensors if size_of(group) > 1}  # the mean goes into these
        size = min(max(sum(tensor.nbytes for tensor in tensors) // _BUCKETS, _LEAST_BYTES), BUCKET_BYTES)
        # Vectors go last. They are small, and a model often lists a norm after the layers that its output feeds.
        self._waiting = list(buckets_of(sorted(reversed(self.earlier), key=lambda tensor: tensor.ndim < 2), size))
        self._sent: list[tuple[list[torch.Tensor], torch.Tensor, Any]] = []  # a bucket, its numbers, and the Work
        self._had: dict[torch.Tensor, tuple[bool, bool]] = {}  # whether this rank had a dense gradient, or a sparse one
        self._marks: dict[torch.Tensor, Any] = {}  # a gradient's class and attributes, by which ShardedAdamW watches it

    @contextlib.contextmanager
    def sending_during(self, outputs: Sequence[torch.Tensor]) -> Iterator[None]:
        """For the last backward, which starts from `outputs`. It must make no other collective on the group."""
        awaited = set(self.earlier)
        if awaited and outputs and not has_reentrant_checkpoint(*outputs):  # which would hide some of the leaves
            awaited &= set(leaves_of(*outputs))

        def note_gradient(tensor: torch.Tensor | None) -> None:
            awaited.discard(tensor)
            while len(self._waiting) > 1 and awaited.isdisjoint(self._waiting[0]):
                self._send()

        with contextlib.ExitStack() as hooks:
            for tensor in awaited:
                hooks.callback(tensor.register_post_accumulate_grad_hook(note_gradient).remove)
            note_gradient(None)
            yield

    def send_rest(self, alarm: bool = False) -> None:
        """Call it after the last backward, even one that failed. `wait` tells all ranks of any rank's `alarm`."""
        while self._waiting:
            self._send(alarm)

    @torch.no_grad()
    def _send(self, alarm: bool = False) -> None:
        bucket, parts = self._waiting.pop(0), []
        for tensor in bucket:
            is_sparse = tensor.grad is not None and tensor.grad.is_sparse
            self._had[tensor] = tensor.grad is not None and not is_sparse, is_sparse
            parts.append(dense_local_gradient(tensor).as_subclass(torch.Tensor).reshape(-1))
            self._marks[tensor], tensor.grad = (type(tensor.grad), vars(tensor.grad)), None
        if not self._waiting:  # the last bucket carries flags, which saves an exchange of their own
            has_more = any(tensor.grad is not None for tensor in self.earlier)
            flags = [alarm, has_more, *(flag for pair in self._had.values() for flag in pair)]
            parts.append(parts[0].new_tensor(flags))
        flat = torch.cat(parts).div_(size_of(self._group))  # first, so that half precision does not overflow
        self._sent.append((bucket, flat, dist.all_reduce(flat, group=self._group, async_op=True)))

    def wait(self) -> bool:
        """Whether any rank has raised the alarm. Without tensors or other ranks nothing travels, and it is False."""
        for *_, work in self._sent:
            work.wait()
        flags: list[bool] = [False, False]
        if self._sent:
            flags = self._sent[-1][1][-2 - 2 * len(self._had) :].ne(0).tolist()
        alarm, self._has_more, *kinds = flags
        self._had = dict(zip(self._had, zip(kinds[::2], kinds[1::2])))
        return bool(alarm)

    @torch.no_grad()
    def commit(self) -> None:
        """Put the means into `.grad`, after `wait`. A gradient that no rank had stays None."""
        if self._has_more:
            reduce_gradients(list(self.earlier), self._group)
        while self._sent:
            bucket, flat, _ = self._sent.pop()
            for tensor in bucket:
                more, tensor.grad = tensor.grad, self.earlier[tensor]
                gradient = dense_local_gradient(tensor)
                gradient.copy_(flat[: gradient.numel()].view(gradient.shape))
                tensor.grad.__class__, tensor.grad.__dict__ = self._marks[tensor]
                flat, (is_dense, is_sparse) = flat[gradient.numel() :], self._had[tensor]
                if more is not None:
                    gradient += local(more)
                    is_dense, is_sparse = is_dense or not more.is_sparse, True
                if not is_dense:
                    tensor.grad = gradient.to_sparse(1) if is_sparse else None
