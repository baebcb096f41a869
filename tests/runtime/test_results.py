import copy
import io
import json
import pickle

import numpy as np
import pytest
from PIL import Image

import otx
from otx.algorithms.detection.instance_pipeline import InstancePipeline
from otx.algorithms.segmentation.pipeline import SegmentationPipeline
from otx.api.errors import InputError
from otx.runtime.geometry import masks
from otx.runtime.inputs import image_item
from otx.runtime.items import Annotations, Prediction
from otx.runtime.result import Result
from tests.support import read_json

ITEM = image_item(np.zeros((40, 60, 3), np.uint8))
FIELDS = {"labels": ["a", "b"], "input_size": (32, 32)}


def result_of(pipeline, found):
    return Result(pipeline.record(ITEM, found), pipeline, ITEM, found)


@pytest.mark.parametrize("count", [0, 2])
def test_objects_are_arrays_in_the_order_of_the_annotations(count):
    drawn = np.random.default_rng(0).random((2, 40, 60)) > 0.5
    boxes = np.array([[1, 2, 30, 20], [5, 6, 7, 8]], np.float32)
    objects = Annotations(np.array([1, 0]), np.array([0.75, 0.5]), boxes, masks=[masks.encode(mask) for mask in drawn])
    result = result_of(InstancePipeline(**FIELDS), Prediction(objects[:count]))
    for actual, expected in [(result.boxes, boxes), (result.masks, drawn), (result.labels, objects.labels)]:
        np.testing.assert_array_equal(actual, expected[:count], strict=True)
    assert result.scores.tolist() == [0.75, 0.5][:count]
    assert json.loads(json.dumps(result)) == result
    assert result.plot().any() == bool(count)
    np.testing.assert_array_equal(Image.open(io.BytesIO(result._repr_png_())), result.plot())


def test_a_semantic_mask_stays_an_array_and_still_goes_into_json():
    indices = np.random.default_rng(0).integers(0, 3, (40, 60), np.uint8)
    result = result_of(SegmentationPipeline(**FIELDS), Prediction(index_map=indices))
    for same in (result, copy.deepcopy(result), pickle.loads(pickle.dumps(result))):
        np.testing.assert_array_equal(same["mask"], indices, strict=True)
        assert (
            json.loads(json.dumps(same))["mask"]
            == json.loads(json.dumps([same], indent=1))[0]["mask"]
            == indices.tolist()
        )
    assert (result.names, result.masks) == (["background", "a", "b"], None)


def test_a_list_a_folder_bytes_and_a_stream_give_the_answers_of_single_files(colour_export, colours):
    model, folder = otx.load(colour_export), colours / "test/grün"
    files = sorted(folder.iterdir())
    singles = [model.predict(file, threshold=0) for file in files]
    assert [result.names[result.labels[0]] for result in singles] == ["grün", "grün"]
    for several in (model.predict(files, 0), model.predict(str(folder), 0), list(model.stream(folder, 0))):
        assert [result["image"] for result in several] == ["0.png", "1.png"]
        np.testing.assert_allclose([each.scores for each in several], [each.scores for each in singles], atol=1e-5)
    assert model.predict(files[0].read_bytes(), 0) == singles[0] | {"image": "image"}
    assert model.predict([]) == []
    with pytest.raises(InputError, match="given as bytes"):
        model.predict(b"no image")


@pytest.mark.parametrize("command", ["predict", "demo", "explain", "eval", "compare", "calibrate", "benchmark"])
def test_an_absent_device_is_an_error_that_lists_those_present(command, colour_run, colour_export, colours, cli):
    flag = {"eval": "--test-data-roots", "compare": "--test-data-roots", "calibrate": "--val-data-roots"}
    data = (flag.get(command, "-i"), colours / "test")

    def run(model, device):
        first = model.output if command == "compare" else "--load-weights"
        return cli(command, first, model.output, *data, "--device", device)

    for device in ("GPU.9", "AUTO:GPU.9,CPU", "cuda", ""):
        run(colour_export, device).assert_refused("has CPU", "AUTO")
    run(colour_run, "NPU").assert_refused("torch", "has cpu")


def test_both_formats_are_compared_on_a_device_that_both_have(colour_run, colour_export, colours, cli):
    both = cli("compare", colour_run.output, colour_export.output, "--test-data-roots", colours, "--device", "CPU")
    assert both.status == 0, both.err


def test_every_device_here_gives_the_same_answer(colour_run, colour_export, colours):
    image = colours / "test/grün/0.png"
    expected = otx.load(colour_run, device="CPU").predict(image, 0).scores
    for device in ("cpu", "AUTO", "auto:cpu", "HETERO:CPU"):
        model = otx.load(colour_export, device=device)
        assert model.device == device.upper()
        np.testing.assert_allclose([each.scores for each in model.predict([image] * 2, 0)], [expected] * 2, atol=1e-4)


@pytest.mark.parametrize("kind", ["colour_run", "colour_export"])
def test_benchmark_gives_figures_that_fit_together(kind, request, cli):
    weights = request.getfixturevalue(kind).weights
    assert "Median latency" in cli("benchmark", "--load-weights", weights, "--seconds", 0.1, "-o", "out").out
    figures = read_json("out/benchmark.json")
    assert figures["size_bytes"] == sum(file.stat().st_size for file in weights.parent.glob(f"{weights.stem}.*"))
    assert 0 < figures["latency_ms"] <= figures["latency_p95_ms"]
    assert figures["images_per_second"] > 0 and figures["peak_memory_bytes"] > figures["size_bytes"]
    cli("benchmark", "--load-weights", weights, "-o", "out").assert_refused("--force")


def test_find_gives_measured_figures_and_extras(cli):
    found = {template["id"]: template for template in otx.find()}
    atto = found["classification-convnext-atto"]
    assert atto["parameters"] == pytest.approx(3.38e6, rel=0.05)  # the published figures, without ImageNet's head
    assert atto["gflops"] == pytest.approx(2 * 0.55 * np.prod(atto["input_size"]) / 224**2, rel=0.05)
    assert atto["int8_size_bytes"] == pytest.approx(atto["parameters"], rel=0.15)
    assert (atto["extra"], found["anomaly-detection-patchcore"]["gflops"]) == (None, None)
    assert {found[name]["extra"] for name in found if "sam2" in name or "detr" in name} == {"transformers"}
    assert f"{atto['gflops']:.1f}" in cli("find", "--task", "classification").out
