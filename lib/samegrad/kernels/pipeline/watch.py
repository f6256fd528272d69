"""Watches a rank through one step, for what would make the gradient differ from one process's.

A loss function may bring in trainable tensors, such as a learned temperature. They belong to no stage: nothing would
average their gradient, a split backward would skip them, and only the last stage's ranks would ever see it. So it is
taken apart here, and given to every rank when the step ends.
"""

import gc
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from samegrad.kernels._common.autocast import outside_autocast
from samegrad.kernels._common.exchange import Verdict, one_verdict
from samegrad.kernels._common.graph import leaves_of, nodes_behind
from samegrad.kernels._common.ownership import Owners, fingerprints
from samegrad.kernels._safety.transaction import Transaction
from samegrad.kernels.data_parallel.core import reduce_gradients
from samegrad.kernels.pipeline.torch_internals import LossFunction
from samegrad.kernels.pipeline.whole_model import StagedModel


class StepWatch(Transaction):
    """Inside its block each `.grad` starts as None, or the sum over tied copies would count earlier steps again.

    `in_loss` has the loss's tensors from earlier steps, in the same order on all ranks. New ones are added to it.
    """

    def __init__(self, model: StagedModel, loss_fn: LossFunction, in_loss: list[torch.Tensor], is_split: bool) -> None:
        self._model, self._loss_fn, self._in_loss, self._batch_is_split = model, loss_fn, in_loss, is_split
        self._earlier: dict[torch.Tensor, torch.Tensor | None] = {}
        self._set_aside([*model.core.parameters(), *in_loss])
        super().__init__(model.core.own.modules(), [model.core.device])
        self._hooks = [stage.register_forward_hook(self._after_forward, prepend=True) for stage in model.core.own]
        self._of_stages = WeakIdKeyDictionary()  # their inputs and parameters, which under FSDP2 are gathered ones
        self._of_loss: dict[torch.Tensor, torch.Tensor] = {}  # this rank's terms of their gradients
        self._example: tuple[torch.Tensor, torch.Tensor] | None = None  # arguments that reached a new tensor

    def __exit__(self, raised: type | None, *_: object) -> None:
        for hook in self._hooks:
            hook.remove()
        super().__exit__(raised)
        for tensor, gradient in self._earlier.items():
            if raised or tensor.grad is None:
                tensor.grad = gradient
            elif gradient is not None:
                tensor.grad = gradient.add_(tensor.grad)

    def _set_aside(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            if tensor not in self._earlier:
                self._earlier[tensor], tensor.grad = tensor.grad, None

    def _after_forward(self, stage: nn.Module, inputs: Any, output: torch.Tensor | Exception) -> None:
        if isinstance(output, torch.Tensor):
            self._of_stages.update(own := dict.fromkeys([*stage.parameters(), *leaves_of(*inputs)]))
            self.watch([output], ignoring=own)

    def loss(self, as_sum: Callable[..., torch.Tensor], output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        """One microbatch's loss, after `as_sum(loss, output, target)`."""
        end_of_model = output.grad_fn  # the loss may write to the output
        loss = self._loss_fn(output, target)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise TypeError(f"loss_fn must give a tensor with one number, not {loss!r:.100}.")
        nodes = nodes_behind([loss], stop=end_of_model)
        tensors = [node.variable for node in nodes if hasattr(node, "variable") and node.variable is not output]
        if tensors and (any(self._model.stands_for(tensors)) or any(each in self._of_stages for each in tensors)):
            raise ValueError(
                "loss_fn uses parameters of the model, or something that a layer has stored. It runs only in the last "
                "stage, and the stages are copies, so that gradient would be lost. Use weight_decay, or let the layers "
                "pass the term on as a part of their output."
            )
        loss = as_sum(loss, output, target)
        if not set(tensors) <= set(self._in_loss):
            self._example = output.detach().cpu(), target.cpu()
        self._set_aside(tensors)
        with outside_autocast(loss):
            terms = torch.autograd.grad(loss, tensors, retain_graph=True, materialize_grads=True) if tensors else ()
        self._of_loss |= {each: self._of_loss.get(each, 0) + term for each, term in zip(tensors, terms)}
        return loss

    def check(self, verdict: Verdict) -> None:
        """Raise a ValueError if a stage used a tensor that no optimizer would see, or kept state between rows."""
        if self.leaves:  # one that a forward has made, as `enable_input_require_grads` does, is gone with its graph
            gc.collect()
        for tensor in self.leaves:
            raise ValueError(
                f"A stage uses a trainable tensor of shape {list(tensor.shape)} that is not a parameter of its "
                "layers, so its gradient would be lost or incomplete. Register it as a parameter of the layer that "
                "uses it, and reach it through `self`: the stages are copies."
            )
        for buffer in self.state.changed() if self._batch_is_split else ():
            raise ValueError(
                f"The forward changes the buffer {buffer}, as BatchNorm and spectral_norm do in training mode. One "
                "process would change it once, for the whole batch, and a pipeline for each microbatch. Put that "
                "layer in eval mode before you make the Pipeline."
            )
        self._examples = verdict.share(self._example)

    def share_gradients(self, factor: float) -> None:
        """After the verdict, give each of the loss's tensors `factor` times the sum of all ranks' terms."""
        if example := next(filter(None, self._examples), None):
            with one_verdict(None) as call:  # by running the same example, all ranks find their copies in one order
                loss = self._loss_fn(*(each.to(self._model.core.device) for each in example))
                found = dict.fromkeys([*self._in_loss, *leaves_of(loss)])
                if not self._of_loss.keys() <= found.keys():
                    raise ValueError(
                        "loss_fn uses trainable tensors that change from call to call, so the ranks cannot match "
                        "them. Make them parameters of the model's last layer."
                    )
                for tensor in found:
                    Owners().of(tensor, "A trainable tensor in loss_fn").require_replicated(None, "Leave it unsharded.")
                values = [(each.shape, each.dtype) for each in found], fingerprints(found)
                call.alike(values, "The trainable tensors in loss_fn differ between the ranks. Seed the ranks alike.")
            self._in_loss[:] = found
            self._set_aside(found)
        for tensor in self._in_loss:  # this replaces whatever the schedule's own backwards have added
            tensor.grad = self._of_loss[tensor] * factor if tensor in self._of_loss else None
        reduce_gradients(self._in_loss, None, op="sum")
