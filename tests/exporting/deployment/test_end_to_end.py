"""Each family's graphs against its pipeline on random network outputs, and whole files in the bare runtimes."""

import json
import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import openvino
import pytest
from openvino.utils import get_cmake_path
from PIL import Image

import otx
from otx.algorithms.action.pipeline import ActionDetectionPipeline
from otx.algorithms.anomaly.pipeline import AnomalyPipeline
from otx.algorithms.classification.end_to_end import ClassificationEndToEnd
from otx.algorithms.classification.pipeline import ClassificationPipeline
from otx.algorithms.detection.instance_pipeline import InstancePipeline
from otx.algorithms.detection.pipeline import DetectionPipeline
from otx.algorithms.detection.rotated_pipeline import RotatedPipeline
from otx.algorithms.keypoints.pipeline import KeypointPipeline
from otx.algorithms.segmentation.pipeline import SegmentationPipeline
from otx.algorithms.self_supervised.pipeline import EmbeddingPipeline
from otx.api.errors import InputError
from otx.api.utils.image_files import read_image
from otx.exporting.end_to_end.base import find_end_to_end
from otx.exporting.formats import FORMATS, ONNX
from otx.runtime.engines import NETWORK_PORT
from otx.runtime.inputs import image_item
from otx.testing.bench import Bench, unpack_package
from tests.support import quick

FIELDS = {"labels": list("abcde"), "input_size": (32, 48)}
NEEDLES = {"keypoint_names": ["pivot", "tip"], "skeletons": {name: {"names": ["pivot", "tip"]} for name in "abc"}}
SHAPES = [(1, 1), (64, 96), (32, 48), (5, 96), (7, 96), (301, 203), (3, 900), (97, 131)]
each_runtime = pytest.mark.parametrize("export_format", FORMATS, ids=lambda each: each.name)


def candidates(random):
    """Crowded, with equal scores, and partly in the padding."""
    corners = random.uniform(-4, 36, (40, 2))
    boxes = np.column_stack([corners, corners + random.uniform(6, 24, (40, 2)), random.integers(0, 20, 40) / 20.5])
    return {"boxes": boxes, "labels": random.integers(0, 3, 40)}


def with_masks(random):
    grids = [cv2.resize(random.random((3, 3)), (8, 8)) * (row % 5 > 0) for row in range(40)]
    return candidates(random) | {"masks": np.array(grids)}


def with_keypoints(random):
    return candidates(random) | {"keypoints": random.uniform(0, (48, 32, 1), (40, 2, 3))}


def logits(random):
    return {"logits": random.normal(0, 2, 5)}


def probabilities(random):
    return {"probabilities": random.dirichlet(np.ones(6), (32, 48)).transpose(2, 0, 1)}


def classifier(exclusive, independent, parents=(-1,) * 5):
    return ClassificationPipeline(**FIELDS, exclusive=exclusive, independent=independent, parents=parents)


CASES = {
    "multi-class": (classifier([[0, 1, 2, 3, 4]], []), logits),
    "multi-label": (classifier([], [0, 1, 2, 3, 4]), logits),
    "hierarchy": (classifier([[3, 1], [4, 0]], [2], [1, -1, 0, -1, 1]), logits),
    "boxes": (DetectionPipeline(**FIELDS, nms_threshold=0.2, class_thresholds={"a": 0.1}, stated_limit=9), candidates),
    "one label each": (DetectionPipeline(**FIELDS, nms_threshold=0.2, prefers_agnostic_nms=True), candidates),
    "no overlap": (DetectionPipeline(**FIELDS, nms_threshold=0.0, threshold=0.0), candidates),
    "no boxes": (DetectionPipeline(**FIELDS, threshold=1.0), candidates),
    "keypoints": (KeypointPipeline(**FIELDS, **NEEDLES), with_keypoints),
    "masks": (InstancePipeline(**FIELDS), with_masks),
    "no masks": (InstancePipeline(**FIELDS, threshold=1.0), with_masks),
    "pixels": (SegmentationPipeline(**FIELDS, threshold=0.4), probabilities),
    "anomaly": (
        AnomalyPipeline(labels=["a", "b"], input_size=(32, 48), defect_threshold=0.8, mask_threshold=0.6),
        lambda random: {"anomaly_map": random.random((1, 32, 48))},
    ),
}


