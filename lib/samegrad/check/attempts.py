"""Runs the two sides of one comparison, and tries again where an attempt shows that the script needs another way."""

import dataclasses
import os
import shutil
import tempfile
import weakref
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from samegrad.check.client import Client
from samegrad.check.files import overlay
from samegrad.check.probe.hooks import read_ranks
from samegrad.check.probe.measuring import shards
from samegrad.check.probe.running import uploads
from samegrad.check.probe.running.jobs import Ending, Job, Program, Restart
from samegrad.check.records import DEFAULT_STEPS, RANKS, SINGLE, Settings
from samegrad.check.store import Store
from samegrad.check.whole_run import global_batch
from samegrad.check.whole_run.history import History, read_history

INTERNAL_ERROR = "This is a fault in samegrad, and not in the script. Please report it."
_REFUSES_ONE = "If the script cannot run on one rank, use --reference-nproc 2 with a larger --nproc, or --against."
_CANNOT_GROW = (
    "The batch size is for each rank, and the single process could not be given all the ranks' rows. Make it an "
    "argument of the script, and pass it as in '{24/world}'."
)
_TOLD_THE_TRUTH = (
    "The script failed when it was told that it had GPUs, so it was checked on its path for the CPU. The error was: {}"
)


@dataclass(frozen=True)
class Request:
    """What the user asked to have run."""

    programs: dict[int, Program]  # by world size
    reference: Program
    python: str
    device: str
    timeout: float | None
    steps: int | None = None
    epochs: int | None = None
    sketch: bool | None = None
    reference_size: int = 1
    may_grow: bool = False  # whether a batch size for each rank is taken as meant
    restart_args: tuple[str, ...] = ()
    keeps_python: bool = False  # whether the user chose it


class Failure(NamedTuple):
    """Of a job that was stopped and started again."""

    text: str
    after_restart: bool
    never_stepped: bool


