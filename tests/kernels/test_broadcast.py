import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import samegrad
from samegrad.kernels import broadcast_weights
from samegrad.kernels.weights import core, shards
from samegrad.kernels.weights.shards import gather
from samegrad.workloads.llama import tiny_llama
from samegrad.workloads.mesh import make_mesh
from steps import assert_identical, broadcast_step, random_module, state_of
from support import error_on_every_rank


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("seed", range(8))
def test_any_mix_of_tensors_arrives_in_place(sized_pool, size, seed):
    src, bucket = seed % size, [7, 64, 1000, 1 << 26][seed // 2]
    found = sized_pool.run(broadcast_step, seed, src, bucket)
    assert_identical(found, [state_of(random_module(seed, src))] * size)
    assert max(event.bytes for event in sized_pool.trace().events if event.op != "all_gather") <= bucket


def test_flat_storage_travels_in_one_call(pool):
    def send():
        model = nn.Sequential(*(nn.Linear(300, 300) for _ in range(6)))
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()).detach(), model.parameters())
        broadcast_weights(model)
        return state_of(model)

    found = pool.run(send)
    assert_identical(found, found[:1] * 3)
    assert sum(event.op == "broadcast" for event in pool.trace().events) == 3


def pair(tied):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    if tied:
        model[1].weight = model[0].weight
    return model


def transposed_pair():
    model = pair(False)
    model[1].weight = nn.Parameter(model[0].weight.detach().T)
    return model


def expanded_pair():
    model = pair(False)
    model[1].weight = nn.Parameter(torch.ones(4).expand(4, 4))
    return model


def test_tied_weights_travel_once_and_untied_ones_stay_apart(pool):
    def send():
        update = broadcast_weights(model := pair(dist.get_rank() < 2), version="v7" if dist.get_rank() == 0 else None)
        return state_of(model), (model[0].weight.data_ptr() == model[1].weight.data_ptr(), update.bytes, update.version)

    found, facts = zip(*pool.run(send))
    assert_identical(found, found[:1] * 3)
    assert facts == ((True, 64, "v7"), (True, 64, "v7"), (False, 64, "v7"))


@pytest.mark.parametrize(
    ("odd_one", "message"),
    [
        (lambda: pair(True), "Rank 2: 1.weight is tied to 0.weight here"),
        (lambda: transposed_pair(), "Rank 2: 1.weight shares memory with 0.weight"),
        (lambda: pair(False)[:1], "Rank 2: unknown name 1.weight"),
        (lambda: pair(False).append(nn.Linear(1, 1, bias=False)), "Rank 2: 2.weight is not sent"),
        (lambda: nn.Sequential(nn.Linear(4, 4, False), nn.Linear(2, 8, False)), r"shape \[8, 2\] here, not \[4, 4\]"),
        (lambda: pair(False).double(), "float64 here, not float32"),
        (lambda: expanded_pair(), "Rank 2: 1.weight is expanded here"),
    ],
)
def test_one_refusal_stops_everyone_before_anything_changes(pool, odd_one, message):
    def send():
        before = state_of(model := odd_one() if dist.get_rank() == 2 else pair(False))
        try:
            broadcast_weights(model)
        finally:
            assert_identical(state_of(model), before)

    error_on_every_rank(pool, send, message)
    assert not [event for event in pool.trace().events if event.op == "broadcast"]


def test_cast_on_request_and_global_src_in_a_subgroup(pool):
    def send():
        group, model = dist.new_group([1, 2]), pair(False).to(torch.bfloat16 if dist.get_rank() == 1 else torch.float32)
        if dist.get_rank():
            broadcast_weights(model, 2, group, cast=True)
        return state_of(model)

    _, received, sent = pool.run(send)
    assert_identical(received, {name: tensor.bfloat16() for name, tensor in sent.items()})
    error_on_every_rank(pool, lambda: broadcast_weights(pair(False), dist.get_rank()), "different senders")