def answer_and_input(pipeline, item, outputs):
    given = []
    (found,) = pipeline.predict([item], {"model": lambda inputs: given.append(inputs["image"]) or outputs})
    return pipeline.apply_threshold(found), given[0]


def batch_of(outputs):
    return {name: value[None].astype(np.int64 if name == "labels" else np.float32) for name, value in outputs.items()}


@each_runtime
@pytest.mark.parametrize("case", ["multi-class", "boxes"])
@pytest.mark.parametrize("fields", [{"input_size": (224, 352)}, {"antialias": True}], ids=["plain", "antialiased"])
def test_the_graph_resizes_as_the_pipeline_does(case, export_format, fields):
    (pipeline, draw), random = CASES[case], np.random.default_rng(0)
    pipeline = replace(pipeline, **fields)  # one pixel in 100,000 that is off shows in an INT8 model
    graph = export_format.compile_steps(find_end_to_end(pipeline).build_before(export_format.transposes_quickly))
    for shape in [
        *SHAPES,
        (1000, 1000),
        (1001, 1003),
        (127, 9000),
        (128, 9001),
        (255, 4000),
        *random.integers(1, 700, (12, 2)),
    ]:
        image = random.integers(0, 256, (*shape, 3), np.uint8)
        _, expected = answer_and_input(pipeline, image_item(image), batch_of(draw(random)))
        np.testing.assert_array_equal(graph.run({"image": image})[NETWORK_PORT + "image"], expected)


@each_runtime
@pytest.mark.parametrize("case", CASES)
def test_the_graph_answers_as_the_pipeline_does(case, export_format):
    (pipeline, draw), random = CASES[case], np.random.default_rng(0)
    steps = find_end_to_end(pipeline)
    ports = {name: (value.dtype, value.shape) for name, value in batch_of(draw(random)).items()}
    model = steps.build_after(ports, opset=14 if export_format is ONNX else 18)
    onnx.checker.check_model(model, full_check=True)
    graph, sizes = export_format.compile_steps(model), 0
    for shape in SHAPES:
        item, outputs = image_item(image := np.zeros((*shape, 3), np.uint8)), batch_of(draw(random))
        expected = steps.expected(item, answer_and_input(pipeline, item, outputs)[0])
        actual = graph.run({"image": image} | {NETWORK_PORT + name: value for name, value in outputs.items()})
        assert list(actual) == list(expected)
        for name, wanted in expected.items():
            assert actual[name].shape == wanted.shape
            if name in ("mask", "masks"):
                assert np.count_nonzero(actual[name] != wanted) <= 0.01 * np.count_nonzero(wanted)
            else:
                np.testing.assert_allclose(actual[name], wanted, rtol=1e-5, atol=1e-4)
            sizes += wanted.size
    assert bool(sizes) != (case in ("no boxes", "no masks"))


@pytest.mark.parametrize(
    ("pipeline", "cause"),
    [
        (DetectionPipeline(**FIELDS, tile_size=100), "tiling"),
        (SegmentationPipeline(**FIELDS, tile_size=100), "tiling"),
        (DetectionPipeline(**FIELDS, intensity=(0, 4095)), "16-bit"),
        (RotatedPipeline(**FIELDS), "rotated"),
        (ActionDetectionPipeline(**FIELDS), "several frames"),
        (EmbeddingPipeline(**FIELDS), "no such graph"),
    ],
)
def test_what_no_graph_can_do_is_refused_with_the_reason(pipeline, cause):
    with pytest.raises(InputError, match=cause):
        find_end_to_end(pipeline)


