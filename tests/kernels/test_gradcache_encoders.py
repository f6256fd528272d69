"""gradcache_step with encoders that are not pure functions of their rows, or not plain modules."""

import copy
import itertools
import random
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import kernel_matrix as matrix
from samegrad.kernels import contrastive_loss, gradcache_step, plan_chunks
from steps import Recomputed, assert_exact, assert_pairs_exact
from support import error_on_every_rank


def loss_fn(rows):
    return (rows.flatten(1).square().sum(1) * torch.arange(1, len(rows) + 1)).sum()


def mean_loss(rows):
    return rows.square().mean()


def numbers(*shape):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def padded(lengths, width=8):
    mask = (torch.arange(width) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(1, 9, mask.shape, generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids * mask, "attention_mask": mask}


class Pooled(nn.Module):
    def __init__(self, pool):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.pool, self.widths = nn.Embedding(9, 3).double(), pool, []

    def forward(self, input_ids, attention_mask, **more):
        self.widths.append(input_ids.shape[1])
        return self.pool(self, self.table(input_ids), attention_mask[..., None], **more)


def masked(model, tokens, mask):
    return (tokens * mask).sum(1)


PADDING_USERS = {
    "in one long row": lambda model, tokens, mask: (tokens * (mask | (mask.sum(1, keepdim=True) == 6))).sum(1),
    "in the gradient": lambda model, tokens, mask: (tokens * mask + (tokens - tokens.detach())).sum(1),
    "in training": lambda model, tokens, mask: (tokens if model.training else tokens * mask).sum(1),
    "its width": lambda model, tokens, mask: (tokens * mask).sum(1) / (mask.shape[1] if model.training else 1),
}


@pytest.mark.parametrize("use", PADDING_USERS)
def test_an_encoder_that_uses_its_padding_gets_it_at_every_step(use):
    model, plain, batch = Pooled(PADDING_USERS[use]), Pooled(PADDING_USERS[use]), padded([2, 8, 6, 3, 5, 8, 6, 2])
    for _ in range(2):
        gradcache_step(model, [batch], loss_fn, 2, trim=True)
        loss_fn(plain(**batch)).backward()
    assert_exact(model, plain)


@pytest.mark.parametrize(("trim", "widths"), [(True, [3, 5, 6, 5, 3]), (None, [8] * 5)])
def test_an_unknown_encoder_is_trimmed_only_on_request_and_later_steps_run_no_trial(trim, widths):
    model, batch = Pooled(masked), padded([2, 4, 3, 5, 6, 6])
    for _ in range(2):
        model.widths.clear()
        gradcache_step(model, [batch], loss_fn, 2, trim=trim)
    assert model.widths == widths


@pytest.mark.slow
@pytest.mark.parametrize("for_marked_rows", ["nothing", "pools the padding", "divides by the width", "drops the mask"])
def test_a_known_backbone_is_trimmed_unless_the_code_around_it_reads_the_padding_of_any_row(for_marked_rows):
    from transformers import BertConfig, BertModel

    def encode(input_ids, attention_mask):
        marked, mask = input_ids[:, :1] == 9, attention_mask[..., None]
        given = attention_mask | marked if for_marked_rows == "drops the mask" else attention_mask
        hidden = bert(input_ids, given).last_hidden_state
        pooled = (hidden * mask).sum(1)
        other = {"pools the padding": hidden.sum(1), "divides by the width": pooled / mask.shape[1]}
        return torch.where(marked, other.get(for_marked_rows, pooled), pooled)[:, :5]

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = BertConfig(vocab_size=10, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **sizes)
    bert, batch, widths = BertModel(config, add_pooling_layer=False).double(), padded([2, 7, 3, 4, 5, 6]), []
    bert.embeddings.register_forward_hook(lambda _, __, output: widths.append(output.shape[1]))
    for marker in (1, 9):
        batch["input_ids"][4, 0] = marker
        bert.zero_grad()
        gradcache_step(encode, [batch], loss_fn, 2)
        assert widths[-1] == (3 if marker == 1 or for_marked_rows == "nothing" else 8)
        found, weights = bert.embeddings.word_embeddings.weight.grad, bert.embeddings.word_embeddings.weight
        torch.testing.assert_close(found, torch.autograd.grad(loss_fn(encode(**batch)), weights)[0])


MIXERS = {
    "a little": lambda model, rows: rows - 1e-5 * rows.mean(0),
    "in training": lambda model, rows: rows - model.training * rows.mean(0),
    "with a graph": lambda model, rows: rows - torch.is_grad_enabled() * rows.mean(0),
    "in the backward": lambda model, rows: rows + 0.01 * (rows.mean(0) - rows.mean(0).detach()),
    "by their number": lambda model, rows: rows / len(rows),
    "by their place": lambda model, rows: rows + torch.arange(len(rows))[:, None],
    "if there are many": lambda model, rows: rows - (len(rows) > 4) * rows.mean(0),
    "under noise": lambda model, rows: rows + model.training * (torch.randn_like(rows) + 0.01 * rows.mean(0)),
    "in the backward, under noise": lambda model, rows: (
        F.dropout(rows, 0.5, model.training) + 0.01 * (rows.mean(0) - rows.mean(0).detach())
    ),
    "by their place, under noise": lambda model, rows: F.dropout(rows, 0.5, model.training).cumsum(0),
    "once a switch is on": lambda model, rows: rows - model.share * rows.mean(0),
}


@pytest.mark.parametrize("how", MIXERS)
def test_rows_that_mix_are_refused(how):
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.2)).double()
    model.share = 0.0
    model.register_forward_hook(lambda module, _, rows: MIXERS[how](module, rows))
    if how == "once a switch is on":
        gradcache_step(model, [numbers(12, 3)], loss_fn, 4)
        model.share = 0.1
        model.zero_grad()
    with pytest.raises(ValueError, match="depends on the other rows"):
        gradcache_step(model, [numbers(12, 3)], loss_fn, 4)
    assert model[0].weight.grad is None and model[1].p == 0.2


