from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import ring_steps
from samegrad.kernels import pack, ring_attention
from samegrad.kernels.sequence import ring, torch_internals
from samegrad.kernels.sequence.blockwise import RingLayout, spans_of


def random_tensors(tokens, heads=(4, 2, 2, 4)):
    torch.manual_seed(0)
    return [torch.randn(1, each, tokens, 8) for each in heads]


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
def test_random_streams_equal_dense_attention(sized_pool, size):
    assert max(sized_pool.run(ring_steps.largest_error, range(20 * size, 20 * size + 20))) < 1e-12


def test_stale_keys_in_the_backward_are_noticed(pool):
    def broken():
        visitors, calls = ring._Ring.visitors, []

        def stale_the_second_time(self, own):
            if len(self.layout.shard_sizes) > 1:  # a fused kernel's first use is tried on a ring of one rank
                calls.append(None)
            return ((lane, owner, own[lane] if len(calls) == 2 else held) for lane, owner, held in visitors(self, own))

        with mock.patch.object(ring._Ring, "visitors", stale_the_second_time):
            return ring_steps.errors(random_tensors(12), [12], [4, 4, 4], zigzag=True)

    for output_error, *gradient_errors in pool.run(broken):
        assert output_error < 1e-12 and max(gradient_errors) > 0.01


def test_low_precision_is_rounded_once_and_large_scores_do_not_overflow(pool):
    def errors(dtype, scale):
        return max(ring_steps.errors(random_tensors(60), [50, 10], [20, 19, 21], True, dtype, scale=scale))

    for dtype in (torch.bfloat16, torch.float16):
        assert max(pool.run(errors, dtype, None)) < torch.finfo(dtype).eps / 4
    assert max(pool.run(errors, torch.float32, 30.0)) < 1e-3  # scores reach 300, and float32 ends at e^88


@pytest.mark.slow
def test_no_tensor_grows_with_the_square_of_the_shard(pool):
    def largest_tensor(tokens, value_width):
        class Sizes(TorchDispatchMode):
            largest = 0

            def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
                result = operator(*args, **kwargs or {})
                self.largest = max(self.largest, result.numel() if isinstance(result, torch.Tensor) else 0)
                return result

        query = torch.randn(1, 1, tokens, 4, requires_grad=True)
        with Sizes() as sizes:
            ring_attention(query, query, query[..., :value_width], [3 * tokens]).sum().backward()
        return sizes.largest

    assert pool.run(largest_tensor, 1100, 4) == [1100 * 8] * 3  # the keys beside the values
    assert pool.run(largest_tensor, 1100, 3) == [512 * 512] * 3  # another width takes the tiled path


def test_a_rank_sends_three_times_the_other_ranks_keys_and_values(pool):
    def step():
        query, key, value = (each.requires_grad_() for each in random_tensors(5)[:3])
        ring_attention(query, key, value, [15]).sum().backward()
        return key.nbytes + value.nbytes

    shard = pool.run(step)[0]
    assert sum(event.bytes for event in pool.trace().events if event.rank == 0 and "send" in event.op) == 3 * 2 * shard


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_a_zigzag_is_tensor_split_and_evens_out_the_work(ranks):
    for tokens in range(20):
        parts = [part.tolist() for part in torch.arange(tokens).tensor_split(2 * ranks)]
        sizes = [len(parts[rank] + parts[-1 - rank]) for rank in range(ranks)]
        for rank in range(ranks):
            assert [list(range(span.start, span.stop)) for span in spans_of(rank, sizes, True)] == [
                parts[rank],
                parts[-1 - rank],
            ]
    layout = RingLayout([8 * ranks], [8] * ranks, zigzag=True, causal=True, window=None)
    shard = torch.empty(1, 1, 8)
    for turn in range(ranks):
        rounds = [layout.blocks(rank, (rank - turn) % ranks, torch_internals.CpuAttention()) for rank in range(ranks)]
        work = {sum(shard[rows].numel() * shard[columns].numel() for rows, columns, *_ in blocks) for blocks in rounds}
        assert len(work) == 1


def test_bad_input_on_one_rank_is_refused_on_all(pool):
    def attempt():
        query, key, value = (each.requires_grad_() for each in random_tensors(4)[:3])
        good = {"query": query, "key": key, "value": value, "lengths": [12]}
        for change, message in [
            ({"lengths": [5, 7]}, "same lengths and options"),
            ({"zigzag": True}, "same lengths and options"),
            ({"lengths": [13, -1]}, "whole numbers"),
            ({"query": query[0]}, "must each be"),
            ({"query": query[:, :3]}, "3 query heads cannot share 2"),
            ({"key": key[:, :, :3]}, "the query's tokens"),
            ({"value": value.double()}, "share a floating dtype"),
            ({"window": 0}, "window must be"),
            ({"window": 2, "causal": False}, "window must be"),
            ({name: good[name].detach() for name in ("query", "key", "value")}, "no gradient on rank 1"),
            ({name: good[name][:, :, :3] for name in ("query", "key", "value")}, r"hold \[4, 3, 4\] tokens"),
        ]:
            with pytest.raises(ValueError, match=message):
                ring_attention(**good | (change if dist.get_rank() == 1 else {}))

    pool.run(attempt)


def test_a_zigzag_shard_keeps_its_positions_and_targets(pool):
    def shard():
        own = pack(torch.arange(10, 18)[None]).shard(zigzag=True)
        with pytest.raises(ValueError, match="not in the stream's order"):
            own.unpack(torch.zeros(1, 9))
        return own.position_ids[0].tolist(), own.targets[0].tolist()

    assert pool.run(shard) == [([0, 1, 0], [11, 12, -100]), ([2, 3, 7], [13, 14, -100]), ([4, 5, 6], [15, 16, 17])]


def test_one_process_needs_no_group():
    tensors = [each.double() for each in random_tensors(9)[:3]]
    expected = ring_steps.dense_attention(*tensors, [6, 3])
    torch.testing.assert_close(ring_attention(*tensors, [6, 3], zigzag=True), expected, rtol=0, atol=1e-12)
