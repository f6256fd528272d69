import errno
import functools
import os
import random
import resource
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import samegrad
from kernel_matrix import wrap
from optimizer_steps import build, run, weights
from samegrad import kernels
from samegrad.kernels import ShardedAdamW
from samegrad.workloads import gpt
from samegrad.workloads.mesh import make_mesh
from steps import assert_exact, assert_identical
from support import error_on_every_rank

RELEASED = Path(__file__).parent / "checkpoints_0.1"
SECOND_LAYOUT = RELEASED.with_name("checkpoints_0.2")


def reference(steps):
    return weights(gpt.train_alone(steps)[0])


def optimizer_for(kind, model, groups=None, **settings):
    if kind == "sharded":
        return ShardedAdamW(model, params=groups, **settings)
    return torch.optim.AdamW(groups or model.parameters(), **settings)


def save(kind, tp, folder, steps=2):
    model, optimizer, mesh = build(kind, tp)
    run(model, optimizer, mesh, range(steps))
    kernels.save_checkpoint(folder, model, optimizer, steps)


def resume(kind, tp, folder):
    model, optimizer, mesh = build(kind, tp, seed=7)
    return run(model, optimizer, mesh, range(kernels.load_checkpoint(folder, model, optimizer), 4))


SETUPS = [("sharded", 1, 2), ("fsdp", 1, 2), ("ddp", 1, 2), ("sharded", 2, 2), ("fsdp", 1, 0), ("sharded", 1, 0)]


@pytest.mark.parametrize("size", [4])
def test_save_on_four_ranks_and_resume_on_fewer(sized_pool, tmp_path):
    """The fewer ranks are some of the four, which do without the others."""

    def resume_on(count, tp):
        group, found = dist.new_group(range(count)), []
        mesh = DeviceMesh("cpu", torch.arange(count).view(-1, tp), mesh_dim_names=("dp", "tp"))
        for index, (kind, saved_tp, _) in enumerate(SETUPS):
            if saved_tp == tp and dist.get_rank() < count:
                model, optimizer, _ = build(kind, tp, mesh, seed=7)
                start = kernels.load_checkpoint(tmp_path / str(index), model, optimizer, group)
                found.append(run(model, optimizer, mesh, range(start, 4)))
        return found

    for index, (kind, tp, steps) in enumerate(SETUPS):
        sized_pool.run(save, kind, tp, tmp_path / str(index), steps)
    for count, tp, setups in [(2, 1, 5), (2, 2, 1), (3, 1, 5)]:
        found = [each for on_rank in sized_pool.run(resume_on, count, tp) for each in on_rank]
        assert len(found) == count * setups
        assert_exact(found, reference(4))
    model = gpt.GPT(seed=3)
    assert kernels.load_checkpoint(tmp_path / "0" / "step-2", model, ShardedAdamW(model)) == 2
    assert_exact(weights(model), reference(2))


def test_the_stored_keys(tmp_path):
    model = torch.nn.Linear(2, 2)
    folder = kernels.save_checkpoint(tmp_path, model, ShardedAdamW(model), 3)
    own = ["master", "exp_avg", "exp_avg_sq", "layout", "steps", "lr", "betas", "eps", "weight_decay"]
    keys = {"step", "model.weight", "model.bias", *(f"optimizer.group0.{name}" for name in own)}
    assert set(dist.checkpoint.FileSystemReader(folder).read_metadata().state_dict_metadata) == keys
    assert folder == tmp_path / "step-3"
    assert {each.name for each in folder.iterdir()} == {".metadata", "__0_0.distcp", "rank-0.pt", "SHA256SUMS"}


@pytest.mark.slow
def test_a_killed_save_leaves_the_last_checkpoint(pool, tmp_path):
    def die_while_writing():
        if dist.get_rank() == 1:
            os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        save("sharded", 1, tmp_path, 3)

    pool.run(save, "sharded", 1, tmp_path)
    with pytest.raises(samegrad.PoolError, match="rank 1"):
        pool.run(die_while_writing)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["step-2", "step-3.partial"]
    assert_exact(pool.run(resume, "sharded", 1, tmp_path), reference(4))
    pool.run(save, "sharded", 1, tmp_path, 3)
    error_on_every_rank(pool, lambda: save("sharded", 1, tmp_path, 3), "step-3 already exists")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sharded", "fsdp"])