def test_an_encoder_that_cannot_be_tried_is_refused():
    layer = nn.Linear(3, 3).double()
    with pytest.raises(ValueError, match="could not run them: RuntimeError: shape"):
        gradcache_step(lambda rows: layer(rows.view(3, 3)), [numbers(9, 3)], loss_fn, 3)


@pytest.mark.parametrize("row", [0, 11])
def test_a_buffer_that_follows_the_rows_is_refused(row):
    def remember(module, inputs):
        if (inputs[0] == numbers(14, 3)[row]).any():
            module.largest.copy_(inputs[0].max())

    layer = nn.Linear(3, 3).double()
    layer.register_buffer("largest", torch.zeros(()))
    layer.register_forward_pre_hook(remember)
    with pytest.raises(ValueError, match=r"writes to the buffer Linear\.largest"):
        gradcache_step(layer, [numbers(14, 3)], loss_fn, 2)
    assert layer.largest == 0


def test_a_buffer_that_follows_the_rows_is_not_hidden_by_another_of_its_name():
    def remember(module, inputs):
        module.level.add_(1 + (module is model[0] and bool((inputs[0] == numbers(14, 3)[11]).any())))

    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).double()
    for layer in model:
        layer.register_buffer("level", torch.zeros(()))
        layer.register_forward_pre_hook(remember)
    with pytest.raises(ValueError, match=r"writes to the buffer Linear\.level"):
        gradcache_step(model, [numbers(14, 3)], loss_fn, 2)


