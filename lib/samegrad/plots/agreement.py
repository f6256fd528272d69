"""The picture of a comparison: a row a parameter, with its error, its factor and its verdict on each rank."""

import itertools
import math
import textwrap
from typing import TYPE_CHECKING

from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from samegrad.plots import style
from samegrad.plots.style import Plot, literal, new_figure, styled

if TYPE_CHECKING:
    from samegrad.agreement.measure import Measurement
    from samegrad.agreement.report import Report

_LOOKS = {
    "ok": (style.GREEN, "o", "same"),
    "scale": (style.ORANGE, "s", "scaled"),
    "direction": (style.RED, "X", "wrong direction"),
    "unsynced": (style.BLUE, "D", "replicas differ"),
    "missing": (style.PURPLE, "v", "missing"),
    "nonfinite": (style.BLACK, "*", "NaN or infinite"),
    "noise": (style.GREY, "P", "rounding noise"),
    "zero": (style.LIGHT, "o", "zero on both sides"),
}
_QUIET = ("ok", "noise", "zero")
_NAMED_ROWS = 26


@styled
def plot_report(report: "Report", title: str = "") -> Plot:
    names = list(report.parameters)
    heading = f"{title}\n{report.headline}".strip()
    if not names:
        figure = new_figure(10, 1.8, heading)
        text = "\n".join(textwrap.fill(finding.message, 100) for finding in report.findings)
        figure.text(0.5, 0.35, literal(text, 1000), ha="center", va="center")
        return figure

    figure = new_figure(10, 2.1 + 0.25 * min(len(names), _NAMED_ROWS), heading)
    errors, factors, ranks = figure.subplots(1, 3, sharey=True, width_ratios=[5, 4, 1 + min(len(report.ranks), 8) / 4])
    _draw_points(report, errors, factors)
    _draw_ranks(report, ranks)
    rows = _rows_to_name(report)
    shared = _shared_path(names) if max(map(len, names)) > 44 else ""
    errors.set_ylabel(literal(shared))
    errors.set_yticks(rows, [literal(names[row].removeprefix(f"{shared}."), 44) for row in rows], fontsize=9)
    errors.set_ylim(len(names) - 0.5, -0.5)
    kinds = {kind for _, _, kind, _ in _cells(report)}
    present = [look for kind, look in _LOOKS.items() if kind in kinds]
    handles = [Line2D([], [], color=c, marker=m, linestyle="", label=label) for c, m, label in present]
    figure.legend(handles=handles, loc="outside lower center", ncols=min(len(handles), 6))
    return figure


def _shared_path(names: list[str]) -> str:
    levels = zip(*(name.split(".")[:-1] for name in names))
    return ".".join(level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels))


def _rows_to_name(report: "Report") -> list[int]:
    """All of a small model. Of a large one, as many as fit, with those that are off served first."""
    kinds = [report.verdicts[name] for name in report.parameters]
    gap = len(kinds) / _NAMED_ROWS if len(kinds) > _NAMED_ROWS else 1
    chosen: list[int] = []
    for row in sorted(range(len(kinds)), key=lambda row: (kinds[row] in _QUIET, kinds.count(kinds[row]))):
        if all(abs(row - other) >= gap * (2.5 if gap > 1 and kinds[row] in _QUIET else 1) for other in chosen):
            chosen.append(row)
    return sorted(chosen)


