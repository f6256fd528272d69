import copy
import math
import pickle
import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from optimizer_steps import build, run, sliced_transfers, weights
from samegrad.kernels import (
    Pipeline,
    ShardedAdamW,
    all_reduce_gradients,
    check_replicas,
    replicas,
    sliced_gather,
    sliced_scatter,
)
from samegrad.kernels.zero import core
from samegrad.kernels.zero.core import PARTS
from samegrad.workloads import gpt
from samegrad.workloads.mesh import make_mesh
from steps import assert_exact
from support import error_on_every_rank


def reference(steps, max_norm=None):
    return weights(gpt.train_alone(steps, max_norm)[0])


@pytest.mark.parametrize("max_norm", [None, 0.1])
@pytest.mark.parametrize("size", [pytest.param(1, marks=pytest.mark.slow), 3, 4])
def test_sharded_adamw_equals_adamw(sized_pool, max_norm):
    assert_exact(sized_pool.run(lambda: run(*build(), range(5), max_norm=max_norm)), reference(5, max_norm))


def test_bf16_weights_follow_float32_masters_and_a_scheduler(pool):
    def train():
        model = torch.nn.Linear(3, 3).bfloat16()  # unseeded: the replicas start apart
        torch.nn.init.ones_(model.bias)
        optimizer = ShardedAdamW(model, lr=2e-3, weight_decay=0)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.5)
        for _ in range(20):
            optimizer.zero_grad()
            model(torch.ones(3).bfloat16()).sum().backward()
            optimizer.step()
            scheduler.step()
        return model.bias.tolist(), optimizer.shards["master"].dtype, check_replicas(model).ok

    # A step of 1e-3 is below bf16's resolution at 1, so without master weights nothing would move.
    assert pool.run(train) == [([torch.tensor(0.98).bfloat16().item()] * 3, torch.float32, True)] * 3


def random_training(seed):
    """Random shapes, groups, windows and unused parameters, with gradients set by hand. Returns both sides' state."""
    draw, rank, size = random.Random(seed), dist.get_rank(), dist.get_world_size()
    torch.manual_seed(seed)
    shapes = draw.choices([(), (0,), (1,), (7,), (3, 5), (2, 3, 2, 2)], k=draw.randint(1, 5))
    ours = [torch.randn(shape, dtype=draw.choice([torch.float64, torch.complex128])) for shape in [(2,), *shapes]]
    ours = [each.to(memory_format=torch.channels_last) if each.ndim == 4 else each for each in ours]
    ours = [nn.Parameter(each, requires_grad=draw.random() < 0.7) for each in ours]
    theirs, cut, max_norm = copy.deepcopy(ours), draw.randint(1, len(ours)), draw.choice([None, 0.5, math.inf])

    def groups(parameters):
        return [
            {"params": parameters[:cut]},
            {"params": parameters[cut:], "lr": 0.3, "weight_decay": 0, "maximize": True},
        ]

    sharded, plain = ShardedAdamW(groups(ours), lr=0.1), torch.optim.AdamW(groups(theirs), lr=0.1)
    for step in range(5):
        for index, (own, other) in enumerate(zip(ours, theirs)):
            chance = 1 if index == 0 and step == 1 else draw.choice([0, 0.5, 1])
            on_ranks = {each: torch.randn_like(own) for each in range(size) if draw.random() < chance}
            own.grad, other.grad = on_ranks.get(rank), sum(on_ranks.values()) / size if on_ranks else None
        with mock.patch.multiple(core, CPU_WINDOW=draw.choice([8, 20, 1000]), _WORTH_OWN_WINDOWS=2 + 5 * step):
            sharded.step(max_norm=max_norm)
        if max_norm is not None and any(each.grad is not None for each in theirs):
            torch.testing.assert_close(sharded.grad_norm, nn.utils.clip_grad_norm_(theirs, max_norm))
        plain.step()
        if step == 2:  # a new optimizer takes over
            state = sharded.gather_state()
            sharded = ShardedAdamW(groups(ours), lr=0.1)
            sharded.scatter_state(state)
    return [each.detach() for each in ours], [each.detach() for each in theirs]


