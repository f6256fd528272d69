"""torch's pipeline stage, made to behave alike in all releases. The pipeline's private names of torch are all here."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partialmethod
from typing import Any

import torch
from torch import nn
from torch.distributed import pipelining
from torch.utils import checkpoint

from samegrad.kernels._common.groups import Group
from samegrad.kernels._common.ownership import communicates
from samegrad.kernels._common.torch_internals import FSDP2, base_of, fsdp2_records, is_a, pytree
from samegrad.kernels.data_parallel.core import give_zeros_to_partly_used
from samegrad.kernels.data_parallel.overlap import Average
from samegrad.kernels.pipeline.schedules import Action

LossFunction = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
StageTrial = Callable[["StageModule", torch.Tensor], torch.Tensor]  # it takes the place of `StageModule.run`


class StageModule(nn.Sequential):
    """A stage's layers."""

    def forward(self, hidden: torch.Tensor, trial: StageTrial | None = None) -> torch.Tensor | Exception:
        """An exception is returned and not raised, so that FSDP2's hooks around the layers still run."""
        try:
            return self.run(hidden) if trial is None else trial(self, hidden)
        except Exception as error:
            return error

    def run(self, hidden: torch.Tensor) -> torch.Tensor:
        output = super().forward(hidden.clone())  # a layer may write to its input, which is a leaf or the caller's
        if not isinstance(output, torch.Tensor):
            raise TypeError(f"A stage must end with a layer that returns one tensor, not a {type(output).__name__}.")
        if output.stride() != torch.empty(output.shape, device="meta").stride() or base_of(output) is not output:
            return output.clone(memory_format=torch.contiguous_format)  # torch cannot send or detach every view
        return output


