"""The model that the user passed, and its copies in the stages.

Users, checkpoints and other kernels know the stages' tensors by the whole model's names. And scripts go on changing
that model, so each change is passed on to the copies or refused.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from samegrad.kernels._common.blocks import as_bytes
from samegrad.kernels._common.exchange import exchange
from samegrad.kernels._common.groups import ranks_of
from samegrad.kernels._common.ownership import StageMark, fingerprints, stage_groups, stage_marks, stage_of
from samegrad.kernels._common.torch_internals import persistent_buffers, version_of
from samegrad.kernels.pipeline.core import PipelineCore, cut, locate, place, split_evenly
from samegrad.kernels.weights.shards import gather


class Source:
    """It holds the model weakly, since that may be too large to keep. `hashes` begins with those of its parameters."""

    def __init__(self, model: nn.Module, layers: Sequence[nn.Module], core: PipelineCore, hashes: list[int]) -> None:
        self._model, self._layers = weakref.ref(model), [weakref.ref(layer) for layer in layers]
        weights, stages = model.named_parameters(), cut(layers, len(core.ranks))
        self._unchanged = {name: (version_of(weight), values) for (name, weight), values in zip(weights, hashes)}
        pairs = [zip(stage.modules(), stages[index].modules()) for index, stage in core.stages.items()]
        self._source_of = weakref.WeakValueDictionary(chain(*pairs))
        self._followed = self._switches()

    def parts(self) -> list[nn.Module] | None:
        """The model and then its layers, if they still exist, have weights, and are being followed."""
        parts = [part for each in (self._model, *self._layers) if (part := each()) is not None]
        weights = list(parts[0].parameters()) if len(parts) == 1 + len(self._layers) else []
        is_usable = any(each.requires_grad for each in weights) and not any(each.is_meta for each in weights)
        return parts if is_usable else None

    def follow(self) -> None:
        """Call it before each step. It passes on the switches that have changed, and refuses weights that have.

        A model that is now wholly frozen serves another purpose, such as a reference's, and is not followed. A weight
        that has a gradient is being trained by itself.
        """
        weights = {} if (model := self._model()) is None else dict(model.named_parameters())
        for name in weights.keys() & self._unchanged.keys():
            (version, values), weight = self._unchanged[name], weights[name]
            is_written = version_of(weight) != version and weight.grad is None and not weight.is_meta
            if is_written and fingerprints([weight]) != [values]:
                raise ValueError(
                    f"{name} was changed after the Pipeline had copied it into a stage. Load or initialise the "
                    "model's weights first, or use load_checkpoint."
                )
        self.release_weights()
        if any(each.requires_grad for each in weights.values()):
            before, self._followed = self._followed, self._switches()
            for (copy, name), value in self._followed.items() - before.items():
                if name == "training":
                    copy.training = value
                elif isinstance(parameter := getattr(copy, name, None), nn.Parameter):
                    parameter.requires_grad = value

    def _switches(self) -> dict[tuple[nn.Module, str], bool]:
        """For each module of a stage, its source's `training`, and by name the `requires_grad` of each parameter."""
        switches = {}
        for copy, source in self._source_of.items():
            switches[copy, "training"] = source.training
            switches |= {(copy, name): each.requires_grad for name, each in source.named_parameters(recurse=False)}
        return switches

    def release_weights(self) -> None:
        """From now on the model's weights are free for other uses, such as holding the stages' for an evaluation."""
        self._unchanged = {}


