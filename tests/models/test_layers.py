import pytest
import torch
import torch.nn.functional as F
from torch import nn

from t2i_dist.models.cpu_forms import BareConv, OffsetNorm
from t2i_dist.models.layers import Attention


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def assert_same_values_and_gradients(found, expected, inputs):
    torch.testing.assert_close(found, expected)
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, inputs, upstream) for y in (found, expected))
    )


@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize("count", [1, 9])  # few rows and many, which fold in another order
def test_attention_equals_torchs(heads, count):
    ours = Attention(8, 12, heads).double()
    nn.init.normal_(ours.out.bias)
    x, context = random(count, 5, 8), random(count, 3, 12)
    mask = torch.arange(3) < torch.arange(count)[:, None] % 2 + 2
    theirs = nn.MultiheadAttention(8, heads, kdim=12, vdim=12, batch_first=True).double()
    key, value = ours.key_value.weight.chunk(2)
    weights = {"q_proj_weight": ours.query.weight, "k_proj_weight": key, "v_proj_weight": value}
    weights |= dict(ours.out.named_parameters("out_proj"))
    expected, _ = torch.func.functional_call(theirs, weights, (x, context, context, ~mask))
    inputs = [x, context, *ours.parameters()]
    assert_same_values_and_gradients(ours(x, context, mask), expected, inputs)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("side", [3, 5, 6, 12, 13])
def test_a_convolution_and_its_transpose_as_products_equal_torchs(side, stride):
    down, up = BareConv(4, 6, stride, False, 1).double(), BareConv(6, 4, stride, True, 1).double()
    x, extra = random(2, 4, side, side), (side - 3) % stride
    small = F.conv2d(x, down.weight.permute(0, 3, 1, 2), stride=stride)
    expected = F.conv_transpose2d(small, up.weight.permute(0, 3, 1, 2), None, stride, 0, extra)
    assert_same_values_and_gradients(
        up(down(x), (side, side)), expected, [x, down.weight, up.weight]
    )


@pytest.mark.parametrize("groups", [1, 4, 8])
def test_group_norm_with_an_offset_equals_torchs(groups):
    norm, x, offset = OffsetNorm(groups, 8).double(), random(3, 8, 5, 5), random(3, 8)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    expected = F.group_norm(x + offset[:, :, None, None], groups, norm.weight, norm.bias)
    assert_same_values_and_gradients(norm(x, offset), expected, [x, offset, *norm.parameters()])


def test_group_norm_in_bf16_only_rounds_its_result():
    x, offset = (8 + torch.randn(3, 4, 5, 5)).bfloat16(), torch.randn(3, 4).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        found = OffsetNorm(2, 4)(x, offset)
    expected = F.group_norm(x.float() + offset[:, :, None, None], 2)
    torch.testing.assert_close(found, expected.bfloat16(), atol=1e-4, rtol=1e-2)


def test_group_norm_stays_exact_under_an_offset_that_dwarfs_the_map():
    x, offset = torch.randn(3, 4, 5, 5), torch.full((3, 4), 300.0)
    torch.testing.assert_close(OffsetNorm(2, 4)(x, offset), F.group_norm(x, 2), atol=1e-4, rtol=0)


@pytest.mark.parametrize("heads", [1, 2])
def test_attention_with_a_memo_reads_its_context_once(heads):
    attention, context, memo = Attention(8, 12, heads), torch.randn(2, 5, 12), {}
    first, second = torch.randn(2, 2, 3, 8)
    assert torch.equal(attention(first, context, None, memo), attention(first, context))
    assert torch.equal(attention(second, 0 * context, None, memo), attention(second, context))
