"""The magics in a real kernel."""

import json
import os
import re
import signal

import psutil
import pytest

from support import Kernel, alive, eventually

ALL_REDUCE = "%%ranks\nx = torch.ones(1)\ndist.all_reduce(x)\nprint(x.item())"
TWO = "[rank 0] 2.0\n[rank 1] 2.0\n"


@pytest.fixture(scope="module")
def kernel():
    with Kernel() as kernel:
        assert "No pool is running" in kernel.attempt("%%ranks\npass").stderr
        # The interrupt comes while torch is being imported. If that were cut short, no later start could work.
        interrupted = kernel.attempt("%pool 2", interrupt_on="Starting the pool")
        assert interrupted.error.startswith("KeyboardInterrupt: The pool was interrupted"), interrupted
        assert interrupted.updates[-1] == {} and not psutil.Process(kernel.pid).children()
        assert kernel.run("%pool 2").stdout == "Pool: 2 workers on CPU, gloo\n"
        yield kernel


def test_cells_on_all_ranks_and_on_some(kernel):
    kernel.run("%%ranks\nvalue = rank * 10")
    assert kernel.run("%%ranks\nvalue + 1").stdout == "[rank 0] 1\n[rank 1] 11\n"
    assert kernel.run("%%ranks 1\nprint(value)").stdout == "[rank 1] 10\n"
    assert "Choose ranks from 0 to 1" in kernel.attempt("%%ranks 0-2\npass").error
    assert "Cannot read 'first'" in kernel.attempt("%%ranks first\npass").stderr


def test_push_and_pull(kernel):
    kernel.run("ranks = [1, 2]\n%push ranks\nranks = [3]\n%push --ranks 1 ranks")
    assert kernel.run("got = %pull {'sum': sum(ranks) + rank}\nprint(got)").stdout == "[{'sum': 3}, {'sum': 4}]\n"
    assert "no variable nowhere" in kernel.attempt("%push nowhere").stderr


def test_functions_of_the_notebook_travel_with_their_source(kernel):
    kernel.run("offset = 5\ndef inner():\n    return offset // rank\ndef outer():\n    return inner() * world_size")
    assert kernel.run("%%ranks 1\nouter()").stdout == "[rank 1] 10\n"
    assert "return offset // rank" in kernel.attempt("%%ranks\nouter()").error
    kernel.run("def outer():\n    return 'new'")
    kernel.run("%%ranks 0\ndef outer():\n    return 'mine'")
    reply = kernel.run("%%ranks\nouter()")
    assert reply.stdout == "[rank 0] 'mine'\n[rank 1] 'new'\n"
    assert reply.stderr.startswith("Note from rank 0: The worker's own definition of `outer` hides the notebook's.")
    reply = kernel.run("%push outer\n%pull outer()")
    assert (reply.displays, reply.stderr) == ([{"text/plain": "['new', 'new']"}], "")


def pulled(kernel, expression):
    """The repr of what `%pull` gives, which must come without a note."""
    reply = kernel.run(f"%pull {expression}")
    assert reply.stderr == ""
    return reply.displays[-1]["text/plain"]


def test_the_workers_rank_wins_over_the_notebooks(kernel):
    kernel.run(
        "for rank, each in enumerate('abc'): world_size, device = 9, 'tpu'\n"
        "def who(): return rank, world_size, str(device)\n"
        "class Who:\n    def ask(self): return who()\n"
        "asker = Who()\n%push asker\npool = %pool"
    )
    expected = "[(0, 2, 'cpu'), (1, 2, 'cpu')]"
    kernel.run("%%ranks\nseen = who()")
    assert pulled(kernel, "seen") == pulled(kernel, "asker.ask()") == expected
    assert kernel.run("print(pool.run(who), who())").stdout == f"{expected} (2, 9, 'tpu')\n"


EDITS = {
    "pushed": ["%push version", "version()"],
    "through a worker's function": ["%%ranks\ndef call(): return version()", "call()"],
    "through an alias": ["def caller(): return version()", "%%ranks\nalias = caller", "alias()"],
    "inside a pushed value": ["steps = [lambda: version()]\n%push steps", "steps[0]()"],
    "through a method, after a pull": [
        "class Holder:\n    def get(self): return version()",
        "%%ranks\nholder = Holder()",
        "%pull holder",
        "holder.get()",
    ],
}


@pytest.mark.parametrize("way", EDITS)
def test_an_edited_function_is_sent_again(kernel, way):
    name = f"version_{list(EDITS).index(way)}"
    *cells, call = [cell.replace("version", name) for cell in EDITS[way]]
    for cell in [f"def {name}(): return 1", *cells]:
        kernel.run(cell)
    assert pulled(kernel, call) == "[1, 1]"
    kernel.run(f"setting = 2\ndef {name}(): return setting")
    assert pulled(kernel, call) == "[2, 2]"
    kernel.run("setting = 3")
    assert pulled(kernel, call) == "[3, 3]"


