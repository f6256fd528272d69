"""Notices an epoch's end: by a DataLoader that feeds the training or, without one, by the script's own loops."""

import ast
import functools
import linecache
import math
import sys
import traceback
from dataclasses import dataclass
from types import FrameType

from samegrad._runtime.frames import is_library
from samegrad.check.events import EpochEnd, Event, Forward, OptimizerStep
from samegrad.check.probe.measuring.stream import Stream
from samegrad.check.records import LoaderPass


@dataclass
class _Counter:
    """The variable of the loop over epochs."""

    frame: FrameType
    name: str
    value: int
    since: int = 0  # the steps that were finished when it got this value


class Epochs:
    def __init__(self, stream: Stream) -> None:
        self.ends: list[int] = []  # the steps that were finished at each
        self._stream = stream
        self._pass: LoaderPass | None = None  # the one that feeds the training, until it ends
        self._pass_began = 0
        self._has_loader = False
        self._counter: _Counter | None = None
        stream.listeners.append(self._on_event)

    @property
    def are_in_view(self) -> bool:
        return self._has_loader or self._counter is not None

    @property
    def steps_left(self) -> float | None:
        """Until the present epoch ends. Infinite for a stream of samples, and None if it is not known."""
        if self._pass is not None and (count := self._pass["batch_count"]):
            read = len(self._pass["batches"])
            return (count - read) * max(self._stream.steps - self._pass_began, 1) / max(read, 1)
        return None if self._pass is None else math.inf

    def pass_trains(self, loader: LoaderPass) -> None:
        """A backward has followed one of its batches."""
        if self._pass is None and not loader["ended"]:
            self._pass, self._pass_began, self._has_loader = loader, self._stream.steps, True

    def pass_begins(self, loader: LoaderPass) -> None:
        if self._pass is not None and loader["place"].rpartition(" (")[0] == self._pass["place"].rpartition(" (")[0]:
            self.pass_ends(self._pass)

    def pass_ends(self, loader: LoaderPass) -> None:
        if loader is self._pass:
            self._pass = None
            self._end()

    def finish(self) -> None:
        """The script has come to its own end."""
        if self._pass is not None and self._pass["batch_count"] == len(self._pass["batches"]):
            self.pass_ends(self._pass)
        elif self._counter is not None and not self._has_loader:
            self._end()

    def _end(self) -> None:
        self.ends.append(self._stream.steps)
        self._stream.add(EpochEnd())

    def _on_event(self, event: Event) -> None:
        if isinstance(event, OptimizerStep) and not event.update:
            self._counter = _find_counter()
        counter, steps = self._counter, self._stream.steps
        if counter is None or self._has_loader or not (isinstance(event, Forward) and event.graph):
            return
        if (value := counter.frame.f_locals.get(counter.name)) == counter.value or not isinstance(value, int):
            return
        if steps - counter.since < 2 and "epoch" not in counter.name.lower():
            self._counter = None  # it counts steps, and the loop inside it goes over microbatches or optimizers
        else:
            counter.value, counter.since = value, steps
            self._end()


def _find_counter() -> _Counter | None:
    """Of the loops around the optimizer's step: one whose variable is named for epochs, or the outermost of several."""
    loops = [
        (frame, name)
        for frame, line in reversed(list(traceback.walk_stack(sys._getframe())))
        if not is_library(frame.f_code.co_filename)
        for name in _loop_variables(frame.f_code.co_filename, frame.f_code.co_firstlineno, line or 0)
    ]
    named = [(frame, name) for frame, name in loops if "epoch" in name.lower()]
    for frame, name in named or (loops[:1] if len(loops) > 1 else []):
        if isinstance(value := frame.f_locals.get(name), int):
            return _Counter(frame, name, value)
    return None


def _loop_variables(file: str, first_line: int, line: int) -> list[str]:
    """One for each loop around a line, outermost first. For a `while`, it is the first name in the condition."""
    found, around = [], [_parse(file)]
    for node in around:
        if isinstance(node, ast.For | ast.While) and first_line <= node.lineno:
            head = ast.walk(node.target if isinstance(node, ast.For) else node.test)
            found.append(next((each.id for each in head if isinstance(each, ast.Name)), ""))
        for child in ast.iter_child_nodes(node):
            if getattr(child, "lineno", 0) <= line <= getattr(child, "end_lineno", line):
                around.append(child)
    return found


@functools.cache
def _parse(file: str) -> ast.AST:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # the file has been edited since it was loaded
        return ast.parse("")
