import contextlib
import functools
import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import samegrad
from pipeline_steps import llama_training, mlp_pipeline, mlp_step
from samegrad.kernels import MixtureOfExperts, Pipeline, llama_layers
from samegrad.kernels._common.graph import leaves_of
from samegrad.kernels.pipeline import core
from samegrad.kernels.pipeline.trial import LayerTrial, _MovedOnUse, passes_of
from samegrad.plots.schedule import bubble, logical_time, plot_schedule
from samegrad.workloads import mlp
from samegrad.workloads.llama import tiny_llama
from samegrad.workloads.mesh import make_mesh
from steps import Recomputed, assert_exact, assert_pairs_exact
from support import assert_next_cell_is_right, error_on_every_rank, shared_pool


@pytest.fixture(params=[4])
def size(request):
    """As a parameter, it puts these tests beside the others on four ranks, whose workers have made their imports."""
    return request.param


@pytest.fixture
def pool(size):
    return shared_pool(size)


@pytest.mark.parametrize("mode", ["ddp", *(pytest.param(each, marks=pytest.mark.slow) for each in ("fsdp", "bf16"))])
@pytest.mark.parametrize("schedule", Pipeline.schedules)
def test_every_schedule_with_every_kind_of_data_parallelism(pool, schedule, mode):
    found, losses = zip(*pool.run(mlp_step, (2, 2), schedule, mode, microbatches=8 if mode == "ddp" else 4))
    tolerance = 2e-2 if mode == "bf16" else 1e-12
    report = samegrad.compare(found, mlp.mlp_reference(), tolerance=tolerance)
    report.assert_ok()
    assert (report.max_error > 1e-4) == (mode == "bf16")
    inputs, targets = mlp.make_rows()
    assert losses == pytest.approx([F.mse_loss(mlp.make_mlp()(inputs), targets).item()] * 4, rel=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_any_mesh_and_layer_count(pool, seed):
    draw = random.Random(seed)
    shape, schedule = [(1, 4), (2, 2), (4, 1)][seed % 3], Pipeline.schedules[seed % len(Pipeline.schedules)]
    each = draw.choice([1, 3]) if schedule.startswith(("Interleaved", "Looped")) else None
    layers = shape[1] * (each or 2) + draw.randrange(4)
    options = {"layers": layers, "stages_per_rank": each, "rows": 64}
    found, _ = zip(*pool.run(mlp_step, shape, schedule, draw.choice(["ddp", "fsdp"]), **options))
    assert_exact(found, mlp.mlp_reference(64, layers))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "schedule", "mode", "settings"),
    [
        ((2, 2), "1F1B", "ddp", {}),
        ((2, 2), "Interleaved1F1B", "fsdp", {}),
        ((2, 2), "ZBV", "fsdp", {}),
        ((2, 2), "InterleavedZeroBubble", "ddp", {"family": "qwen3"}),
        ((1, 4), "GPipe", "ddp", {"tie_word_embeddings": False}),
        ((4, 1), "LoopedBFS", "fsdp", {}),
    ],
)
def test_a_llama_trains_as_in_one_process(pool, shape, schedule, mode, settings):
    assert_pairs_exact(pool.run(llama_training, shape, schedule, mode, **settings))


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"family": "mistral", "sliding_window": 5},
        {"family": "qwen2", "sliding_window": 5, "use_sliding_window": True, "max_window_layers": 1},
    ],
    ids=["llama", "mistral", "qwen2"],
)
def test_llama_layers_give_the_models_own_logits(settings, attention):
    model, ids = tiny_llama(attn_implementation=attention, **settings), torch.arange(24).view(2, 12)
    torch.testing.assert_close(torch.nn.Sequential(*llama_layers(model))(ids), model(ids).logits)