def _draw_points(report: "Report", errors: Axes, factors: Axes) -> None:
    floor = 1e-17 if report.tolerance < 1e-7 else 1e-9
    measured = [m for result in report.parameters.values() for m in result.ranks]
    ceiling = 10 * min(1e6, max([10, *(m.error for m in measured if math.isfinite(m.error))]))
    real = [m for name, r in report.parameters.items() if report.verdicts[name] not in _QUIET for m in r.ranks]
    reach = max(
        [
            2.0,
            math.log2(len(report.ranks)) + 0.5,
            *(abs(math.log2(abs(m.factor))) + 0.7 for m in real if 1e-6 < abs(m.factor) < 1e6),
        ]
    )
    cells = _cells(report)
    for kind, (colour, marker, _) in _LOOKS.items():
        points = [(row, measurement) for row, _, each, measurement in cells if each == kind]
        size = 48 if len(report.parameters) <= _NAMED_ROWS else 10 if kind in _QUIET else 26
        x = [min(max(m.error, floor), ceiling) if math.isfinite(m.error) else ceiling for _, m in points]
        errors.scatter(x, [row for row, _ in points], s=size, color=colour, marker=marker, zorder=3, clip_on=False)
        fitted = [(row, abs(m.factor)) for row, m in points if kind != "noise" and 0 < abs(m.factor) < math.inf]
        x = [min(max(factor, 2**-reach), 2**reach) for _, factor in fitted]
        factors.scatter(x, [row for row, _ in fitted], s=size, color=colour, marker=marker, zorder=3, clip_on=False)

    errors.axvspan(floor / 3, max(report.tolerance, floor), color=style.GREEN, alpha=0.1, linewidth=0)
    errors.set(xscale="log", xlim=(floor / 3, ceiling), xlabel="relative error (shaded: within tolerance)")
    factors.set_xscale("log", base=2)
    factors.set(xlim=(2**-reach, 2**reach), xlabel="best-fit factor")
    ticks = {1.0: "× 1"}
    world = len(report.ranks)
    for value in [*(f.factor for f in report.findings if f.factor), *([world, 1 / world] if world > 1 else [2, 0.5])]:
        if all(abs(math.log2(abs(value) / tick)) > reach / 3 for tick in ticks) and abs(math.log2(abs(value))) < reach:
            inverse = 0 < value < 1 and math.isclose(1 / value, round(1 / value), rel_tol=1e-2)
            ticks[abs(value)] = f"× 1/{round(1 / value)}" if inverse else f"× {value:.3g}"
    factors.set_xticks(list(ticks), list(ticks.values()))
    for axes in (errors, factors):
        axes.xaxis.set_minor_locator(NullLocator())
        axes.grid(color=style.LIGHT, linewidth=0.6)


def _cells(report: "Report") -> list[tuple[int, int, str, "Measurement"]]:
    """Row, column, verdict and measurement of each parameter on each rank."""
    off = {pair for finding in report.findings for pair in itertools.product(finding.parameters, finding.ranks)}
    cells = []
    for row, (name, result) in enumerate(report.parameters.items()):
        for column, (rank, measurement) in enumerate(zip(report.ranks, result.ranks)):
            kind = report.verdicts[name]
            healthy = kind not in _QUIET and (name, rank) not in off and measurement.error <= report.tolerance
            cells.append((row, column, "ok" if healthy else kind, measurement))
    return cells


def _draw_ranks(report: "Report", axes: Axes) -> None:
    cells, rows = _cells(report), len(report.parameters)
    for kind, (colour, *_) in _LOOKS.items():
        quiet = kind in _QUIET
        half = 0.5 if quiet else max(0.5, rows / 250)  # one bad row among hundreds must stay visible
        places = [(column, row) for row, column, each, _ in cells if each == kind]
        boxes = [
            [(x - 0.5, y - half), (x + 0.5, y - half), (x + 0.5, y + half), (x - 0.5, y + half)] for x, y in places
        ]
        look = {"alpha": 0.3 if quiet else 1, "zorder": 1 if quiet else 1.5, "linewidth": 0, "antialiased": False}
        axes.add_collection(PolyCollection(boxes, facecolor=colour, **look))  # type: ignore[arg-type]
    axes.set_xlim(-0.5, len(report.ranks) - 0.5)
    for border in range(1, len(report.ranks)):
        axes.axvline(border - 0.5, color="white", linewidth=1.5 if len(report.ranks) <= 8 else 0.3)
    step = math.ceil(len(report.ranks) / 8)
    axes.set_xticks(range(0, len(report.ranks), step), list(map(str, report.ranks[::step])))
    axes.set_xlabel("rank")