def test_only_a_named_function_starts_again_from_the_notebooks_data(kernel):
    kernel.run(
        "import torch\ntotal = torch.zeros(())\ndef named(): return int(total.add_(1))\ndef pushed(): return named()"
    )
    kernel.run("%push pushed")
    for count in (1, 2):
        assert kernel.run("%%ranks\nnamed(), pushed()").stdout == f"[rank 0] (1, {count})\n[rank 1] (1, {count})\n"


def test_an_edit_that_cannot_travel_is_reported_once(kernel):
    kernel.run("def guarded(): return 1\n%push guarded")
    kernel.run("import threading\nlock = threading.Lock()\ndef guarded(): return lock")
    assert "`guarded` cannot be sent, so the workers keep" in kernel.run("%%ranks\npass").stderr
    assert pulled(kernel, "1") == "[1, 1]"


@pytest.mark.slow
def test_autoreload_reaches_the_workers(kernel, tmp_path):
    pytest.importorskip("IPython.extensions.autoreload")  # that of IPython 7 does not load on Python 3.12
    file = tmp_path / "only_on_workers.py"
    file.write_text("def value(): return 1\nclass Thing:\n    def value(self): return 1")
    kernel.run(f"import sys\nsys.path.append({str(tmp_path)!r})\n%load_ext autoreload\n%autoreload 2")
    kernel.run("%%ranks\nfrom only_on_workers import Thing, value\nthing = Thing()")
    file.write_text(file.read_text().replace("1", "2"))  # the same size, and perhaps within the same second
    assert pulled(kernel, "value(), thing.value()") == "[(2, 2), (2, 2)]"
    file.write_text("def (")
    assert "only_on_workers.py could not be reloaded" in kernel.run("%%ranks\npass").stderr
    kernel.run("%autoreload 0")


def test_magics_take_comments(kernel):
    kernel.run("lr = 3\n%pool 2  # don't resize\n%push lr  # it's small\n%trace # the last cell's")
    assert kernel.run("%%ranks 1  # only one\nlr").stdout == "[rank 1] 3\n"
    assert pulled(kernel, "--ranks 0 '#' * lr  # three") == "['###']"
    assert "Name what to pull" in kernel.attempt("%pull # nothing").stderr


@pytest.mark.slow
def test_an_exercise_may_call_the_notebooks_functions(kernel):
    kernel.run("def complain(): raise RuntimeError('from the notebook')")
    reply = kernel.run("%%exercise send_everything  # a comment\ndef send_everything(*_): return complain()")
    assert "RuntimeError: from the notebook" in reply.displays[-1]["text/plain"]


def test_a_missing_notebook_variable_points_to_push(kernel):
    kernel.run("batch_size = 8")
    assert "Send it with `%push batch_size`" in kernel.attempt("%%ranks\nbatch_size").error
    assert "%push" not in kernel.attempt("%%ranks\nbatch_sizes").error


@pytest.mark.slow
def test_a_printing_loop_can_be_interrupted(kernel):
    reply = kernel.attempt("%%ranks\nspared = 1\nwhile True: print('hello')", interrupt_on="Running for")
    assert "variables are kept" in reply.error and len(reply.stdout) < 200_000
    assert pulled(kernel, "spared") == "[1, 1]"


@pytest.mark.slow
def test_changing_the_transport_keeps_the_variables(kernel):
    kernel.run("%%ranks\nspared = 2")
    for transport in ("socket", "rpc"):
        reply = kernel.run(f"%pool 2 --transport {transport}\npool = %pool\nprint(pool.transport)")
        assert reply.stdout.endswith(f"{transport}\n") and reply.stderr == ""
        assert pulled(kernel, "spared") == "[2, 2]"


def test_an_error_fails_the_cell_with_its_source_line(kernel):
    reply = kernel.attempt("%%ranks\nx = torch.ones(1) * 100\nassert rank == 0, 'only zero'\ndist.all_reduce(x)")
    assert reply.error.startswith("WorkerError: rank 1 raised AssertionError: only zero")
    assert "line 3, in <module>\n    assert rank == 0, 'only zero'" in reply.error
    assert kernel.run(ALL_REDUCE).stdout == TWO


def test_a_name_or_a_magic_on_the_wrong_side_gets_a_hint(kernel):
    kernel.run("%%ranks 1\nonly_there = 1")
    assert "`%pull only_there`" in kernel.attempt("only_there + 1").stderr
    assert kernel.attempt("nowhere + 1").stderr == ""
    for line in ("%time f()", "  !ls", "xs = %pull x", "torch.ones?"):
        assert "without magics" in kernel.attempt(f"%%ranks\nif True:\n  pass\n{line}").error
    assert "without magics" not in kernel.attempt("%%ranks\nx = 1 % % 2").error


