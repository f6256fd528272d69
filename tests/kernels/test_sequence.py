import copy
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn

import samegrad
from samegrad.kernels import gather_with_grad, llama_layers, pack, packed_logits, sft_step, ulysses_attention
from samegrad.workloads.llama import tiny_llama
from samegrad.workloads.memory import peak_saved_bytes
from samegrad.workloads.sft import make_sft_batch, pad_rows, padded_step
from sequence_steps import train
from steps import assert_exact, assert_pairs_exact
from support import error_on_every_rank


@pytest.mark.parametrize("seed", range(20))
def test_pack_and_unpack(seed):
    draw = random.Random(seed)
    lengths, side = [draw.randrange(7) for _ in range(draw.randrange(1, 6))], draw.choice(["left", "right"])
    rows = [[draw.randrange(50) for _ in range(length)] for length in lengths]
    batch = pad_rows(rows, [2] * len(rows), side)
    packed = pack(**batch)
    assert packed.lengths == [length for length in lengths if length]
    assert packed.input_ids[0].tolist() == [token for row in rows for token in row]
    assert packed.position_ids[0].tolist() == [position for length in lengths for position in range(length)]
    targets = [row[i + 1] if 1 <= i < len(row) - 1 else -100 for row in rows for i in range(len(row))]
    assert packed.targets[0].tolist() == targets
    for each in (packed, pack(**batch, keep_padding=True)):
        assert torch.equal(each.unpack(each.input_ids), batch["input_ids"])


@pytest.mark.parametrize(
    ("mask", "message"), [([[1, 0, 1]], "padding between"), ([[1, 2, 2]], "only 0 and 1"), ([[1, 1]], "shape")]
)
def test_pack_refuses(mask, message):
    with pytest.raises(ValueError, match=message):
        pack(torch.tensor([[1, 2, 3]]), torch.tensor(mask))


@pytest.mark.parametrize("seed", range(10))
def test_pack_keeps_the_documents_of_a_packed_batch_apart(seed):
    draw = random.Random(seed)
    rows = [[[draw.randrange(50) for _ in range(draw.randrange(1, 5))] for _ in range(3)] for _ in range(2)]
    side = draw.choice(["left", "right"])
    batch = pad_rows([[token for document in row for token in document] for row in rows], [0, 0], side)
    positions = pad_rows([[i for document in row for i in range(len(document))] for row in rows], [0, 0], side)
    packed = pack(**batch, position_ids=positions["input_ids"])
    documents = [document for row in rows for document in row]
    assert packed.lengths == [len(document) for document in documents]
    assert packed.position_ids[0].tolist() == [i for document in documents for i in range(len(document))]
    assert packed.targets[0].tolist() == [target for document in documents for target in [*document[1:], -100]]


@pytest.mark.parametrize("keep_padding", [False, True])
def test_a_label_under_the_mask_is_a_target_or_is_refused(keep_padding):
    ids = torch.tensor([[5, 6, 2, 2], [7, 8, 9, 2]])
    packed = pack(ids, ids != 2, torch.tensor([[5, 6, 2, -100], [-100, 8, 9, 2]]), keep_padding=keep_padding)
    assert packed.unpack(packed.targets, -100).tolist() == [[6, 2, -100, -100], [8, 9, 2, -100]]
    assert pack(ids, ids != 2).targets.tolist() == [[6, -100, 8, 9, -100]]
    with pytest.raises(ValueError, match="Row 0 has a label that a padding token"):
        pack(ids, ids != 2, ids, keep_padding=keep_padding)


def test_pack_refuses_positions_that_skip():
    with pytest.raises(ValueError, match="row 0 skip forward"):
        pack(torch.tensor([[1, 2, 3]]), position_ids=torch.tensor([[0, 1, 7]]))


@pytest.mark.slow
@pytest.mark.parametrize("marks", ["position_ids", "seq_idx", "flash_attn_kwargs"])
def test_sft_step_takes_what_the_flattening_collator_makes(marks):
    from transformers import DataCollatorWithFlattening

    rows, model, plain = [[3, 1, 4, 1, 5], [9], [2, 6, 5]], tiny_llama(), tiny_llama()
    collate = DataCollatorWithFlattening(**{"return_position_ids": False} | {f"return_{marks}": True})
    batch = collate([{"input_ids": row} for row in rows])
    sft_step(model, [batch | {"source": ["a", "b", "c"]}])
    padded_step(plain, [pad_rows(rows, [0, 0, 0])])
    assert_exact(model, plain)
    with pytest.raises(ValueError, match="into other documents"):
        sft_step(model, [batch | {"seq_idx": torch.zeros(1, 9), "cu_seq_lens_q": torch.tensor([0, 5, 9])}])


@pytest.mark.parametrize("window", [1, 7, 600])
def test_a_sliding_window_over_several_blocks_of_queries(window):
    inputs = [each.requires_grad_() for each in torch.randn(3, 1, 1, 1105, 2, dtype=torch.float64).unbind()]
    query, key, value = inputs
    distance, document = torch.arange(1105)[:, None] - torch.arange(1105), torch.arange(1105) >= 5
    seen = (distance >= 0) & (distance < window) & (document[:, None] == document)
    expected = (query @ key.mT).masked_fill(~seen, -torch.inf).softmax(dim=-1) @ value
    actual = ulysses_attention(query, key, value, [5, 1100], scale=1.0, window=window)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), inputs) for each in (actual, expected)))