class StagedModel:
    """Knows where each of the model's tensors has its copies, and marks this rank's for the other kernels."""

    def __init__(self, model: nn.Module, layers: Sequence[nn.Module], core: PipelineCore, source: Source) -> None:
        self.core, self.source = core, source
        stages, sources = cut(layers, len(core.ranks)), dict(_state_sources(model))
        # A tensor goes by its first key in `state_dict`, which leaves out wrappers such as that of checkpointing.
        first_keys = {id(each): key for key, each in reversed(sources.items())}
        names: dict[torch.Tensor, str] = {}
        for name, tensor in (*model.named_parameters(), *persistent_buffers(model).items()):
            names.setdefault(tensor, first_keys.get(id(tensor), name))
        self.originals = weakref.WeakValueDictionary({name: tensor for tensor, name in names.items()})
        self.kinds = {name: (tensor.shape, tensor.requires_grad) for tensor, name in names.items()}
        self._names_by_layer = [[names[parameter] for parameter in layer.parameters()] for layer in layers]
        self._places = locate(self.originals, [(*each.named_parameters(), *each.named_buffers()) for each in stages])
        self._keys = locate(sources, map(_state_sources, stages))
        self.keys = self._keys.keys()  # those of `state_dict` that any stage holds

        stage_groups.update(dict.fromkeys(core.own.modules(), weakref.ref(core.dp)))
        for name, tensor, is_first in self._own_tensors():
            stage_marks[tensor] = StageMark(name, frozenset(ranks_of(core.dp)), is_first, weakref.ref(self))

    def stands_for(self, tensors: Iterable[object]) -> list[bool]:
        """For each of these, whether it is a stage's parameter, or a tensor of which a stage has a copy."""
        copied = {id(tensor) for name, tensor in self.originals.items() if name in self._places}
        return [id(each) in copied or (isinstance(each, torch.Tensor) and bool(stage_of(each))) for each in tensors]

    def _own_tensors(self) -> Iterator[tuple[str, torch.Tensor, bool]]:
        """This rank's parameters and buffers, each with its name and whether it is the first copy."""
        for name, paths in self._places.items():
            for index in paths.keys() & self.core.stages.keys():
                yield name, attrgetter(paths[index])(self.core.stages[index]), index == min(paths)

    def gather(self, part: Callable[[torch.Tensor], torch.Tensor | None]) -> dict[str, torch.Tensor]:
        """That `part` of each tensor that has one, unsharded and on the CPU. It is a collective."""
        core, gathered = self.core, {}
        own = {name: part(tensor) for name, tensor, is_first in self._own_tensors() if is_first}
        held = exchange({name: (each.shape, each.dtype) for name, each in own.items() if each is not None}, core.pp)
        senders = {name: rank for rank, names in enumerate(held) for name in names}
        for name in (name for name in self._places if name in senders):
            shape, dtype = held[senders[name]][name]
            tensor = torch.empty(shape, dtype=dtype, device=core.device)
            if name in own:
                tensor.copy_(gather(own[name]).to_dense())
            dist.broadcast(as_bytes(tensor), group=core.pp, group_src=senders[name])
            gathered[name] = tensor.cpu()
        return gathered

    def owner_of(self, key: str) -> nn.Module | None:
        """This rank's copy of the module that has this key."""
        own = [(self.core.stages[index], path) for index, path in self._keys[key].items() if index in self.core.stages]
        return next((stage.get_submodule(path.rpartition(".")[0]) for stage, path in own), None)

    def state_dict(self, *, later_copies: bool = True) -> dict[str, Any]:
        """This rank's part of the whole model's `state_dict`."""
        states = {index: stage.state_dict() for index, stage in self.core.stages.items()}
        return {
            key: states[index][path]
            for key, paths in self._keys.items()
            for index, path in reversed(paths.items())
            if index in states and (later_copies or index == min(paths))
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for index, stage in self.core.stages.items():
            values = {paths[index]: state[key] for key, paths in self._keys.items() if index in paths}
            stage.load_state_dict(values, strict=False)  # a module that a stage uses twice is listed once

    def possible_orders(self) -> list[list[str]]:
        """The names of this rank's `parameters()`, in order, under each way to deal the layers to as many ranks."""
        size, rank, orders = self.core.pp.size(), self.core.pp.rank(), []
        counts = range(size, len(self._names_by_layer) + 1, size)
        for count, v_shaped in [(count, False) for count in counts] + [(2 * size, True)] * (2 * size in counts):
            stages = zip(split_evenly(self._names_by_layer, count), place(count, size, v_shaped))
            orders.append([name for stage, on in stages if on == rank for name in dict.fromkeys(chain(*stage))])
        return orders


def _state_sources(module: nn.Module) -> Iterator[tuple[str, object]]:
    """Each key of `state_dict` with its tensor, or for extra state with its module."""
    for key, value in module.state_dict(keep_vars=True).items():
        owner, _, attribute = key.rpartition(".")
        yield key, module.get_submodule(owner) if attribute == "_extra_state" else value
