"""A step of several backwards on replicas, which ends with averaged gradients on all ranks or changes nothing."""

import contextlib
import gc
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from samegrad.kernels._common import torch_internals
from samegrad.kernels._common.exchange import Verdict, digest, exchange, one_verdict
from samegrad.kernels._common.groups import Group, is_sharded, ranks_of, size_of
from samegrad.kernels._common.ownership import Owners, communicates, fingerprints
from samegrad.kernels._common.wire import announcing
from samegrad.kernels._safety.transaction import Transaction
from samegrad.kernels.data_parallel.core import give_zeros_to_partly_used, reduce_gradients
from samegrad.kernels.data_parallel.overlap import Average
from samegrad.kernels.data_parallel.sync import expect_equal, weights_of

OUTSIDE_FSDP = (
    "{} is used outside the forward of the FSDP module that holds it, so FSDP would not reduce its gradient. "
    "Keep what only the loss uses, such as a LogitScale, outside that module."
)


class ReplicatedStep(Transaction):
    """Inside its block: set or propose `average`, run the backwards after `before_backward`, and then `finish`.

    Each gradient is averaged exactly once: by its wrapper, or else by the step.
    """

    def __init__(self, group: Group, modules: Iterable[nn.Module] = (), devices: Iterable[torch.device] = ()) -> None:
        self.group, self.average = group, Average([], group)  # all ranks must give it the same tensors in one order
        self.is_shared: dict[torch.Tensor, bool] = {}  # for each input; the others are this rank's own data
        self.has_collectives = False  # in its forwards and backwards
        self.while_running = contextlib.ExitStack()  # closed after the last backward
        self._error: Exception | None = None
        self._holds_ddp = False
        self._taken_from_ddp: set[torch.Tensor] = set()
        self._hooked: list[DistributedDataParallel] = []
        super().__init__(modules, devices)
        self.modules = self.state.modules  # all that the step runs, in the order found

    def __exit__(self, raised: type | None, *_: object) -> None:
        self.while_running.close()
        for tensor, gradient in self.average.earlier.items() if raised else ():
            tensor.grad = gradient  # it may have moved into a bucket
        super().__exit__(raised)

    def add(self, modules: Iterable[nn.Module]) -> None:
        super().add(modules := list(modules))
        if communicates(modules):
            self.has_collectives = True
            self.while_running.enter_context(announcing(self.group))
        if self._holds_ddp:
            self.hold_ddp(modules)

    def hold_ddp(self, modules: Iterable[nn.Module]) -> None:
        """Keep DDP from reducing, in these and all later modules. It communicates, so the ranks must agree on the call.

        DDP would wait in vain for any parameter that the last backward misses, so the step averages in its place. Only
        a replica with a communication hook reduces its own gradients, afterwards.
        """
        self._holds_ddp = True
        for replica in (each for each in modules if isinstance(each, DistributedDataParallel)):
            if replica.require_backward_grad_sync:  # the caller has not put it under no_sync()
                self.while_running.callback(setattr, replica, "require_forward_param_sync", True)  # as after any step
                if torch_internals.has_communication_hook(replica):
                    self._hooked.append(replica)
                else:
                    self._taken_from_ddp |= torch_internals.reduced_by_ddp(replica)
            self.while_running.enter_context(replica.no_sync())
            torch_internals.catch_up(replica)  # or the ranks would do so at different chunks, or inside a trial

    @contextlib.contextmanager
    def deferring_errors(self) -> Iterator[None]:
        """An error ends the block, and reaches all ranks at the next verdict."""
        try:
            yield
        except Exception as error:
            if size_of(self.group) == 1 or (self.has_collectives and self._reaches_beyond_group()):
                raise
            # The others may be in a collective of the user's own, and the verdict that meets it may end this process.
            logging.getLogger(__name__).warning("This rank's step has failed with %r. It will tell the others.", error)
            self._error = self._error or error

    def _reaches_beyond_group(self) -> bool:
        """Under tensor parallelism, ranks outside the group wait for this one, and would keep all from a verdict."""
        parameters: list[Any] = [each for module in self.modules for each in module.parameters(recurse=False)]
        meshes = {each.device_mesh for each in parameters if is_sharded(each)}
        return not all(set(mesh.mesh.flatten().tolist()) <= set(ranks_of(self.group)) for mesh in meshes)

    @contextlib.contextmanager
    def verdict(self) -> Iterator[Verdict]:
        with one_verdict(self.group) as verdict:
            if self._error is not None:
                raise self._error
            yield verdict

    def propose_average(self, verdict: Verdict) -> None:
        """Before the backwards: have the weights compared, and begin the average of the tensors that are known by now.

        If the ranks know of different ones, they begin none, and pair them up by their values when the step ends.
        """
        owners = Owners(*self.modules)
        model = nn.ModuleDict({f"{type(each).__name__}#{index}": each for index, each in enumerate(self.modules)})
        weights = weights_of(model, owners)  # frozen ones, and those that a wrapper averages, count too
        known, named = {each: name for each, name in self._unaveraged(owners).items() if name}, set(weights.values())
        layout = [(name, each.shape, each.dtype) for each, name in known.items()]

        def begin(layouts: list[int]) -> None:
            self.average = Average(list(known) if len(set(layouts)) == 1 else [], self.group)

        verdict.judge(digest([layout, _keys_of([each for each in known if each not in named])]), begin)
        expect_equal(verdict, weights, owners)

    def before_backward(self, outputs: Sequence[torch.Tensor], model: nn.Module, is_last: bool) -> None:
        """`model` holds the FSDP2 units that the backward from `outputs` passes through."""
        used = self.watch(outputs)
        if self.has_collectives:
            give_zeros_to_partly_used(model, used, self.group)
        elif is_last:  # buckets leave at times that depend on the rank, so they must not get among other collectives
            self.while_running.enter_context(self.average.sending_during(outputs))

    def finish(self) -> None:
        """Average the gradients, also those of the tensors that `average` does not have."""
        self.while_running.close()
        if self.has_collectives:  # a rank that has failed must see the others through theirs, before any bucket leaves
            with self.verdict():
                pass
        is_routine = False  # as a rule there is nothing to tell, and the last bucket's flag replaces a verdict
        with contextlib.suppress(Exception):  # `_pair` will raise it again, on all ranks
            is_routine = bool(self.average.earlier) and self._error is None and not self._found_later()
        self.average.send_rest(alarm=not is_routine)
        others = self._pair() if self.average.wait() or not is_routine else []
        self.average.commit()
        reduce_gradients(others, self.group)
        for replica in self._hooked:
            _synchronise(replica)

    def _unaveraged(self, owners: Owners) -> dict[torch.Tensor, str | None]:
        """The trainable tensors that neither a wrapper nor `average` has, with their names. An input has none."""
        parameters = dict.fromkeys(each for module in self.modules for each in module.parameters(recurse=False))
        others = dict.fromkeys(each for each in (*self.is_shared, *self.leaves) if self.is_shared.get(each, True))
        return {
            tensor: None if tensor in self.is_shared and tensor not in parameters else owners.of(tensor).name
            for tensor in parameters | others
            if is_trainable(tensor) and tensor not in self.average.earlier
            if tensor in self._taken_from_ddp or owners.of(tensor).needs_average(self.group)
        }

    def _found_later(self) -> dict[torch.Tensor, str | None]:
        """After the backwards: what is still to be averaged. Raises a ValueError if a gradient would get past FSDP2."""
        owners, reached = Owners(*self.modules), set(self.leaves) if size_of(self.group) > 1 else set()
        for parameter in (each for module in self.modules for each in torch_internals.fsdp2_parameters(module)):
            left_behind = parameter.reduces and parameter.gathered is not None and parameter.gathered.grad is not None
            if left_behind or parameter.shard in reached:
                raise ValueError(OUTSIDE_FSDP.format(owners.of(parameter.shard).name))
        return self._unaveraged(owners) if size_of(self.group) > 1 else {}

    def _pair(self, is_last_attempt: bool = False) -> list[torch.Tensor]:
        """A bare tensor has no name that the ranks share, so they recognise it by its shape and values.

        An input that the ranks do not all hold is each one's own data, and is left alone.
        """
        with self.verdict() as verdict:
            names = self._found_later()
            keys = dict(zip(names, _keys_of(list(names))))
            required = verdict.share([(keys[each], name) for each, name in names.items() if name is not None])
            inputs = verdict.share({keys[each] for each, name in names.items() if name is None})
        if problem := _disagreement(required):
            if is_last_attempt:
                raise ValueError(problem)
            del names, keys
            gc.collect()  # the odd one may be a forward's own leaf, which only a reference cycle keeps alive
            return self._pair(is_last_attempt=True)
        everywhere = set.intersection(*inputs)
        return sorted((each for each in names if names[each] or keys[each] in everywhere), key=keys.__getitem__)