@pytest.mark.slow
@pytest.mark.parametrize("size", [2])
def test_ranks_that_disagree_are_refused(sized_pool):
    def lengths():
        return [[1, 3], [2, 2]][dist.get_rank()]

    def tensor_parallel():
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

        model = tiny_llama()
        parallelize_module(model.model.layers[0].mlp.up_proj, dist.init_device_mesh("cpu", (2,)), ColwiseParallel())
        sft_step(model, [make_sft_batch([4])])

    def checkpoints_on_one_rank():
        model = tiny_llama()
        model.model.layers[0].gradient_checkpointing = bool(dist.get_rank())
        sft_step(model, [make_sft_batch([4])])

    def changed_after_a_step(change):
        sft_step(model := tiny_llama(), [make_sft_batch([4])])
        if dist.get_rank():
            change(model.model.norm)
        sft_step(model, [make_sft_batch([4])])

    refusals = {
        "activation checkpointing": checkpoints_on_one_rank,
        "norm.weight differs": lambda: changed_after_a_step(lambda norm: nn.init.zeros_(norm.weight)),
        "neighbours": lambda: changed_after_a_step(lambda norm: norm.register_forward_hook(lambda *x: x[2].cumsum(1))),
        "token id 999": lambda: sft_step(tiny_llama(), [{"input_ids": torch.tensor([[1, 2, 3, 999]])}]),
        "differs between ranks": lambda: packed_logits(
            tiny_llama(dist.get_rank()), pack(torch.ones(1, 4).long()).shard()
        ),
        "same lengths": lambda: ulysses_attention(*torch.ones(3, 1, 2, 2, 4), lengths()),
        "pack the same batch": lambda: packed_logits(tiny_llama(), pack(**make_sft_batch(lengths())).shard()),
        "not replicas": lambda: sft_step(tiny_llama(seed=dist.get_rank()), [make_sft_batch([4])]),
        "no tensor parallelism": tensor_parallel,
    }
    for message, call in refusals.items():
        error_on_every_rank(sized_pool, call, message)


def test_gathered_shards_unpack_with_their_filler(pool):
    def gather():
        stream = pack(torch.arange(4)[None])
        return stream.unpack(gather_with_grad(stream.shard().input_ids[0])[None]).tolist()

    assert pool.run(gather) == [[[0, 1, 2, 3]]] * 3


def attention(seed):
    draw, size, rank = random.Random(seed), dist.get_world_size(), dist.get_rank()
    key_heads, lengths = draw.randrange(1, 5), [draw.randrange(1, 6) for _ in range(3)]
    heads = key_heads * draw.randrange(1, 4)
    lengths.append(size - sum(lengths) % size)
    torch.manual_seed(seed)
    q, k, v, weight = (torch.randn(1, n, sum(lengths), 4).double() for n in (heads, key_heads, key_heads, heads))
    shards = [each.chunk(size, 2)[rank].clone().requires_grad_() for each in (q, k, v)]
    output = ulysses_attention(*shards, lengths)
    output.backward(weight.chunk(size, 2)[rank])
    ours = [
        gather_with_grad(each.transpose(0, 2)).transpose(0, 2) for each in [output.detach(), *(s.grad for s in shards)]
    ]

    document = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    shared = torch.arange(heads) // (heads // key_heads)
    scores = q.requires_grad_() @ k.requires_grad_()[:, shared].mT / 2
    expected = scores.masked_fill(~(document[:, None] == document).tril(), -torch.inf).softmax(-1)
    (expected := expected @ v.requires_grad_()[:, shared]).backward(weight)
    return dict(zip("oqkv", ours)), dict(zip("oqkv", [expected.detach(), q.grad, k.grad, v.grad]))


@pytest.mark.parametrize("size", [2, 3, 4])
def test_ulysses_attention_for_any_heads_and_lengths(sized_pool):
    assert_pairs_exact(sized_pool.run(lambda: [attention(seed) for seed in range(10)]))


@pytest.mark.slow
@pytest.mark.parametrize("keep_padding", [False, True])
@pytest.mark.parametrize(("size", "sp"), [(2, 1), (2, 2), (3, 3), (4, 4), (4, 2)])
def test_four_steps_equal_the_padded_step(sized_pool, sp, keep_padding):
    assert_pairs_exact(sized_pool.run(train, sp, keep_padding=keep_padding, side="left" if sp % 2 else "right"))


@pytest.mark.slow
@pytest.mark.parametrize("size", [4])
@pytest.mark.parametrize(
    "options",
    [
        {"wrapper": "ddp"},
        {"wrapper": "plain", "num_attention_heads": 3, "num_key_value_heads": 1},
        {"checkpointing": True},
        {"family": "qwen3"},
        {"family": "mistral", "sliding_window": 3, "checkpointing": True},
    ],
    ids=str,
)
def test_other_wrappers_and_models(sized_pool, options):
    assert_pairs_exact(sized_pool.run(train, 2, steps=2, **options))