@pytest.mark.slow
def test_llama_layers_take_lora_and_refuse_what_they_would_skip():
    import peft

    adapted = peft.get_peft_model(tiny_llama(), peft.LoraConfig(init_lora_weights=False, lora_dropout=0.5))
    layers, ids = llama_layers(adapted), torch.arange(12).view(2, 6)
    torch.testing.assert_close(torch.nn.Sequential(*layers).eval()(ids), adapted(ids).logits)
    prompted = peft.get_peft_model(tiny_llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    hooked = tiny_llama()
    hooked.register_forward_pre_hook(lambda module, inputs: (inputs[0].flip(1),))
    for model in (prompted, hooked):
        with pytest.raises(ValueError, match="own forward"):
            llama_layers(model)
    with pytest.raises(TypeError, match="not a Sequential"):
        llama_layers(mlp.make_mlp())


@pytest.mark.slow
def test_llama_layers_spare_the_step_its_trial_unless_a_term_has_been_kept():
    plain, hooked, kept = tiny_llama(), tiny_llama(), []
    hooked.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: kept.append(output.sum()))
    assert [any(passes_of(model, llama_layers(model))) for model in (plain, hooked)] == [True, False]


def try_layers(model, rows, layers=None):
    LayerTrial(model, layers or list(model), rows.device, own_forward=True, independent_rows=True).check([rows])


def test_a_trial_leaves_the_model_on_its_device_and_draws_no_random_numbers():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.LayerNorm(4))
    rows = torch.randn(2, 4)
    before = torch.get_rng_state()
    try_layers(model, rows)
    assert torch.equal(torch.get_rng_state(), before)
    with _MovedOnUse(list(model.parameters()), torch.device("meta")):
        output = model(rows.to("meta"))
    assert output.is_meta and model[0].weight.is_cpu and set(leaves_of(output)) == set(model.parameters())


class RandomExperts(torch.nn.Module):
    """Each row is on its own, but which numbers it draws depends on the other rows."""

    def __init__(self):
        super().__init__()
        self.dropout = torch.nn.Dropout()

    def forward(self, rows):
        output = rows * torch.tensor([[random.random()] for _ in rows])
        for chosen in (rows[:, 0] > 0, rows[:, 0] <= 0):
            output[chosen] = self.dropout(output[chosen])
        return output


def test_a_trial_does_not_take_randomness_for_rows_that_affect_one_another():
    model, before = torch.nn.Sequential(RandomExperts()), random.getstate()
    rows = torch.tensor([[-1.0] * 64, [1.0] * 64])
    try_layers(model, rows)
    assert random.getstate() == before


class Apply(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, rows):
        return self.function(self, rows)


def test_a_trial_sees_a_little_mixing_in_the_stages_mode_and_does_not_pass_what_it_cannot_run():
    rows = torch.randn(2, 4)
    model = torch.nn.Sequential(Apply(lambda self, rows: rows + 1e-2 * self.training * rows.mean(dim=0)))
    trial = LayerTrial(model, list(model), rows.device, own_forward=False, independent_rows=True)
    try_layers(model.eval(), rows)
    with pytest.raises(ValueError, match="depends on the other rows"):
        trial.check([rows])
    with pytest.raises(ValueError, match=r"could not be tried.*KeyError"):
        try_layers(Apply(lambda _, rows: {}["mask"]), rows, [torch.nn.Identity()])


def test_the_core_alone_gives_one_process_s_gradient(pool):
    def build():
        model = mlp.make_mlp(4)
        return model.append(model[0])  # tied across the first and the last stage

    def step():
        mesh = make_mesh(samegrad.current_device(), dp=2, pp=2)
        inputs, targets = (each.chunk(2)[mesh["dp"].get_local_rank()] for each in mlp.make_rows())
        pipeline = core.PipelineCore(core.cut(build(), 2), mesh, "1F1B", 4)
        pipeline.prepare(inputs)
        loss = pipeline.step(inputs, targets, F.mse_loss, 1 / 4)
        return loss, pipeline.grad_norm(), [parameter.grad for parameter in pipeline.parameters()]

    model, (inputs, targets) = build(), mlp.make_rows()
    (loss := F.mse_loss(model(inputs), targets)).backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters()])
    expected = [(loss, norm, [each.grad for each in half.parameters()]) for half in (model[:3], model[3:])]
    torch.testing.assert_close(pool.run(step), expected * 2, rtol=1e-11, atol=1e-13)


def test_the_norm_of_float32_gradients_is_summed_in_float64(pool):
    def norm():
        mesh = make_mesh(samegrad.current_device(), dp=2, pp=2)
        pipeline = core.PipelineCore(core.cut(mlp.make_mlp(4).float(), 2), mesh, "1F1B", 4)
        for parameter in pipeline.parameters():
            parameter.grad = torch.full_like(parameter, 2.0**70)  # its square is beyond float32
        return float(pipeline.grad_norm())

    numbers = sum(each.numel() for each in mlp.make_mlp(4).parameters())
    assert pool.run(norm) == pytest.approx([2.0**70 * numbers**0.5] * 4, rel=1e-12)