def test_a_checkpoint_that_is_damaged_or_does_not_fit_changes_nothing(pool, tmp_path, kind):
    def refused(kind=kind, **sizes):
        model, optimizer, mesh = build(kind, **sizes)
        try:
            kernels.load_checkpoint(tmp_path, model, optimizer)
        finally:
            if not sizes:
                assert_exact(run(model, optimizer, mesh, range(1)), reference(1))

    error_on_every_rank(pool, refused, "no complete checkpoint")
    pool.run(save, kind, 1, tmp_path)
    error_on_every_rank(pool, lambda: refused(width=8), "does not fit: model.embed.weight has shape")
    error_on_every_rank(pool, lambda: refused(layers=3), "it has no model.blocks.2")
    error_on_every_rank(pool, lambda: refused(layers=1), "does not fit")
    error_on_every_rank(pool, lambda: refused("fsdp" if kind == "sharded" else "sharded"), "it has no optimizer")
    data = tmp_path / "step-2" / "__1_0.distcp"
    data.write_bytes(bytes(data.stat().st_size))
    error_on_every_rank(pool, refused, "is damaged")
    os.truncate(data, data.stat().st_size - 1)
    error_on_every_rank(pool, refused, "__1_0.distcp is truncated")
    os.truncate(data.with_name(".metadata"), 100)
    error_on_every_rank(pool, refused, ".metadata cannot be read")


@pytest.mark.parametrize("kind", ["sharded", "plain"])
def test_a_checkpoint_of_release_0_1_loads_whole(pool, kind):
    """Two ranks wrote it after two steps. Three more steps test the weights, moments, count and settings."""

    def train(model, optimizer, steps):
        for step in steps:
            optimizer.zero_grad()
            model(torch.tensor([1.0, step], dtype=torch.float64)).square().sum().backward()
            optimizer.step()
        return weights(model)

    def resume_released(folder):
        model = nn.Linear(2, 3, dtype=torch.float64)
        optimizer = optimizer_for(kind, model)
        return train(model, optimizer, range(kernels.load_checkpoint(folder, model, optimizer), 5))

    model = nn.Linear(2, 3, dtype=torch.float64)
    nn.utils.vector_to_parameters(torch.linspace(-1, 1, 9, dtype=torch.float64), model.parameters())
    expected = train(model, torch.optim.AdamW(model.parameters(), 0.05, (0.8, 0.9), 1e-6, 0.2), range(5))
    assert_exact([resume_released(RELEASED / kind), *pool.run(resume_released, RELEASED / kind)], expected)


def second_layout_run(kind, schedule=None, folder=None, passes_pipeline=False, **options):
    """The run that checkpoints_0.2/write.py saved after two steps, to the end of its fourth."""
    model = nn.Sequential(*(nn.Linear(3, 3, bias=False, dtype=torch.float64) for _ in range(4)))
    nn.utils.vector_to_parameters(
        torch.arange(36, dtype=torch.float64).square().sin() * (folder is None), model.parameters()
    )
    scale, pipeline = nn.Parameter(torch.tensor(1.5, dtype=torch.float64)), None

    def loss_fn(output, target):
        return (scale * output - target).square().mean()

    if schedule:
        mesh = make_mesh(torch.device("cpu"), dp=1, pp=2)
        pipeline = kernels.Pipeline(model, mesh, loss_fn, microbatches=2, schedule=schedule)
    groups = [{"params": list((pipeline or model).parameters())}, {"params": [scale], "weight_decay": 0}]
    optimizer = (ShardedAdamW if "sharded" in kind else torch.optim.AdamW)(
        groups, lr=0.05, betas=(0.8, 0.9), eps=1e-6, weight_decay=0.2
    )
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    given = pipeline if passes_pipeline else model
    start = kernels.load_checkpoint(folder, given, optimizer, scheduler=scheduler, **options) if folder else 0
    for step in range(start, 4):
        inputs, targets = (torch.arange(12, dtype=torch.float64) + step).cos().view(2, 2, 3)
        optimizer.zero_grad()
        pipeline.step(inputs, targets) if pipeline else loss_fn(model(inputs), targets).backward()
        optimizer.step()
        scheduler.step()
    return (pipeline.weights() if pipeline else weights(model)) | {"scale": scale.detach()}


