"""Fits gradients to their parts: what each backward of each rank, and each term of the loss, added to them.

Everything here works on sketches. Each parameter is scaled to the same size first, so that a small one counts too.
"""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from samegrad.check.diagnosis.activity import Activity
from samegrad.check.diagnosis.pairing import Comparison, Step
from samegrad.check.probe.measuring.sketch import WIDTH, sketch
from samegrad.check.records import ParameterStep, Sketches

_SPARE_NUMBERS = 3  # that a fit of several weights must have beyond them; with fewer, anything would fit
Part = tuple[int, int]  # a rank, and which of its backward passes in the step, from 0
Weights = dict[Part, float]


@dataclass
class Block:
    """A parameter, or one shard of it if the script has sharded it by hand."""

    label: str
    reference: torch.Tensor  # the single process's gradient
    actual: dict[int, torch.Tensor]  # on each rank that holds the block
    # The parts are multiplied by what the single process multiplies its own by after the backward, as in clipping.
    parts: dict[Part, torch.Tensor] = field(default_factory=dict)
    terms: dict[str, dict[Part, torch.Tensor]] = field(default_factory=dict)
    own_parts: dict[Part, torch.Tensor] = field(default_factory=dict)  # the single process's, as those of a rank 0
    own_terms: dict[str, torch.Tensor] = field(default_factory=dict)  # the single process's, which add up to its own
    previous: torch.Tensor | None = None  # the ranks' gradient in the step before
    is_watched: bool = False  # whether parts can be seen at all, so that having none means something

    @property
    def first(self) -> torch.Tensor:
        return next(iter(self.actual.values()))

    @property
    def size(self) -> float:
        return max(float(each.norm()) for each in (self.reference, *self.actual.values())) or 1.0

    def from_rank(self, rank: int) -> torch.Tensor:
        return total([vector for part, vector in self.parts.items() if part[0] == rank])


Reader = Callable[[Block], torch.Tensor | None]


def total(vectors: Sequence[torch.Tensor] | Mapping[Any, torch.Tensor]) -> torch.Tensor:
    values = vectors.values() if isinstance(vectors, Mapping) else vectors
    return sum(values, torch.zeros(WIDTH, dtype=torch.float64, device="cpu"))


def joined(blocks: Sequence[Block], read: Reader) -> torch.Tensor:
    """One vector for all the blocks. Where `read` gives None, it has zeros."""
    vectors = [total([]) if (vector := read(block)) is None else vector / block.size for block in blocks]
    return torch.cat(vectors or [total([])])


def fit(target: torch.Tensor, columns: Sequence[torch.Tensor], slack: float) -> list[float] | None:
    """The weights with which the columns add up to the target, or None if more than `slack` of it is left over."""
    if not columns or not target.any():
        return None
    matrix = torch.stack(list(columns), dim=1)
    numbers = int(matrix.any(dim=1).sum())
    if not (matrix.isfinite().all() and target.isfinite().all()) or 1 < len(columns) > numbers - _SPARE_NUMBERS:
        return None
    weights = torch.linalg.lstsq(matrix, target[:, None], rcond=1e-5, driver="gelsd").solution[:, 0]
    return weights.tolist() if (matrix @ weights - target).norm() <= slack * target.norm() else None


def multiple(target: torch.Tensor, of: torch.Tensor, slack: float) -> float | None:
    weights = fit(target, [of], slack)
    return weights[0] if weights else None


def weights_of(
    blocks: list[Block],
    target: Reader,
    slack: float,
    parts: Callable[[Block], dict[Part, torch.Tensor]] = lambda block: block.parts,
) -> Weights:
    """With which the parts add up to the target, the same in all blocks. Empty if none do."""
    found = sorted({part for block in blocks for part in parts(block)})
    columns = [joined(blocks, lambda block, part=part: parts(block).get(part)) for part in found]  # type: ignore[misc]
    wanted = joined(blocks, target)
    # Ranks that compute the same gradient give equal columns, and a small tensor has too few numbers for many weights.
    if columns and (weight := multiple(wanted, torch.stack(columns).sum(0), slack)) and wanted.count_nonzero() > 1:
        return dict.fromkeys(found, weight)
    return dict(zip(found, fit(wanted, columns, slack) or []))


