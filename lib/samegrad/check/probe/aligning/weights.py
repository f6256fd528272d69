"""Keeps the single process on the ranks' track: it starts from their weights, and takes over their new ones.

It also steps with their gradient, once its own is stored. Both sides then apply their optimizer to the same numbers, so
the updates can be compared closely, where Adam would otherwise blow up the rounding in a gradient that is nearly zero.
The ranks themselves are never changed, so a divergence between them stays.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from samegrad.check.probe.aligning.layout import OwnWeight, assemble, find_layout, start_values
from samegrad.check.probe.measuring import sketch
from samegrad.check.probe.measuring.inventory import Entry
from samegrad.check.records import Layout, ParameterStep, Piece, ProcessRecord
from samegrad.check.store import Store

_FEWEST_VALUES, _STANDARD_ERRORS, _LEAST_CHANGE = 32, 6.0, 0.02  # that show two initialisations to differ in scale


class History:
    """Looks up the n-th time that a process stepped one of its parameters."""

    def __init__(self, records: list[ProcessRecord]) -> None:
        self._records = records
        self._updates: dict[tuple[int, str], list[int]] = defaultdict(list)
        for rank, record in enumerate(records):
            for index, update in enumerate(record["updates"]):
                for key in update["parameters"]:
                    self._updates[rank, key].append(index)

    def updates_of(self, piece: Piece) -> list[int]:
        return self._updates.get((piece["rank"], piece["key"]), [])

    def step(self, piece: Piece, count: int) -> ParameterStep:
        return self._records[piece["rank"]]["updates"][self.updates_of(piece)[count]]["parameters"][piece["key"]]

    def stepping(self, replicas: list[list[Piece]], count: int) -> list[list[Piece]]:
        """The replicas that got as far as this step."""
        return [replica for replica in replicas if all(len(self.updates_of(piece)) > count for piece in replica)]


def pooled(gradients: list[torch.Tensor | None], like: torch.Tensor) -> torch.Tensor:
    """The replicas' mean or their sum, whichever is nearer to `like`: what an optimizer that reduces would use."""
    total = torch.zeros(like.shape, dtype=torch.promote_types(like.dtype, torch.float32), device="cpu")
    for gradient in gradients:
        if gradient is not None:
            total += gradient
    return min(total / len(gradients), total, key=lambda candidate: float(torch.dist(candidate, like.cpu())))


def other_scale(theirs: torch.Tensor, own: torch.Tensor) -> float | None:
    """The ratio of two random tensors' RMS, unless they may well have been drawn from one distribution."""
    squares = [each.detach().cpu().double().square() for each in (theirs, own) if each.is_floating_point()]
    if len(squares) < 2 or own.numel() < _FEWEST_VALUES or not all(0 < each.mean() < math.inf for each in squares):
        return None
    ratio = math.sqrt(squares[0].mean() / squares[1].mean())
    error = math.hypot(*(float(each.std() / each.mean()) for each in squares)) / (2 * math.sqrt(own.numel()))
    return ratio if abs(math.log(ratio)) > max(_STANDARD_ERRORS * error, _LEAST_CHANGE) else None


class Follower:
    def __init__(
        self, store: Store, ranks: list[ProcessRecord], is_same_script: bool, cannot_sketch: Callable[[], Any]
    ) -> None:
        self._sketched, self._cannot_sketch = any(each.get("sketched") for each in ranks), cannot_sketch
        self.layout = Layout(replicas={}, guessed=[], misfits={}, loaded=False, scales={})
        self._store, self._ranks, self._is_same_script = store, ranks, is_same_script
        self._history = History(ranks)
        self._first_values = [start_values(record) for record in ranks]

    def match(self, entries: list[Entry], trained: list[Entry], load: bool) -> None:
        """Find the entries' counterparts on the ranks and, with `load`, give the parameters their start values."""
        values = {entry: value for entry in entries if (value := entry.weight.read()) is not None}
        wanted = set(trained)
        own = {entry.key: OwnWeight(value, entry.info["aliases"], entry in wanted) for entry, value in values.items()}
        earlier, self.layout = self.layout, find_layout(self._store, own, self._ranks)
        self.layout["guessed"] = sorted({*earlier["guessed"], *self.layout["guessed"]})  # once loaded, values agree
        self.layout["loaded"], self.layout["scales"] = earlier["loaded"], earlier["scales"]
        for entry, value in values.items():
            is_split = any(each[0]["dim"] is not None for each in self.layout["replicas"].get(entry.key, []))
            if self._sketched and is_split and sketch.is_large(value):
                self._cannot_sketch()  # a rank that cuts its shard by hand does not know where in the whole it lies
        if not load or any(entry.key not in self.layout["replicas"] for entry in trained if entry in values):
            return
        for entry, value in values.items():
            if not entry.info["buffer"] and (replicas := self.layout["replicas"].get(entry.key)):
                start = assemble(self._store, replicas[0], lambda p: self._first_values[p["rank"]][p["key"]])
                if start is not None and not torch.equal(start.to(value.dtype), value.cpu()):
                    self._note_scale(entry.key, start, value)
                    entry.weight.write(start)
                    self.layout["loaded"] = True

    def _note_scale(self, key: str, theirs: torch.Tensor, own: torch.Tensor) -> None:
        """Where a script sets a weight again after building its optimizer, `own` may be a value that it discards."""
        replicas = self.layout["replicas"][key]
        is_final = not any(self._ranks[each["rank"]]["weights"][each["key"]].get("set_late") for each in replicas[0])
        is_divided = len(replicas) < len(self._ranks)
        if self._is_same_script and is_divided and is_final and (scale := other_scale(theirs, own)):
            self.layout["scales"][key] = scale

    def give_gradient(self, entry: Entry, count: int, own: str, scale: float) -> None:
        """`scale` is the loss scale that a fused optimizer has yet to divide out."""
        gradients = self._tensors(entry, count, lambda step: step["gradient"])
        if not gradients or (first := gradients[0]) is None:
            return
        synchronised = all(each is not None and torch.equal(each, first) for each in gradients[1:])
        gradient = first if synchronised else pooled(gradients, self._store.get(own))
        gradient = gradient if scale == 1 else gradient * scale
        entry.weight.write_gradient(_whole(entry, gradient, entry.weight.read_gradient))

    def take_over(self, entry: Entry, count: int) -> None:
        weights = self._tensors(entry, count, lambda step: step["after"])
        if weights and weights[0] is not None:
            entry.weight.write(_whole(entry, weights[0], entry.weight.read))

    def _tensors(
        self, entry: Entry, count: int, field: Callable[[ParameterStep], str | None]
    ) -> list[torch.Tensor | None]:
        replicas = self._history.stepping(self.layout["replicas"].get(entry.key, []), count)
        return [assemble(self._store, each, lambda piece: field(self._history.step(piece, count))) for each in replicas]


def _whole(entry: Entry, theirs: torch.Tensor, read_own: Callable[[], torch.Tensor | None]) -> torch.Tensor:
    """Of a condensed tensor, only the sampled elements can be taken over."""
    if list(theirs.shape) == entry.info["shape"] or (own := read_own()) is None:
        return theirs
    return sketch.with_sample(own, theirs)
