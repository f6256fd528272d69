"""The sketches and the terms that gradients are fitted to."""

import random

import pytest
import torch

from samegrad.check.probe.aligning.weights import other_scale
from samegrad.check.probe.measuring.sketch import sketch
from samegrad.check.probe.measuring.terms import LineTagger, gradients_by_term


@pytest.mark.parametrize("seed", range(8))
def test_a_sketch_is_linear_and_keeps_the_norm(seed):
    chance = random.Random(seed)
    shape = chance.choice([(), (7,), (251,), (251, 40), (300, 77)])
    a, b = torch.randn(2, *shape, generator=torch.Generator().manual_seed(seed))
    state = torch.get_rng_state()
    torch.testing.assert_close(sketch(a + 2 * b), sketch(a) + 2 * sketch(b), atol=1e-3, rtol=1e-4)
    assert float(sketch(a).norm()) == pytest.approx(float(a.norm()), rel=0.2)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("seed", range(4))
def test_start_values_differ_in_scale_only_beyond_chance(seed):
    generator = torch.Generator().manual_seed(seed)
    for count in (1, 5, 32, 50, 200, 1000):
        pairs = torch.randn(20, 2, count, generator=generator)
        assert not any(other_scale(*each) for each in [*pairs, *pairs**3, *pairs.sin()])
    theirs, own = pairs[0]
    assert other_scale(2**0.5 * theirs, own) == pytest.approx(2**0.5, rel=0.1)
    assert other_scale(torch.ones(64) / 2, torch.ones(64)) == 0.5 and other_scale(theirs, 0 * own) is None


def test_a_loss_is_split_into_its_terms_also_under_a_mean():
    weight = torch.tensor([1.0, 2.0], requires_grad=True)
    with LineTagger():
        square = weight.square()
        sine = weight.sin()
        loss = ((square - 0.5 * sine).mean() + 3) / 4
    found = {name: gradient for name, [gradient] in gradients_by_term(loss, [weight])}
    assert len(found) == 2 and all("test_fitting.py, line" in name for name in found)
    torch.testing.assert_close(list(found.values()), [weight.detach() / 4, -weight.detach().cos() / 16])
    assert weight.grad is None and list(gradients_by_term(weight.square().sum() * 2, [weight])) == []
