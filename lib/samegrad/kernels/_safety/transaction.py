"""A step that either happens on all ranks, or leaves every rank as it found it."""

from collections.abc import Container, Iterable
from types import TracebackType
from typing import Self

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from samegrad.kernels._common import torch_internals
from samegrad.kernels._common.graph import watch_leaves
from samegrad.kernels._common.random_state import RandomState
from samegrad.kernels._safety.snapshot import GradientSnapshot, ModuleSnapshot


class Transaction:
    """If its `with` block raises, the gradients, the buffers and the random state are put back.

    It does not communicate. Put whatever may raise on only some ranks inside `one_verdict`.
    """

    def __init__(self, modules: Iterable[nn.Module] = (), devices: Iterable[torch.device] = ()) -> None:
        self.state = ModuleSnapshot()
        self.gradients = GradientSnapshot()
        self._random = RandomState(devices)
        self._leaves = WeakIdKeyDictionary()  # a leaf that one forward makes is freed with its graph, and drops out
        self.add(modules)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is not None:
            torch_internals.reshard(self.state.modules)
            self.gradients.restore()
            self.state.restore()
            self._random.restore()

    def add(self, modules: Iterable[nn.Module]) -> None:
        """Take charge of more modules, before they run."""
        for module in modules:
            self.state.add([module])
            unit = torch_internals.fsdp1_unit(module)
            for shard in unit.tensors if unit else (each.shard for each in torch_internals.fsdp2_parameters(module)):
                self.gradients.add(shard)  # no graph reaches it, but FSDP writes its gradient

    def watch(self, outputs: Iterable[torch.Tensor], ignoring: Iterable[torch.Tensor] = ()) -> Container[torch.Tensor]:
        """Call it before each backward from `outputs`. It returns that backward's leaves, and saves their gradients."""
        ignored, reached = set(ignoring), WeakIdKeyDictionary()

        def note(leaf: torch.Tensor) -> None:
            if leaf not in ignored:
                self._leaves[leaf] = reached[leaf] = None
                self.gradients.add(leaf)

        watch_leaves(outputs, note)
        return reached

    @property
    def leaves(self) -> list[torch.Tensor]:
        """The trainable tensors that the watched backwards have reached, in the order found, if they still exist."""
        return list(self._leaves.keys())
