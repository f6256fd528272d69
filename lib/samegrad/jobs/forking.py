"""torchrun, with ranks that are forked from a process that has loaded torch, which saves each some seconds of imports.

The agent is torch's own, and only its `Popen` is ours. A spare is forked before the agent has any threads or sockets,
and forks each rank by way of a child that exits at once. The agent adopts the orphan, and so can wait for it as usual.
"""

import atexit
import contextlib
import gc
import importlib
import io
import os
import subprocess
import sys
import time
import types
from collections.abc import Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy.random
import torch
import torch.distributed.run
from torch.distributed.elastic.multiprocessing.subprocess_handler import subprocess_handler

from samegrad._runtime import processes


class Request(NamedTuple):
    argv: list[str]  # the script and its arguments
    environment: dict[str, str]


class ForkedRank:
    """The part of a `subprocess.Popen` that the agent uses."""

    def __init__(self, spare: Connection, request: Request) -> None:
        spare.send(request)
        self.pid: int = spare.recv() + spare.recv()  # the rank's id, and a 0 once it is our child, in either order
        self.returncode: int | None = None

    def poll(self) -> int | None:
        if self.returncode is None:
            self.returncode = processes.exit_code(self.pid)
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        started = time.monotonic()
        while (code := self.poll()) is None:
            if timeout is not None and time.monotonic() - started > timeout:
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            time.sleep(0.01)
        return code


def fork_ranks_through(spare: Connection) -> None:
    def start(args: Sequence[str], env: dict[str, str], stdout: Any, stderr: Any, **options: Any) -> Any:
        if list(args[:2]) == [sys.executable, "-u"] and os.path.isfile(args[2]) and not (stdout or stderr):
            return ForkedRank(spare, Request(list(args[2:]), env))
        return subprocess.Popen(args, env=env, stdout=stdout, stderr=stderr, **options)  # as with -m or --redirects

    processes.adopt_orphans()
    vars(subprocess_handler)["Popen"] = start


def become_a_rank(agent: Connection) -> str:
    """The spare's loop. It returns in each new rank, with the script that the rank is to run."""
    while True:
        try:
            request = agent.recv()
        except (EOFError, OSError):
            os._exit(0)
        if (middle := os.fork()) == 0:
            if os.fork() == 0:
                break
            os._exit(0)
        os.waitpid(middle, 0)
        agent.send(0)
    os.setsid()
    os.environ.update(request.environment)
    Path("/proc/self/comm").write_text(f"rank {os.environ['RANK']}")  # others see only the spare's environment
    agent.send(os.getpid())
    agent.close()
    torch.default_generator.seed()  # or a script that lacks a seed would seem to have one
    numpy.random.seed()
    sys.argv, sys.path[0] = request.argv, str(Path(request.argv[0]).resolve().parent)
    return os.path.abspath(request.argv[0])


def run_as_main(script: str) -> None:
    def leave() -> None:
        """After the script's own threads and exit handlers. Unloading torch would take half a second more.

        A rank that fails takes that time, as a fresh one does, so that the agent first notices a peer that was killed.
        """
        if not has_succeeded:
            return
        for each in (*gc.get_objects(), sys.stdout, sys.stderr):  # without the frozen objects, so these are few
            if issubclass(type(each), io.IOBase):
                with contextlib.suppress(OSError, ValueError):
                    each.flush()
        os._exit(0)

    has_succeeded = False
    atexit.register(leave)
    sys.modules["__main__"] = module = types.ModuleType("__main__")
    module.__file__ = script
    try:
        exec(compile(Path(script).read_bytes(), script, "exec"), vars(module))
    except Exception as error:
        below_us = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(below_us), below_us)
        sys.exit(1)
    has_succeeded = True


def main() -> None:
    if sys.platform == "linux" and not processes.count_gpus():  # neither CUDA nor macOS's libraries survive a fork
        for name in ("torch._dynamo", "torch.distributed.checkpoint.state_dict"):  # optimizers import the first
            importlib.import_module(name)
        gc.freeze()  # so that a rank's collections do not copy every page that it shares with us
        to_spare, to_agent = Pipe()
        if os.fork() == 0:
            to_spare.close()
            return run_as_main(become_a_rank(to_agent))
        to_agent.close()
        fork_ranks_through(to_spare)
    torch.distributed.run.main()


if __name__ == "__main__":
    main()
