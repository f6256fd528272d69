"""Supplies what a script that was written for NCCL would miss on gloo."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from samegrad.check.probe.patches import wrap

_REDUCE_SCATTERS = ("reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single")


def install() -> None:
    wrap(dist.ProcessGroup, "alltoall", _all_to_all)
    for name in ("all_reduce", *_REDUCE_SCATTERS):
        if hasattr(dist, name):
            wrap(dist, name, _multiply_then_sum)
    _give_futures()


def _multiply_then_sum(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Only NCCL has the operation PREMUL_SUM, which FSDP uses after `set_gradient_divide_factor`."""
    op: Any = next((each for each in (*args, *kwargs.values()) if type(each) is dist.ReduceOp), None)
    if op is None or op.op.name != "PREMUL_SUM":
        return original(*args, **kwargs)
    given, factor = inspect.signature(original).bind(*args, **kwargs).arguments, op.__getstate__()[1]
    if "tensor" in given:
        given["tensor"].mul_(factor)
    elif "input" in given:
        given["input"] = given["input"] * factor
    else:
        given["input_list"] = [each * factor for each in given["input_list"]]
    return original(**given | {"op": dist.ReduceOp.SUM})


def _all_to_all(
    _: Callable[..., Any], group: Any, outputs: list[torch.Tensor], inputs: list[torch.Tensor], /, *options: Any
) -> Any:
    """Older releases of gloo exchange only the rows of one tensor, and newer ones only tensors of one size."""
    sent = torch.cat([each.detach().flatten() for each in inputs])
    wanted, given = ([each.numel() for each in side] for side in (outputs, inputs))
    received = sent.new_empty(sum(wanted))
    if (work := group.alltoall_base(received, sent, wanted, given, *options)) is not None:
        work.wait()
    for output, part in zip(outputs, received.split(wanted)):
        output.detach().copy_(part.view_as(output))
    return work


def _give_futures() -> None:
    """The work of gloo's reduce-scatter has no `get_future()`."""
    outputs: weakref.WeakKeyDictionary[dist.Work, torch.Tensor] = weakref.WeakKeyDictionary()

    def start(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        work = original(*args, **kwargs)
        if isinstance(work, dist.Work):
            outputs[work] = args[0] if args else kwargs["output"]
        return work

    def get_future(original: Callable[..., Any], work: dist.Work, /) -> Any:
        try:
            return original(work)
        except RuntimeError:
            if work not in outputs:
                raise
        work.wait()  # gloo writes the output only now
        future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        future.set_result([outputs[work]])
        return future

    for name in _REDUCE_SCATTERS:
        if hasattr(dist, name):
            wrap(dist, name, start)
    wrap(dist.Work, "get_future", get_future)
