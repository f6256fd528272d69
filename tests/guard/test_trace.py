import gc
import json
import sys

import pytest

import samegrad
from collectives import MODEL, SETUP
from samegrad._runtime import frames
from samegrad.guard.trace import MAX_EVENTS


def test_each_call_is_recorded_with_its_line_and_times(pool, tmp_path):
    pool.execute(SETUP)
    pool.execute(
        "time.sleep(0.2 * (rank == 2))\ndist.all_reduce(ones(2, 3))\nif rank != 1: dist.barrier(pair, True).wait()"
    )
    pool.pull("rank")  # looking at results must not wipe the trace
    trace = pool.trace()
    assert [(event.rank, event.op, event.group) for event in trace.events] == [
        (0, "all_reduce", (0, 1, 2)),
        (0, "barrier", (0, 2)),
        (1, "all_reduce", (0, 1, 2)),
        (2, "all_reduce", (0, 1, 2)),
        (2, "barrier", (0, 2)),
    ]
    first = trace.events[0]
    assert (first.shape, first.dtype, first.bytes) == ((2, 3), "float32", 24)
    assert first.where.endswith("line 2: dist.all_reduce(ones(2, 3))")
    assert all(event.called <= event.started <= event.ended for event in trace.events)
    assert first.started >= trace.events[3].called

    trace.save_chrome(tmp_path / "trace.json")
    slices = [each for each in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if each["ph"] == "X"]
    assert sorted((each["pid"], each["name"]) for each in slices) == [(e.rank, e.op) for e in trace.events]
    pytest.importorskip("matplotlib")  # `make gpu` runs without it
    assert [label.get_text() for label in trace.plot().axes[0].get_yticklabels()] == ["rank 0", "rank 1", "rank 2"]


@pytest.mark.parametrize(("kind", "inside", "op"), [("ddp", "DDP", "all_reduce"), ("fsdp", "FSDP2", "reduce_scatter")])
def test_calls_inside_wrappers(pool, kind, inside, op):
    pool.execute(f"{SETUP}{MODEL}model = wrap({kind!r})")
    pool.execute("step(model)")
    events = [event for event in pool.trace().events if event.rank == 1 and event.op.startswith(op)]
    assert {(event.inside, event.backward, event.where[-11:]) for event in events} == {(inside, True, ".backward()")}
    assert sum(event.bytes for event in events) == 3 * 42 * 8 and all(event.ended for event in events)
    lines = str(pool.trace()).splitlines()
    assert f"    {events[0].where}" in lines and all(len(line) <= 88 for line in lines if not line.startswith(" "))


def test_a_failed_cell_has_a_trace_too(pool):
    with pytest.raises(samegrad.CollectiveError):
        pool.execute("if rank: dist.barrier()")
    trace = pool.trace()
    assert [(event.rank, event.started) for event in trace.events] == [(1, None), (2, None)]
    pytest.importorskip("matplotlib")
    assert "never matched" in [text.get_text() for text in trace.plot().legends[0].texts]


@pytest.mark.slow
@pytest.mark.parametrize("size", [1])
def test_the_trace_is_bounded(sized_pool):
    sized_pool.execute(f"for _ in range({MAX_EVENTS + 7}): dist.barrier()")
    trace = sized_pool.trace()
    assert (len(trace.events), trace.dropped) == (MAX_EVENTS, 7) and "7 older calls" in str(trace)


def test_reading_a_running_stack_never_collects_garbage():
    """A collection in the middle of the walk can run a finaliser, release the GIL, and free the frame being read."""
    inside, before = [], gc.get_threshold()

    def note(*_):
        inside.append(sys._getframe(1).f_code.co_name == "walk_stack")

    def deep(levels):
        return deep(levels - 1) if levels else frames.main_stack(caller="")

    gc.callbacks.append(note)
    gc.set_threshold(1)
    try:
        deep(50)
    finally:
        gc.set_threshold(*before)
        gc.callbacks.remove(note)
    assert inside and not any(inside) and gc.isenabled()