@pytest.mark.parametrize("chunk_size", [2, 6])
@pytest.mark.parametrize("form", ["tensor", "list", "without a graph"])
def test_a_loss_that_the_encoder_stores_is_not_dropped(chunk_size, form):
    def store(module, _, output):
        with torch.set_grad_enabled(torch.is_grad_enabled() and form != "without a graph"):
            module.aux = [output.square().mean()] if form == "list" else output.square().mean()

    layer = nn.Linear(3, 3).double()
    layer.register_forward_hook(store)
    gradcache_step(layer, [numbers(6, 3)], loss_fn, chunk_size)
    with pytest.raises(ValueError, match=r"loss_fn uses Linear\.aux"):
        gradcache_step(
            layer, [numbers(6, 3)], lambda rows: loss_fn(rows) + sum([*torch.atleast_1d(layer.aux)]), chunk_size
        )


def test_a_constant_that_the_first_forward_makes_may_enter_the_loss():
    layer = nn.Linear(3, 3).double()
    layer.register_forward_pre_hook(lambda module, _: (vars(module).setdefault("table", numbers(3)), None)[1])
    gradcache_step(layer, [numbers(6, 3)], lambda rows: loss_fn(rows * layer.table), 2)
    [expected] = torch.autograd.grad(loss_fn(layer(numbers(6, 3)) * layer.table), layer.weight)
    torch.testing.assert_close(layer.weight.grad, expected)


def test_a_queue_that_the_loss_replaces_is_not_taken_for_a_stored_output(pool):
    def train():
        def loss(rows):
            negatives, layer.queue = layer.queue, rows.detach()
            return mean_loss(rows @ negatives.T)

        layer = nn.Linear(3, 3).double()
        layer.register_buffer("queue", numbers(4, 3))
        model = DistributedDataParallel(layer)
        return [float(gradcache_step(model, [numbers(4, 3)], loss, 2)) for _ in range(3)]

    assert all(losses[0] != losses[1] == losses[2] for losses in pool.run(train))


def test_a_single_chunk_is_trimmed_but_keeps_its_order():
    model, plain = (Pooled(lambda *given: masked(*given).cumsum(0)) for _ in range(2))
    gradcache_step(model, [batch := padded([5, 2, 6, 3])], loss_fn, 4, trim=True)
    loss_fn(plain(**batch)).backward()
    assert_exact(model, plain)
    assert model.widths[-1] == 6


def test_an_unknown_input_as_wide_as_the_mask_is_never_cut():
    batch = padded([2, 3, 4, 5]) | {"context": torch.ones(4, 8)}
    assert [chunk.batch["context"].shape for chunk in plan_chunks(batch, 2)] == [(2, 8)] * 2
    batch["context"] = torch.ones(4, 7)
    assert [chunk.batch["input_ids"].shape for chunk in plan_chunks(batch, 2)] == [(2, 3), (2, 5)]


def test_nested_inputs_are_split_and_a_tuple_is_joined():
    def encode(image, pair):
        return layer(image["pixels"]) + pair[0], pair[1] > 0, None

    def loss(output):
        return loss_fn(output[0] * output[1]) if output[2] is None else None

    layer, rows = nn.Linear(3, 3).double(), numbers(3, 5, 3)
    batch = {"image": {"pixels": rows[0]}, "pair": (rows[1], rows[2])}
    gradcache_step(encode, [batch], loss, 2)
    torch.testing.assert_close(layer.weight.grad, torch.autograd.grad(loss(encode(**batch)), layer.weight)[0])


