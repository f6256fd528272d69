"""Each way to break a cell: what the user is told, what is kept, and that the next cell is right."""

import os
import signal
import threading

import pytest
import torch

import samegrad
from collectives import CALLS, MODEL, SETUP, skip_if_unsupported
from support import alive, assert_next_cell_is_right, eventually, on_nccl


@pytest.fixture
def pool(pool):
    if not pool.pull("'step_error' in globals()")[0]:
        pool.execute(SETUP + MODEL)
    pool.execute("kept = rank")
    return pool


def fail(pool, source, error=samegrad.CollectiveError, restarted=False, **options):
    skip_if_unsupported(pool, source)
    with pytest.raises(error) as caught:
        pool.execute(source, **options)
    assert pool.pull("globals().get('kept')") == ([None] * 3 if restarted else [0, 1, 2]), caught.value
    assert ("variables are gone" if restarted else "variables are kept") in str(caught.value)
    assert_next_cell_is_right(pool)
    return caught.value


def interrupt_when(pool, condition):
    def watch():
        eventually(lambda: condition(pool.status()))
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=watch).start()


@pytest.mark.parametrize(
    "statement", ["raise ValueError('boom')", "sys.exit('boom')", "raise KeyboardInterrupt('boom')"]
)
def test_one_rank_raises_while_the_others_wait(pool, statement):
    source = f"x = ones(1) * 100\nif rank == 1:\n    {statement}\ndist.all_reduce(x)\nprint('never')"
    error = fail(pool, source, samegrad.WorkerError)
    assert str(error).startswith("rank 1 raised")
    assert "line 3" in str(error) and statement in str(error)
    assert "lib/samegrad" not in str(error)
    assert (error.ranks, error.restarted) == ([1], False)
    assert pool.pull("x.item()") == [100] * 3


def test_a_stop_waits_for_an_import_to_finish(pool, tmp_path):
    library = tmp_path / "site-packages"
    library.mkdir()
    (library / "slow_library.py").write_text("import builtins, time\ntime.sleep(1.5)\nbuiltins.imported_whole = True")
    source = f"sys.path.append({str(library)!r})\nassert rank\nimport slow_library\ntime.sleep(600)"
    fail(pool, source, samegrad.WorkerError)
    assert pool.pull("imported_whole", ranks=[1, 2]) == [True, True]


def test_a_rank_that_only_computes_is_stopped_when_a_peer_fails(pool):
    error = fail(
        pool, "assert rank\nwhile True:\n    try: time.sleep(600)\n    except Exception: pass", samegrad.WorkerError
    )
    assert "Released ranks 1 and 2 while still running" in str(error)


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_any_collective_can_be_skipped(pool, name, asynchronous):
    call = CALLS[name].format(asynchronous)
    for skipper in (0, 1):
        error = fail(pool, f"if rank != {skipper}:\n    work = {call}")
        assert error.ranks == [skipper]
        assert f"line 2:\n    work = {call}" in str(error)
        pool.execute(CALLS[name].format(False))


@pytest.mark.skipif(not hasattr(torch.distributed, "gather_single"), reason="new in torch 2.14")
@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_collective_that_gloo_lacks(pool, asynchronous):
    if on_nccl(pool):
        pytest.skip("this is about gloo")
    call = f"dist.gather_single(ones(2), ones(2 * world_size), 1, async_op={asynchronous})"
    assert "does not support gather_single" in str(fail(pool, call, samegrad.WorkerError))
    error = fail(pool, f"if rank == 2: {call}", samegrad.PoolError)
    assert ("does not support" if asynchronous else "gather_into_tensor") in str(error)