CLASS_WEIGHTS = torch.arange(1.0, 6.0, dtype=torch.float64)
MEANS = {
    "ignored": F.cross_entropy,
    "padding and smoothing": lambda out, y: F.cross_entropy(out, y.relu(), ignore_index=0, label_smoothing=0.1) / 3,
    "class weights": lambda out, y: F.cross_entropy(out, y, weight=CLASS_WEIGHTS),
    "masked": lambda out, y: (F.cross_entropy(out, y, reduction="none") * (y > 0)).mean(),
    "summed over a constant": lambda out, y: F.cross_entropy(out, y, reduction="sum") / len(y),
    "with a term that is off": lambda out, y: F.cross_entropy(out, y) + 0.0 * out.square().mean(),
    "in a reentrant checkpoint": lambda out, y: checkpoint(torch.square, out, use_reentrant=True).mean(),
    "without NaN": lambda out, y: F.cross_entropy(out, y).nan_to_num(),
    "selected": lambda out, y: out[y >= 0].square().mean(),
}
NOT_MEANS = {
    "pass count=": lambda out, y: (out[:, 0] * (y > 0)).sum() / (y > 0).sum().clamp(min=1),
    "sum, and pass count=": lambda out, y: F.cross_entropy(out, y) + out.square().mean(),
    "plain sum": lambda out, y: (out[:, 0] * (y >= 0) / (y >= 0).double().mean().clamp(min=0.1)).mean(),
    "by another number": lambda out, y: F.cross_entropy(
        out, y, weight=1 / (1 + y.relu().bincount(minlength=5)).double()
    ),
    "must give a mean": lambda out, y: out.square().sum(),
    "it must give a sum": lambda out, y: out.square().mean() + 1e-4 * out.abs().sum(),
    "not a mean or a sum": lambda out, y: out.square().mean().sqrt(),
}


