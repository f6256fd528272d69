"""Scripts that hard-code CUDA and NCCL are checked on the CPU."""

import contextvars
import dataclasses
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from running import check, failure

from samegrad.check.client import Client, keep_warm
from samegrad.check.probe.emulating.devices import DeviceMap
from samegrad.check.supervisor import _left_alone

pytestmark = pytest.mark.usefixtures("folder")

FOR_GPUS = """
    assert torch.cuda.is_available() and torch.cuda.device_count() >= 2
    device = torch.device("cuda", RANK)
    torch.cuda.set_device(device)
    assert torch.cuda.current_device() == RANK and torch.cuda.get_device_capability()[0] >= 8
    dist.init_process_group("nccl", device_id=device)
    dist.new_group(backend="nccl")
    dist.device_mesh.init_device_mesh("cuda", (WORLD,))
    with torch.device("meta"):
        assert torch.ones(1).is_meta
    with torch.device("cuda"), torch.cuda.device(RANK), torch.cuda.stream(torch.cuda.Stream()):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2, device=RANK))
    nn.LazyLinear(2).to(device).cuda()
    if "synchronised" in sys.argv:
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    model = DDP(model.cuda().to(RANK).to(device="cuda:0"), [RANK], RANK)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.cuda.amp.GradScaler()
    assert scaler.is_enabled() and isinstance(torch.default_generator, torch.Generator)
    assert isinstance(torch.Generator("cuda"), torch.Generator)
    torch.save(torch.arange(144.0).view(3, 12, 4).square().sin(), f"data{RANK}.pt")
    with torch.cuda.amp.autocast():
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float16
    for rows in torch.load(f"data{RANK}.pt", map_location=device):
        optimizer.zero_grad()
        loss = model(rows.chunk(WORLD)[RANK].pin_memory().cuda(non_blocking=True)).square().mean()
        scaler.scale(loss + torch.zeros_like(loss, device="cuda")).backward()
        scaler.step(optimizer)
        scaler.update()
        dist.all_reduce(loss.detach(), dist.ReduceOp.AVG)
        received = [torch.zeros(RANK + 1) for _ in range(WORLD)]
        dist.all_to_all(received, [torch.full((peer + 1,), 10.0 * RANK + peer) for peer in range(WORLD)])
        assert [each.tolist() for each in received] == [[10.0 * peer + RANK] * (RANK + 1) for peer in range(WORLD)]
        work = dist.reduce_scatter_tensor(torch.zeros(1), torch.arange(1.0, WORLD + 1), async_op=True)
        assert work.get_future().then(lambda done: done.value()[0].item()).wait() == WORLD * (RANK + 1)
        dist.barrier(device_ids=[RANK])
        torch.cuda.synchronize()
        print(torch.cuda.max_memory_allocated())
"""


@pytest.mark.slow
def test_a_script_for_gpus_is_judged_on_the_cpu():
    report = check(FOR_GPUS, "synchronised", device="cpu", tolerance=1e-4)
    report.assert_ok()
    assert any("ran on the CPU" in note for note in report.runs[0].notes)
    assert check(FOR_GPUS, device="cpu", tolerance=1e-4).exit_status == 1


@pytest.mark.slow
def test_sync_batch_norm_equals_torchs_batch_norm_on_all_rows():
    body = """
        dist.init_process_group("gloo")
        rows = torch.arange(120.0).view(5, 3, 8).square().sin().requires_grad_()
        ours, torchs = nn.SyncBatchNorm(3), nn.BatchNorm1d(3)
        own = rows.tensor_split(WORLD)[RANK]
        result, expected = ours(own), torchs(rows)
        torch.testing.assert_close(result, expected.tensor_split(WORLD)[RANK])
        torch.testing.assert_close(ours.state_dict(), torchs.state_dict())
        [gradient] = torch.autograd.grad(result.exp().sum(), own)
        [expected] = torch.autograd.grad(expected.exp().sum(), rows)
        torch.testing.assert_close(gradient, expected.tensor_split(WORLD)[RANK])
        sys.exit("all equal")
    """
    assert "all equal" in failure(check(body, device="cpu"))


@pytest.mark.slow
def test_a_kernel_that_only_cuda_has():
    body = (
        "query = torch.ones(1, 2, 2, 8).cuda()\ntorch.ops.aten._scaled_dot_product_flash_attention(query, query, query)"
    )
    assert "exists only for CUDA" in failure(check(body, device="cpu"))


@pytest.mark.slow
def test_a_script_with_a_path_for_the_cpu_falls_back_to_it():
    report = check("if torch.cuda.is_available():\n    import a_kernel_for_cuda\ntrain()", device="cpu")
    report.assert_ok()
    assert any("its path for the CPU" in note and "'a_kernel_for_cuda'" in note for note in report.runs[0].notes)


@pytest.mark.slow
def test_a_path_for_the_cpu_that_joins_no_group_gives_no_verdict():
    body = """
        if torch.cuda.is_available():
            import a_kernel_for_cuda
        model = nn.Linear(4, 2)
        model(torch.ones(4) + RANK).sum().backward()
        torch.optim.SGD(model.parameters()).step()
    """
    assert "No module named 'a_kernel_for_cuda'" in failure(check(body, device="cpu"))