def test_a_graph_that_differs_is_not_written(colour_export, cli, monkeypatch):
    real = ClassificationEndToEnd.after
    words = ("export", "--load-weights", colour_export.output, "--end-to-end", "-o", "out")
    monkeypatch.setattr(
        ClassificationEndToEnd,
        "after",
        lambda self, outputs, sides: real(self, {"logits": 0.0 - outputs["logits"]}, sides),
    )
    assert "answers differ" in cli(*words).err
    monkeypatch.setattr(ClassificationEndToEnd, "after", real)
    monkeypatch.setattr(
        "otx.algorithms.classification.pipeline.resize_image", lambda pixels, size: np.resize(pixels, (*size, 3))
    )
    assert "prepares an image otherwise" in cli(*words).err
    assert not Path("out").exists()


def test_an_export_keeps_its_format_and_is_never_replaced_by_its_own_copy(colour_export, cli):
    words = ("export", "--load-weights", shutil.copytree(colour_export.output, "plain"), "--end-to-end")
    cli(*words, "--half-precision").assert_refused("format and precision stay")
    cli(*words, "--dump-features").assert_refused("final answers only")
    cli(*words, "-o", "plain", "--force").assert_refused("is the input")


def test_an_onnx_file_runs_in_bare_onnx_runtime_and_in_otx(colour_run, colours, tmp_path):
    export = otx.export(
        load_weights=colour_run, export_type="onnx", opset=17, half_precision=True, end_to_end=True, output=tmp_path
    )
    onnx.checker.check_model(export.weights, full_check=True)
    session, image = onnxruntime.InferenceSession(export.weights), read_image(colours / "test/青/0.png")
    assert [(port.name, port.type, port.shape) for port in session.get_inputs()] == [
        ("image", "tensor(uint8)", ["height", "width", 3])
    ]
    (label,), scores = session.run(["labels", "scores"], {"image": image})
    assert session.get_modelmeta().custom_metadata_map["labels"].split("\n")[label] == "青"
    for device in ("CPU", "AUTO"):
        model = otx.load(export, device=device)
        assert model.spec.metadata.end_to_end
        np.testing.assert_allclose(model.predict(image).scores, scores, atol=1e-4)


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    """An INT8 end-to-end file, whose threshold is low enough for a model that has hardly learned."""
    bench = Bench("detection-resnet18", quick(), tmp_path_factory.mktemp("detector"))
    words = (
        "--load-weights",
        bench.export("--end-to-end", "--opset", "17"),
        "--train-data-roots",
        bench.data,
        "--max-drop",
        1,
    )
    params = {"postprocessing.result_based_confidence_threshold": False, "postprocessing.confidence_threshold": 0.03}
    return bench, bench.otx("optimize", "int8", *words, params=params)


