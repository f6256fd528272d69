"""Drives the comparisons for each world size. Where chance could explain a difference, it runs one more to find out."""

import functools
import math
from collections.abc import Callable, Sequence

from samegrad.agreement.report import abbreviate_names
from samegrad.check.diagnosis import randomness
from samegrad.check.diagnosis.judge import Judgement, judge
from samegrad.check.diagnosis.locate import Execute, locate, places_of_hang
from samegrad.check.diagnosis.noise import Noise
from samegrad.check.diagnosis.record import Fact
from samegrad.check.diagnosis.report import CheckReport, conclude, unchecked_run
from samegrad.check.diagnosis.rounding import Experiments, settle_rounding
from samegrad.check.diagnosis.wrong_step import WrongStep
from samegrad.check.records import RANKS, SINGLE, ProcessRecord, Settings
from samegrad.check.store import Store

RepeatSingle = Callable[[Store, int, Settings], tuple[Store, str]]
Compare = Callable[[int, Settings], Judgement]
_NO_TERM_IS_AT_FAULT = (
    *("parts_fit", "right_before_clipping", "reduction_missing", "rows_differ", "step_skipped", "nonfinite"),
    *("agrees_without_dropout", "agrees_when_alike", "agrees_in_float32"),
)
_AGREES_WITHOUT_DROPOUT = Fact("agrees_without_dropout", "With dropout switched off the gradients agree.")
_AGREES_WHEN_ALIKE = Fact(
    "agrees_when_alike", "When all ranks start with the same random state and order of sets, the gradients agree."
)


def investigate(
    script: str,
    sizes: Sequence[int],
    execute: Execute,
    repeat_single: RepeatSingle,
    *,
    steps: int | None = None,
    tolerance: float | None = None,
    gradients_only: bool = False,
) -> CheckReport:
    """Compare the script on each of the world `sizes` with a single process.

    `execute(world_size, settings)` runs the ranks and then the single process. It returns their store, and what went
    wrong or an empty string. `repeat_single(store, world_size, settings)` runs only the single process again.
    """

    def compare_once(size: int, settings: Settings, noise: Noise | None = None) -> Judgement:
        store, failure = execute(size, settings)
        if failure:
            failed = Judgement(unchecked_run(size, failure), steps_before_failure=_steps_before_failure(store, size))
            return failed.with_run(where=places_of_hang(store))
        return judge(store, size, settings, tolerance, gradients_only, noise)

    @functools.cache
    def experiments(size: int) -> Experiments:
        return Experiments(
            compare=lambda settings: compare_once(size, settings),
            repeat_single=lambda store, settings: repeat_single(store, size, settings),
            judge=lambda store, settings, noise: judge(store, size, settings, None, gradients_only, noise),
        )

    def compare(size: int, settings: Settings) -> Judgement:
        first = compare_once(size, settings)
        return first if tolerance is not None else settle_rounding(first, settings, experiments(size))

    settings = Settings(steps=steps, dropout=True, interleave=False, shared_draws=[], alike=False)
    runs = []
    for size in sizes:
        judgement = _fit_terms(_check_size(size, settings, compare), compare_once)
        runs.append(conclude(locate(judgement.run, execute)))
    return CheckReport(script, runs)


def _check_size(size: int, settings: Settings, compare: Compare) -> Judgement:
    """A script that fails in its second step may already be wrong in its first, which often is why it fails."""
    first = compare(size, settings)
    if not first.steps_before_failure:
        return _settle(first, size, settings, compare)
    settings = settings.copy()
    settings["steps"] = first.steps_before_failure
    earlier = _settle(compare(size, settings), size, settings, compare)
    if earlier.run.ok or not earlier.run.compared:
        return first
    note = f"If it is not stopped after step {settings['steps']}, the script fails. {first.run.findings[0].message}"
    return earlier.with_run(notes=[*earlier.run.notes, note])


def _fit_terms(judgement: Judgement, compare_once: Callable[[int, Settings, Noise | None], Judgement]) -> Judgement:
    """If the loss is a sum and nothing accounts for the difference yet, one more run gives each term a backward."""
    wrong, run = judgement.wrong, judgement.run
    if wrong is None or run.settings is None or run.diagnosis is None or run.diagnosis.has(*_NO_TERM_IS_AT_FAULT):
        return judgement
    sides = (wrong.ranks.values(), [wrong.single])
    if not all(any(backward.term_count > 1 for each in side for backward in each.backwards) for side in sides):
        return judgement
    again = compare_once(run.world_size, {**run.settings, "terms": True, "steps": run.step}, wrong.comparison.noise)
    if again.wrong is None or again.wrong.report.verdicts != wrong.report.verdicts or again.run.step != run.step:
        return judgement  # the further backward passes have disturbed the script
    return judgement.with_run(diagnosis=again.run.diagnosis)


def _steps_before_failure(store: Store, size: int) -> int:
    """The most that a process of the failed run had finished. Its peers may have been ended just before they did."""
    records: list[ProcessRecord] = [store.read(RANKS, f"rank{rank}") for rank in range(size)]
    if all(record and (record["progress"]["enough_at"] or record["progress"]["ended"]) for record in records):
        records = [store.read(SINGLE, "rank0")]
    return max(record["progress"]["steps"] if record else 0 for record in records)