@pytest.mark.slow
def test_random_training_equals_adamw(pool):
    pool.guard = False  # it would take most of the time, over thousands of tiny messages
    for on_rank in pool.run(lambda: [random_training(seed) for seed in range(12)]):
        for seed, (ours, theirs) in enumerate(on_rank):
            torch.testing.assert_close(ours, theirs, rtol=1e-11, atol=1e-12, msg=lambda text, s=seed: f"{s}: {text}")


def test_all_replicas_start_from_the_first_ranks_frozen_weights_and_buffers(pool):
    def start():
        torch.manual_seed(dist.get_rank())
        model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4, dtype=torch.cfloat))
        model.register_buffer("projection", torch.randn(3, 1).expand(3, 2))
        model.register_buffer("own", torch.tensor(dist.get_rank()), persistent=False)
        before = copy.deepcopy(model.state_dict())
        ShardedAdamW(model)
        return before, model.state_dict(), int(model.own)

    before, after, own = zip(*pool.run(start))
    torch.testing.assert_close(list(after), [before[0]] * 3, rtol=0, atol=0)
    assert own == (0, 1, 2)


def test_a_layer_can_move_to_a_group_of_its_own():
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2)).double()
    other = copy.deepcopy(model)
    for net, optimizer in ((model, ShardedAdamW(model)), (other, torch.optim.AdamW(other[1].parameters()))):
        for step in range(4):
            if step == 2:
                optimizer.add_param_group({"params": net[0].requires_grad_(True).parameters(), "lr": 0.1})
            optimizer.zero_grad()
            net(torch.ones(2).double()).square().sum().backward()
            optimizer.step()
        with pytest.raises(ValueError, match="more than one parameter group"):
            optimizer.add_param_group({"params": net[0].weight})
    assert_exact(weights(model), weights(other))


def one_step(edit=lambda model, optimizer: None, **options):
    model = nn.Linear(4, 4)
    optimizer = ShardedAdamW(model)
    model(torch.eye(4)[dist.get_rank()]).sum().backward()
    with torch.no_grad():
        edit(model, optimizer)
    optimizer.step(**options)


@torch.enable_grad()
def drop_and_go_on(model, _):
    if look(model.weight) * dist.get_rank():
        model.zero_grad()
    model(torch.ones(4)).sum().backward()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: one_step(lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 0.1)),
            "changed by _?(foreach_)?mul_",
        ),
        (lambda: one_step(lambda model, _: model.bias.add_(dist.get_rank())), "bias was changed outside"),
        (lambda: one_step(lambda _, optimizer: optimizer.param_groups[0].update(lr=dist.get_rank())), "learning rates"),
        (
            lambda: one_step(lambda model, optimizer: look(model.weight) * dist.get_rank() and optimizer.zero_grad()),
            "Only some ranks have called zero_grad",
        ),
        (lambda: one_step(drop_and_go_on), "Only some ranks have called zero_grad"),
        (
            lambda: one_step(lambda model, _: look(model.weight) * dist.get_rank() and model.zero_grad()),
            "changed by only some ranks",
        ),
        (
            lambda: one_step(lambda model, optimizer: optimizer.state[model.bias].update(step=dist.get_rank())),
            "reset the same parameters",
        ),
        (lambda: one_step(max_norm=dist.get_rank() - 1), "max_norm must be at least 0"),
        (lambda: ShardedAdamW(nn.Linear(2, 2 + dist.get_rank())), "must hold the same parameters"),
        (lambda: ShardedAdamW(nn.Linear(2, 2, device="meta")), "meta device"),
        (lambda: ShardedAdamW([{"params": nn.Linear(2, 2).parameters(), "amsgrad": True}]), "amsgrad"),
        (lambda: ShardedAdamW(nn.Linear(2, 2), lr=math.nan), "must be at least 0"),
    ],
)
def test_misuse_fails_on_every_rank(pool, call, message):
    error_on_every_rank(pool, call, message)


