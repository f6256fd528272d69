"""Sees to it that each gradient of a GradCache step is averaged exactly once: by its wrapper, or else by the step."""

import contextlib
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from samegrad.kernels._common import torch_internals
from samegrad.kernels._common.exchange import Verdict, digest, exchange
from samegrad.kernels._common.graph import stored_tensors
from samegrad.kernels._common.groups import Group
from samegrad.kernels._common.ownership import Owners
from samegrad.kernels._common.torch_internals import delays_all_reduce
from samegrad.kernels.data_parallel.overlap import Average
from samegrad.kernels.data_parallel.step import OUTSIDE_FSDP, ReplicatedStep, is_trainable, keys_of
from samegrad.kernels.data_parallel.sync import expect_equal, weights_of


class WrappedStep(ReplicatedStep):
    """A step over the modules that it turns out to run. Inside its block, DDP reduces nothing.

    DDP would wait in vain for any parameter that the last backward misses, so the step averages in its place. Only a
    replica with a communication hook reduces its own gradients, afterwards.
    """

    def __init__(self, group: Group) -> None:
        self.hooked: list[DistributedDataParallel] = []
        self.stored_earlier: set[torch.Tensor] = set()  # what the modules held before their first forward
        self._holds_ddp = False
        super().__init__(group)

    def add(self, modules: Iterable[nn.Module]) -> None:
        """Refuses wrappers that do not fit GradCache or the group."""
        modules = [module for module in modules if module not in self.state.modules]
        owners = Owners(*modules)
        for module in modules:
            if isinstance(module, DistributedDataParallel) and (module.static_graph or delays_all_reduce(module)):
                raise ValueError(
                    "GradCache runs many backwards a step, which DDP does not allow with static_graph=True or "
                    "delay_all_reduce_named_params."
                )
            for parameter in filter(is_trainable, module.parameters(recurse=False)):
                owners.of(parameter).needs_average(self.group)  # raises if its wrapper has other ranks
        super().add(modules)
        self.stored_earlier.update(stored_tensors(modules), *(each.buffers(recurse=False) for each in modules))
        if self._holds_ddp:
            self.hold_ddp(modules)

    def hold_ddp(self, modules: Iterable[nn.Module]) -> None:
        """Among these and all later modules. It communicates, so the ranks must be known to agree on the call."""
        self._holds_ddp = True
        for replica in (each for each in modules if isinstance(each, DistributedDataParallel)):
            if replica.require_backward_grad_sync:  # the caller has not put it under no_sync()
                self.while_running.callback(setattr, replica, "require_forward_param_sync", True)  # as after any step
                if torch_internals.has_communication_hook(replica):
                    self.hooked.append(replica)
                else:
                    self.taken_from_ddp |= torch_internals.reduced_by_ddp(replica)
            self.while_running.enter_context(replica.no_sync())
            torch_internals.catch_up(replica)  # or the ranks would do so at different chunks, or inside a trial

    def propose_average(self, verdict: Verdict) -> None:
        """Before the backwards: have the weights compared, and begin the average of the tensors that are known by now.

        If the ranks know of different ones, they begin none, and pair them up by their values when the step ends.
        """
        owners = Owners(*self.modules)
        model = nn.ModuleDict({f"{type(each).__name__}#{index}": each for index, each in enumerate(self.modules)})
        weights = weights_of(model, owners)  # frozen ones, and those that a wrapper averages, count too
        known, named = {each: name for each, name in self.unaveraged(owners).items() if name}, set(weights.values())
        layout = [(name, each.shape, each.dtype) for each, name in known.items()]

        def begin(layouts: list[int]) -> None:
            self.average = Average(list(known) if len(set(layouts)) == 1 else [], self.group)

        verdict.judge(digest([layout, keys_of([each for each in known if each not in named])]), begin)
        expect_equal(verdict, weights, owners)


def require_outside_fsdp1(leaves: set[torch.Tensor], modules: Iterable[nn.Module]) -> None:
    """Refuse a loss whose `leaves` include a parameter of an FSDP1 wrapper among `modules`, which it did not call."""
    if any(unit and not leaves.isdisjoint(unit.tensors) for unit in map(torch_internals.fsdp1_unit, modules)):
        raise ValueError(OUTSIDE_FSDP.format("A parameter"))


def synchronise(replica: DistributedDataParallel) -> None:
    """Run DDP's all-reduce, with its buckets and communication hooks, after all of this rank's backwards.

    DDP reduces nothing until every parameter in its buckets has had a gradient in one backward. No real backward is
    sure to reach them all: it may miss a shared model's other tower, a temperature that only the loss uses, or a
    layer that was frozen after wrapping. So a last backward adds zero to each. The zeros take no memory.
    """
    reduced, sparse = torch_internals.reduced_by_ddp(replica), torch_internals.sparse_parameters(replica)
    parameters = [each for each in replica.parameters() if each in reduced]  # DDP also waits for replaced ones
    has_gradient = exchange([each.grad is not None for each in parameters], replica.process_group)
    used = {parameter for parameter, on_ranks in zip(parameters, zip(*has_gradient)) if any(on_ranks)}
    if not used:
        return
    with contextlib.ExitStack() as stack:
        ends = []
        for each in reduced:
            stack.callback(each.requires_grad_, each.requires_grad)
            each.requires_grad_()
            no_rows = each.new_zeros(0, dtype=torch.long)
            ends.append(F.embedding(no_rows, each, sparse=True) if each in sparse else each.view_as(each))
        replica.reducer.prepare_for_forward()
        replica.reducer.prepare_for_backward(ends)
        torch.autograd.backward(ends, [end.new_zeros(()).expand_as(end) for end in ends])
    for parameter in reduced - used:
        parameter.grad = None  # as in one process, so that weight decay leaves it alone
