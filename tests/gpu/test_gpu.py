"""The kernels and the guard on CUDA, in each way of placing ranks on cards. They need no Jupyter and no download.

Each test also runs on the CPU and on the second device, so that it is known to be sound where there is no GPU.
"""

import math
import os

import pytest
import torch

import expert_steps
import optimizer_steps
import pipeline_steps
import ring_steps
import samegrad
import sequence_steps
import steps
from collectives import CALLS, MODEL, SETUP
from gpu import second_device
from samegrad.workloads import gpt, mlp, tokens, towers
from steps import assert_exact, assert_identical, assert_pairs_exact
from support import ROOT, assert_next_cell_is_right, close_shared_pool

# Each is (ranks, cards, how the pool describes itself).
LAYOUTS = {
    "one rank on NCCL": (1, 1, "one GPU a rank, NCCL"),
    "ranks sharing a card": (3, 1, "1 shared GPU, gloo"),
    "a card a rank": (2, 2, "one GPU a rank, NCCL"),
}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("cpu", marks=pytest.mark.slow),
        pytest.param("second device", marks=pytest.mark.compat),
        *(pytest.param(name, marks=pytest.mark.gpu) for name in LAYOUTS),
    ],
)
def pool(request):
    size, cards, summary = LAYOUTS.get(request.param, (2, 0, "CPU, gloo"))
    if torch.cuda.device_count() < cards:
        pytest.skip(f"needs {cards} GPUs")
    close_shared_pool()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[:cards]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", ",".join(visible))
        pool = samegrad.Pool(size, device="auto")
    with pool:
        assert summary in repr(pool)
        assert {row.device[:3] for row in pool.status()} == {"cud" if cards else "cpu"}
        if request.param == "second device":
            second_device.move_pool(pool)
        yield pool


def on_device(pool, reference):
    """What `reference(device)` gives on rank 0's device."""
    return pool.run(lambda: reference(samegrad.current_device()), ranks=0)[0]


def towers_reference(pool, rows, symmetric):
    return on_device(
        pool, lambda device: towers.reference_gradients(*towers.make_batch(rows, 2, device=device), symmetric)
    )


def counts_for(pool):
    return [5, 2, 0][: pool.world_size]


@pytest.mark.parametrize("symmetric", [False, True])
def test_lesson_01_gather_and_loss(pool, symmetric):
    counts = counts_for(pool)
    grads = [result[0] for result in pool.run(steps.contrastive_step, counts, 2, symmetric)]
    assert_exact(grads, towers_reference(pool, sum(counts), symmetric))


def test_lesson_02_token_weighting(pool):
    counts = counts_for(pool)
    lengths = list(range(1, sum(counts) + 1))

    def reference(device):
        model = tokens.make_language_model().to(device)
        inputs, targets = tokens.make_token_batch(lengths, device=device)
        tokens.whole_batch_token_loss(model(inputs), targets).backward()
        return towers.gradients(model)

    assert_exact(pool.run(steps.token_step, lengths, counts, 2), on_device(pool, reference))


@pytest.mark.parametrize("wrapper", ["plain", "ddp", "fsdp"])
def test_lesson_03_gradcache_with_dropout(pool, wrapper):
    steps.assert_cached_step_exact(pool, counts_for(pool), wrapper, dropout=0.3, keep_bytes=[0, 0])
    steps.assert_cached_step_exact(pool, counts_for(pool), wrapper, dropout=0.3, keep_bytes=[math.inf] * 2)


@pytest.mark.parametrize(("dtype", "use_scaler"), [(torch.bfloat16, False), (torch.float16, True)])
def test_lesson_03_mixed_precision(pool, dtype, use_scaler):
    actual, reference, _ = zip(*pool.run(steps.mixed_precision_step, dtype, use_scaler))
    samegrad.compare(actual, reference[0], dtype=dtype).assert_ok()


def test_lesson_03_vision_language(pool):
    pytest.importorskip("PIL")
    actual, reference = zip(*pool.run(steps.vision_step))
    assert_exact(actual, reference[0])