@pytest.mark.slow
def test_tf32_stays_off_and_the_cards_stay_hidden_whatever_the_script_sets():
    body = """
        import subprocess
        from samegrad.check.probe.measuring.computing import _uses_tf32

        cuda, cudnn, mkldnn = torch.backends.cuda, torch.backends.cudnn, torch.backends.mkldnn
        for request in (
            "pass",
            "from samegrad.check.probe.measuring.precision import widen; widen()",
            "cuda.matmul.allow_tf32 = cudnn.allow_tf32 = True",
            "torch.set_float32_matmul_precision('medium')",
            "torch.backends.fp32_precision = 'tf32'",
            "cudnn.fp32_precision = cudnn.conv.fp32_precision = cuda.matmul.fp32_precision = 'tf32'",
            "cudnn.flags(enabled=True).__enter__()",
        ):
            exec(request)
            in_force = {each.fp32_precision for each in (cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul)}
            assert in_force <= {"ieee", "none"} and not cuda.matmul.allow_tf32 and not cudnn.allow_tf32, request
        assert not any(map(_uses_tf32, (nn.Conv2d(1, 1, 1), nn.LSTM(1, 1), nn.Linear(1, 1))))
        os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"
        assert subprocess.check_output("echo ${CUDA_VISIBLE_DEVICES-all} $NVIDIA_TF32_OVERRIDE", shell=True) == b"0\\n"
        train()
    """
    report = check(body, device="cpu", nproc=1)
    assert report.ok and any("asks for TF32" in note for note in report.runs[0].notes), report


def test_the_caches_of_gpu_compilers_are_left_alone():
    job = SimpleNamespace(directory="/srv/p", program=SimpleNamespace(target="t.py"), environment={}, scratch="/s")
    assert {str((Path.home() / name).resolve()) for name in (".triton", ".nv")} <= set(_left_alone(job))


@pytest.mark.slow
def test_ranks_that_spin_as_on_nccl_are_a_hang_only_if_their_calls_cannot_meet(monkeypatch):
    """The starter is told of two cards. The script stays on gloo, and spins in one native call, as NCCL does."""
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import samegrad._runtime.processes as p; p.count_gpus = lambda: 2")
    monkeypatch.setenv("PYTHONPATH", str(Path("site").resolve()), prepend=":")
    monkeypatch.setenv("PYTHONHASHSEED", "1")  # so that one starter will do
    jobs, send = [], Client.send
    monkeypatch.setattr(
        Client, "send", lambda c, job: jobs.append(job) or send(c, dataclasses.replace(job, patience=0.5))
    )
    body = """
        import hashlib, samegrad.guard.gate, gc
        dist.init_process_group("gloo")
        is_guarded = any(type(each) is samegrad.guard.gate.Gate for each in gc.get_objects())
        if WORLD > 1 and not is_guarded:
            hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)
        if "mismatch" in sys.argv:
            dist.barrier() if RANK else dist.all_reduce(torch.ones(1))
        train()
    """

    def check_both():
        with keep_warm():
            return check(body, "mismatch"), check(body)

    hang, slow = contextvars.Context().run(check_both)
    assert "The script hangs" in failure(hang) and "all_reduce" in failure(hang)
    assert slow.ok and [job.guarded for job in jobs] == [False, True, False, True, False], slow


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs a machine without a GPU")
def test_asking_for_a_gpu_that_is_not_there():
    assert "sees no GPU" in failure(check("train()", device="cuda"))


def test_ranks_share_the_cards_that_there_are():
    real = DeviceMap(cards=2, on_use=lambda: None)
    assert [real(name) for name in ("cuda", 1, "cpu", torch.float16)] == ["cuda", 1, "cpu", torch.float16]
    assert [real(name) for name in (2, "cuda:3")] == [torch.device("cuda:0"), torch.device("cuda:1")]


@pytest.mark.slow
def test_flex_attention_equals_torchs_attention_with_the_same_mask_and_bias():
    body = """
        from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

        torch.manual_seed(0)
        query = torch.randn(2, 4, 9, 8, device="cuda", requires_grad=True)
        key, value = torch.randn(2, 2, 2, 9, 8).cuda().requires_grad_()
        documents, slopes, at = torch.randint(2, (2, 9)).cumsum(1), torch.rand(4), torch.arange(9)
        mask = create_block_mask(
            lambda b, h, q, k: (q >= k) & (documents[b, q] == documents[b, k]), 2, None, 9, 9, "cuda", BLOCK_SIZE=4
        )
        ours, extra = torch.compile(flex_attention)(
            query, key, value, lambda score, b, h, q, k: score + slopes[h] * (k - q), mask, 0.3, True,
            return_aux=AuxRequest(lse=True),
        )
        allowed = (at[:, None] >= at) & (documents[:, None, :, None] == documents[:, None, None])
        bias = (slopes[:, None, None] * (at - at[:, None])).masked_fill(~allowed, -torch.inf)
        torchs = nn.functional.scaled_dot_product_attention(query, key, value, bias, scale=0.3, enable_gqa=True)
        torch.testing.assert_close(ours, torchs)
        torch.testing.assert_close(extra.lse, (0.3 * query @ key.repeat_interleave(2, 1).mT + bias).logsumexp(-1))
        torch.testing.assert_close(*(torch.autograd.grad(each.exp().sum(), (query, key)) for each in (ours, torchs)))
        sys.exit("all equal")
    """
    assert "all equal" in failure(check(body, device="cpu", nproc=1))
