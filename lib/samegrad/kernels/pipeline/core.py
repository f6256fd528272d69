"""Pipeline parallelism (GPipe; Huang et al., 2019), with data parallelism across the pipelines.

            pp ──▶
    dp    stage 0 ⇄ stage 1 ⇄ stage 2      activations go right, and their gradients come back
    │        │         │         │         the replicas of a stage average its gradients
    ▼     stage 0 ⇄ stage 1 ⇄ stage 2

torch's schedules decide the order of the forwards and backwards. This file does the rest of what it takes to get one
process's gradient. It trusts its arguments, which `runner.py` checks.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining.schedules import get_schedule_class

from samegrad.kernels._common.autocast import without_weight_cache
from samegrad.kernels._common.exchange import Verdict, one_verdict
from samegrad.kernels._common.graph import copy_module
from samegrad.kernels._common.groups import local, ranks_of
from samegrad.kernels.data_parallel.core import total_norm
from samegrad.kernels.data_parallel.overlap import Average
from samegrad.kernels.pipeline.schedules import ONE_STAGE, V_SHAPED, Action
from samegrad.kernels.pipeline.torch_internals import LossFunction, Stage, StageModule, StageTrial, Step

Layer = TypeVar("Layer")


def split_evenly(layers: Sequence[Layer], stages: int) -> list[list[Layer]]:
    """The first stages take the spare layers, since the last also has the head and the loss."""
    size, spare = divmod(len(layers), stages)
    sizes = [size + 1] * spare + [size] * (stages - spare)
    return [list(layers)[start:stop] for start, stop in pairwise([0, *accumulate(sizes)])]


def cut(layers: Sequence[nn.Module], stages: int) -> list[StageModule]:
    return [StageModule(*own) for own in split_evenly(layers, stages)]


def place(stages: int, ranks: int, v_shaped: bool) -> list[int]:
    """Each stage's pipeline rank. For 4 stages on 2 ranks that is 0, 1, 0, 1, or in a V 0, 1, 1, 0."""
    return [min(index, stages - 1 - index) if v_shaped else index % ranks for index in range(stages)]


def locate(named: Mapping[str, object], stages: Iterable[Iterable[tuple[str, object]]]) -> dict[str, dict[int, str]]:
    """For each of the named objects that any stage lists: by stage, what it is called there."""
    paths: dict[int, dict[int, str]] = defaultdict(dict)
    for index, contents in enumerate(stages):
        for path, each in contents:
            paths[id(each)][index] = path
    return {name: paths[id(each)] for name, each in named.items() if id(each) in paths}


