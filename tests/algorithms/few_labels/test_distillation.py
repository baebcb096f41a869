"""Learning from a teacher."""

import pytest

import otx
from otx.api.errors import InputError
from otx.data.loading import load_training_data
from otx.runtime.media.images import write_picture
from otx.training.checkpoints import load_model
from tests.algorithms.few_labels.test_unlabeled import CLASSES, assert_resumes_exactly
from tests.support import quick

TEMPLATES = {"objects": "detection-resnet18", "pixels": "segmentation-resnet18"}


@pytest.fixture(scope="module")
def teacher(colours, tmp_path_factory):
    output = tmp_path_factory.mktemp("teacher")
    return otx.train("ConvNeXt-Atto", train_data_roots=colours / "train", output=output, params=quick(head_steps=100))


def test_a_student_learns_from_its_teacher_what_its_labels_lack(teacher, colours, subset_of, tmp_path):
    """Its one labelled image of each class is in the wrong folder, so only the teacher can make it right."""
    few = subset_of("few", CLASSES, most=1)
    for source, target in zip(CLASSES, [*CLASSES[1:], CLASSES[0]], strict=True):
        (few / "train" / source / "0.png").rename(few / "train" / target / "wrong.png")
    words = {"train_data_roots": few, "unlabeled_data_roots": colours / "train", "teacher": teacher}
    params = quick(num_iters=15, head_steps=0, learning_rate=0.01, enable_early_stopping=False, batch_size=12)
    run = otx.train("ConvNeXt-Atto", output=tmp_path / "run", params=params | {"model.input_scale": 48}, **words)
    losses = [epoch["losses"]["distillation"] for epoch in run.metrics["epochs"]]
    assert losses[-1] < losses[0] / 2
    assert run.metrics["validation"]["Accuracy"] == 1


def test_what_the_teacher_learned_never_validates_the_student(teacher, colours, tmp_path):
    words = {"train_data_roots": colours / "train", "teacher": teacher, "params": quick(num_iters=1)}
    run = otx.train("ConvNeXt-Atto", output=tmp_path, seed=5, **words)
    theirs, own = (load_model(each.weights, "").metadata.seen_images for each in (teacher, run))
    assert own.validated and own.validated.isdisjoint(theirs.learned) and own.learned >= theirs.learned


@pytest.mark.parametrize("kind", TEMPLATES)
def test_dense_models_distil_on_unlabelled_images_and_resume(kind, bars, tmp_path):
    data, pool = bars / kind, tmp_path / "pool"
    pool.mkdir()
    for item in load_training_data(data).subsets["train"][:4]:
        write_picture(pool / f"{len(list(pool.iterdir()))}.png", item.source.read()[::-1].copy())
    first = otx.train(TEMPLATES[kind], train_data_roots=data, output=tmp_path / "first", params=quick(num_iters=1))
    words = {"train_data_roots": data, "unlabeled_data_roots": pool, "teacher": first, "params": quick(num_iters=3)}
    run = otx.train(TEMPLATES[kind], output=tmp_path / "run", **words)
    assert all(loss > 0 for name, loss in run.metrics["epochs"][-1]["losses"].items())
    assert any(name.startswith("distil") for name in run.metrics["epochs"][-1]["losses"])
    shapes = [{name: value.shape for name, value in load_model(r.weights, "").weights.items()} for r in (first, run)]
    assert shapes[0] == shapes[1]
    assert_resumes_exactly(run, tmp_path / "resumed", epoch=2)


def test_a_teacher_that_does_not_suit_is_refused(teacher, bars, subset_of, colour_export, tmp_path):
    two = subset_of("two", CLASSES[:2])
    for template, data, model, cause in [
        ("ConvNeXt-Atto", two, teacher, "Train the teacher on this data"),
        ("ConvNeXt-Atto", two, colour_export, "is an export"),
        ("ConvNeXt-Atto", two, tmp_path / "absent", "absent"),
        ("detection-resnet18", bars / "objects", teacher, "Give a teacher for DETECTION"),
    ]:
        with pytest.raises(InputError, match=cause):
            otx.train(template, train_data_roots=data, teacher=model, output=tmp_path / "run", params=quick())
    assert not (tmp_path / "run" / "models").exists()
