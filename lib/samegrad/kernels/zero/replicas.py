"""Which ranks hold replicas of the tensors that ShardedAdamW is given, and which hold other parts of the model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from samegrad.kernels._common.blocks import as_bytes
from samegrad.kernels._common.exchange import exchange, one_verdict
from samegrad.kernels._common.groups import Group, carries, device_of, is_sharded, local, rank_in, ranks_of, size_of
from samegrad.kernels._common.ownership import Owners, differing_tensors, stage_of
from samegrad.kernels._common.torch_internals import version_of

LATER_COPY = " (copy)"  # ends the name of a tied weight that an earlier stage on this rank has too


class Replicas:
    """Names the optimizer's parameters, makes them equal on the ranks of `group`, and sees that they stay so.

    Attributes:
        names, parameters: Each parameter's name, and the reverse.
        across: The groups over which pipeline and tensor parallelism split the model. A norm or an overflow spans them.
        uncounted: The parameters that another rank of those groups counts in a norm.
    """

    def __init__(self, model: nn.Module, given: Iterable[torch.Tensor], group: Group) -> None:
        if group is None:  # for a pipeline's parameters, the default is the replicas of their stage
            staged = next((stage.model() for stage in map(stage_of, given) if stage), None)
            if len(set(exchange(staged is None, None))) > 1:
                raise ValueError("Only some ranks pass parameters of a pipeline. Cut it so that every rank has some.")
            group = None if staged is None else staged.core.dp
        self.group, self._owners = group, Owners(model)
        self.names: dict[torch.Tensor, str] = {}
        self.parameters: dict[str, torch.Tensor] = {}
        self._model_names: dict[torch.Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        self._when_equal: dict[str, object] = {}  # `_state_of` all but the frozen parameters that are a rank's own

    def admit(self, groups: Sequence[Mapping[str, Any]], others: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Name and return the groups' new parameters. They and the `others` get the first rank's values."""
        pairs = (pair for each in groups for pair in zip(each["params"], each.get("param_names", ())))
        known = {parameter: name for parameter, name in pairs if name not in others} | self._model_names
        new: dict[str, torch.Tensor] = {}
        for parameter in dict.fromkeys(p for each in groups for p in each["params"] if p not in self.names):
            name = stage.name if (stage := stage_of(parameter)) else known.get(parameter)
            if name is None or (not stage and (name in new or name in self.parameters)):
                name = f"parameter{len(self.parameters) + len(new)}"
            while name in new or name in self.parameters:
                name += LATER_COPY
            new[name] = parameter
        others = {name: tensor for name, tensor in others.items() if stage_of(tensor) is None}
        replicas = self._start_alike(others | new, {name for name, each in new.items() if each.requires_grad})
        self.parameters |= new
        self.names |= {parameter: name for name, parameter in new.items()}
        self.note_equal(replicas & new.keys())
        self.across = _groups_across(self.names, self.group)
        self.uncounted = {name for name in self._when_equal if not self._counts_here(self.parameters[name])}
        return new

    def require(self, name: str, tensor: torch.Tensor) -> None:
        """Raise a ValueError, on this rank, unless the ranks of the group are meant to hold equal copies."""
        advice = (
            "Under tensor parallelism, pass the data-parallel group. Under FSDP, torch's AdamW shards its state too."
        )
        (ownership := self._owners.of(tensor, name)).require_replicated(self.group, advice)
        if ownership.manager == "ignored by DDP" and size_of(self.group) > 1:
            raise ValueError(f"DDP ignores {name}, so it may be this rank's own. Give it to another optimizer.")
        if tensor.is_meta:
            raise ValueError(f"{name} is on the meta device. Give the model its weights before you make the optimizer.")

    def note_equal(self, names: Iterable[str]) -> None:
        self._when_equal |= {name: _state_of(self.parameters[name]) for name in names}

    def was_changed(self, name: str) -> bool:
        """Whether this rank has changed a replica since it was last known to be equal to the others."""
        return name in self._when_equal and _state_of(self.parameters[name]) != self._when_equal[name]

    def require_equal(self, names: Sequence[str]) -> None:
        """It is a collective."""
        if names and (differing := differing_tensors({name: self.parameters[name] for name in names}, self.group)):
            raise ValueError(f"{differing[0]} was changed outside the optimizer, and differs between ranks.")
        self.note_equal(names)

    def _start_alike(self, tensors: Mapping[str, torch.Tensor], trained: set[str]) -> set[str]:
        """Give all ranks the first rank's replicas, and return their names. Others are refused if `trained`."""
        replicas = {}
        with one_verdict(self.group) as call:
            for name, tensor in tensors.items():
                try:
                    self.require(name, tensor)
                    replicas[name] = local(tensor.detach())
                except ValueError:
                    if name in trained:
                        raise
            call.alike(
                [list(tensors), [(name, each.shape, each.dtype, name in trained) for name, each in replicas.items()]],
                "The ranks of the group must hold the same parameters and buffers, in the same order, and freeze the "
                "same.",
            )
        for tensor in replicas.values():
            if size_of(self.group) > 1 and tensor.numel() > 0 and tensor.layout == torch.strided:
                _broadcast(tensor, self.group)
        return set(replicas)

    def _counts_here(self, parameter: torch.Tensor) -> bool:
        """Of all the copies of a parameter across the model, only one counts in a norm."""
        own = self._owners.of(parameter)
        is_first = all(own.over(group) != "replicated" or rank_in(group) == 0 for group in self.across)
        return own.stage.is_first_copy if own.stage else is_first


def _state_of(parameter: torch.Tensor) -> tuple[int, torch.Size]:
    """It changes with every edit in place, and when `.data` gets another shape."""
    return version_of(parameter), parameter.shape


def _groups_across(parameters: Iterable[Any], replicas: Group) -> list[Group]:
    found: dict[Group, None] = {}
    for parameter in parameters:
        if (stage := stage_of(parameter)) and (staged := stage.model()):
            found[staged.core.pp] = None
        elif is_sharded(parameter):
            found |= dict.fromkeys(parameter.device_mesh.get_all_groups())
    by_ranks = {frozenset(ranks_of(group)): group for group in found if size_of(group) > 1}
    return [group for ranks, group in by_ranks.items() if len(ranks.intersection(ranks_of(replicas))) == 1]


def _broadcast(tensor: torch.Tensor, group: Group) -> None:
    """As bytes, because the backends lack some dtypes."""
    staged = tensor.to(tensor.device if carries(group, tensor.device) else device_of(group)).contiguous()
    dist.broadcast(as_bytes(staged), group=group, group_src=0)
    if staged is not tensor and rank_in(group) != 0:
        for dimension, stride in enumerate(tensor.stride()):
            if stride == 0:  # an expanded buffer holds one value along this dimension, and takes only one
                tensor, staged = tensor.narrow(dimension, 0, 1), staged.narrow(dimension, 0, 1)
        tensor.copy_(staged)
