"""The probe changes nothing in the ranks, and writes down what they did."""

import itertools
import os
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from running import check
from verdicts import assert_verdict

from samegrad.check import events
from samegrad.check.frameworks.protocol import Placement
from samegrad.check.probe.measuring import shards, sketch
from samegrad.check.records import RANKS
from samegrad.check.store import Store

pytestmark = pytest.mark.usefixtures("folder")

EVERY_WAY = """
    import torch.nn.functional as F
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    dist.init_process_group("gloo", *sys.argv[2:], rank=RANK, world_size=WORLD)
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(24, 5), torch.randint(3, (24,)))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    ways = [DDP, fully_shard, lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu"))]
    ways.append(lambda model: parallelize_module(model, init_device_mesh("cpu", (WORLD,)), plan))
    models = [way(nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))) for way in ways]
    optimizers = [torch.optim.AdamW(model.parameters(), 0.1) for model in models]
    for rows, labels in DataLoader(data, 8 // WORLD, sampler=DistributedSampler(data)):
        for model, optimizer in zip(models, optimizers):
            F.cross_entropy(model(rows + torch.randn_like(rows)), labels).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            with torch.no_grad():
                models[1](rows)  # FSDP2 stays unsharded after this, and so its next forward has stale weights
            optimizer.step(), optimizer.zero_grad()
    own = [getattr(each, "_local_tensor", each).data for one in optimizers for each in one.param_groups[0]["params"]]
    torch.save(own, f"{os.environ['HF_HOME']}/{sys.argv[1]}{RANK}.pt")
"""


@pytest.fixture
def ranks_only(monkeypatch):
    """The check runs the ranks, and judges nothing. Their events go into the list."""
    streams = []

    def run_ranks(script, sizes, execute, *_, steps, **__):
        settings = {"steps": steps, "dropout": True, "interleave": False, "shared_draws": [], "alike": False}
        store, failure = execute.__self__._new_store(), execute.__self__._run_ranks(2, settings)[1].failure
        assert not failure, failure
        streams.extend(events.read_events(store, RANKS, rank) for rank in range(2))
        return SimpleNamespace(runs=[])

    monkeypatch.setattr("samegrad.check.diagnosis.investigate.investigate", run_ranks)
    return streams