def test_lesson_03_tiled_loss(pool):
    counts = counts_for(pool)
    grads = [result[0] for result in pool.run(steps.contrastive_step, counts, 2, True, tile_rows=2)]
    assert_exact(grads, towers_reference(pool, sum(counts), True))


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
@pytest.mark.parametrize("schedule", ["1F1B", "InterleavedZeroBubble"])
def test_lesson_04_pipelines(pool, schedule, mode):
    for shape in {(1, pool.world_size), (pool.world_size, 1)}:
        found, _ = zip(*pool.run(pipeline_steps.mlp_step, shape, schedule, mode, rows=36, microbatches=6))
        assert_exact(found, on_device(pool, lambda device: mlp.mlp_reference(36, device=device)))


def test_lesson_05_broadcast(pool):
    for seed in range(3):
        assert_identical(
            pool.run(steps.broadcast_step, seed, 0, 1000),
            [steps.state_of(steps.random_module(seed, 0))] * pool.world_size,
        )


def test_lesson_05_engine(pool):
    [(held, sent)] = pool.run(steps.engine_update, ranks=0)
    assert_identical(held, sent)


def test_lesson_06_sequence_parallelism(pool):
    assert_pairs_exact(pool.run(sequence_steps.train, pool.world_size, steps=2))


def test_lesson_07_sharded_state(pool, tmp_path):
    def train():
        model, optimizer, mesh = optimizer_steps.build()
        optimizer_steps.run(model, optimizer, mesh, range(2))
        optimizer.scatter_state(optimizer.gather_state())
        samegrad.kernels.save_checkpoint(tmp_path, model, optimizer, 2)
        model, optimizer, mesh = optimizer_steps.build(seed=1)
        weights = optimizer_steps.run(
            model, optimizer, mesh, range(samegrad.kernels.load_checkpoint(tmp_path, model, optimizer), 4)
        )
        assert samegrad.kernels.check_replicas(model).ok and all(map(optimizer_steps.sliced_transfers, range(8)))
        return weights

    reference = on_device(pool, lambda device: optimizer_steps.weights(gpt.train_alone(4, device=device)[0]))
    assert_exact(pool.run(train), reference)


def test_lesson_08_check(pool):
    script, device = ROOT / "tests" / "check" / "scripts" / "on_device.py", pool.pull("device.type")[0]
    if device == second_device.NAME:
        pytest.skip("the script runs in processes of its own, which lack the second device")
    cards = len(set(pool.pull("str(device)")))
    for factor in (1, 2):
        report = samegrad.check_script(
            script, [device, cards, factor], reference=[device, cards, 1], nproc=pool.world_size
        )
        assert [round(finding.factor, 3) for finding in report.findings] == [2] * (factor - 1), report


def test_lesson_09_ring_attention(pool):
    assert max(pool.run(ring_steps.largest_error, range(12))) < 1e-12
    assert_pairs_exact(pool.run(sequence_steps.train, pool.world_size, steps=1, attention="ring"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_lesson_09_fused_attention(pool, dtype):
    for error, (for_the_ring, for_documents), capability in pool.run(ring_steps.fused_errors, dtype):
        assert error < max(4 * torch.finfo(dtype).eps, 1e-5)
        if capability is not None:  # a kernel that failed at its first use would have left the slow path
            assert for_the_ring or (dtype == torch.bfloat16 and capability < (8, 0))
            assert for_documents == (dtype != torch.float32 and capability >= (8, 0))


def test_lesson_10_experts(pool):
    assert max(pool.run(expert_steps.largest_error, pool.world_size, range(6))) < 1e-12


def test_the_guard(pool):
    pool.execute(SETUP.replace("[0, world_size - 1]", "[0]") + MODEL + "model = wrap('ddp')")
    assert_next_cell_is_right(pool)
    with pytest.raises(samegrad.WorkerError, match=r"(?s)trap in the backward.*variables are kept"):
        pool.execute("step(model, ('backward', 0))")
    assert max(pool.pull("step_error(model)")) < 1e-14
    for name in ("all_reduce", "broadcast_0", "all_gather", "reduce_scatter_tensor", "all_to_all_uneven", "gather_0"):
        for asynchronous in (False, True):
            with pytest.raises(samegrad.WorkerError, match="variables are kept"):
                pool.execute(f"assert rank\n{CALLS[name].format(asynchronous)};")
            pool.execute(CALLS[name].format(False))
            assert_next_cell_is_right(pool)
