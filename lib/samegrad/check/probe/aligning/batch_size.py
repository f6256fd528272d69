"""Gives the single process the global batch of a script whose batch size is for each rank."""

import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import BatchSampler

from samegrad.check.probe import torch_internals
from samegrad.check.probe.emulating.devices import change_arguments
from samegrad.check.probe.measuring.stream import caller
from samegrad.check.probe.patches import wrap
from samegrad.check.records import Growth


def install(growth: Growth | None) -> dict[str, float]:
    """Only the single process has a `growth`. The result fills with the first divisor of a summed loss at each place.

    A script that divides a summed loss by its configured batch size takes a mean, so that number grows too. It is told
    from a count of rows or tokens by staying the same when the batch grows.
    """
    first: dict[str, float] = {}

    def divide(original: Callable[..., Any], tensor: torch.Tensor, divisor: Any, /) -> Any:
        if isinstance(divisor, numbers.Real) and torch_internals.is_summed_loss(tensor):
            frame = caller()
            place = f"{frame.f_code.co_filename} {frame.f_lineno} {frame.f_lasti}"
            first.setdefault(place, float(divisor))
            if growth is not None and divisor == first[place] == growth["divisors"].get(place):
                divisor = divisor * growth["factor"]
        return original(tensor, divisor)

    for name in ("__truediv__", "__itruediv__"):
        wrap(torch.Tensor, name, divide)
    if growth is not None and growth["at"] == "loader":
        rows, factor = growth["rows"], growth["factor"]
        change_arguments(BatchSampler, "__init__", batch_size=lambda size: size * factor if size == rows else size)
    return first
