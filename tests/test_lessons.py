"""What nbval alone would not notice."""

import json

import pytest

from samegrad.workloads.hub import ModelUnavailable, have_model
from support import ROOT


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_saved_lesson_was_run_in_order_and_is_clean(path):
    """nbval does not compare a cell that has no execution count."""
    cells = [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert not [each for each in outputs if each["output_type"] == "error" or each.get("name") == "stderr"]
    text = str([each.get("text") or each["data"].get("text/plain") for each in outputs])
    assert not [path for path in ("/home/", "/root/", "/tmp/", "site-packages", str(ROOT)) if path in text]


def test_a_missing_model_is_named_and_fails_only_the_tests(monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ModelUnavailable):
        have_model("nobody/nothing")
    monkeypatch.delenv("SAMEGRAD_REQUIRE_MODELS")
    assert not have_model("nobody/nothing")
    assert "hf download nobody/nothing" in capsys.readouterr().out