def classify(loss_fn, mode="ddp", microbatches=2):
    """The microbatches have 1, 0, 4 and 3 targets."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 5)).double()
    inputs, targets = torch.randn(16, 3).double(), torch.tensor([1, *[-100] * 7, 0, 2, 3, 4, 0, 1, -100, 2])
    mesh = make_mesh(samegrad.current_device(), dp=2, pp=2)
    pipeline = Pipeline(model, mesh, loss_fn, microbatches=microbatches, schedule="GPipe", data_parallel=mode)
    loss = pipeline.step(*(each.chunk(2)[mesh["dp"].get_local_rank()] for each in (inputs, targets)))
    (expected := loss_fn(model(inputs), targets)).backward()
    return pipeline.gradients() | {"loss": loss}, {n: p.grad for n, p in model.named_parameters()} | {"loss": expected}


def test_a_mean_is_weighted_by_its_targets_or_refused(pool):
    for loss_fn, mode in zip(MEANS.values(), itertools.cycle(["ddp", "fsdp"])):
        assert_pairs_exact(pool.run(lambda loss_fn=loss_fn, mode=mode: [classify(loss_fn, mode)]))
    for message, loss_fn in NOT_MEANS.items():
        error_on_every_rank(pool, lambda loss_fn=loss_fn: classify(loss_fn), message)
    error_on_every_rank(pool, lambda: classify(NOT_MEANS["not a mean or a sum"], microbatches=1), "not a mean")


def test_weights_that_are_normalised_in_each_microbatch_are_refused_at_any_step(pool):
    def loss_fn(output, target):
        weights = (target > 0) / (target > 0).double().mean()
        return (F.cross_entropy(output, target, reduction="none") * weights).mean()

    def train(rows):
        mesh, targets = make_mesh(samegrad.current_device(), dp=4, pp=1), torch.ones(rows).long()
        torch.manual_seed(0)
        model, inputs = torch.nn.Sequential(torch.nn.Linear(3, 4)).double(), torch.randn(rows, 3).double()
        pipeline = Pipeline(model, mesh, loss_fn, microbatches=max(rows // 4, 1))
        pipeline.step(inputs, targets)
        targets[4] = torch.distributed.get_rank()
        with pytest.raises(ValueError, match="pass count="):
            pipeline.step(inputs, targets)

    pool.run(train, 8)
    error_on_every_rank(pool, lambda: train(1), "One row cannot show")


def test_a_term_that_is_warmed_up_from_zero_is_tried_once_it_counts(pool):
    def train():
        def loss_fn(output, target):
            return F.mse_loss(output, target) + share * output.std(dim=0).mean()

        pipeline = Pipeline(mlp.make_mlp(), make_mesh(samegrad.current_device(), dp=2, pp=2), loss_fn, microbatches=2)
        for share in (0, 0, 0.01):
            with pytest.raises(ValueError, match="not a mean or a sum") if share else contextlib.nullcontext():
                pipeline.step(*mlp.make_rows())

    pool.run(train)


def test_a_weight_of_zero_does_not_hide_rows_that_mix():
    model = torch.nn.Sequential(Apply(lambda _, rows: rows - rows.mean(dim=0)), torch.nn.Linear(4, 4, bias=False))
    model[1].weight.data.zero_()
    with pytest.raises(ValueError, match="depends on the other rows"):
        try_layers(model, torch.randn(2, 4))
    assert not model[1].weight.any()


def test_the_stages_follow_the_model_s_switches_and_names(pool):
    def train():
        model, mesh = mlp.make_mlp(4), make_mesh(samegrad.current_device(), dp=2, pp=2)
        model[0] = checkpoint_wrapper(model[0])
        model.append(Apply(lambda self, rows: rows * (1 + self.training)))
        pipeline, (inputs, targets) = Pipeline(model.eval(), mesh, F.mse_loss, microbatches=2), mlp.make_rows()
        replace = functools.partial(model.load_state_dict, pipeline.weights(), assign=True)
        for change in (model.train, replace, lambda: model[1].requires_grad_(False), model.eval):
            change()
            pipeline.zero_grad()
            model.zero_grad()
            pipeline.step(inputs, targets)
            F.mse_loss(model(inputs), targets).backward()
            expected = {
                name: each.grad for name, each in model.state_dict(keep_vars=True).items() if each.requires_grad
            }
            torch.testing.assert_close(pipeline.gradients(), expected)
        model.load_state_dict(pipeline.weights())
        model.zero_grad()
        pipeline = Pipeline(model, mesh, F.mse_loss, microbatches=2)
        torch.nn.init.zeros_(next(model[2].parameters()))
        with pytest.raises(ValueError, match="changed after the Pipeline had copied it"):
            pipeline.step(inputs, targets)

    pool.run(train)


def test_the_layers_are_tried_in_each_mode_and_without_the_model_s_weights(pool):
    def train():
        model = mlp.make_mlp(2).extend(
            [torch.nn.RReLU(), Apply(lambda self, rows: rows - self.training * rows.mean(0))]
        )
        model[-1].eval()
        mesh = make_mesh(samegrad.current_device(), dp=2, pp=2)
        first, second = (Pipeline(model, mesh, F.mse_loss, microbatches=2) for _ in range(2))
        first.step(*mlp.make_rows())
        model.train()
        with pytest.raises(ValueError, match="depends on the other rows"):
            first.step(*mlp.make_rows())
        model.to("meta")[-1].eval()
        assert second.step(*mlp.make_rows()).isfinite()

    pool.run(train)


def test_an_auxiliary_loss_that_a_layer_stores_is_not_dropped(pool):
    def train(uses_it):
        def store(layer, rows):
            layer.aux = rows.square().mean()
            return rows

        model = mlp.make_mlp(2).insert(1, Apply(store))
        model[1].aux, mesh = 0.0, make_mesh(samegrad.current_device(), dp=2, pp=2)
        loss_fn = (lambda output, target: F.mse_loss(output, target) + model[1].aux) if uses_it else F.mse_loss
        for _ in range(2):
            Pipeline(model, mesh, loss_fn, microbatches=2).step(*mlp.make_rows())

    pool.run(train, False)
    error_on_every_rank(pool, lambda: train(True), "something that a layer has stored")


class Collector:
    def __init__(self):
        self.terms = []

    def __call__(self, module, inputs, output):
        self.terms.append(inputs[0].square().mean() + output.square().mean())


@pytest.mark.parametrize("way", ["global list", "list in the layer", "hook", "latest term"])
def test_an_auxiliary_loss_in_a_list_is_refused_at_every_attempt(pool, way):
    def train():
        model, collector = mlp.make_mlp(4), Collector()

        def append(layer, rows):
            vars(layer).get("terms", collector.terms).append(rows.square().mean())
            return rows * 2

        def loss_fn(output, target):
            terms = collector.terms[-1:] if way == "latest term" else collector.terms[:]
            collector.terms.clear()
            return F.mse_loss(output, target) + sum(terms)

        if way == "hook":
            model[0].register_forward_hook(collector)
        else:
            model.insert(4 if way == "latest term" else 1, layer := Apply(append))
        if way == "list in the layer":
            layer.terms = collector.terms
        mesh = make_mesh(samegrad.current_device(), dp=2, pp=2)
        pipeline = Pipeline(model, mesh, loss_fn, microbatches=2, data_parallel="fsdp")
        for _ in range(2):
            with pytest.raises(ValueError, match="something that a layer has stored"):
                pipeline.step(*mlp.make_rows())
        assert not pipeline.gradients()

    pool.run(train)


class AddAuxiliaryLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, loss):
        return rows

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_ones(())


class Gated(torch.nn.Linear):
    """Its term reaches only its own weights, and only in training mode."""

    def __init__(self, *sizes, weight=1.0):
        super().__init__(*sizes)
        self.factor = weight

    def forward(self, rows):
        balance = self.factor * super().forward(rows.detach()).softmax(dim=1).mean(dim=0).square().sum()
        return AddAuxiliaryLoss.apply(rows, balance) if self.training else rows


def hooked(hook):
    def layer(_, rows):
        if (rows := rows.clone()).requires_grad:
            rows.register_hook(functools.partial(hook, rows.detach()))
        return rows

    return Apply(layer)


def in_reentrant_checkpoint(inner):
    outer = Apply(lambda self, rows: checkpoint(self.inner, rows, use_reentrant=True))
    outer.inner = inner
    return outer


@pytest.mark.parametrize(
    ("make_layer", "place", "mode", "message"),
    [
        (lambda: Gated(16, 4), 0, "ddp", "adds a term of its own"),
        (lambda: Gated(16, 4, weight=0.0), 2, "ddp", "adds a term of its own"),  # as at the start of a warm-up
        (lambda: hooked(lambda rows, gradient: gradient / (gradient.norm() + 1e-8)), 2, "ddp", "normalises"),
        (lambda: in_reentrant_checkpoint(Gated(16, 4)), 4, "fsdp", "adds a term of its own"),
        (lambda: hooked(lambda rows, gradient: gradient + 1e-9 * rows), 3, "fsdp", "adds a term of its own"),
        (lambda: hooked(lambda rows, gradient: gradient - gradient.mean(dim=0)), 1, "ddp", "depends on the other rows"),
        (lambda: hooked(lambda rows, gradient: gradient - 1e-6 * gradient.mean(dim=0)), 2, "fsdp", "the other rows"),
    ],
)
def test_a_backward_that_adds_a_term_or_mixes_rows_is_refused(pool, make_layer, place, mode, message):
    def train():
        torch.manual_seed(0)
        model = mlp.make_mlp(4).insert(place, make_layer().double())
        mesh = make_mesh(samegrad.current_device(), dp=2, pp=2)
        pipeline = Pipeline(model, mesh, F.mse_loss, microbatches=4, data_parallel=mode)
        with pytest.raises(ValueError, match=message):
            pipeline.step(*mlp.make_rows())
        assert not pipeline.gradients()
        torch.testing.assert_close(pipeline.weights(), dict(model.state_dict()))

    pool.run(train)


def around(function):
    layer = Apply(function)
    layer.inner = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Tanh(), torch.nn.Linear(16, 16))
    return layer


def selectively_checkpointed(layer, rows):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    return checkpoint(layer.inner, rows, use_reentrant=False, context_fn=contexts)


def slope(layer, rows):
    return torch.func.grad(lambda each: layer.inner(each).sin().sum())(rows)


UNUSUAL_BACKWARDS = {
    "writes .grad itself": lambda: Recomputed(torch.nn.Linear(16, 16)),
    "logs a logarithm": lambda: hooked(lambda rows, gradient: math.log(gradient.norm()) and None),
    "is inside the forward": lambda: around(slope),
    "recomputes selectively": lambda: around(selectively_checkpointed),
}


@pytest.mark.parametrize(("schedule", "mode"), [("1F1B", "fsdp"), ("InterleavedZeroBubble", "ddp")])
@pytest.mark.parametrize("name", UNUSUAL_BACKWARDS)
def test_an_unusual_backward_is_right_from_the_first_step(pool, name, schedule, mode):
    def train():
        torch.manual_seed(0)
        model = mlp.make_mlp(4).insert(3, UNUSUAL_BACKWARDS[name]().double())
        mesh, (inputs, targets) = make_mesh(samegrad.current_device(), dp=2, pp=2), mlp.make_rows()
        pipeline = Pipeline(model, mesh, F.mse_loss, microbatches=4, schedule=schedule, data_parallel=mode)
        pipeline.step(*(each.chunk(2)[mesh["dp"].get_local_rank()] for each in (inputs, targets)))
        F.mse_loss(model(inputs), targets).backward()
        expected = {name: each.grad for name, each in model.named_parameters()}
        torch.testing.assert_close(pipeline.gradients(), expected, rtol=0, atol=1e-13)

    pool.run(train)


def test_a_forward_that_calls_backward_is_refused_and_leaves_no_gradient():
    layer = around(lambda self, rows: self.inner(rows.detach()).sum().backward() or rows)
    with pytest.raises(ValueError, match=r"calls backward\(\)"):
        try_layers(torch.nn.Sequential(layer), torch.randn(2, 16))
    assert all(each.grad is None for each in layer.parameters())


def test_a_mask_that_passes_between_layers_outside_their_output_is_refused_only_across_stages():
    left, rows = {}, torch.randn(2, 4, generator=torch.Generator().manual_seed(0))
    layers = [Apply(lambda _, rows: left.update(mask=rows > 0) or rows), Apply(lambda _, rows: rows * left["mask"])]
    layers += [torch.nn.Dropout(), torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.Tanh()]
    LayerTrial(torch.nn.Sequential(*layers), layers, rows.device, False, True, stages=3).check([rows])
    with pytest.raises(ValueError, match="an earlier stage has left"):
        LayerTrial(torch.nn.Sequential(*layers), layers, rows.device, False, True, stages=6).check([rows])


def test_a_term_added_in_the_backward_is_right_for_a_whole_batch_and_tried_in_each_mode(pool):
    def train():
        torch.manual_seed(0)
        model, mesh = mlp.make_mlp(4).insert(1, Gated(16, 4).double()), make_mesh(samegrad.current_device(), dp=1, pp=4)
        inputs, targets = mlp.make_rows()[0], torch.tensor([3, -100, 1, 7] * 8)
        whole = Pipeline(model, mesh, F.cross_entropy, microbatches=1, schedule="GPipe")
        whole.step(inputs, targets)
        F.cross_entropy(model(inputs), targets).backward()
        torch.testing.assert_close(whole.gradients(), {name: each.grad for name, each in model.named_parameters()})
        split = Pipeline(model.eval(), mesh, F.cross_entropy, microbatches=4)
        split.step(inputs, targets)
        model.train()
        with pytest.raises(ValueError, match="adds a term of its own"):
            split.step(inputs, targets)

    pool.run(train)


def test_a_leaf_that_the_last_stage_makes_for_itself_is_not_taken_for_a_lost_parameter(pool):
    def step():
        model = mlp.make_mlp().insert(0, Apply(lambda _, rows: rows.detach().requires_grad_()))
        pipeline = Pipeline(model, make_mesh(samegrad.current_device(), dp=4, pp=1), F.mse_loss, microbatches=2)
        pipeline.step(*(each.chunk(4)[torch.distributed.get_rank()] for each in mlp.make_rows()))
        return list(pipeline.gradients().values())

    torch.testing.assert_close(pool.run(step), [list(mlp.mlp_reference().values())] * 4, rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize(
    ("place", "schedule", "mode"), [("forward", "1F1B", "fsdp"), ("backward", "ZBV", "fsdp"), ("loss", "GPipe", "ddp")]
)
def test_an_exception_on_one_rank_is_raised_on_all_and_changes_nothing(pool, place, schedule, mode):
    def step():
        broken = []

        def fail(here, tensor):
            if here in broken and torch.distributed.get_rank() == 3:
                raise ValueError("Out of memory")
            return tensor

        def layer(_, rows):
            if rows.requires_grad:
                rows.register_hook(lambda gradient: fail("backward", gradient))
            return fail("forward", rows)

        model, mesh = mlp.make_mlp(), make_mesh(samegrad.current_device(), dp=2, pp=2)
        model[5] = torch.nn.Sequential(model[5], Apply(layer))
        options = {"microbatches": 4, "schedule": schedule, "data_parallel": mode}
        pipeline = Pipeline(model, mesh, lambda output, target: fail("loss", F.mse_loss(output, target)), **options)
        batch = [each.chunk(2)[mesh["dp"].get_local_rank()] for each in mlp.make_rows()]
        pipeline.step(*batch)
        broken.append(place)
        with pytest.raises(ValueError, match="Out of memory"):
            pipeline.step(*batch)
        broken.clear()
        pipeline.step(*batch)
        return [gradient / 2 for gradient in pipeline.gradients().values()]

    torch.testing.assert_close(pool.run(step), [list(mlp.mlp_reference().values())] * 4, rtol=1e-11, atol=1e-13)


def test_an_overflow_in_one_stage_makes_all_skip_the_step(pool):
    def train():
        mesh, scaler = make_mesh(samegrad.current_device(), dp=2, pp=2), torch.amp.GradScaler("cpu", 64.0)
        pipeline = Pipeline(mlp.make_mlp(), mesh, F.mse_loss, microbatches=2)
        batch = [each.chunk(2)[mesh["dp"].get_local_rank()] for each in mlp.make_rows()]
        optimizer, weight = torch.optim.SGD(pipeline.parameters(), 0.1), next(pipeline.parameters())
        for overflows in (True, False):
            optimizer.zero_grad()
            if overflows and torch.distributed.get_rank() == 0:
                weight.grad = torch.full_like(weight, torch.inf)
            pipeline.step(*batch, scaler=scaler)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 32
        return pipeline.gradients()

    assert_exact(pool.run(train), mlp.mlp_reference())


def test_a_rank_that_trains_nothing_keeps_its_scaler_in_step(pool):
    def train():
        model, scaler = mlp.make_mlp(2), torch.amp.GradScaler("cpu", 64.0)
        model[0].requires_grad_(False)
        pipeline = Pipeline(model, make_mesh(samegrad.current_device(), dp=2, pp=2), F.mse_loss, microbatches=2)
        optimizer, (inputs, targets) = torch.optim.SGD(pipeline.parameters(), 0.1), mlp.make_rows()
        for factor in (1, torch.inf, 1):
            optimizer.zero_grad()
            pipeline.step(inputs, targets * factor, scaler=scaler)
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale()

    assert pool.run(train) == [32] * 4


def test_data_parallel_ranks_may_have_different_numbers_of_rows(pool):
    def step():
        pipeline, mesh = mlp_pipeline((2, 2), "GPipe")
        pipeline.step(*(each.split([8, 24])[mesh["dp"].get_local_rank()] for each in mlp.make_rows()))
        return pipeline.gradients()

    assert_exact(pool.run(step), mlp.mlp_reference())


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
@pytest.mark.parametrize("schedule", ["1F1B", "InterleavedZeroBubble"])
def test_frozen_stages_and_stages_without_parameters(pool, schedule, mode):
    def build():
        first, second = mlp.make_mlp(2)
        return torch.nn.Sequential(first.requires_grad_(False), torch.nn.Tanh(), second, torch.nn.Tanh())

    def step():
        mesh = make_mesh(samegrad.current_device(), dp=2, pp=2)
        pipeline = Pipeline(build(), mesh, F.mse_loss, microbatches=2, schedule=schedule, data_parallel=mode)
        pipeline.step(*(each.chunk(2)[mesh["dp"].get_local_rank()] for each in mlp.make_rows()))
        return pipeline.gradients()

    model, (inputs, targets) = build(), mlp.make_rows()
    F.mse_loss(model(inputs), targets).backward()
    assert_exact(pool.run(step), model)


def test_layers_are_split_evenly():
    for layers in range(1, 20):
        for count in range(1, layers + 1):
            spans = core.split_evenly(range(layers), count)
            assert [layer for span in spans for layer in span] == list(range(layers))
            assert len(spans) == count and max(map(len, spans)) - min(map(len, spans)) <= 1


def unseeded():
    model = mlp.make_mlp(seed=torch.distributed.get_rank())
    Pipeline(model, make_mesh(samegrad.current_device(), dp=2, pp=2), F.mse_loss, microbatches=2)


def wrapped_already():
    model = torch.nn.Sequential(*map(torch.nn.parallel.DistributedDataParallel, mlp.make_mlp(2)))
    Pipeline(model, make_mesh(samegrad.current_device(), dp=2, pp=2), F.mse_loss, microbatches=2)


def experts_over_ranks():
    experts = MixtureOfExperts(4, 4, 4, mesh=make_mesh(samegrad.current_device(), dp=2, ep=2))
    model = torch.nn.Sequential(experts, torch.nn.Identity())
    Pipeline(model, make_mesh(samegrad.current_device(), dp=2, pp=2), F.mse_loss, microbatches=2)


def rows_by_rank(counts, **options):
    mlp_pipeline((2, 2), "GPipe")[0].step(*mlp.make_rows(counts[torch.distributed.get_rank()]), **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mlp_pipeline((1, 4), "1F1B", microbatches=3), "at least 4 microbatches, not 3"),
        (lambda: mlp_pipeline((2, 2), "DualPipeV", microbatches=3), "at least 4 microbatches"),
        (lambda: mlp_pipeline((2, 2), "Interleaved1F1B", microbatches=5), "multiple of 2"),
        (lambda: mlp_pipeline((1, 4), "ZBV", layers=7), "8 stages from 7 layers"),
        (lambda: mlp_pipeline((2, 3), "GPipe"), "dp 2 × pp 3 does not fit 4 ranks"),
        (lambda: mlp_pipeline((2, 2), "GPipe", stages_per_rank=2), "exactly 1 stage a rank"),
        (lambda: mlp_pipeline((2, 2), "gpipe"), "one of GPipe, 1F1B"),
        (lambda: mlp_pipeline((2, 2), ["GPipe", "1F1B"][torch.distributed.get_rank() // 3]), "the same arguments"),
        (experts_over_ranks, "experts with mesh=None"),
        (unseeded, "different weights"),
        (wrapped_already, "Pass the plain model"),
        (lambda: rows_by_rank([8, 8, 9, 9]), "9 rows do not split into 8"),
        (lambda: rows_by_rank([8, 8, 8, 16]), "same inputs and targets"),
        (lambda: rows_by_rank([8] * 4, count=[-1, 8][torch.distributed.get_rank() % 2]), "targets, and count"),
    ],
)
def test_bad_requests_fail_on_every_rank_before_any_blocks(pool, call, message):
    error_on_every_rank(pool, call, message)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
def test_a_step_that_fails_midway_leaves_the_pipeline_usable(pool, mode):
    def prepare():
        pipeline, mesh = mlp_pipeline((2, 2), "1F1B", mode)
        batch = [each.chunk(2)[mesh["dp"].get_local_rank()] for each in mlp.make_rows()]
        pipeline.step(*batch)
        vars(__import__("__main__")).update(pipeline=pipeline, batch=batch)

    pool.run(prepare)
    pool.execute("class Trap(list):\n    def append(self, action):\n        assert rank or action.microbatch < 4")
    with pytest.raises(samegrad.WorkerError):
        pool.execute("pipeline.step(*batch, record=Trap())")
    assert_next_cell_is_right(pool)
    pool.execute("pipeline.step(*batch);")
    assert_exact(pool.pull("pipeline.gradients()"), {name: 2 * g for name, g in mlp.mlp_reference().items()})


@pytest.mark.parametrize(
    ("schedule", "expected"), [("GPipe", 3 / 11), ("1F1B", 3 / 11), ("Interleaved1F1B", 3 / 19), ("ZBV", 3 / 51)]
)
def test_the_recorded_bubble_follows_its_formula(pool, schedule, expected):
    def record():
        mlp_pipeline((1, 4), schedule)[0].step(*mlp.make_rows(), record=(actions := []))
        return actions

    actions = [action for on_rank in pool.run(record) for action in on_rank]
    assert bubble(logical_time(actions)) == pytest.approx(expected)
    assert len(plot_schedule(actions, logical=schedule != "GPipe").axes) == 2
    with pytest.raises(ValueError, match="missing"):
        logical_time([action for action in actions if action.rank != 1])