def test_the_core_alone_moves_the_bytes(pool):
    """Without the handshake: every rank plans for itself, since all have the same shapes."""

    def send():
        torch.manual_seed(rank := dist.get_rank())
        tensors = {"large": torch.randn(9, 9), "small": torch.randn(3).double(), "strided": torch.randn(2, 3).T}
        weights = [core.Weight([name], tensor) for name, tensor in tensors.items()]
        entries = [weight.entry for weight in weights]
        assert core.objections(entries, weights, cast=False, complete=True) == []
        assert core.objections(entries[1:], weights, cast=False, complete=True) == ["large is not sent"]
        messages = core.plan_messages(weights, bucket_bytes=200)
        assert [[entry.names[0] for entry in message] for message in messages] == [["large"], ["small", "strided"]]
        before = {name: tensor.clone() for name, tensor in tensors.items()}
        role = "sender" if rank == 1 else "receiver"
        core.Transfer(messages, core.by_name(weights), role, 1, None, bucket_bytes=200, direct=False).run()
        return before, tensors

    before, after = zip(*pool.run(send))
    assert_identical(after, [before[1]] * 3)
    assert not before[0]["large"].equal(before[1]["large"])


@pytest.mark.slow
@pytest.mark.parametrize("size", [4])
def test_ranks_of_one_mesh_that_pass_other_models_all_raise_and_replicas_are_overwritten(sized_pool):
    def send():
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(rank := dist.get_rank())
        mesh = make_mesh(samegrad.current_device(), side=2, within=2)
        plain, sharded, partly = pair(False), fully_shard(pair(False), mesh=mesh["within"]), pair(False)
        hybrid = fully_shard(pair(False), mesh=mesh)
        fully_shard(partly[0], mesh=mesh["within"])
        for models, message in [
            ([sharded, plain, plain, plain], r"Rank 0: its model is sharded over ranks \[0, 1\], but ranks \[1\]"),
            ([plain, sharded, plain, plain], r"Rank 1: its model is sharded .* but ranks \[0\]"),
            ([plain, plain, sharded, plain], r"Rank 2: its model is sharded .* but ranks \[3\]"),
            ([hybrid, hybrid, sharded, sharded], r"Rank 0: its model is sharded .* but ranks \[2, 3\]"),
            ([sharded, partly, plain, plain], "different shards or adapters"),
        ]:
            with pytest.raises(ValueError, match=message):
                broadcast_weights(models[rank])
        before = state_of(hybrid)
        broadcast_weights(hybrid)
        return before, state_of(hybrid)

    before, after = zip(*sized_pool.run(send))
    assert not before[0]["0.weight"].equal(before[2]["0.weight"])
    assert_identical(after, [before[0]] * 4)


@pytest.mark.slow
@pytest.mark.parametrize("size", [4])
@pytest.mark.parametrize(
    ("axes", "members", "mistaken"), [("within", [0, 2], [1]), (("side", "within"), [0], [2, 3])], ids=str
)
def test_a_helper_outside_the_group_that_passes_no_shards_stops_everyone(sized_pool, axes, members, mistaken):
    def send():
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(rank := dist.get_rank())
        mesh, group = make_mesh(samegrad.current_device(), side=2, within=2)[axes], dist.new_group(members)
        plain, sharded = pair(False), fully_shard(pair(False), mesh=mesh)
        model = sharded if 0 in mesh.mesh else plain
        before = state_of(model)
        dist.barrier()
        if model is sharded or rank in members:
            message = "holds no shard of the sender's" if rank in mistaken else "different shards"
            with mock.patch.object(shards, "_PATIENCE", 2), pytest.raises(ValueError, match=message):
                broadcast_weights(plain if rank in mistaken else model, group=group)
            assert_identical(state_of(model), before)
            broadcast_weights(model, group=group)
        dist.barrier()
        assert not any(each.get_group_store().check([shards._MARK]) for each in mesh.get_all_groups())
        return state_of(model)

    sized_pool.guard = False
    found = sized_pool.run(send)
    assert_identical(found[members[-1]], found[0])


