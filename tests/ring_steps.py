"""Ring attention on seeded random streams, beside attention with one dense mask. For the workers of any pool."""

import random
from unittest import mock

import torch
import torch.distributed as dist

import samegrad
from samegrad.kernels import ring_attention
from samegrad.kernels.sequence import attention, blockwise, ring


def dense_attention(query, key, value, lengths, scale=None, window=None, causal=True):
    document = torch.tensor([index for index, length in enumerate(lengths) for _ in range(length)], dtype=torch.int64)
    distance = torch.arange(len(document))[:, None] - torch.arange(len(document))
    visible = document[:, None] == document
    if causal:
        visible &= (distance >= 0) & (distance < (window or len(document)))
    shared = [head * key.shape[1] // query.shape[1] for head in range(query.shape[1])]
    scores = query @ key[:, shared].mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    return scores.masked_fill(~visible.to(query.device), -torch.inf).softmax(dim=-1) @ value[:, shared]


def dense_packed(inputs, lengths, scale, window=None):
    return dense_attention(*inputs, lengths, scale, window)


def own_places(sizes, zigzag):
    """Deals the stream out token by token: from its start, and in a zigzag every second token from its end."""
    remaining, shards = list(range(sum(sizes))), []
    for size in sizes:
        shards.append(sorted(remaining.pop(-1 if zigzag and turn % 2 else 0) for turn in range(size)))
    return shards[dist.get_rank()]


def errors(tensors, lengths, sizes, zigzag=False, dtype=torch.float64, **options):
    """For the output and the three gradients, this rank's error relative to the norm of the whole reference."""
    device, places = samegrad.current_device(), own_places(sizes, zigzag)
    *inputs, weights = (each.to(dtype).double().to(device) for each in tensors)
    own = [each[:, :, places].to(dtype).requires_grad_() for each in inputs]
    output = ring_attention(*own, lengths, zigzag=zigzag, **options)
    actual = [output, *torch.autograd.grad(output, own, weights[:, :, places].to(dtype))]
    assert {each.dtype for each in actual} == {dtype}
    whole = dense_attention(*(each.requires_grad_() for each in inputs), lengths, **options)
    expected = [whole, *torch.autograd.grad(whole, inputs, weights)]
    gaps = [(got - want[:, :, places]).norm() / want.norm().clamp(min=1) for got, want in zip(actual, expected)]
    return [gap.nan_to_num(torch.inf).item() for gap in gaps]


def largest_error(seeds):
    """Each seed draws the shards, documents, heads, widths, options, tile size and lanes."""
    found = []
    for seed in seeds:
        draw = random.Random(seed)
        sizes = [draw.choice([0, 1, 2, 5, 8, 11]) for _ in range(dist.get_world_size())]
        borders = [0, *sorted(draw.randint(0, sum(sizes)) for _ in range(draw.randrange(4))), sum(sizes)]
        lengths = torch.tensor(borders).diff().tolist()
        rows, key_heads, sharing, value_width = (
            draw.choice(each) for each in ([1, 1, 2], [1, 2, 3], [1, 3], [4, 4, 3])
        )
        shapes = [
            (key_heads * sharing, 4),
            (key_heads, 4),
            (key_heads, value_width),
            (key_heads * sharing, value_width),
        ]
        torch.manual_seed(seed)
        tensors = [torch.randn(rows, sum(sizes), heads, width).transpose(1, 2) for heads, width in shapes]
        causal = draw.random() < 0.75
        window = draw.choice([None, None, 1, 3, 7]) if causal else None
        options = {"zigzag": seed % 2 == 1, "causal": causal, "window": window, "scale": draw.choice([None, 0.8])}
        lane_bytes = dict.fromkeys(["_CPU_LANE_BYTES", "_GPU_LANE_BYTES"], draw.choice([1, 1 << 20]))
        with mock.patch.object(blockwise, "_TILE", draw.choice([2, 3, 512])), mock.patch.multiple(ring, **lane_bytes):
            found += errors(tensors, lengths, sizes, **options)
    return max(found)


def fused_errors(dtype):
    """The largest error of the ring and of packed attention, whether each has a fused kernel, and the card's kind."""
    device, sizes = samegrad.current_device(), [50] * dist.get_world_size()
    torch.manual_seed(0)
    tensors, lengths = [torch.randn(1, heads, sum(sizes), 32) for heads in (4, 2, 2, 4)], [7, sum(sizes) - 7]
    *inputs, weights = (each.to(device, dtype) for each in tensors)
    found = []
    for window in (None, 20):
        found += errors(tensors, lengths, sizes, True, dtype, window=window)
        results = []
        for attend, kind in ((attention.packed_attention, dtype), (dense_packed, torch.float64)):
            leaves = [each.detach().to(kind).requires_grad_() for each in inputs]
            output = attend(leaves, lengths, None, window)
            results.append([output, *torch.autograd.grad(output, leaves, weights.to(kind))])
        found += [((got - want).norm() / want.norm()).nan_to_num(torch.inf).item() for got, want in zip(*results)]
    kind, in_one_call = (weights.device, dtype, 32), attention.VARIABLE_LENGTH.get(device.type)
    for_documents = in_one_call and attention.agrees("it", in_one_call, attention._attend_by_document, *kind)
    capability = torch.cuda.get_device_capability() if device.type == "cuda" else None
    return max(found), [bool(ring.fused_attention(*kind)), bool(for_documents)], capability
