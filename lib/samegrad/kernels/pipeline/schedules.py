"""torch's pipeline schedules: what each demands, and the record of what a rank ran."""

from typing import NamedTuple

SCHEDULES = ("GPipe", "1F1B", "Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble", "ZBV", "DualPipeV")
ONE_STAGE = ("GPipe", "1F1B")  # the others give each rank several
V_SHAPED = ("ZBV", "DualPipeV")  # the stages go out along the ranks and come back


def count_stages(schedule: str, ranks: int, stages_per_rank: int | None, microbatches: int) -> int:
    """The number of stages in the whole pipeline.

    Raises a ValueError for what torch would refuse only on some ranks, or only when the others are already waiting.
    """
    if schedule not in SCHEDULES:
        raise ValueError(f"schedule must be one of {', '.join(SCHEDULES)}, not {schedule!r}.")
    usual = 1 if schedule in ONE_STAGE else 2
    per_rank = usual if stages_per_rank is None else stages_per_rank
    for name, value in (("stages_per_rank", per_rank), ("microbatches", microbatches)):
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{name} must be a positive whole number, not {value!r}.")
    if per_rank != usual and schedule in ONE_STAGE + V_SHAPED:
        raise ValueError(f"{schedule} runs exactly {'1 stage' if usual == 1 else '2 stages'} a rank, not {per_rank}.")
    least = {"GPipe": 1, "LoopedBFS": 1, "DualPipeV": 2 * ranks}.get(schedule, ranks)
    if microbatches < least:
        raise ValueError(f"{schedule} on {ranks} ranks needs at least {least} microbatches, not {microbatches}.")
    if schedule.startswith("Interleaved") and microbatches % (microbatches // ranks):
        raise ValueError(f"{schedule} cannot deal {microbatches} microbatches into rounds. Use a multiple of {ranks}.")
    return ranks * per_rank


class Action(NamedTuple):
    """One forward or backward that a rank ran."""

    kind: str  # "forward", "backward", "input backward" or "weight backward"
    rank: int  # in the pipeline
    stage: int
    microbatch: int
    start: float  # seconds since the epoch
    end: float
