"""The collectives that each rank made in a cell."""

import json
import os
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from samegrad.guard.explain import WIDTH, table
from samegrad.guard.messages import Call

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_EVENTS = 10_000  # a rank; older ones are dropped


@dataclass
class Event:
    """One call on one rank. Times are the host's clock, in seconds since the epoch."""

    rank: int
    op: str
    group: tuple[int, ...]
    shape: tuple[int, ...]  # of the first tensor that this rank put in (or, for recv and scatter, got)
    dtype: str
    bytes: int
    where: str  # the user's source line
    inside: str  # "DDP", "FSDP2", "pipeline", "DTensor" or ""
    backward: bool
    called: float
    started: float | None = None  # when every member had arrived; None if they never did
    ended: float | None = None

    @classmethod
    def of(cls, call: Call, rank: int) -> "Event":
        """The event for a call that is being made now."""
        return cls(
            rank=rank,
            op=call["op"],
            group=tuple(call["members"]),
            shape=tuple(call["shape"]),
            dtype=call["dtype"],
            bytes=call["bytes"],
            where=call["where"],
            inside=call["inside"],
            backward=call["backward"],
            called=time.time(),
        )


@dataclass(repr=False)
class Trace:
    events: list[Event]
    world_size: int
    dropped: int = 0

    def __repr__(self) -> str:
        """Counts and bytes, without times, so the same cell always prints the same."""
        totals: dict[tuple[int, str, str, str], list[int]] = {}
        for event in self.events:
            phase = " ".join(filter(None, [event.inside, "backward" if event.backward else ""]))
            totals.setdefault((event.rank, event.op, phase or "-", event.where), []).append(event.bytes)
        merged: dict[tuple[str, ...], list[str]] = {}
        for (rank, op, phase, where), sizes in totals.items():
            merged.setdefault((op, str(len(sizes)), f"{sum(sizes):,}", phase, where), []).append(str(rank))
        if not merged:
            return "No collectives were recorded."
        header = ("ranks", "op", "calls", "bytes", "inside", "where")
        rows = [(",".join(ranks), *row) for row, ranks in merged.items()]
        text = table([header, *rows])
        if max(map(len, text.splitlines())) > WIDTH:  # then each row's source line goes below it
            top, *lines = table([row[:-1] for row in (header, *rows)]).splitlines()
            text = "\n".join([top, *(f"{line}\n    {row[-1]}" for line, row in zip(lines, rows))])
        return text + (f"\n{self.dropped:,} older calls were dropped." if self.dropped else "")

    def plot(self, title: str = "") -> "Figure":
        """A timeline with a lane a rank."""
        from samegrad.plots.timeline import plot_timeline

        return plot_timeline(self, title)

    def save_chrome(self, path: str | os.PathLike[str]) -> None:
        """Write the Trace Event format that Perfetto and chrome://tracing open."""
        origin = min((event.called for event in self.events), default=0.0)
        records: list[dict[str, object]] = [
            {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}}
            for rank in range(self.world_size)
        ]
        busy_until: dict[int, list[float]] = {}
        for event in sorted(self.events, key=lambda event: event.called):
            # Viewers want the slices of one thread to nest, so overlapping async calls get rows of their own.
            rows, end = busy_until.setdefault(event.rank, []), event.ended or event.called
            row = next((row for row, until in enumerate(rows) if until <= event.called), len(rows))
            if row == len(rows):
                rows.append(end)
            else:
                rows[row] = end
            times = {"ts": (event.called - origin) * 1e6, "dur": (end - event.called) * 1e6}
            records.append({"ph": "X", "name": event.op, "pid": event.rank, "tid": row, **times, "args": asdict(event)})
        Path(path).write_text(json.dumps({"traceEvents": records, "displayTimeUnit": "ms"}))