def test_one_process():
    assert broadcast_weights(pair(True)).tensors == 1


def test_views_that_overlap_alike_on_both_sides(pool):
    def send():
        broadcast_weights(model := transposed_pair())
        return state_of(model)

    found = pool.run(send)
    assert_identical(found, found[:1] * 3)


def adapted(**settings):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    config = LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False, **settings)
    return get_peft_model(tiny_llama(tie_word_embeddings=False).bfloat16(), config, autocast_adapter_dtype=False)


@pytest.mark.slow
@pytest.mark.parametrize("size", [4])
@pytest.mark.parametrize("settings", [{}, {"use_dora": True, "modules_to_save": ["lm_head"]}], ids=str)
@pytest.mark.parametrize("layout", ["plain", "fsdp", "fsdp with a rank outside the group"])
def test_a_sharded_lora_trainer_feeds_a_tensor_parallel_receiver(sized_pool, layout, settings):
    def send():
        from torch.distributed.fsdp import fully_shard

        from samegrad.serving.parallel import parallelize

        rank, mesh = dist.get_rank(), make_mesh(samegrad.current_device(), side=2, within=2)["within"]
        group = dist.new_group([0, 2, 3]) if "outside" in layout else None
        if rank == 0 or (rank == 1 and layout != "plain"):
            model = adapted(**settings)
            if layout != "plain":
                fully_shard(model.base_model.model.model.layers[0], mesh=mesh)
                fully_shard(model, mesh=mesh)
        else:
            model = tiny_llama(seed=1, tie_word_embeddings=False).bfloat16()
            parallelize(model, mesh) if rank > 1 else None
        before = state_of(model)
        broadcast_weights(model, group=group, bucket_bytes=2000)
        return before, state_of(model)

    (before, after), _, *receivers = sized_pool.run(send)
    assert_identical(after, before)
    merged = state_of(copy.deepcopy(adapted(**settings)).merge_and_unload())
    assert_identical([after for _, after in receivers], [merged] * 2)
    assert not torch.equal(
        merged["model.layers.0.mlp.down_proj.weight"], tiny_llama().model.layers[0].mlp.down_proj.weight.bfloat16()
    )


@pytest.mark.slow
@pytest.mark.parametrize("size", [4])
def test_receivers_with_adapters_get_the_adapters(sized_pool):
    def send():
        model = adapted()
        for parameter in model.parameters():
            parameter.data += dist.get_rank()
        broadcast_weights(model)
        return state_of(model)

    assert_identical(sized_pool.run(send), [state_of(adapted())] * 4)


def with_state(kind, differs):
    """A model with something besides its state dict's tensors, which `differs` on the odd rank."""

    class Calibrated(nn.Linear):
        def get_extra_state(self):
            return {"scale": torch.tensor(1.0 + differs)}

    model = nn.Sequential(Calibrated(2, 2) if kind == "extra state" else nn.Linear(2, 2))
    if kind == "expert":
        model[0].weight.allreduce = not differs
    if kind == "unfilled buffer":
        model.register_buffer("scale", None if differs else torch.ones(2), persistent=False)
    if kind == "constant":
        model.register_buffer("place", torch.tensor(int(differs)), persistent=False)
    if kind == "coarser buffer":
        scale = torch.tensor([0.1])
        model.register_buffer("scale", scale.bfloat16() if differs else scale, persistent=False)
    if kind == "ignored by DDP":
        nn.init.constant_(model[0].bias, differs)
        nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["0.bias"])
        return nn.parallel.DistributedDataParallel(model)
    return model


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("extra state", "Rank 2: 0._extra_state, which is not a parameter or buffer"),
        ("expert", "Rank 2: Cannot tell which ranks hold the same 0.weight"),
        ("unfilled buffer", r"Rank 2: the non-persistent buffer scale has shape \[0\] here"),
        ("coarser buffer", "Rank 2: the non-persistent buffer scale .* needs cast=True"),
        ("constant", "Rank 2: the constant place differs .*keep_buffers"),
        ("ignored by DDP", "Rank 2: 0.bias, which DDP ignores"),
    ],
)
def test_state_that_cannot_be_sent_is_refused_only_if_it_differs(pool, kind, message):
    error_on_every_rank(pool, lambda: broadcast_weights(with_state(kind, dist.get_rank() == 2)), message)
    assert pool.run(lambda: broadcast_weights(with_state(kind, False)).tensors) == [2] * 3