@pytest.mark.parametrize(
    "call",
    [
        "funcol.all_reduce(ones(2), 'sum', everyone).tolist()",
        "funcol.all_gather_tensor(ones(2), 0, everyone).tolist()",
        "funcol.reduce_scatter_tensor(ones(6), 'sum', 0, everyone).tolist()",
        "dist.all_reduce(ones(2), async_op=True).get_future().wait()",
        "dist.all_gather_object([None] * 3, rank)",
        "dist.monitored_barrier()",
        "dist.new_group([0, 1])",
        "dist.new_group([0, 2])",
        "wrap('ddp')",
    ],
)
def test_indirect_collectives_can_be_skipped(pool, call):
    assert fail(pool, f"if rank != 1:\n    result = {call}").ranks == [1]
    pool.execute(f"result = {call}\ndist.barrier(dist.new_group())")


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize(
    ("call", "aspect", "odd"),
    [
        (
            "dist.broadcast(ones(2), 0, async_op={0}) if rank == 2 else dist.all_reduce(ones(2), async_op={0})",
            "operations",
            "broadcast(",
        ),
        ("dist.all_reduce(ones(2 + (rank == 2)), async_op={})", "shapes", "float32 [3]"),
        ("dist.all_reduce(ones(2, 3) if rank < 2 else ones(3, 2), async_op={})", "shapes", "[3, 2]"),
        ("dist.all_gather(parts(2 + (rank == 2)), ones(2 + (rank == 2)), async_op={})", "shapes", "[3]"),
        ("dist.all_reduce(ones(2).int() if rank == 2 else ones(2), async_op={})", "dtypes", "int32"),
        ("dist.broadcast(ones(2), rank // 2, async_op={})", "roots", "root 1"),
        (
            "dist.all_reduce(ones(2), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank // 2], async_op={})",
            "reduce ops",
            "MAX",
        ),
        (
            "dist.all_to_all_single(ones(3), ones(3), [1, 1, 1], [1 + rank // 2, 1 - rank // 2, 1], async_op={})",
            "split sizes",
            "[2, 0, 1]",
        ),
    ],
)
def test_calls_that_differ_get_a_table(pool, call, aspect, odd, asynchronous):
    message = str(fail(pool, f"work = {call.format(asynchronous)}\nif work: work.wait()"))
    assert f"their {aspect} differ" in message
    assert odd in next(line for line in message.splitlines() if line.startswith("2 "))
    assert max(len(line) for line in message.splitlines() if "async_op" not in line) <= 88  # all but the source
    assert aspect != "split sizes" or message.count("expects [1, 1, 1])") == 3


def test_a_collective_on_chosen_ranks_names_the_absent(pool):
    assert "not running this cell" in str(fail(pool, "dist.barrier()", ranks=[0, 1]))
    pool.execute("dist.barrier(pair)", ranks=[0, 2])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("if rank == 0: dist.send(ones(2), 1)", "no matching recv on rank 1"),
        ("if rank == 0: dist.isend(ones(2) * 100, 1)", "no matching recv on rank 1"),
        ("if rank == 2: dist.recv(ones(2), 1)", "no matching send on rank 1"),
        ("if rank == 2: dist.irecv(ones(2), 1).wait()", "no matching send on rank 1"),
        ("if rank == 2: dist.recv(ones(2))", "from any rank"),
        ("dist.send(ones(2), (rank + 1) % 3)", "Deadlock"),
        ("dist.isend(ones(2), (rank + 1) % 3).wait()", "Deadlock"),
        ("dist.recv(ones(2))", "Deadlock"),
        ("if rank == 0: dist.send(ones(2), 1, tag=1)\nif rank == 1: dist.recv(ones(2), 0, tag=2)", "tag 2"),
        ("if rank == 0: dist.send(ones(9), 1)\nif rank == 1: dist.recv(ones(2), 0)", "shapes differ"),
        ("for group in [None, everyone][:: 1 if rank else -1]: dist.barrier(group)", "Deadlock"),
        ("for group in [None, everyone][:: 1 if rank else -1]: dist.barrier(group, async_op=True).wait()", "Deadlock"),
        ("dist.recv(ones(2), 1) if rank == 0 else funcol.all_reduce(ones(2), 'sum', everyone).tolist()", "Deadlock"),
        ("while rank == 2: time.sleep(0.01)\ndist.recv(ones(2), 1 - rank)", "Deadlock: ranks 0 and 1"),
        ("dist.new_group([rank, (rank + 1) % 3])", "lists of ranks differ"),
    ],
)
def test_deadlocks_and_unmatched_transfers(pool, source, expected):
    assert expected in str(fail(pool, source))


