"""Judges one comparison: first the ranks against each other, and then each step against the single process."""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from samegrad.agreement.report import Finding, Report, abbreviate_names
from samegrad.check.diagnosis import data, facts, randomness, remarks, updates
from samegrad.check.diagnosis.facts import history, replicas
from samegrad.check.diagnosis.gradients import BY_HAND, gradient_reports, reduces_inside_step
from samegrad.check.diagnosis.noise import Noise
from samegrad.check.diagnosis.pairing import Comparison, Step
from samegrad.check.diagnosis.proof import proved
from samegrad.check.diagnosis.record import CodedFinding, Diagnosis, Fact, capitalised, name_ranks
from samegrad.check.diagnosis.report import Run, unchecked_run
from samegrad.check.diagnosis.wrong_step import WrongStep
from samegrad.check.records import RANKS, SINGLE, Settings
from samegrad.check.store import Store

_ALL_ZERO = (
    "Every gradient is zero or absent, on the ranks and on 1 rank, in every step that was taken ({steps}), so there is "
    "nothing to compare. Does the loss depend on the parameters? A cross-entropy over one class is always 0, say."
)


@dataclass
class Judgement:
    run: Run
    wrong: WrongStep | None = None  # only if the gradients differ
    steps_before_failure: int = 0  # only if the script failed
    comparison: Comparison | None = None  # only if the runs were compared
    largest_error: float = 0.0  # of any gradient that was looked at

    @property
    def has_cause(self) -> bool:
        return self.run.diagnosis is not None and bool(proved(self.run.diagnosis.measured))

    @property
    def agrees_plainly(self) -> bool:
        return self.comparison is not None and self.largest_error <= self.comparison.plain_tolerance

    def with_run(self, **changes: Any) -> "Judgement":
        return dataclasses.replace(self, run=dataclasses.replace(self.run, **changes))

    def shown_by(self, fact: Fact) -> "Judgement":
        """A further run has shown what makes the difference, so the fits only measured its effects."""
        return self.with_run(diagnosis=Diagnosis(self.run.findings, self.run.step).plus([fact]))

    def between_ranks(self) -> "Judgement":
        """Only what needs no single process, for one that could not be given the ranks' data."""
        assert self.wrong is not None
        report = dataclasses.replace(self.wrong.report, findings=self.wrong.findings("unsynced"))
        wrong = dataclasses.replace(self.wrong, reports={self.wrong.stage: report})
        findings = [each for each in self.run.findings if each.kind == "unsynced"]
        return self.with_run(
            findings=findings,
            diagnosis=Diagnosis(findings, self.run.step).plus(replicas.measure(wrong)),
            headline=f"The replicas' gradients differ on {wrong.size} ranks",
            notes=[
                *self.run.notes,
                "The single process had other rows, so the ranks were only held against each other.",
            ],
        )


def judge(
    store: Store,
    world_size: int,
    settings: Settings,
    tolerance: float | None,
    gradients_only: bool,
    noise: Noise | None = None,
) -> Judgement:
    if idle := [rank for rank in range(world_size) if not store.read(RANKS, f"rank{rank}")]:
        message = f"The script never updated its weights on {name_ranks(idle)}, though it did on the other ranks."
        finding = CodedFinding("update", [], idle, None, message, "idle_ranks")
        return Judgement(Run(world_size, [finding], 1, [message], headline="Only some ranks train", settings=settings))
    if not store.read(SINGLE, "rank0"):
        return Judgement(unchecked_run(world_size, "On 1 rank: The script never updated its weights."))
    return _Judge(Comparison(store, world_size, tolerance, noise), settings, gradients_only).judge()


