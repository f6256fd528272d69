"""A terminal leaves nothing behind, and opens no port to other machines."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from samegrad.jobs import Terminal
from support import alive, eventually, listening_hosts

# As torchrun's ranks do, this one leaves its process group.
DETACH = 'python -c "import os, time; os.setsid(); print(os.getpid()); time.sleep(600)" & wait'
OWNER = f"""
from samegrad.jobs import Terminal
terminal = Terminal()
print(terminal.folder)
terminal.run({DETACH!r})
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_an_owner_that_is_interrupted_or_killed(ending):
    with subprocess.Popen([sys.executable, "-u", "-c", OWNER], stdout=subprocess.PIPE, text=True) as owner:
        folder, detached = Path(owner.stdout.readline().strip()), int(owner.stdout.readline())
        started = [each.pid for each in psutil.Process(owner.pid).children(recursive=True)]
        assert detached in started and folder.is_dir()
        owner.send_signal(ending)
    eventually(lambda: not alive(started) and not folder.parent.exists())


def test_a_failure_shows_its_output_and_a_closed_terminal_says_what_to_do(capsys):
    with Terminal() as terminal:
        terminal.write("log", '{"step": 1}\n{"st')
        assert terminal.records("log") == [{"step": 1}] and terminal.records("other") == []
        with pytest.raises(RuntimeError, match=r"status 3\. It printed:\nwhy"):
            terminal.run("echo why; exit 3", echo=False)
        with terminal.start("echo over") as job, pytest.raises(RuntimeError, match="ended before"):
            job.wait_until(lambda: False)
        assert capsys.readouterr().out == "over\n"
    assert not terminal.folder.exists()
    with pytest.raises(RuntimeError, match="Run the cell"):
        terminal.run("true")


@pytest.mark.slow
def test_torchrun_and_its_ranks_listen_only_on_loopback():
    with Terminal("cpu") as terminal:
        terminal.write(
            "a.py", "import time, torch\ntorch.distributed.init_process_group('gloo')\nprint('up')\ntime.sleep(600)"
        )
        with terminal.start("TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --standalone a.py", echo=False) as job:
            job.wait_until(lambda: "up\n" in job.output and job.is_idle())
            rank = job.pids()[0]
            agent = psutil.Process(rank).ppid()
            assert listening_hosts([rank]) == listening_hosts([agent]) == {"127.0.0.1"}
            os.kill(agent, signal.SIGKILL)
        assert not alive([rank])


RESTARTING = """
import os, sys, time, torch
rank, attempt = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
os.write(1, f"drew {torch.rand(2).tolist()}\\n".encode())
print(__name__, *sys.argv, os.getpid(), file=open(f"{attempt}-{rank}", "w"))
while attempt == "0" or (rank == "1" and not (os.path.exists("left open") and os.path.getsize("left open"))):
    time.sleep(0.01)
assert rank == "0"
(left_open := open("left open", "w")).write("kept")
"""


@pytest.mark.slow
def test_forked_ranks_are_found_killed_restarted_and_reported_as_fresh_ones_are():
    with Terminal("cpu", fork_ranks=True) as terminal:
        terminal.write("a.py", RESTARTING)
        with terminal.start("torchrun --standalone --max-restarts 1 --nproc-per-node 2 a.py 'b c'", echo=False) as job:
            notes = [terminal.folder / f"0-{rank}" for rank in (0, 1)]
            job.wait_until(lambda: all(each.exists() and each.read_text() for each in notes))
            pids = job.pids()
            assert [each.read_text() for each in notes] == [f"__main__ a.py b c {pids[rank]}\n" for rank in (0, 1)]
            assert sys.platform != "linux" or psutil.Process(pids[1]).name() == "rank 1"
            os.kill(pids[1], signal.SIGKILL)
            assert job.wait(may_fail=True) == 1 and not alive(pids.values())
        assert (terminal.folder / "left open").read_text() == "kept"
    assert "(exitcode: -9) local_rank: 1" in job.output and "(exitcode: 1) local_rank: 1" in job.output, job.output
    assert 'Traceback (most recent call last):\n  File "a.py", line 8, in <module>\n' in job.output
    assert len({line for line in job.output.splitlines() if line.startswith("drew")}) == 4
