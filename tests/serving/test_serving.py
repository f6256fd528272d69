"""The engine in process and behind HTTP, by the same tests. This process is the trainer."""

import json
import os
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed as dist

import samegrad
from samegrad._runtime.wire import free_port
from samegrad.kernels import broadcast_weights
from samegrad.serving import Engine, EngineError, EngineServer, UpdateGroup, WeightSender
from samegrad.workloads.llama import tiny_llama
from samegrad.workloads.mesh import make_mesh
from support import alive, eventually, listening_hosts, shared_pool

pytestmark = pytest.mark.slow
PROMPT, NORM = [1, 2, 3], "model.norm.weight"


def attempt(engine, route, fields):
    try:
        return getattr(engine, route)(**fields)
    except EngineError as error:
        return {"success": False, "message": str(error)}


class Fleet:
    """Replicas that are asked together. `start` gives a future of their replies."""

    def __init__(self, form, replicas, tp, folder):
        self.replicas, self.tp, self.threads = replicas, tp, ThreadPoolExecutor(4)
        self.servers = [EngineServer(folder, tp=tp) for _ in range(replicas)] if form == "http" else []
        if not self.servers:

            def build():
                mesh = make_mesh(samegrad.current_device(), replica=4 // tp, tp=tp)["tp"]
                sys.modules["__main__"].engine = Engine(tiny_llama(), mesh=mesh)

            self.pool = shared_pool(4)
            self.pool.run(build)

    def start(self, route, **fields):
        def own(replica):
            return fields | ({"rank_offset": 1 + replica * tp} if route.startswith("init") else {})

        tp = self.tp
        if self.servers:
            futures = [self.threads.submit(attempt, each, route, own(i)) for i, each in enumerate(self.servers)]
            return lambda: [future.result(120) for future in futures]
        job = lambda: attempt(sys.modules["__main__"].engine, route, own(dist.get_rank() // tp))  # noqa: E731
        future = self.threads.submit(self.pool.run, job, ranks=range(self.replicas * tp))
        return lambda: future.result(120)[::tp]

    def ask(self, route, **fields):
        return self.start(route, **fields)()

    def invite(self):
        self.place = {
            "master_address": "127.0.0.1",
            "master_port": free_port(),
            "world_size": 1 + self.replicas * self.tp,
        }
        return self.start("init_weights_update_group", **self.place, backend="gloo")

    def join(self):
        replies = self.invite()
        self.group = UpdateGroup(**self.place, rank=0)
        assert all(reply["success"] for reply in replies())

    def send(self, model, **options):
        replies = self.start("receive_weights")
        try:
            broadcast_weights(model, 0, self.group.process_group, **options)
        finally:
            self.replies = replies()

    def send_bare(self, tensors, **fields):
        described = {"names": list(tensors), "dtypes": [str(each.dtype) for each in tensors.values()]}
        described["shapes"] = [list(each.shape) for each in tensors.values()]
        replies = self.start("update_weights_from_distributed", **described | fields)
        for tensor in tensors.values():
            dist.broadcast(tensor, group=self.group.process_group, group_src=0)
        return replies()

    def assert_holds(self, model):
        for name, tensor in model.state_dict().items():
            assert self.ask("get_weights_by_name", name=name) == [tensor.tolist()] * self.replicas, name
        expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=6, do_sample=False)[0, 3:].tolist()
        replies = self.ask("generate", input_ids=PROMPT, sampling_params={"max_new_tokens": 6})
        assert [reply["output_ids"] for reply in replies] == [expected] * self.replicas


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_llama().save_pretrained(path := tmp_path_factory.mktemp("llama"))
    return path


@pytest.fixture(
    scope="module",
    params=[("in process", 1, 1), ("in process", 2, 2), ("http", 1, 2)],
    ids=str,
)
def engines(request, folder):
    fleet = Fleet(*request.param, folder)
    fleet.assert_holds(tiny_llama())
    yield fleet
    for server in fleet.servers:
        server.close()


@pytest.fixture
def fleet(engines):
    engines.join()
    engines.send(tiny_llama())
    yield engines
    engines.ask("destroy_weights_update_group")
    engines.group.close()
    socket.create_server(("127.0.0.1", engines.place["master_port"])).close()


def refused(replies, text):
    return all(not reply["success"] and text in reply["message"] for reply in replies)


def test_a_whole_update_and_a_refused_one(fleet):
    before = fleet.ask("get_weight_hashes")
    fleet.send(tiny_llama(seed=1), version="v1")
    assert {reply["weight_version"] for reply in fleet.replies} == {"v1"}
    with pytest.raises(ValueError, match=r"nothing was sent. Rank 1: unknown name model.layers.2"):
        fleet.send(tiny_llama(seed=2, num_hidden_layers=3))
    assert refused(fleet.replies, "unknown name")
    fleet.assert_holds(tiny_llama(seed=1))
    assert all(before[0][name] != each for name, each in fleet.ask("get_weight_hashes")[0].items())


def test_bare_updates_alone_and_between_begin_and_commit(fleet):
    model, new = tiny_llama(), tiny_llama(seed=1).state_dict()
    replies = fleet.start("update_weights_from_distributed", name=NORM, dtype="float64", shape=[24])
    dist.broadcast(new[NORM], group=fleet.group.process_group, group_src=0)
    assert all(reply["success"] for reply in replies())
    model.model.norm.weight.data = new[NORM]
    fleet.ask("begin_weight_update")
    fleet.send_bare(dict(list(new.items())[:5]))
    fleet.assert_holds(model)
    fleet.send_bare(dict(list(new.items())[5:]))
    assert {reply["weight_version"] for reply in fleet.ask("commit_weight_update", weight_version=77)} == {77}
    fleet.assert_holds(tiny_llama(seed=1))
    assert refused(fleet.ask("commit_weight_update"), "nothing to commit")


def test_refused_bare_updates_change_nothing_and_hang_nobody(fleet):
    good, table = {NORM: torch.zeros(24).double()}, torch.zeros(50, 24).double()
    assert refused(fleet.send_bare(good | {"nothing": torch.ones(3)}), "unknown name nothing")
    assert refused(fleet.send_bare({NORM: torch.ones(5).double()}), "has shape [24] here, not [5]")
    assert refused(fleet.send_bare({NORM: torch.ones(24)}), "float64 here, not float32")
    assert refused(fleet.send_bare({"lm_head.weight": table, "model.embed_tokens.weight": table + 1}), "are tied")
    fleet.ask("begin_weight_update")
    fleet.send_bare(good)
    fleet.send_bare({"nothing": torch.ones(3)})
    assert refused(fleet.send_bare(good), "begin again")
    assert refused(fleet.ask("commit_weight_update"), "Nothing was committed")
    assert refused(fleet.ask("generate", input_ids=[50]), "below 50")
    assert refused(fleet.ask("get_weights_by_name"), "Malformed request: missing a required argument: 'name'")
    assert refused(
        fleet.ask("update_weights_from_distributed", name=NORM, dtype="half a float", shape=[24]), "not a torch dtype"
    )
    with pytest.raises(RuntimeError, match=r"(?i)connection"):
        dist.broadcast(good[NORM], group=fleet.group.process_group, group_src=0)
    fleet.assert_holds(tiny_llama())


def test_a_sender_that_breaks_off(fleet):
    """Closing its sockets is what a sender's death looks like to an engine."""

    class Dying(torch.Tensor):
        def contiguous(self):
            raise MemoryError

    (new := tiny_llama(seed=1)).model.norm.weight = torch.nn.Parameter(torch.ones(24).double().as_subclass(Dying))
    replies = fleet.start("receive_weights")
    try:
        broadcast_weights(new, 0, fleet.group.process_group, bucket_bytes=100)
    except MemoryError:
        fleet.group.close()
    assert refused(replies(), "broke off") and refused(fleet.ask("generate", input_ids=PROMPT), "after a whole one")
    fleet.join()
    fleet.send_bare({NORM: torch.ones(24).double()})
    assert refused(fleet.ask("generate", input_ids=PROMPT), "after a whole one")
    fleet.send(tiny_llama(seed=2))
    fleet.assert_holds(tiny_llama(seed=2))


SGLANG_STYLE_SENDER = """
import datetime, os, sys, torch, torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
name, patience = "weight_update_group", datetime.timedelta(seconds=60)
store = dist.PrefixStore(name, next(dist.rendezvous(f"tcp://127.0.0.1:{sys.argv[1]}", 0, 2))[0])
group, _ = c10d._new_process_group_helper(2, 0, [], "gloo", store, group_name=name, timeout=patience)
for _ in range(2):
    dist.broadcast(torch.zeros(24).double(), group=group, group_src=0)
os.kill(os.getpid(), 9)
"""


def test_a_sender_with_torchs_own_helper_that_is_killed_midway():
    port = free_port()
    command = [sys.executable, "-c", SGLANG_STYLE_SENDER, str(port)]
    with Engine(tiny_llama()) as engine, subprocess.Popen(command):
        engine.init_weights_update_group("127.0.0.1", port, 1, 2, backend="gloo")
        engine.update_weights_from_distributed(NORM, torch.float64, (24,))
        assert engine.get_weights_by_name(NORM, 3) == [0, 0, 0]
        before = engine.get_weight_hashes()
        names = [f"model.layers.{layer}.input_layernorm.weight" for layer in range(2)]
        with pytest.raises(EngineError, match="The weights are unchanged"):
            engine.update_weights_from_distributed(names, ["float64"] * 2, [[24]] * 2)
        assert engine.get_weight_hashes() == before and engine.generate(input_ids=PROMPT)["output_ids"]


def test_a_refused_request_whose_broadcast_never_comes(monkeypatch):
    monkeypatch.setattr("samegrad.serving.receiver._GRACE", 0.1)
    with (
        Engine(tiny_llama()) as engine,
        WeightSender([engine]),
        pytest.raises(EngineError, match=r"unknown name x.*closed"),
    ):
        engine.update_weights_from_distributed("x", "float32", [2])


def test_a_server_listens_on_loopback_and_leaves_nothing(folder):
    def post(route, body, **headers):
        with pytest.raises(urllib.error.HTTPError) as caught:
            urllib.request.urlopen(urllib.request.Request(f"{server.url}/{route}", body, headers))
        with caught.value as error:
            return error.code, json.load(error)["message"]

    with EngineServer(folder, tp=2) as server, Engine(tiny_llama()) as local, WeightSender([server, local]) as sender:
        assert [reply["weight_version"] for reply in sender.send(tiny_llama(seed=3))] == [1, 1]
        assert server.get_weight_hashes() == local.get_weight_hashes()
        with WeightSender([server, local], group_name="changes", changes_only=True) as thrifty:
            thrifty.send(model := tiny_llama(seed=4))
            whole = thrifty.last_update.bytes
            for parameter in model.parameters():
                parameter.data.view(-1)[-1] += 1
            thrifty.send(model)
        assert thrifty.last_update.bytes == 12 * len(list(model.parameters())) < whole
        assert server.get_weight_hashes() == local.get_weight_hashes() == Engine(model).get_weight_hashes()
        pids = [server.process.pid, *(child.pid for child in psutil.Process(server.process.pid).children())]
        assert len(pids) == 2 and listening_hosts([*pids, os.getpid()]) == {"127.0.0.1"}
        assert post("generate", b"{")[0] == post("generate", b"[]")[0] == 400 and post("nothing", b"")[0] == 404
        port = int(server.url.rpartition(":")[2])
        server.process.stdin.close()  # as when its parent dies
        server.process.stdin = None
        eventually(lambda: not alive(pids))
        with pytest.raises(EngineError, match="does not answer"):
            sender.send(tiny_llama())
    socket.create_server(("127.0.0.1", port)).close()


def test_heads_that_do_not_divide(folder):
    with EngineServer(folder, tp=3) as server, pytest.raises(EngineError, match="num_key_value_heads is 2"):
        server.get_server_info()
