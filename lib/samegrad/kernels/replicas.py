"""Are the data-parallel replicas still the same model, bit for bit?"""

import hashlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from samegrad.kernels._common.blocks import as_bytes, blocks
from samegrad.kernels._common.exchange import one_verdict
from samegrad.kernels._common.groups import Group, local, rank_in, ranks_of
from samegrad.kernels._common.ownership import Owners
from samegrad.kernels._common.torch_internals import persistent_buffers

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from samegrad.kernels import Pipeline

__all__ = ["ReplicaReport", "check_replicas", "hash_tensor"]

_BLOCK = 1 << 20  # elements on the host at a time
_NAMES_SHOWN = 3


def hash_tensor(tensor: torch.Tensor) -> str:
    """A hash of the dtype, the shape and every bit. Unlike a sum, it tells -0 from 0, and NaN equals itself."""
    digest = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
    for block in blocks(tensor.detach(), _BLOCK):
        digest.update(as_bytes(block).cpu().numpy().data)
    return digest.hexdigest()


@dataclass(frozen=True, repr=False)
class ReplicaReport:
    """What `check_replicas` found. It is true if every tensor that was compared is the same on all ranks."""

    ranks: list[int]  # global
    hashes: dict[str, list[str | None]]  # in the order of `ranks`; None where a rank lacks the parameter
    matches_rank_0: bool  # whether the rank that asked equals the first of the group
    unchecked: tuple[str, ...] = ()  # the buffers in the model's state_dict, which were not compared

    @property
    def odd(self) -> dict[str, list[int] | None]:
        """For each parameter that differs, the ranks outside the majority, or None if there is no majority."""
        found: dict[str, list[int] | None] = {}
        for name, hashes in self.hashes.items():
            common, votes = Counter(hashes).most_common(1)[0]
            if votes < len(hashes):
                others = [rank for rank, each in zip(self.ranks, hashes) if each != common]
                found[name] = others if 2 * votes > len(hashes) else None
        return found

    @property
    def ok(self) -> bool:
        return not self.odd

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self.ok:
            lines = [f"Same replicas: {len(self.hashes)} parameters on {len(self.ranks)} ranks"]
        else:
            lines = [f"Different replicas: {len(self.odd)} of {len(self.hashes)} parameters"]
            lines += [f"  {name}: {self._describe_vote(name, ranks)}" for name, ranks in self.odd.items()]
        if self.unchecked:
            names = ", ".join(self.unchecked[:_NAMES_SHOWN])
            if len(self.unchecked) > _NAMES_SHOWN:
                names += f" and {len(self.unchecked) - _NAMES_SHOWN} more"
            lines.append(f"  Unchecked buffers: {names}. Pass model.state_dict() to compare them too.")
        return "\n".join(lines)

    def _describe_vote(self, name: str, odd_ranks: list[int] | None) -> str:
        if odd_ranks:
            noun = "rank" if len(odd_ranks) == 1 else "ranks"
            return f"odd on {noun} {', '.join(map(str, odd_ranks))}"
        ranks_by_hash: dict[str | None, list[int]] = {}
        for rank, found in zip(self.ranks, self.hashes[name]):
            ranks_by_hash.setdefault(found, []).append(rank)
        return "no majority, " + " against ".join(map(str, ranks_by_hash.values()))

    def plot(self, title: str = "") -> "Figure":
        """The rank × parameter map."""
        from samegrad.plots.replicas import plot_replicas

        return plot_replicas(self, title)


def check_replicas(
    model: "torch.nn.Module | Pipeline | Mapping[str, torch.Tensor]", group: Group = None
) -> ReplicaReport:
    """Hash each parameter, and let the ranks vote on which of them hold a different one.

    Args:
        model: A module, a pipeline, or tensors by name. A sharded tensor counts as this rank's shard. A module's
            buffers may rightly differ between ranks, so the report lists them as unchecked.
        group: The ranks that should hold the same values.

    Raises:
        ValueError: On every rank, if there is nothing to compare, or `group` holds a tensor's shards or other stages.
    """
    tensors: dict[str, torch.Tensor]
    with one_verdict(group) as call:
        if isinstance(model, torch.nn.Module):
            owners = Owners(model, accept_experts=True)
            tensors, unchecked = dict(model.named_parameters()), list(persistent_buffers(model))
        elif hasattr(model, "parameters"):
            owners, unchecked = Owners(), []
            tensors = {owners.of(parameter).name: parameter for parameter in model.parameters()}
        else:
            owners, tensors, unchecked = Owners(accept_experts=True), dict(model), []
        if not tensors:
            raise ValueError("There are no parameters to compare.")
        own_hashes = {}
        for name, tensor in tensors.items():
            owners.of(tensor, name).require_replicated(group)
            own_hashes[name] = hash_tensor(local(owners.gradient_holder(tensor)))
        found = call.share(own_hashes)
    hashes = {name: [each.get(name) for each in found] for on_rank in found for name in on_rank}
    return ReplicaReport(ranks_of(group), hashes, found[rank_in(group)] == found[0], tuple(unchecked))