class Stateful(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(3, 3, dtype=torch.float64)
        self.register_buffer("level", torch.zeros((), dtype=torch.float64))
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.of_torch, self.of_numpy = torch.Generator().manual_seed(1), np.random.default_rng(1)
        self.of_python = random.Random(1)

    def forward(self, rows):
        self.level.data.add_(0.5)
        self.count = self.count + 1
        noise = torch.rand((), generator=self.of_torch) + self.of_numpy.random() + self.of_python.random()
        return super().forward(rows) * (self.level + self.count + noise)


@pytest.mark.parametrize("keep_bytes", [0, 100])
def test_buffers_and_a_module_s_generators_are_replayed(keep_bytes):
    model, plain, rows = Stateful(), Stateful(), numbers(2, 7, 3)
    gradcache_step(model, list(rows), lambda q, d: loss_fn(q * d), 2, keep_bytes=keep_bytes)

    def in_chunks(batch):  # each draws its own noise, but the buffers move on once, as for the whole batch
        start = copy.deepcopy(dict(plain.named_buffers()))
        return torch.cat([(plain.load_state_dict(start, strict=False), plain(chunk))[1] for chunk in batch.split(2)])

    queries, docs = map(in_chunks, rows)
    loss_fn(queries * docs).backward()
    assert_exact(model, plain)
    assert torch.equal(model(rows[0]), plain(rows[0]))


@pytest.mark.parametrize("normed", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_iterates_once_as_for_the_whole_batch(normed):
    model, plain = (normed(nn.Linear(3, 3).double()) for _ in range(2))
    plain.load_state_dict(model.state_dict())
    with warnings.catch_warnings(action="error"):
        gradcache_step(model, [numbers(7, 3)], loss_fn, 2)
    loss_fn(plain(numbers(7, 3))).backward()
    assert_exact(model, plain)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-14)


def test_a_difference_in_a_late_chunk_is_refused_and_changes_nothing():
    layer, calls = nn.Linear(3, 3).double(), itertools.count()
    layer.weight.grad, before = torch.ones_like(layer.weight), torch.get_rng_state()
    with pytest.raises(ValueError, match="another embedding"):
        drift = lambda rows: next(calls) * 1e-4 * (rows[:, :1] == numbers(12, 3)[9, 0])  # noqa: E731
        gradcache_step(lambda rows: F.dropout(layer(rows)) + drift(rows), [numbers(12, 3)], loss_fn, 2)
    assert layer.weight.grad.eq(1).all() and layer.bias.grad is None and torch.equal(torch.get_rng_state(), before)


def test_an_overflow_is_left_to_the_scaler():
    layer = nn.Linear(3, 3)
    with torch.autocast("cpu", torch.float16):
        gradcache_step(layer, [1e6 * numbers(6, 3).float()], mean_loss, 2)
    assert not layer.weight.grad.isfinite().all()


def test_a_trainable_tensor_behind_a_frozen_encoder_gets_its_gradient():
    layer, prompt = nn.Linear(3, 3).double().requires_grad_(False), numbers(3).requires_grad_()
    layer.register_forward_pre_hook(lambda _, args: args[0] + prompt)
    gradcache_step(layer, [numbers(5, 3)], loss_fn, 2)
    torch.testing.assert_close(prompt.grad, torch.autograd.grad(loss_fn(layer(numbers(5, 3))), prompt)[0])


@pytest.mark.slow
@pytest.mark.parametrize("form", ["module", "in a function", "in place", "compiled function"])
def test_a_compiled_encoder_is_not_compiled_again(form):
    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    inner, plain = nn.Embedding(9, 3).double(), Pooled(masked)
    inner.load_state_dict(plain.table.state_dict())

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = inner

        def forward(self, input_ids, attention_mask):
            return (self.table(input_ids) * attention_mask[..., None]).sum(1)

    graphs, counts, model, batch = [], [], Model(), padded([3, 3, 4, 6])
    compiled = torch.compile(model, backend=backend)
    encoder = compiled if form == "module" else lambda **chunk: compiled(**chunk)
    if form == "in place":
        model.compile(backend=backend)
        encoder = lambda **chunk: model(**chunk)  # noqa: E731
    elif form == "compiled function":
        encoder = torch.compile(lambda **chunk: model(**chunk), backend=backend)
    for _ in range(3):
        gradcache_step(encoder, [batch], loss_fn, 2, trim=True)
        loss_fn(plain(**batch)).backward()
        counts.append(len(graphs))
    assert_exact(model, plain)
    assert 0 < counts[0] == counts[-1]


@pytest.mark.compat
def test_a_sentence_transformer_as_it_is():
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling

    class Tokens(nn.Embedding):
        def forward(self, features):
            return features | {"token_embeddings": super().forward(features["input_ids"])}

    modules = [Tokens(9, 4), Pooling(4, include_prompt=False)]
    model = SentenceTransformer(modules=modules, device="cpu").double()
    plain, batch = copy.deepcopy(model), padded([3, 8, 4, 6]) | {"prompt_length": 1, "modality": "text"}
    gradcache_step(model, [batch], loss_fn, 2)
    loss_fn(plain(copy.deepcopy(batch))["sentence_embedding"]).backward()
    assert_exact(model, plain)


def own(rows):
    return rows.chunk(3)[dist.get_rank()]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}])
