"""The fast convolution against PyTorch's own."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from farfield.training.winograd import WinogradConv2d, convolve, use_winograd


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(9, 24, 24), (3, 6, 6), (4, 3, 3), (2, 7, 13), (1, 1, 2), (2, 56, 52)])
def test_values_and_gradients_match_the_direct_form(shape, layout):
    torch.manual_seed(0)
    x = torch.randn(shape[0], 5, *shape[1:]).double().contiguous(memory_format=layout).requires_grad_()
    weight = torch.randn(4, 5, 3, 3).double().contiguous(memory_format=layout).requires_grad_()
    ours, direct = convolve(x, weight), F.conv2d(x, weight, padding=1)
    direction = torch.randn_like(direct)
    torch.testing.assert_close(ours, direct)
    torch.testing.assert_close(*(torch.autograd.grad(each, (x, weight), direction) for each in (ours, direct)))


def test_second_derivatives_match_finite_differences():
    torch.manual_seed(0)
    inputs = [torch.randn(shape).double().requires_grad_() for shape in ((1, 2, 3, 4), (2, 2, 3, 3))]
    assert torch.autograd.gradgradcheck(convolve, inputs)


def test_a_network_trains_alike_in_float32_and_predicts_bit_for_bit():
    torch.manual_seed(0)
    others = [{"stride": 2}, {"groups": 2}, {"dilation": 2}, {"padding_mode": "reflect"}]
    direct = nn.Sequential(*(nn.Conv2d(64, 64, 3, padding=1, **options) for options in [{}, *others]))
    ours, x = copy.deepcopy(direct), torch.randn(2, 64, 14, 14)
    use_winograd(ours)
    assert [isinstance(each, WinogradConv2d) for each in ours] == [True, False, False, False, False]
    for network in (ours, direct):
        network(x).sum().backward()
    for mine, theirs in zip(ours.parameters(), direct.parameters(), strict=True):
        assert (mine.grad - theirs.grad).norm() < 1e-5 * theirs.grad.norm()
    assert torch.equal(ours.eval()(x), direct.eval()(x))