def edited_step(edit, dtype=torch.float64):
    """The ranks' gradients differ, but have one norm. Returns the norm of their mean after the edit, twice."""
    model = nn.Linear(3, 3, bias=False, dtype=dtype)
    optimizer = ShardedAdamW(model)
    model(torch.eye(3, dtype=dtype)[dist.get_rank()]).sum().backward()
    edit(model.weight)
    optimizer.step(max_norm=math.inf)
    assert type(model.weight.grad) is torch.Tensor
    dist.all_reduce(model.weight.grad)
    return float(optimizer.grad_norm), float(model.weight.grad.norm() / 3)


def in_turn(*edits):
    return lambda weight: [edit(weight) for edit in edits]


def look(weight):
    return float(weight.grad.norm())


def clip(weight):
    nn.utils.clip_grad_norm_(weight, 0.1)


def look_through_numpy(weight):
    return np.linalg.norm(weight.grad.detach().cpu().numpy())


def clip_through_numpy(weight):
    weight.grad.numpy()[:] *= 0.1 / look_through_numpy(weight)


def accumulate(weight):
    weight.sum().backward()


def test_edits_that_commute_with_the_mean_are_allowed(pool):
    edits = [
        lambda weight: weight.grad.data.mul_(0.3 + dist.get_rank()),
        lambda weight: setattr(weight, "grad", weight.grad * torch.ones(3, 3).tril() / 7),
        in_turn(lambda weight: print(weight.grad.norm()), lambda weight: weight.grad[1:].div_(3)[0].zero_()),
        in_turn(look, lambda weight: weight.grad.div_(torch.tensor(37 + dist.get_rank())).div_(torch.tensor(5.0))),
        in_turn(look, lambda weight: weight.grad.mul_(torch.ones(3, 3).tril()).masked_fill_(torch.eye(3) > 0, 0)),
        in_turn(lambda weight: dist.get_rank() or look(weight), lambda weight: weight.grad.mul_(0.5)),
        lambda weight: torch.compile(look, backend="eager")(weight),
        lambda weight: torch.compile(lambda: weight.sum().backward(), backend="eager")(),
        lambda weight: nn.utils.clip_grad_norm_(weight, math.inf),
        lambda weight: nn.utils.clip_grad_value_(weight, 100),
        lambda weight: dist.all_reduce(weight.grad),
        in_turn(all_reduce_gradients, clip),
        lambda weight: (copy.deepcopy(weight.grad), pickle.loads(pickle.dumps(weight.grad))),
        in_turn(look_through_numpy, lambda weight: weight.grad.mul_(0.5), look_through_numpy),
        in_turn(look_through_numpy, lambda weight: weight.grad.data[1:].div_(3), accumulate, look_through_numpy),
        in_turn(look_through_numpy, lambda weight: setattr(weight, "grad", weight.grad / 4)),
        lambda weight: weight.grad.clone().numpy().sort(),
        in_turn(all_reduce_gradients, clip_through_numpy),
    ]
    for on_rank in pool.run(lambda: [edited_step(edit) for edit in edits]):
        assert [found for found, _ in on_rank] == pytest.approx([expected for _, expected in on_rank], rel=1e-12)


def test_clipping_is_refused_however_it_is_written(pool):
    edits = [
        clip,
        in_turn(clip, lambda weight: weight.grad[0].zero_()),
        lambda weight: weight.grad.data.mul_(0.1 / weight.grad.norm().item()),
        lambda weight: setattr(weight, "grad", weight.grad / weight.grad.norm()),
        lambda weight: setattr(weight, "grad", weight.grad.clamp(max=0.5)),
        lambda weight: nn.utils.clip_grad_value_(weight, 0.5),
        lambda weight: weight.grad.view(-1)[: 3 * (dist.get_rank() == 1)].clamp_(max=0.5),
        lambda weight: weight.grad.div_(float(round(look(weight)) + dist.get_rank())),  # as large norms in bfloat16 are
        lambda weight: look(weight) * dist.get_rank() > 2 and weight.grad.zero_(),
        lambda weight: weight.grad.__setitem__(weight.grad > 0.5, 0.5),
    ]

    def refuse_all():
        for edit in edits:
            with pytest.raises(ValueError, match="own gradient of weight was changed"):
                edited_step(edit, torch.bfloat16)
        model = nn.Linear(3, 3, bias=False)
        optimizer = ShardedAdamW(model)
        [model.weight.grad] = torch.autograd.grad(model(torch.eye(3)[dist.get_rank()]).sum(), model.weight)
        clip(model.weight)
        with pytest.raises(ValueError, match="an edit in place"):
            optimizer.step()

    pool.run(refuse_all)