class Step:
    """What a rank's stages share during one step. It keeps their first exception, for all ranks to raise at the end."""

    def begin(self, loss_fn: LossFunction, record: list[Action] | None) -> None:
        self.loss_fn, self.record = loss_fn, record
        self.averages: dict[int, Average] = {}
        self.failures: list[Exception] = []
        self.passed_back: set[int] = set()  # the stages that have had a gradient for their input

    def end(self) -> tuple[Exception | None, set[int]]:
        found = next(iter(self.failures), None), self.passed_back
        vars(self).clear()
        return found

    def loss(self, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        try:
            return self.loss_fn(output, target)
        except Exception as error:
            self.failures.append(error)
            return output.sum() * 0


class Stage(pipelining.PipelineStage):
    """It always sends what its neighbours wait for: zeros after an exception, or where there is no gradient.

    `examples` has a tensor like each stage's input, and one like the last stage's output. Without them torch would
    find the shapes by a forward and a backward of its own, in which an exception leaves the other ranks waiting.
    """

    def __init__(
        self, module: StageModule, index: int, examples: Sequence[torch.Tensor], step: Step, pp: Group, dp: Group
    ) -> None:
        self._takes, self._gives, self._step, self._dp = examples[index], examples[index + 1], step, dp
        self._backwards = 0
        count = len(examples) - 1
        received = self._takes if index == 0 else _as_message(self._takes)
        sent = self._gives if index == count - 1 else _as_message(self._gives)
        super().__init__(module, index, count, examples[0].device, received, sent, group=pp)

    def forward_maybe_with_nosync(self, received: torch.Tensor) -> torch.Tensor:
        output = self.submod(received.to(self._takes.dtype))
        if isinstance(output, torch.Tensor) and (output.shape, output.dtype) != (self._gives.shape, self._gives.dtype):
            output = ValueError(
                f"Stage {self.stage_index} gave {output.dtype} {list(output.shape)} in place of {self._gives.dtype} "
                f"{list(self._gives.shape)}. What passes between stages may depend on the inputs' shape alone."
            )
        if isinstance(output, Exception):
            self._step.failures.append(output)
            output = torch.zeros_like(self._gives, device=self.device)
        return output if self.is_last and not output.is_floating_point() else _as_message(output)

    def backward_maybe_with_nosync(self, kind: str, arguments: Any, last_backward: bool = False) -> Any:
        """`kind` is "full", or "input" and later "weight". It returns the input's gradient and what is left to do."""
        self._backwards += kind != "input"
        average, is_final = self._step.averages[self.stage_index], self._backwards == self.chunks
        sending: Any = contextlib.nullcontext()
        if is_final and kind == "full" and not communicates(self.submod.modules()):
            outputs = pytree.tree_leaves(arguments["stage_output"])
            sending = average.sending_during(list(filter(torch.is_tensor, outputs)))
        if kind == "input" and not _can_split_backward(*arguments["stage_output"], *arguments["input_values"]):
            kind = "full"
            if self.is_last:  # a full backward takes the loss itself
                arguments = arguments | {"stage_output": arguments["stage_output"][0]}
        try:
            with torch.autocast(self.device.type, enabled=False), sending:
                gradients, weights_to_do = super().backward_maybe_with_nosync(kind, arguments, last_backward)
        except Exception as error:
            self._step.failures.append(error.__cause__ if isinstance(error.__cause__, Exception) else error)
            gradients, weights_to_do = (None,), None
        if is_final:
            self._backwards = 0
            average.send_rest()
            if is_a(self.submod, FSDP2):
                _prepare_reduction(self.submod, self._dp)
        if kind != "weight" and not self.is_first:
            [gradient], [received] = gradients, arguments["input_values"]
            self._step.passed_back |= set() if gradient is None else {self.stage_index}
            gradients = (torch.zeros_like(received) if gradient is None else gradient.contiguous(),)
        return gradients, weights_to_do or []

    def _get_init_p2p_neighbors_ops(self) -> list[Any]:
        """At the turn of a V, torch 2.10 and 2.11 greet the next stage on the same rank, which gloo cannot do."""
        return [op for op in super()._get_init_p2p_neighbors_ops() if op.group_peer != self.group_rank]

    def _record(self, name: str, kind: str, microbatch: int, *args: Any, **kwargs: Any) -> Any:
        """A schedule's own `pipeline_order` is no substitute for this record: it is not always what runs."""
        method = getattr(super(), name)
        if self._step.record is None:
            return method(microbatch, *args, **kwargs)
        kind, start = kind if kwargs.get("full_backward", True) else "input backward", self._now()
        result = method(microbatch, *args, **kwargs)
        self._step.record.append(Action(kind, self.group_rank, self.stage_index, microbatch, start, self._now()))
        return result

    forward_one_chunk: Any = partialmethod(_record, "forward_one_chunk", "forward")
    backward_one_chunk: Any = partialmethod(_record, "backward_one_chunk", "backward")
    backward_weight_one_chunk: Any = partialmethod(_record, "backward_weight_one_chunk", "weight backward")

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        return time.time()


def _prepare_reduction(unit: Any, group: Group) -> None:
    """Leave an FSDP2 unit as finished backwards do, and with gradients for the same parameters on all ranks.

    torch 2.16 skips or refuses the reduction after a backward that failed.
    """
    state = unit._get_fsdp_state()
    state._state_ctx.post_backward_final_callback_queued = False
    state._training_state = type(state._training_state).IDLE
    records = [pair for pair in fsdp2_records(unit) if getattr(pair[1], "_unsharded_param", None) is not None]
    kept_apart = [each for _, each in records if hasattr(each, "to_accumulated_grad_if_needed")]  # in older releases
    used = {each._unsharded_param for _, each in records if each._unsharded_param.grad is not None}
    used |= {each._unsharded_param for each in kept_apart if each.unsharded_accumulated_grad is not None}
    give_zeros_to_partly_used(unit, used, group)
    for parameter_group, _ in records:
        parameter_group._post_backward_pending = True
    for parameter in kept_apart:  # this gives the zeros the dtype of the reduction
        parameter.accumulate_unsharded_grad_if_needed()
        parameter.to_accumulated_grad_if_needed()


def _as_message(tensor: torch.Tensor) -> torch.Tensor:
    """torch runs a backward in every stage, so all that travels must take a gradient. Integers go as float64."""
    if tensor.requires_grad:
        return tensor
    return (tensor if tensor.is_floating_point() or tensor.is_complex() else tensor.double()).detach().requires_grad_()


def _can_split_backward(output: Any, received: torch.Tensor) -> bool:
    """Whether torch can compute the gradient of the stage's input apart from those of its weights.

    It finds each weight at the place where it joins the way from the input to `output`. So there must be such a way,
    and each weight must join it only once. That node then runs twice, which a custom one may not survive. A checkpoint
    would be recomputed for each weight, and a reentrant one hides its weights altogether.
    """
    root = output.grad_fn if isinstance(output, torch.Tensor) else output.node  # or the edge that leads to it
    consumers: dict[Any, set[Any]] = defaultdict(set)
    nodes = [] if root is None else [root]
    for node in nodes:  # both walks add to their list as they go
        for source in {source for source, _ in node.next_functions} - {None}:
            nodes += [] if source in consumers else [source]
            consumers[source].add(node)
    on_the_way = [node for node in consumers if getattr(node, "variable", None) is received]
    for node in on_the_way:
        on_the_way += consumers.pop(node, ())
    joints = {node for each in consumers.values() for node in each}.intersection(on_the_way)
    if any(map(is_custom, joints)) or any(map(_is_recomputed, nodes)):
        return False
    return bool(on_the_way) and all(len(each) == 1 for each in consumers.values())


def is_custom(node: Any) -> bool:
    """Whether this node of a graph belongs to an autograd function that is written in Python, or is compiled."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def _is_recomputed(node: Any) -> bool:
    hooks = (getattr(getattr(node, name), "unpack_hook", None) for name in _saved_names(node.__class__))
    return hasattr(node, "run_function") or checkpoint.__name__ in (getattr(each, "__module__", "") for each in hooks)


@cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def has_backward_hooks(owner: nn.Module | torch.Tensor) -> bool:
    if isinstance(owner, nn.Module):
        return bool(owner._backward_hooks or owner._backward_pre_hooks)
    return bool(owner._backward_hooks or owner._post_accumulate_grad_hooks)


def saved(node: Any, name: str) -> Any:
    """What a node of the autograd graph has saved for its backward under this name, or None."""
    return getattr(node, f"_saved_{name}", None)