class Attempts:
    def __init__(self, request: Request, client: Client, scratch: Path) -> None:
        self._request, self._client, self._scratch = request, client, scratch
        self._error_with_gpus = ""  # once there is one, the script is told the truth about them
        self._has_run = False  # once it has, a failure comes from an experiment, and not from that answer
        self._may_overlay = True
        self._spawning: set[tuple[int, int]] = set()  # the runs and world sizes at which the script starts its ranks
        self._stored_before: dict[int, set[Path]] = {}  # what the store held when each run was first attempted
        self._folder = scratch  # of the present comparison's store
        self._uploads = ""
        self.unrestored: list[str] = []
        self.warnings: list[str] = []
        # By world size:
        self._learnt: dict[int, dict[str, Any]] = defaultdict(dict)  # settings that the script turned out to need
        self._batch_is_known: set[int] = set()
        self.growths: dict[int, str] = {}  # the sentence about a global batch that grows with the ranks
        self.histories: dict[int, tuple[list[History], History]] = {}  # of the ranks and the single process

    @property
    def notes(self) -> list[str]:
        """What the report is to say about all attempts together."""
        return [uploads.describe(self._uploads)] if self._uploads else []

    def execute(self, world_size: int, settings: Settings) -> tuple[Store, str]:
        """Run the ranks and then the single process, in a fresh store. Gives the store and the failure, if any."""
        store = self._new_store()
        failure = self._compare(world_size, settings)
        choices = {record.get("sketched") for record in read_ranks(store)}
        if len(choices) > 1 or store.read(SINGLE, "needs_whole"):
            self._learnt[world_size]["sketch"] = not store.read(SINGLE, "needs_whole")
            failure = self._compare(world_size, settings)
        if not failure and self._request.may_grow and world_size not in self._batch_is_known:
            self._batch_is_known.add(world_size)
            failure = self._grow_batch(store, world_size, settings)
        if not failure and not settings.keys() & {"trace", "terms"}:
            ranks = [read_history(store, RANKS, rank) for rank in range(world_size)]
            self.histories[world_size] = ranks, read_history(store, SINGLE)
        return store, self._with_unrestored(failure)

    def stop_and_restart(
        self, world_size: int, settings: Settings, goes_past_epoch: bool
    ) -> tuple[Store, Store, Failure]:
        """Run the ranks until they have saved, and then again on the files that they left. Gives both stores."""
        resumed, stopped = self._new_store(), self._new_store()
        job = self._job(RANKS, world_size, {**settings, "resume": "stopped"})
        program, more = job.program, list(self._request.restart_args)
        changes = {"more_args": more} if program.is_shell else {"args": [*program.args, *more]}
        later: Settings = {**job.settings, "resume": "resumed"}
        if self._request.epochs:
            later["epochs"] = self._request.epochs
        later["least_steps"], later["steps"] = (
            (settings["steps"] or 0, None) if goes_past_epoch else (0, later["steps"])
        )
        restart = Restart(dataclasses.replace(program, **changes), later, str(resumed.folder))  # type: ignore[arg-type]
        job, ending = self._run(dataclasses.replace(job, restart=restart))
        if not ending.failure and len(records := read_ranks(resumed)) == world_size:
            shards.join(resumed, records)
        failure = Failure(self._with_unrestored(_explain(job, ending)), ending.restarted, ending.never_stepped)
        return stopped, resumed, failure

    def run_unbroken(self, world_size: int, settings: Settings) -> tuple[Store, str]:
        store = self._new_store()
        job, ending = self._run_ranks(world_size, {**settings, "resume": "unbroken"})
        return store, self._with_unrestored(_explain(job, ending))

    def _with_unrestored(self, failure: str) -> str:
        return "\n".join([failure, *self.unrestored]).strip()

    def _compare(self, world_size: int, settings: Settings) -> str:
        failure, was_misled = self._run_both(world_size, settings)
        self._has_run |= not failure
        if failure and was_misled and not self._has_run and not self.unrestored:
            # A path for the CPU that joins no process group is one for a single process, and says nothing of the ranks.
            self._error_with_gpus = _gist(failure)
            if not self._run_both(world_size, settings, needs_group=world_size > 1)[0]:
                return ""
            self._error_with_gpus = ""
        return failure

    def _grow_batch(self, store: Store, world_size: int, settings: Settings) -> str:
        """If the batch size is for each rank, compare again with the ranks' global batch in the single process."""
        if len(ranks := read_ranks(store)) < world_size:
            return ""
        rows, failure = global_batch.rows_of_first_step(store, SINGLE), ""
        for growth in global_batch.ways_to_grow(store, ranks):
            self._learnt[world_size]["growth"] = growth
            if growth["at"] == "loader":
                problem = _explain(*self._run_single(world_size, settings))
            else:
                self._learnt[world_size]["inputs"] = True
                problem = self._compare(world_size, settings)
            if not problem and global_batch.rows_of_first_step(store, SINGLE) == rows * growth["factor"]:
                self.growths[world_size] = global_batch.describe(growth, rows, world_size)
                return ""
            failure = f"{_CANNOT_GROW}\n{problem}".strip()
        return failure

    def repeat_single(self, earlier: Store, world_size: int, settings: Settings) -> tuple[Store, str]:
        """Run only the single process again, in a fresh store that has what the ranks left in an `earlier` one."""
        store = self._new_store()
        for path in set(earlier.folder.iterdir()) - set(earlier.folder.glob(earlier.path(SINGLE, "*").name)):
            (store.folder / path.name).symlink_to(path)
        failure = _explain(*self._run_single(world_size, settings))
        return store, self._with_unrestored(failure)

    def _new_store(self) -> Store:
        """Its files are deleted as soon as nothing refers to it, because each holds several copies of the model."""
        self._folder = Path(tempfile.mkdtemp(prefix="store", dir=self._scratch))
        self._stored_before.clear()
        store = Store(self._folder)
        weakref.finalize(store, shutil.rmtree, self._folder, ignore_errors=True)
        return store

    def _run_both(self, world_size: int, settings: Settings, needs_group: bool = False) -> tuple[str, bool]:
        """Gives the failure, and whether it might have come from our answers about GPUs."""
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        self._stored_before.clear()
        job, ending = self._run_ranks(world_size, settings)
        if needs_group and not job.path("grouped").exists():
            return "The ranks joined no process group.", False
        if not ending.failure and not ending.unrestored and len(read_ranks(Store(self._folder))) == world_size:
            job, ending = self._run_single(world_size, settings)
        return _explain(job, ending), _may_be_misled(job, ending)

    def _run_ranks(self, world_size: int, settings: Settings) -> tuple[Job, Ending]:
        job, ending = self._run(self._job(RANKS, world_size, settings))
        store = Store(self._folder)
        if not ending.failure and len(records := read_ranks(store)) == world_size:
            shards.join(store, records)
        return job, ending

    def _run_single(self, world_size: int, settings: Settings) -> tuple[Job, Ending]:
        job, ending = self._run(self._job(SINGLE, world_size, settings))
        if _may_be_misled(job, ending) and world_size > 1 and not job.spawns:
            # It may insist on several GPUs, though it uses one
            job, ending = self._run(dataclasses.replace(job, claimed_gpus=world_size))
        store = Store(self._folder)
        if job.world_size > 1 and not ending.failure and (records := read_ranks(store, SINGLE)):
            ending = dataclasses.replace(ending, failure=global_batch.merge_reference(store, records))
        return job, ending

    def _job(self, run: int, world_size: int, settings: Settings) -> Job:
        request = self._request
        own_size = world_size if run == RANKS else request.reference_size
        program = request.programs[world_size] if run == RANKS else request.reference
        asked: dict[str, Any] = {} if request.sketch is None else {"sketch": request.sketch}
        if request.epochs and settings["steps"] == request.steps:  # a further run may go only as far as the fault
            asked["epochs"] = request.epochs
        if request.reference.target != request.programs[world_size].target:
            asked["other_script"] = True
        environment = os.environ | program.variables
        if settings.get("alike"):
            environment.setdefault("PYTHONHASHSEED", "1")
        return Job(
            program=program,
            world_size=own_size,
            run=run,
            settings=settings | asked | self._learnt[world_size],  # type: ignore[arg-type]
            scratch=str(self._scratch),
            store=str(self._folder),
            folder="",
            python=request.python,
            directory=os.getcwd(),
            environment=environment,
            timeout=request.timeout,
            device=request.device,
            gpus_wanted=world_size,
            claimed_gpus=0 if self._error_with_gpus else own_size,
            keeps_python=request.keeps_python,
            spawns=(run, own_size) in self._spawning,
            conditions=(_TOLD_THE_TRUTH.format(self._error_with_gpus),) if self._error_with_gpus else (),
        )

    def _run(self, job: Job) -> tuple[Job, Ending]:
        job, ending = self._attempt(job)
        if ending.spawns:
            self._spawning.add((job.run, job.world_size))
            job, ending = self._attempt(dataclasses.replace(job, spawns=True))
        if ending.overlaid and overlay.may_have_caused(ending.failure):
            self._may_overlay = False
            job, ending = self._attempt(job)
        if (ending.stands_still or (ending.ask_guard and job.world_size > 1)) and not ending.unrestored:
            guarded_job, guarded = self._attempt(dataclasses.replace(job, guarded=True))
            if guarded.table:
                what = "hangs" if ending.hung or ending.stands_still else "fails in a collective"
                Store(Path(job.store)).write(RANKS, "waiting", {"calls": guarded.waiting})
                return job, Ending(f"The script {what}. {guarded.table}", hung=True, restarted=guarded.restarted)
            if ending.stands_still:  # the ranks were in one long call, for which this run has waited
                return guarded_job, guarded
        return job, ending

    def _attempt(self, job: Job) -> tuple[Job, Ending]:
        job = dataclasses.replace(job, folder=tempfile.mkdtemp(dir=self._scratch), may_overlay=self._may_overlay)
        store = Path(job.store)
        for leftover in set(store.iterdir()) - self._stored_before.setdefault(job.run, set(store.iterdir())):
            leftover.unlink()  # of an earlier attempt at this run
        for leftover in Path(job.restart.store).iterdir() if job.restart else ():
            leftover.unlink()
        self._client.send(job)
        ending = self._client.receive(job)
        self.unrestored += ending.unrestored
        self.warnings += ending.contested
        self._uploads += job.read("uploads") + job.read("restart/uploads")
        return job, ending


