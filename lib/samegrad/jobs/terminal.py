"""A shell for a notebook, which leaves no process or file behind."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import psutil

from samegrad._runtime import devices, network, wire

_REMOVE_AT_THE_END = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], ignore_errors=True)"


class Job:
    """A running command. Leaving its `with` block ends every process that it has started."""

    def __init__(self, keeper: "subprocess.Popen[bytes]", log: Path, folder: Path, echo: bool) -> None:
        self._keeper, self._log, self._folder, self._echo, self._shown = keeper, log, folder, echo, 0
        self._last_output: str | None = None

    @property
    def output(self) -> str:
        """All that it has printed so far, with short paths."""
        if self._last_output is not None:
            return self._last_output
        text = self._log.read_text(errors="replace").replace(f"{self._folder}/", "")
        return re.sub(r"/[^\s\"']*/(site|dist)-packages/|^\[Gloo\] Rank \d+ is connected.*\n", "", text, flags=re.M)

    def pids(self) -> dict[int, int]:
        """The process id of each rank that is running."""
        found: dict[int, int] = {}
        for process in self._processes():
            with contextlib.suppress(psutil.Error, KeyError):
                environment, forked = process.environ(), re.fullmatch(r"rank (\d+)", process.name())
                found.setdefault(int(forked[1] if forked else environment["RANK"]), process.pid)
        return found

    def wait(self, may_fail: bool = False) -> int:
        """Give the exit status. Unless `may_fail`, one that is not 0 raises a RuntimeError."""
        while self._keeper.poll() is None:
            self._pause()
        self._show()
        if self._keeper.returncode and not may_fail:
            raise self._failure(f"The command ended with status {self._keeper.returncode}.")
        return self._keeper.returncode

    def wait_until(self, condition: Callable[[], object]) -> None:
        """Return once `condition()` is true. Raises a RuntimeError if the command ends first."""
        while True:
            has_ended = self._keeper.poll() is not None
            if condition():
                return self._show()
            if has_ended:
                raise self._failure("The command ended before what we waited for had happened.")
            self._pause()

    def is_idle(self) -> bool:
        """Whether all its processes sleep through the next second, as those of a job that hangs on gloo do."""
        try:
            members = self._processes()
            before = sum(sum(each.cpu_times()[:2]) for each in members)
            time.sleep(1)
            used = sum(sum(each.cpu_times()[:2]) for each in members) - before
            return used < 0.05 and all(each.status() == psutil.STATUS_SLEEPING for each in members)
        except psutil.Error:  # one has just ended
            return False

    def stop(self) -> None:
        """Kill all its processes, and wait until they are gone."""
        assert self._keeper.stdin is not None
        self._keeper.stdin.close()
        self._keeper.wait()
        self._last_output = self.output

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _processes(self) -> list[psutil.Process]:
        return psutil.Process(self._keeper.pid).children(recursive=True) if self._keeper.poll() is None else []

    def _pause(self) -> None:
        self._show()
        time.sleep(0.05)

    def _show(self) -> None:
        if self._echo:
            text = self.output
            end = text.rfind("\n") + 1
            print(text[self._shown : end], end="", flush=True)
            self._shown = end

    def _failure(self, reason: str) -> RuntimeError:
        self._show()
        return RuntimeError(reason if self._echo else f"{reason} It printed:\n{self.output[-4000:]}")


class Terminal:
    """Runs shell commands in a scratch `folder`, which is removed at `close()`, or however this process ends.

    `python`, `torchrun` and `samegrad` are those of this environment. torchrun, gloo and NCCL listen only on loopback.

    Args:
        device: "cpu" hides the GPUs. The default is SAMEGRAD_DEVICE, or else to leave them in sight.
        fork_ranks: On Linux with no GPU in sight, torchrun loads torch once and forks its ranks, which saves each some
            seconds. They then hash strings alike, which hides a fault that depends on the order of a set.
    """

    def __init__(self, device: str | None = None, *, fork_ranks: bool = False) -> None:
        hides_gpus = devices.resolve_device(device) == "cpu"
        self._root = Path(tempfile.mkdtemp(prefix="samegrad-")).resolve()
        remove = [sys.executable, "-I", "-S", "-c", _REMOVE_AT_THE_END, str(self._root)]
        self._janitor = subprocess.Popen(remove, stdin=subprocess.PIPE, start_new_session=True)
        self._jobs: list[Job] = []
        self._finalizer = weakref.finalize(self, _clear_up, self._jobs, self._janitor)
        self.folder, commands, temporary = self._root / "work", self._root / "bin", self._root / "tmp"
        for folder in (self.folder, commands, temporary):
            folder.mkdir()

        python, boot = shlex.quote(sys.executable), shlex.quote(str(Path(__file__).with_name("boot")))
        torchrun = "samegrad.jobs.forking" if fork_ranks else "torch.distributed.run"
        for name, line in {
            "python": f"exec {python}",
            "samegrad": f"exec {python} -m samegrad",
            "torchrun": f'PYTHONPATH={boot}"${{PYTHONPATH:+:$PYTHONPATH}}" exec {python} -m {torchrun}',
        }.items():
            (commands / name).write_text(f'#!/bin/sh\n{line} "$@"\n')
            (commands / name).chmod(0o700)
        self._environment = {name: value for name, value in os.environ.items() if name != "RANK"}
        self._environment |= network.interface_settings(wire.LOOPBACK)
        self._environment |= {"PET_LOCAL_ADDR": wire.LOOPBACK, "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
        self._environment |= {"TMPDIR": str(temporary), "PATH": f"{commands}{os.pathsep}{os.environ['PATH']}"}
        if hides_gpus:
            self._environment["CUDA_VISIBLE_DEVICES"] = ""

    def write(self, name: str, script: object) -> None:
        """Put a `Script`, or any text, into the folder."""
        self._require_open()
        (self.folder / name).write_text(str(script), encoding="utf-8")

    def records(self, name: str) -> list[dict[str, Any]]:
        """The whole lines of a log with one JSON object a line, or none if there is no such file yet."""
        self._require_open()
        path = self.folder / name
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def start(self, command: str, echo: bool = True) -> Job:
        """Start a command, for a `with` block. With `echo`, its output is printed while you wait for it."""
        self._require_open()
        assert self._janitor.stdin is not None
        log = self._root / f"output-{len(self._jobs)}"
        with log.open("wb") as output:
            keeper = subprocess.Popen(
                [sys.executable, "-P", "-m", "samegrad.jobs.keeper", command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                cwd=self.folder,
                env=self._environment,
                pass_fds=[self._janitor.stdin.fileno()],  # so the folder outlives the last process that writes to it
                start_new_session=True,
            )
        self._jobs.append(Job(keeper, log, self.folder, echo))
        return self._jobs[-1]

    def run(self, command: str, echo: bool = True, may_fail: bool = False) -> Job:
        """Run a command to its end. Unless `may_fail`, an exit status that is not 0 raises a RuntimeError."""
        with self.start(command, echo) as job:
            job.wait(may_fail)
        return job

    free_port = staticmethod(wire.free_port)

    def close(self) -> None:
        """End all its commands, and remove the folder."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if not self._finalizer.alive:
            raise RuntimeError("This terminal is closed. Run the cell that makes it again.")


def _clear_up(jobs: list[Job], janitor: "subprocess.Popen[bytes]") -> None:
    for job in jobs:
        job.stop()
    janitor.communicate()
