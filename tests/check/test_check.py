"""Faults from public reports and their correct twins, real libraries, and the forms of the report."""

import html
import json
import os
import re

import pytest
from verdicts import SCRIPTS, assert_place, assert_verdict, check, text_of

from samegrad.cli import main

CASES = json.loads((SCRIPTS / "expected.json").read_text())
CAUSES = {
    "times_world": "multiplied by the world size",
    "times_world_clipped": "Clipping hides it",
    "own_slice": "only to the rank's own rows",
    "own_slice_times_world": "inflates log_scale",
    "backward_keeps_own_part": "The loss is the same",
    "labels_ignore_rank": "labels point at the wrong gathered rows",
    "gain_outside_ddp": "outside DDP",
    "batch_norm": "BatchNorm in doc.2",
    "mean_of_means": "mean of means",
    "sampler_pads": "sampler pads",
    "bypasses_ddp": "inner module",
    "fsdp_clips_by_shard": "norm of its own shard",
    "accumulation_not_divided": "number of accumulation steps",
}

PLACES = {
    "times_world": ("forward", "loss = loss * world"),
    "times_world_clipped": ("forward", "loss = loss * world"),
    "own_slice": ("backward", "Gather.apply(q, False)"),
    "own_slice_times_world": ("forward", "loss = loss * world"),
    "backward_keeps_own_part": ("backward", "d = Gather.apply(d, variant"),
    "labels_ignore_rank": ("forward", "first_query + torch.arange"),
    "gain_outside_ddp": ("reduction", 'extra["gain"]'),
    "batch_norm": ("forward", "self.doc(docs)"),
    "mean_of_means": ("forward", "loss / divisor"),
    "sampler_pads": ("data", "DistributedSampler("),
    "bypasses_ddp": ("reduction", "forward(tokens"),
    "fsdp_clips_by_shard": ("clipping", "norm = torch.cat"),
    "accumulation_not_divided": ("forward", "token_count / args.accumulate"),
}

PRELOAD = """
import gc, sys
if "samegrad.check.probe.running.starter" in sys.orig_argv:
    gc.disable()  # until the starter has loaded torch
    import peft, transformers.models.gpt2.modeling_gpt2, transformers.trainer
"""


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def checkpoint(tmp_path):
    (path := tmp_path / "model.pt").write_text("a week of training")
    yield
    assert path.read_text() == "a week of training"


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["run"])
def test_the_known_faults_and_their_correct_twins(case):
    report = check(case["run"], located=True, nproc=3, reference=case.get("reference"))
    assert report.exit_status == (0 if case["ok"] else 1), report
    if case["ok"]:
        assert report.runs[0].where == []
    else:
        fault = case["run"].split()[1]
        assert_place(report, *PLACES[fault])
        found = {each.kind: {name.partition(".")[0] for name in each.parameters} for each in report.findings}
        assert found == {kind: set(modules) for kind, modules in case["wrong"].items()}, report
        if list(found) == ["scale"]:
            assert [each.factor for each in report.findings] == [pytest.approx(case["factor"], rel=1e-3)], report
        assert CAUSES[fault] in report.findings[0].message and len(report.runs[0].guesses) == 1, report
    assert ("compared in float32 too" in text_of(report)) == case["run"].endswith("bf16")
    assert ("Dropout stayed on" in str(report)) == case["run"].endswith("dropout")


@pytest.mark.slow
@pytest.mark.parametrize("words", ["dropouts zero compile", "scaler fused wrap_if_distributed", "scaler manual loader"])
def test_no_false_alarm_over_several_steps(words, checkpoint):
    report = check(f"regression.py {words}", steps=3)
    report.assert_ok()
    assert not any("same rows" in warning for warning in report.runs[0].warnings)
    assert report.runs[0].step == 3 and "offset" in report.runs[0].reports["at optimizer.step()"].parameters


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "step", "text"),
    [
        ("late", 2, "it is 2 times what it should be"),
        ("no_sync", 1, "also ran under no_sync"),
        ("same_rows", 1, "each rank reads the same rows"),
    ],
)
def test_other_faults(words, step, text):
    report = check(f"regression.py {words}", steps=2)
    assert (report.exit_status, report.runs[0].step) == (1, step) and text in report.findings[0].message, report


