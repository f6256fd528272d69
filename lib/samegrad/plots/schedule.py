"""A pipeline schedule, drawn from the forwards and backwards that really ran."""

from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from samegrad.plots import style
from samegrad.plots.style import Plot, new_figure, styled

if TYPE_CHECKING:
    from samegrad.kernels.pipeline.schedules import Action

__all__ = ["actions_in_order", "bubble", "logical_time", "plot_schedule"]

_COLOURS = {
    "forward": style.SKY,
    "backward": style.ORANGE,
    "input backward": style.PURPLE,
    "weight backward": style.YELLOW,
}
# How an action changes the number of microbatches whose activations a rank holds.
_LIVE = {"forward": 1, "backward": -1, "input backward": 0, "weight backward": -1}
_LANE_POINTS = 580  # about how wide a lane is, in the unit of font sizes


def actions_in_order(logs: Sequence[Sequence[str]]) -> list["Action"]:
    """Actions in logical time, from each rank's list of the words "forward" and "backward".

    It is for a schedule with one stage a rank, which takes the microbatches in the same order in both directions.
    """
    from samegrad.kernels.pipeline.schedules import Action

    untimed = [
        Action(kind, rank, rank, log[:index].count(kind), 0.0, 0.0)
        for rank, log in enumerate(logs)
        for index, kind in enumerate(log)
    ]
    return logical_time(untimed)


def _with_whole_first_stage(actions: Sequence["Action"]) -> list["Action"]:
    """torch never splits the first stage's backward: its input half does nothing, and its weight half does it all."""
    return [
        action._replace(kind="backward") if (action.stage, action.kind) == (0, "weight backward") else action
        for action in actions
        if (action.stage, action.kind) != (0, "input backward")
    ]


def logical_time(actions: Sequence["Action"]) -> list["Action"]:
    """The same order on ideal machines: messages are free, a whole backward costs 2, and everything else 1.

    `actions` are those that `Pipeline.step(record=...)` recorded for one step, on every rank of one pipeline. Raises
    ValueError if some are missing.
    """
    actions = _with_whole_first_stage(actions)
    queues: dict[int, deque[Action]] = {}
    for action in actions:
        queues.setdefault(action.rank, deque()).append(action)
    free_at = dict.fromkeys(queues, 0.0)
    last_stage = max(action.stage for action in actions)
    sent_at: dict[tuple[str, int, int], float] = {}  # by direction, sending stage and microbatch
    timed: list[Action] = []
    while len(timed) < len(actions):
        before = len(timed)
        for rank, queue in queues.items():
            if not queue:
                continue
            kind, stage, microbatch = queue[0].kind, queue[0].stage, queue[0].microbatch
            direction, sender = ("forward", stage - 1) if kind == "forward" else ("backward", stage + 1)
            communicates = kind != "weight backward"
            needs_a_message = communicates and 0 <= sender <= last_stage
            arrival = sent_at.get((direction, sender, microbatch)) if needs_a_message else 0.0
            if arrival is None:
                continue  # the sender has not got that far yet
            start = max(free_at[rank], arrival)
            free_at[rank] = start + (2 if kind == "backward" else 1)
            if communicates:
                sent_at[direction, stage, microbatch] = free_at[rank]
            timed.append(queue.popleft()._replace(start=start, end=free_at[rank]))
        if len(timed) == before:
            raise ValueError(
                "Some stage's actions are missing. Pass those of every rank of one pipeline, for one step."
            )
    return timed


def bubble(actions: Sequence["Action"]) -> float:
    """The share of the ranks' time, from the first start to the last end, in which they compute nothing."""
    span = max(action.end for action in actions) - min(action.start for action in actions)
    busy = sum(action.end - action.start for action in actions)
    return 1 - busy / span / len({action.rank for action in actions})


