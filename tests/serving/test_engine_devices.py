"""The engine's choices on a machine with GPUs, as far as they can be seen without one."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from samegrad._runtime.wire import free_port
from samegrad.serving import EngineServer, UpdateGroup, group, raw, torch_internals
from samegrad.serving.server import place_ranks


@pytest.mark.parametrize(
    ("tp", "device", "gpus", "backend", "cards"),
    [
        (2, "auto", 1, "gloo", ["cuda:0", "cuda:0"]),
        (2, "cuda:3", 4, "nccl", ["cuda:3", "cuda:0"]),
        (2, "cpu", 4, "gloo", ["cpu", "cpu"]),
    ],
)
def test_ranks_get_cards_that_exist(tp, device, gpus, backend, cards):
    placement = place_ranks(tp, device, gpus)
    assert (placement.backend, placement.devices) == (backend, cards)


@pytest.mark.parametrize(("device", "gpus", "message"), [("cuda:1", 1, "no cuda:1"), ("cuda", 0, "sees no GPU")])
def test_a_card_that_does_not_exist(device, gpus, message):
    with pytest.raises(ValueError, match=message):
        place_ranks(1, device, gpus)


@pytest.mark.slow
def test_a_server_started_on_a_worker_follows_its_device(pool):
    def start():
        with EngineServer("unused") as server:
            return server.process.args[-2:]

    assert pool.run(start, ranks=0) == [["--device", "cpu"]]


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_a_receiver_with_a_gpu_takes_the_senders_backend(monkeypatch, backend):
    """NCCL is stood in for by gloo, which notes whether it was made with its watchdog off."""
    made = []

    def nccl_backend(store, rank, size, timeout):
        made.append(os.environ.get("TORCH_NCCL_BLOCKING_WAIT"))
        return torch_internals.gloo_backend(dist.HashStore(), 0, 1, "127.0.0.1", timeout)

    monkeypatch.delenv("TORCH_NCCL_BLOCKING_WAIT", raising=False)
    monkeypatch.setattr(group, "_has_nccl", lambda: True)
    monkeypatch.setattr(torch_internals, "nccl_backend", nccl_backend)
    port = free_port()
    with ThreadPoolExecutor(1) as threads:
        sender = threads.submit(UpdateGroup, "127.0.0.1", port, 0, 2, backend=backend)
        with UpdateGroup("127.0.0.1", port, 1, 2, backend=None), sender.result():
            pass
    store = dist.HashStore()
    store.set(group._BACKEND_KEY, backend)
    with pytest.raises(ValueError, match=f"The sender's backend is {backend}"):
        group._agree_on_backend(store, "nccl" if backend == "gloo" else "gloo")
    assert made == (["1", "1"] if backend == "nccl" else [])
    assert "TORCH_NCCL_BLOCKING_WAIT" not in os.environ


@pytest.mark.parametrize(("platform", "has_spare_room"), [("linux", True), ("darwin", False)])
def test_on_macos_a_receive_has_exactly_the_announced_size(monkeypatch, platform, has_spare_room):
    """There gloo waits until the receiver's whole buffer is full."""
    members = mock.Mock(size=lambda: 2)
    members.broadcast.side_effect = lambda tensors, _: tensors[0][:64].fill_(7) is None or mock.Mock()
    monkeypatch.setattr(raw, "sys", mock.Mock(platform=platform))
    monkeypatch.setattr(raw, "device_of", lambda _: torch.device("cpu"))
    assert raw._receive_bytes(64, members, 1.0).tolist() == [7] * 64
    assert (len(members.broadcast.call_args.args[0][0]) > 64) == has_spare_room


AS_WITH_THE_CUDA_WHEEL = """
import os, sys, torch
from samegrad.cli import main

sys.modules["tornado"], asked = None, []
torch.backends.cuda.is_built = lambda: True
torch.cuda.is_available = lambda: asked.append("is_available") or False
torch.cuda.device_count = lambda: asked.append("device_count") or 0
os.register_at_fork(before=lambda: print("fork", asked, "transformers" in sys.modules, flush=True))
sys.exit(main(["serve", sys.argv[1], "--tp", "2", "--port", "0"]))
"""


@pytest.mark.slow
def test_the_server_forks_before_anything_can_ask_about_cuda(tmp_path):
    """The folder has no model, so the server stops soon after its forks: one to count GPUs, and one for rank 1."""
    result = subprocess.run([sys.executable, "-c", AS_WITH_THE_CUDA_WHEEL, tmp_path], capture_output=True, text=True)
    assert result.returncode == 2 and result.stdout.splitlines()[:2] == ["fork [] False"] * 2, result
