"""Watches every operation of a step, and adds its result and its gradient to the sums of its place in the code."""

import builtins
import contextlib
import dataclasses
import functools
import inspect
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from samegrad._runtime.patching import wrap
from samegrad.agreement.collect import is_dtensor
from samegrad.check.tracing import operations, records, sums
from samegrad.check.tracing.calls import Calls
from samegrad.check.tracing.lineage import NO_GRADIENTS, Lineage, Source
from samegrad.check.tracing.operations import GRAD, INPUT, ITEM, SET_GRAD, Operation, tensors_in
from samegrad.check.tracing.records import Site, Stack, Trace
from samegrad.check.tracing.stacks import Origin, origin, telling_line

_MOST_SITES = 100_000
_MOST_DEPTH = 1000
_MOST_WEIGHTS = 10_000  # that one site remembers
_FREE_SECONDS = 10.0  # beyond these, the tracer may take as much processor time as the script itself
_MOST_RESULTS_WITHOUT_GRAPH = 4096  # that are measured at one site; more are a sign of preprocessing or of generation
_MOST_ELEMENTS_IN_SETUP = 1 << 22
_SETS_REQUIRES_GRAD = ("requires_grad_", "set requires_grad")
_ZEROES = ("zero_", "_foreach_zero_")
_REGISTERS_HOOK = ("register_hook", "register_post_accumulate_grad_hook")
# In older releases, these collectives do not call `__torch_function__`.
_UNANNOUNCED = [
    name
    for name in ("send", "recv", "broadcast", "reduce", "gather", "scatter", "reduce_scatter", "all_to_all")
    if "has_torch_function" not in inspect.unwrap(getattr(dist, name)).__code__.co_names
]


@dataclasses.dataclass
class _Entry:
    """A site, and the ids of what will get a name only when the trace is taken."""

    index: int
    site: Site
    modules: tuple[int, ...]  # outermost first
    weights: set[int] = dataclasses.field(default_factory=set)
    changed_gradients: set[int] = dataclasses.field(default_factory=set)


