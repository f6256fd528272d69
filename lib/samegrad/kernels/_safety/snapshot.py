"""What a forward may change, saved so that the change can be noticed and undone."""

import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from samegrad.kernels._common import torch_internals
from samegrad.kernels._common.blocks import as_bytes
from samegrad.kernels._common.groups import local
from samegrad.kernels._common.random_state import RandomState

GeneratorStates = dict[Any, Any]

_GENERATORS = {torch.Generator, np.random.RandomState, np.random.Generator, random.Random}
_LARGEST_COUNTER = 1 << 16  # elements; larger buffers of integers or bytes are masks or quantised weights


class SavedBuffer:
    """One buffer as it was."""

    def __init__(self, module: nn.Module, name: str, tensor: torch.Tensor) -> None:
        self.module, self.name, self.tensor = module, name, tensor
        self._values = local(tensor.detach()).clone() if _may_be_written(local(tensor)) else None
        self._version = torch_internals.version_of(tensor)
        # A replaced buffer comes back with the module's numbers, such as the length of the cache that it holds.
        self._numbers = {key: value for key, value in vars(module).items() if type(value) in (int, float)}

    def __str__(self) -> str:
        return f"{type(self.module).__name__}.{self.name}"

    @property
    def is_persistent(self) -> bool:
        """Whether `state_dict` holds it. Other buffers are usually caches."""
        return self.name in torch_internals.persistent_buffers(self.module)

    @property
    def present(self) -> torch.Tensor | None:
        return getattr(self.module, self.name, None)

    def was_touched(self) -> bool:
        """Whether it was replaced or written to. A write through `.data` does not show."""
        return self.present is not self.tensor or torch_internals.version_of(self.tensor) != self._version

    def has_changed(self) -> bool:
        """Whether its bits differ now, in its present dtype: FSDP1's mixed precision casts it in the first forward."""
        if (now := self.present) is None or self._values is None:
            return self.was_touched()
        return not torch.equal(as_bytes(local(now.detach())), as_bytes(self._values.to(now.device, now.dtype)))

    def restore(self) -> None:
        if self.present is not self.tensor:
            setattr(self.module, self.name, self.tensor)
            vars(self.module).update(self._numbers)
        if self._values is not None:
            target = local(self.tensor.data)  # through `.data`, so that graphs which hold the buffer stay valid
            if target.shape == self._values.shape:
                target.copy_(self._values)
            else:
                self.tensor.data = self._values.clone()


class Snapshot:
    """The global random state, and some modules' buffers and generators. Submodules must be listed too."""

    def __init__(self, modules: Iterable[nn.Module] = (), devices: Iterable[torch.device] = ()) -> None:
        self.random_state = RandomState(devices)
        self.modules: dict[nn.Module, None] = {}  # an ordered set
        self.generators: GeneratorStates = {}
        self._buffers: list[SavedBuffer] = []
        self.add(modules)

    def add(self, modules: Iterable[nn.Module]) -> None:
        """Save these modules too, unless they have been saved already."""
        for module in modules:
            if module not in self.modules:
                self.modules[module] = None
                held = [each for each in vars(module).values() if type(each) in _GENERATORS]
                self.generators = states_of(getattr(each, "bit_generator", each) for each in held) | self.generators
                buffers = module.named_buffers(recurse=False)
                self._buffers += [SavedBuffer(module, *pair) for pair in buffers if not nn.parameter.is_lazy(pair[1])]

    def changed(self, *, only_touched: bool = False) -> list[SavedBuffer]:
        """The buffers whose bits differ now. Each comparison waits for the device, so `only_touched` is quicker."""
        return [each for each in self._buffers if (not only_touched or each.was_touched()) and each.has_changed()]

    def restore(self, *, caches: bool = True, random_state: bool = True) -> None:
        """Put everything back. The `caches` are the buffers that `state_dict` leaves out."""
        if random_state:
            self.random_state.restore()
        rewind(self.generators)
        for buffer in self._buffers:
            if caches or buffer.is_persistent:
                buffer.restore()


def _may_be_written(buffer: torch.Tensor) -> bool:
    if type(buffer) is not torch.Tensor or buffer.layout != torch.strided or buffer.is_meta or buffer.is_inference():
        return False
    if any(stride == 0 and size > 1 for size, stride in zip(buffer.shape, buffer.stride())):  # expanded
        return False
    return (buffer.is_floating_point() and buffer.element_size() > 1) or buffer.numel() <= _LARGEST_COUNTER


def states_of(generators: Iterable[Any]) -> GeneratorStates:
    """As pickle would save them."""
    return {generator: generator.__reduce__()[2] for generator in generators}


def rewind(states: GeneratorStates) -> None:
    for generator, state in states.items():
        generator.__setstate__(state)
