"""AdamW's state outside a step: as a script sees it, in a buffer of another layout, and on the group's first rank."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from samegrad.kernels._common.groups import ranks_of
from samegrad.kernels.zero.core import PARTS, Slices
from samegrad.kernels.zero.sliced import sliced_gather, sliced_scatter


class Moments:
    """Fills an optimizer's `state` with views of this rank's part of each parameter's moments, which may be empty."""

    def __init__(self, slices: Slices, state: dict[torch.Tensor, Any]) -> None:
        self._slices, self._views = slices, {}
        own = {piece.name: piece.in_stretch for piece in slices.buffer.pieces(slices.start, slices.buffer.slice_length)}
        for name, parameter in slices.parameters.items():
            self._views[name] = {part: slices.shards[part][own.get(name, slice(0))] for part in PARTS[1:]}
            state[parameter] = dict(self._views[name])

    def follow(self, state: dict[torch.Tensor, Any]) -> list[str]:
        """Start afresh for each parameter whose entry the script has removed, as torch would. Returns their names."""
        removed = [name for name, parameter in self._slices.parameters.items() if not state.get(parameter)]
        for name in removed:
            state[self._slices.parameters[name]] = {part: view.zero_() for part, view in self._views[name].items()}
            self._slices.steps[name] = 0
        for name, views in self._views.items():
            if list(map(id, state[self._slices.parameters[name]].values())) != list(map(id, views.values())):
                raise ValueError(f"The state of {name} was replaced. Change it in place, or delete it to start afresh.")
        return removed


def carry_over(old: Slices, new: Slices) -> None:
    """Copy the state of each parameter's first numbers. All cuts move, so each old slice is passed round."""
    new.steps, length = old.steps, old.buffer.slice_length
    own = {piece.name: piece for piece in new.buffer.pieces(new.start, new.buffer.slice_length)}
    for part, shard in old.shards.items():
        for owner in range(old.size if length else 0):
            passed = shard.to(new.device) if owner == old.rank else torch.empty_like(shard, device=new.device)
            if old.size > 1:
                dist.broadcast(passed, group=old.group, group_src=owner)
            for source in old.buffer.pieces(owner * length, length):
                if target := own.get(source.name):
                    first = max(source.in_parameter.start, target.in_parameter.start)
                    count = max(min(source.in_parameter.stop, target.in_parameter.stop) - first, 0)
                    values = passed[source.in_stretch][first - source.in_parameter.start :][:count]
                    new.shards[part][target.in_stretch][first - target.in_parameter.start :][:count] = values


def gather(slices: Slices, sliced: bool) -> dict[str, dict[str, torch.Tensor]]:
    """Each part of the state by name, on the CPU of the group's first rank. The other ranks get nothing."""
    state, move = {}, sliced_gather if sliced or slices.size == 1 else dist.gather
    for part, shard in slices.shards.items():
        rows = _rows(slices, sliced)
        move(shard, list(rows) or None, ranks_of(slices.group)[0], slices.group)
        rows = rows.cpu()
        state[part] = slices.buffer.split(rows.view(-1)) if slices.rank == 0 else {}
    return state


def scatter(slices: Slices, state: Mapping[str, Any], sliced: bool) -> None:
    """The reverse of `gather`. Only the first rank's `state` is read."""
    rows, move = _rows(slices, sliced), sliced_scatter if sliced or slices.size == 1 else dist.scatter
    for part, shard in slices.shards.items():
        if slices.rank == 0:
            slices.buffer.read({name: tensor.reshape(-1) for name, tensor in state[part].items()}, 0, rows.view(-1))
        move(shard, list(rows) or None, ranks_of(slices.group)[0], slices.group)


def _rows(slices: Slices, on_cpu: bool) -> torch.Tensor:
    """Room for every rank's slice, on the first rank."""
    shape = slices.size if slices.rank == 0 else 0, slices.buffer.slice_length
    return torch.empty(shape, dtype=slices.dtype, device="cpu" if on_cpu else slices.device)