def test_non_persistent_buffers_travel_if_they_differ_unless_kept(pool):
    def send():
        model, rank = pair(False), dist.get_rank()
        for name, value in (("same", torch.ones(2)), ("own", torch.ones(1 + rank)), ("steps", torch.tensor(0))):
            model.register_buffer(name, value, persistent=False)
        model.steps += 5 * (rank == 0)
        return broadcast_weights(model, keep_buffers=["ow*"]).tensors, len(model.own), int(model.steps)

    assert pool.run(send) == [(3, 1, 5), (3, 2, 5), (3, 3, 5)]


@pytest.mark.parametrize("option", [{"bucket_bytes": 0}, {"version": {1}}, {"src": 7}, {"keep_buffers": "x"}], ids=str)
def test_a_bad_option_on_one_rank_raises_on_all(pool, option):
    def send():
        broadcast_weights(pair(False), **option if dist.get_rank() == 1 else {})

    error_on_every_rank(pool, send, "nothing was sent. Rank 1: ")


def test_autocast_forgets_its_casts_of_the_old_weights(pool):
    def send():
        model = pair(False)
        with torch.autocast("cpu"):
            model(torch.ones(4))
            broadcast_weights(model)
            return {"output": model(torch.ones(4)).detach()}

    found = pool.run(send)
    assert_identical(found, found[:1] * 3)


@pytest.mark.slow
def test_an_adapter_whose_merge_changes_the_output_is_refused(monkeypatch):
    from peft import LoraConfig, get_peft_model
    from peft.tuners import lora

    from samegrad.kernels.weights.inventory import Inventory

    config = LoraConfig(target_modules=["0"], init_lora_weights=False)
    convolution = get_peft_model(nn.Sequential(nn.Conv2d(2, 3, 3, dilation=2)), config)
    for model, kind in [(adapted(), lora.Linear), (convolution, lora.Conv2d)]:
        Inventory(model, sends=True, merge=True)
        monkeypatch.setattr(kind, "get_delta_weight", lambda self, name: torch.zeros_like(self.weight))
        with pytest.raises(ValueError, match="changes that layer's output"):
            Inventory(model, sends=True, merge=True)


@pytest.mark.parametrize("size", [4])
def test_shards_are_gathered_without_the_coalesced_all_gather(sized_pool):
    """gloo has none for CUDA tensors, so ranks that share a card could not send or read their weights."""

    def gather_all():
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor

        mesh, choices = make_mesh(samegrad.current_device(), side=2, within=2), [Shard(0), Shard(1), Replicate()]
        for shape, placements in itertools.product([(1, 3), (5, 4)], itertools.product(choices, repeat=2)):
            full = torch.arange(shape[0] * shape[1]).view(shape)
            assert torch.equal(gather(distribute_tensor(full, mesh, placements, src_data_rank=None)), full)

    sized_pool.run(gather_all)
    with_traffic = {event.op for event in sized_pool.trace().events if event.bytes}
    assert with_traffic == {"all_gather"}


def test_a_receiver_that_was_made_in_inference_mode(pool):
    def send():
        torch.manual_seed(dist.get_rank())
        with torch.inference_mode(dist.get_rank() > 0):
            model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 40_000))
        broadcast_weights(model)
        return [each.tolist() for each in model.parameters()]

    first, *others = pool.run(send)
    assert others == [first] * 2
