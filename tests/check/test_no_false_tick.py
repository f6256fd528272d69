"""`samegrad check` holds the ranks against each other, checks the update, and names what it never compared."""

import pytest
from verdicts import assert_place, assert_verdict, check

pytestmark = pytest.mark.slow
PLACES = {
    "rate_times_world": ("update", "torch.optim.AdamW("),
    "teacher_too_fast": ("update", "lerp_"),
    "warm_up skips_down": ("reduction", "dist.all_reduce(packed)"),
}
# By default the check would take 10 steps, waiting for a gradient of `spare`.
STEPS = {"second_on_rank_0": 2, "teacher_too_fast": 2, "fewer_steps": 3, "warm_up skips_down": None}
CAUSES = {
    "rate_times_world": "learning rate is multiplied by the world size",
    "old_state": "start from different states",
    "warm_up skips_down": "Nothing averages these gradients",
    "zero_loss sum": "summed over ranks, not averaged",
    "by_hand sum": "summed over ranks, not averaged",
}


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("zero_loss", "in 3 steps"),
        ("by_hand", "no torch optimizer"),
        ("reducing", "reduces the gradients inside its step"),
        ("sharded", "reduces the gradients inside its step"),
    ],
)
def test_correct_updates_pass_although_adam_amplifies_a_gradient_of_pure_rounding(words, text):
    report = check(f"updating.py {words}", steps=3)
    assert_verdict(report, 0, text)
    assert report.runs[0].warnings == []


@pytest.mark.parametrize(
    ("words", "kind", "parameter", "text"),
    [
        ("no_broadcast", "unsynced", "first.weight", "start from different weights"),
        ("early_copy", "unsynced", "teacher.first.weight", "different frozen weights"),
        ("rate_times_world", "update", "first.weight", "learning rate is 0.1 on the ranks and 0.05"),
        ("old_state", "update", "last.bias", "momentum_buffer differs between rank 0 and rank 1"),
        ("second_on_rank_0", "update", "last.weight", "No optimizer steps them on rank 1"),
        ("teacher_too_fast", "update", "teacher.last.weight", "frozen copies differ"),
        ("local_buffer", "update", "rows_seen", "buffers differ"),
        ("fewer_steps", "update", "first.weight", "after 2 steps, but 1 rank went on"),
        ("frozen_alone", "missing", "first.weight", "on 1 rank they are frozen"),
        ("warm_up skips_down", "unsynced", "down", "in step 5"),
        ("zero_loss sum", "scale", "first.weight", "The loss is 0 on both sides"),
        ("by_hand sum", "scale", "first.weight", "× 2 = the world size"),
        ("reducing forgets_to_reduce", "unsynced", "first.weight", "Their mean equals the reference"),
    ],
)
def test_faults(words, kind, parameter, text):
    report = check(f"updating.py {words}", located=words in PLACES, steps=STEPS.get(words, 1))
    assert_verdict(report, 1, text)
    if words in PLACES:
        assert_place(report, *PLACES[words])
    assert any(finding.kind == kind and parameter in finding.parameters for finding in report.findings), report
    assert words not in CAUSES or CAUSES[words] in report.runs[0].guesses[0].cause, report


def test_a_wrong_step_before_a_crash_is_a_finding_and_a_right_one_is_no_tick():
    assert_verdict(check("updating.py crashes_later sum"), 1, "× 2 = the world size", "out of memory")
    assert_verdict(check("updating.py crashes_later"), 2, "out of memory")


def test_a_learning_rate_that_is_scaled_on_purpose():
    assert_verdict(check("updating.py rate_times_world", steps=3, gradients_only=True), 0, "update was not held")


def test_it_goes_on_for_a_parameter_without_a_gradient_and_then_names_it():
    [run] = check("updating.py").to_dict()["runs"]
    assert run["ok"] and run["step"] == 10 and "spare" in run["unchecked"] and "down" not in run["unchecked"]
    assert run["warnings"] == [] and "took over the ranks' weights" in " ".join(run["notes"])
    [run] = check("updating.py", steps=1).to_dict()["runs"]
    assert run["ok"] and run["step"] == 1 and {"spare", "down"} <= set(run["unchecked"])


def test_gradients_that_are_all_zero_are_no_tick():
    assert_verdict(check("updating.py zero_gradient"), 2, "Every gradient is zero")


def test_nan_on_both_sides_is_no_difference():
    assert_verdict(check("updating.py nan", steps=1), 2, "on the ranks and on 1 rank alike")


def test_a_reduction_in_low_precision_is_a_warning():
    report = check("updating.py bf16_sum", steps=3)
    assert report.ok and ["summed over ranks in bfloat16" in each for each in report.runs[0].warnings] == [True], report
