import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import expert_steps
from expert_steps import Net, backward, make_tokens, mesh_with, weights_of
from samegrad import kernels
from samegrad.kernels import MixtureOfExperts, reduce_moe_gradients
from samegrad.kernels._common.groups import local
from samegrad.kernels.experts import core
from samegrad.workloads.experts import dense_mixture

pytestmark = pytest.mark.slow
on_four_ranks = pytest.mark.parametrize("size", [4])
COUNTS = [3, 0, 5, 2]


def assert_same_weights(model, expected):
    torch.testing.assert_close(weights_of(model), expected, rtol=0, atol=1e-12)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        backward(model, make_tokens(COUNTS, step), COUNTS)
        reduce_moe_gradients(model)
        optimizer.step()


@on_four_ranks
@pytest.mark.parametrize("ep", [1, 2, 4])
def test_random_batches_equal_the_dense_mixture(sized_pool, ep):
    assert max(sized_pool.run(expert_steps.largest_error, ep, range(6 * ep, 6 * ep + 6))) < 1e-12


@on_four_ranks
def test_experts_gradients_that_are_too_large_are_noticed(sized_pool):
    def broken():
        with mock.patch.object(core, "_with_share_of_gradient", lambda weight, ranks: weight):
            return expert_steps.largest_error(2, range(12, 16))

    assert min(sized_pool.run(broken)) > 0.1


@on_four_ranks
def test_no_rank_has_a_token(sized_pool):
    def step():
        model = Net(mesh_with(2))
        found = backward(model, make_tokens([0]), [0] * 4)
        return float(found["balance loss"]), float(reduce_moe_gradients(model, max_norm=1.0))

    assert sized_pool.run(step) == [(0, 0)] * 4


@on_four_ranks
def test_kernels_for_replicas_refuse_experts(sized_pool):
    def attempt():
        mesh = mesh_with(2)
        built = Net(mesh)
        for model in (built, copy.deepcopy(built).float()):
            for kernel in (kernels.all_reduce_gradients, kernels.ShardedAdamW):
                for given, group in [
                    (model, None),
                    (model, mesh.get_group("dp")),
                    (model.parameters(), mesh.get_group("dp")),
                ]:
                    with pytest.raises(ValueError, match="reduce_moe_gradients"):
                        kernel(given, group)
        with pytest.raises(ValueError, match="reduce_moe_gradients"):
            kernels.gradcache_step(lambda rows: built(rows).output, [make_tokens([2])], torch.sum, chunk_size=2)
        backward(built, make_tokens(COUNTS), COUNTS)
        with pytest.raises(RuntimeError, match="DTensor"):
            torch.nn.utils.clip_grad_norm_(built.parameters(), 1.0)
        with pytest.raises(ValueError, match="sharded over these ranks"):
            kernels.check_replicas(built)
        assert kernels.check_replicas(built, mesh.get_group("dp")).ok

    sized_pool.run(attempt)


@on_four_ranks
def test_adafactor_is_refused_only_for_divided_experts(sized_pool):
    def run():
        whole, replicated, divided = Net(None), Net(mesh_with(1)), Net(mesh_with(2))
        before = weights_of(divided)
        with pytest.raises(ValueError, match="Adafactor takes the norm of one rank's experts"):
            train(divided, torch.optim.Adafactor(divided.parameters()), range(1))
        assert_same_weights(divided, before)
        for model in (whole, replicated):
            train(model, torch.optim.Adafactor(model.parameters()), range(2))
        assert_same_weights(replicated, weights_of(whole))

    sized_pool.run(run)


@on_four_ranks
def test_whole_experts_take_lora_and_divided_ones_refuse_it(sized_pool):
    def run():
        import peft

        def adapted(mesh):
            torch.manual_seed(0)
            config = peft.LoraConfig(target_modules=[], target_parameters=["experts.up"], init_lora_weights=False)
            return peft.inject_adapter_in_model(config, MixtureOfExperts(6, 5, 4, mesh=mesh).double())

        tokens = torch.randn(4, 3, 6, generator=torch.Generator().manual_seed(0)).double()
        with pytest.raises(ValueError, match="cannot take an adapter"):
            adapted(mesh_with(2))(tokens[0])
        split, whole = adapted(None), adapted(None)
        split(tokens[dist.get_rank()]).output.square().mean().backward()
        reduce_moe_gradients(split)
        whole(tokens).output.square().mean().backward()
        found, expected = ([p.grad for p in each.parameters() if p.requires_grad] for each in (split, whole))
        assert len(found) == 2 and all(each.any() for each in found)
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-14)

    sized_pool.run(run)


