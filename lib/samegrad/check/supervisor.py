"""The process that starts the ranks of each job, and leaves neither a process nor a changed file behind.

It is apart from the caller, so that it can clean up even after the caller has been killed. It does not load torch.
"""

import contextlib
import dataclasses
import getpass
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import traceback
from collections import defaultdict
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path

import psutil

from samegrad._runtime import processes
from samegrad._runtime.wire import free_port
from samegrad.check import environment, referee, shell, watch
from samegrad.check.files import audit
from samegrad.check.files.keeper import Keeper, holds_copies
from samegrad.check.probe.running.jobs import PARENT, Ending, Installation, Job
from samegrad.check.records import RANKS
from samegrad.check.store import Store

# A starter is tied to the variables that begin so.
_READ_AT_START = ("PYTHON", "CUDA_", "OMP_", "MKL_", "LD_", "TORCH_", "PYTORCH_")
_NO_CARDS = {"CUDA_VISIBLE_DEVICES": ""}

_ENVIRONMENTS_KEPT = 2  # that have starters: a shell script's own, and the one in which it launches

_GPU_CACHES = ("~/.triton", "~/.nv")
_CACHE_VARIABLES = (
    *("XDG_CACHE_HOME", "TORCH_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_XET_CACHE"),
    *("TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "PYTORCH_KERNEL_CACHE_PATH"),
    *("TRITON_CACHE_DIR", "CUDA_CACHE_PATH"),
)


_Environment = tuple[str, frozenset[tuple[str, str]]]  # an interpreter, and the variables that it reads at its start


class _CannotStart(Exception):
    """The script's environment cannot run a check. The message says why."""


class _Starter:
    """Our end of a `probe.running.starter` process."""

    def __init__(self, python: str, variables: dict[str, str]) -> None:
        self.connection, theirs = Pipe()
        self._python = python
        self._installation: Installation | None = None
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self.process = subprocess.Popen(
                [python, "-P", "-m", "samegrad.check.probe.running.starter", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                env=variables,
            )

    def describe(self, caller: Connection) -> Installation:
        """Wait until torch is loaded."""
        if self._installation is None:
            if caller in wait([self.connection, caller]):
                raise EOFError
            try:
                self._installation = self.connection.recv()
            except EOFError:
                self.process.wait()
                self._output.seek(0)
                last_lines = self._output.read().decode(errors="replace").strip().splitlines()[-4:]
                needs = f"{self._python} cannot run the check. It needs Python 3.11 or later, and torch 2.10 or later."
                raise _CannotStart("\n".join([needs, *last_lines])) from None
        return self._installation


class Supervisor:
    def __init__(self, caller: Connection) -> None:
        self._caller = caller
        self._starters: dict[
            _Environment, dict[str, _Starter]
        ] = {}  # by environment, the latest last, and by hash seed
        self._may_have_cards = True  # as far as we know
        self._files = Keeper()

    def serve(self) -> None:
        """Answer each job with its ending, until the caller has gone."""
        while True:
            job: Job = self._caller.recv()
            caller_left = False
            try:
                ending = self._run(job)
            except shell.NoLauncher as error:
                ending = Ending(str(error))
            except _CannotStart as error:
                ending = Ending(str(error))
                self._starters = {}
            except EOFError:
                caller_left = True
                raise
            except Exception:
                ending = Ending(traceback.format_exc(), internal=True)
                self._starters = {}
            finally:
                self._files.before_killing()
                self._kill_all_but_starters()
                outcome = self._files.end(job)
                if caller_left and not holds_copies(job.scratch):
                    shutil.rmtree(job.scratch, ignore_errors=True)
            self._caller.send(dataclasses.replace(ending, **vars(outcome)))

    def _run(self, job: Job) -> Ending:
        job = _in_environment(job)
        # A shell script may choose another environment, so its ranks' starters have to wait.
        starter, *_ = self._get_starters(job, [0] if job.program.is_shell else _ranks_of(job))
        installation = starter.describe(self._caller)
        self._may_have_cards = installation.may_have_cards
        if job.device == "cuda" and not installation.cards:
            return Ending(f"--device cuda was asked for, but the torch of {job.python} sees no GPU.")
        left_alone = _left_alone(job)
        for folder in left_alone:  # one that the script made would lie in the overlay
            if (installation.cards and job.device != "cpu") or folder not in map(_resolve, _GPU_CACHES):
                with contextlib.suppress(OSError):
                    os.makedirs(folder, mode=0o700, exist_ok=True)
        job = self._files.begin(job, left_alone, installation.libraries)
        ending = self._run_ranks(job)
        has_saved = Store(Path(job.store)).read(RANKS, "saved")
        if job.restart is not None and has_saved and not ending.failure and not ending.spawns:
            self._kill_all_but_starters(job.overlay)
            self._files.watch_again(job)
            (scratch := job.path("restart")).mkdir()
            (scratch / "journal").symlink_to(job.path("journal"))
            again = dataclasses.replace(job, folder=str(scratch), **vars(job.restart))
            ending = dataclasses.replace(self._run_ranks(again), restarted=True)
        return dataclasses.replace(ending, overlaid=bool(job.overlay))

    def _run_ranks(self, job: Job) -> Ending:
        exit_codes: dict[int, int] = {}
        starters: dict[_Starter, list[int]] = {}

        def poll(seconds: float) -> dict[int, int]:
            for connection in wait([self._caller, *(starter.connection for starter in starters)], seconds):
                if connection is self._caller:
                    raise EOFError
                assert isinstance(connection, Connection)
                try:
                    exit_codes.update([connection.recv()])
                except EOFError:
                    raise RuntimeError("A process that starts the ranks was killed.") from None
            self._files.look()
            return exit_codes

        if job.program.is_shell:
            journal = {name: value for name, value in job.environment.items() if name == audit.VARIABLE}
            job = _in_environment(shell.launched_job(job, self._files.start_watched(partial(shell.start, job)), poll))
            job.environment.update(journal)
        starters = self._get_starters(job, ranks := _ranks_of(job))
        installation, *_ = (starter.describe(self._caller) for starter in starters)
        job = dataclasses.replace(job, cards=0 if job.device == "cpu" else installation.cards, port=free_port())
        with referee.watching(job) if job.guarded else contextlib.nullcontext() as table:
            for starter, own_ranks in starters.items():
                starter.connection.send((job, own_ranks))
            ending = watch.until_ended(job, poll, table)
        self._files.before_killing()
        while len(exit_codes) < len(ranks):  # a starter takes its next job only after it has reported this one
            self._kill_all_but_starters(job.overlay)
            poll(0.05)
        return ending

    def _get_starters(self, job: Job, ranks: list[int]) -> dict[_Starter, list[int]]:
        """The ranks of each starter. Like torchrun, we pass on a hash seed that the environment has to all ranks."""
        variables = {name: value for name, value in job.environment.items() if name != audit.VARIABLE}
        fixed = {name: value for name, value in variables.items() if name.startswith(_READ_AT_START)}
        shared_seed = fixed.pop("PYTHONHASHSEED", None)
        key = job.python, frozenset(fixed.items())
        if not self._may_have_cards:  # then it makes no difference which of them are hidden
            key = next((each for each in self._starters if _but_for_cards(each) == _but_for_cards(key)), key)
        self._starters[key] = by_seed = self._starters.pop(key, {})
        for old in list(self._starters)[:-_ENVIRONMENTS_KEPT]:
            for starter in self._starters.pop(old).values():
                starter.process.kill()
        found = defaultdict(list)
        for rank in ranks:
            if (seed := shared_seed or str(max(rank, 0) + 1)) not in by_seed:
                start = partial(_Starter, job.python, variables | {"PYTHONHASHSEED": seed})
                by_seed[seed] = self._files.start_watched(start)
            found[by_seed[seed]].append(rank)
        return found

    def _kill_all_but_starters(self, *also_spared: int) -> None:
        spared = {*also_spared, *(each.process.pid for found in self._starters.values() for each in found.values())}
        while others := [each for each in psutil.Process().children(recursive=True) if each.pid not in spared]:
            for process in others:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(others, timeout=0.05)


def _in_environment(job: Job) -> Job:
    variables = environment.shared(job) | (_NO_CARDS if job.device == "cpu" else {})
    return dataclasses.replace(job, environment=variables)


def _ranks_of(job: Job) -> list[int]:
    return [PARENT] if job.spawns else list(range(job.world_size))


def _but_for_cards(key: _Environment) -> object:
    return key[0], {each for each in key[1] if each[0] not in _NO_CARDS}


def _left_alone(job: Job) -> list[str]:
    """The check's own folder, and the caches of downloads and compilers, unless the user's project lies inside one."""
    named = ["~/.cache", *_GPU_CACHES, *filter(None, map(job.environment.get, _CACHE_VARIABLES))]
    if home := job.environment.get("TRITON_HOME"):
        named.append(os.path.join(home, ".triton"))
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        named.append(os.path.join(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}"))
    project = [_resolve(folder, job.directory) for folder in (".", os.path.dirname(job.program.target))]
    caches = (_resolve(cache, job.directory) for cache in named)
    return [job.scratch, *(cache for cache in caches if not any(Path(each).is_relative_to(cache) for each in project))]


def _resolve(path: str, directory: str = "") -> str:
    return os.path.realpath(os.path.join(directory, os.path.expanduser(path)))


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    processes.adopt_orphans()
    try:
        with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
            Supervisor(Connection(int(sys.argv[1]))).serve()
    except BaseException:
        traceback.print_exc()
    finally:
        processes.kill_descendants()
        os._exit(0)


if __name__ == "__main__":
    main()
