"""Carries the messages of the running cell between the driver, the workers and the guard's watch."""

from samegrad.guard.watch import Watch
from samegrad.pool import messages
from samegrad.pool.launcher.admission import Members
from samegrad.pool.launcher.cell import Cell
from samegrad.pool.launcher.monitor import Monitor


class Relay:
    def __init__(self, members: Members, monitor: Monitor) -> None:
        self.cell: Cell | None = None
        self.last_cell = 0
        self._members, self._monitor = members, monitor
        self._watch = Watch(0, members.tell_worker)
        self._has_condemned = False
        self._condemned_after_fault = False

    def watch_new_group(self, size: int) -> None:
        self._watch = Watch(size, self._members.tell_worker)

    def forget_workers(self) -> None:
        self.cell, self._has_condemned, self._condemned_after_fault = None, False, False
        self._monitor.reset()

    def interrupt(self, message: messages.Interrupt) -> None:
        if cell := self._cell_for(message):
            cell.interrupt()

    def answer(self, message: messages.Answer) -> None:
        if self.cell is not None:
            self.cell.answered(message["rank"])
            self._members.tell_worker(message["rank"], message)

    def from_worker(self, rank: int, message: messages.AboutCell) -> None:
        if message["kind"] == "output":
            self._members.tell_driver(message)
        elif message["kind"] == "prompt":
            if self.cell is not None:
                self.cell.prompted(rank)
                self._members.tell_driver(message)
            else:  # from a thread that has outlived its cell
                nothing = messages.Answer(kind="answer", rank=rank, number=message["number"], line=None)
                self._members.tell_worker(rank, nothing)
        elif message["kind"] == "enter":
            cell = self._cell_for(message)
            if cell is not None and self._members.driver is None:
                cell.interrupt()
        elif (
            message["kind"] == "call"
            or message["kind"] == "launch"
            or message["kind"] == "wait"
            or message["kind"] == "steps"
        ):
            self._watch.handle(rank, message)  # a background thread also sends these between cells
        elif self.cell is not None:
            self.cell.handle(rank, message)

    def state_of(self, rank: int) -> str:
        """What a rank of the process group is doing, in the words of the status."""
        if self.cell is None:
            return "idle"
        if rank in self.cell.prompting:
            return "waiting for input"
        if call := self._watch.waiting_in(rank):
            return f"waiting in {call}"
        return "running" if rank in self.cell.running else "finished"

    def supervise(self, rows: list[messages.StatusRow]) -> None:
        """Once for each probe of a long cell: report its progress, and deal with ranks that do not stop."""
        assert self.cell is not None
        fault, errors = self._trouble()
        self._members.tell_driver(messages.Progress(kind="progress", rows=rows, fault=fault, errors=errors))
        homes = self._members.homes
        if self.cell.stopped_at is not None:
            for rank in self.cell.running:
                homes[rank].peer.send(messages.Nudge(kind="nudge", rank=rank))
        stuck = self.cell.stuck(self._monitor)
        if stuck and not self._has_condemned:  # one death replaces all the workers
            self._has_condemned, self._condemned_after_fault = True, bool(fault)
            rank, reason = min(stuck.items())
            homes[rank].peer.send(messages.Condemn(kind="condemn", rank=rank, reason=reason))

    def report_done(self) -> None:
        fault, errors = self._trouble()
        self.cell = None
        self._members.tell_driver(messages.Done(kind="done", fault=fault, errors=errors))

    def report_lost(self, reason: str, dead: list[int]) -> None:
        """A dead worker is at fault, unless it was killed because it would not stop for an earlier fault."""
        fault, errors = self._trouble()
        ranks = [] if self._condemned_after_fault else dead
        self._members.tell_driver(messages.Lost(kind="lost", reason=reason, ranks=ranks, fault=fault, errors=errors))

    def _trouble(self) -> tuple[messages.Fault, list[tuple[int, str]]]:
        if self.cell is None:
            return {}, []
        return self.cell.fault, list(self.cell.errors.items())

    def _cell_for(self, message: messages.Enter | messages.Interrupt) -> Cell | None:
        """The cell that a message is about, unless it is over. A cell begins with the first word of it."""
        is_new = message["cell"] > self.last_cell and message["generation"] == self._members.generation
        if self.cell is None and is_new:
            self.last_cell = message["cell"]
            self.cell = Cell(message["cell"], message["guard"], self._watch, self._members.tell_worker)
            self._monitor.reset()
        return self.cell if self.cell is not None and self.cell.number == message["cell"] else None
