"""What trainers written for SGLang send, and what `WeightSender` sends in that protocol."""

import json
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import samegrad
from samegrad._runtime.wire import free_port
from samegrad.kernels.weights import shards
from samegrad.serving import Engine, EngineError, EngineServer, UpdateGroup, WeightSender
from samegrad.serving.engine import ROUTES
from samegrad.workloads.llama import save_tiny_llama, tiny_llama
from samegrad.workloads.lora import add_lora
from samegrad.workloads.mesh import make_mesh
from steps import assert_identical, state_of
from support import error_on_every_rank, eventually

pytestmark = pytest.mark.slow
PROMPT, NORM = [1, 2, 3], "model.norm.weight"

# The routes of SGLang 1.0.1 that a sender needs, with the fields that each takes there.
SGLANG_FIELDS = {
    "server_info": "",
    "init_weights_update_group": "master_address master_port rank_offset world_size group_name backend",
    "destroy_weights_update_group": "group_name",
    "pause_generation": "mode",
    "continue_generation": "",
    "flush_cache": "",
    "begin_weight_update": "selector",
    "end_weight_update": "",
    "update_weights_from_distributed": "names dtypes shapes group_name weight_version load_format flush_cache",
    "update_weight_version": "new_version",
}


class OnlySglang:
    """An engine that fails on any route, field or spelling that SGLang would not take."""

    def __init__(self, engine):
        self.engine = engine

    def __getattr__(self, route):
        if route not in SGLANG_FIELDS:
            raise AttributeError(route)

        def call(**fields):
            assert set(fields) <= set(SGLANG_FIELDS[route].split())
            assert all(isinstance(getattr(torch, name), torch.dtype) for name in fields.get("dtypes", []))
            assert isinstance(fields.get("new_version", ""), str)
            return getattr(self.engine, route)(**json.loads(json.dumps(fields)))

        return call


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with EngineServer(save_tiny_llama(tmp_path_factory.mktemp("llama")), tp=2) as server:
        server.server_info()  # waits until it is ready
        yield server


def http(server, route, body=None, method="POST"):
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    try:
        response = urllib.request.urlopen(urllib.request.Request(f"{server.url}/{route}", data, method=method))
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, json.loads(response.read() or "null")


def test_a_trainers_whole_conversation(server):
    def ok(*request):
        status, reply = http(server, *request)
        assert status == 200, reply
        return reply

    port, threads, new = free_port(), ThreadPoolExecutor(2), dict(tiny_llama(seed=1).named_parameters())
    place = {"master_address": "localhost", "master_port": str(port), "rank_offset": 1, "world_size": 3}
    joined = threads.submit(ok, "init_weights_update_group", place)
    with UpdateGroup("127.0.0.1", port, 0, 3) as group:
        joined.result()
        ok("pause_generation", {"mode": "retract"})
        waiting = threads.submit(ok, "generate", {"input_ids": PROMPT})
        ok("flush_cache?timeout=1.5", None, "GET")
        ok("begin_weight_update", {"selector": "all"})
        shapes = [list(each.shape) for each in new.values()]
        fields = {"names": list(new), "dtypes": ["float64"] * len(new), "shapes": shapes, "flush_cache": True}
        fields |= {"load_format": "flattened_bucket", "weight_version": "step 9"}
        sent = threads.submit(ok, "update_weights_from_distributed", fields)
        flat = torch.cat([each.detach().flatten().view(torch.uint8) for each in new.values()])
        dist.broadcast(flat, group=group.process_group, group_src=0)
        sent.result()
        assert ok("get_weight_version", None, "GET") == {"weight_version": 0}
        ok("end_weight_update", {})
        assert not waiting.done()
        ok("continue_generation", {})
        ok("destroy_weights_update_group", {})
    assert waiting.result()["meta_info"] == {"weight_version": "step 9"}
    assert server.get_weight_hashes() == Engine(tiny_llama(seed=1)).get_weight_hashes()
    assert ok("get_weights_by_name", {"name": NORM}, "GET") == new[NORM].tolist()
    ok("update_weight_version", {"new_version": "10"})
    assert ok("model_info", None, "GET")["weight_version"] == "10"
    assert ok("server_info", None, "GET")["tp_size"] == 2 and ok("health_generate", None, "GET")


