"""The result of a comparison, and its text and HTML forms."""

import html
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from samegrad.agreement.measure import ParameterResult

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NAMES_SHOWN = 4


@dataclass(frozen=True)
class Finding:
    kind: str  # scale, unsynced, direction, missing, nonfinite or setup
    parameters: list[str]
    ranks: list[int]
    factor: float | None  # for scale findings
    message: str


class Checked:
    """Passes if it has no findings."""

    findings: list[Finding]

    @property
    def ok(self) -> bool:
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok

    def assert_ok(self) -> None:
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(str(self))


@dataclass(frozen=True, repr=False)
class Report(Checked):
    """Its text leaves out errors that are within the tolerance, so it reads the same on every machine."""

    findings: list[Finding]
    dtype: torch.dtype
    tolerance: float
    ranks: list[int]
    parameters: dict[str, ParameterResult] = field(default_factory=dict)
    verdicts: dict[str, str] = field(default_factory=dict)  # a finding's kind, "ok", "noise" or "zero"

    @property
    def max_error(self) -> float:
        """The largest relative error of any parameter on any rank, leaving out rounding noise. NaN if unknown."""
        measured = [result for name, result in self.parameters.items() if self.verdicts[name] not in ("noise", "zero")]
        errors = [rank.error for result in measured for rank in result.ranks]
        return torch.tensor(errors or [torch.nan], dtype=torch.float64).max().item()

    def plot(self, title: str = "") -> "Figure":
        """Each parameter's error, best-fit factor, and verdict on each rank."""
        from samegrad.plots.agreement import plot_report

        return plot_report(self, title)

    @property
    def headline(self) -> str:
        if any(finding.kind == "setup" for finding in self.findings):
            return "Cannot compare"
        total = sum(verdict != "zero" for verdict in self.verdicts.values())
        parameters = f"{total} parameter{'' if total == 1 else 's'}"
        on = f" on {len(self.ranks)} ranks" if len(self.ranks) > 1 else ""
        if self.ok:
            return f"Same gradient: {parameters}{on}, error < {self.tolerance:g}"
        return f"Different gradient: {len({name for f in self.findings for name in f.parameters})} of {parameters}{on}"

    def __repr__(self) -> str:
        details = [f"  {f.kind}: {f.message}\n    {some(f.parameters)}".rstrip() for f in self.findings]
        return "\n".join([self.headline, *details])

    def _repr_html_(self) -> str:
        cell = '<td style="text-align:left;vertical-align:top">{}</td>'.format
        rows = "".join(
            f"<tr>{cell(f'<b>{f.kind}</b>')}{cell(html.escape(f.message))}"
            f"{cell(f'<code>{html.escape(some(f.parameters))}</code>')}</tr>"
            for f in self.findings
        )
        return framed(self.ok, self.headline, f"<table>{rows}</table>" if rows else "")


def framed(ok: bool | None, headline: str, body: str) -> str:
    """Only the bar has a colour of its own, so the text suits a light theme and a dark one. None is "not yet"."""
    mark, colour = {True: ("✓", "#009E73"), False: ("✗", "#D55E00"), None: ("○", "#999999")}[ok]
    return (
        f'<div class="tex2jax_ignore mathjax_ignore" style="border-left:4px solid {colour};padding:2px 10px">'
        f"<b>{mark} {html.escape(headline)}</b>{body}</div>"
    )


def some(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
