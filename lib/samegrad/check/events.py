"""What a process did, in the order in which it did it. This module needs no torch.

The probe writes one stream for each process, and `read_events` gives it back. The tensors of an update are too large
for it: they are in the `Update` that an `OptimizerStep` points at.
"""

import os
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

from samegrad.check.records import Sketches
from samegrad.check.store import Store


class Site(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}, line {self.line}"


NOWHERE = Site("", 0)


@dataclass(kw_only=True)
class Event:
    step: int = 0  # the one that it belongs to, from 1. What follows an optimizer's step belongs to the next.
    update: int = 0  # the index, in `ProcessRecord["updates"]`, of the update that comes next or that this is
    site: Site = NOWHERE  # the innermost line of the user's own code


@dataclass
class Forward(Event):
    """A call of an outermost module that has parameters."""

    model: str  # the name of its class
    graph: bool  # whether gradients were enabled
    training: bool  # False after `model.eval()`
    trainable: bool  # whether any of its parameters needs a gradient
    row_count: int  # of its first input; 0 if that is an activation, as in a later stage of a pipeline
    width: list[int]  # the shape of one row
    rows: list[int]  # a checksum of each, up to 50,000 a step
    inputs: dict[str, int]  # a checksum of each tensor argument that needs no gradient, by keyword or position
    generator: int  # stands for the state of torch's random generators
    reached: bool | None = None  # whether a backward got to its output; None if the output has no graph
    changed_input: bool = False  # whether a call without a graph changed an argument in place
    batch_norms: list[str] = field(default_factory=list)  # that used the statistics of this process's rows alone


@dataclass
class CrossEntropy(Event):
    """The sums are over the targets that count, and are None for very large logits."""

    classes: int
    targets: int
    normalisers: float | None = None  # the sum of each row's logsumexp, which depends on no label and on no order
    picked: float | None = None  # the sum of the logits that the labels point at


@dataclass
class Backward(Event):
    """A call of `backward`, `torch.autograd.backward` or `torch.autograd.grad`, as it begins."""

    losses: list[float]  # without GradScaler's scale. Empty if it carries on a gradient that it was given.
    gradients: Sketches | None = None  # what it added, before any reduction
    terms: dict[str, Sketches] = field(default_factory=dict)  # the same for each term, if the settings ask for it
    term_count: int = 0


@dataclass
class Collective(Event):
    """A call that communicates. DDP's all-reduces, which native code makes, are one event at the end of a backward."""

    name: str  # as in torch.distributed
    ranks: list[int]  # of its group; for `send` and `recv` too
    phase: Literal["forward", "backward", "after"]  # "after" lasts from a backward's end to the next forward
    by: str = ""  # "DDP", "FSDP", "DTensor" or "DeepSpeed"; empty for the script and other libraries
    op: str = ""  # such as "SUM", "AVG" or "MAX"
    dtype: str = ""  # of its first tensor, as in "torch.float32"
    shape: list[int] = field(default_factory=list)  # of the tensor that it sends
    floating: bool = False
    unseen: bool = False  # whether it changes a tensor of the graph in place, of which autograd learns nothing
    gradients: list[str] = field(default_factory=list)  # the keys of the parameters whose own `.grad` it was given


@dataclass
class Clip(Event):
    """A call of torch's `clip_grad_norm_`."""

    norm: float | None  # None for a DTensor, because reading its norm may be a collective
    limit: float
    loss_scale: float  # GradScaler's, whether or not it has been divided out


@dataclass
class OptimizerStep(Event):
    optimizer: str  # the class's full name; empty for an update written by hand
    state: dict[str, float] = field(default_factory=dict)  # with `--resume`: the norms of the state that it found


@dataclass
class SkippedStep(Event):
    """GradScaler has left a step out."""


@dataclass
class SchedulerStep(Event):
    scheduler: str  # the name of its class
    count: int  # its `last_epoch` afterwards
    rates: list[float]  # of the parameter groups afterwards
    metric: float | None  # what a plateau schedule was given


@dataclass
class Save(Event):
    path: str  # empty if it is not known


@dataclass
class Load(Event):
    what: Literal["file", "model", "optimizer", "scheduler"]  # the last three are calls of `load_state_dict`
    path: str = ""


@dataclass
class EpochEnd(Event):
    """A DataLoader that feeds the training has run out or begun again, or the loop over epochs has gone round."""


@dataclass
class Evaluation(Event):
    """Follows the forwards of a trained model that built no graph, or ran in eval mode, between two steps."""

    rows: list[int]
    communicates: bool  # whether the script called a collective during or after them
    scalars: list[float]  # that were read out of tensors meanwhile
    printed: str


@dataclass
class Uninitialised(Event):
    """Weights that still held no values at their model's first forward. The site is where they got their memory."""

    names: list[str]


E = TypeVar("E", bound=Event)


def read_events(store: Store, run: int, rank: int = 0) -> list[Event]:
    return list(store.read_log(run, f"events{rank}"))


def only(kind: type[E], events: list[Event]) -> list[E]:
    return [event for event in events if isinstance(event, kind)]
