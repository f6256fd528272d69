"""`ShardedAdamW`: torch's interface and the checks around `core.py`, so that all ranks take one process's step."""

import contextlib
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from samegrad.kernels._common.exchange import one_verdict
from samegrad.kernels._common.groups import Group, rank_in, size_of
from samegrad.kernels._common.ownership import stage_of
from samegrad.kernels._common.torch_internals import ScalesItsOwnGradients, persistent_buffers, tell_scaler, uncompiled
from samegrad.kernels.zero.core import PARTS, Clipping, Settings
from samegrad.kernels.zero.edits import EditWatch, require_harmless
from samegrad.kernels.zero.flat_buffer import Layout, numbers_of
from samegrad.kernels.zero.replicas import Replicas
from samegrad.kernels.zero.state import ShardedState

Parameters = Iterable[torch.Tensor] | Iterable[tuple[str, torch.Tensor]] | Iterable[dict[str, Any]]


class ShardedAdamW(ScalesItsOwnGradients, torch.optim.Optimizer):
    """AdamW over a model that is replicated in `group`, and needs no DDP: `step` averages the gradients.

    Each rank keeps master weights and both moments for one slice of a flat buffer of the trained parameters (ZeRO-1).
    Under tensor parallelism the buffer holds this rank's parts of the DTensors, and in a pipeline its stages.
    Making the optimizer is a collective, and so are all its methods except `zero_grad`.

    Args:
        model: A module. All its parameters, frozen ones too, and its persistent buffers start from the values of the
            group's first rank. Parameters or parameter groups, as torch's AdamW takes them, may stand in its place.
        group: The data-parallel ranks. For a pipeline's parameters, the default is the replicas of this stage.
        params: With a module, the parameters or parameter groups to train. They may include parameters from outside
            the module. By default, they are all of the module's.
        lr, betas, eps, weight_decay: As in torch's AdamW. A parameter group may have its own.

    Attributes:
        steps: The number of steps taken. One that GradScaler skips does not count.
        grad_norm: After `step(max_norm=...)`, the norm of the averaged gradient before it was clipped, as a tensor.
            It is infinite if GradScaler skipped the step.
        state: Each parameter's step, and this rank's part of its moments. Change them alike on all ranks.
        names: Each parameter's name in `layout` and in `gather_state()`.

    Raises:
        ValueError: On all ranks, if they hold different models, or if a trainable parameter is not a replica.
    """

    def __init__(
        self,
        model: nn.Module | Parameters,
        group: Group = None,
        *,
        params: Parameters | None = None,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        if not isinstance(model, nn.Module):
            if params is not None:
                raise TypeError(f"With params=, the first argument must be a module, not a {type(model).__name__}.")
            params = model
            model = nn.Module()
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        with one_verdict(group):
            super().__init__(model.parameters() if params is None else params, defaults)
            given = self._settings().keys()
        self.steps = 0
        self.grad_norm: torch.Tensor | None = None
        self._first_group_is_implied = params is None
        self._replicas, self._edits = Replicas(model, given, group), EditWatch()
        self.group, self.names, self._named = self._replicas.group, self._replicas.names, self._replicas.parameters
        weakref.finalize(self, self._edits.close)
        self._admit(dict(model.named_parameters()) | persistent_buffers(model))
        self._slices = self._new_slices(name for name, parameter in self._named.items() if parameter.requires_grad)
        self._slices.follow(self._slices.flat_weights(self.layout), self.shards["master"])
        self._slices.show(self.state)

    @property
    def shards(self) -> dict[str, torch.Tensor]:
        """This rank's slices of "master", "exp_avg" and "exp_avg_sq"."""
        return self._slices.shards

    @property
    def layout(self) -> Layout:
        """The names and shapes of the parameters that have state, in the order of the flat buffer."""
        return self._slices.buffer.layout

    # Parameters

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in torch. If the optimizer was made from a module alone, the module's parameters move to the new group."""
        if not hasattr(self, "_slices"):  # torch's constructor is adding the first groups
            return super().add_param_group(param_group)
        first = self.param_groups[0]
        with contextlib.ExitStack() as undo:
            undo.callback(setattr, self, "param_groups", list(self.param_groups))
            undo.callback(first.update, params=first["params"])
            with one_verdict(self.group):
                given = param_group["params"]
                added = [given] if isinstance(given, torch.Tensor) else list(given)
                moving = set(added if self._first_group_is_implied else ())
                first["params"] = [parameter for parameter in first["params"] if parameter not in moving]
                super().add_param_group(param_group | {"params": added})
                self._settings()
            self._admit({})
            undo.pop_all()

    def _admit(self, also_broadcast: Mapping[str, torch.Tensor]) -> None:
        """Take on the parameters that are new. They get their state later."""
        for parameter in self._replicas.admit(self.param_groups, also_broadcast).values():
            if size_of(self.group) > 1 and stage_of(parameter) is None:  # a pipeline's gradients are averaged already
                self._edits.watch(parameter)

    def _new_slices(self, names: Iterable[str]) -> ShardedState:
        """State, all zeros, for these parameters in this order. Checkpoints use this too."""
        parameters = {name: self._named[name] for name in names}
        for name, parameter in parameters.items():
            self._replicas.require(name, parameter)
        return ShardedState(parameters, self.group)

    def _make_room_for(self, names: Iterable[str]) -> None:
        """Cut the buffer anew if a parameter has its first gradient, or if the model was resized, moved or cast."""
        old, held = self._slices, {name: numbers_of(self._named[name]) for name in (*self.layout, *names)}
        is_placed = any(each.device == old.device for each in held.values()) or not held
        is_precise = old.dtype == torch.float64 or all(each.dtype != torch.float64 for each in held.values())
        if is_placed and is_precise and all(each.shape == self.layout.get(name) for name, each in held.items()):
            return
        with one_verdict(self.group):
            for name, each in held.items():  # one that has moments may gain or lose rows, and nothing else
                if old.steps[name] and (shape := tuple(each.shape))[1:] != self.layout[name][1:]:
                    raise ValueError(
                        f"{name} now has shape {shape}, which its moments do not fit. Make a new optimizer."
                    )
            new = self._new_slices(held)
        new.carry_over(old)
        new.show(self.state)
        self._slices = new

    # The step

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._edits.forget(is_zero_grad=True)
        super().zero_grad(set_to_none)

    @uncompiled
    def step(self, closure: Callable[[], Any] | None = None, *, max_norm: float | None = None) -> Any:
        """Average the gradients over the ranks, and update the weights. Each `.grad` stays this rank's own.

        A gradient that only some ranks have counts as zero on the others. A parameter for which no rank has one is
        left alone. Under a GradScaler, all ranks skip the step and lower their scale if any of them overflowed.

        Args:
            closure: As in torch. The step returns its result.
            max_norm: Clips the averaged gradient to this L2 norm, and sets `grad_norm`. `math.inf` only measures.

        Raises:
            ValueError: On all ranks and before anything changes, if each rank's own gradient was clipped, or if the
                ranks disagree on the settings or on a weight that was changed by hand.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            with torch.no_grad():
                settings, overflowed = self._agree_on_step(max_norm)
        except Exception:
            # GradScaler removes these only after a step that returns, and would multiply the next scale by this one.
            vars(self).pop("grad_scale", None)
            vars(self).pop("found_inf", None)
            raise
        self._edits.forget()
        if hasattr(self, "found_inf"):
            tell_scaler(self, overflowed)
        if overflowed:
            self.grad_norm = None if max_norm is None else torch.full((), math.inf, device=self._slices.device)
            return loss

        clipping = None if max_norm is None else Clipping(max_norm, self._replicas.across, self._replicas.uncounted)
        loss_scale = getattr(self, "grad_scale", None)
        self.grad_norm = self._slices.step(settings, clipping, 1.0 if loss_scale is None else float(loss_scale))
        self._replicas.note_equal(settings)
        self._slices.show_steps()
        self.steps += bool(settings)
        return loss

    def _agree_on_step(self, max_norm: float | None) -> tuple[dict[str, Settings], bool]:
        """Make all the checks. Returns the settings of each parameter to update, and whether any rank overflowed."""
        call = None if max_norm is None else float(max_norm), hasattr(self, "found_inf")
        overflows = {bool(getattr(self, "found_inf", False))}  # each verdict sends it as it is by then, and adds to it
        with contextlib.ExitStack() as whole_model:
            for group in self._replicas.across:
                part = whole_model.enter_context(one_verdict(group))
                part.alike(call, "All parts of the model must step with the same max_norm, and a scaler or none.")
                part.judge(overflows, lambda found: overflows.update(*found))
            with one_verdict(self.group) as verdict:
                if max_norm is not None and not max_norm >= 0:
                    raise ValueError(f"max_norm must be at least 0, not {max_norm!r}.")
                by_parameter = self._settings()
                if by_parameter.keys() - self.names.keys():
                    raise ValueError("A parameter was put into param_groups by hand. Use add_param_group().")
                settings = {self.names[parameter]: each for parameter, each in by_parameter.items()}
                verdict.alike(
                    (settings, call),
                    "The ranks must step with the same parameter groups, learning rates and other settings, and the "
                    "same max_norm. Does a scheduler follow each rank's own loss, or step on only some ranks?",
                )
                verdict.alike(self._slices.take_over(self.state), "All ranks must reset the same parameters' state.")
                verdict.judge(overflows, lambda found: overflows.update(*found))
                self._edits.compare_drops(verdict)
                has_gradient = verdict.share([parameter.grad is not None for parameter in by_parameter])
                was_changed = verdict.share(list(map(self._replicas.was_changed, settings)))
                edits = verdict.share(self._edits.findings(by_parameter))
            used = {name: settings[name] for name, *on_ranks in zip(settings, *has_gradient) if any(on_ranks)}
            if not any(overflows):
                require_harmless(dict(zip(settings, by_parameter)), edits, self.group)
                self._replicas.require_equal([name for name, *on_ranks in zip(settings, *was_changed) if any(on_ranks)])
                self._make_room_for(used)
        return used, any(overflows)

    def _settings(self) -> dict[torch.Tensor, Settings]:
        """Raises a ValueError for settings that are not valid."""
        found: dict[torch.Tensor, Settings] = {}
        for group in self.param_groups:
            numbers = [float(each) for each in (group["lr"], *group["betas"], group["eps"], group["weight_decay"])]
            if not all(each >= 0 for each in numbers) or max(group["betas"]) >= 1:
                raise ValueError("lr, eps and weight_decay must be at least 0, and betas from 0 to below 1.")
            if group.get("amsgrad"):
                raise ValueError("ShardedAdamW does not support amsgrad.")
            lr, beta1, beta2, eps, decay = numbers
            found |= dict.fromkeys(group["params"], Settings(lr, beta1, beta2, eps, decay, bool(group.get("maximize"))))
        return found

    # The whole state

    def gather_state(self, *, sliced: bool = True) -> dict[str, Any] | None:
        """On the group's first rank, `{"step": n, "master" | "exp_avg" | "exp_avg_sq": {name: CPU tensor}}`.

        If some parameters were unused or frozen for a while, "missed" gives the number of steps that each sat out.
        The other ranks get None. `sliced=False` uses a plain gather, which needs room for a whole vector on the first
        rank's device.
        """
        slices, shards, missed = self._export()
        state: dict[str, Any] = {"step": self.steps} | {part: slices.gather(shards[part], sliced) for part in PARTS}
        state |= {"missed": missed} if missed else {}
        return state if slices.rank == 0 else None

    def scatter_state(self, state: Mapping[str, Any] | None, *, sliced: bool = True) -> None:
        """Load what `gather_state` gave, which the group's first rank passes. The model's weights follow the master's.

        Raises a ValueError on all ranks, and changes nothing, if the names or shapes do not fit.
        """
        with one_verdict(self.group) as call:
            summaries: list[Any] = call.share(self._summarise(state) if rank_in(self.group) == 0 else None)
        steps, steps_by_name = summaries[0]
        shapes = [(name, numbers_of(self._named[name]).shape) for name in steps_by_name]
        slices = self._slices if shapes == list(self.layout.items()) else self._new_slices(steps_by_name)
        slices.scatter(state or {}, sliced)
        self._install(slices, steps, steps_by_name)

    def _summarise(self, state: Mapping[str, Any] | None) -> tuple[int, dict[str, int]]:
        """Check a gathered state, and return its count of steps, and each parameter's."""
        if state is None or {"step", *PARTS} - set(state):
            raise ValueError(f"The group's first rank must pass a state with step, {', '.join(PARTS)}.")
        names = list(dict.fromkeys([*self.layout, *state["master"]]))
        wanted = {name: tuple(numbers_of(self._named[name]).shape) for name in names if name in self._named}
        for part in PARTS:
            shapes = {name: tuple(tensor.shape) for name, tensor in state[part].items()}
            for name in [*wanted, *shapes]:
                if shapes.get(name) != wanted.get(name):
                    raise ValueError(f"{part} of {name} is {shapes.get(name)}, but the model's {wanted.get(name)}.")
        return int(state["step"]), {name: int(state["step"]) - state.get("missed", {}).get(name, 0) for name in names}

    def _export(self) -> tuple[ShardedState, dict[str, torch.Tensor], dict[str, int]]:
        """The slices, their shards as they are now, and the steps that parameters missed. Checkpoints use this too.

        The master weights follow the model's in a copy, since averaged weights may have been swapped in for a moment.
        """
        self._slices.take_over(self.state)
        self._make_room_for([])
        slices, master = self._slices, self.shards["master"].clone()
        slices.follow(slices.flat_weights(self.layout), master)
        missed = {name: self.steps - slices.steps[name] for name in self.layout if slices.steps[name] != self.steps}
        return slices, slices.shards | {"master": master}, missed

    def _install(self, slices: ShardedState, steps: int, steps_by_name: dict[str, int]) -> None:
        """Replace the whole state, and give the model the master weights. Checkpoints use this too."""
        self._slices, self.steps, slices.steps = slices, steps, Counter(steps_by_name)
        slices.show(self.state)
        slices.publish()
        self._replicas.note_equal(self.layout)

    def state_dict(self) -> dict[str, Any]:
        raise NotImplementedError("One rank has only a slice. Use gather_state() or save_checkpoint().")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        raise NotImplementedError("One rank has only a slice. Use scatter_state() or load_checkpoint().")
