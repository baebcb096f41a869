import pytest
import torch

from otx.algorithms.common.backbones import Backbone
from otx.algorithms.parameters import ModelParameters
from otx.training.features import FrozenBlockCache

SIZE = (32, 32)


def transformer(trainable_fraction):
    settings = ModelParameters(backbone="test_vit", trainable_fraction=trainable_fraction)
    return Backbone(settings, SIZE, pretrained=False, blocks=(1, -1))


def batches(count):
    return 255 * torch.rand(count, 2, 3, *SIZE, generator=torch.Generator().manual_seed(0))


def count_calls(module):
    calls = []
    module.register_forward_hook(lambda *_: calls.append(1))
    return calls


@pytest.mark.parametrize("trainable_fraction", [0, 0.35, 0.8, 1])
@pytest.mark.parametrize("most_bytes", [0, 6000, 10**9])
@torch.no_grad()
def test_features_are_exactly_those_without_the_cache_while_the_other_blocks_learn(trainable_fraction, most_bytes):
    backbone = transformer(trainable_fraction)
    cache = FrozenBlockCache(backbone, most_bytes)
    for _ in range(3):
        with cache.applied():
            cached = [backbone.maps_and_tokens(batch) for batch in batches(3)]
        torch.testing.assert_close(cached, [backbone.maps_and_tokens(batch) for batch in batches(3)], rtol=0, atol=0)
        for weight in backbone.parameters():
            if weight.requires_grad:
                weight += 0.1 * torch.randn_like(weight)
    assert cache.free_bytes >= 0


@pytest.mark.parametrize(("most_bytes", "passes"), [(10**9, 3), (6000, 5), (0, 6)])
@torch.no_grad()
def test_frozen_blocks_run_once_for_each_batch_that_fits(most_bytes, passes):
    backbone = transformer(0.35)
    cache, calls = FrozenBlockCache(backbone, most_bytes), count_calls(backbone.network.blocks[0].mlp)
    for _ in range(2):
        with cache.applied():
            for batch in batches(3):
                backbone(batch)
    assert len(calls) == passes
