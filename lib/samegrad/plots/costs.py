"""What a step costs when it is split in several ways at once."""

from collections.abc import Mapping, Sequence
from itertools import cycle, pairwise
from typing import TYPE_CHECKING

from matplotlib.lines import Line2D

from samegrad.plots import style
from samegrad.plots.style import Plot, new_figure, styled
from samegrad.workloads.traffic import bytes_sent

if TYPE_CHECKING:
    from samegrad.guard.trace import Trace
    from samegrad.workloads.composed import RankResult

__all__ = ["plot_estimate", "plot_layout"]

# In the order of a rank's coordinates: the name, the colour, and what is sent.
_AXES = [
    ("dp", style.BLUE, "gradients of the weights"),
    ("tp", style.ORANGE, "terms of each block's sums"),
    ("pp", style.GREEN, "activations and their gradients"),
]


@styled
def plot_layout(ranks: Sequence["RankResult"], trace: "Trace", title: str = "") -> Plot:
    """A box for each rank, with the layers that it holds, and an arrow between ranks that met in the traced step."""
    _, tp, pp = (1 + max(each.place[axis] for each in ranks) for axis in range(3))
    rows = len(ranks) // pp
    figure = new_figure(9, 1.9 + 0.95 * rows, title)
    axes = figure.subplots()
    centres: list[tuple[float, float]] = [(each.place[2], each.place[0] * tp + each.place[1]) for each in ranks]
    boxes = []
    for rank, each in enumerate(ranks):
        layers = [int(name.split(".")[1]) for name in each.gradients if name.startswith("blocks.")]
        text = f"rank {rank}: replica {each.place[0]}\nslice {each.place[1]} of layers {min(layers)} to {max(layers)}"
        box = {"boxstyle": "round", "facecolor": "white", "edgecolor": style.GREY}
        boxes.append(axes.text(*centres[rank], text, ha="center", va="center", bbox=box))

    handles, transfers = [], [event for event in trace.events if event.bytes]  # making a group is traced too
    for axis, (name, colour, cargo) in enumerate(_AXES):
        events = [event for event in transfers if len({ranks[each].place[axis] for each in event.group}) > 1]
        for group in {event.group for event in events}:
            for first, second in pairwise(group):
                (x, y), (other_x, other_y) = centres[first], centres[second]
                arrow = {"arrowstyle": "<|-|>", "color": colour, "linewidth": 2}
                if name == "dp":  # these would cross other boxes, so they go round the outside
                    side = -1 if x < pp / 2 else 1
                    x = other_x = x + 0.24 * side
                    arrow["connectionstyle"] = f"arc3,rad={-0.45 * side}"
                else:
                    arrow |= {"patchA": boxes[first].get_bbox_patch(), "patchB": boxes[second].get_bbox_patch()}
                axes.annotate("", (other_x, other_y), (x, y), arrowprops=arrow, zorder=4)
        label = f"{name}: {cargo}, {max(bytes_sent(events, len(ranks))) / 1e6:.2f} MB from a rank"
        handles.append(Line2D([], [], color=colour, linewidth=2, label=label))
    axes.set(xlim=(-0.6, pp - 0.4), ylim=(rows - 0.6, -0.4))
    axes.axis("off")
    figure.legend(handles=handles, loc="outside lower center")
    return figure


@styled
def plot_estimate(
    gigabytes: Mapping[str, float], capacity: float, seconds: Mapping[str, float], title: str = ""
) -> Plot:
    """A GPU's memory against its `capacity`, and the time of a step, each as a bar of named parts."""
    figure = new_figure(10, 4.2, f"Modelled, not measured\n{title}".strip())
    memory_axes, time_axes = figure.subplots(2, 1)
    memory_colours = [style.PURPLE, style.SKY, style.YELLOW, style.RED]
    time_colours = [style.GREY, *(colour for _, colour, _ in _AXES), style.LIGHT]
    memory_axes.axvline(capacity, color=style.BLACK, linestyle="--", zorder=3, label=f"room: {capacity:,.1f}")
    for axes, parts, colours in ((memory_axes, gigabytes, memory_colours), (time_axes, seconds, time_colours)):
        start = 0.0
        for (name, amount), colour in zip(parts.items(), cycle(colours)):
            axes.barh(0, amount, left=start, color=colour, label=f"{name}: {amount:,.1f}")
            start += amount
        axes.set(yticks=[], ylim=(-0.6, 0.6))
        axes.spines["left"].set_visible(False)
        axes.legend(loc="center left", bbox_to_anchor=(1.01, 0.5), fontsize=10, labelspacing=0.2)

    total = sum(gigabytes.values())
    margin = f"{abs(total - capacity):.1g}" if abs(total - capacity) < 0.1 else f"{abs(total - capacity):,.1f}"
    verdict = f"It fits, with {margin} GB to spare" if total <= capacity else f"That is {margin} GB too much"
    memory_axes.set(xlabel="GB", xlim=(0, 1.05 * max(total, capacity)))
    memory_axes.set_title(f"The fullest GPU needs {total:,.1f} GB. {verdict}", loc="left")
    time_axes.set(xlabel="seconds")
    time_axes.set_title(f"A step takes {sum(seconds.values()):.1f} seconds, if nothing overlaps", loc="left")
    return figure