def test_a_file_stays_end_to_end_through_optimize_with_its_new_thresholds(detector):
    bench, int8 = detector
    network, model = openvino.Core().read_model(int8 / "openvino.xml"), otx.load(int8)
    names = [port.any_name for port in (*network.inputs, *network.outputs)]
    assert names == ["image", "boxes", "labels", "scores", "novelty"]
    assert str(network.input().partial_shape) == "[?,?,3]"
    assert "FakeQuantize" in {layer.get_type_name() for layer in network.get_ops()}
    assert json.loads(network.get_rt_info(["otx_card"]).astype(str))["end_to_end"]
    image = read_image(bench.images / "0.png")
    answer, expected = (
        openvino.compile_model(network, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(image),
        model.predict(image),
    )
    assert 0 < len(expected.boxes) < len(model.predict(image, threshold=0).boxes)
    np.testing.assert_allclose(answer["boxes"], expected.boxes, atol=0.02)


def test_tiling_cannot_be_stored_in_an_end_to_end_file(detector, cli):
    words = ("deploy", "--load-weights", detector[1], "params", "--tiling_parameters.enable_tiling", True)
    cli(*words).assert_refused("tiling")


@pytest.mark.skipif(
    not (shutil.which("cmake") and Path("/usr/include/png.h").exists()), reason="needs CMake and libpng"
)
def test_the_cpp_program_prints_the_answers_of_predict(detector, colour_export, colours, tmp_path):
    bench, int8 = detector
    cpp = unpack_package(otx.deploy(load_weights=int8, output=tmp_path).weights).with_name("cpp")
    for line in (["cmake", "-B", "build", f"-DOpenVINO_DIR={get_cmake_path()}"], ["cmake", "--build", "build"]):
        subprocess.run(line, cwd=cpp, check=True)

    # As on ARM, there is no plugin for a GPU. OpenVINO looks for plugins beside the real file of its library.
    (libraries := tmp_path / "libraries").mkdir()
    for file in Path(openvino.__file__).with_name("libs").iterdir():
        if "gpu" not in file.name:
            (shutil.copy if file.name.startswith("libopenvino.so") else os.symlink)(file, libraries / file.name)

    def run(*words):
        line, environment = [cpp / "build/predict", *words], os.environ | {"LD_LIBRARY_PATH": str(libraries)}
        return subprocess.run(line, cwd=cpp, env=environment, capture_output=True, encoding="utf-8")

    files, exif = sorted(bench.images.iterdir()), Image.Exif()
    for orientation in range(1, 9):
        exif[0x0112] = orientation
        files.append(tmp_path / f"turned {orientation}.jpg")
        Image.open(files[0]).save(files[-1], exif=exif)
    picture = Image.open(files[0]).convert("RGB")
    for name, colours_of in {"cut out": picture, "drawn": Image.new("RGB", picture.size)}.items():
        files.append(tmp_path / f"{name}.png")
        Image.merge("RGBA", [*colours_of.split(), picture.convert("L")]).save(files[-1])
    files.append(tmp_path / "large.png")
    picture.resize((1203, 901)).save(files[-1])
    done = run("../model/model.xml", *files, "--device", "AUTO")
    rows, results = [line.split("\t") for line in done.stdout.splitlines()], otx.load(int8).predict(files)
    unfamiliar = [str(file) for file, result in zip(files, results, strict=True) if result["unfamiliar"]]
    assert [line.split("\t")[0] for line in done.stderr.splitlines()] == unfamiliar != []
    assert [row[:2] for row in rows] == [
        [str(file), entry["label"]]
        for file, result in zip(files, results, strict=True)
        for entry in result["annotations"]
    ]
    expected = np.concatenate([np.column_stack([result.scores, result.boxes]) for result in results])
    np.testing.assert_allclose(np.array([row[2:] for row in rows], float), expected, atol=0.02)

    # A package of a plain export has an end-to-end copy.
    plain = unpack_package(otx.deploy(load_weights=colour_export, output=tmp_path / "plain").weights).parent
    assert run(plain / "cpp/model.xml", colours / "test/青/0.png").stdout.split("\t")[1] == "青"
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "turned 8.jpg").read_bytes()[:900])
    (tmp_path / "text.jpg").write_text("no image")
    for words, cause in [
        ((plain / "model/model.xml", files[0]), "--end-to-end"),
        (("../model/model.xml", files[0], "--device", "NPU.7"), "has CPU"),
        (("../model/model.xml", tmp_path / "cut.jpg"), "cut short"),
        (("../model/model.xml", tmp_path / "text.jpg"), "text.jpg"),
    ]:
        done = run(*words)
        assert (done.returncode, done.stdout, cause in done.stderr) == (2, "", True)


def test_results_go_into_supervision(detector):
    """The recipe of the manual."""
    sv = pytest.importorskip("supervision")
    result = otx.load(detector[1]).predict(detector[0].images / "0.png")
    found = sv.Detections(result.boxes, mask=result.masks, confidence=result.scores, class_id=result.labels)
    width, height = result["width"] + 1, result["height"] + 1
    zone = sv.PolygonZone(np.array([[0, 0], [width, 0], [width, height], [0, height]]))
    assert zone.trigger(found).sum() == len(result["annotations"]) > 0
