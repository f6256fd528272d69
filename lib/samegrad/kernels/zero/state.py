"""AdamW's state outside a step: as a script sees it, in a buffer of another layout, and on the group's first rank."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from samegrad.kernels._common.groups import Group, ranks_of
from samegrad.kernels.zero.core import PARTS, Slices
from samegrad.kernels.zero.flat_buffer import numbers_of
from samegrad.kernels.zero.sliced import sliced_gather, sliced_scatter


class ShardedState(Slices):
    """Slices, with what is done to them between steps."""

    def __init__(self, parameters: Mapping[str, torch.Tensor], group: Group) -> None:
        super().__init__(parameters, group)
        self.own = {piece.name: piece for piece in self.buffer.pieces(self.start, self.buffer.slice_length)}
        self._counts = torch.zeros(len(parameters), dtype=torch.float64, device="cpu")
        self._shown: dict[str, dict[str, torch.Tensor]] = {}
        for name, count in zip(parameters, self._counts):
            place = self.own[name].in_stretch if name in self.own else slice(0)
            self._shown[name] = {"step": count} | {part: self.shards[part][place] for part in PARTS[1:]}

    def show(self, state: dict[torch.Tensor, Any]) -> None:
        """Fill an optimizer's `state` with each parameter's step, and views of this rank's part of its moments."""
        state.clear()
        for name, views in self._shown.items():
            state[self.parameters[name]] = {part: view.detach() for part, view in views.items()}
        self.show_steps()

    def show_steps(self) -> None:
        self._counts.copy_(self._counts.new_tensor([self.steps[name] for name in self._shown]))

    @torch.no_grad()
    def take_over(self, state: dict[torch.Tensor, Any]) -> Counter[str]:
        """Take what the script has put in a view's place, or zeros if it deleted one. Returns the counts of steps."""
        for name, views in self._shown.items():
            entry = state.setdefault(self.parameters[name], {})
            for part, view in views.items():
                value = torch.as_tensor(entry.get(part, 0))
                if value.data_ptr() != view.data_ptr() or value.shape != view.shape:
                    if value.ndim and value.shape != view.shape:  # it has the parameter's shape
                        own = self.own[name].in_parameter if name in self.own else slice(0)
                        value = numbers_of(value).reshape(math.prod(self.buffer.layout[name]))[own]
                    entry[part] = view.copy_(value).detach()
        self.steps = Counter(dict(zip(self._shown, map(int, self._counts.tolist()))))
        return self.steps

    def carry_over(self, old: Slices) -> None:
        """Copy the state of each parameter's first numbers. All cuts move, so each old slice is passed round."""
        self.steps, length = old.steps, old.buffer.slice_length
        for (part, shard), owner in itertools.product(old.shards.items(), range(self.size if length else 0)):
            passed = shard.to(self.device) if owner == self.rank else torch.empty_like(shard, device=self.device)
            if self.size > 1:
                dist.broadcast(passed, group=self.group, group_src=owner)
            for source in old.buffer.pieces(owner * length, length):
                if target := self.own.get(source.name):
                    first = max(source.in_parameter.start, target.in_parameter.start)
                    count = max(min(source.in_parameter.stop, target.in_parameter.stop) - first, 0)
                    values = passed[source.in_stretch][first - source.in_parameter.start :][:count]
                    self.shards[part][target.in_stretch][first - target.in_parameter.start :][:count] = values

    def gather(self, shard: torch.Tensor, sliced: bool) -> dict[str, torch.Tensor]:
        """One part of the state by name, on the CPU of the group's first rank. The other ranks get nothing."""
        rows, move = self._rows(sliced), sliced_gather if sliced or self.size == 1 else dist.gather
        move(shard, list(rows) or None, ranks_of(self.group)[0], self.group)
        return self.buffer.split(rows.cpu().view(-1)) if self.rank == 0 else {}

    def scatter(self, state: Mapping[str, Any], sliced: bool) -> None:
        """Fill all parts from what `gather` gave for each. Only the first rank's `state` is read."""
        rows, move = self._rows(sliced), sliced_scatter if sliced or self.size == 1 else dist.scatter
        for part, shard in self.shards.items():
            if self.rank == 0:
                self.buffer.read({name: tensor.reshape(-1) for name, tensor in state[part].items()}, 0, rows.view(-1))
            move(shard, list(rows) or None, ranks_of(self.group)[0], self.group)

    def _rows(self, on_cpu: bool) -> torch.Tensor:
        """Room for every rank's slice, on the first rank."""
        shape = self.size if self.rank == 0 else 0, self.buffer.slice_length
        return torch.empty(shape, dtype=self.dtype, device="cpu" if on_cpu else self.device)