def usual(values: Sequence[float], slack: float) -> float | None:
    """The value that more than half of these have."""
    if not values:
        return None
    middle = statistics.median_low(values)
    return middle if 2 * sum(math.isclose(each, middle, rel_tol=slack) for each in values) > len(values) else None


def read_blocks(
    comparison: Comparison, step: Step, keys: list[str], field: Callable[[ParameterStep], str | None]
) -> list[Block]:
    """`field` says which of a parameter's stored gradients is meant."""
    ranks = {rank: _Sketched(comparison, activity, rank) for rank, activity in step.activities.items()}
    single = _Sketched(comparison, step.activity, 0)
    blocks: list[Block] = []
    for key in keys:
        reference = comparison.load(field(step.single["parameters"][key]))
        own_scale = multiple(_sketch(reference), total(single.gradients(key)), comparison.tolerance)
        by_shard: dict[tuple[int, ...], Block] = {}
        for piece in (piece for replica in comparison.stepped(step, key) for piece in replica):
            if (shard := tuple(piece["indices"])) not in by_shard:
                wanted = reference
                if reference is not None and piece["dim"] is not None:
                    wanted = reference.index_select(piece["dim"], torch.tensor(shard, dtype=torch.int64, device="cpu"))
                by_shard[shard] = Block(comparison.labels[key], _sketch(wanted), {}, is_watched=bool(own_scale))
                if count := step.counts.get(key, 0):
                    earlier = comparison.history.step(piece, count - 1)["gradient"]
                    by_shard[shard].previous = _sketch(comparison.load(earlier))
            block, rank = by_shard[shard], piece["rank"]
            record = comparison.record(step, key, piece)
            block.actual[rank] = _sketch(comparison.load(field(record)))
            scale, block.own_parts = own_scale or 1.0, single.gradients(key) if piece["dim"] is None else {}
            block.parts |= {part: scale * each for part, each in ranks[rank].gradients(piece["key"]).items()}
            for name, vectors in ranks[rank].terms(piece["key"]).items():
                block.terms.setdefault(name, {}).update({part: scale * each for part, each in vectors.items()})
            if piece["dim"] is None:
                block.own_terms = {name: scale * total(each) for name, each in single.terms(key).items()}
        for block in by_shard.values():  # a framework may hide on the ranks what is plain in the single process
            block.is_watched &= any(ranks[rank].has_any for rank in block.actual)
        blocks += by_shard.values()
    return blocks


def _sketch(tensor: torch.Tensor | None) -> torch.Tensor:
    return total([]) if tensor is None else sketch(tensor).double()


class _Sketched:
    """The sketches of one process in one step, without those that are zero."""

    def __init__(self, comparison: Comparison, activity: Activity, rank: int) -> None:
        def load(sketches: Sketches | None) -> dict[str, torch.Tensor]:
            rows = zip(sketches["keys"], comparison.store.get(sketches["stored"]).double()) if sketches else ()
            return {key: row for key, row in rows if row.any()}

        backwards = {(rank, index): each for index, each in enumerate(activity.backwards)}
        self._gradients = {part: load(each.gradients) for part, each in backwards.items()}
        self._terms = [
            (part, name, load(term)) for part, each in backwards.items() for name, term in each.terms.items()
        ]
        self.has_any = any(self._gradients.values())

    def gradients(self, key: str) -> dict[Part, torch.Tensor]:
        return {part: found[key] for part, found in self._gradients.items() if key in found}

    def terms(self, key: str) -> dict[str, dict[Part, torch.Tensor]]:
        result: dict[str, dict[Part, torch.Tensor]] = {}
        for part, name, found in self._terms:
            if key in found:
                result.setdefault(name, {})[part] = found[key]
        return result