def test_no_request_ends_a_server(server):
    good = {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 2}}
    bad = [{"input_ids": each} for each in ([True], [], [[]], [1.5], [10**30], "abc", {"a": 1}, [[1], 2])]
    bad += [good | each for each in ({"stream": True}, {"self": 1}, {"text": "\ud800"}, {"sampling_params": [{}, {}]})]
    bad += [good | {"return_logprob": True, field: 99} for field in ("top_logprobs_num", "logprob_start_len")]
    options = {"max_new_tokens": 10**9, "temperature": -1, "top_p": 0, "n": 0, "regex": "a", "sampling_seed": 10**30}
    bad += [good | {"sampling_params": {name: value}} for name, value in options.items()]
    for body in [*bad, b"[" * 100_000, b"\xff"]:
        assert http(server, "generate", body)[0] == 400, body
    for route in set(ROUTES) - {"generate"}:
        assert http(server, route, {"name": [], "group_name": {}, "new_version": True})[0] == 400, route
    for change in ({"backend": "mpi"}, {"backend": "nccl"}, {"master_port": "http"}, {"master_port": 70000}):
        place = {"master_address": "127.0.0.1", "master_port": free_port(), "rank_offset": 1, "world_size": 3}
        assert http(server, "init_weights_update_group", place | change)[0] == 400, change
    assert len(server.generate(**good)["output_ids"]) == 2


def test_tensor_parallel_ranks_abort_together(server):
    with ThreadPoolExecutor(1) as threads:
        request = threads.submit(server.generate, input_ids=PROMPT, sampling_params={"max_new_tokens": 2000, "n": 99})
        eventually(lambda: server.abort_request(abort_all=True)["message"] == "Prompts aborted: 1.")
        assert request.result(60)[-1]["meta_info"]["finish_reason"]["type"] == "abort"
    assert len(server.generate(input_ids=PROMPT, sampling_params={"max_new_tokens": 2})["output_ids"]) == 2


def test_tensor_parallel_ranks_draw_the_same_tokens(server):
    """Had they drawn different ones, the sums over their heads would not be those of any sequence."""
    with WeightSender([server], protocol="sglang") as sender:
        sender.send(model := tiny_llama(seed=4))
    sampling = {"temperature": 0.7, "max_new_tokens": 3, "n": 6}
    replies = server.generate(input_ids=PROMPT, sampling_params=sampling, return_logprob=True)
    assert len({tuple(reply["output_ids"]) for reply in replies}) > 1
    for reply in replies:
        tokens = torch.tensor(PROMPT + reply["output_ids"])
        logits = model(tokens[None]).logits[0, 2:-1] / 0.7
        expected = -torch.nn.functional.cross_entropy(logits, tokens[3:], reduction="none")
        found = [logprob for logprob, _, _ in reply["meta_info"]["output_token_logprobs"]]
        assert found == pytest.approx(expected.tolist(), abs=1e-5)  # the server's norms round through float32


def test_log_probabilities_and_stops():
    engine, model = Engine(tiny_llama()), tiny_llama()
    asked = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
    reply = engine.generate(input_ids=PROMPT, sampling_params={"max_new_tokens": 4}, **asked)
    output, meta = reply["output_ids"], reply["meta_info"]
    assert output == model.generate(torch.tensor([PROMPT]), max_new_tokens=4, do_sample=False)[0, 3:].tolist()
    tokens = torch.tensor(PROMPT + output)
    expected = -torch.nn.functional.cross_entropy(model(tokens[None]).logits[0, :-1], tokens[1:], reduction="none")
    first, *scored = meta["input_token_logprobs"] + meta["output_token_logprobs"]
    assert first == [None, 1, None] and [token for _, token, _ in scored] == tokens[1:].tolist()
    assert [logprob for logprob, _, _ in scored] == pytest.approx(expected.tolist(), abs=1e-12)
    assert [top[0] for top in meta["output_top_logprobs"]] == meta["output_token_logprobs"]
    assert meta["finish_reason"] == {"type": "length", "length": 4}

    def generate(**sampling):
        return engine.generate(input_ids=[PROMPT], sampling_params={"max_new_tokens": 4} | sampling)[0]

    assert generate(stop_token_ids=output[:1])["meta_info"]["finish_reason"] == {"type": "stop", "matched": output[0]}
    assert generate(temperature=5, top_k=1)["output_ids"] == output
    random_state = torch.get_rng_state()
    assert generate(temperature=5, sampling_seed=1) == generate(temperature=5, sampling_seed=1)
    assert generate(temperature=5, sampling_seed=1)["output_ids"] != output
    assert torch.equal(torch.get_rng_state(), random_state)
    engine.model.generation_config.eos_token_id = output[0]
    assert generate()["output_ids"] == output[:1] and generate(ignore_eos=True)["output_ids"] == output
    assert generate(min_new_tokens=2)["output_ids"][0] != output[0]


