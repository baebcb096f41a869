"""Validation chooses how features are scaled."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import otx
from otx.algorithms.classification import network
from otx.algorithms.classification.network import channel_scaling_wins
from otx.training.checkpoints import load_model
from tests.support import quick


def scenes(count, seed, scene_tells_class):
    """Ten loud channels show the class dimly. Forty faint ones show the scene, which may go with the class."""
    random = torch.Generator().manual_seed(seed)
    classes = torch.arange(count) % 2
    scene = classes if scene_tells_class else torch.randint(2, (count,), generator=random)
    loud = torch.randn(count, 10, generator=random) + 0.8 * classes[:, None]
    faint = 0.02 * (0.3 * torch.randn(count, 40, generator=random) + scene[:, None])
    return torch.cat([loud, faint], 1), torch.eye(2)[classes]


@settings(derandomize=True, deadline=None, max_examples=10)
@given(st.integers(0, 999), st.booleans())
def test_faint_channels_are_amplified_only_if_what_they_show_holds_on_validation(seed, holds):
    assert channel_scaling_wins(*scenes(100, seed, True), *scenes(200, seed + 1, holds)) == holds


def test_few_validation_images_and_blank_features_choose_nothing():
    assert not channel_scaling_wins(*scenes(100, 0, True), *scenes(19, 1, True))
    features, truth = scenes(40, 0, True)
    assert not channel_scaling_wins(0 * features, truth, 0 * features, truth)


@pytest.mark.parametrize("wins", [False, True])
def test_the_probe_sees_both_subsets_and_the_model_keeps_its_choice(colours, tmp_path, monkeypatch, wins):
    counts = []

    def decided(*samples):
        counts.append([len(each) for each in samples])
        return wins

    monkeypatch.setattr(network, "channel_scaling_wins", decided)
    run = otx.train("ConvNeXt-Atto", train_data_roots=colours, output=tmp_path / "run", params=quick())
    assert counts == [[21, 21, 9, 9]]
    assert (len(load_model(run.weights, "").weights["head.scale"].unique()) > 1) == wins