def test_clipping_through_numpy_is_refused(pool):
    def clip_later(weight):
        array = np.asarray(weight.grad)
        weight.grad.div_(2)
        accumulate(weight)
        array.clip(max=1.2, out=array)

    def clip_a_copy(weight):
        (clone := weight.grad.clone()).numpy()[:] *= 0.1 / look(weight)
        weight.grad.copy_(clone)

    edits = [
        clip_through_numpy,
        in_turn(clip_through_numpy, lambda weight: weight.grad.mul_(0.5)),
        in_turn(clip_through_numpy, accumulate),
        lambda weight: dist.get_rank() == 1 and clip_through_numpy(weight),
        lambda weight: torch.from_numpy(weight.grad.data.ravel()[:3].numpy()).clamp_(max=0.5),
        clip_later,
        clip_a_copy,
    ]

    def refuse_all():
        for edit in edits:
            with pytest.raises(ValueError, match="own gradient of weight was changed by a write through NumPy"):
                edited_step(edit)

    pool.run(refuse_all)


def test_the_core_alone_equals_adamw(pool):
    def train():
        model = gpt.GPT()
        slices = core.Slices(dict(model.named_parameters()), None)
        for step in range(3):
            model.zero_grad()
            gpt.step_loss(model, step, dist.get_rank(), 3).backward()
            slices.step(
                dict.fromkeys(slices.parameters, core.Settings(1e-3, 0.9, 0.999, 1e-8, 1e-2)), core.Clipping(0.1)
            )
        return weights(model)

    assert_exact(pool.run(train), reference(3, 0.1))


def test_state_that_a_script_resets_starts_afresh_as_in_torch(pool):
    def train(sharded):
        torch.manual_seed(0)
        model, batches = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).double(), torch.randn(7, 3, 3).double()
        optimizer = (ShardedAdamW if sharded else torch.optim.AdamW)(model.parameters(), lr=0.1)
        resets = [
            lambda: optimizer.state.pop(model[1].weight),
            lambda: [state["exp_avg"].zero_() for state in optimizer.state.values()],
            optimizer.state.clear,
            lambda: optimizer.state[model[0].weight].update(exp_avg=torch.arange(9.0).view(3, 3).double()),
            lambda: [setattr(each, "data", each * 2) for state in optimizer.state.values() for each in state.values()],
        ]
        for rows, reset in zip(batches, [list, *resets, list]):
            optimizer.zero_grad()
            model(rows[dist.get_rank()] if sharded else rows).square().mean().backward()
            optimizer.step()
            reset()
        return weights(model)

    assert_exact(pool.run(train, True), train(False))


def test_rows_added_to_an_embedding_train_as_if_they_had_never_been_used(pool):
    def train(sharded):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 2), nn.Linear(2, 1)).double()
        table, spare = model[0].weight, model[0].weight.detach().clone()
        table.data = spare[: 4 if sharded else 9].clone()
        optimizer = (ShardedAdamW if sharded else torch.optim.AdamW)(model.parameters(), lr=0.1, weight_decay=0)
        for rows in (6, 6, 9):
            table.data = torch.cat([table.data, spare[len(table) : rows]])
            tokens = torch.arange(rows).view(3, -1)
            optimizer.zero_grad()
            model(tokens[dist.get_rank()] if sharded else tokens).square().mean().backward()
            optimizer.step()
        return weights(model)

    assert_exact(pool.run(train, True), train(False))


