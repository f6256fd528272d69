"""Stores the weights, the gradients and the optimizer's state around each update."""

import math
from collections import Counter
from typing import Any

import torch

from samegrad.check.frameworks.dtensor import is_dtensor, local_part, whole
from samegrad.check.frameworks.plain import PlainWeight
from samegrad.check.frameworks.protocol import Framework
from samegrad.check.probe.aligning.weights import Follower
from samegrad.check.probe.measuring import sketch
from samegrad.check.probe.measuring.computing import Computation
from samegrad.check.probe.measuring.inventory import Entry, Inventory
from samegrad.check.probe.measuring.passes import Passes
from samegrad.check.probe.measuring.storing import Storage
from samegrad.check.records import ParameterStep, Update
from samegrad.check.store import key_of

_OPTIONS = ("lr", "weight_decay", "momentum", "betas", "eps")
_PATIENCE = 20  # further steps of one optimizer, while another has yet to take its own


class Recorder:
    """A parameter's n-th step is the n-th time that any optimizer steps it. A rank has no `follower`."""

    def __init__(
        self,
        storage: Storage,
        adapters: list[Framework],
        passes: Passes,
        inventory: Inventory,
        computation: Computation,
        follower: Follower | None,
        skip_steps: float,
        hands_over: bool,
    ) -> None:
        self.updates: list[Update] = []
        self.start: dict[str, str] = {}  # the whole of each weight that is otherwise condensed
        self._skip_steps, self._hands_over, self._sharded = skip_steps, hands_over, set[Entry]()
        self._storage, self._adapters, self._passes, self._inventory = storage, adapters, passes, inventory
        self._computation, self._follower = computation, follower
        self._counts: Counter[Entry] = Counter()
        self._had_nonzero_gradient: set[Entry] = set()
        self._unclipped: dict[tuple[int, str], str] = {}
        self._norms_after_backward: dict[int, float] = {}
        self._when_built: dict[int, str] = {}  # by id, a hash of each parameter as its optimizer found it
        self._backward_ran = False  # since the last update
        self._start_is_current = self._graph_was_built = False
        passes.before_model.append(self._before_model)
        passes.after_backward.append(self._after_backward)

    @property
    def steps(self) -> int:
        """How many steps every optimizer has taken. One that lags far behind the others is no longer waited for."""
        entries = self._inventory.entries_of(self._inventory.held()) or list(self._counts)
        counts = [self._counts[entry] for entry in entries] or [0]
        if not self._inventory.knows(self._inventory.held()):
            counts.append(0)
        return max(min(counts), max(self._counts.values(), default=0) - _PATIENCE)

    @property
    def without_gradient(self) -> set[str]:
        """The trained parameters whose gradient has always been zero or absent in this process."""
        return {each.key for each in self._counts if each.info["trained"] and each not in self._had_nonzero_gradient}

    @property
    def shards_with_gradient(self) -> set[str]:
        return {each.key for each in self._sharded & self._had_nonzero_gradient}

    @property
    def _is_storing(self) -> bool:
        return not self._skip_steps or max(self._counts.values(), default=0) >= self._skip_steps

    def new_optimizer(self, optimizer: Any) -> None:
        """The start weights are loaded here too, because some optimizers keep a master copy of them."""
        self._inventory.add_optimizer(optimizer)
        with self._passes.looking():
            self._load_start_weights([])
            if self._follower is None and not self.updates:
                for each in self._inventory.parameters_of(optimizer):
                    if type(each) is torch.nn.Parameter:
                        value = PlainWeight(each).read()
                        self._when_built[id(each)] = "" if value is None else key_of(value)
        self._start_is_current = False

    def _before_model(self, model: torch.nn.Module, rows: torch.Tensor | None) -> None:
        first_graph = torch.is_grad_enabled() and not self._graph_was_built
        self._graph_was_built |= first_graph
        if first_graph or self._inventory.has_new_model or not self._start_is_current:
            self._load_start_weights([each for each in model.parameters() if each.requires_grad])
            self._start_is_current = True
        if first_graph:
            self._inventory.scan(self._inventory.held(), afresh=not self.updates)
            self._storage.plan([entry.weight for entry in self._inventory.entries.values()])

    def _load_start_weights(self, running: list[torch.Tensor]) -> None:
        if self._follower is not None and not self.updates:
            trained = self._inventory.held() or running
            self._inventory.scan(trained, afresh=True)
            self._follower.match(list(self._inventory.entries.values()), self._inventory.entries_of(trained), load=True)

    def _after_backward(self) -> None:
        self._backward_ran = True
        self._unclipped.clear()  # a clip in the middle of accumulation is not this step's
        self._norms_after_backward = {id(each): _local_norm(each) for each in self._inventory.held()}

    def find(self, tensors: list[torch.Tensor]) -> list[Entry]:
        """The entries of these tensors. The models are searched again only if there is reason to."""
        inventory = self._inventory
        if not self.updates or inventory.has_new_model or not inventory.knows(tensors):
            trained = [*inventory.held(), *tensors]
            inventory.scan(trained, afresh=not self.updates)
            self._storage.plan([entry.weight for entry in inventory.entries.values()])
            if self._follower is not None:
                self._follower.match(list(inventory.entries.values()), inventory.entries_of(trained), load=False)
        return inventory.entries_of(tensors)

    def store_unclipped(self, tensors: list[torch.Tensor]) -> None:
        held = set(map(id, self._inventory.held()))
        for entry in self.find([each for each in tensors if id(each) in held]):
            identity = id(entry.weight.tensor), entry.weight.part
            if identity not in self._unclipped and (stored := self.store_gradient(entry)) is not None:
                self._unclipped[identity] = stored

    def store_gradient(self, entry: Entry, scale: float = 1.0) -> str | None:
        if not self._is_storing or (value := self._storage.read(entry.weight, gradient=True)) is None:
            return None
        entry.info["has_gradient"] = True
        self._computation.dtypes.add(value.tensor.dtype)
        if entry not in self._had_nonzero_gradient and value.tensor.any():
            self._had_nonzero_gradient.add(entry)
        return self._storage.put(value if scale == 1 else value._replace(tensor=value.tensor / scale), gradient=True)

    def snapshot(self, stepped: list[Entry]) -> dict[str, str]:
        """Store all weights. For a second optimizer that follows the first at once, only its own."""
        found: dict[str, str] = {}
        if not self._is_storing:
            return found
        for entry in self._inventory.entries.values() if self._backward_ran or not self.updates else stepped:
            info = entry.info
            info["used"] = info["used"] or self._inventory.has_run(entry)
            info["has_gradient"] |= entry.weight.tensor.is_leaf and entry.weight.tensor.grad is not None
            if (value := self._storage.read(entry.weight)) is None:
                info["shape"] = info["shape"] or list(entry.weight.tensor.size())
                continue
            found[entry.key] = self._storage.put(value)
            if value.placement is not None:
                self._sharded.add(entry)
            is_condensed = self._storage.condenses and math.prod(value.shape) > sketch.LARGE
            if is_condensed and self._follower is None and self._hands_over and entry.key not in self.start:
                self.start[entry.key] = self._storage.put(value, whole=True)
            content = found[entry.key].partition("-")[0]
            entry.first_value = entry.first_value or content
            info["set_late"] = self._when_built.get(id(entry.weight.tensor), entry.first_value) != entry.first_value
            info["shape"] = value.shape
            info["changes"] |= content != entry.first_value
        return found

    def begin(self, optimizer: Any, entries: list[Entry]) -> Update:
        """Store what the optimizer is about to use. The single process then swaps in the ranks' gradient."""
        kind = f"{type(optimizer).__module__}.{type(optimizer).__qualname__}"
        update = Update(optimizer=kind, before=self.snapshot(entries), parameters={})
        scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales inside its step
        scale = float(scale) if isinstance(scale, torch.Tensor) else 1.0
        options = {
            id(each): _options(group) for group in getattr(optimizer, "param_groups", []) for each in group["params"]
        }
        for entry in entries:
            tensor = entry.weight.tensor
            step = update["parameters"][entry.key] = self.new_step(entry)
            step["options"] = options.get(id(tensor), {})
            entry.info["trained"] |= tensor.requires_grad
            if norm := self._norms_after_backward.get(id(tensor)):
                step["rescaled"] = _local_norm(tensor) / scale / norm * self._computation.loss_scale
            step["gradient"] = self.store_gradient(entry, scale)
        for entry in entries:
            if self._follower is not None and (own := update["parameters"][entry.key]["gradient"]) is not None:
                self._follower.give_gradient(entry, self._counts[entry], own, scale)
        return update

    def new_step(self, entry: Entry) -> ParameterStep:
        tensor = entry.weight.tensor
        return ParameterStep(
            unclipped=self._unclipped.pop((id(tensor), entry.weight.part), None),
            gradient=None,
            after=None,
            reduced_by=next(found for each in self._adapters if (found := each.reduced_by(tensor)) is not None),
            group=next(filter(None, (each.group_of(tensor) for each in self._adapters)), []),
            rescaled=None,
            options={},
            state={},
        )

    def end(self, update: Update, optimizer: Any, entries: list[Entry], take_over: bool = True) -> None:
        """Store what the update has made. The single process then takes over the ranks' new weights."""
        for entry in entries:
            step = update["parameters"][entry.key]
            if self._is_storing and (value := self._storage.read(entry.weight)) is not None:
                step["after"] = self._storage.put(value)
                step["state"] = _state_norms(optimizer, entry.weight.tensor, value.shape, self._follower is not None)
            if optimizer is None and step["after"] != update["before"].get(entry.key):
                self._had_nonzero_gradient.add(entry)
        for entry in entries:
            if self._follower is not None and take_over:
                self._follower.take_over(entry, self._counts[entry])
        self._counts.update(entries)
        self._backward_ran = False
        self.updates.append(update)


