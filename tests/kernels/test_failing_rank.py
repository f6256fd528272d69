"""One rank raises inside a forward or a backward that is a series of collectives. There is no guard to help."""

import contextlib
import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import kernel_matrix as matrix
import samegrad
from samegrad.kernels import contrastive_loss, gradcache_step, sft_step
from samegrad.kernels.data_parallel.step import ReplicatedStep
from samegrad.kernels.sequence import ring, ulysses
from samegrad.workloads.llama import tiny_llama
from samegrad.workloads.mesh import make_mesh
from samegrad.workloads.sft import make_sft_batch, padded_step

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240), pytest.mark.parametrize("size", [4])]


class Trap:
    """Once it is set, the layer raises on `ranks` at its n-th forward or backward."""

    def __init__(self, layer):
        self.set([], 0)
        layer.register_forward_hook(self._after_forward)

    def set(self, ranks, calls):
        self.ranks, self.calls_left = ranks, calls

    def _after_forward(self, _, __, output):
        self._count()
        if output.requires_grad:
            output.register_hook(self._count)

    def _count(self, *_):
        self.calls_left -= 1
        if self.calls_left == -1 and dist.get_rank() in self.ranks:
            raise torch.OutOfMemoryError("This rank has no memory left.")


def assert_fails_everywhere_at_any_call(model, trap, step, expected, ranks, steps):
    """After `steps` good ones, each step either raises on all ranks and changes nothing, or adds the right gradient."""
    outcomes = []
    for calls in itertools.count():
        before = {
            name: each if each is None else each.detach().clone() for name, each in matrix.state_of(model).items()
        }
        trap.set(ranks, calls)
        try:
            step()
        except (torch.OutOfMemoryError, ValueError) as error:  # the second is from a trial
            assert "no memory left" in str(error)
            torch.testing.assert_close(matrix.state_of(model), before, rtol=0, atol=0)
            outcomes.append("raised")
        else:
            outcomes.append("ran")
            steps += 1
        if trap.calls_left >= 0:  # the step has fewer calls
            break
    found = matrix.whole_gradients(model)
    torch.testing.assert_close({name: each / steps for name, each in found.items()}, expected, rtol=1e-9, atol=1e-12)
    return outcomes


def run_without_guard(pool, function, *arguments):
    pool.guard = False
    first, *others = pool.run(function, *arguments)
    assert others == [first] * 3 and first.count("raised") >= 2


@pytest.mark.parametrize("wrapper", ["fsdp2", "hsdp", "fsdp1", "fsdp1_orig_params", "hidden in a function"])
def test_gradcache(sized_pool, wrapper):
    def train(ranks, accumulates):
        torch.manual_seed(0)
        layers, rows = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))).double(), torch.randn(16, 4).double()
        plain, trap = copy.deepcopy(layers), Trap(layers[1])
        vectors = plain(rows)
        nn.functional.cross_entropy(vectors @ vectors.T, torch.arange(16)).backward()
        if wrapper.startswith("fsdp1"):
            for index in (0, 2):
                layers[index] = matrix.wrap(layers[index], wrapper)
        model = matrix.wrap(layers, wrapper.replace("hidden in a function", "fsdp2"), inner=list(layers))
        encoder = (lambda chunk: model(chunk)) if "function" in wrapper else model

        def step():
            gradcache_step(encoder, [rows.chunk(4)[dist.get_rank()]], lambda q: contrastive_loss(q, q, 1.0), 2)

        if accumulates:
            step()
        expected = matrix.whole_gradients(plain)
        return assert_fails_everywhere_at_any_call(model, trap, step, expected, ranks, int(accumulates))

    run_without_guard(sized_pool, train, [1], False)
    run_without_guard(sized_pool, train, [0, 1], True)


@pytest.mark.parametrize("wrapper", ["fsdp1", "fsdp1_orig_params"])
@pytest.mark.parametrize("earlier", [[False], [True, False]])
def test_fsdp1_keeps_the_gradients_that_it_has_not_reduced_yet(sized_pool, wrapper, earlier):
    def train():
        torch.manual_seed(0)
        layers, rows = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))).double(), torch.randn(16, 4).double()
        plain, trap = copy.deepcopy(layers), Trap(layers[1])
        plain(rows).square().mean().backward()
        layers[2] = matrix.wrap(layers[2], wrapper)
        model = matrix.wrap(layers, wrapper)

        def step():
            gradcache_step(model, [rows.chunk(4)[dist.get_rank()]], lambda q: q.square().mean(), 2)

        for reduces in earlier:
            with contextlib.nullcontext() if reduces else model.no_sync():
                step()
        for calls in range(6):  # two chunks, each with two forwards and a backward
            trap.set([1], calls)
            with pytest.raises((torch.OutOfMemoryError, ValueError), match="no memory left"):
                step()
        step()
        expected = {name: (len(earlier) + 1) * each for name, each in matrix.whole_gradients(plain).items()}
        torch.testing.assert_close(matrix.whole_gradients(model), expected, rtol=1e-9, atol=1e-12)

    sized_pool.guard = False
    sized_pool.run(train)