class Tracer(TorchFunctionMode):
    """Traces the thread that enters `installed()`, while `active` is true. It changes no result."""

    def __init__(self, loss_scale: Callable[[], float] = lambda: 1.0) -> None:
        super().__init__()
        self.active = True
        self.modules: dict[int, nn.Module] = {}  # those that have run, by id
        self._loss_scale = loss_scale
        self._entries: list[_Entry] = []
        self._by_key: dict[tuple[Any, ...], _Entry] = {}
        self._lineage, self._calls, self._copies = Lineage(), Calls(), sums.Copies()
        self._dtypes: set[str] = set()
        self._running: list[nn.Module] = []
        self._last_item: tuple[Source, float, Origin] | None = None
        self._resets: set[Stack] = set()  # where gradients were reset since the last backward
        self._thread = threading.get_ident()
        self._busy = self._backward_ran = self._ends_unsynced = False
        self._complete = True
        self._start, self._spent = time.process_time(), 0.0

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for owner, name, around in (
                (nn.Module, "__call__", self._call_module),
                (torch.autograd, "backward", self._backward),
                (torch.autograd, "grad", self._grad),
                (builtins, "__import__", self._calls.import_unwatched),
                *((dist, name, self._call_collective) for name in _UNANNOUNCED),
            ):
                undo.callback(setattr, owner, name, getattr(owner, name))
                wrap(owner, name, around)
            apply = vars(torch.autograd.Function)["apply"]
            undo.callback(setattr, torch.autograd.Function, "apply", apply)
            torch.autograd.Function.apply = self._traced_apply(apply)  # type: ignore[method-assign]
            undo.callback(setattr, self, "active", False)
            undo.enter_context(self)
            self._calls.start()
            undo.callback(self._calls.stop)
            yield

    def begin_step(self) -> None:
        self.active, self._backward_ran = True, False
        self._resets.clear()

    def take(self, weight_names: Mapping[int, list[str]], module_names: Mapping[int, str]) -> Trace:
        """The trace so far. Both mappings are by id. A module without a name counts as part of the one around it."""

        def named(ids: set[int]) -> set[str]:
            return {name for each in ids for name in weight_names.get(each, [])}

        sites = [
            dataclasses.replace(
                entry.site,
                module=next((module_names[each] for each in reversed(entry.modules) if each in module_names), ""),
                weights=named(entry.weights),
                changed_gradients=named(entry.changed_gradients),
            )
            for entry in self._entries
        ]
        return Trace(sites, self._calls.named(weight_names), set(self._dtypes), self._complete, self._ends_unsynced)

    # What torch calls

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._busy and (name := operations.name_of(function)):
            self._before(name, args)
            result = function(*args, **kwargs)
            if self._is_watching() and function is not torch.autograd.grad:
                with self._own_work():
                    if operation := operations.describe(function, name, args, kwargs, result):
                        self._record(operation, args[0] if name in (GRAD, SET_GRAD) else None)
            return result
        return function(*args, **kwargs)

    def _call_collective(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.__torch_function__(original, (), args, kwargs)

    def _traced_apply(self, original: Any) -> Any:
        """`original` is a class method. From torch 2.14 it is written in C, and has no plain function to call."""

        @functools.wraps(original)
        def apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = original.__get__(None, kind)(*args, **kwargs)
            if self._is_watching():
                with self._own_work():
                    inputs, outputs = list(tensors_in([*args, *kwargs.values()])), list(tensors_in(result))
                    # The outputs count as inputs too, because they carry the tags of the function's own forward.
                    if entry := self._record(Operation(f"{kind.__name__}.apply", [*inputs, *outputs], outputs)):
                        entry.site.own_backward = telling_line(kind.backward)
                    else:
                        self._lineage.hand_on(inputs, outputs)
            return result

        return classmethod(apply)

    def _call_module(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_watching():
            return original(module, *args, **kwargs)
        self.modules[id(module)] = module
        if torch.is_grad_enabled():
            self._watch_ddp(module)
        self._running.append(module)
        try:
            return original(module, *args, **kwargs)
        finally:
            self._running.pop()

    def _backward(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("tensors", "grad_tensors"), args)) | kwargs
        with self._differentiating(given.get("tensors"), given.get("grad_tensors")):
            return original(*args, **kwargs)

    def _grad(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("outputs", "inputs", "grad_outputs"), args)) | kwargs
        with self._differentiating(given.get("outputs"), given.get("grad_outputs")):
            result = original(*args, **kwargs)
        if self._is_watching():
            with self._own_work():
                for owner, gradient in zip(tensors_in(given.get("inputs")), result):
                    self._record(Operation(GRAD, [], list(tensors_in(gradient))), owner)
        return result

    # What is noted

    def _is_watching(self) -> bool:
        return self.active and self._complete and not self._busy and threading.get_ident() == self._thread

    @contextlib.contextmanager
    def _own_work(self) -> Iterator[None]:
        """A tensor that cannot be looked at, such as one inside `vmap`, must not end the user's step."""
        was_busy, self._busy, began = self._busy, True, time.thread_time()
        try:
            with contextlib.suppress(RuntimeError, TypeError, ValueError, OverflowError):
                yield
        finally:
            self._busy = was_busy
            self._spent += time.thread_time() - began
            if self._spent > _FREE_SECONDS and 2 * self._spent > _FREE_SECONDS + time.process_time() - self._start:
                self._complete = False

    @contextlib.contextmanager
    def _differentiating(self, roots: Any, gradients: Any) -> Iterator[None]:
        """Nothing is traced inside a backward, where activation checkpointing would count the forward twice."""
        if self._is_watching() and not (found := origin()).rehearses:
            self._backward_ran = True
            while self._resets:
                self._calls.note(self._resets.pop(), records.DISCARDS_GRADIENT)
            with self._own_work():
                given = [each for each in tensors_in(gradients) if each.numel() > 1 or each != 1]  # 1 is a loss's
                makers = {source.site for each in given for source in self._lineage.sources(each)}
                for source in (source for root in tensors_in(roots) for source in self._lineage.sources(root)):
                    site = self._entries[source.site].site
                    site.backward_call, site.given_gradient = found.stack, makers if given else None
        was_busy, self._busy = self._busy, True
        try:
            yield
        finally:
            self._busy = was_busy

    def _watch_ddp(self, module: nn.Module) -> None:
        inside_ddp = self._calls.inside_ddp
        if isinstance(module, DistributedDataParallel):
            self._ends_unsynced = not module.require_backward_grad_sync
        elif id(module) in inside_ddp and not any(
            isinstance(outer, DistributedDataParallel) or id(outer) in inside_ddp for outer in self._running
        ):
            self._calls.note(origin().stack, records.BYPASSES_DDP, module.parameters())

    def _before(self, name: str, args: tuple[Any, ...]) -> None:
        """Notes the calls that make no values."""
        if name in _SETS_REQUIRES_GRAD and isinstance(args[0], nn.Parameter):
            if not (found := origin()).by_probe and not found.by_torch:
                self._calls.note(found.stack, records.SETS_REQUIRES_GRAD, args[:1])
        elif name in _REGISTERS_HOOK and len(args) > 1 and (line := telling_line(args[1])):
            self._calls.note(origin().stack, records.REGISTERS_HOOK, args[:1], args[1])
            for source in self._lineage.sources(args[0]):
                self._entries[source.site].site.own_backward = line
        elif self._backward_ran and self._is_watching() and self._resets_gradient(name, args):
            self._resets.add(origin().stack)

    def _resets_gradient(self, name: str, args: tuple[Any, ...]) -> bool:
        if name == SET_GRAD:
            return args[1] is None and _is_parameter(args[0]) and args[0].grad is not None
        if name not in _ZEROES:
            return False
        return origin().resets or any(s.gradients for each in tensors_in(args[0]) for s in self._lineage.sources(each))

    def _record(self, operation: Operation, owner: torch.Tensor | None = None) -> _Entry | None:
        """`owner` is the tensor whose gradient the operation reads or sets."""
        found, outputs = origin(), operation.outputs
        has_graph = any(each.grad_fn is not None for each in outputs)
        # The probe stands in for some of torch's functions, such as dropout. Only then do its results have a graph.
        if found.by_torch or (found.by_probe and not has_graph) or not (outputs or operation.name == ITEM):
            return None
        if found.by_probe:
            operation = operation._replace(name=f"{operation.name} in {found.by_probe.strip('_')}")
        elif owner is None:
            for each in operation.inputs:
                if not each.requires_grad and not _is_parameter(each) and not self._lineage.sources(each):
                    self._record(Operation(INPUT, [], [each]))
        of_inputs = [self._lineage.sources(each) for each in operation.inputs]
        sources = [source for each in of_inputs for source in each]
        sources += self._source_of_constant(operation, found, any(source.gradients for source in sources))
        leaves = [each for each in operation.inputs if each.is_leaf and (each.requires_grad or _is_parameter(each))]
        leaves += [] if owner is None else [owner]
        reads_weight = any(
            _is_parameter(each) or (each.requires_grad and not behind)
            for each, behind in zip(operation.inputs, of_inputs)
        )
        depth = min(max((source.depth for source in sources), default=0) + (reads_weight and has_graph), _MOST_DEPTH)
        gradients = frozenset([id(owner)]) if owner is not None else NO_GRADIENTS.union(*(s.gradients for s in sources))
        if owner is not None:
            depth = 0

        entry = None
        for output in outputs or [None]:  # type: ignore[list-item]
            if (entry := self._entry(found, operation, output is None or output.is_floating_point(), depth)) is None:
                return None
            site = entry.site
            site.inputs.update(source.site for source in sources if source.site != entry.index)
            site.reads_weight |= reads_weight
            site.trains |= any(each.requires_grad for each in leaves)
            site.reads_untraced |= not all(of_inputs)
            site.from_gradient |= bool(gradients)
            if len(entry.weights) < _MOST_WEIGHTS:
                entry.weights.update(map(id, leaves))
            if (constant := operation.constant) is not None:
                least, greatest = site.constants or (constant, constant)
                site.constants = min(least, constant), max(greatest, constant)
            if output is None:
                site.measured = False
                self._last_item = Source(entry.index, depth, gradients), operation.constant or 0.0, found
                continue
            own = gradients
            if operation.in_place and owner is None:
                # A gradient stays its parameter's. A weight or an optimizer's state does not become a gradient.
                own = NO_GRADIENTS.union(*(source.gradients for source in self._lineage.sources(output)))
                own = gradients if operation.communicates else own
            if operation.in_place:
                entry.changed_gradients |= own
            self._lineage.tag(output, Source(entry.index, depth, own), operation.in_place)
            self._measure(site, output, operation.has_values)
        return entry

    def _source_of_constant(self, operation: Operation, found: Origin, on_gradient: bool) -> list[Source]:
        """A Python number carries no tag. It is taken to come from the last `.item()` where there are signs of that."""
        if self._last_item is None or operation.constant is None or operation.name not in ("mul", "div"):
            return []
        source, number, made_at = self._last_item
        same_line = [frame[:2] for frame in made_at.stack[:1]] == [frame[:2] for frame in found.stack[:1]]
        return [source] if same_line or number == operation.constant or (on_gradient and source.gradients) else []

    def _entry(self, found: Origin, operation: Operation, is_float: bool, depth: int) -> _Entry | None:
        key = (found.stack, operation.name, id(self._running[-1]) if self._running else 0, is_float, depth)
        if key not in self._by_key:
            if len(self._entries) >= _MOST_SITES:
                self._complete = False
                return None
            site = Site(found.stack, operation.name, "", is_float, depth, time.time())
            site.in_place, site.communicates, site.clips = operation.in_place, operation.communicates, found.clips
            self._by_key[key] = _Entry(len(self._entries), site, tuple(map(id, self._running)))
            self._entries.append(self._by_key[key])
        return self._by_key[key]

    def _measure(self, site: Site, output: torch.Tensor, has_values: bool) -> None:
        site.results += 1
        node = output.grad_fn
        if node is None:
            in_setup = not self.modules and not self._backward_ran
            has_values &= site.results <= _MOST_RESULTS_WITHOUT_GRAPH
            has_values &= not (in_setup and output.numel() > _MOST_ELEMENTS_IN_SETUP)
        was_measured, site.measured = site.measured, False  # and so it stays, if anything below raises
        values = sums.local_values(output) if was_measured and has_values else None
        if values is not None:
            site.value, site.measured = site.value.plus(sums.moments_of(values)), True
        if node is not None:
            site.results_with_graph += 1
            self._dtypes.add(str(output.dtype))
            copy = None if values is None else self._copies.keep(values)
            layout = output.placements if is_dtensor(output) else None  # type: ignore[attr-defined]
            node.register_prehook(functools.partial(self._on_gradient, site, copy, layout, output.output_nr))

    def _on_gradient(self, site: Site, copy: sums.Copy | None, layout: Any, position: int, gradients: Any) -> None:
        if not self.active or (gradient := gradients[position]) is None:
            return
        site.results_with_gradient += 1
        was_measured, site.gradient_measured = site.gradient_measured, False
        if not was_measured or copy is None or copy.values is None or not self._complete:
            return
        with self._own_work():
            slopes = sums.local_values(gradient)
            if slopes is not None and slopes.shape == copy.values.shape and _are_cut_alike(layout, gradient):
                products, live = sums.products_of(copy.values, slopes, self._loss_scale())
                site.products, site.live_value = site.products.plus(products), site.live_value.plus(live)
                site.gradient_measured = True


def _is_parameter(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter)


def _are_cut_alike(layout: Any, gradient: Any) -> bool:
    """Whether a rank's part of a DTensor's gradient belongs to the elements that it holds of the DTensor."""
    if layout is None or not is_dtensor(gradient):
        return True
    return all(a == b for a, b in zip(layout, gradient.placements) if a.is_shard() or b.is_shard())