@pytest.mark.slow
@pytest.mark.parametrize("size", [2])
@pytest.mark.parametrize("kind", ["plain", "sharded", "pipeline", "sharded_pipeline"])
def test_a_checkpoint_of_the_second_layout_loads_whole_and_never_swaps_layers(sized_pool, kind):
    folder, expected = SECOND_LAYOUT / kind, second_layout_run("plain")
    assert_exact(sized_pool.run(second_layout_run, kind, "Interleaved1F1B", folder), expected)
    assert_exact(sized_pool.run(second_layout_run, kind, "Interleaved1F1B", folder, True), expected)
    if "pipeline" in kind:
        error_on_every_rank(sized_pool, lambda: second_layout_run(kind, "ZBV", folder, True), "by position")
        for schedule in ("ZBV", "1F1B"):
            error_on_every_rank(sized_pool, lambda s=schedule: second_layout_run(kind, s, folder), "by position")
        swapped = sized_pool.run(second_layout_run, kind, "ZBV", folder, same_schedule=True)[0]
        assert not torch.allclose(swapped["3.weight"], expected["3.weight"])
    else:
        assert_exact(
            [second_layout_run(kind, None, folder), *sized_pool.run(second_layout_run, kind, None, folder)], expected
        )


def staged_run(kind, folder, steps, shape=None, schedule=None, mode="ddp"):
    """Unequal stages, a tied weight, a frozen layer and a buffer. It resumes unless `steps` start at 0."""
    torch.manual_seed(steps.start)
    model = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 4), nn.Linear(4, 8))
    model[4].weight, pipeline, part = model[0].weight, None, slice(None)
    nn.init.normal_(model[2].eval().requires_grad_(False).running_mean)
    model.double()
    if shape:
        mesh = make_mesh(torch.device("cpu"), dp=shape[0], pp=shape[1])
        options = {"microbatches": 4, "schedule": schedule, "data_parallel": mode}
        pipeline = kernels.Pipeline(model, mesh, nn.functional.cross_entropy, **options)
        part = slice(mesh["dp"].get_local_rank(), None, shape[0])
    parameters = list((pipeline or model).parameters())
    groups = [{"params": [each for each in parameters if each.ndim == n], "weight_decay": n - 1} for n in (1, 2)]
    optimizer = (ShardedAdamW if kind == "sharded" else torch.optim.AdamW)(groups, lr=0.7 if steps.start else 0.05)
    if steps.start:
        assert kernels.load_checkpoint(folder, pipeline or model, optimizer) == steps.start
    for step in steps:
        inputs, targets = torch.randint(8, (2, 8), generator=torch.Generator().manual_seed(step))[:, part]
        optimizer.zero_grad()
        pipeline.step(inputs, targets) if pipeline else nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    if folder and not steps.start:
        kernels.save_checkpoint(folder, model, optimizer, steps.stop)
    found = pipeline.weights() if pipeline else weights(model)
    return {name: found[name] for name, _ in model.named_parameters()}


@pytest.mark.parametrize("size", [4])
@pytest.mark.parametrize(("kind", "mode"), [("sharded", "ddp"), ("plain", "fsdp")])
def test_a_pipeline_resumes_on_another_mesh_and_schedule_and_as_a_plain_model(sized_pool, tmp_path, kind, mode):
    sized_pool.run(staged_run, kind, tmp_path, range(2), (2, 2), "Interleaved1F1B", mode)
    found = [staged_run(kind, tmp_path, range(2, 4))]
    found += sized_pool.run(staged_run, kind, tmp_path, range(2, 4), (2, 2), "ZBV", mode)
    found += sized_pool.run(staged_run, kind, tmp_path, range(2, 4), (1, 4), "1F1B")
    assert_exact(found, staged_run("plain", None, range(4)))