def _settle(judgement: Judgement, size: int, settings: Settings, compare: Compare) -> Judgement:
    """Rule out chance. Each repeat changes one setting for good, so the loop ends."""
    with_new_masks: Judgement | None = None
    warnings = []
    while (wrong := judgement.wrong) is not None and not _cannot_be_chance(judgement):
        comparison, settings = wrong.comparison, (judgement.run.settings or settings).copy()
        unmatched = randomness.unmatched_draws(comparison)
        if settings["dropout"] and any(record["dropout_states"] for record in comparison.everyone):
            settings["dropout"] = False
            if any(record["masks_redrawn"] for record in comparison.everyone):
                with_new_masks = judgement
        elif _data_is_split_wrongly(wrong):
            break
        elif unmatched and not settings["shared_draws"]:
            settings["shared_draws"] = list(unmatched)
            warnings.append(
                f"The ranks draw different random numbers in {abbreviate_names(sorted(set(unmatched.values())))}, "
                "where the single process draws only once. For the check, all were given the same numbers there. "
                "If the ranks are meant to agree on them, they need a common seed."
            )
        elif randomness.joined_draws(comparison) and not settings["interleave"] and not _rows_are_aligned(wrong, False):
            settings["interleave"] = True
        elif reason := _why_not_aligned(wrong, settings):
            has_strangers = wrong.rows.strangers and size > 1 and not settings.get("inputs")
            if has_strangers and compare(size, {**settings, "alike": True}).run.ok:
                return judgement.shown_by(_AGREES_WHEN_ALIKE)
            if has_strangers:
                settings["inputs"] = True
            elif wrong.findings("unsynced"):
                return judgement.between_ranks()
            else:
                message = (
                    f"The gradients differ in step {judgement.run.step}, but the runs could not be aligned. {reason}"
                )
                return Judgement(unchecked_run(size, message)).with_run(warnings=judgement.run.warnings)
        else:
            break
        judgement = compare(size, settings)
        if with_new_masks is not None and judgement.run.ok:
            return with_new_masks.shown_by(_AGREES_WITHOUT_DROPOUT)
    return judgement.with_run(warnings=warnings + judgement.run.warnings)


def _cannot_be_chance(judgement: Judgement) -> bool:
    """Other rows or masks turn a gradient. They do not scale it, and no weighting of its parts then mends it."""
    wrong, diagnosis = judgement.wrong, judgement.run.diagnosis
    assert wrong is not None and diagnosis is not None
    if wrong.comparison.single.get("given_inputs") and not wrong.same_loss:
        # The single process may have a divisor from its own data. That is no round factor, and the same for all ranks.
        factors = [max(abs(each.factor), 1 / abs(each.factor)) for each in wrong.report.findings if each.factor]
        is_round = diagnosis.has("scale_only") and all(wrong.close(round(each), each) for each in factors)
        return is_round or diagnosis.has("weighted_apart")
    if wrong.findings("unsynced") and not wrong.rows.strangers:
        return True
    is_large = any(wrong.report.parameters[name].numel >= 3 for name in wrong.names)
    return diagnosis.has("step_skipped", "input_changed", "loss_scales_differ") or (
        is_large and diagnosis.has("scale_only", "parts_fit")
    )


def _data_is_split_wrongly(wrong: WrongStep) -> bool:
    rows, comparison = wrong.rows, wrong.comparison
    if rows.miscounted or rows.repeat_a_batch or (rows.same_on_all_ranks and not rows.ranks_share_model):
        return True
    if rows.strangers and randomness.unshared_shuffles(comparison):
        return True
    # Ranks that sample at random may meet in a row by chance.
    return bool(rows.repeats) and not (randomness.unmatched_draws(comparison) or randomness.joined_draws(comparison))


def _rows_are_aligned(wrong: WrongStep, interleave: bool) -> bool:
    return wrong.rows.ranks_share_model or wrong.rows.are_in_order(interleave)


def _why_not_aligned(wrong: WrongStep, settings: Settings) -> str:
    comparison, rows = wrong.comparison, wrong.rows
    if rows.are_others:
        return (
            f"{rows.describe()} Read the rows through a DataLoader, or take each step's global batch first and then "
            "split it."
        )
    unmatched = list(randomness.unmatched_draws(comparison).values())
    joined = [] if _rows_are_aligned(wrong, settings["interleave"]) else randomness.joined_draws(comparison)
    if lines := sorted({*unmatched, *joined, *randomness.local_shuffles(comparison)}):
        return f"The single process could not be given the ranks' random draws in {abbreviate_names(lines)}."
    if comparison.single.get("given_inputs") and not wrong.same_loss:
        return "The single process was given the ranks' inputs to the model, but the loss may use other data too."
    guessed = [comparison.labels[key] for key in comparison.layout["guessed"] if key in comparison.labels]
    if guessed and not wrong.same_loss and not math.isnan(wrong.loss_factor):
        return (
            f"The shards of {abbreviate_names(guessed)} were joined in rank order, and the loss then differs. Either "
            "the forward is wrong, or the shards are laid out otherwise. To tell which, build the whole weight under "
            "one seed, and give each rank its slice."
        )
    return ""
