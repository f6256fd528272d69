"""`samegrad check` puts hand-made shards, experts and stages back together."""

import pytest
from verdicts import assert_place, assert_verdict, check

pytestmark = pytest.mark.slow
PLACES = {"tensor fused no_sum": "F.linear(ShareInput.apply", "stages own_seed halves": "upstream / 2"}


@pytest.mark.parametrize(
    ("words", "parameters"),
    [
        ("tensor fused", 6),
        ("tensor own_seed", 6),
        ("experts", 19),
        ("stages tied", 10),
        ("stages own_seed", 11),
        ("stages keeps_all", 11),
    ],
)
def test_every_parameter_of_a_correct_split_is_compared(words, parameters):
    report = check(f"split_model.py {words}")
    assert_verdict(report, 0, f"{parameters} parameters", "in 3 steps")
    assert report.runs[0].unchecked == [] and report.runs[0].warnings == [], report


@pytest.mark.parametrize(
    ("words", "kind", "wrong", "cause"),
    [
        ("tensor fused no_sum", "unsynced", {"0.weight"}, "Nothing sums the shares"),
        ("experts no_sum", "unsynced", {"0.weight"}, "Nothing sums these"),
        ("stages tied no_sum", "unsynced", {"0.weight"}, "This weight is tied"),
        ("stages own_seed halves", "scale", {"0.weight", "1.weight", "1.bias", "2.weight", "2.bias"}, "by 1/2 where"),
    ],
)
def test_only_the_wrong_parameters_are_named(words, kind, wrong, cause):
    report = check(f"split_model.py {words}", located=words in PLACES, steps=1)
    if words in PLACES:
        assert_place(report, "backward", PLACES[words])
    assert [(finding.kind, set(finding.parameters)) for finding in report.findings] == [(kind, wrong)], report
    assert "batch size" not in str(report) and cause in report.runs[0].guesses[0].cause, report


@pytest.mark.parametrize("word", ["fan_in", "loads_late"])
def test_an_initial_scale_that_follows_the_split_is_a_warning_unless_a_checkpoint_replaces_it(word):
    report = check(f"split_model.py tensor {word}", steps=1)
    assert_verdict(report, 0, "6 parameters")
    expected = ["The initial scale of 1.down depends on how the model is split, by a factor of up to 1.4"]
    assert [each.partition(". ")[0] for each in report.runs[0].warnings] == expected * (word == "fan_in"), report


def test_shards_whose_order_cannot_be_known_are_no_finding():
    assert_verdict(check("split_model.py tensor fused own_seed"), 2, "joined in rank order")