@pytest.mark.parametrize("size", [2])
def test_three_copies_of_a_tied_weight_on_one_rank_resume(sized_pool, tmp_path):
    def train(steps, folder):
        torch.manual_seed(steps.start)
        model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(6))).double()
        model[2].weight = model[4].weight = model[0].weight
        options = {"microbatches": 2, "schedule": "Interleaved1F1B", "stages_per_rank": 3}
        mesh = make_mesh(torch.device("cpu"), dp=1, pp=2)
        pipeline = kernels.Pipeline(model, mesh, nn.functional.mse_loss, **options)
        optimizer = ShardedAdamW(pipeline.parameters(), lr=0.1)
        if steps.start:
            kernels.load_checkpoint(folder, pipeline, optimizer)
        for step in steps:
            optimizer.zero_grad()
            pipeline.step(*(torch.arange(12, dtype=torch.float64) + step).cos().view(2, 2, 3))
            optimizer.step()
            if step == 0:
                kernels.save_checkpoint(folder, pipeline, optimizer, 1)
        return pipeline.weights()

    unbroken = sized_pool.run(train, range(2), tmp_path)
    assert_identical(sized_pool.run(train, range(1, 2), tmp_path), unbroken)


@pytest.mark.filterwarnings("ignore")  # torch has deprecated its quantization
@pytest.mark.parametrize("name", ["SparseAdam", "LBFGS", "Adafactor", "quantized"])
def test_what_is_saved_loads_and_saving_takes_no_step(tmp_path, name):
    def train(steps, start=None):
        torch.manual_seed(start or 0)
        model, calls = nn.Sequential(nn.Embedding(9, 4, sparse=name == "SparseAdam")), []
        if name == "quantized":
            model.append(nn.Linear(4, 4))[1].qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
            torch.ao.quantization.prepare_qat(model, inplace=True)
        options = {"max_iter": 2} if name == "LBFGS" else {}
        optimizer = getattr(torch.optim, name, torch.optim.AdamW)(model.parameters(), lr=0.1, **options)
        optimizer.register_step_post_hook(lambda *_: calls.append(1))

        def closure():
            optimizer.zero_grad()
            (loss := model(torch.tensor([1, 2, 3])).cosh().sum()).backward()
            return loss

        if start is not None:
            kernels.load_checkpoint(tmp_path / f"step-{start}", model, optimizer)
        for step in steps:
            if start is None and step in (0, 2):
                kernels.save_checkpoint(tmp_path, model, optimizer, step)
            optimizer.step(closure)
        assert len(calls) == len(steps)
        return dict(model.state_dict())

    expected = train(range(4))
    torch.testing.assert_close([train(range(4), 0), train(range(2, 4), 2)], [expected] * 2, rtol=0, atol=0)


def test_saving_averaged_weights_keeps_the_master_weights(tmp_path):
    model = nn.Linear(4, 4, bias=False).bfloat16()
    optimizer = ShardedAdamW(model, lr=1e-5)
    model.weight.sum().backward()
    optimizer.step()
    master = optimizer.shards["master"].clone()
    nn.init.ones_(model.weight)
    kernels.save_checkpoint(tmp_path, model, optimizer, 1)
    optimizer.gather_state()
    assert torch.equal(optimizer.shards["master"], master)
    nn.init.zeros_(model.weight)
    kernels.load_checkpoint(tmp_path, model, optimizer)
    assert model.weight.eq(1).all()


class Notes(nn.Linear):
    def __init__(self, notes):
        super().__init__(2, 2)
        self.notes = notes

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def test_each_rank_gets_its_own_extra_state_back_however_it_has_grown(pool, tmp_path):
    def round_trip():
        prints_alike = torch.ones(2000).index_fill(0, torch.tensor(1000), dist.get_rank())
        cases = [
            ({}, {"seen": 3}),
            ({"queue": torch.ones(1)}, {"queue": torch.ones(5)}),
            (torch.ones(0), torch.ones(5)),
            ((), (prints_alike, 1)),
        ]
        saved, fresh = (nn.Sequential(*map(Notes, side)) for side in reversed(list(zip(*cases))))
        kernels.save_checkpoint(tmp_path, saved, ShardedAdamW(saved.parameters()), 1)
        kernels.load_checkpoint(tmp_path, fresh, ShardedAdamW(fresh.parameters()))
        torch.testing.assert_close([each.notes for each in fresh], [each.notes for each in saved], rtol=0, atol=0)
        with pytest.raises(TypeError, match="7 is not a string"):
            kernels.save_checkpoint(tmp_path, model := Notes({7: 1}), ShardedAdamW(model), 2)

    pool.run(round_trip)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["fsdp1", "fsdp1_orig_params"])
