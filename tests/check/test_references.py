"""References of several ranks, data that is aligned at the model's input, and large models."""

import pytest
import torch
from running import check, failure
from verdicts import assert_verdict, text_of

from samegrad.check.probe.measuring import sketch

pytestmark = pytest.mark.usefixtures("folder")

AT_LEAST_TWO = """
    from torch.distributed.fsdp import fully_shard

    assert WORLD > 1, "needs two"
    dist.init_process_group("gloo")
    torch.manual_seed(WORLD)
    model = nn.Linear(4, 6 // WORLD) if "by_hand" in sys.argv else fully_shard(nn.Linear(4, 5))
    if "by_hand" in sys.argv:
        model.bias.data += RANK
    optimizer = torch.optim.AdamW(model.parameters())
    for rows in torch.linspace(-1, 1, 96).sin().view(4, 6, 4):
        (model(rows[RANK::WORLD]).square().mean() * (WORLD if "times_world" in sys.argv else 1)).backward()
        optimizer.step(), optimizer.zero_grad()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("args", "status", "text"),
    [("", 0, "reference ran on 2 ranks"), ("times_world", 1, "× 1.5"), ("by_hand", 2, "hold different weights")],
)
def test_a_reference_of_two_ranks(args, status, text):
    assert_verdict(check(AT_LEAST_TWO, args, nproc=3, reference_nproc=2), status, text)


@pytest.mark.slow
def test_a_script_that_refuses_one_rank_is_told_of_that_option():
    assert "--reference-nproc 2" in failure(check(AT_LEAST_TWO))


OWN_SHARDS = """
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.Linear(4, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    shard = torch.arange(600.0 * RANK, 600 * RANK + 600).square().sin().view(100, 6)
    for rows in shard.split(int(sys.argv[1])):
        errors = (model(rows[:, :4]) - rows[:, 4:]).square()
        dist.all_reduce(total := rows.abs().sum(), dist.ReduceOp.AVG)
        (errors.sum() / total.item() if "divisor_from_rows" in sys.argv else errors.mean()).backward()
        dist.all_reduce(model.weight.grad, dist.ReduceOp.SUM if "sum" in sys.argv else dist.ReduceOp.AVG)
        if "forgets_bias" not in sys.argv:
            dist.all_reduce(model.bias.grad, dist.ReduceOp.AVG)
        optimizer.step(), optimizer.zero_grad()
"""


@pytest.mark.slow
@pytest.mark.parametrize("batch", ["{8/world}", "4"])
@pytest.mark.parametrize(
    ("word", "status", "wrong"),
    [("", 0, {}), ("sum", 1, {"scale": ["weight"]}), ("forgets_bias", 1, {"unsynced": ["bias"]})],
)
def test_a_ranks_own_shard_is_aligned_at_the_models_input_and_in_the_loss(batch, word, status, wrong):
    report = check(OWN_SHARDS, f"{batch} {word}", steps=1 if status else None)
    assert_verdict(report, status, "where they enter the model and the loss")
    assert {finding.kind: finding.parameters for finding in report.findings} == wrong, report
    assert bool(report.runs[0].lead) == (batch == "4")


@pytest.mark.slow
def test_what_that_alignment_cannot_reach_proves_nothing():
    assert_verdict(check(OWN_SHARDS, "{8/world} divisor_from_rows"), 2, "could not be aligned")


PACKED = """
    from torch.distributed.fsdp import fully_shard

    def batches(length):
        tokens = (torch.arange(500) + 500 * RANK).square() // 7 % 11
        for part in tokens.split(length):
            yield {"ids": part, "positions": torch.arange(length) % 8}, part.masked_fill(part == 3, -100)

    class Model(nn.Embedding):
        def forward(self, ids, mix):
            return mix(super().forward(ids))

    dist.init_process_group("nccl")
    model, reader = fully_shard(Model(11, 11)), batches(int(sys.argv[1]))
    model.set_gradient_divide_factor(1.0)
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(3):
        parts = [next(reader) for _ in range(int(sys.argv[2]))]
        count = sum((labels >= 0).sum() for _, labels in parts)
        if "own_count" not in sys.argv:
            dist.all_reduce(count)
        for batch, labels in parts:
            documents = (batch["positions"] == 0).cumsum(0) * 11 + batch["ids"] % 2
            logits = model(batch["ids"], (documents == documents[:, None]).tril().float().matmul)
            chunks = zip(logits.chunk(2), labels.chunk(2))
            (sum(nn.functional.cross_entropy(*chunk, reduction="sum") for chunk in chunks) / count).backward()
        optimizer.step(), optimizer.zero_grad()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("args", "status"), [("32 {2/world}", 0), ("32 1", 0), ("{64/world} 1 own_count", 1)])