def _local_norm(tensor: torch.Tensor) -> float:
    if tensor.grad is None:
        return 0.0
    return float(torch.linalg.vector_norm(local_part(tensor.grad).to_dense()))


def _options(group: dict[str, Any]) -> dict[str, float]:
    found: dict[str, float] = {}
    for name in _OPTIONS:
        value = group.get(name)
        values = (
            {f"{name}[{i}]": each for i, each in enumerate(value)} if isinstance(value, tuple | list) else {name: value}
        )
        found |= {key: float(each) for key, each in values.items() if isinstance(each, int | float | torch.Tensor)}
    return found


def _state_norms(optimizer: Any, tensor: torch.Tensor, shape: list[int], gather: bool) -> dict[str, float]:
    """Of the step count, and of whatever has the whole parameter's shape. A rank has only its part of a DTensor."""
    states = getattr(optimizer, "state", None)
    found = {}
    for name, value in (states.get(tensor, {}) if isinstance(states, dict) else {}).items():
        if name == "step" and isinstance(value, int | float | torch.Tensor):
            found["step"] = float(value)
        elif isinstance(value, torch.Tensor) and list(value.shape) == shape and value.is_floating_point():
            if is_dtensor(value) != is_dtensor(tensor):
                continue
            dense = (whole(value) if gather else local_part(value)).to_dense()
            found[str(name)] = float(
                torch.linalg.vector_norm(dense.to(torch.promote_types(dense.dtype, torch.float32)))
            )
    return found
