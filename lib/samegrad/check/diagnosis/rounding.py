"""Rounding or fault? Where the size of a difference leaves that open, further runs decide it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from samegrad.check.diagnosis.judge import Judgement
from samegrad.check.diagnosis.noise import Noise
from samegrad.check.diagnosis.pairing import Comparison
from samegrad.check.diagnosis.record import Fact
from samegrad.check.diagnosis.wrong_step import WrongStep
from samegrad.check.records import Settings
from samegrad.check.store import Store

# An error of the whole gradient beyond this is plainly no rounding.
_PLAIN_FAULT = {torch.float32: 3e-3, torch.float16: 0.1, torch.bfloat16: 0.45}
_AGREES_IN_FLOAT32 = Fact(
    "agrees_in_float32",
    "In float32 the runs agree. In 16 bits they differ by more than rounding moves the single process's gradient.",
)
_MOST_SAMPLES = 3
_NEAR = 4.0  # times the allowed error, within which another sample of the noise may change the verdict


@dataclass
class Experiments:
    """The runs that can be asked for, at one world size."""

    compare: Callable[[Settings], Judgement]  # both sides
    repeat_single: Callable[[Store, Settings], tuple[Store, str]]
    judge: Callable[[Store, Settings, Noise], Judgement]
    may_widen: bool = True  # until the script has failed to run in float32


def settle_rounding(first: Judgement, settings: Settings, experiments: Experiments) -> Judgement:
    """A script that computes in 16 bits is repeated in float32 if it can be. Otherwise its noise is measured."""
    comparison = first.comparison
    if comparison is None:
        return first
    is_plain = first.wrong is not None and _is_plain_fault(first.wrong)
    is_open = not is_plain and (first.wrong is not None or (first.run.ok and not first.agrees_plainly))
    # In float32 the fits are far sharper, so a plain fault whose cause is unknown is repeated too.
    needs_fits = is_plain and not first.has_cause and first.wrong is not None and not first.wrong.rows.are_others
    if experiments.may_widen and _can_be_widened(comparison) and (is_open or needs_fits):
        wide_settings: Settings = {**settings, "widen": True}
        wide = experiments.compare(wide_settings)
        if wide.run.compared and wide.comparison is not None and wide.comparison.dtype == torch.float32:
            return _with_both(first, settle_rounding(wide, wide_settings, experiments), settings, experiments)
        experiments.may_widen = False
    return _with_measured_noise(first, Noise(), settings, experiments) if is_open else first


def _can_be_widened(comparison: Comparison) -> bool:
    """DeepSpeed lays out buffers of its own in the dtype of its configuration, which no cast of ours reaches."""
    steps = comparison.ranks[0]["updates"][0]["parameters"].values()
    return comparison.dtype != torch.float32 and all(each["reduced_by"] != "DeepSpeed" for each in steps)


def _is_plain_fault(wrong: WrongStep) -> bool:
    results = [wrong.report.parameters[name] for name, verdict in wrong.report.verdicts.items() if verdict != "zero"]
    if wrong.findings("nonfinite") or any(result.one_sided for result in results):
        return True
    gaps = [max(each.error for each in result.ranks) * result.reference_norm for result in results]
    whole = math.hypot(*(result.reference_norm for result in results))
    return math.hypot(*filter(math.isfinite, gaps)) > _PLAIN_FAULT[wrong.comparison.dtype] * whole


def _with_both(narrow: Judgement, wide: Judgement, settings: Settings, experiments: Experiments) -> Judgement:
    """The logic is judged in float32. If it is right, what differs in 16 bits must still be no more than rounding."""
    assert narrow.comparison is not None and wide.comparison is not None
    dtype = str(narrow.comparison.dtype).removeprefix("torch.")
    note = f"The script computes in {dtype}, whose rounding can hide a fault, so it was compared in float32 too."
    if wide.run.ok:
        noise = Noise()
        noise.add_sample(narrow.comparison.store, wide.comparison.store)
        narrow = experiments.judge(narrow.comparison.store, settings, noise)
        if narrow.wrong is not None:  # the single process may lack some rounding that is right for the ranks
            narrow = _with_measured_noise(narrow, noise, settings, experiments)
        if not narrow.run.ok:
            # A fit accounts for the whole difference. Any other fact may be an effect of the rounding.
            is_fitted = narrow.has_cause and narrow.run.diagnosis and narrow.run.diagnosis.has("parts_fit")
            return narrow if narrow.wrong is None or is_fitted else narrow.shown_by(_AGREES_IN_FLOAT32)
        note += f" In {dtype} the runs differ by up to {narrow.largest_error:.1g}, which its measured noise explains."
    warnings = list(dict.fromkeys(narrow.run.warnings + wide.run.warnings))
    return wide.with_run(notes=[note, *wide.run.notes], warnings=warnings)


def _with_measured_noise(judgement: Judgement, noise: Noise, settings: Settings, experiments: Experiments) -> Judgement:
    comparison = judgement.comparison
    assert comparison is not None
    for seed in range(_MOST_SAMPLES):
        jittered: Settings = {**settings, "jitter": (torch.finfo(comparison.dtype).eps, seed)}
        sample, failure = experiments.repeat_single(comparison.store, jittered)
        if failure:
            break
        noise.add_sample(comparison.store, sample)
        judgement = experiments.judge(comparison.store, settings, noise)
        if judgement.wrong is None or not _is_near(judgement.wrong):
            break
    return judgement


def _is_near(wrong: WrongStep) -> bool:
    allowed = wrong.comparison.tolerances(wrong.step)
    return all(
        rank.error <= _NEAR * allowed[name]
        for finding in wrong.report.findings
        for name in finding.parameters
        for rank in wrong.report.parameters[name].ranks
    )
