"""Tiny models that have learned two scenes by heart, in torch and exported."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from model_api.tilers import DetectionTiler, InstanceSegmentationTiler

from otx.algorithms.detection.rotated_pipeline import RotatedPipeline
from otx.algorithms.torch_model import TorchModel, build_learner
from otx.api.errors import InputError
from otx.api.parameters import values_of
from otx.api.serialization.label_mapper import LabelSchemaMapper
from otx.exporting.formats import open_files
from otx.exporting.options import ExportOptions
from otx.runtime.geometry import masks
from otx.runtime.model_metadata import ModelMetadata, pipeline_fields
from otx.training.loaders import collate
from tests.algorithms.detection.scenes import TINY, planned, scene, schema_of, scores_on
from tests.support import in_model_api

CPU = torch.device("cpu")
STEPS = 80


@pytest.fixture(scope="module", params=["detection", "rotated", "instance"])
def trained(request):
    first = [(40, 40, 50, 34, 0.5), (110, 80, 56, 36, -1)]
    # For the rotated model, two neighbours that suppression by upright boxes would take for one.
    second = [(70, 66, 100, 12, 0.8), (83, 53, 100, 12, 0.8)] if request.param == "rotated" else [(90, 50, 60, 60, 0)]
    holes = request.param == "instance"
    items = [scene(128, 160, first, holes=holes), scene(128, 160, second, [0] * len(second), holes)]
    template = f"{request.param}-resnet18"
    values = {"learning_parameters.input_size": "96x128", "model.trainable_fraction": 1}
    settings, pipeline = planned(template, items, TINY | values | {"postprocessing.max_num_detections": 8})
    metadata = ModelMetadata(
        template_id=template,
        parameters=values_of(settings),
        label_schema=LabelSchemaMapper.forward(schema_of()),
        pipeline=pipeline_fields(pipeline),
    )
    spec = metadata.open("the test")
    learner = build_learner(spec, pretrained=False).train()
    stream = learner.streams(items)["labeled"]
    batch = collate([stream.example(index, None) for index in range(stream.size)], CPU)
    optimizer = torch.optim.Adam(learner.parameters(), 0.01, fused=True)
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / STEPS)
        optimizer.zero_grad()
        sum(learner({"labeled": batch}).values()).backward()
        optimizer.step()
    return TorchModel(spec, learner, CPU), items


def exported(model, folder, options):
    files = model.export(options)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return files, in_model_api(folder / ("model.onnx" if options.export_type == "onnx" else "openvino.xml"))


def test_the_objects_are_learned(trained):
    model, items = trained
    scores = scores_on(items, model.pipeline, model.graphs())
    assert scores["AP75"] == scores["F1"] == 1


def assert_same_objects(model, client, items):
    for item, found in zip(items, model.pipeline.predict(items, model.graphs()), strict=True):
        ours, theirs = model.pipeline.apply_threshold(found).annotations, client(item.source.read())
        assert len(theirs.scores) == len(ours) == len(item.truth)
        order = np.abs(ours.boxes[:, None] - theirs.bboxes).sum(axis=2).argmin(axis=1)
        assert [theirs.label_names[row] for row in order] == [("red_one", "grün")[label] for label in ours.labels]
        np.testing.assert_allclose(theirs.bboxes[order], ours.boxes, atol=1)
        np.testing.assert_allclose(theirs.scores[order], ours.scores, atol=0.02)
        outlines = [] if ours.corners is None else [masks.from_polygons([one], 128, 160) for one in ours.corners]
        for row, mask in zip(order, ours.masks or outlines, strict=False):
            own, other = masks.decode(mask), theirs.masks[row] > 0
            assert (own & other).sum() / (own | other).sum() > 0.8


def test_model_api_finds_the_same_objects(trained, tmp_path):
    model, items = trained
    _, client = exported(model, tmp_path, ExportOptions(dump_features=True))
    assert_same_objects(model, client, items)


def test_an_export_tiles_as_torch_does(trained, tmp_path):
    model, items = trained
    tiled = TorchModel(model.spec, model.learner, CPU)
    tiles = {"enable_tiling": True, "enable_adaptive_params": False, "tile_size": 160, "tile_overlap": 0.25}
    tiled.configure({"tiling_parameters": tiles})
    files, client = exported(tiled, tmp_path, ExportOptions("onnx"))
    assert_same_objects(model, client, items)
    image = np.hstack([item.source.read() for item in items * 2])
    expected, actual = tiled.predict(image)["annotations"], open_files(files, "the test").predict(image)["annotations"]
    assert len(expected) >= 3
    np.testing.assert_allclose(*(sorted(one["bbox"] for one in found) for found in (actual, expected)), atol=0.1)
    tiler = (InstanceSegmentationTiler if "masks" in client.outputs else DetectionTiler)(client)
    assert (tiler.tile_size, tiler.tiles_overlap) == (160, 0.25)
    assert len(tiler(image).scores) >= 3


def test_a_higher_object_limit_reaches_the_graph_of_a_loaded_model(trained):
    model, inputs = TorchModel(trained[0].spec, trained[0].learner, CPU), {"image": np.zeros((1, 3, 96, 128))}
    model.configure({"postprocessing.max_num_detections": 150})
    assert model.graphs()["model"](inputs)["labels"].shape == (1, 300)
    model.configure({})
    assert model.graphs()["model"](inputs)["labels"].shape == (1, 16)


def test_an_export_refuses_what_its_graph_cannot_follow(trained):
    export = open_files(trained[0].export(ExportOptions("onnx")), "the test")
    export.configure({"postprocessing.max_num_detections": 4, "postprocessing.nms_iou_threshold": 0.3})
    with pytest.raises(InputError, match="at most 8 objects"):
        export.configure({"postprocessing.max_num_detections": 9})
    suppresses_in_the_graph = isinstance(export.pipeline, RotatedPipeline)
    with pytest.raises(InputError, match=r"IoU is over 0\.5") if suppresses_in_the_graph else nullcontext():
        export.configure({"postprocessing.nms_iou_threshold": 0.8})
