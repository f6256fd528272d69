"""What a run trains, under the names that a checkpoint gives it: the plain model's, however it is wrapped or cut."""

import copy
from typing import TYPE_CHECKING, TypeAlias

import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from samegrad.kernels._common.ownership import stage_of
from samegrad.kernels._common.torch_internals import FSDP1, is_a, modules_of, plain_key
from samegrad.kernels.checkpoint.stored import State, Stored

if TYPE_CHECKING:
    from samegrad.kernels.pipeline.runner import Pipeline

Model: TypeAlias = "nn.Module | Pipeline"


class Trained:
    """A model, a pipeline's stages in place of its layers, and the parameters that the optimizer trains beside them.

    Without `by_stage_names`, a stage's parameters count as any others, and so are known only by their position.
    """

    def __init__(self, model: Model, optimizer: torch.optim.Optimizer, by_stage_names: bool = True) -> None:
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"Expected one optimizer, not a {type(optimizer).__name__}. Give each a folder of its own.")
        if hasattr(optimizer, "consolidate_state_dict"):
            raise TypeError("ZeroRedundancyOptimizer is not supported. Use consolidate_state_dict() or ShardedAdamW.")
        self.module, self.optimizer = model if isinstance(model, nn.Module) else nn.Module(), optimizer
        self.optimized = [parameter for settings in optimizer.param_groups for parameter in settings["params"]]
        marks = {each: stage for each in (*model.parameters(), *self.optimized) if (stage := stage_of(each))}
        pipelines = {stage.model() for stage in marks.values()} | {getattr(model, "staged_model", None)} - {None}
        if len(pipelines) > 1 or None in pipelines:
            raise ValueError("The parameters must be those of one pipeline, which still exists.")
        self.staged = pipelines.pop() if pipelines and by_stage_names else None

        # This makes FSDP2 put its shards back, so it comes before any look at the parameters.
        self._unstaged: State = get_model_state_dict(model) if isinstance(model, nn.Module) else {}
        self._modules = dict(modules_of(self.module))
        self.has_fsdp1 = any(is_a(module, FSDP1) for module in self.module.modules())
        self.names: dict[torch.Tensor, str] = {}
        for prefix, module in self._modules.items():
            for name, parameter in module.named_parameters(recurse=False):
                self.names.setdefault(parameter, prefix + name)
        if self.staged is not None:
            self.names |= {parameter: stage.name for parameter, stage in marks.items()}
            values = self.module.state_dict(keep_vars=True)
            for key, is_staged in zip(values, self.staged.stands_for(values.values())):
                if is_staged or key in self.staged.keys:
                    self._unstaged.pop(key, None)
        self.outside = [parameter for parameter in self.optimized if parameter not in self.names]
        # A weight that is tied across stages is stored once.
        self.later_copies = {each for each, stage in marks.items() if self.staged and not stage.is_first_copy}

    def state(self, *, later_copies: bool = True) -> State:
        """This rank's part of "model" and "outside". It shares the parameters' memory."""
        model = copy.copy(self._unstaged)  # with the modules' versions, which are an attribute
        model.update(self.staged.state_dict(later_copies=later_copies) if self.staged else {})
        return {"model": model, "outside": {str(index): each.detach() for index, each in enumerate(self.outside)}}

    def take(self, stored: Stored) -> State:
        """Read the stored `state`, and check that it fits."""
        state: State = self.state() | ({} if stored.saved_ranks else {"outside": {}})  # the first layout has none
        # On another number of ranks, all get the first rank's buffers, as under DDP. Each stage checks its own keys.
        elsewhere = {f"model.{name}" for name in self.staged.keys - state["model"].keys()} if self.staged else ()
        for key in [key for each in stored.rank_files for key in each["own"] if stored.is_resized]:
            is_list_of_names = key.startswith("optimizer.param_groups.") and key.endswith(".params")
            if not is_list_of_names and key not in elsewhere and self._owner_of_buffer(key) is None:
                raise stored.misfit(f"each rank had its own {key}, so it needs {stored.saved_ranks} ranks again")
        for section, values in state.items():
            for name, here in values.items():
                if isinstance(here, dict) and not here and name not in stored.tree.get(section, ()):
                    continue  # empty extra state leaves no key
                key, there = f"{section}.{name}", stored.take(stored.find(section, name), here)
                shape = list(there.shape) if torch.is_tensor(there) else None
                if torch.is_tensor(here) and shape != list(here.shape) and not self._is_resizable(key, there):
                    raise stored.misfit(f"{key} has shape {shape} there, and {list(here.shape)} here")
                values[name] = there
        return state

    def load(self, state: State) -> None:
        if self.staged is not None:
            self.staged.load_state_dict(state["model"])
        if self.has_fsdp1:
            set_model_state_dict(self.module, state["model"])
        else:  # that function misses the second name of a module inside a wrapper
            values = self.module.state_dict()  # it has the modules' versions, which a new dictionary would lack
            names = {key: plain_key(self.module, key) for key in values}
            values.clear()
            values.update({key: state["model"][name] for key, name in names.items() if name in self._unstaged})
            self.module.load_state_dict(values, strict=False)
        with torch.no_grad():
            for parameter, value in zip(self.outside, state["outside"].values()):
                parameter.copy_(value)

    def _is_resizable(self, key: str, value: object) -> bool:
        """Whether a buffer's module resizes it when it loads, as those of quantization-aware training do."""
        owner, attribute = self._owner_of_buffer(key), key.rpartition(".")[2]
        if owner is None or not torch.is_tensor(value):
            return False
        try:
            if attribute != "_extra_state":  # this has no fixed shape
                copy.deepcopy(owner).load_state_dict({attribute: value}, strict=False)
        except RuntimeError:
            return False
        return True

    def _owner_of_buffer(self, key: str) -> nn.Module | None:
        """This rank's module that has the key. None for a parameter, and for anything outside the model."""
        section, _, name = key.partition(".")
        prefix, dot, attribute = name.rpartition(".")
        staged = self.staged
        owner = staged.owner_of(name) if staged and name in staged.keys else self._modules.get(prefix + dot)
        return owner if section == "model" and not isinstance(getattr(owner, attribute, None), nn.Parameter) else None
