"""`--resume` names what a restart has not restored."""

import pytest
from verdicts import assert_place, assert_verdict, check

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("folder")]


@pytest.mark.parametrize("nproc", [2, 3])
def test_a_complete_checkpoint_passes_and_is_gone_afterwards(nproc, folder):
    report = check("resuming.py", resume=True, nproc=nproc)
    assert_verdict(report, 0, "Same run after a restart", "after step 3", "Steps 4 to 8")
    assert report.runs[0].warnings == [] and not list(folder.iterdir())


def test_the_files_are_put_back_without_an_overlay_too(folder, monkeypatch):
    monkeypatch.setenv("SAMEGRAD_CHECK_NO_OVERLAY", "1")
    assert check("resuming.py", resume=True, steps=1).ok and not list(folder.iterdir())


@pytest.mark.parametrize(
    ("word", "lost", "step"),
    [
        ("model", "the weights", 4),
        ("optimizer", "the optimizer's state", 4),
        ("schedule", "the schedule", 5),
        ("rows", "the position in the data", 4),
        ("draws", "the random state", 4),
        ("draws_of_others", "the random state", 4),
    ],
)
def test_what_was_not_restored_is_named(word, lost, step):
    [run] = (report := check(f"resuming.py {word}", resume=True, steps=2)).runs
    assert report.exit_status == 1 and run.step == step, report
    assert [guess.cause for guess in run.guesses] == [f"The restart does not restore {lost}."], report
    assert word != "draws_of_others" or run.findings[0].ranks == [1]


@pytest.mark.parametrize(
    ("word", "text"), [("saving", "never saved"), ("loading", "never loaded it"), ("early", "took no step")]
)
def test_a_script_that_never_saves_or_never_loads_gets_no_verdict(word, text):
    assert_verdict(check(f"resuming.py {word}", resume=True, steps=1), 2, text)


def test_an_argument_that_makes_it_load():
    check("resuming.py loading", resume_with="--load", steps=2).assert_ok()


def test_the_branch_that_saves_only_one_ranks_shard_is_the_place(folder):
    from running import check

    body = """
        from torch.distributed.optim import ZeroRedundancyOptimizer

        dist.init_process_group("gloo")
        model = DDP(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
        optimizer, first = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam), 0
        if os.path.exists("0.pt"):
            first, weights, _ = torch.load("0.pt")
            model.load_state_dict(weights)
        if os.path.exists(f"{RANK}.pt"):
            optimizer.optim.load_state_dict(torch.load(f"{RANK}.pt")[2])
        for step in range(first, 9):
            model(torch.full((2, 4), step + RANK / 2)).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
            if RANK == 0:
                torch.save((step + 1, model.state_dict(), optimizer.optim.state_dict()), f"{RANK}.pt")
    """
    report = check(body, resume=True)
    assert_verdict(report, 1, "On rank 1: The optimizer starts empty")
    assert_place(report, "update", 'if os.path.exists(f"{RANK}.pt")')
    assert report.runs[0].where[1].source == "if RANK == 0:"
