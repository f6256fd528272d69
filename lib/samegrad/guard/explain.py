"""Turns the referee's view of a stuck cell into a table of who called what."""

import re
from collections.abc import Collection, Iterable, Sequence

from samegrad.guard.meetings import THREADS_DIFFER, Meeting
from samegrad.guard.messages import Call
from samegrad.guard.referee import Referee

WIDTH = 88  # the characters that fit across a notebook on a projector
_SHARED_WITH_THREAD = (
    "A background thread from an earlier cell is still using this group, so its calls get mixed up with this cell's. "
    "Wait for the thread first, or give it a group of its own from dist.new_group()."
)
_CONNECTING = (
    "On NCCL, the first call between two ranks blocks until both have made it, even if it is asynchronous. "
    "To send and receive at the same time, put the calls into one dist.batch_isend_irecv."
)


def name_ranks(ranks: Iterable[int]) -> str:
    """As in "rank 1" or "ranks 0, 1 and 3"."""
    *others, last = map(str, sorted(ranks))
    return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"


def table(rows: Sequence[Sequence[str]]) -> str:
    """Plain text with aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(text.ljust(width) for text, width in zip(row, widths)).rstrip() for row in rows)


def explain(referee: Referee, idle: Collection[int]) -> tuple[str, list[int]]:
    """Say why the cell cannot finish, and name the ranks involved. `idle` ranks were not asked to run it."""
    culprit = next(iter(referee.hopeless()), None)
    if culprit is None:
        ranks = sorted(referee.deadlocked(suspect=True))
        headline = f"Deadlock: {name_ranks(ranks)} are waiting for calls that can never come."
        if any(_is_connecting(meeting, rank) for rank in ranks for meeting in referee.waiting_in(rank)):
            headline += f" {_CONNECTING}"
    else:
        first = culprit.calls[min(culprit.calls)]["op"]
        if culprit.conflict == THREADS_DIFFER:
            ranks, headline = sorted(culprit.calls), _SHARED_WITH_THREAD
        elif culprit.conflict:
            ranks = sorted(culprit.calls)
            headline = f"The ranks' calls do not match: their {culprit.conflict} differ."
        elif culprit.broken:
            ranks = sorted(culprit.dropped)
            headline = f"The backend refused the {first} of {name_ranks(ranks)}, and accepted the others'."
        else:
            ranks = sorted(set(culprit.absent) & referee.finished)
            wanted = {"send": "recv", "recv": "send"}.get(first, first)
            headline = f"The {first} of {name_ranks(culprit.calls)} has no matching {wanted} on {name_ranks(ranks)}."
    found = [_call_and_state(referee, rank, culprit, idle) for rank in range(referee.world_size)]
    parts = [headline, _table_of_calls(found), _places([call for call, _ in found])]
    return "\n\n".join(filter(None, parts)), ranks


def _is_connecting(meeting: Meeting, rank: int) -> bool:
    return meeting.connects and not meeting.calls[rank]["blocking"]


def _call_and_state(
    referee: Referee, rank: int, culprit: Meeting | None, idle: Collection[int]
) -> tuple[Call | None, str]:
    waiting = referee.waiting_in(rank)
    candidates = [*([culprit] if culprit else []), *waiting, *referee.meetings]
    meeting = next((meeting for meeting in candidates if rank in meeting.calls), None)
    if rank in idle:
        state = "not running this cell"
    elif rank in referee.finished:
        count = referee.call_counts[rank]
        state = f"finished after {count} call{'' if count == 1 else 's'}"
    elif meeting is not None and meeting.conflict:
        state = "held back" if rank not in meeting.launched else "started"
    elif meeting is not None and meeting in waiting and meeting.absent:
        state = f"waits for {'any rank' if meeting.from_anyone else name_ranks(meeting.absent)}"
    else:
        state = "waiting" if waiting else "still running"
    return (meeting.calls[rank] if meeting else None), state


def _table_of_calls(found: list[tuple[Call | None, str]]) -> str:
    """A row for each rank. A call that would make the table too wide goes on below, from one of its arguments."""
    rows = [("rank", "call", "group", "state")]
    for rank, (call, state) in enumerate(found):
        rows.append((str(rank), call["text"] if call else "-", call["label"] if call else "-", state))
    room = WIDTH - sum(max(len(row[column]) for row in rows) + 2 for column in (0, 2, 3))
    lines = []
    for number, text, group, state in rows:
        first, *arguments = re.split(r"(?<=,) (?![^\[]*\])", text)  # at the commas outside brackets
        parts = [first]
        for argument in arguments:
            longer = f"{parts[-1]} {argument}"
            parts[-1:] = [longer] if len(longer) <= room else [parts[-1], f"  {argument}"]
        lines += [(number, parts[0], group, state), *(("", part, "", "") for part in parts[1:])]
    return table(lines)


def _places(calls: list[Call | None]) -> str:
    """The user's line behind each rank's call, once for all the ranks that share it."""
    places: dict[str, list[int]] = {}
    for rank, call in enumerate(calls):
        if call:
            inside = f" inside {call['inside']}" if call["inside"] else ""
            thread = "" if call["thread"] == "main" else " in a background thread"
            places.setdefault(inside + thread + _at(call), []).append(rank)
    return "\n".join(f"Called by {name_ranks(ranks)}{place}" for place, ranks in places.items())


def _at(call: Call) -> str:
    """The call's file and line, with its source below them, as in a traceback."""
    return re.sub(r"(, line \d+:) ", r"\1\n    ", f" at {call['where']}", count=1) if call["where"] else ""


def released(referee: Referee) -> str:
    """Each place where ranks were waiting when a peer failed."""
    places: dict[str, list[int]] = {}
    for rank in sorted(set(range(referee.world_size)) - referee.finished):
        call = next((meeting.calls[rank] for meeting in referee.waiting_in(rank)), None)
        doing = f"from {call['op']}{_at(call)}" if call else "while still running"
        places.setdefault(doing, []).append(rank)
    return "\n".join(f"Released {name_ranks(ranks)} {doing}" for doing, ranks in places.items())