def test_env_reaches_the_workers(kernel):
    kernel.run("%env A_SETTING=on")
    assert pulled(kernel, "__import__('os').environ['A_SETTING']") == "['on', 'on']"


def converse(kernel, code, answers):
    """Run a cell, and type the answers at its prompts. None interrupts. Gives the reply's content, and the dialogue."""
    dialogue = []

    def answer(message):
        dialogue.append(message["content"]["prompt"])
        if (line := answers.pop(0)) is None:
            kernel.manager.interrupt_kernel()
        else:
            kernel.client.input(line)

    reply = kernel.client.execute_interactive(
        code,
        allow_stdin=True,
        stop_on_error=False,
        stdin_hook=answer,
        output_hook=lambda message: dialogue.append(message["content"].get("text", "")),
        timeout=180,
    )
    assert not answers
    return reply["content"], "".join(dialogue)


def test_debug_opens_the_failed_ranks_frames(kernel):
    kernel.run("def step(rows):\n    loss = rows * 2\n    assert rank == 0")
    assert 'File "<notebook>", line 3, in step' in kernel.attempt("%%ranks\nstep(20 + rank)\ndist.barrier()").error
    reply, dialogue = converse(kernel, "%debug", ["p loss", "up", "up", "q"])
    assert reply["status"] == "ok" and "[rank 1] (Pdb) " in dialogue
    assert "[rank 1] 42\n" in dialogue and "-> step(20 + rank)" in dialogue and "Oldest frame" in dialogue
    assert kernel.run(ALL_REDUCE).stdout == TWO


@pytest.mark.slow
def test_a_breakpoint_holds_one_rank_while_the_others_wait(kernel):
    cell = "%%ranks\nx = torch.ones(1)\nif rank: breakpoint()\ndist.all_reduce(x)\nprint(x.item())"
    reply, dialogue = converse(kernel, cell, ["x.add_(5)", "c"])
    assert reply["status"] == "ok" and "[rank 0] 7.0" in dialogue and "[rank 1] 7.0" in dialogue
    assert "was quit" in converse(kernel, cell, ["q"])[0]["evalue"]
    assert "variables are kept" in converse(kernel, cell, [None])[0]["evalue"]
    cell = "%%ranks\nimport time\nif rank: breakpoint()\ntime.sleep(0.2)\nassert rank"
    reply, dialogue = converse(kernel, cell, ["time.sleep(0.6)", "time.sleep(0.6)", "p rank + 99", "c"])
    assert "[rank 1] 100" in dialogue and reply["evalue"].startswith("rank 0 raised AssertionError")
    reply = kernel.client.execute_interactive("%%ranks 1\nbreakpoint()", allow_stdin=False, stop_on_error=False)
    assert "cannot open here" in reply["content"]["evalue"]
    assert kernel.run(ALL_REDUCE).stdout == TWO


def test_under_nbval_a_cell_has_the_number_that_it_was_saved_with(kernel, tmp_path):
    source = "%%ranks\ndist.barrier()\n"
    cells = [{"cell_type": "code", "source": source.splitlines(True), "execution_count": count} for count in (31, 7)]
    (tmp_path / "mine.ipynb").write_text(json.dumps({"cells": [{"cell_type": "markdown", "source": ""}, *cells]}))
    kernel.run(f"%cd -q {tmp_path}\n%env PYTEST_CURRENT_TEST=work/mine.ipynb::Cell 0 (setup)\n%reload_ext samegrad")
    for count in (31, 7):
        kernel.client.execute_interactive(source, store_history=False)
        assert re.search(rf"cell {count}(\.2)?, line 2: dist.barrier", kernel.run("t = %trace\nprint(t)").stdout)
    kernel.run("%cd -q -")


def test_plots_and_reports_of_workers_appear(kernel):
    reply = kernel.run("%%ranks\nimport matplotlib.pyplot as plt\nplt.plot([0, rank])\nif rank: plt.show()")
    assert [data["image/png"][:5] for data in reply.displays if data] == ["iVBOR"] * 2
    reply = kernel.run("%%ranks 1\nimport samegrad\nsamegrad.compare({'w': torch.ones(2)}, {'w': torch.ones(2)})")
    assert "Same gradient" in reply.displays[-1]["text/html"]