@pytest.fixture(scope="module")
def preloading(tmp_path_factory):
    """Variables under which the ranks are forked from one process that has already imported the libraries."""
    folder = tmp_path_factory.mktemp("preloading")
    (folder / "sitecustomize.py").write_text(PRELOAD)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "PYTHONHASHSEED": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "options", "cause"),
    [
        ("trainer --batch-size {6/world} --accumulate 2", {"reference": "trainer --batch-size 12", "steps": 9}, None),
        ("trainer_lora --batch-size {12/world}", {}, None),
        ("trainer_fsdp --batch-size {12/world}", {}, None),
        ("trainer_bf16 --batch-size {12/world}", {}, None),
        ("trainer_local_tokens --batch-size {12/world}", {"steps": 1}, "mean of means"),
        ("accelerate --batch-size {6/world} --accumulate 2", {"steps": 2}, None),
        ("accelerate_mean_of_means --batch-size {12/world}", {"steps": 1}, "mean of means"),
    ],
)
def test_real_libraries(words, options, cause, tmp_path, preloading, monkeypatch):
    """The libraries' imports are most of a run. test_uploads.py and test_frameworks.py make them under the hooks."""
    for name, value in preloading.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "output").mkdir()
    (saved := tmp_path / "output" / "model.safetensors").write_text("a week of training")
    report = check(f"libraries.py {words}", **options)
    assert report.exit_status == (1 if cause else 0), report
    assert not cause or cause in report.runs[0].guesses[0].cause, report
    assert saved.read_text() == "a week of training"


@pytest.mark.slow
def test_more_steps_than_the_script_has_and_start_weights_that_depend_on_the_world_size(checkpoint):
    report = check("regression.py seed_by_world", steps=5)
    assert_verdict(report, 0, "Only 3 of 5 steps", "given the ranks' start weights")


@pytest.mark.slow
def test_the_json_and_the_page(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    options = ["--nproc", "2,3", "--steps", "1", "--json", "--html", "page.html"]
    assert main(["check", *options, str(SCRIPTS / "regression.py"), "manual", "sum", "markup", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert not report["ok"] and [run["world_size"] for run in report["runs"]] == [2, 3]
    for run in report["runs"]:
        assert set(run) == {
            "world_size",
            "ok",
            "findings",
            "step",
            "measured",
            "where",
            "guesses",
            "notes",
            "warnings",
            "unchecked",
        }
        [finding] = run["findings"]
        assert finding["kind"] == "scale", finding["message"]
        assert set(finding) == {"kind", "parameters", "ranks", "factor", "message"}
        assert finding["factor"] == pytest.approx(run["world_size"]) and "summed over ranks" in finding["message"]
        assert {"encoder.weight", "decoder.weight", "offset"} < set(finding["parameters"])
        place = run["where"][0]
        assert (place["file"], place["phase"]) == (str(SCRIPTS / "regression.py"), "reduction")
        assert (SCRIPTS / "regression.py").read_text().splitlines()[place["line"] - 1].strip() == place["source"]
    page = (tmp_path / "page.html").read_text()
    assert page.count("data:image/png") == 2 and "http" not in page.split("base64")[0]
    assert html.escape("encoder.<script>$x$") in page and "<script" not in page
    assert "regression.py manual sum markup --json</title>" in page
    assert page.count("▶1</td>") == 2 and ">agrees</td>" in page and html.escape(place["source"]) in page
    named = re.findall('<tr class="place">.*?</tr>', page)
    assert len(named) >= 2 and not any("agrees" in row for row in named) and "harmless" not in page
