"""The harness of tests/kernels/matrix: each kernel crossed with wrappers, precisions and features.

A cell either equals an independent reference, or raises a clear error on all ranks and changes nothing. Each cell
says which of the two it expects, so a kernel cannot pass by refusing everything.
"""

import contextlib
import itertools
import random
import re
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import samegrad
from support import whole

# For each precision: the weights' dtype, autocast's dtype, and the error allowed, relative to a tensor's norm.
PRECISIONS = {
    "float64": (torch.float64, None, 1e-10),
    "float32": (torch.float32, None, 1e-4),
    "bf16 autocast": (torch.float32, torch.bfloat16, 5e-2),
    "fp16 autocast": (torch.float32, torch.float16, 1e-2),
}
WRAPPERS = ["plain", "ddp", "ddp_find_unused", "fsdp2", "hsdp", "fsdp1", "fsdp1_orig_params"]


@dataclass
class Case:
    """One cell on one rank."""

    run: Callable[[], Mapping]  # calls the kernel, and returns whole tensors (or None) by name
    expected: Mapping = field(default_factory=dict)  # the same from a reference that shares no code with the kernel
    state: Callable[[], Mapping] = dict  # this rank's tensors that a refusal must leave as they are; see `state_of`
    refusal: str | None = None  # a pattern for the error, if the kernel must refuse
    tolerance: float | None = None  # by default that of the cell's precision


def cells(seed=0, **axes):
    """A seeded choice of cells in which every two values of different axes meet. Each cell also has a `seed`."""
    product = [dict(zip(axes, values)) for values in itertools.product(*axes.values())]
    random.Random(seed).shuffle(product)
    pairs = [set(itertools.combinations(cell.items(), min(2, len(axes)))) for cell in product]
    missing, chosen = set().union(*pairs), []
    while missing:
        best = max(range(len(product)), key=lambda index: len(pairs[index] & missing))
        missing -= pairs[best]
        chosen.append(SimpleNamespace(**product[best], seed=1000 * seed + len(chosen)))
    return chosen


def assert_matrix(pool, build, chosen):
    """Run `build(cell) -> Case` and then the case on every rank, for each cell. Report all the cells that fail."""
    failures = []
    for cell in chosen:
        problems = pool.run(problem_of, build, cell)
        failures += [f"{vars(cell)}, rank {rank}: {problem}" for rank, problem in enumerate(problems) if problem]
    assert not failures, "\n".join(failures)


def problem_of(build, cell):
    """What is wrong with this cell on this rank, or None. torch is seeded alike on all ranks before `build`."""
    torch.manual_seed(cell.seed)
    case = build(cell)
    before = {name: _copy(tensor) for name, tensor in case.state().items()}
    try:
        actual = case.run()
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        deliberate = "samegrad" in place.filename and place.line.startswith("raise")
        if not deliberate or case.refusal is None or not re.search(case.refusal, str(error)):
            return "".join(traceback.format_exception(error, limit=-4))
        after = case.state()
        changed = [name for name in before.keys() | after.keys() if not _identical(before.get(name), after.get(name))]
        return f"it refused, but changed {sorted(changed)}" if changed else None
    if case.refusal is not None:
        return f"it did not refuse with {case.refusal!r}"
    tolerance = PRECISIONS[cell.precision][2] if case.tolerance is None else case.tolerance
    return _difference(actual, case.expected, tolerance)


def _copy(tensor):
    return None if tensor is None else tensor.detach().clone()


def _identical(first, second):
    return first is second if first is None or second is None else torch.equal(first, second)


def _difference(actual, expected, tolerance):
    if actual.keys() != expected.keys() or all(tensor is None for tensor in expected.values()):
        return f"it gave {sorted(actual)}, and the reference {sorted(expected)}"
    # A gradient that should be zero is rounding alone, so it is judged by the size of the others.
    floor = 1e-2 * max(float(tensor.detach().double().norm()) for tensor in expected.values() if tensor is not None)
    for name, want in expected.items():
        got = actual[name]
        if got is None or want is None:
            if got is not want:
                return f"{name} is None in {'the result' if got is None else 'the reference'} only"
            continue
        got, want = got.detach().cpu().double(), want.detach().cpu().double()
        if got.shape != want.shape:
            return f"{name} has shape {list(got.shape)}, not {list(want.shape)}"
        if not (got - want).norm() <= tolerance * max(float(want.norm()), floor):
            return f"{name} is off by {float((got - want).norm() / want.norm()):.1e}"
    return None


def dtype_of(precision):
    return PRECISIONS[precision][0]


def autocast(precision):
    dtype = PRECISIONS[precision][1]
    return torch.autocast(samegrad.current_device().type, dtype) if dtype else contextlib.nullcontext()


def wrap(model, wrapper, inner=()):
    """`model` under one of WRAPPERS, over all ranks. FSDP2 makes a unit of each module in `inner` first."""
    device, size = samegrad.current_device(), dist.get_world_size()
    if wrapper == "plain":
        return model
    if wrapper.startswith("ddp"):
        return DistributedDataParallel(model, find_unused_parameters=wrapper == "ddp_find_unused")
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    if wrapper.startswith("fsdp1"):
        return FullyShardedDataParallel(model, device_id=device, use_orig_params=wrapper == "fsdp1_orig_params")
    replicas = 2 if size % 2 == 0 else size
    shape, names = ((replicas, size // replicas), ("replicate", "shard")) if wrapper == "hsdp" else ((size,), None)
    mesh = dist.device_mesh.init_device_mesh(device.type, shape, mesh_dim_names=names)
    for module in (*inner, model):
        fully_shard(module, mesh=mesh)
    return model


def _plain_name(name):
    return re.sub(r"(^|(?<=\.))(module|_fsdp_wrapped_module|_orig_mod)\.", "", name)


def whole_gradients(model):
    """Each parameter's whole gradient, or None, under its name without wrappers. A collective for sharded models."""
    if type(model).__name__ == "FullyShardedDataParallel":
        return _fsdp1_gradients(model)
    gradients = {_plain_name(name): parameter.grad for name, parameter in model.named_parameters()}
    return {name: whole(grad) for name, grad in gradients.items()}


def _fsdp1_gradients(model):
    """FSDP1 can gather weights but not always gradients, so the gradients take the weights' place for a moment."""
    saved = [(parameter, parameter.detach().clone()) for parameter in model.parameters()]
    for parameter, _ in saved:
        parameter.data.copy_(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
    with model.summon_full_params(model, writeback=False):
        gradients = {_plain_name(name): parameter.detach().clone() for name, parameter in model.named_parameters()}
    for parameter, weight in saved:
        parameter.data.copy_(weight)
    return gradients


def state_of(*models):
    """This rank's parameters, gradients and buffers, for `Case.state`."""
    state = {}
    for index, model in enumerate(models):
        for module in model.modules():
            if hasattr(module, "reshard"):  # FSDP2 leaves the root's parameters gathered after a forward
                module.reshard()
        for name, parameter in model.named_parameters():
            state |= {f"{index}.{name}": parameter, f"{index}.{name}.grad": parameter.grad}
        state |= {f"{index}.{name}": buffer for name, buffer in model.named_buffers()}
    return {name: tensor.to_local() if hasattr(tensor, "to_local") else tensor for name, tensor in state.items()}