def test_a_long_cell_shows_progress_and_can_be_interrupted(kernel):
    cell = "%%ranks\nimport time\nkept = 1\nprint('hello from', rank)\nif rank: time.sleep(600)\ndist.barrier()"
    reply = kernel.attempt(cell, interrupt_on="> hello from 1")
    assert "[rank 0] waiting in barrier" in reply.updates[0]["text/plain"]
    assert "line 5: if rank: time.sleep(600)" in reply.updates[0]["text/plain"]
    assert reply.updates[-1] == {} and reply.stdout == "[rank 0] hello from 0\n[rank 1] hello from 1\n"
    assert reply.error.startswith("KeyboardInterrupt") and "variables are kept" in reply.error
    assert kernel.run("%%ranks\nkept").stdout == "[rank 0] 1\n[rank 1] 1\n"
    assert kernel.run(ALL_REDUCE).stdout == TWO


def test_a_killed_worker_leaves_no_noise(kernel):
    reply = kernel.attempt("%%ranks\nimport os\nif rank: os.kill(os.getpid(), 9)\ndist.barrier()")
    assert "rank 1 was killed by SIGKILL" in reply.error and reply.stderr == ""
    after = kernel.run(ALL_REDUCE)
    assert (after.stdout, after.stderr) == (TWO, "")


def test_resize_restart_and_refusals(kernel):
    kernel.run("%%ranks\nkept = 1")
    assert "from 1 to" in kernel.attempt("%pool -3").error
    assert "not 'many'" in kernel.attempt("%pool many").stderr
    kernel.run("%reload_ext samegrad\n%pool 2")
    assert kernel.run("%pull kept").displays == [{"text/plain": "[1, 1]"}]
    kernel.run("%pool restart")
    assert "NameError" in kernel.attempt("%pull kept").error
    assert kernel.run("%pool 3 --no-guard").stdout == "Pool: 3 workers on CPU, gloo, guard off\n"
    assert kernel.run(ALL_REDUCE).stdout.count("3.0") == 3
    assert kernel.run("%pool status").displays[0]["text/plain"].count("idle") == 3
    kernel.run("%pool stop\n%pool 2")
    assert kernel.run(ALL_REDUCE).stdout == TWO
    assert "all_reduce" in kernel.run("%trace").displays[0]["text/plain"]


@pytest.mark.slow
def test_two_kernels_do_not_collide_and_no_worker_outlives_a_killed_one(kernel):
    with Kernel() as second:
        second.run("%pool 2")
        assert second.run(ALL_REDUCE).stdout == kernel.run(ALL_REDUCE).stdout == TWO
        processes = psutil.Process(second.pid).children(recursive=True)
        assert len(processes) == 3
        second.client.execute("%%ranks\nsum(range(10**15))")
        eventually(lambda: all(process.status() == psutil.STATUS_RUNNING for process in processes[1:]))
        os.kill(second.pid, signal.SIGKILL)
        eventually(lambda: not alive(process.pid for process in processes))
    assert kernel.run(ALL_REDUCE).stdout == TWO


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("%%ranks\nprint(far_aw", "%%ranks\nprint(far_away"),
        ("%%ranks 1\nfar_away.requires_gr", "%%ranks 1\nfar_away.requires_grad"),
        ("%%exercise replay\nx = far_aw", "%%exercise replay\nx = far_away"),
        ("far_aw", None),
        ("%%ranks\nnowhere.x", None),
    ],
)
def test_completion_of_the_workers_names(kernel, code, expected):
    kernel.run("%pool 2\nget_ipython().run_cell_magic('ranks', '', 'far_away = torch.ones(1)')")
    reply = kernel.client.complete(code, reply=True, timeout=60)["content"]
    completed = [code[: reply["cursor_start"]] + match for match in reply["matches"]]
    assert expected in completed if expected else not completed


def test_a_lost_variable_names_its_cell_and_an_unknown_exercise_stops_nothing(kernel):
    number = kernel.run("print(len(In))").stdout.strip()
    kernel.run("%%ranks\nset_earlier = 1")
    kernel.run("%pool restart")
    assert f"`set_earlier` was set by cell {number}," in kernel.attempt("%%ranks\nset_earlier + 1").stderr
    assert "was set by" not in kernel.attempt("%%ranks\nnever_set + 1").stderr
    [verdict] = kernel.run("%%exercise of_an_earlier_edition\npass").displays
    assert "no exercise 'of_an_earlier_edition'" in verdict["text/plain"]


def test_a_lesson_may_take_fewer_workers(kernel):
    size = kernel.run("pool = %pool\nprint(pool.world_size)").stdout.strip()
    kernel.run("%%ranks\nkept = rank")
    assert f"{size} workers" in kernel.run(f"%pool {size} --or 1").stdout
    kernel.run("%%ranks\nkept")
    assert "must not exceed 2" in kernel.attempt("%pool 2 --or 3").error
    assert "1 worker " in kernel.run("%env SAMEGRAD_FEWER_WORKERS=1\n%pool 4 --or 1").stdout
    kernel.run(f"%env SAMEGRAD_FEWER_WORKERS=0\n%pool {size}")