@pytest.mark.parametrize("size", [4])
def test_the_norm_and_an_overflow_span_all_parts_of_the_model(sized_pool):
    def train(schedule=None):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 8)).double()
        model[3].weight, scale = model[0].weight, nn.Parameter(torch.tensor(1.5).double())
        batches, norms = torch.randint(8, (3, 2, 8)), []

        def loss_fn(output, target):
            return nn.functional.cross_entropy(scale * output, target)

        if schedule is None:
            optimizer = torch.optim.AdamW([*model.parameters(), scale], 0.05)
            for inputs, targets in batches:
                optimizer.zero_grad()
                loss_fn(model(inputs), targets).backward()
                norms.append(nn.utils.clip_grad_norm_([*model.parameters(), scale], 0.5))
                optimizer.step()
            return weights(model) | {"norms": torch.stack(norms)}
        mesh = make_mesh(torch.device("cpu"), dp=2, pp=2)
        pipeline = Pipeline(model, mesh, loss_fn, microbatches=2, schedule=schedule)
        with pytest.raises(ValueError, match="belongs to the pipeline stage"):
            ShardedAdamW(pipeline.parameters(), dist.group.WORLD)
        optimizer, scaler = ShardedAdamW([*pipeline.parameters(), scale], lr=0.05), torch.amp.GradScaler("cpu")
        for index, batch in enumerate([batches[0], *batches]):
            optimizer.zero_grad()
            pipeline.step(*batch.chunk(2, dim=1)[mesh["dp"].get_local_rank()], scaler=scaler)
            if index == 0 and dist.get_rank() == 3:
                next(pipeline.parameters()).grad.fill_(math.inf)
            scaler.step(optimizer, max_norm=0.5)
            scaler.update()
            norms.append(optimizer.grad_norm)
        found, weight = pipeline.weights() | {"norms": torch.stack(norms[1:])}, next(pipeline.parameters())
        optimizer.zero_grad()
        if mesh["pp"].get_local_rank() == 1:  # one stage's refusal is every stage's
            weight.data = weight.data[:, :1].clone()
        with pytest.raises(ValueError, match="which its moments do not fit"):
            optimizer.step(max_norm=0.5)
        return found

    for schedule in ("1F1B", "ZBV"):
        assert_exact(sized_pool.run(train, schedule), train())
    assert_exact(sized_pool.run(lambda: run(*build(tp=2), range(3), max_norm=0.1)), reference(3, 0.1))


@pytest.mark.parametrize("unscale_first", [False, True])
def test_all_ranks_skip_and_lower_their_scale_together(pool, unscale_first):
    def train(sharded):
        torch.manual_seed(0)
        model, data = nn.Linear(4, 4), torch.randn(6, 3, 2, 4)
        data[1, 0, 0, 0] = data[4, 2, 0, 0] = math.inf
        optimizer = ShardedAdamW(model, lr=0.1) if sharded else torch.optim.AdamW(model.parameters(), 0.1)
        scaler, scales = torch.amp.GradScaler("cpu", growth_interval=2), []
        for rows in data[:, dist.get_rank()] if sharded else data:
            optimizer.zero_grad()
            scaler.scale(model(rows).square().mean()).backward()
            if unscale_first or not sharded:
                scaler.unscale_(optimizer)
            if sharded:
                scaler.step(optimizer, max_norm=0.5)
            else:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return weights(model), scales

    expected_weights, expected_scales = train(False)
    assert len(set(expected_scales)) > 1
    for found, scales in pool.run(train, True):
        torch.testing.assert_close(found, expected_weights)
        assert scales == expected_scales


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 3, 4])
def test_sliced_transfers_equal_torchs(sized_pool):
    sized_pool.guard = False  # it would take most of the time, over thousands of tiny messages
    assert (
        sized_pool.run(lambda: [seed for seed in range(30) if not sliced_transfers(seed)])
        == [[]] * sized_pool.world_size
    )


