"""The guard must never deadlock or reject a program that runs without it."""

import random
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

from collectives import SETUP, calls_for, skip_if_unsupported
from samegrad import current_device
from samegrad.guard import calls, staging
from support import assert_next_cell_is_right, on_nccl

PROGRAMS = {
    "a peer joins an async collective only after other traffic": """
x, y = ones(2), ones(2) * rank
if rank == 0:
    work = dist.all_reduce(x, async_op=True)
    dist.send(y, 1)
    work.wait()
else:
    if rank == 1:
        dist.recv(y, 0)
    dist.all_reduce(x)
assert x.tolist() == [3, 3] and y[0] == (2 if rank == 2 else 0)
""",
    "async calls on two groups in opposite orders": """
values = {None: ones(1), everyone: ones(1) * 2}
works = [dist.all_reduce(values[g], group=g, async_op=True) for g in list(values)[:: 1 if rank else -1]]
for work in works:
    work.wait()
assert [value.item() for value in values.values()] == [3, 6]
""",
    "tags received out of order": """
if rank == 0:
    for work in [dist.isend(ones(tag), 1, tag=tag) for tag in (1, 2)]:
        work.wait()
if rank == 1:
    assert [dist.recv(ones(tag), 0, tag=tag) for tag in (2, 1)] == [0, 0]
""",
    "a server that answers whoever asks": """
for _ in range(20):
    x = ones(1) * rank
    if rank == 0:
        for _ in range(2):
            source = dist.recv(x)
            assert x.item() == source
            dist.send(x * 2, source)
    else:
        dist.send(x, 0)
        dist.recv(x, 0)
        assert x.item() == 2 * rank
""",
    "an async recv from anyone, posted long before its wait": """
x = ones(1) * rank
work = dist.irecv(x) if rank == 0 else None
dist.barrier()
if rank == 2:
    dist.send(x, 0)
dist.barrier()
if work:
    work.wait()
    assert x.item() == 2
""",
    "polling": """
time.sleep(0.2 * rank)
work = dist.all_reduce(x := ones(1), async_op=True)
while not work.is_completed():
    time.sleep(0.01)
assert x.item() == 3
""",
    "a helper thread sends while the cell waits": """
import threading
if rank == 0:
    (helper := threading.Timer(1, dist.send, (ones(1), 1))).start()
    dist.recv(ones(1), 1)
    helper.join()
if rank == 1:
    dist.recv(x := ones(1), 0)
    dist.send(x, 0)
""",
    "an error from the backend, caught on every rank": """
try:
    dist.all_gather_into_tensor(ones(2), ones(2))
    assert False
except (RuntimeError, ValueError):
    dist.barrier()
""",
    "a group that only its members make": """
if rank != 1:
    dist.all_reduce(x := ones(1), group=(own := dist.new_group([0, 2], use_local_synchronization=True)))
    assert x.item() == 2
    dist.destroy_process_group(own)
""",
    "a broadcast into another shape": """
dist.broadcast(x := ones(6) * 5 if rank == 0 else ones(2, 3), 0)
assert x.sum() == 30
""",
    "inference mode and DTensor": """
from torch.distributed.tensor import Shard, distribute_tensor
with torch.inference_mode():
    dist.all_reduce(x := ones(1))
mesh = dist.device_mesh.init_device_mesh(device.type, (world_size,))
assert distribute_tensor(ones(7, 2), mesh, [Shard(0)]).full_tensor().sum() == 14 and x.item() == 3
""",
}


@pytest.mark.parametrize("guard", [True, False])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_legal_program_runs(pool, name, guard):
    skip_if_unsupported(pool, PROGRAMS[name])
    pool.guard = guard
    pool.execute(SETUP + PROGRAMS[name])
    assert_next_cell_is_right(pool)


def test_works_may_be_waited_for_in_a_later_cell(pool):
    pool.execute(
        "x, y, z = torch.tensor([[1.0], [0.0], [1.0]], device=device)\n"
        "ring = [dist.P2POp(dist.isend, z, (rank + 1) % 3), dist.P2POp(dist.irecv, y, (rank - 1) % 3)]\n"
        "works = [dist.all_reduce(x, async_op=True), *dist.batch_isend_irecv(ring)]"
    )
    assert pool.pull("all([work.wait() for work in works]), x.item(), y.item()") == [(True, 3, 1)] * 3


@pytest.mark.slow
def test_a_slow_rank_is_not_a_hang(pool):
    """Two are slower than every deadline of the guard: one asleep, and one holding the GIL in native code."""
    pool.execute(
        "import time\n"
        "if rank == 1: time.sleep(9)\n"
        "if rank == 2: start = time.time(); sum(range(10**7)); sum(range(int(10**7 * 9 / (time.time() - start))))\n"
        "dist.all_reduce(x := torch.ones(1, device=device))"
    )
    assert pool.pull("x.item()") == [3] * 3