class _Judge:
    def __init__(self, comparison: Comparison, settings: Settings, gradients_only: bool) -> None:
        self._comparison, self._settings, self._gradients_only = comparison, settings, gradients_only
        self._step = 0
        self._rows: data.Rows | None = None
        self._reports: dict[str, Report] = {}
        self._checked: set[str] = set()  # labels
        self._notes: list[str] = []
        self._largest_error = 0.0
        self._allowed: list[float] = []  # the tolerance of each gradient that was compared
        self._loader_findings, self._warnings = data.loader_faults(comparison)

    def judge(self) -> Judgement:
        comparison = self._comparison
        if findings := updates.stale_copy_findings(comparison):
            return self._verdict(findings, "Parameters that are never updated")
        if obstacle := _obstacle(comparison):
            return Judgement(unchecked_run(comparison.world_size, *obstacle))
        if findings := updates.uninitialised_findings(comparison):
            return self._verdict(findings, "Weights that were never initialised", history.of_empty_memory(comparison))
        if findings := updates.start_findings(comparison):
            return self._verdict(findings, "Different start weights")
        if findings := updates.twin_findings(comparison):
            return self._verdict(findings, "Shards that are copies")
        if findings := updates.one_sided_findings(comparison) + _only_on_ranks(comparison):
            return self._verdict(findings, "Different parameters are trained")
        if self._loader_findings:
            return self._verdict(self._loader_findings, "The data is split wrongly")
        if names := updates.not_given_start_weights(comparison):
            message = (
                f"The single process could not be given the ranks' start weights for {abbreviate_names(names)}, "
                "because the script sets them again once its first forward has begun."
            )
            return Judgement(unchecked_run(comparison.world_size, message, names))
        for step in comparison.steps():
            if (judgement := self._judge_step(step)) is not None:
                return judgement
        if findings := updates.step_count_findings(comparison):
            return self._verdict(findings, "Different number of steps")
        if not self._checked:
            return self._verdict([Finding("setup", [], comparison.all_ranks, None, _ALL_ZERO.format(steps=self._step))])
        self._notes += remarks.shortfall(self._settings, self._step)
        return self._verdict([])

    def _judge_step(self, step: Step) -> Judgement | None:
        comparison, against_single = self._comparison, not self._gradients_only
        self._rows = rows = data.Rows(list(step.activities.values()), step.activity)
        steps_before, self._step = self._step, step.number
        if findings := updates.drift_findings(comparison, step, buffers=False, against_single=against_single):
            self._step = max(step.number - 1, 1)  # they parted after the step before
            return self._verdict(findings, "Different update", history.since_agreement(comparison, step))

        reports = gradient_reports(comparison, step)
        self._note_errors(step, reports)
        if stage := next((stage for stage, report in reports.items() if not report.ok), None):
            if len(skips := {each.skipped for each in rows.ranks}) == 1 and skips != {step.activity.skipped}:
                message = "GradScaler skipped other steps than on 1 rank, so the batches no longer match."
                return Judgement(unchecked_run(comparison.world_size, message))
            if _is_nonfinite_on_both_sides(reports[stage]):
                message = f"In step {step.number} the gradients are NaN or infinite on the ranks and on 1 rank alike."
                names = [name for finding in reports[stage].findings for name in finding.parameters]
                return self._verdict([Finding("setup", names, comparison.all_ranks, None, message)])
            self._reports = reports
            return self._different_gradient(WrongStep(comparison, step, reports, stage))
        agreeing = self._note_agreement(step, reports)

        if rows.repeat_a_batch and randomness.joined_draws(comparison):
            # The single process was given the repeated rows too, which is the only reason why it agrees.
            message = "Several ranks saw the same rows, because they draw them under one seed. Add the rank to it."
            finding = CodedFinding("direction", [], comparison.all_ranks, None, message, "data")
            return self._verdict([finding], "The data is split wrongly")
        findings = updates.drift_findings(comparison, step, buffers=True, against_single=against_single)
        if step.single["optimizer"]:
            findings += updates.update_findings(comparison, step, agreeing, against_single)
        if findings:
            measured = history.of_update(comparison, step, {name for each in findings for name in each.parameters})
            headline = "Same gradient, but a different update"
            return self._verdict(findings, headline, [*history.since_agreement(comparison, step), *measured])
        self._step = max(steps_before, step.number)
        return None

    def _note_errors(self, step: Step, reports: dict[str, Report]) -> None:
        tolerances = self._comparison.tolerances(step)
        for report in reports.values():
            judged = [label for label, verdict in report.verdicts.items() if verdict not in ("noise", "zero")]
            self._allowed += [tolerances[label] for label in judged]
            if judged:
                self._largest_error = max(self._largest_error, report.max_error)

    def _note_agreement(self, step: Step, reports: dict[str, Report]) -> set[str]:
        """Returns the labels whose gradients agree and are not zero."""
        comparison, last = self._comparison, list(reports.values())[-1]
        agreeing = {label for label, verdict in last.verdicts.items() if verdict == "ok"}
        if agreeing or not self._reports:
            self._reports = reports
        for key in step.keys:
            if reduces_inside_step(comparison, step, key) and step.single["optimizer"]:
                if step.single["parameters"][key]["after"] == step.single["before"].get(key):
                    continue  # at a learning rate of 0, equal weights do not show that anything was reduced
                self._notes.append(
                    "The optimizer reduces the gradients inside its step, so their mean or sum was used."
                )
            self._checked |= {comparison.labels[key]} & agreeing
        return agreeing

    def _different_gradient(self, wrong: WrongStep) -> Judgement:
        stage = f"{capitalised(wrong.stage)}: " if len(wrong.reports) > 1 or wrong.stage == BY_HAND else ""
        findings = [dataclasses.replace(each, message=stage + each.message) for each in wrong.report.findings]
        measured = list(facts.of_gradients(wrong))
        if wrong.stage == BY_HAND:
            measured += [Fact("by_hand"), *history.sums_after_backward(wrong.step)]
        if self._checked.intersection(wrong.names):
            measured += history.since_agreement(self._comparison, wrong.step)
        self._checked |= {label for label, verdict in wrong.report.verdicts.items() if verdict == "ok"}
        judgement = self._verdict(findings, wrong.report.headline.partition(";")[0], measured)
        return dataclasses.replace(judgement, wrong=wrong)

    def _verdict(self, findings: list[Finding], headline: str = "", measured: Iterable[Fact] = ()) -> Judgement:
        comparison = self._comparison
        judged = self._checked | {label for finding in findings for label in finding.parameters}
        unchecked = [
            comparison.labels[key]
            for key, info in comparison.single["weights"].items()
            if (comparison.is_trained(key) or info["has_gradient"]) and comparison.labels[key] not in judged
        ]
        on_ranks = f" on {comparison.world_size} ranks" if comparison.world_size > 1 else ""
        allowed = self._allowed
        if not findings:
            if self._largest_error <= comparison.plain_tolerance and comparison.noise is None:
                allowed = [comparison.plain_tolerance]
            parameters = "1 parameter" if len(self._checked) == 1 else f"{len(self._checked)} parameters"
            headline = f"Same gradient: {parameters}{on_ranks}, error < {max(allowed):.3g}"
        elif all(isinstance(each, CodedFinding) for each in findings):
            headline += on_ranks
        notes = [remarks.describe_tolerance(comparison, allowed)]
        notes += remarks.conditions_of(comparison, self._step, self._gradients_only) + self._notes
        run = Run(
            comparison.world_size,
            findings,
            step=max(self._step, 1),
            notes=list(dict.fromkeys(notes)),
            reports=self._reports,
            warnings=list(dict.fromkeys(self._warnings + remarks.warnings_of(comparison, self._rows))),
            unchecked=unchecked,
            headline=headline,
            settings=self._settings,
        )
        if findings and run.compared:
            run = dataclasses.replace(run, diagnosis=Diagnosis(findings, run.step).plus(measured))
        return Judgement(run, comparison=comparison, largest_error=self._largest_error)


