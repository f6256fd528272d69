"""Over which ranks a tensor is replicated, sharded or partial, and who averages its gradient.

Kernels ask here instead of guessing from a tensor's type: FSDP1's shards look like ordinary parameters, and so do
FSDP2's between a forward and its backward. A pipeline's stages and a layer's experts mark their own tensors. What this
module does not know, it refuses.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from samegrad.kernels._common import torch_internals
from samegrad.kernels._common.blocks import as_bytes, blocks
from samegrad.kernels._common.exchange import one_verdict
from samegrad.kernels._common.groups import Group, is_sharded, local, ranks_of, size_of

if TYPE_CHECKING:
    from samegrad.kernels.pipeline.whole_model import StagedModel

Layout = Literal["replicated", "sharded", "partial"]
Manager = Literal["nobody", "DDP", "ignored by DDP", "FSDP1", "FSDP2", "DTensor", "Pipeline"]

EXPERT_MARK = "samegrad_expert"  # set on a DTensor that is sharded by expert, over ranks that have their own tokens
# For a stage's parameters, their marks, and for its modules, a weak reference to the group of its replicas. These are
# not attributes, which would travel with a pickled tensor or a copied module.
stage_marks, stage_groups = WeakIdKeyDictionary(), WeakIdKeyDictionary()


@dataclass(frozen=True)
class StageMark:
    """What a parameter of a pipeline's stage says about itself. All ranks are global ranks."""

    name: str  # in the whole model
    replicas: frozenset[int]  # the ranks that run this stage; the pipeline averages the gradient over them
    is_first_copy: bool  # False for a tied weight's later copies, which must not count again in a norm
    model: Callable[[], "StagedModel | None"]  # a weak reference, so that a mark keeps no process group alive


@dataclass(frozen=True)
class Ownership:
    """What is known about one tensor, as this rank sees it. All ranks are global ranks.

    The manager "DTensor" stands for tensor parallelism, and for FSDP2's shards when their module was not given.
    A tensor that is "ignored by DDP" may be a replica or one rank's own expert: see `differing_tensors`.
    """

    name: str
    manager: Manager = "nobody"
    other_shards: frozenset[int] = frozenset()  # the ranks that hold another part of the tensor
    other_terms: frozenset[int] = frozenset()  # the ranks whose values must be added to this one's
    managed_over: tuple[frozenset[int], ...] = ()  # the ranks along each axis on which the manager reduces the gradient
    mesh_ranks: frozenset[int] = frozenset()  # for a DTensor, all the ranks of its mesh
    stage: StageMark | None = None  # for a parameter of a pipeline's stage, whose manager is "Pipeline"

    def over(self, group: Group) -> Layout:
        """How the tensor lies over the ranks of `group`. Ranks that its manager does not span count as replicas."""
        members = ranks_of(group)
        if not self.other_terms.isdisjoint(members):
            return "partial"
        return "replicated" if self.other_shards.isdisjoint(members) else "sharded"

    def require_replicated(self, group: Group, advice: str = "Pass the group of its replicas.") -> None:
        """Raise a ValueError, which ends with `advice`, unless every rank of `group` holds the same part."""
        if self.stage is not None and not self.stage.replicas.issuperset(ranks_of(group)):
            raise ValueError(
                f"{self.name} belongs to the pipeline stage on ranks {sorted(self.stage.replicas)}, and the other "
                "ranks hold other layers. Pass the mesh's 'dp' group, or use pipeline.weights() for the whole model."
            )
        layout = self.over(group)
        if layout != "replicated":
            raise ValueError(f"{self.name} is {layout} over these ranks (by {self.manager}), not replicated. {advice}")

    def needs_average(self, group: Group, advice: str = "") -> bool:
        """Whether a kernel must average the (local) gradient over `group`, because no wrapper does.

        Raises a ValueError if a wrapper reduces it over other ranks, so that neither answer would be right. A caller
        that has no `group` argument of its own gives its `advice`.
        """
        members = set(ranks_of(group))
        axes = [axis for axis in self.managed_over if len(axis) > 1]
        if self.manager == "DTensor":  # a tensor-parallel axis may cross the data-parallel group
            axes = [axis for axis in axes if len(axis & members) > 1]
        if not axes:
            self.require_replicated(group)
            return len(members) > 1
        axes_fill_group = all(axis <= members for axis in axes) and math.prod(map(len, axes)) == len(members)
        if axes_fill_group or self.mesh_ranks == members:
            return False
        spans = " and ".join(str(sorted(axis)) for axis in axes)
        advice = advice or "Pass that group as `group`, or for tensor parallelism the data-parallel group."
        raise ValueError(
            f"{self.manager} reduces the gradient of {self.name} over ranks {spans}, but this call is over ranks "
            f"{sorted(members)}. {advice}"
        )


