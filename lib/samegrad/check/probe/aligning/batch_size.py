"""Gives the single process the global batch of a script whose batch size is for each rank."""

import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import BatchSampler

from samegrad.check.probe import torch_internals
from samegrad.check.probe.aligning.tape import Tape
from samegrad.check.probe.emulating.devices import change_arguments
from samegrad.check.probe.measuring.stream import users_site
from samegrad.check.probe.patches import wrap
from samegrad.check.records import Growth


def install(tape: Tape, growth: Growth | None) -> None:
    """A script that divides a summed loss by its configured batch size takes a mean. So that number grows too."""
    recorded: set[str] = set()

    def divide(original: Callable[..., Any], tensor: torch.Tensor, divisor: Any, /) -> Any:
        if isinstance(divisor, numbers.Real) and torch_internals.is_summed_loss(tensor):
            place = f"{users_site()} divides by {divisor}"
            if tape.is_recording and place not in recorded:
                recorded.add(place)
                tape.record(place, None)
            elif growth is not None and divisor % growth["rows"] == 0 and any(tape.at(place)):
                divisor *= growth["factor"]
        return original(tensor, divisor)

    if tape.is_recording or growth is not None:
        for name in ("__truediv__", "__itruediv__"):
            wrap(torch.Tensor, name, divide)
    if not tape.is_recording and growth is not None and growth["at"] == "loader":
        rows, factor = growth["rows"], growth["factor"]
        change_arguments(BatchSampler, "__init__", batch_size=lambda size: size * factor if size == rows else size)