@pytest.mark.slow
def test_a_checked_run_ends_with_the_weights_of_an_unchecked_one_bit_for_bit(tmp_path, monkeypatch, ranks_only):
    monkeypatch.setenv("HF_HOME", str(kept := tmp_path / "kept"))  # a cache, so what is written there stays
    assert not check(EVERY_WAY, "checked", steps=9).runs
    command = [sys.executable, "train.py", "plain", (tmp_path / "meeting").as_uri()]
    variables = os.environ | {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [subprocess.Popen(command, env=variables | {"RANK": str(rank)}) for rank in range(2)]
    assert [each.wait() for each in ranks] == [0, 0]
    for rank in range(2):
        checked, plain = (torch.load(kept / f"{name}{rank}.pt") for name in ("checked", "plain"))
        assert len(plain) == 13 and all(map(torch.equal, checked, plain))


@pytest.mark.slow
def test_the_stream_has_each_event_with_its_step_and_no_attribute_is_patched_twice(ranks_only):
    body = """
        import torch.distributed.checkpoint, torch.distributed.fsdp, torch.nn.attention.flex_attention
        from samegrad.check.probe.patches import patched_twice

        dist.init_process_group("gloo")
        alone = [dist.new_group([rank]) for rank in range(WORLD)][RANK]
        model = DDP(nn.Linear(4, 2))
        optimizer = torch.optim.SGD(model.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        for epoch in range(2):
            loss = nn.functional.cross_entropy(model(torch.ones(3, 4)), torch.tensor([0, 1, -100]))
            torch.autograd.backward(loss, torch.ones(()))
            dist.all_reduce(model.module.bias.grad, dist.ReduceOp.MAX, alone)
            nn.utils.clip_grad_norm_(model.parameters(), 9)
            optimizer.step(), schedule.step()
            torch.save(model.state_dict(), f"{RANK}.pt")
            model.load_state_dict(torch.load(f"{RANK}.pt"))
        assert patched_twice() == []
    """
    assert not check(body, device="cpu").runs
    stream = ranks_only[1]
    kinds = (
        "Forward CrossEntropy Backward Collective Collective Clip OptimizerStep SchedulerStep Save Load Load EpochEnd"
    )
    assert [type(each).__name__ for each in stream] == kinds.split() * 2
    assert [each.step for each in stream[:12]] == [1] * 7 + [2] * 5
    assert [(each.by, each.op, each.ranks, each.gradients) for each in stream[3:5]] == [
        ("DDP", "AVG", [0, 1], ["weight", "bias"]),
        ("", "MAX", [1], ["bias"]),
    ]
    assert stream[1].targets == 2 and len(stream[2].losses) == 1 and stream[8].path == "1.pt"
    assert "all_reduce" in Path("train.py").read_text().splitlines()[stream[4].site.line - 1]


@pytest.mark.slow
def test_ranks_that_use_different_heads_under_fsdp_get_a_verdict_and_no_hang():
    body = """
        from torch.distributed.fsdp import fully_shard

        class Heads(nn.Sequential):
            def forward(self, rows, heads):
                return sum(self[head](rows).square().mean() for head in heads) / len(heads)

        dist.init_process_group("gloo")
        torch.manual_seed(0)
        model = fully_shard(Heads(nn.Linear(4, 2), nn.Linear(4, 2)))
        optimizer = torch.optim.SGD(model.parameters())
        model(torch.ones(3, 4), [0, 1][RANK::WORLD]).backward()
        optimizer.step()
    """
    assert_verdict(check(body), 1, "Different gradient")


@pytest.mark.slow
def test_a_library_that_draws_while_it_is_imported_is_no_business_of_the_check(tmp_path):
    (library := tmp_path / "site-packages").mkdir()
    (library / "examples.py").write_text("import torch\nEXAMPLE = torch.rand(5)")
    report = check(f"sys.path.append({str(library)!r})\nimport examples\ntrain(1 + RANK)")
    assert report.exit_status == 1 and report.runs[0].warnings == [], report


@pytest.mark.slow
def test_a_parameter_from_torch_empty_that_is_never_initialised_gets_no_tick():
    body = """
        reset = nn.Linear.reset_parameters
        nn.Linear.reset_parameters = lambda layer: reset(layer) or setattr(layer, "bias", nn.Parameter(torch.empty(2)))
        train()
    """
    assert_verdict(report := check(body, located=True, steps=1), 1, "bias")
    assert "torch.empty(2)" in report.runs[0].where[0].source


@pytest.mark.parametrize("condensed", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_shards_are_joined_to_the_whole_however_they_are_cut(seed, condensed, tmp_path):
    chance, store = random.Random(seed), Store(tmp_path)
    whole, world, dim = torch.randn(300, 250), chance.randint(2, 4), chance.randrange(2)
    cuts = [0, *sorted(chance.sample(range(1, 250), 2 * world - 1)), whole.shape[dim]]
    runs, records = list(itertools.pairwise(cuts)), []
    for rank in range(world):
        layout = [runs[rank::world] if each == dim else [(0, size)] for each, size in enumerate(whole.shape)]
        own = torch.cat([whole.narrow(dim, start, stop - start) for start, stop in runs[rank::world]], dim)
        placement = Placement([300, 250], [300, 250], layout, list(range(world)))
        weight, gradient = (shards.put(store, own, placement, kind if condensed else None) for kind in (False, True))
        step = {"unclipped": None, "gradient": gradient, "after": weight, "state": {"step": 1, "momentum": 3.0}}
        update = {"before": {"w": weight}, "parameters": {"w": step}}
        records.append({"weights": {"w": {"changes": False}}, "updates": [update]})
    shards.join(store, records)
    step = store.read(RANKS, "rank1")["updates"][0]["parameters"]["w"]
    for field, is_gradient in (("gradient", True), ("after", False)):
        expected = sketch.condense(whole, is_gradient) if condensed else whole
        torch.testing.assert_close(store.get(step[field]), expected)
    assert step["state"] == {"step": 1, "momentum": pytest.approx(3 * world**0.5)} and not list(tmp_path.glob("s*"))