def is_trainable(tensor: torch.Tensor) -> bool:
    """FSDP1 puts views in its parameters' places, which are no leaves."""
    return tensor.requires_grad and not nn.parameter.is_lazy(tensor) and tensor.is_leaf


def _keys_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Numbers that are equal for tensors of the same shape, dtype and values."""
    return [digest((each.shape, each.dtype, values)) for each, values in zip(tensors, fingerprints(tensors))]


def _disagreement(by_rank: list[list[tuple[int, str]]]) -> str | None:
    """Why the ranks' tensors, each a key and a name, cannot be paired up, or None if they can."""
    keys = [[key for key, _ in on_rank] for on_rank in by_rank]
    for other in range(1, len(by_rank)):
        for has, lacks in ((0, other), (other, 0)):
            for key in Counter(keys[has]) - Counter(keys[lacks]):
                return (
                    f"Rank {has} trains {dict(by_rank[has])[key]}, but rank {lacks} has no tensor with the same "
                    "values, so its gradient cannot be averaged. Give all ranks the same start weights, by one seed or "
                    "by DDP. If only some ranks use a tensor from outside the model, make it a parameter of the model. "
                    "A tensor of which each rank has its own, such as an expert, is not supported."
                )
        if keys[other] != keys[0] and len(set(keys[0])) < len(keys[0]):
            return (
                "The ranks use their trainable tensors in different orders, and some have equal values, so they cannot "
                "be paired up. Make them parameters of one module, and pass that."
            )
    return None


def _synchronise(replica: DistributedDataParallel) -> None:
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
