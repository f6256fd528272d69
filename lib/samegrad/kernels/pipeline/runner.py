"""`Pipeline`: the checks around `core.py`, so that a step leaves one process's gradient or changes nothing."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy

from samegrad.kernels._common.exchange import digest, exchange, one_verdict
from samegrad.kernels._common.groups import local, ranks_of
from samegrad.kernels._common.ownership import fingerprints
from samegrad.kernels._common.torch_internals import tell_scaler_without_gradients
from samegrad.kernels._safety.snapshot import Snapshot
from samegrad.kernels.data_parallel.scaling import as_count, share_among
from samegrad.kernels.pipeline.core import PipelineCore, cut
from samegrad.kernels.pipeline.loss import Means, form_of, try_loss
from samegrad.kernels.pipeline.schedules import SCHEDULES, Action, count_stages
from samegrad.kernels.pipeline.torch_internals import LossFunction
from samegrad.kernels.pipeline.trial import (
    LayerTrial,
    check_model,
    layers_of_sequential,
    passes_of,
    sample_rows,
    try_backward,
)
from samegrad.kernels.pipeline.watch import StepWatch
from samegrad.kernels.pipeline.whole_model import Source, StagedModel

_OTHER_ROWS = "The ranks of one pipeline must pass the same inputs and targets, and count. Split the data by 'dp'."


class Pipeline:
    """This rank's stages of a model, run by one of torch's pipeline schedules (GPipe; Huang et al., 2019).

    The stages are copies, so make the optimizer from `parameters()`. Every method but `parameters` and `zero_grad`
    is a collective over all ranks. Each step follows the model's `train()`, `eval()` and `requires_grad_()`.

    Args:
        model: The whole model, unwrapped, with the same weights on every rank.
        mesh: A mesh over all ranks, with dimensions named "dp" and "pp".
        loss_fn: `loss_fn(output, target)` for one microbatch; see `step`. Trainable tensors of its own get their
            gradients on every rank. They are not among `parameters()`.
        microbatches: Into how many equal parts each step's rows are split.
        schedule: One of `Pipeline.schedules`.
        data_parallel: Whether the stages are replicated over "dp" ("ddp") or sharded by FSDP2 ("fsdp").
        mp_policy: FSDP2's mixed precision.
        layers: Modules that, run in order, are the model's forward. By default those of an `nn.Sequential`.
        stages_per_rank: For the schedules that allow a choice.

    Raises:
        TypeError: If the model is not an `nn.Sequential`, and `layers` is not given.
        ValueError: If the arguments do not fit together, or a pipeline would change what the model computes.
    """

    schedules = SCHEDULES

    def __init__(
        self,
        model: nn.Module,
        mesh: DeviceMesh,
        loss_fn: LossFunction,
        *,
        microbatches: int,
        schedule: str = "1F1B",
        data_parallel: Literal["ddp", "fsdp"] = "ddp",
        mp_policy: MixedPrecisionPolicy | None = None,
        layers: Sequence[nn.Module] | None = None,
        stages_per_rank: int | None = None,
    ) -> None:
        with one_verdict(None) as call:
            if sorted(mesh.mesh_dim_names or ()) != ["dp", "pp"]:
                raise ValueError(f"The mesh's dimensions must be named 'dp' and 'pp', not {mesh.mesh_dim_names}.")
            if mesh.size() != dist.get_world_size():
                raise ValueError(f"The mesh has {mesh.size()} ranks, but the world has {dist.get_world_size()}.")
            if data_parallel not in ("ddp", "fsdp"):
                raise ValueError(f"data_parallel must be 'ddp' or 'fsdp', not {data_parallel!r}.")
            if mp_policy is not None and data_parallel != "fsdp":
                raise ValueError("mp_policy is FSDP2's. Pass data_parallel='fsdp' with it.")
            stages = count_stages(schedule, mesh.get_group("pp").size(), stages_per_rank, microbatches)
            self._batch_is_split = microbatches > 1 or mesh.get_group("dp").size() > 1
            is_container = type(model).forward is nn.Module.forward
            own_forward = not is_container and (layers is not None or type(model) is not nn.Sequential)
            layers = layers_of_sequential(model) if layers is None else layers
            check_model(model, layers, stages, self._batch_is_split)
            was_tried = any(passes_of(model, layers))
            # A buffer that `state_dict` leaves out may still be random, as a fixed projection is.
            tensors = dict((*model.named_parameters(), *model.named_buffers()))
            kinds = [(tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in tensors.values()]
            described = [schedule, stages, microbatches, data_parallel, len(layers), kinds, was_tried, own_forward]
            call.alike(
                [*described, mp_policy and (mp_policy.param_dtype, mp_policy.reduce_dtype)],
                "All ranks must make the Pipeline with the same arguments and layers, and freeze the same ones.",
            )
            hashes = fingerprints(tensors.values())
            by_rank = call.share(hashes)
        if differing := [name for name, *on_ranks in zip(tensors, *by_rank) if len(set(on_ranks)) > 1]:
            raise ValueError(f"The ranks have different weights ({differing[0]}). Seed them alike, or load the same.")

        fsdp = (mp_policy or MixedPrecisionPolicy()) if data_parallel == "fsdp" else None
        with one_verdict(None):  # it may be only one stage that cannot be copied or sharded
            self._core = core = PipelineCore(cut(layers, stages), mesh, schedule, microbatches, fsdp)
        self._source = Source(model, layers, core, hashes)
        self.staged_model = StagedModel(model, layers, core, self._source)  # for checkpoints
        self._loss_fn = loss_fn
        self._in_loss: list[torch.Tensor] = []  # its own trainable tensors
        self._tried_loss: list[object] = []  # the form in which it last passed a trial
        self._prepared_for: list[int] | None = None  # each rank's shapes when the core was last prepared
        self._tried_modes: set[tuple[bool, ...]] = set()
        self._trial_options = None if was_tried else (core.device, own_forward, self._batch_is_split, stages)
        self._first_trial = self._trial_options and LayerTrial(model, list(layers), *self._trial_options)

    def parameters(self) -> Iterator[nn.Parameter]:
        """This rank's parameters. Copies of a tied one get equal gradients, so an optimizer keeps them equal."""
        return self._core.parameters()

    def zero_grad(self) -> None:
        """Set the gradients of `parameters()` to None."""
        self._core.own.zero_grad()

    def step(
        self,
        inputs: torch.Tensor,
        targets: torch.Tensor,
        *,
        count: int | torch.Tensor | None = None,
        record: list[Action] | None = None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> torch.Tensor:
        """Add the gradient of the whole batch's loss to `.grad`.

        Args:
            inputs: (rows, ...). All ranks of one pipeline pass the same rows, and other pipelines their own.
            targets: (rows, ...), for `loss_fn`.
            count: Without it, `loss_fn` gives a microbatch's *mean*, which is weighted by what it averages. With it,
                `loss_fn` gives a *sum*, which is divided by the counts of all pipelines together. Pass this pipeline's
                number of target tokens, over all the steps that you accumulate.
            record: A list that receives the forwards and backwards that this rank ran, with their times.
            scaler: Scales the gradient. If it overflows on one rank it does on all, so that all skip the step.

        Returns:
            The whole batch's loss, unscaled, on every rank.

        Raises:
            ValueError: If the rows do not fit, or the model or the loss turns out to do what a pipeline cannot. All
                ranks raise, also when a layer does, and no gradient or buffer changes.
        """
        # 1. Check the call, and learn what the other pipelines have.
        if count is None and not self._batch_is_split:
            count = 1  # the one microbatch's loss is the whole batch's
        core, is_mean = self._core, count is None
        scale = 1.0 if scaler is None else float(scaler.scale(torch.ones((), device=core.device)))
        with one_verdict(None) as call:
            _check_rows(inputs, targets, core.microbatches)
            self._source.follow()
            precision = torch.is_autocast_enabled(core.device.type) and torch.get_autocast_dtype(core.device.type)
            layout = [precision, *((each.shape, each.dtype) for each in (inputs, targets))]
            batch = [layout, as_count(count), fingerprints([inputs, targets]) if core.pp.size() > 1 else []]
            trained = [parameter.requires_grad for parameter in self.parameters()]
            call.alike((is_mean, scale), "Either all ranks or none must pass count=, and their scalers must agree.")
            call.alike(trained, "The replicas of a stage must freeze the same parameters.", among=core.pp.rank())
            call.alike(batch, _OTHER_ROWS, among=ranks_of(core.pp))
            mode = (*trained, *(module.training for module in core.own.modules()))
            shapes, is_new_mode = call.share(digest(layout)), call.share(mode not in self._tried_modes)
            rows, per_row, counts = map(call.share, (len(inputs), targets[0].numel(), as_count(count)))
        prepared_for, self._prepared_for = self._prepared_for, None  # an interrupted schedule is unfit for another step
        if any(is_new_mode):
            self._try_layers(inputs)
        tries_backward = any(is_new_mode) and self._batch_is_split
        if shapes != prepared_for or tries_backward:
            state, size = Snapshot(core.own.modules(), [core.device]), len(inputs) // core.microbatches
            try:
                core.prepare(inputs, functools.partial(try_backward, rows=size) if tries_backward else None)
            finally:  # the stages have run on made-up input, and only the caches for the new shapes may stay
                state.restore(caches=False)

        # 2. Run the step on sums. A mean's count is known only afterwards, so guess that every target counts.
        means = Means(max(*per_row, 1))
        may_try_loss = self._batch_is_split  # at most once in a step
        guess = sum(rows) // core.pp.size() * means.per_row
        weight = scale * (core.dp.size() / guess if is_mean else share_among(counts))

        def as_sum(loss: torch.Tensor, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
            nonlocal may_try_loss
            if may_try_loss and output.requires_grad:
                form = form_of(loss, output, is_mean)
                if form == self._tried_loss or try_loss(self._loss_fn, output, target, targets, is_mean):
                    self._tried_loss, may_try_loss = form, False
            return means.as_sum(loss, target) if is_mean else loss

        with StepWatch(self.staged_model, self._loss_fn, self._in_loss, self._batch_is_split) as watch:
            summed_loss = functools.partial(watch.loss, as_sum)
            loss = core.step(inputs, targets, summed_loss, weight, record, checks=[watch.check, means.check])

            # 3. Correct the guess. The end of the block adds the earlier steps' gradients.
            correction = guess / (means.whole_count or guess)
            watch.share_gradients(weight * correction / core.dp.size())
            for gradient in _local_gradients(self.parameters()) if correction != 1 else ():
                gradient.mul_(correction)
        self._prepared_for, self._first_trial = shapes, None
        self._tried_modes.add(mode)
        if scaler is not None and scaler.is_enabled():
            sizes = [core.grad_norm(), *(each.to_dense().norm() for each in _local_gradients(self._in_loss))]
            overflowed = not all(size.isfinite() for size in sizes)
            tell_scaler_without_gradients(scaler, torch.full((), float(overflowed), device=core.device))
            if overflowed:
                for gradient in _local_gradients([*self.parameters(), *self._in_loss]):
                    gradient.mul_(math.inf)
        return loss * correction / scale

    def _try_layers(self, inputs: torch.Tensor) -> None:
        """In their present mode. If the model has been given up, the first step still has it as it was passed."""
        trial, parts = self._first_trial, self._source.parts()
        if self._trial_options and all(exchange(parts is not None, None)) and parts:  # a trial is a collective
            trial = LayerTrial(parts[0], parts[1:], *self._trial_options)
        if trial:
            trial.check(sample_rows(inputs, self._core.microbatches))

    def clip_grad_norm_(self, max_norm: float) -> torch.Tensor:
        """`torch.nn.utils.clip_grad_norm_` for the whole model: over stages and shards, a tied weight counted once.

        Returns the norm before clipping.
        """
        norm = self._core.grad_norm()
        nn.utils.clip_grads_with_norm_(self.parameters(), max_norm, norm, foreach=False)
        return norm

    def gradients(self) -> dict[str, torch.Tensor]:
        """A copy of every gradient, unsharded, on the CPU, under the whole model's names. Every rank gets all."""
        return self.staged_model.gather(lambda tensor: tensor.grad)

    def weights(self) -> dict[str, torch.Tensor]:
        """Likewise the parameters, and the buffers that `state_dict` saves. A tied weight has only its first name."""
        self._source.release_weights()
        return self.staged_model.gather(lambda tensor: tensor)


def _check_rows(inputs: torch.Tensor, targets: torch.Tensor, microbatches: int) -> None:
    if not isinstance(inputs, torch.Tensor) or not isinstance(targets, torch.Tensor):
        raise TypeError(f"The inputs and the targets must each be one tensor, not {type(inputs)} and {type(targets)}.")
    if len(inputs) != len(targets):
        raise ValueError(f"There are {len(inputs)} rows of inputs, but {len(targets)} of targets.")
    if len(inputs) % microbatches or not len(inputs):
        raise ValueError(f"{len(inputs)} rows do not split into {microbatches} equal microbatches.")
    if inputs.requires_grad or targets.requires_grad:
        raise ValueError(
            "The inputs or targets require a gradient, which a pipeline does not pass back. "
            "Detach them, or make what computes them a layer of the model."
        )
    if not torch.is_grad_enabled():
        raise ValueError("Pipeline.step computes gradients, so it cannot run under torch.no_grad().")


def _local_gradients(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [local(each.grad) for each in tensors if each.grad is not None]