def random_program(seed):
    """Steps in one global order, of which each rank does its own, waiting for async ones whenever it likes."""
    plan, mine = random.Random(seed), random.Random(f"{seed} {dist.get_rank()}")
    rank, size, device = dist.get_rank(), dist.get_world_size(), current_device()
    teams = [sorted(plan.sample(range(size), plan.randint(2, size))) for _ in range(3)]
    groups = [dist.new_group(team) for team in teams]
    works, checks = [], []
    for step in range(40):
        team, group = plan.choice(list(zip(teams, groups)))
        kind, length, (source, target) = plan.choice("rbat"), plan.randint(1, 5), plan.sample(team, 2)
        counts = [[plan.randint(0, 3) for _ in team] for _ in team]
        if rank not in team or (kind == "t" and rank not in (source, target)):
            continue
        value, later = torch.full((length,), float(rank + step), device=device), mine.random() < 0.6
        if kind == "r":
            work, expected = (
                dist.all_reduce(value, group=group, async_op=later),
                [sum(team) + step * len(team)] * length,
            )
        elif kind == "b":
            work, expected = dist.broadcast(value, source, group, async_op=later), [source + step] * length
        elif kind == "a":
            sends, receives = counts[team.index(rank)], [row[team.index(rank)] for row in counts]
            value, sent = value.new_zeros(sum(receives)), value.new_full((sum(sends),), float(rank))
            work = dist.all_to_all_single(value, sent, receives, sends, group, async_op=later)
            expected = [peer for peer, count in zip(team, receives) for _ in range(count)]
        else:
            function = [[dist.recv, dist.irecv], [dist.send, dist.isend]][rank == source][later]
            work, expected = function(value, source + target - rank, group), [source + step] * length
        works += [work] if later else []
        checks.append((value, expected))
        while works and mine.random() < 0.3:
            works.pop(mine.randrange(len(works))).wait()
    for work in works:
        work.wait()
    dist.barrier()
    for team, group in zip(teams, groups):
        if rank in team:
            dist.destroy_process_group(group)
    return [value.tolist() == expected for value, expected in checks]


@pytest.mark.parametrize("size", [2, 4])
def test_random_legal_programs(sized_pool):
    for seed in range(12):
        assert all(map(all, sized_pool.run(random_program, seed))), seed


@pytest.fixture(params=[True, False], ids=["guard", "no guard"])
def gloo_pool(pool, request):
    """Ranks that share a GPU stage through the host. Staging CPU tensors takes the same path."""
    if on_nccl(pool) or pool.pull("device.type")[0] != "cpu":
        pytest.skip("this needs plain gloo on the CPU")
    pool.guard = request.param
    return pool


def test_a_staged_call_that_fails_raises_however_it_is_waited_for(gloo_pool):
    def exercise():
        from unittest import mock

        from samegrad.guard import torch_internals
        from samegrad.pool.worker import process as worker

        def fails(work, wait=torch_internals.wait_in_backend):
            wait(work)
            raise OSError("Connection closed by peer")

        def start(**options):
            return dist.all_to_all_single(torch.zeros(3), torch.ones(3), **options)

        ways = [
            start,
            lambda: start(async_op=True).wait(timedelta(seconds=60)),
            lambda: start(async_op=True).get_future().wait(),
            lambda: funcol.all_to_all_single(torch.ones(3), None, None, dist.group.WORLD).tolist(),
        ]
        worker._worker.hooks.stage("cpu")
        worker._worker.hooks.intercept(True)
        try:
            for way in ways:
                with (
                    mock.patch.object(torch_internals, "wait_in_backend", fails),
                    pytest.raises(Exception, match="peer"),
                ):
                    way()
                way()
            work = start(async_op=True)
            assert work.wait() and work.is_completed()
            if dist.get_rank() == 0:
                with pytest.raises(RuntimeError, match="Timed out"):
                    (work := start(async_op=True)).wait(timedelta(seconds=0.05))
            dist.barrier(everyone := dist.new_group())
            assert (start(async_op=True) if dist.get_rank() else work).wait(timedelta(seconds=60))
            dist.destroy_process_group(everyone)
        finally:
            worker._worker.hooks.stage(None)

    gloo_pool.run(exercise)


def test_staging_gives_what_the_backend_gives(gloo_pool):
    def exercise(staged):
        from samegrad.pool.worker import process as worker

        rank, hooks = dist.get_rank(), worker._worker.hooks
        hooks.stage("cpu" if staged else None)
        hooks.intercept(True)
        try:
            outputs = [torch.zeros(n) for n in (3, 1, 9, 3, 3, 3)]
            data = torch.arange(3.0) + 10 * rank
            works = [
                dist.all_to_all_single(outputs[0], data, async_op=True),
                dist.irecv(outputs[3], (rank - 1) % 3),
                dist.irecv(outputs[4], tag=1),
            ]
            dist.reduce_scatter(outputs[1], list(data.split(1)))
            dist.gather(data, list(outputs[2].split(3)) if rank == 1 else None, 1)
            dist.scatter(outputs[5], [data + i for i in range(3)] if rank == 2 else None, 2)
            dist.send(data, (rank + 1) % 3)
            dist.send(-data, (rank + 1) % 3, tag=1)
            for work in works:
                work.wait()
            dist.all_reduce(outputs[1])
            return [output.tolist() for output in outputs], works[2]._source_rank()
        finally:
            hooks.stage(None)

    plain = gloo_pool.run(exercise, False)
    assert plain[1][0][0] == [1, 11, 21] and plain[1][1] == 0
    assert gloo_pool.run(exercise, True) == plain


def test_every_call_runs_when_all_ranks_make_it(pool):
    available = calls_for(pool).values()
    pool.execute(SETUP + "\n".join(call.format(False) for call in available))
    assert len(pool.trace().events) >= 3 * len(available)


def test_the_guard_knows_every_operator_of_this_torch():
    operators = {name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")}
    unguarded = operators - set(calls.OPERATORS) - {"recv_any_source_", "check_for_nan"}
    assert not unguarded, "torch has new c10d operators: describe them in samegrad/guard/calls.py"
    assert set(calls.OPERATORS) >= staging.NATIVE
