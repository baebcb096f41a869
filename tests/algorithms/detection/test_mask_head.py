import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from otx.algorithms.detection.geometry import box_grid
from otx.algorithms.detection.segmenter import MASK_SIDE, sampled, sampled_by_products


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 10_000), st.integers(1, 40), st.integers(1, 40))
def test_products_give_the_crops_and_gradients_of_grid_sample(seed, height, width):
    random = torch.Generator().manual_seed(seed)
    maps = torch.randn(2, 3, height, width, generator=random, requires_grad=True)
    points = box_grid(3 * torch.rand(2, 5, 4, generator=random) - 1.5, MASK_SIDE // 2)  # some lie outside
    expected, actual = sampled(maps, points), sampled_by_products(maps, points)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
    gradients = [torch.autograd.grad(crops.square().mean(), maps) for crops in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-5)