def test_no_message_is_larger_than_a_slice(pool):
    pool.run(
        lambda: sliced_scatter(
            torch.ones(9, 1001), None if dist.get_rank() else [torch.ones(9, 1001)] * 3, slice_bytes=1000
        )
    )
    assert max(event.bytes for event in pool.trace().events) == 1000


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sliced_gather(torch.ones(2)), "expected 3, got 0"),
        (lambda: sliced_gather(torch.ones(2), dst=5), "Rank 5 is not in the group"),
        (
            lambda: sliced_gather(torch.ones(2), None if dist.get_rank() else [torch.ones(3)] * 3),
            r"not torch.float32 \[3\]",
        ),
        (
            lambda: sliced_scatter(torch.ones(2 + dist.get_rank()), None if dist.get_rank() else [torch.ones(2)] * 3),
            "same shape",
        ),
        (
            lambda: build()[1].scatter_state({"step": 1} | {part: {} for part in PARTS}),
            "master of embed.weight is None",
        ),
    ],
)
def test_bad_transfers_fail_on_every_rank(pool, call, message):
    error_on_every_rank(pool, call, message)


@pytest.mark.parametrize("size", [4, pytest.param(8, marks=pytest.mark.slow)])
def test_the_whole_state_under_tensor_parallelism(sized_pool):
    def round_trip():
        model, optimizer, mesh = build(tp=2)
        run(model, optimizer, mesh, range(2))
        states, found = [optimizer.gather_state(), optimizer.gather_state(sliced=False)], []
        for sliced in (True, False):
            model, optimizer, mesh = build(tp=2, seed=5)
            optimizer.scatter_state(states[0], sliced=sliced)
            states.append(optimizer.gather_state())
            found.append(run(model, optimizer, mesh, range(2, 4)))
        return states, found, check_replicas(model, mesh.get_group("dp")).ok

    states, found, same = zip(*sized_pool.run(round_trip))
    assert all(same) and all(each == [None] * 4 for each in states[2:])
    assert_exact([each for on_rank in found for each in on_rank], reference(4))
    model, optimizer = gpt.train_alone(2)
    for first, *others in states[:2]:
        assert first["step"] == 2
        torch.testing.assert_close(others, [first] * 3, rtol=0, atol=0)
    for part in PARTS[1:]:
        halves = torch.cat([on_rank[0][part]["blocks.0.up.weight"] for on_rank in states[:2]])
        assert_exact({part: halves}, {part: optimizer.state[model.blocks[0].up.weight][part]})


@pytest.mark.parametrize(("flipped", "odd"), [([], {}), ([0], [0]), ([2], [2]), ([0, 1], None)])
@pytest.mark.parametrize("size", [4])
def test_a_single_flipped_bit(sized_pool, flipped, odd):
    def check():
        model = gpt.GPT()
        model.norm.bias.data[0] = torch.nan
        model.head.weight.data.view(torch.int64)[3, 5] ^= int(dist.get_rank() in flipped)
        return check_replicas(model)

    reports = sized_pool.run(check)
    assert [report.odd for report in reports] == [{"head.weight": odd} if flipped else {}] * 4
    assert [report.matches_rank_0 for report in reports] == [(rank in flipped) == (0 in flipped) for rank in range(4)]
    assert ("no majority, [0, 1] against [2, 3]" in str(reports[0])) == (odd is None)
    assert reports[0].plot().axes


@pytest.mark.parametrize("size", [4])
def test_shards_are_not_replicas(sized_pool):
    error_on_every_rank(sized_pool, lambda: check_replicas(build(tp=2)[0]), "query.weight is sharded")


def test_a_hash_sees_every_element_and_no_stride(monkeypatch):
    monkeypatch.setattr(replicas, "_BLOCK", 4)
    tensor = torch.arange(42.0).view(2, 3, 7)
    assert replicas.hash_tensor(tensor) == replicas.hash_tensor(tensor.mT.contiguous().mT)
    others = [tensor.flatten().index_fill(0, torch.tensor(index), -0.0).view(2, 3, 7) for index in range(42)]
    assert len({replicas.hash_tensor(each) for each in [tensor, tensor.view(6, 7), *others]}) == 44
