"""AdamW's state outside a step: as a script sees it, in a buffer of another layout, and on the group's first rank."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from samegrad.kernels._common.groups import ranks_of
from samegrad.kernels.zero.core import PARTS, Slices
from samegrad.kernels.zero.flat_buffer import numbers_of
from samegrad.kernels.zero.sliced import sliced_gather, sliced_scatter


class Moments:
    """Fills an optimizer's `state` with each parameter's step, and views of this rank's part of its moments."""

    def __init__(self, slices: Slices, state: dict[torch.Tensor, Any]) -> None:
        self._slices = slices
        self._counts = torch.zeros(len(slices.parameters), dtype=torch.float64, device="cpu")
        self._own = {piece.name: piece for piece in slices.buffer.pieces(slices.start, slices.buffer.slice_length)}
        self._views: dict[str, dict[str, torch.Tensor]] = {}
        for (name, parameter), count in zip(slices.parameters.items(), self._counts):
            place = self._own[name].in_stretch if name in self._own else slice(0)
            self._views[name] = {"step": count} | {part: slices.shards[part][place] for part in PARTS[1:]}
            state[parameter] = {part: view.detach() for part, view in self._views[name].items()}
        self.count_steps()

    def count_steps(self) -> None:
        self._counts.copy_(self._counts.new_tensor([self._slices.steps[name] for name in self._views]))

    @torch.no_grad()
    def read(self, state: dict[torch.Tensor, Any]) -> Counter[str]:
        """Take over what the script has put in a view's place, or zeros if it deleted one. Returns the counts."""
        for name, views in self._views.items():
            entry = state.setdefault(self._slices.parameters[name], {})
            for part, view in views.items():
                value = torch.as_tensor(entry.get(part, 0))
                if value.data_ptr() != view.data_ptr() or value.shape != view.shape:
                    if value.ndim and value.shape != view.shape:  # it has the parameter's shape
                        own = self._own[name].in_parameter if name in self._own else slice(0)
                        value = numbers_of(value).reshape(math.prod(self._slices.buffer.layout[name]))[own]
                    entry[part] = view.copy_(value).detach()
        self._slices.steps = Counter(dict(zip(self._views, map(int, self._counts.tolist()))))
        return self._slices.steps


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
