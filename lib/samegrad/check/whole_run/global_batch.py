"""Recognises a batch size that is for each rank, and makes one process out of a reference of several ranks."""

import statistics
from typing import Literal

from samegrad.check.events import Backward, Collective, CrossEntropy, Event, Forward, only, read_events
from samegrad.check.probe.aligning.joining import distinct_streams
from samegrad.check.probe.aligning.layout import first_values
from samegrad.check.records import RANKS, SINGLE, Growth, ProcessRecord
from samegrad.check.store import Store


def _first_forwards(store: Store, run: int, rank: int = 0) -> list[Forward]:
    forwards = only(Forward, read_events(store, run, rank))
    return [each for each in forwards if not each.update and each.reached and each.trainable and each.row_count]


def rows_of_first_step(store: Store, run: int, rank: int = 0) -> int:
    return sum(each.row_count for each in _first_forwards(store, run, rank))


def ways_to_grow(store: Store, ranks: list[ProcessRecord]) -> list[Growth]:
    """Empty unless each of several replicas is fed rows of its own, and as many as the single process."""
    single: ProcessRecord = store.read(SINGLE, "rank0")
    own = _first_forwards(store, SINGLE)
    fed = [found for rank in range(len(ranks)) if (found := _first_forwards(store, RANKS, rank))]
    if not single or not own or not fed or any(_count(each) != _count(own) for each in fed):
        return []
    early: Literal["loader", "next"] = "loader"
    if loader := next((each for each in single["loaders"] if each["trains"] and each["batches"]), None):
        theirs = [each["batches"] for record in ranks for each in record["loaders"] if each["place"] == loader["place"]]
        rows, factor = len(loader["batches"][0]), len(distinct_streams(theirs))
        if any(each and len(each[0]) != rows for each in theirs):
            return []
    else:
        rows, factor = own[0].row_count, len({tuple(row for one in each for row in one.rows) for each in fed})
        if any(each[0].width != own[0].width for each in fed):  # they may be parts of the same sequences
            return []
        early = "next"
    theirs_too = {each for record in ranks for each in record["divisors"].items()}
    divisors = {place: n for place, n in single["divisors"].items() if (place, n) in theirs_too and n % rows == 0}
    ways = [Growth(rows=rows, factor=factor, divisors=divisors, at=at) for at in (early, "model")]
    return ways if factor > 1 and (_are_replicas(single, ranks[0], factor) or _gathers_rows(store, own[0])) else []


def _gathers_rows(store: Store, forward: Forward) -> bool:
    """Whether DTensor begins by gathering the ranks' inputs, as it does where they are declared to be shards."""
    calls = (each for each in only(Collective, read_events(store, RANKS)) if each.by == "DTensor")
    first = next((each for each in calls if each.phase == "forward"), None)
    return first is not None and "all_gather" in first.name and first.shape == [forward.row_count, *forward.width]


def _count(forwards: list[Forward]) -> int:
    return sum(each.row_count for each in forwards)


def _are_replicas(single: ProcessRecord, first_rank: ProcessRecord, count: int) -> bool:
    """Ranks that split one model are not meant to have rows of their own."""
    assert single["layout"] is not None
    everything = [each for key, each in single["layout"]["replicas"].items() if single["weights"][key]["trained"]]
    steps = first_rank["updates"][0]["parameters"].values()
    return (
        any(len(replicas) >= count for replicas in everything)
        and all(len(replicas) >= count for replicas in everything if len(replicas[0]) > 1)
        and all(each["reduced_by"] != "tensor parallelism" for each in steps)
    )


def describe(growth: Growth, rows_a_rank: int, world_size: int) -> str:
    total = rows_a_rank * growth["factor"]
    return (
        f"The global batch grows with the ranks: {total} rows a step on {world_size} ranks, and {rows_a_rank} on one. "
        f"So the two train differently. The single process was given all {total}, and the rest was judged on that."
    )


def merge_reference(store: Store, records: list[ProcessRecord]) -> str:
    """Give the reference's first rank the rows and the mean loss of all its ranks. Returns why not, if it cannot be."""

    def trained(record: ProcessRecord) -> dict[str, str]:
        return {key: value for key, value in first_values(record).items() if record["weights"][key]["trained"]}

    if any(trained(record) != trained(records[0]) for record in records):
        return (
            "The reference's ranks hold different weights. A reference of several ranks has to replicate its model, or "
            "shard it with DTensors or FSDP. For a model that is split by hand, give an unsplit script with --against."
        )
    streams = [read_events(store, SINGLE, rank) for rank in range(len(records))]
    is_split = False
    for forwards in zip(*(only(Forward, each) for each in streams)):
        first, distinct = forwards[0], list({tuple(each.rows): each for each in forwards}.values())
        is_split |= len(distinct) > 1
        first.rows, first.row_count = [row for each in distinct for row in each.rows], _count(distinct)
        first.inputs = {} if len(distinct) > 1 else first.inputs
    for backwards in zip(*(only(Backward, each) for each in streams)):
        backwards[0].losses = [statistics.fmean(losses) for losses in zip(*(each.losses for each in backwards))]
    merged: list[Event] = [each for each in streams[0] if not (is_split and isinstance(each, CrossEntropy))]
    store.path(SINGLE, "events0").unlink()
    store.append(SINGLE, "events0", merged)
    return ""