@on_four_ranks
def test_weights_do_not_depend_on_the_mesh_and_move_between_meshes(sized_pool, tmp_path):
    def run():
        unbroken, first, second = Net(None), Net(mesh_with(2)), Net(mesh_with(4), seed=1)
        optimizers = [torch.optim.AdamW(model.parameters(), lr=0.01) for model in (unbroken, first, second)]
        assert_same_weights(first, weights_of(unbroken))
        train(unbroken, optimizers[0], range(2))
        train(first, optimizers[1], range(1))
        kernels.save_checkpoint(tmp_path, first, optimizers[1], 1)
        train(second, optimizers[2], range(kernels.load_checkpoint(tmp_path, second, optimizers[2]), 2))
        assert_same_weights(second, weights_of(unbroken))

        kernels.broadcast_weights(second)  # rank 0's experts must not replace the others'
        assert_same_weights(second, weights_of(unbroken))
        receiver, expected, group = Net(None, seed=2), weights_of(first), dist.new_group([0, 2, 3])
        kernels.broadcast_weights(first if dist.get_rank() < 2 else receiver, group=group)
        if dist.get_rank() >= 2:  # they get every expert, though the sender holds only half
            assert_same_weights(receiver, expected)

    sized_pool.run(run)


@on_four_ranks
def test_bad_input_on_one_rank_is_refused_on_all(sized_pool):
    def attempt():
        mesh, is_odd = mesh_with(2), dist.get_rank() == 1
        good = {"width": 6, "hidden": 5, "experts": 4, "mesh": mesh}
        for change, message in [
            ({"experts": 3}, "cannot be divided equally"),
            ({"experts": 6}, "same arguments"),
            ({"top_k": 5}, "cannot go to 5 of 4"),
            ({"top_k": 1, "normalize": True}, "router would get no gradient"),
            ({"hidden": 0}, "positive whole number"),
            ({"mesh": mesh["ep"]}, "over all ranks"),
        ]:
            with pytest.raises(ValueError, match=message):
                MixtureOfExperts(**good | (change if is_odd else {}))
        layer, tokens = Net(mesh).mixture, make_tokens([3])
        for bad, message in [
            (tokens[:, :4], "Expected tokens of shape"),
            (tokens.float(), "The tokens are torch.float32"),
            (tokens.clone().requires_grad_(), "requires_grad"),
        ]:
            with pytest.raises(ValueError, match=message):
                layer(bad if is_odd else tokens)
        with pytest.raises(ValueError, match="routers differ"):
            Net(mesh, seed=int(is_odd))(tokens)
        with pytest.raises(ValueError, match="same max_norm"):
            reduce_moe_gradients(layer, max_norm=1.0 if is_odd else None)
        with pytest.raises(ValueError, match="contains a MixtureOfExperts"):
            reduce_moe_gradients(layer.parameters() if is_odd else layer)

    sized_pool.run(attempt)


@on_four_ranks
def test_replicas_start_equal_under_ddp_with_any_seeds_and_are_refused_if_they_differ(sized_pool):
    def run():
        rank, mesh = dist.get_rank(), mesh_with(2)
        model = Net(mesh, seed=rank)
        names = [name for name, _ in model.named_parameters() if ".experts." in name]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
        DistributedDataParallel(model)
        assert_same_weights(model, weights_of(Net(None)))

        for name in ("mixture.experts.up", "before.bias"):
            for is_trained in (True, False):
                model = Net(mesh)
                local(model.get_parameter(name).requires_grad_(is_trained).detach()).add_(rank == 3)
                with pytest.raises(ValueError, match=f"{name} differs between ranks . and 3"):
                    reduce_moe_gradients(model)

    sized_pool.run(run)


def test_one_process_needs_no_group_and_keeps_the_shape():
    torch.manual_seed(0)
    layer, tokens = MixtureOfExperts(6, 5, 3).double(), torch.randn(2, 4, 6, dtype=torch.float64)
    output, balance_loss, _ = dense_mixture(tokens.view(8, 6), dict(layer.named_parameters()), 2)
    torch.testing.assert_close(layer(tokens)[:2], (output.view(2, 4, 6), balance_loss), rtol=0, atol=1e-12)


@pytest.mark.slow
def test_kernels_inside_a_compiled_function(pool):
    def step():
        def loss_of(rows):
            rows = layer(rows).output
            heads = rows.view(1, 1, 2, 4)
            attended = kernels.ring_attention(heads, heads, heads, [6]) + kernels.ulysses_attention(*[heads] * 3, [6])
            loss = kernels.contrastive_loss(rows, attended.view(2, 4), 2.0) + kernels.gather_with_grad(rows).sum()
            return kernels.token_weighted(loss, 2)

        torch.manual_seed(0)
        layer, rows = kernels.MixtureOfExperts(4, 4, 3).double(), torch.randn(3, 2, 4).double()[dist.get_rank()]
        functions = loss_of, torch.compile(loss_of, backend="eager")
        torch.testing.assert_close(*(torch.autograd.grad(each(rows), list(layer.parameters())) for each in functions))

    pool.run(step)