class PipelineCore:
    """This rank's copies of its stages. With `fsdp`, each is sharded over its replicas."""

    def __init__(
        self,
        stages: Sequence[StageModule],
        mesh: DeviceMesh,
        schedule: str,
        microbatches: int,
        fsdp: MixedPrecisionPolicy | None = None,
    ) -> None:
        self.dp, self.pp = mesh.get_group("dp"), mesh.get_group("pp")
        self.device = torch.empty(0, device=mesh.device_type).device
        self.microbatches, self._name, self._is_sharded = microbatches, schedule, fsdp is not None
        self.ranks = place(len(stages), self.pp.size(), schedule in V_SHAPED)
        own = [index for index, rank in enumerate(self.ranks) if rank == self.pp.rank()]
        # Each stage is copied apart. Even on one rank, two must not share a tied weight, as each is reduced on its own.
        self.stages = {index: copy_module(stages[index]).to(self.device) for index in own}
        self.own = nn.ModuleList(self.stages.values())
        if fsdp is not None:
            for stage in self.own:  # one unit each: the weights stay gathered for all microbatches anyway
                fully_shard(stage, mesh=mesh["dp"], mp_policy=fsdp)
        places = locate(dict(nn.ModuleList(stages).named_parameters()), [each.named_parameters() for each in stages])
        self._ties = [  # for each tied weight, the stages that have it, and this rank's copies by stage
            (list(paths), {index: self.stages[index].get_parameter(paths[index]) for index in own if index in paths})
            for paths in places.values()
            if len(paths) > 1
        ]
        self.parameters = self.own.parameters
        self._step = Step()

    @without_weight_cache()
    def prepare(self, inputs: torch.Tensor, trial: StageTrial | None = None) -> None:
        """Build the schedule for inputs of this shape. A receiver must know a message's shape before it arrives."""
        first = self._on_device(inputs).chunk(self.microbatches)[0]
        examples = [first]  # of what enters each stage, and of what leaves the last
        for index, rank in enumerate(self.ranks):
            with one_verdict(None) as call:  # each stage in turn runs on made-up input
                output = None
                if index in self.stages:
                    hidden = first if index == 0 else torch.zeros_like(examples[-1], device=self.device)
                    hidden.requires_grad_(index > 0 and hidden.is_floating_point())
                    output = self._example_output(self.stages[index], hidden, trial)
                outputs: list[Any] = call.share(output)
            examples.append(outputs[ranks_of(self.pp)[rank]])
        own = [Stage(stage, index, examples, self._step, self.pp, self.dp) for index, stage in self.stages.items()]
        # torch 2.10's GPipe wants a microbatch for each stage. With one stage a rank, LoopedBFS is GPipe too.
        name = "LoopedBFS" if self._name == "GPipe" and self.microbatches < len(self.ranks) else self._name
        self._schedule = get_schedule_class(name.replace("ZBV", "ZBVZeroBubble"))(
            own[0] if name in ONE_STAGE else own, self.microbatches, loss_fn=self._step.loss, scale_grads=False
        )

    def _on_device(self, inputs: torch.Tensor) -> torch.Tensor:
        """A dense copy. torch 2.10 refuses the strides of a slice such as `tokens[:, :-1]`."""
        return inputs.to(self.device, copy=True, memory_format=torch.contiguous_format)

    @staticmethod
    def _example_output(stage: StageModule, hidden: torch.Tensor, trial: StageTrial | None) -> torch.Tensor:
        output = stage(hidden, trial)
        if isinstance(stage, FSDPModule):
            stage.reshard()
        if isinstance(output, Exception):
            raise output
        return torch.empty(output.shape, dtype=output.dtype, device="meta")

    @without_weight_cache()
    def step(
        self,
        inputs: torch.Tensor,
        targets: torch.Tensor,
        loss_fn: LossFunction,
        weight: float,
        record: list[Action] | None = None,
        checks: Sequence[Callable[[Verdict], None]] = (),
    ) -> torch.Tensor:
        """Set each `.grad`, which must be None, to the gradient of the whole batch's loss, and return that loss.

        It is the mean over the pipelines of `weight` times the sum of their microbatches' losses. If `loss_fn` gives a
        mean and all microbatches are alike, `weight` is 1 / microbatches. `checks` may add to the step's one verdict.
        """
        # 1. Run the schedule. Only the first stage needs the inputs, and only the last the targets. Unless FSDP2 does
        # it, a stage's replicas average during its last backward. DistributedDataParallel would wait in vain for a
        # parameter that the last microbatch does not use, and for all under a zero-bubble schedule, which sets `.grad`.
        self._step.begin(lambda output, target: loss_fn(output, target) * weight, record)
        for index, stage in self.stages.items():
            replicated = [each for each in stage.parameters() if each.requires_grad and not self._is_sharded]
            self._step.averages[index] = Average(replicated, self.dp)
        arguments = [self._on_device(inputs)] if 0 in self.stages else []
        target = targets.to(self.device) if len(self.ranks) - 1 in self.stages else None
        losses: list[torch.Tensor] = []
        self._schedule.step(*arguments, target=target, losses=losses, return_outputs=False)
        losses = [loss.detach() for loss in losses]  # which frees their graphs
        for average in self._step.averages.values():
            average.send_rest()
            average.wait()
            average.commit()
        failure, passed_back = self._step.end()

        # 2. Tell all ranks the loss. A stage that failed has gone on with zeros, so that nobody waits for it.
        with one_verdict(None) as verdict:
            if failure is not None:
                raise failure
            own_losses = verdict.share(float(sum(loss.sum().double() for loss in losses)))
            passed = verdict.share(passed_back)
            used = [verdict.share([at for at, each in own.items() if each.grad is not None]) for _, own in self._ties]
            for check in checks:
                check(verdict)
        first_reached = max(set(range(len(self.ranks))).difference(*passed))
        for index, stage in self.stages.items():
            if index < first_reached:  # a later stage detaches its input, so these zeros are no gradient
                stage.zero_grad()

        # 3. Each copy of a tied weight has only its own stage's term of the gradient. Give each the sum.
        for (indices, own), used_by_rank in zip(self._ties, used):
            if own and any(index >= first_reached for index in chain(*used_by_rank)):
                self._sum_gradients(list(own.values()), sorted({self.ranks[index] for index in indices}))
        return torch.tensor(sum(own_losses) / self.dp.size(), dtype=torch.float64, device=self.device)

    def _sum_gradients(self, copies: list[nn.Parameter], ranks: list[int]) -> None:
        """All `ranks` add the terms in the same order, so that the copies stay equal bit for bit."""
        for each in copies:
            each.grad = torch.zeros_like(each) if each.grad is None else each.grad.to_dense()
        gradients = [local(each.grad) for each in copies]
        own_term = sum(gradients[1:], gradients[0]).contiguous()
        terms = {rank: own_term if rank == self.pp.rank() else torch.empty_like(own_term) for rank in ranks}
        transfers = [
            dist.P2POp(operation, tensor, group=self.pp, group_peer=rank)
            for rank, term in terms.items()
            if term is not own_term and term.numel()
            for operation, tensor in ((dist.isend, own_term), (dist.irecv, term))
        ]
        for work in dist.batch_isend_irecv(transfers) if transfers else ():
            work.wait()
        total = sum(terms.values(), torch.zeros_like(own_term))
        for gradient in gradients:
            gradient.copy_(total)

    def grad_norm(self) -> torch.Tensor:
        """Over all stages and shards. A number has a copy in each replica, and in each stage that it is tied to."""
        ties = {each: len(indices) for indices, own in self._ties for each in own.values()}
        replicas = 1 if self._is_sharded else self.dp.size()
        copies = {each: replicas * ties.get(each, 1) for each in self.parameters()}
        return total_norm(copies, self.device)
