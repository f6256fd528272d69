"""A step that either happens on all ranks, or leaves every rank as it found it."""

from collections.abc import Callable, Container, Iterable
from typing import Self

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from samegrad._runtime.fsdp import prepare_reset
from samegrad.kernels._common import torch_internals
from samegrad.kernels._common.graph import watch_leaves
from samegrad.kernels._safety.snapshot import Snapshot


class Transaction:
    """If its `with` block raises, the gradients, the buffers and the random state are put back.

    A gradient that has been accumulated already costs a copy. A transaction does not communicate, so put whatever may
    raise on only some ranks inside `one_verdict`.
    """

    def __init__(self, modules: Iterable[nn.Module] = (), devices: Iterable[torch.device] = ()) -> None:
        self.state = Snapshot([], devices)
        # The trainable tensors that the watched backwards have reached, in the order found, and the gradients as they
        # were. A leaf that one forward makes is freed with its graph, and drops out of both.
        self.leaves, self._gradients = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._resets: list[Callable[[], None]] = []
        self.add(modules)

    def __enter__(self) -> Self:
        return self

    @torch.no_grad()
    def __exit__(self, raised: type | None, *_: object) -> None:
        if raised:
            for reset in self._resets:
                reset()
            self.state.restore()
            for tensor, saved in self._gradients.items():
                if saved is not None and not saved.is_sparse and getattr(tensor.grad, "shape", None) == saved.shape:
                    tensor.grad.copy_(saved)  # it may be a view of a wrapper's buffer
                else:
                    tensor.grad = saved

    def add(self, modules: Iterable[nn.Module]) -> None:
        """Take charge of more modules, before they run."""
        self.state.add(modules := list(modules))
        self._resets.append(prepare_reset(modules, copy=True))
        for module in modules:  # FSDP1 writes gradients that no graph shows, and so may an autograd function
            unit = torch_internals.fsdp1_unit(module)
            own = () if torch_internals.is_managed_by_fsdp(module) else module.parameters(recurse=False)
            for tensor in unit.tensors if unit else (each for each in own if each.is_leaf):
                self._save_gradient(tensor)

    def watch(self, outputs: Iterable[torch.Tensor], ignoring: Iterable[torch.Tensor] = ()) -> Container[torch.Tensor]:
        """Call it before each backward from `outputs`. It returns that backward's leaves, and saves their gradients."""
        ignored, reached = set(ignoring), WeakIdKeyDictionary()

        def note(leaf: torch.Tensor) -> None:
            if leaf not in ignored:
                self.leaves[leaf] = reached[leaf] = None
                self._save_gradient(leaf)

        watch_leaves(outputs, note)
        return reached

    def _save_gradient(self, tensor: torch.Tensor) -> None:
        if tensor not in self._gradients:
            self._gradients[tensor] = None if tensor.grad is None else tensor.grad.detach().clone()
