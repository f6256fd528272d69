"""Aligns data that no DataLoader reads and no draw explains, such as a rank's own shards or its rollouts.

A batch is handed over where the script calls `next()` for it, so that the single process makes its own masks and counts
from it. Whatever still differs is handed over where it enters the graph: as an argument of a model, or of an operation
on the model's output. What the script computes from its data before the handover is not compared.
"""

import builtins
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from samegrad.check.probe.aligning.joining import DrawQueue, distinct_streams
from samegrad.check.probe.aligning.tape import Tape
from samegrad.check.probe.measuring.passes import Passes, has_rows
from samegrad.check.probe.measuring.stream import Stream, module_of
from samegrad.check.probe.patches import pass_on, wrap
from samegrad.check.records import Growth

_NOT_THE_SCRIPTS = ("torch.", "samegrad.check.")  # modules
_GIVEN = "The single process was given the ranks' {}. So it was not checked how the script reads and splits its data."
_BATCHES = _GIVEN.format("batches where the script calls next() for them")
_TENSORS = _GIVEN.format("tensors where they enter the model and the loss")


class Inputs(TorchFunctionMode):
    """With a `growth`, the single process gets several ranks' rows in place of each of its own batches."""

    def __init__(self, tape: Tape, stream: Stream, passes: Passes, growth: Growth | None, conditions: set[str]) -> None:
        super().__init__()
        self.given = False
        self._tape, self._stream, self._passes, self._conditions = tape, stream, passes, conditions
        self._factor = growth["factor"] if growth and growth["at"] != "loader" else 1
        self._queues: dict[str, tuple[DrawQueue, int, bool] | None] = {}  # with a rank's rows, and if ranks differ
        self._is_inside = self._is_reading = False
        passes.replace_arguments = self._at_model
        wrap(F, "cross_entropy", lambda original, *args, **kwargs: self.__torch_function__(original, (), args, kwargs))
        if growth is None or growth["at"] != "model":
            wrap(builtins, "next", self._at_next)

    @property
    def _is_elsewhere(self) -> bool:
        passes = self._passes
        return passes.in_model or passes.in_backward or passes.is_looking or not torch.is_grad_enabled()

    def _at_next(self, original: Callable[..., Any], iterator: Any, /, *default: Any) -> Any:
        """A stream is named for its iterator, and not for a line: a script that reads ahead has two lines for one."""
        is_scripts = not module_of(sys._getframe(2)).startswith(_NOT_THE_SCRIPTS)
        in_main = threading.current_thread() is threading.main_thread()
        if self._is_reading or not (is_scripts and in_main) or self._is_elsewhere:
            return original(iterator, *default)
        self._is_reading = True
        try:
            batch = original(iterator, *default)
            with self._passes.looking():
                return self._swap_all(getattr(iterator, "__qualname__", type(iterator).__qualname__), batch, _BATCHES)
        finally:
            self._is_reading = False

    def _at_model(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._swap_all(_place("input"), (args, kwargs), _TENSORS) if torch.is_grad_enabled() else (args, kwargs)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        has_whole_batches = _BATCHES in self._conditions and _TENSORS not in self._conditions
        if self._is_inside or self._is_elsewhere or has_whole_batches:
            return pass_on(function, *args, **kwargs)
        self._is_inside = True
        try:
            return pass_on(function, *self._at_operation(function, args, kwargs), **kwargs)
        finally:
            self._is_inside = False

    def _at_operation(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> list[Any]:
        """Returns the new positional arguments, and changes `kwargs` in place."""
        name, given = getattr(function, "__name__", ""), dict(enumerate(args)) | kwargs
        results = [each for each in given.values() if isinstance(each, torch.Tensor) and each.grad_fn is not None]
        is_call = "backward" in name or (getattr(function, "__module__", None) or "").startswith("torch.distributed")
        if results and not is_call:
            written = 0 if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")) else "out"
            for key in given.keys() - {written}:
                given[key] = self._swap(_place(f"{name} {key}"), given[key], results, _TENSORS)
        kwargs.update({key: given[key] for key in kwargs})
        return [given[index] for index in range(len(args))]

    def _swap_all(self, place: str, nested: Any, condition: str) -> Any:
        own, structure = tree_flatten(nested)
        batches, values = [each for each in own if has_rows(each) and each.grad_fn is not None], []
        for index, value in enumerate(own):
            values.append(self._swap(f"{place} {index}", value, batches, condition))
            batches += [values[-1]] if values[-1] is not value else []
        return nested if all(a is b for a, b in zip(own, values)) else tree_unflatten(values, structure)

    def _swap(self, place: str, own: Any, beside: list[torch.Tensor], condition: str) -> Any:
        """`beside` are the call's tensors that already have the ranks' rows."""
        if not has_rows(own) or own.requires_grad or not own.numel():
            return own
        place = f"{place} {own.dtype}"
        if self._tape.is_recording:
            self._tape.record_tensor(place, self._stream.steps, own)
            return own
        if (found := self._queue(place)) is None:
            return own
        queue, rows, ranks_differ = found
        is_batch = ranks_differ or any(each.shape[:1] == (self._factor * len(own),) for each in beside)
        copies = self._factor if is_batch and len(own) == rows else 1
        if (theirs := queue.take(torch.cat([own.cpu()] * copies))) is None:
            return own
        self.given = True
        if torch.equal(theirs, own.cpu()):
            return own
        self._conditions.add(condition)
        return theirs.to(own.device)

    def _queue(self, place: str) -> tuple[DrawQueue, int, bool] | None:
        if place not in self._queues:
            self._queues[place] = None
            if streams := [each for each in self._tape.values_at(place) if each]:
                queue = DrawQueue(streams, in_training=True, interleave=False, last_step=0)
                self._queues[place] = queue, streams[0][0].shape[0], len(distinct_streams(streams)) > 1
        return self._queues[place]


def _place(label: str) -> str:
    """Names the instruction of the script that is running."""
    frame: FrameType = sys._getframe()
    while frame.f_back is not None and module_of(frame).startswith(_NOT_THE_SCRIPTS):
        frame = frame.f_back
    return f"{frame.f_code.co_filename} {frame.f_lineno} {frame.f_lasti} {label}"
