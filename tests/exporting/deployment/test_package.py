import hashlib
import io
import json
import re
import shutil
import sys
import zipfile
from dataclasses import replace

import numpy as np
import pytest

import otx
from otx.algorithms.exported_task import ExportedModelTask
from otx.api.configuration.helper import create
from otx.api.entities.model import ModelEntity
from otx.api.entities.task_environment import TaskEnvironment
from otx.api.errors import InputError
from otx.api.parameters import with_values
from otx.api.templates import installed_template, installed_templates
from otx.api.usecases.adapters.model_adapter import ModelAdapter
from otx.exporting.deployment import documents, sources
from otx.exporting.deployment.package import package
from otx.testing.bench import ISOLATED, run_demo, unpack_package
from otx.testing.datasets import write_video
from tests.support import REPO, quick, read_json


@pytest.fixture(scope="module")
def archive(colour_export, tmp_path_factory):
    return otx.deploy(load_weights=colour_export, output=tmp_path_factory.mktemp("deployed")).weights


def test_the_archive_has_the_layout_of_otx_1_6_and_no_training_code(archive, colour_export):
    with zipfile.ZipFile(archive) as packed:
        names, config = set(packed.namelist()), json.loads(packed.read("model/config.json"))
        assert packed.read("model/model.bin") == (colour_export.output / "openvino.bin").read_bytes()
        assert packed.read("python/LICENSE") == (REPO / "LICENSE").read_bytes()
    assert {"README.md", "model/model.xml", "python/demo.py", "python/requirements.txt"} <= names
    parts = {name.split("/")[2] for name in names if name.startswith("python/otx/")}
    assert parts == {"__init__.py", "api", "runtime", "algorithms"}
    of_families = {name.removeprefix("python/otx/algorithms/") for name in names if "/algorithms/" in name}
    assert {name.partition("/")[0] for name in of_families} == {"__init__.py", "classification"}
    assert "classification/model.py" not in of_families
    assert (config["type_of_model"], config["converter_type"]) == ("Classification", "CLASSIFICATION")
    assert config["model_parameters"]["labels"] == read_json(colour_export.output / "label_schema.json")


@pytest.mark.parametrize("pipeline", sorted({each.entrypoints.pipeline for each in installed_templates()}))
def test_the_files_and_requirements_cover_all_that_a_package_imports(pipeline):
    files = sources.code_for(next(each for each in installed_templates() if each.entrypoints.pipeline == pipeline))
    del files["otx/__init__.py"]  # whose commands are not there
    imported = {name for text in files.values() for name in re.findall(r"(?m)^from ([\w.]+) import", text.decode())}
    imported |= {name for text in files.values() for name in re.findall(r"(?m)^ *import (\w+)", text.decode())}
    libraries = {name.partition(".")[0] for name in imported if name}
    assert libraries - sys.stdlib_module_names - sources._LIBRARIES.keys() == {
        "otx",
        "onnx",
        "onnxruntime",
        "openvino",
        "av",
    }  # for the engines, and for video
    places = {name.replace(".", "/") for name in imported if name.startswith("otx.")}
    assert {place for place in places if not {f"{place}.py", f"{place}/__init__.py"} & files.keys()} == set()


def test_still_images_need_no_gpl_library_and_the_readme_gives_each_licence(archive, colours, tmp_path):
    folder = unpack_package(archive)
    required = re.findall(r"(?m)^[\w-]+", (folder / "requirements.txt").read_text())
    readme = (folder.parent / "README.md").read_text(encoding="utf-8")
    licences = dict(re.findall(r"(?m)^\| ([a-z-]+) \|.*\| (.+) \|$", readme))
    assert list(licences) == [*required, "av", "pillow-heif"]
    assert [name for name, text in licences.items() if re.search(r"\bGPL-2", text)] == ["av", "pillow-heif"]
    assert (licences["filelock"], "FFmpeg (LGPL" in licences["opencv-python-headless"]) == ("MIT", True)

    bare = (*ISOLATED[:2], "import sys; sys.modules |= dict.fromkeys(['av', 'pillow_heif']); " + ISOLATED[2])
    assert run_demo(folder, "-i", colours / "test", "-o", tmp_path / "out", python=bare).returncode == 0
    write_video(tmp_path / "a.mp4", [np.zeros((32, 32, 3), np.uint8)])
    for source in (tmp_path / "a.mp4", "rtsp://127.0.0.1:1/a"):
        done = run_demo(folder, "-i", source, "-o", tmp_path / "none", python=bare)
        assert (done.returncode, 'pip install "av' in done.stderr, "Traceback" in done.stderr) == (2, True, False)
    assert "av" in sources.requirements({}, (), (), takes_video=True)


def test_the_demo_times_the_model_and_writes_nothing(archive, colours, tmp_path):
    done = run_demo(folder := unpack_package(archive), "--benchmark", "-i", colours / "test", "-o", tmp_path / "out")
    assert 0 < float(re.fullmatch(r"Median latency: (.*) ms\n", done.stdout)[1]) < 3000
    assert not (tmp_path / "out").exists()
    assert "Give --input, or --benchmark" in run_demo(folder).stderr