def test_packed_tokens_from_a_ranks_own_stream_are_handed_over_before_masks_and_counts_are_made(args, status):
    """The mask is no tensor when it enters the model. FSDP's sum without a division is an operation of NCCL's alone."""
    report = check(PACKED, args, device="cpu")
    assert_verdict(report, status, "calls next() for them")
    assert "enter the model" not in text_of(report) and bool(report.runs[0].lead) == (args == "32 1"), report


WIDE = """
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    torch.manual_seed(0 if "by_hand" in sys.argv else WORLD)
    model = nn.Sequential(nn.Embedding(3000, 48), nn.Tanh(), nn.Linear(48, 3000))
    tokens = torch.arange(96).view(4, 24) * 31
    if "by_hand" in sys.argv:
        model = nn.Embedding.from_pretrained(model[0].weight.chunk(WORLD, 1)[RANK].clone(), freeze=False)
    else:
        model = fully_shard(model) if "fsdp" in sys.argv else DDP(model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01 * (WORLD if "rate" in sys.argv else 1))
    for rows in tokens:
        if "by_hand" in sys.argv:
            model(rows).square().sum().backward()
        else:
            nn.functional.cross_entropy(model(rows[RANK::WORLD]), rows[RANK::WORLD] // 2).backward()
        if "one_element" in sys.argv and WORLD > 1:
            model.module[0].weight.grad[2999, 46] += 0.01
        optimizer.step(), optimizer.zero_grad()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("args", "status"), [("", 0), ("fsdp", 0), ("one_element", 1), ("rate", 1)])
def test_sketches_give_the_verdict_of_whole_tensors(args, status):
    assert_verdict(check(WIDE, args, sketch=True, steps=1 if status else None), status, "compared by sketches")


@pytest.mark.slow
def test_shards_that_are_cut_by_hand_are_compared_whole():
    report = check(WIDE, "by_hand", sketch=True)
    assert report.ok and "sketches" not in str(report), report


@pytest.mark.slow
def test_a_large_model_is_sketched_by_itself_and_needs_room():
    limit = "import samegrad.check.probe.measuring.storing as storing; storing.SKETCH_ABOVE = 9\n"
    assert_verdict(check(limit + "train()"), 0, "compared by sketches")
    full = "import shutil; usage = shutil.disk_usage('.')._replace(free=100); shutil.disk_usage = lambda _: usage\n"
    assert "Set TMPDIR to a folder with more room" in failure(check(full + "train()"))


@pytest.mark.parametrize("seed", range(5))
def test_a_condensed_gradient_keeps_sums_and_norms_and_misses_no_element(seed):
    torch.manual_seed(seed)
    first, second = torch.randn(2, 70_001 + 33_333 * seed)
    short = [sketch.condense(each, is_gradient=True) for each in (first, second, first + 3 * second)]
    torch.testing.assert_close(short[0] + 3 * short[1], short[2], atol=1e-4, rtol=1e-4)
    assert float(short[0].norm()) == pytest.approx(float(first.norm()), rel=0.03) and len(short[0]) < 17_000
    for position in torch.randint(len(first), (20,)):
        assert sketch.condense(torch.zeros_like(first).index_fill(0, position, 2), True).norm() == 2
    assert torch.equal(sketch.condense(sketch.with_sample(second, short[0]), False), sketch.condense(first, False))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["replicas", "sequence"])
def test_a_constant_batch_reaches_a_loss_module_and_a_model_that_gathers_its_rows(way):
    body = """
        from torch.distributed.tensor import Shard, init_device_mesh
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        dist.init_process_group("gloo")
        model, loss = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2)), nn.MSELoss(reduction="sum")
        if "replicas" in sys.argv:
            model, loss = DDP(model), nn.MSELoss()
        else:
            plan = {"0": ColwiseParallel(input_layouts=Shard(0)), "1": RowwiseParallel(output_layouts=Shard(0))}
            parallelize_module(model, init_device_mesh("cpu", (WORLD,)), plan)
        optimizer = torch.optim.SGD(model.parameters())
        loss(model(torch.randn(5, 4)), torch.randn(5, 2)).backward()
        optimizer.step()
    """
    assert_verdict(check(body, way), 0, "10 rows a step on 2 ranks")
