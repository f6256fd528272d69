"""Every cause has an example that really runs, and is named only if all that it asserts was measured.

A script in `examples` takes the id of a cause, and commits that fault. Lines that end in `# fault: ID` are its places.
"""

import re
from pathlib import Path

import pytest

import samegrad
from samegrad.check.diagnosis.causes import CAUSES
from samegrad.check.diagnosis.proof import asserted_by, proved
from support import ROOT

SCRIPTS = sorted(Path(__file__).with_name("examples").glob("*.py"))
EXAMPLES = {id: path for path in SCRIPTS for ids in re.findall("# fault: (.*)", path.read_text()) for id in ids.split()}
OF_TWO_PASSES = ("new_masks", "input_changed")
AFTER_THE_FIRST_STEP = (
    *("no_longer_split", "short_window", "stale_gradient", "step_skipped", "own_loss_scales"),
    *("schedule_follows_split", "schedules_part"),
)


def named(facts):
    return [cause.id for cause in proved(facts)]


@pytest.mark.slow
@pytest.mark.parametrize("id", CAUSES)
def test_the_example_proves_its_cause_alone_and_the_place_agrees(id):
    options = {"nproc": 1, "reference": f"{id} one_pass"} if id in OF_TWO_PASSES else {"nproc": 2, "reference": id}
    report = samegrad.check_script(EXAMPLES[id], id, steps=2 if id in AFTER_THE_FIRST_STEP else 1, **options)
    [run] = report.runs
    assert report.exit_status == 1 and [each.id for each in run.guesses] == [id], report
    assert run.where[0].phase == CAUSES[id].phase or (run.where[0].phase, id) == ("data", "same_positions"), report
    assert any(id in place.source.partition("# fault: ")[2].split() for place in run.where[:2]), report
    facts = set(run.diagnosis.measured)
    for fact in asserted_by(CAUSES[id]):
        assert id not in named(facts - {fact}), f"It is still named without {fact}."
    for fact in CAUSES[id].unless.split():
        assert id not in named(facts | {fact}), f"It is still named despite {fact}."


def test_every_cause_has_an_example_and_a_row_in_the_docs():
    assert set(EXAMPLES) == set(CAUSES)
    page = (ROOT / "docs" / "check-causes.md").read_text()
    assert [id for id in CAUSES if f"`{id}`" not in page] == []
    assert all((ROOT / "notebooks" / f"{cause.lesson}.ipynb").exists() for cause in CAUSES.values())


def test_what_contradicts_a_cause_is_measured_somewhere():
    folder = Path(samegrad.__file__).parent / "check" / "diagnosis"
    source = "".join(path.read_text() for path in folder.rglob("*.py") if path.name != "causes.py")
    asserted = {fact for cause in CAUSES.values() for fact in cause.asserts.split()}
    contradicting = {fact for cause in CAUSES.values() for fact in cause.unless.split()}
    assert [fact for fact in contradicting - asserted if f'"{fact}"' not in source] == []


def test_where_two_narrower_causes_fit_only_the_wider_one_is_named():
    facts = {"factor_in_loss", "averaged", "factor_is_world"}
    assert named(facts) == ["loss_times_world"]
    assert named(facts | {"factor_is_microbatches"}) == ["loss_scaled"]
    assert named(facts | {"factor_is_microbatches", "ranks_multiply_loss"}) == ["loss_times_world"]