def _is_nonfinite_on_both_sides(report: Report) -> bool:
    """Then the script is broken however it is split, and no difference has been measured."""
    results = [report.parameters[name] for finding in report.findings for name in finding.parameters]
    return all(
        not math.isfinite(result.reference_norm) and not all(math.isfinite(rank.norm) for rank in result.ranks)
        for result in results
    )


def _unmatched_on_ranks(comparison: Comparison) -> dict[str, list[int]]:
    """The labels of parameters that ranks train, and that are no part of any parameter of the single process."""
    matched = {
        (piece["rank"], piece["key"]) for key in comparison.layout["replicas"] for piece in comparison.pieces(key)
    }
    found: dict[str, list[int]] = {}
    for rank, record in enumerate(comparison.ranks):
        for key, info in record["weights"].items():
            if info["trained"] and info["has_gradient"] and (rank, key) not in matched:
                found.setdefault(info["label"], []).append(rank)
    return found


def _only_on_ranks(comparison: Comparison) -> list[Finding]:
    if not (unmatched := _unmatched_on_ranks(comparison)):
        return []
    ranks = sorted({rank for each in unmatched.values() for rank in each})
    message = f"These parameters are trained on {name_ranks(ranks)}, but the single process does not have them."
    return [CodedFinding("missing", list(unmatched), ranks, None, message, "trained_on_one_side")]


def _obstacle(comparison: Comparison) -> tuple[str, list[str]] | None:
    """Why the two runs' parameters cannot be paired, and which they are."""
    trained = [key for key, info in comparison.single["weights"].items() if info["trained"] and info["has_gradient"]]
    if misfits := [key for key in trained if key in comparison.layout["misfits"]]:
        labels = [comparison.labels[key] for key in misfits]
        return f"{labels[0]} {comparison.layout['misfits'][misfits[0]]}.", labels
    own = [comparison.labels[key] for key in trained if not comparison.replicas(key)]
    if own and (theirs := list(_unmatched_on_ranks(comparison))):
        message = (
            f"The two runs' parameters could not be paired by name, value or shape: {abbreviate_names(own)} on 1 rank, "
            f"and {abbreviate_names(theirs)} on the ranks."
        )
        return message, own
    return None