class Owners:
    """The ownership of the tensors in and around some modules. Making one involves no communication.

    Give the outermost modules, since a wrapper cannot be seen from inside. FSDP2 makes its gathered parameters in
    the first forward, so make the `Owners` after that forward if you will ask about the leaves of a graph.

    The experts of a `MixtureOfExperts` are refused unless `accept_experts`. They look like tensor-parallel shards,
    but their ranks work on different tokens, so no single group is right for averaging such a model's gradients.
    """

    def __init__(self, *modules: nn.Module, accept_experts: bool = False) -> None:
        self._accept_experts = accept_experts
        self._names: dict[torch.Tensor, str] = {}
        self._known: dict[torch.Tensor, Ownership] = {}
        self._shard_of: dict[torch.Tensor, torch.Tensor] = {}
        submodules: dict[nn.Module, None] = {}
        for module in modules:
            if module not in submodules:
                submodules.update(dict.fromkeys(module.modules()))
                for name, tensor in (*module.named_parameters(), *module.named_buffers()):
                    self._names.setdefault(tensor, name)
        for module in submodules:  # outer modules come first, so an inner wrapper has the last word
            self._note_wrapper(module)

    def of(self, tensor: torch.Tensor, name: str | None = None) -> Ownership:
        """Raises a ValueError for a tensor that is spread over ranks in a way that is not known here."""
        name = name or self._name(tensor)
        if hasattr(tensor, EXPERT_MARK) and not self._accept_experts:
            raise ValueError(
                f"The experts in {name} have other replicas than the rest of the model, which this call does not "
                "support. Use reduce_moe_gradients, and one of torch's optimizers."
            )
        ownership = self._known.get(tensor) or _of_unwrapped(tensor, name)
        if mark := stage_of(self.gradient_holder(tensor)):
            elsewhere = ownership.other_shards | (frozenset(ranks_of(None)) - mark.replicas)
            return Ownership(mark.name, "Pipeline", elsewhere, managed_over=(mark.replicas,), stage=mark)
        return ownership

    def gradient_holder(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor whose `.grad` outlasts the backward: the shard for FSDP2's gathered parameter, else itself."""
        return self._shard_of.get(tensor, tensor)

    def _name(self, tensor: torch.Tensor) -> str:
        return self._names.get(tensor) or f"a tensor of shape {list(tensor.shape)}"

    def _note_wrapper(self, module: nn.Module) -> None:
        if isinstance(module, DistributedDataParallel):
            reduced, ranks = torch_internals.reduced_by_ddp(module), frozenset(ranks_of(module.process_group))
            for name, tensor in (*module.module.named_parameters(), *module.module.named_buffers()):
                if tensor in reduced:
                    self._known[tensor] = Ownership(self._name(tensor), "DDP", managed_over=(ranks,))
                elif name in module.parameters_to_ignore and not is_sharded(tensor) and not _foreign_layout(tensor):
                    self._known[tensor] = Ownership(self._name(tensor), "ignored by DDP")
        if unit := torch_internals.fsdp1_unit(module):
            groups = [group for group in (unit.shard_group, unit.replica_group) if group is not None]
            axes = tuple(frozenset(ranks_of(group)) for group in groups)
            others = axes[0] - {torch.distributed.get_rank()} if unit.shard_group is not None else frozenset()
            for tensor in unit.tensors:
                self._known[tensor] = Ownership(self._name(tensor), "FSDP1", others, managed_over=axes)
        for parameter in torch_internals.fsdp2_parameters(module):
            registered = parameter.gathered if parameter.gathered in self._names else parameter.shard
            ownership = _of_dtensor(parameter.shard, self._name(registered), "FSDP2", parameter.mesh)
            self._known[parameter.shard] = ownership
            if parameter.gathered is not None:
                self._known[parameter.gathered] = ownership
                self._shard_of[parameter.gathered] = parameter.shard


def communicates(modules: Iterable[nn.Module]) -> bool:
    """Whether each forward or backward of these modules is a collective, so that all ranks must run equally many."""
    return any(
        hasattr(type(module), "makes_collectives")
        or (isinstance(module, nn.SyncBatchNorm) and module.training)
        or torch_internals.is_a(module, torch_internals.FSDP1, torch_internals.FSDP2, torch_internals.COMPOSABLE_DDP)
        for module in modules
    )


def shard_index(tensor: Any) -> tuple[int, ...]:
    """Which part of a DTensor this rank holds. It is equal on the ranks that hold replicas of that part."""
    here = tensor.device_mesh.get_coordinate() or ()
    return tuple(index for index, placement in zip(here, tensor.placements) if not placement.is_replicate())


def stage_of(tensor: torch.Tensor) -> StageMark | None:
    """None unless the tensor is one of a pipeline's `parameters()`."""
    return stage_marks.get(tensor)


def _of_unwrapped(tensor: Any, name: str) -> Ownership:
    if is_sharded(tensor):
        return _of_dtensor(tensor, name, "DTensor", tensor.device_mesh)
    if cause := _foreign_layout(tensor):
        raise ValueError(f"Cannot tell which ranks hold the same {name}: {cause}.")
    return Ownership(name)


def _of_dtensor(tensor: Any, name: str, manager: Manager, reducing_mesh: Any) -> Ownership:
    ranks, here = tensor.device_mesh.mesh, tensor.device_mesh.get_coordinate()
    if here is None:
        raise ValueError(f"{name} is a DTensor on ranks {ranks.flatten().tolist()}, and this rank is not one of them.")
    everyone = frozenset(ranks.flatten().tolist())
    other_shards: set[int] = set()
    other_terms: set[int] = set()
    for axis, placement in enumerate(tensor.placements):
        if not placement.is_replicate():
            elsewhere = everyone - set(ranks.select(axis, here[axis]).flatten().tolist())
            (other_terms if placement.is_partial() else other_shards).update(elsewhere)
    axes = tuple(frozenset(ranks_of(reducing_mesh.get_group(axis))) for axis in range(reducing_mesh.ndim))
    return Ownership(name, manager, frozenset(other_shards), frozenset(other_terms), axes, everyone)


def _foreign_layout(tensor: torch.Tensor) -> str | None:
    """Why a tensor that looks ordinary cannot be taken for a replica, going by the marks that libraries leave on it."""
    if torch_internals.is_flattened_by_fsdp1(tensor):
        return "FSDP1 has sharded it, and its FullyShardedDataParallel module was not passed"
    if hasattr(tensor, "ds_id"):
        return "DeepSpeed's ZeRO-3 has sharded it"
    if getattr(tensor, "tensor_model_parallel", False):
        return "it is marked as a tensor-parallel shard (tensor_model_parallel=True)"
    if getattr(tensor, "allreduce", True) is False:
        return "it is marked as one rank's expert (allreduce=False)"
    if hasattr(type(tensor), "local_shards"):
        return "it is a ShardedTensor"
    is_plain = type(tensor) is nn.Parameter and tensor.layout == torch.strided
    if is_plain and tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0:
        return "its memory has been freed, as FSDP does after a forward, and its FSDP module was not passed"
    return None


def differing_tensors(tensors: Mapping[str, torch.Tensor], group: Group) -> list[str]:
    """The names of the tensors whose values differ between ranks. It is a collective, and all ranks get one answer.

    Use it where only the values can tell a replica from one rank's own tensor, as for those that DDP ignores.
    Raises a ValueError on all ranks if they do not pass tensors of the same shapes.
    """
    if size_of(group) == 1:
        return []
    with one_verdict(group) as call:
        layout = [(tensor.shape, tensor.dtype) for tensor in tensors.values()]
        call.alike(layout, "Ranks must hold tensors of the same shapes in the same order.")
        by_rank = call.share(fingerprints(tensors.values()))
    return [name for name, found in zip(tensors, zip(*by_rank)) if len(set(found)) > 1]


def fingerprints(tensors: Iterable[torch.Tensor]) -> list[int]:
    """64-bit hashes of the tensors' bits and their order, with one wait for the device. Integer sums are exact."""
    totals = []
    for values in (local(tensor.detach()).to_dense() for tensor in tensors):
        factors = torch.from_numpy(_factors()[: values.nbytes // 4 + 1]).to(values.device)
        totals.append(torch.zeros((), dtype=torch.int64, device=values.device))
        for data in map(as_bytes, blocks(values, 4 * len(_factors()) // values.element_size())):
            if len(data) % 4 or data.storage_offset() % 4:  # it is read as words of 4 bytes
                data = torch.cat([data, data.new_zeros(-len(data) % 4)])
            words = data.view(torch.int32).long()
            totals[-1].mul_(1_000_003).add_(words.mul_(factors[: len(words)]).sum())
    return torch.stack([total.to(totals[0].device) for total in totals]).tolist() if totals else []


@functools.cache
def _factors() -> np.ndarray:
    """An odd random factor for each word of a block."""
    return np.random.RandomState(0).randint(1 << 62, size=1 << 18, dtype=np.int64) * 2 + 1
