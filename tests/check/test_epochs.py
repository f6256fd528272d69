"""The check goes past an epoch's end, and takes a batch size that is for each rank."""

import pytest
from verdicts import assert_place, assert_verdict, check, text_of

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("words", ["", "by_hand"])
def test_it_goes_two_steps_past_the_first_epoch_and_has_no_remark(words):
    [run] = (report := check(f"epochs.py {{8/world}} {words}")).runs
    assert run.ok and run.step == 7 and run.warnings == [] and "epoch" not in str(report), report


def test_a_long_epoch_is_not_waited_for_and_the_tick_says_so():
    assert_verdict(check("epochs.py {8/world} long"), 0, "in 3 steps", "no epoch ended (see --epochs)")


def test_a_fault_after_the_third_epoch_needs_epochs():
    assert_verdict(check("epochs.py {8/world} late", epochs=2), 0, "in 12 steps")
    assert_verdict(check("epochs.py {8/world} late", epochs=3), 1, "in step 16", "learning rate")


def test_an_uneven_last_batch_is_a_finding():
    assert_verdict(check("epochs.py {8/world} by_hand uneven"), 1, "in step 5")


def test_a_plateau_schedule_is_found_before_it_acts():
    report = check("epochs.py {8/world} own_plateau")
    assert_verdict(report, 1, "its own loss", "ReduceLROnPlateau is given")
    assert_place(report, "update", "plateau.step(")


@pytest.mark.parametrize(
    ("word", "text"),
    [
        ("same_order", "set_epoch"),
        ("prints_own", "covers 4 of 8 rows on rank 0, which prints"),
        ("never_reduced", "covers 4 of 8 rows on rank 0"),
    ],
)
def test_what_is_suspect_at_an_epochs_end_is_one_warning(word, text):
    report = check(f"epochs.py {{8/world}} {word}")
    assert report.ok and [text in each for each in report.runs[0].warnings] == [True], report


@pytest.mark.parametrize(("words", "status"), [("", 0), ("by_size", 0), ("by_count", 0), ("summed", 1)])
def test_a_batch_size_for_each_rank_is_a_warning_that_comes_first_and_hides_no_fault(words, status):
    report = check(f"epochs.py 4 {words}")
    assert report.exit_status == status and text_of(report).index("8 rows a step on 2 ranks, and 4 on one") < 70, report
    assert "global batch grows" in report.runs[0].warnings[0] and report.runs[0].step == (1 if status else 7)
    assert not status or report.findings[0].factor == pytest.approx(0.5)