def test_under_fsdp1_no_step_is_taken_and_frozen_weights_keep_their_moments(pool, tmp_path, wrapper):
    def train(start=None):
        torch.manual_seed(0)
        model, calls = wrap(nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 3)), wrapper), []
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        optimizer.register_step_post_hook(lambda *_: calls.append(1))
        if start is not None:
            model.requires_grad_(start == 0)
            kernels.load_checkpoint(tmp_path / f"step-{start}", model, optimizer)
            model.requires_grad_()
        for step in range(start or 0, 3):
            if start is None:
                kernels.save_checkpoint(tmp_path, model, optimizer, step)
            optimizer.zero_grad()
            model(torch.ones(4) + step).square().sum().backward()
            optimizer.step()
        assert len(calls) == 3 - (start or 0)
        return model(torch.ones(4)).tolist()

    for whole, *resumed in pool.run(lambda: [train(), train(0), train(2)]):
        assert resumed == [whole] * 2


@pytest.mark.slow
def test_under_fsdp1_empty_groups_keep_their_settings(pool, tmp_path):
    def train(resumes):
        torch.manual_seed(0)
        model = wrap(nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 3)), "fsdp1_orig_params")
        groups = [{"params": [], "lr": 0.5}, {"params": []}, {"params": model.parameters(), "weight_decay": 0.3}]
        optimizer = torch.optim.AdamW(groups, lr=0.1 + resumes)
        for step in range(kernels.load_checkpoint(tmp_path, model, optimizer) if resumes else 0, 2):
            if step and not resumes:
                kernels.save_checkpoint(tmp_path, model, optimizer, step)
            optimizer.zero_grad()
            model(torch.ones(4)).square().sum().backward()
            optimizer.step()
        return model(torch.ones(4)).tolist(), [each["lr"] for each in optimizer.param_groups]

    for whole, resumed in pool.run(lambda: [train(False), train(True)]):
        assert resumed == whole


@pytest.mark.slow
@pytest.mark.parametrize("place", ["outside", "inside"])
def test_a_module_with_two_names_loads_inside_wrappers(pool, tmp_path, place):
    def make(seed):
        torch.manual_seed(seed)
        layer = nn.Linear(4, 4) if place == "outside" else torch.compile(nn.Linear(4, 4), backend="eager")
        model = nn.parallel.DistributedDataParallel(nn.Sequential(layer, nn.Tanh(), layer))
        return model, torch.optim.AdamW(model.parameters())

    def save_and_load():
        kernels.save_checkpoint(tmp_path, *(saved := make(0)), 0)
        kernels.load_checkpoint(tmp_path, *(loaded := make(1)))
        torch.testing.assert_close(loaded[0].state_dict(), saved[0].state_dict(), rtol=0, atol=0)

    pool.run(save_and_load)


class Loader:
    def __init__(self):
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def noisy_run(kind, seed, folder, resume_from=None):
    """Six steps that depend on all that a checkpoint holds. It saves after steps 1 and 4."""
    rank = dist.get_rank()
    for set_seed in (torch.manual_seed, np.random.seed, random.seed):
        set_seed(seed + rank)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
    scale = kernels.LogitScale()
    model[0].requires_grad_(False)
    groups = [{"params": model.parameters()}, {"params": scale.parameters(), "lr": 0.02, "weight_decay": 0}]
    optimizer = optimizer_for(kind, model, groups, lr=0.1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02], total_steps=8)
    loader, scaler = Loader(), torch.amp.GradScaler("cpu", growth_interval=3)
    companions = {"scheduler": scheduler, "loader": loader, "scaler": scaler}
    start = kernels.load_checkpoint(folder / resume_from, model, optimizer, **companions) if resume_from else 0
    for step in range(start, 6):
        model[0].requires_grad_(step >= 2)
        loader.position += 1 + rank
        rows = torch.randn(5, 3) * random.random() + np.random.rand() * loader.position
        optimizer.zero_grad()
        scaler.scale(model(rows).square().mean() * scale()).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        if step + 1 in (1, 4) and not resume_from:
            kernels.save_checkpoint(folder, model, optimizer, step + 1, **companions)
    return dict(model.state_dict()) | dict(scale.state_dict()) | {"loss scale": torch.tensor(scaler.get_scale())}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sharded", "plain"])
