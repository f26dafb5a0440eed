import pytest
import torch

from handrail.tuning.rounding.gptq import Hessian

pytestmark = pytest.mark.once


def correlated(tokens, inputs=320):
    torch.manual_seed(0)
    mixing = torch.randn(inputs, inputs) * torch.logspace(0, -2, inputs)[:, None] * torch.rand(inputs)
    return torch.randn(tokens, inputs) @ mixing, torch.randn(48, inputs)


@pytest.mark.parametrize("bits", [4, 8])
def test_held_out_outputs_change_far_less_than_with_rounding_to_nearest(bits):
    inputs, weight = correlated(6000)
    rounded = Hessian(inputs[:5000], torch.ones(5000)).round(weight, bits)
    groups = weight.view(48, -1, 32)
    scales = groups.abs().amax(dim=2, keepdim=True) / (2 ** (bits - 1) - 1)
    nearest = ((groups / scales).round() * scales).flatten(1)
    ours, theirs = ((inputs[5000:] @ (each - weight).T).square().mean() for each in (rounded.dequantize(), nearest))
    assert ours < 0.3 * theirs
    assert (rounded.levels.min(), rounded.levels.max()) == (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def test_the_fit_follows_the_tokens_that_count():
    _, weight = correlated(0)
    inputs, wanted = torch.randn(6000, 320), weight + torch.randn_like(weight)
    outputs = torch.cat([inputs[:5000] @ wanted.T, torch.full((1000, 48), 1e3)])
    hessian = Hessian(inputs, (torch.arange(6000) < 5000).float())
    # On a sample of this size, the damping holds the fit about a fifth of the way back.
    assert (hessian.fit(weight, outputs) - wanted.lerp(weight, 0.2)).norm() < 0.08 * (weight - wanted).norm()


def test_an_expert_that_no_token_reaches_is_rounded_as_it_stands():
    inputs, weight = correlated(0)
    hessian = Hessian(inputs, torch.ones(0))
    rounded = hessian.round(hessian.fit(weight, torch.ones(0, 48)), 4)
    assert (rounded.dequantize() - weight).norm() < 0.09 * weight.norm()
