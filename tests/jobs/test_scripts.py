"""The versions of the two scripts, the command that hands them out, and their graders."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

from pool.slurm_cluster import slurm_cluster
from samegrad.cli import main
from samegrad.jobs import Script, deal, grading, inherited_job, training_script
from samegrad.jobs.faults import CASES, TO_DEAL, fault_for
from samegrad.jobs.script import shipped
from samegrad.jobs.stages import STAGES
from support import shared_pool

OWN_SCRIPT = """
import argparse, json, os, pathlib, torch, torch.distributed as dist
parser = argparse.ArgumentParser()
for name, kind in (("--steps", int), ("--save-every", int), ("--out", pathlib.Path)):
    parser.add_argument(name, type=kind)
args = parser.parse_args()
dist.init_process_group("gloo")
args.out.mkdir(exist_ok=True)
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer, done = torch.optim.Adam(model.parameters(), lr=0.03), 0
if (args.out / "saved").exists():
    weights, moments, done = torch.load(args.out / "saved")
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
for step in range(done + 1, args.steps + 1):
    rows = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
    rows = rows.chunk(dist.get_world_size())[dist.get_rank()]
    optimizer.zero_grad()
    loss = (model(rows) - rows.prod(dim=1, keepdim=True)).square().mean()
    loss.backward()
    optimizer.step()
    if dist.get_rank() == 0:
        with open(args.out / "log.jsonl", "a") as log:
            print(json.dumps({"step": step, "loss": loss.item()}), file=log)
        if step % args.save_every == 0:
            torch.save([model.state_dict(), optimizer.state_dict(), step], args.out / "new")
            os.replace(args.out / "new", args.out / "saved")
"""
COMPLAINTS = {
    "crash": "does not finish",
    "hang": "does not finish",
    "slow": "processor time",
    "memory": "memory grows",
    "resume": "A resumed run leaves",
    "silent": "does not train as one process",
}


def test_every_version_is_a_whole_script_without_samegrad_or_undefined_names():
    versions = [*map(training_script, STAGES), *map(inherited_job, range(len(CASES) + 1))]
    versions += [shipped("job.py", fault.edits) for fault in TO_DEAL]
    assert len({each.text for each in versions}) == len(versions)
    for script in versions:
        assert "samegrad" not in script.text and len(ast.parse(script.text).body) > 10
        assert script.text.count("\n") > 100
    for script in versions[: len(STAGES)]:
        ruff = [Path(sys.executable).with_name("ruff"), "check", "--isolated", "--select", "F", "-"]
        assert not ruff[0].exists() or subprocess.run(ruff, input=script.text, text=True).returncode == 0


def test_a_script_is_changed_only_where_that_is_unambiguous():
    script = Script("@wrap\ndef f():\n    a = 1\n    return a\n\n\ndef g():\n    pass\n")
    longer = script.insert("if a:\n    a = 2\n", before="return")
    assert longer.show("f").text == "@wrap\ndef f():\n    a = 1\n    if a:\n        a = 2\n    return a\n"
    assert longer.changes_since(script).text == "     a = 1\n+    if a:\n+        a = 2\n     return a\n"
    coloured = Script("<b>\n").changes_since(Script("<i>\n"))._repr_html_()
    assert '">-&lt;i&gt;</span>' in coloured and '">+&lt;b&gt;</span>' in coloured and script._repr_html_() is None
    for change, reason in ((lambda: script.edit("def", ""), "2 times"), (lambda: script.show("h"), "It has f, g")):
        with pytest.raises(ValueError, match=reason):
            change()


def test_copies_and_deals_never_overwrite_and_seeds_reach_every_fault(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("train.sbatch").write_text("mine")
    assert main(["job", "copy"]) == main(["job", "deal", "first seed", "7"]) == 0
    assert Path("train.py").read_text() == training_script().text and Path("train.sbatch").read_text() == "mine"
    assert Path("7/job.py").read_text() == deal(7).text
    assert main(["job", "deal", "--reveal", "8"]) == 0 and not Path("8").exists()
    assert f"8: {fault_for(8).cause}" in capsys.readouterr().out
    assert main(["job", "deal", "../up"]) == main(["job", "grade", "train", "absent.py"]) == 2
    assert {fault_for(seed).cause for seed in range(200)} == {fault.cause for fault in TO_DEAL}


@pytest.mark.parametrize(
    ("killed", "resumed", "complaint"),
    [
        ({11: 11, 12: 12}, {11: 11, 12: 12, 13: 13}, None),
        ({11: 11, 12: 12}, {1: 1, 2: 2}, "went on from step 1"),
        ({11: 11, 12: 12}, {16: 16}, "went on from step 16"),
        ({11: 11, 12: 12}, {11: 11, 12: 12.1}, "in step 12, the loss is 12.1"),
        ({11: 11, 12: 12}, {11: float("nan")}, "the loss is nan"),
        ({11: 10, 12: 12}, {11: 11}, "a seed is missing"),
    ],
)
def test_the_verdict_on_a_kill(killed, resumed, complaint):
    runs = killed, resumed, {step: step for step in range(1, 23)}
    found = grading.judge_resume(*([{"step": step, "loss": loss} for step, loss in run.items()] for run in runs))
    assert complaint in found[0] if complaint else not found


@pytest.mark.compat
def test_each_dealt_fault_gets_the_complaint_of_its_kind_and_the_healthy_script_none():
    grader = grading.OnCallGrader(shared_pool(4, "cpu"))
    assert grader.grade(shipped("job.py")) == []
    for fault in TO_DEAL:
        assert COMPLAINTS[fault.kind] in "".join(grader.grade(shipped("job.py", fault.edits))), fault.cause


@pytest.mark.compat
def test_the_command_grades_training_scripts_in_the_sandbox(tmp_path):
    (tmp_path / "right.py").write_text(OWN_SCRIPT.replace("\n", "\r\n"), encoding="utf-8-sig")
    wrong = OWN_SCRIPT.replace("    optimizer.load_state_dict(moments)\n", "").replace(".mean()", ".sum()")
    (tmp_path / "wrong.py").write_text(wrong)
    command = [sys.executable, "-m", "samegrad", "job", "grade", "train", "right.py", "wrong.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    if "cannot confine" in result.stderr:
        pytest.skip("this machine has no sandbox")
    assert result.returncode == 1 and "right.py: solved\nwrong.py: not yet" in result.stdout, result
    assert "check does not pass" in result.stdout and "leaves the unbroken one" in result.stdout, result.stdout


@pytest.mark.compat
def test_the_batch_script_trains_on_two_nodes_of_a_real_slurm():
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    submit = "sbatch --wait --gpus-per-node=1 train.sbatch --device cpu --stop-after 4"
    # The cluster's nodes are no hosts, so their names do not resolve.
    resolve = "sed -i 's/^first_node=.*/& \\&\\& test $first_node = first \\&\\& first_node=127.0.0.1/' train.sbatch"
    environment |= {"PET_LOCAL_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    with slurm_cluster() as login:
        commands = f"samegrad job copy && {resolve} && {submit}; status=$?; cat slurm-*.out; exit $status"
        result = subprocess.run(
            [*login, "sh", "-c", commands], env=environment, capture_output=True, text=True, timeout=300
        )
    assert result.returncode == 0 and "57,344 parameters a rank" in result.stdout and "step 4:" in result.stdout, result
