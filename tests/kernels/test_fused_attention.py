"""A fused kernel is used only once it has agreed with the plain path. Here the CPU's stand in for a GPU's."""

from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from ring_steps import dense_attention, dense_packed
from samegrad.kernels import ring_attention, ulysses_attention
from samegrad.kernels.sequence import attention, ring, torch_internals

LENGTHS = [6, 0, 3]


@pytest.fixture(autouse=True)
def first_use():
    def forget():
        ring.fused_attention.cache_clear()
        attention.agrees.cache_clear()

    forget()
    yield
    forget()


def assert_right(attend, **options):
    inputs = [torch.randn(1, heads, 9, 4, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2)]
    found = checkpoint(attend, *inputs, LENGTHS, use_reentrant=False, **options)  # the trial must not disturb it
    results = [
        [output, *torch.autograd.grad(output.square().sum(), inputs)]
        for output in (found, dense_attention(*inputs, LENGTHS, **options))
    ]
    torch.testing.assert_close(*results, rtol=0, atol=1e-12)


class InBaseTwo(torch_internals.CpuAttention):
    def attend(self, *arguments):
        output, log_sum = super().attend(*arguments)
        return output, log_sum * 1.4427


class WithItsOwnSoftmax(torch_internals.CpuAttention):
    def differentiate(self, inputs, log_sum, *options):
        return super().differentiate(inputs, self.attend(inputs[1:4], *options)[1], *options)


@pytest.mark.parametrize("broken", [InBaseTwo, WithItsOwnSoftmax])
def test_the_ring_passes_over_a_kernel_that_is_missing_or_wrong(monkeypatch, broken):
    right = torch_internals.CpuAttention()
    monkeypatch.setitem(torch_internals.FUSED, "cpu", [*torch_internals.FUSED["cuda"], broken(), right])
    with pytest.warns(UserWarning, match=f"{broken.__name__} is off by") as warned:
        assert_right(ring_attention)
        assert_right(ring_attention, window=2)
    assert len(warned) == 1 and ring.fused_attention(torch.device("cpu"), torch.float64, 4) is right


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_rounding_does_not_cost_the_ring_its_fused_kernel(dtype):
    assert ring.fused_attention(torch.device("cpu"), dtype, 64) is torch_internals.FUSED["cpu"][0]


def test_a_counter_of_flops_does_not_see_the_trial():
    counts, rows = [], torch.ones(1, 1, 9, 4)
    for _ in range(2):
        with FlopCounterMode(display=False) as counter:
            ring_attention(rows, rows, rows, LENGTHS, window=2)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_packed_documents_take_one_call_unless_it_is_missing_or_wrong(monkeypatch):
    def is_used(kernel):
        monkeypatch.setitem(attention.VARIABLE_LENGTH, "cpu", fused := mock.Mock(wraps=kernel))
        assert_right(ulysses_attention, window=2)
        return fused.call_args.args[1] == LENGTHS  # and not those of the comparison

    assert is_used(dense_packed)
    assert not is_used(torch_internals.variable_length_attention)
    with pytest.warns(UserWarning, match="variable-length attention is off by"):
        assert not is_used(lambda *arguments: dense_packed(*arguments[:-1]))  # it ignores the window


def test_the_calls_to_the_gpu_kernels_fit_their_signatures():
    """On the meta device torch checks the arguments and gives the shapes, but computes nothing."""
    query, key = (torch.empty(1, 2, tokens, 8, dtype=torch.float16, device="meta") for tokens in (37, 70))
    for kernel in torch_internals.FUSED["cuda"]:
        output, log_sum = kernel.attend([query, key, key], False, 0.5)
        gradients = kernel.differentiate([query, query, key, key, output.float()], log_sum, False, 0.5)
        assert log_sum.shape == (1, 2, 37) and [each.shape for each in gradients] == [query.shape, key.shape, key.shape]
    output = torch_internals.variable_length_attention([key.requires_grad_(), key, key], [30, 40], None, 5)
    assert output.shape == key.shape and output.requires_grad