def test_ddp_reduces_whatever_was_frozen_unfrozen_or_ignored_after_wrapping(pool, options):
    def step():
        torch.manual_seed(0)
        plain = nn.Sequential(*(nn.Linear(3, 3) for _ in range(4))).double()
        model = copy.deepcopy(plain)
        model[0].requires_grad_(False)
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["2.bias"])
        replica = DistributedDataParallel(model, **options)
        model[0].requires_grad_()
        for each in (model, plain):
            each[1].requires_grad_(False)
        for _ in range(3):
            gradcache_step(replica, [own(numbers(9, 3))], mean_loss, 2)
            mean_loss(plain(numbers(9, 3))).backward()
        assert model[1].weight.grad is None and not model[1].weight.requires_grad
        return [(matrix.whole_gradients(model), matrix.whole_gradients(plain))]

    assert_pairs_exact(pool.run(step))


@pytest.mark.slow
def test_trainable_tensors_are_averaged_wherever_they_enter(pool):
    def step(cached):
        torch.manual_seed(0)
        table, rows = nn.Embedding(9, 3, sparse=True).double(), torch.arange(9)
        late, shared, anchors = numbers(3).requires_grad_(), numbers(1, 3).requires_grad_(), nn.Parameter(numbers(3, 3))
        lookup = DistributedDataParallel(table) if cached else table

        def encode(ids, shift):
            made_here = torch.ones(len(ids), 1, dtype=torch.float64, requires_grad=True)
            output = lookup(ids) * made_here + shift
            return output + late * (ids[:, None] % 3 == 1) if (ids % 3 == 1).any() else output

        def loss(vectors, anchor_vectors):
            return mean_loss(vectors @ anchor_vectors.T)

        if cached:
            gradcache_step([encode, torch.tanh], [{"ids": own(rows), "shift": shared}, anchors], loss, 1)
        else:
            loss(encode(rows, shared), anchors.tanh()).backward()
        return {"table": table.weight.grad.to_dense(), "late": late.grad, "shift": shared.grad, "anchors": anchors.grad}

    assert_exact(pool.run(step, True), step(False))


