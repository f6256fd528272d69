"""The stages are copies, but scripts go on changing the model that they passed. Each change is passed on or refused."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import nn

from samegrad.kernels._common.ownership import fingerprints
from samegrad.kernels._common.torch_internals import version_of
from samegrad.kernels.pipeline.core import PipelineCore, cut


@dataclass
class _Switch:
    """A module's `training`, or the `requires_grad` of its `parameter`, which a script may replace meanwhile."""

    module: Callable[[], nn.Module | None]
    parameter: str | None
    copy: object
    value: bool

    def follow(self) -> bool:
        """Whether it has changed."""
        owner = getattr(self.module(), self.parameter, None) if self.parameter else self.module()
        attribute, before = "requires_grad" if self.parameter else "training", self.value
        self.value = getattr(owner, attribute, before)
        if self.value != before:
            setattr(self.copy, attribute, self.value)
        return self.value != before


class Source:
    """It holds the model weakly, since that may be too large to keep."""

    def __init__(self, model: nn.Module, layers: Sequence[nn.Module], core: PipelineCore) -> None:
        self._parts = [weakref.ref(each) for each in (model, *layers)]
        weights = dict(model.named_parameters())
        self._start = dict(zip(weights, zip(map(version_of, weights.values()), fingerprints(weights.values()))))
        self._switches: list[_Switch] = []
        stages = cut(layers, len(core.ranks))
        for index, own in core.stages.items():
            for module, copy in zip(stages[index].modules(), own.modules()):
                self._switches.append(_Switch(weakref.ref(module), None, copy, module.training))
                for name, each in copy.named_parameters(recurse=False):
                    self._switches.append(_Switch(weakref.ref(module), name, each, each.requires_grad))

    def parts(self) -> list[nn.Module] | None:
        """The model and then its layers, if they still exist and have weights."""
        parts = [part for each in self._parts if (part := each()) is not None]
        is_whole = len(parts) == len(self._parts) and not any(each.is_meta for each in parts[0].parameters())
        return parts if is_whole else None

    def release_weights(self) -> None:
        """From now on the model's weights are free for other uses, such as holding the stages' for an evaluation."""
        self._start = {}

    def follow(self) -> bool:
        """Call it before each step. Returns whether a module's mode has changed.

        A model that is now wholly frozen serves another purpose, such as a reference's, and is not followed. A weight
        that has a gradient is being trained by itself.
        """
        weights = {} if (model := self._parts[0]()) is None else dict(model.named_parameters())
        for name in weights.keys() & self._start.keys():
            (version, values), weight = self._start[name], weights[name]
            is_written = version_of(weight) != version and weight.grad is None and not weight.is_meta
            if is_written and fingerprints([weight]) != [values]:
                raise ValueError(
                    f"{name} was changed after the Pipeline had copied it into a stage. Load or initialise the "
                    "model's weights first, or use load_checkpoint."
                )
        self.release_weights()
        switches = self._switches if any(each.requires_grad for each in weights.values()) else []
        return None in [switch.parameter for switch in switches if switch.follow()]