def test_a_resumed_run_equals_an_uninterrupted_one(pool, tmp_path, kind):
    """With the plain optimizer nothing is averaged, so each rank has weights and moments of its own."""
    uninterrupted = pool.run(noisy_run, kind, 0, tmp_path)
    for name in ("step-1", "step-4"):
        assert_identical(pool.run(noisy_run, kind, 100, tmp_path, name), uninterrupted)


@pytest.mark.slow
def test_what_cannot_resume_on_another_number_of_ranks(pool, tmp_path):
    def save_both():
        torch.manual_seed(dist.get_rank())
        random.seed(5)
        model, uneven = nn.Linear(2, 2), nn.Linear(2, 1 + dist.get_rank())
        kernels.save_checkpoint(tmp_path / "own", model, torch.optim.AdamW(model.parameters()), 1)
        for call in (functools.partial(kernels.save_checkpoint, step=1), kernels.load_checkpoint):
            call(tmp_path / "uneven", uneven, torch.optim.AdamW(uneven.parameters()))
        kernels.save_checkpoint(tmp_path / "replicas", model, ShardedAdamW(model), 1, loader=Loader())
        return random.random()

    next_draw = pool.run(save_both)[0]
    model = nn.Linear(2, 2)
    with pytest.raises(ValueError, match=r"each rank had its own model\.weight"):
        kernels.load_checkpoint(tmp_path / "own", model, torch.optim.AdamW(model.parameters()))
    with pytest.raises(ValueError, match="positions are those of 3 ranks"):
        kernels.load_checkpoint(tmp_path / "replicas", model, ShardedAdamW(model), loader=Loader())
    before = torch.get_rng_state()
    kernels.load_checkpoint(tmp_path / "replicas", model, ShardedAdamW(model))
    assert random.random() == next_draw and torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("kind", ["sharded", "plain"])
def test_a_scheduler_made_after_loading_finds_its_initial_rate(tmp_path, kind):
    model = nn.Linear(2, 2)
    optimizer = optimizer_for(kind, model, lr=0.1)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.5)
    kernels.save_checkpoint(tmp_path, model, optimizer, 0)
    optimizer = optimizer_for(kind, model, lr=0.7)
    kernels.load_checkpoint(tmp_path, model, optimizer)
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["initial_lr"]) == (0.05, 0.1)


@pytest.mark.parametrize("kind", ["sharded", "plain"])
def test_other_groups_and_companions_are_refused_and_change_nothing(tmp_path, kind):
    class Broken(Loader):
        def load_state_dict(self, state):
            if state["position"] == 7:
                raise IndexError("past the end of the data")

    def load(groups, **companions):
        kernels.load_checkpoint(tmp_path, model, optimizer_for(kind, model, groups), **companions)

    model, saved, scheduler = nn.Linear(2, 2), Broken(), Loader()
    saved.position = 7
    optimizer = optimizer_for(kind, model, [{"params": model.weight}, {"params": model.bias}])
    kernels.save_checkpoint(tmp_path, model, optimizer, 0, loader=saved, scheduler=scheduler)
    nn.init.zeros_(model.weight)
    scheduler.position = 3
    with pytest.raises(ValueError, match="is in another parameter group"):
        load([{"params": model.bias}, {"params": model.weight}])
    with pytest.raises(ValueError, match="does not fit"):
        load(None)
    with pytest.raises(ValueError, match="saved without scaler="):
        load(None, scaler=Loader())
    with pytest.raises(ValueError, match="its loader is a Broken, and this one a Loader"):
        load(None, loader=Loader())
    with pytest.raises(TypeError, match="which a DataLoader lacks"):
        load(None, loader=torch.utils.data.DataLoader([1]))
    with pytest.raises(IndexError):
        load([{"params": model.weight}, {"params": model.bias}], scheduler=scheduler, loader=Broken())
    assert not model.weight.any() and scheduler.position == 3