@pytest.mark.parametrize(
    ("change", "sent", "message"),
    [
        ({"load_format": "direct"}, None, "load_format must be"),
        ({"packed": True}, None, "does not know packed"),
        ({"selector": "draft"}, None, "selector must be"),
        ({}, torch.ones(24), "shorter than the 192 bytes"),
        ({}, torch.ones(48).double(), "longer than the 192 bytes"),
    ],
)
def test_bytes_that_may_not_be_what_was_announced_are_never_applied(change, sent, message):
    with Engine(tiny_llama()) as engine, WeightSender([engine]) as sender, ThreadPoolExecutor(1) as threads:
        before = engine.get_weight_hashes()
        engine.begin_weight_update()
        request = threads.submit(engine.update_weights_from_distributed, NORM, "float64", [24], **change)
        if sent is not None:
            dist.broadcast(sent, group=sender.group.process_group, group_src=0)
        with pytest.raises(EngineError, match=message):
            request.result()
        with pytest.raises(EngineError, match="Nothing was committed"):
            engine.end_weight_update()
        assert engine.get_weight_hashes() == before


@pytest.mark.parametrize("load_format", [None, "flattened_bucket"])
def test_the_sender_keeps_to_sglangs_routes(load_format):
    trainer, served = tiny_llama(seed=1), tiny_llama(tie_word_embeddings=False)
    for seed, model in enumerate((trainer, served)):
        model.register_buffer("flags", torch.tensor([seed] * 3, dtype=torch.uint8), persistent=False)
    with Engine(served) as engine, WeightSender([OnlySglang(engine)], protocol="sglang") as sender:
        [reply] = sender.send(trainer, version=7, bucket_bytes=5000, load_format=load_format)
        with pytest.raises(EngineError, match=r"unknown name model.layers.2"):
            sender.send(tiny_llama(seed=2, num_hidden_layers=3), bucket_bytes=5000, load_format=load_format)
        assert engine.generate(input_ids=PROMPT)["meta_info"]["weight_version"] == reply["weight_version"] == "7"
    assert_identical(state_of(served), state_of(trainer))
    assert served.flags.tolist() == [0, 0, 0]


@pytest.mark.parametrize("protocol", ["samegrad", "sglang"])
def test_a_bad_option_leaves_the_group_usable(protocol):
    """The engine would wait for an hour, so the test would time out if it were left waiting."""
    with Engine(tiny_llama(), timeout=3600) as engine:
        with pytest.raises(ValueError, match="backend must be"):
            WeightSender([engine], backend="mpi", protocol=protocol)
        with WeightSender([engine], protocol=protocol) as sender:
            for option in ({"bucket_bytes": 0}, {"version": time}, {"bucket": 1}, {"load_format": "direct"}):
                with pytest.raises((TypeError, ValueError), match=next(iter(option))):
                    sender.send(tiny_llama(), **option)
            assert sender.send(tiny_llama(seed=1))[0]["success"]
        assert_identical(state_of(engine.model), state_of(tiny_llama(seed=1)))


@pytest.mark.parametrize("protocol", ["samegrad", "sglang"])
def test_a_sharded_trainer_sends_and_fails_together(pool, protocol):
    def send():
        from torch.distributed.fsdp import fully_shard

        main, engines = sys.modules["__main__"], [Engine(tiny_llama())] if dist.get_rank() == 0 else []
        main.model = fully_shard(add_lora(tiny_llama(1), ["q_proj"]), mesh=make_mesh(samegrad.current_device(), dp=3))
        with WeightSender(engines, protocol=protocol) as main.sender:
            main.sender.send(main.model)
        return [engine.model(torch.tensor([PROMPT])).logits for engine in engines]

    [logits] = pool.run(send)[0]
    torch.testing.assert_close(logits, add_lora(tiny_llama(1), ["q_proj"])(torch.tensor([PROMPT])).logits)
    error_on_every_rank(pool, lambda: sys.modules["__main__"].sender.send(sys.modules["__main__"].model), "is closed")


@pytest.mark.parametrize("protocol", ["samegrad", "sglang"])
def test_a_trainers_rank_that_passes_no_shards_stops_the_others(pool, protocol):
    def send():
        from torch.distributed.fsdp import fully_shard

        rank, plain = dist.get_rank(), tiny_llama(1)
        sharded = fully_shard(tiny_llama(1), mesh=make_mesh(samegrad.current_device(), dp=3))
        with WeightSender([Engine(tiny_llama())] if rank == 0 else [], protocol=protocol) as sender:
            dist.barrier()
            with mock.patch.object(shards, "_PATIENCE", 2), pytest.raises(ValueError, match="shard"):
                sender.send(plain if rank == 1 else sharded)
            sender.send(sharded)

    pool.guard = False
    pool.run(send)