def _gist(failure: str) -> str:
    """The error at the end of a traceback, whose frames are indented."""
    lines = failure.splitlines()
    last_frame = max((index for index, line in enumerate(lines) if line.startswith(" ")), default=-1)
    return (lines[last_frame + 1 :] or lines)[0]


def _may_be_misled(job: Job, ending: Ending) -> bool:
    return bool(ending.failure) and not ending.hung and not ending.internal and job.path("asked").exists()


def _explain(job: Job, ending: Ending) -> str:
    if not ending.failure:
        return ""
    message = f"{INTERNAL_ERROR}\n{ending.failure}" if ending.internal else ending.failure
    steps = Store(Path(job.store)).read(job.run, "rank0").get("progress", {}).get("steps", 0)
    if steps >= DEFAULT_STEPS and not job.settings["steps"] and not ending.internal and "resume" not in job.settings:
        message += f"\nThe steps before this can be checked alone, with --steps {steps}."
    if job.run == RANKS:
        return message
    if job.world_size > 1:
        return f"On the reference's {job.world_size} ranks: {message}"
    is_refusal = not (ending.internal or ending.hung or Store(Path(job.store)).read(SINGLE, "rank0"))
    return f"On 1 rank: {message}" + (f"\n{_REFUSES_ONE}" if is_refusal and "growth" not in job.settings else "")