@styled
def plot_schedule(actions: Sequence["Action"], title: str = "", logical: bool = True, until: float = 0) -> Plot:
    """Each rank's actions, numbered by microbatch, and under them how many microbatches' activations it holds.

    Where a rank has several stages, the later ones are paler, and only microbatch 0 is numbered.
    With `logical`, time is that of `logical_time`. Otherwise it is the clock's. Logical time and activations are both
    counted in one microbatch's forward through all of a rank's layers, however many stages those are cut into. The time
    axis reaches at least to `until`, so that several figures can share a scale.
    """
    timed = logical_time(actions) if logical else _with_whole_first_stage(actions)
    ranks = max(action.rank for action in timed) + 1
    stages_per_rank = (max(action.stage for action in timed) + 1) / ranks
    origin = min(action.start for action in timed)
    unit = 1 / stages_per_rank if logical else 1e3  # seconds are shown as milliseconds
    span = (max(action.end for action in timed) - origin) * unit
    axis_end = max(span, until)
    figure = new_figure(11, 2.9 + 0.38 * ranks, title)
    lanes, memory = figure.subplots(2, sharex=True, height_ratios=[0.38 * ranks, 1.1])
    for rank in range(ranks):
        own = [action for action in timed if action.rank == rank]
        boxes = [((a.start - origin) * unit, (a.end - a.start) * unit) for a in own]
        lanes.broken_barh([(0, span)], (rank - 0.42, 0.84), color=style.LIGHT, linewidth=0)
        colours = [_paler(_COLOURS[a.kind]) if a.stage >= ranks else _COLOURS[a.kind] for a in own]
        lanes.broken_barh(boxes, (rank - 0.42, 0.84), facecolors=colours, edgecolor="white", linewidth=0.5)
        for action, (start, width) in zip(own, boxes):
            is_marked = stages_per_rank == 1 or action.microbatch == 0
            if is_marked and (points := _LANE_POINTS * width / axis_end) > 5:
                look = _label_look(action.microbatch, points)
                lanes.text(start + width / 2, rank, str(action.microbatch), ha="center", va="center", **look)
        live = [0, *accumulate(_LIVE[action.kind] / stages_per_rank for action in own)]
        times = [0, *(start + width for start, width in boxes)]
        line = {"color": style.PALETTE[rank % 8], "linestyle": ["-", "--", "-.", ":"][rank % 4]}
        memory.step(times, live, where="post", label=f"rank {rank}: {max(live):g}", **line)
    lanes.set_yticks(range(ranks), [f"rank {rank}" for rank in range(ranks)])
    lanes.set(ylim=(ranks - 0.5, -0.5), xlim=(0, axis_end))
    xlabel = "modelled time (a forward through all of a rank's layers = 1)" if logical else "time (ms)"
    memory.set(xlabel=xlabel, ylabel="activations held\n(microbatches)")
    memory.yaxis.set_major_locator(MaxNLocator(3, integer=True))
    memory.legend(title="peak", loc="center left", bbox_to_anchor=(1, 0.5), fontsize=9)
    used = {kind: colour for kind, colour in _COLOURS.items() if any(action.kind == kind for action in timed)}
    used["idle"] = style.LIGHT
    if stages_per_rank > 1:
        used["paler: a rank's\nlater stage"] = _paler(style.SKY)
    handles = [Patch(color=colour, label=kind) for kind, colour in used.items()]
    lanes.legend(handles=handles, loc="center left", bbox_to_anchor=(1, 0.5), fontsize=9)
    return figure


def _paler(colour: str) -> str:
    return "#" + "".join(f"{(channel + 255) // 2:02x}" for channel in bytes.fromhex(colour[1:]))


def _label_look(microbatch: int, box_points: float) -> dict[str, Any]:
    """A number that is too wide for its box stands upright, so that it does not run into its neighbours."""
    size = min(9, box_points)
    return {"fontsize": size, "rotation": 90 if 0.75 * size * len(str(microbatch)) > box_points else 0}