@pytest.mark.parametrize(
    ("wrapper", "sp", "attention", "ranks"),
    [
        ("fsdp2", 1, "ulysses", [3]),
        ("fsdp2", 2, "ulysses", [0]),
        ("hsdp", 2, "ring", [0, 1, 2]),
        ("fsdp1", 4, "ring", [2]),
        ("ddp", 2, "ring", [1]),
        ("plain", 4, "ulysses", [1, 2]),
    ],
)
def test_sft_step(sized_pool, wrapper, sp, attention, ranks):
    def train():
        llama, plain, (group, _) = tiny_llama(), tiny_llama(), dist.new_subgroups(sp)
        batches = [make_sft_batch([5 + 3 * seed, 4], seed) for seed in range(4 // sp)]
        padded_step(plain, batches)
        trap, model = Trap(llama.model.layers[0].mlp), matrix.wrap(llama, wrapper, inner=llama.model.layers)

        def step():
            sft_step(model, [batches[dist.get_rank() // sp]], group, attention=attention)

        expected = matrix.whole_gradients(plain)
        trap.set(ranks, 0)
        with pytest.raises(torch.OutOfMemoryError, match="no memory left"):
            step()  # in its trial
        step()
        return assert_fails_everywhere_at_any_call(model, trap, step, expected, ranks, 1)

    run_without_guard(sized_pool, train)


def test_a_rank_that_skips_the_last_units_is_refused(sized_pool):
    class Early(nn.Sequential):
        def forward(self, rows):
            return self[0](rows) if dist.get_rank() == 2 else super().forward(rows)

    def train():
        torch.manual_seed(0)
        layers = Early(nn.Linear(4, 4), nn.Linear(4, 4))
        with pytest.raises(ValueError, match=r"rank 2.*fewer collectives"):
            gradcache_step(matrix.wrap(layers, "fsdp2", inner=list(layers)), [torch.ones(2, 4)], torch.sum, 2)

    sized_pool.guard = False
    sized_pool.run(train)


@pytest.mark.parametrize(("odd_call", "message"), [(1, "cannot be joined"), (3, "differs in its shape")])
def test_an_output_of_another_shape_on_one_rank_is_refused_on_all(sized_pool, odd_call, message):
    def train():
        def narrow(_, __, output):
            is_odd = next(calls) == odd_call and dist.get_rank() == 1
            return output[:, :2].clone() if is_odd else output

        torch.manual_seed(0)
        layers, rows = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.ones(6, 4)
        calls = itertools.count(odd_call + 1)
        layers.register_forward_hook(narrow)
        model = matrix.wrap(layers, "fsdp2", inner=list(layers))
        gradcache_step(model, [rows], torch.sum, 2)  # this one has the trial
        once, calls = copy.deepcopy(matrix.whole_gradients(model)), itertools.count()
        with pytest.raises(ValueError, match=message):
            gradcache_step(model, [rows], torch.sum, 2)
        gradcache_step(model, [rows], torch.sum, 2)
        torch.testing.assert_close(matrix.whole_gradients(model), {name: 2 * each for name, each in once.items()})

    sized_pool.guard = False
    sized_pool.run(train)


def test_a_subgroup_may_log_on_its_own_and_other_collectives_of_a_hook_are_joined(sized_pool):
    def train():
        def log(*_):
            dist.barrier()
            dist.broadcast(torch.ones(3), src=3)
            if dist.get_rank() >= 1:  # for rank 1, which is no member, that does nothing
                dist.all_reduce(torch.ones(2), group=subgroup)

        torch.manual_seed(0)
        layers, rows = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))).double(), torch.randn(16, 4).double()
        plain, trap, subgroup = copy.deepcopy(layers), Trap(layers[0]), dist.new_group([2, 3])
        plain(rows).square().mean().backward()
        layers[1].register_forward_hook(log)
        model = matrix.wrap(layers, "fsdp2", inner=list(layers))

        def step():
            gradcache_step(model, [rows.chunk(4)[dist.get_rank()]], lambda q: q.square().mean(), 2)

        return assert_fails_everywhere_at_any_call(model, trap, step, matrix.whole_gradients(plain), [1], 0)

    run_without_guard(sized_pool, train)


@pytest.mark.parametrize("attention", ["ulysses", "ring"])
def test_sequence_groups_may_differ_in_size_and_fail_inside_attention(sized_pool, attention):
    def train():
        model, plain, replica = tiny_llama(), tiny_llama(), dist.get_rank() // 3
        group = [dist.new_group(ranks) for ranks in ([0, 1, 2], [3])][replica]
        batches = [make_sft_batch([8, 4], seed) for seed in range(2)]
        padded_step(plain, batches)
        sft_step(model, [batches[replica]], group, attention=attention)
        owner, name = (ring._Ring, "attend") if attention == "ring" else (ulysses, "packed_attention")
        failing = mock.patch.object(owner, name, side_effect=torch.OutOfMemoryError("This rank has no memory left."))
        with failing if dist.get_rank() == 1 else contextlib.nullcontext(), pytest.raises(torch.OutOfMemoryError):
            sft_step(model, [batches[replica]], group, attention=attention)
        sft_step(model, [batches[replica]], group, attention=attention)
        expected = {name: 2 * each for name, each in matrix.whole_gradients(plain).items()}
        torch.testing.assert_close(matrix.whole_gradients(model), expected, rtol=1e-9, atol=1e-12)

    sized_pool.guard = False
    sized_pool.run(train)


def test_under_tensor_parallelism_and_fsdp_the_failed_rank_does_not_wait_for_a_verdict(sized_pool):
    def fail():
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

        mesh = make_mesh(samegrad.current_device(), dp=2, tp=2)
        layer = fully_shard(parallelize_module(nn.Linear(4, 4), mesh["tp"], ColwiseParallel()), mesh=mesh["dp"])
        with pytest.raises(KeyError), ReplicatedStep(mesh.get_group("dp"), [layer]) as step, step.deferring_errors():
            raise KeyError

    sized_pool.run(fail)
