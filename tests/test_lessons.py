"""What nbval alone would not notice."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from gpu.lesson_runner import LESSONS
from samegrad.workloads.hub import ModelUnavailable, have_model
from support import ROOT


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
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


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_a_lesson_introduces_itself_and_reads_without_a_kernel(path):
    cells = json.loads(path.read_text())["cells"]
    assert all(f"**{word}:**" in "".join(cells[0]["source"]) for word in ("Goals", "Prerequisites", "Length"))
    assert "image/png" in path.read_text() and "widget-view" not in path.read_text() and path.stat().st_size < 1 << 20


@pytest.mark.slow
def test_strict_nbval_fails_when_a_kernels_scaling_is_broken(tmp_path):
    """The lesson's cell only prints this comparison, so it is nbval that has to notice."""
    shutil.copytree(ROOT / "lib", tmp_path / "lib")
    kernel = tmp_path / "lib" / "samegrad" / "kernels" / "contrastive" / "loss.py"
    assert " * len(counts) / sum(counts)" in kernel.read_text()
    kernel.write_text(kernel.read_text().replace(" * len(counts) / sum(counts)", " / sum(counts)"))
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--nbval",
        "-x",
        "-p",
        "no:cacheprovider",
        "notebooks/01_gather_with_grad.ipynb",
    ]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "lib")}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and "Cell outputs differ" in result.stdout and "1/3" in result.stdout, result.stdout