@pytest.mark.slow
def test_a_deadlock_behind_a_future(pool):
    source = "dist.recv(ones(2), 1) if rank == 0 else dist.barrier(async_op=True).get_future().then(id).wait()"
    assert "Deadlock" in str(fail(pool, source))


def test_tensors_of_unmet_calls_keep_their_values(pool):
    fail(
        pool,
        "a, b = ones(2) * 7, ones(2) * 8\nif rank == 1:\n    dist.irecv(a, 0), dist.broadcast(b, 0, async_op=True);",
    )
    assert pool.pull("a.tolist(), b.tolist()") == [([7, 7], [8, 8])] * 3


def test_the_backend_refuses_the_arguments_of_one_rank(pool):
    on_cpu = pool.pull("device.type")[0] == "cpu"
    if on_cpu:  # NCCL only warns of this, and staging copies the tensor
        source = "if rank == 0: dist.send(ones(2, 2).T, 1)\nif rank == 1: dist.recv(ones(2, 2), 0)"
        assert "contiguous" in str(fail(pool, source, samegrad.WorkerError))
    source = "dist.gather(ones(2), parts(3) if rank == 0 else None, 0)"
    # The rehearsal backend has no stream to queue a blocking call on, so there the peers cannot be released from it.
    assert fail(pool, source, samegrad.WorkerError, restarted=on_cpu and on_nccl(pool)).ranks == [0]


@pytest.mark.parametrize("steps_before", [0, 1, 2])
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_wrapped_model_survives_an_error_in_mid_step(pool, kind, phase, steps_before):
    pool.execute(f"model = wrap({kind!r})\nfor _ in range({steps_before}): step(model)")
    for rank in (0, 2):
        assert f"trap in the {phase}" in str(fail(pool, f"step(model, ({phase!r}, {rank}))", samegrad.WorkerError))
        assert max(map(max, pool.pull("[step_error(model) for _ in range(3)]"))) < 1e-14


@pytest.mark.parametrize("hook", [False, True])
def test_a_deadlock_inside_ddp(pool, hook):
    pool.execute("model = wrap('ddp')")
    if hook:
        pool.execute(
            "from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook\n"
            "model.register_comm_hook(None, allreduce_hook)"
        )
    message = str(fail(pool, "loss = model(rows[rank]).sum()\nloss.backward() if rank else dist.barrier(everyone)"))
    assert "Deadlock" in message and "inside DDP" in message
    assert max(pool.pull("step_error(model)")) < 1e-14


def test_an_unrelated_error_leaves_a_step_that_spans_cells_alone(pool):
    pool.execute("model = wrap('ddp')\nloss = model(rows[rank]).square().mean()")
    fail(pool, "typo", samegrad.WorkerError)
    pool.execute("loss.backward()")
    first, *others = pool.pull("model.module.layers[0].bias.grad.tolist()")
    assert others == [first, first]


def test_a_stuck_pipeline(pool):
    pool.execute(
        "from torch.distributed.pipelining import PipelineStage, ScheduleGPipe\n"
        "def pipeline(microbatches):\n"
        "    stage = PipelineStage(torch.nn.Linear(4, 4).to(device), rank, world_size, device)\n"
        "    schedule = ScheduleGPipe(stage, microbatches, loss_fn=torch.nn.functional.mse_loss)\n"
        "    schedule.step(*[ones(12, 4)][: rank == 0], target=ones(3 * microbatches, 4))\n"
    )
    assert "inside pipeline" in str(fail(pool, "pipeline(3 if rank == 1 else 4)"))
    pool.execute("pipeline(4)")
    assert {event.inside for event in pool.trace().events} == {"pipeline"}


@pytest.mark.parametrize("busy", ["while True: pass", "time.sleep(600)", "while True: dist.barrier(pair)"])
def test_an_interrupt_stops_loops_and_collectives(pool, busy):
    interrupt_when(pool, lambda status: status[1].state == "waiting in all_reduce")
    fail(pool, f"if rank != 1:\n    {busy}\ndist.all_reduce(ones(2))", KeyboardInterrupt)