@pytest.mark.slow
@pytest.mark.parametrize("size", [4])
def test_ranks_without_targets_and_bad_batches(sized_pool):
    batch = pad_rows([[1, 2, 3, 4, 5, 6, 7, 8]], [7])

    def step(batch):
        losses = sft_step(model := tiny_llama(), [batch])
        return model, losses

    padded_step(plain := tiny_llama(), [batch])
    assert_exact([model for model, _ in sized_pool.run(step, batch)], plain)
    for model, losses in sized_pool.run(step, pad_rows([[]], [0])):
        assert losses.tolist() == [0] and not any(parameter.grad.any() for parameter in model.parameters())
    error_on_every_rank(sized_pool, lambda: step(make_sft_batch([4], seed=dist.get_rank())), "same microbatches")
    error_on_every_rank(sized_pool, lambda: sft_step(tiny_llama(), [batch] * bool(dist.get_rank())), "at least one")


ALTERNATING = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "experts_implementation": "eager"}
FAMILIES = {
    "gpt2": {},
    "gpt_neox": {"rotary_pct": 1.0},
    "opt": {"word_embed_proj_dim": 24, "ffn_dim": 8},
    "gemma": {},
    "phi": {},
    "olmo2": {},
    "mistral": {"sliding_window": 3},
    "gemma3_text": ALTERNATING,
    "qwen2": ALTERNATING | {"use_sliding_window": True},
    "mixtral": EXPERTS | {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.0},
    "phimoe": EXPERTS | {"num_local_experts": 4, "sliding_window": 3},  # only its mask has the window
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_other_families_agree_and_still_work_unpacked(family):
    model, plain = (tiny_llama(family=family, **FAMILIES[family]).eval() for _ in range(2))
    batch = make_sft_batch([5, 2, 7])
    sft_step(model, [batch])
    padded_step(plain, [batch])
    samegrad.compare(model, plain, tolerance=1e-6).assert_ok()  # some of them round through float32
    inputs = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"]}
    expected, real, packed = plain(**inputs).logits, batch["attention_mask"].bool(), pack(**batch)
    torch.testing.assert_close(packed.unpack(packed_logits(model, packed))[real], expected[real])
    torch.testing.assert_close(model(**inputs).logits, expected)


@pytest.mark.slow
def test_lora_is_trained_and_learned_prompts_are_refused():
    import peft

    batch, lora = make_sft_batch([5, 2, 7]), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(tiny_llama(), lora)
    padded_step(plain := copy.deepcopy(model), [batch])
    sft_step(model, [batch])
    assert_exact(model, plain)
    activated = peft.get_peft_model(tiny_llama(), peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[3]))
    with pytest.raises(NotImplementedError, match="activated LoRA"):
        sft_step(activated, [batch])
    with pytest.raises(ValueError, match="activated LoRA"):
        llama_layers(activated)
    for method in (peft.PromptTuningConfig, peft.PrefixTuningConfig):
        model = peft.get_peft_model(tiny_llama(), method(task_type="CAUSAL_LM", num_virtual_tokens=2))
        with pytest.raises(NotImplementedError, match="learned prompt"):
            sft_step(model, [batch])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"family": "gemma2"}, "soft-capped"),
        ({"family": "gemma3_text", "use_bidirectional_attention": True}, "not causal"),
        ({"family": "roberta", "is_decoder": True, "pad_token_id": 1}, "position_ids that count from 0"),
        (
            {
                "family": "gpt_oss",
                "sliding_window": None,
                "layer_types": ["full_attention"] * 2,
                "num_local_experts": 4,
            },
            "of its own",
        ),
        ({"family": "bloom"}, "attention of its own"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "sequence's length"),
    ],
)
def test_unsupported_attention_is_refused(settings, message):
    model = tiny_llama(**settings)
    before = model.config._attn_implementation
    with pytest.raises(NotImplementedError, match=message):
        packed_logits(model, pack(**make_sft_batch([5, 2])))
    assert model.config._attn_implementation == before


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"family": "mistral", "sliding_window": 64}], ids=["full", "sliding"])
def test_memory_is_linear_in_the_packed_length(settings):
    model = tiny_llama(**settings)
    short, long = (peak_saved_bytes(lambda n=n: sft_step(model, [make_sft_batch([n, n])]), model) for n in (600, 2400))
    assert long < 4.05 * short


@pytest.mark.slow
def test_a_leak_between_documents_fails_the_comparison():
    batch, model, plain = make_sft_batch([5, 6, 7]), tiny_llama(), tiny_llama()
    padded_step(plain, [batch])
    packed = pack(**batch)
    packed.lengths[:] = [18]
    torch.nn.functional.cross_entropy(packed_logits(model, packed)[0], packed.targets[0]).backward()
    assert [finding.kind for finding in samegrad.compare(model, plain).findings] == ["direction"]
