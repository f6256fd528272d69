"""Can this model be a pipeline? Some of that shows at once, and the rest in a trial on a few rows."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from samegrad.kernels._common.graph import (
    OF_EVERY_MODULE,
    has_reentrant_checkpoint,
    leaves_of,
    nodes_behind,
    stored_tensors,
)
from samegrad.kernels._common.ownership import EXPERT_MARK, Owners, communicates
from samegrad.kernels._common.torch_internals import BatchNorm, pytree
from samegrad.kernels._safety.closeness import tolerance_behind
from samegrad.kernels._safety.snapshot import Snapshot
from samegrad.kernels._safety.trial import Outcome, Trial, gradients_of, gradients_set_aside, mode_of, remembered
from samegrad.kernels.pipeline.core import split_evenly
from samegrad.kernels.pipeline.torch_internals import StageModule, has_backward_hooks, is_custom

_TINY = 2.0**-50  # its square still fits in float32
_BETWEEN = "Its forward or a hook does something between or around them. Move that work into the layers."
_SIDE_CHANNEL = (
    "A layer reads something that an earlier stage has left, such as a mask in a global variable, or has state that a "
    "trial cannot replay. Only one tensor travels between stages, so put all that later layers need into it."
)
_MIXES = (
    "A row's output or gradient depends on the other rows of its batch, so microbatches would change the result. Look "
    "for statistics over the batch, a layer that expects the sequence first (batch_first=False), or a random generator "
    "that is not an attribute of its layer."
)


def layers_of_sequential(model: nn.Module) -> list[nn.Module]:
    """The layers of an nn.Sequential whose forward, with its hooks, does nothing but call them in order."""
    name = type(model).__name__
    if not isinstance(model, nn.Sequential):
        raise TypeError(f"Pipeline needs an nn.Sequential, but got a {name}. For other models, pass layers=.")
    try:
        hollow = copy.deepcopy(model, {id(layer): _StandIn() for layer in model})
        only_calls_layers = hollow((None,)) == (None, *hollow)
    except Exception:  # it computed with what a layer returned
        only_calls_layers = False
    if not only_calls_layers:
        raise ValueError(
            f"This {name} has a forward or hooks of its own, which do more than call its layers in order, and a "
            "pipeline would skip that. Move that work into layers, and pass them as layers=."
        )
    return list(model)


class _StandIn(nn.Module):
    def forward(self, calls: tuple[object, ...]) -> tuple[object, ...]:
        """In place of a tensor, the stand-ins pass on the list of those that have been called."""
        return (*calls, self)


def check_model(model: nn.Module, layers: Sequence[nn.Module], stages: int, batch_is_split: bool) -> None:
    """Raise a ValueError if the model is not its layers, is wrapped, or has BatchNorm or hooks that would be lost."""
    if stages > len(layers):
        raise ValueError(f"Cannot make {stages} stages from {len(layers)} layers. Use fewer ranks or stages a rank.")
    placed = {parameter for layer in layers for parameter in layer.parameters()}
    if foreign := placed - set(model.parameters()):
        raise ValueError(f"The layers have {len(foreign)} parameters that are not the model's.")
    owners = Owners(model, accept_experts=True)
    for name, parameter in model.named_parameters():
        ownership = owners.of(parameter, name)
        if ownership.manager != "nobody":
            advice = "Build the experts with mesh=None" if hasattr(parameter, EXPERT_MARK) else "Pass the plain model"
            raise ValueError(
                f"{name} is already spread over ranks ({ownership.manager}). {advice}, and choose data_parallel=."
            )
        if parameter.requires_grad and parameter not in placed:
            raise ValueError(f"No layer holds the trainable parameter {name}.")
        if has_backward_hooks(parameter):
            raise ValueError(
                f"{name} has a gradient hook, which its copy in a stage would lose. "
                "Change the gradients of pipeline.parameters() after each step instead."
            )
    in_layers = {module for layer in layers for module in layer.modules()}
    for name, module in model.named_modules():
        label = name or "The model"
        if module not in in_layers and has_backward_hooks(module):
            raise ValueError(
                f"{label} has a backward hook, but a pipeline calls only its layers. Put it on one of them."
            )
        is_batch_norm = module in in_layers and isinstance(module, BatchNorm)
        if batch_is_split and is_batch_norm and (module.training or module.running_mean is None):
            raise ValueError(
                f"{label} is a {type(module).__name__} that takes its statistics from the batch. BatchNorm would see "
                "one microbatch at a time, so the gradient would not be the whole batch's. Put it in eval mode, with "
                "running statistics, or use LayerNorm or GroupNorm."
            )
        if batch_is_split and isinstance(module, nn.Embedding) and (module.scale_grad_by_freq or module.max_norm):
            raise ValueError(f"{label} has scale_grad_by_freq or max_norm, which need the whole batch's tokens.")


class _Result(NamedTuple):
    output: torch.Tensor
    trained: set[torch.Tensor] | None  # the parameters that a backward would reach, if that can be seen


class _Interleaved(nn.ModuleList):
    """As in a pipeline, each stage goes on to other rows before the next stage gets its output."""

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        others, device = rows.flip(0), rows.device
        for stage in list(self)[:-1]:
            rows, state = stage(rows), Snapshot(stage.modules(), [device])
            others = stage(others)
            state.restore()
        return self[-1](rows)


class LayerTrial:
    """Runs the model on `device`, wherever its weights are, with the mode and the attributes that it has now.

    The stages are copies, so a term that a layer leaves for `loss_fn` would not get there. The trial's own does, by an
    attribute, a list or a global variable. Its graph leads to the model's parameters, which the step then refuses.
    """

    def __init__(
        self,
        model: nn.Module,
        layers: list[nn.Module],
        device: torch.device,
        own_forward: bool,
        independent_rows: bool,
        stages: int = 1,
    ) -> None:
        self._model, self._chain = model, nn.Sequential(*layers)
        self._stages = _Interleaved(nn.Sequential(*each) for each in split_evenly(layers, stages))
        self._own_forward, self._independent_rows, self._device = own_forward, independent_rows, device
        self._attributes = {
            module: {name: copy.copy(each) if name in OF_EVERY_MODULE else each for name, each in vars(module).items()}
            for module in (*model.modules(), *self._chain.modules())
        }
        self.graphs: weakref.WeakSet[object] = weakref.WeakSet()  # for each run whose graph is still alive, its hook

    def check(self, samples: Sequence[torch.Tensor], together: bool = True) -> None:
        """Raise a ValueError unless the layers pass on the first of the samples that they can run on.

        With `together` it is a collective. A layer may be one too, so no rank skips a forward for what it has seen.
        """
        with contextlib.ExitStack() as patches:
            for module, attributes in self._attributes.items():
                patches.enter_context(mock.patch.dict(vars(module), attributes, clear=True))
            self._judge(samples, together)
            places = [place for tensor, place in stored_tensors(self._attributes).items() if tensor.grad_fn is not None]
            stored = {(module, name): vars(module)[name] for module, name in places}
        for (module, name), value in stored.items():  # an auxiliary loss replaces its default, but no cached weight
            if value is not (default := vars(module).get(name)) and not getattr(default, "ndim", 0):
                vars(module)[name] = pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, value)

    def _judge(self, samples: Sequence[torch.Tensor], together: bool) -> None:
        # Last, activations are kept, for a forward that takes a derivative itself.
        for rows, keeps_activations in [*((each, False) for each in samples), (samples[0], True)]:
            with Trial(self._attributes, [self._device]) as trial:
                trial.wake_weights()
                self._try(trial, rows.to(self._device), keeps_activations)
            outcome, cause = trial.verdict(None) if together else trial.finding
            if outcome == Outcome.SAME:
                return
            if outcome == Outcome.DIFFERENT:
                raise ValueError(cause)
        raise ValueError(
            f"The layers, or the model's own forward, could not be tried on the inputs ({cause}). If only the layers "
            "take these inputs, pass nn.ModuleDict(model.named_children()) as the model."
        )

    def _try(self, trial: Trial, rows: torch.Tensor, keeps_activations: bool) -> None:
        run = functools.partial(trial.run, self._run, keeps_activations)
        chained = run(self._chain, rows)
        if self._own_forward and (own := run(self._model, rows)) and chained:
            other = f"The layers, run in order, %s than {type(self._model).__name__}'s own forward. {_BETWEEN}"
            trial.expect_close(chained.output, own.output, trial.tolerance.same_shapes, other % "give another output")
            if None not in (own.trained, chained.trained) and own.trained != chained.trained:
                trial.report(Outcome.DIFFERENT, other % "train other parameters")
        if len(self._stages) > 1 and (interleaved := run(self._stages, rows)) and chained:
            trial.expect_close(interleaved.output, chained.output, trial.tolerance.same_shapes, _SIDE_CHANNEL)
        # Random numbers are the same only for the same shape. Then each row runs among copies of itself.
        copies = len(rows) if trial.is_random or len(rows) > 2 else 1
        for index in (0, len(rows) - 1) if self._independent_rows else ():
            if (alone := run(self._chain, rows[[index] * copies])) and chained:
                axis = axis_of_rows(chained.output, len(rows), alone.output)
                found = alone.output.chunk(copies, axis)[index % copies]
                expected = chained.output.chunk(len(rows), axis)[index]
                trial.expect_close(found, expected, trial.tolerance.other_shapes, _MIXES)

    def _run(self, keeps_activations: bool, module: nn.Module, rows: torch.Tensor) -> _Result:
        parameters = set(module.parameters())
        dtypes = {parameter.dtype for parameter in parameters if parameter.is_floating_point()}
        if rows.is_floating_point() and dtypes and rows.dtype not in dtypes:
            rows = rows.to(min(dtypes, key=str))  # as autocast or FSDP2's mixed precision would
        elsewhere = [each for each in (*parameters, *module.buffers()) if each.device != self._device]
        self.graphs.add(keep_nothing := lambda _: None)
        forgetting = torch.autograd.graph.saved_tensors_hooks(keep_nothing, lambda nothing: nothing)
        with gradients_set_aside(module.modules()):  # outside `_MovedOnUse`, which would show it copies
            with (
                torch.enable_grad(),  # the graph shows which parameters it reaches, and needs no activations for that
                contextlib.nullcontext() if keeps_activations else forgetting,
                _MovedOnUse(elsewhere, self._device) if elsewhere else contextlib.nullcontext(),
            ):
                result = module(rows.clone())
            if any(each.grad is not None for each in parameters):
                raise RuntimeError("a forward calls backward(), which would run for each microbatch")
        tensors = [each for each in pytree.tree_leaves(getattr(result, "logits", result)) if torch.is_tensor(each)]
        if not tensors:
            raise TypeError(f"it gives a {type(result).__name__}, and no tensor")
        trained = None if has_reentrant_checkpoint(tensors[0]) else set(leaves_of(tensors[0])) & parameters
        return _Result(torch.atleast_1d(tensors[0].detach()), trained)


def try_backward(stage: StageModule, hidden: torch.Tensor, rows: int) -> torch.Tensor:
    """The stage's output for a microbatch of `rows` rows, or a ValueError if its backward does more than pass on.

    It holds the activations of one microbatch in one stage, as the step itself will. Hooks see its made-up gradients,
    so those that must run are of a usual size or tiny, but not zero.
    """
    if hidden.requires_grad:  # a later stage's made-up zeros could hide a term, and FSDP2 must not see this backward
        hidden = torch.rand_like(hidden).requires_grad_()
    modules = list(nn.ModuleList(stage).modules())
    start = Snapshot(modules, [hidden.device])

    def largest_gradient(output: torch.Tensor, size: float) -> float:
        """As a multiple of the upstream gradient's `size`. The scalars show a term even while its weight is zero."""
        found: list[torch.Tensor] = []
        for node in filter(is_custom, nodes_behind([output])):
            node.register_hook(lambda sent, _: found.extend(each for each in sent if getattr(each, "ndim", 1) == 0))
        found += gradients_of([output], [torch.randn_like(output) * size], modules).values()
        peaks = [float(each.to_dense().abs().nan_to_num(0, 0).max()) for each in found if each.numel()]
        return max(peaks, default=0) / size

    if not (output := stage.run(hidden)).requires_grad:
        return output
    usual = largest_gradient(output, 1 / max(output.numel(), 1))
    start.restore()
    if largest_gradient(stage.run(hidden), _TINY) > 1000 * usual:  # a true backward is linear, so these are equal
        raise ValueError(
            "A layer adds a term of its own in its backward, as DeepSeek's AddAuxiliaryLoss does, or normalises the "
            "gradient. That would happen for each microbatch, and not be weighted like the loss. Turn it off, or let "
            "the layers pass the term on as a part of their output."
        )
    has_rows_first = all(each.shape[:1] == (rows,) and each.shape[1:2] != (rows,) for each in (hidden, output))
    if has_rows_first and rows > 1 and not communicates(modules):
        upstream, leaked = torch.rand_like(output) / max(output.numel(), 1) ** 0.5, False
        upstream[rows // 2 :] = 0  # these rows must get no gradient, beyond rounding
        with contextlib.suppress(Exception):  # a stage need not be differentiable in its input, nor a hook take zeros
            again = stage.run(leaf := hidden.detach().requires_grad_())
            gradient = gradients_of([again], [upstream], modules)[leaf].double()
            leaked = gradient[rows // 2 :].norm() > tolerance_behind([again]).same_shapes * gradient.norm()
        if leaked:
            raise ValueError(_MIXES)
    return output


def passes_of(model: nn.Module, layers: Sequence[nn.Module]) -> list[bool]:
    """Layers that have passed a trial against the model, as it is now, need no other on the user's long rows."""
    return remembered(model, *map(weakref.ref, [*layers, *model.modules()]), mode_of(model.modules()))


def sample_rows(inputs: torch.Tensor, microbatches: int) -> list[torch.Tensor]:
    """Two rows that differ, and for layers that need one, a whole microbatch."""
    differing = (inputs != inputs[:1]).reshape(len(inputs), -1).any(dim=1).nonzero()
    other = inputs[differing[0]] if len(differing) else inputs[:1].roll(1)
    rest = inputs[1 : len(inputs) // microbatches - 1]
    return [torch.cat([inputs[:1], other]), torch.cat([inputs[:1], rest, other])]


def axis_of_rows(output: torch.Tensor, rows: int, for_fewer_rows: torch.Tensor | None = None) -> int:
    """Usually 0, but the last layer may put the sequence first."""
    fewer = (output if for_fewer_rows is None else for_fewer_rows).shape
    shrunk = [axis for axis, (size, other) in enumerate(zip(output.shape, fewer)) if size != other]
    return [*shrunk, *(axis for axis, size in enumerate(output.shape) if size % rows == 0), 0][0]


class _MovedOnUse(TorchFunctionMode):
    """Copies each of `tensors` to `device` for one operation at a time. The whole model may not fit there."""

    def __init__(self, tensors: list[torch.Tensor], device: torch.device) -> None:
        super().__init__()
        self._ids, self._device = set(map(id, tensors)), device

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        moved = pytree.tree_map(lambda each: each.to(self._device) if id(each) in self._ids else each, (args, kwargs))
        return func(*moved[0], **moved[1] or {})
