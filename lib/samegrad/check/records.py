"""What the probe is told, and what it writes down. Each record is stored as JSON; a tensor appears as its store key.

A comparison is two runs that share a store: first the ranks, and then the single process, which reads their records.
A weight appears under its key, a name that depends on no wrapper and on no variable of the script.
"""

from typing import Literal, NamedTuple, NotRequired, TypedDict

SINGLE, RANKS = 0, 1  # the numbers of the two runs
DEFAULT_STEPS = 3  # compared at least, unless the user gives a number
STEP_LIMIT = 10  # compared at most, while a trained parameter has yet to get a gradient


class Growth(TypedDict):
    """How the single process's batch is enlarged, for a script whose batch size is for each rank."""

    rows: int  # in one rank's batch
    factor: int  # the number of ranks with rows of their own
    divisors: dict[str, float]  # by place: those of a summed loss that may be the configured batch size
    at: Literal["loader", "next", "model"]  # its DataLoaders take larger batches, or it gets the ranks' there


class Settings(TypedDict):
    """How both runs of one comparison are probed."""

    steps: int | None  # None goes on until every trained parameter has had a gradient
    widen: NotRequired[bool]  # whether what the script computes in 16 bits is computed in float32
    jitter: NotRequired[tuple[float, int]]  # an epsilon and a seed, to move each layer's output as rounding does
    terms: NotRequired[bool]  # whether each term of the loss gets a backward of its own too
    dropout: bool  # whether masks are replayed; otherwise dropout is switched off
    interleave: bool  # whether the ranks' draws are joined as `rows[rank::world]` splits them, not end to end
    shared_draws: list[str]  # places in the script whose random draws are made the same in every process
    alike: bool  # whether all ranks start with rank 0's random state, and with its order of sets
    trace: NotRequired[int]  # the step in which every operation is traced, to find where the runs part
    inputs: NotRequired[bool]  # whether data is also handed over where it enters the model and the loss
    # `Attempts` fills in the rest.
    epochs: NotRequired[int]  # to go past. Without it and `steps`, one if that is cheap.
    least_steps: NotRequired[int]  # in place of the default, where `steps` is None
    growth: NotRequired[Growth]
    other_script: NotRequired[bool]  # whether the single process runs one, which may initialise its weights otherwise
    sketch: NotRequired[bool]  # whether large tensors are condensed; by default, in a large model
    resume: NotRequired[Literal["stopped", "resumed", "unbroken"]]  # which of the three runs of `--resume` this is
    skip_steps: NotRequired[int]  # of which no tensor is stored


class WeightInfo(TypedDict):
    """What does not change about a parameter or a buffer."""

    label: str  # the name in the report
    aliases: list[str]  # its other keys, if it is tied
    shape: list[int]
    buffer: bool
    in_model: bool  # False for a bare tensor that is in no module
    trained: bool  # whether it ever needed a gradient while an optimizer held it, or was updated by hand
    used: bool  # whether any part of its model ever ran
    changes: bool  # whether its value ever changed
    set_late: NotRequired[bool]  # whether it got its start value only after its optimizer was built
    has_gradient: bool  # whether it ever had one, even a zero one


class ParameterStep(TypedDict):
    """One parameter in one update."""

    unclipped: str | None  # the gradient before torch's clipping
    gradient: str | None  # the gradient that the optimizer got
    after: str | None  # the weight after the update
    reduced_by: str  # "DDP", "no_sync", "bypassed", "unregistered", "ignored", "stalled", "nothing", or a framework
    group: NotRequired[list[int]]  # the ranks over which it was reduced; empty if no reduction of it was seen
    rescaled: float | None  # by how much the script scaled the local gradient after the backward
    options: dict[str, float]  # the learning rate, and the other numbers of its parameter group
    state: dict[str, float]  # the norm of each entry of the optimizer's state, after the update


class Update(TypedDict):
    """One call of an optimizer's step, or one update written by hand."""

    optimizer: str  # the class's full name; empty for an update written by hand
    before: dict[str, str]  # parameters and buffers as the update found them
    parameters: dict[str, ParameterStep]


class Sketches(TypedDict):
    """What one backward adds to the gradients, before anything reduces or accumulates them."""

    keys: list[str]  # of parameters
    stored: str  # a matrix with a row for each key: see `probe/measuring/sketch.py`


class LoaderPass(TypedDict):
    """One iteration over a DataLoader."""

    place: str
    dataset_length: int | None
    fingerprint: list[list[int]]  # for some fixed indices, a checksum of each field of the sample
    subset: int | None  # a checksum of the indices, if the dataset is a Subset
    indices: list[int]  # the first that its sampler gives, well beyond those that were read
    batch_count: int | None
    batches: list[list[int]]  # a checksum of each sample that was read
    trains: bool  # whether a backward followed one of its batches
    ended: bool  # whether it was read to its end
    given: bool  # whether the single process got the ranks' samples in place of its own


class DrawSummary(TypedDict):
    """The random draws at one place in the script."""

    line: str  # the place, as the report shows it
    checksums: list[int]  # of the first few
    shape: list[int]  # of the first
    permutation: bool
    in_training: bool  # whether any was drawn after the first backward
    joined: bool  # whether the single process got several ranks' draws as one
    unmatched: bool  # whether the single process had no place for some; on a rank, whether some were not recorded


class Draw(NamedTuple):
    """A tensor on a rank's tape: a random draw, or an input."""

    place: str
    step: int  # the steps that the rank had finished
    dtype: str
    shape: tuple[int, ...]
    data: bytes


class Piece(TypedDict):
    """A rank's weight, and the part of the single process's weight that it is."""

    rank: int
    key: str
    dim: int | None  # None if it is the whole
    indices: list[int]  # along `dim`


class Layout(TypedDict):
    """Which of the ranks' weights make up each weight of the single process."""

    replicas: dict[str, list[list[Piece]]]  # each replica is a list of pieces that cover the weight once
    guessed: list[str]  # keys that were pieced together in rank order, because their values gave no clue
    misfits: dict[str, str]  # keys whose pieces do not fit together, with the reason
    loaded: bool  # whether the single process had other start weights of its own
    scales: dict[str, float]  # the ranks' start values over those, in RMS, for divided weights where that is not 1


class Progress(TypedDict):
    """What a rank tells the others, so that all stop after the same step."""

    steps: int
    enough_at: int | None  # the step at which it had seen enough
    ended: bool  # whether the script came to its own end
    shards_with_gradient: NotRequired[list[str]]  # the keys of those that have had one that is not zero


class ProcessRecord(TypedDict):
    """All that one process of one run measured."""

    weights: dict[str, WeightInfo]
    updates: list[Update]
    progress: Progress
    dtypes: list[str]  # that the forward and the backward computed in
    reduction_dtypes: list[str]  # 16-bit dtypes in which gradients were summed over ranks
    conditions: list[str]  # sentences about what the check changed
    loaders: list[LoaderPass]
    divisors: dict[str, float]  # the first number by which a summed loss was divided, at each place
    draws: dict[str, DrawSummary]  # by place
    dropout_states: list[int]  # numbers that stand for the generator's state at the first few masks
    masks_redrawn: bool  # whether a second pass over the same rows drew new masks
    layout: Layout | None  # only the single process has one
    given_inputs: NotRequired[bool]  # whether the single process got the ranks' tensors at its model's input
    sketched: NotRequired[bool]  # whether large tensors are condensed: see `sketch.condense`
    start: NotRequired[dict[str, str]]  # then, the whole of each such weight as a rank first had it