@pytest.mark.parametrize(
    ("statement", "how"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "killed by SIGKILL"),
        ("ctypes.string_at(0)", "killed by SIGSEGV"),
        ("os._exit(3)", "exited with status 3"),
        pytest.param("ctypes.PyDLL(None).sleep(600)", "stuck in native code", marks=pytest.mark.slow),
        pytest.param("os.kill(os.getpid(), signal.SIGSTOP)", "suspended", marks=pytest.mark.slow),
    ],
)
def test_a_lost_worker_is_named_and_replaced(pool, statement, how, capsys):
    old = [row.pid for row in pool.status()]
    error = fail(pool, f"if rank == 2:\n    print('so far')\n    {statement}\ndist.barrier()", samegrad.PoolError, True)
    assert "rank 2" in str(error) and how in str(error)
    assert (error.ranks, error.restarted) == ([2], True)
    assert "[rank 2] so far" in capsys.readouterr().out
    assert not alive(old)


def test_a_lost_worker_is_blamed_even_if_its_peers_errors_come_first(pool):
    source = (
        "if rank == 2:\n"
        "    try: dist.barrier()\n"
        "    finally: os.kill(os.getpid(), signal.SIGKILL)\n"
        "raise RuntimeError('Connection closed by peer')"
    )
    error = fail(pool, source, samegrad.PoolError, restarted=True)
    assert (type(error), error.ranks) == (samegrad.PoolError, [2])
    assert str(error).index("killed by SIGKILL") < str(error).index("Connection closed by peer")


def test_workers_are_replaced_after_a_sticky_cuda_error(pool):
    source = "if rank == 1: raise torch.AcceleratorError('CUDA error: {}')\ndist.barrier()"
    fail(pool, source.format("invalid configuration argument"), samegrad.WorkerError)
    error = fail(pool, source.format("device-side assert triggered"), samegrad.WorkerError, restarted=True)
    assert "cannot use its GPU again" in str(error) and "an index was out of range" in str(error)


def test_running_out_of_memory_is_an_ordinary_error_when_the_allocator_says_no(pool):
    assert "allocate" in str(
        fail(pool, "if rank == 1: torch.empty(2**60, dtype=torch.uint8)\ndist.barrier()", samegrad.WorkerError)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "how"),
    [
        ("sum(range(10**15))", "stuck in native code"),
        ("while True:\n        try: time.sleep(9)\n        except BaseException: pass", "catches the interrupt"),
    ],
)
def test_a_rank_that_ignores_an_interrupt_is_replaced(pool, statement, how):
    interrupt_when(pool, lambda status: status[0].state == "waiting in barrier" and status[1].state != "idle")
    source = f"if rank == 1:\n    {statement}\ntime.sleep(0.5)\ndist.barrier()"
    message = str(fail(pool, source, KeyboardInterrupt, restarted=True))
    assert "rank 1" in message and how in message


@pytest.mark.slow
def test_a_rank_that_spins_in_native_code_is_replaced_when_a_peer_fails(pool):
    source = "dist.barrier()\nassert rank\nif rank == 1: sum(range(10**15))"
    message = str(fail(pool, source, samegrad.WorkerError, restarted=True))
    assert message.startswith("rank 0 raised") and "rank 1 is stuck in native code" in message


def test_a_worker_lost_between_cells_is_reported_by_the_next(pool, capsys):
    old = [row.pid for row in pool.status()]
    os.kill(old[0], signal.SIGKILL)
    eventually(lambda: not alive(old))
    assert_next_cell_is_right(pool)
    assert "rank 0 was killed" in (err := capsys.readouterr().err) and "variables are gone" in err


def test_without_the_guard_a_failure_restarts_the_pool(pool):
    pool.guard = False
    assert_next_cell_is_right(pool)
    error = fail(pool, "assert rank != 1\ndist.all_reduce(ones(2) * 100)", samegrad.WorkerError, restarted=True)
    assert "guard off" in str(error)
