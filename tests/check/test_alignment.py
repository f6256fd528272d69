"""Random data is no obstacle to `samegrad check`, and hides no fault."""

import random
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DistributedSampler
from verdicts import assert_verdict, check

from samegrad.check.diagnosis.data import loader_faults
from samegrad.check.probe.aligning.joining import DrawQueue
from samegrad.check.records import Draw
from samegrad.check.store import raw_bytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("loader augment noise dropout", "given the samples"),
        ("loader presharded dropout checkpoint", "each row got the same mask"),
        ("prefetch noise", "given the ranks' random draws"),
        ("numpy noise checkpoint", "given the ranks' random draws"),
        ("generator", "given the ranks' random draws"),
        ("python", "given the ranks' random draws"),
        ("strided noise dropout", "given the ranks' random draws"),
    ],
)
def test_correct_scripts_pass_without_a_warning(words, text):
    report = check(f"random_data.py {words}")
    assert_verdict(report, 0, "4 parameters", text)
    assert report.runs[0].warnings == [] and report.runs[0].step >= 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("loader synthetic", "other random data on each rank"),
        ("strided synthetic", "all were given the same numbers"),
        ("loader one_factor", "all were given the same numbers"),
        ("loader unscaled", "global batch grows"),
        ("numpy unscaled", "global batch grows"),
        ("loader one_seed dropout", "the same dropout masks"),
        ("loader one_seed noise", "the same random numbers in random_data.py"),
    ],
)
def test_what_is_legal_but_suspect_passes_with_a_warning(words, text):
    report = check(f"random_data.py {words}", steps=3)
    assert report.ok and [text in warning for warning in report.runs[0].warnings] == [True], report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("loader augment noise dropout times_world", "× 2 = the world size"),
        ("prefetch batch_term times_world", "× 2 = the world size"),
        ("numpy noise dropout batch_term", "has another gradient than on 1 rank"),
        ("loader unscaled {8/world}", "rows"),
        ("loader no_sampler one_seed", "each rank reads the same rows"),
        ("loader no_sampler", "64 of the first 128 are repeats"),
        ("loader sampler_seed_by_rank", "gives several ranks the same rows"),
        ("loader presharded split_twice", "rows are dropped"),
        ("prefetch one_seed", "Several ranks saw the same rows"),
        ("numpy one_seed", "Several ranks saw the same rows"),
        ("overlapping", "3 are repeats"),
        ("loader set_order", "contradictory data"),
        ("loader unseeded_split", "another subset"),
        ("strided unseeded_shuffle", "share of another shuffle"),
        ("strided library_shuffle", "builds or splits the data in its own way"),
        ("loader presharded unseeded_shuffle", "same samples on several ranks"),
        ("loader presharded set_order", "other labels on the ranks"),
        ("loader dropout checkpoint forgets", "second pass draws new masks"),
    ],
)
def test_faults_are_found_among_random_data(words, text):
    assert_verdict(check(f"random_data.py {words}", steps=3 if "prefetch" in words else 1), 1, text)


@pytest.mark.slow
def test_rows_from_a_ranks_own_half_are_aligned_at_the_models_input():
    assert_verdict(check("random_data.py own_half"), 0, "where they enter the model")


@pytest.mark.slow
@pytest.mark.parametrize(("variant", "status", "text"), [("restores", 0, "stayed on"), ("forgets", 1, "new masks")])
def test_a_second_pass_must_replay_its_masks(variant, status, text):
    assert_verdict(check(f"two_passes.py {variant}", nproc=1, reference="one_pass"), status, text)


@pytest.mark.parametrize(("seeds", "is_wrong"), [((0, 0, 0), False), ((0, 1, 2), True)])
@pytest.mark.parametrize("length", [34, 36])
def test_samplers_that_overlap_by_less_than_a_batch_are_found_and_padding_is_not(seeds, is_wrong, length):
    def loader(world, rank, seed):
        indices = list(DistributedSampler(range(length), world, rank, seed=seed))
        size = 18 // world
        batches = [indices[start : start + size] for start in range(0, len(indices), size)]
        record = {"place": "train.py, line 1 (1)", "dataset_length": length, "subset": None, "indices": indices}
        record |= {"fingerprint": [[1 + each] for each in range(length)], "batches": batches}
        return {"loaders": [record | {"batch_count": len(batches), "trains": True, "given": True}]}

    ranks = [loader(3, rank, seed) for rank, seed in enumerate(seeds)]
    findings, _ = loader_faults(SimpleNamespace(single=loader(1, 0, 0), ranks=ranks, world_size=3, all_ranks=[0, 1, 2]))
    assert ["the same rows" in finding.message for finding in findings] == [True] * is_wrong


@pytest.mark.parametrize("seed", range(20))
def test_the_single_process_gets_every_drawn_row_once_in_whatever_portions_it_asks(seed):
    chance = random.Random(seed)
    world, turns, rows = chance.randint(2, 4), chance.randint(1, 4), chance.randint(1, 5)
    drawn = torch.arange(turns * world * rows * 3).view(turns, world, rows, 3)
    streams = [[Draw("", 0, "int64", (rows, 3), bytes(raw_bytes(t[rank]))) for t in drawn] for rank in range(world)]
    queue = DrawQueue(streams, in_training=True, interleave=False, last_step=1)
    total = turns * world * rows
    portion = chance.choice([size for size in range(1, total + 1) if total % size == 0])
    given = [queue.take(torch.full((portion, 3), -1)) for _ in range(total // portion)]
    assert torch.equal(torch.cat(given), drawn.view(-1, 3)) and not queue.unmatched
    assert queue.take(torch.full((portion, 3), -1)) is None
