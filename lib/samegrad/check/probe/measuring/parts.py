"""Records what each backward adds to each gradient, before any reduction. The verdict fits the result to these."""

import contextlib
import functools
from typing import Any

import torch

from samegrad.check.events import Backward
from samegrad.check.frameworks.dtensor import is_dtensor
from samegrad.check.probe import torch_internals
from samegrad.check.probe.measuring import terms
from samegrad.check.probe.measuring.computing import Computation
from samegrad.check.probe.measuring.inventory import Inventory
from samegrad.check.probe.measuring.passes import Passes
from samegrad.check.probe.measuring.sketch import condense, sketch
from samegrad.check.probe.measuring.storing import Storage
from samegrad.check.records import Sketches
from samegrad.check.store import Store

_MOST_BACKWARDS = 128  # in one step, whose gradients are sketched
_ByTensor = dict[int, torch.Tensor]  # by the id of the tensor that the optimizer holds


class Parts:
    def __init__(
        self,
        store: Store,
        passes: Passes,
        inventory: Inventory,
        computation: Computation,
        storage: Storage,
        by_term: bool,
    ) -> None:
        self._store, self._passes, self._inventory, self._computation = store, passes, inventory, computation
        self._storage, self._by_term = storage, by_term
        self._sketches: list[tuple[Backward, dict[str, _ByTensor]]] = []  # under "" are those of the whole loss
        self._handles: list[Any] = []
        passes.before_backward.append(self._before_backward)
        passes.after_backward.append(self._remove_hooks)
        if by_term:
            terms.LineTagger().__enter__()  # for the rest of this process's life

    def _before_backward(self, roots: list[torch.Tensor], are_losses: bool) -> None:
        self._remove_hooks()  # left over if the last backward raised
        if (backward := self._computation.backward) is None or len(self._sketches) > _MOST_BACKWARDS:
            return
        leaves, whole = self._leaves(), _ByTensor()
        found = {"": whole}
        if are_losses and len(roots) == 1 and leaves:
            backward.term_count = len(terms.terms_of(roots[0]))
            if self._by_term:
                found |= self._split(roots[0], leaves)
        self._sketches.append((backward, found))
        for identity, leaf in leaves.items():
            self._handles.append(leaf.register_hook(functools.partial(self._add, whole, identity)))

    def _leaves(self) -> _ByTensor:
        """The tensors at which the graph ends. Under FSDP2 those are whole copies of what the optimizer holds."""
        copies = torch_internals.unsharded_parameters(list(self._passes.ran.values()))
        leaves = {id(each): copies.get(id(each), each) for each in self._inventory.held()}
        return {
            identity: leaf
            for identity, leaf in leaves.items()
            if leaf.requires_grad and type(leaf) in (torch.Tensor, torch.nn.Parameter) and not _is_flattened(leaf)
        }

    def _add(self, sketches: _ByTensor, identity: int, gradient: torch.Tensor | None) -> None:
        if gradient is not None and not is_dtensor(gradient):
            gradient = condense(gradient, True) if self._storage.condenses else gradient
            sketches[identity] = sketches.get(identity, 0) + sketch(gradient) / self._computation.loss_scale

    def _split(self, loss: torch.Tensor, leaves: _ByTensor) -> dict[str, _ByTensor]:
        found: dict[str, _ByTensor] = {}
        self._passes.in_backward = True
        with contextlib.suppress(RuntimeError):  # reentrant checkpointing allows no `autograd.grad`
            for description, gradients in terms.gradients_by_term(loss, list(leaves.values())):
                for identity, gradient in zip(leaves, gradients):
                    self._add(found.setdefault(description, {}), identity, gradient)
        self._passes.in_backward = False
        return found

    def _remove_hooks(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def complete(self) -> None:
        """At an update: store the sketches, and name them in the backwards' events."""
        keys = self._inventory.keys_by_id()
        for backward, found in self._sketches if len(self._sketches) <= _MOST_BACKWARDS else []:
            stored = {name: each for name, sketches in found.items() if (each := self._put(sketches, keys))}
            backward.gradients, backward.terms = stored.pop("", None), stored
        self._sketches = []

    def _put(self, sketches: _ByTensor, keys: dict[int, str]) -> Sketches | None:
        named = {keys[identity]: each.cpu() for identity, each in sketches.items() if identity in keys}
        return Sketches(keys=list(named), stored=self._store.put(torch.stack(list(named.values())))) if named else None


def _is_flattened(leaf: torch.Tensor) -> bool:
    """FSDP1 and DeepSpeed swap a parameter's data, so its gradient need not have the shape that it has now."""
    return getattr(leaf, "_fsdp_flattened", False) or hasattr(leaf, "_fqns") or hasattr(leaf, "ds_id")
