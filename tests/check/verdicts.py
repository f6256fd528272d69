"""Helpers for the tests of what `samegrad check` measures and judges."""

import pytest

import samegrad
from support import ROOT

SCRIPTS = ROOT / "tests" / "check" / "scripts"


def check_script(*args, located=False, **options):
    """Locating costs a further run, so only the tests that look at the place ask for it."""
    with pytest.MonkeyPatch.context() as patch:
        if not located:
            patch.setattr("samegrad.check.diagnosis.investigate.locate", lambda run, *_: run)
        return samegrad.check_script(*args, **{"nproc": 2} | options)


def check(words, **options):
    script, _, args = words.partition(" ")
    return check_script(SCRIPTS / script, args, **options)


def assert_place(report, phase, source):
    """The first place is in this phase, and on a line that contains `source`."""
    assert [(place.phase, source in place.source) for place in report.runs[0].where[:1]] == [(phase, True)], report


def text_of(report):
    """The report's text, without the line breaks that wrapping adds."""
    return " ".join(str(report).split())


def assert_verdict(report, status, *texts):
    assert report.exit_status == status and all(text in text_of(report) for text in texts), report