def test_any_flipped_bit_or_missing_file_is_refused(tmp_path):
    model, draw = nn.Linear(20, 20), random.Random(0)
    optimizer = ShardedAdamW(model)
    folder = kernels.save_checkpoint(tmp_path, model, optimizer, 1)
    nn.init.zeros_(model.weight)
    for file in sorted(folder.iterdir()):
        whole = file.read_bytes()
        for place in [0, len(whole) - 1, *draw.sample(range(len(whole)), 30), None]:
            if place is None:
                file.unlink()
            else:
                file.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << draw.randrange(8)]) + whole[place + 1 :])
            with pytest.raises(ValueError, match="is damaged"):
                kernels.load_checkpoint(tmp_path, model, optimizer)
        file.write_bytes(whole)
    assert not model.weight.any()
    assert kernels.load_checkpoint(tmp_path, model, optimizer) == 1 and model.weight.any()


@pytest.mark.slow
def test_a_save_that_fails_on_one_rank_says_why_and_leaves_nothing(pool, tmp_path):
    def save_linear(step=1):
        model = nn.Linear(100, 100)
        kernels.save_checkpoint(tmp_path, model, ShardedAdamW(model), step)

    def on_a_full_disk(good_writes):
        outcomes = [None] * good_writes + [OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))]
        with mock.patch("os.fsync", side_effect=outcomes if dist.get_rank() == 1 else None):
            save_linear()

    def with_small_files():
        """A real failure in the middle of torch.save, which reports it as "unexpected pos"."""
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000 if dist.get_rank() == 1 else before[0], before[1]))
        try:
            save_linear()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    error_on_every_rank(pool, lambda: save_linear(5 + dist.get_rank()), r"same step, but they pass \[5, 6, 7\]")
    error_on_every_rank(pool, lambda: on_a_full_disk(0), "the disk is full .rank 1")
    error_on_every_rank(pool, lambda: on_a_full_disk(1), "the disk is full .rank 1")
    error_on_every_rank(pool, with_small_files, "rank 1 met OSError.*File too large")
    assert list(tmp_path.iterdir()) == []
    pool.run(save_linear)


def test_a_failed_read_names_the_rank_that_met_it(pool, tmp_path):
    def load():
        from torch.distributed.checkpoint import FileSystemReader

        model = nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        kernels.save_checkpoint(tmp_path, model, optimizer, 1)
        read = mock.Mock(side_effect=OSError("stale handle")) if dist.get_rank() == 1 else FileSystemReader.read_data
        with mock.patch.object(FileSystemReader, "read_data", read):
            kernels.load_checkpoint(tmp_path, model, optimizer)

    error_on_every_rank(pool, load, "is damaged: rank 1 met OSError: stale handle")


@pytest.mark.parametrize("kind", ["NAdam in bfloat16", "sparse momentum"])
def test_state_of_another_kind_than_its_parameter_resumes_exactly(tmp_path, kind):
    def make():
        torch.manual_seed(0)
        if kind == "sparse momentum":
            return (table := nn.Embedding(5, 3, sparse=True)), torch.optim.SGD(table.parameters(), 0.1, momentum=0.5)
        return (table := nn.Embedding(5, 3).bfloat16()), torch.optim.NAdam(table.parameters(), 0.1)

    def train(table, optimizer, rows):
        for row in rows:
            optimizer.zero_grad()
            table(torch.tensor([row])).square().sum().backward()
            optimizer.step()
        state = optimizer.state[table.weight].values()
        return table.weight, [each.to_dense() for each in state if torch.is_tensor(each)]

    unbroken, resumed = make(), make()
    train(*unbroken, [0, 1])
    kernels.save_checkpoint(tmp_path, *unbroken, 2)
    kernels.load_checkpoint(tmp_path, *resumed)
    found, expected = (train(*each, [2, 3]) for each in (resumed, unbroken))
    torch.testing.assert_close(found[0], expected[0], rtol=0, atol=0)
    assert sorted(map(str, found[1])) == sorted(map(str, expected[1]))
    with pytest.raises(TypeError, match="Expected one optimizer, not a list"):
        kernels.save_checkpoint(tmp_path, unbroken[0], [unbroken[1]], 3)
