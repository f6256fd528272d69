"""Installs everything that measures one process, and writes that process's record after each update."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from samegrad.check.events import Backward, Collective, EpochEnd, OptimizerStep, only, read_events
from samegrad.check.frameworks import make_adapters
from samegrad.check.probe.aligning import batch_size
from samegrad.check.probe.aligning.determinism import make_repeatable
from samegrad.check.probe.aligning.draws import Draws
from samegrad.check.probe.aligning.dropout import Dropout
from samegrad.check.probe.aligning.generators import seed_on_cpu
from samegrad.check.probe.aligning.inputs import Inputs
from samegrad.check.probe.aligning.loaders import Loaders
from samegrad.check.probe.aligning.tape import Tape
from samegrad.check.probe.aligning.weights import Follower
from samegrad.check.probe.measuring import precision, uninitialised
from samegrad.check.probe.measuring.between_steps import Checkpoints, Evaluations, watch_schedulers
from samegrad.check.probe.measuring.collectives import Collectives
from samegrad.check.probe.measuring.computing import Computation
from samegrad.check.probe.measuring.epochs import Epochs
from samegrad.check.probe.measuring.handwritten import HandwrittenWatch
from samegrad.check.probe.measuring.inventory import Inventory
from samegrad.check.probe.measuring.optimizers import OptimizerWatch
from samegrad.check.probe.measuring.parts import Parts
from samegrad.check.probe.measuring.passes import Passes
from samegrad.check.probe.measuring.recorder import Recorder
from samegrad.check.probe.measuring.storing import Storage
from samegrad.check.probe.measuring.stream import Stream
from samegrad.check.probe.measuring.tracing import StepTrace
from samegrad.check.probe.running.jobs import Job
from samegrad.check.probe.running.stopping import RankStopper, SaveStopper, SingleStopper, Stopper
from samegrad.check.records import RANKS, SINGLE, STEP_LIMIT, ProcessRecord
from samegrad.check.store import Store

_FIRST_SEED = 0x5A3E_0000  # far from the seeds that scripts choose


def read_ranks(store: Store, run: int = RANKS) -> list[ProcessRecord]:
    """Up to the first rank that never stepped. Then the comparison fails for that reason, whatever follows."""
    records: list[ProcessRecord] = []
    while record := store.read(run, f"rank{len(records)}"):
        records.append(record)
    return records


class Probe:
    """Hooks this process, before the script starts in it.

    Args:
        job: Its store is shared by both runs of the comparison. The run is `SINGLE` only once the ranks have finished.
        rank: This process's. Its generators get a seed of their own, as under torchrun, but a repeatable one.
        halt: Ends this process's part, with an error if it is given one. It may be called from another thread.
        conditions: Sentences for the report about what was changed. Others may add to the set at any time.
    """

    def __init__(self, job: Job, rank: int, halt: Callable[[str], Any], conditions: set[str]) -> None:
        store, settings = Store(Path(job.store)), job.settings
        self._store, self._run, self._rank, self._halt, self._conditions = store, job.run, rank, halt, conditions
        ranks = read_ranks(store) if job.run == SINGLE else []
        resume, adapters = settings.get("resume"), make_adapters()
        self._reductions: list[Collective] = []  # of the present step
        self._state: dict[str, float] = {}  # of the optimizers, before the present update

        # The stream of events
        self._passes = passes = Passes()
        self._stream = stream = Stream(store, job.run, rank)
        self._inventory = inventory = Inventory(adapters, passes)
        self._computation = computation = Computation(stream, passes)
        self._collectives = Collectives(stream, passes, inventory)
        self._epochs, self._checkpoints = Epochs(stream), Checkpoints(stream)
        self._evaluations = Evaluations(stream, job.path("output", rank))
        watch_schedulers(stream, passes)
        self._stopper = self._make_stopper(job, ranks)

        # Alignment. A resumed run is held against the same ranks, which have to draw the same masks by themselves.
        self._tape = tape = Tape(store, rank, len(ranks), shared_only=job.world_size > 1)
        self._follower = Follower(store, ranks, "other_script" not in settings, self._cannot_sketch) if ranks else None
        self._dropout = None if resume else Dropout(passes, settings["dropout"], conditions)
        self._draws = Draws(tape, rank, ranks, settings, passes, conditions)
        self._loaders = Loaders(tape, ranks, settings, passes, self._draws, self._epochs, conditions)
        growth = settings.get("growth")
        self._divisors = batch_size.install(growth if ranks else None)
        make_repeatable(conditions)

        # The tensors of each update
        if ranks:
            settings = {**settings, "sketch": bool(ranks[0].get("sketched"))}
        self._storage = storage = Storage(store, settings, not ranks, conditions, halt)
        skip_steps = math.inf if resume == "stopped" else settings.get("skip_steps", 0)
        self._recorder = recorder = Recorder(
            storage, adapters, passes, inventory, computation, self._follower, skip_steps, hands_over=not resume
        )
        self._handwritten = HandwrittenWatch(passes, recorder, inventory, self._after_update)
        uninitialised.watch(stream, passes)
        self._parts = None
        # The tracer would take the sketching for the script's work, and a reference's rank has only some of the parts.
        if not settings.get("trace") and not resume and not (ranks and job.world_size > 1):
            self._parts = Parts(store, passes, inventory, computation, storage, settings.get("terms", False))
        watch = OptimizerWatch(stream, passes, recorder, inventory, computation, self._collectives, self._after_update)
        if resume in ("resumed", "unbroken"):
            watch.before_update = lambda: setattr(self, "_state", inventory.state_norms())
        for adapter in adapters:
            adapter.install(watch)

        # Experiments
        if settings.get("widen"):
            precision.widen()
        if "jitter" in settings:
            precision.jitter(*settings["jitter"])
        self._trace = self._inputs = None
        if step := settings.get("trace"):
            path = store.path(job.run, f"trace{rank}")
            self._trace = StepTrace(path, step, passes, inventory, lambda: computation.loss_scale)
        if settings.get("inputs"):
            self._inputs = Inputs(tape, stream, passes, growth, conditions)
            self._inputs.__enter__()  # for the rest of this process's life

        # A job that is started again has other seeds, unless it sets them.
        seed = _FIRST_SEED + (0 if settings["alike"] else rank) + (1000 if resume == "resumed" else 0)
        torch.manual_seed(seed)
        seed_on_cpu(seed)

    def _make_stopper(self, job: Job, ranks: list[ProcessRecord]) -> Stopper:
        settings = job.settings
        if job.run == SINGLE:
            limit = None
            if (growth := settings.get("growth")) and growth["at"] != "loader":  # its own epochs are longer
                ends = only(EpochEnd, read_events(self._store, RANKS))
                limit = ends[0].step - 1 if ends else ranks[0]["progress"]["steps"]
            return SingleStopper(ranks, limit, lambda: self._halt(""))
        if settings.get("resume") != "stopped":
            return RankStopper(self._store, self._rank, job.world_size, settings, self._epochs, lambda: self._halt(""))

        def stop_after_save() -> None:
            self._checkpoints.wait_for_saves()
            self._stream.flush()
            self._halt("")

        stopper = SaveStopper(self._store, stop_after_save)
        self._stream.listeners.append(stopper.on_event)
        return stopper

    def _cannot_sketch(self) -> None:
        self._store.write(SINGLE, "needs_whole", {"needs_whole": True})
        self._halt("Shards that are cut by hand cannot be compared by sketches.")

    @property
    def calls(self) -> int:
        """The updates so far."""
        return len(self._recorder.updates)

    @property
    def skipped(self) -> int:
        """The steps that GradScaler has skipped."""
        return self._computation.skipped

    def finish(self) -> None:
        """The script has come to its own end."""
        self._stopper.progress["ended"] = True
        self._handwritten.look_for_update(take_over=False)
        self._evaluations.close()
        self._epochs.finish()
        self._stream.flush()
        if self._trace is not None:
            self._trace.save()
        self.save()
        self._stopper.publish()

    def _complete_events(self) -> None:
        """End the update's events, and note in its record over which ranks each gradient was reduced."""
        stream, update = self._stream, self._recorder.updates[-1]
        stream.add(OptimizerStep(update["optimizer"], self._state))
        self._computation.complete(self._inventory.module_labels)
        self._collectives.complete()
        if self._parts is not None:
            self._parts.complete()
        if only(Backward, stream.pending):  # otherwise this optimizer follows another at once
            self._reductions = []
        self._reductions += only(Collective, stream.pending)
        for call in self._reductions:
            for step in filter(None, map(update["parameters"].get, call.gradients)):
                step["group"] = sorted({*step["group"], *call.ranks})
        stream.flush()
        stream.steps, stream.updates = self._recorder.steps, self.calls

    def _after_update(self) -> None:
        self._complete_events()
        steps = self._stream.steps
        if steps > self._draws.step:
            if self._dropout is not None:
                self._dropout.begin_step()
            self._draws.begin_step(steps)
        if self._trace is not None:
            self._trace.after_update(steps)
        self._stopper.note(steps, self._recorder.without_gradient, self._recorder.shards_with_gradient)
        progress = self._stopper.progress
        if steps <= STEP_LIMIT or progress["enough_at"] is not None:  # writing it every step would take quadratic time
            self.save()
        self._stopper.publish()
        if not progress["ended"]:
            self._stopper.stop_if_done()

    def save(self) -> None:
        if not self.calls:
            return
        self._tape.flush()
        record = ProcessRecord(
            weights={key: entry.info for key, entry in self._inventory.entries.items()},
            updates=self._recorder.updates,
            progress=self._stopper.progress,
            dtypes=sorted(map(str, self._computation.dtypes)),
            reduction_dtypes=sorted(map(str, self._collectives.reduction_dtypes)),
            conditions=sorted(self._conditions),
            loaders=self._loaders.passes,
            divisors=self._divisors,
            draws=self._draws.summaries(),
            dropout_states=self._dropout.states if self._dropout else [],
            masks_redrawn=self._dropout.redrawn if self._dropout else False,
            layout=self._follower.layout if self._follower else None,
            given_inputs=self._inputs.given if self._inputs else False,
            sketched=bool(self._storage.condenses),
            start=self._recorder.start,
        )
        self._store.write(self._run, f"rank{self._rank}", record)