def test_the_model_card_states_labels_preprocessing_thresholds_scores_and_licence(archive):
    metadata = zipfile.ZipFile(archive).read("MODEL_CARD.md").decode()
    for row in ("| 2 | 青 |", "| channel_order | RGB |", "| confidence_threshold | 0.5 |", "| Accuracy | 1.0000 |"):
        assert row in metadata
    assert "weights that were given as tiny.pth. Their licence is not known" in metadata
    assert "Apache" not in metadata
    assert documents._text("<b>|[a](b)\n_x_y_") == r"\<b\>\|\[a\](b) \_x_y\_"


@pytest.mark.parametrize(
    ("template", "model", "stated", "absent"),
    [
        ("classification-resnet18", {}, ["Apache-2.0, but ImageNet's", "non-commercial research", "legal advice"], []),
        ("classification-dinov2-small", {}, ["licence: Apache-2.0."], ["ImageNet"]),
        ("action-classification-r2plus1d", {}, ["BSD-3-Clause, but Kinetics-400's", "torchvision's authors"], []),
        ("action-classification-resnet18", {"backbone": "r3d_18"}, ["torchvision's authors"], ["Apache", "ImageNet"]),
        ("classification-resnet18", {"backbone": "facebook/dinov2-base"}, ["licence: Apache-2.0."], ["ImageNet"]),
        ("classification-dinov2-small", {"backbone": "convnextv2_atto.fcmae_ft_in1k"}, ["legal advice"], ["Apache"]),
        ("classification-resnet18", {"backbone": "resnet50_clip.openai"}, ["training data's"], ["Apache", "ImageNet"]),
        ("classification-resnet18", {"pretrained": False}, ["no pretrained weights"], ["Apache", "ImageNet"]),
        ("detection-mmdet-atss", {"config": "mine.json"}, ["convnext_tiny.fb_in22k", "Apache-2.0, but ImageNet's"], []),
    ],
)
def test_the_model_card_gives_the_terms_of_the_weights_that_were_used(colour_export, template, model, stated, absent):
    template = installed_template(template)
    settings = with_values(template.default_settings(), {"model": model}, "the test")
    metadata = documents.model_card(replace(otx.load(colour_export).spec, template=template, settings=settings))
    assert [phrase for phrase in (*stated, *absent) if phrase in metadata] == stated


def test_a_model_that_goes_on_from_another_keeps_the_origin_of_its_weights(colour_run, colours, tmp_path):
    params = {name: value for name, value in quick().items() if name != "model.pretrained_weights"}
    run = otx.train(load_weights=colour_run, train_data_roots=colours, output=tmp_path, params=params)
    assert otx.load(run).spec.settings.model.pretrained_weights.endswith("tiny.pth")


def test_find_says_that_a_datasets_terms_may_apply(cli):
    for template in installed_templates():
        if re.search(r"in\d+k", template.default_settings().model.backbone):
            assert "ImageNet" in template.weights_licence
    table = cli("find").out
    assert (table.count("non-commercial research"), table.count("torchvision's authors")) == (1, 1)
    assert "ImageNet" not in cli("find", "--task", "visual_prompting").out
    listed = cli("find", "--backbone", "resnet18.a1_in1k", "convnextv2_atto.fcmae_ft_in1k").out
    for phrase in ("apache-2.0, but ImageNet's", "cc-by-nc-4.0, but ImageNet's", "non-commercial research"):
        assert phrase in listed


def test_the_demo_skips_and_refuses_as_predict_does(archive, colours, cli, tmp_path):
    images = shutil.copytree(colours / "test", tmp_path / "my fotos")
    (images / "broken.jpg").write_bytes(b"no image")
    assert cli("predict", "--load-weights", archive, "-i", images, "-o", "expected").status == 0
    folder, words = unpack_package(archive), ("--input", images, "--output", tmp_path / "out")
    done = run_demo(folder, *words, "--no-pictures")
    assert (done.returncode, "Skipped 1 unreadable" in done.stderr) == (0, True)
    assert [file.read_bytes() for file in (tmp_path / "out").glob("[!.]*")] == [
        (tmp_path / "expected/predictions.json").read_bytes()
    ]
    again = run_demo(folder, *words)
    assert (again.returncode, "exists already" in again.stderr, "Traceback" in again.stderr) == (2, True, False)


def test_an_archive_loads_as_a_file_a_folder_unpacked_or_packed_again(archive, colour_export, colours, tmp_path):
    image, folder = colours / "test/青/0.png", unpack_package(archive).parent
    with zipfile.ZipFile(tmp_path / "BY FINDER.ZIP", "w") as again:
        again.writestr("__MACOSX/openvino/model/._model.xml", "litter")
        for file in folder.glob("model/*"):
            again.write(file, f"openvino/model/{file.name}")
    for weights in (archive, archive.parent, folder, tmp_path / "BY FINDER.ZIP"):
        assert otx.load(weights).predict(image) == otx.load(colour_export).predict(image)


