"""How much work a run does, and how soon it has a model."""

import pytest
import torch

import otx
from otx.algorithms.effective_settings import with_budget_of, with_effort, with_planned_epochs
from otx.api.parameters import with_values
from otx.api.templates import installed_template
from otx.training import head_warmup
from otx.training.events import FirstModel
from tests.support import last_state, quick

NAMES = ("megapixels", "head_steps", "head_views", "head_preview", "num_iters")


def settings_of(template, **learning):
    values = {f"learning_parameters.{name}": value for name, value in learning.items()}
    return with_values(installed_template(template).default_settings(), values, "the test"), set(values)


def work_of(settings):
    return [getattr(settings.learning_parameters, name) for name in NAMES]


@pytest.mark.parametrize(
    ("template", "effort", "has_gpu", "factors"),
    [
        ("detection-convnext-tiny", "auto", False, [1, 1, 1, 1, 1]),
        ("detection-convnext-tiny", "auto", True, [4, 2, 1, 1, 1]),
        ("detection-convnext-tiny", "standard", True, [1, 1, 1, 1, 1]),
        ("detection-convnext-tiny", "fast", True, [0.25, 0.25, 0.5, 0, 1]),
        ("classification-dinov2-small", "thorough", False, [4, 1, 1, 1, 1]),
        ("rotated-resnet18", "thorough", False, [1, 1, 1, 1, 4]),
    ],
)
def test_an_effort_scales_what_the_template_spends_its_time_on(template, effort, has_gpu, factors):
    settings, stated = settings_of(template, effort=effort)
    expected = [usual * factor for usual, factor in zip(work_of(settings), factors, strict=True)]
    assert work_of(with_effort(settings, stated, has_gpu)) == pytest.approx(expected, rel=0.1)


def test_stated_values_win_over_the_effort():
    settings, stated = settings_of("detection-convnext-tiny", effort="thorough", megapixels=7, head_steps=9)
    assert work_of(with_effort(settings, stated, has_gpu=False))[:2] == [7, 9]


@pytest.mark.parametrize(("input_size", "scale"), [("Default", 400), ("224x352", 320)])
def test_a_thorough_detector_has_a_larger_input_unless_its_size_is_settled(input_size, scale):
    settings, stated = settings_of("detection-convnext-tiny", effort="thorough", input_size=input_size)
    assert with_effort(settings, stated, has_gpu=False).model.input_scale == scale


@pytest.mark.parametrize(
    ("effort", "images", "size", "more", "epochs"),
    [
        ("thorough", 220, (320, 416), {}, 7),
        ("thorough", 160, (640, 640), {}, 7),
        ("thorough", 160, (640, 640), {"megapixels": 280}, 1),
        ("standard", 160, (640, 640), {}, 1),
    ],
)
def test_a_thorough_detector_fine_tunes_however_large_its_input(effort, images, size, more, epochs):
    settings, stated = settings_of("detection-convnext-tiny", effort=effort, **more)
    planned = with_planned_epochs(with_effort(settings, stated, has_gpu=False), stated, images, size)
    assert planned.learning_parameters.num_iters == epochs


def test_a_resumed_run_keeps_its_effort_unless_another_is_stated():
    template = "classification-dinov2-small"
    fast = with_effort(*settings_of(template, effort="fast"), has_gpu=False)
    assert work_of(with_budget_of(fast, *settings_of(template))) == work_of(fast)
    standard, stated = settings_of(template, effort="standard")
    assert work_of(with_budget_of(fast, standard, stated)) == work_of(standard)


def test_ctrl_c_after_the_first_model_leaves_it_and_a_resume_ends_as_an_unbroken_run(train, colours, tmp_path):
    def interrupt(event):
        if isinstance(event, FirstModel):
            raise KeyboardInterrupt

    learning = {"num_iters": 1, "head_preview": 0.5, "head_views": 2}
    with pytest.raises(KeyboardInterrupt):
        train(flags={"progress": interrupt}, **learning)
    first = otx.eval(load_weights=tmp_path / "run", test_data_roots=colours, output=tmp_path / "eval")
    assert first["Accuracy"] == 1
    resumed, unbroken = otx.train(resume_from=tmp_path / "run"), train(name="unbroken", **learning)
    torch.testing.assert_close(*(last_state(run.output)["weights"] for run in (resumed, unbroken)), rtol=0, atol=0)


@pytest.mark.parametrize(("has_plain_view", "expected"), [(True, {0, 1}), (False, {1, 2})])
def test_the_plain_view_can_give_way_to_an_augmented_one(train, monkeypatch, has_plain_view, expected):
    views, load = set(), head_warmup.HeadWarmup._load
    monkeypatch.setattr(
        head_warmup.HeadWarmup, "_load", lambda self, pairs: views.update(dict(pairs)) or load(self, pairs)
    )
    train(num_iters=1, head_views=2, head_plain_view=has_plain_view)
    assert views == expected


def test_a_head_that_learned_from_int8_features_works_on_those_of_torch(colours, tmp_path, monkeypatch):
    monkeypatch.setattr(head_warmup, "_FEWEST_FOR_INT8", 1)
    encoders = []
    encode = head_warmup.HeadWarmup._encode
    monkeypatch.setattr(
        head_warmup.HeadWarmup, "_encode", lambda self, batch: encoders.append(self._encoder) or encode(self, batch)
    )
    params = quick(num_iters=1, head_int8=True)
    run = otx.train("classification-convnext-atto", train_data_roots=colours, output=tmp_path, params=params)
    assert encoders and not any(isinstance(encoder, torch.nn.Module) for encoder in encoders)
    assert run.metrics["validation"]["Accuracy"] == 1
