"""The stages' tensors under the whole model's names, which is how users, checkpoints and other kernels know them."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from samegrad.kernels._common.blocks import as_bytes
from samegrad.kernels._common.exchange import exchange
from samegrad.kernels._common.groups import ranks_of
from samegrad.kernels._common.ownership import StageMark, stage_groups, stage_marks, stage_of
from samegrad.kernels._common.torch_internals import persistent_buffers
from samegrad.kernels.pipeline.core import PipelineCore, cut, place, split_evenly
from samegrad.kernels.pipeline.source import Source
from samegrad.kernels.weights.shards import gather


class StagedModel:
    """Knows where each of the model's tensors has its copies, and marks this rank's for the other kernels."""

    def __init__(self, model: nn.Module, layers: Sequence[nn.Module], core: PipelineCore) -> None:
        self.core = core
        keys, named = defaultdict(list), dict(model.named_parameters()) | persistent_buffers(model)
        for key, source in _state_sources(model):
            keys[id(source)].append(key)
        # `state_dict` leaves out the names of wrappers such as that of activation checkpointing.
        named = {name if name in keys[id(each)] else [*keys[id(each)], name][0]: each for name, each in named.items()}
        names = {tensor: name for name, tensor in reversed(named.items())}
        self.originals = weakref.WeakValueDictionary(named)  # the whole model may be too large to keep
        self.source = Source(model, layers, core)
        self._layers = [[names[parameter] for parameter in layer.parameters()] for layer in layers]
        self.kinds = {name: (tensor.shape, tensor.requires_grad) for name, tensor in named.items()}
        self._templates = {name: torch.empty_like(tensor, device="meta") for name, tensor in named.items()}

        # For each name, and for each key of the model's `state_dict`: by stage, what it is called there.
        self._places: dict[str, dict[int, str]] = defaultdict(dict)
        self._keys: dict[str, dict[int, str]] = defaultdict(dict)
        for index, stage in enumerate(cut(layers, len(core.ranks))):
            for path, tensor in (*stage.named_parameters(), *stage.named_buffers()):
                if tensor in names:
                    self._places[names[tensor]][index] = path
            for path, source in _state_sources(stage):
                for key in keys[id(source)]:
                    self._keys[key][index] = path
        self.keys = self._keys.keys()  # those that any stage holds

        replicas = frozenset(ranks_of(core.dp))
        for name, places in self._places.items():
            for index in places.keys() & core.stages.keys():
                mark = StageMark(name, replicas, index == min(places), weakref.ref(self))
                stage_marks[attrgetter(places[index])(core.stages[index])] = mark
        for stage in core.stages.values():
            stage_groups.update(dict.fromkeys(stage.modules(), weakref.ref(core.dp)))

    def stands_for(self, tensors: Iterable[object]) -> list[bool]:
        """For each of these, whether it is a stage's parameter, or a tensor of which a stage has a copy."""
        copied = {id(tensor) for name, tensor in self.originals.items() if name in self._places}
        return [id(each) in copied or (isinstance(each, torch.Tensor) and bool(stage_of(each))) for each in tensors]

    def owner_of(self, key: str) -> nn.Module | None:
        """This rank's copy of the module that has this key."""
        own = [(self.core.stages[index], path) for index, path in self._keys[key].items() if index in self.core.stages]
        return next((stage.get_submodule(path.rpartition(".")[0]) for stage, path in own), None)

    def own_tensors(self) -> dict[str, torch.Tensor]:
        """The parameters and buffers of which this rank has the first copy."""
        first, stages = {name: min(places.items()) for name, places in self._places.items()}, self.core.stages
        return {name: attrgetter(path)(stages[index]) for name, (index, path) in first.items() if index in stages}

    def gather(self, own: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Unsharded copies, on the CPU, of what all ranks of the pipeline pass. It is a collective."""
        gathered, core = {}, self.core
        present = zip(*exchange([name in own for name in self._templates], core.pp))
        for (name, template), on_ranks in zip(self._templates.items(), present):
            if any(on_ranks):
                tensor = torch.empty(template.shape, dtype=template.dtype, device=core.device)
                if name in own:
                    tensor.copy_(gather(own[name]).to_dense())
                dist.broadcast(as_bytes(tensor), group=core.pp, group_src=on_ranks.index(True))
                gathered[name] = tensor.cpu()
        return gathered

    def state_dict(self, *, later_copies: bool = True) -> dict[str, Any]:
        """This rank's part of the whole model's `state_dict`."""
        states = {index: stage.state_dict() for index, stage in self.core.stages.items()}
        return {
            key: states[index][path]
            for key, places in self._keys.items()
            for index, path in reversed(places.items())
            if index in states and (later_copies or index == min(places))
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for index, stage in self.core.stages.items():
            values = {places[index]: state[key] for key, places in self._keys.items() if index in places}
            stage.load_state_dict(values, strict=False)  # a module that a stage uses twice is listed once

    def possible_orders(self) -> list[list[str]]:
        """The names of this rank's `parameters()`, in order, under each way to deal the layers to as many ranks."""
        size, rank, orders = self.core.pp.size(), self.core.pp.rank(), []
        counts = range(size, len(self._layers) + 1, size)
        for count, v_shaped in [(count, False) for count in counts] + [(2 * size, True)] * (2 * size in counts):
            stages = zip(split_evenly(self._layers, count), place(count, size, v_shaped))
            orders.append([name for stage, on in stages if on == rank for name in dict.fromkeys(chain(*stage))])
        return orders


def _state_sources(module: nn.Module) -> Iterator[tuple[str, object]]:
    """Each key of `state_dict` with its tensor, or for extra state with its module."""
    for key, value in module.state_dict(keep_vars=True).items():
        owner, _, attribute = key.rpartition(".")
        yield key, module.get_submodule(owner) if attribute == "_extra_state" else value