@pytest.mark.slow
def test_what_is_not_a_replica_or_escapes_fsdp_is_refused(pool):
    def different_weights():
        torch.manual_seed(dist.get_rank() == 2)
        gradcache_step(nn.Linear(3, 3).double(), [numbers(4, 3)], mean_loss, 2)

    def different_frozen_weights():
        model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(2))).double()
        replica = DistributedDataParallel(model)
        model[0].requires_grad_(False).bias.add_(dist.get_rank())
        gradcache_step(replica, [numbers(4, 3)], mean_loss, 2)

    def one_rank_fails():
        table = DistributedDataParallel(nn.Embedding(9, 3))
        gradcache_step(table, [torch.tensor([0, 1, 2, 7 + dist.get_rank()])], mean_loss, 2)

    def used_on_one_rank():
        gain = torch.ones((), requires_grad=True)
        layer = DistributedDataParallel(nn.Linear(3, 3).double())
        gradcache_step(layer, [numbers(4, 3)], lambda rows: mean_loss(rows) * (gain if dist.get_rank() else 1), 2)

    def outside_the_forward(wrapper):
        layers = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).double()
        model = matrix.wrap(layers, wrapper, inner=[layers[0]])
        bias = (lambda: layers[0].bias.full_tensor()) if wrapper == "fsdp2" else (lambda: layers[0].bias)
        gradcache_step(model, [numbers(4, 3)], lambda rows: mean_loss(rows * bias()), 2)

    error_on_every_rank(pool, different_weights, "weight differs between ranks 0 and 2")
    error_on_every_rank(pool, different_frozen_weights, "0.bias differs between ranks")
    error_on_every_rank(pool, one_rank_fails, "index out of range")
    error_on_every_rank(pool, used_on_one_rank, r"Rank 1 trains a tensor of shape \[\]")
    for wrapper in ("fsdp2", "fsdp1"):
        error_on_every_rank(pool, lambda wrapper=wrapper: outside_the_forward(wrapper), "outside the forward")


@pytest.mark.parametrize("wrapper", ["ddp", pytest.param("fsdp2", marks=pytest.mark.slow)])
def test_a_loss_that_raises_on_one_rank_raises_on_all_and_the_next_step_is_right(pool, wrapper):
    def step():
        torch.manual_seed(0)
        plain, rows = nn.Linear(3, 3).double(), numbers(9, 3)
        model = matrix.wrap(copy.deepcopy(plain), wrapper)
        for loss in (mean_loss, lambda rows: contrastive_loss(rows, rows, 1.0)):
            with pytest.raises((ValueError, ZeroDivisionError), match="division by zero"):
                gradcache_step(model, [own(rows)], lambda rows, loss=loss: loss(1 / (dist.get_rank() - 1) * rows), 2)
        gradcache_step(model, [own(rows)], mean_loss, 2)
        mean_loss(plain(rows)).backward()
        return [(matrix.whole_gradients(model), matrix.whole_gradients(plain))]

    assert_pairs_exact(pool.run(step))


@pytest.mark.parametrize("wrapper", ["none", "ddp", "fsdp2"])
def test_a_trial_leaves_nothing_in_gradients_that_a_backward_writes_itself(pool, wrapper):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 6), Recomputed(nn.Linear(6, 6)), nn.Tanh()).double()

    def train():
        from torch.distributed.fsdp import fully_shard

        encoder = {"none": lambda each: each, "ddp": DistributedDataParallel, "fsdp2": fully_shard}[wrapper](build())
        rows, alone = numbers(dist.get_world_size(), 5, 4), build()
        gradcache_step(encoder, [rows[dist.get_rank()]], mean_loss, chunk_size=2)
        mean_loss(alone(rows.flatten(0, 1))).backward()
        found = [each.grad.full_tensor() if wrapper == "fsdp2" else each.grad for each in encoder.parameters()]
        torch.testing.assert_close(found, [each.grad for each in alone.parameters()], rtol=0, atol=1e-14)

    pool.run(train)


def test_a_step_that_fails_takes_back_what_a_backward_has_written_itself():
    encoder, calls = nn.Sequential(nn.Linear(4, 6), Recomputed(nn.Linear(6, 6))).double(), itertools.count(1)
    gradcache_step(encoder, [numbers(6, 4)], mean_loss, chunk_size=2)
    before = [each.grad.clone() for each in encoder.parameters()]
    encoder[0].weight.register_hook(lambda gradient: gradient * (1 // (2 - next(calls))))  # the second chunk's fails
    with pytest.raises(ZeroDivisionError):
        gradcache_step(encoder, [numbers(6, 4)], mean_loss, chunk_size=2)
    torch.testing.assert_close([each.grad for each in encoder.parameters()], before, rtol=0, atol=0)
