"""Action models that have learned a direction of motion, through the commands and the entity API."""

import shutil

import numpy as np
import pytest

import otx
from otx.api.entities.annotation import Annotation, AnnotationSceneEntity, AnnotationSceneKind
from otx.api.entities.dataset_item import DatasetItemEntity
from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.image import Image
from otx.api.entities.metadata import MetadataItemEntity, VideoMetadata
from otx.api.entities.model import ModelEntity
from otx.api.entities.resultset import ResultSetEntity
from otx.api.entities.scored_label import ScoredLabel
from otx.api.entities.shapes.rectangle import Rectangle
from otx.api.entities.subset import Subset
from otx.api.errors import InputError
from otx.api.utils.importing import get_impl_class
from otx.data.loading import check_data
from otx.runtime.media.images import write_picture
from otx.runtime.media.video import Video
from otx.testing.bench import Bench
from otx.testing.datasets import LABELS, write_video, write_video_folders
from tests.support import in_model_api, read_json, tiny_backbone

PARAMS = {"model.input_scale": 80, "learning_parameters.num_iters": 1, "learning_parameters.head_steps": 60}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    root = tmp_path_factory.mktemp("clips")
    write_video_folders(root)
    return root


@pytest.fixture(scope="module")
def run(clips, tmp_path_factory):
    return otx.train(train_data_roots=clips, output=tmp_path_factory.mktemp("run"), params=PARAMS)


@pytest.fixture(scope="module")
def rightwards(clips):
    return list(Video.open(clips / "test" / LABELS[0] / "0.mp4").frames(range(16)))


def test_the_same_frames_in_reverse_are_the_other_action(run, rightwards):
    model = otx.load(run)
    answers = [model.predict(np.stack(frames)) for frames in (rightwards, rightwards[::-1])]
    assert [answer["annotations"][0]["label"] for answer in answers] == list(LABELS)


def test_a_long_video_or_its_frames_get_an_answer_for_each_window(cli, run, rightwards, tmp_path):
    frames = rightwards + rightwards[::-1] + rightwards
    write_video(tmp_path / "in" / "long.mp4", frames)
    (tmp_path / "in" / "broken.mp4").write_bytes(b"junk")
    for number, frame in enumerate(frames):
        write_picture(tmp_path / "in" / "stills" / f"{number}.png", frame)
    outcome = cli("predict", "--load-weights", run.weights, "-i", "in", "-o", "out")
    content = read_json("out/predictions.json")
    assert content["skipped"] == ["broken.mp4"] and "broken.mp4" in outcome.err
    assert [(i["image"], i["frame"], i["window"], i["annotations"][0]["label"]) for i in content["items"]] == [
        (name, 16 * number + 8, [16 * number, 16 * number + 15], LABELS[number % 2])
        for name in ("long.mp4", "stills")
        for number in range(3)
    ]


def test_a_still_image_or_a_broken_video_is_refused(cli, run, rightwards, tmp_path):
    write_picture(tmp_path / "a.png", rightwards[0])
    shutil.copy(run.output / "config.json", "b.mp4")
    cli("predict", "--load-weights", run.weights, "-i", "a.png").assert_refused("a.png", "needs a video")
    cli("predict", "--load-weights", run.weights, "-i", "b.mp4").assert_refused("b.mp4", "Cannot decode")


def test_model_api_gives_the_same_label(run, rightwards, tmp_path):
    wrapper = in_model_api(otx.export(load_weights=run, output=tmp_path).weights)
    labels = [wrapper(np.stack(frames[::2])).top_labels[0].name for frames in (rightwards, rightwards[::-1])]
    assert labels == ["red_bar", "grün"]


@pytest.mark.parametrize(("task", "processes"), [("classification", 2), ("detection", None)])
def test_a_host_gives_frames_with_video_metadata(task, processes, tmp_path):
    params = tiny_backbone() | {"learning_parameters.num_iters": 1, "learning_parameters.head_steps": 5}
    bench = Bench(f"action-{task}-resnet18", params, tmp_path)
    (environment, _), data = bench.environment(), check_data(bench.data)
    labels, frames = environment.get_labels(), []
    for subset, name in ((Subset.TRAINING, "train"), (Subset.VALIDATION, "val")):
        for item in data.subsets[name]:
            boxes = item.truth.boxes
            shape = Rectangle.generate_full_box() if boxes is None else Rectangle(*boxes[0] / (96, 64, 96, 64))
            for number, pixels in reversed(list(enumerate(item.source.frames(range(16))))):
                empty = number != 8 if task == "detection" else number == 0
                truth = [] if empty else [Annotation(shape, [ScoredLabel(labels[item.truth.labels[0]], 1)])]
                metadata = [MetadataItemEntity(VideoMetadata(item.name, number, empty))]
                scene = AnnotationSceneEntity(truth, AnnotationSceneKind.ANNOTATION)
                frames.append(DatasetItemEntity(Image(pixels), scene, metadata=metadata, subset=subset))
    dataset = DatasetEntity(frames)
    trainer = get_impl_class(bench.template.entrypoints.base)(environment, processes=processes)
    model = ModelEntity(dataset, environment.get_model_configuration())
    trainer.train(dataset, model)
    truth = dataset.get_subset(Subset.VALIDATION)
    results = ResultSetEntity(model, truth, trainer.infer(truth.with_empty_annotations()))
    trainer.evaluate(results)
    answered = [len(frame.get_metadata()) > 1 for frame in results.prediction_dataset]
    assert answered == [not frame.get_metadata()[0].data.is_empty_frame for frame in truth]
    if task == "classification":
        assert results.performance.score.value == pytest.approx(model.performance.score.value)
    truth[0].set_metadata([])
    with pytest.raises(InputError, match="VideoMetadata"):
        trainer.infer(truth.with_empty_annotations())
    trainer.unload()