def test_a_damaged_or_foreign_archive_is_refused(archive, colours, cli, tmp_path):
    (tmp_path / "cut.zip").write_bytes(archive.read_bytes()[:5000])
    shutil.make_archive(tmp_path / "photos", "zip", colours / "test")
    for name, cause in {"cut.zip": "damaged", "photos.zip": "holds no model/model.xml"}.items():
        cli("eval", "--load-weights", name, "--test-data-roots", colours).assert_refused(name, cause)


def test_weights_are_exported_first_and_parameters_are_stored(colour_run, cli):
    words = ("deploy", "--load-weights", colour_run.output, "-o", "out")
    assert cli(*words, "params", "--postprocessing.confidence_threshold", 0.25).out.strip() == "out/openvino.zip"
    assert otx.load("out/openvino.zip").pipeline.threshold == 0.25
    assert b'confidence_threshold value="0.25"' in zipfile.ZipFile("out/openvino.zip").read("model/model.xml")
    cli(*words).assert_refused("openvino.zip", "--force")


def test_fp16_stays_as_it_is(colour_run, cli):
    half = otx.export(load_weights=colour_run, half_precision=True, output="half")
    packed = zipfile.ZipFile(otx.deploy(load_weights=half, output="out").weights)
    assert hashlib.sha256(packed.read("model/model.bin")).hexdigest() in half.weights.read_text()


def test_a_task_deploys_the_same_archive(archive, colour_export):
    stored = otx.load(colour_export).spec
    environment = TaskEnvironment(stored.template, None, create(stored.template.hyper_parameters.data), stored.schema)
    adapters = {file.name: ModelAdapter(file.read_bytes()) for file in colour_export.output.glob("openvino.*")}
    environment.model = ModelEntity(None, environment.get_model_configuration(), model_adapters=adapters)
    deployed = ModelEntity(None, environment.get_model_configuration())
    ExportedModelTask(environment).deploy(deployed)
    assert deployed.exportable_code == archive.read_bytes()


PIPELINE = """
from typing import TYPE_CHECKING

from otx.algorithms.classification.pipeline import ClassificationPipeline

if TYPE_CHECKING:
    import torch


class Marked(ClassificationPipeline):
    def predict(self, items, graphs):
        from .inner import helper

        return super().predict(items, graphs)

    def record(self, item, found):
        from .inner.helper import MARK

        return super().record(item, found) | {"mark": MARK}
"""


@pytest.fixture
def with_plugin(colour_export, tmp_path, monkeypatch):
    """The model, under a template whose pipeline is a plugin's with this helper module."""

    def load(helper):
        (tmp_path / "marking/inner").mkdir(parents=True)
        files = {"__init__.py": "", "pipeline.py": PIPELINE, "inner/helper.py": helper, "learner.py": "import torch"}
        for name, text in (files | {"inner/mark.txt": "7"}).items():
            (tmp_path / "marking" / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        template = otx.api.templates.find_template("ConvNeXt-Atto")
        template.entrypoints.pipeline = "marking.pipeline.Marked"
        return otx.load(colour_export, template)

    yield load
    for name in [name for name in sys.modules if name.partition(".")[0] == "marking"]:
        del sys.modules[name]


def test_a_plugins_package_travels_with_its_libraries_but_without_secrets(with_plugin, colours, tmp_path):
    model = with_plugin("import tabulate\nMARK = 7")
    (tmp_path / "marking/local.py").write_text('STORE = "https://ann:hunter2@example.com/models"')
    packed = zipfile.ZipFile(io.BytesIO(package(model)))
    assert [name.removeprefix("python/marking/") for name in packed.namelist() if "marking" in name] == [
        "__init__.py",
        "inner/helper.py",
        "learner.py",
        "pipeline.py",
    ]
    assert b"\ntabulate==" in packed.read("python/requirements.txt")
    packed.extractall(tmp_path / "there")
    done = run_demo(tmp_path / "there/python", "-i", colours / "test", "-o", tmp_path / "out", "--no-pictures")
    assert done.returncode == 0, done.stderr
    assert read_json(tmp_path / "out/predictions.json")["items"][0]["mark"] == 7


@pytest.mark.parametrize(
    ("helper", "cause"),
    [
        ("from .. import learner\nMARK = 7", "Marked: imports torch,"),
        ("from otx.algorithms.classification import task", "does not run from a package.*task"),
        ("MARK = open(__file__.replace('helper.py', 'mark.txt')).read()", r"does not run from a package.*mark\.txt"),
    ],
    ids=["torch", "training code", "data file"],
)
def test_a_plugin_that_cannot_travel_is_refused(with_plugin, helper, cause):
    with pytest.raises(InputError, match=cause):
        package(with_plugin(helper))
