from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from otx.algorithms.segmentation.parameters import SegmentationParameters
from otx.algorithms.segmentation.pipeline import SegmentationPipeline
from otx.algorithms.segmentation.task import SegmentationLearner, pixel_losses
from otx.algorithms.torch_model import TorchModel
from otx.api.parameters import values_of, with_values
from otx.api.serialization.label_mapper import LabelSchemaMapper
from otx.exporting.options import ExportOptions
from otx.runtime.items import IGNORED
from otx.runtime.model_metadata import ModelMetadata, pipeline_fields
from otx.training.learner import Blueprint
from otx.training.loaders import collate
from tests.support import in_model_api

CPU = torch.device("cpu")


def learner_for(labels=("r", "g", "b"), values=(), **fields):
    tiny = {"model.backbone": "test_resnet", "model.pretrained": False, "model.decoder_width": 8}
    settings = with_values(SegmentationParameters(), tiny | dict(values), "the test")
    pipeline = SegmentationPipeline(**{"labels": list(labels), "input_size": (64, 96), "threshold": 0.0} | fields)
    torch.manual_seed(len(labels))
    return SegmentationLearner(Blueprint(settings, pipeline, True, {}))


def losses(learner, items, random=None):
    stream = learner.streams(items)["labeled"]
    return learner({"labeled": collate([stream.example(index, random) for index in range(stream.size)], CPU)})


@pytest.fixture(scope="module")
def trained(painted, blocks):
    learner, random = learner_for(), np.random.default_rng(0)
    optimizer = torch.optim.Adam(learner.parameters(), 0.01)
    for step in range(60):
        optimizer.zero_grad()
        items = [painted(blocks(4 * step + row, 64, 96, side=32)) for row in range(4)]
        sum(losses(learner.train(), items, random).values()).backward()
        optimizer.step()
    return learner.eval()


def as_model(learner, schema, **fields):
    metadata = ModelMetadata(
        template_id="segmentation-resnet18",
        parameters=values_of(learner.settings),
        label_schema=LabelSchemaMapper.forward(schema),
        pipeline=pipeline_fields(replace(learner.pipeline, **fields)),
    )
    return TorchModel(metadata.open("the test"), learner, CPU)


def test_it_learns_and_is_scored_at_the_images_own_size(trained, schema_of, painted, blocks):
    items = [painted(blocks(seed, 150, 201, side=70)) for seed in (500, 501, 502)]
    assert as_model(trained, schema_of("r", "g", "b")).score(items)["mIoU"] > 0.75


@pytest.mark.parametrize(
    ("export_type", "fields"), [("openvino", {}), ("onnx", {"threshold": 0.75}), ("openvino", {"tile_size": 100})]
)
def test_model_api_gives_the_same_mask(trained, schema_of, painted, blocks, tmp_path, export_type, fields):
    tilers = pytest.importorskip("model_api.tilers")
    model = as_model(trained, schema_of("r", "g", "b"), **fields)
    for name, content in model.export(ExportOptions(export_type, dump_features=True)).items():
        (tmp_path / name).write_bytes(content)
    wrapper = in_model_api(tmp_path / ("model.onnx" if export_type == "onnx" else "openvino.xml"))
    pixels = painted(blocks(7, 151, 203, side=60)).source.read()

    tiled = "tile_size" in fields
    result = tilers.SemanticSegmentationTiler(wrapper, execution_mode="sync")(pixels) if tiled else wrapper(pixels)

    # Model API cuts its own grid of tiles.
    assert (result.resultImage == model.predict(pixels)["mask"]).mean() > (0.85 if tiled else 0.999)
    assert {contour.label for contour in wrapper.get_contours(result)} == {"r", "g", "b"}


@pytest.mark.parametrize("tile_size", [0, 100])
def test_masks_move_with_their_pixels(painted, blocks, tile_size):
    moves = {"augmentation": {"colour_jitter": 0, "max_rotation": 30, "vertical_flip": True, "min_zoom": 0.5}}
    stream = learner_for(values=moves, tile_size=tile_size).streams([painted(blocks(0, 170, 250, side=60))])["labeled"]
    assert stream.size == (6 if tile_size else 1)
    for seed in range(12):
        example = stream.example(seed % stream.size, np.random.default_rng(seed))
        image, indices = example["image"], example["indices"]
        by_colour = torch.cat([torch.full_like(image[:1], 125), image]).argmax(0)
        assert (by_colour == indices)[indices != IGNORED].float().mean() > 0.98
        assert (indices[(image == 114).all(0)] == IGNORED).all()


def test_a_sample_of_tiles_reaches_all_of_them(painted):
    learner = learner_for(values={"tiling_parameters.tile_sampling_ratio": 0.25}, tile_size=100)
    stream = learner.streams([painted(np.arange(4).repeat(100)[None].repeat(100, 0))])["labeled"]
    assert stream.size == 1
    assert {int(stream.example(0, np.random.default_rng(seed))["indices"].max()) for seed in range(30)} == {0, 1, 2, 3}


def test_ignored_pixels_teach_nothing():
    torch.manual_seed(0)
    logits, indices = torch.randn(2, 3, 8, 8, requires_grad=True), torch.randint(IGNORED, 3, (2, 8, 8))
    found = pixel_losses(logits, indices)
    sum(found.values()).backward()
    assert torch.allclose(found["cross_entropy"], functional.cross_entropy(logits, indices, ignore_index=IGNORED))
    assert ((logits.grad.abs().sum(1) == 0) == (indices == IGNORED)).all()
    assert sum(pixel_losses(logits, torch.full_like(indices, IGNORED)).values()) == 0


def test_an_unchecked_label_is_not_taught_to_be_absent(painted, blocks):
    learner = learner_for()
    sum(losses(learner, [painted(blocks(seed, 64, 96), ignored_labels=(1,)) for seed in (0, 1)]).values()).backward()
    assert (learner.decoder.classifier.bias.grad != 0).tolist() == [True, True, False, True]


def test_adopting_keeps_class_rows_by_name(trained):
    new = learner_for(labels=("b", "new", "r", "other"))
    fresh = new.decoder.classifier.weight.clone()
    new.adopt(trained.state_dict(), trained.pipeline.labels)
    assert torch.equal(new.decoder.classifier.weight[[0, 1, 3]], trained.decoder.classifier.weight[[0, 3, 1]])
    assert torch.equal(new.decoder.classifier.weight[[2, 4]], fresh[[2, 4]])
    assert torch.equal(new.decoder.mixers[0][1].weight, trained.decoder.mixers[0][1].weight)


def test_a_plain_transformer_gets_fine_levels(painted, blocks):
    learner = learner_for(values={"model.backbone": "test_vit"})
    assert learner.backbone.strides[:3] == [4, 8, 16]
    sum(losses(learner, [painted(blocks(seed, 64, 96)) for seed in (0, 1)]).values()).backward()
    assert all(weight.grad is not None for weight in learner.parameters() if weight.requires_grad)
